//! What the picture says has held each node back.

use strew_protocol::{
    Seconds,
    control::{Limit, LinkMeasurement},
    spec::NodeId,
};

use super::{Picture, from_micros};

/// A node has kept pace with the origin if it has this part of what the origin has sent.
const KEPT_PACE: f64 = 0.85;
/// The origin is what its leechers wait for if its links have less than this part of their other links' rate.
const ORIGIN_SLOWER: f64 = 0.9;
/// A node whose rate has grown by less than this factor still has the same limit.
const SAME_RATE: f64 = 1.3;
/// A node that waits for its own zone has at least this many blocks on offer there.
const NEAR_BACKLOG_MIN: u32 = 24;

/// For how long one node has been held back by each thing.
#[derive(Default)]
pub struct Waits {
    /// Measured since the last round.
    unassigned: Seconds,
    /// What it got when it last was its own limit.
    own_rate: f64,
    origin: Seconds,
    downlink: Seconds,
    zone_links: Seconds,
    node_links: Seconds,
}

/// The origin's links, and the other links of the same leechers, over the whole broadcast.
#[derive(Default)]
pub struct OriginAccount {
    own: Total,
    others: Total,
}

#[derive(Default)]
struct Total {
    blocks: f64,
    busy: Seconds,
}

impl Waits {
    pub fn add_time(&mut self, seconds: Seconds) {
        self.unassigned += seconds;
    }
}

impl OriginAccount {
    pub fn add(&mut self, origin: NodeId, links: &[LinkMeasurement]) {
        if links.iter().all(|link| link.source != origin) {
            return;
        }
        for link in links {
            let total = if link.source == origin { &mut self.own } else { &mut self.others };
            total.blocks += f64::from(link.blocks);
            total.busy += from_micros(link.busy_micros);
        }
    }

    /// The origin sends no faster than its leechers take. So nodes that keep pace with it may also be what slows it.
    fn limit(&self) -> Limit {
        if self.others.blocks < self.own.blocks / 4.0 {
            Limit::FirstHop
        } else if self.own.blocks * self.others.busy < ORIGIN_SLOWER * self.others.blocks * self.own.busy {
            Limit::Origin
        } else {
            Limit::NodeLinks
        }
    }
}

impl Picture {
    /// Counts the last round against what has held each node back in it.
    pub(super) fn update_waits(&mut self) {
        let from_origin = self.links().filter(|(_, link)| link.source() == self.origin);
        let origin_rate: f64 = from_origin.map(|(id, link)| link.blocks / self.nodes[&id].seconds).sum();
        let is_first_copy = self.is_first_copy();
        for node in self.nodes.values_mut() {
            let rate = node.reading.pace * self.full_rate;
            let waits = &mut node.waits;
            if node.reading.is_own_limit {
                waits.own_rate = rate;
            }
            // Once the others are done, there is nobody left to compare it with.
            let is_as_slow = !is_first_copy && rate < SAME_RATE * waits.own_rate;
            let keeps_pace =
                origin_rate > 0.0 && rate > KEPT_PACE * origin_rate && node.reading.progress > KEPT_PACE;
            let mut near =
                node.links.iter().filter(|link| !link.crosses_zones && link.source() != self.origin);
            let waits_for_neighbours = near.any(|link| link.supply.backlog >= NEAR_BACKLOG_MIN);
            let wait = if node.reading.is_own_limit || is_as_slow {
                &mut waits.downlink
            } else if keeps_pace {
                &mut waits.origin
            } else if node.zone.is_some() && !waits_for_neighbours {
                &mut waits.zone_links
            } else {
                &mut waits.node_links
            };
            *wait += std::mem::take(&mut waits.unassigned);
        }
    }

    /// What has held the node back for the longest time. It is `None` if too little has been measured.
    pub fn limit(&self, id: NodeId) -> Option<Limit> {
        let waits = &self.nodes.get(&id)?.waits;
        let limits = [
            (self.origin_account.limit(), waits.origin),
            (Limit::Downlink, waits.downlink),
            (Limit::ZoneLinks, waits.zone_links),
            (Limit::NodeLinks, waits.node_links),
        ];
        let (limit, seconds) = limits.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
        (seconds > 0.0).then_some(limit)
    }
}
