//! The copies that the node holds, with an index for each way in which they are looked up.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

use strew_protocol::{
    Seconds,
    control::{Holding, Version},
    dest::Dest,
    hash::Id,
    manifest::Seal,
    spec::BroadcastId,
};

use crate::disk::{CopyName, PerPlace, Place, Record};

/// A program that ends without destroying its values must not fill the cache for good.
const PIN_LIFETIME: Seconds = 7.0 * 86_400.0;
const FIRST: CopyName = CopyName { broadcast: BroadcastId(0), nonce: 0 };
const LAST: CopyName = CopyName { broadcast: BroadcastId(u64::MAX), nonce: u32::MAX };

#[derive(Default)]
pub struct Catalogue {
    copies: BTreeMap<CopyName, CopyInfo>,
    /// The copy at each dest, as of the last look. It may be damaged.
    current: BTreeMap<Dest, CopyName>,
    by_dest: BTreeSet<(Dest, CopyName)>,
    by_id: BTreeSet<(Id, CopyName)>,
    by_size_and_use: BTreeSet<(u64, Micros, CopyName)>,
    by_use: PerPlace<BTreeSet<(Micros, CopyName)>>,
    /// Only those that are intact.
    by_check: BTreeSet<(Micros, CopyName)>,
    bytes: PerPlace<u64>,
    blocks: u64,
}

type Micros = u64;

#[derive(Clone)]
pub struct CopyInfo {
    pub record: Record,
    pub place: Place,
    pub used_at: Seconds,
    pub checked_at: Seconds,
    /// If this process has stored it.
    pub stored_at: Option<Seconds>,
    pub manifest_bytes: u64,
    /// This process has verified it, and has not yet shown it to anyone who could edit it.
    pub is_fresh: bool,
    /// The record on disk is known to say the same.
    pub is_written: bool,
}

/// The best that the node has of a content.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Condition {
    Intact,
    Damaged,
    Absent,
}

#[derive(Default)]
pub struct Usage {
    pub dest_bytes: u64,
    pub cache_bytes: u64,
    pub blocks: u64,
    pub quota: u64,
    /// Under the dest root.
    pub free_bytes: u64,
}

pub struct CopyStatus {
    pub dest: Dest,
    pub version: Option<u64>,
    pub seal: Seal,
    /// `current`, `kept`, `cached`, `pinned` or `damaged`.
    pub state: &'static str,
}

impl CopyInfo {
    /// It is a value that this node has published.
    pub fn is_pinned(&self, now: Seconds) -> bool {
        self.place == Place::Cache && self.record.is_wanted && now - self.used_at < PIN_LIFETIME
    }

    /// Until then, it is only what a send under way has brought.
    pub fn is_version(&self) -> bool {
        self.record.version.is_some() || self.place == Place::Dest && self.record.is_wanted
    }
}

impl Catalogue {
    pub fn insert(&mut self, name: CopyName, copy: CopyInfo) {
        assert_eq!(name.broadcast, copy.record.spec.broadcast, "a copy is named after its broadcast");
        self.unindex(name);
        let Record { dest, seal, spec, is_damaged, .. } = &copy.record;
        self.by_dest.insert((dest.clone(), name));
        self.by_id.insert((seal.id, name));
        self.by_size_and_use.insert((seal.size, micros(copy.used_at), name));
        self.by_use[copy.place].insert((micros(copy.used_at), name));
        if !is_damaged {
            self.by_check.insert((micros(copy.checked_at), name));
        }
        // A record of version 1 has no checksum, so its size may be absurd.
        self.bytes[copy.place] = self.bytes[copy.place].wrapping_add(seal.size);
        self.blocks = self.blocks.wrapping_add(spec.plan.block_size.count(seal.size));
        self.copies.insert(name, copy);
    }

    pub fn remove(&mut self, name: CopyName) -> Option<CopyInfo> {
        let copy = self.unindex(name)?;
        if self.current.get(&copy.record.dest) == Some(&name) {
            self.current.remove(&copy.record.dest);
        }
        Some(copy)
    }

    /// `change` must leave the dest as it is.
    pub fn update(&mut self, name: CopyName, change: impl FnOnce(&mut CopyInfo)) {
        if let Some(mut copy) = self.unindex(name) {
            change(&mut copy);
            self.insert(name, copy);
        }
    }

    fn unindex(&mut self, name: CopyName) -> Option<CopyInfo> {
        let copy = self.copies.remove(&name)?;
        let Record { dest, seal, spec, .. } = &copy.record;
        self.by_dest.remove(&(dest.clone(), name));
        self.by_id.remove(&(seal.id, name));
        self.by_size_and_use.remove(&(seal.size, micros(copy.used_at), name));
        self.by_use[copy.place].remove(&(micros(copy.used_at), name));
        self.by_check.remove(&(micros(copy.checked_at), name));
        self.bytes[copy.place] = self.bytes[copy.place].wrapping_sub(seal.size);
        self.blocks = self.blocks.wrapping_sub(spec.plan.block_size.count(seal.size));
        Some(copy)
    }

    pub fn get(&self, name: CopyName) -> Option<&CopyInfo> {
        self.copies.get(&name)
    }

    fn named(&self, name: CopyName) -> (CopyName, &CopyInfo) {
        (name, &self.copies[&name])
    }

    pub fn all(&self) -> impl Iterator<Item = (CopyName, &CopyInfo)> {
        self.copies.iter().map(|(&name, copy)| (name, copy))
    }

    pub fn of_content(&self, broadcast: BroadcastId) -> impl Iterator<Item = (CopyName, &CopyInfo)> {
        let names = CopyName { broadcast, ..FIRST }..=CopyName { broadcast, ..LAST };
        self.copies.range(names).map(|(&name, copy)| (name, copy))
    }

    pub fn of_dest(&self, dest: &Dest) -> impl Iterator<Item = (CopyName, &CopyInfo)> + use<'_> {
        self.by_dest.range((dest.clone(), FIRST)..=(dest.clone(), LAST)).map(|&(_, name)| self.named(name))
    }

    pub fn with_dest_prefix<'a>(
        &'a self,
        prefix: &'a Dest,
    ) -> impl Iterator<Item = (CopyName, &'a CopyInfo)> {
        let from_prefix = self.by_dest.range((prefix.clone(), FIRST)..);
        from_prefix
            .take_while(|(dest, _)| dest.as_str().starts_with(prefix.as_str()))
            .map(|&(_, name)| self.named(name))
    }

    /// The copies that could lie at the dest.
    pub fn own(&self, dest: &Dest) -> Vec<CopyName> {
        self.of_dest(dest).filter(|(_, copy)| copy.place == Place::Dest).map(|(name, _)| name).collect()
    }

    pub fn with_id(&self, id: Id) -> impl Iterator<Item = (CopyName, &CopyInfo)> {
        self.by_id.range((id, FIRST)..=(id, LAST)).map(|&(_, name)| self.named(name))
    }

    /// The one that was used last comes first.
    pub fn with_size(&self, size: u64) -> impl Iterator<Item = (CopyName, &CopyInfo)> {
        let range = (size, 0, FIRST)..=(size, Micros::MAX, LAST);
        self.by_size_and_use.range(range).rev().map(|&(.., name)| self.named(name))
    }

    /// The one that was used last comes last.
    pub fn in_place(
        &self,
        place: Place,
    ) -> impl DoubleEndedIterator<Item = (CopyName, &CopyInfo)> + ExactSizeIterator {
        self.by_use[place].iter().map(|&(_, name)| self.named(name))
    }

    pub fn longest_unchecked(&self) -> Option<(CopyName, &CopyInfo)> {
        self.by_check.first().map(|&(_, name)| self.named(name))
    }

    /// A copy that is not known to be damaged: the one at the dest, or else one that could go there.
    pub fn intact(&self, broadcast: BroadcastId) -> Option<(CopyName, &CopyInfo)> {
        let intact = self.of_content(broadcast).filter(|(_, copy)| !copy.record.is_damaged);
        intact.min_by_key(|&(name, copy)| (!self.is_current(name), copy.place))
    }

    pub fn condition(&self, broadcast: BroadcastId) -> Condition {
        match self.of_content(broadcast).map(|(_, copy)| copy.record.is_damaged).min() {
            Some(false) => Condition::Intact,
            Some(true) => Condition::Damaged,
            None => Condition::Absent,
        }
    }

    pub fn current(&self, dest: &Dest) -> Option<(CopyName, &CopyInfo)> {
        self.current.get(dest).map(|&name| self.named(name))
    }

    pub fn is_current(&self, name: CopyName) -> bool {
        self.get(name).is_some_and(|copy| self.current.get(&copy.record.dest) == Some(&name))
    }

    /// Returns the copy that was there before.
    pub fn set_current(&mut self, dest: &Dest, name: Option<CopyName>) -> Option<CopyName> {
        match name.filter(|&name| self.get(name).is_some_and(|copy| copy.record.dest == *dest)) {
            Some(name) => self.current.insert(dest.clone(), name),
            None => self.current.remove(dest),
        }
    }

    /// The dests that have a copy at them, in order.
    pub fn delivered_after(&self, dest: Option<&Dest>) -> impl Iterator<Item = (Dest, CopyName)> {
        let start = dest.map_or(Bound::Unbounded, Bound::Excluded);
        self.current.range::<Dest, _>((start, Bound::Unbounded)).map(|(dest, &name)| (dest.clone(), name))
    }

    pub fn next_sequence(&self, dest: &Dest) -> u64 {
        self.of_dest(dest).map(|(_, copy)| copy.record.sequence).max().unwrap_or(0).saturating_add(1)
    }

    pub fn bytes(&self, place: Place) -> u64 {
        self.bytes[place]
    }

    pub fn blocks(&self) -> u64 {
        self.blocks
    }

    /// Objects are left out, since an older tracker would have them deleted.
    pub fn holdings(&self) -> BTreeMap<BroadcastId, Holding> {
        let mut holdings = BTreeMap::new();
        for (name, copy) in
            self.all().filter(|(_, copy)| !copy.record.is_damaged && !copy.record.dest.is_object())
        {
            let holding = holdings.entry(name.broadcast).or_insert(Holding::Stored);
            if let Some(Version { serial, .. }) = copy.record.version.filter(|_| self.is_current(name)) {
                *holding = Holding::Delivered { serial };
            }
        }
        holdings
    }

    /// The changes that the node has been ordered to apply, also those whose content has gone bad since.
    pub fn applied(&self) -> Vec<(BroadcastId, u64)> {
        let wanted = self.all().filter(|(_, copy)| copy.record.is_wanted);
        let mut applied = Vec::from_iter(
            wanted.filter_map(|(name, copy)| Some((name.broadcast, copy.record.version?.serial))),
        );
        applied.sort();
        applied
    }

    pub fn statuses(&self, now: Seconds) -> Vec<CopyStatus> {
        let status = |(name, copy): (CopyName, &CopyInfo)| CopyStatus {
            dest: copy.record.dest.clone(),
            version: copy.record.version.map(|version| version.number),
            seal: copy.record.seal,
            state: match copy.place {
                _ if copy.record.is_damaged => "damaged",
                Place::Cache if copy.is_pinned(now) => "pinned",
                Place::Cache => "cached",
                Place::Dest if self.is_current(name) => "current",
                Place::Dest => "kept",
            },
        };
        self.all().map(status).collect()
    }
}

fn micros(time: Seconds) -> Micros {
    (time * 1e6) as Micros
}
