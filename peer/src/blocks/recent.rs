//! Most requests are for a block that has just arrived. From memory it needs no read and no hash.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use strew_protocol::spec::{Block, BlockSize};

const RECENT_BLOCKS: usize = 64;
const RECENT_BYTES_MIN: usize = 4 << 20;
const RECENT_BYTES_MAX: usize = 32 << 20;
const WINDOW_BYTES_MAX: usize = 32 << 20;

/// How many blocks one transfer may have in memory.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Allowance {
    pub recent_blocks: usize,
    /// On their way, in or out.
    pub window_blocks: usize,
}

/// A verified block. Once compressed, it is passed on in that form.
#[derive(Clone)]
pub struct CachedBlock {
    pub bytes: Bytes,
    pub compressed: Option<Bytes>,
}

pub struct RecentBlocks {
    blocks: BTreeMap<Block, CachedBlock>,
    /// The blocks that may be dropped, oldest first. The others are held for an origin's spool.
    droppable: VecDeque<Block>,
    capacity: usize,
}

impl Allowance {
    /// With less, a transfer would have to wait out each round trip.
    pub const LEAST: Self = Self { recent_blocks: 1, window_blocks: 3 };

    /// More would make no transfer faster.
    pub fn full(block_size: BlockSize) -> Self {
        let block_bytes = block_size.bytes();
        let recent_bytes = (RECENT_BLOCKS * block_bytes).clamp(RECENT_BYTES_MIN, RECENT_BYTES_MAX);
        Self { recent_blocks: recent_bytes / block_bytes, window_blocks: WINDOW_BYTES_MAX / block_bytes }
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

    pub fn blocks(self) -> usize {
        self.recent_blocks + self.window_blocks
    }
}

impl RecentBlocks {
    pub fn new(capacity: usize) -> Self {
        Self { blocks: BTreeMap::new(), droppable: VecDeque::new(), capacity }
    }

    pub fn get_mut(&mut self, block: Block) -> Option<&mut CachedBlock> {
        self.blocks.get_mut(&block)
    }

    pub fn insert(&mut self, block: Block, cached: CachedBlock) {
        if self.blocks.insert(block, cached).is_none() {
            self.release(block);
        }
    }

    /// The block stays until it is released.
    pub fn hold(&mut self, block: Block, bytes: Bytes) {
        self.blocks.insert(block, CachedBlock { bytes, compressed: None });
    }

    pub fn release(&mut self, block: Block) {
        self.droppable.push_back(block);
        if self.droppable.len() > self.capacity
            && let Some(oldest) = self.droppable.pop_front()
        {
            self.blocks.remove(&oldest);
        }
    }

    /// Drops all that are not held.
    pub fn clear(&mut self) {
        for block in self.droppable.drain(..) {
            self.blocks.remove(&block);
        }
    }
}
