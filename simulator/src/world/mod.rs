//! The event loop. It plays the part of the daemons' drivers, for all hosts at once.

mod hosts;
mod incidents;
mod prefetch;
mod tracker;
mod wires;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, VecDeque},
    fmt,
};

use strew_peer::ingest::Spool;
use strew_protocol::{
    Seconds,
    control::{Limit, Order, Report},
    link::{ToLeecher, ToSource},
    spec::Block,
};
use strew_tracker::SessionId;

use self::{hosts::Host, tracker::TrackerHost, wires::Wire};
use crate::{
    Scenario,
    check::Checker,
    network::{Flow, Network},
};

/// The cluster has been idle for this long when a send starts.
const IDLE: Seconds = 10.0;
pub const ORIGIN: usize = 0;

#[derive(Debug, Clone, PartialEq)]
pub struct Outcome {
    /// When each timed host had the content, the earliest first.
    pub finishes: Vec<Seconds>,
    pub origin_copies: f64,
    /// To and from the tracker, from the start of the send.
    pub tracker_messages_per_node: f64,
    /// The most that a peer was granted, and the size that the origin's spool reached.
    pub peer_memory_bytes: u64,
    pub spool_bytes: u64,
    /// What each host held at the end, in bytes.
    pub held_bytes: Vec<u64>,
    /// What the tracker says has held back each host, by its number.
    pub limits: BTreeMap<usize, Limit>,
    /// The hosts of each rack that the tracker has found.
    pub racks: Vec<Vec<usize>>,
}

/// Why a run has ended before every timed host had the content.
#[derive(Debug, Clone, PartialEq)]
pub enum Failure {
    /// The tracker has ended the send, and its command would print `why`.
    Refused { at: Seconds, why: String },
    /// An invariant is broken, or the run cannot finish.
    Broken { at: Seconds, why: String },
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Refused { at, why } | Self::Broken { at, why }) = self;
        write!(formatter, "at {at:.3} s: {why}")
    }
}

impl Outcome {
    /// The time by which this share of the timed hosts had the content.
    pub fn quantile(&self, share: f64) -> Seconds {
        quantile(&self.finishes, share).unwrap_or(0.0)
    }
}

/// The least of these sorted values that this share of them does not exceed.
pub fn quantile(sorted: &[f64], share: f64) -> Option<f64> {
    let rank = (share * sorted.len() as f64).ceil() as usize;
    sorted.get(rank.saturating_sub(1)).copied()
}

/// With `check`, the design's invariants are checked at each step. `progress` gets the share of the
/// blocks that have arrived.
pub fn run(scenario: &Scenario, check: bool, progress: impl FnMut(f64)) -> Result<Outcome, Failure> {
    World::new(scenario, check, TrackerHost::new(scenario.seed), 0.0).run(progress)
}

/// Runs one send after the other with the same tracker, which remembers what it has measured. Each send
/// has other content, and finds the hosts as its scenario has them.
pub fn run_in_a_row<'a>(
    scenarios: impl IntoIterator<Item = &'a Scenario>,
    mut progress: impl FnMut(f64),
) -> Result<Vec<Outcome>, Failure> {
    let scenarios = Vec::from_iter(scenarios);
    let mut tracker = TrackerHost::new(scenarios.first().map_or(0, |first| first.seed));
    let mut now = 0.0;
    let mut outcomes = Vec::new();
    for scenario in &scenarios {
        let done = outcomes.len() as f64;
        let mut world = World::new(scenario, false, tracker, now);
        outcomes.push(world.run(|share| progress((done + share) / scenarios.len() as f64))?);
        now = world.now;
        tracker = world.tracker;
        tracker.end_send(now);
    }
    Ok(outcomes)
}

struct World<'a> {
    scenario: &'a Scenario,
    now: Seconds,
    /// When the send starts.
    start: Seconds,
    hosts: Vec<Host>,
    wires: Vec<Wire>,
    network: Network,
    tracker: TrackerHost,
    spool: Spool,
    /// For each page that the origin has made, the number of blocks up to its end.
    page_ends: Vec<u32>,
    is_reading: bool,
    /// The tracker has told the origin to read no further.
    is_paused: bool,
    /// What the tracker has ended the send with.
    refusal: Option<String>,
    /// Within racks, and between them. Those of one queue take equally long, and so arrive in order.
    messages: [VecDeque<(Seconds, u32, Arrival)>; 2],
    peer_memory_bytes: u64,
    /// When to tick each host. An entry counts only if the host still agrees.
    ticks: BinaryHeap<Reverse<(u64, u32)>>,
    timers: BTreeMap<(u64, u64), Timer>,
    timers_made: u64,
    checker: Option<Checker>,
    /// Timed hosts that lack the content.
    waiting: usize,
    stored_blocks: u64,
    progress_at: Seconds,
}

/// What reaches a host. A frozen one takes it when it thaws.
enum Arrival {
    ToSource(Flow, ToSource),
    ToLeecher(Flow, ToLeecher),
    Page(Flow, u32),
    Block {
        wire: Flow,
        block: Block,
        is_good: bool,
    },
    Written(Flow, Block),
    Dialled {
        wire: Flow,
        since: Seconds,
    },
    Opened(Flow),
    Closed(Flow),
    Order(SessionId, Box<Order>),
    /// For the tracker, from this host.
    Report(SessionId, Box<Report>),
    Connect,
    Fail,
    Disconnected(SessionId),
    Read {
        blocks: u32,
    },
}

enum Timer {
    Arrival(usize, Arrival),
    Begin(usize),
    End(usize),
    /// The host has been silent since then, unless it has spoken again.
    IdleTimeout(usize, Seconds),
    /// Each host reports its progress, and the checker looks around.
    Second,
}

impl<'a> World<'a> {
    fn new(scenario: &'a Scenario, check: bool, tracker: TrackerHost, now: Seconds) -> Self {
        let start = now + IDLE;
        let usual = Spool::blocks(scenario.plan.block_size);
        let mut world = Self {
            scenario,
            now,
            start,
            hosts: scenario.hosts.iter().map(|_| Host::default()).collect(),
            wires: Vec::new(),
            network: Network::new(scenario),
            tracker,
            spool: Spool::new(scenario.spool_blocks.unwrap_or(usual)),
            page_ends: Vec::new(),
            is_reading: false,
            is_paused: false,
            refusal: None,
            messages: Default::default(),
            peer_memory_bytes: 0,
            ticks: BinaryHeap::new(),
            timers: BTreeMap::new(),
            timers_made: 0,
            checker: check.then(|| Checker::new(scenario)),
            waiting: 0,
            stored_blocks: 0,
            progress_at: start,
        };
        world.waiting = world.timed().count();
        let first_join = scenario.hosts[1..].iter().map(|host| host.joins).fold(f64::INFINITY, f64::min);
        for (index, host) in scenario.hosts.iter().enumerate() {
            let at = match host.joins {
                // A send needs a live target.
                _ if index == ORIGIN => start + first_join,
                0.0 => now,
                joins => start + joins - 4.0 * scenario.latency_between(ORIGIN, index).min(joins),
            };
            world.set(at, Timer::Arrival(index, Arrival::Connect));
            world.progress_at = world.progress_at.max(at);
        }
        for (index, incident) in scenario.incidents.iter().enumerate() {
            world.set(start + incident.at, Timer::Begin(index));
            let end = Some(start + incident.at + incident.lasts).filter(|end| end.is_finite());
            end.into_iter().for_each(|end| world.set(end, Timer::End(index)));
            world.progress_at = world.progress_at.max(end.unwrap_or(0.0));
        }
        world.set(start + 1.0, Timer::Second);
        world
    }

    fn timed(&self) -> impl Iterator<Item = usize> {
        (1..self.hosts.len()).filter(|&host| self.scenario.hosts[host].timed)
    }

    fn run(&mut self, mut progress: impl FnMut(f64)) -> Result<Outcome, Failure> {
        let all_blocks = f64::from(self.scenario.blocks()) * (self.hosts.len() - 1) as f64;
        let patience = self.patience();
        let mut steps = 0_u32;
        while self.waiting > 0 {
            self.step();
            let at = self.now - self.start;
            if let Some(why) = self.checker.as_mut().and_then(|checker| checker.violation.take()) {
                return Err(Failure::Broken { at, why });
            }
            if let Some(why) = self.refusal.take() {
                return Err(Failure::Refused { at, why });
            }
            if self.now > self.progress_at + patience {
                let stuck: Vec<_> =
                    self.timed().filter(|&host| self.hosts[host].delivered_at.is_none()).take(8).collect();
                let why = format!(
                    "nothing has arrived for {patience:.0} s; {} hosts cannot finish, such as {stuck:?}",
                    self.waiting
                );
                return Err(Failure::Broken { at, why });
            }
            steps = steps.wrapping_add(1);
            if steps.is_multiple_of(1 << 16) {
                progress((self.stored_blocks as f64 / all_blocks).min(1.0));
            }
        }
        let mut outcome = self.outcome();
        // The last host's report is still on its way to the tracker.
        let reported_at = self.now + self.scenario.latency_max();
        while self.next_message().0 <= reported_at {
            self.step();
        }
        outcome.limits = self.limits();
        Ok(outcome)
    }

    fn outcome(&self) -> Outcome {
        let finish = |host: usize| Some(self.hosts[host].delivered_at? - self.start);
        let mut finishes: Vec<_> = self.timed().filter_map(finish).collect();
        finishes.sort_by(f64::total_cmp);
        Outcome {
            finishes,
            origin_copies: self.hosts[ORIGIN].sent_bytes as f64 / self.scenario.size.max(1) as f64,
            tracker_messages_per_node: self.tracker.messages as f64 / (self.hosts.len() - 1) as f64,
            peer_memory_bytes: self.peer_memory_bytes,
            spool_bytes: self.scenario.plan.block_size.offset(self.spool.capacity()).min(self.scenario.size),
            held_bytes: (0..self.hosts.len()).map(|host| self.summary(host).held_bytes).collect(),
            limits: BTreeMap::new(),
            racks: self.tracker.racks(),
        }
    }

    /// Longer than every timeout in the product, and than a block to each host on the slowest link.
    fn patience(&self) -> Seconds {
        let slowed = self.scenario.incidents.iter().filter_map(|incident| match incident.fault {
            crate::Fault::Slow(_, rate) => Some(rate),
            _ => None,
        });
        let rates = self.scenario.hosts.iter().flat_map(|host| [host.up, host.down, host.disk]).chain(slowed);
        let slowest = rates.chain(self.scenario.rack_rates.iter().copied()).fold(f64::INFINITY, f64::min);
        let block_seconds = self.scenario.plan.block_size.bytes() as f64 / slowest;
        120.0 + 100.0 * self.scenario.latency_max() + block_seconds * (self.hosts.len() + 64) as f64
    }

    fn step(&mut self) {
        let time = |bits: Option<u64>| bits.map_or(Seconds::INFINITY, Seconds::from_bits);
        let (message, queue) = self.next_message();
        let (network, tracker) = (self.network.next_wake(), self.tracker.wake_at);
        let tick = time(self.ticks.peek().map(|tick| tick.0.0));
        let timer = time(self.timers.first_key_value().map(|(key, _)| key.0));
        let next = message.min(network).min(tick).min(timer).min(tracker);
        self.now = self.now.max(next);
        if next == message {
            self.prefetch(queue);
            if let Some((_, host, arrival)) = self.messages[queue].pop_front() {
                self.arrive(host as usize, arrival);
            }
        } else if next == network {
            if let Some(wire) = self.network.wake() {
                self.finish_block(wire);
            }
        } else if next == tick {
            if let Some(Reverse((_, host))) = self.ticks.pop() {
                self.tick(host as usize, next);
            }
        } else if next == tracker {
            self.tick_tracker();
        } else if let Some((_, timer)) = self.timers.pop_first() {
            self.fire(timer);
        }
    }

    fn fire(&mut self, timer: Timer) {
        match timer {
            Timer::Arrival(host, arrival) => self.arrive(host, arrival),
            Timer::Begin(incident) => self.apply(incident, true),
            Timer::End(incident) => self.apply(incident, false),
            Timer::IdleTimeout(host, since) => self.time_out(host, since),
            Timer::Second => {
                (0..self.hosts.len()).for_each(|host| self.report_progress(host));
                let now = self.now;
                self.check(|checker| checker.review_paths(now));
                self.set(now + 1.0, Timer::Second);
            }
        }
    }

    /// When it arrives, and its queue.
    fn next_message(&self) -> (Seconds, usize) {
        let [near, far] = self
            .messages
            .each_ref()
            .map(|queue| queue.front().map_or(Seconds::INFINITY, |message| message.0));
        if near <= far { (near, 0) } else { (far, 1) }
    }

    /// `other` is the other end of the message's way.
    fn send(&mut self, other: usize, host: usize, arrival: Arrival) {
        let latency = self.scenario.latency_between(other, host);
        self.messages[usize::from(latency != self.scenario.latency)].push_back((
            self.now + latency,
            host as u32,
            arrival,
        ));
    }

    fn set(&mut self, at: Seconds, timer: Timer) {
        self.timers_made += 1;
        self.timers.insert((at.to_bits(), self.timers_made), timer);
    }

    fn check(&mut self, observe: impl FnOnce(&mut Checker)) {
        self.checker.as_mut().map(observe);
    }
}
