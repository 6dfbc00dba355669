//! Sets of blocks.

use strew_protocol::{link::Run, spec::Block};

use super::{Span, span};

/// A bitmap that grows as needed.
#[derive(Debug, Clone, Default)]
pub struct BlockSet {
    words: Vec<u64>,
    len: u32,
}

impl BlockSet {
    pub fn len(&self) -> u32 {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn contains(&self, block: Block) -> bool {
        self.word(block as usize / 64) >> (block % 64) & 1 == 1
    }

    /// Returns whether the block is new.
    pub fn insert(&mut self, block: Block) -> bool {
        let (index, is_new) = (block as usize / 64, !self.contains(block));
        if index >= self.words.len() {
            self.words.resize(index + 1, 0);
        }
        self.words[index] |= 1 << (block % 64);
        self.len += u32::from(is_new);
        is_new
    }

    /// Returns whether the block was there.
    pub fn remove(&mut self, block: Block) -> bool {
        let was_there = self.contains(block);
        if was_there {
            self.words[block as usize / 64] &= !(1 << (block % 64));
            self.len -= 1;
        }
        was_there
    }

    pub fn iter(&self) -> impl Iterator<Item = Block> {
        (0..self.words.len()).flat_map(|index| bits(index, self.words[index]))
    }

    pub fn first_missing(&self) -> Block {
        let index = self.words.iter().take_while(|&&word| word == u64::MAX).count();
        index as u32 * 64 + self.word(index).trailing_ones()
    }

    /// The blocks from `first` on that `other` lacks, in order.
    pub fn without<'a>(&'a self, other: &'a Self, first: Block) -> impl Iterator<Item = Block> {
        let indices = first as usize / 64..self.words.len();
        indices.flat_map(|index| bits(index, self.words[index] & !other.word(index)))
    }

    /// How many blocks [`Self::without`] gives.
    pub fn count_without(&self, other: &Self, first: Block) -> u32 {
        let indices = first as usize / 64..self.words.len();
        indices.map(|index| (self.words[index] & !other.word(index)).count_ones()).sum()
    }

    pub(super) fn busy_memory(&self) -> Span {
        span(&self.words[self.words.len().saturating_sub(2)..])
    }

    fn word(&self, index: usize) -> u64 {
        self.words.get(index).copied().unwrap_or(0)
    }
}

fn bits(index: usize, mut word: u64) -> impl Iterator<Item = Block> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros())?;
        word &= word - 1;
        Some(index as u32 * 64 + bit)
    })
}

pub fn runs(blocks: impl Iterator<Item = Block>) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for block in blocks {
        match runs.last_mut() {
            Some(run) if run.first + run.count == block => run.count += 1,
            _ => runs.push(Run { first: block, count: 1 }),
        }
    }
    runs
}

/// A small count for each block.
#[derive(Debug, Default)]
pub struct Counts(Vec<u8>);

impl Counts {
    pub(super) fn busy_memory(&self) -> Span {
        span(&self.0[self.0.len().saturating_sub(64)..])
    }

    pub fn get(&self, block: Block) -> u8 {
        self.0.get(block as usize).copied().unwrap_or(0)
    }

    pub fn add(&mut self, block: Block, change: i8) {
        if block as usize >= self.0.len() {
            self.0.resize(block as usize + 1, 0);
        }
        self.0[block as usize] = self.0[block as usize].saturating_add_signed(change);
    }
}
