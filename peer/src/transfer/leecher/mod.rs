//! The fetching half of a transfer: which sources it has, and what they have told it.

mod measure;
mod requests;
mod spooled;
mod times;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use strew_protocol::{
    Seconds,
    control::{Complaint, Contact},
    link::{REQUESTS_MAX, Run, Saving, ToLeecher, ToSource},
    spec::{BLOCKS_MAX, Block, NodeId, Share, Strategy},
};

use self::{
    measure::Tally,
    spooled::Gap,
    times::{Asking, MissingTimes},
};
use super::{
    Action, LinkId, Shared, Span,
    blocks::{BlockSet, Counts},
    rate::{LinkLatency, RateEstimator, Start},
    span,
};

const REVIEW_INTERVAL: Seconds = 1.0;
/// A source that owes an answer speaks twice a second, so this much silence means that it is gone.
const SILENCE_MIN: Seconds = 2.5;
/// A source that speaks but does not deliver gets at least this long.
const STUCK_MIN: Seconds = 10.0;
/// A source is slow once it takes this many times the usual latency.
const SLOW_FACTOR: f64 = 12.0;
const STARVED_AFTER: Seconds = 2.0;

pub struct Leecher {
    origin: NodeId,
    links: Vec<Link>,
    assigned: Vec<Contact>,
    spares: Vec<Contact>,
    has_tracker: bool,
    pub(super) looks: bool,
    /// One past the highest block that has been requested.
    requested_end: Block,
    /// Blocks that are being looked for on this node.
    sought: BlockSet,
    /// Blocks that are not to be asked for yet.
    deferred: BlockSet,
    /// Blocks that are held, sought, deferred, or requested and not overdue.
    claimed: BlockSet,
    /// Blocks with an overdue request. Only these can be asked of two sources.
    overdue: BlockSet,
    /// One past the highest block that any source has named.
    frontier: Block,
    /// How many of the sources have each block.
    holders: Counts,
    /// Blocks that some leecher of ours has got.
    passed: BlockSet,
    page_request: Option<PageRequest>,
    pub(super) estimator: RateEstimator,
    rng: ChaCha8Rng,
    review_at: Seconds,
    /// How long a source may speak without delivering. A complaint costs the block that is on its way,
    /// so this doubles with each, or a node whose blocks all take longer would never get one.
    stuck_timeout: Seconds,
    progress_at: Seconds,
    gap: Option<Gap>,
    missing_times: Option<MissingTimes>,
    idle_since: Option<Seconds>,
    idle_seconds: Seconds,
    measured_at: Seconds,
}

struct Link {
    id: LinkId,
    node: NodeId,
    share: Share,
    has: BlockSet,
    /// The blocks that [`Leecher::confirm_copies`] has told it of.
    confirmed: BlockSet,
    /// How often it has named a block that it had named before.
    repeats: u32,
    pages: u32,
    /// No unclaimed block of `has` lies before this one. `None` if there is nothing to ask for.
    cursor: Option<Block>,
    /// Offered by the origin, and waiting for their hashes or for memory.
    offers: Vec<Block>,
    /// Those of an object that it has offered. Each keeps one of its slots until it hears that we have it.
    offered: BlockSet,
    /// Oldest first.
    requests: Vec<Request>,
    latency: LinkLatency,
    tally: Tally,
    /// Its part of the recent blocks.
    weight: f64,
    opened_at: Seconds,
    heard_at: Option<Seconds>,
    called_slow: bool,
    has_version_2: bool,
    times: Asking,
}

struct Request {
    block: Block,
    start: Start,
    /// Another source may be asked too.
    overdue: bool,
}

struct PageRequest {
    link: LinkId,
    end: u32,
    at: Seconds,
}

impl Leecher {
    pub(super) fn new(shared: &Shared, origin: NodeId, seed: u64) -> Self {
        Self {
            origin,
            links: Vec::new(),
            assigned: Vec::new(),
            spares: Vec::new(),
            has_tracker: true,
            looks: false,
            requested_end: 0,
            sought: BlockSet::default(),
            deferred: BlockSet::default(),
            claimed: BlockSet::default(),
            overdue: BlockSet::default(),
            frontier: 0,
            holders: Counts::default(),
            passed: BlockSet::default(),
            page_request: None,
            estimator: RateEstimator::new(shared.plan.block_size),
            rng: ChaCha8Rng::seed_from_u64(seed),
            review_at: shared.now + REVIEW_INTERVAL,
            stuck_timeout: STUCK_MIN,
            progress_at: shared.now,
            gap: None,
            missing_times: None,
            idle_since: Some(shared.now),
            idle_seconds: 0.0,
            measured_at: shared.now,
        }
    }

    pub fn idle_seconds(&self) -> Seconds {
        self.idle_seconds
    }

    pub(super) fn busy_memory(&self) -> [Span; 3] {
        [span(&self.links), self.claimed.busy_memory(), self.holders.busy_memory()]
    }

    pub fn set_tracker(&mut self, connected: bool) {
        self.has_tracker = connected;
    }

    /// The link from the origin is the origin's to open and close.
    pub(super) fn assign(&mut self, shared: &mut Shared, sources: Vec<Contact>, spares: Vec<Contact>) {
        let origin = self.origin;
        let stays = |link: &Link| {
            link.node == origin || sources.iter().any(|s| (s.node, s.share) == (link.node, link.share))
        };
        while let Some(index) = self.links.iter().position(|link| !stays(link)) {
            self.close(shared, index);
        }
        sources.iter().for_each(|&contact| self.dial(shared, contact, false));
        (self.assigned, self.spares) = (sources, spares);
    }

    fn dial(&mut self, shared: &mut Shared, contact: Contact, spare: bool) {
        if self.links.iter().all(|link| link.node != contact.node) {
            let link = self.add_link(shared, contact.node, contact.share);
            shared.act(Action::Dial { link, contact, spare });
        }
    }

    pub(super) fn accept_origin(&mut self, shared: &mut Shared, share: Share) -> LinkId {
        if let Some(old) = self.links.iter().position(|link| link.node == self.origin) {
            self.close(shared, old);
        }
        self.add_link(shared, self.origin, share)
    }

    fn add_link(&mut self, shared: &mut Shared, node: NodeId, share: Share) -> LinkId {
        let id = shared.new_link();
        let weights: f64 = self.links.iter().map(|link| link.weight).sum();
        self.links.push(Link {
            id,
            node,
            share,
            has: BlockSet::default(),
            confirmed: BlockSet::default(),
            repeats: 0,
            pages: 0,
            cursor: None,
            offers: Vec::new(),
            offered: BlockSet::default(),
            requests: Vec::new(),
            latency: LinkLatency::default(),
            tally: Tally::default(),
            weight: if self.links.is_empty() { 0.1 } else { weights / self.links.len() as f64 },
            opened_at: shared.now,
            heard_at: None,
            called_slow: false,
            has_version_2: false,
            times: Asking::NotYet,
        });
        id
    }

    pub(super) fn latency(&mut self, link: LinkId) -> Option<&mut LinkLatency> {
        self.index(link).map(|index| &mut self.links[index].latency)
    }

    fn index(&self, link: LinkId) -> Option<usize> {
        self.links.iter().position(|other| other.id == link)
    }

    /// The origin may have closed its link by order. If not, it complains itself.
    pub(super) fn note_closed(&mut self, shared: &mut Shared, link: LinkId) {
        match self.index(link) {
            Some(index) if self.links[index].node == self.origin => self.close(shared, index),
            _ => self.lose(shared, link, Complaint::Broken),
        }
    }

    /// Closes a link that has failed, and tells the tracker why.
    pub(super) fn lose(&mut self, shared: &mut Shared, link: LinkId, why: fn(NodeId) -> Complaint) {
        let Some(index) = self.index(link) else { return };
        let node = self.links[index].node;
        self.close(shared, index);
        if why(node) == Complaint::Corrupt(node) {
            self.assigned.retain(|contact| contact.node != node);
            self.spares.retain(|contact| contact.node != node);
        }
        shared.act(Action::Complain(why(node)));
    }

    fn close(&mut self, shared: &mut Shared, index: usize) {
        let link = self.links.remove(index);
        shared.act(Action::Close(link.id));
        link.has.iter().for_each(|block| self.holders.add(block, -1));
        link.requests.iter().for_each(|request| self.unclaim(shared, request));
        self.page_request.take_if(|request| request.link == link.id);
    }

    pub(super) fn finish(&mut self, shared: &mut Shared) {
        for link in self.links.extract_if(.., |link| link.node != self.origin) {
            shared.act(Action::Close(link.id));
        }
    }

    pub(super) fn receive(&mut self, shared: &mut Shared, link: LinkId, message: ToLeecher) {
        let Some(index) = self.index(link) else { return };
        self.links[index].heard_at = Some(shared.now);
        let is_valid = match message {
            ToLeecher::Have { pages, runs } => self.learn(shared, index, pages, &runs),
            ToLeecher::Offer { pages, block } => {
                let is_valid = self.learn(shared, index, pages, &[Run { first: block, count: 1 }]);
                let link = &mut self.links[index];
                link.offers.push(block);
                if is_valid && shared.is_object {
                    link.offered.insert(block);
                    if shared.held.contains(block) {
                        shared.act(Action::ToSource(link.id, ToSource::Got(block)));
                    }
                }
                is_valid
                    && (link.node == self.origin || shared.is_object)
                    && link.offers.len() <= REQUESTS_MAX
            }
            ToLeecher::Refused { block, gone } => {
                let link = &mut self.links[index];
                link.offers.retain(|&offer| offer != block);
                if gone && link.has.remove(block) {
                    self.holders.add(block, -1);
                }
                if link.node == self.origin && shared.held.contains(block) {
                    shared.act(Action::ToSource(link.id, ToSource::Got(block)));
                }
                if let Some(request) = link.take_request(block, shared.now) {
                    self.unclaim(shared, &request);
                }
                true
            }
            ToLeecher::TimesEnd => {
                self.links[index].times = Asking::Answered;
                true
            }
        };
        if !is_valid {
            self.lose(shared, link, Complaint::Corrupt);
        }
    }

    /// Returns false if the source names, or repeats, more blocks than any content has.
    fn learn(&mut self, shared: &mut Shared, index: usize, pages: u32, runs: &[Run]) -> bool {
        let total: u64 = runs.iter().map(|run| u64::from(run.count)).sum();
        if total > BLOCKS_MAX.into()
            || runs.iter().any(|run| run.first.saturating_add(run.count) > BLOCKS_MAX)
        {
            return false;
        }
        let link = &mut self.links[index];
        link.pages = link.pages.max(pages);
        for block in runs.iter().flat_map(|run| run.first..run.first + run.count) {
            self.frontier = self.frontier.max(block + 1);
            if link.has.insert(block) {
                self.holders.add(block, 1);
            } else if total > 1 {
                link.repeats += 1;
            }
            if !self.claimed.contains(block) {
                link.rewind(block);
            } else if link.node == self.origin && shared.held.contains(block) {
                // The origin keeps a block in its spool until it hears of its holders.
                shared.act(Action::ToSource(link.id, ToSource::Got(block)));
                if self.passed.contains(block) {
                    shared.act(Action::ToSource(link.id, ToSource::Passed(block)));
                }
            }
        }
        link.repeats <= BLOCKS_MAX
    }

    pub(super) fn note_page(&mut self, shared: &Shared, blocks: std::ops::Range<Block>) {
        for block in blocks.clone().filter(|_| self.looks) {
            self.sought.insert(block);
            self.claimed.insert(block);
        }
        self.progress_at = shared.now;
        self.page_request.take_if(|request| request.end <= shared.pages());
        self.page_request.iter_mut().for_each(|request| request.at = shared.now);
        self.links.iter_mut().for_each(|link| link.rewind(blocks.start));
    }

    pub(super) fn note_missing(&mut self, block: Block) {
        if self.sought.remove(block) | self.deferred.remove(block) {
            self.want_again(block);
        }
    }

    pub(super) fn defer(&mut self, shared: &Shared, block: Block) {
        self.sought.remove(block);
        if !shared.held.contains(block) {
            self.deferred.insert(block);
            self.claimed.insert(block);
        }
    }

    pub(super) fn note_version_2(&mut self, link: LinkId) {
        if let Some(index) = self.index(link) {
            self.links[index].has_version_2 = true;
        }
    }

    pub(super) fn note_lack_of_times(&mut self, page: u32) {
        self.missing_times.get_or_insert(MissingTimes { first_page: page, deadline: None });
    }

    pub(super) fn report_saving(&self, shared: &mut Shared, saving: Saving) {
        if let Some(link) = self.links.iter().find(|link| link.node == self.origin && link.has_version_2) {
            shared.act(Action::ToSource(link.id, ToSource::Saving(saving)));
        }
    }

    pub(super) fn note_passed(&mut self, shared: &mut Shared, block: Block) {
        if shared.plan.spooled && self.passed.insert(block) {
            let origin = self.links.iter().find(|link| link.node == self.origin && link.has.contains(block));
            origin
                .into_iter()
                .for_each(|link| shared.act(Action::ToSource(link.id, ToSource::Passed(block))));
        }
    }

    pub(super) fn tick(&mut self, shared: &mut Shared) {
        self.mark_overdue(shared);
        if self.review_at <= shared.now {
            self.review_at = shared.now + REVIEW_INTERVAL;
            self.review(shared);
        }
        shared.wake_leecher(self.review_at);
    }

    /// Looks for sources that are dead, frozen or slow, on a time scale taken from the others.
    fn review(&mut self, shared: &mut Shared) {
        let (now, usual) = (shared.now, self.estimator.latency());
        let stuck_timeout = self.stuck_timeout.max(SLOW_FACTOR * usual);
        let mut silent = Vec::new();
        for link in &mut self.links {
            let pages_since =
                self.page_request.as_ref().filter(|request| request.link == link.id).map(|r| r.at);
            let owed_since = link.requests.first().map(|request| request.start.at).or(pages_since);
            let silent_since = match link.heard_at {
                Some(heard_at) => owed_since.map(|since| since.max(heard_at)),
                None => Some(link.opened_at),
            };
            if silent_since.is_some_and(|since| now - since > SILENCE_MIN.max(4.0 * usual)) {
                silent.push(link.id);
            }
            let is_stuck = owed_since.is_some_and(|since| now - since > stuck_timeout);
            let is_slow = shared.plan.strategy == Strategy::Swarm
                && now - link.opened_at > STUCK_MIN
                && link.latency.mean.is_some_and(|mean| mean > SLOW_FACTOR * usual.max(0.01));
            if (is_stuck || is_slow) && !std::mem::replace(&mut link.called_slow, true) {
                shared.act(Action::Complain(Complaint::Slow(link.node)));
                if is_stuck {
                    self.stuck_timeout = 2.0 * stuck_timeout;
                }
            }
        }
        silent.into_iter().for_each(|link| self.lose(shared, link, Complaint::Broken));

        let wants_more = !shared.sealed || shared.held.len() + self.deferred.len() < shared.known();
        let is_idle = self.idle_since.is_some()
            && wants_more
            && self.sought.is_empty()
            && now - self.progress_at > STARVED_AFTER.max(4.0 * usual);
        if is_idle && shared.plan.spooled {
            self.confirm_copies(shared);
        }
        let is_starved = is_idle || shared.plan.spooled && self.has_old_gap(shared);
        if is_starved {
            self.progress_at = now;
            self.gap = None;
            shared.act(Action::Complain(Complaint::Starved));
        }
        if !self.has_tracker && (is_starved || self.links.len() < self.assigned.len().max(1)) {
            for contact in [self.assigned.clone(), self.spares.clone()].concat() {
                self.dial(shared, contact, true);
            }
        }
    }
}

impl Link {
    fn rewind(&mut self, block: Block) {
        self.cursor = Some(self.cursor.map_or(block, |cursor| cursor.min(block)));
    }

    fn take_request(&mut self, block: Block, now: Seconds) -> Option<Request> {
        let index = self.requests.iter().position(|request| request.block == block)?;
        self.tally.set_busy(self.requests.len() > 1, now);
        Some(self.requests.remove(index))
    }

    fn is_asked_for(&self, block: Block) -> bool {
        self.requests.iter().any(|request| request.block == block)
    }
}
