//! The zone of each node in one broadcast: its label, or else the rack that it has been found in.

use std::{cmp::Reverse, collections::BTreeMap, net::IpAddr};

use strew_protocol::spec::NodeId;

use super::Broadcast;
use crate::{
    graph::Zone,
    membership::{Membership, Node},
};

/// A shorter send would be over before it has shown whether the racks still hold.
const TEST_BLOCKS_MIN: u64 = 512;
/// A test that has met no scarce uplink in this many rounds has disproved the racks.
const TEST_ROUNDS: u32 = 6;
/// The larger racks that one rack is compared with at a time.
const PROBES_PER_RACK: usize = 4;
/// It is compared only with this many of the largest.
const PROBED_RACKS_MAX: usize = 256;

#[derive(Default)]
pub struct Zoning {
    /// While the broadcast runs as if no racks had been found, the rounds that it has measured.
    test_rounds: Option<u32>,
    /// A peer in the rack of an origin that has no label.
    origin_neighbour: Option<NodeId>,
    /// The rack in which earlier sends have found its host.
    origin_rack: Option<NodeId>,
    /// Its address, until this send has found it a neighbour.
    unplaced_address: Option<IpAddr>,
}

impl Broadcast {
    /// Now and then, has a new send start without the racks that were found, to see whether they still hold.
    pub fn consider_rack_test(&mut self, nodes: &mut Membership) {
        let plan = &self.hold.spec.plan;
        let is_long = plan.size.is_some_and(|size| plan.block_size.count(size) >= TEST_BLOCKS_MIN);
        if self.graph.is_swarm() && is_long && plan.max_rate.is_none() && self.rack_sizes(nodes).len() > 1 {
            self.zoning.test_rounds = nodes.change_racks(|racks| racks.begin_send()).then_some(0);
        }
    }

    /// Has an origin without a label start in the rack where earlier sends from its address have been found.
    pub fn recall_origin(&mut self, address: IpAddr, nodes: &Membership) {
        let neighbour = nodes.racks().neighbour_of_sender(address).filter(|id| self.members.contains_key(id));
        self.zoning.origin_rack = neighbour.and_then(|id| nodes.get(id)?.rack);
        match self.zoning.origin_rack {
            Some(_) => self.zoning.origin_neighbour = neighbour,
            None => self.zoning.unplaced_address = Some(address),
        }
    }

    pub(super) fn first_zone_of_origin(&self) -> Zone {
        match (self.sender.as_ref().and_then(|sender| sender.record.zone.clone()), self.zoning.origin_rack) {
            (Some(label), _) => Zone::Labelled(label),
            (None, Some(rack)) => Zone::Found(rack),
            (None, None) => Zone::Outside,
        }
    }

    pub(super) fn zone_of(&self, node: &Node) -> Zone {
        match (&node.record.profile.zone, node.rack) {
            (Some(label), _) => Zone::Labelled(label.clone()),
            (None, Some(rack)) if self.zoning.test_rounds.is_none() => Zone::Found(rack),
            (None, _) => Zone::Unknown,
        }
    }

    /// Learns from the last round, and moves nodes to their racks. Returns the pairs of zones that may be one.
    pub(super) fn find_racks(&mut self, nodes: &mut Membership) -> Vec<[Zone; 2]> {
        let sightings = self.picture.sightings(|id| nodes.get(id).is_some_and(Node::needs_rack));
        let is_scarce = sightings.show_scarce_uplinks();
        self.zoning.test_rounds = self.zoning.test_rounds.filter(|_| !is_scarce).map(|rounds| rounds + 1);
        if self.zoning.test_rounds.take_if(|rounds| *rounds == TEST_ROUNDS).is_some() {
            nodes.change_racks(|racks| racks.forget(|id| self.members.contains_key(&id)));
        }
        let is_unfinished =
            sightings.show_crawl() && self.zoning.test_rounds.is_none() && nodes.racks().are_known();
        if is_scarce || is_unfinished {
            nodes.change_racks(|racks| racks.add(&sightings.pairs));
        }
        for (id, node) in nodes.all() {
            self.graph.move_to(id, self.zone_of(node));
        }
        self.place_origin(nodes);
        if is_unfinished { self.open_questions(nodes) } else { Vec::new() }
    }

    fn place_origin(&mut self, nodes: &mut Membership) {
        if self.sender.as_ref().is_some_and(|sender| sender.record.zone.is_none()) {
            self.zoning.origin_neighbour = self.picture.origin_neighbour().or(self.zoning.origin_neighbour);
            if let Some(neighbour) = self.zoning.origin_neighbour
                && let Some(address) = self.zoning.unplaced_address.take()
            {
                nodes.change_racks(|racks| racks.add_sender(address, neighbour));
            }
            if let Some(neighbour) = self.zoning.origin_neighbour.and_then(|id| nodes.get(id)) {
                self.graph.move_to(self.hold.spec.origin.node(), self.zone_of(neighbour));
            }
        }
    }

    /// For each rack, some larger ones between which and it no link has been measured.
    fn open_questions(&self, nodes: &Membership) -> Vec<[Zone; 2]> {
        let mut racks = Vec::from_iter(self.rack_sizes(nodes));
        racks.sort_by_key(|&(_, size)| Reverse(size));
        let mut questions = Vec::new();
        for (place, &(rack, _)) in racks.iter().enumerate() {
            let larger = racks[..place.min(PROBED_RACKS_MAX)].iter().map(|&(larger, _)| larger);
            let unknown = larger.filter(|&larger| !nodes.racks().are_apart(larger, rack));
            questions.extend(unknown.take(PROBES_PER_RACK).map(|larger| [larger, rack].map(Zone::Found)));
        }
        questions
    }

    /// The members in each rack that has been found.
    fn rack_sizes(&self, nodes: &Membership) -> BTreeMap<NodeId, usize> {
        let mut sizes = BTreeMap::new();
        for rack in self.members.keys().filter_map(|&id| nodes.get(id)?.rack) {
            *sizes.entry(rack).or_default() += 1;
        }
        sizes
    }
}
