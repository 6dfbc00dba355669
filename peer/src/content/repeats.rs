//! Files that one tree has twice. The first crosses the network, and the others are copied from it.

use std::collections::HashMap;

use strew_protocol::{
    block::{Expected, Shape},
    hash::Id,
    listing::{Entry, Item},
    spec::Block,
};

/// The small files, and the blocks of large ones, that are remembered. Each table then takes 9 MB.
const FIRSTS_MAX: usize = 450_000;

/// The first block with each hash. Only the hashes' starts are kept, since what is copied is verified anyway.
#[derive(Default)]
pub struct Firsts {
    of_files: HashMap<u64, Block>,
    of_parts: HashMap<u64, Block>,
}

impl Firsts {
    /// Takes note of a block, and gives the earlier ones that have some of its bytes, each with how many.
    pub fn add(&mut self, expected: &Expected, is_needed: impl Fn(&Entry) -> bool) -> Vec<(Block, usize)> {
        let block = expected.block;
        let earlier = |firsts: &mut HashMap<u64, Block>, hash: &[u8; 32]| match firsts.get(&start(hash)) {
            Some(&first) => (first < block).then_some(first),
            None if firsts.len() < FIRSTS_MAX => firsts.insert(start(hash), block),
            None => None,
        };
        match &expected.shape {
            Shape::Part { hash, .. } => {
                Vec::from_iter(earlier(&mut self.of_parts, &hash.0).map(|first| (first, expected.len)))
            }
            Shape::Pack(entries) => {
                let repeat = |entry: &Entry| match entry.item {
                    Item::Small { id, size: size @ 1.., .. } => {
                        Some((earlier(&mut self.of_files, &id.0)?, size as usize))
                    }
                    _ => None,
                };
                entries.iter().filter(|entry| is_needed(entry)).filter_map(repeat).collect()
            }
        }
    }

    pub fn of_file(&self, id: Id) -> Option<Block> {
        self.of_files.get(&start(&id.0)).copied()
    }

    pub fn of_part(&self, expected: &Expected) -> Option<Block> {
        let Shape::Part { hash, .. } = &expected.shape else { return None };
        self.of_parts.get(&start(&hash.0)).copied()
    }
}

fn start(hash: &[u8; 32]) -> u64 {
    u64::from_le_bytes(*hash.first_chunk().expect("32 bytes hold 8"))
}
