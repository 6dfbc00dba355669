//! `switch`, `rm` and `verify`: orders to many nodes, followed until each has answered.
//!
//! The change behind an errand is durable. The errand is not: its command ends with the tracker, since to ask
//! again would make a new change, and undo those that came in between.

use std::collections::BTreeMap;

use strew_protocol::{
    Invalid, Seconds,
    control::{Activity, Change, Hold, Order, Outcome, Summary, TargetState, Task, Version, Work},
    dest::Dest,
    invalid,
    name::Name,
    spec::{BroadcastId, NodeId, Spec},
};

use super::{Tracker, availability::NO_INTACT_COPY, overtaking::BY_REMOVAL};
use crate::{
    broadcast::{Broadcast, TARGET_GRACE},
    outbox::SessionId,
    versions::ChangeRecord,
    watch::Watch,
};

pub struct Errand {
    pub dest: Dest,
    task: Task,
    runners: BTreeMap<NodeId, Runner>,
    unsettled: usize,
    has_news: bool,
}

struct Runner {
    name: Name,
    serial: u64,
    /// What it should hold, unless the errand is an `rm`.
    hold: Option<Hold>,
    /// It has been ordered to deliver, and not only to check.
    delivers: bool,
    outcome: Outcome,
    away_since: Seconds,
    /// For as long as it fetches nothing. Then its broadcast watches it.
    watch: Watch,
}

/// What has happened to a node.
pub enum Happening {
    Delivered {
        broadcast: BroadcastId,
        serial: u64,
    },
    Stored(BroadcastId, Summary),
    /// It will not deliver that content, and the state says why.
    Settled(BroadcastId, TargetState),
    Removed(Dest, Result<bool, String>),
    Left,
}

impl Errand {
    fn set(&mut self, node: NodeId, state: TargetState) {
        if let Some(runner) = self.runners.get_mut(&node).filter(|runner| !runner.outcome.state.is_settled())
        {
            self.unsettled -= usize::from(state.is_settled());
            (runner.outcome.state, self.has_news) = (state, true);
        }
    }
}

impl Tracker {
    pub(super) fn start_errand(
        &mut self,
        session: SessionId,
        change: Change,
        task: Task,
        now: Seconds,
    ) -> Result<(), Invalid> {
        let dest = change.dest.clone();
        // An `rm` may be repeated after its dest has been forgotten, and may overtake the first send.
        let is_removable = task == Task::Remove
            && (self.versions.is_known(&dest) || self.broadcasts.of(&dest).next().is_some());
        if self.versions.of(&dest).is_empty() && !is_removable || dest.is_hidden() {
            invalid!("nothing has been sent to {dest}; `strew ls` lists the dests");
        }
        let Some(targets) = self.targets(session, &change.selector, now)? else { return Ok(()) };
        let common = match task {
            Task::Verify { .. } => None,
            Task::Remove => Some(self.versions.redirect(change, None, now, &mut self.out)),
            Task::Switch { number } => {
                let Some(content) = self.held_version(&dest, number)? else {
                    if now < self.recovered_at {
                        self.out.send(session, Order::NotYet);
                        return Ok(());
                    }
                    invalid!(
                        "no live node holds version {number} of {dest}; start one that does, or send it again"
                    );
                };
                self.check_nesting(&dest)?;
                Some(self.versions.redirect(change, Some(content), now, &mut self.out))
            }
        };
        self.consider_forgetting(&dest);
        let mut runners = BTreeMap::new();
        for (id, name) in targets {
            let Some(node) = self.nodes.get(id) else { continue };
            let Some(record) = common.as_ref().or_else(|| self.versions.meant(&dest, node)) else { continue };
            let (hold, serial, delivers) = (record.hold(), record.serial, common.is_some());
            let state = if node.session.is_some() { TargetState::Fetching } else { TargetState::Down };
            let version = hold.as_ref().and_then(|hold| hold.version).map(|version| version.number);
            if delivers || hold.is_some() {
                let outcome = Outcome { state, version, problem: None, fetched_bytes: 0 };
                runners.insert(
                    id,
                    Runner {
                        name,
                        serial,
                        hold,
                        delivers,
                        outcome,
                        away_since: now,
                        watch: Watch::default(),
                    },
                );
            }
        }
        if runners.is_empty() {
            invalid!("none of the selected nodes is meant to hold {dest}; `strew ls {dest}` shows who is");
        }
        let alive: Vec<_> = runners.keys().copied().filter(|&id| self.nodes.session(id).is_some()).collect();
        self.errands.insert(session, Errand { dest, task, runners, unsettled: alive.len(), has_news: true });
        alive.into_iter().for_each(|id| self.instruct(session, id, now));
        Ok(())
    }

    /// That version if a live node holds it, or else one of the same content that is held.
    fn held_version(&self, dest: &Dest, number: u64) -> Result<Option<(Spec, Version)>, Invalid> {
        let contents = || self.versions.of(dest).iter().rev().filter_map(|record| record.content.as_ref());
        let Some(named) = contents().find(|(_, version)| version.number == number) else {
            invalid!("{dest} has no version {number}; `strew ls {dest}` lists them");
        };
        let equal = contents().filter(|(_, version)| version.seal == named.1.seal);
        let is_held = |(spec, _): &&(Spec, Version)| self.nodes.live_holders(spec.broadcast).next().is_some();
        Ok(std::iter::once(named).chain(equal).find(is_held).cloned())
    }

    fn instruct(&mut self, session: SessionId, id: NodeId, now: Seconds) {
        let Some(errand) = self.errands.get(&session) else { return };
        let Some(runner) = errand.runners.get(&id).filter(|runner| !runner.outcome.state.is_settled()) else {
            return;
        };
        let (dest, repairs) = (errand.dest.clone(), errand.task == Task::Verify { repairs: true });
        match (runner.hold.clone(), runner.delivers) {
            _ if self.has_later_change(id, &dest, runner.serial) => {
                let state = TargetState::Failed("a later change has overtaken this one".into());
                self.errands.entry(session).and_modify(|errand| errand.set(id, state));
            }
            (None, _) => self.order_removal(id, dest, now),
            (Some(hold), true) if self.unavailable.is_hopeless(hold.spec.broadcast) => {
                let state = TargetState::Failed(NO_INTACT_COPY.into());
                self.errands.entry(session).and_modify(|errand| errand.set(id, state));
                self.await_holder(id, hold.spec.broadcast);
            }
            (Some(hold), true) => self.order_delivery(hold, id, now),
            (Some(Hold { spec, .. }), false) => {
                let order = Order::Verify { errand: session.0, broadcast: spec.broadcast, repairs };
                self.out.send(self.nodes.session(id), order);
            }
        }
    }

    /// A node that returns in time gets its order again.
    pub(super) fn resume_errands(&mut self, id: NodeId, now: Seconds) {
        let is_away = |errand: &Errand| {
            errand.runners.get(&id).is_some_and(|runner| runner.outcome.state == TargetState::Away)
        };
        for session in self
            .errands
            .iter()
            .filter(|(_, errand)| is_away(errand))
            .map(|(&session, _)| session)
            .collect::<Vec<_>>()
        {
            self.errands.entry(session).and_modify(|errand| errand.set(id, TargetState::Fetching));
            self.instruct(session, id, now);
        }
    }

    /// Nothing that the node was still fetching or checking for the dest will end by itself.
    fn order_removal(&mut self, id: NodeId, dest: Dest, now: Seconds) {
        let numbered = self.broadcasts.of(&dest).filter(|b| b.hold.version.is_some());
        let is_at_work =
            |broadcast: &Broadcast| broadcast.members.get(&id).is_some_and(|m| !m.target.state.is_settled());
        for (broadcast, is_at_work) in
            Vec::from_iter(numbered.map(|b| (b.hold.spec.broadcast, is_at_work(b))))
        {
            let state = if is_at_work { self.replaced(id, broadcast, BY_REMOVAL) } else { TargetState::Down };
            self.with(broadcast, |broadcast| broadcast.drop_node(id, state, now));
        }
        self.windows_to_fill.insert(id);
        let state = TargetState::Failed(format!("{dest} has been removed"));
        let others =
            self.errands.values_mut().filter(|errand| errand.dest == dest && errand.task != Task::Remove);
        others.for_each(|errand| errand.set(id, state.clone()));
        self.send_removal(id, dest);
    }

    pub(super) fn verified(
        &mut self,
        id: NodeId,
        session: SessionId,
        problem: Option<String>,
        was_wanted: bool,
        now: Seconds,
    ) {
        let Some(errand) = self.errands.get_mut(&session) else { return };
        let Some(runner) = errand.runners.get_mut(&id).filter(|runner| !runner.delivers) else { return };
        runner.outcome.problem.clone_from(&problem);
        match (problem, &mut runner.hold) {
            (None, _) => errand.set(id, TargetState::Delivered),
            (Some(_), Some(hold)) if errand.task == (Task::Verify { repairs: true }) => {
                // What now lies in the place of a delivered file is an edit of it.
                (hold.force, runner.delivers) = (hold.force || was_wanted, true);
                self.instruct(session, id, now);
            }
            (Some(problem), _) => errand.set(id, TargetState::Failed(problem)),
        }
    }

    pub(super) fn tell_errands(&mut self, id: NodeId, happening: &Happening, now: Seconds) {
        for errand in self.errands.values_mut() {
            let Some(runner) = errand.runners.get_mut(&id) else { continue };
            let awaited = runner
                .hold
                .as_ref()
                .filter(|_| runner.delivers)
                .and_then(|hold| Some((hold.spec.broadcast, hold.version?.serial)));
            let state = match (happening, awaited) {
                (&Happening::Delivered { broadcast, serial }, Some(own))
                    if broadcast == own.0 && serial >= own.1 =>
                {
                    TargetState::Delivered
                }
                (Happening::Settled(broadcast, state), Some(own)) if *broadcast == own.0 => state.clone(),
                (Happening::Stored(broadcast, summary), Some(own)) if *broadcast == own.0 => {
                    runner.outcome.fetched_bytes = summary.fetched_bytes;
                    continue;
                }
                (Happening::Removed(dest, result), _) if *dest == errand.dest && runner.hold.is_none() => {
                    runner.outcome.problem =
                        (*result == Ok(true)).then(|| "what strew did not deliver stays at the dest".into());
                    result.clone().map_or_else(TargetState::Failed, |_| TargetState::Delivered)
                }
                (Happening::Left, _) => {
                    runner.away_since = now;
                    TargetState::Away
                }
                _ => continue,
            };
            errand.set(id, state);
        }
    }

    /// Gives up on nodes that are connected and get nowhere. The change itself stands, so they go on if they can.
    pub(super) fn watch_errands(&mut self, elapsed: Seconds, now: Seconds) {
        let mut errands = std::mem::take(&mut self.errands);
        for (&session, errand) in &mut errands {
            let timeout = self.stall_timeout(session);
            // An `rm` names no content, so the dest's last version stands for what there is to remove.
            let last = self.versions.of(&errand.dest).iter().rev().find_map(ChangeRecord::hold);
            let mut failures = Vec::new();
            for (&id, runner) in &mut errand.runners {
                let node = self.nodes.get(id).filter(|_| runner.outcome.state == TargetState::Fetching);
                let activity = node.map(|node| match &runner.hold {
                    Some(hold) if node.work.contains(&Work::Checking(hold.spec.broadcast)) => {
                        Activity::Checking
                    }
                    None if node.work.contains(&Work::Removing(errand.dest.clone())) => Activity::Removing,
                    _ => Activity::Stalled,
                });
                runner.watch.advance(activity, elapsed);
                errand.has_news |= activity.is_some();
                let Some(timeout) = timeout.filter(|_| activity.is_some()) else { continue };
                let failure = match self.broadcast_of(id, runner) {
                    Some(broadcast) => self.member_failure(broadcast, id, timeout, now),
                    None => self.stall_failure(
                        &runner.watch,
                        id,
                        runner.hold.as_ref().or(last.as_ref()),
                        timeout,
                        now,
                    ),
                };
                failures.extend(failure.map(|why| (id, why)));
            }
            failures.into_iter().for_each(|(id, why)| errand.set(id, TargetState::Failed(why)));
        }
        self.errands = errands;
    }

    /// The broadcast in which the runner fetches what it is to deliver.
    fn broadcast_of(&self, id: NodeId, runner: &Runner) -> Option<&Broadcast> {
        let hold = runner.hold.as_ref().filter(|_| runner.delivers)?;
        self.broadcasts.get(&hold.spec.broadcast).filter(|broadcast| broadcast.members.contains_key(&id))
    }

    /// Gives up on nodes that stay away.
    pub(super) fn review_errands(&mut self, now: Seconds) {
        let is_overdue = |runner: &Runner| {
            runner.outcome.state == TargetState::Away && runner.away_since + TARGET_GRACE <= now
        };
        for errand in self.errands.values_mut() {
            let overdue = errand.runners.iter().filter(|(_, runner)| is_overdue(runner));
            for id in Vec::from_iter(overdue.map(|(&id, _)| id)) {
                errand.set(id, TargetState::Down);
            }
        }
    }

    /// The end is told at once, and other news only when it `is_due`.
    pub(super) fn report_errands(&mut self, is_due: bool) {
        let mut errands = std::mem::take(&mut self.errands);
        errands.retain(|&session, errand| {
            if errand.unsettled == 0 || is_due && std::mem::take(&mut errand.has_news) {
                let shown = |(&id, runner): (&NodeId, &Runner)| {
                    let watch =
                        self.broadcast_of(id, runner).map_or(&runner.watch, |b| &b.members[&id].watch);
                    let state = watch.shown(&runner.outcome.state);
                    (runner.name.clone(), Outcome { state, ..runner.outcome.clone() })
                };
                let mut outcomes: Vec<_> = errand.runners.iter().map(shown).collect();
                outcomes.sort_by(|a, b| a.0.cmp(&b.0));
                self.out.send(session, Order::Outcomes(outcomes));
            }
            errand.unsettled > 0
        });
        self.errands = errands;
    }
}
