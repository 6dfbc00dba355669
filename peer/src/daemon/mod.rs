//! The peer daemon: it stays joined to the tracker, and runs a transfer for each order.

mod chores;
mod gets;
mod links;
mod orders;
mod plug;
mod status;
mod upkeep;
mod values;
mod work;

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use strew_protocol::{
    Invalid,
    control::{Hold, Holding, Join, Order, Profile, Report},
    data_folder,
    dest::Dest,
    keys::Role,
    name::Name,
    signing::{self, Signer},
    spec::BroadcastId,
};
use strew_transport::{
    endpoint::{Endpoint, Listen, Service},
    keys::Key,
    session::{ReconnectingSession, SessionError, SessionEvent, Trackers},
};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time,
};
use tracing::{info, warn};

use self::{chores::Chore, gets::Waiter, upkeep::Scrubs, work::WorkLog};
pub use self::{
    plug::{Plug, PlugEvent},
    status::{Monitor, Status, TransferStatus},
    upkeep::Upkeep,
};
pub use crate::store::{CopyStatus, Usage};
use crate::{
    blocking,
    connections::{Connections, Incoming},
    driver::{Handle, Host, Notice},
    limits::Limits,
    local::{self, Reply, Request},
    lock,
    store::{Place, Store},
    transfer::Event,
};

const HOUSEKEEPING_INTERVAL: Duration = Duration::from_millis(500);
/// New links, and new requests from programs, that wait for the daemon.
const INBOX: usize = 256;

pub struct Config {
    pub key: Key,
    pub trackers: Trackers,
    pub listen: Listen,
    /// By default, the address that the tracker sees.
    pub advertise: Option<SocketAddr>,
    pub profile: Profile,
    pub data_dir: PathBuf,
    pub dest_root: PathBuf,
    /// Bytes per second, over all transfers.
    pub max_upload: Option<u64>,
    pub max_download: Option<u64>,
    /// For the cache, in bytes. By default, a quarter of its file system.
    pub quota: Option<u64>,
    pub upkeep: Upkeep,
    pub mode: Mode,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mode {
    /// This node's daemon, which its programs find by themselves.
    Node,
    /// One of several on a machine. Programs must name its data folder.
    Unlisted,
    /// Fetches for one command. It is no target, and has no socket.
    Temporary,
    /// As `Temporary`, for a program that uses the library. It has a socket.
    Embedded,
    /// The target of one `send --ssh`. It has no socket.
    Guest,
}

impl Mode {
    fn is_temporary(self) -> bool {
        matches!(self, Self::Temporary | Self::Embedded)
    }
}

impl Config {
    /// For a peer that lasts as long as one command or program, and keeps everything in one folder.
    pub fn passing(
        mode: Mode,
        (key, trackers): (Key, Trackers),
        name: Name,
        zone: Option<Name>,
        folder: &Path,
    ) -> Self {
        Self {
            key,
            trackers,
            listen: Listen::default(),
            advertise: None,
            profile: Profile { name, zone, labels: Default::default() },
            data_dir: folder.into(),
            dest_root: folder.into(),
            max_upload: None,
            max_download: None,
            quota: Some(u64::MAX),
            upkeep: Default::default(),
            mode,
        }
    }
}

pub struct Daemon {
    endpoint: Endpoint,
    address: SocketAddr,
    profile: Profile,
    mode: Mode,
    host: Host,
    tracker: ReconnectingSession,
    contact: Contact,
    store: Arc<Mutex<Store>>,
    transfers: HashMap<BroadcastId, Running>,
    fetches: HashMap<BroadcastId, Fetch>,
    chores: JoinSet<Chore>,
    work: WorkLog,
    /// Dests with an old version that was in use when it should have gone.
    unpruned: BTreeSet<Dest>,
    /// Content that a program has been lent, for as long as it listens.
    pins: Vec<(BroadcastId, watch::Sender<Reply>)>,
    early_links: VecDeque<(Instant, Incoming)>,
    /// Copies whose manifests are being read.
    opening: BTreeSet<BroadcastId>,
    scrubs: Scrubs,
    pulse: status::Pulse,
    monitor: Monitor,
    instance: u64,
    waiters: Vec<Waiter>,
    watchers: Vec<watch::Sender<Reply>>,
    requests_made: u64,
    requests: mpsc::Sender<Request>,
    inboxes: Option<Inboxes>,
    plug: Option<mpsc::UnboundedSender<PlugEvent>>,
    tasks: JoinSet<()>,
    _lock: std::fs::File,
}

struct Inboxes {
    links: mpsc::Receiver<Incoming>,
    notices: mpsc::UnboundedReceiver<(BroadcastId, Notice)>,
    requests: mpsc::Receiver<Request>,
    reports: Option<mpsc::Receiver<Vec<u8>>>,
    looks: mpsc::Receiver<tokio::sync::oneshot::Sender<Status>>,
}

/// How things stand with the tracker.
struct Contact {
    has_ever_joined: bool,
    address: IpAddr,
    /// Since when, and why, we are not joined.
    lost: Option<(Instant, String)>,
    /// The figures of fetches that have ended meanwhile. No new ones begin.
    unreported: Vec<Report>,
    /// The dests that have been changed by this session's orders, so that the tracker surely knows what lies there.
    changed_dests: BTreeSet<Dest>,
}

struct Running {
    handle: Handle,
    /// Of its copy in the store.
    name: String,
}

/// Content that is being fetched, or checked before it is delivered.
struct Fetch {
    hold: Hold,
    /// False for a `get`, which leaves the dest alone.
    delivers: bool,
    place: Place,
    /// The copy that is being checked.
    checks: Option<String>,
    /// A leecher has had bad data from it, so it is read back before it counts.
    is_suspect: bool,
    started: Instant,
}

impl Daemon {
    pub fn open(config: Config) -> Result<Self, Invalid> {
        let Config {
            key,
            trackers,
            listen,
            advertise,
            profile,
            data_dir,
            dest_root,
            max_upload,
            max_download,
            quota,
            upkeep,
            mode,
        } = config;
        key.require(&[Role::Peer, Role::Admin], "join as a peer")?;
        let folder_lock = data_folder::lock_folder(&data_dir, "peer", "--data-dir")?;
        let secret = data_folder::secret(&data_dir, "peer")?;
        let endpoint = Endpoint::server(&key, listen, Service::Peer, &secret)?;
        let store = Arc::new(Mutex::new(Store::open(&data_dir, &dest_root, quota)?));
        let mut address = advertise.unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into());
        if address.port() == 0 {
            address.set_port(endpoint.address().port());
        }
        let ((new_links, links), (requests, asked)) = (mpsc::channel(INBOX), mpsc::channel(INBOX));
        let (notify, notices) = mpsc::unbounded_channel();
        let signer = Arc::new(Signer::from_seed(&blake3::derive_key("strew 1 node key", &secret)));
        let limits = Limits::default().and(max_upload, max_download);
        let host = Host { signer, connections: Connections::new(endpoint.clone()), limits, notices: notify };
        let (monitor, looks) = Monitor::new(host.connections.meters.clone(), store.clone());
        let mut tasks = JoinSet::new();
        tasks.spawn(host.connections.clone().accept(new_links));
        if !matches!(mode, Mode::Temporary | Mode::Guest) {
            tasks.spawn(upkeep::remember_revoked(&endpoint, &data_dir)?);
            tasks.spawn(
                local::Server::bind(&data_dir, key.cluster, mode == Mode::Node)?.run(requests.clone()),
            );
        }
        let lost = Some((Instant::now(), format!("no tracker answers at {trackers}")));
        Ok(Self {
            tracker: ReconnectingSession::new(endpoint.clone(), trackers),
            endpoint,
            address,
            profile,
            mode,
            host,
            contact: Contact {
                has_ever_joined: false,
                address: Ipv4Addr::UNSPECIFIED.into(),
                lost,
                unreported: Vec::new(),
                changed_dests: BTreeSet::new(),
            },
            store,
            transfers: HashMap::new(),
            fetches: HashMap::new(),
            chores: JoinSet::new(),
            work: WorkLog::default(),
            unpruned: BTreeSet::new(),
            pins: Vec::new(),
            early_links: VecDeque::new(),
            opening: BTreeSet::new(),
            scrubs: Scrubs::new(upkeep),
            pulse: status::Pulse::new(max_download),
            monitor,
            instance: u64::from_le_bytes(signing::random()),
            waiters: Vec::new(),
            watchers: Vec::new(),
            requests_made: 0,
            requests,
            inboxes: Some(Inboxes { links, notices, requests: asked, reports: None, looks }),
            plug: None,
            tasks,
            _lock: folder_lock,
        })
    }

    /// The way in for a `get` from this process.
    pub fn requests(&self) -> mpsc::Sender<Request> {
        self.requests.clone()
    }

    /// The socket, and the folders that hold manifests: what a program must reach to use the daemon.
    pub fn doors(&self, data_dir: &Path) -> (PathBuf, [PathBuf; 2]) {
        (data_dir.join(local::SOCKET), lock(&self.store).folders())
    }

    /// Serves until `stop`, or until it is clear that the tracker will never take this node.
    pub async fn run(mut self, stop: impl Future<Output = ()>) -> Result<(), Invalid> {
        info!("peer {} listening on {}", self.profile.name, self.endpoint.address());
        let result = tokio::select! {
            result = self.serve() => result,
            () = stop => Ok(()),
        };
        self.transfers.clear();
        self.tasks.shutdown().await;
        self.endpoint.close().await;
        result
    }

    async fn serve(&mut self) -> Result<(), Invalid> {
        let Some(Inboxes { mut links, mut notices, mut requests, mut reports, mut looks }) =
            self.inboxes.take()
        else {
            return Ok(());
        };
        let mut housekeeping = time::interval(HOUSEKEEPING_INTERVAL);
        housekeeping.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                news = self.tracker.next() => self.hear(news).await?,
                Some(incoming) = links.recv() => self.route(incoming).await,
                Some((broadcast, notice)) = notices.recv() => self.notice(broadcast, notice).await,
                Some(bytes) = async { reports.as_mut()?.recv().await } => self.tracker.send(&Report::Plugin(bytes)),
                Some(request) = requests.recv() => self.answer(request).await,
                Some(look) = looks.recv() => drop(look.send(self.status())),
                Some(Ok(chore)) = self.chores.join_next() => self.end_chore(chore).await,
                _ = housekeeping.tick() => {
                    if let Some(report) = self.work.news() {
                        self.tracker.send(&report);
                    }
                    self.review_links();
                    self.keep_up().await;
                    self.report_vitals().await;
                    self.review_gets(false).await;
                    for dest in std::mem::take(&mut self.unpruned) {
                        self.prune(dest).await;
                    }
                }
            }
        }
    }

    async fn hear(&mut self, news: SessionEvent) -> Result<(), Invalid> {
        match news {
            SessionEvent::Connected(connection) => self.join(&connection).await,
            SessionEvent::Order(Order::Joined) => {
                info!("joined the tracker as {}", self.profile.name);
                (self.contact.has_ever_joined, self.contact.lost) = (true, None);
                self.contact.unreported.drain(..).for_each(|report| self.tracker.send(&report));
                self.contact.changed_dests.clear();
                self.pulse.forget();
                self.work.forget_reported();
                self.tell_all(Event::Tracker { connected: true }).await;
                self.tell_plug(PlugEvent::Joined(self.contact.address));
                self.review_gets(true).await;
            }
            SessionEvent::Order(Order::Hold(hold) | Order::CatchUp(hold)) => self.hold(*hold, true).await,
            SessionEvent::Order(Order::Sources { broadcast, sources, spares }) => {
                if let Some(running) = self.transfers.get(&broadcast) {
                    running.handle.tell(Event::Sources { sources, spares }).await;
                }
            }
            SessionEvent::Order(Order::Measure { broadcast }) => {
                if let Some(running) = self.transfers.get(&broadcast) {
                    running.handle.tell(Event::Measure).await;
                }
            }
            SessionEvent::Order(Order::Abandon { broadcast }) if self.is_publishing(broadcast) => {}
            SessionEvent::Order(Order::Abandon { broadcast }) => self.abandon(broadcast, true).await,
            SessionEvent::Order(Order::Examine { ticket, partners }) => self.examine(ticket, partners).await,
            SessionEvent::Order(Order::Check { broadcast }) => self.suspect(broadcast).await,
            SessionEvent::Order(Order::Plugin(bytes)) => self.tell_plug(PlugEvent::Message(bytes)),
            SessionEvent::Order(Order::Remove(dest)) => self.remove(dest).await,
            SessionEvent::Order(Order::Verify { errand, broadcast, repairs }) => {
                self.verify(errand, broadcast, repairs).await
            }
            SessionEvent::Order(Order::Found { request, answer }) => self.found(request, answer).await,
            SessionEvent::Order(Order::Refused(why)) | SessionEvent::Lost(SessionError::Rejected(why))
                if !self.contact.has_ever_joined =>
            {
                return Err(Invalid(why));
            }
            SessionEvent::Order(Order::Refused(why)) => {
                self.tracker.restart();
                self.lose_tracker(why).await;
            }
            SessionEvent::Lost(error) => self.lose_tracker(error.to_string()).await,
            SessionEvent::Order(_) => {}
        }
        Ok(())
    }

    async fn join(&mut self, connection: &quinn::Connection) {
        self.contact.address = connection.remote_address().ip().to_canonical();
        let coming = |(&broadcast, fetch): (_, &Fetch)| {
            (broadcast, if fetch.delivers { Holding::Fetching } else { Holding::Getting })
        };
        let mut holdings: HashMap<_, _> = self.fetches.iter().map(coming).collect();
        let (held, applied) = self.with_store(|store| (store.holdings(), store.applied())).await;
        holdings.extend(held);
        self.tracker.send(&Report::Join(Box::new(Join {
            key: self.host.signer.public(),
            proof: strew_transport::prove(&self.host.signer, connection),
            instance: self.instance,
            profile: self.profile.clone(),
            address: self.address,
            temporary: self.mode.is_temporary(),
            holdings: holdings.into_iter().collect(),
            applied,
        })));
    }

    async fn lose_tracker(&mut self, why: String) {
        let (since, said) = self.contact.lost.take().unwrap_or((Instant::now(), String::new()));
        if said != why && matches!(self.mode, Mode::Node | Mode::Unlisted) {
            warn!("{why}; still trying");
        }
        self.tell_plug(PlugEvent::Lost(why.clone()));
        self.contact.lost = Some((since, why));
        self.tell_all(Event::Tracker { connected: false }).await;
    }

    async fn tell_all(&self, event: Event) {
        for running in self.transfers.values() {
            running.handle.tell(event.clone()).await;
        }
    }

    /// What is being fetched, checked, served, or read by a program.
    fn in_use(&self) -> Vec<BroadcastId> {
        let served =
            self.transfers.iter().filter(|(_, running)| running.handle.content.leechers.load(Relaxed) > 0);
        let pinned =
            self.pins.iter().filter(|(_, replies)| !replies.is_closed()).map(|(broadcast, _)| broadcast);
        served.map(|(broadcast, _)| broadcast).chain(pinned).chain(self.fetches.keys()).copied().collect()
    }

    /// Whatever the store has dropped on the way is no longer served, and the tracker hears of it.
    async fn with_store<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Store) -> T + Send + 'static,
    ) -> T {
        let store = self.store.clone();
        let (value, dropped) = blocking(move || {
            let mut store = lock(&store);
            (work(&mut store), store.take_dropped())
        })
        .await;
        for (broadcast, name, was_last) in dropped {
            self.transfers.retain(|_, running| running.name != name);
            if was_last {
                self.tracker.send(&Report::Dropped { broadcast, error: None });
            }
        }
        value
    }
}
