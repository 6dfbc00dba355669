//! The steps of one dest. It has one disk job at a time that reads or changes its link and its records, so every
//! decision about it rests on what is really there.

use std::collections::{BTreeSet, VecDeque};

use strew_protocol::{
    control::{Hold, Report, Summary, Version},
    dest::Dest,
    features::Feature,
    spec::BroadcastId,
};

use super::{
    Action, ClientId, JobId, Node,
    catalogue::CopyInfo,
    checks::{CheckReason, Verification},
    disks::{DestJob, Purpose, Queue},
    entry::{FetchOrder, Goal, Stage, State},
    parts::Abandoned,
};
use crate::disk::{CopyName, Deliver, DiskError, Done, Job, Occupant, Place, Record, Replaceable};

#[derive(Default)]
pub struct DestWork {
    pub has_job: bool,
    /// Those that have an entry.
    pub contents: BTreeSet<BroadcastId>,
    pub abandoned: VecDeque<Abandoned>,
    pub removal: Removal,
    /// Copies whose records have changed in memory.
    pub unwritten: BTreeSet<CopyName>,
    /// Users may have changed what lies at the dest since the last look.
    pub needs_look: bool,
    pub needs_pruning: bool,
    /// Programs that want what lies at the dest.
    pub gets: Vec<ClientId>,
    pub verifications: Vec<Verification>,
    /// Those of its copies and parts that have not ended.
    pub deletions: usize,
}

#[derive(Default)]
pub struct Removal {
    pub is_wanted: bool,
    pub is_clearing: bool,
    /// What the tracker is told once the deletions have ended.
    pub outcome: Option<Result<bool, String>>,
    /// How many `Remove` orders wait for it. Each gets its own answer, since the tracker counts them.
    pub orders: usize,
}

impl Removal {
    pub fn is_under_way(&self) -> bool {
        self.is_wanted || self.is_clearing || self.outcome.is_some()
    }
}

impl Node {
    /// The dest's work, which is made if there is none. The dest is due.
    pub(super) fn work(&mut self, dest: &Dest) -> &mut DestWork {
        self.due.insert(dest.clone());
        self.dests.entry(dest.clone()).or_default()
    }

    pub(super) fn submit_for_dest(
        &mut self,
        dest: &Dest,
        place: Place,
        queue: Queue,
        job: Job,
        purpose: DestJob,
    ) -> JobId {
        let work = self.work(dest);
        assert!(!work.has_job, "a dest has one job at a time");
        work.has_job = true;
        self.disks.submit(place, queue, job, Purpose::ForDest(dest.clone(), purpose))
    }

    pub(super) fn advance(&mut self, dest: &Dest) {
        let is_loading =
            self.health.is_loading(Place::Cache) || !dest.is_hidden() && self.health.is_loading(Place::Dest);
        if is_loading || !self.dests.contains_key(dest) {
            return;
        }
        while !self.dests[dest].has_job && self.take_step(dest) {}

        let work = self.dests.get_mut(dest).expect("only this ends a dest's work");
        for broadcast in
            work.contents.extract_if(.., |broadcast| self.entries[broadcast].is_over()).collect::<Vec<_>>()
        {
            self.entries.remove(&broadcast);
        }
        let is_removed = !work.removal.is_wanted && !work.removal.is_clearing && work.deletions == 0;
        let outcome = work.removal.outcome.take_if(|_| is_removed);
        let answers = if outcome.is_some() { std::mem::take(&mut work.removal.orders) } else { 0 };
        if !work.has_job && work.contents.is_empty() && work.deletions == 0 {
            self.dests.remove(dest);
        }
        if let Some(result) = outcome {
            if result.is_ok() {
                self.act(Action::Info(format!("removed {dest}")));
            }
            for result in std::iter::repeat_n(result, answers) {
                self.report(Report::Removed { dest: dest.clone(), result });
            }
        }
        self.due.remove(dest);
    }

    /// Returns false if there is none. What ends things goes first, since what is still wanted was ordered after it.
    fn take_step(&mut self, dest: &Dest) -> bool {
        let work = self.dests.get_mut(dest).expect("the dest has work");
        let entries = || work.contents.iter().map(|&broadcast| (broadcast, &self.entries[&broadcast]));
        let synced = entries()
            .find(|(_, entry)| entry.fetch().is_some_and(|f| matches!(f.stage, Stage::Synced { .. })));
        let ready = entries().filter(|(_, entry)| entry.is_ready());
        let oldest = ready
            .min_by_key(|(_, entry)| entry.order.as_ref().map(|order| order.hold.version.map(|v| v.serial)));
        let synced = synced.map(|(broadcast, _)| broadcast);
        let oldest = oldest.map(|(broadcast, _)| broadcast);

        if let Some(abandoned) = work.abandoned.pop_front() {
            self.clean_up(dest, abandoned);
        } else if std::mem::take(&mut work.removal.is_wanted) {
            self.start_removal(dest);
        } else if let Some(broadcast) = synced {
            self.start_record(broadcast);
        } else if work.needs_look {
            self.start_look(dest);
        } else if let Some(client) = work.gets.pop() {
            self.lend_current(client, dest);
        } else if let Some(verification) = work.verifications.pop() {
            self.start_verification(verification);
        } else if let Some(broadcast) = oldest {
            self.carry_out(broadcast);
        } else if let Some(name) = work.unwritten.pop_first() {
            self.start_rewrite(dest, name);
        } else if std::mem::take(&mut work.needs_pruning) {
            self.prune(dest);
        } else {
            return false;
        }
        true
    }

    fn start_look(&mut self, dest: &Dest) {
        let own = self.catalogue.own(dest);
        if own.is_empty() {
            self.work(dest).needs_look = false;
        } else {
            let current = self.catalogue.current(dest).map(|(name, _)| name);
            let job = Job::Look { dest: dest.clone(), own, current };
            self.submit_for_dest(dest, Place::Dest, Queue::Urgent, job, DestJob::Look);
        }
    }

    pub(super) fn end_look(&mut self, dest: &Dest, result: Result<Done, DiskError>) {
        self.work(dest).needs_look = false;
        match result {
            Ok(Done::Looked(occupant)) => self.note_occupant(dest, occupant),
            Ok(_) => unreachable!("a look finds an occupant"),
            Err(DiskError::Moved) => {}
            // Nothing may be delivered or pruned by a guess.
            Err(error) => {
                self.work(dest).needs_pruning = false;
                for broadcast in self.work(dest).contents.clone() {
                    let entry = &self.entries[&broadcast];
                    if entry.is_ready() && entry.order.as_ref().is_some_and(FetchOrder::goes_to_dest) {
                        self.fail(broadcast, error.to_string());
                    }
                }
            }
        }
    }

    /// Takes the next step of the content's order.
    fn carry_out(&mut self, broadcast: BroadcastId) {
        let entry = &self.entries[&broadcast];
        let order = entry.order.clone().expect("a ready entry has an order");
        let checked = match entry.state {
            State::Fetching(_) => return self.start_create(broadcast),
            State::Checked(name) => Some(name),
            _ => None,
        };
        let later = self.later_change(&order.hold).filter(|_| order.goes_to_dest());
        let Some((name, copy)) = self.catalogue.intact(broadcast) else {
            let Some(by) = later else { return self.queue_fetch(broadcast) };
            self.report(Report::Overtaken { broadcast, by });
            return self.fetch_only_for_programs(broadcast);
        };
        let is_verified = copy.is_fresh || checked == Some(name);
        let Some(version) = order.hold.version.filter(|_| order.goes_to_dest()) else {
            if entry.is_staging && order.goes_to_dest() {
                return self.stage(name, copy.place, is_verified, &order);
            }
            if order.goal == Goal::Deliver && order.hold.dest.is_hidden() {
                // The tracker may have missed that it has arrived.
                self.report(Report::Stored { broadcast, summary: Summary::default() });
            }
            return self.finish_order(broadcast);
        };
        if copy.record.seal != version.seal && is_verified {
            let why = format!(
                "the content has id {}, and the tracker names {}",
                copy.record.seal.id, version.seal.id
            );
            self.fail(broadcast, why);
        } else if let Some(by) = later {
            self.leave_aside(name, &order.hold, version, by);
        } else if copy.place == Place::Cache {
            self.queue_fetch(broadcast);
        } else if is_verified || copy.record.seal == version.seal && self.has_applied(&order.hold) {
            self.start_deliver(name, order, version);
        } else {
            self.check_for_order(name, &order);
        }
    }

    /// Takes the steps of a delivery, all but the last.
    fn stage(&mut self, name: CopyName, place: Place, is_verified: bool, order: &FetchOrder) {
        let broadcast = name.broadcast;
        if place == Place::Cache {
            self.queue_fetch(broadcast);
        } else if is_verified {
            self.report(Report::Staged { broadcast });
            self.finish_order(broadcast);
        } else {
            self.check_for_order(name, order);
        }
    }

    fn check_for_order(&mut self, name: CopyName, order: &FetchOrder) {
        let job = self.start_check(name, CheckReason::Delivery(order.priority));
        self.entry(name.broadcast, &order.hold.dest).state = State::Checking(job);
    }

    /// Ends an order that has been overtaken. Programs that wait for its content ask the tracker for it again.
    fn fetch_only_for_programs(&mut self, broadcast: BroadcastId) {
        self.finish_order(broadcast);
        self.programs.ask_again_for(broadcast);
    }

    /// Whether the order has been carried out.
    fn has_applied(&self, hold: &Hold) -> bool {
        self.current_since(hold)
            .is_some_and(|(name, copy)| name.broadcast == hold.spec.broadcast && !copy.record.is_damaged)
    }

    /// The version at the dest, if that is other content and the order is not newer.
    fn later_change(&self, hold: &Hold) -> Option<Version> {
        self.current_since(hold).filter(|(name, _)| name.broadcast != hold.spec.broadcast)?.1.record.version
    }

    /// The copy at the dest, if the order's own change or a later one has put it there.
    fn current_since(&self, hold: &Hold) -> Option<(CopyName, &CopyInfo)> {
        let ordered = hold.version?;
        let (name, copy) = self.catalogue.current(&hold.dest)?;
        let applied = copy.record.version?;
        (applied.ledger == ordered.ledger && applied.serial >= ordered.serial).then_some((name, copy))
    }

    /// The change `by` stays at the dest, and this copy is kept as an older version.
    fn leave_aside(&mut self, name: CopyName, hold: &Hold, version: Version, by: Version) {
        let copy = self.catalogue.get(name).expect("the copy has just been found");
        let has_never_been_at_dest = copy.record.version.is_none() || copy.is_fresh;
        if has_never_been_at_dest && copy.place == Place::Dest {
            self.change_record(name, |record| {
                record.version = Some(version);
                record.is_wanted = false;
            });
        }
        self.catalogue.update(name, |copy| copy.is_fresh = false);
        self.act(Action::Info(format!(
            "version {} of {} stays in place, since it came later",
            by.number, hold.dest
        )));
        self.finish_order(name.broadcast);
        // A tracker of wire version 1 takes `Overtaken` for a failure, so it is spared that where it can tell.
        let is_spared = !self.contact.features.has(Feature::Overtaking)
            && self.contact.changed_dests.contains(&hold.dest);
        self.report(match is_spared {
            true => Report::Delivered { broadcast: name.broadcast, serial: version.serial },
            false => Report::Overtaken { broadcast: name.broadcast, by },
        });
        self.prune(&hold.dest);
    }

    /// Also for a copy that is there already, since only the disk can tell that it is there to stay.
    fn start_deliver(&mut self, name: CopyName, order: FetchOrder, version: Version) {
        let FetchOrder { hold, priority, .. } = order;
        let copy = self.catalogue.get(name).expect("the copy has just been found");
        let mut record = copy.record.clone();
        if !self.has_applied(&hold) {
            // A tracker that has been restored may order a repair by an earlier change than the damaged copy's own.
            let applied = self.current_since(&hold).and_then(|(_, damaged)| damaged.record.version);
            record.version = applied.or(Some(version));
            record.is_wanted = true;
            let is_newest = record.sequence + 1 == self.catalogue.next_sequence(&hold.dest);
            record.sequence =
                if is_newest { record.sequence } else { self.catalogue.next_sequence(&hold.dest) };
        }
        let mended = self
            .catalogue
            .of_content(name.broadcast)
            .filter(|(_, old)| old.record.is_damaged && old.place == Place::Dest);
        let deliver = Deliver {
            name,
            is_record_written: copy.is_written && record == copy.record,
            record: record.clone(),
            replaceable: Replaceable { own: self.catalogue.own(&hold.dest), force: hold.force },
            mended: mended.map(|(old, _)| old).collect(),
        };
        let dest = hold.dest.clone();
        let purpose = DestJob::Deliver { name, record: record.into(), hold: hold.into() };
        let job = self.submit_for_dest(
            &dest,
            Place::Dest,
            Queue::of(priority),
            Job::Deliver(deliver.into()),
            purpose,
        );
        self.entry(name.broadcast, &dest).state = State::Delivering(job);
    }

    /// The dest has changed, even if the order has been taken back meanwhile.
    pub(super) fn end_deliver(
        &mut self,
        job: JobId,
        name: CopyName,
        record: Record,
        hold: &Hold,
        result: Result<Done, DiskError>,
    ) {
        let broadcast = name.broadcast;
        let version = hold.version.expect("only a version is delivered");
        let mut current_order = None;
        if let Some(entry) = self
            .entries
            .get_mut(&broadcast)
            .filter(|entry| matches!(entry.state, State::Delivering(own) if own == job))
        {
            entry.state = State::Idle;
            current_order = entry.order.clone();
        }
        if let Err(DiskError::Moved) = result {
            return;
        }
        if result.is_ok() && !self.has_applied(hold) {
            self.contact.changed_dests.insert(hold.dest.clone());
        }
        // A job that has failed may have written the record and made the link all the same.
        self.catalogue.update(name, |copy| {
            copy.is_written = result.is_ok() && !copy.record.is_damaged;
            copy.is_fresh = false;
            copy.record =
                Record { is_damaged: copy.record.is_damaged, dest: copy.record.dest.clone(), ..record };
        });
        if let Err(error) = result {
            self.work(&hold.dest).needs_look = true;
            if current_order.is_some_and(|order| order.hold == *hold) {
                self.fail(broadcast, error.to_string());
            }
            return;
        }
        self.catalogue.set_current(&hold.dest, Some(name));
        self.health.forget_dest(&hold.dest);
        // Damage that was found meanwhile has been reported, and the order goes on with a repair.
        if self.catalogue.get(name).is_none_or(|copy| copy.record.is_damaged) {
            return self.change_record(name, |_| {});
        }
        self.act(Action::Info(format!(
            "delivered version {} of {}, id {}",
            version.number,
            hold.dest,
            version.seal.id.short()
        )));
        self.notify_watchers();
        if current_order.is_some_and(|order| order.hold.version == hold.version) {
            self.finish_order(broadcast);
        }
        self.prune(&hold.dest);
        // An order that has come after an `rm` would take this for its answer, and the `rm` is still to come.
        if !self.dests[&hold.dest].removal.is_wanted {
            self.report(Report::Delivered { broadcast, serial: version.serial });
        }
    }

    /// The change holds at once, and is written when the dest has its turn.
    pub(super) fn change_record(&mut self, name: CopyName, change: impl FnOnce(&mut Record)) {
        self.catalogue.update(name, |copy| {
            change(&mut copy.record);
            copy.is_written = false;
        });
        if let Some(dest) = self.catalogue.get(name).map(|copy| copy.record.dest.clone()) {
            self.work(&dest).unwritten.insert(name);
        }
    }

    fn start_rewrite(&mut self, dest: &Dest, name: CopyName) {
        let Some(copy) = self.catalogue.get(name).filter(|copy| !copy.is_written) else { return };
        let record = Box::new(copy.record.clone());
        let job = Job::WriteRecord { name, record: record.clone() };
        self.submit_for_dest(dest, copy.place, Queue::Urgent, job, DestJob::Rewrite(name, record));
    }

    /// After a failure, the next scrub or delivery tries again, and a restart finds the cause again.
    pub(super) fn end_rewrite(&mut self, name: CopyName, record: &Record, result: Result<Done, DiskError>) {
        self.catalogue.update(name, |copy| copy.is_written = result.is_ok() && copy.record == *record);
    }

    fn start_removal(&mut self, dest: &Dest) {
        if dest.is_hidden() {
            return self.end_clear(dest, Ok(Done::Looked(Occupant::Nothing)));
        }
        self.work(dest).removal.is_clearing = true;
        let job = Job::Clear { dest: dest.clone(), own: self.catalogue.own(dest) };
        self.submit_for_dest(dest, Place::Dest, Queue::Urgent, job, DestJob::Clear);
    }

    pub(super) fn end_clear(&mut self, dest: &Dest, result: Result<Done, DiskError>) {
        let work = self.work(dest);
        work.removal.is_clearing = false;
        match result {
            Ok(Done::Looked(occupant)) => {
                work.removal.outcome = Some(Ok(occupant != Occupant::Nothing));
                let versions =
                    self.catalogue.of_dest(dest).filter(|(_, copy)| copy.is_version() || dest.is_hidden());
                for name in Vec::from_iter(versions.map(|(name, _)| name)) {
                    self.delete_copy(name);
                }
                self.discard_parts_of(dest);
                self.health.forget_dest(dest);
                self.unpruned.remove(dest);
            }
            Ok(_) => unreachable!("clearing leaves an occupant"),
            Err(DiskError::Moved) => work.removal.is_wanted = true,
            Err(error) => {
                work.removal.outcome = Some(Err(error.to_string()));
                work.needs_look = true;
            }
        }
    }
}
