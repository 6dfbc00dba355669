//! Puts block hashes in order, and cuts them into the manifest's pages.

use std::collections::BTreeMap;

use strew_protocol::{
    hash::{BlockHash, Id},
    manifest::{Kind, Page, Seal},
    spec::Block,
};

use super::input::Hashed;

/// How many blocks the page after `blocks` should list. The first pages are short, because the
/// first blocks wait for them at every hop.
pub fn page_blocks(blocks: u32) -> u32 {
    blocks.clamp(16, 256)
}

#[derive(Default)]
pub struct Pager {
    early: BTreeMap<Block, Hashed>,
    /// In order, and in no page yet.
    pending: Vec<BlockHash>,
    paged: u32,
    size: Option<u64>,
}

impl Pager {
    pub fn add(&mut self, hashed: Hashed) {
        self.early.insert(hashed.block, hashed);
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// The next page, once it is full or the last. With `hurry`, whatever there is.
    /// `before` are the hashes of the earlier pages.
    pub fn cut(&mut self, before: &[BlockHash], kind: Kind, hurry: bool) -> Option<Page> {
        let full = page_blocks(self.paged) as usize;
        while self.pending.len() < full
            && let Some(next) = self.early.remove(&(self.paged + self.pending.len() as u32))
        {
            self.pending.extend(next.hash);
            self.size = next.end;
        }
        if self.size.is_none() && self.pending.len() < if hurry { 1 } else { full } {
            return None;
        }
        let hashes = std::mem::take(&mut self.pending);
        self.paged += hashes.len() as u32;
        let seal =
            self.size.take().map(|size| Seal { id: Id::of_file(&[before, &hashes].concat()), size, kind });
        Some(Page { hashes, seal })
    }
}
