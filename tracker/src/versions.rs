//! The numbered changes to each dest, and which of them a node should hold.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strew_protocol::{
    Seconds,
    control::{Change, Hold, Holding, Version, Wanted},
    dest::Dest,
    manifest::Seal,
    spec::{BroadcastId, Spec},
};

use crate::{
    membership::Node,
    outbox::{Outbox, Record, RecordKey},
};

/// Beyond this many versions of a dest, old ones that no node could want are forgotten.
const HISTORY: usize = 100;

pub struct Versions {
    ledger: u64,
    /// Oldest first.
    dests: BTreeMap<Dest, Vec<VersionRecord>>,
    dest_of: BTreeMap<BroadcastId, Dest>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct VersionRecord {
    pub change: Change,
    pub spec: Spec,
    pub version: Version,
    pub unix_seconds: u64,
}

impl VersionRecord {
    pub fn hold(&self) -> Hold {
        let Change { dest, force, .. } = self.change.clone();
        Hold { spec: self.spec.clone(), dest, force, version: Some(self.version) }
    }
}

impl Versions {
    pub fn new(ledger: u64, mut records: Vec<VersionRecord>) -> Self {
        let mut versions = Self { ledger, dests: BTreeMap::new(), dest_of: BTreeMap::new() };
        records.sort_by_key(|record| record.version.number);
        records.into_iter().for_each(|record| versions.insert(record));
        versions
    }

    pub fn commit(
        &mut self,
        change: Change,
        spec: Spec,
        seal: Seal,
        now: Seconds,
        out: &mut Outbox,
    ) -> Version {
        let number = self.of(&change.dest).last().map_or(0, |last| last.version.number) + 1;
        let (dest, version) = (change.dest.clone(), Version { ledger: self.ledger, number, seal });
        let record = VersionRecord { change, spec, version, unix_seconds: now as u64 };
        out.save(Record::Version(record.clone()));
        self.insert(record);
        self.trim(&dest, out);
        version
    }

    fn insert(&mut self, record: VersionRecord) {
        self.dest_of.insert(record.spec.broadcast, record.change.dest.clone());
        self.dests.entry(record.change.dest.clone()).or_default().push(record);
    }

    fn trim(&mut self, dest: &Dest, out: &mut Outbox) {
        let Some(records) = self.dests.get_mut(dest) else { return };
        for index in (0..records.len().saturating_sub(HISTORY)).rev() {
            let old = &records[index].change;
            let covers = |new: &Change| new.selector == old.selector || new.selector == Default::default();
            if records[index + 1..].iter().any(|new| covers(&new.change) && (old.once || !new.change.once)) {
                let broadcast = records.remove(index).spec.broadcast;
                self.dest_of.remove(&broadcast);
                out.erase(RecordKey::Version(broadcast));
            }
        }
    }

    pub fn of(&self, dest: &Dest) -> &[VersionRecord] {
        self.dests.get(dest).map_or(&[], Vec::as_slice)
    }

    pub fn get(&self, broadcast: BroadcastId) -> Option<&VersionRecord> {
        self.of(self.dest_of.get(&broadcast)?).iter().find(|record| record.spec.broadcast == broadcast)
    }

    pub fn dests(&self) -> impl Iterator<Item = &Dest> {
        self.dests.keys()
    }

    /// The newest change that selects the node, unless that or a later one is at the dest.
    pub fn missing(&self, dest: &Dest, node: &Node) -> Option<&VersionRecord> {
        let is_delivered =
            |record: &VersionRecord| node.holdings.get(&record.spec.broadcast) == Some(&Holding::Delivered);
        let mut newer = self.of(dest).iter().rev().take_while(|record| !is_delivered(record));
        newer.find(|record| !record.change.once && node.is_selected(&record.change.selector))
    }

    /// The versions that would do, the best first.
    pub fn find(&self, what: &Wanted) -> Vec<&VersionRecord> {
        match what {
            Wanted::Dest(dest) => {
                let records = self.of(dest);
                let newest = records.last().map(|record| record.version.seal);
                records.iter().rev().filter(|record| Some(record.version.seal) == newest).collect()
            }
            Wanted::Id(id) => {
                self.dests.values().flatten().rev().filter(|r| r.version.seal.id == *id).collect()
            }
            Wanted::Broadcast(broadcast) => self.get(*broadcast).into_iter().collect(),
        }
    }
}
