//! The block hashes of remote files that have been sent before. With them, a file that the nodes still hold is listed in
//! the manifest without being downloaded.
//!
//! They come from the sender's own notes, since a node's word would let one peer key choose what all others get. The
//! notes on one version are a file that is named by its id: a header, a checksum, and [`Notes`] in postcard.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::{Mutex, OnceLock},
};

use serde::{Deserialize, Serialize};
use strew_protocol::{
    data_folder, frame,
    hash::{BlockHash, Id},
    lock, small_file,
    spec::BlockSize,
};

const HEADER: &[u8] = b"strew known files 1\n";
const NOTES_MAX: usize = 256;
/// Fits the largest manifest.
const NOTES_MEBIBYTES_MAX: u64 = 1024;

type Hashes = Vec<BlockHash>;

/// One file at a source whose tags change whenever the bytes do.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileTag {
    pub tag: String,
    pub size: u64,
}

pub struct KnownFiles {
    /// By path, which is empty for a lone file.
    tags: BTreeMap<Box<[u8]>, FileTag>,
    skipped: OnceLock<BTreeMap<FileTag, Hashes>>,
    /// The hashes of this send's parts, by their offsets.
    hashed: Mutex<BTreeMap<FileTag, BTreeMap<u64, BlockHash>>>,
}

#[derive(Serialize, Deserialize)]
struct Notes {
    block_size: BlockSize,
    files: BTreeMap<FileTag, Hashes>,
}

impl KnownFiles {
    pub fn new(tags: BTreeMap<Box<[u8]>, FileTag>) -> Self {
        Self { tags, skipped: OnceLock::new(), hashed: Mutex::default() }
    }

    /// Skips the files of the version, among these, that saves the most and has a block size that `fits`. Returns that
    /// size, and the bytes that are saved. Call it before anything is read.
    pub fn skip_files_of(
        &self,
        versions: &[Id],
        fits: impl Fn(BlockSize) -> bool,
    ) -> Option<(BlockSize, u64)> {
        let saved_bytes = |notes: &Notes| -> u64 {
            self.tags.values().filter(|tag| notes.files.contains_key(tag)).map(|tag| tag.size).sum()
        };
        let all = versions.iter().filter_map(|&id| read_notes(id)).filter(|notes| fits(notes.block_size));
        let best = all.max_by_key(saved_bytes)?;
        let result = Some((best.block_size, saved_bytes(&best))).filter(|&(_, bytes)| bytes > 0)?;
        self.skipped.set(best.files).ok().map(|()| result)
    }

    /// The hashes of a file that is not to be read.
    pub fn skipped(&self, path: &[u8]) -> Option<&Hashes> {
        self.skipped.get()?.get(self.tags.get(path)?)
    }

    pub(super) fn add_hash(&self, path: &[u8], offset: u64, hash: BlockHash) {
        if let Some(tag) = self.tags.get(path) {
            lock(&self.hashed).entry(tag.clone()).or_default().insert(offset, hash);
        }
    }

    /// Call it once the content has been sealed with this id.
    pub fn save(&self, id: Id, block_size: BlockSize) -> io::Result<()> {
        let hashed = std::mem::take(&mut *lock(&self.hashed));
        let files = hashed.into_iter().map(|(tag, hashes)| (tag, hashes.into_values().collect())).collect();
        let body = frame::encode(&Notes { block_size, files });
        let folder = notes_folder().ok_or(io::ErrorKind::NotFound)?;
        fs::create_dir_all(&folder)?;
        let bytes = [HEADER, blake3::hash(&body).as_bytes(), &body].concat();
        data_folder::replace_file(&folder.join(id.to_string()), &bytes)?;
        remove_oldest(&folder)
    }
}

fn notes_folder() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    Some(named.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("strew/known-files"))
}

/// Notes that are missing or damaged only cost a download.
fn read_notes(id: Id) -> Option<Notes> {
    let bytes = small_file::read(&notes_folder()?.join(id.to_string()), NOTES_MEBIBYTES_MAX).ok()?;
    let (checksum, body) = bytes.strip_prefix(HEADER)?.split_first_chunk::<32>()?;
    let mut notes: Notes = (blake3::hash(body) == *checksum).then(|| frame::decode(body).ok())??;
    // In a tree, a file of one block shares it with others, and is read with them.
    notes
        .files
        .retain(|tag, hashes| hashes.len() > 1 && hashes.len() as u64 == notes.block_size.count(tag.size));
    Some(notes)
}

fn remove_oldest(folder: &Path) -> io::Result<()> {
    let dated = fs::read_dir(folder)?
        .flatten()
        .filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path())));
    let mut files = Vec::from_iter(dated);
    files.sort();
    files.iter().rev().skip(NOTES_MAX).try_for_each(|(_, path)| fs::remove_file(path))
}
