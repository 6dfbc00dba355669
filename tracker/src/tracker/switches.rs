//! Which version a `switch` puts on each node, and the changes that record it.

use std::collections::{BTreeMap, BTreeSet};

use strew_protocol::{
    Invalid, Seconds,
    control::{Change, Version},
    dest::Dest,
    invalid,
    name::Name,
    selector::Selector,
    spec::{NodeId, Spec},
};

use super::{
    Tracker,
    errands::{Plan, meant_for_none},
};
use crate::{membership::Node, versions::ChangeRecord};

type Content = (Spec, Version);

/// The targets that follow one change now, and go back to one version.
#[derive(Clone)]
struct Group {
    undone: Change,
    content: Content,
    nodes: Vec<NodeId>,
}

impl Tracker {
    /// One change for all targets. Without content, it is an `rm`.
    pub(super) fn plan_for_all(
        &mut self,
        change: &Change,
        content: Option<Content>,
        targets: &[(NodeId, Name)],
        now: Seconds,
    ) -> Plan {
        let record = self.new_record(change.clone(), content, now);
        Plan { steps: vec![(record, targets.iter().map(|&(id, _)| id).collect())], failures: Vec::new() }
    }

    /// `None` means that a holder may be about to join.
    pub(super) fn plan_switch(
        &mut self,
        change: &Change,
        number: u64,
        targets: &[(NodeId, Name)],
        now: Seconds,
    ) -> Result<Option<Plan>, Invalid> {
        let content = match self.held_version(&change.dest, number)? {
            Some(content) => content,
            None if now < self.recovered_at => return Ok(None),
            None => return Err(Invalid(unheld(&change.dest, number))),
        };
        self.check_nesting(&change.dest)?;
        Ok(Some(self.plan_for_all(change, Some(content), targets, now)))
    }

    /// As [`Self::plan_switch`]. Targets that are not meant to hold the dest are left out.
    pub(super) fn plan_switch_back(
        &mut self,
        change: &Change,
        targets: &[(NodeId, Name)],
        now: Seconds,
    ) -> Result<Option<Plan>, Invalid> {
        let dest = &change.dest;
        let mut plan = Plan::default();
        let mut by_serial_and_number = BTreeMap::<_, (&ChangeRecord, Vec<NodeId>)>::new();
        for &(id, _) in targets {
            let node = self.nodes.get(id).expect("it is a target");
            let Some(meant) = self.versions.meant(dest, node).filter(|meant| meant.content.is_some()) else {
                continue;
            };
            match self.number_before(meant, node) {
                Ok(number) => by_serial_and_number
                    .entry((meant.serial, number))
                    .or_insert((meant, Vec::new()))
                    .1
                    .push(id),
                Err(why) => plan.failures.push((id, why)),
            }
        }
        let mut groups = BTreeMap::<u64, Vec<Group>>::new();
        for ((serial, number), (undone, nodes)) in by_serial_and_number {
            match self.held_version(dest, number)? {
                Some(content) => groups.entry(serial).or_default().push(Group {
                    undone: undone.change.clone(),
                    content,
                    nodes,
                }),
                None if now < self.recovered_at => return Ok(None),
                None => plan.failures.extend(nodes.into_iter().map(|id| (id, unheld(dest, number)))),
            }
        }
        if groups.is_empty() {
            let Some((id, why)) = plan.failures.first() else { return Err(meant_for_none(dest)) };
            let name = self.nodes.get(*id).expect("it is a target").name();
            invalid!("no selected node can go back to a previous version of {dest}; {name}: {why}");
        }
        let targets = BTreeSet::from_iter(targets.iter().map(|&(id, _)| id));
        for (selector, group) in self.selectors_for(groups, &targets) {
            let own = Change { selector, ..change.clone() };
            plan.steps.push((self.new_record(own, Some(group.content), now), group.nodes));
        }
        Ok(Some(plan))
    }

    /// The number of the last other content that the node had at the dest. If it no longer knows of one, that is the
    /// last that it was meant to have.
    fn number_before(&self, meant: &ChangeRecord, node: &Node) -> Result<u64, String> {
        let dest = &meant.change.dest;
        if let Some(version) = node.unrecorded_at(dest).filter(|version| version.serial > meant.serial) {
            let number = version.number;
            return Err(format!(
                "it has version {number}, which is newer than the tracker's records; name a version"
            ));
        }
        let records = self.versions.of(dest);
        let was_for_node =
            |record: &ChangeRecord| !record.change.once && node.is_selected(&record.change.selector);
        let removal = records
            .iter()
            .rfind(|record| record.content.is_none() && record.serial < meant.serial && was_for_node(record));
        let removed_at = removal.map_or(0, |removal| removal.serial);
        let others = records.iter().filter(|record| record.content.is_some() && record.id() != meant.id());
        let delivered =
            others.clone().filter_map(|record| Some((*node.delivered_by.get(&record.broadcast()?)?, record)));
        let had = delivered.filter(|&(serial, _)| serial > removed_at).max_by_key(|&(serial, _)| serial);
        let was_meant = || {
            others
                .clone()
                .rfind(|record| (removed_at..meant.serial).contains(&record.serial) && was_for_node(record))
        };
        let version = had.map(|(_, record)| record).or_else(was_meant).and_then(ChangeRecord::version);
        version.map(|version| version.number).ok_or_else(|| "it has had no other version".into())
    }

    /// The groups are keyed by the serial of the change that they undo, and come back in the order in which their own
    /// changes must take effect.
    ///
    /// Where a change is undone on all nodes that follow it, its largest group takes over its selector. So nodes that
    /// join later do not get what has been rolled back. Other groups are selected by their names, and come last.
    fn selectors_for(
        &self,
        groups: BTreeMap<u64, Vec<Group>>,
        targets: &BTreeSet<NodeId>,
    ) -> Vec<(Selector, Group)> {
        let moving =
            BTreeSet::from_iter(groups.values().flatten().flat_map(|group| group.nodes.iter().copied()));
        let name_of = |&id: &NodeId| self.nodes.get(id).expect("it is a target").name().clone();
        let mut wide = Vec::new();
        let mut by_name = Vec::new();
        for (serial, mut groups) in groups {
            groups.sort_by_key(|group| group.nodes.len());
            let Change { dest, selector, once, .. } = groups[0].undone.clone();
            let staying = Vec::from_iter(
                self.nodes.named().filter(|(id, node)| node.is_selected(&selector) && !moving.contains(id)),
            );
            let is_left_out = |(id, node): &(NodeId, &Node)| {
                !targets.contains(id)
                    && self.versions.meant(&dest, node).is_some_and(|meant| meant.serial == serial)
            };
            let taken_over = self.without_later_changes(&dest, serial, selector.clone());
            if let Some(mut selector) = taken_over.filter(|_| !once && !staying.iter().any(is_left_out)) {
                let stayers = staying.iter().filter(|(_, node)| node.is_selected(&selector));
                let stayers = Selector::of_names(stayers.map(|(id, _)| name_of(id)));
                selector.exceptions.extend((!stayers.names.is_empty()).then_some(stayers));
                let largest = groups.pop().expect("a change is listed for its groups");
                let is_selected =
                    |&id: &NodeId| self.nodes.get(id).is_some_and(|node| node.is_selected(&selector));
                let (inside, outside): (Vec<_>, Vec<_>) =
                    largest.nodes.iter().copied().partition(is_selected);
                groups.extend((!outside.is_empty()).then(|| Group { nodes: outside, ..largest.clone() }));
                wide.push((selector, Group { nodes: inside, ..largest }));
            }
            by_name.extend(
                groups.into_iter().map(|group| (Selector::of_names(group.nodes.iter().map(name_of)), group)),
            );
        }
        wide.extend(by_name);
        wide
    }

    /// Leaves out what later changes select by labels, so that a node which joins there still follows those.
    fn without_later_changes(&self, dest: &Dest, serial: u64, selector: Selector) -> Option<Selector> {
        let later =
            self.versions.of(dest).iter().filter(|record| record.serial > serial && !record.change.once);
        let mut exceptions = Vec::new();
        for record in later.filter(|record| record.change.selector.names.is_empty()) {
            let exception = Selector { exceptions: Vec::new(), ..record.change.selector.clone() };
            if !exceptions.contains(&exception) && !selector.exceptions.contains(&exception) {
                exceptions.push(exception);
            }
        }
        selector.except(exceptions).ok()
    }

    fn new_record(&mut self, change: Change, content: Option<Content>, now: Seconds) -> ChangeRecord {
        ChangeRecord {
            change,
            serial: self.versions.begin(now),
            content,
            is_send: false,
            unix_seconds: now as u64,
        }
    }

    /// That version if a live node holds it, or else one of the same content that is held.
    fn held_version(&self, dest: &Dest, number: u64) -> Result<Option<Content>, Invalid> {
        let contents = || self.versions.of(dest).iter().rev().filter_map(|record| record.content.as_ref());
        let Some(named) = contents().find(|(_, version)| version.number == number) else {
            let mut described = self.nodes.named().flat_map(|(_, node)| node.described_at(dest));
            if described.any(|(_, version)| version.number == number) {
                invalid!(
                    "version {number} of {dest} is on some nodes, but not on the tracker's records; send it again"
                );
            }
            invalid!("{dest} has no version {number}; `strew ls {dest}` lists them");
        };
        let equal = contents().filter(|(_, version)| version.seal == named.1.seal);
        let is_held = |(spec, _): &&Content| self.nodes.live_holders(spec.broadcast).next().is_some();
        Ok(std::iter::once(named).chain(equal).find(is_held).cloned())
    }
}

fn unheld(dest: &Dest, number: u64) -> String {
    format!("no live node holds version {number} of {dest}; start one that does, or send it again")
}
