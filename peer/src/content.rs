//! The bytes of one broadcast on this node: its manifest, its body, and the blocks in memory.

use std::{
    collections::{HashMap, VecDeque},
    io,
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError, RwLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use strew_protocol::{
    block::{Shape, Verified, spans},
    control::Summary,
    manifest::{Manifest, Seal},
    spec::Block,
    threads,
};
use strew_transport::Clock;

use crate::{
    body::Body,
    buffers::Pool,
    lock,
    transfer::{BlockSet, Packing, Spool},
};

/// Most requests are for a block that has just arrived. From here it needs no read and no hash.
const RECENT_BLOCKS: usize = 64;
const RECENT_BYTES_MIN: usize = 4 << 20;
const RECENT_BYTES_MAX: usize = 32 << 20;
/// Writing back starts after this much, so that the last sync is short.
const WRITE_BACK_BYTES: u64 = 32 << 20;
const ZSTD_LEVEL: i32 = 1;

/// Positions of entries in a pack.
pub type Picks = Vec<u16>;

pub struct Content {
    pub pool: Pool,
    pub fetched_bytes: AtomicU64,
    pub sent_bytes: AtomicU64,
    pub held_bytes: AtomicU64,
    pub leechers: AtomicU64,
    /// An origin that reads a stream has none.
    pub body: Option<Arc<Body>>,
    reused_bytes: AtomicU64,
    block_bytes: usize,
    manifest: Mutex<Manifest>,
    memory: Mutex<Memory>,
    spool_drained: Condvar,
    packing: Mutex<Packing>,
    clock: Clock,
    disk: Mutex<Disk>,
    /// A block's writer holds the one for its number. More writers would only wait in the kernel.
    writers: Box<[Mutex<()>]>,
    /// Read-locked while the body is changed. False once another content may take the body over.
    is_writable: RwLock<bool>,
    /// Held during a sync. The system reports a failed write only once, so it stays here.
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
    /// Packs of which only these entries are still missing.
    gaps: HashMap<Block, Picks>,
    spool: Spool,
    is_closed: bool,
}

#[derive(Default)]
struct Disk {
    written: BlockSet,
    writers: u32,
    busy_since: Option<Instant>,
    busy: Duration,
    unsynced_bytes: u64,
    is_writing_back: bool,
}

impl Content {
    pub fn new(manifest: Manifest, body: Option<Arc<Body>>) -> Arc<Self> {
        let block_size = manifest.spec().plan.block_size;
        let (block_bytes, spool) = (block_size.bytes(), Spool::new(Spool::blocks(block_size)));
        let (blocks, recent, gaps) = Default::default();
        Arc::new(Self {
            pool: Pool::new(block_bytes),
            fetched_bytes: AtomicU64::new(0),
            sent_bytes: AtomicU64::new(0),
            held_bytes: AtomicU64::new(0),
            leechers: AtomicU64::new(0),
            reused_bytes: AtomicU64::new(0),
            block_bytes,
            packing: Packing::new(manifest.spec().plan.compress).into(),
            clock: Clock::start(),
            manifest: manifest.into(),
            body,
            memory: Mutex::new(Memory { blocks, recent, gaps, spool, is_closed: false }),
            spool_drained: Condvar::new(),
            disk: Mutex::default(),
            writers: (0..threads::count()).map(|_| Mutex::default()).collect(),
            is_writable: true.into(),
            sync_error: Mutex::default(),
        })
    }

    pub fn manifest(&self) -> MutexGuard<'_, Manifest> {
        lock(&self.manifest)
    }

    /// The block, or the picked files of a pack, as it should be sent, if that takes no reading and
    /// no compressing. Otherwise the rest of the work, which blocks. `None` from that means that the
    /// block is no longer there.
    pub fn load(
        self: &Arc<Self>,
        block: Block,
        picks: Option<Picks>,
    ) -> Result<Stored, impl FnOnce() -> Option<Stored> + use<>> {
        let stored = lock(&self.memory).blocks.get(&block).cloned();
        let is_packed = picks.is_none() && stored.as_ref().is_some_and(|stored| stored.packed.is_some());
        let packs = !is_packed && lock(&self.packing).tries(self.clock.now());
        if let Some(stored) = stored.as_ref().filter(|_| !packs && picks.is_none()) {
            return Ok(stored.clone());
        }
        let content = self.clone();
        Err(move || {
            let whole = stored.map(|stored| stored.bytes).or_else(|| content.read(block))?;
            let bytes =
                picks.as_ref().map_or_else(|| whole.clone(), |picks| content.gather(block, &whole, picks));
            let packed = packs.then(|| content.pack(&bytes)).flatten();
            if let Some(stored) =
                lock(&content.memory).blocks.get_mut(&block).filter(|_| packed.is_some() && picks.is_none())
            {
                stored.packed.clone_from(&packed);
            }
            Some(Stored { bytes, packed })
        })
    }

    /// Picks that make no sense get bytes that fail at their sender's own check.
    fn gather(&self, block: Block, whole: &[u8], picks: &[u16]) -> Bytes {
        let Some(Shape::Pack(entries)) = self.manifest().expected(block).map(|expected| expected.shape)
        else {
            return Bytes::new();
        };
        let picked =
            (0..=u16::MAX).zip(spans(&entries)).filter(|(position, _)| picks.binary_search(position).is_ok());
        picked.map(|(_, (_, range))| &whole[range]).collect::<Vec<_>>().concat().into()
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

    /// Nothing on disk is taken on trust.
    fn read(&self, block: Block) -> Option<Bytes> {
        let (expected, mut buffer) = (self.manifest().expected(block)?, self.pool.take());
        let (is_read, len) = (self.body.as_ref()?.read(&expected, buffer.as_mut()).is_ok(), expected.len);
        let Some(verified) = is_read.then(|| expected.verify(buffer.freeze(len))).flatten() else {
            if lock(&self.disk).written.remove(block) {
                self.held_bytes.fetch_sub(len as u64, Relaxed);
            }
            return None;
        };
        self.remember(&verified, None);
        Some(verified.bytes().clone())
    }

    /// The entries of a pack that are missing, if the others are here.
    pub fn gaps(&self, block: Block) -> Option<Picks> {
        lock(&self.memory).gaps.get(&block).cloned()
    }

    /// Blocks. Stores bytes that the node already had. They are the whole block unless it has `gaps`.
    pub fn reuse(self: &Arc<Self>, bytes: &Verified, gaps: Picks) -> io::Result<()> {
        self.reused_bytes.fetch_add(bytes.bytes().len() as u64, Relaxed);
        if gaps.is_empty() {
            return self.write(bytes);
        }
        self.put(bytes)?;
        lock(&self.memory).gaps.insert(bytes.expected().block, gaps);
        Ok(())
    }

    /// Blocks. Counts a block that the body already had.
    pub fn keep(&self, block: &Verified) -> io::Result<()> {
        self.using_disk(|body| body.write_empty(block.expected()))?;
        lock(&self.disk).written.insert(block.expected().block);
        for count in [&self.reused_bytes, &self.held_bytes] {
            count.fetch_add(block.bytes().len() as u64, Relaxed);
        }
        Ok(())
    }

    /// From now on, the blocks that were in memory are read and verified again.
    pub fn forget_recent(&self) {
        let Memory { blocks, recent, .. } = &mut *lock(&self.memory);
        recent.drain(..).for_each(|block| drop(blocks.remove(&block)));
    }

    /// Blocks. Stores a block, or all that it lacked. A block that was asked for twice is written once.
    pub fn write(self: &Arc<Self>, bytes: &Verified) -> io::Result<()> {
        let block = bytes.expected().block;
        let _writer = lock(&self.writers[block as usize % self.writers.len()]);
        if !lock(&self.disk).written.contains(block) {
            self.put(bytes)?;
            lock(&self.disk).written.insert(block);
            lock(&self.memory).gaps.remove(&block);
        }
        Ok(())
    }

    fn put(self: &Arc<Self>, bytes: &Verified) -> io::Result<()> {
        self.using_disk(|body| body.write(bytes))?;
        self.held_bytes.fetch_add(bytes.bytes().len() as u64, Relaxed);
        let mut disk = lock(&self.disk);
        disk.unsynced_bytes += bytes.bytes().len() as u64;
        if disk.unsynced_bytes >= WRITE_BACK_BYTES && !disk.is_writing_back {
            (disk.unsynced_bytes, disk.is_writing_back) = (0, true);
            let content = self.clone();
            tokio::task::spawn_blocking(move || {
                let _ = content.sync(Body::write_back);
                lock(&content.disk).is_writing_back = false;
            });
        }
        Ok(())
    }

    /// Blocks. Completes the content with its permission bits and links, and makes it durable.
    pub fn finish(&self, seal: Seal) -> io::Result<()> {
        let packs: Vec<_> = self.manifest().packs().cloned().collect();
        self.using_disk(|_| self.sync(|body| body.finish(&packs, seal)))
    }

    fn sync(&self, sync: impl FnOnce(&Body) -> io::Result<()>) -> io::Result<()> {
        let mut error = lock(&self.sync_error);
        if let Some(Err(new)) = self.body.as_deref().map(sync) {
            *error = Some(new.to_string());
        }
        error.clone().map_or(Ok(()), |error| Err(io::Error::other(error)))
    }

    /// Blocks until every write under way is over. There will be no more.
    pub fn stop_writing(&self) {
        *self.is_writable.write().unwrap_or_else(PoisonError::into_inner) = false;
    }

    pub fn using_disk(&self, work: impl FnOnce(&Body) -> io::Result<()>) -> io::Result<()> {
        let is_writable = self.is_writable.read().unwrap_or_else(PoisonError::into_inner);
        let body = self.body.as_ref().filter(|_| *is_writable).ok_or(io::ErrorKind::Unsupported)?;
        let mut disk = lock(&self.disk);
        disk.writers += 1;
        disk.busy_since.get_or_insert_with(Instant::now);
        drop(disk);
        let result = work(body);
        let mut disk = lock(&self.disk);
        disk.writers -= 1;
        if disk.writers == 0 {
            let since = disk.busy_since.take();
            disk.busy += since.map(|since| since.elapsed()).unwrap_or_default();
        }
        result
    }

    /// `block` must be whole.
    pub fn remember(&self, block: &Verified, packed: Option<Bytes>) {
        let (mut memory, number) = (lock(&self.memory), block.expected().block);
        if memory.blocks.insert(number, Stored { bytes: block.bytes().clone(), packed }).is_none() {
            self.make_recent(&mut memory, number);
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

    pub fn is_spool_full(&self) -> bool {
        lock(&self.memory).spool.is_full()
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

    pub fn summary(&self, idle_seconds: f64) -> Summary {
        Summary {
            held_bytes: self.held_bytes.load(Relaxed),
            fetched_bytes: self.fetched_bytes.load(Relaxed),
            reused_bytes: self.reused_bytes.load(Relaxed),
            sent_bytes: self.sent_bytes.load(Relaxed),
            idle_ms: (idle_seconds * 1e3) as u64,
            disk_ms: lock(&self.disk).busy.as_millis() as u64,
        }
    }
}
