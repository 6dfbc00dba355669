//! A random mesh inside each zone, and a few links between zones.
//!
//! Every source is the one with the fewest leechers for its uplink. The picture decides which nodes are fit to be
//! chosen at all, and where more links are needed.

mod deal;
mod helpers;
mod inlets;
mod mesh;
mod origin;
mod probes;
mod repair;

use std::collections::{BTreeMap, BTreeSet};

use rand::{RngExt, seq::SliceRandom};
use rand_chacha::ChaCha8Rng;
use strew_protocol::{
    Seconds,
    spec::{Plan, Share},
};

use self::{inlets::Inlets, origin::Route};
use super::links::{Edge, Links, V};
use crate::picture::{Reading, Supply};

const STRIPES_MAX: u32 = Share::COUNT_MAX as u32;
const SOURCES_MAX: usize = 16;
/// A source is the emptiest of this many. The emptiest of all would be the newest, and latecomers
/// would form a chain.
const SAMPLE: usize = 24;
/// A node is given blocks that others wait for if it has this part of the best one's fitness, and keeps that
/// duty until it falls below the second part.
const FIT: f64 = 0.55;
const UNFIT: f64 = 0.33;
/// An uplink with this part of a healthy one's speed gets the max degree of leechers. A weaker one gets fewer.
const FULL_QUOTA: f64 = 2.0 / 3.0;
/// A weaker uplink gets no leecher. It is needed for the node's own requests and acknowledgements.
const UPLINK_MIN: f64 = 0.05;

pub type Zone = usize;
/// The peers of each zone that has any.
type Members = BTreeMap<Zone, Vec<V>>;

pub struct Swarm {
    sources_wanted: usize,
    nodes: Vec<Node>,
    route: Route,
    inlets: Inlets,
    /// Further links for nodes that fall behind, by leecher and source.
    helpers: BTreeSet<(V, V)>,
    /// Links without which a leecher had no path, by leecher and source.
    repairs: BTreeSet<(V, V)>,
    /// Extra inlets have filled the uplink of the origin's zone, which gives no more of them.
    is_home_overdrawn: bool,
    /// Links that show whether two zones are one, by those zones.
    probes: BTreeMap<[Zone; 2], Probe>,
    has_zones: bool,
    /// A node has changed its zone since the last review.
    has_moves: bool,
    is_measured: bool,
}

#[derive(Clone, Default)]
struct Node {
    zone: Zone,
    /// It has arrived since the last `settle`.
    is_new: bool,
    /// The other leechers in its zone.
    neighbours: usize,
    reading: Reading,
    supplies: Vec<Supply<V>>,
    /// The blocks that its own zone has for it.
    backlog: f64,
    /// The lag of the neediest leecher that its uplink has lately held back.
    pressure: f64,
}

#[derive(Clone, Copy)]
struct Probe {
    source: V,
    leecher: V,
}

impl Swarm {
    /// An inlet shares its source's uplink equally with up to the max degree of links, so it cannot
    /// carry more than that part of the blocks.
    pub fn stripes(max_degree: u32) -> u8 {
        max_degree.min(STRIPES_MAX) as u8
    }

    pub fn new(plan: &Plan) -> Self {
        // The remaining third of the slots is for inlets, helpers and latecomers.
        let sources_wanted = (plan.max_degree as usize * 2 / 3).clamp(1, SOURCES_MAX).min(plan.breadth());
        Self {
            sources_wanted,
            nodes: Vec::new(),
            route: Route::default(),
            inlets: Inlets::default(),
            helpers: BTreeSet::new(),
            repairs: BTreeSet::new(),
            is_home_overdrawn: false,
            probes: BTreeMap::new(),
            has_zones: false,
            has_moves: false,
            is_measured: false,
        }
    }

    pub fn add(&mut self, v: V, zone: Zone) {
        self.nodes.resize(self.nodes.len().max(v + 1), Node::default());
        self.nodes[v] = Node { zone, is_new: true, ..Node::default() };
    }

    pub fn set_reading(&mut self, v: V, reading: Reading, supplies: Vec<Supply<V>>) {
        self.nodes[v].reading = reading;
        self.nodes[v].supplies = supplies;
    }

    /// The next `review` drops the links that now cross zones.
    pub fn move_to(&mut self, v: V, zone: Zone) {
        self.has_moves |= std::mem::replace(&mut self.nodes[v].zone, zone) != zone;
    }

    pub fn zone_of(&self, v: V) -> Zone {
        self.nodes[v].zone
    }

    pub fn has_zones(&self) -> bool {
        self.has_zones
    }

    /// Whether `leecher` could get a source that it neither has nor avoids in place of this one.
    pub fn has_alternative(&self, links: &Links, source: V, leecher: V) -> bool {
        let is_near = |v: V| !self.has_zones || self.is_mesh_link(v, leecher);
        !is_near(source) || links.present().any(|v| is_near(v) && fits(links, v, leecher))
    }

    /// Adds the links that are missing. Returns false if a leecher has to wait for a source.
    pub fn settle(
        &mut self,
        links: &mut Links,
        origin: Option<V>,
        now: Seconds,
        rng: &mut ChaCha8Rng,
    ) -> bool {
        let mut members = self.members(links, origin);
        self.has_zones = members.len() > 1;
        for members in members.values_mut() {
            members.shuffle(rng);
            let leechers = members.iter().filter(|&&v| !links.vertices[v].complete).count();
            for &v in members.iter() {
                self.nodes[v].neighbours = leechers - usize::from(!links.vertices[v].complete);
            }
        }
        self.choose_route(&members, origin);
        if let Some(origin) = origin {
            self.settle_origin(links, &members, origin);
        }
        self.settle_inlets(links, &members, origin, now, rng);
        for members in members.values() {
            self.fill_mesh(links, members, now, rng);
        }
        for node in &mut self.nodes {
            node.is_new = false;
        }
        self.repair(links, &members, now)
    }

    /// Corrects the links by new readings. The next `settle` fills the gaps that this leaves.
    pub fn review(&mut self, links: &mut Links, origin: Option<V>, rng: &mut ChaCha8Rng) {
        self.is_measured = true;
        if std::mem::take(&mut self.has_moves) {
            self.follow_moves(links, origin);
        }
        let members = self.members(links, origin);
        for members in members.values() {
            self.keep_quotas(links, members);
        }
        for members in members.values() {
            self.even_out(links, members);
        }
        self.review_helpers(links, &members, origin, rng);
    }

    fn follow_moves(&mut self, links: &mut Links, origin: Option<V>) {
        self.route.has_fed_away = true;
        self.helpers.clear();
        for leecher in links.unfinished().collect::<Vec<_>>() {
            for Edge { other: source, .. } in links.vertices[leecher].sources.clone() {
                let stays = Some(source) == origin
                    || self.is_mesh_link(source, leecher)
                    || self.inlets.contains(source, leecher)
                    || self.is_probe(source, leecher);
                if !stays {
                    links.unlink(source, leecher);
                }
            }
        }
    }

    fn members(&self, links: &Links, origin: Option<V>) -> Members {
        let mut members = Members::new();
        for v in links.present().filter(|&v| Some(v) != origin) {
            members.entry(self.zone_of(v)).or_default().push(v);
        }
        members
    }

    fn is_mesh_link(&self, source: V, leecher: V) -> bool {
        self.zone_of(source) == self.zone_of(leecher)
    }

    fn reading(&self, v: V) -> &Reading {
        &self.nodes[v].reading
    }

    fn best<'a>(&self, nodes: impl IntoIterator<Item = &'a V>, measure: impl Fn(&Reading) -> f64) -> f64 {
        nodes.into_iter().map(|&v| measure(self.reading(v))).fold(0.0, f64::max)
    }

    /// Those that have at least this part of the best one's measure.
    fn near_best(&self, nodes: &[V], part: f64, measure: impl Fn(&Reading) -> f64) -> Vec<V> {
        let best = self.best(nodes, &measure);
        nodes.iter().copied().filter(|&v| measure(self.reading(v)) >= part * best).collect()
    }

    /// The leechers that the node's uplink is good for.
    fn quota(&self, links: &Links, v: V) -> u32 {
        let uplink = self.reading(v).speeds.uplink;
        if uplink < UPLINK_MIN {
            0
        } else {
            (uplink / FULL_QUOTA * f64::from(links.max_degree)).ceil() as u32
        }
    }

    /// The source's leechers, with `more` of them, for its uplink. Small differences between uplinks are noise.
    fn crowding(&self, links: &Links, source: V, more: u32) -> f64 {
        let uplink = self.reading(source).speeds.uplink;
        f64::from(links.vertices[source].load + more) / if uplink >= FIT { 1.0 } else { uplink }
    }

    fn can_take(&self, links: &Links, source: V, leecher: V) -> bool {
        fits(links, source, leecher)
            && links.vertices[source].load < self.quota(links, source)
            && (self.is_mesh_link(source, leecher) || self.has_export_slot(links, source))
    }

    /// Some slots are kept for the node's own zone, which gets its stripes from nobody else.
    fn has_export_slot(&self, links: &Links, source: V) -> bool {
        let leechers = links.vertices[source].leechers.iter();
        let exports = leechers.filter(|edge| !self.is_mesh_link(source, edge.other)).count();
        let kept = self.nodes[source].neighbours.min(self.sources_wanted / 4);
        exports + kept < links.max_degree as usize
    }

    /// Of a sample, the source with the fewest leechers for its uplink. `pool` must be in random order.
    fn emptiest(
        &self,
        links: &Links,
        pool: &[V],
        leecher: V,
        is_good: impl Fn(V) -> bool,
        rng: &mut ChaCha8Rng,
    ) -> Option<V> {
        let (before, after) = pool.split_at(rng.random_range(0..=pool.len()));
        let looked_at = after.iter().chain(before).copied().take(16 * SAMPLE);
        let sample = looked_at.filter(|&v| self.can_take(links, v, leecher) && is_good(v)).take(SAMPLE);
        sample.min_by(|&a, &b| self.crowding(links, a, 1).total_cmp(&self.crowding(links, b, 1)))
    }
}

pub fn is_open(links: &Links, source: V, leecher: V) -> bool {
    source != leecher
        && links.vertices[source].present
        && links.has_room(source)
        && links.edge(source, leecher).is_none()
}

fn fits(links: &Links, source: V, leecher: V) -> bool {
    is_open(links, source, leecher) && !links.avoids(leecher, source)
}
