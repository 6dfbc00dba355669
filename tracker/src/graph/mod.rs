//! Source selection for one broadcast: every strategy goes by leecher count under the max degree.
//!
//! Changes only leave gaps. [`Graph::settle`] fills them all in one pass, so that nodes which
//! arrive together are placed together.

mod forest;
mod links;
mod ring;
mod swarm;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use strew_protocol::{
    Seconds,
    control::Complaint,
    name::Name,
    spec::{NodeId, Plan, Share, Strategy},
};

use self::{
    links::{Edge, Links, V},
    swarm::Swarm,
};
use crate::picture::{Picture, Supply};

/// How long a source stays out of the question after a complaint, when there is no other.
const BROKEN_PAUSE: Seconds = 1.0;
const CORRUPT_PAUSE: Seconds = 10.0;
const SPARES: usize = 4;

pub struct Graph {
    strategy: Strategy,
    is_spooled: bool,
    is_ring: bool,
    links: Links,
    swarm: Swarm,
    vertices: BTreeMap<NodeId, V>,
    nodes: Vec<NodeId>,
    zones: BTreeMap<Zone, usize>,
    origin: Option<V>,
    rng: ChaCha8Rng,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Zone {
    /// The peers without a label that have not been found in a rack.
    Unknown,
    /// An origin without a label, which need not be near those peers.
    Outside,
    Labelled(Name),
    /// A rack that the tracker has found, by one of its nodes.
    Found(NodeId),
}

/// What [`Graph::settle`] did.
pub struct Settled {
    /// Unfinished leechers whose sources have changed.
    pub leechers: Vec<NodeId>,
    pub origin_changed: bool,
    /// Someone waits for a source, and may get one as time passes.
    pub waiting: bool,
}

impl Graph {
    pub fn new(plan: &Plan, seed: u64) -> Self {
        // With so few slots each leecher gets one source, and such a swarm is a tree.
        let strategy = if plan.strategy == Strategy::Swarm && plan.max_degree < 3 {
            Strategy::Tree
        } else {
            plan.strategy
        };
        let stripes = match strategy {
            Strategy::Swarm => Swarm::stripes(plan.max_degree),
            Strategy::Stripes => plan.max_degree as u8,
            Strategy::Tree | Strategy::Chain | Strategy::Central => 1,
        };
        Self {
            strategy,
            is_spooled: plan.spooled,
            is_ring: false,
            links: Links::new(stripes, plan.max_degree),
            swarm: Swarm::new(plan),
            vertices: BTreeMap::new(),
            nodes: Vec::new(),
            zones: BTreeMap::new(),
            origin: None,
            rng: ChaCha8Rng::seed_from_u64(seed),
        }
    }

    pub fn add_origin(&mut self, node: NodeId, zone: Zone) {
        self.add(node, zone, true);
        self.origin = self.vertex(node);
    }

    pub fn add(&mut self, node: NodeId, zone: Zone, complete: bool) {
        let v = *self.vertices.entry(node).or_insert_with(|| {
            self.nodes.push(node);
            self.nodes.len() - 1
        });
        if Some(v) == self.origin {
            return;
        }
        if self.vertex(node).is_none() {
            let zone = self.zone_number(zone);
            self.swarm.add(v, zone);
            self.links.add(v);
        }
        match complete {
            true => self.links.finish(v),
            false => self.links.vertices[v].complete = false,
        }
    }

    /// Counts the node's sources as changed, if it is among the links.
    pub fn repeat_sources(&mut self, node: NodeId) {
        self.links.new_sources.extend(self.vertex(node));
    }

    pub fn remove(&mut self, node: NodeId) {
        if let Some(v) = self.vertex(node) {
            self.links.remove(v);
            self.origin.take_if(|origin| *origin == v);
        }
    }

    /// The complainer loses the link and gets another. Nobody is evicted.
    pub fn complain(&mut self, node: NodeId, complaint: Complaint, now: Seconds) {
        let (other, pause) = match complaint {
            Complaint::Broken(other) | Complaint::Slow(other) => (other, BROKEN_PAUSE),
            Complaint::Corrupt(other) => (other, CORRUPT_PAUSE),
            Complaint::Starved => return self.rescue(node, now),
        };
        let (Some(v), Some(other)) = (self.vertex(node), self.vertex(other)) else { return };
        let (source, leecher) = if Some(v) == self.origin { (v, other) } else { (other, v) };
        let stays = matches!(complaint, Complaint::Slow(_))
            && match self.strategy {
                Strategy::Swarm => !self.swarm.has_alternative(&self.links, source, leecher),
                strategy => strategy == Strategy::Central,
            };
        if stays || self.links.edge(source, leecher).is_none() {
            return;
        }
        self.links.unlink(source, leecher);
        self.links.avoid(leecher, source, now + pause);
        if self.strategy != Strategy::Swarm && self.links.vertices[leecher].avoided.len() > 1 {
            // The fault may be its own, so no subtree should wait for it.
            self.links.drop_leechers(leecher);
            self.links.relist(leecher);
        }
    }

    /// Finds blocks that a spooling origin has forgotten: lifts the limits on the leecher's links, and
    /// tries one more source at random, in place of the last such try, and one that has everything if there is any. A source that the leecher has
    /// complained of may be the only one with the blocks, so it is tried too once its pause is over.
    fn rescue(&mut self, node: NodeId, now: Seconds) {
        let Some(v) = self.vertex(node).filter(|&v| !self.links.vertices[v].complete) else { return };
        if !std::mem::replace(&mut self.links.vertices[v].is_widened, true) {
            self.links.new_sources.insert(v);
        }
        let fits = |&source: &V| {
            Some(source) != self.origin
                && swarm::is_open(&self.links, source, v)
                && !self.links.is_paused(v, source, now)
        };
        let mut candidates: Vec<V> = self.links.present().filter(fits).collect();
        // Nodes that each fetch other files of a tree have nothing for each other.
        if candidates.iter().any(|&source| self.links.vertices[source].complete) {
            candidates.retain(|&source| self.links.vertices[source].complete);
        }
        // The last try goes even if there is no other, or such links could take every slot for good.
        while let Some(last) = self.links.vertices[v].sources.iter().find(|edge| edge.mask == 0) {
            self.links.unlink(last.other, v);
        }
        if let Some(&source) = candidates.choose(&mut self.rng) {
            self.links.link(source, v, 0, 1);
        }
    }

    /// Takes over what the picture says of one node.
    pub fn copy_reading(&mut self, node: NodeId, picture: &Picture) {
        if let Some((v, reading)) = self.vertex(node).zip(picture.reading(node)) {
            let by_vertex = |Supply { source, backlog, is_short }| {
                Some(Supply { source: self.vertex(source)?, backlog, is_short })
            };
            let supplies = picture.supplies(node).filter_map(by_vertex).collect();
            self.swarm.set_reading(v, reading, supplies);
        }
    }

    /// Has a swarm follow a new picture, with a link to measure between each pair of zones in `probes`. The next
    /// `settle` does the rest.
    pub fn review(&mut self, picture: &Picture, probes: &[[Zone; 2]]) {
        assert!(self.is_swarm(), "the other strategies keep their links");
        for node in self.nodes.clone() {
            self.copy_reading(node, picture);
        }
        self.swarm.review(&mut self.links, self.origin, &mut self.rng);
        let probes: Vec<_> =
            probes.iter().map(|pair| pair.clone().map(|zone| self.zone_number(zone))).collect();
        self.swarm.set_probes(&mut self.links, self.origin, &probes);
    }

    pub fn is_swarm(&self) -> bool {
        self.strategy == Strategy::Swarm
    }

    /// `None` while all peers are in one zone.
    pub fn zone_of(&self, node: NodeId) -> Option<usize> {
        self.vertex(node).filter(|_| self.has_zones()).map(|v| self.swarm.zone_of(v))
    }

    pub fn move_to(&mut self, node: NodeId, zone: Zone) {
        if let Some(v) = self.vertex(node) {
            let zone = self.zone_number(zone);
            self.swarm.move_to(v, zone);
        }
    }

    fn zone_number(&mut self, zone: Zone) -> usize {
        let count = self.zones.len();
        *self.zones.entry(zone).or_insert(count)
    }

    /// Whether blocks travel between zones in stripes.
    pub fn has_zones(&self) -> bool {
        self.swarm.has_zones()
    }

    pub fn settle(&mut self, now: Seconds) -> Settled {
        let mut all_served = match self.strategy {
            Strategy::Swarm => self.swarm.settle(&mut self.links, self.origin, now, &mut self.rng),
            Strategy::Central => self.settle_central(now),
            Strategy::Tree | Strategy::Chain | Strategy::Stripes => forest::settle(&mut self.links, now),
        };
        if self.is_ring {
            all_served &= self.close_ring(now);
        }
        let origin_changed = self.origin.is_some_and(|origin| self.links.new_leechers.contains(&origin));
        self.links.new_leechers.clear();
        let changed = std::mem::take(&mut self.links.new_sources).into_iter();
        let unfinished =
            changed.filter(|&v| self.links.vertices[v].present && !self.links.vertices[v].complete);
        Settled {
            leechers: unfinished.map(|v| self.nodes[v]).collect(),
            origin_changed,
            waiting: !all_served,
        }
    }

    /// Peers that hold the content stand in only for an origin that has gone or cannot be used.
    fn settle_central(&mut self, now: Seconds) -> bool {
        let links = &mut self.links;
        let holders: Vec<V> = links.present().filter(|&v| links.vertices[v].complete).collect();
        let is_orphan = |&v: &V| links.vertices[v].sources.iter().all(|edge| edge.mask == 0);
        let mut all_served = true;
        for leecher in links.unfinished().filter(is_orphan).collect::<Vec<_>>() {
            let is_free = |v: V| links.vertices[v].complete && links.has_room(v);
            let stand_ins = holders.iter().copied().filter(|&v| is_free(v) && !links.avoids(leecher, v));
            let source = match self.origin.filter(|&origin| !links.avoids(leecher, origin)) {
                Some(origin) => is_free(origin).then_some(origin),
                None => stand_ins
                    .min_by_key(|&v| links.vertices[v].load)
                    .or_else(|| links.forgiven(leecher, now, is_free)),
            };
            match source {
                Some(source) => links.link(source, leecher, 1, 1),
                None => all_served = false,
            }
        }
        if self.is_spooled {
            self.add_second_holder(now);
        }
        all_served
    }

    /// A spooling origin waits for two holders of each block. If it feeds only one, a leecher that waits
    /// for a slot becomes the other.
    fn add_second_holder(&mut self, now: Seconds) {
        let links = &mut self.links;
        let Some(origin) = self.origin else { return };
        let [Edge { other: first, .. }] = links.vertices[origin].leechers[..] else { return };
        let second = links.unfinished().find(|&v| v != first && !links.is_paused(v, first, now));
        if let Some(second) = second.filter(|_| links.vertices[first].leechers.is_empty()) {
            links.link(first, second, 0, 1);
        }
    }

    pub fn sources(&self, node: NodeId) -> Vec<(NodeId, Share)> {
        let Some(vertex) = self.vertex(node).map(|v| &self.links.vertices[v]) else { return Vec::new() };
        let widen = |(source, share)| (source, if vertex.is_widened { Share::ALL } else { share });
        self.ends(&vertex.sources).into_iter().map(widen).collect()
    }

    pub fn leechers(&self, node: NodeId) -> Vec<(NodeId, Share)> {
        self.vertex(node).map(|v| self.ends(&self.links.vertices[v].leechers)).unwrap_or_default()
    }

    /// A few other peers, at random.
    pub fn spares(&mut self, node: NodeId) -> Vec<(NodeId, Share)> {
        let Some(leecher) = self.vertex(node) else { return Vec::new() };
        let (count, start) = (self.nodes.len(), self.rng.random_range(0..self.nodes.len()));
        let others = (start..count).chain(0..start).take(16 * SPARES).filter(|&v| {
            let is_new = v != leecher && Some(v) != self.origin && self.links.edge(v, leecher).is_none();
            self.links.vertices[v].present && is_new
        });
        others.take(SPARES).map(|v| (self.nodes[v], Share::ALL)).collect()
    }

    pub fn has_origin(&self) -> bool {
        self.origin.is_some()
    }

    /// Whether some peer holds all of the content.
    pub fn has_holder(&self) -> bool {
        self.links.present().any(|v| self.links.vertices[v].complete && Some(v) != self.origin)
    }

    /// Counts every node that has ever been in the graph.
    pub fn size(&self) -> usize {
        self.nodes.len()
    }

    fn ends(&self, edges: &[Edge]) -> Vec<(NodeId, Share)> {
        edges.iter().map(|edge| (self.nodes[edge.other], self.links.share(edge.mask))).collect()
    }

    fn vertex(&self, node: NodeId) -> Option<V> {
        let v = *self.vertices.get(&node)?;
        self.links.vertices.get(v).is_some_and(|vertex| vertex.present).then_some(v)
    }
}
