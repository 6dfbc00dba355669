//! How the blocks of a large file reach the disk.
//!
//! They go through the page cache, where leechers and the file's first readers find them. But Linux lets one thread at
//! a time write a file that way, at a few GB/s. Once that is the limit, and the disk is not, they go past the cache,
//! many at once.

use std::{
    io,
    sync::{
        Mutex, PoisonError, RwLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use strew_protocol::lock;

use super::OpenFile;

/// A smaller block would mostly wait for the disk's answer.
const DIRECT_BYTES_MIN: usize = 1 << 20;
/// With this many writers before it, a block waits longer for the file than for anything else.
const CROWD: u32 = 3;
/// The cache is the limit once this many more blocks have met a crowd than have not.
const CROWDED_BLOCKS: u32 = 256;
/// With more than this written and not yet synced, the disk is the limit.
const UNSYNCED_BYTES_MAX: u64 = 256 << 20;
/// Writes past the cache run at once only within room that the file already has. Making room stops them all.
const ALLOCATION_BYTES: u64 = 1 << 30;

#[derive(Default)]
pub struct LargeWrites {
    /// Read-locked during each write, so that no write through the cache ever runs beside one past it.
    mode: RwLock<Mode>,
    /// Writers sleep here, and would spin in the kernel.
    pressure: Mutex<Pressure>,
    writers: AtomicU32,
    /// The last two files that have been given room, and up to where.
    allocated: Mutex<[(Box<[u8]>, u64); 2]>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum Mode {
    #[default]
    Cached,
    Direct,
    /// The file system cannot do better, or there are holes.
    AlwaysCached,
}

#[derive(Default)]
struct Pressure {
    crowded_blocks: u32,
}

pub struct LargeWrite<'a> {
    pub file: &'a dyn OpenFile,
    pub path: &'a [u8],
    pub file_size: u64,
    pub offset: u64,
    pub bytes: &'a [u8],
    pub unsynced_bytes: u64,
}

impl LargeWrites {
    pub fn write(&self, write: &LargeWrite) -> io::Result<()> {
        let mode = self.mode.read().unwrap_or_else(PoisonError::into_inner);
        if *mode != Mode::Direct {
            let is_limit = self.write_cached(write)? && *mode == Mode::Cached;
            drop(mode);
            if is_limit {
                let mut mode = self.mode.write().unwrap_or_else(PoisonError::into_inner);
                if *mode == Mode::Cached {
                    *mode = Mode::Direct;
                }
            }
            return Ok(());
        }
        let is_whole_block = write.bytes.len().is_power_of_two() && write.bytes.len() >= DIRECT_BYTES_MIN;
        if is_whole_block && self.write_direct(write).is_ok() {
            return Ok(());
        }
        drop(mode);
        let mut mode = self.mode.write().unwrap_or_else(PoisonError::into_inner);
        if is_whole_block {
            *mode = Mode::AlwaysCached;
        }
        // If the disk is at fault, this tells how.
        write.file.write_all_at(write.bytes, write.offset)
    }

    /// Making room ahead would fill a file's holes, so from now on all writes go through the cache.
    pub fn keep_to_cache(&self) {
        if *self.mode.read().unwrap_or_else(PoisonError::into_inner) != Mode::AlwaysCached {
            *self.mode.write().unwrap_or_else(PoisonError::into_inner) = Mode::AlwaysCached;
        }
    }

    /// Returns whether the cache has become the limit.
    fn write_cached(&self, write: &LargeWrite) -> io::Result<bool> {
        let others = self.writers.fetch_add(1, Relaxed);
        let mut pressure = lock(&self.pressure);
        let written = write.file.write_all_at(write.bytes, write.offset);
        self.writers.fetch_sub(1, Relaxed);
        written.map(|()| pressure.count(others, write.bytes.len(), write.unsynced_bytes))
    }

    fn write_direct(&self, write: &LargeWrite) -> io::Result<()> {
        let file = write.file.reopen_direct()?;
        let mut allocated = lock(&self.allocated);
        if *allocated[0].0 != *write.path {
            allocated.swap(0, 1);
        }
        if *allocated[0].0 != *write.path {
            allocated[0] = (write.path.into(), 0);
        }
        if allocated[0].1 < write.offset + write.bytes.len() as u64 {
            let end = write.file_size.min(write.offset + ALLOCATION_BYTES);
            file.allocate(allocated[0].1..end)?;
            allocated[0].1 = end;
        }
        drop(allocated);
        file.write_all_at(write.bytes, write.offset)
    }
}

impl Pressure {
    fn count(&mut self, other_writers: u32, bytes: usize, unsynced_bytes: u64) -> bool {
        self.crowded_blocks = match other_writers {
            _ if unsynced_bytes > UNSYNCED_BYTES_MAX => 0,
            CROWD.. if bytes >= DIRECT_BYTES_MIN => self.crowded_blocks.saturating_add(1),
            _ => self.crowded_blocks.saturating_sub(1),
        };
        self.crowded_blocks >= CROWDED_BLOCKS
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, thread};

    use super::*;
    use crate::{
        blocks::Pool,
        disk::{Access, Volume, memory::MemoryDisk, real},
    };

    const BLOCK: usize = DIRECT_BYTES_MIN;

    #[test]
    fn only_a_lasting_crowd_before_a_disk_that_keeps_up_leaves_the_cache() {
        let leaves = |writers: fn(u32) -> u32, bytes, unsynced_bytes| {
            let mut pressure = Pressure::default();
            (0..10_000).any(|block| pressure.count(writers(block), bytes, unsynced_bytes))
        };
        assert!(leaves(|_| 8, BLOCK, 0));
        assert!(!leaves(|_| 8, BLOCK, 1 << 30));
        assert!(!leaves(|_| 8, BLOCK / 4, 0));
        assert!(!leaves(|_| 1, BLOCK, 0));
        assert!(!leaves(|block| block % 16 / 3, BLOCK, 0));
    }

    /// Writes the first block through the cache, and then the others at once, with reads in between.
    fn write_blocks(file: &dyn OpenFile) -> Mode {
        let whole = Vec::from_iter((0..8 * BLOCK + 100).map(|index| (index % 251) as u8));
        let writes = LargeWrites::default();
        let write = |block: usize| {
            let part = whole.chunks(BLOCK).nth(block).unwrap();
            let mut buffer = Pool::new(BLOCK).take();
            buffer.as_mut()[..part.len()].copy_from_slice(part);
            let bytes = &buffer.freeze(part.len());
            let offset = (block * BLOCK) as u64;
            let file_size = whole.len() as u64;
            writes
                .write(&LargeWrite { file, path: b"", file_size, offset, bytes, unsynced_bytes: 0 })
                .unwrap();
            file.read_exact_at(&mut vec![0; part.len()], offset).unwrap();
        };
        write(0);
        *writes.mode.write().unwrap() = Mode::Direct;
        thread::scope(|scope| (1..9).for_each(|block| drop(scope.spawn(move || write(block)))));
        let mut found = vec![0; file.stat(b"").unwrap().size as usize];
        file.read_exact_at(&mut found, 0).unwrap();
        assert!(found == whole);
        writes.mode.into_inner().unwrap()
    }

    #[test]
    fn blocks_past_the_cache_and_through_it_add_up_to_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let file = real::wrap(fs::File::open(folder.path()).unwrap()).open(b"part", Access::Write).unwrap();
        let expected = if file.reopen_direct().is_ok() { Mode::Direct } else { Mode::AlwaysCached };
        assert_eq!(write_blocks(&*file), expected);

        let file = MemoryDisk::new("/disk".into(), 0).open().unwrap().open(b"part", Access::Write).unwrap();
        assert_eq!(write_blocks(&*file), Mode::AlwaysCached);
    }
}
