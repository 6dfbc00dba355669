//! The peer daemon: it turns a [`Node`]'s actions into I/O, and never waits for that in its loop.

mod config;
mod disks;
mod objects;
mod plug;
mod programs;
mod revoked;
mod status;
mod transfers;
mod values;

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use strew_protocol::{
    Invalid,
    checkup::Partner,
    control::{Holding, Join, Order, Profile, Rates, Report},
    data_folder,
    keys::Role,
    signing::{self, Signer},
    spec::BroadcastId,
    threads,
};
use strew_transport::{
    Clock,
    endpoint::{Endpoint, Service},
    prove, quic,
    session::{ReconnectingSession, SessionError, SessionEvent},
};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time,
};
use tracing::{info, warn};

pub use self::{
    config::{Config, Mode},
    objects::{ObjectState, Objects, Upstream},
    plug::{Plug, PlugEvent},
    status::{Monitor, Status, TransferStatus},
};
use self::{
    disks::Disks,
    objects::{ObjectDriver, ObjectRequest},
    programs::Server,
    status::{Look, VitalsMeter},
    transfers::Transfers,
    values::Values,
};
pub use crate::links::on_disk;
pub use crate::node::{CopyStatus, ObjectError, Upkeep, Usage};
use crate::{
    disk::{PerPlace, Place},
    links::{Connections, Host, Incoming, Limits, Tcp},
    local::{self, Ask, Reply, Request},
    node::{self, Action, ClientId, Event, Node},
};

/// New links, and new requests from programs, that wait for the daemon.
const INBOX: usize = 256;

pub struct Daemon {
    node: Node,
    clock: Clock,
    endpoint: Endpoint,
    identity: Identity,
    mode: Mode,
    host: Host,
    /// From its flags. The tracker can only lower them.
    own_rates: Rates,
    tracker: ReconnectingSession,
    connection: Option<quic::Connection>,
    disks: Disks,
    transfers: Transfers,
    values: Values,
    objects: ObjectDriver,
    /// From upstreams straight to readers, since the tracker last heard of that.
    passed_through_bytes: u64,
    clients: HashMap<ClientId, watch::Sender<Reply>>,
    clients_made: u64,
    /// Each ends with one thing for the loop to do.
    tasks: JoinSet<TaskResult>,
    /// These run for as long as the daemon does.
    services: JoinSet<()>,
    inboxes: Inboxes,
    requests: mpsc::Sender<Request>,
    worker: plug::Socket,
    mirror: plug::Socket,
    monitor: Monitor,
    vitals: VitalsMeter,
    _lock: std::fs::File,
}

/// What the node tells the tracker of itself.
struct Identity {
    profile: Profile,
    address: SocketAddr,
    /// Random for each process.
    instance: u64,
}

struct Inboxes {
    links: mpsc::Receiver<Incoming>,
    requests: mpsc::Receiver<Request>,
    objects: mpsc::Receiver<ObjectRequest>,
    looks: mpsc::Receiver<Look>,
}

enum TaskResult {
    Event(Event),
    Report(Report),
}

impl Daemon {
    /// This call blocks while the stores are read.
    pub fn open(config: Config) -> Result<Self, Invalid> {
        Self::open_with(config, None)
    }

    /// As [`Self::open`], for a guest whose content is to update what lies at `path`, if anything does.
    pub fn open_for_update(config: Config, path: &Path) -> Result<Self, Invalid> {
        Self::open_with(config, Some(path))
    }

    fn open_with(config: Config, update: Option<&Path>) -> Result<Self, Invalid> {
        config.key.require(&[Role::Peer, Role::Admin], "join as a peer")?;
        let folder_lock = data_folder::lock_folder(&config.data_dir, "peer", "--data-dir")?;
        let secret = data_folder::secret(&config.data_dir, "peer")?;
        let endpoint = Endpoint::server(&config.key, config.listen, Service::Peer, &secret)?;
        let (disks, inventories) = Disks::open(&config, update)?;
        let shares = config.shares();
        let mut services = JoinSet::new();
        let tcp = config.tcp.then(|| Tcp::listening(endpoint.clone(), shares.tcp_lanes, &mut services));
        let own_rates = Rates { max_upload: config.max_upload, max_download: config.max_download };
        let host = Host {
            signer: Arc::new(Signer::from_seed(&blake3::derive_key("strew 1 node key", &secret))),
            connections: Connections::new(endpoint.clone(), tcp),
            limits: Limits::adjustable(own_rates),
        };
        let settings = node::Settings {
            id: host.signer.public().node(),
            roots: PerPlace::new(|place| disks.stores[place].root_path().to_owned()),
            quota: config.quota,
            budget: shares.transfers,
            upkeep: config.upkeep,
            check_threads: threads::count(),
            seed: u64::from_le_bytes(signing::random()),
        };
        let clock = Clock::start();
        let node = Node::new(
            settings,
            inventories,
            format!("no tracker answers at {}", config.trackers),
            clock.now(),
        );

        let (links_tx, links_rx) = mpsc::channel(INBOX);
        let (requests_tx, requests_rx) = mpsc::channel(INBOX);
        let (objects, objects_rx) = ObjectDriver::new();
        let (monitor, looks_rx) = Monitor::new(host.connections.meters.clone());
        services.spawn(host.connections.clone().accept(links_tx));
        if config.mode.has_socket() {
            services.spawn(revoked::remember(&endpoint, &config.data_dir));
            services.spawn(Server::bind(&config, &disks)?.run(requests_tx.clone(), shares.programs));
        }
        let mut address = config.advertise.unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into());
        if address.port() == 0 {
            address.set_port(endpoint.address().port());
        }
        Ok(Self {
            node,
            clock,
            tracker: ReconnectingSession::new(endpoint.clone(), config.trackers),
            connection: None,
            endpoint,
            identity: Identity {
                profile: config.profile,
                address,
                instance: u64::from_le_bytes(signing::random()),
            },
            mode: config.mode,
            host,
            own_rates,
            disks,
            transfers: Transfers::new(),
            values: Values::default(),
            objects,
            passed_through_bytes: 0,
            clients: HashMap::new(),
            clients_made: 0,
            tasks: JoinSet::new(),
            services,
            inboxes: Inboxes { links: links_rx, requests: requests_rx, objects: objects_rx, looks: looks_rx },
            requests: requests_tx,
            worker: plug::Socket::default(),
            mirror: plug::Socket::default(),
            monitor,
            vitals: VitalsMeter::new(own_rates),
            _lock: folder_lock,
        })
    }

    /// Where it listens for other peers.
    pub fn address(&self) -> SocketAddr {
        self.endpoint.address()
    }

    /// The way in for a `get` from this process.
    pub fn requests(&self) -> mpsc::Sender<Request> {
        self.requests.clone()
    }

    /// The socket, and the folders that hold manifests: what a program must reach to use the daemon.
    pub fn client_paths(&self, data_dir: &Path) -> (PathBuf, [PathBuf; 2]) {
        (data_dir.join(local::SOCKET), Place::ALL.map(|place| self.disks.stores[place].folder_path()))
    }

    /// Serves until `stop`, or until it is clear that the tracker will never take this node.
    pub async fn run(mut self, stop: impl Future<Output = ()>) -> Result<(), Invalid> {
        info!("peer {} listening on {}", self.identity.profile.name, self.endpoint.address());
        let result = tokio::select! {
            result = self.serve() => result,
            () = stop => Ok(()),
        };
        self.transfers.running.clear();
        self.services.shutdown().await;
        self.endpoint.close().await;
        result
    }

    async fn serve(&mut self) -> Result<(), Invalid> {
        let mut ticks = time::interval(Duration::from_secs_f64(node::TICK_INTERVAL));
        ticks.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
        loop {
            while let Some(action) = self.node.poll_action() {
                self.perform(action);
            }
            let Inboxes { links, requests, objects, looks } = &mut self.inboxes;
            tokio::select! {
                event = self.tracker.next() => self.handle_session_event(event)?,
                Some(incoming) = links.recv() => self.handle_link(incoming),
                Some((id, notice)) = self.transfers.notices.recv() => self.handle(Event::Transfer(id, notice)),
                Some(request) = requests.recv() => self.handle_request(request),
                Some(request) = objects.recv() => self.handle_object_request(request),
                Some(bytes) = self.worker.next_report() => self.tracker.send(&Report::Plugin(bytes)),
                Some(bytes) = self.mirror.next_report() => self.ask_for_mirror(bytes),
                Some(look) = looks.recv() => look(self),
                Some(ended) = self.tasks.join_next() => match ended {
                    Ok(TaskResult::Event(event)) => self.handle(event),
                    Ok(TaskResult::Report(report)) => self.tracker.send(&report),
                    Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                    Err(_) => {}
                },
                _ = ticks.tick() => {
                    self.node.tick(self.clock.now());
                    self.transfers.drop_stale_links();
                    self.report_vitals();
                    self.report_passed_through();
                }
            }
        }
    }

    fn handle(&mut self, event: Event) {
        if let Event::ClientGone(client) = event {
            self.clients.remove(&client);
            self.values.forget(client);
            self.objects.forget(client);
        }
        self.node.handle(event, self.clock.now());
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Join { holdings, applied } => self.join(holdings, applied),
            Action::Reconnect => {
                self.tracker.reconnect();
                self.lose_tracker("the node joins the tracker anew".into());
            }
            Action::Report(report) => self.tracker.send(&report),
            Action::Disk(place, id, job) => {
                let result = self.disks.run(place, id.epoch, job);
                self.tasks.spawn(async move { TaskResult::Event(Event::Disk(id, result.await)) });
            }
            Action::StartTransfer(start) => self.start_transfer(*start),
            Action::StopTransfer(broadcast) => {
                self.transfers.running.remove(&broadcast);
                self.values.stop(broadcast);
                self.objects.stop_feed(broadcast);
            }
            Action::ToTransfer(broadcast, event) => self.transfers.running[&broadcast].send_event(event),
            Action::Select(broadcast, selection) => self.transfers.running[&broadcast].select(selection),
            Action::AcceptLinks(broadcast) => self.transfers.accept_links(broadcast),
            Action::ForgetRecent(broadcast) => self.transfers.running[&broadcast].content.forget_recent(),
            Action::Reply(client, reply) => {
                self.values.forget(client);
                if let Some(replies) = self.clients.get(&client) {
                    replies.send_replace(reply);
                }
            }
            Action::Object(action) => self.perform_on_object(action),
            Action::Fetched(seconds) => self.host.connections.meters.fetch_seconds.observe(seconds),
            Action::Idle => transfers::give_memory_back(),
            Action::Info(text) => info!("{text}"),
            Action::Warn(text) => warn!("{text}"),
        }
    }

    fn handle_session_event(&mut self, event: SessionEvent) -> Result<(), Invalid> {
        match event {
            SessionEvent::Connected(connection) => {
                self.connection = Some(connection);
                self.handle(Event::Connected(self.tracker.features()));
            }
            SessionEvent::Order(Order::Refused(why)) | SessionEvent::Lost(SessionError::Rejected(why))
                if !self.node.has_ever_joined() =>
            {
                return Err(Invalid(why));
            }
            SessionEvent::Order(Order::Refused(why)) => {
                self.tracker.restart();
                self.lose_tracker(why);
            }
            SessionEvent::Lost(error) => self.lose_tracker(error.to_string()),
            SessionEvent::Order(Order::Joined) => {
                info!("joined the tracker as {}", self.identity.profile.name);
                self.vitals.forget_reported();
                self.report_vitals();
                self.send_to_plugs(PlugEvent::Joined(self.tracker_address()));
                self.handle(Event::Order(Order::Joined));
            }
            SessionEvent::Order(Order::Plugin(bytes)) => self.worker.send(PlugEvent::Message(bytes)),
            SessionEvent::Order(Order::Mirror(bytes)) => self.mirror.send(PlugEvent::Message(bytes)),
            SessionEvent::Order(Order::Examine { ticket, partners }) => self.examine(ticket, partners),
            SessionEvent::Order(Order::SetRates(rates)) => self.set_rates(rates),
            SessionEvent::Order(order) => self.handle(Event::Order(order)),
        }
        Ok(())
    }

    fn set_rates(&mut self, ordered: Rates) {
        let rates = ordered.within(self.own_rates);
        self.host.limits.set(rates);
        self.vitals.set_rates(rates);
        self.tracker.send(&Report::Rates(rates));
    }

    fn tracker_address(&self) -> IpAddr {
        self.connection.as_ref().expect("orders come over a connection").remote_address().ip().to_canonical()
    }

    fn join(&mut self, holdings: Vec<(BroadcastId, Holding)>, applied: Vec<(BroadcastId, u64)>) {
        let connection = self.connection.as_ref().expect("the node joins once it is connected");
        self.tracker.send(&Report::Join(Box::new(Join {
            key: self.host.signer.public(),
            proof: prove(&self.host.signer, connection),
            instance: self.identity.instance,
            profile: self.identity.profile.clone(),
            address: self.identity.address,
            temporary: self.mode.is_temporary(),
            holdings,
            applied,
        })));
    }

    fn lose_tracker(&mut self, why: String) {
        self.connection = None;
        if self.node.lost() != Some(&why) && self.mode.is_permanent() {
            warn!("{why}; still trying");
        }
        self.send_to_plugs(PlugEvent::Lost(why.clone()));
        self.handle(Event::Lost(why));
    }

    fn examine(&mut self, ticket: u64, partners: Vec<Partner>) {
        let endpoint = self.endpoint.clone();
        let space = self.node.space();
        let disk_bytes = (space.total_bytes != u64::MAX).then_some((space.free_bytes, space.total_bytes));
        self.tasks.spawn(async move {
            TaskResult::Report(Report::Examined {
                ticket,
                checkup: endpoint.examine(partners, disk_bytes).await,
            })
        });
    }

    fn new_client(&mut self) -> ClientId {
        self.clients_made += 1;
        ClientId(self.clients_made)
    }

    fn handle_request(&mut self, Request { ask, replies, blocks }: Request) {
        let client = self.new_client();
        self.clients.insert(client, replies.clone());
        self.tasks.spawn(async move {
            replies.closed().await;
            TaskResult::Event(Event::ClientGone(client))
        });
        match (ask, blocks) {
            (Ask::Publish { size }, Some(blocks)) => {
                let spec = self.values.expect(client, size, blocks);
                self.handle(Event::Publish(client, spec.into()));
            }
            (ask, _) => self.handle(Event::Ask(client, ask)),
        }
    }
}
