//! Whether content can be fetched at all. Fetches that cannot succeed are ended, and start again when the content's
//! holders change.

use std::collections::{BTreeMap, BTreeSet};

use strew_protocol::{
    Seconds,
    control::TargetState,
    features::Feature,
    spec::{BroadcastId, NodeId},
};

use super::{Tracker, errands::Happening};
use crate::broadcast::{Broadcast, Member};

pub const NO_INTACT_COPY: &str = "no live node holds an intact copy; send it again";
/// A starved node gets another source every few seconds, so it has tried several damaged copies by this time.
const STARVED_TIMEOUT: Seconds = 10.0;

/// Both are limited to content that is on record.
#[derive(Default)]
pub struct Unavailable {
    /// The nodes that are missing the content, and have nobody to fetch it from.
    waiting: BTreeMap<BroadcastId, BTreeSet<NodeId>>,
    /// Content whose present holders have been tried in vain.
    hopeless: BTreeSet<BroadcastId>,
}

impl Unavailable {
    pub fn retain(&mut self, is_on_record: impl Fn(BroadcastId) -> bool) {
        self.waiting.retain(|&broadcast, _| is_on_record(broadcast));
        self.hopeless.retain(|&broadcast| is_on_record(broadcast));
    }

    pub fn is_hopeless(&self, broadcast: BroadcastId) -> bool {
        self.hopeless.contains(&broadcast)
    }
}

impl Tracker {
    /// Whether it is worth a broadcast for this node to try.
    pub(super) fn can_fetch(&self, id: NodeId, broadcast: BroadcastId) -> bool {
        !self.unavailable.is_hopeless(broadcast)
            && (self.nodes.live_sources(broadcast).next().is_some() || self.may_hide_damage(id, broadcast))
    }

    /// A node that cannot report a damaged copy still offers what is intact, for as long as it fetches the rest.
    pub(super) fn may_hide_damage(&self, id: NodeId, broadcast: BroadcastId) -> bool {
        self.nodes.get(id).is_some_and(|node| node.applied.contains_key(&broadcast))
            && !self.node_has(id, Feature::Health)
    }

    pub(super) fn await_holder(&mut self, id: NodeId, broadcast: BroadcastId) {
        self.unavailable.waiting.entry(broadcast).or_default().insert(id);
    }

    /// Takes up all that has waited for a holder of this content.
    pub(super) fn handle_new_holder(&mut self, broadcast: BroadcastId, now: Seconds) {
        self.unavailable.hopeless.remove(&broadcast);
        if let Some(waiting) = self.unavailable.waiting.remove(&broadcast)
            && let Some(dest) = self.dest_of(broadcast)
        {
            for id in waiting {
                self.queue(id, &dest, now);
                self.windows_to_fill.insert(id);
            }
        }
        self.answer_finds_of_content(broadcast, now);
    }

    pub(super) fn end_hopeless_fetches(&mut self, now: Seconds) {
        if now < self.recovered_at {
            return;
        }
        let hopeless = self.broadcasts.values().filter(|broadcast| self.cannot_succeed(broadcast, now));
        let hopeless: Vec<_> = hopeless.map(|broadcast| broadcast.hold.spec.broadcast).collect();
        for id in hopeless {
            self.unavailable.hopeless.insert(id);
            let broadcast = self.broadcasts.get(&id).expect("it was found among the broadcasts");
            let members: Vec<_> =
                broadcast.fetching().map(|(&node, member)| (node, member.delivers)).collect();
            for (node, delivers) in members {
                let state = TargetState::Failed(NO_INTACT_COPY.into());
                self.order_abandon(node, id);
                self.tell_errands(node, &Happening::Settled(id, state.clone()), now);
                self.with(id, |broadcast| broadcast.drop_node(node, state, now));
                if delivers {
                    self.await_holder(node, id);
                    self.windows_to_fill.insert(node);
                }
            }
        }
    }

    fn cannot_succeed(&self, broadcast: &Broadcast, now: Seconds) -> bool {
        let id = broadcast.hold.spec.broadcast;
        let size = broadcast.hold.version.map_or(0, |version| version.seal.size);
        // A member with every byte is about to be a holder, also if it cannot say that it is syncing.
        let is_stuck = |member: &Member| {
            member.watch.is_stalled()
                && (member.target.summary.held_bytes < size.max(1) || member.watch.is_starved(now))
        };
        if broadcast.sender.is_some()
            || broadcast.hold.dest.is_object()
            || broadcast.fetching().next().is_none()
            || !broadcast.fetching().all(|(_, member)| is_stuck(member))
            || self.nodes.live_holders(id).next().is_some()
        {
            return false;
        }
        let has_damaged_source = self.nodes.live_sources(id).next().is_some()
            || broadcast.fetching().any(|(&node, _)| self.may_hide_damage(node, id));
        if !has_damaged_source {
            return true;
        }
        let is_starved =
            |member: &Member| member.watch.is_starved(now) && member.watch.has_lasted(STARVED_TIMEOUT);
        broadcast.damaged_source_added_at.is_none_or(|at| at + STARVED_TIMEOUT <= now)
            && broadcast.fetching().all(|(_, member)| is_starved(member))
    }
}
