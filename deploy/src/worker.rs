//! The worker's decisions: events and `now` go in, actions come out.
//!
//! It hears only the master that its peer has joined, and the peer refuses deposed ones.

use std::collections::{BTreeMap, BTreeSet};

use strew_protocol::Seconds;

use crate::{
    app::{AppId, Options, RunId, RunState},
    messages::{Cursor, FromWorker, Launch, Offer, RunReport, ToWorker},
};

/// How long a worker that has stopped waits for the master to note it.
const FAREWELL: Seconds = 1.0;

#[derive(Debug, Clone)]
pub struct Settings {
    pub offer: Offer,
    pub register_timeout: Seconds,
    /// 0 means forever.
    pub register_attempts: u32,
    pub cleanup_interval: Seconds,
}

#[derive(Debug)]
pub enum Event {
    /// The peer has joined a master, which may be another than before.
    MasterChanged,
    MasterLost(String),
    Message(ToWorker),
    Port(RunId, u16),
    /// The run waits for [`Action::Begin`].
    Prepared(RunId),
    StateChanged(RunId, RunState),
    /// The folders that have not been used for long enough.
    OldFolders(Vec<String>),
    Stop,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Send(FromWorker),
    /// The driver answers with `StateChanged`, up to a state that is not active.
    Start(Box<Launch>, Options),
    Begin(RunId),
    Kill(RunId),
    ReadLogs {
        query: u64,
        cursors: Vec<Cursor>,
        bytes_max: u32,
    },
    ReadResults {
        query: u64,
        offsets: Vec<(RunId, u64)>,
        bytes_max: u32,
    },
    /// The driver answers with `OldFolders`.
    WorkDirCleanup,
    Delete(Vec<String>),
    Exit(Result<(), String>),
}

pub struct Worker {
    settings: Settings,
    runs: BTreeMap<RunId, RunReport>,
    /// The runs that wait for the rest of their gang.
    prepared: BTreeSet<RunId>,
    is_connected: bool,
    has_ever_registered: bool,
    attempts: u32,
    cause: String,
    heartbeat_interval: Option<Seconds>,
    /// Of the next heartbeat, or else of the next attempt to register.
    due_at: Seconds,
    cleanup_at: Seconds,
    is_stopping: bool,
    exit_at: Option<Seconds>,
    out: Vec<Action>,
}

impl Worker {
    pub fn new(settings: Settings, now: Seconds) -> Self {
        let mut worker = Self {
            cleanup_at: now + settings.cleanup_interval,
            settings,
            runs: BTreeMap::new(),
            prepared: BTreeSet::new(),
            is_connected: false,
            has_ever_registered: false,
            attempts: 1,
            cause: "no master answers".into(),
            heartbeat_interval: None,
            due_at: now,
            is_stopping: false,
            exit_at: None,
            out: Vec::new(),
        };
        worker.register(now);
        worker
    }

    pub fn handle(&mut self, event: Event, now: Seconds) {
        match event {
            Event::MasterChanged => {
                self.is_connected = true;
                self.register(now);
            }
            Event::MasterLost(why) => {
                (self.is_connected, self.heartbeat_interval, self.cause) = (false, None, why)
            }
            Event::Message(order) => self.obey(order, now),
            Event::Port(id, port) => self.change(id, |run| run.port = Some(port)),
            Event::Prepared(id) => {
                self.prepared.insert(id);
                self.send(FromWorker::Prepared(id));
            }
            Event::StateChanged(id, state) => {
                self.prepared.remove(&id);
                self.change(id, |run| run.state = state);
            }
            Event::OldFolders(folders) if folders.is_empty() => {}
            Event::OldFolders(folders) => self.send(FromWorker::WorkDirCleanup(folders)),
            Event::Stop => {
                self.is_stopping = true;
                self.out.extend(
                    self.runs.values().filter(|run| run.state.is_active()).map(|run| Action::Kill(run.id)),
                );
            }
        }
    }

    fn obey(&mut self, order: ToWorker, now: Seconds) {
        match order {
            ToWorker::RegisteredWorker { heartbeat_interval } => {
                let interval = heartbeat_interval.max(0.01);
                (self.has_ever_registered, self.heartbeat_interval, self.due_at) =
                    (true, Some(interval), now + interval);
                for id in self.prepared.clone() {
                    self.send(FromWorker::Prepared(id));
                }
            }
            ToWorker::RegisterWorkerFailed(why) if !self.has_ever_registered => {
                self.out.push(Action::Exit(Err(why)))
            }
            ToWorker::RegisterWorkerFailed(why) => self.cause = why,
            ToWorker::RequestWorkerState => self.register(now),
            ToWorker::Launch(launch) => self.launch(launch, Options::default()),
            ToWorker::LaunchWith(launch, options) => self.launch(launch, options),
            ToWorker::Begin(id) if self.prepared.remove(&id) => self.out.push(Action::Begin(id)),
            ToWorker::Begin(_) => {}
            ToWorker::Kill(id) => {
                match self.runs.entry(id).or_insert(RunReport { id, state: RunState::Killed, port: None }) {
                    run if run.state.is_active() => self.out.push(Action::Kill(id)),
                    _ => self.change(id, |_| {}),
                }
            }
            ToWorker::Forget(id) if self.runs.get(&id).is_some_and(|run| !run.state.is_active()) => {
                drop(self.runs.remove(&id))
            }
            ToWorker::Forget(_) => {}
            ToWorker::ReadLogs { query, cursors, bytes_max } => {
                self.out.push(Action::ReadLogs { query, cursors, bytes_max })
            }
            ToWorker::ReadResults { query, offsets, bytes_max } => {
                self.out.push(Action::ReadResults { query, offsets, bytes_max })
            }
            ToWorker::Clean(mut folders) => {
                let own: Vec<_> = self.apps().map(|app| app.to_string()).collect();
                folders.retain(|folder| !own.contains(folder));
                self.out.push(Action::Delete(folders));
            }
            ToWorker::Unregistered => self.exit_at = self.exit_at.map(|_| now),
        }
    }

    fn launch(&mut self, launch: Box<Launch>, options: Options) {
        if self.runs.contains_key(&launch.id) {
            return;
        }
        let state = if self.is_stopping { RunState::Killed } else { RunState::Launching };
        self.runs.insert(launch.id, RunReport { id: launch.id, state, port: None });
        if !self.is_stopping {
            self.out.push(Action::Start(launch, options));
        }
    }

    pub fn apps(&self) -> impl Iterator<Item = AppId> {
        self.runs.keys().map(|id| id.app)
    }

    pub fn is_registered(&self) -> bool {
        self.heartbeat_interval.is_some()
    }

    pub fn next_wake(&self) -> Seconds {
        self.due_at.min(self.cleanup_at).min(self.exit_at.unwrap_or(Seconds::INFINITY))
    }

    /// Call it after each event, and at [`Self::next_wake`].
    pub fn step(&mut self, now: Seconds) -> Vec<Action> {
        if self.is_stopping && self.exit_at.is_none() && !self.runs.values().any(|run| run.state.is_active())
        {
            self.exit_at = Some(if self.is_registered() { now + FAREWELL } else { now });
            self.send(FromWorker::Unregister(self.runs.values().cloned().collect()));
        }
        if self.exit_at.is_some_and(|at| at <= now) {
            self.out.push(Action::Exit(Ok(())));
        } else if self.due_at <= now {
            self.beat(now);
        }
        if self.cleanup_at <= now {
            self.cleanup_at = now + self.settings.cleanup_interval;
            self.out.push(Action::WorkDirCleanup);
        }
        std::mem::take(&mut self.out)
    }

    fn beat(&mut self, now: Seconds) {
        if let Some(interval) = self.heartbeat_interval {
            self.due_at = now + interval;
            self.send(FromWorker::Heartbeat);
        } else if self.has_ever_registered || self.attempts != self.settings.register_attempts {
            self.attempts = self.attempts.saturating_add(1);
            self.register(now);
        } else {
            self.out
                .push(Action::Exit(Err(format!("gave up after attempt {}: {}", self.attempts, self.cause))));
        }
    }

    fn register(&mut self, now: Seconds) {
        // Workers that start together should not try again together.
        let jitter = 1.0 + (self.settings.offer.instance % 100) as f64 / 1000.0;
        (self.heartbeat_interval, self.due_at) = (None, now + self.settings.register_timeout * jitter);
        self.send(FromWorker::RegisterWorker {
            offer: self.settings.offer.clone(),
            runs: self.runs.values().cloned().collect(),
        });
    }

    fn change(&mut self, id: RunId, change: impl FnOnce(&mut RunReport)) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        change(run);
        let report = FromWorker::StateChanged(run.clone());
        // While it stops, a free core would only draw the next process here.
        if !self.is_stopping {
            self.send(report);
        }
    }

    /// What is not sent is part of the next registration.
    fn send(&mut self, message: FromWorker) {
        self.out.extend(self.is_connected.then_some(Action::Send(message)));
    }
}
