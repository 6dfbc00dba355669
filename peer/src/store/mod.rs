//! The content that a peer holds: versions under the dest root, and a cache in the data folder. All
//! of it blocks.
//!
//! A copy is three names in a store folder: the content, its `.manifest` and its `.record`. The record
//! comes last and goes first, so whatever lacks one is unfinished. Files serve here in place of a
//! database, which would need room on a full disk to forget anything.

mod dests;
mod inventory;
mod parts;
mod room;
mod root;
mod sweeper;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use strew_protocol::{
    Invalid,
    control::{Hold, Holding, Version, Wanted, v1},
    dest::Dest,
    frame,
    manifest::Seal,
    spec::{BroadcastId, Spec},
};
use tracing::warn;

pub use self::{
    inventory::{CopyStatus, Usage},
    sweeper::delete,
};
use self::{parts::Part, root::Root, sweeper::Sweeper};
use crate::{
    local::{About, Held},
    reuse::Donor,
};

/// A program that ends without destroying its values must not fill the cache for good.
const PIN_LIFETIME: Duration = Duration::from_secs(7 * 86_400);
const CACHE_FOLDER: &str = "cache";
/// By default, the cache may take one part in this many of its file system.
const QUOTA_PARTS: u64 = 4;
/// New content draws on this many versions of its own dest, and on as many others.
const DONORS_MAX: usize = 8;
/// The manifests of those others may have one byte for this many of the new content.
const DONOR_BYTES_RATIO: u64 = 32;

pub struct Store {
    dests: Root,
    cache: Root,
    quota: u64,
    /// By name. A damaged copy and its replacement are of one broadcast.
    copies: BTreeMap<String, Copy>,
    parts: BTreeMap<BroadcastId, Part>,
    /// Oldest first.
    abandoned: Vec<Part>,
    /// Verified by this process, and not yet shown to anyone who could edit them.
    fresh: BTreeSet<String>,
    /// Removed or withdrawn since [`Store::take_dropped`].
    dropped: Vec<(BroadcastId, String)>,
    sweeper: Sweeper,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Dest,
    Cache,
}

struct Copy {
    record: Record,
    place: Place,
    used_at: SystemTime,
    checked_at: SystemTime,
    /// If this process has stored it.
    stored_at: Option<SystemTime>,
    manifest_bytes: u64,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Record {
    spec: Spec,
    dest: Dest,
    seal: Seal,
    /// From the last change that named it.
    version: Option<v1::Version>,
    /// It has been ordered to the dest. In the cache: this node has published it.
    is_wanted: bool,
    /// It is neither served nor delivered. It stays while it is at the dest, and as a donor.
    is_damaged: bool,
    /// Orders a dest's copies by when they were last stored or delivered.
    sequence: u64,
}

/// A copy that is not known to be damaged.
pub struct Found {
    pub name: String,
    pub path: PathBuf,
    pub place: Place,
    pub is_fresh: bool,
    pub is_at_dest: bool,
}

impl Store {
    /// Clears away whatever an earlier process left that cannot be resumed.
    pub fn open(data_dir: &Path, dest_root: &Path, quota: Option<u64>) -> Result<Self, Invalid> {
        let (dests, cache) =
            (Root::open(dest_root, "--dest-root")?, Root::open(&data_dir.join(CACHE_FOLDER), "--data-dir")?);
        let quota = quota.unwrap_or_else(|| cache.size().map_or(u64::MAX, |size| size / QUOTA_PARTS));
        let (copies, parts, abandoned, fresh, dropped) = Default::default();
        let mut store =
            Self { dests, cache, quota, copies, parts, abandoned, fresh, dropped, sweeper: Sweeper::start() };
        for place in [Place::Dest, Place::Cache] {
            store.load(place).map_err(|error| {
                Invalid(format!("cannot read {}: {error}", store.root(place).path().display()))
            })?;
        }
        store.evict(0, &[])?;
        Ok(store)
    }

    fn load(&mut self, place: Place) -> io::Result<()> {
        let (root, mut copies) = (self.root(place), BTreeMap::new());
        let names = root.list()?;
        for name in names.iter().filter_map(|name| name.strip_suffix(".record")) {
            let record = frame::decode(&root.read(name, "record")?).map_err(|error| {
                io::Error::other(format!("{name}.record: {error}; delete that file to give up the version"))
            })?;
            let [(used_at, manifest_bytes), (checked_at, _)] = ["manifest", "record"]
                .map(|kind| root.facts(name, kind).unwrap_or((SystemTime::UNIX_EPOCH, 0)));
            if names.contains(name) {
                copies.insert(
                    name.to_owned(),
                    Copy { record, place, used_at, checked_at, stored_at: None, manifest_bytes },
                );
            }
        }
        let mut abandoned = BTreeMap::new();
        for name in names.iter().filter_map(|name| name.strip_suffix(".part")) {
            match root.read(name, "part").ok().and_then(|bytes| frame::decode(&bytes).ok()) {
                Some(label) if names.contains(name) && !copies.contains_key(name) => {
                    abandoned.insert(name, Part::left(name.into(), place, label, SystemTime::now()));
                }
                _ => root.discard(&format!("{name}.part")),
            }
        }
        for name in &names {
            let (stem, kind) = name.split_once('.').unwrap_or((name, ""));
            let is_kept = match kind {
                // A newer version may keep files here that this one does not know.
                _ if !parts::is_content_name(stem) => true,
                "part" => true,
                "staged" | "link" => false,
                "record" | "manifest" => copies.contains_key(stem),
                _ => copies.contains_key(stem) || abandoned.contains_key(stem),
            };
            if !is_kept {
                self.sweeper.delete(root.path_of(name));
            }
        }
        self.copies.extend(copies);
        self.abandoned.extend(abandoned.into_values());
        Ok(())
    }

    pub fn folders(&self) -> [PathBuf; 2] {
        [&self.dests, &self.cache].map(|root| root.path_of(""))
    }

    pub fn holdings(&self) -> Vec<(BroadcastId, Holding)> {
        let mut holdings = BTreeMap::new();
        for (name, copy @ Copy { record, .. }) in
            self.copies.iter().filter(|(_, copy)| !copy.record.is_damaged)
        {
            let holding = holdings.entry(copy.broadcast()).or_insert(Holding::Stored);
            if let Some(Version { serial, .. }) = record.version.filter(|_| self.is_at_dest(name, copy)) {
                *holding = Holding::Delivered { serial };
            }
        }
        holdings.into_iter().collect()
    }

    pub fn applied(&self) -> Vec<(BroadcastId, u64)> {
        let wanted = self.copies.values().filter(|copy| copy.record.is_wanted);
        let mut applied: Vec<_> =
            wanted.filter_map(|copy| Some((copy.broadcast(), copy.record.version?.serial))).collect();
        applied.sort();
        applied
    }

    pub fn find(&self, broadcast: BroadcastId) -> Option<Found> {
        let (name, copy) = self.best(|copy| copy.broadcast() == broadcast)?;
        Some(Found {
            name: name.clone(),
            path: self.root(copy.place).path_of(name),
            place: copy.place,
            is_fresh: self.fresh.contains(name),
            is_at_dest: self.is_at_dest(name, copy),
        })
    }

    /// Whether this content has ever been ordered to its dest here.
    pub fn was_wanted(&self, broadcast: BroadcastId) -> bool {
        self.copies.values().any(|copy| copy.broadcast() == broadcast && copy.record.is_wanted)
    }

    /// For a `get`. Of a dest, only the version that lies there counts. If that is damaged, the error
    /// says which it is.
    pub fn lend(&mut self, what: &Wanted) -> Result<Held, Option<BroadcastId>> {
        let broadcast = match what {
            Wanted::Dest(dest) => self.current(dest).ok_or(None)?.1.broadcast(),
            Wanted::Id(id) => self
                .best(|copy| copy.record.seal.id == *id && copy.record.dest.publisher().is_none())
                .ok_or(None)?
                .1
                .broadcast(),
            Wanted::Broadcast(broadcast) => *broadcast,
        };
        let Found { name, path, place, .. } = self.find(broadcast).ok_or(Some(broadcast))?;
        self.fresh.remove(&name);
        self.root(place).touch(&name, "manifest");
        let Copy { record, used_at, .. } = self.copies.get_mut(&name).ok_or(None)?;
        *used_at = SystemTime::now();
        let version = record.version.map(|version| version.number);
        Ok(Held { about: About { broadcast, dest: record.dest.clone(), version, seal: record.seal }, path })
    }

    /// The copies that new content is likely to share bytes with, the likeliest first.
    pub fn donors(&self, hold: &Hold) -> Vec<Donor> {
        let size = hold.version.map(|version| version.seal.size).or(hold.spec.plan.size);
        let mut copies: Vec<_> = self.copies.iter().collect();
        copies.sort_by_key(|(_, copy)| {
            (copy.record.is_damaged, Some(copy.record.seal.size) != size, Reverse(copy.used_at))
        });
        let (kin, others): (Vec<_>, Vec<_>) =
            copies.into_iter().partition(|(_, copy)| copy.record.dest == hold.dest);
        let mut budget = (size.unwrap_or(0) / DONOR_BYTES_RATIO).max(64 << 10);
        let affordable = others.into_iter().filter(|(_, copy)| {
            let rest = budget.checked_sub(copy.manifest_bytes);
            budget = rest.unwrap_or(budget);
            rest.is_some() || Some(copy.record.seal.size) == size
        });
        let donor = |(name, copy): (&String, &Copy)| Donor::Whole {
            path: self.root(copy.place).path_of(name),
            is_kin: copy.record.dest == hold.dest,
        };
        kin.into_iter().take(DONORS_MAX).chain(affordable.take(DONORS_MAX)).map(donor).collect()
    }

    /// Takes in a part, which must be whole and synced, as must its manifest.
    pub fn finish(&mut self, hold: &Hold, seal: Seal, pins: bool) -> Result<(), Invalid> {
        let Hold { spec, dest, version, .. } = hold.clone();
        let Some(&Part { ref name, place, .. }) = self.parts.get(&spec.broadcast) else { return Ok(()) };
        // Without a version, it goes when the tracker no longer knows it.
        let version = version.filter(|_| !dest.is_hidden());
        let (name, root, is_wanted) =
            (name.clone(), self.root(place), pins || place == Place::Dest && version.is_some());
        let record = Record {
            spec,
            dest,
            seal,
            version,
            is_wanted,
            is_damaged: false,
            sequence: self.next_sequence(&name),
        };
        let written =
            root.write_record(&name, &frame::encode(&record)).and_then(|()| root.facts(&name, "manifest"));
        let (_, manifest_bytes) = written.map_err(|error| root.failed(&error))?;
        self.end_part(hold.spec.broadcast);
        let now = SystemTime::now();
        self.copies.insert(
            name.clone(),
            Copy { record, place, used_at: now, checked_at: now, stored_at: Some(now), manifest_bytes },
        );
        self.fresh.insert(name);
        Ok(())
    }

    /// The copy that has gone unchecked longest, if that is at least `age`.
    pub fn due_for_check(&self, age: Duration) -> Option<(String, PathBuf)> {
        let intact = self.copies.iter().filter(|(_, copy)| !copy.record.is_damaged);
        let (name, copy) = intact.min_by_key(|(_, copy)| copy.checked_at)?;
        let is_due = copy.checked_at.elapsed().unwrap_or_else(|ahead| ahead.duration()) >= age;
        is_due.then(|| (name.clone(), self.root(copy.place).path_of(name)))
    }

    pub fn dest_of(&self, name: &str) -> Option<Dest> {
        self.copies.get(name).map(|copy| copy.record.dest.clone())
    }

    pub fn note_checked(&mut self, name: &str) {
        if let Some(copy) = self.copies.get_mut(name) {
            copy.checked_at = SystemTime::now();
            let place = copy.place;
            self.root(place).touch(name, "record");
        }
    }

    /// Stops holding a copy whose bytes have changed. At a dest it stays as its editor left it.
    pub fn withdraw(&mut self, name: &str) {
        let Some(copy) = self.copies.get_mut(name).filter(|copy| !copy.record.is_damaged) else { return };
        copy.record.is_damaged = true;
        let (broadcast, place, bytes) = (copy.broadcast(), copy.place, frame::encode(&copy.record));
        self.dropped.push((broadcast, name.into()));
        if place == Place::Cache {
            return self.remove(name);
        }
        // Otherwise the damage is found again after a restart.
        let _ = self.dests.write_record(name, &bytes);
    }

    fn rewrite(&mut self, name: &str, record: Record) -> Result<(), Invalid> {
        if let Some(copy) = self.copies.get_mut(name).filter(|copy| copy.record != record) {
            self.dests
                .write_record(name, &frame::encode(&record))
                .map_err(|error| self.dests.failed(&error))?;
            copy.record = record;
        }
        Ok(())
    }

    fn remove(&mut self, name: &str) {
        let path = self.copies.get(name).map(|copy| self.root(copy.place).path_of(name));
        path.filter(|_| self.forget(name)).into_iter().for_each(|path| self.sweeper.delete(path));
    }

    /// Returns whether the record is gone, after which the content may go.
    fn forget(&mut self, name: &str) -> bool {
        let Some(copy) = self.copies.remove(name) else { return false };
        self.fresh.remove(name);
        self.dropped.extend((!copy.record.is_damaged).then(|| (copy.broadcast(), name.into())));
        let root = self.root(copy.place);
        root.remove_record(name)
            .inspect_err(|error| warn!("cannot remove {}: {error}", root.path_of(name).display()))
            .is_ok()
    }

    /// Each with whether the node has no other copy of it.
    pub fn take_dropped(&mut self) -> Vec<(BroadcastId, String, bool)> {
        let dropped = std::mem::take(&mut self.dropped).into_iter();
        dropped.map(|(broadcast, name)| (broadcast, name, self.find(broadcast).is_none())).collect()
    }

    pub fn failed(&self, broadcast: BroadcastId, error: &io::Error) -> Invalid {
        let (place, size) =
            self.parts.get(&broadcast).map_or((Place::Dest, 0), |part| (part.place, part.size));
        self.root(place).failed_with(error, size)
    }

    /// Whether two paths of a tree could be one file.
    pub fn folds_case(&self, place: Place) -> bool {
        self.root(place).folds_case()
    }

    fn best(&self, fits: impl Fn(&Copy) -> bool) -> Option<(&String, &Copy)> {
        self.copies
            .iter()
            .filter(|(_, copy)| !copy.record.is_damaged && fits(copy))
            .min_by_key(|(_, copy)| copy.place)
    }

    fn is_at_dest(&self, name: &str, copy: &Copy) -> bool {
        let (dest, is_tree) = (&copy.record.dest, copy.record.spec.plan.is_tree());
        copy.place == Place::Dest
            && self
                .dests
                .occupant(dest)
                .is_ok_and(|occupant| self.dests.is_at(name, is_tree, dest, &occupant))
    }

    fn next_sequence(&self, name: &str) -> u64 {
        let others = self.copies.iter().filter(|(other, _)| *other != name);
        others.map(|(_, copy)| copy.record.sequence + 1).max().unwrap_or(0)
    }

    fn root(&self, place: Place) -> &Root {
        if place == Place::Dest { &self.dests } else { &self.cache }
    }
}

impl Copy {
    fn is_pinned(&self) -> bool {
        self.place == Place::Cache
            && self.record.is_wanted
            && self.used_at.elapsed().unwrap_or_default() < PIN_LIFETIME
    }

    fn broadcast(&self) -> BroadcastId {
        self.record.spec.broadcast
    }
}
