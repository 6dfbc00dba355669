//! What nodes say about their copies and their disks, and what follows from it.

use strew_protocol::{
    Seconds,
    control::{Holding, Order, TROUBLES_MAX, TargetState, Trouble},
    keys::Role,
    printable,
    spec::{BroadcastId, NodeId},
};

use super::Tracker;
use crate::{outbox::SessionId, queries};

impl Tracker {
    pub(super) fn damaged(&mut self, id: NodeId, broadcast: BroadcastId, now: Seconds) {
        let (Some(dest), Some(node)) = (self.dest_of(broadcast), self.nodes.get_mut(id)) else {
            self.dropped(id, broadcast, None, now);
            // A join leaves damaged copies out, so nothing else would ever end one that is not on record.
            return self.order_abandon(id, broadcast);
        };
        node.note_fault(broadcast, now);
        let is_new = node.damaged.insert(broadcast);
        // Only a join says this, so the repair was under way before that.
        if !node.is_resuming(broadcast) {
            self.lose_copy(id, broadcast, None, now);
        }
        if !is_new {
            return;
        }
        self.place(broadcast, id, now);
        self.with(broadcast, |broadcast| broadcast.damaged_source_added_at = Some(now));
        self.handle_new_holder(broadcast, now);
        // A join leaves damaged copies out, so only now does it show that the node has missed an `rm`.
        self.catch_up_with_removal(id, &dest);
        // The copy may have been taken from its dest before.
        self.retry_if_missing(id, dest, now);
    }

    pub(super) fn displaced(
        &mut self,
        id: NodeId,
        broadcast: BroadcastId,
        why: String,
        repairs: bool,
        now: Seconds,
    ) {
        let dest = self.dest_of(broadcast);
        let Some(node) = self.nodes.get_mut(id) else { return };
        let Some(dest) = dest else {
            // The node was ahead of the records, and may now take a version that it has turned down.
            node.holdings.remove(&broadcast);
            for refused in Vec::from_iter(node.failures.keys().copied().filter(|_| repairs)) {
                if let Some(dest) = self.dest_of(refused) {
                    self.retry_if_missing(id, dest, now);
                }
            }
            return;
        };
        let was_holder = node.holds(broadcast);
        node.holdings.insert(broadcast, Holding::Stored);
        node.damaged.remove(&broadcast);
        node.failures.insert(broadcast, why);
        node.note_fault(broadcast, now);
        if !was_holder {
            self.place(broadcast, id, now);
            self.handle_new_holder(broadcast, now);
        }
        if repairs {
            self.plan_retry(id, dest, false, now);
        }
    }

    pub(super) fn cancelled(&mut self, id: NodeId, broadcast: BroadcastId, now: Seconds) {
        let member = self.broadcasts.get(&broadcast).and_then(|running| running.members.get(&id));
        if member.is_none_or(|member| member.delivers || member.target.state.is_settled()) {
            return;
        }
        let Some(node) = self.nodes.get_mut(id) else { return };
        if node.holdings.get(&broadcast) == Some(&Holding::Getting) {
            node.holdings.remove(&broadcast);
        }
        self.dismiss(broadcast, id, TargetState::Down, now);
    }

    pub(super) fn set_troubles(&mut self, id: NodeId, troubles: Vec<Trouble>) {
        let clean = |trouble: Trouble| Trouble { text: printable(trouble.text), ..trouble };
        if let Some(node) = self.nodes.get_mut(id) {
            node.troubles = troubles.into_iter().take(TROUBLES_MAX).map(clean).collect();
        }
    }

    /// A publisher gets none, since they name other teams' dests.
    pub(super) fn send_troubles(&mut self, session: SessionId, role: Role) {
        let troubles = queries::troubles(&self.nodes);
        if !troubles.is_empty() && role != Role::Publisher {
            self.out.send(session, Order::Troubles(troubles));
        }
    }
}
