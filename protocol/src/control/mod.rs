//! Messages to and from the tracker.
//!
//! postcard encodes by position. So a released variant or struct never changes: what is new is a new last variant, with a
//! feature of its own and a line in `compat`.

mod compat;
mod operating;
mod rights;
mod speeds;
pub mod v1;
mod waits;

use serde::{Deserialize, Serialize};

pub use self::{
    operating::{
        CancelledSend, DESCRIBED_MAX, Description, NewRate, NodeRates, PeerDetails, RateChange, Rates,
        ValueInfo,
    },
    speeds::{Limit, LinkMeasurement, MEASURED_LINKS_MAX, Measurement, rack_numbers},
    v1::{
        Change, Complaint, Contact, Found, Hold, Holding, Join, PeerInfo, Profile, Register, Summary, Task,
        Term, Version, VersionInfo, Welcome,
    },
    waits::{Activity, STALL_TIMEOUT, Wait, Work, work_timeout},
};
use crate::{
    checkup::{Checkup, Partner, Survey},
    dest::Dest,
    features::Hello,
    gauges::{BlockMap, Vitals},
    hash::Id,
    history::{self, Annotation, VersionNote},
    keys::KeyId,
    manifest::Seal,
    name::Name,
    object::{ObjectOrder, ObjectReport},
    selector::Selector,
    signing::{PublicKey, Signature},
    spec::{BroadcastId, Spec, Strategy},
};

pub const PORT: u16 = 7440;
/// Fits a selector of 200,000 names of 40 bytes, or a node that holds as many versions.
pub const REPORT_BYTES_MAX: usize = 8 << 20;
/// Fits the list of 200,000 peers.
pub const ORDER_BYTES_MAX: usize = 64 << 20;
/// A node names this many troubles. The last of them counts the rest.
pub const TROUBLES_MAX: usize = 16;
pub const LABELS_MAX: usize = 64;
/// As the `copies` of `Order::Leechers`: the origin reads no further until it gets another number.
pub const COPIES_TO_PAUSE: u8 = u8::MAX;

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
    /// One answers each `Remove`. True means that something which strew did not deliver stays at the dest.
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
    Plugin(#[serde(with = "serde_bytes")] Vec<u8>),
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
    /// The first report on a stream of wire version 2 or later. The variants from here on came with that version.
    Hello(Hello),
    /// Has the tracker give up on this session's targets once they have got nowhere for this many seconds.
    StallTimeout(u32),
    /// All the long disk work that the node is doing. It holds until the next such report.
    Working(Vec<Work>),
    /// Answers an order to deliver, when a later change lies at the dest.
    Overtaken {
        broadcast: BroadcastId,
        by: Version,
    },
    /// Answers `Measure`.
    Measured {
        broadcast: BroadcastId,
        measurement: Measurement,
    },
    /// The node's copy is no longer whole. It still serves what is intact, until it says `Stored` or `Dropped`.
    /// A node says so again after each `Join`, whose holdings leave such copies out.
    Damaged {
        broadcast: BroadcastId,
    },
    /// The node holds the content, but someone has taken it from its dest. With `repairs`, the node asks for the
    /// order that puts it back.
    Displaced {
        broadcast: BroadcastId,
        why: String,
        repairs: bool,
    },
    /// The node has stopped fetching for a `get`, since no program waits any more.
    Cancelled {
        broadcast: BroadcastId,
    },
    /// All that is wrong on the node. It holds until the next such report, or the next `Join`.
    Troubles(Vec<Trouble>),
    /// As `Versions`, for some of the dests that sort after `after`. `VersionPage` answers.
    VersionPage {
        under: Option<Dest>,
        after: Option<Dest>,
    },
    Object(ObjectReport),
    /// For the part of the tracker's process that speaks with upstreams. It may hold a caller's token.
    Mirror(Vec<u8>),
    /// For the history, about the change that this session asks for next.
    Annotate(Annotation),
    /// As an errand that switches, to the version that each node had before.
    SwitchBack(Box<Change>),
    /// `CancelledSends` answers.
    Cancel(Dest),
    /// `NodeRates` answers. A change that changes nothing only asks.
    Limit(Selector, RateChange),
    /// `Forgotten` answers.
    Forget(Selector),
    /// Asks for the newest entries that come before this number. `History` answers.
    History {
        under: Option<Dest>,
        before: u64,
        count_max: u64,
    },
    /// Asks for a backup's bytes from here on. At 0, a new one is taken. `Backup` answers.
    Backup {
        offset: u64,
    },
    /// `Values` answers.
    Values,
    /// Answers `Describe`.
    Described(Vec<Description>),
    /// Answers `Stage`: the node has an intact copy under its dest root.
    Staged {
        broadcast: BroadcastId,
    },
    /// Answers `SetRates`: the limits that are now in force, with the node's own flags as a ceiling.
    Rates(Rates),
}

/// Content that a program or a node asks for.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Wanted {
    /// If there is no such dest, it may be the start of an id.
    Dest(Dest),
    Id(Id),
    /// A version that the node holds in a damaged copy.
    Broadcast(BroadcastId),
    /// From wire version 2 on: the version with this number.
    Version(Dest, u64),
}

impl Report {
    /// Whether it may cost the tracker time in proportion to the cluster.
    pub fn is_question(&self) -> bool {
        match self {
            Self::Object(report) => *report == ObjectReport::List,
            Self::Join(..)
            | Self::Register(..)
            | Self::Resume { .. }
            | Self::Seal(..)
            | Self::Unregister
            | Self::Peers { .. }
            | Self::Versions { .. }
            | Self::Status
            | Self::Preview(..)
            | Self::Errand(..)
            | Self::Revoke(..)
            | Self::Plugin(..)
            | Self::Survey
            | Self::Examine
            | Self::VersionPage { .. }
            | Self::SwitchBack(..)
            | Self::Cancel(..)
            | Self::Limit(..)
            | Self::Forget(..)
            | Self::History { .. }
            | Self::Backup { .. }
            | Self::Values => true,
            Self::Progress { .. }
            | Self::Stored { .. }
            | Self::Delivered { .. }
            | Self::Dropped { .. }
            | Self::Complain { .. }
            | Self::Removed { .. }
            | Self::Verified { .. }
            | Self::Find { .. }
            | Self::Blocks { .. }
            | Self::Vitals(..)
            | Self::Publish { .. }
            | Self::Release { .. }
            | Self::Examined { .. }
            | Self::Hello(..)
            | Self::StallTimeout(..)
            | Self::Working(..)
            | Self::Overtaken { .. }
            | Self::Measured { .. }
            | Self::Damaged { .. }
            | Self::Displaced { .. }
            | Self::Cancelled { .. }
            | Self::Troubles(..)
            | Self::Mirror(..)
            | Self::Annotate(..)
            | Self::Described(..)
            | Self::Staged { .. }
            | Self::Rates(..) => false,
        }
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
    Plugin(#[serde(with = "serde_bytes")] Vec<u8>),
    Survey(Survey),
    /// Examine this node, and dial these.
    Examine {
        ticket: u64,
        partners: Vec<Partner>,
    },
    Examined(Name, Checkup),
    /// Say what your sources have delivered since you were last asked.
    Measure {
        broadcast: BroadcastId,
    },
    /// What has held back the targets at these positions. It comes before the `Targets` that says they are done.
    Limits(Vec<(u32, Limit)>),
    /// The peers without a zone that have been found to share an uplink. It comes before `Peers`.
    Racks(Vec<Vec<Name>>),
    /// As `Hold`, for a version that no command waits for.
    CatchUp(Box<Hold>),
    /// What live nodes say is wrong with them, if any does. It comes before `Status` and `Survey`.
    Troubles(Vec<(Name, Vec<Trouble>)>),
    /// All versions of some dests, or of none. Unless it is the last page, `next` is the `after` to ask with.
    VersionPage {
        versions: Vec<VersionInfo>,
        next: Option<Dest>,
    },
    Object(ObjectOrder),
    /// Answers `Mirror`. An empty one says that this tracker mirrors nothing.
    Mirror(Vec<u8>),
    /// To an origin, with who has cancelled its send.
    Cancelled(String),
    CancelledSends(Vec<CancelledSend>),
    /// To a node. Its own limits stay a ceiling.
    SetRates(Rates),
    NodeRates(Vec<NodeRates>),
    /// `alive` are the nodes that were named, and stay since they are not dead.
    Forgotten {
        forgotten: Vec<Name>,
        alive: Vec<Name>,
    },
    /// The newest first.
    History {
        entries: Vec<history::Entry>,
        has_older: bool,
    },
    /// Some of a backup that has `size` bytes in all.
    Backup {
        size: u64,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    Values(Vec<ValueInfo>),
    /// Say what these copies are, since they are not on record.
    Describe(Vec<BroadcastId>),
    /// As a `Hold` without a version, but a copy that is there is checked. `Staged` answers.
    Stage(Box<Hold>),
    /// It comes before `Peers`.
    PeerDetails(Vec<(Name, PeerDetails)>),
    /// By dest and number. It comes before the `VersionPage` with those versions.
    VersionNotes(Vec<(Dest, u64, VersionNote)>),
    /// The versions that nodes have, and that are not on record. It comes before the first `VersionPage`.
    Unrecorded(Vec<VersionInfo>),
}

/// Something about a node's folders or disks that its operator should know.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Trouble {
    pub text: String,
    /// It has happened lately, and the node has dealt with it.
    pub is_over: bool,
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
    /// A change that began later has taken its place at the dest. The text names that change.
    Replaced(String),
    /// How the tracker reports a node that is `Fetching` and has had nothing to show for a while.
    Waiting(Wait),
}

impl TargetState {
    pub fn is_at_work(&self) -> bool {
        matches!(self, Self::Fetching | Self::Waiting(_))
    }

    /// Whether the node counts as a success.
    pub fn is_done(&self) -> bool {
        matches!(self, Self::Delivered | Self::Replaced(_))
    }

    pub fn replaced_by(&self) -> Option<&str> {
        if let Self::Replaced(by) = self { Some(by) } else { None }
    }

    /// Whether `send` has stopped waiting for the target.
    pub fn is_settled(&self) -> bool {
        !self.is_at_work() && *self != Self::Away
    }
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
