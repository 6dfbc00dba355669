//! The mirror's objects on this node: who reads each, and whether the node feeds it into the swarm.

use std::collections::{BTreeMap, BTreeSet};

use strew_protocol::{
    control::{Hold, Report},
    dest::Dest,
    object::{Lease, Object, ObjectHolding, ObjectKey, ObjectOrder, ObjectReport},
    spec::BroadcastId,
};

use super::{
    Action, ClientId, Node, TransferId,
    admission::Priority,
    entry::{FetchOrder, Goal},
    parts::Remains,
};
use crate::{disk::Place, local::Held};

#[derive(Default)]
pub struct Objects {
    readers: BTreeMap<ClientId, Reader>,
    wants: BTreeMap<ObjectKey, Want>,
    /// The wants that the tracker has named a broadcast for.
    keys: BTreeMap<BroadcastId, ObjectKey>,
    /// How many readers have been lent each copy.
    pins: BTreeMap<BroadcastId, usize>,
}

enum Reader {
    Waiting(ObjectKey),
    Lent(BroadcastId),
}

struct Want {
    object: Object,
    /// There are none only while a fetch that has everything is made durable.
    readers: BTreeSet<ClientId>,
    broadcast: Option<BroadcastId>,
    lease: Option<Lease>,
    /// What the tracker has yet to hear of.
    upstream_bytes: u64,
}

pub enum ObjectEvent {
    /// `Event::ClientGone` ends it. `damaged` is a copy in which this reader has found a wrong block.
    Read {
        client: ClientId,
        object: Object,
        damaged: Option<BroadcastId>,
    },
    Fed {
        id: TransferId,
        upstream_bytes: u64,
    },
    FeedFailed {
        id: TransferId,
        lease: Lease,
        why: String,
    },
}

pub enum ObjectAction {
    /// The object's bytes are those of this running transfer.
    Arriving(ClientId, BroadcastId),
    /// The copy stays for as long as the reader does.
    Stored(ClientId, Held),
    Failed(ClientId, ObjectError),
    /// Download what the running transfer lacks, with this reader's right to it. It replaces any other feed of it.
    Feed {
        id: TransferId,
        lease: Lease,
        reader: ClientId,
    },
    /// `Action::StopTransfer` ends a feed too.
    StopFeed(BroadcastId),
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum ObjectError {
    /// No node could get the right bytes.
    #[error("{0}")]
    Upstream(String),
    /// This node cannot store it, so the reader may still get it from the upstream.
    #[error("{0}")]
    Cache(String),
}

impl Objects {
    pub fn is_empty(&self) -> bool {
        self.readers.is_empty() && self.wants.is_empty()
    }

    pub fn uses(&self, broadcast: BroadcastId) -> bool {
        self.pins.contains_key(&broadcast)
    }

    fn want_of(&mut self, broadcast: BroadcastId) -> Option<&mut Want> {
        self.wants.get_mut(self.keys.get(&broadcast)?)
    }
}

impl Node {
    pub(super) fn handle_object_event(&mut self, event: ObjectEvent) {
        match event {
            ObjectEvent::Read { client, object, damaged } => {
                let copy = damaged.and_then(|broadcast| self.catalogue.intact(broadcast));
                if let Some((name, _)) = copy {
                    self.mark_damaged(name, "a block no longer matches its hash");
                }
                self.read_object(client, object);
            }
            ObjectEvent::Fed { id, upstream_bytes } => {
                if let Some(want) = self.objects.want_of(id.broadcast) {
                    want.upstream_bytes += upstream_bytes;
                }
            }
            ObjectEvent::FeedFailed { id, lease, why } => {
                let broadcast = id.broadcast;
                if self.fetch_of(id).is_some()
                    && self.objects.want_of(broadcast).is_some_and(|want| want.lease == Some(lease))
                {
                    self.end_lease(broadcast);
                    self.report_object(ObjectReport::FeedFailed { broadcast, lease: lease.number, why });
                }
            }
        }
    }

    fn read_object(&mut self, client: ClientId, object: Object) {
        if let Some(broadcast) = self.cached_object(&object.key) {
            return self.lend_object(client, broadcast);
        }
        let quota = self.quota();
        if object.key.size > quota {
            let why = format!("it is larger than the cache's quota of {quota} bytes");
            return self.act_on_object(ObjectAction::Failed(client, ObjectError::Cache(why)));
        }
        let key = object.key.clone();
        if !self.objects.wants.contains_key(&key) {
            self.ask_for_object(object.clone());
            let want =
                Want { object, readers: BTreeSet::new(), broadcast: None, lease: None, upstream_bytes: 0 };
            self.objects.wants.insert(key.clone(), want);
        }
        let want = self.objects.wants.get_mut(&key).expect("it is there by now");
        want.readers.insert(client);
        let arriving = want.broadcast.filter(|&broadcast| self.arriving_transfer(broadcast).is_some());
        self.objects.readers.insert(client, Reader::Waiting(key));
        if let Some(broadcast) = arriving {
            self.act_on_object(ObjectAction::Arriving(client, broadcast));
        }
    }

    fn cached_object(&self, key: &ObjectKey) -> Option<BroadcastId> {
        let first = Dest::object(&key.digest, "");
        let mut copies = self.catalogue.with_dest_prefix(&first);
        let found = copies.find(|(_, copy)| !copy.record.is_damaged && copy.record.seal.size == key.size);
        found.map(|(name, _)| name.broadcast)
    }

    fn lend_object(&mut self, client: ClientId, broadcast: BroadcastId) {
        let held = self.use_copy(broadcast);
        self.objects.readers.insert(client, Reader::Lent(broadcast));
        *self.objects.pins.entry(broadcast).or_default() += 1;
        self.act_on_object(ObjectAction::Stored(client, held));
    }

    /// Without a tracker, the question leaves when the node has joined one.
    fn ask_for_object(&mut self, object: Object) {
        if self.contact.lost.is_none() {
            self.report_object(ObjectReport::Want(object));
        }
    }

    pub(super) fn forget_reader(&mut self, client: ClientId) {
        match self.objects.readers.remove(&client) {
            Some(Reader::Waiting(key)) => {
                let want = self.objects.wants.get_mut(&key).expect("a want outlasts its readers");
                want.readers.remove(&client);
                let broadcast = want.broadcast;
                if want.readers.is_empty()
                    && !broadcast.is_some_and(|broadcast| self.is_object_whole(broadcast))
                {
                    self.take_want(&key);
                    broadcast.into_iter().for_each(|broadcast| self.cancel_object(broadcast));
                }
            }
            Some(Reader::Lent(broadcast)) => {
                let pins = self.objects.pins.get_mut(&broadcast).expect("what is lent is pinned");
                *pins -= 1;
                if *pins == 0 {
                    self.objects.pins.remove(&broadcast);
                }
            }
            None => {}
        }
    }

    fn cancel_object(&mut self, broadcast: BroadcastId) {
        self.report(Report::Cancelled { broadcast });
        self.abandon(broadcast, Remains::Nothing);
    }

    pub(super) fn handle_object_order(&mut self, order: ObjectOrder) {
        match order {
            ObjectOrder::Fetch(hold) => self.fetch_object(*hold),
            ObjectOrder::Lease { broadcast, lease } => {
                self.end_lease(broadcast);
                if let Some(want) = self.objects.want_of(broadcast) {
                    want.lease = lease;
                    self.feed_if_leased(broadcast);
                }
            }
            ObjectOrder::Failed { key, why } => {
                let broadcast = self.objects.wants.get(&key).and_then(|want| want.broadcast);
                if !broadcast.is_some_and(|broadcast| self.is_object_whole(broadcast)) {
                    self.fail_readers(&key, &ObjectError::Upstream(why));
                    // The failure may be of an earlier request, and the tracker would then go on counting on the node.
                    broadcast.into_iter().for_each(|broadcast| self.cancel_object(broadcast));
                }
            }
            ObjectOrder::Ration { broadcast } => self.serve_rationed(broadcast),
            ObjectOrder::List(_) => {}
        }
    }

    fn fetch_object(&mut self, hold: Hold) {
        let broadcast = hold.spec.broadcast;
        let key = Object::of(&hold.dest, &hold.spec.plan).map(|object| object.key);
        let want = key.as_ref().and_then(|key| self.objects.wants.get_mut(key));
        match want {
            Some(want) if want.broadcast == Some(broadcast) => {}
            Some(want) if want.broadcast.is_none() => {
                want.broadcast = Some(broadcast);
                self.objects.keys.insert(broadcast, want.object.key.clone());
                self.add_order(FetchOrder { hold, goal: Goal::Object, priority: Priority::Waited });
            }
            _ if self.catalogue.intact(broadcast).is_some() => {
                self.report(Report::Stored { broadcast, summary: Default::default() });
            }
            _ => self.report(Report::Cancelled { broadcast }),
        }
    }

    /// The transfer that fetches an object, once it runs.
    fn arriving_transfer(&self, broadcast: BroadcastId) -> Option<TransferId> {
        let entry = self.entries.get(&broadcast)?;
        let id = entry.fetch()?.id;
        entry.transfer.as_ref().is_some_and(|transfer| transfer.id == id).then_some(id)
    }

    fn is_object_whole(&self, broadcast: BroadcastId) -> bool {
        self.entries.get(&broadcast).and_then(|entry| entry.fetch()).is_some_and(|fetch| fetch.is_whole())
    }

    pub(super) fn note_object_arriving(&mut self, broadcast: BroadcastId) {
        for client in self.objects.want_of(broadcast).map(|want| want.readers.clone()).unwrap_or_default() {
            self.act_on_object(ObjectAction::Arriving(client, broadcast));
        }
        self.feed_if_leased(broadcast);
    }

    fn feed_if_leased(&mut self, broadcast: BroadcastId) {
        if let Some(id) = self.arriving_transfer(broadcast)
            && let Some(want) = self.objects.want_of(broadcast)
            && let (Some(lease), Some(&reader)) = (want.lease, want.readers.last())
        {
            self.act_on_object(ObjectAction::Feed { id, lease, reader });
        }
    }

    fn end_lease(&mut self, broadcast: BroadcastId) {
        self.report_feed(broadcast);
        if self.objects.want_of(broadcast).and_then(|want| want.lease.take()).is_some() {
            self.act_on_object(ObjectAction::StopFeed(broadcast));
        }
    }

    /// A node whose fetch has not begun stays silent, and so loses the lease.
    fn report_feed(&mut self, broadcast: BroadcastId) {
        let fetch = self
            .entries
            .get(&broadcast)
            .and_then(|entry| entry.fetch())
            .filter(|fetch| fetch.files.is_some());
        let missing_bytes = fetch.map(|fetch| fetch.size.saturating_sub(fetch.held_bytes));
        if let Some(want) = self.objects.want_of(broadcast)
            && let Some(lease) = want.lease
            && (missing_bytes.is_some() || want.upstream_bytes > 0)
        {
            let upstream_bytes = std::mem::take(&mut want.upstream_bytes);
            let missing_bytes = missing_bytes.unwrap_or(0);
            self.report_object(ObjectReport::Fed {
                broadcast,
                lease: lease.number,
                upstream_bytes,
                missing_bytes,
            });
        }
    }

    /// The object has become a copy.
    pub(super) fn lend_to_readers(&mut self, broadcast: BroadcastId) {
        let Some(key) = self.objects.keys.get(&broadcast).cloned() else { return };
        for client in self.take_want(&key).map(|want| want.readers).unwrap_or_default() {
            self.lend_object(client, broadcast);
        }
    }

    pub(super) fn handle_wrong_digest(&mut self, broadcast: BroadcastId) {
        let Some(key) = self.objects.keys.get(&broadcast).cloned() else { return };
        let why = format!("the bytes that arrived do not have the digest {}", key.digest);
        self.act(Action::Warn(format!("broadcast {broadcast}: {why}")));
        self.fail_readers(&key, &ObjectError::Upstream(why));
        self.report_object(ObjectReport::WrongDigest { broadcast });
        self.abandon(broadcast, Remains::Nothing);
    }

    /// The node cannot store the content, which need not be an object.
    pub(super) fn fail_object(&mut self, broadcast: BroadcastId, why: &str) {
        if let Some(key) = self.objects.keys.get(&broadcast).cloned() {
            self.fail_readers(&key, &ObjectError::Cache(why.into()));
        }
    }

    fn fail_readers(&mut self, key: &ObjectKey, error: &ObjectError) {
        for client in self.take_want(key).map(|want| want.readers).unwrap_or_default() {
            self.objects.readers.remove(&client);
            self.act_on_object(ObjectAction::Failed(client, error.clone()));
        }
    }

    fn take_want(&mut self, key: &ObjectKey) -> Option<Want> {
        if let Some(broadcast) = self.objects.wants.get(key)?.broadcast {
            self.end_lease(broadcast);
            self.objects.keys.remove(&broadcast);
        }
        self.objects.wants.remove(key)
    }

    pub(super) fn report_feeds(&mut self) {
        for broadcast in Vec::from_iter(self.objects.keys.keys().copied()) {
            self.report_feed(broadcast);
        }
    }

    /// It goes ahead of `Action::Join`.
    pub(super) fn report_object_holdings(&mut self) {
        let mut holdings = BTreeMap::new();
        for (name, copy) in self.catalogue.in_place(Place::Cache) {
            if copy.record.dest.is_object() && !copy.record.is_damaged {
                let hold = Hold {
                    spec: copy.record.spec.clone(),
                    dest: copy.record.dest.clone(),
                    force: false,
                    version: None,
                };
                holdings.insert(name.broadcast, (hold, ObjectHolding::Stored));
            }
        }
        for (broadcast, key) in &self.objects.keys {
            let order =
                self.entries[broadcast].order.as_ref().expect("an object that is wanted has an order");
            holdings.insert(
                *broadcast,
                (order.hold.clone(), ObjectHolding::Fetching(self.objects.wants[key].lease)),
            );
        }
        if !holdings.is_empty() {
            self.report_object(ObjectReport::Holdings(holdings.into_values().collect()));
        }
    }

    /// The node has joined a tracker, which has not heard the questions that are open.
    pub(super) fn ask_for_objects_again(&mut self) {
        let unanswered = self.objects.wants.values().filter(|want| want.broadcast.is_none());
        for object in Vec::from_iter(unanswered.map(|want| want.object.clone())) {
            self.ask_for_object(object);
        }
    }

    fn report_object(&mut self, report: ObjectReport) {
        self.report(Report::Object(report));
    }

    fn act_on_object(&mut self, action: ObjectAction) {
        self.act(Action::Object(action));
    }
}
