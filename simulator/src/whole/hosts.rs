//! A machine with two disks, and what the daemon does around its [`Node`].

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use rand::{Rng, RngExt};
use strew_peer::{
    content::{Content, Input, Reuse, Role},
    disk::{Job, PerPlace, Place, Store, memory::MemoryDisk},
    node::{self, Action, Budget, Event, JobId, Node, TransferKind, TransferStart, Upkeep},
};
use strew_protocol::{
    Seconds,
    control::{Join, Order, Profile, Report},
    features::Features,
    manifest::Manifest,
    name::Name,
    signing::{PublicKey, Signature},
    spec::{BroadcastId, NodeId},
};
use strew_tracker::SessionId;

use super::{
    World,
    links::{Owner, WaitingLink},
    tracker::Party,
};

/// Some disk work is held up alone, so that whole fetches and looks at the folder overtake it.
const STRAGGLING_SHARE: f64 = 0.01;
const STRAGGLING_MAX: Seconds = 5.0;

pub struct Host {
    pub disks: PerPlace<Disk>,
    pub budget: Budget,
    pub quota: u64,
    scrub_every: Duration,
    /// `None` while it is down.
    pub process: Option<Process>,
    /// Until then, nothing reaches it or leaves it.
    pub cut_until: Seconds,
    /// What happens when a disk halts.
    pub loses_power: bool,
}

pub struct Disk {
    pub files: MemoryDisk,
    pub stalled_until: Seconds,
    pub slow_until: Seconds,
}

pub struct Process {
    /// No two processes have the same.
    pub instance: u64,
    pub node: Node,
    stores: PerPlace<Arc<Store>>,
    pub session: Option<SessionId>,
    /// The numbers that [`super::links::Links`] has them under.
    pub transfers: BTreeMap<BroadcastId, u64>,
    pub waiting_links: BTreeMap<u64, WaitingLink>,
}

impl Host {
    pub fn new(index: usize, rng: &mut impl Rng) -> Self {
        let disk = |place: Place| Disk {
            files: MemoryDisk::new(root_path(index, place), place as u64),
            stalled_until: 0.0,
            slow_until: 0.0,
        };
        // The small budget has room for about one transfer of each priority.
        let budgets = [
            Budget { memory_bytes: 2 << 20, descriptors: 32 },
            Budget { memory_bytes: 512 << 20, descriptors: 1000 },
        ];
        Self {
            disks: PerPlace::new(disk),
            budget: budgets[rng.random_range(0..2)],
            quota: [90 << 10, 200 << 10, 1 << 30][rng.random_range(0..3)],
            scrub_every: Duration::from_secs(rng.random_range(10..40)),
            process: None,
            cut_until: 0.0,
            loses_power: false,
        }
    }
}

pub fn root_path(host: usize, place: Place) -> PathBuf {
    format!("/n{host}/{place:?}").into()
}

pub fn name_of(host: usize) -> Name {
    format!("n{host}").parse().expect("a letter and a number make a name")
}

pub fn host_named(name: &Name) -> usize {
    name.as_str()[1..].parse().expect("a host's name is a letter and its number")
}

/// A host's node id is its number.
fn key_of(host: usize) -> PublicKey {
    let mut key = PublicKey([0; 32]);
    key.0[0] = host as u8;
    key
}

impl World {
    pub(super) fn start_host(&mut self, host: usize) {
        let state = &self.hosts[host];
        if state.process.is_some() {
            return;
        }
        let stores = PerPlace::new(|place| {
            Arc::new(Store::new(place, Box::new(state.disks[place].files.clone()), true))
        });
        let loads = Place::ALL.map(|place| stores[place].load());
        let [Ok(dest), Ok(cache)] = loads else {
            // A new folder takes room, and a mishap may have struck.
            self.trace(|| format!("n{host} cannot start"));
            self.crash(host);
            return self.after(2.0, move |world| world.start_host(host));
        };
        let settings = node::Settings {
            id: NodeId(host as u64),
            roots: PerPlace::new(|place| root_path(host, place)),
            quota: Some(state.quota),
            budget: state.budget,
            upkeep: Upkeep { keep_parts: Duration::from_secs(8), scrub_every: state.scrub_every },
            check_threads: 1,
            seed: self.rng.random(),
        };
        self.trace(|| format!("n{host} starts"));
        self.hosts[host].process = Some(Process {
            instance: self.new_id(),
            node: Node::new(settings, PerPlace { dest, cache }, "no tracker".into(), self.now),
            stores,
            session: None,
            transfers: BTreeMap::new(),
            waiting_links: BTreeMap::new(),
        });
        self.tick_node(host);
        self.connect_node(host);
    }

    /// Ends the process at once. What it had written is lost too, if the host `loses_power`.
    pub(super) fn crash(&mut self, host: usize) {
        if let Some(process) = self.hosts[host].process.take() {
            self.cut_session(process.session);
            self.cut_links_of(host);
            for transfer in process.transfers.into_values() {
                self.stop_transfer(transfer);
            }
            self.end_programs_on(host);
            self.mirror.end_readers_on(host);
        }
        let loses_power = std::mem::take(&mut self.hosts[host].loses_power);
        self.trace(|| format!("n{host} {}", if loses_power { "loses power" } else { "is killed" }));
        self.count(if loses_power { "losses of power" } else { "kills" });
        for place in Place::ALL {
            let disk = &self.hosts[host].disks[place].files;
            disk.resume();
            if loses_power {
                disk.lose_power(&mut self.rng);
            }
        }
        self.check_dests(host);
    }

    /// The step is dropped if the process ends before.
    pub(super) fn on_process(&mut self, host: usize, at: Seconds, step: impl FnOnce(&mut Self) + 'static) {
        let instance = self.instance(host);
        self.at(at, move |world| {
            if instance.is_some() && world.instance(host) == instance {
                step(world);
            }
        });
    }

    fn instance(&self, host: usize) -> Option<u64> {
        self.hosts[host].process.as_ref().map(|process| process.instance)
    }

    pub(super) fn process(&mut self, host: usize) -> &mut Process {
        self.hosts[host].process.as_mut().expect("only a running process acts")
    }

    /// Does the work when the disk gets to it, and hands its result on some time later.
    pub(super) fn on_disk<T: 'static>(
        &mut self,
        host: usize,
        place: Place,
        work: impl FnOnce(&mut Self) -> T + 'static,
        then: impl FnOnce(&mut Self, T) + 'static,
    ) {
        let start = self.hosts[host].disks[place].stalled_until.max(self.now) + self.disk_delay(host, place);
        self.on_process(host, start, move |world| {
            world.hosts[host].disks[place].files.set_time(world.now);
            let result = work(world);
            if Place::ALL.iter().any(|&place| world.hosts[host].disks[place].files.is_halted()) {
                world.crash(host);
                return world.restart_soon(host);
            }
            let end = world.now + world.disk_delay(host, place);
            world.on_process(host, end, move |world| then(world, result));
        });
    }

    fn disk_delay(&mut self, host: usize, place: Place) -> Seconds {
        let is_slow = self.now < self.hosts[host].disks[place].slow_until;
        if self.rng.random_bool(STRAGGLING_SHARE) {
            return self.rng.random_range(0.0..STRAGGLING_MAX);
        }
        self.delay() * if is_slow { 3.0 } else { 0.02 }
    }

    fn tick_node(&mut self, host: usize) {
        let now = self.now;
        self.process(host).node.tick(now);
        self.drain_node(host);
        self.on_process(host, now + node::TICK_INTERVAL, move |world| world.tick_node(host));
    }

    fn connect_node(&mut self, host: usize) {
        match self.connect(Party::Node(host)) {
            Some(session) => {
                self.process(host).session = Some(session);
                self.tell_node(host, Event::Connected(Features::OURS));
            }
            None => self.on_process(host, self.now + 0.5, move |world| world.connect_node(host)),
        }
    }

    pub(super) fn lose_node_session(&mut self, host: usize, session: SessionId) {
        let process = self.hosts[host].process.as_mut();
        if process.and_then(|process| process.session.take_if(|own| *own == session)).is_some() {
            self.on_process(host, self.now + 0.05, move |world| world.connect_node(host));
            self.tell_node(host, Event::Lost("the tracker is lost".into()));
        }
    }

    pub(super) fn order_node(&mut self, host: usize, session: SessionId, order: Order) {
        if self.hosts[host].process.as_ref().is_some_and(|process| process.session == Some(session)) {
            match order {
                Order::Refused(why) => self.fail(format!("the tracker refuses n{host}: {why}")),
                order => self.tell_node(host, Event::Order(order)),
            }
        }
    }

    pub(super) fn tell_node(&mut self, host: usize, event: Event) {
        let now = self.now;
        self.process(host).node.handle(event, now);
        self.drain_node(host);
    }

    /// Nothing that an action leads to reaches the node before the next step.
    fn drain_node(&mut self, host: usize) {
        while let Some(action) = self.process(host).node.poll_action() {
            let session = self.process(host).session;
            match action {
                Action::Join { holdings, applied } => {
                    let join = Join {
                        key: key_of(host),
                        proof: Signature::default(),
                        instance: self.process(host).instance,
                        profile: Profile { name: name_of(host), zone: None, labels: BTreeMap::new() },
                        address: ([127, 0, 0, 1], 0).into(),
                        temporary: false,
                        holdings,
                        applied,
                    };
                    self.send_report(session, Report::Join(join.into()));
                }
                Action::Reconnect => self.close_session(session),
                Action::Report(report) => self.send_report(session, report),
                Action::Disk(place, id, job) => self.run_job(host, place, id, job),
                Action::StartTransfer(start) => self.start_node_transfer(host, *start),
                Action::StopTransfer(broadcast) => {
                    self.mirror.stop_feed(host, broadcast);
                    if let Some(transfer) = self.process(host).transfers.remove(&broadcast) {
                        self.stop_transfer(transfer);
                    }
                }
                Action::ToTransfer(broadcast, event) => {
                    let transfer = self.process(host).transfers[&broadcast];
                    self.after(0.0, move |world| world.tell_transfer(transfer, Input::Event(event)));
                }
                Action::Select(broadcast, selection) => {
                    let transfer = self.process(host).transfers[&broadcast];
                    self.after(0.0, move |world| world.tell_transfer(transfer, Input::Select(selection)));
                }
                Action::AcceptLinks(broadcast) => {
                    let process = self.process(host);
                    let transfer = process.transfers[&broadcast];
                    let links =
                        process.waiting_links.extract_if(.., |_, link| link.broadcast == broadcast).collect();
                    self.after(0.0, move |world| world.accept_links(transfer, links));
                }
                Action::ForgetRecent(broadcast) => {
                    let transfer = self.process(host).transfers[&broadcast];
                    self.links.content(transfer).forget_recent();
                }
                Action::Reply(client, reply) => self.reply_to_program(host, client, reply),
                Action::Object(action) => self.perform_on_object(host, action),
                Action::Info(text) | Action::Warn(text) => self.trace(|| format!("n{host}: {text}")),
                Action::Fetched(_) => self.count("fetches"),
                Action::Idle => {}
            }
        }
    }

    fn run_job(&mut self, host: usize, place: Place, id: JobId, job: Job) {
        let store = self.process(host).stores[place].clone();
        let changes_files =
            !matches!(job, Job::Probe { .. } | Job::Look { .. } | Job::Open { .. } | Job::Check { .. });
        let work = move |world: &mut Self| {
            let result = store.run(id.epoch, job);
            if let Err(error) = &result {
                world.trace(|| format!("n{host}: a job on {place:?} fails: {error}"));
            }
            if changes_files && place == Place::Dest {
                world.check_dests(host);
            }
            result
        };
        self.on_disk(host, place, work, move |world, result| world.tell_node(host, Event::Disk(id, result)));
    }

    fn start_node_transfer(
        &mut self,
        host: usize,
        TransferStart { id, place, allowance, kind }: TransferStart,
    ) {
        let owner = Owner::Node { host, id, place };
        let transfer = match kind {
            TransferKind::Serve { copy, bases } => {
                let content = Content::new(copy.manifest, Some(copy.files), allowance);
                content.set_bases(bases);
                self.start_transfer(owner, content, Role::Holder)
            }
            TransferKind::Fetch { spec, files, reuse } => {
                let plan = spec.plan;
                let reuses = Reuse::is_worthwhile(&reuse, &plan, &files);
                let role = Role::Leecher { seed: self.rng.random(), reuses };
                let content = Content::new(Manifest::new(spec), Some(files), allowance);
                let transfer = self.start_transfer(owner, content.clone(), role);
                if reuses {
                    let stores = self.process(host).stores.clone();
                    let open = move |_: &mut Self| Reuse::open(reuse, &stores, &content);
                    self.on_disk(host, place, open, move |world, reuse| world.start_reuse(transfer, reuse));
                }
                transfer
            }
            TransferKind::FetchObject { spec, key, files } => {
                let role = Role::Leecher { seed: self.rng.random(), reuses: false };
                self.start_transfer(owner, Content::for_object(spec, key, files, allowance), role)
            }
            TransferKind::TakeIn { client, spec, files } => {
                return self.take_in_value(
                    host,
                    id,
                    client,
                    Content::new(Manifest::new(spec), Some(files), allowance),
                );
            }
        };
        let replaced = self.process(host).transfers.insert(id.broadcast, transfer);
        assert_eq!(replaced, None, "the node stops a transfer before it starts the next");
        self.check_budget(host);
    }
}
