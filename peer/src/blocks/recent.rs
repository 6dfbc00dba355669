//! Most requests are for a block that has just arrived. From memory it needs no read and no hash.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use strew_protocol::spec::Block;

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

impl RecentBlocks {
    pub fn new(capacity: usize) -> Self {
        Self { blocks: BTreeMap::new(), droppable: VecDeque::new(), capacity }
    }

    pub fn widen(&mut self, capacity: usize) {
        self.capacity = self.capacity.max(capacity);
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
