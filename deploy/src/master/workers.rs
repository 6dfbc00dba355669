//! The master's side of each worker: registering, heartbeats, and what it says about its runs.

use std::{collections::BTreeSet, net::SocketAddr};

use serde::{Deserialize, Serialize};
use strew_protocol::{Seconds, control::Profile, name::Name, printable};
use strew_tracker::SessionId;

use super::{Action, Cluster, Master, Record};
use crate::{
    app::{Request, RunId, RunState},
    messages::{FromWorker, GPUS_MAX, Offer, RunReport, ToWorker, WorkerState},
};

/// How long a dead worker is still listed.
const DEAD_KEPT: Seconds = 3600.0;
const STRAYS_MAX: usize = 65_536;

pub struct Member {
    pub record: WorkerRecord,
    pub session: Option<SessionId>,
    pub is_dead: bool,
    /// It has not registered with this master yet.
    pub is_unknown: bool,
    /// See [`Cluster::knows_options`]. Until it has registered, it is taken to.
    pub knows_options: bool,
    heard_at: Seconds,
    /// Runs that count for nothing, and are being killed. What they take is unknown.
    strays: BTreeSet<RunId>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct WorkerRecord {
    pub profile: Profile,
    pub address: SocketAddr,
    pub offer: Offer,
    pub is_drained: bool,
}

impl Member {
    pub fn new(record: WorkerRecord, session: Option<SessionId>, now: Seconds) -> Self {
        Self {
            record,
            session,
            is_dead: false,
            is_unknown: session.is_none(),
            knows_options: true,
            heard_at: now,
            strays: BTreeSet::new(),
        }
    }

    pub fn name(&self) -> &Name {
        &self.record.profile.name
    }

    pub fn is_open(&self) -> bool {
        self.session.is_some() && !self.record.is_drained && self.strays.is_empty()
    }

    pub fn suits(&self, request: &Request) -> bool {
        request.selector.selects(&self.record.profile)
            && (self.knows_options || !request.options.concern_workers())
    }

    pub fn state(&self) -> WorkerState {
        match (self.is_dead, self.is_unknown, self.record.is_drained) {
            (true, ..) => WorkerState::Dead,
            (_, true, _) => WorkerState::Unknown,
            (.., true) => WorkerState::Decommissioned,
            _ => WorkerState::Alive,
        }
    }
}

impl Master {
    pub(super) fn hear(
        &mut self,
        cluster: &impl Cluster,
        session: SessionId,
        message: FromWorker,
        now: Seconds,
    ) {
        let Some((profile, address)) = cluster.node_of(session) else {
            return self.tell(session, ToWorker::RegisterWorkerFailed("only a peer can be a worker".into()));
        };
        let name = profile.name.clone();
        let member = self.workers.get_mut(&name).filter(|member| member.session == Some(session));
        match (message, member.map(|member| member.heard_at = now)) {
            (FromWorker::RegisterWorker { offer, .. }, _) if offer.gpus.len() > GPUS_MAX => {
                self.tell(
                    session,
                    ToWorker::RegisterWorkerFailed(format!("a worker has at most {GPUS_MAX} GPUs")),
                );
            }
            (FromWorker::RegisterWorker { offer, runs }, _) => {
                self.register(
                    session,
                    WorkerRecord { profile, address, offer, is_drained: false },
                    runs,
                    now,
                );
                self.workers.get_mut(&name).expect("it has registered").knows_options =
                    cluster.knows_options(session);
            }
            (FromWorker::Heartbeat, None) => self.tell(session, ToWorker::RequestWorkerState),
            (_, None) | (FromWorker::Heartbeat, _) => {}
            (FromWorker::StateChanged(report), _) => self.note(&name, session, report, now),
            (FromWorker::Unregister(runs), _) => {
                runs.into_iter().for_each(|report| self.note(&name, session, report, now));
                self.bury(&name, now);
                self.tell(session, ToWorker::Unregistered);
            }
            (FromWorker::Prepared(id), _) => {
                if let Some(app) = self.apps.get_mut(&id.app) {
                    app.note_prepared(id, &name);
                }
            }
            (FromWorker::Logs { query, chunks }, _) => self.relay_logs(query, &name, chunks),
            (FromWorker::Results { query, pieces }, _) => self.relay_results(query, &name, pieces),
            (FromWorker::WorkDirCleanup(mut folders), _) => {
                let running: BTreeSet<_> = self.apps.keys().map(ToString::to_string).collect();
                folders.retain(|folder| !running.contains(folder));
                self.tell(session, ToWorker::Clean(folders));
            }
        }
    }

    fn register(&mut self, session: SessionId, mut record: WorkerRecord, runs: Vec<RunReport>, now: Seconds) {
        let name = record.profile.name.clone();
        let old = self.workers.remove(&name).map(|member| member.record);
        record.is_drained = old.as_ref().is_some_and(|old| old.is_drained);
        let is_same_process = old.as_ref().is_some_and(|old| old.offer.instance == record.offer.instance);
        if old.as_ref() != Some(&record) {
            self.save(Record::Worker(record.clone()));
        }
        self.workers.insert(name.clone(), Member::new(record, Some(session), now));
        self.sessions.insert(session, name.clone());
        self.tell(session, ToWorker::RegisteredWorker { heartbeat_interval: self.worker_timeout / 4.0 });
        let reported: BTreeSet<_> = runs.iter().map(|report| report.id).collect();
        for app in self.apps.values_mut() {
            let own: Vec<_> = app
                .active()
                .filter(|run| run.worker == name)
                .map(|run| (run.id, run.state.clone()))
                .collect();
            for (id, state) in own {
                // The process that it was meant for has not had the order, or it would remember.
                match reported.contains(&id) || is_same_process && state == RunState::Launching {
                    true => app.repeat_orders(id.part),
                    false => app.update(id.part, RunState::Lost, None, now),
                }
            }
        }
        runs.into_iter().for_each(|report| self.note(&name, session, report, now));
        self.is_stirred = true;
    }

    fn note(
        &mut self,
        name: &Name,
        session: SessionId,
        RunReport { id, state, port }: RunReport,
        now: Seconds,
    ) {
        let state = match state {
            RunState::Failed(why) => RunState::Failed(printable(why)),
            RunState::Error(why) => RunState::Error(printable(why)),
            state => state,
        };
        let is_active = state.is_active();
        let Some(member) = self.workers.get_mut(name) else { return };
        match self.apps.get_mut(&id.app) {
            Some(app) if app.run(id).is_some_and(|run| run.worker == *name && run.state.is_active()) => {
                app.update(id.part, state, port, now);
            }
            _ if !is_active => drop(member.strays.remove(&id)),
            _ if member.strays.len() < STRAYS_MAX && member.strays.insert(id) => {
                self.tell(session, ToWorker::Kill(id))
            }
            _ => {}
        }
        if !is_active {
            self.tell(session, ToWorker::Forget(id));
        }
        self.is_stirred = true;
    }

    pub(super) fn review_workers(&mut self, now: Seconds) {
        let is_late = |member: &&Member| !member.is_dead && member.heard_at + self.worker_timeout < now;
        for name in
            self.workers.values().filter(is_late).map(|member| member.name().clone()).collect::<Vec<_>>()
        {
            self.out.push(Action::Warn(format!(
                "worker {name} has been silent for too long, and counts as dead"
            )));
            self.bury(&name, now);
        }
        for (name, _) in
            self.workers.extract_if(.., |_, member| member.is_dead && member.heard_at + DEAD_KEPT < now)
        {
            self.out.push(Action::Erase(super::key("worker", name)));
        }
    }

    /// An admin has said that it is gone for good.
    pub(super) fn forget_worker(&mut self, name: &Name, now: Seconds) {
        self.bury(name, now);
        if self.workers.remove(name).is_some() {
            self.out.push(Action::Erase(super::key("worker", name)));
        }
    }

    fn bury(&mut self, name: &Name, now: Seconds) {
        let Some(member) = self.workers.get_mut(name) else { return };
        (member.is_dead, member.is_unknown, member.session) = (true, false, None);
        for app in self.apps.values_mut() {
            let own: Vec<_> = app.active().filter(|run| run.worker == *name).map(|run| run.id.part).collect();
            own.into_iter().for_each(|part| app.update(part, RunState::Lost, None, now));
        }
        self.is_stirred = true;
    }
}
