//! The bytes of one content on disk: a file, or a tree.
//!
//! A tree's symlinks are made last, in a folder that is private until then, so no write can lead through one. A path is
//! empty for a lone file.

use std::{
    collections::BTreeSet,
    io,
    sync::{Arc, Mutex, PoisonError, RwLock},
};

use strew_protocol::{
    Seconds,
    block::{Expected, Shape, Verified, spans},
    listing::{Entry, Item},
    lock,
    manifest::Seal,
};

use super::{
    Access, File, FileKind, OpenFile, Stat, SyncScope,
    file::if_exists,
    large_writes::{LargeWrite, LargeWrites},
};

/// Beyond this many files, one sync of the whole file system is cheaper than one for each.
pub(super) const SINGLE_SYNCS_MAX: usize = 128;
/// The blocks on their way lie close together, so several smaller files are written at once anyway.
const LARGE_BYTES_MIN: u64 = 64 << 20;

pub struct ContentFiles {
    root: File,
    is_tree: bool,
    /// The modes of what a user is sending must not be touched.
    read_access: Access,
    /// Files written since the last write-back, up to one more than are synced singly.
    unsynced: Mutex<BTreeSet<Box<[u8]>>>,
    /// Read-locked during each change. False once another content may take the files over, or they may be deleted.
    is_writable: RwLock<bool>,
    /// Held during a sync. The system reports a failed write only once, so it stays here.
    sync_error: Mutex<Option<String>>,
    busy: Mutex<BusyTime>,
    large_writes: Box<LargeWrites>,
}

/// The time for which any change has been under way.
#[derive(Default)]
struct BusyTime {
    changes: u32,
    since: Seconds,
    total: Seconds,
}

impl ContentFiles {
    /// What a user is sending.
    pub fn of_input(root: File) -> io::Result<Self> {
        Self::new(root, Access::Read)
    }

    pub fn open(folder: &dyn OpenFile, name: &[u8]) -> io::Result<Self> {
        Self::new(folder.open(name, Access::ReadOwn)?, Access::ReadOwn)
    }

    pub fn create(folder: &dyn OpenFile, name: &[u8], is_tree: bool) -> io::Result<Self> {
        if is_tree {
            folder.make_folder(name, 0o700)?;
            return Self::open(folder, name);
        }
        Self::new(folder.open(name, Access::Write)?, Access::ReadOwn)
    }

    /// Opens the file of an abandoned part for writing, whatever it holds.
    pub(super) fn take_over_file(folder: &dyn OpenFile, name: &[u8]) -> io::Result<Self> {
        folder.open(name, Access::ReadOwn)?.set_mode(0o600)?;
        Self::new(folder.open(name, Access::Update)?, Access::ReadOwn)
    }

    fn new(root: File, read_access: Access) -> io::Result<Self> {
        Ok(Self {
            is_tree: root.stat(b"")?.kind == FileKind::Folder,
            root,
            read_access,
            unsynced: Mutex::default(),
            is_writable: RwLock::new(true),
            sync_error: Mutex::default(),
            busy: Mutex::default(),
            large_writes: Box::default(),
        })
    }

    /// Every write to a part goes through here, so that [`Self::stop_writing`] can wait for it.
    pub fn change<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let is_writable = self.is_writable.read().unwrap_or_else(PoisonError::into_inner);
        if !*is_writable {
            return Err(io::Error::other("the part has been given up"));
        }
        lock(&self.busy).begin(self.root.now());
        let result = work();
        lock(&self.busy).end(self.root.now());
        result
    }

    /// Waits until every change under way is over. There will be no more.
    pub(super) fn stop_writing(&self) {
        *self.is_writable.write().unwrap_or_else(PoisonError::into_inner) = false;
    }

    /// This call does not block.
    pub fn busy_ms(&self) -> u64 {
        (lock(&self.busy).total * 1e3) as u64
    }

    /// Moves a file here from an abandoned tree, if that has one which could be this entry's.
    pub fn take_over(&self, old: &Self, Entry { path, item }: &Entry) -> io::Result<()> {
        let found = old.entry(path)?;
        let stat = found.stat(b"")?;
        let (mode, size) = match *item {
            // A file with a second name may be in a delivered tree too.
            _ if stat.kind != FileKind::File || stat.links > 1 => return Err(io::ErrorKind::NotFound.into()),
            Item::Small { mode, size, .. } if stat.size == u64::from(size) => (mode, stat.size),
            Item::Large { size, .. } => (0o600, size),
            _ => return Err(io::ErrorKind::NotFound.into()),
        };
        found.set_mode(mode)?;
        if stat.size > size {
            old.root.open(path, Access::Update)?.set_len(size)?;
        }
        // Unlike a rename, a link never replaces a file that some of the blocks have gone into meanwhile.
        let link = || old.root.hard_link(path, &*self.root, path);
        if link().is_err() {
            self.make_folders_for(path)?;
            link()?;
        }
        old.root.remove_file(path).or_else(|_| {
            let folder = path.iter().rposition(|&byte| byte == b'/').map_or(&b"."[..], |len| &path[..len]);
            old.entry(folder)?.set_mode(0o700)?;
            old.root.remove_file(path)
        })
    }

    /// Whether the block's last file is there, and is long enough.
    pub fn may_have(&self, expected: &Expected) -> bool {
        let (path, end) = match &expected.shape {
            Shape::Part { offset, .. } => (expected.path(), offset + expected.len as u64),
            Shape::Pack(entries) => match entries.iter().rfind(|entry| entry.packed_bytes() > 0) {
                Some(entry) => (&*entry.path, entry.packed_bytes() as u64),
                None => return false,
            },
        };
        self.root.stat(path).is_ok_and(|stat| stat.size >= end)
    }

    /// Makes the files of a pack that have no bytes.
    pub fn write_empty(&self, expected: &Expected) -> io::Result<()> {
        let Shape::Pack(entries) = &expected.shape else { return Ok(()) };
        for entry in entries.iter() {
            if let Item::Small { mode, size: 0, .. } = entry.item {
                self.writer(&entry.path)?.set_mode(mode)?;
            }
        }
        Ok(())
    }

    fn entry(&self, path: &[u8]) -> io::Result<File> {
        self.root.open(path, self.read_access)
    }

    pub fn read_at(&self, path: &[u8], offset: u64, room: &mut [u8]) -> io::Result<()> {
        match self.is_tree {
            true => self.entry(path)?.read_exact_at(room, offset),
            false => self.root.read_exact_at(room, offset),
        }
    }

    /// Fills `expected.len` bytes, unverified. An error names the file.
    pub fn read<'a>(&self, expected: &'a Expected, room: &mut [u8]) -> Result<(), (&'a [u8], io::Error)> {
        let mut read =
            |path, offset, range| self.read_at(path, offset, &mut room[range]).map_err(|error| (path, error));
        match &expected.shape {
            Shape::Part { offset, .. } => read(expected.path(), *offset, 0..expected.len),
            Shape::Pack(entries) => {
                let mut filled = spans(entries).filter(|(_, range)| !range.is_empty());
                filled.try_for_each(|(entry, range)| read(&entry.path, 0, range))
            }
        }
    }

    /// For a caller that syncs only at the end.
    pub fn write(&self, block: &Verified) -> io::Result<()> {
        self.write_arriving(block, None, u64::MAX)
    }

    /// `size` is that of the whole content, and `unsynced_bytes` tells how far the disk lags.
    pub fn write_arriving(&self, block: &Verified, size: Option<u64>, unsynced_bytes: u64) -> io::Result<()> {
        let expected = block.expected();
        match &expected.shape {
            &Shape::Part { offset, .. } => {
                let (path, bytes) = (expected.path(), block.bytes());
                let (opened, size) = match expected.owner() {
                    Some(&Entry { item: Item::Large { size, .. }, .. }) => {
                        (Some(self.writer(path)?), Some(size))
                    }
                    _ => (None, size),
                };
                let file = &**opened.as_ref().unwrap_or(&self.root);
                match size.filter(|&size| size >= LARGE_BYTES_MIN) {
                    Some(file_size) => self.large_writes.write(&LargeWrite {
                        file,
                        path,
                        file_size,
                        offset,
                        bytes,
                        unsynced_bytes,
                    }),
                    None => file.write_all_at(bytes, offset),
                }
            }
            Shape::Pack(entries) => {
                for (entry, range) in spans(entries) {
                    if let Item::Small { mode, .. } = entry.item {
                        let file = self.writer(&entry.path)?;
                        file.write_all_at(&block.bytes()[range], 0)?;
                        file.set_mode(mode)?;
                    }
                }
                Ok(())
            }
        }
    }

    /// Writes to a lone file whose hashes are being made of these very bytes.
    pub fn write_lone(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.root.write_all_at(bytes, offset)
    }

    /// Makes one file share its disk blocks with that of `source`, where the file system can.
    pub(super) fn reflink(&self, source: &Self, path: &[u8]) -> io::Result<()> {
        match self.is_tree {
            true => self.writer(path)?.reflink(&*source.entry(path)?),
            false => self.root.reflink(&*source.root),
        }
    }

    /// Blocks come in any order, so the folders on the way may be missing.
    fn writer(&self, path: &[u8]) -> io::Result<File> {
        let mut unsynced = lock(&self.unsynced);
        if unsynced.len() <= SINGLE_SYNCS_MAX && !unsynced.contains(path) {
            unsynced.insert(path.into());
        }
        drop(unsynced);
        match self.root.open(path, Access::Write) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => self.make_folders_for(path)?,
            // It is read-only, and is written again since it went bad.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => self.root.remove_file(path)?,
            opened => return opened,
        }
        self.root.open(path, Access::Write)
    }

    fn make_folders_for(&self, path: &[u8]) -> io::Result<()> {
        let slashes = path.iter().enumerate().filter(|&(_, &byte)| byte == b'/');
        slashes.map(|(len, _)| &path[..len]).try_for_each(|folder| self.make_folder(folder))
    }

    fn make_folder(&self, path: &[u8]) -> io::Result<()> {
        match self.root.make_folder(path, 0o700) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            made => made,
        }
    }

    /// Gets most of what has been written to the disk, so that the last sync is short. If it fails, so will that.
    pub fn write_back(&self) {
        let unsynced = std::mem::take(&mut *lock(&self.unsynced));
        let _ = self.sync_with(|| match (self.is_tree, unsynced.len() > SINGLE_SYNCS_MAX) {
            (false, _) => self.root.sync(SyncScope::Data),
            (true, true) => self.root.sync(SyncScope::FileSystem),
            (true, false) => {
                let mut files = unsynced.iter().filter_map(|path| self.entry(path).ok());
                files.try_for_each(|file| file.sync(SyncScope::Data))
            }
        });
    }

    /// With every block written, makes the rest of the listing, and makes it all durable.
    pub fn finish(&self, packs: &[Arc<[Entry]>], seal: Seal) -> io::Result<()> {
        self.sync_with(|| self.arrange(packs, seal, true))
    }

    fn sync_with(&self, sync: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let mut error = lock(&self.sync_error);
        if let Err(new) = sync() {
            *error = Some(new.to_string());
        }
        error.clone().map_or(Ok(()), |error| Err(io::Error::other(error)))
    }

    /// Makes the folders and the symlinks, and sets the modes.
    pub(super) fn arrange(&self, packs: &[Arc<[Entry]>], seal: Seal, syncs: bool) -> io::Result<()> {
        if !self.is_tree && self.root.stat(b"")?.size > seal.size {
            self.root.set_len(seal.size)?;
        }
        let entries = || packs.iter().flat_map(|entries| entries.iter());
        for entry in entries().filter(|entry| matches!(entry.item, Item::Folder { .. })) {
            self.make_folder(&entry.path)?;
        }
        for entry in entries() {
            if let Item::Link { target } = &entry.item {
                self.root.make_symlink(&entry.path, target)?;
            }
        }
        let mut is_synced = syncs && entries().nth(SINGLE_SYNCS_MAX).is_none();
        // This goes backwards, since a folder's mode may shut us out of it.
        for entry in entries().rev() {
            let file = match entry.item {
                Item::Folder { mode } | Item::Large { mode, .. } => {
                    let file = self.entry(&entry.path)?;
                    file.set_mode(mode)?;
                    Ok(file)
                }
                Item::Small { .. } if is_synced => self.entry(&entry.path),
                _ => continue,
            };
            match file {
                Ok(file) if is_synced => file.sync(SyncScope::File)?,
                _ => is_synced = false,
            }
        }
        self.root.set_mode(seal.kind.mode())?;
        if !syncs {
            return Ok(());
        }
        if !is_synced {
            self.root.sync(SyncScope::FileSystem)?;
        }
        self.root.sync(SyncScope::File)
    }

    /// How an entry differs from its listing, apart from a file's bytes.
    pub(super) fn mismatch(&self, Entry { path, item }: &Entry) -> io::Result<Option<&'static str>> {
        let Some(stat) = if_exists(self.root.stat(path))? else { return Ok(Some("is missing")) };
        Ok(match *item {
            Item::Link { ref target } => {
                let is_same = stat.kind == FileKind::Symlink && self.root.read_symlink(path)? == **target;
                (!is_same).then_some("is no longer that symlink")
            }
            Item::Folder { mode } => compare(&stat, mode, None),
            Item::Small { mode, size, .. } => compare(&stat, mode, Some(size.into())),
            Item::Large { mode, size } => compare(&stat, mode, Some(size)),
        })
    }

    pub(super) fn root_mismatch(&self, seal: Seal, is_tree: bool) -> io::Result<Option<&'static str>> {
        Ok(compare(&self.root.stat(b"")?, seal.kind.mode(), (!is_tree).then_some(seal.size)))
    }
}

impl BusyTime {
    fn begin(&mut self, now: Seconds) {
        if self.changes == 0 {
            self.since = now;
        }
        self.changes += 1;
    }

    fn end(&mut self, now: Seconds) {
        self.changes -= 1;
        if self.changes == 0 {
            self.total += now - self.since;
        }
    }
}

/// A folder has no `size`.
fn compare(found: &Stat, mode: u32, size: Option<u64>) -> Option<&'static str> {
    let kind = if size.is_some() { FileKind::File } else { FileKind::Folder };
    if found.kind != kind {
        Some("has changed its kind")
    } else if size.is_some_and(|size| size != found.size) {
        Some("has another size")
    } else if found.mode != mode & 0o777 {
        Some("has other permissions")
    } else {
        None
    }
}
