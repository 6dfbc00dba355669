//! What nodes measure during a broadcast, and what the tracker concludes from it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{name::Name, spec::NodeId};

/// A node reports on at most this many of its sources.
pub const MEASURED_LINKS_MAX: usize = 64;

/// What a leecher has seen since it was last asked.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    pub micros: u64,
    pub held_blocks: u32,
    pub links: Vec<LinkMeasurement>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct LinkMeasurement {
    pub source: NodeId,
    /// Those that have arrived from it.
    pub blocks: u32,
    /// The time for which it owed at least one block.
    pub busy_micros: u64,
    /// The blocks that it has now, and that the leecher has yet to ask anyone for.
    pub backlog: u32,
}

/// What has held one node back for most of its time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Limit {
    /// It has kept pace with the origin, which could go no faster.
    Origin,
    /// It has kept pace with the origin, and nothing shows which end of the origin's links was the slower.
    FirstHop,
    /// Its own link or CPU: its sources have given others much more.
    Downlink,
    Disk,
    MaxDownload,
    LateStart,
    /// Its whole zone has waited for blocks.
    ZoneLinks,
    /// The links or CPUs of the nodes together.
    NodeLinks,
}

/// Users see each rack by its place in the tracker's list, from 1 on.
pub fn rack_numbers(racks: &[Vec<Name>]) -> BTreeMap<&Name, usize> {
    let numbered = racks.iter().zip(1..);
    numbered.flat_map(|(names, number)| names.iter().map(move |name| (name, number))).collect()
}
