//! Puts hashed blocks in order, and signs them as the manifest's pages.

use std::collections::BTreeMap;

use strew_protocol::{
    Invalid,
    manifest::{Kind, Manifest, PAGE_BYTES_MAX, Piece},
    signing::Signer,
    spec::Block,
    times::UnixNanos,
};

use super::Hashed;

/// How many blocks the page after `blocks` should list. The first pages are short, because the
/// first blocks wait for them at every hop.
pub fn page_blocks(blocks: u32) -> u32 {
    blocks.clamp(16, 256)
}

pub struct Pager {
    kind: Kind,
    early: BTreeMap<Block, Hashed>,
    /// In order, and in no page yet.
    pending: Vec<Piece>,
    pending_times: Vec<UnixNanos>,
    listed_bytes: usize,
    /// The content's size, once its last block is pending.
    size: Option<u64>,
    /// Of the blocks that are in order.
    pub bytes: u64,
    /// A page is full with this many, if not before.
    pub blocks_max: u32,
}

impl Pager {
    pub fn new(kind: Kind) -> Self {
        Self {
            kind,
            early: BTreeMap::new(),
            pending: Vec::new(),
            pending_times: Vec::new(),
            listed_bytes: 0,
            size: None,
            bytes: 0,
            blocks_max: u32::MAX,
        }
    }

    pub fn add(&mut self, hashed: Hashed) {
        self.early.insert(hashed.block, hashed);
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Adds the next page once it is full or the last, and with `hurry` whatever there is. Returns whether it has.
    pub fn sign_page(
        &mut self,
        manifest: &mut Manifest,
        signer: &Signer,
        hurry: bool,
    ) -> Result<bool, Invalid> {
        let is_full = self.fill(manifest.blocks());
        if !(is_full || self.size.is_some() || hurry && self.has_pending()) {
            return Ok(false);
        }
        self.listed_bytes = 0;
        let end = self.size.take().map(|size| (size, self.kind));
        manifest.sign(std::mem::take(&mut self.pending), end, signer)?;
        if manifest.spec().plan.is_tree() {
            manifest.sign_times(&std::mem::take(&mut self.pending_times), signer);
        }
        Ok(true)
    }

    /// Returns whether the page that follows `paged` blocks is full.
    fn fill(&mut self, paged: u32) -> bool {
        while let Some(next) = self.early.first_entry()
            && *next.key() == paged + self.pending.len() as u32
        {
            let listed_bytes = self.listed_bytes + next.get().piece.as_ref().map_or(0, Piece::listed_bytes);
            if listed_bytes > PAGE_BYTES_MAX {
                return true;
            }
            let hashed = next.remove();
            self.pending.extend(hashed.piece);
            self.pending_times.extend(hashed.times);
            self.size = hashed.end;
            self.listed_bytes = listed_bytes;
            self.bytes += hashed.bytes as u64;
            if self.pending.len() >= page_blocks(paged).min(self.blocks_max) as usize {
                return true;
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use strew_protocol::{
        hash::BlockHash,
        spec::{BroadcastId, Plan, Spec, Strategy},
    };

    use super::*;
    use crate::ingest::Spool;

    #[test]
    fn no_block_waits_for_the_timer_while_the_spool_keeps_up() {
        let signer = Signer::from_seed(&[1; 32]);
        let plan = Plan::new(Strategy::Swarm, Some(1 << 40));
        let mut manifest = Manifest::new(Spec { broadcast: BroadcastId(1), origin: signer.public(), plan });
        let mut spool = Spool::new(Spool::blocks(plan.block_size));
        let mut pager = Pager::new(Kind::File { mode: 0 });
        let mut read = 0;
        for released in 0..1000 {
            while spool.reserve() {
                let piece = Some(Piece::Part(BlockHash::plain(b"")));
                pager.add(Hashed {
                    block: read,
                    piece,
                    end: None,
                    bytes: plan.block_size.bytes(),
                    times: Vec::new(),
                });
                read += 1;
            }
            pager.blocks_max = spool.page_blocks_max();
            while pager.sign_page(&mut manifest, &signer, false).unwrap() {}
            assert!(manifest.blocks() >= released + spool.capacity() / 2, "after {released}");
            spool.release();
        }
    }
}
