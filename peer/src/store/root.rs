//! File operations under the dest root. None follows a symlink, so none can leave it.

use std::{
    ffi::CString,
    fs::{self, File},
    io,
    os::{fd::OwnedFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self as sys, AtFlags, FileType, Mode, OFlags, RenameFlags},
    io::Errno,
};
use strew_protocol::{
    Invalid, database,
    dest::{Dest, STORE_FOLDER},
};

const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
const FILE: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC).union(OFlags::NONBLOCK);
/// A second link to a version, on its way to the dest.
const STAGED: &str = "staged";

/// Files in the store folder go by name, and delivered ones by their dest.
pub struct Root {
    path: PathBuf,
    root: OwnedFd,
    store: OwnedFd,
    _lock: File,
}

/// What lies at a dest.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Occupant {
    Nothing,
    Folder,
    Other(Inode),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Inode(u64, u64);

impl Root {
    pub fn open(path: &Path) -> Result<Self, Invalid> {
        let failed =
            |error: io::Error| Invalid(format!("cannot use {} (from --dest-root): {error}", path.display()));
        let open = || {
            fs::create_dir_all(path)?;
            let path = path.canonicalize()?;
            let root = OwnedFd::from(File::open(&path)?);
            let store = enter(&root, STORE_FOLDER, true)?;
            // Others may open a version that they have been told of, but not list them.
            File::from(store.try_clone()?).set_permissions(fs::Permissions::from_mode(0o711))?;
            Ok((path, root, store))
        };
        let (path, root, store) = open().map_err(failed)?;
        let lock = database::lock_folder(&path.join(STORE_FOLDER), "peer", "--dest-root")?;
        Ok(Self { path, root, store, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn path_of(&self, name: &str) -> PathBuf {
        self.path.join(STORE_FOLDER).join(name)
    }

    pub fn list(&self) -> io::Result<Vec<String>> {
        let names = sys::Dir::read_from(&self.store)?.map(|entry| Ok(CString::from(entry?.file_name())));
        Ok(names
            .collect::<io::Result<Vec<_>>>()?
            .into_iter()
            .filter_map(|name| name.into_string().ok())
            .collect())
    }

    pub fn free_bytes(&self) -> io::Result<u64> {
        let stats = sys::fstatvfs(&self.store)?;
        // Some file systems keep no count.
        Ok(if stats.f_blocks == 0 { u64::MAX } else { stats.f_bavail.saturating_mul(stats.f_frsize) })
    }

    pub fn create(&self, name: &str) -> io::Result<File> {
        self.remove(name);
        let flags = FILE | OFlags::RDWR | OFlags::CREATE | OFlags::EXCL;
        Ok(sys::openat(&self.store, name, flags, Mode::from_raw_mode(0o600))?.into())
    }

    pub fn read(&self, name: &str) -> io::Result<File> {
        Ok(sys::openat(&self.store, name, FILE, Mode::empty())?.into())
    }

    /// Durable when it returns.
    pub fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        sys::renameat(&self.store, from, &self.store, to)?;
        Ok(sys::fsync(&self.store)?)
    }

    /// Freeing a large file takes seconds, so that happens on another thread.
    pub fn remove(&self, name: &str) {
        let file = self.read(name);
        if sys::unlinkat(&self.store, name, AtFlags::empty()).is_ok() {
            tokio::task::spawn_blocking(move || drop(file));
        }
    }

    pub fn inode(&self, name: &str) -> Option<Inode> {
        sys::statat(&self.store, name, AtFlags::SYMLINK_NOFOLLOW)
            .ok()
            .map(|stat| Inode(stat.st_dev, stat.st_ino))
    }

    pub fn occupant(&self, dest: &Dest) -> io::Result<Occupant> {
        let stat = |(folder, name)| Ok(sys::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?);
        match self.parent(dest, false).and_then(stat) {
            Ok(stat) if FileType::from_raw_mode(stat.st_mode).is_dir() => Ok(Occupant::Folder),
            Ok(stat) => Ok(Occupant::Other(Inode(stat.st_dev, stat.st_ino))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Occupant::Nothing),
            Err(error) => Err(error),
        }
    }

    /// Puts a version at its dest in one durable step. The store keeps its own link to it.
    pub fn place(&self, name: &str, dest: &Dest, replace: bool) -> io::Result<()> {
        let (folder, last) = self.parent(dest, true)?;
        if replace {
            self.remove(STAGED);
            sys::linkat(&self.store, name, &self.store, STAGED, AtFlags::empty())?;
            sys::renameat_with(&self.store, STAGED, &folder, last, RenameFlags::empty())?;
        } else {
            sys::linkat(&self.store, name, &folder, last, AtFlags::empty())?;
        }
        Ok(sys::fsync(folder)?)
    }

    fn parent<'a>(&self, dest: &'a Dest, create: bool) -> io::Result<(OwnedFd, &'a str)> {
        let (mut folders, last) = dest.split();
        Ok((folders.try_fold(self.root.try_clone()?, |parent, name| enter(&parent, name, create))?, last))
    }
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
