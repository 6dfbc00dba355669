//! What a node is waited for, and for how long it may be.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{Seconds, dest::Dest, spec::BroadcastId};

/// How long a node may get nowhere, unless the command says otherwise.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(300);

/// Work that shows no progress until it is over.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Work {
    Syncing(BroadcastId),
    Checking(BroadcastId),
    Removing(Dest),
    /// It waits for memory or descriptors, behind other fetches that are getting somewhere.
    Queued(BroadcastId),
}

/// Why a node that is connected has nothing to show.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Activity {
    Stalled,
    Syncing,
    Checking,
    Removing,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub activity: Activity,
    pub seconds: u32,
}

/// How long one piece of [`Work`] counts as getting somewhere. A slow disk and a hung one look the same
/// from outside, so this is what the slowest disk that still works would take.
pub fn work_timeout(bytes: u64, entries: u64) -> Seconds {
    const BYTES_PER_SECOND: f64 = 1e6;
    const ENTRIES_PER_SECOND: f64 = 100.0;
    STALL_TIMEOUT.as_secs_f64() + bytes as f64 / BYTES_PER_SECOND + entries as f64 / ENTRIES_PER_SECOND
}

impl fmt::Display for Activity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stalled => "stalled",
            Self::Syncing => "syncing",
            Self::Checking => "checking",
            Self::Removing => "removing",
        })
    }
}
