//! Tells a slow node from a slow link.
//!
//! A link is as slow as the slowest of its source's uplink, its leecher's downlink and the path between them. So a
//! fast link proves all three fast, and a slow one counts against an end only if its other end has done better.

use std::collections::BTreeMap;

use strew_protocol::{Seconds, spec::NodeId};

use super::{Link, Node, Picture, quantile};

/// A link is slow if it has less than this part of the rate that it is compared with.
const SLOWER: f64 = 0.6;
/// It must also have missed this many blocks, or the difference may be chance.
const MISSED_BLOCKS_MIN: f64 = 2.5;
/// A link with less than this part of a healthy node's rate is slow, even if it is too slow to say what it has on offer.
const TRICKLE: f64 = 1.0 / 20.0;
/// How an estimate grows in each round that does not confirm it.
const GROWTH: f64 = 1.07;
/// A healthy node's rate is taken to be at most this many times the median node's.
const OVER_MEDIAN_MAX: f64 = 4.0;
const SPEED_MIN: f64 = 0.01;

/// A node's two directions, each as a part of a healthy node's link.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Speeds {
    pub uplink: f64,
    /// It includes the node's disk and its rate limit.
    pub downlink: f64,
}

impl Default for Speeds {
    fn default() -> Self {
        Self { uplink: 1.0, downlink: 1.0 }
    }
}

/// What all the links at a node's uplink, or at its downlink, have shown.
#[derive(Default, Clone, Copy)]
struct End {
    throughput: f64,
    rates: Best,
    /// Of the links that cross zones. These are compared with each other, where there are several.
    crossing_rates: Best,
    /// Earlier rounds have found it slow.
    is_suspect: bool,
    /// A link has been slow here, and its other end is not known to be the reason.
    is_blamed: bool,
}

/// The two highest of some rates.
#[derive(Default, Clone, Copy)]
struct Best {
    first: f64,
    second: f64,
}

#[derive(Default)]
struct Ends {
    uplinks: BTreeMap<NodeId, End>,
    downlinks: BTreeMap<NodeId, End>,
    /// For each zone, the best link into each of its nodes.
    entries: BTreeMap<Option<usize>, Best>,
}

impl Picture {
    pub(super) fn update_speeds(&mut self) {
        let mut ends = self.ends();
        let full_rate = ends.full_rate(self.origin).unwrap_or(self.full_rate);
        self.full_rate = full_rate;
        let uplink_speeds: BTreeMap<NodeId, f64> =
            self.nodes.iter().map(|(&id, node)| (id, node.reading.speeds.uplink)).collect();
        for (id, node) in &mut self.nodes {
            let Some(mut downlink) = ends.downlinks.get(id).copied() else { continue };
            let is_pressed = |link: &&Link| {
                let is_wanted = link.supply.backlog >= 2 || link.source() == self.origin;
                link.is_busy && is_wanted || link.rate_max() < TRICKLE * full_rate
            };
            for link in node.links.iter().filter(is_pressed) {
                ends.blame(link, node, &mut downlink);
            }

            let reading = &mut node.reading;
            reading.pace = downlink.throughput / full_rate;
            reading.speeds.downlink = downlink.estimate(reading.speeds.downlink, full_rate);
            let taken: f64 = node.links.iter().map(Link::rate).sum();
            let offered: f64 = node.links.iter().map(|link| ends.uplinks[&link.source()].rates.first).sum();
            reading.is_own_limit = taken < 0.5 * offered && reading.speeds.downlink < SLOWER;

            for link in &mut node.links {
                let uplink = ends.uplinks[&link.source()];
                let capacity = uplink_speeds.get(&link.source()).unwrap_or(&1.0) * full_rate;
                let is_source_full =
                    uplink.throughput > 0.8 * capacity && link.rate() > 0.5 * uplink.rates.first;
                link.supply.is_short =
                    reading.wants_more() && link.is_busy && link.supply.has_backlog() && is_source_full;
            }
        }
        for (id, node) in &mut self.nodes {
            let uplink = ends.uplinks.get(id).copied().unwrap_or_default();
            node.reading.speeds.uplink = uplink.estimate(node.reading.speeds.uplink, full_rate);
        }
    }

    fn ends(&self) -> Ends {
        let mut ends = Ends::default();
        for (id, link) in self.links() {
            let seconds = self.nodes[&id].seconds;
            ends.uplinks.entry(link.source()).or_default().add(link, seconds);
            ends.downlinks.entry(id).or_default().add(link, seconds);
        }
        for (id, uplink) in &mut ends.uplinks {
            uplink.is_suspect = self.reading(*id).is_some_and(|reading| reading.speeds.uplink < SLOWER);
        }
        for (id, downlink) in &mut ends.downlinks {
            downlink.is_suspect = self.nodes[id].reading.speeds.downlink < SLOWER;
            ends.entries.entry(self.nodes[id].zone).or_default().add(downlink.crossing_rates.first);
        }
        ends
    }
}

impl Ends {
    /// The origin's uplink is all that a node needs to carry. But the origin may be held back by its leechers,
    /// or be faster than any of them, or share a machine with one.
    fn full_rate(&self, origin: NodeId) -> Option<f64> {
        let capacities = self.downlinks.values().map(End::capacity).filter(|&capacity| capacity > 0.0);
        let fastest = capacities.clone().reduce(f64::max)?;
        let most = fastest.min(OVER_MEDIAN_MAX * quantile(capacities.clone(), 0.5)?);
        let of_origin = self.uplinks.get(&origin).map_or(0.0, End::capacity);
        Some(of_origin.max(quantile(capacities, 0.75)?).min(most))
    }

    /// Counts a link that runs as fast as it can against those of its ends that seem to be the reason.
    fn blame(&mut self, link: &Link, leecher: &Node, downlink: &mut End) {
        let uplink = self.uplinks.get_mut(&link.source()).expect("every link has been added");
        let source_did_better = uplink.has_done_better(link);
        let leecher_did_better = downlink.has_done_better(link);
        // Without a faster link to go by, an end is cleared if nothing else there could slow this one down. That may
        // blame both ends, and the links that are then tried in its place show which it was.
        let is_source_clear =
            source_did_better || uplink.carries_only(link, leecher.seconds) && !uplink.is_suspect;
        // Inside a zone, one of the two ends is full, which is likely the one that carries less.
        let carries_less = !link.crosses_zones && uplink.throughput < SLOWER * downlink.throughput;
        let is_leecher_clear = leecher_did_better
            || downlink.carries_only(link, leecher.seconds)
            || carries_less && !source_did_better;
        let is_explained = leecher.reading.is_own_limit || downlink.is_suspect && is_source_clear;
        uplink.is_blamed |= is_leecher_clear && !is_explained;

        // If no other node of its zone is reached faster, the zone's uplink is the reason.
        let best_entry = self.entries[&leecher.zone].other_than(downlink.crossing_rates.first);
        let is_zone_slow = link.crosses_zones && best_entry.is_some_and(|best| link.rate() >= SLOWER * best);
        // A full downlink slows all of its links alike.
        let is_fastest = link.rate() >= SLOWER * downlink.rates.first;
        downlink.is_blamed |= is_source_clear && !is_zone_slow && is_fastest;
    }
}

impl End {
    fn add(&mut self, link: &Link, seconds: Seconds) {
        self.throughput += link.blocks / seconds;
        self.rates.add(link.rate());
        if link.crosses_zones {
            self.crossing_rates.add(link.rate());
        }
    }

    /// Whether this end has a clearly faster link.
    fn has_done_better(&self, link: &Link) -> bool {
        let crossing = self.crossing_rates.other_than(link.rate()).filter(|_| link.crosses_zones);
        let best = crossing.or(self.rates.other_than(link.rate()));
        best.is_some_and(|best| {
            link.rate() < SLOWER * best && best * link.busy > link.blocks + MISSED_BLOCKS_MIN
        })
    }

    fn carries_only(&self, link: &Link, seconds: Seconds) -> bool {
        self.throughput <= 1.1 * link.blocks / seconds
    }

    /// The node can carry at least this.
    fn capacity(&self) -> f64 {
        self.throughput.max(self.rates.first)
    }

    /// An end that nothing is blamed on may carry more than it does, so its estimate grows until it is put to the test.
    fn estimate(&self, last: f64, full_rate: f64) -> f64 {
        let guess = if self.is_blamed { 0.0 } else { GROWTH * last };
        guess.max(self.capacity() / full_rate).clamp(SPEED_MIN, 1.0)
    }
}

impl Best {
    fn add(&mut self, rate: f64) {
        self.second = self.second.max(self.first.min(rate));
        self.first = self.first.max(rate);
    }

    /// The highest rate but for one that was added, if any other is above zero.
    fn other_than(&self, rate: f64) -> Option<f64> {
        Some(if rate == self.first { self.second } else { self.first }).filter(|&best| best > 0.0)
    }
}
