//! The bytes of one broadcast on this node: its manifest, its file, and the blocks in memory.

use std::{
    collections::{HashMap, VecDeque},
    fs::File,
    io,
    os::unix::fs::FileExt,
    sync::{
        Arc, Condvar, Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use strew_protocol::{
    control::Summary,
    manifest::{Manifest, Verified},
    spec::Block,
};

use crate::{buffers::Pool, lock};

/// Most requests are for a block that has just arrived. From here it needs no read and no hash.
const RECENT_BYTES: usize = 16 << 20;
/// What an origin reads ahead. It exceeds the largest upload window.
const SPOOL_BYTES: usize = 48 << 20;
/// Writing back starts after this much, so that the last sync is short.
const WRITE_BACK_BYTES: u64 = 32 << 20;

pub struct Content {
    pub pool: Pool,
    pub fetched_bytes: AtomicU64,
    pub sent_bytes: AtomicU64,
    block_bytes: usize,
    manifest: Mutex<Manifest>,
    /// An origin that reads a stream has none.
    file: Option<File>,
    memory: Mutex<Memory>,
    spool_drained: Condvar,
    disk: Mutex<Disk>,
    /// Held while the file is synced. The system reports a failed write only once, so it stays here.
    sync_error: Mutex<Option<String>>,
}

#[derive(Default)]
struct Memory {
    blocks: HashMap<Block, Bytes>,
    /// The blocks that may be dropped, oldest first. The others are in the spool.
    recent: VecDeque<Block>,
    spooled: usize,
    is_spool_full: bool,
    is_closed: bool,
}

#[derive(Default)]
struct Disk {
    writers: u32,
    busy_since: Option<Instant>,
    busy: Duration,
    unsynced_bytes: u64,
    is_writing_back: bool,
}

impl Content {
    pub fn new(manifest: Manifest, file: Option<File>) -> Arc<Self> {
        let block_bytes = manifest.spec().plan.block_size.bytes();
        Arc::new(Self {
            pool: Pool::new(block_bytes),
            fetched_bytes: AtomicU64::new(0),
            sent_bytes: AtomicU64::new(0),
            block_bytes,
            manifest: manifest.into(),
            file,
            memory: Mutex::default(),
            spool_drained: Condvar::new(),
            disk: Mutex::default(),
            sync_error: Mutex::default(),
        })
    }

    pub fn manifest(&self) -> MutexGuard<'_, Manifest> {
        lock(&self.manifest)
    }

    pub fn in_memory(&self, block: Block) -> Option<Bytes> {
        lock(&self.memory).blocks.get(&block).cloned()
    }

    /// Blocks. Nothing on disk is taken on trust: `None` means that the block is no longer there.
    pub fn read(&self, block: Block) -> Option<Bytes> {
        let expected = self.manifest().expected(block)?;
        let mut buffer = self.pool.take();
        self.file.as_ref()?.read_exact_at(&mut buffer.as_mut()[..expected.len], expected.offset).ok()?;
        let verified = expected.verify(buffer.freeze(expected.len))?;
        self.remember(&verified);
        Some(verified.bytes().clone())
    }

    /// Blocks. A block that was asked for twice is written once.
    pub fn write(self: &Arc<Self>, block: &Verified) -> io::Result<()> {
        if self.in_memory(block.block()).is_some() {
            return Ok(());
        }
        self.using_disk(|file| file.write_all_at(block.bytes(), block.offset()))?;
        self.remember(block);
        let mut disk = lock(&self.disk);
        disk.unsynced_bytes += block.bytes().len() as u64;
        if disk.unsynced_bytes >= WRITE_BACK_BYTES && !disk.is_writing_back {
            (disk.unsynced_bytes, disk.is_writing_back) = (0, true);
            let content = self.clone();
            tokio::task::spawn_blocking(move || {
                let _ = content.sync(File::sync_data);
                lock(&content.disk).is_writing_back = false;
            });
        }
        Ok(())
    }

    /// Blocks. Gives the whole file its permission bits, and makes it durable.
    pub fn finish(&self, mode: u32) -> io::Result<()> {
        self.using_disk(|file| {
            rustix::fs::fchmod(file, rustix::fs::Mode::from_raw_mode(mode & 0o777))?;
            self.sync(File::sync_all)
        })
    }

    fn sync(&self, sync: fn(&File) -> io::Result<()>) -> io::Result<()> {
        let mut error = lock(&self.sync_error);
        if let Some(Err(new)) = self.file.as_ref().map(sync) {
            *error = Some(new.to_string());
        }
        error.clone().map_or(Ok(()), |error| Err(io::Error::other(error)))
    }

    fn using_disk(&self, work: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
        let file = self.file.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        let mut disk = lock(&self.disk);
        disk.writers += 1;
        disk.busy_since.get_or_insert_with(Instant::now);
        drop(disk);
        let result = work(file);
        let mut disk = lock(&self.disk);
        disk.writers -= 1;
        if disk.writers == 0 {
            let since = disk.busy_since.take();
            disk.busy += since.map(|since| since.elapsed()).unwrap_or_default();
        }
        result
    }

    fn remember(&self, block: &Verified) {
        let mut memory = lock(&self.memory);
        if memory.blocks.insert(block.block(), block.bytes().clone()).is_none() {
            self.make_recent(&mut memory, block.block());
        }
    }

    fn make_recent(&self, memory: &mut Memory, block: Block) {
        memory.recent.push_back(block);
        if memory.recent.len() * self.block_bytes > RECENT_BYTES {
            memory.recent.pop_front().map(|oldest| memory.blocks.remove(&oldest));
        }
    }

    /// Blocks until the spool has room for one more. Returns false once the content is closed.
    pub fn reserve(&self) -> bool {
        let waiting = |memory: &mut Memory| memory.is_spool_full && !memory.is_closed;
        let Ok(mut memory) = self.spool_drained.wait_while(lock(&self.memory), waiting) else { return false };
        memory.spooled += 1;
        memory.is_spool_full = memory.spooled * self.block_bytes >= SPOOL_BYTES;
        !memory.is_closed
    }

    /// Fills the room that [`Self::reserve`] made.
    pub fn spool(&self, block: Block, bytes: Bytes) {
        lock(&self.memory).blocks.insert(block, bytes);
    }

    pub fn release(&self, block: Block) {
        let mut memory = lock(&self.memory);
        self.make_recent(&mut memory, block);
        memory.spooled -= 1;
        // Reading in bursts fills the manifest's pages.
        if memory.is_spool_full && memory.spooled * self.block_bytes <= SPOOL_BYTES * 3 / 4 {
            memory.is_spool_full = false;
            self.spool_drained.notify_all();
        }
    }

    /// Ends every wait in [`Self::reserve`].
    pub fn close(&self) {
        lock(&self.memory).is_closed = true;
        self.spool_drained.notify_all();
    }

    pub fn summary(&self, held_blocks: u32, idle_seconds: f64) -> Summary {
        let size = self.manifest().seal().map_or(u64::MAX, |seal| seal.size);
        Summary {
            held_bytes: size.min(u64::from(held_blocks) * self.block_bytes as u64),
            fetched_bytes: self.fetched_bytes.load(Relaxed),
            reused_bytes: 0,
            sent_bytes: self.sent_bytes.load(Relaxed),
            idle_ms: (idle_seconds * 1e3) as u64,
            disk_ms: lock(&self.disk).busy.as_millis() as u64,
        }
    }
}
