//! The bytes of one content on disk: a file, or a tree.
//!
//! A tree's symlinks are made last, in a folder that is private until then, so no write can lead through one. A path is
//! empty for a lone file.

use std::{
    borrow::Cow,
    collections::BTreeSet,
    io,
    sync::{
        Arc, Mutex, PoisonError, RwLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use strew_protocol::{
    Seconds,
    block::{Expected, Shape, Verified, spans},
    listing::{Entry, Item},
    lock,
};

use super::{
    Access, File, FileKind, OpenFile, Subset, SyncScope,
    borrowing::Lender,
    large_writes::{LargeWrite, LargeWrites},
    sparse,
};

/// Beyond this many files, one sync of the whole file system is cheaper than one for each.
pub(super) const SINGLE_SYNCS_MAX: usize = 128;
/// The blocks on their way lie close together, so several smaller files are written at once anyway.
const LARGE_BYTES_MIN: u64 = 64 << 20;

pub struct ContentFiles {
    pub(super) root: File,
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
    /// Some small files have not been given their times as they were written.
    pub(super) lacks_times: AtomicBool,
    has_no_reflinks: AtomicBool,
    pub(super) lender: Option<Lender>,
}

pub struct BlockWrite<'a> {
    pub block: &'a Verified,
    pub content_size: Option<u64>,
    /// Tells how far the disk lags.
    pub unsynced_bytes: u64,
    pub originals: &'a [Original<'a>],
}

/// Where a part, or a file of a pack, has been read from. The two may share their room on the disk.
pub struct Original<'a> {
    /// In the block.
    pub start: usize,
    pub files: &'a ContentFiles,
    pub path: Cow<'a, [u8]>,
    pub offset: u64,
}

impl Original<'_> {
    pub fn read(&self, room: &mut [u8]) -> bool {
        self.files.read_at(&self.path, self.offset, room).is_ok()
    }

    pub fn is_in(&self, files: Option<&Arc<ContentFiles>>) -> bool {
        files.is_some_and(|files| std::ptr::eq(&**files, self.files))
    }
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
    pub fn of_input(root: File, follows_links: bool) -> io::Result<Self> {
        Self::new(root, if follows_links { Access::ReadFollowing } else { Access::Read })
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
            lacks_times: AtomicBool::new(false),
            has_no_reflinks: AtomicBool::new(false),
            lender: None,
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

    /// Completes a block whose bytes are in place already: a pack may have files without bytes.
    pub fn keep(&self, expected: &Expected) -> io::Result<()> {
        let Shape::Pack(entries) = &expected.shape else { return Ok(()) };
        self.lacks_times.store(true, Relaxed);
        for entry in entries.iter() {
            if let Item::Small { mode, size: 0, .. } = entry.item
                && !self.is_borrowed(&entry.path)
            {
                self.writer(&entry.path)?.set_mode(mode)?;
            }
        }
        Ok(())
    }

    pub(super) fn entry(&self, path: &[u8]) -> io::Result<File> {
        self.root.open(path, self.read_access)
    }

    fn with_file<T>(&self, path: &[u8], work: impl FnOnce(&dyn OpenFile) -> io::Result<T>) -> io::Result<T> {
        if self.is_tree { work(&*self.entry(path)?) } else { work(&*self.root) }
    }

    pub fn read_at(&self, path: &[u8], offset: u64, room: &mut [u8]) -> io::Result<()> {
        self.with_file(path, |file| file.read_exact_at(room, offset))
    }

    /// This call does not block.
    pub fn is_tree(&self) -> bool {
        self.is_tree
    }

    pub fn has(&self, path: &[u8]) -> bool {
        self.root.stat(path).is_ok()
    }

    /// `None` unless it is a plain file that can be read.
    pub fn file_size(&self, path: &[u8]) -> Option<u64> {
        let stat = self.with_file(path, |file| file.stat(b"")).ok()?;
        (stat.kind == FileKind::File).then_some(stat.size)
    }

    pub fn list(&self, folder: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        if folder.is_empty() { self.root.list() } else { self.entry(folder)?.list() }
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
        self.write_arriving(&BlockWrite {
            block,
            content_size: None,
            unsynced_bytes: u64::MAX,
            originals: &[],
        })
    }

    pub fn write_arriving(&self, write: &BlockWrite) -> io::Result<()> {
        let expected = write.block.expected();
        let bytes = write.block.bytes();
        let &Shape::Part { offset, .. } = &expected.shape else { return self.write_pack(write) };
        let path = expected.path();
        let (opened, size) = match expected.owner() {
            Some(&Entry { item: Item::Large { size, .. }, .. }) => (Some(self.writer(path)?), Some(size)),
            _ => (None, write.content_size),
        };
        let file = &**opened.as_ref().unwrap_or(&self.root);
        if self.write_without_room(file, bytes, offset, write.originals.first())? {
            return Ok(());
        }
        let unsynced_bytes = write.unsynced_bytes;
        match size.filter(|&size| size >= LARGE_BYTES_MIN) {
            Some(file_size) => {
                self.large_writes.write(&LargeWrite { file, path, file_size, offset, bytes, unsynced_bytes })
            }
            None => file.write_all_at(bytes, offset),
        }
    }

    /// Times are set while each file is open, since coming back to them would write a million inodes twice.
    fn write_pack(&self, BlockWrite { block, originals, .. }: &BlockWrite) -> io::Result<()> {
        let pack = block.expected();
        for (position, (entry, range)) in spans(pack.entries()).enumerate() {
            let Item::Small { mode, .. } = entry.item else { continue };
            let original = originals.iter().find(|original| original.start == range.start);
            let bytes = &block.bytes()[range];
            // A small file is borrowed only once it has been verified.
            if self.is_borrowed(&entry.path) {
                continue;
            }
            let is_unchanged =
                bytes.is_empty() || original.is_some_and(|original| original.is_in(self.outdated()));
            if is_unchanged && self.borrow(entry, pack.time(position)) {
                continue;
            }
            let file = self.writer(&entry.path)?;
            if !self.write_without_room(&*file, bytes, 0, original)? {
                file.write_all_at(bytes, 0)?;
            }
            file.set_mode(mode)?;
            match pack.time(position) {
                Some(time) => file.set_modified(b"", time)?,
                None => self.lacks_times.store(true, Relaxed),
            }
        }
        Ok(())
    }

    /// Writes bytes as a reflink or with holes. Returns false if neither applies.
    fn write_without_room(
        &self,
        file: &dyn OpenFile,
        bytes: &[u8],
        offset: u64,
        original: Option<&Original>,
    ) -> io::Result<bool> {
        if let Some(original) = original
            && self.reflink_range(file, bytes, offset, original)
        {
            return Ok(true);
        }
        if !sparse::has_zero_page(bytes) {
            return Ok(false);
        }
        self.large_writes.keep_to_cache();
        sparse::write(file, bytes, offset).map(|()| true)
    }

    /// The original may have been edited since `bytes` were read from it, so the result is compared with them.
    fn reflink_range(&self, file: &dyn OpenFile, bytes: &[u8], offset: u64, original: &Original) -> bool {
        if bytes.is_empty() || self.has_no_reflinks.load(Relaxed) {
            return false;
        }
        let range = offset..offset + bytes.len() as u64;
        let linked = original
            .files
            .with_file(&original.path, |source| file.reflink_range(range, source, original.offset));
        if let Err(error) = linked {
            self.has_no_reflinks.store(error.kind() == io::ErrorKind::Unsupported, Relaxed);
            return false;
        }
        let mut found = vec![0; bytes.len()];
        file.read_exact_at(&mut found, offset).is_ok() && found == bytes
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
        let _borrowing = self.stop_borrowing(path)?;
        match self.root.open(path, Access::Write) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => self.make_folders_for(path)?,
            // It is read-only, and is written again since it went bad.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => self.root.remove_file(path)?,
            opened => return opened,
        }
        self.root.open(path, Access::Write)
    }

    pub(super) fn make_folders_for(&self, path: &[u8]) -> io::Result<()> {
        let slashes = path.iter().enumerate().filter(|&(_, &byte)| byte == b'/');
        slashes.map(|(len, _)| &path[..len]).try_for_each(|folder| self.make_folder(folder))
    }

    pub(super) fn make_folder(&self, path: &[u8]) -> io::Result<()> {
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
    pub fn finish(&self, subset: &Subset) -> io::Result<()> {
        self.sync_with(|| self.arrange(subset, true))
    }

    fn sync_with(&self, sync: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let mut error = lock(&self.sync_error);
        if let Err(new) = sync() {
            *error = Some(new.to_string());
        }
        error.clone().map_or(Ok(()), |error| Err(io::Error::other(error)))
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
