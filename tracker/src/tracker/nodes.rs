//! What a node's reports lead to: joining and catching up, finding, storing and delivering.

use rand::RngExt;
use strew_protocol::{
    Invalid, Seconds,
    control::{Found, Hold, Holding, Join, Order, Summary, TargetState, Version, Wanted},
    features::Feature,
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
        if let Some(node) = self.nodes.get_mut(id) {
            node.measures = measures;
        }
        self.out.send(session, Order::Joined);
        let ordered = self.catch_up(id, now);
        for (broadcast, holding) in holdings.into_iter().filter(|(broadcast, _)| !ordered.contains(broadcast))
        {
            let hold = self.versions.get(broadcast).and_then(|record| record.hold());
            match (holding, hold) {
                (Holding::Getting, Some(hold)) => self.enlist(hold, id, false, now),
                (Holding::Stored | Holding::Delivered { .. }, Some(_)) => self.place(broadcast, id, now),
                _ => self.out.send(session, Order::Abandon { broadcast }),
            }
        }
        // It may be the first holder that the tracker hears of.
        ordered.into_iter().for_each(|broadcast| self.commit(broadcast, now));
        self.resume_errands(id, now);
        self.answer_watchers();
        Ok(())
    }

    /// Orders the node to fetch what it is missing, and returns those broadcasts.
    fn catch_up(&mut self, id: NodeId, now: Seconds) -> Vec<BroadcastId> {
        let Some(node) = self.nodes.get(id) else { return Vec::new() };
        let is_for_node = |broadcast: &&Broadcast| {
            let change = broadcast.sender.as_ref().map(|sender| &sender.record.change);
            let joins_late = change.is_some_and(|change| !change.once && node.is_selected(&change.selector));
            broadcast.is_target(id) || joins_late && broadcast.hold.version.is_none()
        };
        let mut holds: Vec<Hold> =
            self.broadcasts.values().filter(is_for_node).map(|b| b.hold.clone()).collect();
        let removed: Vec<_> = holds.extract_if(.., |hold| self.is_removed_later(hold, id)).collect();
        let mut removals = Vec::new();
        for record in self.versions.dests().filter_map(|dest| self.versions.missing(dest, node)) {
            let is_overtaken = |hold: &Hold| {
                hold.dest == record.change.dest && hold.version.is_some_and(|v| v.serial >= record.serial)
            };
            match record.hold() {
                // An `rm` from a backup must not take along what was sent after it.
                None if self.is_ahead(node, record.serial) => {}
                None => removals.push(record.change.dest.clone()),
                Some(_) if holds.iter().any(is_overtaken) => {}
                Some(hold) => holds.push(hold),
            }
        }
        removed.into_iter().for_each(|hold| self.hold_back(id, hold.spec.broadcast, now));
        removals.into_iter().for_each(|dest| self.catch_up_with_removal(id, dest));
        let ordered = holds.iter().map(|hold| hold.spec.broadcast).collect();
        holds.into_iter().for_each(|hold| self.enlist(hold, id, true, now));
        ordered
    }

    /// Makes the node a member of a broadcast, and starts that again if it is over.
    pub(super) fn enlist(&mut self, hold: Hold, id: NodeId, delivers: bool, now: Seconds) {
        let Some(node) = self.nodes.get(id) else { return };
        let broadcast = self.broadcasts.entry(hold.spec.broadcast).or_insert_with(|| {
            // The send's own strategy was chosen for one origin, and now there are many holders.
            let max_degree = match hold.spec.plan.strategy {
                Strategy::Swarm => hold.spec.plan.max_degree,
                _ => hold.spec.plan.max_degree.min(Plan::new(Strategy::Swarm, None).max_degree),
            };
            let plan = Plan { strategy: Strategy::Swarm, max_degree, ..hold.spec.plan };
            let mut broadcast = Broadcast::new(hold.clone(), Graph::new(&plan, self.rng.random()), now);
            self.nodes
                .live_holders(hold.spec.broadcast)
                .for_each(|(id, node)| broadcast.place(id, node, now));
            broadcast
        });
        broadcast.enlist(id, node, delivers, now);
        if delivers {
            self.out.send(node.session, Order::Hold(hold.into()));
        }
    }

    fn place(&mut self, broadcast: BroadcastId, id: NodeId, now: Seconds) {
        if let (Some(broadcast), Some(node)) = (self.broadcasts.get_mut(&broadcast), self.nodes.get(id)) {
            broadcast.place(id, node, now);
        }
    }

    pub(super) fn find(&mut self, id: NodeId, what: &Wanted, now: Seconds) -> Found {
        let versions = self.versions.find(what);
        let is_held = |broadcast| self.nodes.live_holders(broadcast).next().is_some();
        if let Some(hold) = versions.iter().find(|hold| is_held(hold.spec.broadcast)).cloned() {
            if !self.nodes.get(id).is_some_and(|node| node.holds(hold.spec.broadcast)) {
                self.enlist(hold.clone(), id, false, now);
                let running = self.broadcasts.get(&hold.spec.broadcast);
                if let Some(why) = running.and_then(|broadcast| self.missing_path(broadcast, id, now)) {
                    return Found::Failed(why);
                }
            }
            return Found::Here(hold.into());
        }
        let is_coming = |broadcast: &Broadcast| {
            broadcast.hold.version.is_none()
                && matches!(what, Wanted::Dest(dest) if *dest == broadcast.hold.dest)
        };
        let is_recovering = now < self.recovered_at && !versions.is_empty();
        if is_recovering || self.broadcasts.values().any(is_coming) {
            return Found::NotYet;
        }
        Found::Failed(match (versions.first(), what) {
            (None, Wanted::Broadcast(_)) => return Found::Gone,
            (Some(hold), _) if hold.dest.publisher().is_some() => {
                format!("no live node holds {}: its publisher has ended, or is down", hold.dest)
            }
            (Some(hold), _) => format!(
                "no live node holds version {} of {}; start one that does, or send it again",
                hold.version.map_or(0, |version| version.number),
                hold.dest
            ),
            (None, Wanted::Dest(dest)) if !self.versions.of(dest).is_empty() => {
                format!("{dest} has been removed")
            }
            (None, Wanted::Dest(dest)) => {
                format!("nothing has been sent to {dest}; `strew ls` lists the dests")
            }
            (None, _) => "no version has this id; `strew ls` lists the versions".into(),
        })
    }

    pub(super) fn set_summary(&mut self, id: NodeId, broadcast: BroadcastId, summary: Summary, now: Seconds) {
        if let (Some(broadcast), Some(node)) = (self.broadcasts.get_mut(&broadcast), self.nodes.get_mut(id)) {
            broadcast.set_summary(id, node, summary, now);
        }
    }

    pub(super) fn stored(&mut self, id: NodeId, broadcast: BroadcastId, summary: Summary, now: Seconds) {
        let is_known = self.broadcasts.contains_key(&broadcast) || self.versions.get(broadcast).is_some();
        let Some(node) = self.nodes.get_mut(id) else { return };
        if !is_known {
            return self.out.send(node.session, Order::Abandon { broadcast });
        }
        if !node.holds(broadcast) {
            node.holdings.insert(broadcast, Holding::Stored);
        }
        self.place(broadcast, id, now);
        self.set_summary(id, broadcast, summary, now);
        self.with(broadcast, |broadcast| {
            broadcast.members.entry(id).and_modify(|member| member.watch.has_stored = true);
            if broadcast
                .members
                .get(&id)
                .is_some_and(|member| !member.delivers || broadcast.hold.dest.is_hidden())
            {
                broadcast.set_state(id, TargetState::Delivered, now);
            }
        });
        self.tell_errands(id, &Happening::Stored(broadcast, summary), now);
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
        }
        if is_in_doubt {
            let why = "it has versions that are newer than the tracker's records, and cannot say whether one is at \
                       this dest; send again, or upgrade strew there";
            return self.refuse_to_confirm(id, broadcast, why.into(), now);
        }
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
    }

    pub(super) fn dropped(
        &mut self,
        id: NodeId,
        broadcast: BroadcastId,
        error: Option<String>,
        now: Seconds,
    ) {
        let is_known = self.broadcasts.contains_key(&broadcast) || self.versions.get(broadcast).is_some();
        let Some(node) = self.nodes.get_mut(id) else { return };
        let was_at_dest = matches!(node.holdings.remove(&broadcast), Some(Holding::Delivered { .. }));
        node.failures.extend(error.clone().filter(|_| is_known).map(|error| (broadcast, error)));
        if was_at_dest || error.is_some() {
            self.plan_retry(id, error.is_some(), now);
        }
        let member = self.broadcasts.get(&broadcast).and_then(|broadcast| broadcast.members.get(&id));
        let is_at_work = member.is_some_and(|member| !member.target.state.is_settled());
        let state = TargetState::Failed(error.clone().unwrap_or_default());
        match error {
            // The copy that it was to deliver is damaged, and it fetches another.
            None if is_at_work => return self.place(broadcast, id, now),
            None => {}
            Some(_) => self.tell_errands(id, &Happening::Settled(broadcast, state.clone()), now),
        }
        self.with(broadcast, |broadcast| broadcast.drop_node(id, state, now));
        self.call_off_if_lost(broadcast, now);
    }
}
