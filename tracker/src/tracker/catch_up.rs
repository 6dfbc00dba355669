//! Brings nodes the versions that they have missed, a window of them at a time.
//!
//! A queue names dests and no versions. What a node is to have is looked up when the dest's turn comes, so a change
//! in between needs no change to any queue.

use strew_protocol::{
    Seconds,
    control::{Hold, Holding, Order},
    dest::Dest,
    spec::{BroadcastId, NodeId},
};

use super::Tracker;
use crate::{broadcast::Broadcast, watch::Watch};

/// A fetch that has got nowhere for this long goes on, but no longer holds up the other dests.
const STUCK_TIMEOUT: Seconds = 10.0;

impl Tracker {
    /// Orders a node that has joined into the sends under way, and returns those.
    pub(super) fn join_sends(&mut self, id: NodeId, now: Seconds) -> Vec<BroadcastId> {
        let Some(node) = self.nodes.get(id) else { return Vec::new() };
        let is_for_node = |broadcast: &&Broadcast| {
            let change = broadcast.sender.as_ref().map(|sender| &sender.record.change);
            let joins_late = change.is_some_and(|change| !change.once && node.is_selected(&change.selector));
            broadcast.is_target(id) || joins_late && broadcast.hold.version.is_none()
        };
        let holds: Vec<Hold> = self.broadcasts.sends().filter(is_for_node).map(|b| b.hold.clone()).collect();
        let mut joined = Vec::new();
        for hold in holds {
            if self.is_removed_later(&hold, id) {
                self.hold_back(id, hold.spec.broadcast, now);
            } else {
                joined.push(hold.spec.broadcast);
                self.order_delivery(hold, id, now);
            }
        }
        joined
    }

    /// Orders a node that has joined to carry out each `rm` that it has missed, and returns the versions that it has
    /// missed.
    pub(super) fn catch_up_with_removals(&mut self, id: NodeId) -> Vec<Hold> {
        let Some(node) = self.nodes.get(id).filter(|node| !node.temporary || !node.applied.is_empty()) else {
            return Vec::new();
        };
        let mut holds = Vec::new();
        let mut removals = Vec::new();
        for record in self.versions.dests().filter_map(|dest| self.versions.missing(dest, node)) {
            match record.hold() {
                Some(hold) => holds.push(hold),
                // An `rm` from a backup must not take along what was sent after it.
                None if self.is_ahead(node, record.serial) => {}
                None if self.has_later_change(id, &record.change.dest, record.serial) => {}
                None => removals.push(record.change.dest.clone()),
            }
        }
        for dest in removals {
            self.send_removal(id, dest);
        }
        holds
    }

    /// Orders the node to carry out the dest's `rm`, if it has yet to. Returns whether it has done so.
    pub(super) fn catch_up_with_removal(&mut self, id: NodeId, dest: &Dest) -> bool {
        let Some(node) = self.nodes.get(id) else { return false };
        let is_due = self.versions.missing(dest, node).is_some_and(|record| {
            record.content.is_none()
                && !self.is_ahead(node, record.serial)
                && !self.has_later_change(id, dest, record.serial)
        });
        if is_due {
            self.send_removal(id, dest.clone());
        }
        is_due
    }

    /// Queues the version that the node is missing at the dest, if there is one, and returns its broadcast. The caller
    /// then fills the window.
    pub(super) fn queue(&mut self, id: NodeId, dest: &Dest, now: Seconds) -> Option<BroadcastId> {
        let hold = self.missing_version(id, dest)?;
        let broadcast = hold.spec.broadcast;
        let send = self.broadcasts.get(&broadcast).filter(|running| running.sender.is_some());
        let node = self.nodes.get_mut(id)?;
        match send {
            // A send that has been told how the node fared is not told otherwise.
            Some(send) if send.is_target(id) => {
                node.backlog.retries.insert(hold.dest);
                node.retry_at = node.retry_at.min(now);
            }
            Some(_) => self.order_delivery(hold, id, now),
            None => {
                let size = size_of(&hold);
                let is_resumed = node.is_resuming(broadcast);
                node.backlog.push(hold.dest, size, is_resumed);
            }
        }
        Some(broadcast)
    }

    /// Frees the places of the broadcasts that have settled or are stuck for the node, and gives them to queued dests.
    pub(super) fn fill_window(&mut self, id: NodeId, now: Seconds) {
        let Some(node) = self.nodes.get_mut(id).filter(|node| !node.backlog.is_empty()) else { return };
        let keeps_its_place = |running: &Broadcast| {
            let is_stuck = |watch: &Watch| watch.is_stalled() && watch.has_lasted(STUCK_TIMEOUT);
            running.is_delivering(id) && !is_stuck(&running.members[&id].watch)
        };
        node.backlog.free_unless(|broadcast| self.broadcasts.get(&broadcast).is_some_and(keeps_its_place));
        while let Some(dest) = self.nodes.get_mut(id).and_then(|node| node.backlog.pop()) {
            if let Some(hold) = self.missing_version(id, &dest) {
                self.start_catching_up(hold, id, now);
            }
        }
    }

    fn start_catching_up(&mut self, hold: Hold, id: NodeId, now: Seconds) {
        let broadcast = hold.spec.broadcast;
        if self.broadcasts.get(&broadcast).is_some_and(|running| running.sender.is_some()) {
            self.queue(id, &hold.dest, now);
            return;
        }
        // The holders of a fetch under way may have yet to join. If none does, it is ended like any other.
        let is_resumed = self.nodes.get(id).is_some_and(|node| node.is_resuming(broadcast));
        if !is_resumed && !self.can_fetch(id, broadcast) {
            return self.await_holder(id, broadcast);
        }
        let node = self.nodes.get_mut(id).expect("the dest comes from this node's backlog");
        node.backlog.occupy(broadcast, size_of(&hold));
        self.out.send(node.session, Order::CatchUp(hold.clone().into()));
        self.enlist(&hold, id, true, now);
    }

    /// The version that a live node should have at the dest, unless it has an order for that or for a later one.
    pub(super) fn missing_version(&self, id: NodeId, dest: &Dest) -> Option<Hold> {
        let node = self.nodes.get(id).filter(|node| node.session.is_some())?;
        let record =
            self.versions.missing(dest, node).filter(|record| !self.versions.is_withheld(record, node))?;
        let hold = record.hold()?;
        // A `switch` may have named the content anew since the node got its order.
        let is_ordered = self.broadcasts.get(&hold.spec.broadcast).is_some_and(|running| {
            running.is_delivering(id)
                && running.hold.version.is_some_and(|version| version.serial >= record.serial)
        });
        (!is_ordered && !self.has_later_change(id, dest, record.serial)).then_some(hold)
    }

    /// Tells the node to stop a fetch, and forgets that it was under way.
    pub(super) fn order_abandon(&mut self, id: NodeId, broadcast: BroadcastId) {
        let Some(node) = self.nodes.get_mut(id) else { return };
        if matches!(node.holdings.get(&broadcast), Some(Holding::Fetching | Holding::Getting)) {
            node.holdings.remove(&broadcast);
        }
        self.out.send(node.session, Order::Abandon { broadcast });
    }
}

fn size_of(hold: &Hold) -> u64 {
    hold.version.map_or(0, |version| version.seal.size)
}
