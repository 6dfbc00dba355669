//! Lists a local directory.

use std::{fs::File, io, path::Path};

use rustix::fs::{self as sys, AtFlags, FileType, Stat};
use strew_protocol::{
    Invalid,
    hash::Id,
    listing::{Item, Listing, as_path},
};

use crate::{
    disk::real::open_beneath,
    ingest::{Exclude, Stamp, Tree, TreeEntry, TreeEntryKind, is_excluded},
};

/// Keeps one folder open at a time, and follows no symlink.
pub fn walk(root: &File, name: &Path, excludes: &[Exclude]) -> Result<Tree, Invalid> {
    let mut tree = Tree::default();
    let mut folders = vec![Box::<[u8]>::default()];
    while let Some(folder) = folders.pop() {
        let failed = |path: &[u8], error: io::Error| {
            Invalid(format!("cannot read {}: {error}", name.join(as_path(path)).display()))
        };
        let handle = open_beneath(root, if folder.is_empty() { b"." } else { &folder })
            .map_err(|error| failed(&folder, error))?;
        for found in sys::Dir::read_from(&handle).map_err(|error| failed(&folder, error.into()))? {
            let found = found.map_err(|error| failed(&folder, error.into()))?;
            let last = found.file_name();
            let slash = if folder.is_empty() { "" } else { "/" };
            let path: Box<[u8]> = [&*folder, slash.as_bytes(), last.to_bytes()].concat().into();
            if matches!(last.to_bytes(), b"." | b"..") || is_excluded(excludes, &path, false) {
                continue;
            }
            let stat = sys::statat(&handle, last, AtFlags::SYMLINK_NOFOLLOW)
                .map_err(|error| failed(&path, error.into()))?;
            let kind = match FileType::from_raw_mode(stat.st_mode) {
                FileType::Directory if is_excluded(excludes, &path, true) => continue,
                FileType::Directory => {
                    folders.push(path.clone());
                    TreeEntryKind::Folder
                }
                FileType::RegularFile => {
                    TreeEntryKind::File { size: stat.st_size as u64, stamp: Some(stamp_of(&stat)) }
                }
                FileType::Symlink => {
                    let target = sys::readlinkat(&handle, last, Vec::new())
                        .map_err(|error| failed(&path, error.into()))?;
                    TreeEntryKind::Link(target.into_bytes().into())
                }
                _ => {
                    tree.skipped.push(path);
                    continue;
                }
            };
            tree.add(TreeEntry { path, mode: stat.st_mode & 0o777, kind })?;
        }
    }
    tree.entries.sort_unstable_by(|a, b| a.path.cmp(&b.path));
    Ok(tree)
}

#[allow(clippy::unnecessary_cast, reason = "the types differ between CPUs")]
pub fn stamp_of(stat: &Stat) -> Stamp {
    Stamp {
        written: (stat.st_ino as u64, stat.st_size as i64, stat.st_mtime as i64, stat.st_mtime_nsec as i64),
        touched: (stat.st_ctime as i64, stat.st_ctime_nsec as i64),
        links_and_mode: (stat.st_nlink as u32, stat.st_mode as u32),
    }
}

/// Reads a file or a directory whole, and gives its id.
pub fn id_of(path: &Path, excludes: &[Exclude]) -> Result<Id, Invalid> {
    let failed = |error: io::Error| Invalid(format!("cannot read {}: {error}", path.display()));
    let hash = |file: &File| Ok(Id(blake3::Hasher::new().update_reader(file)?.finalize().into()));
    let root = File::open(path).map_err(failed)?;
    if !path.is_dir() {
        return hash(&root).map_err(failed);
    }
    let mut listing = Listing::default();
    for found in walk(&root, path, excludes)?.entries {
        let mut entry = found.for_manifest(0);
        if let TreeEntryKind::File { size, .. } = found.kind {
            entry.item = Item::Large { mode: found.mode, size };
        }
        listing.add(&entry)?;
        if let Item::Large { .. } = entry.item {
            listing.end_file(open_beneath(&root, &found.path).and_then(|file| hash(&file)).map_err(failed)?);
        }
    }
    Ok(listing.id())
}
