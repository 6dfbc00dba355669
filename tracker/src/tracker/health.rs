//! What nodes say about their copies and their disks, and what follows from it.

use strew_protocol::{
    Seconds,
    control::{Holding, Order, TROUBLES_MAX, TargetState, Trouble},
    printable,
    spec::{BroadcastId, NodeId},
};

use super::Tracker;
use crate::{outbox::SessionId, queries};

impl Tracker {
    pub(super) fn damaged(&mut self, id: NodeId, broadcast: BroadcastId, now: Seconds) {
        let (Some(dest), Some(node)) = (self.dest_of(broadcast), self.nodes.get_mut(id)) else {
            return self.dropped(id, broadcast, None, now);
        };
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
        let node = self.nodes.get(id).expect("the node has just reported");
        if self.versions.missing(&dest, node).is_some_and(|record| {
            record.content.is_none()
                && !self.is_ahead(node, record.serial)
                && !self.has_later_change(id, &dest, record.serial)
        }) {
            self.catch_up_with_removal(id, dest);
        }
    }

    pub(super) fn displaced(
        &mut self,
        id: NodeId,
        broadcast: BroadcastId,
        why: String,
        repairs: bool,
        now: Seconds,
    ) {
        let (Some(dest), Some(node)) = (self.dest_of(broadcast), self.nodes.get_mut(id)) else { return };
        let was_holder = node.holds(broadcast);
        node.holdings.insert(broadcast, Holding::Stored);
        node.damaged.remove(&broadcast);
        node.failures.insert(broadcast, why);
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
        let is_source = node.is_source(broadcast);
        self.with(broadcast, |broadcast| broadcast.drop_node(id, TargetState::Down, now));
        if is_source {
            self.place(broadcast, id, now);
        }
    }

    pub(super) fn set_troubles(&mut self, id: NodeId, troubles: Vec<Trouble>) {
        let clean = |trouble: Trouble| Trouble { text: printable(trouble.text), ..trouble };
        if let Some(node) = self.nodes.get_mut(id) {
            node.troubles = troubles.into_iter().take(TROUBLES_MAX).map(clean).collect();
        }
    }

    pub(super) fn send_troubles(&mut self, session: SessionId) {
        let troubles = queries::troubles(&self.nodes);
        if !troubles.is_empty() {
            self.out.send(session, Order::Troubles(troubles));
        }
    }
}
