//! `cancel`, `limit`, `forget` and `key revoke`: what operators do between sends.

use std::collections::BTreeSet;

use strew_protocol::{
    Invalid, Seconds,
    control::{CancelledSend, NewRate, NodeRates, Order, RateChange, TargetState},
    dest::Dest,
    features::Feature,
    history::{Command, Event, Verdict},
    invalid,
    keys::{Actor, KeyId},
    name,
    selector::Selector,
    spec::{BroadcastId, NodeId},
    units,
};

use super::{Tracker, errands::Happening};
use crate::{
    Action,
    outbox::{Record, SessionId},
    views::Interruption,
};

impl Tracker {
    pub(super) fn cancel(
        &mut self,
        session: SessionId,
        actor: &Actor,
        dest: Dest,
        now: Seconds,
    ) -> Result<(), Invalid> {
        actor.check_reach(&dest)?;
        let under_way = self.broadcasts.of(&dest).filter(|broadcast| broadcast.is_send_under_way());
        let sends = Vec::from_iter(under_way.map(|broadcast| broadcast.hold.spec.broadcast));
        if sends.is_empty() {
            invalid!("no send to {dest} is under way; `strew status` lists those that are");
        }
        // Only the nodes can say whether they have such a version already.
        if now < self.recovered_at && sends.iter().any(|&send| self.versions.get(send).is_some()) {
            self.out.send(session, Order::NotYet);
            return Ok(());
        }
        let by = format!("by {}", actor.author);
        let cancelled = Vec::from_iter(sends.into_iter().map(|send| self.cancel_send(send, &by, now)));
        let result = (Verdict::Done, format!("it has ended {}", units::count(cancelled.len(), "send")));
        self.record(&actor.author, Event { dest: Some(dest), ..Event::new(Command::Cancel) }, result, now);
        self.out.send(session, Order::CancelledSends(cancelled));
        Ok(())
    }

    /// A version that has been numbered stays on the nodes that have it at the dest, and goes to no others.
    fn cancel_send(&mut self, id: BroadcastId, by: &str, now: Seconds) -> CancelledSend {
        let broadcast = self.broadcasts.get(&id).expect("it is under way");
        let dest = broadcast.hold.dest.clone();
        let origin = broadcast.sender.as_ref().and_then(|sender| sender.session);
        let fetching =
            Vec::from_iter(broadcast.members.keys().copied().filter(|&node| broadcast.is_delivering(node)));
        let version = broadcast.hold.version;
        let holders = self.nodes.named().filter(|(_, node)| node.has_at_dest(id));
        let delivered = Vec::from_iter(holders.map(|(_, node)| node.name().clone()));
        let remark = match version {
            Some(version) if !delivered.is_empty() => {
                format!("{by}; version {} stays on {}", version.number, name::fold(&delivered))
            }
            _ => format!("{by}; nothing has changed"),
        };
        self.out.send(origin, Order::Cancelled(format!("the send to {dest} was cancelled {remark}")));
        self.interrupt(id, Interruption::Cancelled(remark.clone()));
        self.history.end_send(id, (Verdict::Cancelled, remark), &mut self.out);
        self.unregister(id, now);
        if let Some(version) = version {
            self.versions.cancel(&dest, version.serial, &mut self.out);
            for node in fetching {
                self.stop_delivery(node, id, &dest, &format!("cancelled {by}"), now);
            }
            // Those that had skipped an earlier change for this one now follow that again.
            for node in Vec::from_iter(self.nodes.named().map(|(node, _)| node)) {
                self.catch_up_with_removal(node, &dest);
                self.retry_if_missing(node, dest.clone(), now);
            }
        }
        CancelledSend { version: version.map(|version| version.number), delivered }
    }

    fn stop_delivery(&mut self, id: NodeId, broadcast: BroadcastId, dest: &Dest, why: &str, now: Seconds) {
        let meant = self.nodes.get(id).and_then(|node| self.versions.meant(dest, node));
        // A later `switch` has asked for the same content.
        if meant.is_some_and(|meant| meant.broadcast() == Some(broadcast)) {
            return;
        }
        let state = TargetState::Failed(why.into());
        self.order_abandon(id, broadcast);
        self.tell_errands(id, &Happening::Settled(broadcast, state.clone()), now);
        self.dismiss(broadcast, id, state, now);
        self.windows_to_fill.insert(id);
    }

    pub(super) fn limit(
        &mut self,
        session: SessionId,
        actor: &Actor,
        selector: Selector,
        change: RateChange,
        now: Seconds,
    ) -> Result<(), Invalid> {
        let Some(selected) = self.selected(session, &selector, now)? else { return Ok(()) };
        let is_change = change != RateChange::default();
        if is_change {
            self.rate_rules.add(selector.clone(), change, &mut self.out)?;
            for &id in &selected {
                self.order_rates(id);
            }
        }
        let nodes = Vec::from_iter(selected.iter().map(|&id| self.node_rates(id)));
        if is_change {
            let event = Event {
                subject: Some(as_flags(change)),
                selector: Some(selector.to_string()),
                ..Event::new(Command::Limit)
            };
            let result = super::result_of(nodes.iter().map(|node| (&node.name, node.problem.is_none())));
            self.record(&actor.author, event, result, now);
        }
        self.out.send(session, Order::NodeRates(nodes));
        Ok(())
    }

    fn node_rates(&self, id: NodeId) -> NodeRates {
        let node = self.nodes.get(id).expect("it has been selected");
        let problem = match node.session {
            None => Some("the node is down, and will follow when it connects"),
            Some(_) if !self.node_has(id, Feature::Operating) => {
                Some("its strew knows no `limit`; upgrade it")
            }
            Some(_) => None,
        };
        let rates = self.rate_rules.rates_of(&node.record.profile);
        NodeRates { name: node.name().clone(), rates, problem: problem.map(String::from) }
    }

    /// Also if there is no limit, since the node may still have one from before it joined.
    pub(super) fn order_rates(&mut self, id: NodeId) {
        if let Some(node) = self.nodes.get(id).filter(|node| !node.temporary) {
            self.out.send(node.session, Order::SetRates(self.rate_rules.rates_of(&node.record.profile)));
        }
    }

    pub(super) fn forget_nodes(
        &mut self,
        session: SessionId,
        actor: &Actor,
        selector: Selector,
        now: Seconds,
    ) -> Result<(), Invalid> {
        let Some(selected) = self.selected(session, &selector, now)? else { return Ok(()) };
        let (dead, alive): (BTreeSet<_>, BTreeSet<_>) =
            selected.into_iter().partition(|&id| self.nodes.session(id).is_none());
        let names = |ids: &BTreeSet<NodeId>| {
            let nodes = self.nodes.named().filter(|(id, _)| ids.contains(id));
            Vec::from_iter(nodes.map(|(_, node)| node.name().clone()))
        };
        let forgotten = names(&dead);
        // Labels and `all` stand for the dead among their nodes.
        let alive = if selector.names.is_empty() { Vec::new() } else { names(&alive) };
        if !forgotten.is_empty() {
            self.nodes.forget(|id, _| dead.contains(&id), &mut self.out);
            self.forgetting.review_held();
            self.out.0.extend(forgotten.iter().cloned().map(Action::Forgotten));
            let verdict = Verdict::of(forgotten.len(), forgotten.len() + alive.len());
            let event = Event { selector: Some(selector.to_string()), ..Event::new(Command::Forget) };
            self.record(
                &actor.author,
                event,
                (verdict, format!("it has dropped {}", name::fold(&forgotten))),
                now,
            );
        }
        self.out.send(session, Order::Forgotten { forgotten, alive });
        Ok(())
    }

    pub(super) fn revoke(&mut self, session: SessionId, actor: &Actor, key: KeyId, now: Seconds) {
        self.out.save(Record::Revoked(key));
        let event = Event { subject: Some(key.to_string()), ..Event::new(Command::Revoke) };
        self.record(&actor.author, event, (Verdict::Done, String::new()), now);
        self.out.send(session, Order::Done);
    }

    /// As [`Self::targets`], but all of them may be dead.
    fn selected(
        &mut self,
        session: SessionId,
        selector: &Selector,
        now: Seconds,
    ) -> Result<Option<Vec<NodeId>>, Invalid> {
        let selected = self.nodes.select_any(selector);
        let are_alive =
            selected.as_ref().is_ok_and(|nodes| nodes.iter().all(|(_, node)| node.session.is_some()));
        if now < self.recovered_at && !are_alive {
            self.out.send(session, Order::NotYet);
            return Ok(None);
        }
        Ok(Some(selected?.into_iter().map(|(id, _)| id).collect()))
    }
}

fn as_flags(RateChange { upload, download }: RateChange) -> String {
    let flag = |(name, new): (&str, Option<NewRate>)| {
        let NewRate(rate) = new?;
        Some(format!("{name} {}", rate.map_or("none".into(), |rate| units::rate(rate, 1.0))))
    };
    Vec::from_iter([("--max-upload", upload), ("--max-download", download)].into_iter().filter_map(flag))
        .join(" ")
}
