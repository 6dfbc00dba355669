//! What one block must be, and bytes that have been shown to be that.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;

use crate::{
    hash::BlockHash,
    listing::{Entry, Item},
    spec::Block,
    times::UnixNanos,
};

/// It is copied out of the manifest, so that hashing holds no lock on that.
#[derive(Debug, Clone)]
pub struct Expected {
    pub block: Block,
    pub len: usize,
    pub shape: Shape,
    /// Of a pack's entries, if they are known.
    pub times: Option<Arc<[UnixNanos]>>,
}

#[derive(Debug, Clone)]
pub enum Shape {
    /// The file is the last entry of `owner`, or else the whole content.
    Part { owner: Option<Arc<[Entry]>>, offset: u64, hash: BlockHash, is_whole_file: bool },
    /// The small files among these entries, one after another.
    Pack(Arc<[Entry]>),
}

/// Bytes that match their hashes.
#[derive(Clone)]
pub struct Verified {
    expected: Expected,
    bytes: Bytes,
}

/// Each entry with the range of its bytes in the block.
pub fn spans(entries: &[Entry]) -> impl Iterator<Item = (&Entry, Range<usize>)> {
    entries.iter().scan(0, |end, entry| {
        let start = std::mem::replace(end, *end + entry.packed_bytes());
        Some((entry, start..*end))
    })
}

impl Expected {
    pub(crate) fn pack(block: Block, entries: Arc<[Entry]>, times: Option<Arc<[UnixNanos]>>) -> Self {
        Self { block, len: entries.iter().map(Entry::packed_bytes).sum(), shape: Shape::Pack(entries), times }
    }

    /// A pack's entries. A part has none.
    pub fn entries(&self) -> &[Entry] {
        if let Shape::Pack(entries) = &self.shape { entries } else { &[] }
    }

    /// The positions of the entries that fit, rising.
    pub fn positions(&self, fits: impl Fn(&Entry) -> bool) -> impl Iterator<Item = u16> {
        (0..=u16::MAX).zip(self.entries()).filter(move |(_, entry)| fits(entry)).map(|(position, _)| position)
    }

    pub fn time(&self, position: usize) -> Option<UnixNanos> {
        self.times.as_ref().map(|times| times[position])
    }

    /// Only these entries of a pack, by their rising positions.
    pub fn narrow(&self, picks: &[u16]) -> Option<Self> {
        let Shape::Pack(entries) = &self.shape else { return None };
        let picked = picks.iter().map(|&pick| entries.get(usize::from(pick)).cloned());
        let picked = picks.is_sorted_by(|a, b| a < b).then(|| picked.collect::<Option<_>>())??;
        let times =
            self.times.as_ref().map(|times| picks.iter().map(|&pick| times[usize::from(pick)]).collect());
        Some(Self::pack(self.block, picked, times))
    }

    pub fn verify(self, bytes: Bytes) -> Option<Verified> {
        (bytes.len() == self.len && self.first_wrong(&bytes).is_none())
            .then_some(Verified { expected: self, bytes })
    }

    /// The path of the first file that these `len` bytes get wrong. It is empty for a lone file.
    pub fn first_wrong(&self, bytes: &[u8]) -> Option<&[u8]> {
        match &self.shape {
            Shape::Part { offset, hash, is_whole_file, .. } => {
                let found =
                    if *is_whole_file { BlockHash::plain(bytes) } else { BlockHash::subtree(*offset, bytes) };
                (found != *hash).then(|| self.path())
            }
            Shape::Pack(entries) => {
                let is_wrong = |(entry, range): &(&Entry, Range<usize>)| matches!(entry.item, Item::Small { id, .. } if blake3::hash(&bytes[range.clone()]) != id.0);
                spans(entries).find(is_wrong).map(|(entry, _)| &*entry.path)
            }
        }
    }

    /// The large file that this is a part of.
    pub fn owner(&self) -> Option<&Entry> {
        if let Shape::Part { owner, .. } = &self.shape { owner.as_ref()?.last() } else { None }
    }

    /// The owner's path. It is empty for a lone file.
    pub fn path(&self) -> &[u8] {
        self.owner().map_or(&[], |owner| &owner.path)
    }
}

impl Verified {
    pub fn expected(&self) -> &Expected {
        &self.expected
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }
}
