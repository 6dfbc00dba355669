//! Cuts an input into blocks, and hashes them.

use std::ops::Range;

use strew_protocol::{
    block::spans,
    hash::{BlockHash, Id},
    listing::{Entry, Item},
    manifest::{PAGE_BYTES_MAX, Piece},
    spec::{Block, Plan},
    times::UnixNanos,
};

use super::{Tree, TreeEntry};

pub struct Cutter {
    block_bytes: usize,
    size: Option<u64>,
    next: Block,
    /// The bytes before the next block, and the tree's entries that have been listed.
    position: u64,
    listed: usize,
    /// What is left of the large file that was listed last.
    rest: Range<u64>,
    is_done: bool,
}

/// One block, before it has been read.
pub struct Cut<'a> {
    pub block: Block,
    /// The bytes of the input before it.
    pub position: u64,
    pub len: usize,
    pub is_last: bool,
    shape: Shape<'a>,
}

enum Shape<'a> {
    Part { file: Option<&'a TreeEntry>, offset: u64 },
    Pack(&'a [TreeEntry], Vec<Entry>),
}

/// Where some bytes of a block come from. In a stream, these follow each other.
pub struct FileRead<'a> {
    /// `None` for a lone file.
    pub file: Option<&'a TreeEntry>,
    pub offset: u64,
    /// In the block.
    pub range: Range<usize>,
}

/// One block has been read. Blocks may come out of order.
pub struct Hashed {
    pub block: Block,
    /// Empty input has no block.
    pub piece: Option<Piece>,
    /// The input's size, if this is its last block.
    pub end: Option<u64>,
    pub bytes: usize,
    /// Of a pack's entries, if they are sent.
    pub times: Vec<UnixNanos>,
}

impl Cutter {
    pub fn new(plan: &Plan) -> Self {
        Self {
            block_bytes: plan.block_size.bytes(),
            size: plan.size,
            next: 0,
            position: 0,
            listed: 0,
            rest: 0..0,
            is_done: false,
        }
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    /// The next block, as far as the input's size tells. Without a size, it is a full one.
    pub fn cut<'a>(&mut self, tree: Option<&'a Tree>) -> Cut<'a> {
        assert!(!self.is_done, "nothing is cut after the last block");
        let (shape, len) = match tree {
            None => {
                let rest = self.size.map_or(u64::MAX, |size| size - self.position);
                (
                    Shape::Part { file: None, offset: self.position },
                    rest.min(self.block_bytes as u64) as usize,
                )
            }
            Some(tree) if self.rest.is_empty() => self.cut_pack(tree),
            Some(tree) => {
                let offset = self.rest.start;
                let len = (self.rest.end - offset).min(self.block_bytes as u64);
                self.rest.start += len;
                (Shape::Part { file: tree.entries.get(self.listed - 1), offset }, len as usize)
            }
        };
        let position = self.position;
        self.position += len as u64;
        self.next += 1;
        self.is_done = match tree {
            Some(tree) => self.listed == tree.entries.len() && self.rest.is_empty(),
            None => self.size == Some(self.position),
        };
        Cut { block: self.next - 1, position, len, is_last: self.is_done, shape }
    }

    /// A stream of unknown size has ended after `len` bytes of the last cut.
    pub fn end_at(&mut self, cut: &mut Cut, len: usize) {
        assert!(self.size.is_none() && len <= cut.len, "only the end of a stream is a surprise");
        cut.len = len;
        cut.is_last = true;
        self.is_done = true;
    }

    /// A large file ends its pack, and its own blocks follow.
    fn cut_pack<'a>(&mut self, tree: &'a Tree) -> (Shape<'a>, usize) {
        let first = self.listed;
        let mut entries = Vec::new();
        let mut listed_bytes = 0;
        let mut len = 0;
        for entry in tree.entries[first..].iter().map(|entry| entry.for_manifest(self.block_bytes)) {
            listed_bytes += entry.listed_bytes();
            let is_full = len + entry.packed_bytes() > self.block_bytes || listed_bytes > PAGE_BYTES_MAX / 2;
            if is_full || !self.rest.is_empty() {
                break;
            }
            if let Item::Large { size, .. } = entry.item {
                self.rest = 0..size;
            }
            len += entry.packed_bytes();
            entries.push(entry);
        }
        self.listed += entries.len();
        (Shape::Pack(&tree.entries[first..self.listed], entries), len)
    }
}

impl<'a> Cut<'a> {
    pub fn reads(&self) -> Vec<FileRead<'a>> {
        match &self.shape {
            &Shape::Part { file, offset } => vec![FileRead { file, offset, range: 0..self.len }],
            Shape::Pack(files, entries) => {
                let small = files
                    .iter()
                    .zip(spans(entries))
                    .filter(|(_, (entry, _))| matches!(entry.item, Item::Small { .. }));
                small.map(|(file, (_, range))| FileRead { file: Some(file), offset: 0, range }).collect()
            }
        }
    }

    pub fn hash(self, bytes: &[u8]) -> Hashed {
        assert_eq!(bytes.len(), self.len, "a block is hashed as it was cut");
        let times = match self.shape {
            Shape::Pack(files, _) => files.iter().filter_map(|file| file.modified).collect(),
            Shape::Part { .. } => Vec::new(),
        };
        let piece = match self.shape {
            Shape::Part { .. } if bytes.is_empty() => None,
            Shape::Part { offset: 0, .. } if self.is_last => Some(Piece::Part(BlockHash::plain(bytes))),
            Shape::Part { offset, .. } => Some(Piece::Part(BlockHash::subtree(offset, bytes))),
            Shape::Pack(_, mut entries) => {
                let mut rest = bytes;
                for entry in &mut entries {
                    if let Item::Small { size, id, .. } = &mut entry.item {
                        let (file, after) = rest.split_at(*size as usize);
                        *id = Id(blake3::hash(file).into());
                        rest = after;
                    }
                }
                (!entries.is_empty()).then(|| Piece::Pack(entries.into()))
            }
        };
        let end = self.is_last.then_some(self.position + self.len as u64);
        Hashed { block: self.block, piece, end, bytes: self.len, times }
    }

    /// The path of the file that this block is a part of, which is empty for a lone file, and the offset in it.
    pub fn part(&self) -> Option<(&'a [u8], u64)> {
        let Shape::Part { file, offset } = self.shape else { return None };
        Some((file.map_or(&[], |file| &file.path), offset))
    }

    /// For a part whose hash is known without reading it.
    pub fn with_hash(self, hash: BlockHash) -> Hashed {
        let end = self.is_last.then_some(self.position + self.len as u64);
        Hashed { block: self.block, piece: Some(Piece::Part(hash)), end, bytes: self.len, times: Vec::new() }
    }
}
