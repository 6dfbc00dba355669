//! The numbered changes to each dest, and which of them a node should follow.
//!
//! A change gets its serial when it begins: the time in milliseconds, or more if that would not exceed every serial
//! that is on record or that a node has applied. So a slow send sorts before the changes that began after it, and
//! a tracker whose records are from a backup still outranks what the nodes have.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};
use strew_protocol::{
    Seconds,
    control::{Change, Hold, Holding, Version, Wanted, v1},
    dest::Dest,
    hash::Id,
    history::VersionNote,
    manifest::Seal,
    spec::{BroadcastId, Spec},
};

use crate::{
    dest_map,
    membership::Node,
    outbox::{Outbox, Record, RecordKey},
};

/// Beyond this many sends to a dest, and as many other changes, old ones that no node could want
/// are forgotten. It is also the most versions that a node keeps.
pub const CHANGES_KEPT: usize = 100;
const KEEP: u32 = 2;
/// A node's word for a serial or a version number counts up to this, so that no lie can make one overflow. As a
/// serial, it is some 8,000 years away.
const CLAIM_MAX: u64 = 1 << 48;
/// The forgotten dests whose names and last version numbers stay in memory.
const FORGOTTEN_MAX: usize = 16_384;
const UNRECORDED_MAX: usize = 1 << 20;
/// After a restore, a dest's numbers go on this far beyond the highest that is known. The versions in between may have
/// been made since the backup, and be on nodes that are down, or only in logs.
const RESTORE_GAP: u64 = 1000;

pub struct Versions {
    pub ledger: u64,
    /// In the order of their serials.
    dests: BTreeMap<Dest, Vec<ChangeRecord>>,
    dest_of: BTreeMap<BroadcastId, Dest>,
    /// Values are left out, since one may be destroyed at any time.
    dests_with_id: BTreeMap<Id, BTreeSet<Dest>>,
    notes: BTreeMap<BroadcastId, SendNote>,
    last_serial: u64,
    /// Changes with a lower serial are from a backup. Without a restore, it is 0.
    pub restore_serial: u64,
    /// The highest version numbers that nodes have, and that are not on record.
    unrecorded: BTreeMap<Dest, u64>,
    /// The last version numbers of the dests that were forgotten most lately, and those dests, the oldest first.
    forgotten: BTreeMap<Dest, u64>,
    forgotten_order: VecDeque<Dest>,
}

/// A `send`, a `switch` or an `rm`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ChangeRecord {
    pub change: v1::Change,
    pub serial: u64,
    /// `None` for an `rm`.
    pub content: Option<(Spec, v1::Version)>,
    pub is_send: bool,
    pub unix_seconds: u64,
}

/// What is known of a version's send, and has no place in its change's record.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct SendNote {
    shown: VersionNote,
    is_cancelled: bool,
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

    pub fn id(&self) -> Option<Id> {
        self.version().map(|version| version.seal.id)
    }

    /// Whether every node that `old` is for follows this change in its place.
    fn covers(&self, old: &Self) -> bool {
        let selector = &self.change.selector;
        (*selector == old.change.selector || *selector == Default::default())
            && (old.change.once || !self.change.once)
    }

    fn is_at_dest_on(&self, node: &Node) -> bool {
        let holding = self.broadcast().and_then(|id| node.holdings.get(&id));
        matches!(holding, Some(&Holding::Delivered { serial }) if serial >= self.serial)
    }
}

impl Versions {
    pub fn new(ledger: u64, mut records: Vec<ChangeRecord>) -> Self {
        let mut versions = Self {
            ledger,
            dests: BTreeMap::new(),
            dest_of: BTreeMap::new(),
            notes: BTreeMap::new(),
            last_serial: 0,
            restore_serial: 0,
            dests_with_id: BTreeMap::new(),
            unrecorded: BTreeMap::new(),
            forgotten: BTreeMap::new(),
            forgotten_order: VecDeque::new(),
        };
        records.sort_by_key(|record| record.serial);
        records.into_iter().for_each(|record| versions.insert(record));
        versions
    }

    /// The serial of a change that begins now.
    pub fn begin(&mut self, now: Seconds) -> u64 {
        self.last_serial = (self.last_serial + 1).max((now * 1e3).ceil() as u64);
        self.last_serial
    }

    /// Changes that begin from now on come after this serial.
    pub fn note_serial(&mut self, serial: u64) {
        if serial <= CLAIM_MAX {
            self.last_serial = self.last_serial.max(serial);
        }
    }

    /// A node has this version, which is not on record. Its number is not used again.
    pub fn note_unrecorded(&mut self, dest: &Dest, version: Version) {
        self.note_serial(version.serial);
        self.note_number(dest, version.number);
    }

    /// The dest may have had versions up to this number, or after a restore some beyond it.
    pub fn note_number(&mut self, dest: &Dest, number: u64) {
        if number <= CLAIM_MAX && self.unrecorded.len() < UNRECORDED_MAX {
            let highest = self.unrecorded.entry(dest.clone()).or_default();
            *highest = number.max(*highest);
        }
    }

    /// Takes up a stored note. One whose version an older tracker has dropped is erased.
    pub fn restore_note(&mut self, broadcast: BroadcastId, note: SendNote, out: &mut Outbox) {
        if self.dest_of.contains_key(&broadcast) {
            self.notes.insert(broadcast, note);
        } else {
            out.erase(RecordKey::Note(broadcast));
        }
    }

    pub fn add_note(&mut self, broadcast: BroadcastId, shown: VersionNote, out: &mut Outbox) {
        let note = SendNote { shown, is_cancelled: false };
        out.save(Record::Note(broadcast, note.clone()));
        self.notes.insert(broadcast, note);
    }

    pub fn note(&self, broadcast: BroadcastId) -> Option<&VersionNote> {
        self.notes.get(&broadcast).map(|note| &note.shown)
    }

    /// From now on, only the nodes that have applied this send follow it, and `get` takes it only by its number or id.
    pub fn cancel(&mut self, dest: &Dest, serial: u64, out: &mut Outbox) {
        let mut records = self.dests.get_mut(dest).into_iter().flatten();
        if let Some(record) = records.find(|record| record.serial == serial) {
            record.change.once = true;
            out.save(Record::Change(record.clone()));
            let broadcast = record.broadcast().expect("a send has content");
            let note = self.notes.entry(broadcast).or_default();
            note.is_cancelled = true;
            out.save(Record::Note(broadcast, note.clone()));
        }
    }

    fn is_cancelled(&self, record: &ChangeRecord) -> bool {
        let note = record.broadcast().and_then(|broadcast| self.notes.get(&broadcast));
        record.is_send && note.is_some_and(|note| note.is_cancelled)
    }

    /// Numbers a send's content as the next version. `serial` is the one that the send began with.
    pub fn commit(
        &mut self,
        change: Change,
        spec: Spec,
        seal: Seal,
        serial: u64,
        now: Seconds,
        out: &mut Outbox,
    ) -> Option<Version> {
        let number = self.last_number(&change.dest) + 1;
        let version = Version { ledger: self.ledger, number, seal, serial: 0, keep: 0 };
        let content = Some((spec, version));
        self.add(ChangeRecord { change, serial, content, is_send: true, unix_seconds: now as u64 }, out)
            .version()
    }

    fn last_number(&self, dest: &Dest) -> u64 {
        let numbers = self.sends(dest).map(|(_, version)| version.number);
        let needs_gap = self.restore_serial > 0
            && !dest.is_hidden()
            && self.sends(dest).all(|(send, _)| send.serial < self.restore_serial);
        let gap = if needs_gap { RESTORE_GAP } else { 0 };
        let known = numbers.chain(self.unrecorded.get(dest).copied()).max().map(|number| number + gap);
        known.max(self.forgotten.get(dest).copied()).unwrap_or(0)
    }

    /// Fills in what the record has from its dest, and saves it. Its serial is from [`Self::begin`].
    pub fn add(&mut self, mut record: ChangeRecord, out: &mut Outbox) -> ChangeRecord {
        let others = self.of(&record.change.dest);
        // A leader of wire version 1 may have used this serial while the send was under way.
        while others.iter().any(|other| other.serial == record.serial) {
            record.serial += 1;
        }
        let keep = *record
            .change
            .keep
            .get_or_insert(others.last().and_then(|last| last.change.keep).unwrap_or(KEEP));
        if let Some((_, version)) = &mut record.content {
            *version = Version { serial: record.serial, keep, ..*version };
        }
        out.save(Record::Change(record.clone()));
        self.insert(record.clone());
        self.trim(&record, out);
        record
    }

    fn insert(&mut self, record: ChangeRecord) {
        self.last_serial = self.last_serial.max(record.serial);
        self.dest_of.extend(record.broadcast().map(|id| (id, record.change.dest.clone())));
        if let Some(version) = record.version().filter(|_| record.change.dest.publisher().is_none()) {
            self.dests_with_id.entry(version.seal.id).or_default().insert(record.change.dest.clone());
        }
        let records = self.dests.entry(record.change.dest.clone()).or_default();
        records.insert(records.partition_point(|other| other.serial < record.serial), record);
        debug_assert!(records.is_sorted_by(|a, b| a.serial < b.serial), "a dest's serials rise");
    }

    /// Forgets old changes of the same kind as the one that has been `added`.
    fn trim(&mut self, added: &ChangeRecord, out: &mut Outbox) {
        let dest = &added.change.dest;
        let mut spared = self.rollback_targets(dest, added.change.keep.unwrap_or(KEEP));
        spared.insert(added.serial);
        let Some(records) = self.dests.get_mut(dest) else { return };
        let alike = (0..records.len()).rev().filter(|&index| records[index].is_send == added.is_send);
        let mut trimmed = Vec::new();
        for index in alike.skip(CHANGES_KEPT).collect::<Vec<_>>() {
            let is_covered = records[index + 1..].iter().any(|new| new.covers(&records[index]));
            if is_covered && !spared.contains(&records[index].serial) {
                let old = records.remove(index);
                out.erase(RecordKey::Change(dest.clone(), old.serial));
                if let Some(id) =
                    old.broadcast().filter(|&id| records.iter().all(|other| other.broadcast() != Some(id)))
                {
                    self.dest_of.remove(&id);
                    if self.notes.remove(&id).is_some() {
                        out.erase(RecordKey::Note(id));
                    }
                }
                trimmed.push(old);
            }
        }
        self.unindex_ids(dest, &trimmed);
    }

    /// `removed` are records that the dest no longer has.
    fn unindex_ids(&mut self, dest: &Dest, removed: &[ChangeRecord]) {
        for id in removed.iter().filter_map(ChangeRecord::id) {
            if self.of(dest).iter().all(|record| record.id() != Some(id))
                && let Some(dests) = self.dests_with_id.get_mut(&id)
            {
                dests.remove(dest);
                if dests.is_empty() {
                    self.dests_with_id.remove(&id);
                }
            }
        }
    }

    /// The serials of the last sends of `keep` different contents that are not empty. Nodes keep those, however
    /// often one of them is sent again.
    fn rollback_targets(&self, dest: &Dest, keep: u32) -> BTreeSet<u64> {
        let mut ids = BTreeSet::new();
        let different = self
            .sends(dest)
            .rev()
            .filter(|(_, version)| version.seal.size > 0 && ids.insert(version.seal.id));
        different.take(keep as usize).map(|(record, _)| record.serial).collect()
    }

    /// Erases a dest that has been removed. For a while, its versions are still numbered on from the last.
    pub fn forget(&mut self, dest: &Dest, out: &mut Outbox) {
        if self.forgotten.insert(dest.clone(), self.last_number(dest)).is_none() {
            self.forgotten_order.push_back(dest.clone());
        }
        if self.forgotten_order.len() > FORGOTTEN_MAX
            && let Some(oldest) = self.forgotten_order.pop_front()
        {
            self.forgotten.remove(&oldest);
        }
        self.unrecorded.remove(dest);
        self.erase(dest, out);
    }

    /// Whether the dest is on record, or was until lately.
    pub fn is_known(&self, dest: &Dest) -> bool {
        self.dests.contains_key(dest) || self.forgotten.contains_key(dest)
    }

    /// Forgets every change to the dest, and returns their contents.
    pub fn erase(&mut self, dest: &Dest, out: &mut Outbox) -> Vec<BroadcastId> {
        let records = self.dests.remove(dest).unwrap_or_default();
        self.unindex_ids(dest, &records);
        // The oldest goes first, so that no version is ever stored without the `rm` that covers it.
        records.iter().for_each(|record| out.erase(RecordKey::Change(dest.clone(), record.serial)));
        let contents = records.iter().filter_map(ChangeRecord::broadcast);
        let contents = Vec::from_iter(contents.filter(|id| self.dest_of.remove(id).is_some()));
        for &content in &contents {
            if self.notes.remove(&content).is_some() {
                out.erase(RecordKey::Note(content));
            }
        }
        contents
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

    /// The dests beyond `after` whose text starts with that of `prefix`.
    pub fn dests_starting_with<'a>(
        &'a self,
        prefix: Option<&'a Dest>,
        after: Option<&Dest>,
    ) -> impl Iterator<Item = &'a Dest> + use<'a> {
        dest_map::starting_with(&self.dests, prefix, after)
    }

    /// The dests that lie inside this one, or that it lies inside.
    pub fn dests_nesting_with<'a>(&'a self, dest: &'a Dest) -> impl Iterator<Item = &'a Dest> {
        dest_map::nesting_with(&self.dests, dest)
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
            let mut contents = self.of(dest).iter().filter_map(ChangeRecord::broadcast);
            contents.any(|id| node.holdings.contains_key(&id) || node.damaged.contains(&id))
        };
        // A node can only have applied a change that is later than the one meant if the records are from a backup.
        let has_gone_past = |record: &ChangeRecord| {
            let mut contents = self.of(dest).iter().filter_map(ChangeRecord::broadcast);
            contents.any(|id| node.applied.get(&id).is_some_and(|&applied| applied > record.serial))
        };
        self.meant(dest, node).filter(|record| match record.content {
            Some(_) => !record.is_at_dest_on(node),
            None => holds_any() && !has_gone_past(record),
        })
    }

    /// The change whose version should be at the node's dest, and is not, or has been found damaged there.
    pub fn lacked(&self, dest: &Dest, node: &Node) -> Option<&ChangeRecord> {
        let record = self.meant(dest, node)?;
        let has_finding = node.finding(record.broadcast()?).is_some();
        (has_finding || !record.is_at_dest_on(node)).then_some(record)
    }

    /// Whether the change is from a backup, and to order it now might undo an `rm` that came after that.
    pub fn is_withheld(&self, record: &ChangeRecord, node: &Node) -> bool {
        let mut contents = self.of(&record.change.dest).iter().filter_map(ChangeRecord::broadcast);
        node.may_be_ahead
            && record.serial < self.restore_serial
            && !contents.any(|id| node.holdings.contains_key(&id) || node.applied.contains_key(&id))
    }

    /// Up to two of the ids that start with this name, unless it is a dest's.
    pub fn ids_abbreviated_by(&self, name: &Dest) -> Vec<Id> {
        let Some(range) = Id::starting_with(name.as_str()).filter(|_| !self.is_known(name)) else {
            return Vec::new();
        };
        self.dests_with_id.range(range).map(|(&id, _)| id).take(2).collect()
    }

    /// A bundle comes first, since no publisher can have named its id.
    fn with_id(&self, id: Id) -> Box<dyn Iterator<Item = Hold> + '_> {
        let mut dests = Vec::from_iter(self.dests_with_id.get(&id).into_iter().flatten());
        dests.sort_by_key(|dest| dest.is_hidden());
        let records = dests.into_iter().flat_map(|dest| self.of(dest)).rev();
        Box::new(records.filter(move |record| record.id() == Some(id)).filter_map(ChangeRecord::hold))
    }

    /// The versions that would do, the best first. Of a dest, that is the newest still in force.
    pub fn find<'a>(&'a self, what: &'a Wanted) -> Box<dyn Iterator<Item = Hold> + 'a> {
        let seal = |record: &ChangeRecord| record.version().map(|version| version.seal);
        match what {
            Wanted::Dest(dest) if let [id] = self.ids_abbreviated_by(dest)[..] => self.with_id(id),
            Wanted::Dest(dest) => {
                // Numbers go by when sends ended, and so do not tell which is the newest.
                let sent_at = |record: &&ChangeRecord| {
                    let send = self.sends(dest).find(|(send, _)| send.broadcast() == record.broadcast());
                    (send.map(|(send, _)| send.serial), record.serial)
                };
                let newest =
                    self.in_force(dest).filter(|record| !self.is_cancelled(record)).max_by_key(sent_at);
                let records = self.of(dest).iter().rev();
                let alike = records.filter(move |record| seal(record) == newest.and_then(seal));
                Box::new(newest.into_iter().chain(alike).filter_map(ChangeRecord::hold))
            }
            Wanted::Id(id) => self.with_id(*id),
            Wanted::Version(dest, number) => {
                let records = self.of(dest).iter().rev();
                let named =
                    records.clone().find(|record| record.version().is_some_and(|v| v.number == *number));
                let alike = records.filter(move |record| seal(record) == named.and_then(seal));
                Box::new(named.into_iter().chain(alike).filter_map(ChangeRecord::hold))
            }
            Wanted::Broadcast(broadcast) => {
                Box::new(self.get(*broadcast).and_then(ChangeRecord::hold).into_iter())
            }
        }
    }
}
