//! Lists a directory, or the objects at a URL, in the order of the manifest.

use std::{collections::BTreeSet, io, os::fd::AsFd, path::Path, str::FromStr};

use globset::{GlobBuilder, GlobMatcher};
use rustix::fs::{self as sys, AtFlags, FileType, Stat};
use strew_protocol::{
    Invalid,
    hash::Id,
    invalid,
    listing::{self, Entry, Item, Listing, as_path},
};

use crate::body::Body;

const FOLDER_MODE: u32 = 0o755;
pub const FILE_MODE: u32 = 0o644;

#[derive(Default)]
pub struct Tree {
    /// Sorted by path.
    pub nodes: Vec<Node>,
    /// Sockets, devices and named pipes.
    pub skipped: Vec<Box<[u8]>>,
}

pub struct Node {
    pub path: Box<[u8]>,
    pub mode: u32,
    pub kind: NodeKind,
}

pub enum NodeKind {
    Folder,
    Link(Box<[u8]>),
    /// A local file has the stamp that it had when it was listed.
    File {
        size: u64,
        stamp: Option<Stamp>,
    },
}

/// Shows whether a file has been written.
#[derive(Clone, Copy)]
pub struct Stamp {
    written: (u64, i64, i64, i64),
    touched: (i64, i64),
    links_and_mode: (u32, u32),
}

/// One `--exclude`, read as a line of `.gitignore` is.
#[derive(Clone)]
pub struct Exclude {
    matcher: GlobMatcher,
    is_for_folders: bool,
}

impl Stamp {
    #[allow(clippy::unnecessary_cast, reason = "the types differ between CPUs")]
    pub fn of(stat: &Stat) -> Self {
        Self {
            written: (
                stat.st_ino as u64,
                stat.st_size as i64,
                stat.st_mtime as i64,
                stat.st_mtime_nsec as i64,
            ),
            touched: (stat.st_ctime as i64, stat.st_ctime_nsec as i64),
            links_and_mode: (stat.st_nlink as u32, stat.st_mode as u32),
        }
    }

    /// The change time catches a writer that restores the other one. Links and modes move it too.
    pub fn holds_for(&self, file: impl AsFd) -> io::Result<bool> {
        let now = Self::of(&sys::fstat(file)?);
        Ok(now.written == self.written
            && (now.touched == self.touched || now.links_and_mode != self.links_and_mode))
    }
}

impl FromStr for Exclude {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let name = text.trim_end_matches('/');
        let pattern = match name.strip_prefix("./").or(name.strip_prefix('/')) {
            _ if name.is_empty() => invalid!("the pattern is empty"),
            Some(anchored) => anchored.into(),
            None if name.contains('/') => name.into(),
            None => format!("**/{name}"),
        };
        let glob = GlobBuilder::new(&pattern).literal_separator(true).build();
        let matcher = glob.map_err(|error| Invalid(error.kind().to_string()))?.compile_matcher();
        Ok(Self { matcher, is_for_folders: name != text })
    }
}

fn is_excluded(excludes: &[Exclude], path: &[u8], is_folder: bool) -> bool {
    excludes
        .iter()
        .any(|exclude| (is_folder || !exclude.is_for_folders) && exclude.matcher.is_match(as_path(path)))
}

impl Node {
    pub fn size(&self) -> u64 {
        if let NodeKind::File { size, .. } = self.kind { size } else { 0 }
    }

    /// A small file's id is left blank.
    pub(super) fn entry(&self, block_bytes: usize) -> Entry {
        let item = match (&self.kind, self.mode) {
            (NodeKind::Folder, mode) => Item::Folder { mode },
            (NodeKind::Link(target), _) => Item::Link { target: target.clone() },
            (&NodeKind::File { size, .. }, mode) if size > block_bytes as u64 => Item::Large { mode, size },
            (&NodeKind::File { size, .. }, mode) => Item::Small { mode, size: size as u32, id: Id([0; 32]) },
        };
        Entry { path: self.path.clone(), item }
    }
}

impl Tree {
    /// Keeps one folder open at a time, and follows no symlink.
    pub(crate) fn walk(root: &Body, name: &Path, excludes: &[Exclude]) -> Result<Self, Invalid> {
        let (mut tree, mut folders) = (Self::default(), vec![Box::<[u8]>::default()]);
        while let Some(folder) = folders.pop() {
            let failed = |path: &[u8], error: io::Error| {
                Invalid(format!("cannot read {}: {error}", name.join(as_path(path)).display()))
            };
            let handle = root
                .entry(if folder.is_empty() { b"." } else { &folder })
                .map_err(|error| failed(&folder, error))?;
            for found in sys::Dir::read_from(&handle).map_err(|error| failed(&folder, error.into()))? {
                let found = found.map_err(|error| failed(&folder, error.into()))?;
                let (last, slash) = (found.file_name(), if folder.is_empty() { "" } else { "/" });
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
                        NodeKind::Folder
                    }
                    FileType::RegularFile => {
                        NodeKind::File { size: stat.st_size as u64, stamp: Some(Stamp::of(&stat)) }
                    }
                    FileType::Symlink => {
                        let target = sys::readlinkat(&handle, last, Vec::new())
                            .map_err(|error| failed(&path, error.into()))?;
                        NodeKind::Link(target.into_bytes().into())
                    }
                    _ => {
                        tree.skipped.push(path);
                        continue;
                    }
                };
                tree.add(Node { path, mode: stat.st_mode & 0o777, kind })?;
            }
        }
        tree.nodes.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        Ok(tree)
    }

    /// Each object has a size, unless it stands for a folder. The folders on the way are implied.
    pub(super) fn of_objects<'a>(
        objects: impl Iterator<Item = (&'a str, Option<u64>)>,
        excludes: &[Exclude],
    ) -> Result<Self, Invalid> {
        let mut tree = Self::default();
        let mut folders = BTreeSet::new();
        for (path, size) in objects {
            let mut is_left_out = size.is_some() && is_excluded(excludes, path.as_bytes(), false);
            let check = listing::check_path(path.as_bytes());
            let above =
                path.match_indices('/').map(|(len, _)| &path[..len]).chain(size.is_none().then_some(path));
            for folder in above.take_while(|folder| folder.len() <= listing::PATH_BYTES_MAX) {
                if is_excluded(excludes, folder.as_bytes(), true) {
                    is_left_out = true;
                    break;
                }
                // A name that no file could have does no harm if it is left out, along with such folders.
                if check.is_ok() || listing::check_path(folder.as_bytes()).is_ok() {
                    folders.insert(folder);
                }
            }
            listing::check_count(folders.len() as u64)?;
            if is_left_out {
                continue;
            }
            check.map_err(|why| Invalid(format!("{why}; --exclude leaves it out")))?;
            if let Some(size) = size {
                let kind = NodeKind::File { size, stamp: None };
                tree.add(Node { path: path.as_bytes().into(), mode: FILE_MODE, kind })?;
            }
        }
        let mut folders = folders.into_iter().map(|path| path.as_bytes().into());
        folders.try_for_each(|path| tree.add(Node { path, mode: FOLDER_MODE, kind: NodeKind::Folder }))?;
        tree.nodes.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        if let Some([twice, _]) = tree.nodes.array_windows().find(|[a, b]| a.path == b.path) {
            invalid!("{:?} is listed twice, or is both a file and a folder", as_path(&twice.path));
        }
        Ok(tree)
    }

    fn add(&mut self, node: Node) -> Result<(), Invalid> {
        listing::check_path(&node.path)?;
        self.nodes.push(node);
        listing::check_count(self.nodes.len() as u64)
    }

    pub fn size(&self) -> u64 {
        self.nodes.iter().map(Node::size).fold(0, u64::saturating_add)
    }
}

/// Reads a file or a directory whole, and gives its id.
pub fn id_of(path: &Path, excludes: &[Exclude]) -> Result<Id, Invalid> {
    let failed = |error: io::Error| Invalid(format!("cannot read {}: {error}", path.display()));
    let hash = |file: &std::fs::File| Ok(Id(blake3::Hasher::new().update_reader(file)?.finalize().into()));
    let body = std::fs::File::open(path).and_then(Body::new).map_err(failed)?;
    if !path.is_dir() {
        return hash(body.root()).map_err(failed);
    }
    let mut listing = Listing::default();
    for node in Tree::walk(&body, path, excludes)?.nodes {
        let mut entry = node.entry(0);
        if let NodeKind::File { size, .. } = node.kind {
            entry.item = Item::Large { mode: node.mode, size };
        }
        listing.add(&entry)?;
        if let Item::Large { .. } = entry.item {
            listing.end_file(body.entry(&node.path).and_then(|file| hash(&file)).map_err(failed)?);
        }
    }
    Ok(listing.id())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(patterns: &[&str]) -> String {
        let excludes: Vec<Exclude> = patterns.iter().map(|pattern| pattern.parse().unwrap()).collect();
        let objects = ["a.pyc", "b/a.pyc", "b/log", "b/x/y", "log/z"].into_iter().map(|path| (path, Some(1)));
        let nodes = Tree::of_objects(objects, &excludes).unwrap().nodes;
        nodes.iter().map(|node| as_path(&node.path).to_str().unwrap()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn excludes_read_as_in_gitignore() {
        assert_eq!(listed(&[]), "a.pyc b b/a.pyc b/log b/x b/x/y log log/z");
        assert_eq!(listed(&["*.pyc", "log"]), "b b/x b/x/y");
        assert_eq!(listed(&["/a.pyc", "log/", "b/x"]), "b b/a.pyc b/log");
        assert_eq!(listed(&["./b/**/y", "*/*.pyc"]), "a.pyc b b/log b/x log log/z");
        assert!("".parse::<Exclude>().is_err() && "a[".parse::<Exclude>().is_err());
    }

    #[test]
    fn an_odd_name_may_be_excluded() {
        let excludes = ["*.tmp", "old/"].map(|pattern| pattern.parse().unwrap());
        let long = format!("{}.tmp", "x".repeat(300));
        let objects = ["a//b.tmp", "../c.tmp", "old/./d", &long, "e"].into_iter().map(|path| (path, Some(1)));
        let nodes = Tree::of_objects(objects, &excludes).unwrap().nodes;
        assert_eq!(Vec::from_iter(nodes.iter().map(|node| &*node.path)), [b"a", b"e"]);
    }

    #[test]
    fn objects_that_make_no_tree_are_refused() {
        for paths in [&["a", "a/b"][..], &["a", "a"], &["../a"], &["/a"], &["a//b"]] {
            assert!(Tree::of_objects(paths.iter().map(|path| (*path, Some(1))), &[]).is_err(), "{paths:?}");
        }
    }
}
