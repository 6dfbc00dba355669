//! In what form a leecher asks for a block. The transfer has chosen the block and the source, and knows nothing of this.

use std::{collections::HashSet, ops::Range, sync::Arc};

use strew_protocol::{
    block::{Expected, Shape},
    link::BaseMark,
    listing::Item,
    lock,
    spec::Block,
};

use super::{Content, Picks, bases::BaseFile};
use crate::blocks::encoding::outline::Match;

/// A delta could save too little of a shorter block.
pub(super) const DELTA_BYTES_MIN: usize = 4 << 10;
/// Repeats are left out of a request, or waited for, once they are one in this many of a block's bytes.
pub(super) const REPEATS_PART_MIN: usize = 8;

/// What the source hears.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Form {
    #[default]
    Whole,
    /// Only these entries of a pack.
    Files(Picks),
    /// The whole block, a difference from one of these bases, or perhaps its outline.
    Delta { bases: Vec<BaseMark>, takes_outline: bool },
    /// Only these bytes.
    Ranges(Vec<Range<u32>>),
}

/// A form, with what the leecher must remember to use the answer.
#[derive(Clone, Default)]
pub struct Request {
    pub form: Form,
    pub(super) rest: Rest,
}

/// Where the bytes are that a form leaves out.
#[derive(Clone, Default)]
pub(super) enum Rest {
    #[default]
    Nothing,
    /// The answer has each of these entries' files, but equal ones only once.
    Repeats(Picks),
    InBase(Arc<BaseFile>, Vec<Match>),
}

impl From<Form> for Request {
    fn from(form: Form) -> Self {
        Self { form, rest: Rest::Nothing }
    }
}

impl Form {
    pub(super) fn is_for_all(&self) -> bool {
        matches!(self, Self::Whole | Self::Delta { .. })
    }

    pub(super) fn picks(&self) -> Option<&Picks> {
        if let Self::Files(picks) = self { Some(picks) } else { None }
    }
}

impl Content {
    /// This call does not block.
    pub fn request(&self, block: Block, has_version_2: bool) -> Request {
        let Some(expected) = self.manifest().expected(block) else { return Request::default() };
        if let Shape::Pack(_) = expected.shape {
            return self.request_files(&expected);
        }
        let known = self.bases.known(expected.path()).unwrap_or_default();
        if !has_version_2 || known.is_empty() || expected.len < DELTA_BYTES_MIN {
            return Request::default();
        }
        let bases = known.iter().map(|base| base.mark).collect();
        Form::Delta { bases, takes_outline: lock(&self.outline_backoff).tries() }.into()
    }

    /// The size of the answer to a request, unless it is encoded and so shorter. This call does not block.
    pub fn answer_bytes(&self, block: Block, form: &Form) -> Option<usize> {
        let whole = self.manifest().expected(block)?;
        Some(match form {
            Form::Whole | Form::Delta { .. } => whole.len,
            Form::Files(picks) => whole.narrow(picks)?.len,
            Form::Ranges(ranges) => ranges.iter().map(|range| range.len()).sum(),
        })
    }

    fn request_files(&self, pack: &Expected) -> Request {
        let wanted = self.wanted_files(pack.block);
        let all = wanted.clone().unwrap_or_else(|| pack.positions(|_| true).collect());
        let mut ids = HashSet::new();
        let mut repeated_bytes = 0;
        let mut distinct = all.clone();
        distinct.retain(|&position| match pack.entries()[usize::from(position)].item {
            Item::Small { id, size, .. } if !ids.insert((id, size)) => {
                repeated_bytes += size as usize;
                false
            }
            _ => true,
        });
        // A whole pack is cheaper for its source, which may have it compressed already.
        if repeated_bytes > pack.len / REPEATS_PART_MIN {
            return Request { form: Form::Files(distinct), rest: Rest::Repeats(all) };
        }
        wanted.map_or(Form::Whole, Form::Files).into()
    }
}
