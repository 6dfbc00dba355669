//! Content without a path: bundles and values. It lives in the nodes' caches, and is on record for as long as one
//! holds it.

use std::collections::{BTreeMap, BTreeSet};

use strew_protocol::{
    Invalid, Seconds,
    control::{Change, Found, Holding, Order, Wanted},
    dest::Dest,
    hash::Id,
    invalid,
    manifest::Seal,
    spec::{BroadcastId, NodeId, Spec},
};

use super::Tracker;
use crate::{outbox::SessionId, versions::ChangeRecord};

const SWEEP_INTERVAL: Seconds = 60.0;
/// No value is published beyond this many dests of all kinds.
const DESTS_MAX: usize = 100_000;
const RELEASES_MAX: usize = 4096;

#[derive(Default)]
pub struct Hidden {
    sweep_at: Seconds,
    unheld_since: BTreeMap<Dest, Seconds>,
    /// By who has asked, with the nodes that have yet to drop their copies.
    releases: BTreeMap<(SessionId, u64), (Dest, BTreeSet<NodeId>)>,
}

impl Tracker {
    /// Whether a live node holds content with this id.
    pub fn is_held(&self, id: Id) -> bool {
        // Any publisher can claim the id for a dest of its own, but only an admin can send a bundle.
        self.versions
            .find(&Wanted::Id(id))
            .filter(|hold| hold.dest.is_hidden())
            .any(|hold| self.nodes.live_holders(hold.spec.broadcast).next().is_some())
    }

    pub(super) fn publish(
        &mut self,
        id: NodeId,
        spec: Spec,
        seal: Seal,
        now: Seconds,
    ) -> Result<Found, Invalid> {
        let (broadcast, dest) = (spec.broadcast, Dest::value(id, spec.broadcast));
        spec.plan.check()?;
        match self.versions.get(broadcast) {
            Some(known) if known.change.dest == dest => {}
            None if self.versions.dest_count() >= DESTS_MAX => {
                invalid!("a cluster has at most {DESTS_MAX} values and dests; destroy some")
            }
            None if !self.broadcasts.contains(broadcast) => {
                let change = Change { once: true, ..Change::new(dest, Default::default()) };
                let serial = self.versions.begin(now);
                self.versions.commit(change, spec, seal, serial, now, &mut self.out);
            }
            _ => invalid!("the value's number is taken"),
        }
        if let Some(node) = self.nodes.get_mut(id) {
            node.holdings.insert(broadcast, Holding::Stored);
            node.damaged.remove(&broadcast);
        }
        self.handle_new_holder(broadcast, now);
        Ok(self.find(id, &Wanted::Broadcast(broadcast), now))
    }

    /// `None` means that the answer comes later. An admin may release any value.
    pub(super) fn release(
        &mut self,
        asker: (SessionId, u64),
        may: impl Fn(NodeId) -> bool,
        broadcast: BroadcastId,
        destroys: bool,
        now: Seconds,
    ) -> Result<Option<Found>, Invalid> {
        if self.hidden.releases.contains_key(&asker) {
            return Ok(None);
        }
        let Some(dest) = self.versions.get(broadcast).map(|record| record.change.dest.clone()) else {
            return Ok(Some(Found::Gone));
        };
        let Some(publisher) = dest.publisher().filter(|&publisher| may(publisher)) else {
            invalid!(
                "only the node that has published a value, or an admin key, may unpersist or destroy it"
            );
        };
        if self.hidden.releases.len() >= RELEASES_MAX {
            invalid!("{RELEASES_MAX} values are being released already; try again later");
        }
        // Nodes that are on their way back must not miss it.
        if now < self.recovered_at && self.nodes.all().any(|(_, node)| node.session.is_none()) {
            return Ok(Some(Found::NotYet));
        }
        if !destroys && !self.nodes.live_holders(broadcast).any(|(id, _)| id == publisher) {
            invalid!(
                "its publisher no longer has it, so the other copies stay; destroy it if it is no longer needed"
            );
        }
        let mut doomed = BTreeSet::from_iter(
            self.nodes.live_sources(broadcast).map(|(id, _)| id).filter(|&id| destroys || id != publisher),
        );
        if destroys {
            self.versions.erase(&dest, &mut self.out);
            if let Some(ended) = self.broadcasts.remove(&broadcast) {
                doomed.extend(ended.members.keys().filter(|&&id| self.nodes.session(id).is_some()));
                self.past.add(&ended, &self.nodes, now);
            }
        }
        if doomed.is_empty() {
            return Ok(Some(Found::Released));
        }
        doomed.iter().for_each(|&id| self.ask_to_remove(id, dest.clone()));
        self.hidden.releases.insert(asker, (dest, doomed));
        Ok(None)
    }

    /// The node has removed that dest, or without one has left.
    pub(super) fn note_released(&mut self, id: NodeId, removed: Option<&Dest>) {
        self.hidden.releases.retain(|&(session, request), (dest, awaited)| {
            if removed.is_none_or(|removed| removed == dest) && awaited.remove(&id) && awaited.is_empty() {
                self.out.send(session, Order::Found { request, answer: Found::Released });
            }
            !awaited.is_empty()
        });
    }

    /// Holdings are not stored, so a record stays until every node would be back or forgotten.
    pub(super) fn sweep_hidden(&mut self, now: Seconds) {
        if now < self.hidden.sweep_at.max(self.recovered_at) {
            return;
        }
        self.hidden.sweep_at = now + SWEEP_INTERVAL;
        self.unavailable.retain(|broadcast| self.versions.get(broadcast).is_some());
        let held = self.nodes.all().flat_map(|(_, node)| node.holdings.keys().chain(&node.damaged));
        let in_use: BTreeSet<_> = held.copied().chain(self.broadcasts.ids()).collect();
        let is_unused = |dest: &&_| {
            !self.versions.of(dest).iter().filter_map(ChangeRecord::broadcast).any(|id| in_use.contains(&id))
        };
        let since = |dest: &Dest| (dest.clone(), self.hidden.unheld_since.get(dest).copied().unwrap_or(now));
        self.hidden.unheld_since =
            self.versions.dests().filter(|dest| dest.is_hidden()).filter(is_unused).map(since).collect();
        for (dest, _) in
            self.hidden.unheld_since.extract_if(.., |_, since| *since + self.settings.forget_after < now)
        {
            self.versions.erase(&dest, &mut self.out);
        }
    }
}
