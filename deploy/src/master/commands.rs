//! What commands ask of the master.

use strew_protocol::{
    Invalid, Seconds,
    history::{Command, Event},
    invalid,
    keys::Role,
    name,
    selector::Selector,
    units,
};
use strew_tracker::SessionId;

use super::{Cluster, Deed, Master, Record, life::App};
use crate::{
    app::{AppId, AppState, Options, Request, Run, RunId},
    messages::{Answer, Ask, WorkerInfo},
};

/// Applications that wait or run.
const APPS_MAX: usize = 10_000;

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
            Ask::PrepareWith(..) | Ask::SubmitWith(..) => {
                return self.answer(cluster, session, role, ask.with_options_inside(), now);
            }
            Ask::Prepare(mut request) => {
                self.admit(cluster, &mut request)?;
                match is_missing(&request).then(|| self.bundle_targets(&request)) {
                    Some(names) if names.is_empty() => {
                        invalid!("no worker is in reach; check with `strew workers`")
                    }
                    names => Answer::SendTo(names.unwrap_or_default()),
                }
            }
            Ask::Submit(mut request) => {
                if let Some(app) = self.all_apps().find(|app| app.request.token == request.token) {
                    return Ok(Some(Answer::App(app.info(true, now).into())));
                }
                let versions = self.admit(cluster, &mut request)?;
                if is_missing(&request) {
                    invalid!("no live worker holds the bundle; submit it again");
                }
                self.last_number += 1;
                let id = AppId { number: self.last_number, unix_seconds: now as u32 };
                self.save(Record::Number(id.number));
                if request.options != Options::default() {
                    self.save(Record::Options(id, request.options.clone()));
                }
                self.save(Record::Request(id, request.clone()));
                self.deed = Some(submission(id, &request, &versions));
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
                if let Some(app) = self.apps.get_mut(&id).filter(|app| !app.life.state.has_ended()) {
                    app.end(AppState::Killed, None, now);
                    let event = Event { subject: Some(id.to_string()), ..Event::new(Command::Kill) };
                    self.deed = Some(Deed::Change(event.into(), String::new()));
                }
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
            Ask::Results { offsets, bytes_max } => {
                self.ask_for_results(session, offsets, bytes_max, now);
                return Ok(None);
            }
        }))
    }

    /// Also chooses the version of each dest that the request needs, and returns their numbers.
    fn admit(&self, cluster: &impl Cluster, request: &mut Request) -> Result<Vec<u64>, Invalid> {
        request.check()?;
        if self.apps.len() >= APPS_MAX {
            invalid!("{APPS_MAX} applications are waiting or running already; try again later");
        }
        self.check_names(&request.selector)?;
        let suitable = self.workers.values().filter(|member| member.suits(request));
        let sessions = Vec::from_iter(suitable.filter_map(|member| member.session));
        let mut versions = Vec::new();
        for need in &mut request.options.needs {
            let (content, number) = cluster.content_for(&need.dest, &sessions)?;
            need.content = Some(content);
            versions.push(number);
        }
        self.check_fit(request)?;
        Ok(versions)
    }

    fn check_names(&self, selector: &Selector) -> Result<(), Invalid> {
        let unknown = Vec::from_iter(selector.all_names().filter(|name| !self.workers.contains_key(name)));
        if let Some(first) = unknown.first() {
            let advice = name::suggestion(first, self.workers.keys())
                .unwrap_or("`strew workers` lists the names".into());
            invalid!("no worker is named {}; {advice}", name::fold(unknown));
        }
        Ok(())
    }

    fn all_apps(&self) -> impl Iterator<Item = &App> {
        self.apps.values().chain(&self.past)
    }

    pub(super) fn run(&self, id: RunId) -> Option<&Run> {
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
        let event = Event {
            subject: (!drains).then(|| "--undo".into()),
            selector: Some(selector.to_string()),
            ..Event::new(Command::Drain)
        };
        self.deed = Some(Deed::Change(event.into(), format!("on {}", units::count(changed.len(), "worker"))));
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
}

/// It has no more of the command than `apps` shows, and no variables, since those may hold secrets.
fn submission(id: AppId, request: &Request, versions: &[u64]) -> Deed {
    let mut event = Event::new(Command::Submit);
    event.subject = Some(format!("{id} {:?}", request.name));
    event.selector = Some(request.selector.to_string());
    event.annotation.source = request.bundle.as_ref().map(|bundle| format!("bundle {}", bundle.id));
    let mut remark = format!("accepted, with {}", units::count(request.executors as usize, "executor"));
    for (need, number) in request.options.needs.iter().zip(versions) {
        remark += &format!(", and {} version {number}", need.dest);
    }
    Deed::Change(event.into(), remark)
}
