//! The blocks that a leecher does not ask for yet: those that repeat an earlier one, and those that nobody has selected.

use std::collections::BTreeMap;

use strew_protocol::spec::Block;

use crate::transfer::BlockSet;

/// What looking for a block on this node has shown, if it is neither at hand nor to be fetched.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Deferral {
    /// Much of it will come with this block.
    Repeats(Block),
    /// The selection of this generation has none of its missing bytes.
    Unselected(u64),
}

#[derive(Default)]
pub struct Deferred {
    /// By the block that they wait for.
    repeats: BTreeMap<Block, Vec<Block>>,
    unselected: BlockSet,
    generation: u64,
    /// The last generation that has been found to be all here.
    finished: Option<u64>,
}

impl Deferred {
    /// Returns false if the reason has passed already, and the block must be looked for again.
    pub fn add(&mut self, block: Block, deferral: Deferral, held: &BlockSet) -> bool {
        match deferral {
            Deferral::Repeats(first) if !held.contains(first) => {
                self.repeats.entry(first).or_default().push(block)
            }
            Deferral::Unselected(generation) if generation == self.generation && !held.contains(block) => {
                self.unselected.insert(block);
            }
            _ => return false,
        }
        true
    }

    /// Gives the blocks that have waited for this one.
    pub fn handle_gain(&mut self, block: Block) -> Vec<Block> {
        self.unselected.remove(block);
        self.repeats.remove(&block).unwrap_or_default()
    }

    /// Gives all blocks, since each must be looked for again.
    pub fn handle_selection(&mut self, generation: u64) -> Vec<Block> {
        self.generation = generation;
        let repeats = std::mem::take(&mut self.repeats).into_values().flatten();
        std::mem::take(&mut self.unselected).iter().chain(repeats).collect()
    }

    /// Whether only unselected blocks are `missing`, and [`Self::finish`] has yet to be called for this generation.
    pub fn is_newly_finished(&self, missing: u32) -> bool {
        missing > 0 && missing == self.unselected.len() && self.finished != Some(self.generation)
    }

    pub fn finish(&mut self) -> u64 {
        *self.finished.insert(self.generation)
    }
}
