//! The origin's side of a send: it registers the broadcast, makes its pages, and follows its targets to the end.

use std::collections::{BTreeMap, VecDeque};

use strew_protocol::{
    Invalid, Seconds,
    control::{COPIES_TO_PAUSE, Limit, Order, Report, Summary, Target, TargetState},
    link::Saving,
    manifest::{Kind, Manifest, Seal},
    name::Name,
    signing::Signer,
    spec::{BroadcastId, Spec},
};

use super::{Hashed, Pager};
use crate::transfer::Event;

/// A hash waits at most this long for others to share its page.
const PAGE_DELAY: Seconds = 0.005;
/// How long a send that is under way waits for a tracker that has gone.
const TRACKER_TIMEOUT: Seconds = 600.0;
const READING_REPORT_INTERVAL: Seconds = 1.0;

pub struct Sender {
    pub state: State,
    pager: Pager,
    page_due: Option<Seconds>,
    /// Once it is registered, with the time of that.
    broadcast: Option<(BroadcastId, Seconds)>,
    has_ever_connected: bool,
    lost_at: Option<Seconds>,
    losses: u32,
    must_ask_again: bool,
    /// While the tracker searches the peers for forgotten blocks, the manifest must not grow.
    is_paused: bool,
    spool_wait: Seconds,
    reported_bytes: u64,
    reported_at: Seconds,
    actions: VecDeque<SenderAction>,
}

/// How far a send is.
#[derive(Debug, Clone, Default)]
pub struct State {
    /// Empty until the tracker has accepted the send.
    pub targets: Vec<(Name, Target)>,
    pub read_bytes: u64,
    pub sent_bytes: u64,
    pub seal: Option<Seal>,
    pub version: Option<u64>,
    /// From the start of the broadcast.
    pub seconds: f64,
    /// What has held back the targets that are done, by their positions.
    pub limits: BTreeMap<usize, Limit>,
    /// The time for which the input was being read, with room in the spool.
    pub reading_seconds: f64,
    pub has_lost_tracker: bool,
    /// The origin reads no further until more nodes hold what it has read.
    pub is_spool_full: bool,
    /// The threads that drive QUIC were mostly busy, with blocks that TCP could have carried.
    pub would_gain_by_tcp: bool,
    /// For a send without a base: what the nodes have found that one would have saved, on samples.
    pub saving: Saving,
    /// Who has ended the send with `cancel`, as a sentence.
    pub cancellation: Option<String>,
}

pub enum SenderAction {
    /// The driver makes this report, since it holds a proof that is bound to the connection.
    Register,
    Resume(BroadcastId),
    Report(Report),
    /// Start the transfer, and read the input. Any sooner, a pipe's bytes would be lost to a send that is refused.
    Begin(Spec),
    Transfer(Event),
    Warn(String),
    /// Every target has the content, has failed or is down.
    Finish,
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum SenderError {
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    NoTracker(String),
    #[error(transparent)]
    Content(#[from] Invalid),
}

impl State {
    /// The average of one count, over the targets that are not out of the race.
    pub fn average_bytes(&self, count: fn(&Summary) -> u64) -> u64 {
        let running =
            || self.targets.iter().filter(|(_, target)| target.state.is_at_work() || target.state.is_done());
        running().map(|(_, target)| count(&target.summary)).fold(0, u64::saturating_add)
            / running().count().max(1) as u64
    }
}

impl Sender {
    pub fn new(kind: Kind, now: Seconds) -> Self {
        Self {
            state: State::default(),
            pager: Pager::new(kind),
            page_due: None,
            broadcast: None,
            has_ever_connected: false,
            lost_at: None,
            losses: 0,
            must_ask_again: false,
            is_paused: false,
            spool_wait: 0.0,
            reported_bytes: 0,
            reported_at: now,
            actions: VecDeque::new(),
        }
    }

    pub fn poll_action(&mut self) -> Option<SenderAction> {
        self.actions.pop_front()
    }

    pub fn takes_blocks(&self) -> bool {
        self.broadcast.is_some() && !self.is_paused
    }

    pub fn limit_pages(&mut self, blocks_max: u32) {
        self.pager.blocks_max = blocks_max;
    }

    /// When [`Self::handle_hashed`] must be called, if no block comes before.
    pub fn page_due(&self) -> Option<Seconds> {
        self.page_due
    }

    pub fn handle_connected(&mut self) {
        self.has_ever_connected = true;
        self.lost_at = None;
        self.introduce();
    }

    /// For a loss after which trying again may help.
    pub fn handle_lost(&mut self, why: String, now: Seconds) -> Result<(), SenderError> {
        if self.has_ever_connected && self.lost_at.is_none() {
            self.actions.push_back(SenderAction::Warn(format!("{why}; still trying")));
        }
        self.losses += 1;
        // A tracker that hangs up on each attempt to register is not going to accept the next.
        let is_unwelcome = self.broadcast.is_none() && self.losses > 1;
        if !self.has_ever_connected
            || is_unwelcome
            || now - *self.lost_at.get_or_insert(now) > TRACKER_TIMEOUT
        {
            return Err(SenderError::NoTracker(why));
        }
        Ok(())
    }

    pub fn handle_order(&mut self, order: Order, now: Seconds) -> Result<(), SenderError> {
        match order {
            Order::Refused(why) => return Err(SenderError::Refused(why)),
            Order::Cancelled(why) => {
                self.state.cancellation = Some(why);
                self.actions.push_back(SenderAction::Finish);
            }
            Order::NotYet => self.must_ask_again = true,
            Order::Warning(text) => self.actions.push_back(SenderAction::Warn(text)),
            Order::Registered { spec, targets } if self.broadcast.is_none() => {
                let waiting =
                    Target { state: TargetState::Fetching, seconds: 0.0, summary: Summary::default() };
                self.state.targets = targets.into_iter().map(|name| (name, waiting.clone())).collect();
                self.broadcast = Some((spec.broadcast, now));
                self.actions.push_back(SenderAction::Begin(spec));
            }
            Order::Leechers { leechers, copies } => {
                self.is_paused = copies == COPIES_TO_PAUSE;
                self.actions.push_back(SenderAction::Transfer(Event::Leechers { leechers, copies }));
            }
            Order::Limits(limits) => {
                let limits = limits.into_iter().map(|(position, limit)| (position as usize, limit));
                self.state.limits.extend(limits.filter(|&(position, _)| position < self.state.targets.len()));
            }
            Order::Targets { version, changed } => self.update_targets(version, changed),
            _ => {}
        }
        Ok(())
    }

    /// `spool_wait` is how long the spool was full before the block. Without a block, those that are waiting for a
    /// page have waited long enough.
    pub fn handle_hashed(
        &mut self,
        hashed: Option<(Hashed, Seconds)>,
        manifest: &mut Manifest,
        signer: &Signer,
        now: Seconds,
    ) -> Result<(), SenderError> {
        let (_, started) = self.broadcast.expect("nothing is read before the send is registered");
        let hurry = hashed.is_none();
        if let Some((hashed, spool_wait)) = hashed {
            self.spool_wait += spool_wait;
            self.pager.add(hashed);
        }
        while self.pager.sign_page(manifest, signer, hurry)? {
            self.page_due = None;
            self.state.read_bytes = self.pager.bytes;
            self.state.reading_seconds = (now - started - self.spool_wait).max(0.0);
            self.state.seal = manifest.seal();
            self.report_seal();
            let page = Event::Page { blocks: manifest.blocks(), sealed: self.state.seal.is_some() };
            self.actions.push_back(SenderAction::Transfer(page));
        }
        self.page_due = self.pager.has_pending().then(|| self.page_due.unwrap_or(now + PAGE_DELAY));
        Ok(())
    }

    /// Call it about ten times a second.
    pub fn tick(&mut self, now: Seconds) {
        if std::mem::take(&mut self.must_ask_again) {
            self.introduce();
        }
        if self.reported_bytes != self.state.read_bytes && now - self.reported_at >= READING_REPORT_INTERVAL {
            self.reported_bytes = self.state.read_bytes;
            self.reported_at = now;
            self.report_reading();
        }
        if let Some((_, started)) = self.broadcast {
            self.state.has_lost_tracker = self.lost_at.is_some();
            self.state.seconds = now - started;
        }
    }

    fn update_targets(&mut self, version: Option<u64>, changed: Vec<(u32, Target)>) {
        self.state.version = version;
        for (position, target) in changed {
            // A tracker that has restarted knows less than we do.
            if let Some((_, known)) = self.state.targets.get_mut(position as usize)
                && !known.state.is_done()
            {
                *known = target;
            }
        }
        if self.state.targets.iter().all(|(_, target)| target.state.is_settled()) {
            self.actions.push_back(SenderAction::Finish);
        }
    }

    fn introduce(&mut self) {
        self.actions.push_back(match self.broadcast {
            Some((broadcast, _)) => SenderAction::Resume(broadcast),
            None => SenderAction::Register,
        });
        self.report_reading();
        self.report_seal();
    }

    fn report_reading(&mut self) {
        if let Some((broadcast, _)) = self.broadcast {
            let summary = Summary { held_bytes: self.state.read_bytes, ..Summary::default() };
            self.actions.push_back(SenderAction::Report(Report::Progress { broadcast, summary }));
        }
    }

    fn report_seal(&mut self) {
        if let Some(seal) = self.state.seal {
            self.actions.push_back(SenderAction::Report(Report::Seal(seal)));
        }
    }
}
