//! Objects: the files of a Hub and the blobs of a registry, which the mirror keeps in the nodes' caches.
//!
//! An object has no sender. Whichever node has the lease feeds it into the swarm from the upstream. Each page of its
//! manifest lists one block, and has a checksum in place of a signature. So all nodes that feed the same bytes make the
//! same pages, and one can take over from another anywhere. The pages catch damage between nodes and on disks. Only the
//! digest, which each node checks for itself, says that the bytes are the right ones.

use serde::{Deserialize, Serialize};

use crate::{
    control::Hold,
    dest::Dest,
    digest::Digest,
    manifest::NO_ORIGIN,
    name::Name,
    spec::{BlockSize, BroadcastId, Plan, Spec, Strategy},
};

/// Each block costs a page and wakes its readers, and they wait for a whole one at each hop. So blocks have these sizes,
/// unless there would be too many pages.
const BLOCK_BYTES: (u64, u64) = (64 << 10, 256 << 10);
const PAGES: u64 = 1 << 16;
const BLOCK_BYTES_MAX: u64 = 2 << 20;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Object {
    pub key: ObjectKey,
    /// The upstream's name, a slash, and where the object was first asked for there. It is only shown.
    pub name: String,
}

/// The size is a part of it, so that an upstream which gives a wrong one spoils nothing for others.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ObjectKey {
    pub digest: Digest,
    pub size: u64,
}

/// The right to feed one broadcast from the upstream.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    /// It tells the reports about one lease from those about the last.
    pub number: u64,
    pub route: Route,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Route {
    Direct,
    /// For when nodes cannot reach the upstream. The tracker can, or it could not have named the object.
    ViaTracker,
}

/// From a node, except for `List`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ObjectReport {
    /// It comes just before `Join`, whose holdings leave objects out. The tracker keeps no record of them.
    Holdings(Vec<(Hold, ObjectHolding)>),
    /// `Fetch` or `Failed` answers.
    Want(Object),
    /// The lease's holder says this twice a second, with the bytes that it has downloaded since the last time.
    Fed {
        broadcast: BroadcastId,
        lease: u64,
        upstream_bytes: u64,
        missing_bytes: u64,
    },
    FeedFailed {
        broadcast: BroadcastId,
        lease: u64,
        why: String,
    },
    /// The broadcast's bytes do not have the object's digest.
    WrongDigest {
        broadcast: BroadcastId,
    },
    /// The node has passed this many bytes from an upstream straight to a reader.
    PassedThrough {
        upstream_bytes: u64,
    },
    /// `ObjectOrder::List` answers.
    List,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum ObjectHolding {
    Stored,
    Fetching(Option<Lease>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ObjectOrder {
    Fetch(Box<Hold>),
    /// `None` takes the lease away.
    Lease {
        broadcast: BroadcastId,
        lease: Option<Lease>,
    },
    Failed {
        key: ObjectKey,
        why: String,
    },
    List(ObjectList),
    /// The node has the only copy, and others are about to fetch it. So it should send each block once before any twice.
    Ration {
        broadcast: BroadcastId,
    },
}

/// Its byte counts begin when the tracker does.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ObjectList {
    pub objects: Vec<ObjectInfo>,
    pub upstream_bytes: u64,
    pub peer_bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ObjectInfo {
    pub object: Object,
    /// How many live nodes have all of it, and how many are fetching it.
    pub holders: u32,
    pub fetchers: u32,
    /// The node that has the lease.
    pub feeder: Option<Name>,
    pub upstream_bytes: u64,
    pub peer_bytes: u64,
}

impl Object {
    /// The object that a broadcast or a copy is of, if it is of one.
    pub fn of(dest: &Dest, plan: &Plan) -> Option<Self> {
        let (digest, name) = dest.as_object()?;
        let size = plan.size.filter(|_| !plan.is_tree())?;
        Some(Self { key: ObjectKey { digest, size }, name: name.into() })
    }

    pub fn hold(&self, broadcast: BroadcastId) -> Hold {
        let size = self.key.size;
        let fitting = BlockSize::fitting(Some(size)).bytes() as u64;
        let bytes = fitting
            .clamp(BLOCK_BYTES.0, BLOCK_BYTES.1)
            .max(size / PAGES)
            .min(BLOCK_BYTES_MAX)
            .next_power_of_two();
        let block_size = BlockSize::new(bytes).expect("it lies between two block sizes");
        let plan = Plan { block_size, ..Plan::new(Strategy::Swarm, Some(size)) };
        let spec = Spec { broadcast, origin: NO_ORIGIN, plan };
        Hold { spec, dest: Dest::object(&self.key.digest, &self.name), force: false, version: None }
    }

    pub fn upstream(&self) -> &str {
        self.name.split('/').next().unwrap_or_default()
    }
}
