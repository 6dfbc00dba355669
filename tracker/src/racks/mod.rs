//! Finds the nodes that share a scarce uplink, where no label says so.
//!
//! While such an uplink is full, the links that cross it crawl, and those that stay behind it are many times faster.
//! Each round of measurements gives some pairs of either kind, and a rack is a group whose pairs are mostly near.

mod groups;

use std::{collections::BTreeMap, net::IpAddr};

use strew_protocol::spec::NodeId;

use self::groups::Groups;

/// The pairs that are kept for each leecher. The weakest make way.
const PAIRS_MAX: usize = 32;
/// A pair counts for at most this many sightings, so that new ones can overturn it.
const WEIGHT_MAX: f64 = 3.0;
/// A far pair counts for this many near ones, since a link can also be fast across an uplink that has room.
const FAR_WORTH: f64 = 2.0;
/// Scarce uplinks slow down at least this part of the links between fast nodes.
const CRAWLING_PART_MIN: f64 = 0.15;
const CRAWLING_MIN: usize = 3;
/// Racks must explain this part of the evidence of each kind. Noise on a flat network fits no racks as well.
const EXPLAINED_MIN: f64 = 0.85;
/// Racks hide the traffic that has shown them. So after this many sends, one starts without them.
const SENDS_PER_TEST: u32 = 4;
/// The hosts whose place is kept for their next send.
const SENDERS_MAX: usize = 256;

/// What one round has shown.
#[derive(Default)]
pub struct Sightings {
    pub pairs: Vec<Pair>,
    /// The links whose ends are both known to be fast.
    pub fast_ended: usize,
    /// The far links whose leechers got clearly less than they can take.
    pub crawling: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct Pair {
    pub source: NodeId,
    pub leecher: NodeId,
    pub is_near: bool,
}

#[derive(Default)]
pub struct Racks {
    /// By leecher and source, the times that the pair was near less those that it was far.
    weights: BTreeMap<NodeId, BTreeMap<NodeId, f64>>,
    groups: Groups,
    /// Each rack is known by its lowest node. It is empty while the network counts as flat.
    rack_of: BTreeMap<NodeId, NodeId>,
    sends_since_test: u32,
    senders: BTreeMap<IpAddr, SenderPlace>,
}

/// Where a host has been found that sends without a label.
struct SenderPlace {
    neighbour: NodeId,
    /// Two sends have agreed. A send that starts in the wrong rack cannot notice that, so one is too few.
    is_confirmed: bool,
}

impl Sightings {
    /// Whether some uplink holds nodes back.
    pub fn show_crawl(&self) -> bool {
        self.crawling >= CRAWLING_MIN
    }

    pub fn show_scarce_uplinks(&self) -> bool {
        self.show_crawl() && self.crawling as f64 >= CRAWLING_PART_MIN * self.fast_ended as f64
    }
}

impl Racks {
    pub fn are_known(&self) -> bool {
        !self.rack_of.is_empty()
    }

    /// A node that has been seen far from others, and near none, is a rack of its own.
    pub fn rack_of(&self, node: NodeId) -> Option<NodeId> {
        self.rack_of.get(&node).copied()
    }

    /// Whether the racks of these nodes have been seen apart. If not, they may be parts of one.
    pub fn are_apart(&self, one: NodeId, other: NodeId) -> bool {
        self.groups.have_bond(one, other)
    }

    /// Counts a send that could show whether the racks still hold. Returns true if it is to start without them.
    pub fn begin_send(&mut self) -> bool {
        self.sends_since_test += 1;
        if self.sends_since_test <= SENDS_PER_TEST {
            return false;
        }
        self.sends_since_test = 0;
        self.weights
            .values_mut()
            .flat_map(BTreeMap::values_mut)
            .for_each(|weight| *weight /= WEIGHT_MAX + 1.0);
        self.senders.values_mut().for_each(|place| place.is_confirmed = false);
        true
    }

    /// Notes that one more send has found its sender in this node's rack.
    pub fn add_sender(&mut self, address: IpAddr, neighbour: NodeId) {
        let last_rack = self.senders.remove(&address).and_then(|place| self.rack_of(place.neighbour));
        let is_confirmed = last_rack.is_some() && last_rack == self.rack_of(neighbour);
        if self.senders.len() == SENDERS_MAX {
            self.senders.pop_first();
        }
        self.senders.insert(address, SenderPlace { neighbour, is_confirmed });
    }

    /// A node in the rack of the host that sends from this address.
    pub fn neighbour_of_sender(&self, address: IpAddr) -> Option<NodeId> {
        self.senders.get(&address).filter(|place| place.is_confirmed).map(|place| place.neighbour)
    }

    /// Drops all that is known of these nodes.
    pub fn forget(&mut self, is_forgotten: impl Fn(NodeId) -> bool) {
        self.weights.retain(|&leecher, _| !is_forgotten(leecher));
        for sources in self.weights.values_mut() {
            sources.retain(|&source, _| !is_forgotten(source));
        }
        self.regroup();
    }

    pub fn add(&mut self, pairs: &[Pair]) {
        for pair in pairs.iter().filter(|pair| pair.source != pair.leecher) {
            let sources = self.weights.entry(pair.leecher).or_default();
            if sources.len() == PAIRS_MAX && !sources.contains_key(&pair.source) {
                // Near pairs are the rarer, and hold a rack together.
                let worth = |weight: f64| if weight > 0.0 { weight + WEIGHT_MAX } else { -weight };
                let weakest = sources.iter().min_by(|a, b| worth(*a.1).total_cmp(&worth(*b.1)));
                let (&weakest, _) = weakest.expect("the list is full");
                sources.remove(&weakest);
            }
            let weight = sources.entry(pair.source).or_default();
            *weight = (*weight + if pair.is_near { 1.0 } else { -1.0 }).clamp(-WEIGHT_MAX, WEIGHT_MAX);
        }
        self.regroup();
    }

    fn pairs(&self) -> impl Iterator<Item = ([NodeId; 2], f64)> + Clone {
        let worth = |weight: f64| if weight < 0.0 { FAR_WORTH * weight } else { weight };
        self.weights.iter().flat_map(move |(&leecher, sources)| {
            sources.iter().map(move |(&source, &weight)| ([source, leecher], worth(weight)))
        })
    }

    fn regroup(&mut self) {
        self.groups = Groups::new(self.pairs());
        let rack_of = self.groups.leaders();
        let explains = |is_near: bool| {
            let pairs = self.pairs().filter(|&(_, weight)| (weight > 0.0) == is_near);
            let fits = |[one, other]: [NodeId; 2]| (rack_of[&one] == rack_of[&other]) == is_near;
            let margins = pairs.map(|(pair, weight)| weight.abs() * (f64::from(fits(pair)) - EXPLAINED_MIN));
            margins.sum::<f64>() > 0.0
        };
        let shared: Vec<usize> = self.groups.sizes().filter(|&size| size > 1).collect();
        let has_shape = self.groups.sizes().count() > 1 && 3 * shared.iter().sum::<usize>() >= rack_of.len();
        let holds = has_shape && (self.are_known() || explains(true) && explains(false));
        self.rack_of = if holds { rack_of } else { BTreeMap::new() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_place_of_a_sender_holds_from_two_sends_that_agree_until_the_next_test() {
        let pair =
            |source, leecher, is_near| Pair { source: NodeId(source), leecher: NodeId(leecher), is_near };
        let mut racks = Racks::default();
        racks.add(&[pair(1, 2, true), pair(3, 4, true), pair(1, 3, false)]);
        let address = IpAddr::from([10, 0, 0, 1]);
        let known = [3, 1, 2].map(|neighbour| {
            racks.add_sender(address, NodeId(neighbour));
            racks.neighbour_of_sender(address)
        });
        assert_eq!(known, [None, None, Some(NodeId(2))]);
        assert_eq!(racks.neighbour_of_sender([10, 0, 0, 2].into()), None);

        while !racks.begin_send() {}
        assert_eq!(racks.neighbour_of_sender(address), None);
    }
}
