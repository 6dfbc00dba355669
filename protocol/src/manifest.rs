//! The block hashes of one content. They arrive in signed pages while the blocks flow.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    Invalid, frame,
    hash::{BlockHash, Id},
    invalid,
    signing::{Signature, Signer},
    spec::{BLOCKS_MAX, Block, Spec},
};

/// Keeps a page at 32 KiB, so that it holds up nothing behind it on a slow link.
pub const PAGE_BLOCKS_MAX: usize = 1024;

pub struct Manifest {
    spec: Spec,
    pages: Vec<SignedPage>,
    hashes: Vec<BlockHash>,
    seal: Option<Seal>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Page {
    pub hashes: Vec<BlockHash>,
    /// Comes in the same page as the last block, whose length it gives.
    pub seal: Option<Seal>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SignedPage {
    pub page: Page,
    signature: Signature,
}

/// Ends a manifest.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Seal {
    pub id: Id,
    pub size: u64,
    pub kind: Kind,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    File { mode: u32 },
}

/// What one block must be. It is copied out, so that hashing holds no lock on the manifest.
#[derive(Debug, Clone, Copy)]
pub struct Expected {
    pub block: Block,
    pub offset: u64,
    pub len: usize,
    hash: BlockHash,
    plain: bool,
}

/// Bytes that match their hash.
#[derive(Clone)]
pub struct Verified {
    expected: Expected,
    bytes: Bytes,
}

impl Manifest {
    pub fn new(spec: Spec) -> Self {
        Self { spec, pages: Vec::new(), hashes: Vec::new(), seal: None }
    }

    /// The origin's way to add the next page.
    pub fn sign(&mut self, page: Page, signer: &Signer) -> Result<(), Invalid> {
        let signature = signer.sign(&self.signed_text(&page));
        self.push(SignedPage { page, signature })
    }

    /// A peer's way to add the next page. On an error the manifest stays as it was.
    pub fn accept(&mut self, signed: SignedPage) -> Result<(), Invalid> {
        if !self.spec.origin.verifies(&self.signed_text(&signed.page), &signed.signature) {
            invalid!("page {} of the manifest is not signed by the origin", self.pages.len());
        }
        self.push(signed)
    }

    /// Takes back pages that were accepted before. The seal vouches for them, and costs less to
    /// check than their signatures.
    pub fn restore(spec: Spec, pages: Vec<SignedPage>) -> Result<Self, Invalid> {
        let mut manifest = Self::new(spec);
        pages.into_iter().try_for_each(|page| manifest.push(page))?;
        if manifest.seal.is_none() {
            invalid!("the manifest has no seal");
        }
        Ok(manifest)
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    pub fn pages(&self) -> &[SignedPage] {
        &self.pages
    }

    pub fn hashes(&self) -> &[BlockHash] {
        &self.hashes
    }

    pub fn seal(&self) -> Option<Seal> {
        self.seal
    }

    /// `None` until the block's page has arrived.
    pub fn expected(&self, block: Block) -> Option<Expected> {
        let hash = *self.hashes.get(block as usize)?;
        let block_size = self.spec.plan.block_size;
        let offset = block_size.offset(block);
        let rest = self.seal.map_or(u64::MAX, |seal| seal.size - offset);
        let len = rest.min(block_size.bytes() as u64) as usize;
        let plain = self.seal.is_some() && self.hashes.len() == 1;
        Some(Expected { block, offset, len, hash, plain })
    }

    fn signed_text(&self, page: &Page) -> [u8; 32] {
        let place = (self.spec.broadcast, self.pages.len() as u64);
        blake3::derive_key("strew 1 manifest page", &frame::encode(&(place, page)))
    }

    fn push(&mut self, signed: SignedPage) -> Result<(), Invalid> {
        let Page { hashes, seal } = &signed.page;
        let before = self.hashes.len();
        if self.seal.is_some() {
            invalid!("a page follows the seal");
        }
        if hashes.len() > PAGE_BLOCKS_MAX || hashes.is_empty() && (before > 0 || seal.is_none()) {
            invalid!("a page lists {} blocks", hashes.len());
        }
        if before + hashes.len() > BLOCKS_MAX as usize {
            invalid!("content has at most {BLOCKS_MAX} blocks; use a larger --block-size");
        }
        self.hashes.extend(hashes);
        if let Some(seal) = seal
            && (self.spec.plan.block_size.count(seal.size) != self.hashes.len() as u64
                || Id::of_file(&self.hashes) != seal.id)
        {
            self.hashes.truncate(before);
            invalid!("the block hashes do not add up to id {}", seal.id);
        }
        self.seal = *seal;
        self.pages.push(signed);
        Ok(())
    }
}

impl Expected {
    pub fn verify(self, bytes: Bytes) -> Option<Verified> {
        let hash = || match self.plain {
            true => BlockHash::plain(&bytes),
            false => BlockHash::subtree(self.offset, &bytes),
        };
        (bytes.len() == self.len && hash() == self.hash).then(|| Verified { expected: self, bytes })
    }
}

impl Verified {
    pub fn block(&self) -> Block {
        self.expected.block
    }

    pub fn offset(&self) -> u64 {
        self.expected.offset
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::{BroadcastId, Plan, Strategy};

    const BLOCK: usize = 16 << 10;

    fn empty(broadcast: u64) -> Manifest {
        let plan = Plan::new(Strategy::Swarm, Some(0));
        let origin = Signer::from_seed(&[1; 32]).public();
        Manifest::new(Spec { broadcast: BroadcastId(broadcast), origin, plan })
    }

    /// A file of one block and a byte, in two pages.
    fn pages(data: &[u8], id: Id, seed: u8) -> Result<Vec<SignedPage>, Invalid> {
        let (mut manifest, signer) = (empty(7), Signer::from_seed(&[seed; 32]));
        let seal = Seal { id, size: data.len() as u64, kind: Kind::File { mode: 0o644 } };
        let first = vec![BlockHash::subtree(0, &data[..BLOCK])];
        let last = vec![BlockHash::subtree(BLOCK as u64, &data[BLOCK..])];
        manifest.sign(Page { hashes: first, seal: None }, &signer)?;
        manifest.sign(Page { hashes: last, seal: Some(seal) }, &signer)?;
        Ok(manifest.pages)
    }

    #[test]
    fn a_page_counts_only_from_its_origin_in_its_broadcast_at_its_position() {
        let data = vec![5; BLOCK + 1];
        let id = Id(blake3::hash(&data).into());
        let good = pages(&data, id, 1).unwrap();
        assert!(empty(8).accept(good[0].clone()).is_err());
        assert!(empty(7).accept(good[1].clone()).is_err());
        assert!(empty(7).accept(pages(&data, id, 2).unwrap().remove(0)).is_err());
        assert!(pages(&data, Id([0; 32]), 1).is_err());

        let mut manifest = empty(7);
        good.into_iter().for_each(|page| manifest.accept(page).unwrap());
        let last = manifest.expected(1).unwrap();
        assert!(last.verify(vec![5].into()).is_some());
        for wrong in [vec![], vec![6], vec![5; 4 * BLOCK]] {
            assert!(last.verify(wrong.into()).is_none());
        }
        assert!(manifest.expected(2).is_none());
    }
}
