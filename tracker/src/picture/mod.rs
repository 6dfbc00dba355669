//! What each node and each link of a broadcast can carry, going by what its leechers measure.
//!
//! The links of the swarm, the racks that nobody has named, and the verdict on what limited a send are all derived
//! from this one picture. Rates are in blocks per second.

mod limits;
mod paths;
mod polls;
mod speeds;

use std::collections::{BTreeMap, BTreeSet};

use strew_protocol::{
    Seconds,
    control::{LinkMeasurement, MEASURED_LINKS_MAX, Measurement},
    spec::NodeId,
};

use self::limits::{OriginAccount, Waits};
pub use self::{polls::Polls, speeds::Speeds};

/// The part of its weight that a measurement keeps when the next arrives.
const KEPT: f64 = 0.5;
/// Nothing is concluded before some node holds this many blocks.
const EVIDENCE_BLOCKS: u32 = 20;
/// A node this many blocks behind the leader may only be further from the origin.
const IN_FLIGHT_BLOCKS: f64 = 192.0;
/// A link that owes blocks for this part of the time runs as fast as it can.
const BUSY: f64 = 0.8;
/// From this many blocks on, a backlog is more than a leecher's queue explains.
const BACKLOG_MIN: u32 = 4;

pub struct Picture {
    origin: NodeId,
    nodes: BTreeMap<NodeId, Node>,
    /// What a healthy node's link carries.
    full_rate: f64,
    most_blocks: u32,
    origin_account: OriginAccount,
}

/// What the picture says of one node.
#[derive(Debug, Clone, Copy)]
pub struct Reading {
    pub speeds: Speeds,
    /// What it gets now, as a part of a healthy node's link.
    pub pace: f64,
    /// The blocks that it is behind the leader.
    pub lag: f64,
    /// Its blocks as a part of the leader's, with those in flight.
    pub progress: f64,
    /// It has not answered in the last round.
    pub is_silent: bool,
    /// Its sources give others much more, so further ones would not help it.
    pub is_own_limit: bool,
    /// Its zone's uplink is full, so more links to other zones would only slow down those that there are.
    pub is_zone_full: bool,
}

/// What the picture says of the link from one source.
#[derive(Debug, Clone, Copy)]
pub struct Supply<Source = NodeId> {
    pub source: Source,
    /// The blocks that the source has, and that the leecher has yet to ask for.
    pub backlog: u32,
    /// The leecher wants more, and the source's uplink is full.
    pub is_short: bool,
}

#[derive(Default)]
struct Node {
    reading: Reading,
    /// From its sources.
    links: Vec<Link>,
    /// The time that the links' figures cover.
    seconds: Seconds,
    held_blocks: u32,
    is_complete: bool,
    /// `None` while the broadcast has only one.
    zone: Option<usize>,
    waits: Waits,
}

#[derive(Clone, Copy)]
struct Link {
    supply: Supply,
    blocks: f64,
    busy: Seconds,
    is_busy: bool,
    crosses_zones: bool,
}

impl Picture {
    pub fn new(origin: NodeId) -> Self {
        Self {
            origin,
            nodes: BTreeMap::new(),
            full_rate: f64::MIN_POSITIVE,
            most_blocks: 0,
            origin_account: OriginAccount::default(),
        }
    }

    /// Starts from what earlier broadcasts have shown of the node.
    pub fn add(&mut self, id: NodeId, speeds: Speeds) {
        let reading = Reading { speeds, progress: progress(0, self.most_blocks), ..Reading::default() };
        self.nodes.entry(id).or_insert(Node { reading, ..Node::default() }).is_complete = false;
    }

    pub fn remove(&mut self, id: NodeId) {
        self.nodes.remove(&id);
    }

    /// The node holds the content, and measures no more.
    pub fn finish(&mut self, id: NodeId) {
        if let Some(node) = self.nodes.get_mut(&id) {
            node.links.clear();
            node.is_complete = true;
            node.reading.progress = 1.0;
        }
    }

    pub fn reading(&self, id: NodeId) -> Option<Reading> {
        Some(self.nodes.get(&id)?.reading)
    }

    pub fn supplies(&self, leecher: NodeId) -> impl Iterator<Item = Supply> {
        self.nodes.get(&leecher).into_iter().flat_map(|node| &node.links).map(|link| link.supply)
    }

    pub fn most_blocks(&self) -> u32 {
        self.most_blocks
    }

    /// While no peer holds all of the content, every link is asked for as much as it can give.
    pub fn is_first_copy(&self) -> bool {
        self.nodes.values().all(|node| !node.is_complete)
    }

    /// Progress reports are all that comes from a node which is too old to measure.
    pub fn set_held_blocks(&mut self, id: NodeId, blocks: u32) {
        if let Some(node) = self.nodes.get_mut(&id) {
            node.held_blocks = node.held_blocks.max(blocks);
        }
    }

    pub fn record(&mut self, id: NodeId, measurement: &Measurement) {
        let Some(node) = self.nodes.get_mut(&id).filter(|node| !node.is_complete) else { return };
        let measured = &measurement.links[..measurement.links.len().min(MEASURED_LINKS_MAX)];
        let seconds = from_micros(measurement.micros.max(1));
        // Until there is something to conclude, all rounds count as one.
        let kept = if self.most_blocks < EVIDENCE_BLOCKS { 1.0 } else { KEPT };
        node.seconds = kept * node.seconds + seconds;
        let link = |new: &LinkMeasurement| {
            let old = node.links.iter().find(|old| old.source() == new.source);
            let busy = old.map_or(0.0, |old| kept * old.busy) + from_micros(new.busy_micros);
            Link {
                supply: Supply { source: new.source, backlog: new.backlog, is_short: false },
                blocks: old.map_or(0.0, |old| kept * old.blocks) + f64::from(new.blocks),
                busy,
                is_busy: busy > BUSY * node.seconds,
                crosses_zones: false,
            }
        };
        node.links = measured.iter().map(link).collect();
        node.held_blocks = measurement.held_blocks;
        node.waits.add_time(seconds);
        self.origin_account.add(self.origin, measured);
    }

    /// Draws the conclusions of a round. Returns false if it is too early for any.
    pub fn update(&mut self, silent: &BTreeSet<NodeId>, zone_of: impl Fn(NodeId) -> Option<usize>) -> bool {
        self.most_blocks = self.nodes.values().map(|node| node.held_blocks).max().unwrap_or(0);
        if self.most_blocks < EVIDENCE_BLOCKS {
            return false;
        }
        for (&id, node) in &mut self.nodes {
            node.zone = zone_of(id);
            for link in &mut node.links {
                link.crosses_zones = zone_of(link.source()) != node.zone;
            }
            let held_blocks = if node.is_complete { self.most_blocks } else { node.held_blocks };
            node.reading.lag = f64::from(self.most_blocks - held_blocks);
            node.reading.progress = progress(held_blocks, self.most_blocks);
            node.reading.is_silent = silent.contains(&id);
        }
        self.update_speeds();
        self.update_zone_uplinks();
        self.update_waits();
        true
    }

    /// The links that were measured in the last round, each with its leecher.
    fn links(&self) -> impl Iterator<Item = (NodeId, &Link)> + Clone {
        let answered = self.nodes.iter().filter(|(_, node)| !node.reading.is_silent);
        answered.flat_map(|(&id, node)| node.links.iter().map(move |link| (id, link)))
    }
}

fn progress(held_blocks: u32, most_blocks: u32) -> f64 {
    ((f64::from(held_blocks) + IN_FLIGHT_BLOCKS) / f64::from(most_blocks)).min(1.0)
}

fn from_micros(micros: u64) -> Seconds {
    micros as f64 / 1e6
}

/// The value that this part of `values` lies below.
fn quantile(values: impl IntoIterator<Item = f64>, part: f64) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values.get((part * values.len() as f64) as usize).copied()
}

/// A node counts as healthy until it is measured.
impl Default for Reading {
    fn default() -> Self {
        Self {
            speeds: Speeds::default(),
            pace: 0.0,
            lag: 0.0,
            progress: 1.0,
            is_silent: false,
            is_own_limit: false,
            is_zone_full: false,
        }
    }
}

impl Reading {
    /// How well it would pass on blocks that others wait for, from 0 to 1.
    pub fn fitness(&self) -> f64 {
        if self.is_silent { 0.0 } else { self.speeds.uplink.min(self.speeds.downlink) }
    }

    /// How soon it would have the newest blocks, from 0 to 1.
    pub fn intake(&self) -> f64 {
        if self.is_silent { 0.0 } else { self.speeds.downlink * self.progress.powi(2) }
    }

    /// Whether more sources, or better ones, would make it faster.
    pub fn wants_more(&self) -> bool {
        !self.is_silent && !self.is_own_limit && self.pace < 0.95
    }
}

impl<Source> Supply<Source> {
    pub fn has_backlog(&self) -> bool {
        self.backlog >= BACKLOG_MIN
    }
}

impl Link {
    fn source(&self) -> NodeId {
        self.supply.source
    }

    /// It carries at least this while it is busy. A block or two may have come in a burst, so they count for less.
    fn rate(&self) -> f64 {
        self.blocks * self.blocks / (self.blocks + 0.5) / self.busy.max(1e-6)
    }

    /// It carries at most about this, since a block may be half way.
    fn rate_max(&self) -> f64 {
        (self.blocks + 0.5) / self.busy.max(1e-6)
    }
}
