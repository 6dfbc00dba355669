//! What a sender and its guests say through ssh, as JSON on a line each. Both are the same version of strew.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};
use strew_protocol::{manifest::Seal, name::Name};

/// Starts each line from a host, since a login script may print others.
pub const MARK: &str = "strew-ssh: ";
/// Under each guest's own dest root.
pub const DEST: &str = "content";

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub key: String,
    /// Without a host, the tracker is where the ssh connection comes from.
    pub tracker: (Option<String>, u16),
    pub name: Name,
    /// The host's place in the list.
    pub position: usize,
    pub token: u64,
    pub path: OsString,
    pub force: bool,
}

/// The end of standard input tells a guest to clean up and leave.
#[derive(Serialize, Deserialize)]
pub enum ToGuest {
    Job(Job),
    /// Answers `Occupied`. A stream has none before it has been read.
    Seal(Option<Seal>),
    /// Nobody needs the guest as a source any more: put the content at its path.
    Commit,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum FromGuest {
    Occupied,
    /// The host at this position writes to the same file system.
    Shares(usize),
    Same,
    Joined,
    Done,
    Failed(String),
}
