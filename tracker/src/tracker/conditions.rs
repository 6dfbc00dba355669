//! How many nodes do not have what they should, for alerts.

use strew_protocol::Seconds;

use super::Tracker;
use crate::membership::Node;

/// One call looks at about this many pairs of a node and a dest.
const PAIRS_MAX: usize = 1 << 18;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Conditions {
    /// Nodes that lack a version which they should have at its dest, for whatever reason.
    pub behind: u32,
    /// Nodes that have tried in vain to get such a version, or that have trouble with their folders or disks.
    pub failing: u32,
    /// Nodes on which a version was at its dest, and has been found changed or gone.
    pub damaged: u32,
    /// The longest that any node has been behind.
    pub behind_seconds: Seconds,
}

impl Tracker {
    /// Adds some nodes to the `sum`, from the one at position `first` on. Returns where to go on, if more are left.
    pub fn add_conditions(&self, sum: &mut Conditions, first: usize, now: Seconds) -> Option<usize> {
        let count = (PAIRS_MAX / (self.versions.dest_count() + 1)).max(1);
        let mut nodes = self.nodes.named().skip(first);
        for (_, node) in nodes.by_ref().take(count) {
            self.add_condition(sum, node, now);
        }
        nodes.next().map(|_| first + count)
    }

    fn add_condition(&self, sum: &mut Conditions, node: &Node, now: Seconds) {
        let mut is_behind = false;
        let mut is_damaged = false;
        let mut is_failing = node.troubles.iter().any(|trouble| !trouble.is_over);
        let dests = self.versions.dests().filter(|dest| !dest.is_hidden());
        for record in dests.filter_map(|dest| self.versions.lacked(dest, node)) {
            let broadcast = record.broadcast().expect("only a version is lacked");
            let fault = node.faults.get(&broadcast);
            is_behind = true;
            is_damaged |= fault.is_some();
            is_failing |= node.failures.contains_key(&broadcast);
            let since =
                (record.unix_seconds as Seconds).max(fault.map_or(node.known_since, |fault| fault.since));
            sum.behind_seconds = sum.behind_seconds.max(now - since);
        }
        sum.behind += u32::from(is_behind);
        sum.failing += u32::from(is_failing);
        sum.damaged += u32::from(is_damaged);
    }
}
