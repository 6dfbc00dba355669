//! How far an origin may read ahead of its leechers.

use strew_protocol::spec::BlockSize;

/// It exceeds the largest upload window.
const BYTES: usize = 48 << 20;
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
        (BYTES / block_size.bytes()) as u32
    }

    pub fn new(capacity_max: u32) -> Self {
        Self { capacity: capacity_max.min(FIRST_BLOCKS), capacity_max, used: 0, is_full: false }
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
