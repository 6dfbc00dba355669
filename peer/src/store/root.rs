//! File operations under the dest root, or the cache's. None follows a symlink, so none can leave it.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, Read, Write},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    time::SystemTime,
};

use rustix::{
    fs::{self as sys, AtFlags, FileType, Mode, OFlags},
    io::Errno,
};
use strew_protocol::{
    Invalid, data_folder,
    dest::{Dest, STORE_FOLDER},
};

use crate::body::{Body, OPEN};

const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
const RECORD_BYTES_MAX: u64 = 64 << 10;

/// Names in the store folder are copies; under the root they are dests.
pub struct Root {
    path: PathBuf,
    root: OwnedFd,
    store: OwnedFd,
    _lock: File,
}

/// What lies at a dest.
#[derive(Debug, PartialEq)]
pub enum Occupant {
    Nothing,
    Folder,
    Link(Vec<u8>),
    Other { device: u64, inode: u64 },
}

impl Root {
    pub fn open(path: &Path, flag: &str) -> Result<Self, Invalid> {
        let failed =
            |error: io::Error| Invalid(format!("cannot use {} (from {flag}): {error}", path.display()));
        let open = || {
            data_folder::create_folder(path)?;
            let path = path.canonicalize()?;
            let root = OwnedFd::from(File::open(&path)?);
            let store = enter(&root, STORE_FOLDER, true)?;

            Ok((path, root, store))
        };
        let (path, root, store) = open().map_err(failed)?;
        let lock = data_folder::lock_folder(&path.join(STORE_FOLDER), "peer", flag)?;
        // Others may open a version that they have been told of, but not list them.
        sys::fchmod(&store, Mode::from_raw_mode(0o711)).map_err(|error| failed(error.into()))?;
        Ok(Self { path, root, store, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn path_of(&self, name: &str) -> PathBuf {
        self.path.join(STORE_FOLDER).join(name)
    }

    pub fn failed(&self, error: &io::Error) -> Invalid {
        Invalid(format!("cannot write under {}: {error}", self.path.display()))
    }

    /// `size` is the content's, or 0 if that is unknown.
    pub fn failed_with(&self, error: &io::Error, size: u64) -> Invalid {
        let free = self.free().map_or(0, |(bytes, _)| bytes);
        let needed = if size > 0 { format!(", and the content has {size}") } else { String::new() };
        Invalid(format!("{}; {free} bytes are free there{needed}", self.failed(error)))
    }

    pub fn list(&self) -> io::Result<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        for entry in sys::Dir::read_from(&self.store)? {
            names.extend(
                entry?.file_name().to_str().ok().filter(|name| !name.starts_with('.')).map(String::from),
            );
        }
        Ok(names)
    }

    /// Bytes and inodes. Some file systems keep no count.
    pub fn free(&self) -> io::Result<(u64, u64)> {
        let stats = sys::fstatvfs(&self.store)?;
        let bytes =
            if stats.f_blocks == 0 { u64::MAX } else { stats.f_bavail.saturating_mul(stats.f_frsize) };
        Ok((bytes, if stats.f_files == 0 { u64::MAX } else { stats.f_favail }))
    }

    pub fn size(&self) -> Option<u64> {
        sys::fstatvfs(&self.store)
            .ok()
            .map(|stats| stats.f_blocks.saturating_mul(stats.f_frsize))
            .filter(|&size| size > 0)
    }

    pub fn shares_disk(&self, other: &Self) -> bool {
        let device = |root: &Self| sys::fstat(&root.store).map(|stat| stat.st_dev);
        device(self) == device(other)
    }

    pub fn folds_case(&self) -> bool {
        sys::statat(&self.store, "PEER.FORMAT", AtFlags::empty()).is_ok()
    }

    /// A lone file may be made of the `old` one.
    pub fn create(&self, name: &str, is_tree: bool, old: Option<&str>) -> io::Result<Body> {
        match old.map(|old| sys::renameat(&self.store, old, &self.store, name)) {
            Some(Ok(())) => Body::reopen(&self.store, name),
            _ => Body::create(&self.store, name.as_ref(), is_tree),
        }
    }

    pub fn open_body(&self, name: &str) -> io::Result<Body> {
        Body::open(&self.store, name.as_ref())
    }

    pub fn write_label(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        self.create_file(&format!("{name}.part"))?.write_all(bytes)
    }

    fn create_file(&self, name: &str) -> io::Result<File> {
        let flags = OPEN | OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC;
        Ok(sys::openat(&self.store, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    /// One of the small files beside a content.
    pub fn read(&self, name: &str, kind: &str) -> io::Result<Vec<u8>> {
        let (file, mut bytes) =
            (sys::openat(&self.store, format!("{name}.{kind}"), OPEN, Mode::empty())?, Vec::new());
        File::from(file).take(RECORD_BYTES_MAX).read_to_end(&mut bytes).map(|_| bytes)
    }

    /// In one step, and durable when it returns, as are the copy's other names.
    pub fn write_record(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let staged = format!("{name}.staged");
        let mut file = self.create_file(&staged)?;
        let written = file.write_all(bytes).and_then(|()| file.sync_all());
        written.inspect_err(|_| self.discard(&staged))?;
        sys::renameat(&self.store, staged, &self.store, format!("{name}.record"))?;
        self.discard(&format!("{name}.part"));
        self.sync()
    }

    pub fn discard(&self, name: &str) {
        let _ = sys::unlinkat(&self.store, name, AtFlags::empty());
    }

    pub fn remove_record(&self, name: &str) -> io::Result<()> {
        match sys::unlinkat(&self.store, format!("{name}.record"), AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    pub fn sync(&self) -> io::Result<()> {
        Ok(sys::fsync(&self.store)?)
    }

    /// A time and a size. A manifest's time is when its copy was last used, and a record's when it was
    /// last checked.
    pub fn facts(&self, name: &str, kind: &str) -> io::Result<(SystemTime, u64)> {
        let found = self.path_of(name).with_added_extension(kind).symlink_metadata()?;
        Ok((found.modified()?, found.len()))
    }

    pub fn touch(&self, name: &str, kind: &str) {
        let _ = File::open(self.path_of(name).with_added_extension(kind))
            .and_then(|file| file.set_modified(SystemTime::now()));
    }

    pub fn occupant(&self, dest: &Dest) -> io::Result<Occupant> {
        match self.parent(dest, false).and_then(|(folder, name)| occupant(&folder, name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Occupant::Nothing),
            found => found,
        }
    }

    /// A file's dest is a hard link to it, and a tree's a relative symlink.
    pub fn is_at(&self, name: &str, is_tree: bool, dest: &Dest, found: &Occupant) -> bool {
        match found {
            Occupant::Link(found) => is_tree && found == target(name, dest).as_bytes(),
            Occupant::Other { .. } => occupant(&self.store, name).is_ok_and(|own| own == *found),
            _ => false,
        }
    }

    /// Puts a copy at its dest in one durable step.
    pub fn place(&self, name: &str, is_tree: bool, dest: &Dest, replace: bool) -> io::Result<()> {
        let (folder, last) = self.parent(dest, true)?;
        let link = |folder: &OwnedFd, last: &str| match is_tree {
            true => sys::symlinkat(target(name, dest), folder, last),
            false => sys::linkat(&self.store, name, folder, last, AtFlags::empty()),
        };
        if replace {
            let staged = format!("{name}.link");
            link(&self.store, &staged)?;
            let renamed = sys::renameat(&self.store, &staged, &folder, last);
            renamed.inspect_err(|_| self.discard(&staged))?;
        } else {
            link(&folder, last)?;
        }
        Ok(sys::fsync(folder)?)
    }

    /// Moves what one tree has and another lacks.
    pub fn move_additions(&self, from: &str, to: &str) -> io::Result<()> {
        let (from, to) = (Body::open(&self.store, from.as_ref())?, Body::open(&self.store, to.as_ref())?);
        let mut folders = vec![b".".to_vec()];
        while let Some(folder) = folders.pop() {
            let (Ok(old), Ok(new)) = (from.entry(&folder), to.entry(&folder)) else { continue };
            let entries: Vec<_> =
                sys::Dir::read_from(&old).into_iter().flatten().map_while(Result::ok).collect();
            for entry in entries.iter().filter(|entry| ![c".", c".."].contains(&entry.file_name())) {
                let moved = sys::renameat_with(
                    &old,
                    entry.file_name(),
                    &new,
                    entry.file_name(),
                    sys::RenameFlags::NOREPLACE,
                );
                if moved.is_err() && matches!(entry.file_type(), FileType::Directory | FileType::Unknown) {
                    folders.push([&folder, &b"/"[..], entry.file_name().to_bytes()].concat());
                }
            }
        }
        Ok(())
    }

    /// Removes a dest, and the folders that this leaves empty.
    pub fn clear(&self, dest: &Dest) -> io::Result<()> {
        let (mut folder, last) = self.parent(dest, false)?;
        sys::unlinkat(&folder, last, AtFlags::empty())?;
        for name in dest.split().0.collect::<Vec<_>>().into_iter().rev() {
            let above = enter(&folder, "..", false)?;
            if sys::unlinkat(&above, name, AtFlags::REMOVEDIR).is_err() {
                break;
            }
            folder = above;
        }
        Ok(sys::fsync(folder)?)
    }

    fn parent<'a>(&self, dest: &'a Dest, create: bool) -> io::Result<(OwnedFd, &'a str)> {
        let (mut folders, last) = dest.split();
        Ok((folders.try_fold(self.root.try_clone()?, |parent, name| enter(&parent, name, create))?, last))
    }
}

fn target(name: &str, dest: &Dest) -> String {
    format!("{}{STORE_FOLDER}/{name}", "../".repeat(dest.split().0.count()))
}

fn occupant(folder: &OwnedFd, name: &str) -> io::Result<Occupant> {
    let stat = sys::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?;
    Ok(match FileType::from_raw_mode(stat.st_mode) {
        FileType::Directory => Occupant::Folder,
        FileType::Symlink => Occupant::Link(sys::readlinkat(folder, name, Vec::new())?.into_bytes()),
        _ => Occupant::Other { device: stat.st_dev, inode: stat.st_ino },
    })
}

fn enter(parent: &OwnedFd, name: &str, create: bool) -> io::Result<OwnedFd> {
    if create && sys::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW).is_err() {
        sys::mkdirat(parent, name, Mode::from_raw_mode(0o777))?;
        sys::fsync(parent)?;
    }
    sys::openat(parent, name, FOLDER, Mode::empty()).map_err(|error| match error {
        Errno::NOTDIR | Errno::LOOP => {
            io::Error::other(format!("{name} is a file or a symlink, and not a folder"))
        }
        error => error.into(),
    })
}
