//! The links inside one zone.

use std::collections::VecDeque;

use rand_chacha::ChaCha8Rng;
use strew_protocol::Seconds;

use super::{SAMPLE, Swarm, fits, is_open};
use crate::graph::links::{Edge, Links, V};

/// The most sources that a node has in its own zone while there are others, whose inlets need slots too.
const ZONE_SOURCES_MAX: usize = 8;
/// A leecher is moved if its new source would still have this many fewer than the old one has.
const UNEVEN: f64 = 2.0;
/// The leechers that one source loses in a round, at most.
const MOVES_MAX: usize = 8;
/// A source takes over leechers only if it has this part of the blocks of the one that loses them.
const CAUGHT_UP: f64 = 0.9;

impl Swarm {
    /// Brings each leecher up to its number of sources in its own zone.
    pub(super) fn fill_mesh(&self, links: &mut Links, members: &[V], now: Seconds, rng: &mut ChaCha8Rng) {
        let wanted =
            if self.has_zones { self.sources_wanted.min(ZONE_SOURCES_MAX) } else { self.sources_wanted };
        let leechers: Vec<V> = members.iter().copied().filter(|&v| !links.vertices[v].complete).collect();
        let is_established = |&v: &V| !self.nodes[v].is_new || links.vertices[v].complete;
        let established: Vec<V> = members.iter().copied().filter(is_established).collect();
        let all = links.full_mask();
        for round in 0..wanted {
            for &leecher in &leechers {
                let counts = |edge: &&Edge| edge.mask == all && !self.is_addition(edge.other, leecher);
                if links.vertices[leecher].sources.iter().filter(counts).count() > round {
                    continue;
                }
                let is_usable = |v: V| self.is_mesh_link(v, leecher) && is_open(links, v, leecher);
                // A group of latecomers must not feed only itself.
                let source = (round <= wanted / 4)
                    .then(|| self.emptiest(links, &established, leecher, |_| true, rng))
                    .flatten()
                    .or_else(|| self.emptiest(links, members, leecher, |_| true, rng))
                    .or_else(|| links.forgiven(leecher, now, is_usable));
                if let Some(source) = source {
                    links.link(source, leecher, all, 1);
                }
            }
        }
        // A latecomer's uplink is of use too.
        for &source in leechers.iter().filter(|&&v| self.nodes[v].is_new) {
            for &leecher in leechers.iter().cycle().skip(source % leechers.len()).take(leechers.len()) {
                if links.vertices[source].leechers.len() >= wanted / 4 {
                    break;
                }
                if links.vertices[leecher].sources.len() <= wanted * 3 / 2 && fits(links, source, leecher) {
                    links.link(source, leecher, all, 1);
                }
            }
        }
    }

    /// Whether the link comes on top of the mesh.
    fn is_addition(&self, source: V, leecher: V) -> bool {
        self.helpers.contains(&(leecher, source))
            || self.inlets.contains(source, leecher)
            || self.is_probe(source, leecher)
    }

    /// Whether the leecher may have no other way to its blocks. A link without stripes seeks those that are forgotten.
    fn is_lifeline(&self, source: V, leecher: &Edge) -> bool {
        leecher.mask == 0 || self.repairs.contains(&(leecher.other, source))
    }

    /// Takes from weak uplinks the leechers that would wait for them.
    pub(super) fn keep_quotas(&self, links: &mut Links, members: &[V]) {
        for &source in members {
            // One more than the quota stays, or noise in the estimate would move links in every round.
            let quota = self.quota(links, source);
            while links.vertices[source].load > quota + quota.min(1) {
                let leechers =
                    links.vertices[source].leechers.iter().filter(|edge| !self.is_lifeline(source, edge));
                let richest = leechers.max_by_key(|edge| links.vertices[edge.other].sources.len());
                let Some(&Edge { other: richest, .. }) = richest else { break };
                links.unlink(source, richest);
            }
        }
    }

    /// Moves leechers from the sources that have the most for their uplink to those that have the fewest.
    pub(super) fn even_out(&self, links: &mut Links, members: &[V]) {
        let mut sources = members.to_vec();
        sources.sort_by(|&a, &b| self.crowding(links, a, 0).total_cmp(&self.crowding(links, b, 0)));
        let mut sources = VecDeque::from(sources);
        while let Some(crowded) = sources.pop_back() {
            for _ in 0..MOVES_MAX {
                let Some((place, leecher)) = self.best_move(links, crowded, &sources) else { break };
                let taker = sources.remove(place).expect("the place is in the list");
                links.unlink(crowded, leecher);
                links.link(taker, leecher, links.full_mask(), 1);
                let crowding = self.crowding(links, taker, 0);
                sources.insert(sources.partition_point(|&v| self.crowding(links, v, 0) <= crowding), taker);
            }
        }
    }

    /// The place among `sources` of one that should take a leecher from `crowded`, and that leecher.
    fn best_move(&self, links: &Links, crowded: V, sources: &VecDeque<V>) -> Option<(usize, V)> {
        let is_taker = |v: V| {
            let reading = self.reading(v);
            self.crowding(links, v, 1) + UNEVEN <= self.crowding(links, crowded, 0)
                && links.vertices[v].load + 1 < links.max_degree
                && links.vertices[v].load < self.quota(links, v)
                && !reading.is_silent
                && !reading.is_own_limit
                && reading.progress > CAUGHT_UP * self.reading(crowded).progress
        };
        // The last leecher stays, since it takes a link to measure the uplink.
        let leechers = Some(&links.vertices[crowded].leechers).filter(|leechers| leechers.len() > 1)?;
        let is_movable = |&v: &V| self.is_mesh_link(crowded, v) && !self.is_addition(crowded, v);
        let movable = leechers
            .iter()
            .filter(|edge| !self.is_lifeline(crowded, edge))
            .map(|edge| edge.other)
            .filter(is_movable);
        let takers = (0..sources.len().min(SAMPLE)).filter(|&place| is_taker(sources[place]));
        let moves = takers.filter_map(|place| {
            let leecher = movable.clone().find(|&leecher| fits(links, sources[place], leecher))?;
            Some((place, leecher))
        });
        let crowding = |place: usize| self.crowding(links, sources[place], 1);
        moves.min_by(|a, b| crowding(a.0).total_cmp(&crowding(b.0)))
    }
}
