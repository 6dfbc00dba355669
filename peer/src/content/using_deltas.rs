//! A leecher's side of deltas. When one does not give the block, the base is the likelier cause, so nobody is blamed,
//! and the block is asked for whole. Every call here blocks.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use bytes::Bytes;
use strew_protocol::{
    block::{Expected, Shape},
    link::{BaseMark, Saving},
    lock,
};

use super::{Content, Form, Input, Request, bases::BaseFile, requests::Rest};
use crate::{
    blocks::{
        Buffer,
        encoding::{
            difference::Difference,
            outline::{Match, Outline},
        },
    },
    transfer::{Event, LinkId},
};

/// An outline has paid if one in this many of the block's bytes is found.
const FOUND_PART_MIN: usize = 8;
/// One block is looked for in this many bases, and in each of them in this many far places.
const SEARCHED_BASES_MAX: usize = 2;
const FAR_PLACES_MAX: usize = 3;
/// The sender hears what a base would have saved on about this many blocks.
const SAVING_SAMPLES: u64 = 8;

impl Content {
    pub(super) fn receive_difference(&self, link: LinkId, expected: Expected, encoded: &[u8]) -> Input {
        let block = expected.block;
        let derive = || {
            let difference = Difference::parse(encoded)?;
            let reference = difference.reference();
            let bases = self.bases.known(expected.path())?;
            let base = bases.iter().find(|base| base.mark == reference.base)?;
            // No file is that long, and sums with the shift must not overflow.
            (reference.shift.unsigned_abs() < 1 << 60).then_some(())?;
            let mut buffer = self.pool.take();
            let room = &mut buffer.as_mut()[..expected.len];
            base.read(offset_of(&expected) + reference.shift, room);
            difference.apply(room)?;
            let stored = self.store_derived(link, &expected, buffer, expected.len - encoded.len())?;
            base.set_shift(reference.shift, difference.is_empty());
            lock(&self.memory).deltas.insert(block, Some(base.mark), Bytes::copy_from_slice(encoded));
            lock(&self.outline_backoff).record(true);
            Some(stored)
        };
        derive().unwrap_or(Input::AskAgain(link, block, Request::default()))
    }

    pub(super) fn receive_outline(
        &self,
        link: LinkId,
        expected: Expected,
        encoded: &[u8],
        marks: &[BaseMark],
    ) -> Input {
        let block = expected.block;
        let bases = self.bases.known(expected.path()).unwrap_or_default();
        let search = |base: &Arc<BaseFile>| {
            let mut outline = Outline::parse(encoded, expected.len)?;
            self.search(&mut outline, &expected, base);
            let is_hit = expected.len - outline.missing_bytes() > expected.len / FOUND_PART_MIN;
            is_hit.then(|| (base.clone(), outline.split()))
        };
        let found = bases.iter().take(SEARCHED_BASES_MAX).find_map(search);
        lock(&self.outline_backoff).record(found.is_some());
        let Some((base, (matches, missing))) = found else {
            return Input::AskAgain(
                link,
                block,
                Form::Delta { bases: marks.into(), takes_outline: false }.into(),
            );
        };
        if let Some(last) = matches.last() {
            base.set_shift(
                last.base_offset - last.range.start as i64 - offset_of(&expected),
                missing.is_empty(),
            );
        }
        if !missing.is_empty() {
            let request = Request { form: Form::Ranges(missing), rest: Rest::InBase(base, matches) };
            return Input::AskAgain(link, block, request);
        }
        let stored = self.receive_ranges(link, expected, &[], &base, &matches);
        if let Input::Event(Event::Stored(..)) = stored {
            lock(&self.memory).deltas.insert(block, None, Bytes::copy_from_slice(encoded));
        }
        stored
    }

    /// `fetched` has exactly the bytes between the matches.
    pub(super) fn receive_ranges(
        &self,
        link: LinkId,
        expected: Expected,
        mut fetched: &[u8],
        base: &BaseFile,
        matches: &[Match],
    ) -> Input {
        let reused_bytes = expected.len - fetched.len();
        let mut buffer = self.pool.take();
        let room = &mut buffer.as_mut()[..expected.len];
        let mut filled = 0;
        for Match { range, base_offset } in matches {
            let (between, later) = fetched.split_at(range.start - filled);
            room[filled..range.start].copy_from_slice(between);
            base.read(*base_offset, &mut room[range.clone()]);
            fetched = later;
            filled = range.end;
        }
        room[filled..].copy_from_slice(fetched);
        let stored = self.store_derived(link, &expected, buffer, reused_bytes);
        stored.unwrap_or(Input::AskAgain(link, expected.block, Request::default()))
    }

    /// Looks where the last block lay, then around there, and then wherever the index has one of the chunks.
    fn search(&self, outline: &mut Outline, expected: &Expected, base: &BaseFile) {
        let len = expected.len;
        let around = |start: i64| base.window(start - len as i64, 3 * len);
        let guess = offset_of(expected) + base.shift();
        outline.find_in_place(&base.window(guess, len));
        if outline.missing_bytes() > 0 {
            outline.find_moved(&around(guess));
        }
        for _ in 0..FAR_PLACES_MAX {
            if outline.missing_bytes() <= len / FOUND_PART_MIN {
                return;
            }
            let index = base.index(self.spec.plan.block_size.bytes());
            let start =
                outline.missing().find_map(|(offset, chunk)| Some(index.get(&chunk)? - offset as i64));
            let Some(start) = start else { return };
            outline.find_in_place(&base.window(start, len));
            if outline.missing_bytes() > 0 {
                outline.find_moved(&around(start));
            }
        }
    }

    /// `None` if the bytes are not the block's. They do not stay in memory, since most leechers will want the delta.
    fn store_derived(
        &self,
        link: LinkId,
        expected: &Expected,
        buffer: Buffer,
        reused_bytes: usize,
    ) -> Option<Input> {
        let verified = expected.clone().verify(buffer.freeze(expected.len))?;
        if let Err(error) = self.write(&verified) {
            return Some(Input::DiskFailed(error));
        }
        self.reused_bytes.fetch_add(reused_bytes as u64, Relaxed);
        Some(Input::Event(Event::Stored(link, expected.block)))
    }

    /// Only a node has both versions when the sender has no base. So it tries a few of the blocks that came whole.
    pub(super) fn sample_saving(&self, expected: &Expected, bytes: &[u8], sent_bytes: usize) {
        let plan = self.spec.plan;
        let spacing = (plan.size.map_or(1000, |size| plan.block_size.count(size)) / SAVING_SAMPLES).max(1);
        if u64::from(expected.block) % spacing != spacing / 2 {
            return;
        }
        let bases = self.bases.known(expected.path()).unwrap_or_default();
        let sizes = bases.iter().filter_map(|base| Some(self.difference(expected, bytes, base, 1.0)?.len()));
        let difference_bytes = sizes.fold(sent_bytes, usize::min) as u64;
        self.add_saving(Saving { sent_bytes: sent_bytes as u64, difference_bytes });
    }
}

fn offset_of(expected: &Expected) -> i64 {
    if let Shape::Part { offset, .. } = expected.shape { offset as i64 } else { 0 }
}
