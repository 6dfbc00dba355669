//! Only the node judges damage, and only by what it has read itself. Others can give it cause to check.

use std::collections::BTreeMap;

use strew_protocol::{control::Report, spec::BroadcastId};

use super::{
    Action, ClientId, JobId, Node, TransferId,
    admission::Priority,
    disks::{Purpose, Queue},
    entry::State,
    parts::Remains,
};
use crate::disk::{CopyName, DiskError, Done, Job, Place};

#[derive(Default)]
pub struct Checks {
    is_scrubbing: bool,
    /// The copies that are checked on a suspicion, with the programs that wait for the verdict.
    suspects: BTreeMap<CopyName, Vec<ClientId>>,
}

#[derive(Clone, Copy)]
pub enum CheckReason {
    Delivery(Priority),
    Verification { errand: u64, repairs: bool, was_wanted: bool },
    Suspicion,
    Scrub,
}

/// Without `repairs` it changes nothing.
pub struct Verification {
    pub errand: u64,
    pub broadcast: BroadcastId,
    pub repairs: bool,
}

impl Checks {
    pub fn waiting_clients(&self) -> impl Iterator<Item = ClientId> {
        self.suspects.values().flatten().copied()
    }
}

impl Node {
    pub(super) fn start_check(&mut self, name: CopyName, reason: CheckReason) -> JobId {
        let copy = self.catalogue.get(name).expect("only a known copy is checked");
        let (queue, threads) = match reason {
            CheckReason::Scrub | CheckReason::Delivery(Priority::CatchUp) => (Queue::Background, 1),
            _ => (Queue::Checks, self.settings.check_threads),
        };
        let job = Job::Check { name, record: copy.record.clone().into(), threads };
        self.disks.submit(copy.place, queue, job, Purpose::Check(name, reason))
    }

    pub(super) fn end_check(
        &mut self,
        job: JobId,
        name: CopyName,
        reason: CheckReason,
        result: Result<Done, DiskError>,
    ) {
        let changes_nothing = matches!(reason, CheckReason::Verification { repairs: false, .. });
        match &result {
            _ if changes_nothing => {}
            Ok(Done::Checked { is_record_intact: false }) => self.change_record(name, |_| {}),
            Err(DiskError::Damaged(why)) => self.mark_damaged(name, why),
            _ => {}
        }
        match reason {
            CheckReason::Delivery(_) => self.end_delivery_check(job, name, result),
            // The tracker asks again when the node has joined with what it holds now.
            CheckReason::Verification { .. } if matches!(result, Err(DiskError::Moved)) => {}
            CheckReason::Verification { errand, was_wanted, .. } => {
                self.report(Report::Verified {
                    errand,
                    problem: result.err().map(|error| error.to_string()),
                    was_wanted,
                });
            }
            CheckReason::Suspicion => {
                self.log_verdict(name, &result);
                for client in self.checks.suspects.remove(&name).unwrap_or_default() {
                    self.look_up(client);
                }
            }
            CheckReason::Scrub => {
                self.log_verdict(name, &result);
                let now = self.now;
                self.catalogue.update(name, |copy| copy.checked_at = now);
                self.checks.is_scrubbing = false;
                self.ask_to_put_back(name);
                self.scrub_next();
            }
        }
    }

    fn end_delivery_check(&mut self, job: JobId, name: CopyName, result: Result<Done, DiskError>) {
        let entry = self.entries.get_mut(&name.broadcast);
        let Some(entry) = entry.filter(|entry| matches!(entry.state, State::Checking(own) if own == job))
        else {
            return;
        };
        entry.state = if result.is_ok() { State::Checked(name) } else { State::Idle };
        let dest = entry.dest.clone();
        self.work(&dest).needs_look = true;
        if let Err(DiskError::Failed(why)) = result {
            self.fail(name.broadcast, why);
        }
    }

    fn log_verdict(&mut self, name: CopyName, result: &Result<Done, DiskError>) {
        let Some(dest) = self.catalogue.get(name).map(|copy| &copy.record.dest) else { return };
        match result {
            Ok(_) => self.act(Action::Info(format!("a copy of {dest} is intact"))),
            Err(DiskError::Failed(why)) => {
                self.act(Action::Warn(format!("cannot check a copy of {dest}: {why}")))
            }
            Err(_) => {}
        }
    }

    /// The copy stays, since it may be the last. At a dest it stays as its editor left it, until it is mended.
    pub(super) fn mark_damaged(&mut self, name: CopyName, why: &str) {
        let Some(copy) = self.catalogue.get(name).filter(|copy| !copy.record.is_damaged) else { return };
        let broadcast = name.broadcast;
        let dest = copy.record.dest.clone();
        let is_on_its_way =
            copy.place == Place::Dest && !copy.is_version() || self.programs.is_publishing(broadcast);
        let before = self.catalogue.condition(broadcast);
        self.act(Action::Warn(format!(
            "in a copy of {dest}, {why}; it is withdrawn, and fetched again if it is needed"
        )));
        if dest.is_object() {
            // The upstream has it, so there is no last copy to save.
            self.catalogue.update(name, |copy| copy.record.is_damaged = true);
            return self.abandon(broadcast, Remains::Nothing);
        }
        self.change_record(name, |record| record.is_damaged = true);
        self.catalogue.update(name, |copy| copy.is_fresh = false);
        self.report_condition(broadcast, before);
        if self.catalogue.intact(broadcast).is_some() {
            self.stop_transfer_of(name);
            if self.catalogue.is_current(name) {
                self.report(Report::Displaced { broadcast, why: why.into(), repairs: true });
            }
        } else if is_on_its_way {
            // Until a send has a version, no order would mend it.
            self.fail(broadcast, NO_LONGER_MATCHES.into());
        }
    }

    /// A block that a leecher has asked for was not what it should be.
    pub(super) fn handle_damaged_block(&mut self, id: TransferId, name: CopyName) {
        if self.fetch_of(id).is_some() {
            self.fail(id.broadcast, NO_LONGER_MATCHES.into());
        } else {
            self.mark_damaged(name, "a block no longer matches its hash");
        }
    }

    /// The fault may be in memory, or on the disk.
    pub(super) fn handle_accusation(&mut self, broadcast: BroadcastId) {
        self.act(Action::Warn(format!(
            "another node has had bad data from this one; checking broadcast {broadcast}"
        )));
        if self.is_transfer_running(broadcast) {
            self.act(Action::ForgetRecent(broadcast));
        }
        if let Some(fetch) = self.entries.get_mut(&broadcast).and_then(|entry| entry.fetch_mut()) {
            fetch.is_suspect = true;
        }
        self.suspect(broadcast, None);
    }

    /// Has the content's copy checked, once however many ask. Returns false if there is none.
    pub(super) fn suspect(&mut self, broadcast: BroadcastId, client: Option<ClientId>) -> bool {
        let Some((name, _)) = self.catalogue.intact(broadcast) else { return false };
        if !self.checks.suspects.contains_key(&name) {
            self.start_check(name, CheckReason::Suspicion);
        }
        self.checks.suspects.entry(name).or_default().extend(client);
        true
    }

    pub(super) fn verify(&mut self, verification: Verification) {
        let stored = self.catalogue.of_content(verification.broadcast).next();
        let Some(dest) = stored.map(|(_, copy)| copy.record.dest.clone()) else {
            return self.start_verification(verification);
        };
        let work = self.work(&dest);
        work.needs_look = true;
        work.verifications.push(verification);
    }

    pub(super) fn start_verification(&mut self, Verification { errand, broadcast, repairs }: Verification) {
        let was_wanted = self.catalogue.of_content(broadcast).any(|(_, copy)| copy.record.is_wanted);
        let problem = match self.catalogue.intact(broadcast) {
            Some((name, _)) if self.catalogue.is_current(name) => {
                self.start_check(name, CheckReason::Verification { errand, repairs, was_wanted });
                return;
            }
            _ if self.entries.get(&broadcast).is_some_and(|entry| entry.order.is_some()) => {
                "the version is still on its way"
            }
            Some(_) if was_wanted => "the dest has been removed or replaced",
            None if was_wanted => "the copy was found damaged earlier",
            _ => "the version has not been delivered",
        };
        self.report(Report::Verified { errand, problem: Some(problem.into()), was_wanted });
    }

    /// One copy at a time is read again: the one that has gone unchecked longest.
    pub(super) fn scrub_next(&mut self) {
        let interval = self.settings.upkeep.scrub_every.as_secs_f64();
        if let Some((name, copy)) = self.catalogue.longest_unchecked()
            && interval > 0.0
            && self.now - copy.checked_at >= interval
            && !self.checks.is_scrubbing
        {
            self.checks.is_scrubbing = true;
            self.start_check(name, CheckReason::Scrub);
        }
    }
}

const NO_LONGER_MATCHES: &str = "its copy no longer matches the id: it was edited, or the disk is failing";
