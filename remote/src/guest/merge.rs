//! Changes a folder into a tree that has been fetched. Each file appears in one step, and those that only the folder has
//! stay. No symlink in the folder is followed. Every call here blocks.

use std::{
    fs::{self, DirBuilder, File, Metadata, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, lchown, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use rustix::{
    fs::{Access, AtFlags, CWD, Timespec, Timestamps, UTIME_OMIT},
    process::{getegid, geteuid},
};
use strew_client::internal::{SCRATCH_PREFIX, Scratch, holds_own_folder};

use super::{cannot_write, occupant::Tally, owners};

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
pub fn merge(fetched: &Path, dest: &Path, force: bool) -> Result<()> {
    let folders = plan(fetched, dest, force)?;
    let fetched_group =
        owners::passed_on_group(&fetched.parent().and_then(Path::parent).unwrap_or(fetched).metadata()?);
    let applied = folders.iter().try_for_each(|folder| folder.apply(fetched_group));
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
            let old = self.exists.then(|| path.symlink_metadata().ok()).flatten();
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

    /// `fetched_group` is what the workspace has passed on.
    fn apply(&self, fetched_group: Option<u32>) -> Result<()> {
        let found = self.open().with_context(|| cannot_write(&self.path))?;
        let group = owners::passed_on_group(&found);
        let new_group = (group != fetched_group).then(|| group.unwrap_or(getegid().as_raw()));
        for name in &self.changed {
            let path = self.path.join(name);
            put(&self.fetched.join(name), &path, new_group).with_context(|| cannot_write(&path))?;
        }
        Ok(())
    }

    /// Makes the folder, or makes it writable if it must be.
    fn open(&self) -> io::Result<Metadata> {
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
        Ok(found)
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

/// An unchanged file has been borrowed, and so is the very same.
fn is_same(path: &Path, old: &Metadata, fetched: &Path, new: &Metadata) -> bool {
    if old.is_symlink() && new.is_symlink() {
        return old.modified().ok() == new.modified().ok()
            && path.read_link().ok() == fetched.read_link().ok();
    }
    (old.dev(), old.ino()) == (new.dev(), new.ino())
}

/// `group` is for a new file, if it does not have the right one yet.
fn put(fetched: &Path, path: &Path, group: Option<u32>) -> io::Result<()> {
    let old = path.symlink_metadata().ok();
    if old.as_ref().is_some_and(Metadata::is_dir) {
        strew_peer::delete(path)?;
    }
    let old = old.filter(Metadata::is_file);
    let take_over = |new: &Path| {
        if let Some(old) = &old {
            owners::copy(old, new);
        }
        fs::rename(new, path)
    };
    if old.is_some() || group.is_none() || lchown(fetched, None, group).is_ok() {
        match take_over(fetched) {
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {}
            moved => return moved,
        }
    }
    // Only a file that is made in this folder lies on its file system, and gets a group that we are not in.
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
