//! Messages to and from the tracker.
//!
//! postcard encodes by position: append variants, and raise the wire version for any other change.

use std::{collections::BTreeMap, net::SocketAddr};

use serde::{Deserialize, Serialize};

use crate::{
    checkup::{Checkup, Partner, Survey},
    dest::Dest,
    gauges::{BlockMap, Vitals},
    hash::Id,
    keys::{KeyId, Role},
    manifest::Seal,
    name::Name,
    selector::Selector,
    signing::{PublicKey, Signature},
    spec::{BroadcastId, NodeId, Plan, Share, Spec, Strategy},
};

pub const PORT: u16 = 7440;
/// Fits a selector of 200,000 names, or a node that holds as many versions.
pub const REPORT_BYTES_MAX: usize = 8 << 20;
/// Fits the list of 200,000 peers.
pub const ORDER_BYTES_MAX: usize = 64 << 20;
pub const LABELS_MAX: usize = 64;

/// From a peer or a command to the tracker.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Report {
    /// Makes this connection a node's.
    Join(Box<Join>),
    Progress {
        broadcast: BroadcastId,
        summary: Summary,
    },
    /// The node holds the whole content durably.
    Stored {
        broadcast: BroadcastId,
        summary: Summary,
    },
    /// The node has applied this change to the content's dest, or a later one.
    Delivered {
        broadcast: BroadcastId,
        serial: u64,
    },
    /// The node no longer holds the content. With an error, it has given up.
    Dropped {
        broadcast: BroadcastId,
        error: Option<String>,
    },
    Complain {
        broadcast: BroadcastId,
        complaint: Complaint,
    },
    /// True means that something which strew did not deliver stays at the dest.
    Removed {
        dest: Dest,
        result: Result<bool, String>,
    },
    /// `was_wanted` says that the node has once been ordered to deliver the content.
    Verified {
        errand: u64,
        problem: Option<String>,
        was_wanted: bool,
    },
    /// Asks for content that the node has no order for. `Found` answers.
    Find {
        request: u64,
        what: Wanted,
    },
    /// Makes this connection an origin's.
    Register(Box<Register>),
    /// Takes a broadcast up again on a new connection.
    Resume {
        broadcast: BroadcastId,
        key: PublicKey,
        proof: Signature,
    },
    Seal(Seal),
    Unregister,
    /// Is answered once that many peers are alive.
    Peers {
        alive_min: u32,
    },
    /// Lists the versions of every dest at or under this one.
    Versions {
        under: Option<Dest>,
    },
    Status,
    /// Asks whom a send would reach.
    Preview(Box<Change>),
    /// `Outcomes` answers, until all are settled.
    Errand(Box<Change>, Task),
    /// `Done` answers.
    Revoke(KeyId),
    /// For the master, which checks the role.
    Plugin(Vec<u8>),
    /// Follows `Progress`. Like `Vitals`, it is only shown, and decides nothing.
    Blocks {
        broadcast: BroadcastId,
        map: BlockMap,
    },
    Vitals(Vitals),
    /// The node holds a value of its own making. `Found` answers.
    Publish {
        request: u64,
        spec: Spec,
        seal: Seal,
    },
    /// Drops every copy of a value but its publisher's, or with `destroys` all of them. It is for the
    /// publisher and for admins. `Found` answers once the live nodes have done so.
    Release {
        request: u64,
        broadcast: BroadcastId,
        destroys: bool,
    },
    /// `Survey` answers.
    Survey,
    /// As `Survey`, and every live node is examined.
    Examine,
    Examined {
        ticket: u64,
        checkup: Checkup,
    },
}

impl Report {
    pub fn is_allowed(&self, role: Role) -> bool {
        match self {
            Self::Register(_)
            | Self::Resume { .. }
            | Self::Seal(_)
            | Self::Unregister
            | Self::Preview(_)
            | Self::Errand(..)
            | Self::Examine
            | Self::Revoke(_) => role == Role::Admin,
            Self::Join(_)
            | Self::Progress { .. }
            | Self::Stored { .. }
            | Self::Delivered { .. }
            | Self::Dropped { .. }
            | Self::Removed { .. }
            | Self::Verified { .. }
            | Self::Complain { .. }
            | Self::Blocks { .. }
            | Self::Vitals(_)
            | Self::Publish { .. }
            | Self::Release { .. }
            | Self::Examined { .. }
            | Self::Find { .. } => role != Role::Tracker,
            Self::Peers { .. } | Self::Versions { .. } | Self::Survey | Self::Status | Self::Plugin(_) => {
                true
            }
        }
    }

    /// Whether it may cost the tracker time in proportion to the cluster.
    pub fn is_question(&self) -> bool {
        !matches!(
            self,
            Self::Progress { .. }
                | Self::Stored { .. }
                | Self::Delivered { .. }
                | Self::Dropped { .. }
                | Self::Complain { .. }
                | Self::Removed { .. }
                | Self::Verified { .. }
                | Self::Blocks { .. }
                | Self::Vitals(_)
                | Self::Publish { .. }
                | Self::Release { .. }
                | Self::Examined { .. }
                | Self::Find { .. }
        )
    }

    /// The key that the sender claims to hold. The driver checks the proof before it dispatches.
    pub fn claim(&self) -> Option<(&PublicKey, &Signature)> {
        match self {
            Self::Join(join) => Some((&join.key, &join.proof)),
            Self::Register(register) => Some((&register.key, &register.proof)),
            Self::Resume { key, proof, .. } => Some((key, proof)),
            _ => None,
        }
    }
}

/// The tracker's first frame.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Welcome {
    pub term: Term,
    pub revoked: Vec<KeyId>,
}

/// Of trackers that share a ledger, the one with the highest epoch leads. A lone one has epoch 0.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Term {
    pub ledger: u64,
    pub epoch: u64,
}

/// From the tracker.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// The last report cannot be carried out.
    Refused(String),
    /// The tracker has just started and waits for its peers: ask again.
    NotYet,
    Joined,
    /// Fetch this content for a dest. Deliver it once an order names its version.
    Hold(Box<Hold>),
    /// All the sources that a leecher should have, and some to use while the tracker is down.
    Sources {
        broadcast: BroadcastId,
        sources: Vec<Contact>,
        spares: Vec<Contact>,
    },
    /// Stop fetching, and remove what has arrived, unless it has a version.
    Abandon {
        broadcast: BroadcastId,
    },
    Found {
        request: u64,
        answer: Found,
    },
    /// Answers `Register` and `Resume`.
    Registered {
        spec: Spec,
        targets: Vec<Name>,
    },
    /// All the leechers that the origin should dial, and how many must hold a block before it is
    /// safe to forget it.
    Leechers {
        leechers: Vec<Contact>,
        copies: u8,
    },
    /// News of targets, by their position in `Registered`.
    Targets {
        version: Option<u64>,
        changed: Vec<(u32, Target)>,
    },
    Unregistered,
    Peers(Vec<PeerInfo>),
    Versions(Vec<VersionInfo>),
    Status(Status),
    /// Remove the dest and all of its versions.
    Remove(Dest),
    /// Check that this content lies intact at its dest. With `repairs`, withdraw it if not.
    Verify {
        errand: u64,
        broadcast: BroadcastId,
        repairs: bool,
    },
    /// Answers `Preview`, with whether each target is alive.
    Previewed(Vec<(Name, bool)>),
    Outcomes(Vec<(Name, Outcome)>),
    Done,
    /// All keys that have been revoked.
    Revoked(Vec<KeyId>),
    /// Another node has had bad data from this one: read the content again.
    Check {
        broadcast: BroadcastId,
    },
    /// For whoever runs the command.
    Warning(String),
    /// From the master. An empty one says that this tracker is none.
    Plugin(Vec<u8>),
    Survey(Survey),
    /// Examine this node, and dial these.
    Examine {
        ticket: u64,
        partners: Vec<Partner>,
    },
    Examined(Name, Checkup),
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Task {
    Switch { number: u64 },
    Remove,
    Verify { repairs: bool },
}

/// One node's part in an errand.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub state: TargetState,
    pub version: Option<u64>,
    /// What a check has found, even if it has been repaired since.
    pub problem: Option<String>,
    pub fetched_bytes: u64,
}

/// What selectors see of a node.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub name: Name,
    pub zone: Option<Name>,
    pub labels: BTreeMap<Name, Name>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Join {
    pub key: PublicKey,
    pub proof: Signature,
    /// Random for each process.
    pub instance: u64,
    pub profile: Profile,
    pub address: SocketAddr,
    /// A temporary peer is no target, and is forgotten when it leaves.
    pub temporary: bool,
    pub holdings: Vec<(BroadcastId, Holding)>,
    /// The changes that it has been ordered to apply, also those whose content has gone bad since.
    pub applied: Vec<(BroadcastId, u64)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Holding {
    /// On its way, by order.
    Fetching,
    /// On its way, for a `get`.
    Getting,
    Stored,
    /// It lies at its dest, by this change.
    Delivered {
        serial: u64,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Register {
    pub key: PublicKey,
    pub proof: Signature,
    pub zone: Option<Name>,
    pub plan: Plan,
    pub change: Change,
}

/// What a command asks of a dest.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub dest: Dest,
    pub selector: Selector,
    /// Nodes that connect later do not catch up.
    pub once: bool,
    /// Replace what strew did not deliver, and replace a version with empty input.
    pub force: bool,
    /// No node delivers before every target holds the content.
    pub together: bool,
    /// The versions that each node keeps, if not as many as before.
    pub keep: Option<u32>,
}

impl Change {
    pub fn new(dest: Dest, selector: Selector) -> Self {
        Self { dest, selector, once: false, force: false, together: false, keep: None }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub spec: Spec,
    pub dest: Dest,
    pub force: bool,
    pub version: Option<Version>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Version {
    /// Stands for the tracker's database. Numbers from different ones do not compare.
    pub ledger: u64,
    pub number: u64,
    pub seal: Seal,
    /// Of the change that names it. Each `send`, `switch` and `rm` of a dest has the next one.
    pub serial: u64,
    pub keep: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Wanted {
    Dest(Dest),
    Id(Id),
    /// A version that the node holds in a damaged copy.
    Broadcast(BroadcastId),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Found {
    /// The tracker has just started, or the first version is still on its way: ask again.
    NotYet,
    /// `Sources` follows, unless the node holds the content.
    Here(Box<Hold>),
    Failed(String),
    /// There is no such broadcast on record.
    Gone,
    Released,
}

/// The other end of a link.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Contact {
    pub node: NodeId,
    pub address: SocketAddr,
    pub share: Share,
    pub crosses_zones: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Complaint {
    /// The link could not be opened, or broke, or fell silent.
    Broken(NodeId),
    Corrupt(NodeId),
    /// The link works, and stays unless the tracker has a better one.
    Slow(NodeId),
    /// No source has anything that the leecher lacks.
    Starved,
}

/// One node's part in one broadcast so far.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub held_bytes: u64,
    /// Block bytes as they crossed the network, repeats included.
    pub fetched_bytes: u64,
    pub reused_bytes: u64,
    pub sent_bytes: u64,
    /// Time with nothing to ask any source for.
    pub idle_ms: u64,
    /// Time in which the disk was being written or synced.
    pub disk_ms: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub state: TargetState,
    /// From the broadcast's start to this state.
    pub seconds: f64,
    pub summary: Summary,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum TargetState {
    Fetching,
    /// Out of touch, and still waited for.
    Away,
    Down,
    Delivered,
    Failed(String),
}

impl TargetState {
    /// Whether `send` has stopped waiting for the target.
    pub fn is_settled(&self) -> bool {
        !matches!(self, Self::Fetching | Self::Away)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PeerInfo {
    pub profile: Profile,
    pub address: SocketAddr,
    pub alive: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct VersionInfo {
    pub change: Change,
    pub number: u64,
    pub seal: Seal,
    pub unix_seconds: u64,
    /// Nodes with this version at the dest.
    pub current: Vec<Name>,
    /// Nodes that hold it aside.
    pub kept: Vec<Name>,
    /// Nodes that should have it at the dest and do not, with the cause if they failed.
    pub missing: Vec<(Name, Option<String>)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub alive: u32,
    pub dead: Vec<Name>,
    pub broadcasts: Vec<BroadcastInfo>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BroadcastInfo {
    pub broadcast: BroadcastId,
    pub dest: Dest,
    pub strategy: Strategy,
    pub version: Option<u64>,
    pub size: Option<u64>,
    pub seconds: f64,
    pub nodes: Vec<(Name, Target)>,
}
