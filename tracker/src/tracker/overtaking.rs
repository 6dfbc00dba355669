//! Changes that reach a node after a later one has, and nodes that are ahead of the tracker's records.
//!
//! A node keeps the change with the highest serial, in whatever order its orders come. An `rm` leaves it nothing to
//! compare with, so there the tracker holds the earlier change back.

use std::collections::BTreeSet;

use strew_protocol::{
    Seconds,
    control::{Hold, Holding, Order, TargetState, Version},
    dest::Dest,
    features::Feature,
    spec::{BroadcastId, NodeId},
};

use super::{Tracker, errands::Happening};
use crate::{broadcast::Broadcast, membership::Node, queries, versions::ChangeRecord, views::Interruption};

/// How a report names the later change, if that is a removal.
const BY_REMOVAL: &str = "an rm";

pub fn is_ended_by_removal(state: &TargetState) -> bool {
    state.replaced_by() == Some(BY_REMOVAL)
}

impl Tracker {
    /// The node has not delivered the broadcast, since the change `by` lies at its dest.
    pub(super) fn overtaken(&mut self, id: NodeId, broadcast: BroadcastId, by: Version, now: Seconds) {
        let (Some(node), Some(dest)) = (self.nodes.get(id), self.dest_of(broadcast)) else { return };
        // This answers an old order if the node has since been told to switch back.
        let is_stale = self
            .versions
            .meant(&dest, node)
            .is_some_and(|meant| meant.broadcast() == Some(broadcast) && meant.serial > by.serial);
        if is_stale {
            return;
        }
        if self.versions.of(&dest).iter().any(|record| record.version() == Some(by)) {
            let state = self.replaced(id, broadcast, &format!("version {}", by.number));
            return self.settle(id, broadcast, state, now);
        }
        self.versions.note_unrecorded(&dest, by);
        self.refuse_to_confirm(id, broadcast, queries::newer_than_records(by), now);
    }

    /// The node stays as it is, and is not told to try again.
    pub(super) fn refuse_to_confirm(
        &mut self,
        id: NodeId,
        broadcast: BroadcastId,
        why: String,
        now: Seconds,
    ) {
        if let Some(node) = self.nodes.get_mut(id) {
            node.failures.insert(broadcast, why.clone());
        }
        self.settle(id, broadcast, TargetState::Failed(why), now);
    }

    /// Whether the node has delivered some content, after this serial, that the tracker has no record of. Its report
    /// does not say to which dest.
    pub(super) fn is_ahead(&self, node: &Node, serial: u64) -> bool {
        node.unrecorded.range((serial, BroadcastId(0))..).any(|&(_, broadcast)| {
            matches!(node.holdings.get(&broadcast), Some(Holding::Delivered { .. }))
                && self.dest_of(broadcast).is_none()
        })
    }

    /// Whether an `rm` that selects the node began after this version's change did.
    pub(super) fn is_removed_later(&self, hold: &Hold, id: NodeId) -> bool {
        let (Some(node), Some(version)) = (self.nodes.get(id), hold.version) else { return false };
        let later =
            self.versions.of(&hold.dest).iter().rev().take_while(|record| record.serial > version.serial);
        later
            .filter(|record| record.content.is_none())
            .any(|record| node.is_selected(&record.change.selector))
    }

    /// Whether the node is to follow a change to the dest that began after this serial. That may be a send with
    /// `--once`, which is not meant for a node on record until that has applied it.
    pub(super) fn has_later_change(&self, id: NodeId, dest: &Dest, serial: u64) -> bool {
        let meant = self.nodes.get(id).and_then(|node| self.versions.meant(dest, node));
        let is_later_order = |broadcast: &Broadcast| {
            broadcast.hold.version.is_some_and(|version| version.serial > serial)
                && broadcast.is_delivering(id)
        };
        meant.is_some_and(|meant| meant.serial > serial) || self.broadcasts.of(dest).any(is_later_order)
    }

    /// Ends a target's part in a send that an `rm` has overtaken. It stays a source for the others.
    pub(super) fn hold_back(&mut self, id: NodeId, broadcast: BroadcastId, now: Seconds) {
        let state = self.ended_by_removal(id, broadcast);
        self.with(broadcast, |broadcast| broadcast.set_state(id, state, now));
    }

    /// The state of a node whose part in the broadcast an `rm` has ended.
    pub(super) fn ended_by_removal(&mut self, id: NodeId, broadcast: BroadcastId) -> TargetState {
        self.interrupt(broadcast, Interruption::Removed);
        self.replaced(id, broadcast, BY_REMOVAL)
    }

    /// Once a broadcast is over, the nodes that were held back have no more use for its content.
    pub(super) fn release_held_back(&mut self, ended: &Broadcast) {
        let broadcast = ended.hold.spec.broadcast;
        for (&id, member) in &ended.members {
            if is_ended_by_removal(&member.target.state) {
                self.out.send(self.nodes.session(id), Order::Abandon { broadcast });
            }
        }
    }

    /// `Remove` spares a copy that has no version. A node has one of a content on record if it was held back, or was
    /// down when the version got its number.
    pub(super) fn send_removal(&mut self, id: NodeId, dest: Dest) {
        let Some(node) = self.nodes.get(id) else { return };
        let contents =
            BTreeSet::from_iter(self.versions.of(&dest).iter().filter_map(ChangeRecord::broadcast));
        for broadcast in contents {
            if node.is_source(broadcast) && !node.applied.contains_key(&broadcast) {
                self.out.send(node.session, Order::Abandon { broadcast });
            }
        }
        self.ask_to_remove(id, dest);
    }

    pub(super) fn ask_to_remove(&mut self, id: NodeId, dest: Dest) {
        let Some(node) = self.nodes.get_mut(id).filter(|node| node.session.is_some()) else { return };
        *node.open_removals.entry(dest.clone()).or_default() += 1;
        self.out.send(node.session, Order::Remove(dest));
    }

    /// Only the answer to the last order counts. After an earlier one, the node may have filled the dest again.
    pub(super) fn removed(&mut self, id: NodeId, dest: Dest, result: Result<bool, String>, now: Seconds) {
        let Some(node) = self.nodes.get_mut(id) else { return };
        if let Some(open) = node.open_removals.remove(&dest).filter(|&open| open > 1) {
            node.open_removals.insert(dest, open - 1);
            return;
        }
        self.note_released(id, Some(&dest));
        if result.is_err() && !self.versions.of(&dest).is_empty() {
            self.plan_retry(id, dest.clone(), true, now);
        }
        self.tell_errands(id, &Happening::Removed(dest, result), now);
    }

    /// The state of a node on which the change `by` has replaced the broadcast. A sender that cannot read that state
    /// takes it for a delivery, so it is told in words.
    pub(super) fn replaced(&mut self, id: NodeId, broadcast: BroadcastId, by: &str) -> TargetState {
        let running = self.broadcasts.get(&broadcast).filter(|broadcast| broadcast.is_target(id));
        let sender = running.and_then(|broadcast| broadcast.sender.as_ref()?.session);
        if let (Some(sender), Some(node)) = (sender, self.nodes.get(id))
            && !self.client_has(sender, Feature::Overtaking)
        {
            let text = format!("on {}, {by} has replaced this send, which began earlier", node.name());
            self.out.send(sender, Order::Warning(text));
        }
        TargetState::Replaced(by.into())
    }

    /// A slow send may outlast its own record, if very many changes overtake it.
    pub(super) fn dest_of(&self, broadcast: BroadcastId) -> Option<Dest> {
        let recorded = self.versions.get(broadcast).map(|record| &record.change.dest);
        recorded.or_else(|| Some(&self.broadcasts.get(&broadcast)?.hold.dest)).cloned()
    }

    /// A node that holds the content stays a source.
    fn settle(&mut self, id: NodeId, broadcast: BroadcastId, state: TargetState, now: Seconds) {
        let is_holder = self.nodes.get(id).is_some_and(|node| node.holds(broadcast));
        self.tell_errands(id, &Happening::Settled(broadcast, state.clone()), now);
        self.with(broadcast, |broadcast| match is_holder {
            true => broadcast.set_state(id, state, now),
            false => broadcast.drop_node(id, state, now),
        });
    }
}
