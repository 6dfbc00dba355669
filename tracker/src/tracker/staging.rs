//! `switch --together`: each node first gets an intact copy beside its dest, and only then is the change recorded.

use std::collections::BTreeSet;

use strew_protocol::{
    Invalid, Seconds,
    control::{Hold, Order, TargetState},
    features::Feature,
    history::Verdict,
    name::Name,
    spec::{BroadcastId, NodeId},
};

use super::{
    Tracker,
    errands::{Happening, Plan},
};
use crate::{outbox::SessionId, versions::ChangeRecord, watch::Watch};

pub(super) struct Staging {
    /// They have had their serials since the command began, so a change that began later still wins.
    unsaved: Vec<(ChangeRecord, Vec<NodeId>)>,
    awaited: BTreeSet<NodeId>,
    /// The first node that cannot take part, and why.
    setback: Option<String>,
}

impl Staging {
    pub fn is_ready(&self, id: NodeId) -> bool {
        !self.awaited.contains(&id)
    }

    /// Here `Delivered` means that the node is ready.
    pub fn handle_state(&mut self, id: NodeId, name: &Name, state: TargetState) {
        let why = match state {
            TargetState::Fetching | TargetState::Waiting(_) => return,
            TargetState::Delivered => {
                self.awaited.remove(&id);
                return;
            }
            TargetState::Failed(why) => why,
            TargetState::Replaced(by) => format!("{by} has overtaken this change"),
            TargetState::Away | TargetState::Down => "the node is down".into(),
        };
        self.setback.get_or_insert(refusal(name, &why));
    }
}

fn refusal(name: &Name, why: &str) -> String {
    format!("--together needs every target, so nothing has changed; {name}: {why}")
}

impl Tracker {
    pub(super) fn prepare_staging(&self, plan: &Plan) -> Result<Staging, Invalid> {
        let name_of = |id| self.nodes.get(id).expect("it is a target").name();
        if let Some((id, why)) = plan.failures.first() {
            return Err(Invalid(refusal(name_of(*id), why)));
        }
        let awaited = BTreeSet::from_iter(plan.steps.iter().flat_map(|(_, nodes)| nodes).copied());
        self.check_all_alive(&Vec::from_iter(awaited.iter().map(|&id| (id, name_of(id).clone()))))?;
        Ok(Staging { unsaved: plan.steps.clone(), awaited, setback: None })
    }

    pub(super) fn order_staging(&mut self, session: SessionId, hold: Hold, id: NodeId, now: Seconds) {
        let broadcast = hold.spec.broadcast;
        // An order without a version would take the place of the one that it has.
        if self.broadcasts.get(&broadcast).is_some_and(|running| running.is_delivering(id)) {
            return;
        }
        if !self.node_has(id, Feature::Operating)
            && self.nodes.get(id).is_some_and(|node| node.holds(broadcast))
        {
            if let Some(staging) = self.errands.get_mut(&session).and_then(|errand| errand.staging.as_mut()) {
                staging.awaited.remove(&id);
            }
            return;
        }
        self.enlist(&hold, id, false, now);
        self.out.send(self.nodes.session(id), Order::Stage(Hold { version: None, ..hold }.into()));
    }

    pub(super) fn staged(&mut self, id: NodeId, broadcast: BroadcastId, now: Seconds) {
        if self.is_only_fetching(id, broadcast) {
            self.with(broadcast, |broadcast| broadcast.set_state(id, TargetState::Delivered, now));
        }
        self.tell_errands(id, &Happening::Staged(broadcast), now);
    }

    /// Whether the node is at work in the broadcast, with no order to deliver it.
    fn is_only_fetching(&self, id: NodeId, broadcast: BroadcastId) -> bool {
        let member = self.broadcasts.get(&broadcast).and_then(|running| running.members.get(&id));
        member.is_some_and(|member| !member.delivers && !member.target.state.is_settled())
    }

    pub(super) fn advance_stagings(&mut self, now: Seconds) {
        let decided = self.errands.iter().filter_map(|(&session, errand)| {
            let staging = errand.staging.as_ref()?;
            (staging.setback.is_some() || staging.awaited.is_empty())
                .then(|| (session, staging.setback.clone()))
        });
        for (session, setback) in Vec::from_iter(decided) {
            match setback.or_else(|| self.late_setback(session)) {
                Some(why) => {
                    self.call_off_staging(session, why.clone(), now);
                    self.out.send(session, Order::Refused(why));
                }
                None => self.end_staging(session, now),
            }
        }
    }

    /// What may have happened to a node, or to the dest, while it waited for the others.
    fn late_setback(&self, session: SessionId) -> Option<String> {
        let errand = &self.errands[&session];
        for (&id, runner) in &errand.runners {
            let broadcast = runner.hold.as_ref().expect("a switch has content").spec.broadcast;
            if self.has_later_change(id, &errand.dest, runner.serial) {
                return Some(refusal(&runner.name, "a later change has overtaken this one"));
            }
            if !self.nodes.get(id).is_some_and(|node| node.holds(broadcast)) {
                return Some(refusal(&runner.name, "it has lost its copy again"));
            }
        }
        self.check_nesting(&errand.dest).err().map(|Invalid(why)| why)
    }

    fn end_staging(&mut self, session: SessionId, now: Seconds) {
        let errand = self.errands.get_mut(&session).expect("it is staging");
        let Staging { unsaved, .. } = errand.staging.take().expect("it is staging");
        for (record, nodes) in unsaved {
            let record = self.versions.add(record, &mut self.out);
            for id in nodes {
                let runner = errand.runners.get_mut(&id).expect("each node of a plan has a runner");
                runner.serial = record.serial;
                runner.hold = record.hold();
                runner.watch = Watch::default();
            }
        }
        for id in Vec::from_iter(errand.runners.keys().copied()) {
            self.instruct(session, id, now);
        }
    }

    /// Ends the errand, and has the nodes drop what they have fetched for it.
    pub(super) fn call_off_staging(&mut self, session: SessionId, why: String, now: Seconds) {
        let errand = self.errands.remove(&session).expect("it is staging");
        self.history.end(errand.entry.expect("a switch has an entry"), (Verdict::Failed, why), &mut self.out);
        for (id, runner) in errand.runners {
            let broadcast = runner.hold.expect("a switch has content").spec.broadcast;
            if self.is_only_fetching(id, broadcast) {
                self.dismiss(broadcast, id, TargetState::Down, now);
            }
            if !self.broadcasts.get(&broadcast).is_some_and(|running| running.is_delivering(id)) {
                self.order_abandon(id, broadcast);
            }
        }
    }
}
