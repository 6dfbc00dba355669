//! Nodes that are connected and get nowhere: they are shown as such, and a command that waits for one gives it up.

use std::collections::BTreeSet;

use strew_protocol::{
    Seconds,
    control::{Activity, Complaint, Hold, Order, TargetState, Work, work_timeout},
    features::Feature,
    spec::{BroadcastId, NodeId},
};

use super::Tracker;
use crate::{
    broadcast::{Broadcast, Member},
    membership::Node,
    outbox::SessionId,
    watch::{NO_PATH_TIMEOUT, Watch},
};

/// The most disk work that is remembered of one node.
const WORK_MAX: usize = 16_384;

impl Tracker {
    pub(super) fn note_work(&mut self, id: NodeId, work: Vec<Work>) {
        if let Some(node) = self.nodes.get_mut(id) {
            node.work = work.into_iter().take(WORK_MAX).collect();
        }
    }

    /// `complainer` is a member or the origin.
    pub(super) fn note_complaint(
        &mut self,
        id: BroadcastId,
        complainer: NodeId,
        complaint: Complaint,
        now: Seconds,
    ) {
        let Some(broadcast) = self.broadcasts.get_mut(&id) else { return };
        if let Some(member) = broadcast.members.get_mut(&complainer) {
            member.watch.note_complaint(complaint, now);
        }
        let Complaint::Broken(other) = complaint else { return };
        let is_origin = complainer == broadcast.hold.spec.origin.node();
        let (source, leecher) = if is_origin { (complainer, other) } else { (other, complainer) };
        if is_origin {
            broadcast.origin_links.add(source, now);
        }
        if let Some(member) = broadcast.members.get_mut(&leecher) {
            member.watch.failed_links.add(source, now);
        }
    }

    /// Brings every member's watch up to date.
    pub(super) fn watch_members(&mut self, elapsed: Seconds, now: Seconds) {
        for broadcast in self.broadcasts.values_mut() {
            let mut progressed = BTreeSet::new();
            for (&id, member) in &mut broadcast.members {
                if member.watch.take_progress(member.target.summary) {
                    progressed.insert(id);
                }
            }
            if !progressed.is_empty() {
                broadcast.origin_links.clear();
            }
            let is_at_disk_work =
                |member: &Member| member.watch.activity().is_some() && !member.watch.is_stalled();
            let is_moving = !progressed.is_empty() || broadcast.members.values().any(is_at_disk_work);
            for id in Vec::from_iter(broadcast.members.keys().copied()) {
                let member = &broadcast.members[&id];
                let node = match member.target.state {
                    TargetState::Away => continue,
                    TargetState::Fetching if !progressed.contains(&id) => self.nodes.get(id),
                    _ => None,
                };
                let mut activity = node.and_then(|node| activity(broadcast, member, node));
                if activity != Some(Activity::Stalled) {
                    broadcast.members.entry(id).and_modify(|member| member.watch.failed_links.clear());
                } else if is_moving && !broadcast.has_sources(id) {
                    // Under a low max degree, nodes wait their turn for as long as others make use of theirs.
                    activity = None;
                }
                broadcast.advance_watch(id, activity, elapsed, now);
            }
        }
    }

    /// Fails the targets of each send that have had their time. They catch up later, like any node that has failed.
    pub(super) fn give_up_on_targets(&mut self, now: Seconds) {
        for id in Vec::from_iter(self.broadcasts.sends().map(|send| send.hold.spec.broadcast)) {
            let Some(send) = self.broadcasts.get(&id) else { continue };
            let failures = self.target_failures(send, now);
            if failures.is_empty() {
                continue;
            }
            for (node, why) in failures {
                self.out.send(self.nodes.session(node), Order::Abandon { broadcast: id });
                self.lose_copy(node, id, Some(why), now);
            }
            // Those that the failed ones have starved now get other sources, and their time anew.
            let members = self.broadcasts.get_mut(&id).into_iter().flat_map(|b| b.members.values_mut());
            for member in members.filter(|member| member.watch.is_starved(now)) {
                member.watch.advance(None, 0.0);
            }
        }
    }

    fn target_failures(&self, broadcast: &Broadcast, now: Seconds) -> Vec<(NodeId, String)> {
        let session = broadcast.sender.as_ref().and_then(|sender| sender.session);
        let Some(timeout) = session.and_then(|session| self.stall_timeout(session)) else {
            return Vec::new();
        };
        // Until there is a version, the origin may also wait for a node that has joined since the send began.
        let is_awaited = |id| broadcast.is_target(id) || broadcast.hold.version.is_none();
        let targets = || {
            let members = broadcast.members.iter().map(|(&id, member)| (id, member));
            members.filter(|&(id, member)| is_awaited(id) && member.target.state == TargetState::Fetching)
        };
        // In a tree, a node whose disk hangs starves all that are below it, and they are not to blame.
        let has_culprit =
            targets().any(|(_, member)| member.watch.is_stalled() && !member.watch.is_starved(now));
        let failure = |(id, member): (NodeId, &Member)| {
            let why = match has_culprit && member.watch.is_starved(now) {
                true => self.missing_path(broadcast, id, now),
                false => self.member_failure(broadcast, id, timeout, now),
            };
            Some((id, why?))
        };
        targets().filter_map(failure).collect()
    }

    /// `None` for a command that has asked for none, as those of wire version 1 cannot.
    pub(super) fn stall_timeout(&self, session: SessionId) -> Option<Seconds> {
        self.clients.get(&session)?.stall_timeout
    }

    /// Why a command should wait no longer for this member, if it should not.
    pub(super) fn member_failure(
        &self,
        broadcast: &Broadcast,
        id: NodeId,
        timeout: Seconds,
        now: Seconds,
    ) -> Option<String> {
        let watch = &broadcast.members.get(&id)?.watch;
        let own_limit = self.nodes.get(id).and_then(|node| node.vitals?.max_download);
        let timeout = timeout.max(broadcast.hold.spec.plan.limited_wait(own_limit));
        self.missing_path(broadcast, id, now)
            .or_else(|| self.stall_failure(watch, id, Some(&broadcast.hold), timeout, now))
    }

    /// Names the two ends, if links to this member have kept failing.
    pub(super) fn missing_path(&self, broadcast: &Broadcast, id: NodeId, now: Seconds) -> Option<String> {
        let watch = &broadcast.members.get(&id)?.watch;
        // Links also fail when the member's own daemon hangs, but then it does not complain.
        if !(watch.is_stalled() && watch.is_complaining(now)) {
            return None;
        }
        // An origin that reaches nobody does not get round to trying each.
        let origin = || broadcast.origin_links.unreachable(now).filter(|_| watch.has_lasted(NO_PATH_TIMEOUT));
        let source = watch.failed_links.unreachable(now).or_else(origin)?;
        let (dialler, dialled) = match self.nodes.get(source) {
            Some(holder) => (self.nodes.get(id)?.name().as_str(), holder),
            None if source == broadcast.hold.spec.origin.node() => ("the sender", self.nodes.get(id)?),
            None => return None,
        };
        Some(format!(
            "there has been no path from {dialler} to {} at {} for {NO_PATH_TIMEOUT} s; check that UDP gets there, \
             or give that peer --advertise",
            dialled.name(),
            dialled.record.address
        ))
    }

    /// Why a node has had its time, if it has. `hold` is the content that it works on.
    pub(super) fn stall_failure(
        &self,
        watch: &Watch,
        id: NodeId,
        hold: Option<&Hold>,
        timeout: Seconds,
        now: Seconds,
    ) -> Option<String> {
        let activity = watch.activity()?;
        let names_its_work = self.node_has(id, Feature::Stalls);
        let may_be_working = activity != Activity::Stalled || !names_its_work && !watch.is_complaining(now);
        let limit = if may_be_working { timeout.max(hold.map_or(0.0, time_for_work)) } else { timeout };
        if !watch.has_lasted(limit) {
            return None;
        }
        let seconds = limit.round();
        Some(match activity {
            Activity::Stalled if !names_its_work => format!(
                "it has got nowhere for {seconds} s; check its disk and its log, and upgrade strew there, so that it \
                 can say when it is only syncing"
            ),
            Activity::Stalled => {
                format!("it is connected, but has got nowhere for {seconds} s; check its disk and its log")
            }
            work => format!("it has been {work} for {seconds} s; check its disk"),
        })
    }
}

/// What a member does that has made no progress. `None` means that it waits for the sender, for other targets or for its turn.
fn activity(broadcast: &Broadcast, member: &Member, node: &Node) -> Option<Activity> {
    let id = broadcast.hold.spec.broadcast;
    let has_version = broadcast.hold.version.is_some();
    let waits_for_sender = broadcast.sender.as_ref().is_some_and(|sender| {
        let has_all_input = sender.seal.is_none() && member.target.summary.held_bytes >= sender.read_bytes;
        has_all_input || sender.session.is_none()
    });
    if !has_version && node.holds(id) || node.work.contains(&Work::Queued(id)) {
        None
    } else if node.work.contains(&Work::Checking(id)) {
        Some(Activity::Checking)
    } else if node.work.contains(&Work::Syncing(id)) || member.watch.has_stored {
        Some(Activity::Syncing)
    } else if !has_version && waits_for_sender {
        None
    } else {
        Some(Activity::Stalled)
    }
}

fn time_for_work(hold: &Hold) -> Seconds {
    let plan = hold.spec.plan;
    let bytes = hold.version.map(|version| version.seal.size).or(plan.size);
    work_timeout(bytes.unwrap_or(0), plan.entries.unwrap_or(0))
}
