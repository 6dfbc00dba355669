//! The listing and the block hashes of one content. They arrive in signed pages while blocks flow.

use std::{ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    Invalid,
    block::{Expected, Shape},
    frame,
    hash::{BlockHash, Id},
    invalid,
    listing::{Entry, Item, Listing},
    signing::{PublicKey, Signature, Signer},
    spec::{BLOCKS_MAX, Block, Spec},
    times::Times,
};

/// A page must fit a link's frame, and should hold up nothing behind it on a slow link.
pub const PAGE_BYTES_MAX: usize = 60 << 10;

/// The origin of an [object](crate::object), whose pages have checksums for signatures. Nobody can prove to hold this key.
pub const NO_ORIGIN: PublicKey = PublicKey([0xff; 32]);

pub struct Manifest {
    spec: Spec,
    pieces: Vec<Piece>,
    /// For each page, the number of blocks up to its end.
    pages: Vec<(u32, Signature)>,
    seal: Option<Seal>,
    listing: Listing,
    /// The packs that end with a large file, each with that file's id once it is known.
    owners: Vec<(Block, Option<Id>)>,
    /// The blocks that the last large file still lacks.
    parts_due: u64,
    /// The sizes of the files listed so far.
    listed_size: u64,
    is_refused: bool,
    pub(crate) times: Times,
}

/// Describes one block.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Piece {
    /// A part of the lone file, or of the large file that ends the last pack.
    Part(BlockHash),
    /// A tree's next entries. The block holds the small files among them, and may be empty.
    Pack(Arc<[Entry]>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SignedPage {
    pieces: Vec<Piece>,
    /// Comes in the same page as the last block, whose length it may give.
    seal: Option<Seal>,
    signature: Signature,
}

/// Ends a manifest.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Seal {
    pub id: Id,
    pub size: u64,
    pub kind: Kind,
}

/// The id covers no mode of the content itself.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    File { mode: u32 },
    Tree { mode: u32 },
}

#[derive(Debug)]
pub enum PageError {
    /// The source is at fault. The manifest stays as it was.
    Forged,
    /// The origin is at fault. The manifest takes no more pages.
    Refused(Invalid),
}

impl Kind {
    /// Without setuid, setgid or the sticky bit, whatever the origin has said.
    pub fn mode(self) -> u32 {
        let (Self::File { mode } | Self::Tree { mode }) = self;
        mode & 0o777
    }
}

impl Piece {
    /// At least its size in a page.
    pub fn listed_bytes(&self) -> usize {
        match self {
            Self::Part(_) => 33,
            Self::Pack(entries) => 4 + entries.iter().map(Entry::listed_bytes).sum::<usize>(),
        }
    }
}

impl Manifest {
    pub fn new(spec: Spec) -> Self {
        let (pieces, pages, listing, owners) = Default::default();
        Self {
            spec,
            pieces,
            pages,
            seal: None,
            listing,
            owners,
            parts_due: 0,
            listed_size: 0,
            is_refused: false,
            times: Times::default(),
        }
    }

    /// The origin's way to add the next page. The last comes with the content's size and kind.
    pub fn sign(
        &mut self,
        pieces: Vec<Piece>,
        end: Option<(u64, Kind)>,
        signer: &Signer,
    ) -> Result<(), Invalid> {
        self.seal = self.extend(&pieces, end)?;
        let signature = signer.sign(&self.signed_text(&pieces, self.seal));
        self.pages.push((self.blocks(), signature));
        Ok(())
    }

    /// As [`Self::sign`], for the next block of content that has [`NO_ORIGIN`].
    pub fn add_unsigned(&mut self, piece: Piece, end: Option<(u64, Kind)>) -> Result<(), Invalid> {
        let pieces = [piece];
        self.seal = self.extend(&pieces, end)?;
        let checksum = Signature::checksum(self.signed_text(&pieces, self.seal));
        self.pages.push((self.blocks(), checksum));
        Ok(())
    }

    /// A peer's way to add the next page.
    pub fn accept(&mut self, page: SignedPage) -> Result<(), PageError> {
        let text = self.signed_text(&page.pieces, page.seal);
        let is_genuine = match self.spec.origin {
            NO_ORIGIN => page.pieces.len() == 1 && page.signature == Signature::checksum(text),
            origin => origin.verifies(&text, &page.signature),
        };
        if !is_genuine {
            return Err(PageError::Forged);
        }
        self.restore(page).map_err(PageError::Refused)
    }

    /// Adds a page without a look at its signature, so that a fuzzer gets past that.
    pub fn restore(&mut self, SignedPage { pieces, seal, signature }: SignedPage) -> Result<(), Invalid> {
        if self.extend(&pieces, seal.map(|seal| (seal.size, seal.kind)))? != seal {
            self.is_refused = true;
            invalid!("the manifest does not add up to its id");
        }
        self.seal = seal;
        self.pages.push((self.blocks(), signature));
        Ok(())
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    pub fn blocks(&self) -> u32 {
        self.pieces.len() as u32
    }

    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    pub fn seal(&self) -> Option<Seal> {
        self.seal
    }

    pub fn page_ends(&self) -> impl ExactSizeIterator<Item = u32> {
        self.pages.iter().map(|&(end, _)| end)
    }

    pub fn page(&self, index: u32) -> Option<SignedPage> {
        let Range { start, end } = self.page_blocks(index)?;
        let signature = self.pages[index as usize].1;
        let seal = self.seal.filter(|_| index as usize + 1 == self.pages.len());
        Some(SignedPage { pieces: self.pieces[start as usize..end as usize].to_vec(), seal, signature })
    }

    pub(crate) fn page_blocks(&self, index: u32) -> Option<Range<Block>> {
        let end = self.pages.get(index as usize)?.0;
        Some(index.checked_sub(1).map_or(0, |before| self.pages[before as usize].0)..end)
    }

    /// A tree's entries, in order.
    pub fn packs(&self) -> impl Iterator<Item = &Arc<[Entry]>> {
        self.pieces
            .iter()
            .filter_map(|piece| if let Piece::Pack(entries) = piece { Some(entries) } else { None })
    }

    /// The id of the large file that ends this pack, once all of its blocks are listed.
    pub fn large_id(&self, pack: Block) -> Option<Id> {
        self.owners[self.owners.binary_search_by_key(&pack, |&(block, _)| block).ok()?].1
    }

    /// `None` until the block's page has arrived.
    pub fn expected(&self, block: Block) -> Option<Expected> {
        let hash = match self.pieces.get(block as usize)? {
            Piece::Pack(entries) => {
                return Some(Expected::pack(block, entries.clone(), self.pack_times(block).cloned()));
            }
            Piece::Part(hash) => *hash,
        };
        let pack = self.owners[..self.owners.partition_point(|&(pack, _)| pack < block)].last();
        let (owner, first, size) = match pack.map(|&(pack, _)| (pack, &self.pieces[pack as usize])) {
            Some((pack, Piece::Pack(entries))) => {
                let Item::Large { size, .. } = entries.last()?.item else { return None };
                (Some(entries.clone()), pack + 1, size)
            }
            _ => (None, 0, self.seal.map_or(u64::MAX, |seal| seal.size)),
        };
        let block_size = self.spec.plan.block_size;
        let (offset, block_bytes) = (block_size.offset(block - first), block_size.bytes() as u64);
        let shape = Shape::Part { owner, offset, hash, is_whole_file: size <= block_bytes };
        Some(Expected { block, len: (size - offset).min(block_bytes) as usize, shape, times: None })
    }

    fn signed_text(&self, pieces: &[Piece], seal: Option<Seal>) -> [u8; 32] {
        let place = (self.spec.broadcast, self.pages.len() as u64);
        blake3::derive_key("strew 1 manifest page", &frame::encode(&(place, pieces, seal)))
    }

    /// Returns the seal that the manifest must have, if it ends here.
    fn extend(&mut self, pieces: &[Piece], end: Option<(u64, Kind)>) -> Result<Option<Seal>, Invalid> {
        if self.seal.is_some() || std::mem::replace(&mut self.is_refused, true) {
            invalid!("a page follows the manifest's end");
        }
        if pieces.is_empty() && (!self.pieces.is_empty() || end.is_none()) {
            invalid!("a page lists no block");
        }
        if self.pieces.len() + pieces.len() > BLOCKS_MAX as usize {
            invalid!("content has at most {BLOCKS_MAX} blocks; use a larger --block-size");
        }
        pieces.iter().try_for_each(|piece| self.push(piece))?;
        let seal =
            end.map(|(size, kind)| self.id(size, kind).map(|id| Seal { id, size, kind })).transpose()?;
        self.is_refused = false;
        Ok(seal)
    }

    /// A piece becomes visible only once it has passed every check.
    fn push(&mut self, piece: &Piece) -> Result<(), Invalid> {
        match (piece, self.spec.plan.is_tree(), self.parts_due) {
            (Piece::Part(_), false, _) => {}
            (Piece::Part(_), true, 1..) => self.parts_due -= 1,
            (Piece::Pack(entries), true, 0) => self.list(entries)?,
            _ => invalid!("block {} does not fit the listing", self.pieces.len()),
        }
        self.pieces.push(piece.clone());
        if let (Some((pack, id @ None)), 0) = (self.owners.last_mut(), self.parts_due) {
            self.listing.end_file(*id.insert(file_id(&self.pieces[*pack as usize + 1..])));
        }
        Ok(())
    }

    fn list(&mut self, entries: &[Entry]) -> Result<(), Invalid> {
        let block_size = self.spec.plan.block_size;
        let packed_bytes: usize = entries.iter().map(Entry::packed_bytes).sum();
        if entries.is_empty() || entries.len() > u16::MAX.into() || packed_bytes > block_size.bytes() {
            invalid!("block {} lists {} entries with {packed_bytes} bytes", self.pieces.len(), entries.len());
        }
        self.listed_size += packed_bytes as u64;
        for (index, entry) in entries.iter().enumerate() {
            self.listing.add(entry)?;
            if let Item::Large { size, .. } = entry.item {
                if index + 1 < entries.len() || !(2..=BLOCKS_MAX.into()).contains(&block_size.count(size)) {
                    invalid!("the blocks of {:?} do not fit the listing", entry.path());
                }
                (self.parts_due, self.listed_size) = (block_size.count(size), self.listed_size + size);
                self.owners.push((self.blocks(), None));
            }
        }
        Ok(())
    }

    fn id(&self, size: u64, kind: Kind) -> Result<Id, Invalid> {
        match (kind, self.spec.plan.is_tree()) {
            (Kind::File { .. }, false) if self.spec.plan.block_size.count(size) == self.blocks().into() => {
                Ok(file_id(&self.pieces))
            }
            (Kind::Tree { .. }, true) if self.parts_due == 0 && size == self.listed_size => {
                Ok(self.listing.id())
            }
            _ => invalid!("the manifest does not add up to its size"),
        }
    }
}

fn file_id(parts: &[Piece]) -> Id {
    let hash = |piece: &Piece| if let Piece::Part(hash) = piece { Some(*hash) } else { None };
    Id::of_file(&parts.iter().filter_map(hash).collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::{BroadcastId, Plan, Strategy};

    const BLOCK: usize = 16 << 10;
    static DATA: [u8; BLOCK + 1] = [5; BLOCK + 1];

    fn empty(broadcast: u64, entries: Option<u64>) -> Manifest {
        let plan = Plan { entries, ..Plan::new(Strategy::Swarm, Some(0)) };
        Manifest::new(Spec {
            broadcast: BroadcastId(broadcast),
            origin: Signer::from_seed(&[1; 32]).public(),
            plan,
        })
    }

    fn parts() -> [Piece; 2] {
        [0, BLOCK].map(|at| Piece::Part(BlockHash::subtree(at as u64, &DATA[at..DATA.len().min(at + BLOCK)])))
    }

    fn pages(seed: u8) -> [SignedPage; 2] {
        let (mut manifest, signer, [first, last]) = (empty(7, None), Signer::from_seed(&[seed; 32]), parts());
        manifest.sign(vec![first], None, &signer).unwrap();
        manifest.sign(vec![last], Some((DATA.len() as u64, Kind::File { mode: 0o644 })), &signer).unwrap();
        [0, 1].map(|index| manifest.page(index).unwrap())
    }

    /// What an origin that checks nothing could send.
    fn signed(manifest: &Manifest, pieces: Vec<Piece>, seal: Option<Seal>) -> SignedPage {
        let signature = Signer::from_seed(&[1; 32]).sign(&manifest.signed_text(&pieces, seal));
        SignedPage { pieces, seal, signature }
    }

    fn pack(entries: &[(&str, Item)]) -> Piece {
        Piece::Pack(
            entries
                .iter()
                .map(|(path, item)| Entry { path: path.as_bytes().into(), item: item.clone() })
                .collect(),
        )
    }

    #[test]
    fn a_page_counts_only_from_its_origin_in_its_broadcast_at_its_position() {
        let ([first, last], [foreign, _]) = (pages(1), pages(2));
        for (broadcast, page) in [(8, &first), (7, &last), (7, &foreign)] {
            assert!(matches!(empty(broadcast, None).accept(page.clone()), Err(PageError::Forged)));
        }
        let mut manifest = empty(7, None);
        [first, last].into_iter().for_each(|page| manifest.accept(page).unwrap());
        assert_eq!(manifest.seal().unwrap().id.0, *blake3::hash(&DATA).as_bytes());
        let verify = |bytes: Vec<u8>| manifest.expected(1).unwrap().verify(bytes.into()).is_some();
        assert!(verify(vec![5]) && !verify(vec![]) && !verify(vec![6]) && !verify(vec![5; 4 * BLOCK]));
        assert!(manifest.expected(2).is_none());
    }

    #[test]
    fn a_manifest_that_breaks_a_rule_is_refused_for_good_although_it_is_signed() {
        let large = Item::Large { mode: 0, size: DATA.len() as u64 };
        let small = |size| Item::Small { mode: 0, size, id: Id([0; 32]) };
        let ([first, last], kind) = (parts(), Kind::Tree { mode: 0 });
        let seal = |size| Some(Seal { id: Id([0; 32]), size, kind });
        let cases = [
            (vec![pack(&[("../x", small(1))])], None),
            (vec![pack(&[("a", small(BLOCK as u32)), ("b", small(1))])], None),
            (vec![pack(&[("a", large.clone()), ("b", small(1))])], None),
            (vec![pack(&[("a", Item::Large { mode: 0, size: u64::MAX })])], None),
            (vec![pack(&[("a", large.clone())]), first.clone(), pack(&[("b", small(1))])], None),
            (vec![pack(&[("a", large.clone())]), first.clone()], seal(DATA.len() as u64)),
            (vec![pack(&[("a", large)]), first.clone(), last], seal(DATA.len() as u64)),
            (vec![pack(&[])], None),
            (vec![first], None),
        ];
        for (pieces, seal) in cases {
            let mut manifest = empty(7, Some(1));
            let page = signed(&manifest, pieces.clone(), seal);
            assert!(matches!(manifest.accept(page), Err(PageError::Refused(_))), "{pieces:?}");
            let paths = manifest.packs().flat_map(|entries| entries.iter().map(|entry| &*entry.path));
            assert!(paths.into_iter().all(|path| path == b"a"), "{pieces:?}");
            let page = signed(&manifest, vec![pack(&[("z", small(1))])], None);
            assert!(manifest.accept(page).is_err() && manifest.seal().is_none(), "{pieces:?}");
        }
    }
}
