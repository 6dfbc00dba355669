//! What a node does with the blocks of an object that no other node has, as when it gets them from the upstream.
//!
//! Its uplink has room for one copy. So, like an origin, it offers each block to one leecher. The others hear of the
//! block only when the swarm has had time to spread it, and so can still get it if its taker has gone.

use std::collections::{BTreeSet, VecDeque};

use strew_protocol::{
    Seconds,
    link::{Run, ToLeecher},
    spec::{Block, Share},
};

use super::{Link, Source};
use crate::transfer::{Action, BlockSet, Shared};

/// So few blocks cost the uplink little, and their readers would notice each detour.
const UNRATIONED_BLOCKS_MAX: u64 = 4;
/// The swarm gets this long to spread a block, or this many times a block's usual latency.
const SPREADING_TIME_MIN: Seconds = 2.0;
const SPREADING_LATENCIES: f64 = 10.0;
/// With less breadth, leechers have so few sources that a taker may have no path to some. They then wait only this part.
const WIDE_BREADTH: usize = 4;
const NARROW_PART: f64 = 0.5;
const OVERDUE_LATENCIES: f64 = 3.0;
/// At first, one more offer may be on its way for each that has arrived, unless one takes this long.
const START_TIMEOUT: Seconds = 0.5;
/// Everyone waits for new blocks, so a request for an old one waits for this many offers.
const OFFERS_PER_REQUEST: u32 = 24;

#[derive(Default)]
pub struct Feed {
    /// The blocks that are held, and not yet in the log.
    withheld: BlockSet,
    unoffered: BTreeSet<Block>,
    /// The oldest first.
    offered: VecDeque<(Seconds, Block)>,
    offers_in_a_row: u32,
}

impl Source {
    pub(in crate::transfer) fn gain_from_upstream(&mut self, shared: &mut Shared, block: Block) {
        if shared.plan.size.is_some_and(|size| shared.plan.block_size.count(size) <= UNRATIONED_BLOCKS_MAX) {
            return self.gain(shared, block);
        }
        let feed = self.feed.get_or_insert_default();
        feed.withheld.insert(block);
        feed.unoffered.insert(block);
        // A link with a share leads into another zone, which gets these blocks in no other way.
        for (&id, link) in &mut self.links {
            if link.is_open && link.share != Share::ALL && link.share.contains(block) {
                link.tell(shared, id, vec![Run { first: block, count: 1 }]);
            }
        }
    }

    /// It is too late for that once a leecher has heard of the blocks.
    pub(in crate::transfer) fn withhold_all(&mut self, shared: &mut Shared) {
        if self.links.is_empty() {
            self.feed = None;
            for block in Vec::from_iter(shared.held.iter()) {
                self.gain_from_upstream(shared, block);
            }
        }
    }

    /// Offers one block, if there is one, and a taker, and no request that has waited long enough.
    pub(super) fn offer_fed(&mut self, shared: &mut Shared) -> bool {
        let Some(feed) = &mut self.feed else { return false };
        let next_request = self.queue.peek().and_then(|request| self.links.get(&request.0.1));
        if next_request
            .is_some_and(|link| link.share != Share::ALL || feed.offers_in_a_row >= OFFERS_PER_REQUEST)
        {
            feed.offers_in_a_row = 0;
            return false;
        }
        // Readers wait for the very first block, which would share the uplink with a whole window of others.
        let is_starting = self.slots.front().is_some_and(|&(at, ..)| shared.now < at + START_TIMEOUT);
        if is_starting && self.slots.len() as u64 > self.estimator.delivered() {
            return false;
        }
        let Some(&block) = feed.unoffered.first() else { return false };
        let is_able = |link: &Link| link.is_open && link.share == Share::ALL && link.is_prompt(block);
        let takers = self.links.iter_mut().filter(|(_, link)| is_able(link));
        let Some((&id, link)) = takers.min_by_key(|(_, link)| (link.jobs.len(), link.offered_at.to_bits()))
        else {
            return false;
        };
        feed.unoffered.remove(&block);
        feed.offered.push_back((shared.now, block));
        feed.offers_in_a_row += 1;
        link.pages_told = shared.pages();
        link.offered_at = shared.now;
        link.spoke_at = shared.now;
        shared.act(Action::ToLeecher(id, ToLeecher::Offer { pages: link.pages_told, block }));
        self.start_job(shared, id, block, false);
        true
    }

    /// The blocks that were on their way over a lost link have no other copy.
    pub(super) fn take_back_fed(&mut self, link: &Link) {
        if let Some(feed) = &mut self.feed {
            feed.unoffered
                .extend(link.jobs.iter().map(|job| job.block).filter(|&block| feed.withheld.contains(block)));
        }
    }

    /// Tells all leechers of the blocks that have had their time. Telling them sooner at the end would take the uplink
    /// from other objects, so then only a block that is stuck at its taker gets another.
    pub(super) fn review_feed(&mut self, shared: &mut Shared) {
        let Some(feed) = &mut self.feed else { return };
        if feed.unoffered.is_empty() && shared.sealed {
            let overdue_at = shared.now - OVERDUE_LATENCIES * self.estimator.latency();
            let overdue =
                self.links.values().flat_map(|link| &link.jobs).filter(|job| job.start.at < overdue_at);
            feed.unoffered
                .extend(overdue.map(|job| job.block).filter(|&block| feed.withheld.contains(block)));
        }
        let part = if shared.plan.breadth() < WIDE_BREADTH { NARROW_PART } else { 1.0 };
        let delay = part * SPREADING_TIME_MIN.max(SPREADING_LATENCIES * self.estimator.latency());
        let known_before = self.log.len();
        while let Some((_, block)) = feed.offered.pop_front_if(|(at, _)| *at + delay <= shared.now) {
            if feed.withheld.remove(block) {
                feed.unoffered.remove(&block);
                self.log.push(block);
            }
        }
        if feed.withheld.is_empty() {
            self.feed = None;
        }
        if self.log.len() > known_before {
            self.announce_all(shared);
        }
    }
}

impl Feed {
    pub fn withholds(&self, block: Block, share: Share) -> bool {
        share == Share::ALL && self.withheld.contains(block)
    }
}
