//! What only an object of the mirror has: blocks that come from an upstream, and a digest to match.

use std::sync::{Arc, Mutex, atomic::Ordering::Relaxed};

use bytes::Bytes;
use strew_protocol::{
    digest::Hasher,
    hash::BlockHash,
    lock,
    manifest::{Kind, Manifest, Piece},
    object::ObjectKey,
    spec::{Block, Spec},
};

use super::{Content, Input, ReadError};
use crate::{
    blocks::{Allowance, CachedBlock},
    disk::{ContentFiles, is_damage},
};

/// Whether a caller may read an object is for the upstream to say, so other users must not read the cache's file.
const KIND: Kind = Kind::File { mode: 0o600 };
/// After this much, readers hear how far the check has come.
const CHECK_STEP_BYTES: u64 = 4 << 20;

pub(super) struct DigestCheck {
    key: ObjectKey,
    /// Only one step of the check runs at a time, and it hashes without the lock.
    checked: Mutex<Checked>,
}

/// The object's first bytes, as far as they have arrived without a gap and have been hashed.
#[derive(Clone)]
pub struct Checked {
    pub bytes: u64,
    pub hasher: Hasher,
    /// These are all of the bytes, and they have the digest.
    pub is_verified: bool,
}

/// How a step of the check has ended.
pub enum Verdict {
    Unfinished,
    Right,
    Wrong,
}

impl Checked {
    pub fn nothing(key: &ObjectKey) -> Self {
        Self { bytes: 0, hasher: Hasher::new(key.digest.algorithm(), key.size), is_verified: false }
    }
}

impl Content {
    /// An object that has yet to be fetched.
    pub fn for_object(
        spec: Spec,
        key: ObjectKey,
        files: Arc<ContentFiles>,
        allowance: Allowance,
    ) -> Arc<Self> {
        let content = Self::new(Manifest::new(spec), Some(files), allowance);
        let checked = Mutex::new(Checked::nothing(&key));
        content.digest_check.get_or_init(|| DigestCheck { key, checked });
        content
    }

    pub fn is_arriving_object(&self) -> bool {
        self.digest_check.get().is_some()
    }

    fn check(&self) -> &DigestCheck {
        self.digest_check.get().expect("only an object is fed, or has a digest")
    }

    pub fn checked(&self) -> Checked {
        lock(&self.check().checked).clone()
    }

    /// Where a feed begins. Pages are made in order, so it cannot be beyond the last.
    pub fn first_block_to_feed(&self) -> Block {
        let first_missing = lock(&self.written).blocks.first_missing();
        first_missing.min(self.manifest().blocks())
    }

    /// Stores a block from the upstream, unless a peer has been faster. This call blocks.
    pub fn feed(&self, block: Block, bytes: Bytes) -> Input {
        let offset = self.spec.plan.block_size.offset(block);
        let is_whole_file = bytes.len() as u64 == self.check().key.size;
        let hash = if is_whole_file { BlockHash::plain(&bytes) } else { BlockHash::subtree(offset, &bytes) };
        let _writer = lock(&self.writers[block as usize % self.writers.len()]);
        if !lock(&self.written).blocks.contains(block) {
            if let Err(error) = self.change_files(|files| files.write_lone(&bytes, offset)) {
                return Input::DiskFailed(error);
            }
            self.held_bytes.fetch_add(bytes.len() as u64, Relaxed);
            let mut written = lock(&self.written);
            written.unsynced_bytes += bytes.len() as u64;
            written.blocks.insert(block);
            drop(written);
            lock(&self.memory).blocks.insert(block, CachedBlock { bytes, compressed: None });
        }
        Input::Fed(block, hash)
    }

    /// Gives a block that was fed its page, and says whether that is new. `None` if it has a page with another hash.
    pub(super) fn list_fed(&self, block: Block, hash: BlockHash) -> Option<bool> {
        let size = self.check().key.size;
        let mut manifest = self.manifest();
        if block < manifest.blocks() {
            return (manifest.pieces()[block as usize] == Piece::Part(hash)).then_some(false);
        }
        assert_eq!(block, manifest.blocks(), "blocks are fed in order");
        let end = (self.spec.plan.block_size.offset(block + 1) >= size).then_some((size, KIND));
        manifest.add_unsigned(Piece::Part(hash), end).ok().map(|()| true)
    }

    /// Any peer can make up pages, and must not have this node store more than the object, or with another mode.
    pub(super) fn has_unfit_pages(&self) -> bool {
        let Some(DigestCheck { key, .. }) = self.digest_check.get() else { return false };
        let manifest = self.manifest();
        let has_all = u64::from(manifest.blocks()) >= self.spec.plan.block_size.count(key.size);
        manifest.seal().map(|seal| (seal.size, seal.kind)) != has_all.then_some((key.size, KIND))
    }

    /// The next block for the digest, unless the check has reached the end.
    pub(super) fn next_block_to_check(&self) -> Option<Block> {
        let bytes = lock(&self.check().checked).bytes;
        (bytes < self.check().key.size).then(|| (bytes / self.spec.plan.block_size.bytes() as u64) as Block)
    }

    /// Hashes the next blocks, all of which are stored up to `end`. This call blocks.
    pub fn check_digest(&self, end: Block) -> Input {
        let DigestCheck { key, .. } = self.check();
        let mut checked = self.checked();
        let step_end = checked.bytes + CHECK_STEP_BYTES;
        for block in self.next_block_to_check().unwrap_or(end)..end {
            match self.read_block(block) {
                Ok(bytes) => {
                    checked.hasher.update(&bytes);
                    checked.bytes += bytes.len() as u64;
                }
                Err(error) => return Input::DiskFailed(std::io::Error::other(error)),
            }
            if checked.bytes >= step_end {
                break;
            }
        }
        let is_at_end = checked.bytes >= key.size;
        checked.is_verified = is_at_end && checked.hasher.clone().finish() == key.digest;
        let verdict = match (is_at_end, checked.is_verified) {
            (false, _) => Verdict::Unfinished,
            (true, true) => Verdict::Right,
            (true, false) => Verdict::Wrong,
        };
        *lock(&self.check().checked) = checked;
        Input::DigestChecked(verdict)
    }

    /// A block of a lone file that matches its hash. This call blocks.
    pub fn read_block(&self, block: Block) -> Result<Bytes, ReadError> {
        let expected = self.manifest().expected(block).ok_or(ReadError::Gone)?;
        if let Some(cached) = lock(&self.memory).blocks.get_mut(block) {
            return Ok(cached.bytes.clone());
        }
        let mut buffer = self.pool.take();
        match self.files.as_ref().ok_or(ReadError::Gone)?.read(&expected, buffer.as_mut()) {
            Err((_, error)) if !is_damage(&error) => return Err(ReadError::Io(error)),
            Err(_) => return Err(ReadError::Gone),
            Ok(()) => {}
        }
        let bytes = buffer.freeze(expected.len);
        expected.verify(bytes).map(|verified| verified.bytes().clone()).ok_or(ReadError::Gone)
    }
}
