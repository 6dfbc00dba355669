//! What is left of a content when its send or its process ends early, and how anything is deleted.

use std::sync::{Arc, Weak};

use strew_protocol::{
    Seconds,
    control::{Report, Summary},
    dest::Dest,
    spec::BroadcastId,
};

use super::{
    Action, Node,
    catalogue::{Condition, CopyInfo},
    disks::{DestJob, Purpose, Queue},
    entry::Fetch,
};
use crate::disk::{ContentFiles, CopyName, DiskError, Done, Job, Label, Place};

/// Beyond this many abandoned parts, the oldest goes.
const PARTS_MAX: usize = 64;
const DELETION_RETRY_INTERVAL: Seconds = 60.0;

/// Content that has no record.
pub struct Part {
    pub name: CopyName,
    pub place: Place,
    pub label: Label,
    pub files: Weak<ContentFiles>,
    /// When it was abandoned.
    pub since: Seconds,
}

/// What is to be deleted.
#[derive(Clone)]
pub struct Deletion {
    pub place: Place,
    pub name: CopyName,
    /// Garbage from an earlier process has none.
    pub dest: Option<Dest>,
    pub heir: Option<CopyName>,
    pub has_failed: bool,
}

/// What stays of a content that is given up.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Remains {
    /// A later send may resume from what has arrived.
    Resumable,
    Nothing,
    /// As `Resumable`, and a whole copy stays one.
    Everything,
}

/// A content that has been given up, and waits for its dest's turn to be cleaned up.
pub struct Abandoned {
    broadcast: BroadcastId,
    fetch: Option<(Box<Fetch>, Label)>,
    remains: Remains,
}

impl Abandoned {
    /// The folder that held its part is no longer the node's.
    pub fn forget_part_in(&mut self, place: Place) {
        self.fetch.take_if(|(fetch, _)| fetch.place == place);
    }
}

impl Node {
    /// Ends all work on a content at once. A copy that has become a version stays.
    pub(super) fn abandon(&mut self, broadcast: BroadcastId, remains: Remains) {
        self.fail_object(broadcast, "its fetch has been given up");
        let stored = self.catalogue.of_content(broadcast).next().map(|(_, copy)| &copy.record.dest);
        let Some(dest) = self.entries.get(&broadcast).map(|entry| &entry.dest).or(stored).cloned() else {
            return;
        };
        self.stop_transfer(broadcast);
        // A copy that stays may lie there for long, so it is checked and pruned like any other.
        for name in Vec::from_iter(self.catalogue.of_content(broadcast).map(|(name, _)| name)) {
            self.catalogue.update(name, |copy| copy.is_fresh = false);
        }
        let entry = self.entry(broadcast, &dest);
        entry.sources = None;
        entry.is_staging = false;
        let is_tree = entry.order.take().is_some_and(|order| order.hold.spec.plan.is_tree());
        let fetch = entry.take_fetch().map(|fetch| (fetch, Label { dest: dest.clone(), is_tree }));
        if let Some((fetch, _)) = &fetch {
            self.admission.release(fetch.id);
        }
        self.work(&dest).abandoned.push_back(Abandoned { broadcast, fetch, remains });
        self.prune_again(&dest);
    }

    pub(super) fn clean_up(&mut self, dest: &Dest, Abandoned { broadcast, fetch, remains }: Abandoned) {
        if let Some((fetch, label)) = fetch {
            self.clean_up_fetch(*fetch, label, remains);
        }
        let is_doomed =
            |(_, copy): &(CopyName, &CopyInfo)| remains != Remains::Everything && !copy.is_version();
        let Some((name, copy)) = self.catalogue.of_content(broadcast).find(is_doomed) else { return };
        let place = copy.place;
        let label = copy.record.label();
        if remains == Remains::Resumable && !dest.is_hidden() && !self.has_stored_since(dest, copy.used_at) {
            self.forget_copy(name);
            let job = Job::Unrecord { name, label: label.clone() };
            let part = Part { name, place, label, files: Weak::new(), since: self.now };
            self.submit_for_dest(dest, place, Queue::Urgent, job, DestJob::Unrecord(part));
        } else {
            self.delete_copy(name);
        }
        // There may be a damaged copy besides.
        self.work(dest).abandoned.push_front(Abandoned { broadcast, fetch: None, remains });
    }

    fn clean_up_fetch(&mut self, fetch: Fetch, label: Label, remains: Remains) {
        let is_resumable = remains != Remains::Nothing
            && !label.dest.is_object()
            && !self.has_stored_since(&label.dest, fetch.started);
        let files = fetch.files.as_ref().map_or_else(Weak::new, Arc::downgrade);
        let own = Part { name: fetch.name, place: fetch.place, label, files, since: self.now };
        let own = match self.catalogue.get(fetch.name) {
            // Its record was on its way. The tracker has yet to hear of the copy, if that stays.
            Some(copy) => {
                if copy.is_version() || remains == Remains::Everything {
                    self.report(Report::Stored {
                        broadcast: fetch.name.broadcast,
                        summary: Summary::default(),
                    });
                }
                None
            }
            None => fetch.has_part().then_some(own),
        };
        for part in fetch.forebears.into_iter().chain(own) {
            if is_resumable {
                self.abandoned_parts.push(Part { since: self.now, ..part });
            } else {
                self.discard_part(part);
            }
        }
    }

    /// Nothing that is older than the dest's last copy will be resumed.
    fn has_stored_since(&self, dest: &Dest, time: Seconds) -> bool {
        self.catalogue.of_dest(dest).any(|(_, copy)| copy.stored_at.is_some_and(|stored_at| stored_at > time))
    }

    pub(super) fn end_unrecord(&mut self, part: Part, result: Result<Done, DiskError>) {
        match result {
            Ok(_) => self.abandoned_parts.push(part),
            Err(DiskError::Moved) => {}
            Err(_) => self.discard_part(part),
        }
    }

    pub(super) fn discard_parts_older_than(&mut self, age: Seconds) {
        let excess = self.abandoned_parts.len().saturating_sub(PARTS_MAX);
        let mut doomed = Vec::from_iter(self.abandoned_parts.drain(..excess));
        doomed.extend(self.abandoned_parts.extract_if(.., |part| self.now - part.since >= age));
        for part in doomed {
            self.discard_part(part);
        }
    }

    pub(super) fn discard_parts_of(&mut self, dest: &Dest) {
        for part in Vec::from_iter(self.abandoned_parts.extract_if(.., |part| part.label.dest == *dest)) {
            self.discard_part(part);
        }
    }

    pub(super) fn discard_part(&mut self, part: Part) {
        if self.programs.uses_part(part.name) {
            return self.doomed_parts.push(part);
        }
        let Part { name, place, label, files, .. } = part;
        self.start_deletion(
            Deletion { place, name, dest: Some(label.dest), heir: None, has_failed: false },
            files,
        );
    }

    pub(super) fn delete_copy(&mut self, name: CopyName) {
        let Some(copy) = self.forget_copy(name) else { return };
        // A process may have ended between mending a tree and moving what programs had added to it.
        let mended = self.catalogue.intact(name.broadcast).filter(|(_, heir)| heir.place == copy.place);
        let heir = mended
            .map(|(heir, _)| heir)
            .filter(|&heir| copy.record.is_damaged && self.catalogue.is_current(heir));
        let deletion =
            Deletion { place: copy.place, name, dest: Some(copy.record.dest), heir, has_failed: false };
        self.start_deletion(deletion, Weak::new());
    }

    /// The copy is no longer served, and the tracker hears of it.
    fn forget_copy(&mut self, name: CopyName) -> Option<CopyInfo> {
        let before = self.catalogue.condition(name.broadcast);
        let copy = self.catalogue.remove(name)?;
        self.stop_transfer_of(name);
        self.report_condition(name.broadcast, before);
        Some(copy)
    }

    pub(super) fn report_condition(&mut self, broadcast: BroadcastId, before: Condition) {
        match self.catalogue.condition(broadcast) {
            now if now == before => {}
            Condition::Intact => unreachable!("only a record makes a copy intact"),
            Condition::Damaged => self.report(Report::Damaged { broadcast }),
            Condition::Absent => self.report(Report::Dropped { broadcast, error: None }),
        }
    }

    pub(super) fn start_deletion(&mut self, deletion: Deletion, files: Weak<ContentFiles>) {
        let Deletion { place, name, heir, .. } = deletion;
        self.disks.state[place].deletions += 1;
        if let Some(dest) = &deletion.dest {
            self.work(dest).deletions += 1;
        }
        self.disks.submit(
            place,
            Queue::Deletions,
            Job::Delete { name, files, heir },
            Purpose::Delete(deletion),
        );
    }

    pub(super) fn end_deletion(&mut self, deletion: Deletion, result: Result<Done, DiskError>) {
        let failure = result.err().filter(|error| *error != DiskError::Moved).map(|error| error.to_string());
        self.disks.state[deletion.place].deletions -= 1;
        if let Some(dest) = &deletion.dest {
            let work = self.work(dest);
            work.deletions -= 1;
            if let (Some(why), Some(outcome)) = (&failure, &mut work.removal.outcome) {
                *outcome = Err(why.clone());
            }
        }
        if let Some(why) = failure {
            if !deletion.has_failed {
                self.act(Action::Warn(why));
            }
            let retry_at = self.now + DELETION_RETRY_INTERVAL;
            self.failed_deletions.push_back((retry_at, Deletion { has_failed: true, ..deletion }));
        }
        self.resume_fetches_with_room();
    }

    pub(super) fn retry_deletions(&mut self) {
        while let Some((_, deletion)) =
            self.failed_deletions.pop_front_if(|(retry_at, _)| *retry_at <= self.now)
        {
            self.start_deletion(deletion, Weak::new());
        }
    }
}
