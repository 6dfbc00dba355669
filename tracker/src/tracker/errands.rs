//! `switch`, `rm` and `verify`: orders to many nodes, followed until each has answered.
//!
//! The change behind an errand is durable. The errand is not: its command asks again.

use std::collections::BTreeMap;

use strew_protocol::{
    Invalid, Seconds,
    control::{Change, Hold, Order, Outcome, Summary, TargetState, Task},
    dest::Dest,
    invalid,
    name::Name,
    spec::{BroadcastId, NodeId},
};

use super::Tracker;
use crate::{broadcast::TARGET_GRACE, outbox::SessionId};

pub struct Errand {
    dest: Dest,
    task: Task,
    runners: BTreeMap<NodeId, Runner>,
    unsettled: usize,
    has_news: bool,
}

struct Runner {
    name: Name,
    /// What it should hold, unless the errand is an `rm`.
    hold: Option<Hold>,
    /// It has been ordered to deliver, and not only to check.
    delivers: bool,
    outcome: Outcome,
    away_since: Seconds,
}

/// What has happened to a node.
pub enum Happening {
    Delivered { broadcast: BroadcastId, serial: u64 },
    Stored(BroadcastId, Summary),
    Failed(BroadcastId, String),
    Removed(Dest, Option<String>),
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
        if self.versions.of(&dest).is_empty() {
            invalid!("nothing has been sent to {dest}; `strew ls` lists the dests");
        }
        let Some(targets) = self.targets(session, &change.selector, now)? else { return Ok(()) };
        let common = match task {
            Task::Verify { .. } => None,
            Task::Remove => Some(self.versions.redirect(change, None, now, &mut self.out)),
            Task::Switch { number } => {
                let named = self.versions.of(&dest).iter().filter_map(|record| record.content.clone());
                let Some(content) = named.rev().find(|(_, version)| version.number == number) else {
                    invalid!("{dest} has no version {number}; `strew ls {dest}` lists them");
                };
                if self.nodes.live_holders(content.0.broadcast).next().is_none() {
                    if now < self.recovered_at {
                        self.out.send(session, Order::NotYet);
                        return Ok(());
                    }
                    invalid!(
                        "no live node holds version {number} of {dest}; start one that does, or send it again"
                    );
                }
                self.check_nesting(&dest)?;
                Some(self.versions.redirect(change, Some(content), now, &mut self.out))
            }
        };
        let mut runners = BTreeMap::new();
        for (id, name) in targets {
            let Some(node) = self.nodes.get(id) else { continue };
            let hold =
                common.as_ref().or_else(|| self.versions.meant(&dest, node)).and_then(|record| record.hold());
            let state = if node.session.is_some() { TargetState::Fetching } else { TargetState::Down };
            let version = hold.as_ref().and_then(|hold| hold.version).map(|version| version.number);
            if common.is_some() || hold.is_some() {
                let outcome = Outcome { state, version, problem: None, fetched_bytes: 0 };
                runners
                    .insert(id, Runner { name, hold, delivers: common.is_some(), outcome, away_since: now });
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

    fn instruct(&mut self, session: SessionId, id: NodeId, now: Seconds) {
        let Some(errand) = self.errands.get(&session) else { return };
        let Some(runner) = errand.runners.get(&id) else { return };
        let order = match (runner.hold.clone(), runner.delivers) {
            (None, _) => Order::Remove(errand.dest.clone()),
            (Some(hold), true) => return self.enlist(hold, id, true, now),
            (Some(hold), false) => {
                let repairs = errand.task == Task::Verify { repairs: true };
                Order::Verify { errand: session.0, broadcast: hold.spec.broadcast, repairs }
            }
        };
        self.out.send(self.nodes.session(id), order);
    }

    /// A node that returns in time is checked again. Any change it learns of by catching up.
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
            let Some(errand) = self.errands.get_mut(&session) else { continue };
            let meant = self
                .nodes
                .get(id)
                .and_then(|node| self.versions.meant(&errand.dest, node))
                .and_then(|record| record.hold());
            let own = errand.runners.get(&id).and_then(|runner| runner.hold.as_ref());
            if meant.map(|hold| hold.version) != own.map(|hold| hold.version) {
                errand.set(id, TargetState::Failed("a later change has overtaken this one".into()));
                continue;
            }
            errand.set(id, TargetState::Fetching);
            self.instruct(session, id, now);
        }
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
                (Happening::Failed(broadcast, why), Some(own)) if *broadcast == own.0 => {
                    TargetState::Failed(why.clone())
                }
                (Happening::Stored(broadcast, summary), Some(own)) if *broadcast == own.0 => {
                    runner.outcome.fetched_bytes = summary.fetched_bytes;
                    continue;
                }
                (Happening::Removed(dest, error), _) if *dest == errand.dest && runner.hold.is_none() => {
                    error.clone().map_or(TargetState::Delivered, TargetState::Failed)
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

    /// Gives up on nodes that stay away, or have nobody to fetch from.
    pub(super) fn review_errands(&mut self, now: Seconds) {
        for errand in self.errands.values_mut() {
            let (mut is_held, mut ends) = (BTreeMap::new(), Vec::new());
            for (&id, runner) in &errand.runners {
                let awaited =
                    runner.hold.as_ref().filter(|_| runner.delivers).map(|hold| hold.spec.broadcast);
                let mut has_holder = |broadcast| {
                    *is_held
                        .entry(broadcast)
                        .or_insert_with(|| self.nodes.live_holders(broadcast).next().is_some())
                };
                match runner.outcome.state {
                    TargetState::Away if runner.away_since + TARGET_GRACE <= now => {
                        ends.push((id, TargetState::Down))
                    }
                    TargetState::Fetching if awaited.is_some_and(|broadcast| !has_holder(broadcast)) => {
                        ends.push((
                            id,
                            TargetState::Failed("no live node holds an intact copy; send it again".into()),
                        ));
                    }
                    _ => {}
                }
            }
            ends.into_iter().for_each(|(id, state)| errand.set(id, state));
        }
    }

    /// The end is told at once, and other news only when it `is_due`.
    pub(super) fn report_errands(&mut self, is_due: bool) {
        self.errands.retain(|&session, errand| {
            if errand.unsettled == 0 || is_due && std::mem::take(&mut errand.has_news) {
                let outcomes =
                    errand.runners.values().map(|runner| (runner.name.clone(), runner.outcome.clone()));
                let mut outcomes: Vec<_> = outcomes.collect();
                outcomes.sort_by(|a, b| a.0.cmp(&b.0));
                self.out.send(session, Order::Outcomes(outcomes));
            }
            errand.unsettled > 0
        });
    }
}
