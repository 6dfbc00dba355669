//! Where a `get`, or a host of a send without a cluster, puts its content. Nothing appears there before it is whole.
//!
//! Several processes may want the same content at one path. The first puts it there, and the others find it.

use std::{
    env,
    fs::{self, File, Permissions},
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use rustix::{
    fs::{Access, CWD, RenameFlags, renameat_with},
    io::Errno,
};
use strew_peer::{
    ingest::Filter,
    local::About,
    origin::{self, WalkOptions},
};
use strew_protocol::{
    dest,
    hash::Id,
    manifest::{Kind, Seal},
};

use crate::{
    path_lock::{PathLock, Purpose},
    scratch::Scratch,
};

/// Starts the name of all that strew keeps in and beside a path while it works there.
pub const PREFIX: &str = ".strew-get-";

const SETGID: u32 = 0o2000;

pub struct Target {
    given: PathBuf,
    /// The path is written as a folder to put the content in: `.`, `..`, or with a slash at its end.
    is_container: bool,
    is_folder: bool,
    /// The content becomes the path itself, whatever is there.
    is_exact: bool,
    force: bool,
    is_checked: bool,
    /// The inode of what the check has found at the path, if that is something else.
    other_inode: Option<u64>,
    /// On the same file system, so that a rename ends the job.
    scratch: Scratch,
}

impl Target {
    pub fn new(path: &Path, force: bool) -> Result<Self> {
        let is_container = dest::is_written_as_folder(path);
        let is_folder = is_container || path.is_dir();
        let scratch = if is_folder && !is_container {
            scratch_for_folder(path, force)
        } else {
            let folder = if is_container { Path::new(".").join(path) } else { folder_of(path) };
            fs::create_dir_all(&folder).and_then(|()| Scratch::new(&folder, PREFIX))
        };
        let scratch = scratch.with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self {
            given: path.into(),
            is_container,
            is_folder,
            is_exact: false,
            force,
            is_checked: false,
            other_inode: None,
            scratch,
        })
    }

    /// For a caller that has compared what is at the path with the content, and has a scratch folder on its file system.
    pub fn exact(path: &Path, force: bool, scratch: Scratch) -> Self {
        let found = path.symlink_metadata().ok();
        Self {
            given: path.into(),
            is_container: false,
            is_folder: found.as_ref().is_some_and(fs::Metadata::is_dir),
            is_exact: true,
            force,
            is_checked: true,
            other_inode: found.filter(|_| force).map(|found| found.ino()),
            scratch,
        }
    }

    /// A directory takes the place of the folder that is named, so that a second `get` does not nest.
    pub fn path(&self, about: &About) -> PathBuf {
        let is_inside = if is_tree(about) { self.is_container } else { self.is_folder };
        if is_inside && !self.is_exact { self.given.join(about.dest.split().1) } else { self.given.clone() }
    }

    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    pub fn part(&self, attempt: usize) -> PathBuf {
        self.scratch().join(format!("part{attempt}"))
    }

    /// It is an error if something else is there and must stay.
    pub async fn is_already(&mut self, about: &About) -> Result<bool> {
        let (path, seal) = (self.path(about), about.seal);
        if std::mem::replace(&mut self.is_checked, true) {
            return Ok(false);
        }
        if !self.is_occupied(&path, about) {
            // The scratch folder may lie beside the folder, and then does not show that this is writable.
            if path != self.given {
                rustix::fs::access(&self.given, Access::WRITE_OK)
                    .with_context(|| format!("cannot write {}", path.display()))?;
            }
            return Ok(false);
        }
        let compared = path.clone();
        let compare = move || {
            let _lock = PathLock::acquire(&compared, PREFIX, Purpose::Read);
            let found =
                compared.symlink_metadata().with_context(|| format!("cannot read {}", compared.display()))?;
            anyhow::Ok((is_content(&compared, &found, seal)?, found))
        };
        let (is_same, found) = tokio::task::spawn_blocking(compare).await??;
        self.other_inode = (!is_same).then(|| found.ino());
        // A symlink to a folder is a folder to its user.
        let is_replaceable =
            if path.is_dir() { is_tree(about) } else { found.is_file() || found.is_symlink() };
        if !(is_same || is_replaceable) {
            bail!("{} exists and is not a file; name another path", path.display());
        }
        let or_inside = "end the path with / to write inside it";
        if !is_same && found.is_dir() && holds_own_folder(&path) {
            bail!("{} holds your home or working folder, and is never replaced; {or_inside}", path.display());
        }
        if !is_same && !self.force {
            bail!(
                "{} exists and is something else; add --force to replace all of it, or {}",
                path.display(),
                if found.is_dir() { or_inside } else { "name another path" }
            );
        }
        Ok(is_same)
    }

    /// Leaves the path alone if another process has put the same content there meanwhile. This call blocks.
    pub fn publish(&mut self, source: &Path, about: &About) -> Result<()> {
        let path = self.path(about);
        let lock = PathLock::acquire(&path, PREFIX, Purpose::Write);
        if self.is_occupied(&path, about)
            && let Ok(found) = path.symlink_metadata()
            && self.other_inode != Some(found.ino())
            && is_content(&path, &found, about.seal).unwrap_or(false)
        {
            return Ok(());
        }
        self.put(source, &path, about, lock).with_context(|| format!("cannot write {}", path.display()))
    }

    fn put(&mut self, source: &Path, path: &Path, about: &About, lock: Option<PathLock>) -> io::Result<()> {
        let is_into_folder = is_tree(about) && self.is_folder && *path == self.given;
        if is_into_folder && self.is_vacant(path) {
            return self.fill(source, path, about, lock);
        }
        let mut source = source.to_owned();
        match self.replace(&mut source, path, about) {
            // A folder cannot move if it is from a container's image, is a mount point, or lies in another's folder.
            Err(error) if is_into_folder && self.force && !path.is_symlink() && is_immovable(&error) => {
                let source = self.empty(&source, path)?;
                self.fill(&source, path, about, lock)
            }
            replaced => replaced.and_then(|()| File::open(folder_of(path))?.sync_all()),
        }
    }

    /// Deletes nothing unless all can go, and the content has been moved inside. Returns where that lies now.
    fn empty(&mut self, source: &Path, folder: &Path) -> io::Result<PathBuf> {
        check_deletable(folder)?;
        if rustix::fs::access(folder, Access::WRITE_OK).is_err() {
            fs::set_permissions(folder, Permissions::from_mode(folder.metadata()?.mode() | 0o700))?;
        }
        let inside = Scratch::new(folder, PREFIX)?;
        let new = inside.path().join("new");
        with_write_access(source, || fs::rename(source, &new))?;
        self.scratch = inside;
        for entry in fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()? {
            if !entry.file_name().as_bytes().starts_with(PREFIX.as_bytes()) {
                strew_peer::delete(&entry.path())?;
            }
        }
        Ok(new)
    }

    /// Moves a tree's entries into an empty folder, which may be a mount point, or lie in a folder that is not ours.
    fn fill(&mut self, source: &Path, path: &Path, about: &About, lock: Option<PathLock>) -> io::Result<()> {
        fs::set_permissions(source, Permissions::from_mode(0o700))?;
        for entry in fs::read_dir(source)?.collect::<io::Result<Vec<_>>>()? {
            with_write_access(&entry.path(), || fs::rename(entry.path(), path.join(entry.file_name())))?;
        }
        // Both may lie inside the folder, which its mode may make read-only.
        self.scratch.clear();
        drop(lock);
        let setgid = path.metadata()?.mode() & SETGID;
        let _ = fs::set_permissions(path, Permissions::from_mode(setgid | about.seal.kind.mode()));
        File::open(path)?.sync_all()
    }

    /// Puts the content at the path in one step. If that fails, `source` says where it lies now.
    fn replace(&mut self, source: &mut PathBuf, path: &Path, about: &About) -> io::Result<()> {
        // What is replaced must not hold the scratch folder.
        let beside = Scratch::new(&folder_of(path), PREFIX)?;
        let (new, old) = (beside.path().join("new"), beside.path().join("old"));
        with_write_access(source, || fs::rename(&source, &new))?;
        source.clone_from(&new);
        self.scratch = beside;
        let is_swap = self.force && (is_tree(about) || path.is_dir()) && path.symlink_metadata().is_ok();
        with_write_access(&new, || {
            match is_swap.then(|| renameat_with(CWD, &new, CWD, path, RenameFlags::EXCHANGE)) {
                Some(Err(Errno::INVAL | Errno::NOSYS)) => {
                    fs::rename(path, &old)?;
                    fs::rename(&new, path).inspect_err(|_| drop(fs::rename(&old, path)))
                }
                Some(swapped) => Ok(swapped?),
                // A directory replaces nothing but an empty folder.
                None if self.force || is_tree(about) => fs::rename(&new, path),
                None => Ok(tempfile::TempPath::try_from_path(&new)?.persist_noclobber(path)?),
            }
        })
    }

    fn is_occupied(&self, path: &Path, about: &About) -> bool {
        !self.is_vacant(path) || !is_tree(about) && path.is_dir()
    }

    /// What other processes have there while they work does not count.
    fn is_vacant(&self, path: &Path) -> bool {
        let is_ours = |entry: io::Result<fs::DirEntry>| {
            entry.is_ok_and(|entry| entry.file_name().as_bytes().starts_with(PREFIX.as_bytes()))
        };
        path.symlink_metadata().is_err()
            || *path == self.given
                && !path.is_symlink()
                && fs::read_dir(path).is_ok_and(|mut entries| entries.all(is_ours))
    }
}

/// A scratch folder for a folder that a file would go into, and that a tree would take the place of.
fn scratch_for_folder(path: &Path, force: bool) -> io::Result<Scratch> {
    let _lock = force.then(|| PathLock::acquire(path, PREFIX, Purpose::Read));
    let mut scratch = match Scratch::new(&Path::new(".").join(path), PREFIX) {
        // It may be the read-only tree that is asked for.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            return Scratch::new(&folder_of(path), PREFIX);
        }
        made => made?,
    };
    if force {
        // Another process may replace the folder with all that is in it. If nothing can leave it, then none can.
        let _ = scratch.move_into(&folder_of(path));
    }
    Ok(scratch)
}

/// Whether the user's home folder or working folder lies in this one.
pub fn holds_own_folder(folder: &Path) -> bool {
    let lies_inside =
        |inner: Option<PathBuf>| Some(inner?.canonicalize().ok()?.starts_with(folder.canonicalize().ok()?));
    [env::home_dir(), env::current_dir().ok()].map(lies_inside).contains(&Some(true))
}

/// The id of a file or a folder, but for what strew keeps in there while it works.
pub fn id_at(path: &Path) -> Result<Id> {
    let filter = Filter::new(&[], &[format!("/{PREFIX}*").parse()?])?;
    Ok(origin::id_of(path, &WalkOptions { filter, ..WalkOptions::default() })?)
}

/// Reads all that is at the path, unless its kind or its size is another.
fn is_content(path: &Path, found: &fs::Metadata, seal: Seal) -> Result<bool> {
    let is_alike = match seal.kind {
        Kind::Tree { .. } => path.is_dir(),
        Kind::File { .. } => found.is_file() && found.len() == seal.size,
    };
    Ok(is_alike && id_at(path)? == seal.id)
}

/// Only a writable folder can move.
fn with_write_access(path: &Path, rename: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let found = path.symlink_metadata()?;
    if !found.is_dir() || found.permissions().mode() & 0o700 == 0o700 {
        return rename();
    }
    fs::set_permissions(path, Permissions::from_mode(found.mode() | 0o700))?;
    let folder = File::open(path)?;
    rename().and(folder.set_permissions(found.permissions()))
}

/// Each folder must be ours or writable, and no mount may lie inside.
fn check_deletable(root: &Path) -> io::Result<()> {
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        let found = folder.symlink_metadata()?;
        let is_ours = found.uid() == rustix::process::geteuid().as_raw();
        if found.dev() != root.metadata()?.dev()
            || !is_ours && rustix::fs::access(&folder, Access::WRITE_OK).is_err()
        {
            return Err(io::Error::other(format!(
                "{} cannot be deleted, so nothing has changed",
                folder.display()
            )));
        }
        for entry in fs::read_dir(&folder)? {
            let entry = entry?;
            let is_scratch = entry.file_name().as_bytes().starts_with(PREFIX.as_bytes());
            folders.extend((entry.file_type()?.is_dir() && !is_scratch).then(|| entry.path()));
        }
    }
    Ok(())
}

fn is_immovable(error: &io::Error) -> bool {
    let errors = [Errno::XDEV, Errno::BUSY, Errno::ACCESS, Errno::PERM, Errno::ROFS];
    Errno::from_io_error(error).is_some_and(|errno| errors.contains(&errno))
}

fn is_tree(about: &About) -> bool {
    matches!(about.seal.kind, Kind::Tree { .. })
}

fn folder_of(path: &Path) -> PathBuf {
    Path::new(".").join(path.parent().unwrap_or(path))
}
