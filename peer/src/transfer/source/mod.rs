//! The serving half of a transfer: its leechers, what they are told, and the upload slots.

mod feed;
mod origin;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, VecDeque},
};

use strew_protocol::{
    Seconds,
    link::{FOLLOW_UPS_MAX, PAGES_ASKED_MAX, REQUESTS_MAX, RUNS_MAX, Run, ToLeecher, ToSource},
    spec::{Block, NodeId, Plan, Share, Strategy},
};

use self::{feed::Feed, origin::Origin};
use super::{
    Action, LinkId, Shared, Span,
    blocks::{self, BlockSet, Counts},
    rate::{LinkLatency, RateEstimator, Start, first_window},
    span,
};

/// A leecher that waits for a block hears from us this often.
const HEARTBEAT: Seconds = 0.5;
/// Uploads beyond the bandwidth-delay product. With fewer, the uplink idles while they wait at their
/// leechers.
const SLACK: usize = 12;
/// A job loses its slot after this many times the usual latency.
const SLOT_PATIENCE: f64 = 2.5;
/// A link in the mesh has one turn in this many rounds. One into another zone has a turn in each,
/// since that whole zone waits for it.
const MESH_ROUNDS: u64 = 64;
/// A leecher this many blocks behind the others has twice as many turns, up to four times as many.
const LAG_BLOCKS: f64 = 24.0;
const FEW_BLOCKS_BREADTH: usize = 16;
/// Without a new block, the next leecher has its turn after a pause of at most this long.
const ANNOUNCE_DELAY_MAX: Seconds = 0.1;

pub struct Source {
    links: BTreeMap<LinkId, Link>,
    /// Blocks in the order in which we gained them.
    log: Vec<Block>,
    gained_at: Seconds,
    gain_interval: Seconds,
    announce_at: Option<Seconds>,
    /// Waiting requests by their round. A cancelled one stays
    /// until it comes up.
    queue: BinaryHeap<Reverse<(u64, LinkId, Block)>>,
    round: u64,
    /// The mean of the blocks that all leechers have asked for lately.
    position: f64,
    /// How often each block has been requested.
    requested: Counts,
    /// The jobs that count against the window, oldest first.
    slots: VecDeque<(Seconds, LinkId, Block)>,
    /// All jobs, those that have lost their slot too.
    job_count: usize,
    pub(super) estimator: RateEstimator,
    heartbeat_at: Seconds,
    origin: Option<Box<Origin>>,
    feed: Option<Box<Feed>>,
}

struct Link {
    node: NodeId,
    share: Share,
    is_open: bool,
    /// It learns of blocks through offers alone.
    is_rationed: bool,
    /// A leecher of 0.1.0 takes more than twice its window for an attack.
    offers_max: usize,
    /// How much of the log, and how many pages, it knows of.
    told: usize,
    pages_told: u32,
    /// Those that the origin has sent it unasked.
    pages_pushed: u32,
    has_had_times: bool,
    waiting: Vec<Block>,
    /// The round of its latest request.
    round: u64,
    /// The mean of the blocks that it has asked for lately.
    position: f64,
    jobs: Vec<Job>,
    /// What it has stored, and what it has passed on to another peer. Kept by a spooling origin only.
    got: BlockSet,
    passed: BlockSet,
    latency: LinkLatency,
    heard_at: Seconds,
    spoke_at: Seconds,
    offered_at: Seconds,
}

/// A block between its offer or upload and the leecher's `Got`.
struct Job {
    block: Block,
    start: Start,
    is_sent: bool,
    has_slot: bool,
    /// How often the leecher has asked again, in another form.
    follow_ups: u8,
}

impl Source {
    pub fn new(plan: &Plan, is_origin: bool) -> Self {
        Self {
            links: BTreeMap::new(),
            log: Vec::new(),
            gained_at: 0.0,
            gain_interval: 0.002,
            announce_at: None,
            queue: BinaryHeap::new(),
            round: 0,
            position: 0.0,
            requested: Counts::default(),
            slots: VecDeque::new(),
            job_count: 0,
            estimator: RateEstimator::new(plan.block_size),
            heartbeat_at: 0.0,
            origin: is_origin.then(|| Origin::new(plan).into()),
            feed: None,
        }
    }

    pub(super) fn latency(&mut self, link: LinkId) -> Option<&mut LinkLatency> {
        self.links.get_mut(&link).map(|link| &mut link.latency)
    }

    pub(super) fn busy_memory(&self) -> [Span; 3] {
        [span(self.slots.as_slices().0), span(self.queue.as_slice()), self.requested.busy_memory()]
    }

    pub(super) fn allow_many_offers(&mut self, id: LinkId) {
        if let Some(link) = self.links.get_mut(&id) {
            link.offers_max = REQUESTS_MAX - 1;
        }
    }

    pub fn link_count(&self) -> usize {
        self.links.len()
    }

    /// The tracker never assigns more than the max degree. So when an assigned leecher finds us
    /// full, one of the old links is stale, and the one that has been silent longest goes.
    pub(super) fn accept(
        &mut self,
        shared: &mut Shared,
        node: NodeId,
        share: Share,
        spare: bool,
    ) -> Option<LinkId> {
        let mut stale = self.links.iter().find(|(_, link)| link.node == node);
        if stale.is_none() && self.links.len() >= shared.plan.max_degree as usize {
            if spare {
                return None;
            }
            stale = self.links.iter().min_by(|(_, a), (_, b)| a.heard_at.total_cmp(&b.heard_at));
        }
        if let Some((&stale, _)) = stale {
            self.close(shared, stale);
        }
        let id = self.add_link(shared, node, share);
        self.opened(shared, id);
        Some(id)
    }

    fn add_link(&mut self, shared: &mut Shared, node: NodeId, share: Share) -> LinkId {
        let id = shared.new_link();
        let link = Link {
            node,
            share,
            is_open: false,
            is_rationed: share == Share::ALL
                && self.origin.as_ref().is_some_and(|origin| origin.is_rationing),
            offers_max: 2 * first_window(shared.plan.block_size),
            told: 0,
            pages_told: 0,
            pages_pushed: 0,
            has_had_times: false,
            waiting: Vec::new(),
            round: 0,
            position: 0.0,
            jobs: Vec::new(),
            got: BlockSet::default(),
            passed: BlockSet::default(),
            latency: LinkLatency::default(),
            heard_at: shared.now,
            spoke_at: shared.now,
            offered_at: 0.0,
        };
        self.links.insert(id, link);
        id
    }

    pub(super) fn opened(&mut self, shared: &mut Shared, id: LinkId) {
        let Some(link) = self.links.get_mut(&id) else { return };
        (link.is_open, link.told) = (true, self.log.len());
        let runs = match link.is_rationed {
            true => Vec::new(),
            false => {
                let served = shared.held.iter().chain(shared.held_in_part.without(&shared.held, 0));
                let is_withheld =
                    |block| self.feed.as_ref().is_some_and(|feed| feed.withholds(block, link.share));
                blocks::runs(served.filter(|&block| link.share.contains(block) && !is_withheld(block)))
            }
        };
        link.tell(shared, id, runs);
        self.push_pages(shared);
        self.share_pages(shared);
    }

    fn close(&mut self, shared: &mut Shared, id: LinkId) -> Option<Link> {
        let link = self.links.remove(&id)?;
        shared.act(Action::Close(id));
        self.slots.retain(|&(_, other, _)| other != id);
        self.job_count -= link.jobs.len();
        self.take_back(shared, &link);
        self.take_back_fed(&link);
        Some(link)
    }

    pub(super) fn lose(&mut self, shared: &mut Shared, id: LinkId) {
        if let Some(link) = self.close(shared, id) {
            self.note_broken(shared, link.node);
        }
    }

    /// Returns the block, if the leecher says that it has got one.
    pub(super) fn receive(&mut self, shared: &mut Shared, id: LinkId, message: ToSource) -> Option<Block> {
        let link = self.links.get_mut(&id)?;
        link.heard_at = shared.now;
        match message {
            ToSource::WantPages { first, count } => {
                let count = count.min(PAGES_ASKED_MAX).min(shared.pages().saturating_sub(first));
                shared.act(Action::SendPages { link: id, first, count });
            }
            ToSource::Request(_) if link.waiting.len() + link.jobs.len() >= REQUESTS_MAX => {
                self.lose(shared, id)
            }
            ToSource::Request(block) => self.request(shared, id, block),
            ToSource::Cancel(block) => {
                if link.stop_waiting(block) {
                    shared.act(Action::ToLeecher(id, ToLeecher::Refused { block, gone: false }));
                }
            }
            ToSource::Got(block) if block < shared.known() => {
                let job = self.end_job(id, block);
                let was_reused = job.as_ref().is_some_and(|job| !job.is_sent);
                if let Some(job) = job.filter(|job| job.is_sent) {
                    self.estimator.finish(job.start, &mut self.links.get_mut(&id)?.latency, shared.now);
                }
                self.note_got(shared, id, block, was_reused);
                return Some(block);
            }
            ToSource::Got(_) => self.lose(shared, id),
            ToSource::Passed(block) => self.note_passed(shared, id, block),
            ToSource::WantTimes { first } => {
                if !std::mem::replace(&mut link.has_had_times, true) {
                    shared.act(Action::SendTimes { link: id, first });
                    shared.act(Action::ToLeecher(id, ToLeecher::TimesEnd));
                }
            }
            ToSource::Saving(_) => {}
        }
        None
    }

    fn request(&mut self, shared: &mut Shared, id: LinkId, block: Block) {
        let Some(link) = self.links.get_mut(&id) else { return };
        if !shared.serves(block) {
            return self.abort_upload(shared, id, block);
        }
        // What has been sent was an outline, or a delta that did not fit. The job keeps its slot.
        if let Some(job) = link.jobs.iter_mut().find(|job| job.block == block && job.is_sent) {
            if job.follow_ups == FOLLOW_UPS_MAX {
                return self.lose(shared, id);
            }
            job.follow_ups += 1;
            return shared.act(Action::Upload(id, block));
        }
        // A block that we have not passed on yet goes ahead of those that others can get elsewhere,
        // and so does one that the leecher can get from nobody else. Waiting outweighs both in time.
        let is_mesh = shared.plan.strategy == Strategy::Swarm && link.share == Share::ALL;
        link.position += (f64::from(block) - link.position) / 4.0;
        self.position += (f64::from(block) - self.position) / 32.0;
        let lag = ((self.position - link.position) / LAG_BLOCKS).clamp(-2.0, 2.0);
        let step = if is_mesh { (MESH_ROUNDS as f64 / lag.exp2()) as u64 } else { MESH_ROUNDS / 8 };
        let delay = if is_mesh { step * u64::from(self.requested.get(block).min(3)) } else { 0 };
        self.requested.add(block, 1);
        match link.jobs.iter_mut().find(|job| job.block == block && !job.is_sent) {
            Some(offer) => {
                offer.is_sent = true;
                shared.act(Action::Upload(id, block));
            }
            None => {
                link.waiting.push(block);
                link.round = link.round.max(self.round) + step;
                self.queue.push(Reverse((link.round + delay, id, block)));
            }
        }
        shared.wake_source(self.heartbeat_at);
    }

    pub(super) fn abort_upload(&mut self, shared: &mut Shared, id: LinkId, block: Block) {
        if self.links.contains_key(&id) {
            self.end_job(id, block);
            shared.act(Action::ToLeecher(id, ToLeecher::Refused { block, gone: true }));
        }
    }

    pub(super) fn schedule(&mut self, shared: &mut Shared) {
        while self.has_free_slot(shared) {
            if self.offer_fed(shared) {
                continue;
            }
            let Some(Reverse((round, id, block))) = self.queue.pop() else {
                if self.offer(shared) {
                    continue;
                }
                return;
            };
            let Some(link) = self.links.get_mut(&id) else { continue };
            self.round = self.round.max(round);
            if !link.stop_waiting(block) {
                continue;
            }
            if !shared.serves(block) {
                self.abort_upload(shared, id, block);
                continue;
            }
            // It shares a packet with the block.
            link.announce(shared, id, &self.log);
            self.start_job(shared, id, block, true);
            shared.act(Action::Upload(id, block));
        }
    }

    /// A job that takes much longer than usual is held up at its leecher, and not by our uplink,
    /// so it gives up its slot.
    fn has_free_slot(&mut self, shared: &mut Shared) -> bool {
        let patience = SLOT_PATIENCE * self.estimator.latency() + 0.002;
        while let Some(&(at, id, block)) = self.slots.front().filter(|_| {
            self.slots.len() as f64 + 0.5 > self.estimator.window(SLACK.min(shared.plan.breadth()) as f64)
        }) {
            if shared.now < at + patience {
                if !self.queue.is_empty() || self.origin.is_some() || self.feed.is_some() {
                    shared.wake_source(at + patience);
                }
                return false;
            }
            self.slots.pop_front();
            let jobs = self.links.get_mut(&id).into_iter().flat_map(|link| &mut link.jobs);
            jobs.filter(|job| job.block == block).for_each(|job| job.has_slot = false);
        }
        self.job_count < self.estimator.blocks_max()
    }

    fn start_job(&mut self, shared: &mut Shared, id: LinkId, block: Block, is_sent: bool) {
        let Some(link) = self.links.get_mut(&id) else { return };
        let start =
            if is_sent { self.estimator.start(shared.now) } else { self.estimator.start_offer(shared.now) };
        link.jobs.push(Job { block, start, is_sent, has_slot: true, follow_ups: 0 });
        self.slots.push_back((shared.now, id, block));
        self.job_count += 1;
        shared.wake_source(self.heartbeat_at);
    }

    fn end_job(&mut self, id: LinkId, block: Block) -> Option<Job> {
        let jobs = &mut self.links.get_mut(&id)?.jobs;
        let job = jobs.remove(jobs.iter().position(|job| job.block == block)?);
        self.job_count -= 1;
        if let Some(slot) = self.slots.iter().position(|slot| (slot.1, slot.2) == (id, block)) {
            self.slots.remove(slot);
        }
        Some(job)
    }

    pub(super) fn gain(&mut self, shared: &mut Shared, block: Block) {
        self.log.push(block);
        let interval =
            (shared.now - std::mem::replace(&mut self.gained_at, shared.now)).min(ANNOUNCE_DELAY_MAX);
        self.gain_interval += (interval - self.gain_interval) / 8.0 * f64::from(self.log.len() > 1);
        self.announce(shared);
    }

    pub(super) fn note_page(&mut self, shared: &mut Shared, blocks: std::ops::Range<Block>) {
        match self.origin {
            Some(_) => self.produce(shared, blocks),
            // An object's pages are named with its blocks. It has too many for each to be news.
            None if shared.is_object => {}
            None => self.announce(shared),
        }
    }

    /// In a swarm, leechers take turns to hear the news, and also hear it with each block that they
    /// are sent. Telling them all of every block would take several percent of a link.
    fn announce(&mut self, shared: &mut Shared) {
        if shared.plan.strategy != Strategy::Swarm || self.links.len() <= 2 {
            return self.announce_all(shared);
        }
        for (&id, link) in self.links.iter_mut().filter(|(_, link)| link.share != Share::ALL) {
            link.announce(shared, id, &self.log);
        }
        // With few blocks, each hop's delay counts for more than the messages do.
        for _ in 0..if shared.plan.breadth() < FEW_BLOCKS_BREADTH { 2 } else { 1 } {
            if let Some((&id, link)) =
                self.links.iter_mut().min_by_key(|(_, link)| (link.told, link.pages_told))
            {
                link.announce(shared, id, &self.log);
            }
        }
        let at = shared.now + (2.0 * self.gain_interval).min(ANNOUNCE_DELAY_MAX);
        let is_stale =
            |link: &Link| link.is_open && (link.told < self.log.len() || link.pages_told < shared.pages());
        self.announce_at = self.links.values().any(is_stale).then_some(at);
        self.announce_at.into_iter().for_each(|at| shared.wake_source(at));
    }

    pub(super) fn announce_all(&mut self, shared: &mut Shared) {
        self.announce_at = None;
        self.links.iter_mut().for_each(|(&id, link)| link.announce(shared, id, &self.log));
    }

    pub(super) fn tick(&mut self, shared: &mut Shared) {
        match self.announce_at {
            Some(at) if at <= shared.now => self.announce(shared),
            Some(at) => shared.wake_source(at),
            None => {}
        }
        if self.heartbeat_at <= shared.now {
            self.heartbeat_at = shared.now + HEARTBEAT;
            for (&id, link) in &mut self.links {
                if !(link.waiting.is_empty() && link.jobs.is_empty())
                    && link.spoke_at + HEARTBEAT <= shared.now
                {
                    link.tell(shared, id, Vec::new());
                }
            }
            self.review_leechers(shared);
            self.review_feed(shared);
        }
        if self.job_count > 0 || self.origin.is_some() || self.feed.is_some() {
            shared.wake_source(self.heartbeat_at);
        }
    }
}

impl Link {
    /// Sends the news, if there is any.
    fn announce(&mut self, shared: &mut Shared, id: LinkId, log: &[Block]) {
        if !self.is_open || self.is_rationed {
            return;
        }
        let news = log[std::mem::replace(&mut self.told, log.len())..].iter().copied();
        let runs = blocks::runs(news.filter(|&block| self.share.contains(block)));
        if !runs.is_empty() || self.pages_told < shared.pages() {
            self.tell(shared, id, runs);
        }
    }

    fn tell(&mut self, shared: &mut Shared, id: LinkId, mut runs: Vec<Run>) {
        if !self.is_rationed {
            self.pages_told = shared.pages();
        }
        self.spoke_at = shared.now;
        while runs.len() > RUNS_MAX {
            let runs = runs.split_off(runs.len() - RUNS_MAX);
            shared.act(Action::ToLeecher(id, ToLeecher::Have { pages: self.pages_told, runs }));
        }
        shared.act(Action::ToLeecher(id, ToLeecher::Have { pages: self.pages_told, runs }));
    }

    /// Whether it may be offered this block. With an overdue one it gets no more, so few blocks wait on a slow leecher.
    fn is_prompt(&self, block: Block) -> bool {
        self.jobs.len() < self.offers_max && self.jobs.iter().all(|job| job.has_slot && job.block != block)
    }

    fn stop_waiting(&mut self, block: Block) -> bool {
        let index = self.waiting.iter().position(|&other| other == block);
        index.map(|index| self.waiting.remove(index)).is_some()
    }
}
