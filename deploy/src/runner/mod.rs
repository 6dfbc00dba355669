//! Drives the [`Worker`] beside a peer daemon: working copies, processes and logs.

mod cgroups;
mod files;
pub mod keeper;
mod launch;
pub(crate) mod log_writer;
pub mod logs;
pub mod machine;
mod output;
mod recorder;

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    net::IpAddr,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use strew_peer::daemon::{Daemon, Plug, PlugEvent};
use strew_protocol::{Invalid, Seconds, frame, lock, signing};
use strew_transport::Clock;
use tokio::{
    sync::{mpsc, oneshot},
    task::{JoinSet, spawn_blocking},
    time,
};
use tracing::{info, warn};

pub use self::machine::User;
use self::{cgroups::Cgroups, files::WorkDir, launch::Site, logs::Logs};
use crate::{
    app::{Options, Resources, RunId, RunState},
    messages::{FromWorker, Launch, Offer, ToMaster, ToWorker},
    worker::{Action, Event, Settings, Worker},
};

const CLEANUP_INTERVAL: Duration = Duration::from_secs(1800);
const ENDED_RUNS_KEPT: usize = 1000;

pub struct Config {
    pub cores: u32,
    pub memory: u64,
    pub gpus: Vec<String>,
    pub work_dir: PathBuf,
    /// The peer's, through which programs reach it.
    pub data_dir: PathBuf,
    pub run_as: Option<User>,
    pub register_timeout: Duration,
    pub register_attempts: u32,
    pub app_data_ttl: Duration,
    /// For each of a process's two logs.
    pub log_bytes_max: u64,
    pub uses_cgroups: bool,
}

/// What the worker shows of itself.
#[derive(Clone, Default)]
pub struct Board {
    pub is_registered: bool,
    pub total: Resources,
    pub logs: Arc<Logs>,
    /// The newest first.
    pub runs: VecDeque<Shown>,
}

#[derive(Clone)]
pub struct Shown {
    pub id: RunId,
    pub name: String,
    pub needs: Resources,
    pub state: RunState,
    pub started: Seconds,
}

pub struct Runner {
    worker: Worker,
    plug: Plug,
    site: Arc<Site>,
    app_data_ttl: Duration,
    clock: Clock,
    master: Option<IpAddr>,
    /// Dropping one kills its run.
    kills: BTreeMap<RunId, oneshot::Sender<()>>,
    /// Dropping one lets its rank start.
    gates: BTreeMap<RunId, oneshot::Sender<()>>,
    /// Each run adds four at most.
    events: mpsc::UnboundedReceiver<Event>,
    tasks: JoinSet<()>,
    /// The peer's, which programs must reach.
    socket: PathBuf,
    stores: [PathBuf; 2],
    admission: JoinSet<()>,
    board: Arc<Mutex<Board>>,
}

impl Runner {
    pub fn open(config: Config, peer: &mut Daemon) -> Result<Self, Invalid> {
        let plug = peer.plug();
        let (socket, stores) = peer.client_paths(&config.data_dir);
        if let Some(user) = &config.run_as
            && let Err(error) = user.admit(&socket, &stores)
            && error.kind() != io::ErrorKind::NotFound
        {
            return Err(Invalid(format!("cannot open the peer to {}: {error}", user.name)));
        }
        let Config { cores, memory, gpus, work_dir, data_dir, run_as, app_data_ttl, log_bytes_max, .. } =
            config;
        let offer = Offer { instance: u64::from_le_bytes(signing::random()), cores, memory, gpus };
        let work_dir = WorkDir::open(&work_dir, plug.requests.clone(), run_as.clone())?;
        let logs = Arc::new(Logs::new(&work_dir.path));
        let board = Board { total: offer.resources(), logs: logs.clone(), ..Board::default() };
        let cgroups = config.uses_cgroups.then(Cgroups::find);
        let cgroups = cgroups.and_then(|found| {
            found.inspect_err(|why| warn!("cores and memory are booked, but not enforced: {why}")).ok()
        });
        let (data_dir, (news, events)) =
            (data_dir.canonicalize().unwrap_or(data_dir), mpsc::unbounded_channel());
        let settings = Settings {
            offer,
            register_timeout: config.register_timeout.as_secs_f64(),
            register_attempts: config.register_attempts,
            cleanup_interval: app_data_ttl.clamp(Duration::from_secs(1), CLEANUP_INTERVAL).as_secs_f64(),
        };
        let clock = Clock::start();
        Ok(Self {
            worker: Worker::new(settings, clock.now()),
            plug,
            site: Arc::new(Site {
                home: work_dir.home(),
                work_dir,
                logs,
                data_dir,
                run_as,
                cgroups,
                log_bytes_max,
                news,
                listings: Mutex::default(),
            }),
            app_data_ttl,
            clock,
            master: None,
            kills: BTreeMap::new(),
            gates: BTreeMap::new(),
            events,
            tasks: JoinSet::new(),
            socket,
            stores,
            admission: JoinSet::new(),
            board: Arc::new(board.into()),
        })
    }

    pub fn board(&self) -> Arc<Mutex<Board>> {
        self.board.clone()
    }

    /// Runs the peer too. After `stop`, it returns once every process has ended.
    pub async fn run(self, peer: Daemon, stop: impl Future<Output = ()>) -> Result<(), Invalid> {
        let (working, done) = oneshot::channel::<()>();
        let work = async { (self.work(stop).await, drop(working)).0 };
        tokio::try_join!(peer.run(async { drop(done.await) }), work).map(drop)
    }

    async fn work(mut self, stop: impl Future<Output = ()>) -> Result<(), Invalid> {
        let (mut stop, mut is_stopping) = (std::pin::pin!(stop), false);
        loop {
            let event = tokio::select! {
                Some(event) = self.plug.events.recv() => self.translate(event),
                Some(event) = self.events.recv() => Some(event),
                Some(_) = self.tasks.join_next() => None,
                () = time::sleep_until(self.clock.instant(self.worker.next_wake())) => None,
                () = &mut stop, if !is_stopping => {
                    is_stopping = true;
                    Some(Event::Stop)
                }
            };
            if let Some(Event::StateChanged(id, state)) = &event {
                self.note(*id, state);
            }
            let now = self.clock.now();
            event.into_iter().for_each(|event| self.worker.handle(event, now));
            lock(&self.board).is_registered = self.worker.is_registered();
            for action in self.worker.step(now) {
                if let Action::Exit(result) = action {
                    return result.map_err(|why| Invalid(format!("cannot register with a master: {why}")));
                }
                self.perform(action).await;
            }
        }
    }

    fn translate(&mut self, event: PlugEvent) -> Option<Event> {
        Some(match event {
            PlugEvent::Joined(master) => {
                self.master = Some(master);
                self.admit_user_again();
                Event::MasterChanged
            }
            PlugEvent::Lost(why) => Event::MasterLost(why),
            PlugEvent::Message(bytes) if bytes.is_empty() => {
                Event::Message(ToWorker::RegisterWorkerFailed(crate::messages::NO_MASTER.into()))
            }
            PlugEvent::Message(bytes) => {
                let order =
                    frame::decode(&bytes).inspect_err(|error| warn!("from the master: {error}")).ok()?;
                if let ToWorker::RegisteredWorker { .. } = order {
                    info!("registered with the master, with {}", lock(&self.board).total);
                }
                Event::Message(order)
            }
        })
    }

    /// The peer joins anew when a store has been replaced. On a full disk, its socket is made only once there is room.
    fn admit_user_again(&mut self) {
        let Some(user) = self.site.run_as.clone() else { return };
        let socket = self.socket.clone();
        let stores = self.stores.clone();
        let admit = move || user.admit(&socket, &stores).is_ok();
        self.admission = JoinSet::new();
        self.admission.spawn(async move {
            while spawn_blocking(admit.clone()).await.is_ok_and(|is_admitted| !is_admitted) {
                time::sleep(Duration::from_secs(1)).await;
            }
        });
    }

    async fn perform(&mut self, action: Action) {
        let (site, reports, ttl) = (self.site.clone(), self.plug.reports.clone(), self.app_data_ttl);
        let encode = |message| frame::encode(&ToMaster::Worker(message));
        match action {
            Action::Send(message) => drop(reports.send(encode(message)).await),
            Action::Start(launch, options) => self.start(*launch, options),
            Action::Begin(id) => drop(self.gates.remove(&id)),
            Action::Kill(id) => drop(self.kills.remove(&id)),
            Action::ReadLogs { query, cursors, bytes_max } => drop(spawn_blocking(move || {
                let chunks = site.logs.read_all(&cursors, bytes_max);
                reports.blocking_send(encode(FromWorker::Logs { query, chunks }))
            })),
            Action::ReadResults { query, offsets, bytes_max } => {
                spawn_blocking(move || {
                    let pieces = site.read_results(&offsets, bytes_max);
                    let _ = reports.blocking_send(encode(FromWorker::Results { query, pieces }));
                });
            }
            Action::WorkDirCleanup => drop(spawn_blocking(move || {
                site.news.send(Event::OldFolders(site.work_dir.older_than(ttl))).ok()
            })),
            Action::Delete(folders) => drop(spawn_blocking(move || site.work_dir.delete(&folders, ttl))),
            Action::Exit(_) => {}
        }
    }

    fn start(&mut self, mut launch: Launch, options: Options) {
        // A worker that the master sees on loopback shares its machine, and so its address.
        for host in launch.driver_host.iter_mut().chain(launch.gang.iter_mut().map(|gang| &mut gang.host)) {
            *host = self.master.filter(|_| host.is_loopback()).unwrap_or(*host);
        }
        let (id, name, needs, (kill, killed)) =
            (launch.id, launch.name.clone(), launch.program.needs, oneshot::channel());
        let runs = &mut lock(&self.board).runs;
        runs.push_front(Shown { id, name, needs, state: RunState::Launching, started: self.clock.now() });
        if runs.len() > ENDED_RUNS_KEPT + self.kills.len() {
            runs.iter().rposition(|run| !run.state.is_active()).map(|oldest| runs.remove(oldest));
        }
        self.kills.insert(id, kill);
        let (gate, begun) = oneshot::channel();
        self.gates.insert(id, gate);
        self.tasks.spawn(self.site.clone().run(launch, options, begun, killed));
    }

    fn note(&mut self, id: RunId, state: &RunState) {
        let cause = state.cause().map(|why| format!(": {why}")).unwrap_or_default();
        info!("{} of {} is {}{cause}", id.part, id.app, state.name(id.part));
        lock(&self.board)
            .runs
            .iter_mut()
            .find(|run| run.id == id)
            .into_iter()
            .for_each(|run| run.state = state.clone());
        if !state.is_active() {
            self.kills.remove(&id);
            self.gates.remove(&id);
        }
    }
}
