//! A send's life: registered, sealed, numbered as a version, and unregistered.

use rand::RngExt;
use strew_protocol::{
    Invalid, Seconds,
    control::{Change, Order, Register, TargetState, Wanted},
    dest::Dest,
    features::Feature,
    history::{Command, Verdict},
    invalid,
    keys::{Actor, Role},
    manifest::Seal,
    name::{self, Name},
    selector::Selector,
    signing::PublicKey,
    spec::{BroadcastId, NodeId, Spec},
};

use super::{Party, Tracker, errands::Happening};
use crate::{
    broadcast::{Broadcast, SendRecord},
    outbox::{Record, RecordKey, SessionId},
    versions::CHANGES_KEPT,
    views::Interruption,
};

/// Sends under way beyond which a new one is refused.
const SENDS_MAX: usize = 4096;
const EXCEPTIONS_MAX: usize = 1024;

pub(super) fn check_change(actor: &Actor, change: &Change) -> Result<(), Invalid> {
    actor.check_reach(&change.dest)?;
    if change.keep.is_some_and(|keep| !(1..=CHANGES_KEPT).contains(&(keep as usize))) {
        invalid!("--keep is from 1 to {CHANGES_KEPT}");
    }
    if change.selector.exceptions.len() > EXCEPTIONS_MAX {
        invalid!("--except comes at most {EXCEPTIONS_MAX} times; list the names in one");
    }
    Ok(())
}

impl Tracker {
    pub(super) fn register(
        &mut self,
        session: SessionId,
        actor: &Actor,
        register: Register,
        now: Seconds,
    ) -> Result<(), Invalid> {
        let Register { key, zone, plan, change, .. } = register;
        plan.check()?;
        if self.broadcasts.sends().len() >= SENDS_MAX {
            invalid!("{SENDS_MAX} broadcasts are running already; try again later");
        }
        let Some(targets) = self.admit(session, actor, &change, now)? else { return Ok(()) };
        // It is probably this command's last run, whose parts the nodes can then take over.
        let is_orphan = |broadcast: &Broadcast| {
            let has_left = broadcast.sender.as_ref().is_some_and(|sender| sender.session.is_none());
            has_left && broadcast.hold.version.is_none() && now >= self.recovered_at
        };
        let orphans: Vec<_> = self
            .broadcasts
            .of(&change.dest)
            .filter(|b| is_orphan(b))
            .map(|b| b.hold.spec.broadcast)
            .collect();
        let id = BroadcastId(self.rng.random());
        let spec = Spec { broadcast: id, origin: key, plan };
        let unix_seconds = self.versions.begin(now) as f64 / 1e3;
        // The `submit` that follows a bundle has the entry.
        if !change.dest.is_hidden() {
            let event = self.event_of(session, Command::Send, &change);
            self.history.begin(&actor.author, event, Some(id), now, &mut self.out);
        }
        let record = SendRecord { spec, change, zone, targets, unix_seconds };
        let alive: Vec<_> =
            record.targets.iter().map(|&(id, _)| id).filter(|&id| self.nodes.session(id).is_some()).collect();
        self.out.save(Record::Send(record.clone()));
        let mut broadcast = Broadcast::for_send(record, TargetState::Down, self.rng.random(), now);
        broadcast.consider_rack_test(&mut self.nodes);
        if let Some(address) = actor.author.address {
            broadcast.recall_origin(address.ip(), &self.nodes);
        }
        broadcast.greet_origin(session, now, &mut self.out);
        let hold = broadcast.hold.clone();
        self.broadcasts.insert(broadcast);
        // They end only now, so that a `get` which waits for the dest goes on waiting.
        for orphan in orphans {
            self.with(orphan, Broadcast::note_sender_lost);
            self.unregister(orphan, now);
        }
        self.sessions.insert(session, Party::Origin(id));
        alive.into_iter().for_each(|node| self.order_delivery(hold.clone(), node, now));
        Ok(())
    }

    /// The targets of a send that may go ahead.
    pub(super) fn admit(
        &mut self,
        session: SessionId,
        actor: &Actor,
        change: &Change,
        now: Seconds,
    ) -> Result<Option<Vec<(NodeId, Name)>>, Invalid> {
        check_change(actor, change)?;
        if change.dest.is_hidden() && !change.once {
            invalid!("content without a path is sent once");
        }
        self.check_nesting(&change.dest)?;
        let Some(targets) = self.targets(session, &change.selector, now)? else { return Ok(None) };
        if change.together {
            self.check_all_alive(&targets)?;
        }
        if actor.role == Role::Publisher
            && !targets.iter().any(|&(id, _)| self.node_has(id, Feature::Operating))
        {
            invalid!(
                "the targets' strew knows no publishers, and would refuse this key; upgrade at least one of them"
            );
        }
        Ok(Some(targets))
    }

    pub(super) fn check_all_alive(&self, targets: &[(NodeId, Name)]) -> Result<(), Invalid> {
        let down = targets.iter().filter(|&&(id, _)| self.nodes.session(id).is_none());
        let down = name::fold(down.map(|(_, name)| name));
        if !down.is_empty() {
            invalid!(
                "--together needs every target, and these are down: {down}; start them, or leave them out of --to"
            );
        }
        Ok(())
    }

    pub(super) fn check_nesting(&self, dest: &Dest) -> Result<(), Invalid> {
        let sent = self
            .versions
            .dests_nesting_with(dest)
            .filter(|other| self.versions.in_force(other).next().is_some());
        let is_sending =
            |other: &&Dest| self.broadcasts.of(other).any(|broadcast| broadcast.sender.is_some());
        let sending = self.broadcasts.dests_nesting_with(dest).filter(is_sending);
        if let Some(other) = sent.chain(sending).next() {
            invalid!(
                "dest {dest} nests with dest {other}: one would lie inside the other; choose another --dest, or `strew rm {other} --to all`"
            );
        }
        Ok(())
    }

    /// `None` means that the session has been told to ask again.
    pub(super) fn targets(
        &mut self,
        session: SessionId,
        selector: &Selector,
        now: Seconds,
    ) -> Result<Option<Vec<(NodeId, Name)>>, Invalid> {
        let targets = self.nodes.select(selector);
        let all_alive =
            |targets: &Vec<(NodeId, _)>| targets.iter().all(|&(id, _)| self.nodes.session(id).is_some());
        if now < self.recovered_at && !targets.as_ref().is_ok_and(all_alive) {
            self.out.send(session, Order::NotYet);
            return Ok(None);
        }
        targets.map(Some)
    }

    /// Ends a send that is `--together` once a target is lost to it.
    pub(super) fn call_off_if_lost(&mut self, id: BroadcastId, now: Seconds) {
        let Some(broadcast) = self.broadcasts.get(&id) else { return };
        let Some((_, name, state)) = broadcast.awaited().find(|(.., state)| state.is_settled()) else {
            return;
        };
        let why = if let TargetState::Failed(why) = state { why } else { "the node is down" };
        let refusal = format!("--together needs every target, so nothing has changed; {name}: {why}");
        let origin = broadcast.sender.as_ref().and_then(|sender| sender.session);
        self.out.send(origin, Order::Refused(refusal.clone()));
        self.interrupt(id, Interruption::CalledOff(refusal.clone()));
        self.history.end_send(id, (Verdict::Failed, refusal), &mut self.out);
        self.unregister(id, now);
    }

    pub(super) fn resume(
        &mut self,
        session: SessionId,
        id: BroadcastId,
        key: PublicKey,
        now: Seconds,
    ) -> Result<(), Invalid> {
        let sender = self.broadcasts.get(&id).and_then(|broadcast| broadcast.sender.as_ref());
        let Some(sender) = sender.filter(|sender| sender.record.spec.origin == key) else {
            if let Some(entry) = self.history.cancellation(id) {
                self.out.send(session, Order::Cancelled(format!("this send was cancelled {}", entry.remark)));
                return Ok(());
            }
            invalid!("this send was out of touch for too long, and the tracker has ended it; run it again");
        };
        self.replace_session(sender.session, now);
        self.sessions.insert(session, Party::Origin(id));
        if let Some(broadcast) = self.broadcasts.get_mut(&id) {
            broadcast.greet_origin(session, now, &mut self.out);
        }
        Ok(())
    }

    pub(super) fn seal(&mut self, id: BroadcastId, seal: Seal, now: Seconds) -> Result<(), Invalid> {
        let Some(broadcast) = self.broadcasts.get_mut(&id) else { return Ok(()) };
        let hold = &broadcast.hold;
        // A pipe whose first command fails looks just like this.
        let is_suspect = seal.size == 0 && hold.spec.plan.spooled && !hold.force && hold.version.is_none();
        if is_suspect
            && self
                .versions
                .in_force(&hold.dest)
                .filter_map(|record| record.version())
                .any(|old| old.seal.size > 0)
        {
            invalid!("the input is empty, and would replace {}; add --force if that is meant", hold.dest);
        }
        broadcast.sender.iter_mut().for_each(|sender| sender.seal = Some(seal));
        let dest = broadcast.hold.dest.clone();
        self.allow_for_lost_versions(&dest, now);
        self.commit(id, now);
        Ok(())
    }

    /// Numbers the version once the origin has sealed the content and some peer holds all of it, or
    /// with `--together` every target.
    pub(super) fn commit(&mut self, id: BroadcastId, now: Seconds) {
        let Some(broadcast) = self.broadcasts.get_mut(&id) else { return };
        let Some(sender) = &broadcast.sender else { return };
        let is_held = || self.nodes.live_holders(id).next().is_some();
        let Some(seal) = sender.seal.filter(|_| broadcast.hold.version.is_none() && is_held()) else {
            return;
        };
        let (change, spec) = (sender.record.change.clone(), sender.record.spec.clone());
        let serial = sender.record.serial();
        // Now there is a better source than an origin that forgets blocks, or is out of touch.
        if broadcast.hold.spec.plan.spooled || sender.session.is_none() {
            broadcast.dismiss_origin(now);
        }
        let is_ready =
            |node| self.nodes.get(node).is_some_and(|node| node.session.is_some() && node.holds(id));
        if !broadcast.awaited().all(|(node, ..)| is_ready(node)) {
            return;
        }
        broadcast.hold.version = self.versions.commit(change, spec, seal, serial, now, &mut self.out);
        let hold = broadcast.hold.clone();
        let note =
            hold.version.and_then(|version| self.history.set_version(id, version.number, &mut self.out));
        if let Some(note) = note {
            self.versions.add_note(id, note, &mut self.out);
        }
        let working =
            broadcast.members.iter().filter(|(_, member)| member.target.state == TargetState::Fetching);
        let mut working: Vec<_> = working.map(|(&node, _)| node).collect();
        for &node in &working {
            match self.is_removed_later(&hold, node) {
                true => self.hold_back(node, id, now),
                false => self.out.send(self.nodes.session(node), Order::Hold(hold.clone().into())),
            }
        }
        // Nodes that have failed so far had no version to try again with.
        let failed = self.nodes.named().filter(|(_, node)| node.failures.contains_key(&id));
        for node in Vec::from_iter(failed.map(|(node, _)| node)) {
            self.plan_retry(node, hold.dest.clone(), true, now);
        }
        self.answer_finds_of_content(id, now);
        // Nodes that were still catching up with an earlier change can skip it.
        working.retain(|&node| !self.has_later_change(node, &hold.dest, serial));
        let mut skipped = Vec::new();
        for older in self.broadcasts.of(&hold.dest).filter(|other| other.sender.is_none()) {
            let nodes = working.iter().filter(|&&node| older.is_delivering(node));
            skipped.extend(nodes.map(|&node| (node, older.hold.spec.broadcast)));
        }
        for (node, broadcast) in skipped {
            self.interrupt(broadcast, Interruption::Overtaken);
            self.dismiss(broadcast, node, TargetState::Down, now);
            self.order_abandon(node, broadcast);
            self.windows_to_fill.insert(node);
            self.tell_errands(
                node,
                &Happening::Settled(broadcast, TargetState::Failed("a later send has overtaken it".into())),
                now,
            );
        }
    }

    /// A broadcast with a version goes on without its origin. One without has failed.
    pub(super) fn unregister(&mut self, id: BroadcastId, now: Seconds) {
        let Some(send) = self.broadcasts.get(&id).filter(|broadcast| broadcast.sender.is_some()) else {
            return;
        };
        let is_any_away = send.members.values().any(|member| member.target.state == TargetState::Away);
        let result = match send.hold.version {
            None => (Verdict::Failed, "it has ended without a version, so nothing has changed".into()),
            // Such a node may have reported to the last tracker, and only the command remembers that.
            Some(_) if is_any_away => {
                (Verdict::Unknown, "it has ended while some nodes were out of touch".into())
            }
            Some(_) if send.results().all(|(_, is_done)| is_done) || send.fetching().next().is_none() => {
                super::result_of(send.results())
            }
            Some(_) => (Verdict::Unknown, "its command has left, and the nodes go on".into()),
        };
        self.history.end_send(id, result, &mut self.out);
        let sender = self.broadcasts.take_sender(id).expect("it has one");
        let broadcast = self.broadcasts.get_mut(&id).expect("it had a sender");
        sender.session.map(|session| self.sessions.remove(&session));
        self.out.erase(RecordKey::Send(id));
        broadcast.dismiss_origin(now);
        if broadcast.hold.version.is_none() {
            for &node in broadcast.members.keys() {
                self.out.send(self.nodes.session(node), Order::Abandon { broadcast: id });
                if let Some(node) = self.nodes.get_mut(node) {
                    node.holdings.remove(&id);
                    node.damaged.remove(&id);
                    node.failures.remove(&id);
                }
            }
            self.broadcasts.remove(&id).inspect(|broadcast| self.past.add(broadcast, &self.nodes, now));
            let dest = sender.record.change.dest;
            self.consider_forgetting(&dest);
            self.answer_finds(&Wanted::Dest(dest), now);
        }
    }
}
