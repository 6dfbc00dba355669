//! Gets a block ready for a leecher. Nothing on disk is taken on trust.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use bytes::Bytes;
use strew_protocol::{
    Seconds,
    block::{Expected, Shape, spans},
    listing::Item,
    lock,
    spec::Block,
};

use super::{Content, Picks};
use crate::{
    blocks::CachedBlock,
    disk::{ContentFiles, is_damage},
};

const ZSTD_LEVEL: i32 = 1;

/// A block, or the picked files of a pack, as it should be sent.
pub struct Upload {
    pub bytes: Bytes,
    pub compressed: Option<Bytes>,
    /// Zeros stand for some files of the pack, which this node lacks or has damaged. A leecher of wire version 1 would
    /// take that for bad data.
    pub has_holes: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the block is no longer there")]
    Gone,
    /// This says nothing about the block.
    #[error(transparent)]
    Io(io::Error),
}

impl Content {
    /// The upload, if that takes no reading and no compressing. Otherwise the rest of the work, which blocks.
    pub fn prepare_upload(
        self: &Arc<Self>,
        block: Block,
        picks: Option<Picks>,
        now: Seconds,
    ) -> Result<Upload, impl FnOnce() -> Result<Upload, ReadError> + use<>> {
        let cached = lock(&self.memory).blocks.get_mut(block).cloned();
        let is_compressed =
            picks.is_none() && cached.as_ref().is_some_and(|cached| cached.compressed.is_some());
        let compresses = !is_compressed && lock(&self.compression).tries(now);
        if let Some(CachedBlock { bytes, compressed }) =
            cached.clone().filter(|_| !compresses && picks.is_none())
        {
            return Ok(Upload { bytes, compressed, has_holes: false });
        }
        let content = self.clone();
        Err(move || {
            let expected = content.manifest().expected(block).ok_or(ReadError::Gone)?;
            let (whole, holes) = match cached {
                Some(cached) => (cached.bytes, Picks::new()),
                None => content.read(&expected)?,
            };
            let is_picked = |hole: &u16| picks.as_ref().is_none_or(|picks| picks.binary_search(hole).is_ok());
            let has_holes = holes.iter().any(is_picked);
            let bytes =
                picks.as_ref().map_or_else(|| whole.clone(), |picks| gather(&expected, &whole, picks));
            let compressed = compresses.then(|| content.compress(&bytes)).flatten();
            if compressed.is_some()
                && picks.is_none()
                && !has_holes
                && let Some(cached) = lock(&content.memory).blocks.get_mut(block)
            {
                cached.compressed.clone_from(&compressed);
            }
            Ok(Upload { bytes, compressed, has_holes })
        })
    }

    /// The block, and the entries of a pack that zeros stand for.
    fn read(&self, expected: &Expected) -> Result<(Bytes, Picks), ReadError> {
        let files = self.files.as_ref().ok_or(ReadError::Gone)?;
        let mut buffer = self.pool.take();
        match files.read(expected, buffer.as_mut()) {
            Err((_, error)) if !is_damage(&error) => return Err(ReadError::Io(error)),
            Err(_) => {}
            Ok(()) => {
                if let Some(verified) = expected.clone().verify(buffer.freeze(expected.len)) {
                    let bytes = verified.bytes().clone();
                    let cached = CachedBlock { bytes: bytes.clone(), compressed: None };
                    lock(&self.memory).blocks.insert(expected.block, cached);
                    return Ok((bytes, Picks::new()));
                }
            }
        }
        let serves_part = self.is_whole_copy.load(Relaxed) || self.gaps(expected.block).is_some();
        if serves_part && matches!(expected.shape, Shape::Pack(_)) {
            return self.read_intact_files(files, expected);
        }
        if lock(&self.written).blocks.remove(expected.block) {
            self.held_bytes.fetch_sub(expected.len as u64, Relaxed);
        }
        Err(ReadError::Gone)
    }

    fn read_intact_files(
        &self,
        files: &ContentFiles,
        expected: &Expected,
    ) -> Result<(Bytes, Picks), ReadError> {
        let Shape::Pack(entries) = &expected.shape else { return Err(ReadError::Gone) };
        let mut buffer = self.pool.take();
        let mut holes = Picks::new();
        for (position, (entry, range)) in (0..=u16::MAX).zip(spans(entries)) {
            let Item::Small { id, size: 1.., .. } = entry.item else { continue };
            let room = &mut buffer.as_mut()[range];
            match files.read_at(&entry.path, 0, room) {
                Err(error) if !is_damage(&error) => return Err(ReadError::Io(error)),
                Ok(()) if blake3::hash(room) == id.0 => {}
                _ => {
                    room.fill(0);
                    holes.push(position);
                }
            }
        }
        Ok((buffer.freeze(expected.len), holes))
    }

    fn compress(&self, bytes: &[u8]) -> Option<Bytes> {
        let started = Instant::now();
        let mut buffer = self.pool.take();
        // It fails when the result is longer than a block.
        let len = zstd::bulk::compress_to_buffer(bytes, buffer.as_mut(), ZSTD_LEVEL).unwrap_or(usize::MAX);
        let pays = lock(&self.compression).keeps(bytes.len(), len, started.elapsed().as_secs_f64());
        pays.then(|| Bytes::copy_from_slice(&buffer.as_ref()[..len]))
    }
}

/// Picks that make no sense get bytes that fail at their sender's own check.
pub(super) fn gather(expected: &Expected, whole: &[u8], picks: &[u16]) -> Bytes {
    let Shape::Pack(entries) = &expected.shape else { return Bytes::new() };
    let picked =
        (0..=u16::MAX).zip(spans(entries)).filter(|(position, _)| picks.binary_search(position).is_ok());
    Vec::from_iter(picked.map(|(_, (_, range))| &whole[range])).concat().into()
}
