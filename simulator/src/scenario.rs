//! What is simulated.

use strew_protocol::{
    Seconds,
    spec::{Plan, Strategy},
};

#[derive(Debug, Clone)]
pub struct Scenario {
    pub size: u64,
    pub plan: Plan,
    /// Host 0 is the origin.
    pub hosts: Vec<Host>,
    /// Each rack's uplink, in bytes per second each way. A rack that is not listed has no limit.
    pub rack_rates: Vec<f64>,
    /// One way, between two hosts of a rack. The tracker is in the origin's.
    pub latency: Seconds,
    /// One way, between racks, if that differs.
    pub rack_latency: Option<Seconds>,
    /// Each peer's budget, in bytes.
    pub max_memory: u64,
    /// How many blocks the origin reads ahead, if not as many as the real one.
    pub spool_blocks: Option<u32>,
    pub incidents: Vec<Incident>,
    pub seed: u64,
}

/// Rates are bytes of payload per second, and may be infinite.
#[derive(Debug, Clone, Copy)]
pub struct Host {
    pub up: f64,
    pub down: f64,
    pub disk: f64,
    pub rack: u32,
    /// It names its rack as its zone.
    pub labelled: bool,
    /// Counted from the start of the send. At 0 the host is there from the start.
    pub joins: Seconds,
    /// The run ends when every timed host has the content.
    pub timed: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct Incident {
    pub fault: Fault,
    pub at: Seconds,
    /// May be infinite.
    pub lasts: Seconds,
}

/// Each names its host.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    /// Both of its links fall to this rate.
    Slow(usize, f64),
    Freeze(usize),
    /// It loses power, and with it all unfinished work.
    Die(usize),
    /// It drops what it holds and tells the tracker, as with a full disk. It is restarted at the end.
    Fail(usize),
    /// Every block that it sends is wrong.
    Corrupt(usize),
    TrackerOutage,
}

impl Host {
    pub fn new(rate: f64) -> Self {
        Self { up: rate, down: rate, disk: f64::INFINITY, rack: 0, labelled: true, joins: 0.0, timed: true }
    }
}

impl Scenario {
    pub const LATENCY: Seconds = 100e-6;

    /// Equal hosts, one rack, and no faults.
    pub fn flat(peers: usize, size: u64, rate: f64, strategy: Strategy) -> Self {
        Self {
            size,
            plan: Plan::new(strategy, Some(size)),
            hosts: vec![Host::new(rate); peers + 1],
            rack_rates: Vec::new(),
            latency: Self::LATENCY,
            rack_latency: None,
            max_memory: strew_peer::node::MAX_MEMORY,
            spool_blocks: None,
            incidents: Vec::new(),
            seed: 1,
        }
    }

    pub fn blocks(&self) -> u32 {
        self.plan.block_size.count(self.size) as u32
    }

    pub fn latency_between(&self, host: usize, other: usize) -> Seconds {
        self.rack_latency.filter(|_| self.hosts[host].rack != self.hosts[other].rack).unwrap_or(self.latency)
    }

    pub fn latency_max(&self) -> Seconds {
        self.latency.max(self.rack_latency.unwrap_or(0.0))
    }

    pub fn rack_rate(&self, rack: u32) -> f64 {
        self.rack_rates.get(rack as usize).copied().unwrap_or(f64::INFINITY)
    }

    /// What a run of this shape takes at most, going by what runs have taken.
    pub fn memory_bytes(peers: usize, blocks: u64) -> u64 {
        const HOST_BYTES: u64 = 16 << 10;
        const BYTES_PER_HOST_AND_BLOCK: u64 = 64;
        (peers as u64 + 1).saturating_mul(HOST_BYTES + blocks.saturating_mul(BYTES_PER_HOST_AND_BLOCK))
    }
}
