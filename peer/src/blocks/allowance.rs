//! How much memory a transfer's blocks may take.

use strew_protocol::spec::BlockSize;

use crate::transfer::first_window;

const RECENT_BLOCKS: usize = 64;
const RECENT_BYTES_MIN: usize = 4 << 20;
const RECENT_BYTES_MAX: usize = 32 << 20;

/// How many blocks one transfer may have in memory.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Allowance {
    pub recent_blocks: usize,
    /// On their way, in or out.
    pub window_blocks: usize,
}

impl Allowance {
    /// With less, a transfer would have to wait out each round trip.
    pub const LEAST: Self = Self { recent_blocks: 1, window_blocks: 3 };

    /// More would make a transfer faster only on a fast and long link.
    pub fn full(block_size: BlockSize) -> Self {
        let block_bytes = block_size.bytes();
        let recent_bytes = (RECENT_BLOCKS * block_bytes).clamp(RECENT_BYTES_MIN, RECENT_BYTES_MAX);
        Self { recent_blocks: recent_bytes / block_bytes, window_blocks: first_window(block_size) }
    }

    /// Shares out fewer blocks than a full allowance has.
    pub fn within(block_size: BlockSize, blocks: usize) -> Self {
        let recent_blocks =
            (blocks / 2).clamp(Self::LEAST.recent_blocks, Self::full(block_size).recent_blocks);
        Self {
            recent_blocks,
            window_blocks: blocks.saturating_sub(recent_blocks).max(Self::LEAST.window_blocks),
        }
    }

    /// Leechers ask for a block a round trip after it has arrived, and a window is two round trips' worth.
    pub fn with_window(self, window_blocks: usize) -> Self {
        Self { recent_blocks: self.recent_blocks.max(window_blocks / 2), window_blocks }
    }

    pub fn blocks(self) -> usize {
        self.recent_blocks + self.window_blocks
    }
}
