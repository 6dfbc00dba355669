//! The versions that a peer holds. All of it blocks.
//!
//! A version is one file in the store folder, and its dest is a hard link to that file. Whether a
//! version is delivered is never recorded: the two inodes tell, also after a crash.

mod root;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io,
    path::Path,
};

use serde::{Deserialize, Serialize};
use strew_protocol::{
    Invalid,
    control::{Hold, Holding, Version, Wanted},
    database::{Database, Update},
    dest::Dest,
    frame, invalid,
    manifest::{Manifest, Seal, SignedPage},
    spec::{BroadcastId, Spec},
};

use self::root::{Occupant, Root};
use crate::local::{About, Held};

/// Versions kept for each dest, the current one included.
const KEEP: usize = 2;

pub struct Store {
    database: Database,
    root: Root,
    entries: BTreeMap<BroadcastId, Entry>,
    /// Verified by this process, and not yet shown to anyone who could edit them.
    fresh: BTreeSet<BroadcastId>,
    /// Removed since [`Store::take_dropped`].
    dropped: Vec<BroadcastId>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    spec: Spec,
    dest: Dest,
    seal: Seal,
    version: Option<Version>,
    /// Orders the entries by when they were stored.
    sequence: u64,
}

impl Store {
    /// Clears away whatever an earlier process left unfinished.
    pub fn open(database: Database, dest_root: &Path) -> Result<Self, Invalid> {
        let root = Root::open(dest_root)?;
        let (entries, lost): (Vec<Entry>, _) = database
            .read(b"entry/")?
            .into_iter()
            .partition(|entry: &Entry| root.inode(&entry.name()).is_some());
        let names: BTreeSet<_> = entries.iter().map(Entry::name).collect();
        for name in
            root.list().map_err(|error| Invalid(format!("cannot list {}: {error}", dest_root.display())))?
        {
            if !names.contains(&name) && !name.ends_with(".edited") && !name.ends_with(".format") {
                root.remove(&name);
            }
        }
        if !lost.is_empty() {
            database
                .commit(&lost.iter().flat_map(|entry| erasures(entry.spec.broadcast)).collect::<Vec<_>>())?;
        }
        let entries = entries.into_iter().map(|entry| (entry.spec.broadcast, entry)).collect();
        Ok(Self { database, root, entries, fresh: BTreeSet::new(), dropped: Vec::new() })
    }

    pub fn holdings(&self) -> Vec<(BroadcastId, Holding)> {
        let holding = |entry| if self.is_delivered(entry) { Holding::Delivered } else { Holding::Stored };
        self.entries.iter().map(|(&broadcast, entry)| (broadcast, holding(entry))).collect()
    }

    /// For a dest, only the version that lies there counts.
    pub fn find(&self, what: &Wanted) -> Option<Held> {
        let entry = match what {
            Wanted::Dest(dest) => self.current(dest)?,
            Wanted::Id(id) => self.entries.values().find(|entry| entry.seal.id == *id)?,
            Wanted::Broadcast(broadcast) => self.entries.get(broadcast)?,
        };
        let (broadcast, version) = (entry.spec.broadcast, entry.version.map(|version| version.number));
        let about = About { broadcast, dest: entry.dest.clone(), version, seal: entry.seal };
        Some(Held { about, path: self.root.path_of(&entry.name()) })
    }

    /// Makes the file that the blocks go into, unless it is already clear that they would be wasted.
    pub fn begin(&self, hold: &Hold, delivers: bool) -> Result<File, Invalid> {
        if delivers {
            self.may_replace(hold)?;
        }
        let size = hold.version.map(|version| version.seal.size).or(hold.spec.plan.size).unwrap_or(0);
        let free = self.root.free_bytes().map_err(|error| self.failed(error))?;
        if free < size {
            invalid!(
                "{} has {free} bytes free, and the content needs {size}; make room there",
                self.root.path().display()
            );
        }
        self.root.create(&part_name(hold.spec.broadcast)).map_err(|error| self.failed(error))
    }

    /// Takes in the file from [`Self::begin`], which must be whole and synced.
    pub fn finish(&mut self, hold: &Hold, seal: Seal, pages: &[SignedPage]) -> Result<(), Invalid> {
        let broadcast = hold.spec.broadcast;
        let sequence = self.entries.values().map(|entry| entry.sequence + 1).max().unwrap_or(0);
        let entry =
            Entry { spec: hold.spec.clone(), dest: hold.dest.clone(), seal, version: hold.version, sequence };
        self.root.rename(&part_name(broadcast), &entry.name()).map_err(|error| self.failed(error))?;
        self.database.commit(&[entry.update(), (key("pages", broadcast), Some(frame::encode(&pages)))])?;
        self.entries.insert(broadcast, entry);
        self.fresh.insert(broadcast);
        Ok(())
    }

    /// Puts a stored version at its dest, unless a newer one is there. Returns false, and
    /// withdraws the version, if its bytes are no longer right.
    pub fn deliver(&mut self, hold: &Hold, version: Version) -> Result<bool, Invalid> {
        let broadcast = hold.spec.broadcast;
        let Some(mut entry) = self.entries.get(&broadcast).cloned() else { return Ok(false) };
        if entry.seal != version.seal {
            invalid!("the content has id {}, and the tracker names {}", entry.seal.id, version.seal.id);
        }
        if entry.version.replace(version) != Some(version) {
            self.database.commit(&[entry.update()])?;
            self.entries.insert(broadcast, entry.clone());
        }
        let current = self.current(&hold.dest).and_then(|current| current.version);
        if current.is_some_and(|current| current.ledger == version.ledger && current.number >= version.number)
        {
            return Ok(true);
        }
        let replace = self.may_replace(hold)?;
        if !self.fresh.remove(&broadcast) && !self.is_intact(&entry) {
            self.withdraw(broadcast);
            return Ok(false);
        }
        self.root
            .place(&entry.name(), &hold.dest, replace)
            .map_err(|error| self.blocked(&hold.dest, error))?;
        self.root.remove(&edited_name(&hold.dest));
        Ok(true)
    }

    /// Whether something lies at the dest. It is an error if that must stay.
    fn may_replace(&self, Hold { dest, force, .. }: &Hold) -> Result<bool, Invalid> {
        let path = self.root.path().join(dest.as_str());
        match self.root.occupant(dest).map_err(|error| self.blocked(dest, error))? {
            Occupant::Nothing => Ok(false),
            Occupant::Folder => {
                invalid!("{} is a folder that strew did not deliver; move it away", path.display())
            }
            Occupant::Other(inode) => {
                let is_ours =
                    self.current(dest).is_some() || self.root.inode(&edited_name(dest)) == Some(inode);
                if !is_ours && !force {
                    invalid!(
                        "{} exists, and strew did not deliver it; move it away, or send with --force",
                        path.display()
                    );
                }
                Ok(true)
            }
        }
    }

    /// Removes a dest's oldest versions beyond the number kept, but none that is `in_use`.
    pub fn prune(&mut self, dest: &Dest, in_use: &[BroadcastId]) {
        let mut aside: Vec<_> =
            self.entries.values().filter(|entry| entry.dest == *dest && !self.is_delivered(entry)).collect();
        aside.sort_by_key(|entry| std::cmp::Reverse(entry.sequence));
        let old: Vec<_> = aside.iter().skip(KEEP - 1).map(|entry| entry.spec.broadcast).collect();
        old.into_iter()
            .filter(|broadcast| !in_use.contains(broadcast))
            .for_each(|broadcast| self.remove(broadcast));
    }

    /// Removes what has arrived of a broadcast, unless it became a version.
    pub fn abandon(&mut self, broadcast: BroadcastId) {
        self.root.remove(&part_name(broadcast));
        if self.entries.get(&broadcast).is_some_and(|entry| entry.version.is_none()) {
            self.remove(broadcast);
        }
    }

    /// Stops holding a version whose bytes have changed. A delivered file stays as its editor left
    /// it, and a link to it remains, so that the next version may still replace it.
    pub fn withdraw(&mut self, broadcast: BroadcastId) {
        if let Some(entry) = self.entries.get(&broadcast).filter(|entry| self.is_delivered(entry)) {
            let _ = self.root.rename(&entry.name(), &edited_name(&entry.dest));
        }
        self.remove(broadcast);
    }

    fn remove(&mut self, broadcast: BroadcastId) {
        if let Some(entry) = self.entries.remove(&broadcast) {
            self.root.remove(&entry.name());
            self.fresh.remove(&broadcast);
            self.dropped.push(broadcast);
            // A record without its file is cleared at the next start.
            let _ = self.database.commit(&erasures(broadcast));
        }
    }

    pub fn take_dropped(&mut self) -> Vec<BroadcastId> {
        std::mem::take(&mut self.dropped)
    }

    /// Opens a version for serving. One that cannot be opened is withdrawn.
    pub fn load(&mut self, broadcast: BroadcastId) -> Option<(Manifest, File)> {
        let entry = self.entries.get(&broadcast)?;
        let pages = self.database.read(&key("pages", broadcast)).ok().and_then(|mut found| found.pop());
        let manifest = pages.and_then(|pages| Manifest::restore(entry.spec.clone(), pages).ok());
        let loaded = manifest.zip(self.root.read(&entry.name()).ok());
        if loaded.is_none() {
            self.withdraw(broadcast);
        }
        loaded
    }

    fn is_intact(&self, entry: &Entry) -> bool {
        let hash = |file| Ok(blake3::Hasher::new().update_reader(file)?.finalize());
        self.root.read(&entry.name()).and_then(hash).is_ok_and(|hash| hash == entry.seal.id.0)
    }

    fn current(&self, dest: &Dest) -> Option<&Entry> {
        self.entries.values().find(|entry| entry.dest == *dest && self.is_delivered(entry))
    }

    fn is_delivered(&self, entry: &Entry) -> bool {
        let inode = self.root.inode(&entry.name());
        self.root.occupant(&entry.dest).is_ok_and(|occupant| Some(occupant) == inode.map(Occupant::Other))
    }

    pub fn failed(&self, error: io::Error) -> Invalid {
        Invalid(format!("cannot write under {}: {error}", self.root.path().display()))
    }

    fn blocked(&self, dest: &Dest, error: io::Error) -> Invalid {
        Invalid(format!("cannot deliver to {}: {error}", self.root.path().join(dest.as_str()).display()))
    }
}

impl Entry {
    fn name(&self) -> String {
        self.spec.broadcast.to_string()
    }

    fn update(&self) -> Update {
        (key("entry", self.spec.broadcast), Some(frame::encode(self)))
    }
}

fn part_name(broadcast: BroadcastId) -> String {
    format!("{broadcast}.part")
}

fn edited_name(dest: &Dest) -> String {
    format!("{}.edited", &blake3::hash(dest.as_str().as_bytes()).to_hex()[..32])
}

fn key(kind: &str, broadcast: BroadcastId) -> Vec<u8> {
    format!("{kind}/{broadcast}").into_bytes()
}

fn erasures(broadcast: BroadcastId) -> [Update; 2] {
    ["entry", "pages"].map(|kind| (key(kind, broadcast), None))
}
