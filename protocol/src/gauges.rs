//! What a peer tells the tracker so that an operator can see it.

use serde::{Deserialize, Serialize};

use crate::spec::Block;

/// How full each 64th of a content is on one node, from 0 to 255.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct BlockMap([[u8; 32]; 2]);

/// Rates are in bytes per second.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Vitals {
    pub upload_rate: u64,
    pub download_rate: u64,
    pub max_download: Option<u64>,
    pub stored_blocks: u64,
    pub stored_bytes: u64,
    /// Under the dest root.
    pub free_bytes: u64,
}

impl BlockMap {
    pub const CELLS: usize = 64;
    pub const FULL: Self = Self([[u8::MAX; 32]; 2]);

    pub fn new(blocks: u32, holds: impl Fn(Block) -> bool) -> Self {
        let mut map = Self::default();
        let edge = |cell: u64| (cell * u64::from(blocks) / Self::CELLS as u64) as Block;
        for (cell, fill) in (0..).zip(map.0.as_flattened_mut()) {
            // With few blocks, several cells show the same one.
            let span = edge(cell)..edge(cell + 1).max(edge(cell) + 1);
            *fill = (span.clone().filter(|&block| holds(block)).count() * 255 / span.len()) as u8;
        }
        map
    }

    pub fn cells(&self) -> &[u8] {
        self.0.as_flattened()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_cover_the_content_evenly() {
        assert_eq!(BlockMap::new(2, |block| block == 1).cells(), [[0; 32], [255; 32]].concat());
        assert_eq!(BlockMap::new(6400, |block| block < 150).cells()[..3], [255, 127, 0]);
        assert_eq!(BlockMap::new(1001, |_| true), BlockMap::FULL);
        assert_eq!(BlockMap::new(0, |_| false), BlockMap::default());
    }
}
