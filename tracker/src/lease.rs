//! Which node feeds one object into its swarm from the upstream, and when another takes over.

use std::{cmp::Reverse, collections::BTreeMap};

use strew_protocol::{
    Seconds,
    object::{Lease, Route},
    spec::NodeId,
};

/// A holder reports twice a second. This is sooner than its session ends, and than a reader's patience.
const SILENCE_TIMEOUT: Seconds = 3.0;
/// A rate says little before this long.
const SETTLING_TIME: Seconds = 4.0;
/// In bytes per second. Below it, another node is always worth a try.
const CRAWL_RATE: f64 = 1e6;
/// A node also crawls at less than this part of what another achieves.
const CRAWL_PART: f64 = 0.25;
/// The same for passing blocks on, which is expected to be slower than a download from a near upstream.
const SPREAD_CRAWL_PART: f64 = 0.1;
/// An object that will be there this soon is left alone.
const REMAINING_TIME_MIN: Seconds = 10.0;
/// A node has caught up if it is at most one part in this many of the object behind.
const CAUGHT_UP_PARTS: u64 = 8;
/// If the lease has left this many nodes that crawled, it is the upstream that is slow.
const CRAWLS_MAX: u32 = 2;
/// Holders are given up when the fetching nodes get nothing for the first time, or nothing of this object for the second.
const IDLE_TIMEOUT: Seconds = 6.0;
const STALL_TIMEOUT: Seconds = 20.0;
/// This many nodes try their own route to the upstream before one goes through the tracker.
const DIRECT_TRIES: usize = 2;
/// After each round of tries.
const RETRY_PAUSE: Seconds = 1.0;
/// How long tries go on once some of the object has arrived. Until then there is one round, so that errors are quick.
const OUTAGE_TIMEOUT: Seconds = 20.0;

#[derive(Default)]
pub struct Leasing {
    holder: Option<Holder>,
    /// When each node last lost the lease.
    former_holders: BTreeMap<NodeId, Seconds>,
    /// The nodes whose own route has failed in this round.
    failed: Vec<NodeId>,
    failing_since: Option<Seconds>,
    paused_until: Seconds,
    has_fed: bool,
    /// In bytes per second, by any holder.
    fastest_feed: f64,
    crawls: u32,
    /// For how long the fetching nodes have got nothing at all, nothing of this object, and only a crawl.
    idle_for: Seconds,
    stalled_for: Seconds,
    spread_crawl_for: Seconds,
    /// As `stalled_for`, but it counts the lease's holder too, and goes on when the lease moves.
    unsupplied_for: Seconds,
    /// As of the last review.
    is_held: bool,
}

struct Holder {
    node: NodeId,
    lease: Lease,
    age: Seconds,
    silent_for: Seconds,
    /// Since the last tick.
    new_bytes: u64,
    /// In bytes per second.
    rate: f64,
    missing_bytes: u64,
}

/// What the tracker knows beside the lease.
pub struct Situation {
    pub size: u64,
    /// The nodes that are fetching the object. Only they get the lease, since each has a reader with the right to it.
    pub members: Vec<Candidate>,
    /// Some live node has the whole object.
    pub is_held: bool,
    /// In bytes per second, from this object's upstream: over all leases, the most that they have lately come to, and
    /// the most of a single one now.
    pub cluster_rate: f64,
    pub cluster_rate_max: f64,
    pub lease_rate_max: f64,
}

pub struct Candidate {
    pub node: NodeId,
    pub held_bytes: u64,
    /// In bytes per second: of this object, of all objects from peers, and of all objects from this upstream.
    pub rate: f64,
    pub peer_rate: f64,
    pub upstream_rate: f64,
    /// Its `--max-download`.
    pub rate_limit: u64,
    /// It waits for its turn on its node.
    pub is_queued: bool,
}

#[derive(Debug, PartialEq)]
pub enum Change {
    /// The caller takes the lease from whoever had it.
    Grant(NodeId, Lease),
    GiveUp,
}

impl Leasing {
    pub fn holder(&self) -> Option<NodeId> {
        self.holder.as_ref().map(|holder| holder.node)
    }

    /// The holder's, in bytes per second.
    pub fn rate(&self) -> f64 {
        self.holder.as_ref().map_or(0.0, |holder| holder.rate)
    }

    /// The bytes were wrong, and any node that has fed them may be to blame. So those come last in the next broadcast.
    pub fn start_over(&mut self, now: Seconds) {
        self.release(now);
        let former_holders = std::mem::take(&mut self.former_holders);
        *self = Self { former_holders, paused_until: now + RETRY_PAUSE, ..Self::default() };
    }

    /// A node has a lease from an earlier session or tracker. Returns whether it may keep that.
    pub fn adopt(&mut self, node: NodeId, lease: Lease) -> bool {
        if self.holder.is_none() {
            self.holder = Some(Holder::new(node, lease));
        }
        self.holder() == Some(node)
    }

    pub fn release(&mut self, now: Seconds) {
        if let Some(holder) = self.holder.take() {
            self.former_holders.insert(holder.node, now);
        }
    }

    pub fn handle_fed(&mut self, node: NodeId, number: u64, upstream_bytes: u64, missing_bytes: u64) {
        let Some(holder) = self.holder.as_mut().filter(|holder| holder.is(node, number)) else { return };
        holder.silent_for = 0.0;
        holder.new_bytes = holder.new_bytes.saturating_add(upstream_bytes);
        holder.missing_bytes = missing_bytes;
        if upstream_bytes > 0 {
            self.has_fed = true;
            self.failing_since = None;
            if holder.lease.route == Route::Direct {
                self.failed.clear();
            }
        }
    }

    /// Call [`Self::review`] next, unless this gives up.
    pub fn handle_failure(&mut self, node: NodeId, number: u64, now: Seconds) -> Option<Change> {
        let route = self.holder.as_ref().filter(|holder| holder.is(node, number))?.lease.route;
        self.release(now);
        let failing_since = *self.failing_since.get_or_insert(now);
        if route == Route::Direct {
            self.failed.push(node);
            return None;
        }
        self.failed.clear();
        self.paused_until = now + RETRY_PAUSE;
        let has_had_its_time = !self.has_fed || now - failing_since >= OUTAGE_TIMEOUT;
        let may_come_from_peers = self.is_held && self.unsupplied_for < STALL_TIMEOUT;
        (has_had_its_time && !may_come_from_peers).then_some(Change::GiveUp)
    }

    /// `elapsed` leaves out time in which the tracker was held up.
    pub fn measure(&mut self, elapsed: Seconds) {
        if let Some(holder) = &mut self.holder {
            let rate = std::mem::take(&mut holder.new_bytes) as f64 / elapsed;
            holder.rate = (holder.rate + rate) / 2.0;
            holder.age += elapsed;
            holder.silent_for += elapsed;
            self.fastest_feed = self.fastest_feed.max(rate);
        }
    }

    /// Follows the nodes that get the object from their peers.
    pub fn watch(&mut self, situation: &Situation, elapsed: Seconds) {
        let holder = self.holder();
        let others = || {
            situation.members.iter().filter(move |member| Some(member.node) != holder && !member.is_queued)
        };
        let rate = others().map(|member| member.rate).fold(0.0, f64::max);
        let peer_rate = others().map(|member| member.peer_rate).fold(0.0, f64::max);
        let held_bytes = others().map(|member| member.held_bytes).max().unwrap_or(0);
        let is_watched = others().next().is_some();
        // A single node that gets little may have a slow link of its own.
        let is_crawling = others().count() > 1
            && peer_rate < CRAWL_RATE.min(SPREAD_CRAWL_PART * self.fastest_feed)
            && situation.size.saturating_sub(held_bytes) as f64 > REMAINING_TIME_MIN * rate;
        let lasted = |time: Seconds, goes_on: bool| if goes_on && is_watched { time + elapsed } else { 0.0 };
        let is_supplied =
            situation.members.is_empty() || situation.members.iter().any(|member| member.rate > 0.0);
        self.unsupplied_for = if is_supplied { 0.0 } else { self.unsupplied_for + elapsed };
        self.idle_for = lasted(self.idle_for, peer_rate == 0.0);
        self.stalled_for = lasted(self.stalled_for, rate == 0.0);
        self.spread_crawl_for = lasted(self.spread_crawl_for, is_crawling);
    }

    /// `number` is for the next lease, and must not have been used before.
    pub fn review(&mut self, situation: &Situation, number: u64, now: Seconds) -> Option<Change> {
        let member = |node: NodeId| situation.members.iter().find(|member| member.node == node);
        if self.holder().is_some_and(|node| member(node).is_none()) {
            self.release(now);
            // It has finished, so the round of tries is over, and the others get the rest from it.
            if situation.is_held {
                self.failed.clear();
                self.failing_since = None;
            }
        }
        self.is_held = situation.is_held;
        // A holder that is alone and silent may not know of its lease, and gets a new one.
        let next = self.best_candidate(situation).or_else(|| member(self.holder()?))?;
        let is_untried = !self.former_holders.contains_key(&next.node) && self.holder() != Some(next.node);
        let is_needed = match &self.holder {
            Some(holder) => holder.silent_for > SILENCE_TIMEOUT,
            None if now < self.paused_until && !is_untried => return None,
            None if !situation.is_held || !self.failed.is_empty() => true,
            None => self.idle_for >= IDLE_TIMEOUT || self.stalled_for >= STALL_TIMEOUT,
        };
        let holder = self.holder.as_ref().and_then(|holder| Some((holder, member(holder.node)?)));
        let is_crawling = self.spread_crawl_for >= SETTLING_TIME
            || holder.is_some_and(|(holder, own)| holder.is_crawling(own, next, situation));
        if !is_needed {
            if !is_crawling || !is_untried || self.crawls >= CRAWLS_MAX {
                return None;
            }
            self.crawls += 1;
        }
        let is_direct = self.failed.len() < DIRECT_TRIES && !self.failed.contains(&next.node);
        let lease = Lease { number, route: if is_direct { Route::Direct } else { Route::ViaTracker } };
        self.release(now);
        self.holder = Some(Holder::new(next.node, lease));
        self.idle_for = 0.0;
        self.stalled_for = 0.0;
        self.spread_crawl_for = 0.0;
        Some(Change::Grant(next.node, lease))
    }

    /// The one that has waited longest for another turn, and then the one with the least to download again.
    fn best_candidate<'a>(&self, situation: &'a Situation) -> Option<&'a Candidate> {
        let others = situation.members.iter().filter(|member| Some(member.node) != self.holder());
        others.min_by_key(|member| {
            let last_turn = self.former_holders.get(&member.node).map(|at| at.to_bits());
            (member.is_queued, last_turn, Reverse(member.rate_limit), Reverse(member.held_bytes))
        })
    }
}

impl Holder {
    fn new(node: NodeId, lease: Lease) -> Self {
        Self { node, lease, age: 0.0, silent_for: 0.0, new_bytes: 0, rate: 0.0, missing_bytes: u64::MAX }
    }

    fn is(&self, node: NodeId, number: u64) -> bool {
        self.node == node && self.lease.number == number
    }

    /// Leases share their node's link, and all of them the upstream's. So one lease's own rate proves nothing.
    fn is_crawling(&self, own: &Candidate, next: &Candidate, situation: &Situation) -> bool {
        let is_slow = own.upstream_rate < CRAWL_PART * situation.lease_rate_max
            || situation.cluster_rate < CRAWL_RATE.max(CRAWL_PART * situation.cluster_rate_max)
            || own.rate_limit < next.rate_limit / 2 && own.upstream_rate > own.rate_limit as f64 / 2.0;
        // A node that is far behind is not held up by the feed, and would download again what the holder has.
        let next_missing_bytes = situation.size.saturating_sub(next.held_bytes);
        let has_caught_up =
            next_missing_bytes.saturating_sub(self.missing_bytes) <= situation.size / CAUGHT_UP_PARTS;
        is_slow
            && has_caught_up
            && self.age >= SETTLING_TIME
            && self.missing_bytes as f64 > REMAINING_TIME_MIN * self.rate
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: u64 = 1 << 30;

    fn situation(nodes: u64) -> Situation {
        let member = |node| Candidate {
            node: NodeId(node),
            held_bytes: 0,
            rate: 1e7,
            peer_rate: 1e7,
            upstream_rate: 0.0,
            rate_limit: u64::MAX,
            is_queued: false,
        };
        Situation {
            size: SIZE,
            members: (0..nodes).map(member).collect(),
            is_held: false,
            cluster_rate: 0.0,
            cluster_rate_max: 0.0,
            lease_rate_max: 0.0,
        }
    }

    /// Who is granted a lease in which second, when each node downloads at its rate, or is silent without one.
    fn grants(mut situation: Situation, rates: &[Option<u64>]) -> Vec<(u64, u64)> {
        let mut leasing = Leasing::default();
        let mut grants = Vec::new();
        for second in 0..60 {
            if let Some(&(number, node)) = grants.last()
                && let Some(rate) = rates[node as usize]
            {
                leasing.handle_fed(NodeId(node), number, rate, SIZE);
            }
            leasing.measure(1.0);
            situation.cluster_rate = leasing.rate();
            leasing.watch(&situation, 1.0);
            if let Some(Change::Grant(node, _)) = leasing.review(&situation, second, second as f64) {
                grants.push((second, node.0));
            }
        }
        grants
    }

    #[test]
    fn a_lease_moves_only_from_a_node_that_is_silent_or_crawls() {
        let (fast, slow) = (Some(10_000_000), Some(100_000));
        assert_eq!(grants(situation(3), &[fast; 3]), [(0, 0)]);
        assert_eq!(grants(situation(2), &[slow, fast]), [(0, 0), (4, 1)]);
        assert_eq!(grants(situation(1), &[slow]), [(0, 0)]);
        assert_eq!(grants(situation(1), &[None])[..2], [(0, 0), (4, 0)]);
        assert_eq!(grants(situation(6), &[slow; 6]), [(0, 0), (4, 1), (8, 2)]);

        let mut ahead = situation(4);
        ahead.members[0].held_bytes = 2;
        ahead.members[2].held_bytes = 1;
        assert_eq!(grants(ahead, &[None, fast, fast, fast]), [(0, 0), (4, 2)]);
    }

    #[test]
    fn an_object_that_is_held_is_downloaded_again_only_if_its_holders_give_nothing() {
        let mut held = Situation { is_held: true, ..situation(2) };
        for member in &mut held.members {
            member.rate = 10.0;
            member.peer_rate = 10.0;
        }
        assert_eq!(grants(held, &[Some(10_000_000); 2]), []);

        let mut unreachable = Situation { is_held: true, ..situation(1) };
        unreachable.members[0].rate = 0.0;
        unreachable.members[0].peer_rate = 0.0;
        assert_eq!(grants(unreachable, &[Some(10_000_000)]), [(5, 0)]);
    }

    #[test]
    fn an_upstream_that_is_down_fails_nobody_who_gets_the_object_from_a_holder() {
        let mut held = Situation { is_held: true, ..situation(1) };
        let mut leasing = Leasing::default();
        let mut given_up_at = None;
        for second in 0..100 {
            let rate = if second == 10 || second == 25 { 1e6 } else { 0.0 };
            held.members[0].rate = rate;
            held.members[0].peer_rate = rate;
            leasing.watch(&held, 1.0);
            if leasing.review(&held, second, second as f64).is_some()
                && leasing.handle_failure(NodeId(0), second, second as f64).is_some()
            {
                given_up_at.get_or_insert(second);
            }
        }
        assert!((45..55).contains(&given_up_at.unwrap()), "{given_up_at:?}");
    }

    #[test]
    fn nobody_downloads_once_a_node_has_finished_after_others_have_failed() {
        let mut leasing = Leasing::default();
        leasing.review(&situation(2), 0, 1.0);
        leasing.handle_failure(NodeId(0), 0, 1.0);
        leasing.review(&situation(2), 1, 1.0);
        assert_eq!(leasing.holder(), Some(NodeId(1)));
        assert_eq!(leasing.review(&Situation { is_held: true, ..situation(1) }, 2, 1.1), None);
    }

    #[test]
    fn two_nodes_try_their_own_route_and_then_one_goes_through_the_tracker() {
        let mut leasing = Leasing::default();
        for (number, route) in (0..).zip([Route::Direct, Route::Direct, Route::ViaTracker]) {
            let node = NodeId(number);
            let granted = leasing.review(&situation(5), number, 1.0);
            assert_eq!(granted, Some(Change::Grant(node, Lease { number, route })));
            assert_eq!(leasing.handle_failure(node, number + 1, 1.0), None, "it is not that lease");
            assert_eq!(leasing.handle_failure(node, number, 1.0).is_some(), route == Route::ViaTracker);
        }
    }
}
