//! Erases the records of dests that have been removed from everywhere.
//!
//! The record of an `rm` is all that makes a node carry it out later, and all that holds back a slow send which began
//! before it. So it stays while a node that may have the dest is down, and while anything runs for the dest.

use std::collections::BTreeSet;

use strew_protocol::{Seconds, dest::Dest};

use super::Tracker;
use crate::{membership::Node, versions::ChangeRecord};

/// A node names its damaged copies just after it has joined.
const JOIN_SETTLED_AFTER: Seconds = 2.0;
/// A node that leaves this soon after an `rm` may have missed it, and may have had a copy that it had yet to report.
const REMOVAL_SETTLED_AFTER: Seconds = 60.0;
/// One round looks at this many pairs of a dest and a node, and at no more than this many dests.
const ROUND_PAIRS_MAX: usize = 1 << 20;
const ROUND_DESTS_MAX: usize = 2048;

/// Both sets are limited to dests that are on record.
#[derive(Default)]
pub struct Forgetting {
    /// The dests to look at in the next round.
    due: BTreeSet<Dest>,
    /// Removed dests that some node may still have. They are due again when a node drops one, or comes or goes.
    held: BTreeSet<Dest>,
    not_before: Seconds,
}

impl Forgetting {
    pub fn handle_join(&mut self, now: Seconds) {
        self.not_before = now + JOIN_SETTLED_AFTER;
        self.review_held();
    }

    pub fn review_held(&mut self) {
        self.due.extend(std::mem::take(&mut self.held));
    }
}

impl Tracker {
    /// Call it when something has ended that may have kept a removed dest on record.
    pub(super) fn consider_forgetting(&mut self, dest: &Dest) {
        if self.versions.of(dest).iter().any(|record| record.content.is_none()) {
            self.forgetting.held.remove(dest);
            self.forgetting.due.insert(dest.clone());
        }
    }

    pub(super) fn forget_removed(&mut self, now: Seconds) {
        if now < self.forgetting.not_before {
            return;
        }
        let count = (ROUND_PAIRS_MAX / (self.nodes.all().count() + 1)).clamp(1, ROUND_DESTS_MAX);
        let in_errands: BTreeSet<_> = self.errands.values().map(|errand| &errand.dest).collect();
        let round = self.forgetting.due.extract_if(.., |dest| !in_errands.contains(dest)).take(count);
        for dest in Vec::from_iter(round) {
            if self.versions.in_force(&dest).next().is_some() || self.broadcasts.of(&dest).next().is_some() {
                continue;
            }
            let contents: Vec<_> =
                self.versions.of(&dest).iter().filter_map(ChangeRecord::broadcast).collect();
            let began = |record: &ChangeRecord| record.serial as Seconds / 1e3;
            let first = self.versions.of(&dest).first().map_or(0.0, began);
            let last = self.versions.of(&dest).last().map_or(0.0, began);
            let may_have_it = |node: &Node| {
                contents.iter().any(|&content| node.is_source(content))
                    || node.described_at(&dest).next().is_some()
                    || node.may_have_left_within(first..last + REMOVAL_SETTLED_AFTER)
            };
            if self.nodes.all().any(|(_, node)| may_have_it(node)) {
                self.forgetting.held.insert(dest);
                continue;
            }
            self.versions.forget(&dest, &mut self.out);
            self.nodes.forget_contents(&contents);
        }
    }
}
