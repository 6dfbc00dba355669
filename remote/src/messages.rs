//! What a sender and its guests say, as JSON on a line each. Both are the same version of strew.

use std::{ffi::OsString, fs, net::SocketAddr, os::unix::fs::MetadataExt, path::Path, time::Duration};

use serde::{Deserialize, Serialize};
use strew_protocol::{hash::Id, manifest::Kind, name::Name};

use crate::{Network, probe::Echo};

/// Starts each line from a host, since a login script may print others.
pub const MARK: &str = "strew-guest: ";
/// Under each guest's own dest root.
pub const DEST: &str = "content";
/// How often a guest says that it is alive.
pub const HEARTBEAT: Duration = Duration::from_secs(5);

/// Under Slurm, every guest reads every line.
#[derive(Serialize, Deserialize)]
pub struct Envelope {
    /// Names, folded into ranges.
    pub to: String,
    pub order: ToGuest,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum ToGuest {
    Job(Job),
    /// Answers `Occupied`. A stream has no id before it has been read.
    Id(Option<Id>),
    /// Join the tracker at the first of these that answers. `Joined` or `Unreachable` follows.
    Join(Route),
    /// Nobody needs the guest as a source any more: put the content at its path.
    Commit,
    /// Clean up, and end. The end of standard input means the same.
    Leave,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub key: String,
    /// Tells this send from any other.
    pub token: u64,
    pub path: OsString,
    pub force: bool,
    pub update: bool,
    pub network: Option<Network>,
    pub kind: Kind,
    pub size: Option<u64>,
    /// For the advice in an error.
    pub source_name: Option<String>,
    pub source_inode: Option<Inode>,
    /// The content is not the source as it lies on the disk, nor a part of that.
    pub alters_source: bool,
    /// The content may lack some of the source's files.
    pub filters_source: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Route {
    /// Before the hosts, try the address from which the guest was started.
    pub tries_caller: bool,
    pub hosts: Vec<String>,
    pub port: u16,
    /// Without one, the first host is taken on trust.
    pub echo: Option<Echo>,
    pub is_relayed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromGuest {
    Alive,
    /// What is at the path may be the content already.
    Occupied,
    /// That host writes to the same file system.
    Shares(Name),
    Same,
    /// The path is the sender's own source.
    IsSource,
    /// It waits for `Join`.
    Ready,
    /// The relay can run this guest's own binary, which it finds by the process.
    Unreachable {
        process: u32,
    },
    /// The address is known only to a guest that is relayed.
    Joined {
        address: Option<SocketAddr>,
        zone: Option<Name>,
    },
    Done,
    Failed(String),
    Left,
}

/// One file or folder, as one machine sees it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Inode {
    boot: String,
    device: u64,
    number: u64,
    changed: (i64, i64),
}

impl Job {
    pub fn is_tree(&self) -> bool {
        matches!(self.kind, Kind::Tree { .. })
    }
}

impl Inode {
    pub fn of(path: &Path) -> Option<Self> {
        let found = path.metadata().ok()?;
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        Some(Self {
            boot,
            device: found.dev(),
            number: found.ino(),
            changed: (found.ctime(), found.ctime_nsec()),
        })
    }

    pub fn is_surely(&self, other: &Self) -> bool {
        (&self.boot, self.device, self.number) == (&other.boot, other.device, other.number)
    }

    /// It is so on a shared file system, but also on machines that are copies of one image.
    pub fn is_likely(&self, other: &Self) -> bool {
        (self.number, self.changed) == (other.number, other.changed)
    }
}
