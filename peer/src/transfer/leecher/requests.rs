//! Chooses which block to request from which source, and when to ask twice.

use rand::Rng;
use strew_protocol::{
    Seconds,
    link::{PAGES_ASKED_MAX, ToSource},
    spec::{Block, Strategy},
};

use super::{Leecher, Link, PageRequest, Request, STUCK_MIN};
use crate::transfer::{Action, LinkId, Shared, first_window};

/// The rarest block is sought among this many of the earliest. That bounds the cost of a choice,
/// and keeps disk writes close together.
const CANDIDATES: usize = 128;
/// For a reader, they are those that arrive in this time, but at least this many.
const IN_ORDER_SECONDS: Seconds = 1.0;
const IN_ORDER_CANDIDATES_MIN: usize = 8;
/// How far one block moves the links' weights.
const WEIGHT_GAIN: f64 = 1.0 / 16.0;
/// Requests beyond the bandwidth-delay product, and beyond each link's first.
const QUEUED: f64 = 3.0;
/// Further behind the newest block than this, a leecher makes extra requests, within these limits.
const NEAR_BLOCKS: f64 = 16.0;
const BLOCKS_PER_EXTRA: f64 = 8.0;
const EXTRA_MAX: f64 = 12.0;
const EXTRA_SECONDS_MAX: Seconds = 0.15;
/// Added to every deadline, for the delays of a busy scheduler.
const JITTER: Seconds = 0.02;

impl Leecher {
    pub(in crate::transfer) fn schedule(&mut self, shared: &mut Shared) {
        self.request_pages(shared);
        self.accept_offers(shared);
        while let Some(index) = self.best_link(shared) {
            match self.pick(shared, index) {
                Some(block) => self.request(shared, index, block),
                None => self.links[index].cursor = None,
            }
        }
        if self.idle_since.is_none() && self.links.iter().all(|link| link.requests.is_empty()) {
            self.idle_since = Some(shared.now);
        }
    }

    /// Pages come from one source at a time, and from the origin only if nobody else has them.
    fn request_pages(&mut self, shared: &mut Shared) {
        // An object has a page for each block. Asking only when a block waits for its page brings several at once.
        if shared.is_object && self.frontier <= shared.known() {
            return;
        }
        let first = shared.pages();
        let patience = 3.0 * self.estimator.latency() + JITTER;
        let asked = match &self.page_request {
            Some(request) if shared.now < request.at + patience => {
                return shared.wake_leecher(request.at + patience);
            }
            request => request.as_ref().map(|request| request.link),
        };
        let able = self.links.iter().filter(|link| link.pages > first && Some(link.id) != asked);
        let Some(link) = able.max_by_key(|link| (link.node != self.origin, link.heard_at.map(f64::to_bits)))
        else {
            return;
        };
        let count = (link.pages - first).min(PAGES_ASKED_MAX);
        shared.act(Action::ToSource(link.id, ToSource::WantPages { first, count }));
        self.page_request = Some(PageRequest { link: link.id, end: first + count, at: shared.now });
        shared.wake_leecher(shared.now + patience);
    }

    /// Nobody else can get these blocks before we do, so only the limit of memory holds them back.
    fn accept_offers(&mut self, shared: &mut Shared) {
        let Some(index) = self.links.iter().position(|link| !link.offers.is_empty()) else { return };
        let limit = self.estimator.blocks_max().max(2 * first_window(shared.plan.block_size));
        let room = limit.saturating_sub(self.links[index].requests.len());
        let ready: Vec<_> = self.links[index]
            .offers
            .extract_if(.., |block| *block < shared.known() && !self.sought.contains(*block))
            .take(room)
            .collect();
        for block in ready {
            if !self.claimed.contains(block) && !self.links[index].is_asked_for(block) {
                self.request(shared, index, block);
            }
        }
    }

    /// Of the links with room and something to give, the one that should answer soonest.
    ///
    /// Each link may have one request, and the window is shared out by what they have delivered.
    /// So a slow or dead source holds up a single block, and a fast one can grow.
    fn best_link(&self, shared: &Shared) -> Option<usize> {
        let per_weight = self.window(shared) / self.links.iter().map(|link| link.weight).sum::<f64>();
        let has_room = |link: &Link| {
            let sole_source = f64::from(shared.plan.strategy == Strategy::Stripes);
            link.cursor.is_some() && link.requests.len() as f64 <= link.weight * per_weight + sole_source
        };
        let wait = |link: &Link| (link.requests.len() + 1) as f64 * link.latency.mean.unwrap_or(0.0);
        let open = self.links.iter().enumerate().filter(|(_, link)| has_room(link));
        open.min_by(|(_, a), (_, b)| wait(a).total_cmp(&wait(b))).map(|(index, _)| index)
    }

    /// Near the newest blocks, each further request makes all of them late. Far behind, there is
    /// only throughput to lose, and the queue may be as long as a time allows.
    fn window(&self, shared: &Shared) -> f64 {
        let behind = f64::from(self.frontier.saturating_sub(self.claimed.len()));
        let extra =
            ((behind - NEAR_BLOCKS) / BLOCKS_PER_EXTRA).min(self.estimator.rate() * EXTRA_SECONDS_MAX);
        let queued = QUEUED + extra.clamp(0.0, EXTRA_MAX);
        self.estimator.window(queued.min(shared.plan.breadth() as f64 - 1.5))
    }

    fn pick(&mut self, shared: &Shared, index: usize) -> Option<Block> {
        let link = &self.links[index];
        let mut unclaimed = link
            .has
            .without(&self.claimed, link.cursor?)
            .take_while(|&block| block < shared.known())
            .peekable();
        let cursor = unclaimed.peek().copied();
        let mut candidates =
            unclaimed.filter(|&block| !self.overdue.contains(block) || !link.is_asked_for(block));
        let count = self.candidate_count(shared, cursor);
        let block = if shared.plan.strategy == Strategy::Swarm {
            // Ties fall at random, or leechers that start together would all want the same block.
            let salt = self.rng.next_u32();
            let rank = |&block: &Block| (self.holders.get(block), (block ^ salt).wrapping_mul(0x9e37_79b9));
            candidates.take(count).min_by_key(rank)
        } else {
            let first = candidates.next();
            drop(candidates);
            first
        };
        self.links[index].cursor = cursor;
        block
    }

    /// A reader waits for the very first block, and for any that later ones have left behind.
    fn candidate_count(&self, shared: &Shared, earliest: Option<Block>) -> usize {
        if !shared.is_object {
            return CANDIDATES;
        }
        let count = ((self.estimator.rate() * IN_ORDER_SECONDS) as usize)
            .min(shared.held.len() as usize)
            .clamp(IN_ORDER_CANDIDATES_MIN, CANDIDATES);
        let is_awaited = |block: Block| block == 0 || block + (2 * count as Block) < self.requested_end;
        if earliest.is_some_and(is_awaited) { 1 } else { count }
    }

    fn request(&mut self, shared: &mut Shared, index: usize, block: Block) {
        self.requested_end = self.requested_end.max(block + 1);
        for other in self.links.iter().filter(|link| self.overdue.contains(block) && link.is_asked_for(block))
        {
            shared.act(Action::ToSource(other.id, ToSource::Cancel(block)));
        }
        self.claimed.insert(block);
        let link = &mut self.links[index];
        link.requests.push(Request { block, start: self.estimator.start(shared.now), overdue: false });
        link.tally.set_busy(true, shared.now);
        shared.act(Action::ToSource(link.id, ToSource::Request(block)));
        self.idle_seconds += self.idle_since.take().map_or(0.0, |since| shared.now - since);
        if self.links.len() > 1 {
            shared.wake_leecher(shared.now + self.patience(shared, &self.links[index]));
        }
    }

    pub(in crate::transfer) fn stored(&mut self, shared: &mut Shared, from: Option<LinkId>, block: Block) {
        self.sought.remove(block);
        self.deferred.remove(block);
        self.claimed.insert(block);
        self.progress_at = shared.now;
        for link in &mut self.links {
            if from.is_some() {
                link.weight = link.weight * (1.0 - WEIGHT_GAIN) + f64::MIN_POSITIVE;
            }
            if Some(link.id) == from {
                link.weight += WEIGHT_GAIN;
                link.heard_at = Some(shared.now);
                if let Some(request) = link.take_request(block, shared.now) {
                    link.tally.blocks += 1;
                    self.estimator.finish(request.start, &mut link.latency, shared.now);
                    let seconds = shared.now - request.start.at;
                    self.stuck_timeout = (2.0 * seconds).clamp(STUCK_MIN, self.stuck_timeout);
                }
                shared.act(Action::ToSource(link.id, ToSource::Got(block)));
            } else if self.overdue.contains(block) && link.is_asked_for(block) {
                shared.act(Action::ToSource(link.id, ToSource::Cancel(block)));
            } else if link.node == self.origin && link.has.contains(block) || link.offered.contains(block) {
                shared.act(Action::ToSource(link.id, ToSource::Got(block)));
            }
        }
    }

    pub(in crate::transfer) fn stored_some(&mut self, shared: &mut Shared, from: LinkId, block: Block) {
        self.defer(shared, block);
        self.progress_at = shared.now;
        if let Some(index) = self.index(from) {
            self.links[index].take_request(block, shared.now);
            shared.act(Action::ToSource(from, ToSource::Got(block)));
        }
    }

    /// How long a request may take before another source is asked too. A source that is always
    /// slow still adds to the swarm, so it is held to its own pace until the last blocks.
    fn patience(&self, shared: &Shared, link: &Link) -> Seconds {
        let usual = self.estimator.latency();
        let is_ending = shared.sealed && self.claimed.len() == shared.known();
        JITTER
            + if is_ending {
                2.0 * usual
            } else {
                3.0 * link.latency.mean.map_or(usual, |mean| mean.max(usual))
            }
    }

    pub(super) fn mark_overdue(&mut self, shared: &mut Shared) {
        if self.links.len() < 2 {
            return;
        }
        let mut overdue = Vec::new();
        for index in 0..self.links.len() {
            let patience = self.patience(shared, &self.links[index]);
            for request in self.links[index].requests.iter_mut().filter(|request| !request.overdue) {
                if shared.now < request.start.at + patience {
                    shared.wake_leecher(request.start.at + patience);
                    break;
                }
                request.overdue = true;
                overdue.push(request.block);
                self.overdue.insert(request.block);
            }
        }
        overdue
            .into_iter()
            .filter(|&block| !shared.held.contains(block))
            .for_each(|block| self.want_again(block));
    }

    /// Undoes a request that will not bring its block.
    pub(super) fn unclaim(&mut self, shared: &Shared, request: &Request) {
        let is_live = |other: &Request| other.block == request.block && !other.overdue;
        if !shared.held.contains(request.block)
            && !self.links.iter().any(|link| link.requests.iter().any(is_live))
        {
            self.want_again(request.block);
        }
    }

    pub(in crate::transfer) fn want_again(&mut self, block: Block) {
        self.claimed.remove(block);
        self.links.iter_mut().filter(|link| link.has.contains(block)).for_each(|link| link.rewind(block));
    }
}
