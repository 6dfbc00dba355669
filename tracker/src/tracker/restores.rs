//! Records that are older than what the nodes have, as after a restore.
//!
//! Nodes keep their newer versions. The tracker shows those, avoids their numbers and can remove them, but never orders
//! one to another node: a stolen peer key could otherwise put any content anywhere.

use strew_protocol::{
    Seconds,
    control::{DESCRIBED_MAX, Description, Order, Term},
    dest::Dest,
    features::Feature,
    history::{Command, Event, Verdict},
    keys::Author,
    spec::NodeId,
    units,
};

use super::Tracker;
use crate::{
    backup::RestoreRecord,
    outbox::{Record, RecordKey},
};

/// The copies of one node that are not on record, and that the tracker asks about.
const COPIES_MAX: usize = 16 * DESCRIBED_MAX;

impl Tracker {
    /// What a backup holds besides the stored records.
    pub fn records_for_backup(&self) -> impl Iterator<Item = Record> {
        self.nodes.named().filter(|(_, node)| node.session.is_some()).map(|(id, _)| Record::MayBeAhead(id))
    }

    pub(super) fn take_up_restore(&mut self, mut restore: RestoreRecord, now: Seconds) {
        let serial = restore.serial.unwrap_or_else(|| self.versions.begin(now));
        self.versions.note_serial(serial);
        self.versions.restore_serial = self.versions.restore_serial.max(serial);
        self.restored_at = self.restored_at.max(restore.restored_at);
        if restore.serial.replace(serial).is_none() {
            let subject = Some(format!("the backup of {}", units::date(restore.taken_at)));
            let result = (Verdict::Done, "the entries since that backup are lost".into());
            self.record(&Author::default(), Event { subject, ..Event::new(Command::Restore) }, result, now);
            self.out.save(Record::Restore(restore));
        }
    }

    /// Call it when the node has joined.
    pub(super) fn compare_with_records(&mut self, id: NodeId) {
        let Some(node) = self.nodes.get(id).filter(|node| !node.temporary) else { return };
        let unknown =
            node.holdings.keys().copied().filter(|&held| node.holds(held) && self.dest_of(held).is_none());
        for some in Vec::from_iter(unknown.take(COPIES_MAX)).chunks(DESCRIBED_MAX) {
            self.out.send(node.session, Order::Describe(some.into()));
        }
        let is_withheld = |dest| {
            self.versions.lacked(dest, node).is_some_and(|record| self.versions.is_withheld(record, node))
        };
        if node.may_be_ahead && !self.versions.dests().any(is_withheld) {
            self.nodes.get_mut(id).expect("it has just joined").may_be_ahead = false;
            self.out.erase(RecordKey::MayBeAhead(id));
        }
    }

    pub(super) fn described(&mut self, id: NodeId, descriptions: Vec<Description>) {
        for Description { broadcast, dest, version } in descriptions {
            let is_unrecorded = self.dest_of(broadcast).is_none() && !dest.is_hidden();
            let Some(node) = self.nodes.get_mut(id).filter(|node| node.described.len() < COPIES_MAX) else {
                return;
            };
            if !is_unrecorded || !node.holds(broadcast) {
                continue;
            }
            node.described.insert(broadcast, (dest.clone(), version));
            // The numbers of a tracker that had other records say nothing about ours.
            if version.ledger == self.versions.ledger {
                self.versions.note_unrecorded(&dest, version);
            }
            let meant = self.versions.meant(&dest, node).filter(|_| node.has_at_dest(broadcast));
            let removal = meant.filter(|meant| meant.content.is_none() && meant.serial > version.serial);
            if removal.is_some_and(|removal| !self.has_later_change(id, &dest, removal.serial)) {
                self.send_removal(id, dest);
            }
        }
    }

    pub(super) fn is_on_some_node(&self, dest: &Dest) -> bool {
        self.nodes.named().any(|(_, node)| node.described_at(dest).next().is_some())
    }

    /// After a restore, a node that is down or older has not said what it holds, and may have any dest.
    pub(super) fn may_be_on_silent_node(&self) -> bool {
        self.versions.restore_serial > 0
            && self.nodes.named().any(|(id, _)| !self.node_has(id, Feature::Operating))
    }

    /// Soon after a restore, any dest may have had versions that no node has described, as on one that has joined
    /// since the backup and is down.
    pub(super) fn allow_for_lost_versions(&mut self, dest: &Dest, now: Seconds) {
        let is_soon = now < self.restored_at + self.settings.forget_after;
        if !dest.is_hidden() && is_soon {
            self.versions.note_number(dest, 0);
        }
    }

    /// Nodes refuse a leader whose epoch is below one that they have seen, and a restore may have moved the records to
    /// a storage that counts from less. So its time in microseconds is added, which no etcd's revision outruns.
    pub fn term(&self, storage_epoch: u64) -> Term {
        Term {
            ledger: self.ledger(),
            epoch: storage_epoch.saturating_add(self.versions.restore_serial.saturating_mul(1000)),
        }
    }
}
