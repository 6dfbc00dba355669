//! The parts of the messages with which operators limit, cancel and look at a cluster.

use serde::{Deserialize, Serialize};

use super::Version;
use crate::{dest::Dest, manifest::Seal, name::Name, spec::BroadcastId};

/// The most copies that one `Describe` names, so that its answer fits a frame.
pub const DESCRIBED_MAX: usize = 4096;

/// In bytes per second, over all of a node's transfers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Rates {
    pub max_upload: Option<u64>,
    pub max_download: Option<u64>,
}

/// A direction that is `None` stays as it is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct RateChange {
    pub upload: Option<NewRate>,
    pub download: Option<NewRate>,
}

/// `None` lifts the limit.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct NewRate(pub Option<u64>);

/// One node's part in a `limit`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeRates {
    pub name: Name,
    pub rates: Rates,
    /// Why they are not in force there yet.
    pub problem: Option<String>,
}

/// What is known of a node that has joined since the tracker started.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PeerDetails {
    pub release: String,
    /// Under the dest root.
    pub free_bytes: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CancelledSend {
    /// Without one, it has changed nothing.
    pub version: Option<u64>,
    /// The nodes that have the version at the dest already.
    pub delivered: Vec<Name>,
}

/// What a node's own record says of a copy.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub broadcast: BroadcastId,
    pub dest: Dest,
    pub version: Version,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ValueInfo {
    pub broadcast: BroadcastId,
    pub seal: Seal,
    pub unix_seconds: u64,
    /// `None` for a temporary peer that has left, or a node that has been forgotten.
    pub publisher: Option<Name>,
    pub holders: u32,
}

impl Rates {
    pub fn changed(self, change: RateChange) -> Self {
        Self {
            max_upload: change.upload.map_or(self.max_upload, |NewRate(rate)| rate),
            max_download: change.download.map_or(self.max_download, |NewRate(rate)| rate),
        }
    }

    /// The lower of the two in each direction.
    pub fn within(self, ceiling: Self) -> Self {
        let lower = |a: Option<u64>, b: Option<u64>| a.into_iter().chain(b).min();
        Self {
            max_upload: lower(self.max_upload, ceiling.max_upload),
            max_download: lower(self.max_download, ceiling.max_download),
        }
    }
}
