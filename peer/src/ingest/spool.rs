//! How far an origin may read ahead of its leechers.

use strew_protocol::spec::BlockSize;

/// The spool is half as large again as the upload window, within these limits.
const BYTES_MIN: usize = 48 << 20;
const BYTES_MAX: usize = 480 << 20;
const FIRST_BLOCKS: u32 = 64;

pub struct Spool {
    /// Grows with each release, so that reading ahead does not compete with the start of the send.
    capacity: u32,
    capacity_max: u32,
    used: u32,
    is_full: bool,
}

impl Spool {
    pub fn blocks(block_size: BlockSize) -> u32 {
        (BYTES_MIN / block_size.bytes()) as u32
    }

    /// As much of the `wanted` window as a spool can keep filled.
    pub fn window(block_size: BlockSize, wanted: usize) -> usize {
        wanted.min(BYTES_MAX / block_size.bytes() * 2 / 3)
    }

    pub fn new(capacity_max: u32) -> Self {
        Self { capacity: capacity_max.min(FIRST_BLOCKS), capacity_max, used: 0, is_full: false }
    }

    pub fn widen(&mut self, window_blocks: usize) {
        self.capacity_max = self.capacity_max.max(window_blocks as u32 * 3 / 2);
    }

    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    /// A longer page could not be filled before the spool is, and would wait for its timer.
    pub fn page_blocks_max(&self) -> u32 {
        (self.capacity / 4).max(1)
    }

    pub fn is_full(&self) -> bool {
        self.is_full
    }

    /// Takes the room for one block, if there is any.
    pub fn reserve(&mut self) -> bool {
        let has_room = !self.is_full;
        self.used += u32::from(has_room);
        self.is_full |= self.used >= self.capacity;
        has_room
    }

    /// Reading resumes only when a quarter is free, so that its bursts fill the manifest's pages.
    pub fn release(&mut self) {
        self.used -= 1;
        self.capacity = self.capacity_max.min(self.capacity + 1);
        self.is_full &= self.used > self.capacity * 3 / 4;
    }
}
