//! All of a content but its files' bytes: folders, symlinks, modes and times. It is made last, and can be compared.

use std::{io, sync::atomic::Ordering::Relaxed};

use strew_protocol::{
    listing::{Entry, Item},
    manifest::Seal,
};

use super::{ContentFiles, FileKind, Stat, Subset, SyncScope, file::if_exists, files::SINGLE_SYNCS_MAX};

impl ContentFiles {
    /// The content itself gets no time, and so shows when it has arrived.
    pub(super) fn arrange(&self, subset: &Subset, syncs: bool) -> io::Result<()> {
        if !self.is_tree() && self.root.stat(b"")?.size > subset.seal.size {
            self.root.set_len(subset.seal.size)?;
        }
        for (entry, _) in subset.entries().filter(|(entry, _)| entry.is_folder()) {
            self.make_folder(&entry.path)?;
        }
        for (entry, _) in subset.entries() {
            if let Item::Link { target } = &entry.item {
                self.root.make_symlink(&entry.path, target)?;
            }
        }
        let lacks_times = self.lacks_times.load(Relaxed);
        let mut is_synced = syncs && subset.entries().nth(SINGLE_SYNCS_MAX).is_none();
        // This goes backwards, since a folder's mode may shut us out of it.
        for (entry, time) in subset.entries().rev() {
            // It has its mode and its time, and may be another user's.
            if !entry.is_folder() && self.is_borrowed(&entry.path) {
                continue;
            }
            if let Some(time) = time.filter(|_| lacks_times || !matches!(entry.item, Item::Small { .. })) {
                self.root.set_modified(&entry.path, time)?;
            }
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
        self.root.set_mode(subset.seal.kind.mode())?;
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
