//! One node's decisions in one broadcast: events and `now` go in, actions come out.
//!
//! The daemon and the simulator both drive [`Transfer`]. It sees block numbers, never bytes.

mod blocks;
mod leecher;
mod pacer;
mod rate;
mod source;

use std::collections::VecDeque;

use strew_protocol::{
    Seconds,
    control::{Complaint, Contact, Measurement},
    link::{Saving, ToLeecher, ToSource},
    spec::{Block, NodeId, Plan, Share},
};

pub use self::{
    blocks::BlockSet,
    pacer::Pacer,
    rate::{WINDOW_BLOCKS_MAX, first_window},
};
use self::{leecher::Leecher, source::Source};

/// A window is asked for ahead of the need, since the blocks that would show a greater need cannot leave without it.
const WINDOW_HEADROOM: f64 = 1.25;
/// Beside its bandwidth-delay product, a window must have room for a few blocks.
const WINDOW_SLACK: f64 = 4.0;
/// A transfer that was given too little asks again after this long.
const ASKING_INTERVAL: Seconds = 1.0;

/// Never used twice in one transfer, so a late event cannot reach the wrong link.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId(pub u32);

impl LinkId {
    /// No link has it.
    pub const NONE: Self = Self(0);
}

#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    Sources {
        sources: Vec<Contact>,
        spares: Vec<Contact>,
    },
    /// For the origin only.
    Leechers {
        leechers: Vec<Contact>,
        copies: u8,
    },
    Tracker {
        connected: bool,
    },
    /// The tracker asks for a measurement.
    Measure,
    /// A link that we dialled is ready.
    Opened(LinkId),
    Closed(LinkId),
    /// The least round trip on the link so far, and what sending lost packets again adds to a block's.
    RoundTrip(LinkId, Seconds),
    /// The link's other end has wire version 2. So it takes any number of offers, and can be asked for times.
    HasVersion2(LinkId),
    /// The blocks that may be on their way, in each direction.
    WindowLimit(usize),
    FromSource(LinkId, ToLeecher),
    FromLeecher(LinkId, ToSource),
    /// The manifest has one more page, and now this many blocks. The origin also holds them.
    Page {
        blocks: u32,
        sealed: bool,
    },
    /// The origin will list these blocks, but leaves it to the nodes to have them.
    Skipped(Vec<Block>),
    /// A requested block has been verified and written.
    Stored(LinkId, Block),
    /// The source had only some files of a requested pack. They are stored, and the others are still missing.
    StoredInPart(LinkId, Block),
    /// The files that were asked for of a pack are stored. The others are deferred.
    StoredSome(LinkId, Block),
    /// The node has some files of each of these packs, and serves those from now on.
    HeldInPart(Vec<Block>),
    /// The block has been stored from what the node already held.
    Reused(Block),
    /// The block of an object has been stored from its upstream.
    Fed(Block),
    /// No other node has any block of this object.
    Ration,
    /// The node does not already hold these.
    Missing(Vec<Block>),
    /// These are not to be asked for, until `Missing` names them.
    Deferred(Vec<Block>),
    /// This page of a tree has come without its times.
    LacksTimes(u32),
    /// For the origin to hear.
    Saving(Saving),
    /// The source has sent a block or a page that is not what it must be.
    Corrupt(LinkId),
    /// An `Upload` found that our own copy no longer matches its hash.
    Withdrawn(LinkId, Block),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    /// The origin dials leechers; any other node dials sources.
    Dial {
        link: LinkId,
        contact: Contact,
        spare: bool,
    },
    Close(LinkId),
    ToSource(LinkId, ToSource),
    ToLeecher(LinkId, ToLeecher),
    /// Blocks on one link must leave in the order of these actions.
    Upload(LinkId, Block),
    SendPages {
        link: LinkId,
        first: u32,
        count: u32,
    },
    /// Send the times that there are of the pages from this one on. `ToLeecher::TimesEnd` follows.
    SendTimes {
        link: LinkId,
        first: u32,
    },
    /// The origin no longer needs this block in its spool.
    Release(Block),
    /// The links are so fast or so long that they could use this window. `WindowLimit` may answer it.
    WantWindow(usize),
    Complain(Complaint),
    /// Answers `Measure`.
    Measured(Measurement),
    /// Every block is stored, and the manifest is sealed.
    Complete,
}

pub struct Transfer {
    shared: Shared,
    leecher: Leecher,
    source: Source,
    is_complete: bool,
    /// The window that was last asked for, and when.
    asked: (usize, Seconds),
}

/// What the leecher half and the source half both use.
struct Shared {
    plan: Plan,
    held: BlockSet,
    /// Packs that are served although some of their files are missing.
    held_in_part: BlockSet,
    /// For each page, the number of blocks up to its end.
    page_ends: Vec<u32>,
    sealed: bool,
    is_object: bool,
    now: Seconds,
    /// For the leecher half, and for the source half.
    wake_at: [Seconds; 2],
    links_made: u32,
    actions: VecDeque<Action>,
}

impl Shared {
    fn known(&self) -> u32 {
        self.page_ends.last().copied().unwrap_or(0)
    }

    fn serves(&self, block: Block) -> bool {
        self.held.contains(block) || self.held_in_part.contains(block)
    }

    fn pages(&self) -> u32 {
        self.page_ends.len() as u32
    }

    fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    fn wake_leecher(&mut self, at: Seconds) {
        self.wake_at[0] = self.wake_at[0].min(at);
    }

    fn wake_source(&mut self, at: Seconds) {
        self.wake_at[1] = self.wake_at[1].min(at);
    }

    fn new_link(&mut self) -> LinkId {
        self.links_made += 1;
        LinkId(self.links_made)
    }
}

impl Transfer {
    /// A peer that has nothing yet.
    pub fn leecher(plan: Plan, origin: NodeId, seed: u64, now: Seconds) -> Self {
        let shared = Shared {
            plan,
            held: BlockSet::default(),
            held_in_part: BlockSet::default(),
            page_ends: Vec::new(),
            sealed: false,
            is_object: false,
            now,
            wake_at: [now; 2],
            links_made: 0,
            actions: VecDeque::new(),
        };
        Self {
            leecher: Leecher::new(&shared, origin, seed),
            source: Source::new(&plan, false),
            shared,
            is_complete: false,
            asked: (0, now),
        }
    }

    /// From now on, a block is asked for only after `Missing` has named it.
    pub fn look_before_asking(&mut self) {
        self.leecher.looks = true;
    }

    /// From now on, blocks are asked for nearly in order, since a reader waits for the first that is missing. And any
    /// source may offer blocks, since any may be the one that gets them from the upstream.
    pub fn fetch_as_object(&mut self) {
        self.shared.is_object = true;
    }

    pub fn origin(plan: Plan, now: Seconds) -> Self {
        Self { source: Source::new(&plan, true), is_complete: true, ..Self::leecher(plan, NodeId(0), 0, now) }
    }

    /// A peer that has everything.
    pub fn holder(plan: Plan, page_ends: Vec<u32>, now: Seconds) -> Self {
        let mut transfer = Self { is_complete: true, ..Self::leecher(plan, NodeId(0), 0, now) };
        let shared = &mut transfer.shared;
        (shared.page_ends, shared.sealed) = (page_ends, true);
        for block in 0..shared.known() {
            shared.held.insert(block);
        }
        transfer
    }

    /// A leecher has dialled us. `None` turns it away.
    pub fn accept_leecher(
        &mut self,
        node: NodeId,
        share: Share,
        spare: bool,
        now: Seconds,
    ) -> Option<LinkId> {
        self.shared.now = now;
        // It may displace a link, whose slots are then free.
        self.shared.wake_source(now);
        self.source.accept(&mut self.shared, node, share, spare)
    }

    /// The origin has dialled us, and has proved who it is.
    pub fn accept_origin(&mut self, share: Share, now: Seconds) -> LinkId {
        self.shared.now = now;
        self.shared.wake_leecher(now);
        self.leecher.accept_origin(&mut self.shared, share)
    }

    pub fn handle(&mut self, event: Event, now: Seconds) {
        let Self { shared, leecher, source, .. } = self;
        shared.now = now;
        // Most events concern one half only, and the other need not look for work.
        let (may_fetch, may_serve) = match event {
            Event::FromSource(..) | Event::Stored(..) | Event::Reused(_) | Event::Missing(_) => (true, false),
            Event::FromLeecher(..) => (false, true),
            _ => (true, true),
        };
        match event {
            Event::Sources { .. } if self.is_complete => {}
            Event::Sources { sources, spares } => leecher.assign(shared, sources, spares),
            Event::Leechers { leechers, copies } => source.assign(shared, leechers, copies),
            Event::Tracker { connected } => leecher.set_tracker(connected),
            Event::Measure => {
                let measurement = leecher.measure(shared);
                shared.act(Action::Measured(measurement));
            }
            Event::Opened(link) => source.opened(shared, link),
            Event::Closed(link) => {
                leecher.note_closed(shared, link);
                source.lose(shared, link);
            }
            Event::RoundTrip(link, seconds) => {
                let latency = leecher.latency(link).or_else(|| source.latency(link));
                latency.into_iter().for_each(|latency| latency.round_trip = seconds);
            }
            Event::HasVersion2(link) => {
                source.allow_many_offers(link);
                leecher.note_version_2(link);
            }
            Event::WindowLimit(blocks) => {
                leecher.estimator.limit_window(blocks);
                source.estimator.limit_window(blocks);
            }
            Event::FromSource(link, message) => leecher.receive(shared, link, message),
            Event::FromLeecher(link, message) => {
                if let Some(passed) = source.receive(shared, link, message) {
                    leecher.note_passed(shared, passed);
                }
            }
            Event::Page { blocks, sealed } => {
                let first = shared.known();
                shared.page_ends.push(blocks);
                shared.sealed = sealed;
                leecher.note_page(shared, first..blocks);
                source.note_page(shared, first..blocks);
            }
            Event::Skipped(blocks) => source.skip(blocks),
            Event::Stored(link, block) => self.gain(Some(link), block),
            Event::StoredInPart(link, block) => {
                leecher.receive(shared, link, ToLeecher::Refused { block, gone: true });
                shared.act(Action::ToSource(link, ToSource::Got(block)));
            }
            Event::StoredSome(link, block) => leecher.stored_some(shared, link, block),
            Event::Deferred(blocks) => blocks.into_iter().for_each(|block| leecher.defer(shared, block)),
            Event::LacksTimes(page) => leecher.note_lack_of_times(page),
            Event::Saving(saving) => leecher.report_saving(shared, saving),
            Event::HeldInPart(packs) => {
                for pack in packs {
                    if !shared.held.contains(pack) && shared.held_in_part.insert(pack) {
                        source.gain(shared, pack);
                    }
                }
            }
            Event::Reused(block) => self.gain(None, block),
            Event::Fed(block) => {
                let is_new = shared.held.insert(block);
                leecher.stored(shared, None, block);
                if is_new {
                    source.gain_from_upstream(shared, block);
                }
            }
            Event::Ration => source.withhold_all(shared),
            Event::Missing(blocks) => blocks.into_iter().for_each(|block| leecher.note_missing(block)),
            Event::Corrupt(link) => leecher.lose(shared, link, Complaint::Corrupt),
            Event::Withdrawn(link, block) => {
                source.abort_upload(shared, link, block);
                if shared.held.remove(block) {
                    leecher.want_again(block);
                }
            }
        }
        self.advance(may_fetch, may_serve);
    }

    /// When [`Self::tick`] may have work next. Any other call may move it closer.
    pub fn next_wake(&self) -> Seconds {
        self.shared.wake_at[0].min(self.shared.wake_at[1])
    }

    pub fn tick(&mut self, now: Seconds) {
        self.shared.now = now;
        let [may_fetch, may_serve] = self.shared.wake_at.map(|at| at <= now);
        self.shared.wake_at = self.shared.wake_at.map(|at| if at <= now { Seconds::INFINITY } else { at });
        if may_fetch && !self.is_complete {
            self.leecher.tick(&mut self.shared);
        }
        if may_serve {
            self.source.tick(&mut self.shared);
        }
        self.advance(may_fetch, may_serve);
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.shared.actions.pop_front()
    }

    pub fn held(&self) -> &BlockSet {
        &self.shared.held
    }

    /// How many blocks are not held, once the manifest is sealed.
    pub fn missing_blocks(&self) -> Option<u32> {
        self.shared.sealed.then(|| self.shared.known() - self.shared.held.len())
    }

    /// For an owner that needs no more blocks. Until this says no, sources are being asked for a tree's times.
    pub fn awaits_times(&mut self) -> bool {
        self.leecher.awaits_times(&mut self.shared)
    }

    pub fn leecher_count(&self) -> usize {
        self.source.link_count()
    }

    /// The time so far with nothing to ask any source for.
    pub fn idle_seconds(&self) -> Seconds {
        self.leecher.idle_seconds()
    }

    /// Gives the address and length of the memory that the next event of one half will use, for a
    /// driver of many transfers to prefetch.
    pub fn visit_busy_memory(&self, is_for_leecher: bool, mut visit: impl FnMut(usize, usize)) {
        let own = [span(self.shared.actions.as_slices().0), self.shared.held.busy_memory()];
        let half = if is_for_leecher { self.leecher.busy_memory() } else { self.source.busy_memory() };
        own.into_iter().chain(half).for_each(|(address, bytes)| visit(address, bytes.clamp(1, 2048)));
    }

    fn gain(&mut self, from: Option<LinkId>, block: Block) {
        let is_new = self.shared.held.insert(block);
        self.leecher.stored(&mut self.shared, from, block);
        if is_new {
            self.source.gain(&mut self.shared, block);
        }
    }

    fn advance(&mut self, may_fetch: bool, may_serve: bool) {
        let shared = &mut self.shared;
        if !self.is_complete
            && shared.sealed
            && shared.held.len() == shared.known()
            && !self.leecher.awaits_times(shared)
        {
            self.is_complete = true;
            self.leecher.finish(shared);
            self.source.announce_all(shared);
            shared.act(Action::Complete);
        }
        if may_fetch && !self.is_complete {
            self.leecher.schedule(shared);
        }
        if may_serve {
            self.source.schedule(shared);
        }
        let half = if may_serve { &self.source.estimator } else { &self.leecher.estimator };
        self.ask_for_window(half.wanted_window(WINDOW_SLACK));
    }

    fn ask_for_window(&mut self, needed: f64) {
        let limit = self.source.estimator.window_limit();
        if needed <= limit as f64 || limit == WINDOW_BLOCKS_MAX {
            return;
        }
        let (asked, at) = self.asked;
        if needed > asked as f64 || self.shared.now > at + ASKING_INTERVAL {
            let wanted = (WINDOW_HEADROOM * needed).ceil() as usize;
            self.asked = (wanted, self.shared.now);
            self.shared.act(Action::WantWindow(wanted.min(WINDOW_BLOCKS_MAX)));
        }
    }
}

/// An address and a length.
type Span = (usize, usize);

fn span<T>(items: &[T]) -> Span {
    (items.as_ptr().addr(), size_of_val(items))
}
