//! The entries of a sealed content that a filter includes, as a content of their own.

use strew_protocol::{
    block::{Expected, Shape},
    listing::{Entry, Item, Listing},
    manifest::{Manifest, Piece, Seal},
    spec::Block,
    times::UnixNanos,
};

use crate::ingest::Filter;

pub struct Subset {
    /// It has the id and the size that a tree of only these entries would have.
    pub seal: Seal,
    /// Each pack that has any of the entries, narrowed to those.
    packs: Vec<Expected>,
    filter: Filter,
}

impl Subset {
    pub fn all(manifest: &Manifest) -> Self {
        let is_pack = |block: &Block| matches!(manifest.pieces()[*block as usize], Piece::Pack(_));
        Self {
            seal: manifest.seal().expect("only sealed content is copied"),
            packs: (0..manifest.blocks())
                .filter(is_pack)
                .filter_map(|block| manifest.expected(block))
                .collect(),
            filter: Filter::default(),
        }
    }

    /// A lone file stays whole.
    pub fn new(manifest: &Manifest, filter: &Filter) -> Self {
        let all = Self::all(manifest);
        if !filter.has_includes() || !manifest.spec().plan.is_tree() {
            return all;
        }
        let folders =
            filter.folders_on_the_way(all.entries().map(|(entry, _)| (&*entry.path, entry.is_folder())));
        let stays =
            |entry: &Entry| folders.contains(&entry.path) || filter.includes(&entry.path, entry.is_folder());
        let narrow = |pack: &Expected| {
            let picks = Vec::from_iter(pack.positions(stays));
            pack.narrow(&picks).filter(|_| !picks.is_empty())
        };
        let packs = Vec::from_iter(all.packs.iter().filter_map(narrow));
        let mut listing = Listing::default();
        let mut size = 0;
        for pack in &packs {
            for entry in pack.entries() {
                listing.add(entry).expect("a listing stays valid as long as it keeps the folders on the way");
                size += entry.packed_bytes() as u64;
                if let Item::Large { size: large, .. } = entry.item {
                    listing.end_file(manifest.large_id(pack.block).expect("a sealed manifest has all ids"));
                    size += large;
                }
            }
        }
        Self { seal: Seal { id: listing.id(), size, ..all.seal }, packs, filter: filter.clone() }
    }

    /// What the subset has of a block, if anything.
    pub fn expected(&self, manifest: &Manifest, block: Block) -> Option<Expected> {
        if let Ok(index) = self.packs.binary_search_by_key(&block, |pack| pack.block) {
            return Some(self.packs[index].clone());
        }
        let is_included = |part: &Expected| self.filter.includes(part.path(), false);
        manifest.expected(block).filter(|part| matches!(part.shape, Shape::Part { .. }) && is_included(part))
    }

    /// In order, each with its time if that is known.
    pub fn entries(&self) -> impl DoubleEndedIterator<Item = (&Entry, Option<UnixNanos>)> {
        self.packs.iter().flat_map(|pack| {
            pack.entries().iter().enumerate().map(|(position, entry)| (entry, pack.time(position)))
        })
    }
}
