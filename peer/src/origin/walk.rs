//! Lists a local directory.

use std::{fs::File, io, path::Path, rc::Rc};

use rustix::{
    fs::{self as sys, AtFlags, FileType, Stat},
    io::Errno,
};
use strew_protocol::{
    Invalid,
    hash::Id,
    invalid,
    listing::{Item, Listing, as_path},
    times::UnixNanos,
};

use crate::{
    disk::{join, real},
    ingest::{Chmod, Filter, Stamp, Tree, TreeEntry, TreeEntryKind},
};

/// How a directory becomes a tree.
#[derive(Clone, Default)]
pub struct WalkOptions {
    pub filter: Filter,
    pub follows_links: bool,
    pub chmod: Chmod,
    pub drops_times: bool,
}

/// A folder that has been entered, by which a symlink that leads in a circle is known.
struct Visit {
    stat: Stat,
    parent: Option<Rc<Visit>>,
}

/// Keeps one folder open at a time.
pub fn walk(root: &File, name: &Path, options: &WalkOptions) -> Result<Tree, Invalid> {
    let shown = |path: &[u8]| name.join(as_path(path)).display().to_string();
    let failed = |path: &[u8], error: io::Error| Invalid(format!("cannot read {}: {error}", shown(path)));
    let filter = &options.filter;
    let mut tree = Tree::default();
    let mut folders = vec![(Box::<[u8]>::default(), None::<Rc<Visit>>)];
    while let Some((folder, parent)) = folders.pop() {
        let handle = open(root, if folder.is_empty() { b"." } else { &folder }, options.follows_links)
            .map_err(|error| failed(&folder, error))?;
        let visit =
            Visit { stat: sys::fstat(&handle).map_err(|error| failed(&folder, error.into()))?, parent };
        if visit.is_repeat() {
            invalid!("{} leads back to a folder above it; --exclude leaves it out", shown(&folder));
        }
        let visit = Rc::new(visit);
        for found in sys::Dir::read_from(&handle).map_err(|error| failed(&folder, error.into()))? {
            let found = found.map_err(|error| failed(&folder, error.into()))?;
            let last = found.file_name();
            let path: Box<[u8]> = join(&folder, last.to_bytes()).into();
            if matches!(last.to_bytes(), b"." | b"..") {
                continue;
            }
            let flags = if options.follows_links { AtFlags::empty() } else { AtFlags::SYMLINK_NOFOLLOW };
            let stat = sys::statat(&handle, last, flags);
            let is_folder =
                stat.is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Directory);
            if filter.excludes(&path, is_folder) || !is_folder && !filter.includes(&path, false) {
                continue;
            }
            let stat = match stat {
                Err(Errno::NOENT | Errno::LOOP | Errno::NOTDIR) if options.follows_links => {
                    invalid!("{} is a symlink that leads nowhere; --exclude leaves it out", shown(&path))
                }
                stat => stat.map_err(|error| failed(&path, error.into()))?,
            };
            let kind = match FileType::from_raw_mode(stat.st_mode) {
                FileType::Directory => {
                    folders.push((path.clone(), Some(visit.clone())));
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
            let mode = options.chmod.apply(stat.st_mode & 0o777, is_folder);
            tree.add(TreeEntry {
                path,
                mode,
                kind,
                modified: (!options.drops_times).then(|| modified(&stat)),
            })?;
        }
    }
    if filter.has_includes() {
        let needed =
            filter.folders_on_the_way(tree.entries.iter().map(|entry| (&*entry.path, entry.is_folder())));
        tree.entries
            .retain(|entry| needed.contains(&entry.path) || filter.includes(&entry.path, entry.is_folder()));
    }
    tree.entries.sort_unstable_by(|a, b| a.path.cmp(&b.path));
    Ok(tree)
}

impl Visit {
    fn is_repeat(&self) -> bool {
        let mut above = std::iter::successors(self.parent.as_ref(), |visit| visit.parent.as_ref());
        above.any(|visit| visit.stat.st_dev == self.stat.st_dev && visit.stat.st_ino == self.stat.st_ino)
    }
}

pub fn open(root: &File, path: &[u8], follows_links: bool) -> io::Result<File> {
    if follows_links { real::open_following(root, path) } else { real::open_beneath(root, path) }
}

#[allow(clippy::unnecessary_cast, reason = "the types differ between CPUs")]
fn modified(stat: &Stat) -> UnixNanos {
    (stat.st_mtime as i64).saturating_mul(1_000_000_000).saturating_add(stat.st_mtime_nsec as i64)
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
pub fn id_of(path: &Path, options: &WalkOptions) -> Result<Id, Invalid> {
    let failed = |error: io::Error| Invalid(format!("cannot read {}: {error}", path.display()));
    let hash = |file: &File| Ok(Id(blake3::Hasher::new().update_reader(file)?.finalize().into()));
    let root = File::open(path).map_err(failed)?;
    if !path.is_dir() {
        return hash(&root).map_err(failed);
    }
    let mut listing = Listing::default();
    for found in walk(&root, path, options)?.entries {
        let mut entry = found.for_manifest(0);
        if let TreeEntryKind::File { size, .. } = found.kind {
            entry.item = Item::Large { mode: found.mode, size };
        }
        listing.add(&entry)?;
        if let Item::Large { .. } = entry.item {
            let file = open(&root, &found.path, options.follows_links);
            listing.end_file(file.and_then(|file| hash(&file)).map_err(failed)?);
        }
    }
    Ok(listing.id())
}
