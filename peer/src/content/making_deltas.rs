//! A source's side of deltas: it answers with a difference if it has the leecher's base too, and else with an outline.

use std::sync::Arc;

use bytes::Bytes;
use strew_protocol::{
    block::{Expected, Shape},
    link::BaseMark,
    lock,
};

use super::{
    Base, Content,
    bases::{BaseFile, Bases},
};
use crate::{
    blocks::{
        Buffer,
        encoding::{
            difference::{self, Reference},
            outline,
        },
    },
    disk::ContentFiles,
};

/// With up to this share of its numbers changed, a block costs less CPU as a difference than QUIC takes to carry it.
const SPARSE_SHARE: f64 = 0.25;
/// The share of equal bytes at which a base is of any use, and at which no better place in it is sought.
const LIKENESS_MIN: f64 = 1.0 / 3.0;
const LIKENESS_ENOUGH: f64 = 0.75;
const LIKENESS_SAMPLES: usize = 64;
/// So many bytes in a row are rare by chance, and are often left unchanged by a step of training.
const SNIPPET_BYTES: usize = 24;
const SNIPPETS: usize = 4;
/// Before a send, a file is compared with its base in this many samples of this size.
const FILE_SAMPLES: u64 = 16;
const FILE_SAMPLE_BYTES: usize = 32 << 10;

impl Content {
    /// Of the files with one of these marks, the one to make a difference from now.
    pub(super) fn choose_base(files: &[Arc<BaseFile>], marks: &[BaseMark]) -> Option<Arc<BaseFile>> {
        let shared = marks.iter().find_map(|&mark| files.iter().find(|file| file.mark == mark));
        shared.filter(|file| lock(&file.backoff).tries()).cloned()
    }

    /// With `has_time`, the link is slow enough for a difference in which most numbers have changed. This call blocks.
    pub(super) fn make_difference(
        &self,
        expected: &Expected,
        bytes: &[u8],
        base: &BaseFile,
        has_time: bool,
    ) -> Option<Bytes> {
        let made = self.difference(expected, bytes, base, if has_time { 1.0 } else { SPARSE_SHARE });
        lock(&base.backoff).record(made.is_some());
        made
    }

    pub(super) fn difference(
        &self,
        expected: &Expected,
        bytes: &[u8],
        base: &BaseFile,
        changed_share_max: f64,
    ) -> Option<Bytes> {
        let (shift, old) = self.align(expected, bytes, base)?;
        let reference = Reference { base: base.mark, shift };
        let encoded = difference::encode(bytes, &old.as_ref()[..bytes.len()], reference, changed_share_max)?;
        (encoded.len() < bytes.len()).then(|| Bytes::copy_from_slice(&encoded))
    }

    /// This call blocks.
    pub(super) fn make_outline(&self, expected: &Expected, bytes: &[u8]) -> Bytes {
        let known = lock(&self.memory).deltas.get(expected.block, None);
        known.unwrap_or_else(|| {
            let made = Bytes::copy_from_slice(&outline::encode(bytes));
            lock(&self.memory).deltas.insert(expected.block, None, made.clone());
            made
        })
    }

    /// Finds the bytes of the base that the block was made of, and their shift. A header that changes its length, as
    /// that of a safetensors file may, shifts all that follows.
    fn align(&self, expected: &Expected, bytes: &[u8], base: &BaseFile) -> Option<(i64, Buffer)> {
        let Shape::Part { offset, .. } = expected.shape else { return None };
        let offset = offset as i64;
        let last_shift = base.shift();
        let by_size = self.file_size(expected).map(|size| base.size as i64 - size as i64);
        let mut best: Option<(f64, i64, Buffer)> = None;
        let mut tried = Vec::new();
        let mut consider = |shift: i64| {
            if !tried.contains(&shift) {
                tried.push(shift);
                let mut old = self.pool.take();
                base.read(offset + shift, &mut old.as_mut()[..bytes.len()]);
                let score = likeness(bytes, old.as_ref());
                if best.as_ref().is_none_or(|&(best, ..)| score > best) {
                    best = Some((score, shift, old));
                }
            }
            best.as_ref().map_or(0.0, |&(score, ..)| score)
        };
        let mut guesses = [last_shift, 0].into_iter().chain(by_size);
        if !guesses.any(|shift| consider(shift) >= LIKENESS_ENOUGH) && consider(last_shift) < LIKENESS_MIN {
            let window = base.window(offset + last_shift - bytes.len() as i64, 3 * bytes.len());
            for start in (0..SNIPPETS).map(|number| bytes.len() * (2 * number + 1) / (2 * SNIPPETS)) {
                let snippet = &bytes[start..bytes.len().min(start + SNIPPET_BYTES)];
                if let Some(found) = memchr::memmem::find(&window.bytes, snippet) {
                    consider(window.start + found as i64 - (offset + start as i64));
                }
            }
        }
        let (_, shift, old) = best.filter(|&(score, ..)| score >= LIKENESS_MIN)?;
        base.set_shift(shift, false);
        Some((shift, old))
    }
}

/// Whether nearly all of a file is like its base, and yet most of it has some changes. This call blocks.
pub fn has_scattered_changes(files: &ContentFiles, path: &[u8], size: u64, base: Vec<Base>) -> bool {
    let bases = Bases::default();
    bases.set(base);
    let Some(base) = bases.look_up(path, Some(size)).first().cloned() else { return false };
    let mut sample = vec![0; FILE_SAMPLE_BYTES];
    let mut changed = 0;
    let mut unlike = 0;
    for offset in (0..FILE_SAMPLES).map(|number| size / FILE_SAMPLES * number + size / FILE_SAMPLES / 2) {
        let is_read = files.read_at(path, offset, &mut sample).is_ok();
        let windows =
            [0, base.size as i64 - size as i64].map(|shift| base.window(offset as i64 + shift, sample.len()));
        match windows.iter().find(|old| is_read && likeness(&sample, &old.bytes) >= LIKENESS_ENOUGH) {
            Some(old) => changed += u64::from(old.bytes != sample),
            None => unlike += 1,
        }
    }
    changed >= FILE_SAMPLES / 2 && unlike <= FILE_SAMPLES / 8
}

/// The share of equal bytes in samples. Zeros do not count, since unrelated files share many.
fn likeness(bytes: &[u8], old: &[u8]) -> f64 {
    let mut compared = 0_u32;
    let mut equal = 0_u32;
    for start in (0..bytes.len()).step_by(bytes.len().div_ceil(LIKENESS_SAMPLES)) {
        for (&new, &old) in bytes[start..].iter().zip(&old[start..]).take(SNIPPET_BYTES) {
            compared += u32::from(new | old != 0);
            equal += u32::from(new == old && new != 0);
        }
    }
    if compared == 0 { 1.0 } else { f64::from(equal) / f64::from(compared) }
}
