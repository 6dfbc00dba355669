//! Puts hashed blocks in order, and cuts them into the manifest's pages.

use std::collections::BTreeMap;

use strew_protocol::{
    manifest::{PAGE_BYTES_MAX, Piece},
    spec::Block,
};

use super::reader::Hashed;

/// How many blocks the page after `blocks` should list. The first pages are short, because the
/// first blocks wait for them at every hop.
pub fn page_blocks(blocks: u32) -> u32 {
    blocks.clamp(16, 256)
}

#[derive(Default)]
pub struct Pager {
    early: BTreeMap<Block, Hashed>,
    /// In order, and in no page yet.
    pending: Vec<Piece>,
    listed_bytes: usize,
    paged: u32,
    size: Option<u64>,
    /// Of the blocks that are in order.
    pub bytes: u64,
}

impl Pager {
    pub fn add(&mut self, hashed: Hashed) {
        self.early.insert(hashed.block, hashed);
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// The next page, once it is full or the last. With `hurry`, whatever there is. The last comes
    /// with the content's size.
    pub fn cut(&mut self, hurry: bool) -> Option<(Vec<Piece>, Option<u64>)> {
        let mut is_full = false;
        while !is_full && let Some(next) = self.early.first_entry() {
            let listed_bytes = self.listed_bytes + next.get().piece.as_ref().map_or(0, Piece::listed_bytes);
            if *next.key() != self.paged + self.pending.len() as u32 {
                break;
            }
            is_full = listed_bytes > PAGE_BYTES_MAX;
            if !is_full {
                let Hashed { piece, end, bytes, .. } = next.remove();
                self.pending.extend(piece);
                (self.size, self.listed_bytes, self.bytes) = (end, listed_bytes, self.bytes + bytes as u64);
                is_full = self.pending.len() >= page_blocks(self.paged) as usize;
            }
        }
        (self.size.is_some() || is_full || hurry && self.has_pending()).then(|| {
            (self.paged, self.listed_bytes) = (self.paged + self.pending.len() as u32, 0);
            (std::mem::take(&mut self.pending), self.size.take())
        })
    }
}
