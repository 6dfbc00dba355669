//! Verifies and stores blocks, whether they have arrived or were found on this node. Every call here blocks.

use std::{io, sync::atomic::Ordering::Relaxed};

use bytes::Bytes;
use strew_protocol::{
    block::{Expected, Shape, Verified, spans},
    listing::Item,
    lock,
    spec::Block,
};

use super::{Content, Input, Picks, reading::gather};
use crate::{
    blocks::CachedBlock,
    disk::ContentFiles,
    ingest::{Cut, Hashed},
    transfer::{Event, LinkId},
};

/// Writing back starts after this much, so that the last sync is short.
const WRITE_BACK_BYTES: u64 = 32 << 20;

/// What a source has sent for one request.
pub struct Arrival {
    pub link: LinkId,
    /// From [`Content::expected`].
    pub expected: Expected,
    pub picks: Option<Picks>,
    pub bytes: Bytes,
    pub is_compressed: bool,
}

impl Content {
    /// What must answer a request for these entries of a block, or for all of it. This call does not block.
    pub fn expected(&self, block: Block, picks: Option<&Picks>) -> Option<Expected> {
        let whole = self.manifest().expected(block)?;
        match picks {
            Some(picks) => whole.narrow(picks),
            None => Some(whole),
        }
    }

    /// Returns what the exchange must hear of it.
    pub fn receive(&self, Arrival { link, expected, picks, bytes, is_compressed }: Arrival) -> Input {
        let block = expected.block;
        // A copy takes only the memory that it needs, and lets the buffer go.
        let compressed = is_compressed.then(|| Bytes::copy_from_slice(&bytes));
        let bytes = if is_compressed { self.decompress(&bytes) } else { Some(bytes) };
        let Some(bytes) = bytes.filter(|bytes| bytes.len() == expected.len) else {
            return Input::Event(Event::Corrupt(link));
        };
        let stored = match expected.clone().verify(bytes.clone()) {
            Some(verified) => self.write(&verified).map(|()| {
                if picks.is_none() {
                    lock(&self.memory).blocks.insert(block, CachedBlock { bytes, compressed });
                }
                true
            }),
            None => match split_off_holes(&expected, &bytes) {
                Some((files, holes)) => {
                    let in_pack = |hole: u16| picks.as_ref().map_or(hole, |picks| picks[usize::from(hole)]);
                    self.write_files(&files, holes.into_iter().map(in_pack).collect())
                }
                None => return Input::Event(Event::Corrupt(link)),
            },
        };
        match stored {
            Ok(true) => Input::Event(Event::Stored(link, block)),
            Ok(false) => Input::Event(Event::StoredInPart(link, block)),
            Err(error) => Input::DiskFailed(error),
        }
    }

    /// Hashes and stores a block of a lone file whose origin is this node.
    pub fn write_own(&self, cut: Cut, bytes: &[u8]) -> io::Result<Hashed> {
        self.change_files(|files| files.write_lone(bytes, cut.position))?;
        self.held_bytes.fetch_add(bytes.len() as u64, Relaxed);
        lock(&self.written).unsynced_bytes += bytes.len() as u64;
        Ok(cut.hash(bytes))
    }

    /// The result cannot outgrow a block, whatever the frame claims.
    fn decompress(&self, compressed: &[u8]) -> Option<Bytes> {
        let mut buffer = self.pool.take();
        let len = zstd::bulk::decompress_to_buffer(compressed, buffer.as_mut()).ok()?;
        Some(buffer.freeze(len))
    }

    /// Stores a block, or all that it lacked. A block that was asked for twice is written once.
    fn write(&self, verified: &Verified) -> io::Result<()> {
        self.write_files(verified, Picks::new()).map(drop)
    }

    /// Stores what a pack lacked, but for the entries that are `missing`. Returns whether it is now whole.
    fn write_files(&self, verified: &Verified, mut missing: Picks) -> io::Result<bool> {
        let block = verified.expected().block;
        let _writer = lock(&self.writers[block as usize % self.writers.len()]);
        let unsynced_bytes = match &*lock(&self.written) {
            written if written.blocks.contains(block) => return Ok(true),
            written => written.unsynced_bytes,
        };
        self.change_files(|files| files.write_arriving(verified, self.spec.plan.size, unsynced_bytes))?;
        self.held_bytes.fetch_add(verified.bytes().len() as u64, Relaxed);
        let mut written = lock(&self.written);
        written.unsynced_bytes += verified.bytes().len() as u64;
        if let Some(gaps) = written.gaps.remove(&block) {
            missing.retain(|position| gaps.binary_search(position).is_ok());
        }
        let is_whole = missing.is_empty();
        if is_whole {
            written.blocks.insert(block);
        } else {
            written.gaps.insert(block, missing);
        }
        Ok(is_whole)
    }

    /// Stores bytes that the node already had. They are the whole block unless some entries are `missing`.
    pub(super) fn write_reused(&self, verified: &Verified, missing: Picks) -> io::Result<bool> {
        self.reused_bytes.fetch_add(verified.bytes().len() as u64, Relaxed);
        self.write_files(verified, missing)
    }

    /// Counts a block that the files already had.
    pub(super) fn keep(&self, verified: &Verified) -> io::Result<()> {
        self.change_files(|files| files.write_empty(verified.expected()))?;
        lock(&self.written).blocks.insert(verified.expected().block);
        self.reused_bytes.fetch_add(verified.bytes().len() as u64, Relaxed);
        self.held_bytes.fetch_add(verified.bytes().len() as u64, Relaxed);
        Ok(())
    }

    pub(super) fn change_files(&self, work: impl FnOnce(&ContentFiles) -> io::Result<()>) -> io::Result<()> {
        let files = self.files.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        files.change(|| work(files))
    }

    /// If this says yes, the caller must have [`Self::write_back`] run. This call does not block.
    pub fn is_write_back_due(&self) -> bool {
        let mut written = lock(&self.written);
        let is_due = written.unsynced_bytes >= WRITE_BACK_BYTES && !written.is_writing_back;
        if is_due {
            written.unsynced_bytes = 0;
            written.is_writing_back = true;
        }
        is_due
    }

    pub fn write_back(&self) {
        if let Some(files) = &self.files {
            files.write_back();
        }
        lock(&self.written).is_writing_back = false;
    }
}

/// The intact files of a pack, and the positions of those that zeros stand for. `None` if any has other bytes.
fn split_off_holes(expected: &Expected, bytes: &[u8]) -> Option<(Verified, Picks)> {
    let Shape::Pack(entries) = &expected.shape else { return None };
    let mut intact = Picks::new();
    let mut holes = Picks::new();
    for (position, (entry, range)) in (0..=u16::MAX).zip(spans(entries)) {
        let file = &bytes[range];
        match entry.item {
            Item::Small { id, .. } if blake3::hash(file) != id.0 => {
                if file.iter().any(|&byte| byte != 0) {
                    return None;
                }
                holes.push(position);
            }
            _ => intact.push(position),
        }
    }
    Some((expected.narrow(&intact)?.verify(gather(expected, bytes, &intact))?, holes))
}
