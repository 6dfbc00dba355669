//! Differences and outlines that have been made or received. They are passed on as they are, and are so small that
//! they can stay long after their blocks have left memory.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use strew_protocol::{link::BaseMark, spec::Block};

/// What an entry takes beside its bytes.
const OVERHEAD_BYTES: usize = 128;

/// A block, and the base of its difference. Its outline has none.
type Key = (Block, Option<BaseMark>);

pub struct RecentDeltas {
    deltas: BTreeMap<Key, Bytes>,
    /// Oldest first.
    keys: VecDeque<Key>,
    bytes: usize,
    bytes_max: usize,
}

impl RecentDeltas {
    pub fn new(bytes_max: usize) -> Self {
        Self { deltas: BTreeMap::new(), keys: VecDeque::new(), bytes: 0, bytes_max }
    }

    pub fn get(&self, block: Block, base: Option<BaseMark>) -> Option<Bytes> {
        self.deltas.get(&(block, base)).cloned()
    }

    pub fn insert(&mut self, block: Block, base: Option<BaseMark>, delta: Bytes) {
        if self.deltas.contains_key(&(block, base)) {
            return;
        }
        self.bytes += delta.len() + OVERHEAD_BYTES;
        self.deltas.insert((block, base), delta);
        self.keys.push_back((block, base));
        while self.bytes > self.bytes_max {
            let oldest = self.keys.pop_front().expect("only entries take bytes");
            self.bytes -= self.deltas.remove(&oldest).expect("each key has an entry").len() + OVERHEAD_BYTES;
        }
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.bytes_max);
    }
}
