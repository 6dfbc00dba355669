//! A random mesh inside each zone, and a few links between zones.

mod inlets;

use std::{cmp::Reverse, collections::VecDeque};

use rand::{RngExt, seq::SliceRandom};
use rand_chacha::ChaCha8Rng;
use strew_protocol::{
    Seconds,
    control::Summary,
    spec::{Plan, Share},
};

use super::links::{Edge, Links, V};

const STRIPES_MAX: u32 = Share::COUNT_MAX as u32;
const SOURCES_MAX: usize = 16;
/// A source is the emptiest of this many. The emptiest of all would be the newest, and latecomers
/// would form a chain.
const SAMPLE: usize = 24;

/// A leecher lags if it holds less than this part of its zone's median.
const LAGGING: f64 = 0.92;

pub struct Swarm {
    sources_wanted: usize,
    zones: Links,
    zone_of: Vec<V>,
    /// For each zone and stripe, the source and the leecher of its inlet.
    inlets: Vec<[Option<(V, V)>; STRIPES_MAX as usize]>,
    /// Vertices that have arrived since the last `settle`.
    new: Vec<bool>,
    /// Vertices that have yet to get their part of the leechers.
    underused: Vec<bool>,
}

impl Swarm {
    /// An inlet shares its source's uplink equally with up to the max degree of links, so it cannot
    /// carry more than that part of the blocks.
    pub fn stripes(max_degree: u32) -> u8 {
        max_degree.min(STRIPES_MAX) as u8
    }

    pub fn new(stripes: u8, plan: &Plan) -> Self {
        // The remaining third of the slots is for inlets and latecomers.
        let sources_wanted = (plan.max_degree as usize * 2 / 3).clamp(1, SOURCES_MAX).min(plan.breadth());
        let zones = Links::new(stripes, stripes.into());
        let (zone_of, inlets, new, underused) = Default::default();
        Self { sources_wanted, zones, zone_of, inlets, new, underused }
    }

    pub fn add(&mut self, v: V, zone: V) {
        let len = self.new.len().max(v + 1);
        self.new.resize(len, false);
        self.underused.resize(len, false);
        self.zone_of.resize(len, 0);
        self.inlets.resize(self.inlets.len().max(zone + 1), Default::default());
        (self.new[v], self.underused[v], self.zone_of[v]) = (true, true, zone);
    }

    pub fn zone_of(&self, v: V) -> V {
        self.zone_of[v]
    }

    /// Whether `leecher` could get a source that it neither has nor avoids in place of this one.
    pub fn has_alternative(&self, links: &Links, source: V, leecher: V) -> bool {
        let zone = self.zone_of[leecher];
        self.zone_of[source] != zone
            || links.present().any(|v| self.zone_of[v] == zone && fits(links, v, leecher))
    }

    /// Returns false if a leecher has to wait for a source.
    pub fn settle(
        &mut self,
        links: &mut Links,
        origin: Option<V>,
        now: Seconds,
        rng: &mut ChaCha8Rng,
    ) -> bool {
        let mut members = vec![Vec::new(); self.inlets.len()];
        links.present().for_each(|v| members[self.zone_of[v]].push(v));
        members.iter_mut().for_each(|members| members.shuffle(rng));
        self.settle_inlets(links, &members, origin, now);
        members.iter().for_each(|members| self.fill(links, members, origin, now, rng));
        self.new.fill(false);
        self.repair(links, &members, now)
    }

    /// Corrects the links by what the members have reported.
    pub fn review(&mut self, links: &mut Links, summary: impl Fn(V) -> Option<Summary>) {
        let mut zones = vec![Vec::new(); self.inlets.len()];
        links.present().for_each(|v| zones[self.zone_of[v]].extend(summary(v).map(|summary| (v, summary))));
        for members in zones {
            self.even_out(links, &members);
            self.help_laggards(links, members);
        }
    }

    /// When nodes arrive one by one, the first are full and the last have few leechers, yet the swarm
    /// needs every uplink. So each of the last takes over leechers from sources that hold no more than it.
    fn even_out(&mut self, links: &mut Links, members: &[(V, Summary)]) {
        let (wanted, all) = (self.sources_wanted, links.full_mask());
        let load = |links: &Links, v: V| links.vertices[v].load as usize;
        let is_crowded = |links: &Links, v: V| load(links, v) > wanted && !links.vertices[v].complete;
        let mut crowded: VecDeque<_> = members.iter().filter(|(v, _)| is_crowded(links, *v)).collect();
        for &(v, Summary { held_bytes, .. }) in members {
            for _ in 0..SAMPLE.min(wanted * crowded.len()) {
                self.underused[v] &= load(links, v) + 1 < wanted;
                let Some(entry @ &(source, summary)) = crowded.pop_front_if(|_| self.underused[v]) else {
                    break;
                };
                let can_move = |edge: &&Edge| {
                    edge.mask == all
                        && self.zone_of[edge.other] == self.zone_of[v]
                        && fits(links, v, edge.other)
                };
                if held_bytes as f64 > LAGGING * summary.held_bytes as f64
                    && let Some(&Edge { other, .. }) = links.vertices[source].leechers.iter().find(can_move)
                {
                    links.unlink(source, other);
                    links.link(v, other, all, 1);
                }
                crowded.extend(is_crowded(links, source).then_some(entry));
            }
            self.underused[v] &= load(links, v) + 1 < wanted;
        }
    }

    /// Chance gives some leechers mostly weak sources, and a downlink that has idled cannot catch up
    /// later. So each that lags gets one more source, from the half that has sent the most.
    fn help_laggards(&self, links: &mut Links, mut members: Vec<(V, Summary)>) {
        members.sort_by_key(|(_, summary)| Reverse(summary.sent_bytes));
        let mut strong: VecDeque<V> = members[..members.len() / 2].iter().map(|&(v, _)| v).collect();
        members.sort_by_key(|(_, summary)| summary.held_bytes);
        let median = members.get(members.len() / 2).map_or(0, |(_, summary)| summary.held_bytes);
        members.retain(|(_, summary)| (summary.held_bytes as f64) < LAGGING * median as f64);
        for (leecher, _) in members {
            let vertex = &links.vertices[leecher];
            // A source's last slot is left for latecomers.
            let is_good = |&v: &V| fits(links, v, leecher) && links.vertices[v].load + 1 < links.max_degree;
            if let Some(index) = strong.iter().take(SAMPLE).position(is_good)
                && !vertex.complete
                && vertex.sources.len() < self.sources_wanted * 3 / 2
            {
                links.link(strong[index], leecher, links.full_mask(), 1);
                strong.rotate_left(index + 1);
            }
        }
    }

    /// Brings each leecher up to its number of sources in its own zone.
    fn fill(&self, links: &mut Links, members: &[V], origin: Option<V>, now: Seconds, rng: &mut ChaCha8Rng) {
        let wanted = self.sources_wanted;
        let (holders, leechers): (Vec<V>, Vec<V>) =
            members.iter().partition(|&&v| links.vertices[v].complete);
        let mut established: Vec<V> = leechers.iter().copied().filter(|&v| !self.new[v]).collect();
        established.extend(holders.iter().filter(|&&v| Some(v) != origin));
        let all = links.full_mask();
        let feed = |links: &mut Links, source: V, count: usize| {
            for &leecher in leechers.iter().cycle().skip(source % leechers.len().max(1)).take(leechers.len())
            {
                if links.vertices[source].leechers.len() >= count {
                    break;
                }
                if links.vertices[leecher].sources.len() < wanted * 3 / 2 + 1 && fits(links, source, leecher)
                {
                    links.link(source, leecher, all, 1);
                }
            }
        };
        if let ([only], Some(origin)) = (&holders[..], origin)
            && *only == origin
        {
            feed(links, origin, wanted);
        }
        for round in 0..wanted {
            for &leecher in &leechers {
                let local = |edge: &&Edge| self.zone_of[edge.other] == self.zone_of[leecher];
                if links.vertices[leecher].sources.iter().filter(local).count() > round {
                    continue;
                }
                let is_usable = |v: V| self.zone_of[v] == self.zone_of[leecher] && is_open(links, v, leecher);
                // A group of latecomers must not feed only itself.
                let source = (round <= wanted / 4)
                    .then(|| emptiest(links, &established, leecher, rng))
                    .flatten()
                    .or_else(|| emptiest(links, members, leecher, rng))
                    .or_else(|| links.forgiven(leecher, now, is_usable));
                if let Some(source) = source {
                    links.link(source, leecher, all, 1);
                }
            }
        }
        // A latecomer's uplink is of use too.
        leechers.iter().filter(|&&v| self.new[v]).for_each(|&v| feed(links, v, wanted / 4));
    }

    /// Chance connects a mesh nearly always. This does the rest.
    fn repair(&self, links: &mut Links, members: &[Vec<V>], now: Seconds) -> bool {
        let (mut reach, all) = (links.reach(), links.full_mask());
        if reach.iter().all(|&stripes| stripes == 0) {
            return links.unfinished().next().is_none();
        }
        for leecher in links.unfinished().collect::<Vec<_>>() {
            while reach[leecher] != all {
                let helps = |v: V| reach[v] & !reach[leecher] != 0;
                let is_good = |&v: &V| helps(v) && fits(links, v, leecher);
                let source = (members[self.zone_of[leecher]].iter().copied().find(is_good))
                    .or_else(|| links.present().find(is_good))
                    .or_else(|| links.forgiven(leecher, now, |v| helps(v) && is_open(links, v, leecher)));
                if let Some(source) = source {
                    links.link(source, leecher, all, 1);
                    let stripes = reach[source];
                    links.spread(&mut reach, leecher, stripes, |_| {});
                    continue;
                }
                let is_busy = |v: V| helps(v) && !links.has_room(v);
                let busy = links.present().find(|&v| is_busy(v) && !links.avoids(leecher, v));
                if let Some(source) = busy.or_else(|| links.forgiven(leecher, now, is_busy)) {
                    splice(links, source, leecher);
                    reach = links.reach();
                }
                break;
            }
        }
        let mut all_served = true;
        for v in links.unfinished() {
            let is_short = links.vertices[v].sources.len() < 2 && !links.vertices[v].avoided.is_empty();
            all_served &= reach[v] == all && !is_short;
        }
        all_served
    }
}

/// Puts `leecher` between a full source and one of its leechers, so that nobody loses their path.
fn splice(links: &mut Links, source: V, leecher: V) {
    let all = links.full_mask();
    let Some(displaced) =
        links.vertices[source].leechers.iter().map(|edge| edge.other).find(|&v| v != leecher)
    else {
        return;
    };
    links.unlink(source, displaced);
    links.unlink(source, leecher);
    links.link(source, leecher, all, 1);
    if !links.avoids(displaced, leecher) && links.edge(leecher, displaced).is_none() {
        if !links.has_room(leecher) {
            links.unlink(leecher, links.vertices[leecher].leechers[0].other);
        }
        links.link(leecher, displaced, all, 1);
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

/// `members` must be in random order.
fn emptiest(links: &Links, members: &[V], leecher: V, rng: &mut ChaCha8Rng) -> Option<V> {
    let (before, after) = members.split_at(rng.random_range(0..=members.len()));
    let sample = after.iter().chain(before).copied().take(16 * SAMPLE).filter(|&v| fits(links, v, leecher));
    sample.take(SAMPLE).min_by_key(|&v| links.vertices[v].load)
}
