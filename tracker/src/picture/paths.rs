//! What the picture says of the paths between nodes: which cross a full uplink, and which stay behind it.

use std::collections::BTreeMap;

use strew_protocol::spec::NodeId;

use super::{Link, Picture};
use crate::racks::{Pair, Sightings};

/// Links that stay in a rack are at least this many times faster than those that cross its full uplink.
const CONTRAST: f64 = 2.5;
/// Less will do where the zones are known, and the question is only which of them a link leaves.
const ZONE_CONTRAST: f64 = 2.0;
/// A link with this part of a healthy node's rate shows that both of its ends are fast.
const FAST: f64 = 0.2;
/// A node crawls if it gets less than this part of a healthy node's rate.
const CRAWL: f64 = 0.75;
/// The first leecher that is ready has the origin to itself, wherever it is. By this many blocks, that has faded.
const ORIGIN_EVIDENCE_BLOCKS: u32 = 80;

/// A fast link shows nothing unless one of its ends is behind a full uplink. Then this part of that end's links are far.
const FAR_PART_MIN: f64 = 0.35;

/// The links at a node's uplink, or at its downlink.
#[derive(Default)]
struct Spread {
    links: usize,
    best: f64,
    far_rates: Vec<f64>,
}

#[derive(Default)]
struct Spreads {
    uplinks: BTreeMap<NodeId, Spread>,
    downlinks: BTreeMap<NodeId, Spread>,
}

impl Picture {
    /// Of the links between the nodes that `counts`.
    pub fn sightings(&self, counts: impl Fn(NodeId) -> bool) -> Sightings {
        let links = self.links().filter(|&(id, link)| counts(id) && counts(link.source()));
        let mut spreads = Spreads::default();
        for (leecher, link) in links.clone() {
            for end in spreads.ends(leecher, link) {
                end.links += 1;
                end.best = end.best.max(link.rate());
            }
        }
        let fast = FAST * self.full_rate;
        let mut sightings = Sightings::default();
        for (leecher, link) in links.clone() {
            let ends = spreads.ends(leecher, link);
            // A node that is alone in its zone has no link that could show it to be fast.
            let best = if link.crosses_zones {
                ends[0].best.max(ends[1].best)
            } else {
                ends[0].best.min(ends[1].best)
            };
            sightings.fast_ended += usize::from(best > fast);
            if link.is_busy && best > fast && link.rate_max() < fast.min(best / CONTRAST) {
                ends.into_iter().for_each(|end| end.far_rates.push(link.rate_max()));
                sightings.pairs.push(Pair { source: link.source(), leecher, is_near: false });
                sightings.crawling += usize::from(self.nodes[&leecher].reading.pace < CRAWL);
            }
        }
        for (leecher, link) in links.filter(|(_, link)| link.blocks >= 2.0 && link.rate() > fast) {
            let stands_out = |end: &&mut Spread| {
                end.far_rates.len() as f64 >= FAR_PART_MIN * end.links as f64
                    && end.far_rates.iter().all(|rate| link.rate() > CONTRAST * rate)
            };
            if spreads.ends(leecher, link).iter().any(stands_out) {
                sightings.pairs.push(Pair { source: link.source(), leecher, is_near: true });
            }
        }
        sightings
    }

    /// A zone's uplink is full if most links that leave it are much slower than their sources' links inside it. Without
    /// links of both kinds, it stays as it was.
    pub(super) fn update_zone_uplinks(&mut self) {
        let mut inside: BTreeMap<NodeId, f64> = BTreeMap::new();
        for (_, link) in self.links().filter(|(_, link)| !link.crosses_zones && link.blocks >= 1.0) {
            let best = inside.entry(link.source()).or_default();
            *best = best.max(link.rate());
        }
        let mut votes: BTreeMap<Option<usize>, i32> = BTreeMap::new();
        let crossing = self.links().filter(|(_, link)| link.crosses_zones && link.blocks >= 1.0);
        for (_, link) in crossing.filter(|(leecher, _)| !self.nodes[leecher].reading.is_own_limit) {
            if let Some((source, best)) = self.nodes.get(&link.source()).zip(inside.get(&link.source())) {
                *votes.entry(source.zone).or_default() +=
                    if ZONE_CONTRAST * link.rate_max() < *best { 1 } else { -1 };
            }
        }
        for node in self.nodes.values_mut() {
            if let Some(&votes) = votes.get(&node.zone) {
                node.reading.is_zone_full = votes > 0;
            }
        }
    }

    /// The leecher that the origin reaches much faster than all of its leechers in other zones.
    pub fn origin_neighbour(&self) -> Option<NodeId> {
        if self.most_blocks < ORIGIN_EVIDENCE_BLOCKS {
            return None;
        }
        let links = self.links().filter(|(_, link)| link.source() == self.origin && link.busy > 0.0);
        let (nearest, best) = links.clone().max_by(|a, b| a.1.rate().total_cmp(&b.1.rate()))?;
        let others = links.filter(|(id, _)| self.nodes[id].zone != self.nodes[&nearest].zone);
        let next = others.map(|(_, link)| link.rate_max()).reduce(f64::max)?;
        (best.rate() > ZONE_CONTRAST * next).then_some(nearest)
    }
}

impl Spreads {
    fn ends(&mut self, leecher: NodeId, link: &Link) -> [&mut Spread; 2] {
        [self.uplinks.entry(link.source()).or_default(), self.downlinks.entry(leecher).or_default()]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use strew_protocol::control::{LinkMeasurement, Measurement};

    use super::*;
    use crate::picture::Speeds;

    const ORIGIN: NodeId = NodeId(0);
    const NEAR: NodeId = NodeId(1);
    const FAR: NodeId = NodeId(2);

    #[test]
    fn a_head_start_makes_no_leecher_a_neighbour_of_the_origin() {
        let mut picture = Picture::new(ORIGIN);
        picture.add(NEAR, Speeds::default());
        picture.add(FAR, Speeds::default());
        let mut held_blocks = 0;
        let neighbours = [(1, 23), (22, 8), (24, 6), (24, 6)].map(|(near_blocks, far_blocks)| {
            held_blocks += near_blocks + far_blocks;
            for (leecher, blocks) in [(NEAR, near_blocks), (FAR, far_blocks)] {
                let link = LinkMeasurement { source: ORIGIN, blocks, busy_micros: 200_000, backlog: 0 };
                picture.record(leecher, &Measurement { micros: 200_000, held_blocks, links: vec![link] });
            }
            assert!(picture.update(&BTreeSet::new(), |node| Some(node.0 as usize)));
            picture.origin_neighbour()
        });
        assert_eq!(neighbours, [None, None, Some(NEAR), Some(NEAR)]);
    }
}
