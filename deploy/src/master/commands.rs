//! What commands ask of the master. Logs stay on the workers, and the master relays them.

use std::collections::{BTreeMap, BTreeSet};

use strew_protocol::{
    Invalid, Seconds, invalid,
    keys::Role,
    name::{self, Name},
    selector::Selector,
};
use strew_tracker::SessionId;

use super::{Action, Cluster, Master, Record, life::App};
use crate::{
    app::{AppId, AppState, Request, Run, RunId},
    messages::{Answer, Ask, Chunk, Cursor, LOG_BYTES_MAX, ToWorker, WorkerInfo},
};

/// Applications that wait or run.
const APPS_MAX: usize = 10_000;
/// The workers that one question goes to share this much.
const ANSWER_BYTES: usize = 8 << 20;
const QUERY_PATIENCE: Seconds = 3.0;

/// A question about logs that workers have yet to answer. A session has one at most.
pub struct Query {
    session: SessionId,
    awaited: BTreeSet<Name>,
    chunks: Vec<Chunk>,
    deadline: Seconds,
}

impl Master {
    /// `None` means that the answer comes later.
    pub(super) fn answer(
        &mut self,
        cluster: &impl Cluster,
        session: SessionId,
        role: Role,
        ask: Ask,
        now: Seconds,
    ) -> Result<Option<Answer>, Invalid> {
        if role != Role::Admin && !matches!(ask, Ask::Apps | Ask::App { .. } | Ask::Workers) {
            invalid!("a key with the {role} role may not do this; use admin.pem");
        }
        let is_missing =
            |request: &Request| request.bundle.as_ref().is_some_and(|bundle| !cluster.is_held(bundle.id));
        Ok(Some(match ask {
            Ask::Prepare(_) | Ask::Submit(_) if self.is_recovering(now) || self.awaits_first_worker(now) => {
                Answer::NotYet
            }
            Ask::Prepare(request) => {
                self.admit(&request)?;
                match is_missing(&request).then(|| self.bundle_targets(&request)) {
                    Some(names) if names.is_empty() => {
                        invalid!("no worker is in reach; check with `strew workers`")
                    }
                    names => Answer::SendTo(names.unwrap_or_default()),
                }
            }
            Ask::Submit(request) => {
                if let Some(app) = self.all_apps().find(|app| app.request.token == request.token) {
                    return Ok(Some(Answer::App(app.info(true, now).into())));
                }
                self.admit(&request)?;
                if is_missing(&request) {
                    invalid!("no live worker holds the bundle; submit it again");
                }
                self.last_number += 1;
                let id = AppId { number: self.last_number, unix_seconds: now as u32 };
                self.save(Record::Number(id.number));
                self.save(Record::Request(id, request.clone()));
                self.is_stirred = true;
                Answer::App(self.apps.entry(id).or_insert(App::new(id, *request, now)).info(true, now).into())
            }
            Ask::Apps => {
                let mut apps: Vec<_> = self.all_apps().map(|app| app.info(false, now)).collect();
                apps.sort_by_key(|app| app.id);
                Answer::Apps(apps)
            }
            Ask::App { app, known } => match self.find(&app)? {
                app if Some(app.revision) == known && !app.is_changed => Answer::Unchanged,
                app => Answer::App(app.info(true, now).into()),
            },
            Ask::Kill(name) => {
                let id = self.find(&name)?.life.id;
                self.apps.entry(id).and_modify(|app| app.end(AppState::Killed, None, now));
                Answer::App(self.find(&name)?.info(true, now).into())
            }
            Ask::Workers => self.list_workers(&Selector::default(), now),
            Ask::Drain { selector, drains } => {
                self.drain(&selector, drains)?;
                self.list_workers(&selector, now)
            }
            Ask::Logs(cursors) => {
                self.ask_for_logs(session, cursors, now);
                return Ok(None);
            }
        }))
    }

    fn admit(&self, request: &Request) -> Result<(), Invalid> {
        request.check()?;
        if self.apps.len() >= APPS_MAX {
            invalid!("{APPS_MAX} applications are waiting or running already; try again later");
        }
        self.check_names(&request.selector)?;
        self.check_fit(request)
    }

    fn check_names(&self, selector: &Selector) -> Result<(), Invalid> {
        let unknown = name::fold(selector.names.iter().filter(|name| !self.workers.contains_key(name)));
        if !unknown.is_empty() {
            invalid!("no worker is named {unknown}; `strew workers` lists the names");
        }
        Ok(())
    }

    fn all_apps(&self) -> impl Iterator<Item = &App> {
        self.apps.values().chain(&self.past)
    }

    fn run(&self, id: RunId) -> Option<&Run> {
        self.apps.get(&id.app).or_else(|| self.past.iter().rfind(|app| app.life.id == id.app))?.run(id)
    }

    fn find(&self, name: &str) -> Result<&App, Invalid> {
        let number = name.rsplit('-').next().and_then(|digits| digits.parse().ok());
        let is_named =
            |id: AppId| Some(id.number) == number && (!name.contains('-') || id.to_string() == name);
        let found = self.all_apps().find(|app| is_named(app.life.id));
        found.ok_or_else(|| {
            Invalid(format!(
                "there is no application {:?}; `strew apps` lists them",
                strew_protocol::printable(name)
            ))
        })
    }

    fn drain(&mut self, selector: &Selector, drains: bool) -> Result<(), Invalid> {
        self.check_names(selector)?;
        let mut changed = Vec::new();
        for member in self.workers.values_mut().filter(|member| selector.selects(&member.record.profile)) {
            member.record.is_drained = drains;
            changed.push(Record::Worker(member.record.clone()));
        }
        if changed.is_empty() {
            invalid!("no worker matches {selector}; `strew workers` lists them");
        }
        changed.into_iter().for_each(|record| self.save(record));
        self.is_stirred = true;
        Ok(())
    }

    fn list_workers(&self, selector: &Selector, now: Seconds) -> Answer {
        let mut bookings = self.bookings();
        let selected = self.workers.values().filter(|member| selector.selects(&member.record.profile));
        let workers = selected.map(|member| {
            let (name, booking) = (member.name().clone(), bookings.remove(member.name()).unwrap_or_default());
            let (address, total) = (member.record.address, member.record.offer.resources());
            WorkerInfo { name, address, state: member.state(), total, used: booking.used, runs: booking.runs }
        });
        Answer::Workers { is_recovering: self.is_recovering(now), workers: workers.collect() }
    }

    fn ask_for_logs(&mut self, session: SessionId, cursors: Vec<Cursor>, now: Seconds) {
        let mut shares = BTreeMap::<_, Vec<_>>::new();
        for cursor in cursors {
            if let Some(run) = self.run(cursor.run)
                && let Some(worker) = self.workers.get(&run.worker).and_then(|member| member.session)
            {
                shares.entry((run.worker.clone(), worker)).or_default().push(cursor);
            }
        }
        self.end_queries(|query| query.session == session);
        self.queries_made += 1;
        let (query, bytes_max) =
            (self.queries_made, (ANSWER_BYTES / shares.len().max(1)).min(LOG_BYTES_MAX as usize) as u32);
        let awaited = shares.keys().map(|(name, _)| name.clone()).collect();
        self.queries
            .insert(query, Query { session, awaited, chunks: Vec::new(), deadline: now + QUERY_PATIENCE });
        shares.into_iter().for_each(|((_, worker), cursors)| {
            self.tell(worker, ToWorker::ReadLogs { query, cursors, bytes_max })
        });
    }

    /// A worker speaks for its own runs alone.
    pub(super) fn relay_logs(&mut self, query: u64, worker: &Name, mut chunks: Vec<Chunk>) {
        chunks.retain(|chunk| self.run(chunk.run).is_some_and(|run| run.worker == *worker));
        if let Some(query) = self.queries.get_mut(&query)
            && query.awaited.remove(worker)
        {
            query.chunks.extend(chunks);
        }
    }

    pub(super) fn review_queries(&mut self, now: Seconds) {
        self.end_queries(|query| query.awaited.is_empty() || query.deadline <= now);
    }

    fn end_queries(&mut self, is_over: impl Fn(&Query) -> bool) {
        for (_, query) in self.queries.extract_if(.., |_, query| is_over(query)) {
            self.out.push(Action::Answer(query.session, Answer::Logs(query.chunks)));
        }
    }
}
