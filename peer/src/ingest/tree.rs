//! The listing of a directory, or of the objects at a URL, in the order of the manifest.

use std::collections::BTreeSet;

use strew_protocol::{
    Invalid,
    hash::Id,
    invalid,
    listing::{self, Entry, Item, as_path},
    times::UnixNanos,
};

use super::Filter;

const FOLDER_MODE: u32 = 0o755;
pub const FILE_MODE: u32 = 0o644;

#[derive(Default)]
pub struct Tree {
    /// Sorted by path.
    pub entries: Vec<TreeEntry>,
    /// Sockets, devices and named pipes.
    pub skipped: Vec<Box<[u8]>>,
}

pub struct TreeEntry {
    pub path: Box<[u8]>,
    pub mode: u32,
    pub kind: TreeEntryKind,
    /// All of a tree's entries have one, or none.
    pub modified: Option<UnixNanos>,
}

pub enum TreeEntryKind {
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
    /// The inode, the size and the modification time.
    pub written: (u64, i64, i64, i64),
    pub touched: (i64, i64),
    pub links_and_mode: (u32, u32),
}

impl Stamp {
    /// Whether the file has been written between this stamp and the `later` one. The change time catches a writer that
    /// restores the other time, but links and modes move it too.
    pub fn was_written_before(&self, later: &Self) -> bool {
        later.written != self.written
            || later.touched != self.touched && later.links_and_mode == self.links_and_mode
    }
}

impl TreeEntry {
    pub fn size(&self) -> u64 {
        if let TreeEntryKind::File { size, .. } = self.kind { size } else { 0 }
    }

    pub fn is_folder(&self) -> bool {
        matches!(self.kind, TreeEntryKind::Folder)
    }

    /// A small file's id is left blank.
    pub fn for_manifest(&self, block_bytes: usize) -> Entry {
        let item = match (&self.kind, self.mode) {
            (TreeEntryKind::Folder, mode) => Item::Folder { mode },
            (TreeEntryKind::Link(target), _) => Item::Link { target: target.clone() },
            (&TreeEntryKind::File { size, .. }, mode) if size > block_bytes as u64 => {
                Item::Large { mode, size }
            }
            (&TreeEntryKind::File { size, .. }, mode) => {
                Item::Small { mode, size: size as u32, id: Id([0; 32]) }
            }
        };
        Entry { path: self.path.clone(), item }
    }
}

impl Tree {
    /// Each object has a size, unless it stands for a folder. The folders on the way are implied.
    pub fn of_objects<'a>(
        objects: impl Iterator<Item = (&'a str, Option<u64>)>,
        filter: &Filter,
    ) -> Result<Self, Invalid> {
        let mut tree = Self::default();
        let mut folders = BTreeSet::new();
        for (path, size) in objects {
            if !filter.includes(path.as_bytes(), size.is_none()) {
                continue;
            }
            let mut is_left_out = size.is_some() && filter.excludes(path.as_bytes(), false);
            let check = listing::check_path(path.as_bytes());
            let above =
                path.match_indices('/').map(|(len, _)| &path[..len]).chain(size.is_none().then_some(path));
            for folder in above.take_while(|folder| folder.len() <= listing::PATH_BYTES_MAX) {
                if filter.excludes(folder.as_bytes(), true) {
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
                let kind = TreeEntryKind::File { size, stamp: None };
                tree.add(TreeEntry { path: path.as_bytes().into(), mode: FILE_MODE, kind, modified: None })?;
            }
        }
        let mut folders = folders.into_iter().map(|path| path.as_bytes().into());
        folders.try_for_each(|path| {
            tree.add(TreeEntry { path, mode: FOLDER_MODE, kind: TreeEntryKind::Folder, modified: None })
        })?;
        tree.entries.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        if let Some([twice, _]) = tree.entries.array_windows().find(|[a, b]| a.path == b.path) {
            invalid!("{:?} is listed twice, or is both a file and a folder", as_path(&twice.path));
        }
        Ok(tree)
    }

    /// The caller sorts the entries.
    pub fn add(&mut self, entry: TreeEntry) -> Result<(), Invalid> {
        listing::check_path(&entry.path)?;
        self.entries.push(entry);
        listing::check_count(self.entries.len() as u64)
    }

    pub fn find(&self, path: &[u8]) -> Option<&TreeEntry> {
        self.entries.binary_search_by(|entry| (*entry.path).cmp(path)).ok().map(|index| &self.entries[index])
    }

    pub fn size(&self) -> u64 {
        self.entries.iter().map(TreeEntry::size).fold(0, u64::saturating_add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filter(includes: &[&str], excludes: &[&str]) -> Filter {
        let parse =
            |patterns: &[&str]| Vec::from_iter(patterns.iter().map(|pattern| pattern.parse().unwrap()));
        Filter::new(&parse(includes), &parse(excludes)).unwrap()
    }

    fn filtered(includes: &[&str], excludes: &[&str]) -> String {
        let objects = ["a.pyc", "b/a.pyc", "b/log", "b/x/y", "log/z"].into_iter().map(|path| (path, Some(1)));
        let entries = Tree::of_objects(objects, &filter(includes, excludes)).unwrap().entries;
        entries.iter().map(|entry| as_path(&entry.path).to_str().unwrap()).collect::<Vec<_>>().join(" ")
    }

    fn listed(excludes: &[&str]) -> String {
        filtered(&[], excludes)
    }

    #[test]
    fn a_later_pattern_brings_back_and_includes_keep_the_folders_on_the_way() {
        assert_eq!(listed(&["*.pyc", "!b/a.pyc", "log", "x"]), "b b/a.pyc");
        assert_eq!(listed(&["!a.pyc", "*.pyc", "b", "!y"]), "log log/z");
        assert_eq!(filtered(&["y"], &[]), "b b/x b/x/y");
        assert_eq!(filtered(&["b/", "!x"], &["*.pyc"]), "b b/log");
        assert_eq!(filtered(&["/*.pyc", "log/"], &[]), "a.pyc log log/z");
    }

    #[test]
    fn a_pattern_is_no_comment_and_keeps_its_spaces() {
        let cases = [
            ("#a#", "b/#a#"),
            ("a ", "a "),
            ("a\\ ", "a "),
            ("\\!a", "!a"),
            ("*.{a,b}", "x.b"),
            ("b/**", "b/c/d"),
        ];
        for (pattern, path) in cases {
            let filter = filter(&[], &[pattern]);
            assert!(filter.excludes(path.as_bytes(), false) && !filter.excludes(b"a", false), "{pattern}");
        }
    }

    #[test]
    fn excludes_read_as_in_gitignore() {
        assert_eq!(listed(&[]), "a.pyc b b/a.pyc b/log b/x b/x/y log log/z");
        assert_eq!(listed(&["*.pyc", "log"]), "b b/x b/x/y");
        assert_eq!(listed(&["/a.pyc", "log/", "b/x"]), "b b/a.pyc b/log");
        assert_eq!(listed(&["./b/**/y", "*/*.pyc"]), "a.pyc b b/log b/x log log/z");
        assert!(["", "!", "/", "a["].iter().all(|bad| bad.parse::<crate::ingest::Pattern>().is_err()));
    }

    #[test]
    fn an_odd_name_may_be_excluded() {
        let excludes = filter(&[], &["*.tmp", "old/"]);
        let long = format!("{}.tmp", "x".repeat(300));
        let objects = ["a//b.tmp", "../c.tmp", "old/./d", &long, "e"].into_iter().map(|path| (path, Some(1)));
        let entries = Tree::of_objects(objects, &excludes).unwrap().entries;
        assert_eq!(Vec::from_iter(entries.iter().map(|entry| &*entry.path)), [b"a", b"e"]);
    }

    #[test]
    fn objects_that_make_no_tree_are_refused() {
        for paths in [&["a", "a/b"][..], &["a", "a"], &["../a"], &["/a"], &["a//b"]] {
            assert!(
                Tree::of_objects(paths.iter().map(|path| (*path, Some(1))), &Filter::default()).is_err(),
                "{paths:?}"
            );
        }
    }
}
