//! The bytes of one broadcast on this node: its manifest, its files, and the blocks in memory.
//!
//! Calls that say so block, and are for a disk's own threads. Nothing here knows of sockets or of tokio.

mod bases;
mod deferred;
mod exchange;
mod making_deltas;
mod object;
mod reading;
mod repeats;
mod requests;
mod reuse;
mod selection;
mod using_deltas;
mod writing;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Condvar, Mutex, MutexGuard, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use strew_protocol::{
    block::Expected,
    control::Summary,
    link::Saving,
    listing::{Entry, Item},
    lock,
    manifest::Manifest,
    spec::{Block, Spec},
    threads,
};

pub use self::{
    bases::Base,
    deferred::Deferral,
    exchange::{Exchange, Input, Notice, Output, Role},
    making_deltas::has_scattered_changes,
    object::{Checked, Verdict},
    reading::{ReadError, Upload},
    requests::{Form, Request},
    reuse::{Reuse, ReuseSource},
    selection::Selection,
    writing::Arrival,
};
use self::{bases::Bases, object::DigestCheck, selection::Selected};
use crate::{
    blocks::{Allowance, Backoff, Compression, Pool, RecentBlocks, RecentDeltas},
    disk::ContentFiles,
    ingest::Spool,
    transfer::BlockSet,
};

/// Recent deltas may take one part for this many that recent blocks do.
const DELTAS_PART: usize = 4;

/// Positions of entries in a pack, rising.
pub type Picks = Vec<u16>;

pub struct Content {
    pub spec: Spec,
    pub pool: Pool,
    pub fetched_bytes: AtomicU64,
    pub sent_bytes: AtomicU64,
    pub leechers: AtomicU64,
    held_bytes: AtomicU64,
    reused_bytes: AtomicU64,
    /// An origin that reads a stream has none.
    files: Option<Arc<ContentFiles>>,
    manifest: Arc<Mutex<Manifest>>,
    allowance: Allowance,
    /// It is a node's whole copy, which nothing mends in place. So a damaged pack is served in part.
    is_whole_copy: AtomicBool,
    memory: Mutex<Memory>,
    spool_drained: Condvar,
    compression: Mutex<Compression>,
    bases: Bases,
    outline_backoff: Mutex<Backoff>,
    /// At a leecher, what it has yet to tell the origin. At the origin, all that it has been told.
    saving: Mutex<Saving>,
    selected: Mutex<Selected>,
    written: Mutex<Written>,
    digest_check: OnceLock<DigestCheck>,
    /// A block's writer holds the one for its number. More writers would only wait in the kernel.
    writers: Box<[Mutex<()>]>,
}

struct Memory {
    blocks: RecentBlocks,
    deltas: RecentDeltas,
    spool: Spool,
    /// Blocks that the origin has listed without reading them, until the transfer has been told so.
    skipped: Vec<Block>,
    is_closed: bool,
}

#[derive(Default)]
struct Written {
    blocks: BlockSet,
    /// Packs of which only these entries are still missing.
    gaps: BTreeMap<Block, Picks>,
    unsynced_bytes: u64,
    is_writing_back: bool,
}

impl Content {
    pub fn new(manifest: Manifest, files: Option<Arc<ContentFiles>>, allowance: Allowance) -> Arc<Self> {
        let spec = manifest.spec().clone();
        let memory = Memory {
            blocks: RecentBlocks::new(allowance.recent_blocks),
            deltas: RecentDeltas::new(allowance.recent_blocks * spec.plan.block_size.bytes() / DELTAS_PART),
            spool: Spool::new(Spool::blocks(spec.plan.block_size)),
            skipped: Vec::new(),
            is_closed: false,
        };
        Arc::new(Self {
            pool: Pool::new(spec.plan.block_size.bytes()),
            fetched_bytes: AtomicU64::new(0),
            sent_bytes: AtomicU64::new(0),
            leechers: AtomicU64::new(0),
            held_bytes: AtomicU64::new(0),
            reused_bytes: AtomicU64::new(0),
            files,
            manifest: Arc::new(Mutex::new(manifest)),
            allowance,
            is_whole_copy: AtomicBool::new(false),
            memory: Mutex::new(memory),
            spool_drained: Condvar::new(),
            compression: Mutex::new(Compression::new(spec.plan.compress)),
            bases: Bases::default(),
            outline_backoff: Mutex::default(),
            saving: Mutex::default(),
            selected: Mutex::default(),
            written: Mutex::default(),
            digest_check: OnceLock::new(),
            writers: (0..threads::count()).map(|_| Mutex::default()).collect(),
            spec,
        })
    }

    pub fn manifest(&self) -> MutexGuard<'_, Manifest> {
        lock(&self.manifest)
    }

    /// The versions from which deltas are made. A leecher's come with its [`Reuse`].
    pub fn set_bases(&self, bases: Vec<Base>) {
        self.bases.set(bases);
    }

    pub fn saving(&self) -> Saving {
        *lock(&self.saving)
    }

    fn add_saving(&self, Saving { sent_bytes, difference_bytes }: Saving) {
        let mut saving = lock(&self.saving);
        saving.sent_bytes = saving.sent_bytes.saturating_add(sent_bytes);
        saving.difference_bytes = saving.difference_bytes.saturating_add(difference_bytes);
    }

    /// Of the file that this is a part of.
    fn file_size(&self, part: &Expected) -> Option<u64> {
        match part.owner() {
            Some(&Entry { item: Item::Large { size, .. }, .. }) => Some(size),
            _ => self.spec.plan.size,
        }
    }

    /// The entries of a pack that are missing, if the others are here.
    fn gaps(&self, block: Block) -> Option<Picks> {
        lock(&self.written).gaps.get(&block).cloned()
    }

    /// From now on, the blocks that were in memory are read and verified again.
    pub fn forget_recent(&self) {
        let mut memory = lock(&self.memory);
        memory.blocks.clear();
        memory.deltas.clear();
    }

    /// Waits until the spool has room for one more block. Returns false once the content is closed.
    pub fn reserve(&self) -> bool {
        let must_wait = |memory: &mut Memory| memory.spool.is_full() && !memory.is_closed;
        let Ok(mut memory) = self.spool_drained.wait_while(lock(&self.memory), must_wait) else {
            return false;
        };
        !memory.is_closed && memory.spool.reserve()
    }

    pub fn is_spool_full(&self) -> bool {
        lock(&self.memory).spool.is_full()
    }

    pub fn page_blocks_max(&self) -> u32 {
        lock(&self.memory).spool.page_blocks_max()
    }

    /// Fills the room that [`Self::reserve`] made.
    pub fn spool(&self, block: Block, bytes: Bytes) {
        lock(&self.memory).blocks.hold(block, bytes);
    }

    /// In place of [`Self::spool`], for a block that the origin lists without having read it.
    pub fn skip(&self, block: Block) {
        lock(&self.memory).skipped.push(block);
    }

    fn release(&self, block: Block) {
        let mut memory = lock(&self.memory);
        memory.blocks.release(block);
        let was_full = memory.spool.is_full();
        memory.spool.release();
        if was_full && !memory.spool.is_full() {
            self.spool_drained.notify_all();
        }
    }

    /// Ends every wait in [`Self::reserve`].
    pub fn close(&self) {
        lock(&self.memory).is_closed = true;
        self.spool_drained.notify_all();
    }

    pub fn summary(&self, idle_seconds: f64) -> Summary {
        Summary {
            held_bytes: self.held_bytes.load(Relaxed),
            fetched_bytes: self.fetched_bytes.load(Relaxed),
            reused_bytes: self.reused_bytes.load(Relaxed),
            sent_bytes: self.sent_bytes.load(Relaxed),
            idle_ms: (idle_seconds * 1e3) as u64,
            disk_ms: self.files.as_ref().map_or(0, |files| files.busy_ms()),
        }
    }

    /// What tells the node that every block is written.
    pub fn completion(&self, idle_seconds: f64) -> Notice {
        Notice::Complete { summary: self.summary(idle_seconds), manifest: self.manifest.clone() }
    }
}
