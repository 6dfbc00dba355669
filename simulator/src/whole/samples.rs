//! What users send, and how the checker reads it back from a disk.

use std::{collections::BTreeMap, io};

use rand::{Rng, RngExt};
use strew_peer::{
    disk::{Access, FileKind, OpenFile},
    ingest::{Tree, TreeEntry, TreeEntryKind},
};
use strew_protocol::manifest::Kind;

pub const BLOCK_BYTES: usize = 16 << 10;

/// A file or a tree, by path. The path of the thing itself is empty.
#[derive(Clone, PartialEq)]
pub struct Sample(pub BTreeMap<Vec<u8>, Item>);

#[derive(Clone, PartialEq)]
pub enum Item {
    File { mode: u32, bytes: Vec<u8> },
    Folder { mode: u32 },
    Symlink(Vec<u8>),
}

impl Sample {
    pub fn file(rng: &mut impl Rng, mode: u32) -> Self {
        let size = match rng.random_range(0..8) {
            0 => 0,
            1 => rng.random_range(1..4) * BLOCK_BYTES,
            2..5 => rng.random_range(1..BLOCK_BYTES),
            _ => rng.random_range(BLOCK_BYTES..5 * BLOCK_BYTES),
        };
        Self(BTreeMap::from([(Vec::new(), Item::File { mode, bytes: noise(rng, size) })]))
    }

    pub fn tree(rng: &mut impl Rng) -> Self {
        let mut items = BTreeMap::from([(Vec::new(), Item::Folder { mode: 0o755 })]);
        items.insert(b"d".into(), Item::Folder { mode: 0o750 });
        for path in ["a", "d/b", "d/c", "e", "large"] {
            let size = match path {
                _ if rng.random_bool(0.25) => continue,
                "large" => rng.random_range(BLOCK_BYTES + 1..3 * BLOCK_BYTES),
                _ => [0, 10, 500, 9000][rng.random_range(0..4)],
            };
            items.insert(path.into(), Item::File { mode: 0o640, bytes: noise(rng, size) });
        }
        for (twin, path) in [("f", "a"), ("twin", "large")] {
            if let Some(item) = items.get(path.as_bytes()).filter(|_| rng.random_bool(0.3)) {
                items.insert(twin.into(), item.clone());
            }
        }
        if rng.random() {
            items.insert(b"link".into(), Item::Symlink(b"d/b".into()));
        }
        Self(items)
    }

    /// The next version, which shares most of its bytes with this one.
    pub fn edited(&self, rng: &mut impl Rng) -> Self {
        let mut edited = self.clone();
        for item in edited.0.values_mut() {
            if let Item::File { bytes, .. } = item
                && !bytes.is_empty()
                && (self.0.len() == 1 || rng.random_bool(0.4))
            {
                let position = rng.random_range(0..bytes.len());
                match rng.random_range(0..5) {
                    0 => bytes.insert(position, rng.random()),
                    1 => bytes[position..].fill(0),
                    _ => bytes[position] = bytes[position].wrapping_add(rng.random_range(1..=255)),
                }
            }
        }
        edited
    }

    pub fn kind(&self) -> Kind {
        match self.0[&[][..]] {
            Item::File { mode, .. } => Kind::File { mode },
            Item::Folder { mode } => Kind::Tree { mode },
            Item::Symlink(_) => unreachable!("nobody sends a lone symlink"),
        }
    }

    pub fn bytes(&self, path: &[u8]) -> &[u8] {
        if let Some(Item::File { bytes, .. }) = self.0.get(path) { bytes } else { &[] }
    }

    pub fn size(&self) -> u64 {
        self.0.keys().map(|path| self.bytes(path).len() as u64).sum()
    }

    /// `None` for a file.
    pub fn listing(&self) -> Option<Tree> {
        let entry = |(path, item): (&Vec<u8>, &Item)| {
            let (mode, kind) = match item {
                Item::File { mode, bytes } => {
                    (*mode, TreeEntryKind::File { size: bytes.len() as u64, stamp: None })
                }
                Item::Folder { mode } => (*mode, TreeEntryKind::Folder),
                Item::Symlink(target) => (0o777, TreeEntryKind::Link(target[..].into())),
            };
            TreeEntry { path: path[..].into(), mode, kind, modified: Some(path.len() as i64) }
        };
        let entries = self.0.iter().skip(1).map(entry).collect();
        matches!(self.kind(), Kind::Tree { .. }).then(|| Tree { entries, skipped: Vec::new() })
    }

    pub fn write(&self, folder: &dyn OpenFile, root: &[u8]) -> io::Result<()> {
        for (path, item) in &self.0 {
            let path = join(root, path);
            match item {
                Item::File { mode, bytes } => folder.open(&path, Access::Replace(*mode))?.append(bytes)?,
                Item::Folder { mode } => folder.make_folder(&path, *mode)?,
                Item::Symlink(target) => folder.make_symlink(&path, target)?,
            }
        }
        Ok(())
    }

    pub fn read(folder: &dyn OpenFile, root: &[u8]) -> io::Result<Self> {
        let mut items = BTreeMap::new();
        let mut paths = vec![Vec::new()];
        while let Some(path) = paths.pop() {
            let full_path = join(root, &path);
            let stat = folder.stat(&full_path)?;
            let item = match stat.kind {
                FileKind::Symlink => Item::Symlink(folder.read_symlink(&full_path)?),
                FileKind::Folder => {
                    paths.extend(
                        folder.open(&full_path, Access::Read)?.list()?.iter().map(|name| join(&path, name)),
                    );
                    Item::Folder { mode: stat.mode }
                }
                FileKind::File | FileKind::Other => {
                    let mut bytes = vec![0; stat.size as usize];
                    folder.open(&full_path, Access::Read)?.read_exact_at(&mut bytes, 0)?;
                    Item::File { mode: stat.mode, bytes }
                }
            };
            items.insert(path, item);
        }
        Ok(Self(items))
    }
}

pub fn join(folder: &[u8], path: &[u8]) -> Vec<u8> {
    if folder.is_empty() || path.is_empty() { [folder, path].concat() } else { [folder, b"/", path].concat() }
}

fn noise(rng: &mut impl Rng, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    rng.fill_bytes(&mut bytes);
    bytes
}
