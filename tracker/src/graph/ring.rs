//! A ring of all leechers, fed by the origin. It brings each block that any of them holds to all, and
//! takes only one slot of each, so it fits every max degree.

use rand::RngExt;
use strew_protocol::{
    Seconds,
    spec::{Plan, Strategy},
};

use super::{Graph, Zone, links::V};

impl Graph {
    /// Drops every link. The next `settle` makes a chain, whose last node also feeds its first.
    pub fn form_ring(&mut self) {
        self.start_over(&Plan::new(Strategy::Chain, None));
        self.is_ring = true;
    }

    /// Drops every link and complaint. The next `settle` places the same nodes by `plan`.
    pub fn start_over(&mut self, plan: &Plan) {
        let mut graph = Self::new(plan, self.rng.random());
        let mut zone_names = vec![&Zone::Unknown; self.zones.len()];
        for (name, &zone) in &self.zones {
            zone_names[zone] = name;
        }
        for v in self.links.present() {
            let zone = zone_names[self.swarm.zone_of(v)].clone();
            match Some(v) == self.origin {
                true => graph.add_origin(self.nodes[v], zone),
                false => graph.add(self.nodes[v], zone, self.links.vertices[v].complete),
            }
        }
        // Those that get no new link must still hear that the old ones have gone.
        graph.links.new_sources = graph.links.present().collect();
        graph.links.new_leechers = graph.links.present().collect();
        *self = graph;
    }

    /// Whether every leecher has a path from the origin and from every other leecher.
    pub fn is_closed_ring(&self) -> bool {
        self.ring_ends().is_some_and(|(first, last)| first == last || self.links.edge(last, first).is_some())
    }

    /// Returns false if the ring has to stay open for now.
    pub(super) fn close_ring(&mut self, now: Seconds) -> bool {
        if let Some((first, last)) = self.ring_ends()
            && first != last
            && self.links.has_room(last)
            && !self.links.is_paused(first, last, now)
        {
            self.links.link(last, first, 0, 1);
        }
        self.is_closed_ring()
    }

    /// The first and the last node of the origin's chain, if that takes in every leecher.
    fn ring_ends(&self) -> Option<(V, V)> {
        let next = |&v: &V| {
            let edge = self.links.vertices[v].leechers.iter().find(|edge| edge.mask != 0)?;
            Some(edge.other)
        };
        let chain: Vec<V> = std::iter::successors(next(&self.origin?), next).collect();
        let is_whole = self.is_ring && chain.len() == self.links.unfinished().count();
        is_whole.then_some((*chain.first()?, *chain.last()?))
    }
}
