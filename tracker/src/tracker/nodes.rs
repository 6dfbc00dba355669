//! What a node's reports lead to: joining, storing, delivering and dropping.

use std::collections::BTreeSet;

use rand::RngExt;
use strew_protocol::{
    Invalid, Seconds,
    control::{Hold, Holding, Join, Order, Summary, TargetState, Version},
    features::{Feature, Hello},
    spec::{BroadcastId, NodeId, Plan, Strategy},
};

use super::{Party, Tracker, errands::Happening};
use crate::{broadcast::Broadcast, graph::Graph, outbox::SessionId};

impl Tracker {
    pub(super) fn join(&mut self, session: SessionId, join: Join, now: Seconds) -> Result<(), Invalid> {
        self.nodes.check(&join)?;
        let ousted = self.nodes.get(join.key.node()).and_then(|node| node.ousted_by(join.instance));
        self.replace_session(self.nodes.session(join.key.node()), now);
        let holdings = join.holdings.clone();
        join.applied.iter().for_each(|&(_, serial)| self.versions.note_serial(serial));
        let id = self.nodes.join(session, join, ousted, now, &mut self.out);
        self.sessions.insert(session, Party::Node(id));
        let measures = self.client_has(session, Feature::Speeds);
        let unrecorded = holdings.iter().filter_map(|&(broadcast, holding)| match holding {
            Holding::Delivered { serial } if self.dest_of(broadcast).is_none() => Some((serial, broadcast)),
            _ => None,
        });
        let unrecorded = unrecorded.collect();
        let release = self.clients.get(&session).and_then(|client| client.release.clone());
        let node = self.nodes.get_mut(id).expect("the node has just joined");
        node.release = release.or_else(|| Some(Hello::of_version_1().release));
        node.measures = measures;
        node.unrecorded = unrecorded;
        if !node.temporary {
            self.forgetting.handle_join(now);
        }
        self.out.send(session, Order::Joined);
        self.order_rates(id);
        self.compare_with_records(id);

        let missing = self.catch_up_with_removals(id);
        let sends = self.join_sends(id, now);
        let mut wanted = BTreeSet::from_iter(sends.iter().copied());
        for hold in missing {
            wanted.extend(self.queue(id, &hold.dest, now));
        }
        self.windows_to_fill.insert(id);
        for (broadcast, holding) in holdings {
            self.take_up_holding(id, broadcast, holding, wanted.contains(&broadcast), now);
        }
        let node = self.nodes.get(id).expect("the node has just joined");
        let is_damaged =
            |&broadcast: &BroadcastId| !node.holds(broadcast) && self.may_hide_damage(id, broadcast);
        for broadcast in Vec::from_iter(node.applied.keys().copied().filter(is_damaged)) {
            self.handle_new_holder(broadcast, now);
        }
        // It may be the first holder that the tracker hears of.
        for broadcast in sends {
            self.commit(broadcast, now);
        }
        let objects = self.clients.get_mut(&session).map(|client| std::mem::take(&mut client.objects));
        self.take_up_objects(id, objects.unwrap_or_default(), now);
        self.resume_errands(id, now);
        self.answer_watchers();
        Ok(())
    }

    /// `is_wanted` says that the node has been ordered to deliver the content, or will be.
    fn take_up_holding(
        &mut self,
        id: NodeId,
        broadcast: BroadcastId,
        holding: Holding,
        is_wanted: bool,
        now: Seconds,
    ) {
        let hold = self.versions.get(broadcast).and_then(|record| record.hold());
        match (holding, hold) {
            (Holding::Getting, Some(hold)) => self.enlist(&hold, id, false, now),
            (Holding::Stored | Holding::Delivered { .. }, Some(hold)) => {
                // If the node has missed the version's number, nothing else would ever end that copy.
                let is_applied = self.nodes.get(id).is_some_and(|node| node.applied.contains_key(&broadcast));
                let is_in_force =
                    || self.versions.in_force(&hold.dest).any(|record| record.broadcast() == Some(broadcast));
                if !is_applied && !is_wanted && !hold.dest.is_hidden() && !is_in_force() {
                    self.order_abandon(id, broadcast);
                }
                self.place(broadcast, id, now);
                self.handle_new_holder(broadcast, now);
            }
            _ if is_wanted => {}
            _ => self.order_abandon(id, broadcast),
        }
    }

    /// Orders the node to deliver content that a command waits for.
    pub(super) fn order_delivery(&mut self, hold: Hold, id: NodeId, now: Seconds) {
        self.enlist(&hold, id, true, now);
        self.out.send(self.nodes.session(id), Order::Hold(hold.into()));
    }

    /// Makes the node a member of a broadcast, and starts that again if it is over. The caller tells the node.
    pub(super) fn enlist(&mut self, hold: &Hold, id: NodeId, delivers: bool, now: Seconds) {
        let Some(node) = self.nodes.get(id) else { return };
        if !self.broadcasts.contains(hold.spec.broadcast) {
            // The send's own strategy was chosen for one origin, and now there are many holders.
            let max_degree = match hold.spec.plan.strategy {
                Strategy::Swarm => hold.spec.plan.max_degree,
                _ => hold.spec.plan.max_degree.min(Plan::new(Strategy::Swarm, None).max_degree),
            };
            let plan = Plan { strategy: Strategy::Swarm, max_degree, ..hold.spec.plan };
            let mut broadcast = Broadcast::new(hold.clone(), Graph::new(&plan, self.rng.random()), now);
            for (source, node) in self.nodes.live_sources(hold.spec.broadcast) {
                broadcast.place(source, node, now);
            }
            self.broadcasts.insert(broadcast);
        }
        let broadcast = self.broadcasts.get_mut(&hold.spec.broadcast).expect("it runs, or has just started");
        broadcast.enlist(id, node, delivers, now);
    }

    pub(super) fn place(&mut self, broadcast: BroadcastId, id: NodeId, now: Seconds) {
        if let (Some(broadcast), Some(node)) = (self.broadcasts.get_mut(&broadcast), self.nodes.get(id)) {
            broadcast.place(id, node, now);
        }
    }

    /// Ends the node's own fetch. If it has a copy, it stays a source, since it may be the only one.
    pub(super) fn dismiss(&mut self, broadcast: BroadcastId, id: NodeId, state: TargetState, now: Seconds) {
        self.with(broadcast, |broadcast| broadcast.drop_node(id, state, now));
        if self.nodes.get(id).is_some_and(|node| node.is_source(broadcast)) {
            self.place(broadcast, id, now);
        }
    }

    pub(super) fn set_summary(&mut self, id: NodeId, broadcast: BroadcastId, summary: Summary, now: Seconds) {
        if let (Some(broadcast), Some(node)) = (self.broadcasts.get_mut(&broadcast), self.nodes.get_mut(id)) {
            let fetched_before = node.fetched_bytes;
            broadcast.set_summary(id, node, summary, now);
            self.objects.count_peer_bytes(broadcast.hold.spec.broadcast, node.fetched_bytes - fetched_before);
        }
    }

    pub(super) fn stored(&mut self, id: NodeId, broadcast: BroadcastId, summary: Summary, now: Seconds) {
        let is_known = self.broadcasts.contains(broadcast)
            || self.versions.get(broadcast).is_some()
            || self.objects.contains(broadcast);
        let Some(node) = self.nodes.get_mut(id) else { return };
        if !is_known {
            return self.out.send(node.session, Order::Abandon { broadcast });
        }
        if !node.holds(broadcast) {
            node.holdings.insert(broadcast, Holding::Stored);
        }
        node.damaged.remove(&broadcast);
        self.place(broadcast, id, now);
        self.set_summary(id, broadcast, summary, now);
        self.with(broadcast, |broadcast| {
            let Some(member) = broadcast.members.get_mut(&id) else { return };
            member.watch.has_stored = true;
            // Once its `get` has ended, a target shows again how the send has ended there.
            let is_getting = !member.delivers && !member.target.state.is_settled();
            if is_getting || broadcast.hold.dest.is_hidden() {
                broadcast.set_state(id, TargetState::Delivered, now);
            }
        });
        self.tell_errands(id, &Happening::Stored(broadcast, summary), now);
        self.handle_new_holder(broadcast, now);
        self.commit(broadcast, now);
    }

    /// A node may also say this of a change that a later one has overtaken, and one of wire version 1 always does.
    pub(super) fn delivered(&mut self, id: NodeId, broadcast: BroadcastId, serial: u64, now: Seconds) {
        let Some(dest) = self.dest_of(broadcast) else { return };
        let is_in_doubt = !self.node_has(id, Feature::Overtaking)
            && self.nodes.get(id).is_some_and(|node| self.is_ahead(node, serial));
        let Some(node) = self.nodes.get_mut(id) else { return };
        if !node.holds(broadcast) {
            node.holdings.insert(broadcast, Holding::Stored);
            node.damaged.remove(&broadcast);
            self.place(broadcast, id, now);
            self.handle_new_holder(broadcast, now);
        }
        if is_in_doubt {
            let why = "it has versions that are newer than the tracker's records, and cannot say whether one is at \
                       this dest; send again, or upgrade strew there";
            return self.refuse_to_confirm(id, broadcast, why.into(), now);
        }
        let node = self.nodes.get_mut(id).expect("the node has just reported");
        // Only the content of the latest change lies at the dest.
        let mut latest = (serial, broadcast);
        for other in self.versions.of(&dest).iter().filter_map(|record| record.broadcast()) {
            node.applied.remove(&other);
            if let Some(&Holding::Delivered { serial }) = node.holdings.get(&other) {
                if serial >= latest.0 {
                    latest = (serial, other);
                }
                node.holdings.insert(other, Holding::Stored);
            }
        }
        let (latest_serial, at_dest) = latest;
        for (other, version) in Vec::from_iter(node.described_at(&dest)) {
            if version.serial < latest_serial {
                node.holdings.insert(other, Holding::Stored);
            }
        }
        node.delivered_by.insert(at_dest, latest_serial);
        node.faults.remove(&broadcast);
        node.holdings.insert(at_dest, Holding::Delivered { serial: latest_serial });
        node.applied.insert(at_dest, latest_serial);
        node.failures.remove(&broadcast);
        if at_dest != broadcast {
            // The change's own record has its `keep`. Without one, any record of the content has its number.
            let versions =
                self.versions.of(&dest).iter().filter(|record| record.broadcast() == Some(at_dest));
            let version = versions
                .min_by_key(|record| record.serial != latest_serial)
                .and_then(|record| record.version());
            let by = version.expect("the content was found among these records");
            return self.overtaken(id, broadcast, Version { serial: latest_serial, ..by }, now);
        }
        self.with(broadcast, |broadcast| broadcast.set_state(id, TargetState::Delivered, now));
        self.tell_errands(id, &Happening::Delivered { broadcast, serial }, now);
        // A user may have deleted a later version from the dest, so that the node had nothing to compare with.
        self.retry_if_missing(id, dest, now);
    }

    pub(super) fn dropped(
        &mut self,
        id: NodeId,
        broadcast: BroadcastId,
        error: Option<String>,
        now: Seconds,
    ) {
        let Some(node) = self.nodes.get_mut(id) else { return };
        let was_holder = node.holds(broadcast);
        node.damaged.remove(&broadcast);
        node.delivered_by.remove(&broadcast);
        node.faults.remove(&broadcast);
        if let Some((dest, _)) = node.described.remove(&broadcast) {
            self.consider_forgetting(&dest);
        }
        self.lose_copy(id, broadcast, error, now);
        if was_holder && self.may_hide_damage(id, broadcast) {
            self.handle_new_holder(broadcast, now);
        }
        if let Some(dest) = self.dest_of(broadcast) {
            self.consider_forgetting(&dest);
        }
    }

    /// The node has no whole copy. With an error, it has also given up on getting one.
    pub(super) fn lose_copy(
        &mut self,
        id: NodeId,
        broadcast: BroadcastId,
        error: Option<String>,
        now: Seconds,
    ) {
        // Nobody orders an object, so there is nothing to try again.
        let dest = self.dest_of(broadcast).filter(|dest| !dest.is_object());
        let Some(node) = self.nodes.get_mut(id) else { return };
        let was_at_dest = matches!(node.holdings.remove(&broadcast), Some(Holding::Delivered { .. }));
        if let Some(dest) = dest {
            node.failures.extend(error.clone().map(|error| (broadcast, error)));
            if was_at_dest || error.is_some() {
                self.plan_retry(id, dest, error.is_some(), now);
            }
        }
        let member = self.broadcasts.get_mut(&broadcast).and_then(|broadcast| broadcast.members.get_mut(&id));
        let is_at_work = member.is_some_and(|member| {
            member.watch.has_stored = false;
            !member.target.state.is_settled()
        });
        let state = TargetState::Failed(error.clone().unwrap_or_default());
        match error {
            // The copy that it was to deliver is damaged, and it fetches another.
            None if is_at_work => return self.place(broadcast, id, now),
            None => {}
            Some(_) => self.tell_errands(id, &Happening::Settled(broadcast, state.clone()), now),
        }
        self.dismiss(broadcast, id, state, now);
        self.call_off_if_lost(broadcast, now);
    }
}
