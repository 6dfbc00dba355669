//! Where blocks go first. The origin offers each block to only one leecher, so all of them must be fit to pass it on.

use std::collections::BTreeSet;

use super::{FIT, Members, Swarm, UNFIT, Zone, fits};
use crate::{
    graph::links::{Links, V},
    picture::Reading,
};

/// The origin's zone gets the blocks first if one of its nodes has this part of the best fitness, and for as long as
/// one has the second part.
const HOME_FIT: f64 = 0.7;
const HOME_UNFIT: f64 = 0.55;
/// Before anything is measured, a zone with fewer nodes is too likely to have no fit one.
const HOME_NODES_MIN: usize = 3;

#[derive(Default)]
pub struct Route {
    /// The origin feeds only its own zone, which passes each stripe to one relay. Otherwise it feeds the relays.
    pub is_home_first: bool,
    /// Some blocks have gone past the origin's zone, which therefore needs inlets like any other.
    pub has_fed_away: bool,
    /// The other zones that are fit to pass blocks on.
    pub relays: BTreeSet<Zone>,
}

impl Swarm {
    pub(super) fn choose_route(&mut self, members: &Members, origin: Option<V>) {
        let home = origin.map(|origin| self.zone_of(origin));
        let best = self.best(members.values().flatten(), Reading::fitness);
        let part = if self.route.is_home_first { HOME_UNFIT } else { HOME_FIT };
        self.route.is_home_first = home.and_then(|home| members.get(&home)).is_some_and(|nodes| {
            let is_known = self.is_measured || nodes.len() >= HOME_NODES_MIN;
            let is_fit = is_known && self.best(nodes, Reading::fitness) >= part * best;
            // Behind a full uplink, the origin would reach other zones no faster than its neighbours do.
            let is_stuck = self.route.is_home_first && nodes.iter().any(|&v| self.reading(v).is_zone_full);
            !self.has_zones || is_fit || is_stuck
        });
        self.route.has_fed_away |= self.has_zones && !self.route.is_home_first;
        self.route.relays = self.relays(members, home);
    }

    fn relays(&self, members: &Members, home: Option<Zone>) -> BTreeSet<Zone> {
        let away = members.iter().filter(|&(&zone, _)| Some(zone) != home);
        let best = self.best(away.clone().flat_map(|(_, nodes)| nodes), Reading::fitness);
        let is_fit = |(zone, nodes): &(&Zone, &Vec<V>)| {
            let part = if self.route.relays.contains(zone) { UNFIT } else { FIT };
            self.best(*nodes, Reading::fitness) >= part * best
        };
        away.filter(is_fit).map(|(&zone, _)| zone).collect()
    }

    pub(super) fn settle_origin(&self, links: &mut Links, members: &Members, origin: V) {
        let home = BTreeSet::from([self.zone_of(origin)]);
        let needs_origin = |&v: &V| !links.vertices[v].complete || self.reading(v).is_zone_full;
        let feeds_home = self.route.is_home_first && members[&self.zone_of(origin)].iter().any(needs_origin);
        let zones = if feeds_home { &home } else { &self.route.relays };
        // Once a peer holds everything, nobody waits for the origin's blocks.
        let is_first_copy = members.values().flatten().all(|&v| !links.vertices[v].complete);
        let fed_nodes = zones.iter().flat_map(|zone| &members[zone]);
        let best = if is_first_copy { self.best(fed_nodes, Reading::fitness) } else { 0.0 };
        for leecher in Vec::from_iter(links.vertices[origin].leechers.iter().map(|edge| edge.other)) {
            let is_on_route = zones.contains(&self.zone_of(leecher)) || !is_first_copy && !feeds_home;
            if !is_on_route || self.reading(leecher).fitness() < UNFIT * best {
                links.unlink(origin, leecher);
            }
        }

        // The zones take turns, starting with those that have the fewest of the origin's leechers.
        let leechers = &links.vertices[origin].leechers;
        let is_candidate = |&v: &V| {
            !links.vertices[v].complete && self.reading(v).fitness() >= FIT * best && fits(links, origin, v)
        };
        let mut candidates = Vec::new();
        for &zone in zones {
            let fed = leechers.iter().filter(|edge| self.zone_of(edge.other) == zone).count();
            candidates
                .extend((fed..self.sources_wanted).zip(members[&zone].iter().copied().filter(is_candidate)));
        }
        candidates.sort_by_key(|&(turn, _)| turn);
        candidates.truncate(self.sources_wanted.saturating_sub(leechers.len()));
        for (_, leecher) in candidates {
            links.link(origin, leecher, links.full_mask(), 1);
        }
    }
}
