//! Runs the [`Master`] inside the tracker's daemon, which has the connections, the storage and the election.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use strew_protocol::{
    Invalid, Seconds, control::Profile, dest::Dest, features::Feature, frame, hash::Id, history::Verdict,
    keys::Actor, name::Name, spec::BroadcastId,
};
use strew_tracker::{
    SessionId, Tracker,
    daemon::{Effects, Plugin},
    database::Entry,
    refusal_line,
};
use tracing::warn;

use super::{Action, Cluster, Deed, Master, OPTIONS_PREFIX, PREFIX, Record, journal};
use crate::{
    app::AppId,
    messages::{Answer, Ask, ToMaster, ToWorker},
};

pub struct MasterPlugin {
    master: Master,
    read_only: Option<ReadOnly>,
}

/// Nothing is being saved. Programs end all the same, and the master must keep that to itself: their
/// workers then report it again when it can be saved.
struct ReadOnly {
    why: String,
    /// The applications that have changed meanwhile.
    unsaved: BTreeSet<AppId>,
    /// The commands that can read `Answer::Unavailable`.
    patient: BTreeSet<SessionId>,
}

impl MasterPlugin {
    pub fn new(worker_timeout: Duration) -> Self {
        Self { master: Master::new(worker_timeout.as_secs_f64(), Vec::new(), 0.0), read_only: None }
    }

    fn changes_records(&self, ask: &Ask) -> bool {
        match ask {
            // A command that has missed its answer submits the same request again.
            Ask::Submit(request) | Ask::SubmitWith(request, _) => {
                let mut apps = self.master.apps.values().chain(&self.master.past);
                !apps.any(|app| app.request.token == request.token)
            }
            Ask::Prepare(_) | Ask::PrepareWith(..) | Ask::Kill(_) | Ask::Drain { .. } => true,
            Ask::Apps | Ask::App { .. } | Ask::Workers | Ask::Logs(_) | Ask::Results { .. } => false,
        }
    }
}

impl ReadOnly {
    /// Holds back the orders that rest on unsaved records, and the answer with which a command would take an
    /// application for ended. Lists show things as they are.
    fn screen(&mut self, actions: &mut Vec<Action>) {
        for action in actions.iter() {
            match action {
                Action::Save(_, Record::Life(life)) => self.unsaved.insert(life.id),
                Action::Save(_, Record::Journal(entry)) => self.unsaved.insert(entry.app),
                _ => continue,
            };
        }
        actions.retain(|action| !matches!(action, Action::Tell(_, order) if self.rests_on_unsaved(order)));
        for action in actions {
            if let Action::Answer(session, answer) = action
                && matches!(answer, Answer::App(app) if app.is_over() && self.unsaved.contains(&app.id))
            {
                *answer = unavailable(&self.why, self.patient.contains(session));
            }
        }
    }

    fn rests_on_unsaved(&self, order: &ToWorker) -> bool {
        match order {
            ToWorker::Launch(launch) | ToWorker::LaunchWith(launch, _) => {
                self.unsaved.contains(&launch.id.app)
            }
            ToWorker::Kill(run) | ToWorker::Forget(run) => self.unsaved.contains(&run.app),
            ToWorker::Clean(_) => !self.unsaved.is_empty(),
            _ => false,
        }
    }
}

fn unavailable(why: &str, is_understood: bool) -> Answer {
    if is_understood { Answer::Unavailable(why.into()) } else { Answer::Refused(why.into()) }
}

impl Cluster for Tracker {
    fn node_of(&self, session: SessionId) -> Option<(Profile, SocketAddr)> {
        Self::node_of(self, session)
    }

    fn is_held(&self, id: Id) -> bool {
        Self::is_held(self, id)
    }

    fn content_for(&self, dest: &Dest, sessions: &[SessionId]) -> Result<(BroadcastId, u64), Invalid> {
        let hold = self.version_for(dest, sessions)?;
        Ok((hold.spec.broadcast, hold.version.map_or(0, |version| version.number)))
    }

    fn knows_options(&self, session: SessionId) -> bool {
        self.client_has(session, Feature::Results)
    }
}

fn decode_own(entries: &[Entry]) -> Result<Vec<Record>, Invalid> {
    let prefixes = [PREFIX, journal::PREFIX, OPTIONS_PREFIX];
    let own =
        entries.iter().filter(|(key, _)| prefixes.iter().any(|prefix| key.starts_with(prefix.as_bytes())));
    let records = own.map(|(_, value)| frame::decode(value)).collect::<Result<_, _>>();
    records.map_err(|error| Invalid(format!("cannot read the master's records: {error}")))
}

impl Plugin for MasterPlugin {
    fn start(&mut self, entries: &[Entry], read_only: Option<&str>, now: Seconds) -> Result<(), Invalid> {
        self.master = Master::new(self.master.worker_timeout, decode_own(entries)?, now);
        self.read_only = read_only.map(|why| ReadOnly {
            why: why.into(),
            unsaved: BTreeSet::new(),
            patient: BTreeSet::new(),
        });
        Ok(())
    }

    fn restore(&self, entries: &mut Vec<Entry>, now: Seconds) -> Result<(), Invalid> {
        let mut master = Master::new(self.master.worker_timeout, decode_own(entries)?, now);
        master.distrust_applications(now);
        let mut by_key = BTreeMap::from_iter(entries.drain(..));
        for action in master.step(now) {
            match action {
                Action::Save(key, record) => by_key.insert(key, frame::encode(&record)),
                Action::Erase(key) => by_key.remove(&key),
                Action::Tell(..) | Action::Answer(..) | Action::Warn(_) => None,
            };
        }
        entries.extend(by_key);
        Ok(())
    }

    fn handle(
        &mut self,
        tracker: &mut Tracker,
        session: SessionId,
        actor: &Actor,
        bytes: &[u8],
        now: Seconds,
    ) -> Result<(), Invalid> {
        if let Some(read_only) = &mut self.read_only
            && tracker.client_has(session, Feature::StorageOutages)
        {
            read_only.patient.insert(session);
        }
        let deed = match (frame::decode(bytes)?, &self.read_only) {
            (ToMaster::Command(ask), Some(read_only)) if self.changes_records(&ask) => {
                self.master.out.push(Action::Answer(session, Answer::Refused(read_only.why.clone())));
                Some(Deed::Refusal(read_only.why.clone()))
            }
            (message, _) => self.master.handle(tracker, session, actor.role, message, now),
        };
        match deed {
            Some(Deed::Change(event, remark)) => {
                tracker.record(&actor.author, *event, (Verdict::Done, remark), now)
            }
            Some(Deed::Refusal(why)) => warn!("{}", refusal_line(&actor.author, &why)),
            None => {}
        }
        Ok(())
    }

    fn refusal(&self, tracker: &Tracker, session: SessionId, why: &str) -> Vec<u8> {
        frame::encode(&unavailable(why, tracker.client_has(session, Feature::StorageOutages)))
    }

    fn end_session(&mut self, session: SessionId) {
        if let Some(read_only) = &mut self.read_only {
            read_only.patient.remove(&session);
        }
        self.master.disconnected(session);
    }

    fn forget_node(&mut self, name: &Name, now: Seconds) {
        self.master.forget_worker(name, now);
    }

    fn next_wake(&self) -> Seconds {
        self.master.next_wake()
    }

    fn step(&mut self, now: Seconds) -> Effects {
        let mut actions = self.master.step(now);
        if let Some(read_only) = &mut self.read_only {
            read_only.screen(&mut actions);
        }
        let mut effects = Effects::default();
        for action in actions {
            match action {
                Action::Tell(session, order) => effects.messages.push((session, frame::encode(&order))),
                Action::Answer(session, answer) => effects.messages.push((session, frame::encode(&answer))),
                Action::Save(key, record) => effects.updates.push((key, Some(frame::encode(&record)))),
                Action::Erase(key) => effects.updates.push((key, None)),
                Action::Warn(text) => warn!("{text}"),
            }
        }
        effects
    }
}
