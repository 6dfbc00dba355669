//! The bytes of one content on disk: a file, or a tree. All of it blocks.
//!
//! A tree's symlinks are made last, in a folder that is private until then, so no write can lead
//! through one. A path is empty for a lone file.

use std::{
    collections::BTreeSet,
    fs::File,
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
    sync::{Arc, Mutex},
};

use rustix::{
    fd::{AsFd, AsRawFd},
    fs::{self as sys, AtFlags, FileType, Mode, OFlags, ResolveFlags},
    io::Errno,
};
use strew_protocol::{
    block::{Expected, Shape, Verified, spans},
    listing::{Entry, Item, as_path},
    manifest::{Kind, Seal},
};

use crate::lock;

/// A FIFO that someone has put in a file's place must not hold us.
pub const OPEN: OFlags =
    OFlags::NOFOLLOW.union(OFlags::CLOEXEC).union(OFlags::NONBLOCK).union(OFlags::NOCTTY);
/// Beyond this many files, one sync of the whole file system is cheaper than one for each.
const SINGLE_SYNCS_MAX: usize = 128;

/// Held while a mode is not what it should be.
static MODES: Mutex<()> = Mutex::new(());

pub struct Body {
    root: File,
    is_tree: bool,
    /// It is a copy of ours, and not what a user is sending.
    is_ours: bool,
    /// Files written since the last write-back, up to one more than are synced singly.
    unsynced: Mutex<BTreeSet<Box<[u8]>>>,
}

impl Body {
    pub fn new(root: File) -> io::Result<Self> {
        Ok(Self { is_tree: root.metadata()?.is_dir(), is_ours: false, root, unsynced: Mutex::default() })
    }

    pub fn open(folder: impl AsFd, path: &Path) -> io::Result<Self> {
        let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(".".as_ref());
        let parent = sys::openat(folder, parent, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        Ok(Self { is_ours: true, ..Self::new(open_inside(&parent.into(), name, true)?)? })
    }

    pub fn create(folder: impl AsFd, path: &Path, is_tree: bool) -> io::Result<Self> {
        if is_tree {
            sys::mkdirat(&folder, path, Mode::RWXU)?;
            return Self::open(folder, path);
        }
        let flags = OPEN | OFlags::RDWR | OFlags::CREATE | OFlags::EXCL;
        Self::new(sys::openat(folder, path, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    /// Takes over the file of an abandoned part, whatever it holds.
    pub fn reopen(folder: impl AsFd, name: &str) -> io::Result<Self> {
        sys::fchmod(Self::open(&folder, name.as_ref())?.root, Mode::RUSR | Mode::WUSR)?;
        Self::new(sys::openat(folder, name, OPEN | OFlags::RDWR, Mode::empty())?.into())
    }

    /// Moves a file here from an abandoned tree, if that has one which could be this entry's.
    pub fn take_over(&self, old: &Self, Entry { path, item }: &Entry) -> io::Result<()> {
        let found = old.entry(path)?;
        let (is_file, len) = found.metadata().map(|found| (found.is_file(), found.len()))?;
        let (mode, size) = match *item {
            Item::Small { mode, size, .. } if is_file && len == u64::from(size) => (mode, len),
            Item::Large { size, .. } if is_file => (0o600, size),
            _ => return Err(io::ErrorKind::NotFound.into()),
        };
        let rename = || sys::renameat(&old.root, &**path, &self.root, &**path);
        if rename().is_err() {
            self.make_folders_for(path)?;
            let folder = path.iter().rposition(|&byte| byte == b'/').map_or(&b"."[..], |len| &path[..len]);
            sys::fchmod(old.entry(folder)?, Mode::RWXU)?;
            rename()?;
        }
        let fit = || {
            sys::fchmod(found, Mode::from_raw_mode(mode))?;
            if len > size { self.writer(path)?.set_len(size) } else { Ok(()) }
        };
        fit().inspect_err(|_| _ = sys::unlinkat(&self.root, &**path, AtFlags::empty()))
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
        let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW;
        sys::statat(&self.root, path, flags).is_ok_and(|stat| stat.st_size as u64 >= end)
    }

    /// Makes the files of a pack that have no bytes.
    pub fn write_empty(&self, expected: &Expected) -> io::Result<()> {
        let Shape::Pack(entries) = &expected.shape else { return Ok(()) };
        entries.iter().try_for_each(|entry| match entry.item {
            Item::Small { mode, size: 0, .. } => {
                Ok(sys::fchmod(self.writer(&entry.path)?, Mode::from_raw_mode(mode))?)
            }
            _ => Ok(()),
        })
    }

    pub fn root(&self) -> &File {
        &self.root
    }

    pub fn entry(&self, path: &[u8]) -> io::Result<File> {
        open_inside(&self.root, path, self.is_ours)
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

    pub fn write(&self, block: &Verified) -> io::Result<()> {
        let (expected, bytes) = (block.expected(), block.bytes());
        match &expected.shape {
            Shape::Part { owner: None, offset, .. } => self.root.write_all_at(bytes, *offset),
            Shape::Part { offset, .. } => self.writer(expected.path())?.write_all_at(bytes, *offset),
            Shape::Pack(entries) => spans(entries).try_for_each(|(entry, range)| match entry.item {
                Item::Small { mode, .. } => {
                    let file = self.writer(&entry.path)?;
                    file.write_all_at(&bytes[range], 0)?;
                    Ok(sys::fchmod(file, Mode::from_raw_mode(mode))?)
                }
                _ => Ok(()),
            }),
        }
    }

    /// Makes one file share its disk blocks with that of `source`, where the file system can.
    pub fn reflink(&self, source: &Self, path: &[u8]) -> io::Result<()> {
        match self.is_tree {
            true => Ok(sys::ioctl_ficlone(self.writer(path)?, source.entry(path)?)?),
            false => Ok(sys::ioctl_ficlone(&self.root, &source.root)?),
        }
    }

    /// Blocks come in any order, so the folders on the way may be missing.
    fn writer(&self, path: &[u8]) -> io::Result<File> {
        let mut unsynced = lock(&self.unsynced);
        if unsynced.len() <= SINGLE_SYNCS_MAX && !unsynced.contains(path) {
            unsynced.insert(path.into());
        }
        drop(unsynced);
        let open =
            || sys::openat(&self.root, path, OPEN | OFlags::WRONLY | OFlags::CREATE, Mode::RUSR | Mode::WUSR);
        match open() {
            Err(Errno::NOENT) => self.make_folders_for(path)?,
            // It is read-only, and is written again since it went bad.
            Err(Errno::ACCESS) => sys::unlinkat(&self.root, path, AtFlags::empty())?,
            opened => return Ok(opened?.into()),
        }
        Ok(open()?.into())
    }

    fn make_folders_for(&self, path: &[u8]) -> io::Result<()> {
        let slashes = path.iter().enumerate().filter(|&(_, &byte)| byte == b'/');
        slashes.map(|(len, _)| &path[..len]).try_for_each(|folder| self.make_folder(folder))
    }

    fn make_folder(&self, path: &[u8]) -> io::Result<()> {
        match sys::mkdirat(&self.root, path, Mode::RWXU) {
            Err(Errno::EXIST) => Ok(()),
            made => Ok(made?),
        }
    }

    /// Gets most of what has been written to the disk, so that the last sync is short.
    pub fn write_back(&self) -> io::Result<()> {
        let unsynced = std::mem::take(&mut *lock(&self.unsynced));
        match (self.is_tree, unsynced.len() > SINGLE_SYNCS_MAX) {
            (false, _) => self.root.sync_data(),
            (true, true) => Ok(sys::syncfs(&self.root)?),
            (true, false) => {
                unsynced.iter().filter_map(|path| self.entry(path).ok()).try_for_each(|file| file.sync_data())
            }
        }
    }

    /// With every block written, makes the rest of the listing, and makes it all durable.
    pub fn finish(&self, packs: &[Arc<[Entry]>], seal: Seal) -> io::Result<()> {
        self.arrange(packs, seal, true)
    }

    pub fn arrange(
        &self,
        packs: &[Arc<[Entry]>],
        Seal { size, kind, .. }: Seal,
        syncs: bool,
    ) -> io::Result<()> {
        if !self.is_tree && self.root.metadata()?.len() > size {
            self.root.set_len(size)?;
        }
        let entries = || packs.iter().flat_map(|entries| entries.iter());
        for entry in entries().filter(|entry| matches!(entry.item, Item::Folder { .. })) {
            self.make_folder(&entry.path)?;
        }
        for entry in entries() {
            if let Item::Link { target } = &entry.item {
                sys::symlinkat(&**target, &self.root, &*entry.path)?;
            }
        }
        let mut is_synced = syncs && entries().nth(SINGLE_SYNCS_MAX).is_none();
        // Backwards, since a folder's mode may shut us out of it.
        for entry in entries().rev() {
            let file = match entry.item {
                Item::Folder { mode } | Item::Large { mode, .. } => {
                    let file = self.entry(&entry.path)?;
                    sys::fchmod(&file, Mode::from_raw_mode(mode))?;
                    Ok(file)
                }
                Item::Small { .. } if is_synced => self.entry(&entry.path),
                _ => continue,
            };
            match file {
                Ok(file) if is_synced => file.sync_all()?,
                _ => is_synced = false,
            }
        }
        sys::fchmod(&self.root, Mode::from_raw_mode(kind.mode()))?;
        if !syncs {
            return Ok(());
        }
        if !is_synced {
            sys::syncfs(&self.root)?;
        }
        self.root.sync_all()
    }

    /// How an entry differs from its listing, apart from a file's bytes.
    pub fn flaw(&self, Entry { path, item }: &Entry) -> Option<&'static str> {
        let _modes = lock(&MODES);
        let Ok(stat) = sys::statat(&self.root, &**path, AtFlags::SYMLINK_NOFOLLOW) else {
            return Some("is missing");
        };
        let (kind, mode, size) = match *item {
            Item::Link { ref target } => {
                let found = sys::readlinkat(&self.root, &**path, Vec::new());
                return (!found.is_ok_and(|found| found.as_bytes() == &**target))
                    .then_some("is no longer that symlink");
            }
            Item::Folder { mode } => (FileType::Directory, mode, None),
            Item::Small { mode, size, .. } => (FileType::RegularFile, mode, Some(size.into())),
            Item::Large { mode, size } => (FileType::RegularFile, mode, Some(size)),
        };
        match FileType::from_raw_mode(stat.st_mode) == kind {
            true => compare((stat.st_mode, stat.st_size as u64), mode, size),
            false => Some("has changed its kind"),
        }
    }

    pub fn root_flaw(&self, kind: Kind, size: u64) -> Option<&'static str> {
        let _modes = lock(&MODES);
        let Ok(found) = self.root.metadata() else { return Some("cannot be read") };
        compare((found.mode(), found.len()), kind.mode(), (!self.is_tree).then_some(size))
    }
}

/// Users may have put symlinks into a delivered tree. None is followed. A file of ours whose mode
/// shuts its owner out, as that of `/etc/shadow` may, is made readable for a moment.
fn open_inside(root: &File, path: &[u8], is_ours: bool) -> io::Result<File> {
    let open = |flags: OFlags| match sys::openat2(
        root,
        path,
        flags,
        Mode::empty(),
        ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS,
    ) {
        Err(Errno::NOSYS | Errno::PERM) => {
            let enter = |folder: File, name| sys::openat(folder, name, flags, Mode::empty()).map(File::from);
            Ok(path.split(|&byte| byte == b'/').try_fold(root.try_clone()?, enter)?)
        }
        opened => io::Result::Ok(File::from(opened?)),
    };
    match open(OPEN) {
        Err(error) if is_ours && error.kind() == io::ErrorKind::PermissionDenied => {
            let (_modes, handle) = (lock(&MODES), open(OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC)?);
            let (name, mode) = (
                format!("/proc/self/fd/{}", handle.as_raw_fd()),
                Mode::from_raw_mode(handle.metadata()?.mode()),
            );
            sys::chmod(&name, mode | Mode::RUSR).or(Err(error))?;
            let opened = open(OPEN);
            sys::chmod(&name, mode)?;
            opened
        }
        opened => opened,
    }
}

fn compare((found_mode, found_size): (u32, u64), mode: u32, size: Option<u64>) -> Option<&'static str> {
    if size.is_some_and(|size| size != found_size) {
        return Some("has another size");
    }
    ((found_mode ^ mode) & 0o777 != 0).then_some("has other permissions")
}

/// Names a file in a message.
pub fn describe(path: &[u8]) -> String {
    if path.is_empty() { "the content".into() } else { format!("{:?}", as_path(path)) }
}
