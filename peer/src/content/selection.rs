//! The files of a tree that programs want, when nobody wants all of it.

use std::{collections::BTreeMap, sync::Arc};

use strew_protocol::{
    block::{Expected, Shape},
    listing::Entry,
    lock,
    spec::Block,
};

use super::{Content, Picks};
use crate::ingest::Filter;

/// The default is the whole content.
#[derive(Debug, Clone, Default)]
pub struct Selection {
    /// It rises with each change.
    pub generation: u64,
    /// What any of them includes is wanted.
    pub filters: Option<Arc<[Arc<Filter>]>>,
}

#[derive(Default)]
pub(super) struct Selected {
    pub selection: Selection,
    /// The packs that are being fetched in part, with the wanted entries.
    pub picks: BTreeMap<Block, Picks>,
}

impl Content {
    pub(super) fn selection(&self) -> Selection {
        lock(&self.selected).selection.clone()
    }

    /// Whether the block has any selected bytes that are not here. If so, requests for it will keep to those.
    pub(super) fn select(&self, selection: &Selection, expected: &Expected) -> bool {
        let Some(filters) = &selection.filters else {
            lock(&self.selected).picks.remove(&expected.block);
            return true;
        };
        let is_selected = |path: &[u8]| filters.iter().any(|filter| filter.includes(path, false));
        if let Shape::Part { .. } = expected.shape {
            return is_selected(expected.path());
        }
        let is_wanted = |entry: &Entry| entry.packed_bytes() == 0 || is_selected(&entry.path);
        let mut picks = Vec::from_iter(expected.positions(is_wanted));
        if let Some(gaps) = self.gaps(expected.block) {
            picks.retain(|position| gaps.binary_search(position).is_ok());
        }
        let has_bytes =
            picks.iter().any(|&position| expected.entries()[usize::from(position)].packed_bytes() > 0);
        if has_bytes {
            lock(&self.selected).picks.insert(expected.block, picks);
        }
        has_bytes
    }

    /// The entries of a pack to ask for, unless that is all of them.
    pub(super) fn wanted_files(&self, pack: Block) -> Option<Picks> {
        let selected = lock(&self.selected).picks.get(&pack).cloned();
        selected.or_else(|| self.gaps(pack))
    }
}
