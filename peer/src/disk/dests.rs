//! Work under the dest root. A file's dest is a hard link to its copy, and a tree's a relative symlink. No symlink is
//! followed on the way, so nothing here can leave the root.

use std::{io, path::PathBuf};

use rustix::io::Errno;
use strew_protocol::dest::{Dest, STORE_FOLDER};

use super::{
    Access, CopyName, Deliver, DiskError, File, FileKind, Occupant, OpenFile, Replaceable, SyncScope,
    file::{if_exists, join},
    store::OpenStore,
};

impl OpenStore<'_> {
    /// A dest that has a file on its way holds nothing of ours.
    pub fn look(&self, dest: &Dest, own: &[CopyName]) -> Result<Occupant, DiskError> {
        match self.occupant(dest, own) {
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => Ok(Occupant::Nothing),
            found => found.map_err(|error| {
                DiskError::Failed(format!("cannot look at {}: {error}", self.path_of(dest).display()))
            }),
        }
    }

    /// A delivery that has failed may have left a link that is not durable, and the copy that it replaced may now go.
    pub fn look_durably(
        &self,
        dest: &Dest,
        own: &[CopyName],
        current: Option<CopyName>,
    ) -> Result<Occupant, DiskError> {
        let occupant = self.look(dest, own)?;
        if matches!(occupant, Occupant::Copy(name) if Some(name) != current) {
            self.open_parent(dest)
                .and_then(|parent| parent.sync(SyncScope::File))
                .map_err(|error| self.blocked(dest, &error))?;
        }
        Ok(occupant)
    }

    pub fn occupant(&self, dest: &Dest, own: &[CopyName]) -> io::Result<Occupant> {
        let last = dest.split().1.as_bytes();
        let Some(parent) = if_exists(self.open_parent(dest))? else { return Ok(Occupant::Nothing) };
        let Some(found) = if_exists(parent.stat(last))? else { return Ok(Occupant::Nothing) };
        match found.kind {
            FileKind::Folder => return Ok(Occupant::Folder),
            FileKind::Symlink => match linked_copy(dest, &parent.read_symlink(last)?) {
                Some(name) if if_exists(self.folder.stat(&name.content()))?.is_none() => {
                    return Ok(Occupant::DeadLink(name));
                }
                Some(name) if own.contains(&name) => return Ok(Occupant::Copy(name)),
                _ => {}
            },
            FileKind::File | FileKind::Other => {
                for &name in own {
                    if if_exists(self.folder.stat(&name.content()))?
                        .is_some_and(|copy| copy.is_same_file(&found))
                    {
                        return Ok(Occupant::Copy(name));
                    }
                }
            }
        }
        Ok(Occupant::Foreign)
    }

    /// It is an error if what lies at the dest must stay.
    pub fn replaceable_occupant(
        &self,
        dest: &Dest,
        replaceable: &Replaceable,
    ) -> Result<Occupant, DiskError> {
        let problem =
            match self.occupant(dest, &replaceable.own).map_err(|error| self.blocked(dest, &error))? {
                Occupant::Folder => "is a folder that strew did not deliver; move it away",
                Occupant::Foreign if !replaceable.force => {
                    "exists, and strew did not deliver it; move it away, or send with --force"
                }
                occupant => return Ok(occupant),
            };
        Err(DiskError::Failed(format!("{} {problem}", self.path_of(dest).display())))
    }

    /// The record comes first, so that whatever is at a dest has one that says by which change.
    pub fn deliver(&self, deliver: &Deliver) -> Result<(), DiskError> {
        let Deliver { name, record, .. } = deliver;
        let occupant = self.replaceable_occupant(&record.dest, &deliver.replaceable)?;
        if !deliver.is_record_written {
            self.write_record(*name, record).map_err(|error| self.failed(&error))?;
        }
        let place = || {
            let parent = self.make_parent(&record.dest)?;
            if occupant != Occupant::Copy(*name) {
                self.link(deliver, &*parent, occupant != Occupant::Nothing)?;
            }
            // A link that is there already may be that of a process which was killed before its sync.
            parent.sync(SyncScope::File)?;
            deliver.mended.iter().try_for_each(|&old| self.move_additions(old, *name))
        };
        place().map_err(|error| self.blocked(&record.dest, &error))
    }

    fn link(
        &self,
        Deliver { name, record, .. }: &Deliver,
        parent: &dyn OpenFile,
        replaces: bool,
    ) -> io::Result<()> {
        let last = record.dest.split().1.as_bytes();
        let link = |folder: &dyn OpenFile, new_name: &[u8]| match record.spec.plan.is_tree() {
            true => folder.make_symlink(new_name, format!("{}{name}", way_to_store(&record.dest)).as_bytes()),
            false => self.folder.hard_link(&name.content(), folder, new_name),
        };
        if !replaces {
            return link(parent, last);
        }
        let staged = name.with("link");
        self.discard(&staged);
        link(&*self.folder, &staged)?;
        self.folder.rename(&staged, parent, last, true).inspect_err(|_| self.discard(&staged))
    }

    /// Moves what one tree has and another lacks.
    pub fn move_additions(&self, from: CopyName, to: CopyName) -> io::Result<()> {
        let mut folders = vec![Vec::new()];
        let mut has_moved_any = false;
        while let Some(folder) = folders.pop() {
            let open = |name: CopyName| {
                let path = if folder.is_empty() { name.content() } else { join(&name.content(), &folder) };
                match if_exists(self.folder.stat(&path))? {
                    Some(stat) if stat.kind == FileKind::Folder => {
                        self.folder.open(&path, Access::ReadOwn).map(Some)
                    }
                    _ => Ok(None),
                }
            };
            let (Some(old), Some(new)) = (open(from)?, open(to)?) else { continue };
            for name in old.list()? {
                match if_exists(new.stat(&name))? {
                    Some(stat) if stat.kind == FileKind::Folder => folders.push(join(&folder, &name)),
                    Some(_) => {}
                    None => match move_despite_modes(&*old, &name, &*new) {
                        Ok(()) => has_moved_any = true,
                        // Trying again would not help with a folder that is another user's. Nor can that be deleted.
                        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
                        Err(error) => return Err(error),
                    },
                }
            }
        }
        if has_moved_any { self.folder.sync(SyncScope::FileSystem) } else { Ok(()) }
    }

    /// Also removes the folders that this leaves empty.
    pub fn clear(&self, dest: &Dest, own: &[CopyName]) -> Result<Occupant, DiskError> {
        let occupant = self.look(dest, own)?;
        let is_ours = matches!(occupant, Occupant::Copy(_) | Occupant::DeadLink(_));
        let clear = || {
            let (folders, last) = dest.split();
            let mut folders = Vec::from_iter(folders);
            if is_ours {
                self.open_folders(&folders)?.remove_file(last.as_bytes())?;
                while let Some((name, above)) = folders.split_last()
                    && self.open_folders(above)?.remove_empty_folder(name.as_bytes()).is_ok()
                {
                    folders.pop();
                }
            }
            // A dest that is gone already may have been removed by a process which was killed before its sync.
            loop {
                match self.open_folders(&folders) {
                    Ok(folder) => return folder.sync(SyncScope::File),
                    Err(error) if is_missing_folder(&error) && folders.pop().is_some() => {}
                    Err(error) => return Err(error),
                }
            }
        };
        if is_ours || !own.is_empty() {
            let path = self.path_of(dest);
            clear()
                .map_err(|error| DiskError::Failed(format!("cannot remove {}: {error}", path.display())))?;
        }
        Ok(if is_ours { Occupant::Nothing } else { occupant })
    }

    fn open_parent(&self, dest: &Dest) -> io::Result<File> {
        self.open_folders(&Vec::from_iter(dest.split().0))
    }

    /// The folder that the dest will lie in, or else the last one on its way that exists.
    pub fn open_nearest_folder(&self, dest: &Dest) -> Option<File> {
        let names = Vec::from_iter(dest.split().0);
        (0..=names.len()).rev().find_map(|count| self.open_folders(&names[..count]).ok())
    }

    fn open_folders(&self, names: &[&str]) -> io::Result<File> {
        names.iter().try_fold(self.root.open(b".", Access::Folder)?, |folder, name| enter(&*folder, name))
    }

    /// Each folder on the way is durable, whoever has made it.
    fn make_parent(&self, dest: &Dest) -> io::Result<File> {
        let mut folder = self.root.open(b".", Access::Folder)?;
        for name in dest.split().0 {
            folder = make_and_enter(&*folder, name)?;
        }
        Ok(folder)
    }

    fn path_of(&self, dest: &Dest) -> PathBuf {
        self.volume.path().join(dest.as_str())
    }

    fn blocked(&self, dest: &Dest, error: &io::Error) -> DiskError {
        DiskError::Failed(format!("cannot deliver to {}: {error}", self.path_of(dest).display()))
    }
}

/// Moving takes the right to write to both folders, and to what moves if that is a folder.
fn move_despite_modes(from: &dyn OpenFile, name: &[u8], to: &dyn OpenFile) -> io::Result<()> {
    let rename = || match from.rename(name, to, name, false) {
        // NFS cannot rename without replacing.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => from.rename(name, to, name, true),
        renamed => renamed,
    };
    match rename() {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
        renamed => return renamed,
    }
    let moved =
        (from.stat(name)?.kind == FileKind::Folder).then(|| from.open(name, Access::ReadOwn)).transpose()?;
    let mut opened_up = Vec::new();
    for folder in [from, to].into_iter().chain(moved.as_deref()) {
        let mode = folder.stat(b"")?.mode;
        if mode & 0o700 != 0o700 && folder.set_mode(mode | 0o700).is_ok() {
            opened_up.push((folder, mode));
        }
    }
    let renamed = rename();
    opened_up.into_iter().try_for_each(|(folder, mode)| folder.set_mode(mode)).and(renamed)
}

/// The copy that a symlink at `dest` leads to, if it is one that strew would make.
pub(super) fn linked_copy(dest: &Dest, target: &[u8]) -> Option<CopyName> {
    CopyName::parse(str::from_utf8(target).ok()?.strip_prefix(&way_to_store(dest))?)
}

fn way_to_store(dest: &Dest) -> String {
    format!("{}{STORE_FOLDER}/", "../".repeat(dest.split().0.count()))
}

pub(super) fn make_and_enter(parent: &dyn OpenFile, name: &str) -> io::Result<File> {
    if if_exists(parent.stat(name.as_bytes()))?.is_none() {
        match parent.make_public_folder(name.as_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    parent.sync(SyncScope::File)?;
    enter(parent, name)
}

pub(super) fn enter(parent: &dyn OpenFile, name: &str) -> io::Result<File> {
    parent.open(name.as_bytes(), Access::Folder).map_err(|error| match Errno::from_io_error(&error) {
        Some(Errno::NOTDIR | Errno::LOOP) => io::Error::new(
            io::ErrorKind::NotADirectory,
            format!("{name} is a file or a symlink, and not a folder"),
        ),
        _ => error,
    })
}

fn is_missing_folder(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}
