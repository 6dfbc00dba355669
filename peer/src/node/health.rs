//! Notices what happens to the node's folders and dests behind its back, and tells the tracker how the node is.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Weak,
};

use strew_protocol::{
    Seconds,
    control::{Report, TROUBLES_MAX, Trouble, Work},
    dest::Dest,
};

use super::{
    Action, Node,
    admission::Priority,
    catalogue::CopyInfo,
    checks::CheckReason,
    disks::{DestJob, Purpose, Queue},
    parts::{Deletion, Part},
};
use crate::disk::{CopyName, DiskError, Done, Inventory, Job, Occupant, PerPlace, Place, Space};

const PROBE_INTERVAL: Seconds = 2.0;
/// Each probe looks at this many dests, in turn.
const PROBED_DESTS_MAX: usize = 256;
/// Transfers on the other disk draw on no copy of one that has been silent for this long.
const SUSPECTED_STALL: Seconds = 5.0;
/// A disk that is only busy can take many seconds to sync.
const REPORTED_STALL: Seconds = 20.0;
/// How long something that has been dealt with is still shown.
const NOTE_LIFETIME: Seconds = 600.0;

#[derive(Default)]
pub struct Health {
    folders: PerPlace<Folder>,
    /// The last dest that a probe has looked at.
    probed: Option<Dest>,
    /// Dests from which someone has taken their copy.
    displaced: BTreeMap<Dest, Displacement>,
    /// Oldest first.
    notes: VecDeque<(Seconds, String)>,
    pub has_had_transfers: bool,
    /// What the tracker was last told.
    reported_troubles: Vec<Trouble>,
    reported_work: Vec<Work>,
}

#[derive(Default)]
struct Folder {
    is_loading: bool,
    is_probing: bool,
    probe_at: Seconds,
    /// Why the last load failed. Each probe then tries again.
    failure: Option<String>,
    /// Why the last probe failed.
    probe_failure: Option<String>,
    /// Copies that have been lent since the last probe.
    used: BTreeSet<CopyName>,
}

struct Displacement {
    name: CopyName,
    /// Something else lies there, which only `verify --repair` replaces.
    is_replaced: bool,
}

impl Health {
    pub fn is_loading(&self, place: Place) -> bool {
        self.folders[place].is_loading
    }

    pub fn note_used(&mut self, place: Place, name: CopyName) {
        self.folders[place].used.insert(name);
    }

    /// The dest has been delivered to, or removed.
    pub fn forget_dest(&mut self, dest: &Dest) {
        self.displaced.remove(dest);
    }

    /// A tracker knows nothing of a node that has just joined.
    pub fn forget_reported(&mut self) {
        self.reported_troubles.clear();
        self.reported_work.clear();
    }
}

impl Displacement {
    fn describe(&self) -> &'static str {
        if self.is_replaced { "replaced by something that strew did not deliver" } else { "deleted" }
    }
}

impl Node {
    pub(super) fn take_inventory(&mut self, place: Place, inventory: Inventory) {
        let disk = &mut self.disks.state[place];
        disk.space = inventory.space;
        disk.device = inventory.device;
        self.health.folders[place].probe_at = self.now + PROBE_INTERVAL;
        for found in inventory.copies {
            let dest = found.record.dest.clone();
            let copy = CopyInfo {
                record: found.record,
                place,
                // The clock may have been set back.
                used_at: found.used_at.clamp(0.0, self.now),
                checked_at: found.checked_at.clamp(0.0, self.now),
                stored_at: None,
                manifest_bytes: found.manifest_bytes,
                is_fresh: false,
                is_written: true,
            };
            self.catalogue.insert(found.name, copy);
            if found.is_at_dest {
                self.catalogue.set_current(&dest, Some(found.name));
            }
            if found.is_rebuilt {
                self.change_record(found.name, |_| {});
            }
        }
        for (name, label) in inventory.parts {
            let part = Part { name, place, label, files: Weak::new(), since: self.now };
            // An object is not resumed from a part, which would only take room beyond the quota.
            if part.label.dest.is_object() {
                self.discard_part(part);
            } else {
                self.abandoned_parts.push(part);
            }
        }
        for name in inventory.garbage {
            self.start_deletion(
                Deletion { place, name, dest: None, heir: None, has_failed: false },
                Weak::new(),
            );
        }
        for note in inventory.notes {
            self.add_note(note);
        }
        // The last process may have ended between a delivery and its pruning, or had a larger quota.
        if place == Place::Dest {
            for (dest, _) in Vec::from_iter(self.catalogue.delivered_after(None)) {
                self.prune(&dest);
            }
        } else if let Err(error) = self.evict(0) {
            self.act(Action::Warn(error.to_string()));
        }
    }

    /// Forgets all that the old folder held. The orders stay, and are carried out in the new one.
    pub(super) fn handle_moved_folder(&mut self, place: Place) {
        let root = self.settings.roots[place].display().to_string();
        self.add_note(format!(
            "{root} or its .strew folder has been deleted, replaced or mounted over, and is read anew"
        ));
        let unstarted = self.disks.begin_epoch(place);
        for broadcast in Vec::from_iter(self.entries.keys().copied()) {
            let entry = self.entries.get_mut(&broadcast).expect("no entry ends meanwhile");
            if let Some(id) =
                entry.fetch().filter(|fetch| fetch.has_part() && fetch.place == place).map(|fetch| fetch.id)
            {
                entry.take_fetch();
                self.stop_transfer(broadcast);
                self.admission.release(id);
                self.fail_publishing(broadcast, &format!("{root} has been deleted or replaced"));
            }
        }
        for name in Vec::from_iter(self.catalogue.in_place(place).map(|(name, _)| name)) {
            self.stop_transfer_of(name);
            self.catalogue.remove(name);
            self.fail_publishing(name.broadcast, &format!("{root} has been deleted or replaced"));
        }
        self.abandoned_parts.retain(|part| part.place != place);
        self.failed_deletions.retain(|(_, deletion)| deletion.place != place);
        for abandoned in self.dests.values_mut().flat_map(|work| &mut work.abandoned) {
            abandoned.forget_part_in(place);
        }
        if place == Place::Dest {
            self.health.displaced.clear();
        }
        self.start_load(place);
        for job in unstarted {
            self.handle_disk_result(job, Err(DiskError::Moved));
        }
    }

    fn start_load(&mut self, place: Place) {
        if !std::mem::replace(&mut self.health.folders[place].is_loading, true) {
            self.disks.submit(place, Queue::Urgent, Job::Load, Purpose::Load);
        }
    }

    pub(super) fn end_load(&mut self, place: Place, result: Result<Done, DiskError>) {
        let folder = &mut self.health.folders[place];
        folder.is_loading = false;
        let had_failed = folder.failure.take().is_some();
        self.due.extend(self.dests.keys().cloned());
        match result {
            Ok(Done::Loaded(inventory)) => self.take_inventory(place, *inventory),
            Ok(_) => unreachable!("a load gives an inventory"),
            Err(DiskError::Moved) => return self.start_load(place),
            Err(error) => {
                folder.failure = Some(error.to_string());
                if had_failed {
                    return;
                }
                self.act(Action::Warn(error.to_string()));
            }
        }
        self.act(Action::Reconnect);
    }

    pub(super) fn probe_disks(&mut self) {
        for place in Place::ALL {
            let folder = &mut self.health.folders[place];
            if folder.is_loading || folder.is_probing || self.now < folder.probe_at {
                continue;
            }
            folder.probe_at = self.now + PROBE_INTERVAL;
            if folder.failure.is_some() {
                self.start_load(place);
                continue;
            }
            folder.is_probing = true;
            let used = std::mem::take(&mut folder.used).into_iter().collect();
            let mut delivered = Vec::new();
            if place == Place::Dest {
                delivered.extend(
                    self.catalogue.delivered_after(self.health.probed.as_ref()).take(PROBED_DESTS_MAX),
                );
                self.health.probed = delivered.get(PROBED_DESTS_MAX - 1).map(|(dest, _)| dest.clone());
                // Someone may put a dest back, too.
                for dest in Vec::from_iter(self.health.displaced.keys().take(TROUBLES_MAX).cloned()) {
                    self.work(&dest).needs_look = true;
                }
            }
            self.disks.submit(place, Queue::Urgent, Job::Probe { delivered, used }, Purpose::Probe);
        }
    }

    /// A probe does not have the dests' turn, so what it finds is only a cause to look.
    pub(super) fn end_probe(&mut self, place: Place, result: Result<Done, DiskError>) {
        let folder = &mut self.health.folders[place];
        folder.is_probing = false;
        folder.probe_failure = None;
        match result {
            Ok(Done::Probed { space, changed }) => {
                self.disks.state[place].space = space;
                for dest in changed {
                    self.work(&dest).needs_look = true;
                }
            }
            Ok(_) => unreachable!("a probe gives the space"),
            Err(DiskError::Moved) => {}
            Err(error) => folder.probe_failure = Some(error.to_string()),
        }
    }

    pub(super) fn note_occupant(&mut self, dest: &Dest, occupant: Occupant) {
        let found = match occupant {
            Occupant::Copy(name) | Occupant::DeadLink(name) => Some(name),
            Occupant::Nothing | Occupant::Folder | Occupant::Foreign => None,
        };
        let before = self.catalogue.set_current(dest, found);
        let current = self.catalogue.current(dest).map(|(name, copy)| (name, copy.record.clone()));
        let is_replaced = occupant != Occupant::Nothing;
        if let Occupant::DeadLink(name) = occupant {
            self.mark_damaged(name, "the content has been deleted");
        }
        match (self.health.displaced.get_mut(dest), current) {
            (Some(displacement), Some((name, record))) if displacement.name == name => {
                self.health.displaced.remove(dest);
                if let Some(version) = record.version.filter(|_| !record.is_damaged) {
                    self.report(Report::Delivered { broadcast: name.broadcast, serial: version.serial });
                }
            }
            (Some(displacement), _) => displacement.is_replaced = is_replaced,
            (None, _) => {
                if let Some(name) = before.filter(|&name| Some(name) != found) {
                    let displacement = Displacement { name, is_replaced };
                    self.act(Action::Warn(format!("{dest} has been {}", displacement.describe())));
                    self.report_displacement(&displacement, false);
                    self.health.displaced.insert(dest.clone(), displacement);
                }
            }
        }
    }

    /// A scrub mends a deleted dest as it mends rot. Any sooner, the node would fight a user who is moving things.
    pub(super) fn ask_to_put_back(&mut self, name: CopyName) {
        let displacement =
            self.catalogue.get(name).and_then(|copy| self.health.displaced.get(&copy.record.dest));
        if displacement.is_some_and(|displacement| displacement.name == name && !displacement.is_replaced) {
            self.report_displacement(&Displacement { name, is_replaced: false }, true);
        }
    }

    fn report_displacement(&mut self, displacement: &Displacement, repairs: bool) {
        let broadcast = displacement.name.broadcast;
        if self.catalogue.intact(broadcast).is_some() {
            let why = format!(
                "the dest has been {}; `strew verify --repair` puts it back",
                displacement.describe()
            );
            self.report(Report::Displaced { broadcast, why, repairs });
        }
    }

    pub(super) fn seems_stalled(&self, place: Place) -> bool {
        self.disks.unanswered_since(place).is_some_and(|since| self.now - since > SUSPECTED_STALL)
    }

    /// Of the dest root's file system, as of the last probe.
    pub fn space(&self) -> Space {
        self.disks.state[Place::Dest].space
    }

    fn add_note(&mut self, text: String) {
        self.act(Action::Warn(text.clone()));
        self.health.notes.retain(|(_, other)| *other != text);
        self.health.notes.push_back((self.now, text));
        if self.health.notes.len() > TROUBLES_MAX {
            self.health.notes.pop_front();
        }
    }

    /// It is called twice a second, so work that is soon over costs no message.
    pub(super) fn report_health(&mut self) {
        self.health.notes.retain(|(since, _)| self.now - since < NOTE_LIFETIME);
        let troubles = self.troubles();
        if troubles != self.health.reported_troubles {
            self.health.reported_troubles.clone_from(&troubles);
            self.report(Report::Troubles(troubles));
        }
        let work = self.long_work();
        if work != self.health.reported_work {
            self.health.reported_work.clone_from(&work);
            self.report(Report::Working(work));
        }
    }

    fn troubles(&self) -> Vec<Trouble> {
        let mut texts = Vec::new();
        for place in Place::ALL {
            let root = self.settings.roots[place].display();
            let folder = &self.health.folders[place];
            if let Some(why) = folder.failure.as_ref().or(folder.probe_failure.as_ref()) {
                texts.push(why.clone());
            } else if self.disks.state[place].space.is_read_only {
                texts.push(format!("{root} is read-only, so nothing can be stored or removed there"));
            }
            if self.disks.unanswered_since(place).is_some_and(|since| self.now - since > REPORTED_STALL) {
                texts.push(format!("the disk of {root} has not answered for over {REPORTED_STALL} s"));
            }
        }
        let shown = TROUBLES_MAX / 2;
        for (dest, displacement) in self.health.displaced.iter().take(shown) {
            texts.push(format!(
                "{dest} has been {}; `strew verify {dest} --repair` puts it back",
                displacement.describe()
            ));
        }
        if self.health.displaced.len() > shown {
            texts.push(format!(
                "{} more dests have been deleted or replaced",
                self.health.displaced.len() - shown
            ));
        }
        if self.admission.has_waiting(Priority::Waited) {
            texts.push("sends or gets wait for their turn; raise --max-memory or --max-open-files".into());
        }
        let lasting = texts.into_iter().map(|text| Trouble { text, is_over: false });
        let past =
            self.health.notes.iter().rev().map(|(_, text)| Trouble { text: text.clone(), is_over: true });
        lasting.chain(past).take(TROUBLES_MAX).collect()
    }

    /// The work that shows no progress until it is over, so that the tracker does not take it for a stall.
    fn long_work(&self) -> Vec<Work> {
        let mut work = BTreeSet::new();
        for purpose in self.disks.purposes() {
            match purpose {
                Purpose::Sync(id) | Purpose::ForDest(_, DestJob::Record { id, .. }) => {
                    work.insert(Work::Syncing(id.broadcast))
                }
                Purpose::Check(name, CheckReason::Delivery(_) | CheckReason::Verification { .. }) => {
                    work.insert(Work::Checking(name.broadcast))
                }
                Purpose::Delete(Deletion { dest: Some(dest), .. })
                    if self.dests[dest].removal.is_under_way() =>
                {
                    work.insert(Work::Removing(dest.clone()))
                }
                _ => continue,
            };
        }
        let local_copies = self
            .running_fetches()
            .filter(|fetch| fetch.files.is_some() && self.is_local_copy(fetch.name.broadcast));
        work.extend(local_copies.map(|fetch| Work::Checking(fetch.name.broadcast)));
        work.extend(self.fetches_in_line().into_iter().map(Work::Queued));
        work.into_iter().collect()
    }
}
