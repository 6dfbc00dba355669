//! What the node is doing about one content.

use std::sync::Arc;

use strew_protocol::{
    Seconds,
    control::{Hold, Summary},
    dest::Dest,
    manifest::Seal,
    spec::BroadcastId,
};

use super::{ClientId, JobId, admission::Priority, parts::Part};
use crate::{
    blocks::Allowance,
    disk::{ContentFiles, CopyName, Place},
    transfer,
};

/// One attempt to fetch or to serve a content. No generation is used twice, so the news of an attempt that has been
/// given up is known as such.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TransferId {
    pub generation: u64,
    pub broadcast: BroadcastId,
}

pub struct Entry {
    pub dest: Dest,
    /// What has yet to be carried out. The state is `Idle` without one.
    pub order: Option<FetchOrder>,
    pub state: State,
    /// It outlasts its fetch, for as long as it has leechers.
    pub transfer: Option<Transfer>,
    /// The tracker names sources only when they change, which may be before the transfer starts.
    pub sources: Option<transfer::Event>,
    /// The tracker waits to hear that the content is ready to be switched to.
    pub is_staging: bool,
}

#[derive(Clone, PartialEq)]
pub struct FetchOrder {
    pub hold: Hold,
    pub goal: Goal,
    pub priority: Priority,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Goal {
    /// The tracker has ordered it to its dest.
    Deliver,
    /// A program wants it, and the dest is left alone.
    Get,
    Publish(ClientId),
    /// A reader of the mirror wants it.
    Object,
}

pub enum State {
    Idle,
    Fetching(Box<Fetch>),
    /// Someone may have edited the copy since it arrived, so it is read before it goes to the dest.
    Checking(JobId),
    Checked(CopyName),
    Delivering(JobId),
}

pub struct Fetch {
    pub id: TransferId,
    pub stage: Stage,
    pub name: CopyName,
    pub place: Place,
    /// Or 0 if that is unknown.
    pub size: u64,
    pub held_bytes: u64,
    pub allowance: Allowance,
    pub files: Option<Arc<ContentFiles>>,
    /// The abandoned parts that it has taken over. They go when it has become a copy.
    pub forebears: Vec<Part>,
    pub started: Seconds,
    /// When it began to receive, or last gained bytes or disk time.
    pub progressed_at: Seconds,
    pub disk_ms: u64,
    pub has_made_room: bool,
    /// A leecher has had bad data from it, so it is read back before it counts.
    pub is_suspect: bool,
}

/// In the order in which a fetch passes through them.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stage {
    /// It waits for memory and descriptors.
    Queued,
    /// It waits for its dest's turn.
    Admitted,
    Creating,
    /// It waits for deletions, and is then admitted once more.
    MakingRoom,
    Receiving,
    /// A write has failed, and the disk is asked for its free room, for the message.
    Failing,
    Syncing {
        seal: Seal,
        summary: Summary,
    },
    /// It waits for its dest's turn.
    Synced {
        seal: Seal,
        summary: Summary,
        manifest_bytes: u64,
    },
    Recording,
}

pub struct Transfer {
    pub id: TransferId,
    /// The copy or part that it reads.
    pub name: CopyName,
    pub allowance: Allowance,
    /// It takes links. Until then, it waits for admission or for its manifest.
    pub is_running: bool,
    /// When it was asked for, and then when it began to run.
    pub since: Seconds,
    /// Since when it has had no leecher.
    pub idle_since: Option<Seconds>,
    /// Once it runs, it sends each block once before any twice.
    pub will_ration: bool,
}

impl Entry {
    pub fn new(dest: Dest) -> Self {
        Self { dest, order: None, state: State::Idle, transfer: None, sources: None, is_staging: false }
    }

    pub fn fetch(&self) -> Option<&Fetch> {
        if let State::Fetching(fetch) = &self.state { Some(fetch) } else { None }
    }

    pub fn fetch_mut(&mut self) -> Option<&mut Fetch> {
        if let State::Fetching(fetch) = &mut self.state { Some(fetch) } else { None }
    }

    /// Leaves the entry idle, whatever it was doing.
    pub fn take_fetch(&mut self) -> Option<Box<Fetch>> {
        if let State::Fetching(fetch) = std::mem::replace(&mut self.state, State::Idle) {
            Some(fetch)
        } else {
            None
        }
    }

    /// Whether its order has a step to take once the dest has its turn.
    pub fn is_ready(&self) -> bool {
        match &self.state {
            State::Idle => self.order.is_some(),
            State::Fetching(fetch) => fetch.stage == Stage::Admitted,
            State::Checked(_) => true,
            State::Checking(_) | State::Delivering(_) => false,
        }
    }

    pub fn is_in_use(&self) -> bool {
        self.order.is_some() || self.transfer.as_ref().is_some_and(|transfer| transfer.idle_since.is_none())
    }

    pub fn is_over(&self) -> bool {
        assert!(
            self.order.is_some() || matches!(self.state, State::Idle),
            "nothing is done without an order"
        );
        self.order.is_none() && self.transfer.is_none()
    }
}

impl FetchOrder {
    /// Bundles, values and objects have no path, and lie in the cache.
    pub fn goes_to_dest(&self) -> bool {
        self.goal == Goal::Deliver && !self.hold.dest.is_hidden()
    }

    /// The content's, if that is known.
    pub fn size(&self) -> Option<u64> {
        self.hold.version.map(|version| version.seal.size).or(self.hold.spec.plan.size)
    }
}

impl Fetch {
    /// Whether there may be files under its name.
    pub fn has_part(&self) -> bool {
        !matches!(self.stage, Stage::Queued | Stage::Admitted | Stage::MakingRoom)
    }

    pub fn is_whole(&self) -> bool {
        matches!(self.stage, Stage::Syncing { .. } | Stage::Synced { .. } | Stage::Recording)
    }
}
