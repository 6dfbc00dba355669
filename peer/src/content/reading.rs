//! Gets a block ready for a leecher. Nothing on disk is taken on trust.

use std::{
    io,
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use bytes::Bytes;
use strew_protocol::{
    Seconds,
    block::{Expected, Shape, spans},
    link::BaseMark,
    listing::Item,
    lock,
    spec::{Block, Compress},
};

use super::{Content, Form, Picks, bases::BaseFile, requests::DELTA_BYTES_MIN};
use crate::{
    blocks::{
        CachedBlock,
        encoding::{self, Encoding},
    },
    disk::{ContentFiles, is_damage},
};

/// A block counts as mostly zeros if all but one of this many samples are.
const ZERO_SAMPLES: usize = 8;

/// The answer to a request, as it should be sent.
pub struct Upload {
    pub bytes: Bytes,
    pub is_encoded: bool,
    /// Zeros stand for some files of the pack, which this node lacks or has damaged. A leecher of wire version 1 would
    /// take that for bad data.
    pub has_blanks: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the block is no longer there")]
    Gone,
    /// This says nothing about the block.
    #[error(transparent)]
    Io(io::Error),
}

struct UploadJob {
    block: Block,
    form: Form,
    base: BaseChoice,
    cached: Option<CachedBlock>,
    has_version_2: bool,
    /// The link is slower than the compressor.
    has_time: bool,
}

enum BaseChoice {
    Made(Option<Arc<BaseFile>>),
    /// The bases of the block's file have yet to be looked up, which blocks.
    Open,
}

impl Upload {
    fn encoded(bytes: Bytes) -> Self {
        Self { bytes, is_encoded: true, has_blanks: false }
    }
}

impl Content {
    /// The upload, if that takes no reading and no encoding. Otherwise the rest of the work, which blocks.
    pub fn prepare_upload(
        self: &Arc<Self>,
        block: Block,
        form: Form,
        has_version_2: bool,
        now: Seconds,
    ) -> Result<Upload, impl FnOnce() -> Result<Upload, ReadError> + use<>> {
        let mut base = BaseChoice::Made(None);
        let mut is_whole = form == Form::Whole;
        if let Form::Delta { bases, takes_outline } = &form {
            if let Some(delta) =
                bases.iter().find_map(|&base| lock(&self.memory).deltas.get(block, Some(base)))
            {
                return Ok(Upload::encoded(delta));
            }
            base = self.base_choice(block, bases);
            is_whole = !takes_outline && matches!(base, BaseChoice::Made(None));
        }
        let mut cached = lock(&self.memory).blocks.get_mut(block).cloned();
        if let Some(CachedBlock { compressed, .. }) = &mut cached {
            let is_readable =
                |encoded: &Bytes| has_version_2 || Encoding::of(encoded) == Some(Encoding::Zstd);
            *compressed = compressed.take().filter(|encoded| form.is_for_all() && is_readable(encoded));
        }
        let is_compressed = cached.as_ref().is_some_and(|cached| cached.compressed.is_some());
        let has_time = !(is_compressed && is_whole) && lock(&self.compression).tries(now);
        match &cached {
            Some(CachedBlock { compressed: Some(compressed), .. }) if is_whole => {
                return Ok(Upload::encoded(compressed.clone()));
            }
            Some(CachedBlock { bytes, .. })
                if is_whole && !has_time && !self.is_worth_compressing_anyway(bytes) =>
            {
                return Ok(Upload { bytes: bytes.clone(), is_encoded: false, has_blanks: false });
            }
            _ => {}
        }
        let content = self.clone();
        let job = Box::new(UploadJob { block, form, base, cached, has_version_2, has_time });
        Err(move || content.make_upload(*job))
    }

    fn base_choice(&self, block: Block, marks: &[BaseMark]) -> BaseChoice {
        if self.bases.is_empty() {
            return BaseChoice::Made(None);
        }
        let expected = self.manifest().expected(block);
        match expected.and_then(|expected| self.bases.known(expected.path())) {
            Some(files) => BaseChoice::Made(Self::choose_base(&files, marks)),
            None => BaseChoice::Open,
        }
    }

    fn make_upload(&self, job: UploadJob) -> Result<Upload, ReadError> {
        let expected = self.manifest().expected(job.block).ok_or(ReadError::Gone)?;
        let (whole, blanks) = match &job.cached {
            Some(cached) => (cached.bytes.clone(), Picks::new()),
            None => self.read(&expected)?,
        };
        let is_picked = |blank: &u16| job.form.picks().is_none_or(|picks| picks.binary_search(blank).is_ok());
        let has_blanks = blanks.iter().any(is_picked);
        let bytes = match &job.form {
            Form::Whole | Form::Delta { .. } => whole,
            Form::Files(picks) => gather(&expected, &whole, picks),
            Form::Ranges(ranges) => gather_ranges(&whole, ranges),
        };
        let encoded = self.encode(&job, &expected, &bytes, has_blanks);
        Ok(Upload { is_encoded: encoded.is_some(), bytes: encoded.unwrap_or(bytes), has_blanks })
    }

    /// The shortest form that is worth its time, unless that is the plain bytes.
    fn encode(&self, job: &UploadJob, expected: &Expected, bytes: &[u8], has_blanks: bool) -> Option<Bytes> {
        let compress = || {
            let known = job.cached.as_ref().and_then(|cached| cached.compressed.clone());
            if known.is_some() || !(job.has_time || self.is_worth_compressing_anyway(bytes)) {
                return known;
            }
            let compressed = self.compress(bytes, job.has_version_2)?;
            if job.form.is_for_all()
                && !has_blanks
                && let Some(cached) = lock(&self.memory).blocks.get_mut(job.block)
            {
                cached.compressed.get_or_insert(compressed.clone());
            }
            Some(compressed)
        };
        let (Form::Delta { bases, takes_outline }, Shape::Part { .. }) = (&job.form, &expected.shape) else {
            return compress();
        };
        if bytes.len() < DELTA_BYTES_MIN
            || self.is_worth_compressing_anyway(bytes) && bytes.iter().all(|&byte| byte == 0)
        {
            return compress();
        }
        let base = match &job.base {
            BaseChoice::Made(base) => base.clone(),
            BaseChoice::Open => {
                Self::choose_base(&self.bases.look_up(expected.path(), self.file_size(expected)), bases)
            }
        };
        // Many changes may be bytes that have moved, which an outline finds.
        let takes_many_changes = job.has_time && !takes_outline;
        let made = base.and_then(|base| {
            Some((base.mark, self.make_difference(expected, bytes, &base, takes_many_changes)?))
        });
        let Some((mark, difference)) = made else {
            return if *takes_outline { Some(self.make_outline(expected, bytes)) } else { compress() };
        };
        if difference.len() > bytes.len() / 2
            && let Some(compressed) = compress().filter(|compressed| compressed.len() < difference.len())
        {
            return Some(compressed);
        }
        lock(&self.memory).deltas.insert(job.block, Some(mark), difference.clone());
        Some(difference)
    }

    /// zstd gets through zeros faster than any link does.
    fn is_worth_compressing_anyway(&self, bytes: &[u8]) -> bool {
        let samples = bytes.chunks((bytes.len() / ZERO_SAMPLES).max(1));
        let zeros = samples.filter(|sample| sample.starts_with(&[0; 64]));
        self.spec.plan.compress != Compress::Off && zeros.count() >= ZERO_SAMPLES - 1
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
        let mut blanks = Picks::new();
        for (position, (entry, range)) in (0..=u16::MAX).zip(spans(entries)) {
            let Item::Small { id, size: 1.., .. } = entry.item else { continue };
            let room = &mut buffer.as_mut()[range];
            match files.read_at(&entry.path, 0, room) {
                Err(error) if !is_damage(&error) => return Err(ReadError::Io(error)),
                Ok(()) if blake3::hash(room) == id.0 => {}
                _ => {
                    room.fill(0);
                    blanks.push(position);
                }
            }
        }
        Ok((buffer.freeze(expected.len), blanks))
    }

    fn compress(&self, bytes: &[u8], may_use_planes: bool) -> Option<Bytes> {
        let started = Instant::now();
        let compressed = encoding::compress(bytes, may_use_planes);
        let pays =
            lock(&self.compression).keeps(bytes.len(), compressed.len(), started.elapsed().as_secs_f64());
        // A copy takes only the memory that it needs.
        pays.then(|| Bytes::copy_from_slice(&compressed))
    }
}

/// Ranges that make no sense get nothing, so no answer is longer than its block.
fn gather_ranges(whole: &[u8], ranges: &[Range<u32>]) -> Bytes {
    let parts = ranges.iter().map(|range| whole.get(range.start as usize..range.end as usize));
    let are_apart = ranges.is_sorted_by(|one, next| one.end <= next.start);
    parts.collect::<Option<Vec<_>>>().filter(|_| are_apart).unwrap_or_default().concat().into()
}

/// Picks that make no sense get bytes that fail at their sender's own check.
pub(super) fn gather(expected: &Expected, whole: &[u8], picks: &[u16]) -> Bytes {
    let Shape::Pack(entries) = &expected.shape else { return Bytes::new() };
    let picked =
        (0..=u16::MAX).zip(spans(entries)).filter(|(position, _)| picks.binary_search(position).is_ok());
    Vec::from_iter(picked.map(|(_, (_, range))| &whole[range])).concat().into()
}
