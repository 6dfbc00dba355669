//! The numbered changes to each dest, and which of them a node should follow.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strew_protocol::{
    Seconds,
    control::{Change, Hold, Holding, Version, Wanted},
    dest::Dest,
    manifest::Seal,
    spec::{BroadcastId, Spec},
};

use crate::{
    membership::Node,
    outbox::{Outbox, Record, RecordKey},
};

/// Beyond this many sends to a dest, and as many other changes, old ones that no node could want
/// are forgotten. It is also the most versions that a node keeps.
pub const HISTORY: usize = 100;
const KEEP: u32 = 2;

pub struct Versions {
    pub ledger: u64,
    /// Oldest first.
    dests: BTreeMap<Dest, Vec<ChangeRecord>>,
    dest_of: BTreeMap<BroadcastId, Dest>,
}

/// A `send`, a `switch` or an `rm`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ChangeRecord {
    pub change: Change,
    pub serial: u64,
    /// `None` for an `rm`.
    pub content: Option<(Spec, Version)>,
    pub is_send: bool,
    pub unix_seconds: u64,
}

impl ChangeRecord {
    pub fn hold(&self) -> Option<Hold> {
        let (Change { dest, force, .. }, (spec, version)) = (self.change.clone(), self.content.clone()?);
        Some(Hold { spec, dest, force, version: Some(version) })
    }

    pub fn broadcast(&self) -> Option<BroadcastId> {
        self.content.as_ref().map(|(spec, _)| spec.broadcast)
    }

    pub fn version(&self) -> Option<Version> {
        self.content.as_ref().map(|&(_, version)| version)
    }

    /// Whether every node that `old` is for follows this change in its place.
    fn covers(&self, old: &Self) -> bool {
        let selector = &self.change.selector;
        (*selector == old.change.selector || *selector == Default::default())
            && (old.change.once || !self.change.once)
    }

    fn is_at_dest_on(&self, node: &Node) -> bool {
        self.broadcast().and_then(|id| node.holdings.get(&id))
            == Some(&Holding::Delivered { serial: self.serial })
    }
}

impl Versions {
    pub fn new(ledger: u64, mut records: Vec<ChangeRecord>) -> Self {
        let mut versions = Self { ledger, dests: BTreeMap::new(), dest_of: BTreeMap::new() };
        records.sort_by_key(|record| record.serial);
        records.into_iter().for_each(|record| versions.insert(record));
        versions
    }

    /// Numbers a send's content as the next version.
    pub fn commit(
        &mut self,
        change: Change,
        spec: Spec,
        seal: Seal,
        now: Seconds,
        out: &mut Outbox,
    ) -> Option<Version> {
        let number = self.sends(&change.dest).next_back().map_or(0, |(_, last)| last.number) + 1;
        let version = Version { ledger: self.ledger, number, seal, serial: 0, keep: 0 };
        self.append(change, Some((spec, version)), true, now, out).version()
    }

    /// A `switch` to this content, or without any an `rm`.
    pub fn redirect(
        &mut self,
        change: Change,
        content: Option<(Spec, Version)>,
        now: Seconds,
        out: &mut Outbox,
    ) -> ChangeRecord {
        self.append(change, content, false, now, out)
    }

    fn append(
        &mut self,
        mut change: Change,
        content: Option<(Spec, Version)>,
        is_send: bool,
        now: Seconds,
        out: &mut Outbox,
    ) -> ChangeRecord {
        let last = self.of(&change.dest).last();
        let serial = last.map_or(0, |last| last.serial) + 1;
        let keep = *change.keep.get_or_insert(last.and_then(|last| last.change.keep).unwrap_or(KEEP));
        let content = content.map(|(spec, version)| (spec, Version { serial, keep, ..version }));
        let record = ChangeRecord { change, serial, content, is_send, unix_seconds: now as u64 };
        out.save(Record::Change(record.clone()));
        self.insert(record.clone());
        self.trim(&record.change.dest, is_send, out);
        record
    }

    fn insert(&mut self, record: ChangeRecord) {
        self.dest_of.extend(record.broadcast().map(|id| (id, record.change.dest.clone())));
        self.dests.entry(record.change.dest.clone()).or_default().push(record);
    }

    fn trim(&mut self, dest: &Dest, is_send: bool, out: &mut Outbox) {
        let Some(records) = self.dests.get_mut(dest) else { return };
        let alike = (0..records.len()).rev().filter(|&index| records[index].is_send == is_send);
        for index in alike.skip(HISTORY).collect::<Vec<_>>() {
            if records[index + 1..].iter().any(|new| new.covers(&records[index])) {
                let old = records.remove(index);
                out.erase(RecordKey::Change(dest.clone(), old.serial));
                if let Some(id) =
                    old.broadcast().filter(|&id| records.iter().all(|other| other.broadcast() != Some(id)))
                {
                    self.dest_of.remove(&id);
                }
            }
        }
    }

    /// Forgets every change to the dest, and returns their contents.
    pub fn erase(&mut self, dest: &Dest, out: &mut Outbox) -> Vec<BroadcastId> {
        let records = self.dests.remove(dest).unwrap_or_default();
        records.iter().for_each(|record| out.erase(RecordKey::Change(dest.clone(), record.serial)));
        records
            .iter()
            .filter_map(ChangeRecord::broadcast)
            .filter(|id| self.dest_of.remove(id).is_some())
            .collect()
    }

    pub fn of(&self, dest: &Dest) -> &[ChangeRecord] {
        self.dests.get(dest).map_or(&[], Vec::as_slice)
    }

    pub fn sends(&self, dest: &Dest) -> impl DoubleEndedIterator<Item = (&ChangeRecord, Version)> {
        self.of(dest)
            .iter()
            .filter(|record| record.is_send)
            .filter_map(|record| Some((record, record.version()?)))
    }

    /// The first change that named this content.
    pub fn get(&self, broadcast: BroadcastId) -> Option<&ChangeRecord> {
        self.of(self.dest_of.get(&broadcast)?).iter().find(|record| record.broadcast() == Some(broadcast))
    }

    pub fn dest_count(&self) -> usize {
        self.dests.len()
    }

    pub fn dests(&self) -> impl Iterator<Item = &Dest> {
        self.dests.keys()
    }

    /// The changes with content that no later change covers, the newest first.
    pub fn in_force(&self, dest: &Dest) -> impl Iterator<Item = &ChangeRecord> {
        let records = self.of(dest);
        let stands = move |&(index, old): &(usize, &ChangeRecord)| {
            old.content.is_some() && !records[index + 1..].iter().any(|new| new.covers(old))
        };
        records.iter().enumerate().rev().filter(stands).map(|(_, record)| record)
    }

    /// The newest change that selects the node, or a later one that it has applied.
    pub fn meant(&self, dest: &Dest, node: &Node) -> Option<&ChangeRecord> {
        let selects =
            |record: &ChangeRecord| !record.change.once && node.is_selected(&record.change.selector);
        let was_applied = |record: &ChangeRecord| {
            record.broadcast().and_then(|id| node.applied.get(&id)) == Some(&record.serial)
        };
        self.of(dest).iter().rev().find(|record| was_applied(record) || selects(record))
    }

    /// The change that the node has yet to apply.
    pub fn missing(&self, dest: &Dest, node: &Node) -> Option<&ChangeRecord> {
        let holds_any = || {
            self.of(dest).iter().filter_map(ChangeRecord::broadcast).any(|id| node.holdings.contains_key(&id))
        };
        self.meant(dest, node)
            .filter(|record| !record.is_at_dest_on(node) && (record.content.is_some() || holds_any()))
    }

    /// The versions that would do, the best first. Of a dest, that is the newest still in force.
    pub fn find(&self, what: &Wanted) -> Vec<Hold> {
        let seal = |record: &ChangeRecord| record.version().map(|version| version.seal);
        match what {
            Wanted::Dest(dest) => {
                let newest =
                    self.in_force(dest).max_by_key(|record| record.version().map(|version| version.number));
                let alike = self.of(dest).iter().rev().filter(|record| seal(record) == newest.and_then(seal));
                newest.into_iter().chain(alike).filter_map(ChangeRecord::hold).collect()
            }
            Wanted::Id(id) => {
                // A value may be destroyed at any time.
                let records = self
                    .dests
                    .values()
                    .flatten()
                    .rev()
                    .filter(|record| record.change.dest.publisher().is_none());
                records
                    .filter(|record| seal(record).is_some_and(|seal| seal.id == *id))
                    .filter_map(ChangeRecord::hold)
                    .collect()
            }
            Wanted::Broadcast(broadcast) => {
                self.get(*broadcast).and_then(ChangeRecord::hold).into_iter().collect()
            }
        }
    }
}
