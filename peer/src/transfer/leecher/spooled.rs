//! What a leecher adds when the origin reads its input once, and forgets the blocks that peers hold.

use strew_protocol::{Seconds, link::ToSource, spec::Block};

use super::{Leecher, SLOW_FACTOR};
use crate::transfer::{Action, Shared};

/// A block that no source names for this long, while later ones come, may have been forgotten.
const GAP_MIN: Seconds = 5.0;
/// To one source at a time. It covers a spool of the usual blocks, and fits a link's queue.
const CONFIRMATIONS_MAX: usize = 256;

/// The first block that is missing, while no source has it.
pub struct Gap {
    block: Block,
    since: Seconds,
}

impl Leecher {
    /// A pipe may flow for hours, and a forgotten block must get its next copy before its holder fails too.
    pub(super) fn has_old_gap(&mut self, shared: &Shared) -> bool {
        let block = self.claimed.first_missing();
        if block >= shared.known().min(self.frontier) || self.holders.get(block) > 0 {
            self.gap = None;
            return false;
        }
        self.gap.take_if(|gap| gap.block != block);
        let gap = self.gap.get_or_insert(Gap { block, since: shared.now });
        shared.now - gap.since >= GAP_MIN.max(SLOW_FACTOR * self.estimator.latency())
    }

    /// The origin hears of a block's second holder from the first, which knows only whom it has sent
    /// the block to. So when nothing comes, the origin may be waiting to hear of blocks that we got
    /// elsewhere. We tell our sources of those, the newest first.
    pub(super) fn confirm_copies(&mut self, shared: &mut Shared) {
        for link in self.links.iter_mut().filter(|link| link.node != self.origin) {
            let unconfirmed = link.has.without(&link.confirmed, 0);
            let copies: Vec<_> = unconfirmed.filter(|&block| shared.held.contains(block)).collect();
            for &block in copies.iter().rev().take(CONFIRMATIONS_MAX) {
                link.confirmed.insert(block);
                shared.act(Action::ToSource(link.id, ToSource::Got(block)));
            }
        }
    }
}
