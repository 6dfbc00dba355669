//! `switch`, `rm` and `verify`: orders to many nodes, followed until each has answered.
//!
//! The change behind an errand is durable. The errand is not: its command ends with the tracker, since to ask
//! again would make a new change, and undo those that came in between.

use std::collections::{BTreeMap, BTreeSet};

use strew_protocol::{
    Invalid, Seconds,
    control::{Activity, Change, Hold, Order, Outcome, Summary, TargetState, Task, Work},
    dest::Dest,
    features::Feature,
    history::{Command, Event, Verdict},
    invalid,
    keys::Actor,
    name::Name,
    spec::{BroadcastId, NodeId},
};

use super::{Tracker, availability::NO_INTACT_COPY, sends::check_change, staging::Staging};
use crate::{
    broadcast::{Broadcast, TARGET_GRACE},
    membership::Node,
    outbox::SessionId,
    versions::ChangeRecord,
    watch::Watch,
};

pub struct Errand {
    pub dest: Dest,
    kind: Kind,
    pub(super) runners: BTreeMap<NodeId, Runner>,
    unsettled: usize,
    has_news: bool,
    /// Its number in the history. A `verify` has none.
    pub(super) entry: Option<u64>,
    /// Of a `switch --together`, until every node is ready.
    pub(super) staging: Option<Staging>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Switch(u64),
    SwitchBack,
    Remove,
    Verify { repairs: bool },
}

pub(super) struct Runner {
    pub name: Name,
    pub serial: u64,
    /// What it should hold, unless the errand is an `rm`.
    pub hold: Option<Hold>,
    /// It has been ordered to deliver, and not only to check.
    delivers: bool,
    pub outcome: Outcome,
    away_since: Seconds,
    /// For as long as it fetches nothing. Then its broadcast watches it.
    pub watch: Watch,
}

/// The changes that a `switch` or an `rm` comes to.
#[derive(Default)]
pub(super) struct Plan {
    /// In the order in which they take effect, each with the targets that follow it.
    pub steps: Vec<(ChangeRecord, Vec<NodeId>)>,
    /// The targets for which there is none, and why.
    pub failures: Vec<(NodeId, String)>,
}

/// What has happened to a node.
pub enum Happening {
    Delivered {
        broadcast: BroadcastId,
        serial: u64,
    },
    Stored(BroadcastId, Summary),
    Staged(BroadcastId),
    /// It will not deliver that content, and the state says why.
    Settled(BroadcastId, TargetState),
    Removed(Dest, Result<bool, String>),
    Left,
}

impl From<Task> for Kind {
    fn from(task: Task) -> Self {
        match task {
            Task::Switch { number } => Self::Switch(number),
            Task::Remove => Self::Remove,
            Task::Verify { repairs } => Self::Verify { repairs },
        }
    }
}

impl Runner {
    fn new(node: &Node, record: Option<&ChangeRecord>, delivers: bool, now: Seconds) -> Self {
        let state = if node.session.is_some() { TargetState::Fetching } else { TargetState::Down };
        let version = record.and_then(ChangeRecord::version).map(|version| version.number);
        Self {
            name: node.name().clone(),
            serial: record.map_or(0, |record| record.serial),
            hold: record.and_then(ChangeRecord::hold),
            delivers,
            outcome: Outcome { state, version, problem: None, fetched_bytes: 0 },
            away_since: now,
            watch: Watch::default(),
        }
    }
}

impl Errand {
    fn set(&mut self, node: NodeId, state: TargetState) {
        let Some(runner) = self.runners.get_mut(&node).filter(|runner| !runner.outcome.state.is_settled())
        else {
            return;
        };
        if let Some(staging) = &mut self.staging {
            return staging.handle_state(node, &runner.name, state);
        }
        self.unsettled -= usize::from(state.is_settled());
        runner.outcome.state = state;
        self.has_news = true;
    }
}

impl Tracker {
    pub(super) fn start_errand(
        &mut self,
        session: SessionId,
        actor: &Actor,
        change: Change,
        kind: Kind,
        now: Seconds,
    ) -> Result<(), Invalid> {
        let dest = change.dest.clone();
        check_change(actor, &change)?;
        if self.errands.contains_key(&session) {
            invalid!("this connection has a change under way already");
        }
        if let Err(unknown) = self.check_known(&dest, kind) {
            // After a restore, the nodes that have the dest may have yet to join.
            if now < self.recovered_at && self.versions.restore_serial > 0 {
                self.out.send(session, Order::NotYet);
                return Ok(());
            }
            return Err(unknown);
        }
        let Some(targets) = self.targets(session, &change.selector, now)? else { return Ok(()) };
        let plan = match kind {
            Kind::Verify { .. } => return self.start_verifying(session, dest, kind, &targets, now),
            Kind::Remove => Some(self.plan_for_all(&change, None, &targets, now)),
            Kind::Switch(number) => self.plan_switch(&change, number, &targets, now)?,
            Kind::SwitchBack => self.plan_switch_back(&change, &targets, now)?,
        };
        let Some(mut plan) = plan else {
            self.out.send(session, Order::NotYet);
            return Ok(());
        };
        let staging = match change.together && kind != Kind::Remove {
            true => Some(self.prepare_staging(&plan)?),
            false => None,
        };
        if staging.is_none() {
            for (record, _) in &mut plan.steps {
                *record = self.versions.add(record.clone(), &mut self.out);
            }
            self.consider_forgetting(&dest);
        }
        let runners = self.runners_of(&plan, now);
        let command = if kind == Kind::Remove { Command::Remove } else { Command::Switch };
        let numbers = BTreeSet::from_iter(runners.values().filter_map(|runner| runner.outcome.version));
        let event = Event {
            subject: (kind == Kind::SwitchBack).then(|| "previous".into()),
            version: numbers.first().copied().filter(|_| numbers.len() == 1),
            ..self.event_of(session, command, &change)
        };
        let entry = Some(self.history.begin(&actor.author, event, None, now, &mut self.out));
        self.run_errand(
            session,
            Errand { dest, kind, runners, unsettled: 0, has_news: true, entry, staging },
            now,
        );
        Ok(())
    }

    fn check_known(&self, dest: &Dest, kind: Kind) -> Result<(), Invalid> {
        // An `rm` may be repeated after its dest has been forgotten, and may overtake the first send.
        let is_removable = || {
            self.versions.is_known(dest)
                || self.broadcasts.of(dest).next().is_some()
                || self.is_on_some_node(dest)
                || self.may_be_on_silent_node()
        };
        match self.versions.of(dest) {
            _ if dest.is_hidden() => {}
            [_, ..] => return Ok(()),
            [] if kind == Kind::Remove && is_removable() => return Ok(()),
            [] if self.is_on_some_node(dest) => {
                invalid!(
                    "{dest} is on some nodes, but not on the tracker's records; send it again, or remove it"
                )
            }
            [] => {}
        }
        invalid!("nothing has been sent to {dest}; `strew ls` lists the dests")
    }

    fn runners_of(&self, plan: &Plan, now: Seconds) -> BTreeMap<NodeId, Runner> {
        let node = |id| self.nodes.get(id).expect("it is a target");
        let mut runners = BTreeMap::new();
        for (record, ids) in &plan.steps {
            runners.extend(ids.iter().map(|&id| (id, Runner::new(node(id), Some(record), true, now))));
        }
        for (id, why) in &plan.failures {
            let mut runner = Runner::new(node(*id), None, true, now);
            runner.outcome.state = TargetState::Failed(why.clone());
            runners.insert(*id, runner);
        }
        runners
    }

    fn start_verifying(
        &mut self,
        session: SessionId,
        dest: Dest,
        kind: Kind,
        targets: &[(NodeId, Name)],
        now: Seconds,
    ) -> Result<(), Invalid> {
        let runner = |&(id, _): &(NodeId, Name)| {
            let node = self.nodes.get(id)?;
            let meant = self.versions.meant(&dest, node).filter(|record| record.content.is_some())?;
            Some((id, Runner::new(node, Some(meant), false, now)))
        };
        let runners = BTreeMap::from_iter(targets.iter().filter_map(runner));
        if runners.is_empty() {
            return Err(meant_for_none(&dest));
        }
        let errand = Errand { dest, kind, runners, unsettled: 0, has_news: true, entry: None, staging: None };
        self.run_errand(session, errand, now);
        Ok(())
    }

    fn run_errand(&mut self, session: SessionId, mut errand: Errand, now: Seconds) {
        let open = errand.runners.iter().filter(|(_, runner)| !runner.outcome.state.is_settled());
        let open = Vec::from_iter(open.map(|(&id, _)| id));
        errand.unsettled = open.len();
        self.errands.insert(session, errand);
        for id in open {
            self.instruct(session, id, now);
        }
    }

    /// Its command has left.
    pub(super) fn drop_errand(&mut self, session: SessionId, now: Seconds) {
        if self.errands.get(&session).is_some_and(|errand| errand.staging.is_some()) {
            self.call_off_staging(session, "its command has left, so nothing has changed".into(), now);
        } else if let Some(Errand { entry: Some(entry), .. }) = self.errands.remove(&session) {
            let result = (Verdict::Unknown, "its command has left, and the nodes go on".into());
            self.history.end(entry, result, &mut self.out);
        }
    }

    pub(super) fn instruct(&mut self, session: SessionId, id: NodeId, now: Seconds) {
        let Some(errand) = self.errands.get(&session) else { return };
        let Some(runner) = errand.runners.get(&id).filter(|runner| !runner.outcome.state.is_settled()) else {
            return;
        };
        let (dest, repairs) = (errand.dest.clone(), errand.kind == Kind::Verify { repairs: true });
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
            (Some(hold), true) if errand.staging.is_some() => self.order_staging(session, hold, id, now),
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
            let state = if is_at_work { self.ended_by_removal(id, broadcast) } else { TargetState::Down };
            self.with(broadcast, |broadcast| broadcast.drop_node(id, state, now));
        }
        self.windows_to_fill.insert(id);
        let state = TargetState::Failed(format!("{dest} has been removed"));
        let others =
            self.errands.values_mut().filter(|errand| errand.dest == dest && errand.kind != Kind::Remove);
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
        if let (Some(node), Some(Hold { spec, .. })) = (self.nodes.get_mut(id), &runner.hold)
            && node.has_at_dest(spec.broadcast)
        {
            match &problem {
                Some(problem) => node.note_fault(spec.broadcast, now).finding = Some(problem.clone()),
                None => {
                    node.faults.remove(&spec.broadcast);
                }
            }
        }
        match (problem, &mut runner.hold) {
            (None, _) => errand.set(id, TargetState::Delivered),
            (Some(_), Some(hold)) if errand.kind == (Kind::Verify { repairs: true }) => {
                // What now lies in the place of a delivered file is an edit of it.
                (hold.force, runner.delivers) = (hold.force || was_wanted, true);
                self.instruct(session, id, now);
            }
            (Some(problem), _) => errand.set(id, TargetState::Failed(problem)),
        }
    }

    pub(super) fn tell_errands(&mut self, id: NodeId, happening: &Happening, now: Seconds) {
        let knows_staging = self.node_has(id, Feature::Operating);
        for errand in self.errands.values_mut() {
            let Some(runner) = errand.runners.get_mut(&id) else { continue };
            let awaited = runner
                .hold
                .as_ref()
                .filter(|_| runner.delivers)
                .and_then(|hold| Some((hold.spec.broadcast, hold.version?.serial)));
            let state = match (happening, awaited) {
                (&Happening::Delivered { broadcast, serial }, Some(own))
                    if broadcast == own.0 && (serial >= own.1 || errand.staging.is_some()) =>
                {
                    TargetState::Delivered
                }
                (Happening::Settled(broadcast, state), Some(own)) if *broadcast == own.0 => state.clone(),
                (Happening::Stored(broadcast, summary), Some(own)) if *broadcast == own.0 => {
                    runner.outcome.fetched_bytes = summary.fetched_bytes;
                    // A node that knows no staging says no more than this.
                    if errand.staging.is_none() || knows_staging {
                        continue;
                    }
                    TargetState::Delivered
                }
                (Happening::Staged(broadcast), Some(own))
                    if *broadcast == own.0 && errand.staging.is_some() =>
                {
                    TargetState::Delivered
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
                let is_ready = errand.staging.as_ref().is_some_and(|staging| staging.is_ready(id));
                let node =
                    self.nodes.get(id).filter(|_| runner.outcome.state == TargetState::Fetching && !is_ready);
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
            if let (0, Some(entry)) = (errand.unsettled, errand.entry) {
                let nodes =
                    errand.runners.values().map(|runner| (&runner.name, runner.outcome.state.is_done()));
                self.history.end(entry, super::result_of(nodes), &mut self.out);
            }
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

pub(super) fn meant_for_none(dest: &Dest) -> Invalid {
    Invalid(format!("none of the selected nodes is meant to hold {dest}; `strew ls {dest}` shows who is"))
}
