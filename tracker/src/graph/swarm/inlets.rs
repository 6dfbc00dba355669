//! Links between zones. Each stripe enters a zone through one node, its gateway, so no block enters twice. A
//! gateway has several inlets from other zones, and takes each block from whichever has it first.

use std::collections::BTreeMap;

use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use strew_protocol::Seconds;

use super::{FIT, Members, Swarm, UNFIT, UPLINK_MIN, Zone, deal::Deal, helpers::FAR_MARGIN, is_open};
use crate::{
    graph::links::{Links, V},
    picture::Reading,
};

/// A relay takes stripes out of the origin's zone if it has this part of the best relay's intake, and keeps them
/// until it falls below the second part.
const EXIT_FIT: f64 = 0.8;
const EXIT_UNFIT: f64 = 0.6;

#[derive(Default)]
pub struct Inlets {
    /// The nodes that take each zone's stripes.
    gateways: BTreeMap<Zone, Deal>,
    /// The relays that take the stripes out of the origin's zone.
    exits: Deal,
    /// By leecher and source.
    links: BTreeMap<(V, V), Inlet>,
}

#[derive(Default, Clone, Copy)]
struct Inlet {
    /// Without it, its stripes may have no path.
    is_required: bool,
    /// Its zone has fallen behind. It may take any of its gateway's stripes out of the origin's zone.
    is_extra: bool,
}

/// The nodes that may send to other zones.
struct Exporters {
    /// The origin's zone, for as long as its uplink is needed for the one copy that must leave it.
    guarded: Option<Zone>,
    /// The best of each zone.
    carriers: Members,
    /// These two are by vertex.
    is_carrier: Vec<bool>,
    may_export: Vec<bool>,
    /// All that are outside the guarded zone, in random order.
    unguarded: Vec<V>,
}

/// Some inlets that a gateway should have.
struct Need {
    gateway: V,
    /// They come from the carriers of this zone, or else from any exporters.
    from: Option<Zone>,
    count: usize,
}

impl Inlets {
    pub fn contains(&self, source: V, leecher: V) -> bool {
        self.links.contains_key(&(leecher, source))
    }

    pub fn is_optional(&self, source: V, leecher: V) -> bool {
        self.links.get(&(leecher, source)).is_some_and(|inlet| !inlet.is_required)
    }

    /// The stripes for which the node is its zone's gateway.
    pub fn stripes(&self, zone: Zone, v: V) -> u16 {
        self.gateways.get(&zone).map_or(0, |deal| deal.mask(v))
    }

    pub fn add_extra(&mut self, source: V, leecher: V) {
        self.links.insert((leecher, source), Inlet { is_extra: true, is_required: false });
    }

    /// By leecher and source.
    pub fn extras(&self) -> Vec<(V, V)> {
        self.links
            .iter()
            .filter(|(_, inlet)| inlet.is_extra && !inlet.is_required)
            .map(|(&ends, _)| ends)
            .collect()
    }

    pub fn remove(&mut self, source: V, leecher: V) {
        self.links.remove(&(leecher, source));
    }

    fn sources(&self, leecher: V) -> impl Iterator<Item = V> {
        self.links.range((leecher, 0)..(leecher + 1, 0)).map(|(&(_, source), _)| source)
    }
}

impl Swarm {
    pub(super) fn settle_inlets(
        &mut self,
        links: &mut Links,
        members: &Members,
        origin: Option<V>,
        now: Seconds,
        rng: &mut ChaCha8Rng,
    ) {
        self.choose_gateways(links, members, origin);
        self.choose_exits(links.stripes, members);
        let exporters = self.exporters(members, origin, rng);
        self.update_masks(links, &exporters);
        let needs = self.needs(&exporters);
        // Every gateway gets its first inlet before any gets its second.
        for rank in 0..self.sources_wanted {
            for need in needs.iter().filter(|need| rank < need.count) {
                self.meet(links, &exporters, need, rank, now, rng);
            }
        }
    }

    /// The nodes that keep up, and of those the ones with the best uplinks.
    fn carriers(&self, nodes: &[V], part: f64) -> Vec<V> {
        let keeping_up = self.near_best(nodes, part, Reading::intake);
        self.near_best(&keeping_up, part, |reading| reading.speeds.uplink)
    }

    /// A zone needs none while the origin feeds it all blocks, or once a fit node in it holds them.
    fn choose_gateways(&mut self, links: &Links, members: &Members, origin: Option<V>) {
        let is_complete = |v: &&V| links.vertices[**v].complete;
        let rivals = members.values().flatten().filter(|v| origin.is_some() || is_complete(v));
        let enough = UNFIT * self.best(rivals, Reading::fitness);
        let fed_zone = origin.map(|origin| self.zone_of(origin)).filter(|_| !self.route.has_fed_away);
        let mut old = std::mem::take(&mut self.inlets.gateways);
        for (&zone, nodes) in members {
            let has_holder = nodes.iter().filter(is_complete).any(|&v| self.reading(v).fitness() >= enough);
            let unfinished: Vec<V> = nodes.iter().filter(|v| !is_complete(v)).copied().collect();
            if !self.has_zones || has_holder || unfinished.is_empty() || Some(zone) == fed_zone {
                continue;
            }
            let takers = self.carriers(&unfinished, FIT);
            let keepers = [self.carriers(&unfinished, UNFIT), takers.clone()].concat();
            let mut deal = old.remove(&zone).unwrap_or_default();
            deal.update(links.stripes, &takers, &keepers);
            self.inlets.gateways.insert(zone, deal);
        }
    }

    fn choose_exits(&mut self, stripes: u8, members: &Members) {
        let intake = |zone: &Zone| self.best(&members[zone], Reading::intake);
        let best = self.route.relays.iter().map(intake).fold(0.0, f64::max);
        let keeping_up = |part: f64| {
            Vec::from_iter(self.route.relays.iter().copied().filter(|zone| intake(zone) >= part * best))
        };
        let takers = keeping_up(EXIT_FIT);
        let keepers = keeping_up(EXIT_UNFIT);
        self.inlets.exits.update(stripes, &takers, &keepers);
    }

    fn exporters(&self, members: &Members, origin: Option<V>, rng: &mut ChaCha8Rng) -> Exporters {
        let home = origin.map(|origin| self.zone_of(origin)).filter(|zone| members.contains_key(zone));
        let guarded =
            home.filter(|_| self.route.relays.iter().all(|zone| self.inlets.gateways.contains_key(zone)));
        let carriers: Members =
            members.iter().map(|(&zone, nodes)| (zone, self.carriers(nodes, UNFIT))).collect();
        let mut may_export = vec![false; self.nodes.len()];
        for &v in members.values().flatten() {
            let reading = self.reading(v);
            may_export[v] =
                !reading.is_silent && !reading.is_own_limit && reading.speeds.uplink >= UPLINK_MIN;
        }
        let mut is_carrier = vec![false; self.nodes.len()];
        for &v in self.route.relays.iter().chain(&home).flat_map(|zone| &carriers[zone]) {
            is_carrier[v] = true;
            may_export[v] = true;
        }
        let is_unguarded = |&v: &V| may_export[v] && Some(self.zone_of(v)) != guarded;
        let mut unguarded: Vec<V> = members.values().flatten().copied().filter(is_unguarded).collect();
        unguarded.shuffle(rng);
        Exporters { guarded, carriers, is_carrier, may_export, unguarded }
    }

    /// The stripes that an inlet between these nodes should carry.
    fn inlet_mask(&self, exporters: &Exporters, source: V, leecher: V) -> u16 {
        if self.is_mesh_link(source, leecher) || !exporters.may_export[source] {
            return 0;
        }
        let zone = self.zone_of(leecher);
        let stripes = self.inlets.stripes(zone, leecher);
        let is_extra = self.inlets.links.get(&(leecher, source)).is_some_and(|inlet| inlet.is_extra);
        if Some(self.zone_of(source)) != exporters.guarded || is_extra {
            stripes
        } else if self.route.is_home_first {
            stripes & self.inlets.exits.mask(zone)
        } else {
            0
        }
    }

    /// Has the inlets that exist follow the gateways. Which of them are required is then decided anew.
    fn update_masks(&mut self, links: &mut Links, exporters: &Exporters) {
        for (leecher, source) in Vec::from_iter(self.inlets.links.keys().copied()) {
            let old = links.edge(source, leecher).map(|edge| edge.mask);
            let new = old.map_or(0, |_| self.inlet_mask(exporters, source, leecher));
            if old != Some(new) || new == 0 {
                links.unlink(source, leecher);
                if new == 0 {
                    self.inlets.remove(source, leecher);
                } else {
                    links.link(source, leecher, new, 1);
                }
            }
        }
        for inlet in self.inlets.links.values_mut() {
            inlet.is_required = false;
        }
    }

    /// The exits, and a ring of the relays, give each stripe a path. The other inlets give it a fast one.
    fn needs(&self, exporters: &Exporters) -> Vec<Need> {
        let relays = &self.route.relays;
        let home = exporters.guarded.filter(|_| self.route.is_home_first);
        let mut for_path = Vec::new();
        let mut for_speed = Vec::new();
        for (&zone, deal) in &self.inlets.gateways {
            let previous = relays.range(..zone).next_back().or(relays.last()).copied();
            let previous = previous.filter(|&previous| previous != zone && relays.contains(&zone));
            for gateway in deal.owners() {
                let stripes = deal.mask(gateway);
                let exits = (stripes & self.inlets.exits.mask(zone)).count_ones() as usize;
                if home.is_some() && exits > 0 {
                    for_path.push(Need { gateway, from: home, count: exits + 1 });
                }
                if previous.is_some() {
                    for_path.push(Need { gateway, from: previous, count: 1 });
                }
                for_speed.push(Need {
                    gateway,
                    from: None,
                    count: 2 + stripes.count_ones().div_ceil(2) as usize,
                });
            }
        }
        for_path.into_iter().chain(for_speed).collect()
    }

    /// Sees to it that more than `rank` inlets meet the need.
    fn meet(
        &mut self,
        links: &mut Links,
        exporters: &Exporters,
        need: &Need,
        rank: usize,
        now: Seconds,
        rng: &mut ChaCha8Rng,
    ) {
        let gateway = need.gateway;
        let home = exporters.guarded.filter(|_| self.route.is_home_first);
        let counts = |&source: &V| match need.from {
            Some(zone) => self.zone_of(source) == zone && exporters.is_carrier[source],
            None => Some(self.zone_of(source)) != home,
        };
        let mut sources: Vec<V> = self.inlets.sources(gateway).filter(counts).collect();
        sources.sort_by(|&a, &b| self.nodes[a].pressure.total_cmp(&self.nodes[b].pressure));
        let is_required = rank == 0;
        let source = sources.get(rank).copied().or_else(|| {
            let pool = need.from.map_or(&exporters.unguarded, |zone| &exporters.carriers[&zone]);
            let carries = |source: V| self.inlet_mask(exporters, source, gateway) != 0;
            let pressure_max = self.reading(gateway).lag + FAR_MARGIN / 2.0;
            let is_spare = |source: V| carries(source) && self.nodes[source].pressure <= pressure_max;
            let source = self
                .emptiest(links, pool, gateway, is_spare, rng)
                .or_else(|| is_required.then(|| self.emptiest(links, pool, gateway, carries, rng))?)
                .or_else(|| is_required.then(|| self.free_slot(links, pool, gateway, carries))?)
                .or_else(|| {
                    let is_usable = |v: V| counts(&v) && carries(v) && is_open(links, v, gateway);
                    is_required.then(|| links.forgiven(gateway, now, is_usable))?
                })?;
            links.link(source, gateway, self.inlet_mask(exporters, source, gateway), 1);
            Some(source)
        });
        if let Some(source) = source {
            self.inlets.links.entry((gateway, source)).or_default().is_required |= is_required;
        }
    }

    /// A whole zone waits for an inlet, so one node's link makes way for it.
    fn free_slot(&self, links: &mut Links, pool: &[V], gateway: V, carries: impl Fn(V) -> bool) -> Option<V> {
        let mut sources = pool.iter().copied().filter(|&v| carries(v) && !links.avoids(gateway, v));
        let (source, displaced) = sources.find_map(|source| {
            if links.edge(source, gateway).is_some() {
                return (!self.inlets.contains(source, gateway)).then_some((source, gateway));
            }
            let has_other_way = |&leecher: &V| {
                let from_same_zone = self.inlets.sources(leecher).filter(|&v| self.is_mesh_link(v, source));
                !self.inlets.contains(source, leecher) || from_same_zone.count() > 1
            };
            let leechers =
                links.vertices[source].leechers.iter().map(|edge| edge.other).filter(has_other_way);
            Some((source, leechers.max_by_key(|&v| links.vertices[v].sources.len())?))
        })?;
        links.unlink(source, displaced);
        Some(source)
    }
}
