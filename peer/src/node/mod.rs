//! Everything that a peer decides beyond single transfers: events and `now` go in, actions come out.
//!
//! | File | Decides |
//! |---|---|
//! | `orders` | What each order of the tracker leads to |
//! | `dests` | The next step for a dest, which has one disk job at a time: looking, delivering, removing |
//! | `fetches`, `parts` | A content's way from its order to its record, and what is left of it if it ends early |
//! | `transfers`, `admission`, `turns` | Which transfers run, and with how much memory |
//! | `catalogue`, `retention` | Which copies there are, and which of them may go |
//! | `checks` | What is damaged |
//! | `programs` | The answers to this node's programs |
//! | `objects` | The answers to the mirror's readers, and when the node downloads for the cluster |
//! | `disks`, `health` | When a disk job starts; what follows when a folder changes under the node; what it tells of that |

mod admission;
mod catalogue;
mod checks;
mod dests;
mod disks;
mod entry;
mod fetches;
mod health;
mod objects;
mod orders;
mod parts;
mod programs;
mod retention;
mod selections;
#[cfg(test)]
mod tests;
mod transfers;
mod turns;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use strew_protocol::{
    Seconds,
    control::{Holding, Order, Report},
    dest::Dest,
    features::Features,
    object::ObjectKey,
    spec::{BroadcastId, NodeId, Spec},
};

pub use self::{
    admission::{Admission, Budget, Demand, MAX_MEMORY, Priority},
    catalogue::{CopyStatus, Usage},
    disks::{JobId, RUNNING_JOBS_MAX},
    entry::TransferId,
    objects::{ObjectAction, ObjectError, ObjectEvent},
    programs::ClientId,
};
use self::{
    catalogue::Catalogue,
    checks::Checks,
    dests::DestWork,
    disks::Disks,
    entry::Entry,
    health::Health,
    objects::Objects,
    parts::{Deletion, Part},
    programs::Programs,
    selections::PartialFetch,
};
use crate::{
    blocks::Allowance,
    content::{Base, Notice, ReuseSource, Selection},
    disk::{ContentFiles, DiskError, Done, Inventory, Job, PerPlace, Place, StoredCopy},
    local::{Ask, Reply},
    transfer,
};

/// How often [`Node::tick`] must be called.
pub const TICK_INTERVAL: Seconds = 0.5;

pub struct Settings {
    pub id: NodeId,
    /// The dest root, and the cache's.
    pub roots: PerPlace<PathBuf>,
    /// For the cache, in bytes. By default, a quarter of its file system.
    pub quota: Option<u64>,
    /// For all transfers together.
    pub budget: Budget,
    pub upkeep: Upkeep,
    /// For a check that someone waits for.
    pub check_threads: usize,
    pub seed: u64,
}

#[derive(Debug, Clone, Copy)]
pub struct Upkeep {
    /// How long an abandoned part waits for a send that resumes it.
    pub keep_parts: Duration,
    /// How often each copy is read again. Zero means never.
    pub scrub_every: Duration,
}

pub enum Event {
    /// There is a new session with a tracker that has these features.
    Connected(Features),
    Order(Order),
    /// The session has ended, or there is still none.
    Lost(String),
    Disk(JobId, Result<Done, DiskError>),
    Transfer(TransferId, Notice),
    /// Another node has opened a link. The driver keeps it for a while, until `AcceptLinks`.
    LinkWaiting(BroadcastId),
    /// Each request of a program has a number of its own, which `ClientGone` ends.
    Ask(ClientId, Ask),
    /// For `Ask::Publish`. The driver has made the key that will sign the value.
    Publish(ClientId, Box<Spec>),
    ClientGone(ClientId),
    Object(ObjectEvent),
}

pub enum Action {
    /// The driver makes the report, since it holds a proof that is bound to the connection.
    Join {
        holdings: Vec<(BroadcastId, Holding)>,
        applied: Vec<(BroadcastId, u64)>,
    },
    /// Start a new session, since what the node has told of its copies no longer holds.
    Reconnect,
    /// Without a session it is dropped.
    Report(Report),
    /// Run it at once, on a thread that may block, and answer with `Event::Disk`.
    Disk(Place, JobId, Job),
    /// It replaces any other of its broadcast.
    StartTransfer(Box<TransferStart>),
    StopTransfer(BroadcastId),
    ToTransfer(BroadcastId, transfer::Event),
    /// Tells a fetch which files to keep to.
    Select(BroadcastId, Selection),
    /// Hand the links that wait, if any, to their transfer.
    AcceptLinks(BroadcastId),
    /// The transfer must read its blocks from disk again.
    ForgetRecent(BroadcastId),
    Reply(ClientId, Reply),
    Object(ObjectAction),
    /// A fetch has become durable, this long after it began.
    Fetched(Seconds),
    /// The last transfer has ended, so this is the time to give memory back.
    Idle,
    Info(String),
    Warn(String),
}

pub struct TransferStart {
    pub id: TransferId,
    pub place: Place,
    pub allowance: Allowance,
    pub kind: TransferKind,
}

pub enum TransferKind {
    Fetch {
        spec: Spec,
        files: Arc<ContentFiles>,
        reuse: Vec<ReuseSource>,
    },
    FetchObject {
        spec: Spec,
        key: ObjectKey,
        files: Arc<ContentFiles>,
    },
    Serve {
        copy: Box<StoredCopy>,
        bases: Vec<Base>,
    },
    /// It has no links: the bytes come from this program. It ends with `Notice::Complete` or `Notice::WriteFailed`.
    TakeIn {
        client: ClientId,
        spec: Spec,
        files: Arc<ContentFiles>,
    },
}

pub struct Node {
    settings: Settings,
    now: Seconds,
    rng: ChaCha8Rng,
    contact: Contact,
    catalogue: Catalogue,
    /// One for each content that is ordered, fetched, checked for delivery or served. A copy at rest has none.
    entries: BTreeMap<BroadcastId, Entry>,
    /// One for each dest with an entry, or with any other work.
    dests: BTreeMap<Dest, DestWork>,
    /// The dests that may have a next step.
    due: BTreeSet<Dest>,
    /// Dests with an old version that was in use when it should have gone.
    unpruned: BTreeSet<Dest>,
    /// Oldest first.
    abandoned_parts: Vec<Part>,
    /// Parts that have been discarded while a program reads them. They are deleted when it has finished.
    doomed_parts: Vec<Part>,
    /// With the time of the next try, soonest first.
    failed_deletions: VecDeque<(Seconds, Deletion)>,
    partial_fetches: BTreeMap<TransferId, PartialFetch>,
    admission: Admission,
    disks: Disks,
    checks: Checks,
    programs: Programs,
    objects: Objects,
    health: Health,
    actions: VecDeque<Action>,
}

/// How things stand with the tracker.
struct Contact {
    features: Features,
    has_ever_joined: bool,
    /// Since when, and why, the node is not joined.
    lost: Option<(Seconds, String)>,
    /// The figures of fetches that have ended meanwhile. No new ones begin.
    unreported: Vec<Report>,
    /// The dests that have been changed by this session's orders, so that the tracker surely knows what lies there.
    changed_dests: BTreeSet<Dest>,
}

impl Default for Upkeep {
    fn default() -> Self {
        Self { keep_parts: Duration::from_secs(3600), scrub_every: Duration::from_secs(86_400) }
    }
}

impl Node {
    /// `why_not_joined` is what programs are told until there is other news of the tracker. `now` is Unix time.
    pub fn new(
        settings: Settings,
        inventories: PerPlace<Inventory>,
        why_not_joined: String,
        now: Seconds,
    ) -> Self {
        let mut node = Self {
            now,
            rng: ChaCha8Rng::seed_from_u64(settings.seed),
            contact: Contact {
                features: Features::default(),
                has_ever_joined: false,
                lost: Some((now, why_not_joined)),
                unreported: Vec::new(),
                changed_dests: BTreeSet::new(),
            },
            catalogue: Catalogue::default(),
            entries: BTreeMap::new(),
            dests: BTreeMap::new(),
            due: BTreeSet::new(),
            unpruned: BTreeSet::new(),
            abandoned_parts: Vec::new(),
            doomed_parts: Vec::new(),
            failed_deletions: VecDeque::new(),
            partial_fetches: BTreeMap::new(),
            admission: Admission::new(settings.budget),
            disks: Disks::default(),
            checks: Checks::default(),
            programs: Programs::default(),
            objects: Objects::default(),
            health: Health::default(),
            actions: VecDeque::new(),
            settings,
        };
        node.take_inventory(Place::Dest, inventories.dest);
        node.take_inventory(Place::Cache, inventories.cache);
        node.settle();
        node
    }

    pub fn handle(&mut self, event: Event, now: Seconds) {
        self.now = now;
        match event {
            Event::Connected(features) => self.join(features),
            Event::Order(order) => self.handle_order(order),
            Event::Lost(why) => self.lose_tracker(why),
            Event::Disk(job, result) => self.handle_disk_result(job, result),
            Event::Transfer(id, notice) => self.handle_notice(id, notice),
            Event::LinkWaiting(broadcast) => self.handle_waiting_link(broadcast),
            Event::Ask(client, ask) => self.handle_ask(client, ask),
            Event::Publish(client, spec) => self.start_publishing(client, *spec),
            Event::ClientGone(client) => {
                self.forget_client(client);
                self.forget_reader(client);
            }
            Event::Object(event) => self.handle_object_event(event),
        }
        self.settle();
    }

    /// Its cost goes by the work under way, and not by the number of copies.
    pub fn tick(&mut self, now: Seconds) {
        self.now = now;
        self.stop_lingering_transfers();
        self.take_turns();
        self.review_questions();
        self.reassure_programs();
        self.cancel_unwanted_fetches();
        self.report_feeds();
        self.probe_disks();
        self.retry_deletions();
        // A part from before a restart must get its chance, and that takes the tracker.
        if self.contact.has_ever_joined {
            self.discard_parts_older_than(self.settings.upkeep.keep_parts.as_secs_f64());
            self.scrub_next();
        }
        self.settle();
        self.report_health();
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Why the node is not joined to the tracker.
    pub fn lost(&self) -> Option<&str> {
        self.contact.lost.as_ref().map(|(_, why)| why.as_str())
    }

    pub fn has_ever_joined(&self) -> bool {
        self.contact.has_ever_joined
    }

    /// The dest that this broadcast is being fetched for.
    pub fn fetched_dest(&self, broadcast: BroadcastId) -> Option<&Dest> {
        self.entries.get(&broadcast).filter(|entry| entry.fetch().is_some()).map(|entry| &entry.dest)
    }

    /// Whether nothing is ordered, fetched, served, asked for or being deleted.
    pub fn is_at_rest(&self) -> bool {
        self.dests.is_empty()
            && self.abandoned_parts.is_empty()
            && self.failed_deletions.is_empty()
            && self.programs.is_empty()
            && self.objects.is_empty()
            && self.disks.is_at_rest()
    }

    /// Takes every step that has become possible.
    fn settle(&mut self) {
        loop {
            while let Some(dest) = self.due.pop_first() {
                self.advance(&dest);
            }
            self.admit_transfers();
            self.review_partial_fetches();
            if self.due.is_empty() {
                break;
            }
        }
        while let Some((place, id, job)) = self.disks.next_to_start(self.now) {
            self.act(Action::Disk(place, id, job));
        }
    }

    fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    fn report(&mut self, report: Report) {
        self.act(Action::Report(report));
    }
}
