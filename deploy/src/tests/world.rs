//! A master and its workers on a virtual clock, with links that can be cut and processes that end on demand.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::SocketAddr,
};

use strew_protocol::{
    Invalid, Seconds, control::Profile, dest::Dest, frame, hash::Id, keys::Role, spec::BroadcastId,
};
use strew_tracker::SessionId;

use crate::{
    app::{Program, Request, Resources, RunId, RunState},
    master::{self, Cluster, Master},
    messages::{Answer, AppInfo, Ask, FromWorker, Launch, Offer, ToMaster, ToWorker},
    worker::{Action, Event, Settings, Worker},
};

pub const TIMEOUT: Seconds = 20.0;
const TICK: Seconds = 0.25;

pub struct World {
    pub now: Seconds,
    pub hosts: Vec<Host>,
    master: Master,
    pub written_bytes: usize,
    pub disk: BTreeMap<Vec<u8>, Vec<u8>>,
    started: BTreeSet<RunId>,
    serial: u64,
}

pub struct Host {
    pub worker: Worker,
    pub processes: BTreeMap<RunId, Launch>,
    pub cores: u32,
    pub session: Option<SessionId>,
    up: VecDeque<FromWorker>,
    down: VecDeque<ToWorker>,
}

/// A session's number is its host's, modulo 100.
struct Nodes;

impl Cluster for Nodes {
    fn node_of(&self, session: SessionId) -> Option<(Profile, SocketAddr)> {
        let name = format!("w{}", session.0 % 100).parse().unwrap();
        Some((
            Profile { name, zone: None, labels: BTreeMap::new() },
            ([10, 0, 0, (session.0 % 100) as u8], 1).into(),
        ))
    }

    fn is_held(&self, _: Id) -> bool {
        true
    }

    fn content_for(&self, _: &Dest, _: &[SessionId]) -> Result<(BroadcastId, u64), Invalid> {
        Ok((BroadcastId(1), 1))
    }

    fn knows_options(&self, _: SessionId) -> bool {
        true
    }
}

pub fn program(cores: u32) -> Program {
    Program { command: vec!["job".into()], needs: Resources { cores, ..Resources::default() } }
}

pub fn request(executors: u32, cores: u32) -> Request {
    Request {
        token: 0,
        name: "job".into(),
        bundle: None,
        executor: program(cores),
        executors,
        driver: None,
        env: Vec::new(),
        selector: Default::default(),
        pack: false,
        gang: false,
        retries: 3,
        supervise: false,
        options: Default::default(),
    }
}

pub fn settings(cores: u32, instance: u64) -> Settings {
    let offer = Offer { instance, cores, memory: 1 << 30, gpus: vec!["0".into(), "1".into()] };
    Settings { offer, register_timeout: 20.0, register_attempts: 0, cleanup_interval: 1800.0 }
}

impl World {
    pub fn new(cores: &[u32]) -> Self {
        let host = |&cores: &u32| {
            let (processes, up, down) = Default::default();
            Host { worker: Worker::new(settings(cores, 0), 0.0), processes, cores, session: None, up, down }
        };
        let (master, (disk, started)) = (Master::new(TIMEOUT, Vec::new(), 0.0), Default::default());
        let mut world = Self {
            now: 0.0,
            hosts: cores.iter().map(host).collect(),
            master,
            written_bytes: 0,
            disk,
            started,
            serial: 0,
        };
        world.heal();
        world.pass(1.0);
        world
    }

    pub fn heal(&mut self) {
        for (index, host) in (0..).zip(&mut self.hosts).filter(|(_, host)| host.session.is_none()) {
            self.serial += 1;
            host.session = Some(SessionId(100 * self.serial + index));
            host.worker.handle(Event::MasterChanged, self.now);
        }
    }

    pub fn cut(&mut self, index: usize) {
        let host = &mut self.hosts[index];
        host.session.take().into_iter().for_each(|session| self.master.disconnected(session));
        host.worker.handle(Event::MasterLost("cut".into()), self.now);
        (host.up, host.down) = Default::default();
    }

    pub fn kill_worker(&mut self, index: usize) {
        self.cut(index);
        self.serial += 1;
        let host = &mut self.hosts[index];
        (host.worker, host.processes) =
            (Worker::new(settings(host.cores, self.serial), self.now), BTreeMap::new());
    }

    pub fn restart_master(&mut self) {
        (0..self.hosts.len()).for_each(|index| self.cut(index));
        self.master = Master::new(
            TIMEOUT,
            self.disk.values().map(|bytes| frame::decode(bytes).unwrap()).collect(),
            self.now,
        );
    }

    pub fn records(&self) -> usize {
        self.disk.len()
    }

    pub fn ask_as(&mut self, role: Role, ask: Ask) -> Answer {
        self.master.handle(&Nodes, SessionId(99), role, ToMaster::Command(ask), self.now);
        self.step_master().unwrap()
    }

    pub fn ask(&mut self, ask: Ask) -> Answer {
        self.ask_as(Role::Admin, ask)
    }

    pub fn submit(&mut self, request: Request) -> Answer {
        self.serial += 1;
        self.ask(Ask::Submit(Request { token: self.serial, ..request }.into()))
    }

    pub fn app(&mut self, number: u64) -> AppInfo {
        match self.ask(Ask::App { app: number.to_string(), known: None }) {
            Answer::App(app) => *app,
            other => panic!("{other:?}"),
        }
    }

    pub fn running(&self) -> Vec<RunId> {
        let mut ids: Vec<_> = self.hosts.iter().flat_map(|host| host.processes.keys().copied()).collect();
        ids.sort();
        ids
    }

    pub fn end(&mut self, id: RunId, state: RunState) {
        let host = self.hosts.iter_mut().find(|host| host.processes.contains_key(&id)).unwrap();
        host.processes.remove(&id);
        host.worker.handle(Event::StateChanged(id, state), self.now);
    }

    pub fn pass(&mut self, seconds: Seconds) {
        (0..(seconds / TICK) as usize).for_each(|_| self.tick());
    }

    /// Each message takes one tick, so a fault can fall between any two.
    pub fn tick(&mut self) {
        self.now += TICK;
        for host in &mut self.hosts {
            for message in host.up.drain(..) {
                self.master.handle(
                    &Nodes,
                    host.session.unwrap(),
                    Role::Peer,
                    ToMaster::Worker(message),
                    self.now,
                );
            }
            host.down.drain(..).for_each(|order| host.worker.handle(Event::Message(order), self.now));
            while let actions @ [_, ..] = &host.worker.step(self.now)[..] {
                for action in actions {
                    match action {
                        Action::Send(message) if host.session.is_some() => host.up.push_back(message.clone()),
                        Action::Start(launch, _) => {
                            assert!(self.started.insert(launch.id), "{:?} is started twice", launch.id);
                            host.processes.insert(launch.id, *launch.clone());
                            if launch.gang.is_some_and(|gang| gang.port.is_none()) {
                                host.worker.handle(
                                    Event::Port(launch.id, 20_000 + launch.id.attempt as u16),
                                    self.now,
                                );
                            }
                            host.worker.handle(Event::StateChanged(launch.id, RunState::Running), self.now);
                        }
                        Action::Kill(id) if host.processes.remove(id).is_some() => {
                            host.worker.handle(Event::StateChanged(*id, RunState::Killed), self.now);
                        }
                        _ => {}
                    }
                }
            }
            let used: u32 = host.processes.values().map(|launch| launch.program.needs.cores).sum();
            assert!(used <= host.cores, "a worker is overbooked");
        }
        self.step_master();
    }

    fn step_master(&mut self) -> Option<Answer> {
        let mut answer = None;
        for action in self.master.step(self.now) {
            match action {
                master::Action::Tell(session, order) => {
                    self.hosts
                        .iter_mut()
                        .filter(|host| host.session == Some(session))
                        .for_each(|host| host.down.push_back(order.clone()));
                }
                master::Action::Answer(_, given) => answer = Some(given),
                master::Action::Save(key, record) => {
                    let value = frame::encode(&record);
                    self.written_bytes += key.len() + value.len();
                    self.disk.insert(key, value);
                }
                master::Action::Erase(key) => drop(self.disk.remove(&key)),
                master::Action::Warn(_) => {}
            }
        }
        answer
    }
}
