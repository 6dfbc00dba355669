//! How a daemon is set up.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
};

use rustix::process::{Resource, getrlimit};
use strew_protocol::{control::Profile, name::Name};
use strew_transport::{endpoint::Listen, keys::Key, session::Trackers};

use crate::node::{Budget, MAX_MEMORY, Upkeep};

/// For sockets, logs, and the files that disk jobs have open for a moment.
const RESERVED_DESCRIPTORS: u64 = 192;
const PROGRAMS_MAX: u64 = 16_384;
const TCP_LANES_MAX: u64 = 512;

pub struct Config {
    pub key: Key,
    pub trackers: Trackers,
    pub listen: Listen,
    /// By default, the address that the tracker sees.
    pub advertise: Option<SocketAddr>,
    /// Also carry blocks over TCP, with peers that offer it.
    pub tcp: bool,
    pub profile: Profile,
    pub data_dir: PathBuf,
    pub dest_root: PathBuf,
    /// Bytes per second, over all transfers.
    pub max_upload: Option<u64>,
    pub max_download: Option<u64>,
    /// For the cache, in bytes. By default, a quarter of its file system.
    pub quota: Option<u64>,
    /// For all transfers, in bytes.
    pub max_memory: u64,
    /// The process's own limit holds too.
    pub max_open_files: Option<u64>,
    pub upkeep: Upkeep,
    pub mode: Mode,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mode {
    /// This node's daemon, which its programs find by themselves.
    Node,
    /// One of several on a machine. Programs must name its data folder.
    Unlisted,
    /// Fetches for one command. It is no target, and has no socket.
    Temporary,
    /// As `Temporary`, for a program that uses the library. It has a socket.
    Embedded,
    /// The target of one send without a cluster. It has no socket.
    Guest,
}

pub(super) struct Shares {
    pub transfers: Budget,
    /// How many are served at once. More wait their turn.
    pub programs: usize,
    pub tcp_lanes: usize,
}

impl Mode {
    pub(super) fn is_permanent(self) -> bool {
        matches!(self, Self::Node | Self::Unlisted)
    }

    pub(super) fn is_temporary(self) -> bool {
        matches!(self, Self::Temporary | Self::Embedded)
    }

    pub(super) fn has_socket(self) -> bool {
        !matches!(self, Self::Temporary | Self::Guest)
    }
}

impl Config {
    /// For a peer that lasts as long as one command or program, and keeps everything in one folder.
    pub fn passing(
        mode: Mode,
        (key, trackers): (Key, Trackers),
        name: Name,
        zone: Option<Name>,
        folder: &Path,
    ) -> Self {
        Self {
            key,
            trackers,
            listen: Listen::default(),
            advertise: None,
            tcp: false,
            profile: Profile { name, zone, labels: Default::default() },
            data_dir: folder.into(),
            dest_root: folder.into(),
            max_upload: None,
            max_download: None,
            quota: Some(u64::MAX),
            max_memory: MAX_MEMORY,
            max_open_files: None,
            upkeep: Upkeep::default(),
            mode,
        }
    }

    /// Programs have descriptors of their own, so that no crowd of them can starve the store.
    pub(super) fn shares(&self) -> Shares {
        let limit = getrlimit(Resource::Nofile)
            .current
            .into_iter()
            .chain(self.max_open_files)
            .min()
            .unwrap_or(u64::MAX);
        let descriptors = limit - RESERVED_DESCRIPTORS.min(limit / 2);
        let tcp_lanes = if self.tcp { (descriptors / 8).min(TCP_LANES_MAX) } else { 0 };
        let descriptors = descriptors - tcp_lanes;
        let programs = (descriptors / 3 * 2).clamp(1, PROGRAMS_MAX);
        Shares {
            transfers: Budget {
                memory_bytes: self.max_memory,
                descriptors: descriptors.saturating_sub(programs),
            },
            programs: programs as usize,
            tcp_lanes: tcp_lanes as usize,
        }
    }
}
