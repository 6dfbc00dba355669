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

/// A node that stays starved says so again within this time.
const STARVED_FOR: Seconds = 5.0;

pub struct Errand {
    dest: Dest,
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
    starved_at: Seconds,
}

/// What has happened to a node.
pub enum Happening {
    Delivered { broadcast: BroadcastId, serial: u64 },
    Stored(BroadcastId, Summary),
    Failed(BroadcastId, String),
    Starved(BroadcastId),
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
        if self.versions.of(&dest).is_empty() || dest.is_hidden() {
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
                        starved_at: Seconds::MIN,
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

    fn instruct(&mut self, session: SessionId, id: NodeId, now: Seconds) {
        let Some(errand) = self.errands.get_mut(&session) else { return };
        let Some(runner) = errand.runners.get(&id).filter(|runner| !runner.outcome.state.is_settled()) else {
            return;
        };
        let meant = self.nodes.get(id).and_then(|node| self.versions.meant(&errand.dest, node));
        let (dest, repairs) = (errand.dest.clone(), errand.task == Task::Verify { repairs: true });
        match (runner.hold.clone(), runner.delivers) {
            _ if meant.is_some_and(|meant| meant.serial > runner.serial) => {
                errand.set(id, TargetState::Failed("a later change has overtaken this one".into()))
            }
            (None, _) => self.order_removal(id, dest, now),
            (Some(hold), true) => self.enlist(hold, id, true, now),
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
        let state = TargetState::Failed(format!("{dest} has been removed"));
        for broadcast in
            self.broadcasts.values_mut().filter(|b| b.hold.dest == dest && b.hold.version.is_some())
        {
            broadcast.drop_node(id, state.clone(), now);
        }
        let others =
            self.errands.values_mut().filter(|errand| errand.dest == dest && errand.task != Task::Remove);
        others.for_each(|errand| errand.set(id, state.clone()));
        self.out.send(self.nodes.session(id), Order::Remove(dest));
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
                (Happening::Starved(broadcast), Some(own)) if *broadcast == own.0 => {
                    runner.starved_at = now;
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

    /// Gives up on nodes that stay away, or have nobody to fetch from.
    pub(super) fn review_errands(&mut self, now: Seconds) {
        for errand in self.errands.values_mut() {
            let (mut ends, mut stuck) = (Vec::new(), BTreeMap::<_, (bool, Vec<_>)>::new());
            for (&id, runner) in &errand.runners {
                match (&runner.outcome.state, &runner.hold) {
                    (TargetState::Away, _) if runner.away_since + TARGET_GRACE <= now => {
                        ends.push((id, TargetState::Down))
                    }
                    (TargetState::Fetching, Some(hold)) => {
                        let (has_hope, nodes) = stuck.entry(hold.spec.broadcast).or_default();
                        *has_hope |= runner.starved_at + STARVED_FOR < now;
                        nodes.push(id);
                    }
                    _ => {}
                }
            }
            // Damaged copies may still add up to a whole one, until all of their nodes are starved.
            stuck.retain(|&broadcast, (has_hope, _)| {
                !*has_hope && self.nodes.live_holders(broadcast).next().is_none()
            });
            let hopeless = TargetState::Failed("no live node holds an intact copy; send it again".into());
            ends.extend(stuck.into_values().flat_map(|(_, nodes)| nodes).map(|id| (id, hopeless.clone())));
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
