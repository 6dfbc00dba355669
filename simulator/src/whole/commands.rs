//! What users do: they send, switch, remove and repair, and their programs ask for things.

use std::rc::Rc;

use rand::RngExt;
use strew_protocol::{
    control::{Change, Found, Order, Report, Task},
    selector::Selector,
    spec::BroadcastId,
};
use strew_tracker::SessionId;

use super::{World, hosts::name_of, samples::Sample, tracker::Party};

/// In seconds. Some stalls of disks are longer.
pub const STALL_TIMEOUT: u32 = 20;

/// A command that asks the tracker one thing, and waits for the end.
pub struct Errand {
    report: Report,
    session: Option<SessionId>,
}

impl World {
    pub(super) fn start_command(&mut self) {
        let change = Change::new(self.any_dest(), self.any_selector());
        match self.rng.random_range(0..20) {
            0..9 => self.start_any_send(change),
            9..12 => {
                let number = self.rng.random_range(1..4);
                self.start_errand(change, Task::Switch { number });
            }
            12..14 => self.start_errand(change, Task::Remove),
            14 => self.start_errand(change, Task::Verify { repairs: true }),
            15..18 => self.start_get(),
            18 => self.start_publishing(),
            _ => self.start_value_request(),
        }
    }

    fn any_selector(&mut self) -> Selector {
        let names = Vec::from_iter(
            (0..self.hosts.len()).filter(|_| self.rng.random()).map(|host| name_of(host).to_string()),
        );
        if names.is_empty() || self.rng.random() {
            return Selector::default();
        }
        names.join(",").parse().expect("names make a selector")
    }

    fn start_any_send(&mut self, mut change: Change) {
        change.keep = self.rng.random_bool(0.3).then(|| self.rng.random_range(1..4));
        change.together = self.rng.random_bool(0.1);
        change.once = self.rng.random_bool(0.1);
        let earlier = self.books.any_sample(&mut self.rng);
        let sample = match (self.rng.random_range(0..10), earlier) {
            (0, Some(earlier)) => earlier,
            (1..4, Some(earlier)) => Rc::new(earlier.edited(&mut self.rng)),
            (4..7, _) => Rc::new(Sample::tree(&mut self.rng)),
            _ => Rc::new(Sample::file(&mut self.rng, 0o644)),
        };
        let is_pipe = sample.listing().is_none() && self.rng.random_bool(0.35);
        self.start_send(change, sample, is_pipe);
    }

    fn start_errand(&mut self, change: Change, task: Task) {
        let id = self.new_id();
        if !matches!(task, Task::Verify { .. }) {
            self.books.add_command(Party::Errand(id), &change, None, self.now);
        }
        self.connect_errand(id, Report::Errand(change.into(), task));
    }

    pub(super) fn start_release(&mut self, broadcast: BroadcastId, destroys: bool) {
        let id = self.new_id();
        self.connect_errand(id, Report::Release { request: 0, broadcast, destroys });
    }

    /// Without a tracker, the command fails.
    fn connect_errand(&mut self, id: u64, report: Report) {
        let session = self.connect(Party::Errand(id));
        if session.is_some() {
            self.send_report(session, Report::StallTimeout(STALL_TIMEOUT));
            self.send_report(session, report.clone());
            self.errands.insert(id, Errand { report, session });
        }
    }

    pub(super) fn order_errand(&mut self, id: u64, order: Order) {
        match order {
            Order::NotYet | Order::Found { answer: Found::NotYet, .. } => self.retry(move |world| {
                if let Some(Errand { report, session }) = world.errands.get(&id) {
                    world.send_report(*session, report.clone());
                }
            }),
            Order::Outcomes(outcomes) if outcomes.iter().any(|(_, outcome)| !outcome.state.is_settled()) => {}
            _ => self.end_errand(id),
        }
    }

    pub(super) fn end_errand(&mut self, id: u64) {
        if let Some(errand) = self.errands.remove(&id) {
            self.close_session(errand.session);
        }
    }

    pub(super) fn running_command(&self) -> Option<String> {
        let send = self.senders.keys().next().map(|id| format!("send {id} runs"));
        let errand = || {
            self.errands.iter().next().map(|(id, errand)| format!("errand {id} runs: {:?}", errand.report))
        };
        send.or_else(errand).or_else(|| self.programs.running())
    }

    /// On a cluster that has healed, a send and an `rm` must work on every node. The send also makes the dest known to
    /// a tracker whose records are from a backup.
    pub(super) fn remove_everything(&mut self) -> Result<(), String> {
        self.books.expects_success = true;
        for dest in self.dests.clone() {
            let sample = Rc::new(Sample::file(&mut self.rng, 0o600));
            self.start_send(Change::new(dest, Selector::default()), sample, false);
        }
        self.run_until("the last sends end", Self::running_command)?;
        for dest in self.dests.clone() {
            self.start_errand(Change::new(dest, Selector::default()), Task::Remove);
        }
        for value in self.programs.published() {
            self.start_release(value, true);
        }
        self.run_until("the last removals end", Self::running_command)
    }
}
