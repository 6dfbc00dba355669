//! `send`: registers a broadcast, feeds it from the input, and follows its targets to the end.

mod input;
mod pages;
mod reader;
mod remote;
mod tree;

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use strew_protocol::{
    Invalid,
    control::{COPIES_TO_PAUSE, Change, Limit, Order, Register, Report, Summary, Target, TargetState},
    invalid,
    keys::Role,
    manifest::{Manifest, Seal},
    name::Name,
    signing::{self, Signer},
    spec::{BroadcastId, Plan, Spec},
};
use strew_transport::{
    endpoint::Endpoint,
    keys::Key,
    session::{ReconnectingSession, SessionError, SessionEvent, Trackers},
};
use tokio::{
    sync::mpsc,
    time::{self, Instant},
};
use tracing::warn;

pub use self::{
    input::Input,
    pages::page_blocks,
    remote::Url,
    tree::{Exclude, Node, NodeKind, Tree, id_of},
};
use self::{pages::Pager, reader::Hashed};
use crate::{
    connections::Connections,
    content::Content,
    driver::{Handle, Host, Notice},
    limits::Limits,
    transfer::Event,
};

const TICK: Duration = Duration::from_millis(100);
/// A hash waits at most this long for others to share its page.
const PAGE_DELAY: Duration = Duration::from_millis(5);
/// How long a send that is under way waits for a tracker that has gone.
const TRACKER_PATIENCE: Duration = Duration::from_secs(600);
/// Without the tracker's answer, the origin's lease ends the broadcast.
const UNREGISTER_PATIENCE: Duration = Duration::from_secs(1);

pub struct Config {
    pub key: Key,
    pub trackers: Trackers,
    pub zone: Option<Name>,
    pub change: Change,
    pub plan: Plan,
    /// How long a target may get nowhere, if the user has said so.
    pub stall_timeout: Option<Duration>,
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
}

impl State {
    /// What the targets that are not out of the race hold, on average.
    pub fn average_bytes(&self) -> u64 {
        let running =
            || self.targets.iter().filter(|(_, target)| target.state.is_at_work() || target.state.is_done());
        running().map(|(_, target)| target.summary.held_bytes).fold(0, u64::saturating_add)
            / running().count().max(1) as u64
    }
}

struct Send {
    config: Config,
    input: Arc<Input>,
    host: Host,
    tracker: ReconnectingSession,
    connection: Option<quinn::Connection>,
    lost_at: Option<Instant>,
    losses: u32,
    flow: Option<Flow>,
    state: State,
}

/// The part that exists once the broadcast is registered.
struct Flow {
    spec: Spec,
    handle: Handle,
    hashed: mpsc::UnboundedReceiver<Result<Hashed, Invalid>>,
    pager: Pager,
    page_due: Option<Instant>,
    started: Instant,
    paused: Duration,
    /// While the tracker searches the peers for forgotten blocks, the manifest must not grow.
    is_searching: bool,
}

/// Returns when every target has the content, has failed or is down, or when `stop` ends.
pub async fn send(
    config: Config,
    input: Input,
    show: impl FnMut(&State),
    stop: impl Future<Output = ()>,
) -> Result<State, Invalid> {
    config.key.require(&[Role::Admin], "send")?;
    let endpoint = Endpoint::client(&config.key)?;
    let (notify, notices) = mpsc::unbounded_channel();
    let signer = Arc::new(Signer::from_seed(&signing::random()));
    let host = Host {
        signer,
        connections: Connections::new(endpoint.clone()),
        limits: Limits::default(),
        notices: notify,
    };
    let tracker = ReconnectingSession::new(endpoint.clone(), config.trackers.clone());
    let (input, state) = (input.into(), State::default());
    let mut send =
        Send { config, input, host, tracker, connection: None, lost_at: None, losses: 0, flow: None, state };
    let result = tokio::select! {
        result = send.run(notices, show) => result,
        () = stop => Ok(()),
    };
    send.measure();
    if send.flow.is_some() {
        let _ = time::timeout(UNREGISTER_PATIENCE, send.unregister()).await;
    }
    endpoint.close().await;
    result.map(|()| send.state)
}

impl Send {
    async fn run(
        &mut self,
        mut notices: mpsc::UnboundedReceiver<(BroadcastId, Notice)>,
        mut show: impl FnMut(&State),
    ) -> Result<(), Invalid> {
        let mut ticks = time::interval(TICK);
        ticks.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
        let (mut ask_again, mut reported_bytes, mut reported_at) = (false, 0, Instant::now());
        loop {
            let page_due = self.flow.as_ref().and_then(|flow| flow.page_due);
            let hashed = async { self.flow.as_mut().filter(|flow| !flow.is_searching)?.hashed.recv().await };
            tokio::select! {
                news = self.tracker.next() => {
                    ask_again |= matches!(news, SessionEvent::Order(Order::NotYet));
                    if self.hear(news).await? {
                        return Ok(());
                    }
                }
                Some(hashed) = hashed => self.add_pages(Some(hashed?)).await?,
                () = time::sleep_until(page_due.unwrap_or_else(Instant::now)), if page_due.is_some() => self.add_pages(None).await?,
                Some((broadcast, notice)) = notices.recv() => match notice {
                    Notice::Complain(complaint) => self.tracker.send(&Report::Complain { broadcast, complaint }),
                    // Once there is a version, the peers can do without us.
                    Notice::Damaged if self.state.version.is_none() => return Err(self.input.changed(&[])),
                    _ => {}
                },
                _ = ticks.tick() => {
                    if std::mem::take(&mut ask_again) {
                        self.introduce();
                    }
                    if reported_bytes != self.state.read_bytes && reported_at.elapsed() >= Duration::from_secs(1) {
                        (reported_bytes, reported_at) = (self.state.read_bytes, Instant::now());
                        self.report_reading();
                    }
                    self.measure();
                    show(&self.state);
                }
            }
        }
    }

    /// Returns true when there is nothing left to wait for.
    async fn hear(&mut self, news: SessionEvent) -> Result<bool, Invalid> {
        match news {
            SessionEvent::Connected(connection) => {
                (self.connection, self.lost_at) = (Some(connection), None);
                self.tracker.set_stall_timeout(self.config.stall_timeout)?;
                self.introduce();
            }
            SessionEvent::Lost(SessionError::Lost(why)) if self.connection.is_some() => {
                if self.lost_at.is_none() {
                    warn!("{why}; still trying");
                }
                // A tracker that hangs up on each attempt to register is not going to accept the next.
                self.losses += 1;
                if self.flow.is_none() && self.losses > 1
                    || self.lost_at.get_or_insert_with(Instant::now).elapsed() > TRACKER_PATIENCE
                {
                    invalid!("{why}");
                }
            }
            SessionEvent::Lost(error) => invalid!("{error}"),
            SessionEvent::Order(Order::Refused(why)) => invalid!("{why}"),
            SessionEvent::Order(Order::Warning(text)) => warn!("{text}"),
            SessionEvent::Order(Order::Registered { spec, targets }) if self.flow.is_none() => {
                self.begin(spec, targets)
            }
            SessionEvent::Order(Order::Leechers { leechers, copies }) => {
                if let Some(flow) = &mut self.flow {
                    flow.is_searching = copies == COPIES_TO_PAUSE;
                    flow.handle.tell(Event::Leechers { leechers, copies }).await;
                }
            }
            SessionEvent::Order(Order::Limits(limits)) => {
                let limits = limits.into_iter().map(|(position, limit)| (position as usize, limit));
                self.state.limits.extend(limits.filter(|&(position, _)| position < self.state.targets.len()));
            }
            SessionEvent::Order(Order::Targets { version, changed }) => {
                self.state.version = version;
                for (position, target) in changed {
                    // A tracker that has restarted knows less than we do.
                    let is_open = |known: &&mut (Name, Target)| !known.1.state.is_done();
                    self.state
                        .targets
                        .get_mut(position as usize)
                        .filter(is_open)
                        .into_iter()
                        .for_each(|known| known.1 = target.clone());
                }
                return Ok(self.state.targets.iter().all(|(_, target)| target.state.is_settled()));
            }
            SessionEvent::Order(_) => {}
        }
        Ok(false)
    }

    fn introduce(&mut self) {
        let Some(connection) = &self.connection else { return };
        let (key, proof) = (self.host.signer.public(), strew_transport::prove(&self.host.signer, connection));
        let Config { zone, plan, change, .. } = &self.config;
        self.tracker.send(&match &self.flow {
            Some(flow) => Report::Resume { broadcast: flow.spec.broadcast, key, proof },
            None => Report::Register(
                Register { key, proof, zone: zone.clone(), plan: *plan, change: change.clone() }.into(),
            ),
        });
        self.report_reading();
        self.state.seal.into_iter().for_each(|seal| self.tracker.send(&Report::Seal(seal)));
    }

    fn report_reading(&mut self) {
        if let Some(flow) = &self.flow {
            let summary = Summary { held_bytes: self.state.read_bytes, ..Summary::default() };
            self.tracker.send(&Report::Progress { broadcast: flow.spec.broadcast, summary });
        }
    }

    /// Only now is the input read: a pipe's bytes would be lost to a send that is refused.
    fn begin(&mut self, spec: Spec, targets: Vec<Name>) {
        let waiting = Target { state: TargetState::Fetching, seconds: 0.0, summary: Summary::default() };
        self.state.targets = targets.into_iter().map(|name| (name, waiting.clone())).collect();
        let content = Content::new(Manifest::new(spec.clone()), self.input.body());
        self.flow = Some(Flow {
            spec,
            hashed: reader::start(&self.input, &content),
            handle: Handle::spawn(self.host.clone(), content, Vec::new()),
            pager: Pager::default(),
            page_due: None,
            started: Instant::now(),
            paused: Duration::ZERO,
            is_searching: false,
        });
    }

    /// Without a new hash, those that are waiting have waited long enough.
    async fn add_pages(&mut self, hashed: Option<Hashed>) -> Result<(), Invalid> {
        let Some(flow) = &mut self.flow else { return Ok(()) };
        let hurry = hashed.is_none();
        if let Some(hashed) = hashed {
            flow.paused += hashed.paused;
            flow.pager.add(hashed);
        }
        while let Some((pieces, size)) = flow.pager.cut(hurry) {
            let (blocks, seal) = {
                let mut manifest = flow.handle.content.manifest();
                manifest.sign(pieces, size.map(|size| (size, self.input.kind)), &self.host.signer)?;
                (manifest.blocks(), manifest.seal())
            };
            flow.page_due = None;
            self.state.read_bytes = flow.pager.bytes;
            self.state.reading_seconds = flow.started.elapsed().saturating_sub(flow.paused).as_secs_f64();
            self.state.seal = seal;
            seal.into_iter().for_each(|seal| self.tracker.send(&Report::Seal(seal)));
            flow.handle.tell(Event::Page { blocks, sealed: seal.is_some() }).await;
        }
        flow.page_due =
            flow.pager.has_pending().then(|| flow.page_due.unwrap_or(Instant::now() + PAGE_DELAY));
        Ok(())
    }

    fn measure(&mut self) {
        let (Some(flow), state) = (&self.flow, &mut self.state) else { return };
        state.has_lost_tracker = self.lost_at.is_some();
        state.is_spool_full = flow.handle.content.is_spool_full();
        state.seconds = flow.started.elapsed().as_secs_f64();
        state.sent_bytes = flow.handle.content.sent_bytes.load(Relaxed);
    }

    async fn unregister(&mut self) {
        self.tracker.send(&Report::Unregister);
        while !matches!(
            self.tracker.next().await,
            SessionEvent::Order(Order::Unregistered) | SessionEvent::Lost(_) | SessionEvent::Connected(_)
        ) {}
    }
}
