//! What `doctor` learns about a machine. It is only shown, and decides nothing.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::name::Name;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The most nodes that one machine is asked to dial.
pub const PARTNERS_MAX: usize = 16;

pub type Partner = (Name, SocketAddr);

/// The tracker's part.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Survey {
    pub version: String,
    /// The driver sets it, since the state machine's clock does not follow the system's.
    pub unix_seconds: f64,
    /// A `Checkup` follows from each.
    pub asked: Vec<Name>,
    pub alive: u32,
    pub dead: Vec<Name>,
    /// For the asker to dial.
    pub partners: Vec<Partner>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Checkup {
    pub version: String,
    pub unix_seconds: f64,
    pub key_seconds_left: u64,
    /// What the kernel grants a UDP socket.
    pub buffer_bytes: u64,
    /// Under the dest root: free, and in all.
    pub disk_bytes: Option<(u64, u64)>,
    /// `None` where no connection came about.
    pub paths: Vec<(Name, Option<PacketSizes>)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct PacketSizes {
    /// What the route's MTU promises.
    pub expected: u16,
    pub arriving: u16,
}

pub fn unix_seconds() -> f64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
