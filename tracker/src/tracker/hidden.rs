//! Content without a path: it lives in the nodes' caches, and is on record for as long as one holds it.

use std::collections::BTreeSet;

use strew_protocol::{Seconds, control::Wanted, hash::Id};

use super::Tracker;
use crate::versions::ChangeRecord;

const SWEEP_INTERVAL: Seconds = 60.0;

impl Tracker {
    /// Whether a live node holds content with this id.
    pub fn is_held(&self, id: Id) -> bool {
        let versions = self.versions.find(&Wanted::Id(id));
        versions.iter().any(|hold| self.nodes.live_holders(hold.spec.broadcast).next().is_some())
    }

    /// Holdings are not stored, so the first sweep waits until every node is back or forgotten.
    pub(super) fn sweep_hidden(&mut self, now: Seconds) {
        if now < self.sweep_at {
            return;
        }
        self.sweep_at = now + SWEEP_INTERVAL;
        let held = self.nodes.all().flat_map(|(_, node)| node.holdings.keys());
        let in_use: BTreeSet<_> = held.chain(self.broadcasts.keys()).collect();
        let is_unused = |dest: &&_| {
            !self.versions.of(dest).iter().filter_map(ChangeRecord::broadcast).any(|id| in_use.contains(&id))
        };
        let unused: Vec<_> =
            self.versions.dests().filter(|dest| dest.is_hidden()).filter(is_unused).cloned().collect();
        unused.iter().for_each(|dest| drop(self.versions.erase(dest, &mut self.out)));
    }
}
