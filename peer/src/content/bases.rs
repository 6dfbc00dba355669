//! The files of other versions from which a content's blocks can be derived. Nothing read here is taken on trust: it
//! only ever goes into a block that is then verified.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicI64, AtomicU32, Ordering::Relaxed},
    },
};

use strew_protocol::{
    link::{BASES_MAX, BaseMark},
    lock,
};

use crate::{
    blocks::{
        Backoff,
        encoding::outline::{self, Fingerprint, Window},
    },
    disk::{ContentFiles, join},
};

/// A mark covers a file's size, and this many samples of this size.
const MARK_SAMPLES: u64 = 8;
const MARK_SAMPLE_BYTES: usize = 4 << 10;
/// A sample of the index holds a few whole chunks. There are two for each block's worth, up to this many in a file.
const INDEX_SAMPLE_BYTES: usize = 24 << 10;
const INDEX_SAMPLES_MAX: u64 = 4096;
/// A file that is only alike in size rarely has anything to give, so its samples are at most one in this many bytes.
const UNRELATED_SAMPLED_PART: usize = 20;
/// To find files that have been renamed, one transfer lists this many folders.
const LISTINGS_MAX: u32 = 256;

type BaseFiles = Arc<[Arc<BaseFile>]>;

/// Another version: a file or a tree.
pub struct Base {
    pub files: Arc<ContentFiles>,
    /// It is known to be a version of the same thing. Otherwise its files count only if their sizes are alike.
    pub is_related: bool,
}

#[derive(Default)]
pub struct Bases {
    /// The likeliest first.
    versions: OnceLock<Vec<Base>>,
    /// For each large file of the content that has needed them.
    by_path: Mutex<HashMap<Box<[u8]>, BaseFiles>>,
    listings: AtomicU32,
}

pub struct BaseFile {
    files: Arc<ContentFiles>,
    path: Vec<u8>,
    pub size: u64,
    pub mark: BaseMark,
    is_related: bool,
    /// From the offset of the last block that was found here, to where it was found.
    shift: AtomicI64,
    /// That block was unchanged, so the next probably is.
    is_unchanged: AtomicBool,
    /// For making differences from it.
    pub backoff: Mutex<Backoff>,
    /// The offsets of the chunks in samples from all over the file.
    index: OnceLock<HashMap<Fingerprint, i64>>,
}

impl Bases {
    /// Only the first call counts.
    pub fn set(&self, versions: Vec<Base>) {
        let _ = self.versions.set(versions);
    }

    pub fn is_empty(&self) -> bool {
        self.versions.get().is_none_or(Vec::is_empty)
    }

    /// What [`Self::look_up`] has found. This call does not block.
    pub fn known(&self, path: &[u8]) -> Option<BaseFiles> {
        lock(&self.by_path).get(path).cloned()
    }

    /// The counterparts of one of the content's files, the likeliest first.
    pub fn look_up(&self, path: &[u8], size: Option<u64>) -> BaseFiles {
        let Some(versions) = self.versions.get() else { return Arc::default() };
        if let Some(known) = self.known(path) {
            return known;
        }
        let mut found: Vec<Arc<BaseFile>> = Vec::new();
        for base in versions {
            if found.len() < BASES_MAX
                && let Some(file) = self.counterpart(base, path, size)
                && found.iter().all(|other| other.mark != file.mark)
            {
                found.push(file.into());
            }
        }
        lock(&self.by_path).entry(path.into()).or_insert(found.into()).clone()
    }

    fn counterpart(
        &self,
        Base { files, is_related }: &Base,
        path: &[u8],
        size: Option<u64>,
    ) -> Option<BaseFile> {
        let path = match files.is_tree() {
            false => Vec::new(),
            true if path.is_empty() => return None,
            true if files.file_size(path).is_some() => path.into(),
            true => self.renamed(files, path)?,
        };
        let base_size = files.file_size(&path)?;
        let is_alike = size.is_some_and(|size| size / 2 <= base_size && base_size / 2 <= size);
        (*is_related || is_alike).then(|| BaseFile::new(files.clone(), path, base_size, *is_related))
    }

    /// Takes the most similar name at each step, since checkpoints carry their numbers in their names.
    fn renamed(&self, files: &ContentFiles, path: &[u8]) -> Option<Vec<u8>> {
        let mut found = Vec::new();
        for name in path.split(|&byte| byte == b'/') {
            let same = join(&found, name);
            if files.has(&same) {
                found = same;
                continue;
            }
            if self.listings.fetch_add(1, Relaxed) >= LISTINGS_MAX {
                return None;
            }
            let scored =
                files.list(&found).ok()?.into_iter().map(|other| (common_bytes(name, &other), other));
            let (_, nearest) = scored.max().filter(|&(common, _)| 2 * common >= name.len())?;
            found = join(&found, &nearest);
        }
        Some(found)
    }
}

/// At the start and at the end.
fn common_bytes(one: &[u8], other: &[u8]) -> usize {
    let start = one.iter().zip(other).take_while(|(a, b)| a == b).count();
    let end = one[start..].iter().rev().zip(other[start..].iter().rev()).take_while(|(a, b)| a == b).count();
    start + end
}

impl BaseFile {
    fn new(files: Arc<ContentFiles>, path: Vec<u8>, size: u64, is_related: bool) -> Self {
        let mut file = Self {
            files,
            path,
            size,
            mark: BaseMark([0; 4]),
            is_related,
            shift: AtomicI64::new(0),
            is_unchanged: AtomicBool::new(false),
            backoff: Mutex::default(),
            index: OnceLock::new(),
        };
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(&size.to_le_bytes());
        for sample in 0..MARK_SAMPLES {
            let offset = size / (2 * MARK_SAMPLES) * (2 * sample + 1);
            hasher.update(&file.window(offset as i64, MARK_SAMPLE_BYTES).bytes);
        }
        file.mark = BaseMark(hasher.finalize().to_le_bytes());
        file
    }

    pub fn location(&self) -> (&ContentFiles, &[u8]) {
        (&self.files, &self.path)
    }

    /// Zeros stand for what lies outside the file, or cannot be read.
    pub fn read(&self, offset: i64, room: &mut [u8]) {
        let position =
            |offset_in_file: i64| offset_in_file.saturating_sub(offset).clamp(0, room.len() as i64) as usize;
        let inside = position(0)..position(self.size as i64);
        room[..inside.start].fill(0);
        room[inside.end..].fill(0);
        let room = &mut room[inside];
        if self.files.read_at(&self.path, offset.max(0) as u64, room).is_err() {
            room.fill(0);
        }
    }

    pub fn window(&self, start: i64, len: usize) -> Window {
        let mut bytes = vec![0; len];
        self.read(start, &mut bytes);
        Window { start, bytes }
    }

    pub fn shift(&self) -> i64 {
        self.shift.load(Relaxed)
    }

    /// The shift at which the next block is likely to lie unchanged.
    pub fn unchanged_shift(&self) -> Option<i64> {
        self.is_unchanged.load(Relaxed).then(|| self.shift())
    }

    pub fn set_shift(&self, shift: i64, is_unchanged: bool) {
        self.shift.store(shift, Relaxed);
        self.is_unchanged.store(is_unchanged, Relaxed);
    }

    /// One chunk of a sample shows where the others lie, and where the next blocks do. The first call reads the
    /// samples: about 5% of a file of 1 GiB, and at most 96 MiB.
    pub fn index(&self, block_bytes: usize) -> &HashMap<Fingerprint, i64> {
        self.index.get_or_init(|| {
            let spacing = sample_spacing(self.size, block_bytes, self.is_related);
            let mut index = HashMap::new();
            for start in (0..self.size as i64).step_by(spacing) {
                let sample = self.window(start, INDEX_SAMPLE_BYTES);
                index.extend(
                    outline::chunks(&sample.bytes).map(|(offset, chunk)| (chunk, start + offset as i64)),
                );
            }
            index
        })
    }
}

/// In a related file, any block that has moved whole contains a sample.
fn sample_spacing(file_bytes: u64, block_bytes: usize, is_related: bool) -> usize {
    let least = if is_related { INDEX_SAMPLE_BYTES } else { UNRELATED_SAMPLED_PART * INDEX_SAMPLE_BYTES };
    (block_bytes / 2).max(least).max((file_bytes / INDEX_SAMPLES_MAX) as usize)
}

#[cfg(test)]
mod tests {
    use strew_protocol::spec::BlockSize;

    use super::*;

    #[test]
    fn the_index_reads_little_of_an_unrelated_file_of_any_size() {
        for file_bytes in [1 << 20, 64 << 20, 1 << 30, 1 << 40] {
            let block_bytes = BlockSize::fitting(Some(file_bytes)).bytes();
            let read_part = INDEX_SAMPLE_BYTES as f64 / sample_spacing(file_bytes, block_bytes, false) as f64;
            assert!(read_part <= 0.05, "{file_bytes}: {read_part}");
        }
    }
}
