//! The master's decisions: messages and `now` go in, actions come out.
//!
//! Orders follow from the difference between what should run and what a worker is known to have been
//! told. So after any loss, registering again is all the recovery that there is.

mod commands;
mod journal;
mod life;
pub(crate) mod placement;
mod plugin;
mod queries;
mod torchrun;
mod workers;

use std::{
    collections::{BTreeMap, VecDeque},
    fmt::Display,
    net::SocketAddr,
};

use serde::{Deserialize, Serialize};
use strew_protocol::{
    Invalid, Seconds, control::Profile, dest::Dest, hash::Id, history::Event, keys::Role, name::Name,
    spec::BroadcastId,
};
use strew_tracker::SessionId;

pub use self::plugin::MasterPlugin;
use self::{
    journal::Journal,
    life::{App, Life},
    queries::Query,
    workers::{Member, WorkerRecord},
};
use crate::{
    app::{AppId, Options, Request},
    messages::{Answer, ToMaster, ToWorker},
};

/// Nothing is placed until every known worker is back, or this long.
const RECOVERY: Seconds = 5.0;
const REVIEW_INTERVAL: Seconds = 0.25;
const PAST_KEPT: usize = 200;
/// Starts the key of every record that disk version 1 has.
const PREFIX: &str = "deploy/";
/// A master of disk version 1 decodes every key under the prefix above, and knows no options.
const OPTIONS_PREFIX: &str = "deploy-options/";

/// What the master needs of the tracker.
pub trait Cluster {
    /// The node that has joined on this session.
    fn node_of(&self, session: SessionId) -> Option<(Profile, SocketAddr)>;
    fn is_held(&self, id: Id) -> bool;
    /// The one version of a dest that programs on the workers of these sessions should use, and its number.
    fn content_for(&self, dest: &Dest, sessions: &[SessionId]) -> Result<(BroadcastId, u64), Invalid>;
    /// Whether the worker on this session can fetch what applications need, and return their results.
    fn knows_options(&self, session: SessionId) -> bool;
}

/// All of one step's `Save` and `Erase` must be durable before any of its messages leaves.
#[derive(Debug)]
pub enum Action {
    Tell(SessionId, ToWorker),
    Answer(SessionId, Answer),
    Save(Vec<u8>, Record),
    Erase(Vec<u8>),
    Warn(String),
}

/// All that outlives a restart. Variants are stored by position: only append.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Record {
    Number(u64),
    Worker(WorkerRecord),
    Request(AppId, Box<Request>),
    Life(Life),
    Journal(journal::Entry),
    Options(AppId, Options),
}

pub struct Master {
    worker_timeout: Seconds,
    workers: BTreeMap<Name, Member>,
    sessions: BTreeMap<SessionId, Name>,
    /// Those that wait, or have a process left.
    apps: BTreeMap<AppId, App>,
    past: VecDeque<App>,
    last_number: u64,
    queries: BTreeMap<u64, Query>,
    queries_made: u64,
    started: Seconds,
    review_at: Seconds,
    retry_at: Seconds,
    /// Something has happened that may make room, or need it.
    is_stirred: bool,
    out: Vec<Action>,
    /// Of the command that is being answered.
    deed: Option<Deed>,
}

fn key(kind: &str, name: impl Display) -> Vec<u8> {
    format!("{PREFIX}{kind}/{name}").into()
}

fn options_key(id: AppId) -> Vec<u8> {
    format!("{OPTIONS_PREFIX}{id}").into()
}

/// What a command has come to, for the history and the log.
pub enum Deed {
    /// With how it has ended, in words.
    Change(Box<Event>, String),
    Refusal(String),
}

impl Master {
    pub fn new(worker_timeout: Seconds, records: Vec<Record>, now: Seconds) -> Self {
        let (mut workers, mut requests, mut lives, mut last_number) =
            (BTreeMap::new(), BTreeMap::new(), Vec::new(), 0);
        let mut entries = BTreeMap::<AppId, Vec<_>>::new();
        let mut options = BTreeMap::new();
        for record in records {
            match record {
                Record::Number(number) => last_number = number,
                Record::Worker(record) => {
                    drop(workers.insert(record.profile.name.clone(), Member::new(record, None, now)))
                }
                Record::Request(id, request) => drop(requests.insert(id, *request)),
                Record::Life(life) => lives.push(life),
                Record::Journal(entry) => entries.entry(entry.app).or_default().push(entry),
                Record::Options(id, own) => {
                    options.insert(id, own);
                }
            }
        }
        lives.sort_by(|a, b| a.ended.unwrap_or(0.0).total_cmp(&b.ended.unwrap_or(0.0)));
        let mut out = Vec::new();
        let mut apps = Vec::new();
        for mut life in lives {
            let Some(mut request) = requests.remove(&life.id) else { continue };
            request.options = options.remove(&life.id).unwrap_or_default();
            let own_entries = entries.remove(&life.id).unwrap_or_default();
            let journal = Journal::replay(&mut life, own_entries, &mut out);
            apps.push(App::restore(request, life, journal, now));
        }
        // An older master has erased their applications.
        out.extend(options.into_keys().map(|id| Action::Erase(options_key(id))));
        out.extend(entries.values().flatten().map(|entry| Action::Erase(entry.key())));
        let (past, apps): (Vec<_>, Vec<_>) = apps.into_iter().partition(App::is_over);
        Self {
            worker_timeout,
            workers,
            sessions: BTreeMap::new(),
            apps: apps.into_iter().map(|app| (app.life.id, app)).collect(),
            past: past.into(),
            last_number,
            queries: BTreeMap::new(),
            queries_made: 0,
            started: now,
            review_at: now,
            retry_at: now,
            is_stirred: true,
            out,
            deed: None,
        }
    }

    pub fn handle(
        &mut self,
        cluster: &impl Cluster,
        session: SessionId,
        role: Role,
        message: ToMaster,
        now: Seconds,
    ) -> Option<Deed> {
        match message {
            ToMaster::Worker(message) => self.hear(cluster, session, message, now),
            ToMaster::Command(ask) => {
                let answer = self.answer(cluster, session, role, ask, now).unwrap_or_else(|Invalid(why)| {
                    self.deed = Some(Deed::Refusal(why.clone()));
                    Some(Answer::Refused(why))
                });
                self.out.extend(answer.map(|answer| Action::Answer(session, answer)));
            }
        }
        self.deed.take()
    }

    /// For records from a backup: what has ended since then must not run again.
    pub fn distrust_applications(&mut self, now: Seconds) {
        for app in self.apps.values_mut() {
            app.distrust(now);
        }
    }

    /// A worker's runs count as running until its timeout.
    pub fn disconnected(&mut self, session: SessionId) {
        if let Some(member) = self.sessions.remove(&session).and_then(|name| self.workers.get_mut(&name)) {
            member.session.take_if(|own| *own == session);
            // What waits for room now names this worker.
            self.is_stirred = true;
        }
    }

    pub fn next_wake(&self) -> Seconds {
        self.review_at
    }

    /// Call it after each batch of messages, and at [`Self::next_wake`].
    pub fn step(&mut self, now: Seconds) -> Vec<Action> {
        if self.review_at <= now {
            self.review_at = now + REVIEW_INTERVAL;
            self.review_workers(now);
        }
        self.review_queries(now);
        if (self.is_stirred || self.retry_at <= now) && !self.is_recovering(now) {
            self.place(now);
            self.is_stirred = false;
            self.retry_at =
                self.apps.values().filter_map(|app| app.next_retry(now)).fold(Seconds::INFINITY, f64::min);
        }
        let mut over = Vec::new();
        for (&id, app) in self.apps.iter_mut().filter(|(_, app)| app.is_changed) {
            app.finish_if_done(now);
            let session = |name: &Name| self.workers.get(name)?.session;
            let orders = app.orders(|name| session(name).is_some()).into_iter();
            self.out.extend(orders.filter_map(|(name, order)| Some(Action::Tell(session(&name)?, order))));
            let is_over = app.is_over();
            app.journal.save(&app.life, is_over, &mut self.out);
            (app.is_changed, app.revision) = (false, app.revision + 1);
            over.extend(is_over.then_some(id));
        }
        self.past.extend(over.iter().filter_map(|id| self.apps.remove(id)));
        for app in self.past.drain(..self.past.len().saturating_sub(PAST_KEPT)) {
            self.out.extend(["life", "request"].map(|kind| Action::Erase(key(kind, app.life.id))));
            if app.request.options != Options::default() {
                self.out.push(Action::Erase(options_key(app.life.id)));
            }
        }
        std::mem::take(&mut self.out)
    }

    fn is_recovering(&self, now: Seconds) -> bool {
        now < self.started + RECOVERY && self.workers.values().any(|member| member.is_unknown)
    }

    /// Daemons and commands may start in any order.
    fn awaits_first_worker(&self, now: Seconds) -> bool {
        now < self.started + RECOVERY && self.workers.is_empty()
    }

    fn tell(&mut self, session: SessionId, order: ToWorker) {
        self.out.push(Action::Tell(session, order));
    }

    fn save(&mut self, record: Record) {
        let key = match &record {
            Record::Number(_) => key("number", "last"),
            Record::Worker(worker) => key("worker", &worker.profile.name),
            Record::Request(id, _) => key("request", id),
            Record::Life(life) => key("life", life.id),
            Record::Journal(entry) => entry.key(),
            Record::Options(id, _) => options_key(*id),
        };
        self.out.push(Action::Save(key, record));
    }
}
