//! Drives the [`Tracker`] over QUIC, and keeps its records in the embedded database or in etcd.

mod etcd;
mod plugin;
mod sessions;
mod storage;

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf, time::Duration};

use strew_protocol::{
    Clock, Invalid, Seconds,
    checkup::{self, Survey},
    control::{Order, Report, Term},
    database::{self, Database},
    endpoint::{Endpoint, Listen, Service},
    frame,
    keys::{Key, Role},
    signing,
};
use tokio::{
    sync::{mpsc, oneshot},
    time,
};
use tracing::{info, warn};

use self::{
    etcd::Etcd,
    plugin::Call,
    sessions::{Input, Sessions},
    storage::{Failure, Reign, Storage},
};
pub use self::{
    etcd::EtcdConfig,
    plugin::{Effects, Handle, Plugin},
};
use crate::{Action, Record, SessionId, Settings, Tracker};

/// Calls from this process that wait for the tracker.
const CALLS: usize = 64;

pub struct Config {
    pub key: Key,
    pub listen: Listen,
    pub data_dir: PathBuf,
    pub forget_after: Duration,
    pub etcd: Option<EtcdConfig>,
    pub plugin: Option<Box<dyn Plugin>>,
}

pub struct Daemon {
    endpoint: Endpoint,
    storage: Storage,
    forget_after: Duration,
    handle: Handle,
    guests: Guests,
}

struct Guests {
    plugin: Option<Box<dyn Plugin>>,
    calls: mpsc::Receiver<Call>,
}

/// All that lasts for one term.
struct Leader<'a> {
    endpoint: &'a Endpoint,
    reign: &'a mut Reign,
    tracker: Tracker,
    sessions: Sessions,
    clock: Clock,
    guests: &'a mut Guests,
    /// Calls that await the plugin's answer. Their sessions count down, so that none is a connection's.
    callers: BTreeMap<SessionId, oneshot::Sender<Vec<u8>>>,
    last_caller: u64,
}

impl Daemon {
    pub fn open(config: Config) -> Result<Self, Invalid> {
        config.key.require(&[Role::Tracker], "run a tracker")?;
        let database = Database::open(&config.data_dir, "tracker")?.into();
        let secret = database::secret(&config.data_dir, "tracker")?;
        let endpoint = Endpoint::server(&config.key, config.listen, Service::Tracker, &secret)?;
        let etcd = config.etcd.map(|etcd| Etcd::new(etcd, config.key.cluster)).transpose()?;
        let (handle, calls) = mpsc::channel(CALLS);
        let (handle, guests) = (Handle(handle), Guests { plugin: config.plugin, calls });
        Ok(Self {
            endpoint,
            storage: Storage { database, etcd },
            forget_after: config.forget_after,
            handle,
            guests,
        })
    }

    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    pub fn address(&self) -> SocketAddr {
        self.endpoint.address()
    }

    /// Serves until `stop`, or until its records cannot be read or written.
    pub async fn run(mut self, stop: impl Future<Output = ()>) -> Result<(), Invalid> {
        info!("tracker listening on {}", self.address());
        let mut reign = None;
        let result = tokio::select! {
            error = self.serve(&mut reign) => Err(error),
            () = stop => Ok(()),
        };
        self.endpoint.close().await;
        if let Some(reign) = reign {
            reign.resign().await;
        }
        result
    }

    async fn serve(&mut self, current: &mut Option<Reign>) -> Invalid {
        loop {
            let stand_by = async { while self.endpoint.knock().await.is_some() {} };
            let turn_away = async { while self.guests.calls.recv().await.is_some() {} };
            let reign = tokio::select! {
                            biased;
                            reign = self.storage.await_turn() => current.insert(reign),
                            () = turn_away => continue,
            () = stand_by => return Invalid("the socket has failed".into()),
                        };
            match self.lead(reign).await {
                Err(Failure::Fatal(error)) => return error,
                Err(Failure::Deposed(why)) => warn!("no longer the leader: {why}"),
            }
            if let Some(reign) = current.take() {
                reign.resign().await;
            }
        }
    }

    async fn lead(&mut self, reign: &mut Reign) -> Result<std::convert::Infallible, Failure> {
        let entries = reign.read().await?;
        let own = entries.iter().filter(|(key, _)| key.starts_with(Record::PREFIX));
        let records = own.map(|(_, value)| frame::decode(value)).collect::<Result<Vec<Record>, _>>();
        let records =
            records.map_err(|error| Invalid(format!("cannot read the tracker's records: {error}")))?;
        self.endpoint.revoke(records.iter().filter_map(Record::revoked));
        let (clock, seed) = (Clock::start(), u64::from_le_bytes(signing::random()));
        let tracker = Tracker::new(
            Settings { forget_after: self.forget_after.as_secs_f64(), seed },
            records,
            clock.now(),
        );
        self.guests.plugin.iter_mut().try_for_each(|plugin| plugin.start(&entries, clock.now()))?;
        drop(entries);
        let sessions =
            Sessions::start(self.endpoint.clone(), Term { ledger: tracker.ledger(), epoch: reign.epoch() });
        let mut leader = Leader {
            endpoint: &self.endpoint,
            reign,
            tracker,
            sessions,
            clock,
            guests: &mut self.guests,
            callers: BTreeMap::new(),
            last_caller: u64::MAX,
        };
        loop {
            leader.step().await?;
        }
    }
}

impl Leader<'_> {
    async fn step(&mut self) -> Result<(), Failure> {
        let wake = self
            .guests
            .plugin
            .iter()
            .map(|plugin| plugin.next_wake())
            .fold(self.tracker.next_wake(), f64::min);
        let (batch, call) = tokio::select! {
            batch = self.sessions.next_batch() => (batch, None),
            call = self.guests.calls.recv() => (Vec::new(), call),
            () = time::sleep_until(self.clock.instant(wake)) => (Vec::new(), None),
        };
        let now = self.clock.now();
        for (session, input) in batch {
            match (input, &mut self.guests.plugin) {
                (Input::Report { role, report: Report::Plugin(bytes), .. }, Some(plugin)) => {
                    if let Err(Invalid(why)) = plugin.handle(&self.tracker, session, role, &bytes, now) {
                        self.sessions.close(session, &why);
                    }
                }
                (Input::Report { role, report, .. }, _) => self.tracker.handle(session, role, report, now),
                (Input::Ended, plugin) => {
                    plugin.iter_mut().for_each(|plugin| plugin.end_session(session));
                    self.tracker.disconnected(session, now);
                }
            }
        }
        match (call, &mut self.guests.plugin) {
            (Some(Call::Look(look)), _) => look(&self.tracker, now),
            (Some(Call::Ask(bytes, answer)), Some(plugin)) => {
                self.last_caller -= 1;
                if plugin.handle(&self.tracker, SessionId(self.last_caller), Role::Admin, &bytes, now).is_ok()
                {
                    self.callers.insert(SessionId(self.last_caller), answer);
                }
            }
            _ => {}
        }
        self.tracker.tick(now);
        self.perform(now).await
    }

    /// One commit covers the whole batch, and comes before all of its messages.
    async fn perform(&mut self, now: Seconds) -> Result<(), Failure> {
        let (mut updates, mut revoked, mut messages) = (Vec::new(), Vec::new(), Vec::new());
        while let Some(action) = self.tracker.poll_action() {
            match action {
                Action::Save(key, record) => {
                    revoked.extend(record.revoked());
                    updates.push((key, Some(frame::encode(&record))));
                }
                Action::Erase(key) => updates.push((key, None)),
                Action::Send(session, Order::Survey(survey)) => messages.push((
                    session,
                    Some(Order::Survey(Survey { unix_seconds: checkup::unix_seconds(), ..survey })),
                )),
                Action::Send(session, order) => messages.push((session, Some(order))),
                Action::Close(session) => messages.push((session, None)),
                Action::Warn(text) => warn!("{text}"),
            }
        }
        let effects = self.guests.plugin.as_mut().map(|plugin| plugin.step(now)).unwrap_or_default();
        updates.extend(effects.updates);
        self.reign.commit(updates).await?;
        self.endpoint.revoke(revoked);
        for (session, order) in messages {
            match order {
                Some(order) => self.sessions.send(session, &order),
                None => self.sessions.close(session, "replaced by a newer connection"),
            }
        }
        for (session, bytes) in effects.messages {
            match self.callers.remove(&session) {
                Some(caller) => drop(caller.send(bytes)),
                None => self.sessions.send(session, &Order::Plugin(bytes)),
            }
        }
        Ok(())
    }
}
