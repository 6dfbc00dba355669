//! The modification times of a tree's entries. The id does not cover them, and pages cannot grow, so each page's times
//! travel beside it with a signature of their own.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    frame,
    manifest::{Manifest, Piece},
    signing::{Signature, Signer},
    spec::Block,
};

/// Unix time in nanoseconds, which spans the years 1678 to 2262.
pub type UnixNanos = i64;

/// The times of one page's entries.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SignedTimes {
    /// Each time less the one before, since neighbours are mostly close. Empty if the origin sends no times.
    steps: Vec<i64>,
    signature: Signature,
}

#[derive(Default)]
pub(crate) struct Times {
    by_page: BTreeMap<u32, Signature>,
    by_pack: BTreeMap<Block, Arc<[UnixNanos]>>,
}

impl Manifest {
    /// The origin's way to add the times of the last page: one for each entry, or none.
    pub fn sign_times(&mut self, times: &[UnixNanos], signer: &Signer) {
        let index = self.page_ends().len() as u32 - 1;
        let steps = steps(times.iter().copied());
        let signature = signer.sign(&self.signed_times_text(index, &steps));
        assert!(self.add_times(index, &SignedTimes { steps, signature }), "each entry has one time");
    }

    /// A peer's way to add the times of a page that it has. Returns false if they are not the origin's.
    pub fn accept_times(&mut self, index: u32, times: &SignedTimes) -> bool {
        self.spec().origin.verifies(&self.signed_times_text(index, &times.steps), &times.signature)
            && self.add_times(index, times)
    }

    pub fn page_times(&self, index: u32) -> Option<SignedTimes> {
        let signature = *self.times.by_page.get(&index)?;
        let packs = self.times.by_pack.range(self.page_blocks(index)?);
        Some(SignedTimes { steps: steps(packs.flat_map(|(_, times)| times.iter().copied())), signature })
    }

    /// One for each of the pack's entries.
    pub fn pack_times(&self, pack: Block) -> Option<&Arc<[UnixNanos]>> {
        self.times.by_pack.get(&pack)
    }

    fn add_times(&mut self, index: u32, SignedTimes { steps, signature }: &SignedTimes) -> bool {
        let Some(blocks) = self.page_blocks(index) else { return false };
        let packs = self.entry_counts(blocks);
        if !steps.is_empty() {
            if steps.len() != packs.iter().map(|&(_, count)| count).sum::<usize>() {
                return false;
            }
            let mut times = steps.iter().scan(0, |time: &mut UnixNanos, &step| {
                *time = time.wrapping_add(step);
                Some(*time)
            });
            for (pack, count) in packs {
                self.times.by_pack.insert(pack, times.by_ref().take(count).collect());
            }
        }
        self.times.by_page.insert(index, *signature);
        true
    }

    fn entry_counts(&self, blocks: Range<Block>) -> Vec<(Block, usize)> {
        let count = |block: Block| match &self.pieces()[block as usize] {
            Piece::Pack(entries) => Some((block, entries.len())),
            Piece::Part(_) => None,
        };
        blocks.filter_map(count).collect()
    }

    fn signed_times_text(&self, index: u32, steps: &[i64]) -> [u8; 32] {
        blake3::derive_key("strew 2 page times", &frame::encode(&(self.spec().broadcast, index, steps)))
    }
}

fn steps(times: impl Iterator<Item = UnixNanos>) -> Vec<i64> {
    times.scan(0, |last, time| Some(time.wrapping_sub(std::mem::replace(last, time)))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        hash::Id,
        link::{FRAME_BYTES_MAX, SourceFrame},
        listing::{Entry, Item},
        manifest::PAGE_BYTES_MAX,
        spec::{BroadcastId, Plan, Spec, Strategy},
    };

    fn manifest(broadcast: u64, entries: usize) -> (Manifest, Signer) {
        let signer = Signer::from_seed(&[1; 32]);
        let plan = Plan { entries: Some(0), ..Plan::new(Strategy::Swarm, Some(1 << 40)) };
        let mut manifest =
            Manifest::new(Spec { broadcast: BroadcastId(broadcast), origin: signer.public(), plan });
        let item = Item::Small { mode: 0o777, size: 1 << 21, id: Id([0; 32]) };
        let path = |number: usize| [b'a' + (number / 128) as u8, 128 + (number % 128) as u8].into();
        let packs =
            (0..entries).map(|number| Piece::Pack([Entry { path: path(number), item: item.clone() }].into()));
        manifest.sign(packs.collect(), None, &signer).unwrap();
        (manifest, signer)
    }

    #[test]
    fn times_count_only_from_the_origin_for_their_page_in_their_broadcast() {
        let (mut origin, signer) = manifest(7, 3);
        origin.sign_times(&[i64::MIN, i64::MAX, -5], &signer);
        let times = origin.page_times(0).unwrap();
        let altered = SignedTimes { steps: vec![1, 2, 3], ..times.clone() };
        assert!(!manifest(8, 3).0.accept_times(0, &times));
        assert!(!manifest(7, 2).0.accept_times(0, &times));
        let (mut peer, _) = manifest(7, 3);
        assert!(!peer.accept_times(1, &times) && !peer.accept_times(0, &altered));
        assert!(peer.accept_times(0, &times));
        assert_eq!([0, 1, 2].map(|pack| peer.pack_times(pack).unwrap()[0]), [i64::MIN, i64::MAX, -5]);
    }

    #[test]
    fn the_fullest_page_fits_a_frame_with_its_times() {
        let entries = PAGE_BYTES_MAX / manifest(7, 1).0.pieces()[0].listed_bytes();
        let (mut origin, signer) = manifest(7, entries);
        origin
            .sign_times(&Vec::from_iter((0..entries as i64).map(|number| i64::MAX * (number % 2))), &signer);
        let page = origin.page(0).unwrap();
        let frame = SourceFrame::TimedPage { index: u32::MAX, page, times: origin.page_times(0).unwrap() };
        assert!(frame::encode(&frame).len() < FRAME_BYTES_MAX - 100);
    }
}
