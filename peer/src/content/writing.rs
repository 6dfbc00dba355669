//! Verifies and stores blocks, whether they have arrived or were found on this node. Every call here blocks.

use std::{collections::HashMap, io, sync::atomic::Ordering::Relaxed};

use bytes::Bytes;
use strew_protocol::{
    block::{Expected, Shape, Verified, spans},
    listing::Item,
    lock,
    spec::Block,
};

use super::{Content, Form, Input, Picks, Request, reading::gather, requests::Rest};
use crate::{
    blocks::{
        CachedBlock,
        encoding::{self, Encoding},
    },
    disk::{BlockWrite, ContentFiles, Original},
    ingest::{Cut, Hashed},
    transfer::{Event, LinkId},
};

/// Writing back starts after this much, so that the last sync is short.
const WRITE_BACK_BYTES: u64 = 32 << 20;

/// What a source has sent for one request.
pub struct Arrival {
    pub link: LinkId,
    pub block: Block,
    pub request: Request,
    /// No more than [`Content::answer_bytes`].
    pub bytes: Bytes,
    pub is_encoded: bool,
}

impl Content {
    /// Returns what the exchange must hear of it.
    pub fn receive(&self, Arrival { link, block, request, bytes, is_encoded }: Arrival) -> Input {
        let corrupt = Input::Event(Event::Corrupt(link));
        let whole = self.manifest().expected(block);
        let (Some(whole), Some(len)) = (whole, self.answer_bytes(block, &request.form)) else {
            return corrupt;
        };
        match (&request.form, Encoding::of(&bytes).filter(|_| is_encoded)) {
            (Form::Delta { .. }, Some(Encoding::Difference)) => {
                return self.receive_difference(link, whole, &bytes);
            }
            (Form::Delta { bases, takes_outline: true }, Some(Encoding::Outline)) => {
                return self.receive_outline(link, whole, &bytes, bases);
            }
            _ => {}
        }
        // A copy takes only the memory that it needs, and lets the buffer go.
        let compressed = is_encoded.then(|| Bytes::copy_from_slice(&bytes));
        let sent_bytes = bytes.len();
        let bytes = if is_encoded { self.decompress(&bytes, len) } else { Some(bytes) };
        let Some(bytes) = bytes.filter(|bytes| bytes.len() == len) else { return corrupt };
        let stored = match (&request.form, &request.rest) {
            (_, Rest::InBase(base, matches)) => {
                return self.receive_ranges(link, whole, &bytes, base, matches);
            }
            (Form::Files(picks), Rest::Repeats(all)) => {
                let repeated = repeat_files(&whole, picks, &bytes, all);
                self.reused_bytes.fetch_add((repeated.len() - len) as u64, Relaxed);
                self.receive_files(link, &whole, all, repeated)
            }
            (Form::Files(picks), _) => self.receive_files(link, &whole, picks, bytes),
            (form, _) => match whole.clone().verify(bytes.clone()) {
                Some(verified) => self.write(&verified).map(|()| {
                    if let Form::Delta { .. } = form {
                        self.sample_saving(&whole, &bytes, sent_bytes);
                    }
                    lock(&self.memory).blocks.insert(block, CachedBlock { bytes, compressed });
                    Event::Stored(link, block)
                }),
                None => self.receive_files(link, &whole, &Vec::from_iter(whole.positions(|_| true)), bytes),
            },
        };
        stored.map_or_else(Input::DiskFailed, Input::Event)
    }

    /// Stores these entries of a pack, but for those that zeros stand for.
    fn receive_files(&self, link: LinkId, pack: &Expected, picks: &[u16], bytes: Bytes) -> io::Result<Event> {
        let checked = pack.narrow(picks).and_then(|picked| match picked.clone().verify(bytes.clone()) {
            Some(files) => Some((files, Picks::new())),
            None => split_off_blanks(&picked, &bytes),
        });
        let Some((files, blanks)) = checked else { return Ok(Event::Corrupt(link)) };
        let has_come =
            |position: &u16| picks.binary_search(position).is_ok_and(|pick| !blanks.contains(&(pick as u16)));
        let missing = pack.positions(|_| true).filter(|position| !has_come(position)).collect();
        Ok(match self.write_files(&files, missing, &[])? {
            true => Event::Stored(link, pack.block),
            false if blanks.is_empty() => Event::StoredSome(link, pack.block),
            false => Event::StoredInPart(link, pack.block),
        })
    }

    /// Hashes and stores a block of a lone file whose origin is this node.
    pub fn write_own(&self, cut: Cut, bytes: &[u8]) -> io::Result<Hashed> {
        self.change_files(|files| files.write_lone(bytes, cut.position))?;
        self.held_bytes.fetch_add(bytes.len() as u64, Relaxed);
        lock(&self.written).unsynced_bytes += bytes.len() as u64;
        Ok(cut.hash(bytes))
    }

    fn decompress(&self, compressed: &[u8], len: usize) -> Option<Bytes> {
        let mut buffer = self.pool.take();
        encoding::decompress(compressed, &mut buffer.as_mut()[..len])?;
        Some(buffer.freeze(len))
    }

    /// Stores a block, or all that it lacked. A block that was asked for twice is written once.
    pub(super) fn write(&self, verified: &Verified) -> io::Result<()> {
        self.write_files(verified, Picks::new(), &[]).map(drop)
    }

    /// Stores what a pack lacked, but for the entries that are `missing`. Returns whether it is now whole.
    fn write_files(
        &self,
        verified: &Verified,
        mut missing: Picks,
        originals: &[Original],
    ) -> io::Result<bool> {
        let block = verified.expected().block;
        let _writer = lock(&self.writers[block as usize % self.writers.len()]);
        let unsynced_bytes = match &*lock(&self.written) {
            written if written.blocks.contains(block) => return Ok(true),
            written => written.unsynced_bytes,
        };
        let write =
            BlockWrite { block: verified, content_size: self.spec.plan.size, unsynced_bytes, originals };
        self.change_files(|files| files.write_arriving(&write))?;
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
    pub(super) fn write_reused(
        &self,
        verified: &Verified,
        missing: Picks,
        originals: &[Original],
    ) -> io::Result<bool> {
        self.reused_bytes.fetch_add(verified.bytes().len() as u64, Relaxed);
        self.write_files(verified, missing, originals)
    }

    /// Counts a block that the files already had.
    pub(super) fn keep(&self, verified: &Verified) -> io::Result<()> {
        self.change_files(|files| files.keep(verified.expected()))?;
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

/// The bytes of `all` these entries, from those of the `distinct` ones among them.
fn repeat_files(pack: &Expected, distinct: &[u16], mut bytes: &[u8], all: &[u16]) -> Bytes {
    let file = |&position: &u16| match pack.entries()[usize::from(position)].item {
        Item::Small { id, size, .. } => Some((id, size as usize)),
        _ => None,
    };
    let files: HashMap<_, _> =
        distinct.iter().filter_map(file).map(|key| (key, bytes.split_off(..key.1))).collect();
    Vec::from_iter(all.iter().filter_map(file).filter_map(|key| *files.get(&key)?)).concat().into()
}

/// The intact files of a pack, and the positions of those that zeros stand for. `None` if any has other bytes.
fn split_off_blanks(expected: &Expected, bytes: &[u8]) -> Option<(Verified, Picks)> {
    let Shape::Pack(entries) = &expected.shape else { return None };
    let mut intact = Picks::new();
    let mut blanks = Picks::new();
    for (position, (entry, range)) in (0..=u16::MAX).zip(spans(entries)) {
        let file = &bytes[range];
        match entry.item {
            Item::Small { id, .. } if blake3::hash(file) != id.0 => {
                if file.iter().any(|&byte| byte != 0) {
                    return None;
                }
                blanks.push(position);
            }
            _ => intact.push(position),
        }
    }
    Some((expected.narrow(&intact)?.verify(gather(expected, bytes, &intact))?, blanks))
}
