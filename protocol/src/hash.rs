//! BLAKE3 values: block hashes, and the id that they add up to.

use std::{fmt, ops::RangeInclusive, str::FromStr};

use blake3::hazmat::{self, HasherExt, Mode};
use serde::{Deserialize, Serialize};

use crate::Invalid;

const SHORT_DIGITS: usize = 12;

/// Names content. For a file it is what `b3sum` prints.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Id(pub [u8; 32]);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BlockHash(pub [u8; 32]);

impl BlockHash {
    /// Hashes a block that holds whole files.
    pub fn plain(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }

    /// Hashes one block of a longer file as a BLAKE3 subtree. `bytes` must not be empty, and
    /// `offset` must be a multiple of the block size.
    pub fn subtree(offset: u64, bytes: &[u8]) -> Self {
        Self(blake3::Hasher::new().set_input_offset(offset).update(bytes).finalize_non_root())
    }
}

impl Id {
    /// The id of the file with these blocks. A single block is hashed plainly, more as subtrees.
    pub fn of_file(blocks: &[BlockHash]) -> Self {
        match blocks {
            [] => Self(blake3::hash(&[]).into()),
            [only] => Self(only.0),
            _ => {
                let (left, right) = halves(blocks);
                Self(hazmat::merge_subtrees_root(&left, &right, Mode::Hash).into())
            }
        }
    }

    /// The ids that start with these hex digits, if there are at least as many as in a short id.
    pub fn starting_with(digits: &str) -> Option<RangeInclusive<Self>> {
        let first = format!("{digits:0<64}").parse().ok()?;
        let last = format!("{digits:f<64}").parse().ok()?;
        (digits.len() >= SHORT_DIGITS).then_some(first..=last)
    }

    /// Enough digits to tell content apart by eye.
    pub fn short(&self) -> String {
        self.to_string()[..SHORT_DIGITS].to_owned()
    }
}

fn halves(blocks: &[BlockHash]) -> ([u8; 32], [u8; 32]) {
    let merge = |blocks: &[BlockHash]| match blocks {
        [only] => only.0,
        _ => {
            let (left, right) = halves(blocks);
            hazmat::merge_subtrees_non_root(&left, &right, Mode::Hash)
        }
    };
    let (left, right) = blocks.split_at(blocks.len().next_power_of_two() / 2);
    (merge(left), merge(right))
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&blake3::Hash::from(self.0).to_hex())
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.short())
    }
}

impl FromStr for Id {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let hash = blake3::Hash::from_hex(text);
        hash.map(|hash| Self(hash.into())).map_err(|_| Invalid("an id has 64 hex digits".into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn block_hashes_add_up_to_the_plain_blake3_hash() {
        const BLOCK: usize = 2048;
        let mut data = vec![0; 34 * BLOCK];
        blake3::Hasher::new().finalize_xof().fill(&mut data);
        for size in (0..33).flat_map(|n| [n * BLOCK, n * BLOCK + 1, n * BLOCK + 1025]) {
            let hash = |(index, block)| match size <= BLOCK {
                true => BlockHash::plain(block),
                false => BlockHash::subtree((index * BLOCK) as u64, block),
            };
            let blocks: Vec<_> = data[..size].chunks(BLOCK).enumerate().map(hash).collect();
            let expected = blake3::hash(&data[..size]).to_string();
            assert_eq!(Id::of_file(&blocks).to_string(), expected, "{size} bytes");
        }
    }
}
