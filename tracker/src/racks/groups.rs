//! Sorts nodes into groups, going by evidence for and against each pair.

use std::collections::{BTreeMap, BTreeSet};

use strew_protocol::spec::NodeId;

/// Each group is known by one of its nodes.
#[derive(Default)]
pub struct Groups {
    group_of: BTreeMap<NodeId, NodeId>,
    members: BTreeMap<NodeId, BTreeSet<NodeId>>,
    /// Between two groups, the sum of their pairs' weights.
    bonds: BTreeMap<NodeId, BTreeMap<NodeId, f64>>,
}

impl Groups {
    /// Joins groups along pairs of positive weight, the strongest first, unless the other pairs between them
    /// outweigh those.
    pub fn new(pairs: impl Iterator<Item = ([NodeId; 2], f64)> + Clone) -> Self {
        let mut groups = Self::default();
        for (pair, weight) in pairs.clone() {
            for node in pair {
                groups.group_of.insert(node, node);
                groups.members.entry(node).or_default().insert(node);
            }
            groups.add_bond(pair, weight);
        }
        let mut near: Vec<_> = pairs.filter(|&(_, weight)| weight > 0.0).collect();
        near.sort_by(|a, b| b.1.total_cmp(&a.1));
        // A pair that was outweighed at first may win once its groups have grown.
        for &(pair, _) in near.iter().chain(&near) {
            groups.join_if_bonded(pair);
        }
        groups
    }

    /// Each node, with the lowest node of its group.
    pub fn leaders(&self) -> BTreeMap<NodeId, NodeId> {
        let leader = |group: &NodeId| *self.members[group].first().expect("no group is empty");
        self.group_of.iter().map(|(&node, group)| (node, leader(group))).collect()
    }

    pub fn sizes(&self) -> impl Iterator<Item = usize> {
        self.members.values().map(BTreeSet::len)
    }

    /// Whether anything is known of the paths between the groups of these nodes.
    pub fn have_bond(&self, one: NodeId, other: NodeId) -> bool {
        let groups = self.group_of.get(&one).zip(self.group_of.get(&other));
        groups.is_some_and(|(one, other)| self.bonds[one].contains_key(other))
    }

    fn add_bond(&mut self, [one, other]: [NodeId; 2], weight: f64) {
        for (from, to) in [(one, other), (other, one)] {
            *self.bonds.entry(from).or_default().entry(to).or_default() += weight;
        }
    }

    fn join_if_bonded(&mut self, pair: [NodeId; 2]) {
        let mut groups = pair.map(|node| self.group_of[&node]);
        groups.sort_by_key(|group| self.members[group].len());
        let [small, large] = groups;
        if small == large || self.bonds[&small][&large] <= 0.0 {
            return;
        }
        for (third, weight) in self.bonds.remove(&small).unwrap_or_default() {
            self.bonds.entry(third).or_default().remove(&small);
            if third != large {
                self.add_bond([large, third], weight);
            }
        }
        for node in self.members.remove(&small).unwrap_or_default() {
            self.group_of.insert(node, large);
            self.members.entry(large).or_default().insert(node);
        }
    }
}
