//! The listing of a tree: its entries, the rules that keep them inside the dest, and its id.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::Path};

use serde::{Deserialize, Serialize};

use crate::{Invalid, hash::Id, invalid};

/// Files, folders and symlinks in one tree.
pub const ENTRIES_MAX: u64 = 10_000_000;
/// What Linux takes for a path or a link's target, and for one name.
pub const PATH_BYTES_MAX: usize = 4095;
const NAME_BYTES_MAX: usize = 255;
const DEPTH_MAX: usize = 1000;
/// Bounds the memory of a listing with long paths.
const LISTING_BYTES_MAX: u64 = 4 << 30;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Raw bytes, relative to the tree's root.
    pub path: Box<[u8]>,
    pub item: Item,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Item {
    Folder {
        mode: u32,
    },
    Link {
        target: Box<[u8]>,
    },
    /// It fits one block, which it may share.
    Small {
        mode: u32,
        size: u32,
        id: Id,
    },
    /// Its blocks follow, and give its id.
    Large {
        mode: u32,
        size: u64,
    },
}

/// Checks entries as they come, and adds them up to the tree's id.
pub struct Listing {
    hasher: blake3::Hasher,
    last: Vec<u8>,
    /// The lengths of the folders whose paths `last` starts with. Only they can get more entries.
    folders: Vec<usize>,
    count: u64,
    bytes: u64,
}

impl Entry {
    pub fn path(&self) -> &Path {
        as_path(&self.path)
    }

    pub fn is_folder(&self) -> bool {
        matches!(self.item, Item::Folder { .. })
    }

    /// Its part of a shared block.
    pub fn packed_bytes(&self) -> usize {
        if let Item::Small { size, .. } = self.item { size as usize } else { 0 }
    }

    /// At least its size in a page.
    pub fn listed_bytes(&self) -> usize {
        48 + self.path.len() + if let Item::Link { target } = &self.item { target.len() } else { 0 }
    }
}

pub fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub fn check_path(path: &[u8]) -> Result<(), Invalid> {
    let names = || path.split(|&byte| byte == b'/');
    let problem = if path.len() > PATH_BYTES_MAX {
        format!("has more than {PATH_BYTES_MAX} bytes")
    } else if names().count() > DEPTH_MAX {
        format!("lies more than {DEPTH_MAX} folders deep")
    } else if names().any(|name| name.len() > NAME_BYTES_MAX) {
        format!("has a name of more than {NAME_BYTES_MAX} bytes")
    } else if path.contains(&0) || names().any(|name| matches!(name, b"" | b"." | b"..")) {
        "could leave the dest".into()
    } else {
        return Ok(());
    };
    invalid!("the path {:?} {problem}", as_path(&path[..path.len().min(300)]))
}

pub fn check_count(entries: u64) -> Result<(), Invalid> {
    if entries > ENTRIES_MAX {
        invalid!("a tree has at most {ENTRIES_MAX} files, folders and symlinks; send it in parts");
    }
    Ok(())
}

impl Default for Listing {
    fn default() -> Self {
        let hasher = blake3::Hasher::new_derive_key("strew 1 tree");
        Self { hasher, last: Vec::new(), folders: Vec::new(), count: 0, bytes: 0 }
    }
}

impl Listing {
    /// A large file's id must follow, by [`Self::end_file`], before the next entry.
    pub fn add(&mut self, entry @ Entry { path, item }: &Entry) -> Result<(), Invalid> {
        check_path(path)?;
        (self.count, self.bytes) = (self.count + 1, self.bytes + entry.listed_bytes() as u64);
        check_count(self.count)?;
        if self.bytes > LISTING_BYTES_MAX {
            invalid!("a tree's listing takes at most {LISTING_BYTES_MAX} bytes; send it in parts");
        }
        if **path <= *self.last {
            invalid!("the path {:?} is listed twice, or out of order", entry.path());
        }
        let shared = path.iter().zip(&self.last).take_while(|(a, b)| a == b).count();
        self.folders.retain(|&len| len <= shared);
        if path.iter().rposition(|&byte| byte == b'/').is_some_and(|len| !self.folders.contains(&len)) {
            invalid!("the path {:?} leads through a file, a symlink or nothing", entry.path());
        }
        let (kind, mode, size, rest): (u8, _, _, &[u8]) = match item {
            Item::Folder { mode } => (b'd', *mode, 0, &[]),
            Item::Link { target } => (b'l', 0, target.len() as u64, target),
            Item::Small { mode, size, id } => (b'f', *mode, u64::from(*size), &id.0),
            Item::Large { mode, size } => (b'f', *mode, *size, &[]),
        };
        if mode > 0o777 || kind == b'l' && (rest.contains(&0) || !(1..=PATH_BYTES_MAX).contains(&rest.len()))
        {
            invalid!("{:?} has a mode or a target that no tree may have", entry.path());
        }
        self.folders.extend((kind == b'd').then_some(path.len()));
        self.last.clear();
        self.last.extend_from_slice(path);
        self.hasher.update(path).update(&[0, kind]).update(&mode.to_le_bytes());
        self.hasher.update(&size.to_le_bytes()).update(rest);
        Ok(())
    }

    pub fn end_file(&mut self, id: Id) {
        self.hasher.update(&id.0);
    }

    pub fn id(&self) -> Id {
        Id(self.hasher.finalize().into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `a/` is a folder, `a@` a symlink, and `a` a file.
    fn list(paths: &[&str]) -> Result<Id, Invalid> {
        let mut listing = Listing::default();
        for path in paths {
            let (path, item) = match (path.strip_suffix('/'), path.strip_suffix('@')) {
                (Some(path), _) => (path, Item::Folder { mode: 0o755 }),
                (_, Some(path)) => (path, Item::Link { target: b"/etc"[..].into() }),
                _ => (*path, Item::Small { mode: 0o644, size: 0, id: Id::of_file(&[]) }),
            };
            listing.add(&Entry { path: path.as_bytes().into(), item })?;
        }
        Ok(listing.id())
    }

    #[test]
    fn a_path_that_could_leave_the_dest_is_refused() {
        let (long, deep, wide) = ("x".repeat(256), "x/".repeat(1000) + "x", "x".repeat(4096));
        let cases: [(&[&str], &str); 15] = [
            (&["../x"], "could leave"),
            (&["a/", "a/../../x"], "could leave"),
            (&["/etc/x"], "could leave"),
            (&["a/", "a//x"], "could leave"),
            (&["a\0b"], "could leave"),
            (&[""], "could leave"),
            (&["a@", "a/x"], "leads through"),
            (&["a", "a/x"], "leads through"),
            (&["a/", "b@", "b/x"], "leads through"),
            (&["a/", "a/b/c"], "leads through"),
            (&["a/", "a@"], "listed twice"),
            (&["b", "a"], "out of order"),
            (&[&long], "255 bytes"),
            (&[&deep], "folders deep"),
            (&[&wide], "4095 bytes"),
        ];
        for (paths, cause) in cases {
            assert!(list(paths).unwrap_err().0.contains(cause), "{paths:?}");
        }
        let setuid = Entry { path: b"a"[..].into(), item: Item::Folder { mode: 0o4755 } };
        assert!(Listing::default().add(&setuid).is_err());
    }

    #[test]
    fn other_names_may_sort_between_a_folder_and_its_entries() {
        list(&["a/", "a-b/", "a-b/c", "a.txt", "a/x/", "a/x/y", "a/z", "b"]).unwrap();
    }

    #[test]
    fn the_id_is_a_hash_of_the_documented_bytes() {
        let file = [&b"a/b\0f\xa4\x01\0\0"[..], &[0; 8], blake3::hash(b"").as_bytes()].concat();
        let bytes =
            [&b"a\0d\xed\x01\0\0"[..], &[0; 8], &file, b"c\0l\0\0\0\0\x04\0\0\0\0\0\0\0/etc"].concat();
        assert_eq!(list(&["a/", "a/b", "c@"]).unwrap().0, blake3::derive_key("strew 1 tree", &bytes));
    }
}
