//! The parts of messages and records as wire and disk version 1 has them. They never change.
//!
//! The parent module exports each for as long as the code that decides needs nothing more. Once it does, the type gets
//! a successor there, which travels in a new variant and is converted in `compat`. Records on disk name this module,
//! so the compiler then asks for their conversions too.

use std::{collections::BTreeMap, net::SocketAddr};

use serde::{Deserialize, Serialize};

use crate::{
    dest::Dest,
    keys::KeyId,
    manifest::Seal,
    name::Name,
    selector::Selector,
    signing::{PublicKey, Signature},
    spec::{BroadcastId, NodeId, Plan, Share, Spec},
};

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

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Task {
    Switch { number: u64 },
    Remove,
    Verify { repairs: bool },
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
    /// Of the change that names it. Of two changes to a dest, the one that began later has the higher.
    pub serial: u64,
    pub keep: u32,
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
