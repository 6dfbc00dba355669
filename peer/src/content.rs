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
    Clock,
    control::Summary,
    manifest::{Manifest, Verified},
    spec::Block,
};

use crate::{
    buffers::Pool,
    lock,
    transfer::{Packing, Spool},
};

/// Most requests are for a block that has just arrived. From here it needs no read and no hash.
const RECENT_BLOCKS: usize = 64;
const RECENT_BYTES_MIN: usize = 4 << 20;
const RECENT_BYTES_MAX: usize = 32 << 20;
/// Writing back starts after this much, so that the last sync is short.
const WRITE_BACK_BYTES: u64 = 32 << 20;
const ZSTD_LEVEL: i32 = 1;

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
    packing: Mutex<Packing>,
    clock: Clock,
    disk: Mutex<Disk>,
    /// Held while the file is synced. The system reports a failed write only once, so it stays here.
    sync_error: Mutex<Option<String>>,
}

/// A verified block. Once compressed, it is passed on in that form.
#[derive(Clone)]
pub struct Stored {
    pub bytes: Bytes,
    pub packed: Option<Bytes>,
}

struct Memory {
    blocks: HashMap<Block, Stored>,
    /// The blocks that may be dropped, oldest first. The others are in the spool.
    recent: VecDeque<Block>,
    spool: Spool,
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
        let block_size = manifest.spec().plan.block_size;
        let (block_bytes, spool) = (block_size.bytes(), Spool::new(Spool::blocks(block_size)));
        Arc::new(Self {
            pool: Pool::new(block_bytes),
            fetched_bytes: AtomicU64::new(0),
            sent_bytes: AtomicU64::new(0),
            block_bytes,
            packing: Packing::new(manifest.spec().plan.compress).into(),
            clock: Clock::start(),
            manifest: manifest.into(),
            file,
            memory: Mutex::new(Memory {
                blocks: HashMap::new(),
                recent: VecDeque::new(),
                spool,
                is_closed: false,
            }),
            spool_drained: Condvar::new(),
            disk: Mutex::default(),
            sync_error: Mutex::default(),
        })
    }

    pub fn manifest(&self) -> MutexGuard<'_, Manifest> {
        lock(&self.manifest)
    }

    /// The block as it should be sent, if that takes no reading and no compressing. Otherwise the
    /// rest of the work, which blocks. `None` from that means that the block is no longer there.
    pub fn load(self: &Arc<Self>, block: Block) -> Result<Stored, impl FnOnce() -> Option<Stored> + use<>> {
        let stored = self.in_memory(block);
        let is_packed = stored.as_ref().is_some_and(|stored| stored.packed.is_some());
        let packs = !is_packed && lock(&self.packing).tries(self.clock.now());
        if let Some(stored) = stored.as_ref().filter(|_| !packs) {
            return Ok(stored.clone());
        }
        let content = self.clone();
        Err(move || {
            let bytes = stored.map(|stored| stored.bytes).or_else(|| content.read(block))?;
            let packed = packs.then(|| content.pack(&bytes)).flatten();
            if let Some(stored) = lock(&content.memory).blocks.get_mut(&block).filter(|_| packed.is_some()) {
                stored.packed.clone_from(&packed);
            }
            Some(Stored { bytes, packed })
        })
    }

    fn pack(&self, bytes: &[u8]) -> Option<Bytes> {
        let (started, mut buffer) = (Instant::now(), self.pool.take());
        // It fails when the result is longer than a block.
        let packed_bytes =
            zstd::bulk::compress_to_buffer(bytes, buffer.as_mut(), ZSTD_LEVEL).unwrap_or(usize::MAX);
        let pays = lock(&self.packing).keeps(bytes.len(), packed_bytes, started.elapsed().as_secs_f64());
        pays.then(|| Bytes::copy_from_slice(&buffer.as_ref()[..packed_bytes]))
    }

    /// Blocks. The result cannot outgrow a block, whatever the frame claims.
    pub fn unpack(&self, packed: &[u8]) -> Option<Bytes> {
        let mut buffer = self.pool.take();
        let len = zstd::bulk::decompress_to_buffer(packed, buffer.as_mut()).ok()?;
        Some(buffer.freeze(len))
    }

    fn in_memory(&self, block: Block) -> Option<Stored> {
        lock(&self.memory).blocks.get(&block).cloned()
    }

    /// Nothing on disk is taken on trust.
    fn read(&self, block: Block) -> Option<Bytes> {
        let expected = self.manifest().expected(block)?;
        let mut buffer = self.pool.take();
        self.file.as_ref()?.read_exact_at(&mut buffer.as_mut()[..expected.len], expected.offset).ok()?;
        let verified = expected.verify(buffer.freeze(expected.len))?;
        self.remember(&verified, None);
        Some(verified.bytes().clone())
    }

    /// Blocks. A block that was asked for twice is written once.
    pub fn write(self: &Arc<Self>, block: &Verified, packed: Option<Bytes>) -> io::Result<()> {
        if self.in_memory(block.block()).is_some() {
            return Ok(());
        }
        self.using_disk(|file| file.write_all_at(block.bytes(), block.offset()))?;
        self.remember(block, packed);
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

    fn remember(&self, block: &Verified, packed: Option<Bytes>) {
        let mut memory = lock(&self.memory);
        if memory.blocks.insert(block.block(), Stored { bytes: block.bytes().clone(), packed }).is_none() {
            self.make_recent(&mut memory, block.block());
        }
    }

    fn make_recent(&self, memory: &mut Memory, block: Block) {
        memory.recent.push_back(block);
        if memory.recent.len() * self.block_bytes
            > (RECENT_BLOCKS * self.block_bytes).clamp(RECENT_BYTES_MIN, RECENT_BYTES_MAX)
        {
            memory.recent.pop_front().map(|oldest| memory.blocks.remove(&oldest));
        }
    }

    /// Blocks until the spool has room for one more. Returns false once the content is closed.
    pub fn reserve(&self) -> bool {
        let waiting = |memory: &mut Memory| memory.spool.is_full() && !memory.is_closed;
        let Ok(mut memory) = self.spool_drained.wait_while(lock(&self.memory), waiting) else { return false };
        !memory.is_closed && memory.spool.reserve()
    }

    /// Fills the room that [`Self::reserve`] made.
    pub fn spool(&self, block: Block, bytes: Bytes) {
        lock(&self.memory).blocks.insert(block, Stored { bytes, packed: None });
    }

    pub fn release(&self, block: Block) {
        let mut memory = lock(&self.memory);
        self.make_recent(&mut memory, block);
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
