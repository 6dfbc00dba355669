//! A block as a list of its chunks, by which a leecher finds bytes that have moved. Chunks end where their content
//! says, so the same bytes make the same chunks at any offset.
//!
//! The format is the tag, and then for each chunk its size in 2 bytes and its CRC-32 in 4, both little-endian.

use std::{collections::HashMap, ops::Range};

use fastcdc::v2020::FastCDC;

use super::Encoding;

/// With these sizes, an outline takes about 0.13% of its block.
const CHUNK_BYTES_MIN: usize = 1 << 10;
const CHUNK_BYTES_MEAN: usize = 4 << 10;
const CHUNK_BYTES_MAX: usize = 16 << 10;
const ENTRY_BYTES: usize = 6;

/// Two chunks that only seem equal make a block that fails its hash, and is then fetched whole.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fingerprint {
    len: u16,
    checksum: u32,
}

/// A block's chunks, and where they have been found in a base.
pub struct Outline {
    chunks: Vec<Chunk>,
}

struct Chunk {
    start: usize,
    fingerprint: Fingerprint,
    found_at: Option<i64>,
}

/// Some bytes of a base. They may start before it does.
pub struct Window {
    pub start: i64,
    pub bytes: Vec<u8>,
}

/// Bytes of a block that lie in a base, from `base_offset` on.
#[derive(Debug, Clone, PartialEq)]
pub struct Match {
    pub range: Range<usize>,
    pub base_offset: i64,
}

/// Each chunk with its offset.
pub fn chunks(bytes: &[u8]) -> impl Iterator<Item = (usize, Fingerprint)> {
    let cuts = FastCDC::new(bytes, CHUNK_BYTES_MIN, CHUNK_BYTES_MEAN, CHUNK_BYTES_MAX);
    cuts.map(|cut| (cut.offset, Fingerprint::of(&bytes[cut.offset..][..cut.length])))
}

pub fn encode(bytes: &[u8]) -> Vec<u8> {
    let mut encoded = vec![Encoding::Outline as u8];
    for (_, Fingerprint { len, checksum }) in chunks(bytes) {
        encoded.extend(len.to_le_bytes());
        encoded.extend(checksum.to_le_bytes());
    }
    encoded
}

impl Fingerprint {
    fn of(chunk: &[u8]) -> Self {
        Self { len: chunk.len() as u16, checksum: crc32fast::hash(chunk) }
    }
}

impl Outline {
    /// `None` unless the chunks add up to `block_bytes`.
    pub fn parse(encoded: &[u8], block_bytes: usize) -> Option<Self> {
        let (entries, []) = encoded.get(1..)?.as_chunks::<ENTRY_BYTES>() else { return None };
        if entries.len() > block_bytes / CHUNK_BYTES_MIN + 1 {
            return None;
        }
        let mut chunks = Vec::new();
        let mut start = 0;
        for &[low, high, checksum @ ..] in entries {
            let len = u16::from_le_bytes([low, high]);
            let fingerprint = Fingerprint { len, checksum: u32::from_le_bytes(checksum) };
            chunks.push(Chunk { start, fingerprint, found_at: None });
            start += usize::from(len);
        }
        (start == block_bytes).then_some(Self { chunks })
    }

    /// Finds the chunks that lie in the window just where they lie in the block.
    pub fn find_in_place(&mut self, window: &Window) {
        for index in 0..self.chunks.len() {
            self.try_chunk(index, window, window.start);
        }
    }

    /// Finds chunks anywhere in the window.
    pub fn find_moved(&mut self, window: &Window) {
        let offsets: HashMap<_, _> =
            chunks(&window.bytes).map(|(offset, fingerprint)| (fingerprint, offset)).collect();
        for index in 0..self.chunks.len() {
            let chunk = &self.chunks[index];
            let Some(&offset) = offsets.get(&chunk.fingerprint).filter(|_| chunk.found_at.is_none()) else {
                continue;
            };
            let block_start = window.start + offset as i64 - chunk.start as i64;
            // Near the block's ends, its chunks are cut otherwise than the base's. Their neighbours show where they lie.
            (index..self.chunks.len()).all(|later| self.try_chunk(later, window, block_start));
            (0..index).rev().all(|earlier| self.try_chunk(earlier, window, block_start));
        }
    }

    /// Returns whether the chunk is newly found, on the guess that the block starts at this offset in the base.
    fn try_chunk(&mut self, index: usize, window: &Window, block_start: i64) -> bool {
        let chunk = &mut self.chunks[index];
        let offset = block_start + chunk.start as i64;
        let bytes = || {
            window
                .bytes
                .get(usize::try_from(offset - window.start).ok()?..)?
                .get(..chunk.fingerprint.len.into())
        };
        let is_found = chunk.found_at.is_none()
            && bytes().is_some_and(|bytes| Fingerprint::of(bytes) == chunk.fingerprint);
        if is_found {
            chunk.found_at = Some(offset);
        }
        is_found
    }

    /// The chunks that have not been found, each with its offset in the block.
    pub fn missing(&self) -> impl Iterator<Item = (usize, Fingerprint)> {
        self.chunks
            .iter()
            .filter(|chunk| chunk.found_at.is_none())
            .map(|chunk| (chunk.start, chunk.fingerprint))
    }

    pub fn missing_bytes(&self) -> usize {
        self.missing().map(|(_, fingerprint)| usize::from(fingerprint.len)).sum()
    }

    /// What has been found, and the ranges of the block that have not. Both are in order, with neighbours joined.
    pub fn split(&self) -> (Vec<Match>, Vec<Range<u32>>) {
        let mut matches: Vec<Match> = Vec::new();
        let mut missing: Vec<Range<u32>> = Vec::new();
        for &Chunk { start, fingerprint, found_at } in &self.chunks {
            let end = start + usize::from(fingerprint.len);
            match (found_at, matches.last_mut(), missing.last_mut()) {
                (Some(offset), Some(last), _)
                    if last.range.end == start && last.base_offset + last.range.len() as i64 == offset =>
                {
                    last.range.end = end;
                }
                (Some(base_offset), ..) => matches.push(Match { range: start..end, base_offset }),
                (None, _, Some(last)) if last.end == start as u32 => last.end = end as u32,
                (None, ..) => missing.push(start as u32..end as u32),
            }
        }
        (matches, missing)
    }
}
