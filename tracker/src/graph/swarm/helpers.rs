//! Moves uplink to the nodes that are furthest behind.
//!
//! A node's lag is its claim. It gets a further source whose uplink holds back nobody who lags as much, and loses it
//! again to someone who lags more. Lags and margins are in blocks.

use std::collections::BTreeMap;

use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;

use super::{Members, SAMPLE, Swarm, Zone};
use crate::{
    graph::links::{Links, V},
    picture::Supply,
};

/// By how much a claim must exceed another: in one zone, and where it also takes a zone's uplink.
const NEAR_MARGIN: f64 = 12.0;
pub const FAR_MARGIN: f64 = 32.0;
/// A zone gets extra inlets once even its first node lags this much.
const ZONE_LAG_MIN: f64 = 48.0;
/// The part of a source's pressure that is left after a round without any.
const PRESSURE_KEPT: f64 = 0.7;
/// The helpers that a node gets in one round, if it gets nothing so far.
const HELPERS_PER_ROUND: f64 = 4.0;

impl Swarm {
    pub(super) fn review_helpers(
        &mut self,
        links: &mut Links,
        members: &Members,
        origin: Option<V>,
        rng: &mut ChaCha8Rng,
    ) {
        let leechers: Vec<V> = links.unfinished().collect();
        let everyone: Vec<V> = members.values().flatten().copied().collect();
        let least_lag =
            |nodes: &[V]| nodes.iter().map(|&v| self.reading(v).lag).fold(f64::INFINITY, f64::min);
        let zone_lags: BTreeMap<Zone, f64> =
            members.iter().map(|(&zone, nodes)| (zone, least_lag(nodes))).collect();
        self.update_backlogs(&leechers, origin, &zone_lags);
        let pressures = self.update_pressures(&leechers);

        for &source in &everyone {
            self.relieve(links, source, pressures[source]);
        }
        self.drop_idle_helpers(links);
        if let Some(origin) = origin {
            self.guard_home(links, self.zone_of(origin));
        }

        let mut neediest = leechers.clone();
        neediest.sort_by(|&a, &b| self.reading(b).lag.total_cmp(&self.reading(a).lag));
        for leecher in neediest {
            for _ in 0..self.helpers_wanted(leecher) {
                let neighbours = members[&self.zone_of(leecher)].sample(rng, SAMPLE);
                let sample = neighbours.chain(everyone.sample(rng, SAMPLE)).copied();
                self.add_helper(links, leecher, sample);
            }
        }
        for gateway in leechers {
            let zone_lag = zone_lags[&self.zone_of(gateway)];
            if zone_lag >= ZONE_LAG_MIN && self.wants_inlet(links, gateway) {
                let barred = origin.map(|origin| self.zone_of(origin)).filter(|_| self.is_home_overdrawn);
                let sample = everyone.sample(rng, SAMPLE).copied();
                let sample = Vec::from_iter(sample.filter(|&v| Some(self.zone_of(v)) != barred)).into_iter();
                self.add_extra_inlet(links, gateway, sample, zone_lag);
            }
        }
    }

    fn update_backlogs(&mut self, leechers: &[V], origin: Option<V>, zone_lags: &BTreeMap<Zone, f64>) {
        for &leecher in leechers {
            let node = &self.nodes[leecher];
            let is_near = |supply: &&Supply<V>| {
                Some(supply.source) != origin && self.is_mesh_link(supply.source, leecher)
            };
            let on_offer =
                node.supplies.iter().filter(is_near).map(|supply| supply.backlog).max().unwrap_or(0);
            self.nodes[leecher].backlog = f64::from(on_offer).max(node.reading.lag - zone_lags[&node.zone]);
        }
    }

    /// Returns the pressures of this round alone.
    fn update_pressures(&mut self, leechers: &[V]) -> Vec<f64> {
        let mut pressures = vec![0.0_f64; self.nodes.len()];
        for leecher in leechers.iter().map(|&v| &self.nodes[v]) {
            for supply in leecher.supplies.iter().filter(|supply| supply.is_short) {
                pressures[supply.source] = pressures[supply.source].max(leecher.reading.lag);
            }
        }
        for (node, pressure) in self.nodes.iter_mut().zip(&pressures) {
            node.pressure = pressure.max(PRESSURE_KEPT * node.pressure);
        }
        pressures
    }

    /// Takes from the source half of the leechers that can do without it and that have a weaker claim.
    fn relieve(&self, links: &mut Links, source: V, pressure: f64) {
        let can_yield = |&v: &V| {
            let is_optional = self.helpers.contains(&(v, source)) || self.inlets.is_optional(source, v);
            is_optional && self.reading(v).lag + FAR_MARGIN < pressure
        };
        let leechers = links.vertices[source].leechers.iter().map(|edge| edge.other);
        let mut yielding: Vec<V> = leechers.filter(can_yield).collect();
        yielding.sort_by(|&a, &b| self.reading(a).lag.total_cmp(&self.reading(b).lag));
        for &leecher in &yielding[..yielding.len().div_ceil(2)] {
            links.unlink(source, leecher);
        }
    }

    /// A node loses one helper in each round in which it does not need them all.
    fn drop_idle_helpers(&mut self, links: &mut Links) {
        let mut last_loser = None;
        for (leecher, source) in std::mem::take(&mut self.helpers) {
            if links.edge(source, leecher).is_none() || self.inlets.contains(source, leecher) {
                continue;
            }
            let node = &self.nodes[leecher];
            let is_needed = node.backlog > self.margin(source, leecher) / 2.0 && !node.reading.is_own_limit;
            if is_needed || last_loser == Some(leecher) {
                self.helpers.insert((leecher, source));
            } else {
                links.unlink(source, leecher);
                last_loser = Some(leecher);
            }
        }
    }

    /// An extra inlet takes a second copy of its stripes out of the origin's zone. If the uplink there has no room for
    /// that, every other zone waits.
    fn guard_home(&mut self, links: &mut Links, home: Zone) {
        for (leecher, source) in self.inlets.extras() {
            if self.zone_of(source) == home && self.reading(source).is_zone_full {
                links.unlink(source, leecher);
                self.is_home_overdrawn = true;
            }
        }
    }

    fn helpers_wanted(&self, leecher: V) -> usize {
        let node = &self.nodes[leecher];
        if !node.reading.wants_more() || node.backlog <= NEAR_MARGIN {
            return 0;
        }
        let room =
            self.sources_wanted.saturating_sub(self.helpers.range((leecher, 0)..(leecher + 1, 0)).count());
        room.min(((1.0 - node.reading.pace) * HELPERS_PER_ROUND).ceil() as usize)
    }

    fn add_helper(&mut self, links: &mut Links, leecher: V, sample: impl Iterator<Item = V>) {
        let node = &self.nodes[leecher];
        let can_help = |&source: &V| {
            self.reading(source).lag <= node.reading.lag + FAR_MARGIN
                && node.backlog > self.margin(source, leecher)
        };
        if let Some(source) = self.cheapest(links, leecher, sample.filter(can_help), |_| 0.0) {
            links.link(source, leecher, links.full_mask(), 1);
            self.helpers.insert((leecher, source));
        }
    }

    /// Whether the node is a gateway that is held back by its sources, and not by its own zone's uplink.
    fn wants_inlet(&self, links: &Links, gateway: V) -> bool {
        let node = &self.nodes[gateway];
        let mut inlets = node.supplies.iter().filter(|supply| self.inlets.contains(supply.source, gateway));
        self.inlets.stripes(node.zone, gateway) != 0
            && node.reading.wants_more()
            && links.vertices[gateway].sources.len() < 2 * self.sources_wanted
            && inlets.all(|supply| supply.is_short || !supply.has_backlog())
    }

    fn add_extra_inlet(
        &mut self,
        links: &mut Links,
        gateway: V,
        sample: impl Iterator<Item = V>,
        zone_lag: f64,
    ) {
        let lag = |source: V| self.reading(source).lag;
        let is_ahead =
            |&source: &V| !self.is_mesh_link(source, gateway) && lag(source) + FAR_MARGIN < zone_lag;
        if let Some(source) = self.cheapest(links, gateway, sample.filter(is_ahead), lag) {
            links.link(source, gateway, self.inlets.stripes(self.zone_of(gateway), gateway), 1);
            self.inlets.add_extra(source, gateway);
        }
    }

    /// Of the sources whose price the leecher's lag exceeds, the one with the lowest price for its share of uplink.
    fn cheapest(
        &self,
        links: &Links,
        leecher: V,
        sources: impl Iterator<Item = V>,
        drawback: impl Fn(V) -> f64,
    ) -> Option<V> {
        let price = |source: V| self.nodes[source].pressure + self.margin(source, leecher);
        let is_open = |&source: &V| {
            self.can_take(links, source, leecher)
                && !self.reading(source).is_silent
                && (self.is_mesh_link(source, leecher) || !self.reading(source).is_zone_full)
                && price(source) < self.reading(leecher).lag
        };
        let cost = |source: V| {
            let sharers = f64::from(links.vertices[source].load + 4);
            (price(source) + drawback(source)) * sharers / self.reading(source).speeds.uplink
        };
        sources.filter(is_open).min_by(|&a, &b| cost(a).total_cmp(&cost(b)))
    }

    fn margin(&self, source: V, leecher: V) -> f64 {
        if self.is_mesh_link(source, leecher) { NEAR_MARGIN } else { FAR_MARGIN }
    }
}
