//! Changes a folder into a tree that has been fetched. Each file appears in one step, and those that only the folder has
//! stay. No symlink in the folder is followed. Every call here blocks.

use std::{
    fs::{self, DirBuilder, File, Metadata, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use rustix::{
    fs::{Access, AtFlags, CWD, Timespec, Timestamps, UTIME_OMIT},
    process::geteuid,
};
use strew_client::internal::{SCRATCH_PREFIX, Scratch, holds_own_folder};

use super::{
    cannot_write,
    occupant::Tally,
    owners::{self, Heritage},
};

/// Beyond this many folders, one sync of the whole file system is cheaper than one for each.
const SINGLE_SYNCS_MAX: usize = 128;
const OWNER_RIGHTS: u32 = 0o700;
const SPECIAL_BITS: u32 = 0o7000;

/// One folder of the tree.
struct Folder {
    fetched: PathBuf,
    path: PathBuf,
    /// Has the mode and the time that the folder is to have.
    wanted: Metadata,
    exists: bool,
    /// The files and symlinks that differ.
    changed: Vec<PathBuf>,
    /// Anything in it is to be made or replaced.
    is_written: bool,
}

/// Nothing changes if something is in the way.
pub fn merge(fetched: &Path, dest: &Path, workspace: &Path, force: bool) -> Result<()> {
    let folders = plan(fetched, dest, force)?;
    let inherited = Heritage::of(workspace)?;
    let applied = folders.iter().try_for_each(|folder| folder.apply(&inherited, force));
    // This goes backwards, since a folder's mode may shut us out of it.
    for (position, folder) in folders.iter().enumerate().rev() {
        folder.finish(position > 0);
    }
    applied?;
    let written = Vec::from_iter(folders.iter().filter(|folder| folder.is_written));
    let sync_each = || written.iter().try_for_each(|folder| File::open(&folder.path)?.sync_all());
    if written.len() > SINGLE_SYNCS_MAX || sync_each().is_err() {
        rustix::fs::syncfs(File::open(dest)?).with_context(|| cannot_write(dest))?;
    }
    Ok(())
}

/// Each folder comes after the one that holds it. The dest itself keeps its mode, since it may be one that many share.
fn plan(fetched: &Path, dest: &Path, force: bool) -> Result<Vec<Folder>> {
    let mut folders = vec![Folder::new(fetched.into(), dest.into(), dest.metadata()?, true)];
    let mut next = 0;
    while let Some(folder) = folders.get_mut(next) {
        let inner = folder.compare(force)?;
        folders.extend(inner);
        next += 1;
    }
    Ok(folders)
}

impl Folder {
    fn new(fetched: PathBuf, path: PathBuf, wanted: Metadata, exists: bool) -> Self {
        Self { fetched, path, wanted, exists, changed: Vec::new(), is_written: false }
    }

    /// Returns the folders in it.
    fn compare(&mut self, force: bool) -> Result<Vec<Self>> {
        fs::set_permissions(&self.fetched, Permissions::from_mode(OWNER_RIGHTS))?;
        let mut inner = Vec::new();
        for entry in fs::read_dir(&self.fetched)? {
            let entry = entry?;
            let path = self.path.join(entry.file_name());
            let new = entry.metadata()?;
            let old = match self.exists.then(|| path.symlink_metadata()).transpose() {
                Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                found => found.with_context(|| {
                    format!("nothing has changed, since it cannot read {}", path.display())
                })?,
            };
            if let Some(old) = &old {
                check_replaceable(&path, old, &new, force)?;
            }
            if new.is_dir() {
                let exists = old.is_some_and(|old| old.is_dir());
                self.is_written |= !exists;
                inner.push(Self::new(entry.path(), path, new, exists));
            } else if !old.is_some_and(|old| is_same(&path, &old, &entry.path(), &new)) {
                self.is_written = true;
                self.changed.push(entry.file_name().into());
            }
        }
        if self.exists && self.is_written && self.path.metadata()?.uid() != geteuid().as_raw() {
            rustix::fs::access(&self.path, Access::WRITE_OK | Access::EXEC_OK)
                .with_context(|| format!("nothing has changed, since it {}", cannot_write(&self.path)))?;
        }
        Ok(inner)
    }

    /// `inherited` is what the fetched files have from the workspace.
    fn apply(&self, inherited: &Heritage, force: bool) -> Result<()> {
        self.open().with_context(|| cannot_write(&self.path))?;
        let due = Heritage::of(&self.path)?;
        for name in &self.changed {
            let path = self.path.join(name);
            let fetched = self.fetched.join(name);
            put(&fetched, &path, force, || due.give(&fetched, inherited))
                .with_context(|| cannot_write(&path))?;
        }
        Ok(())
    }

    /// Makes the folder, or makes it writable if it must be.
    fn open(&self) -> io::Result<()> {
        if !self.exists {
            if self.path.symlink_metadata().is_ok() {
                fs::remove_file(&self.path)?;
            }
            DirBuilder::new().mode(self.wanted.mode() | OWNER_RIGHTS).create(&self.path)?;
        }
        let found = self.path.symlink_metadata()?;
        if self.is_written && found.mode() & OWNER_RIGHTS != OWNER_RIGHTS {
            let _ = fs::set_permissions(&self.path, Permissions::from_mode(found.mode() | OWNER_RIGHTS));
        }
        Ok(())
    }

    /// Another user's folder keeps its mode and its time.
    fn finish(&self, sets_time: bool) {
        let Some(found) = self.path.symlink_metadata().ok().filter(Metadata::is_dir) else { return };
        if sets_time && found.modified().ok() != self.wanted.modified().ok() {
            let _ = copy_time(&self.wanted, &self.path);
        }
        if found.mode() & 0o777 != self.wanted.mode() & 0o777 {
            let mode = found.mode() & SPECIAL_BITS | self.wanted.mode() & 0o777;
            let _ = fs::set_permissions(&self.path, Permissions::from_mode(mode));
        }
    }
}

/// The host's own files must not be lost, nor go out of sight.
fn check_replaceable(path: &Path, old: &Metadata, new: &Metadata, force: bool) -> Result<()> {
    let shown = path.display();
    if old.is_dir() && !new.is_dir() {
        if holds_own_folder(path) {
            bail!("{shown} holds your home or working folder, and is never replaced; nothing has changed");
        }
        if !force && fs::read_dir(path).map_or(true, |mut entries| entries.next().is_some()) {
            let tally = Tally::of(path, 0);
            bail!(
                "{shown} is a folder, and in the source it is not; move it away, or add --force to delete it: {tally}"
            );
        }
    }
    if new.is_dir() && old.is_symlink() && path.is_dir() && !force {
        bail!(
            "{shown} is a symlink, and in the source it is a folder; send that folder by itself, or add --force to replace the symlink"
        );
    }
    Ok(())
}

/// An unchanged file is the very same, unless it could not be borrowed: it may be another user's, or on another mount.
fn is_same(path: &Path, old: &Metadata, fetched: &Path, new: &Metadata) -> bool {
    if old.is_symlink() && new.is_symlink() {
        return old.modified().ok() == new.modified().ok()
            && path.read_link().ok() == fetched.read_link().ok();
    }
    let looks = |found: &Metadata| (found.mode(), found.len(), found.mtime());
    let hash =
        |path: &Path| io::Result::Ok(blake3::Hasher::new().update_reader(File::open(path)?)?.finalize());
    (old.dev(), old.ino()) == (new.dev(), new.ino())
        || looks(old) == looks(new)
            && [0, new.mtime_nsec()].contains(&old.mtime_nsec())
            && hash(path).is_ok_and(|old| hash(fetched).is_ok_and(|new| old == new))
}

/// `fit` makes a new file as if it had been made in its folder, and says whether it could.
fn put(fetched: &Path, path: &Path, force: bool, fit: impl FnOnce() -> bool) -> io::Result<()> {
    let old = path.symlink_metadata().ok();
    if old.as_ref().is_some_and(Metadata::is_dir) {
        if force { strew_peer::delete(path) } else { fs::remove_dir(path) }?;
    }
    let replaces_file = old.is_some_and(|old| old.is_file());
    let take_over = |new: &Path| {
        owners::copy(path, new);
        fs::rename(new, path)
    };
    if replaces_file || fit() {
        match take_over(fetched) {
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {}
            moved => return moved,
        }
    }
    // Only a file that is made in this folder lies on its file system, and gets its ACL, or a group that we are not in.
    let scratch = Scratch::new(path.parent().unwrap_or(path), SCRATCH_PREFIX)?;
    let copy = scratch.path().join("new");
    let new = fetched.symlink_metadata()?;
    if new.is_symlink() {
        symlink(fetched.read_link()?, &copy)?;
    } else {
        fs::copy(fetched, &copy)?;
        File::open(&copy)?.sync_all()?;
    }
    let _ = copy_time(&new, &copy);
    take_over(&copy)
}

fn copy_time(from: &Metadata, to: &Path) -> rustix::io::Result<()> {
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec: from.mtime(), tv_nsec: from.mtime_nsec() },
    };
    rustix::fs::utimensat(CWD, to, &times, AtFlags::SYMLINK_NOFOLLOW)
}
