//! Drives the [`Tracker`] over QUIC, and keeps its records in the embedded database or in etcd.

mod etcd;
mod sessions;
mod storage;

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use strew_protocol::{
    Clock, Invalid,
    control::Term,
    database::{self, Database},
    endpoint::{Endpoint, Listen, Service},
    frame,
    keys::{Key, Role},
    signing,
};
use tokio::time;
use tracing::{info, warn};

pub use self::etcd::EtcdConfig;
use self::{
    etcd::Etcd,
    sessions::{Input, Sessions},
    storage::{Failure, Reign, Storage},
};
use crate::{Action, Record, Settings, Tracker};

pub struct Config {
    pub key: Key,
    pub listen: Listen,
    pub data_dir: PathBuf,
    pub forget_after: Duration,
    pub etcd: Option<EtcdConfig>,
}

pub struct Daemon {
    endpoint: Endpoint,
    storage: Storage,
    forget_after: Duration,
}

/// All that lasts for one term.
struct Leader<'a> {
    endpoint: &'a Endpoint,
    reign: &'a mut Reign,
    tracker: Tracker,
    sessions: Sessions,
    clock: Clock,
}

impl Daemon {
    pub fn open(config: Config) -> Result<Self, Invalid> {
        config.key.require(&[Role::Tracker], "run a tracker")?;
        let database = Database::open(&config.data_dir, "tracker")?.into();
        let secret = database::secret(&config.data_dir, "tracker")?;
        let endpoint = Endpoint::server(&config.key, config.listen, Service::Tracker, &secret)?;
        let etcd = config.etcd.map(|etcd| Etcd::new(etcd, config.key.cluster)).transpose()?;
        Ok(Self { endpoint, storage: Storage { database, etcd }, forget_after: config.forget_after })
    }

    pub fn address(&self) -> SocketAddr {
        self.endpoint.address()
    }

    /// Serves until `stop`, or until its records cannot be read or written.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<(), Invalid> {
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

    async fn serve(&self, current: &mut Option<Reign>) -> Invalid {
        loop {
            let stand_by = async { while self.endpoint.knock().await.is_some() {} };
            let reign = tokio::select! {
                biased;
                reign = self.storage.await_turn() => current.insert(reign),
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

    async fn lead(&self, reign: &mut Reign) -> Result<std::convert::Infallible, Failure> {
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
        let sessions =
            Sessions::start(self.endpoint.clone(), Term { ledger: tracker.ledger(), epoch: reign.epoch() });
        let mut leader = Leader { endpoint: &self.endpoint, reign, tracker, sessions, clock };
        loop {
            leader.step().await?;
        }
    }
}

impl Leader<'_> {
    async fn step(&mut self) -> Result<(), Failure> {
        let wake = self.clock.instant(self.tracker.next_wake());
        let batch = time::timeout_at(wake, self.sessions.next_batch()).await.unwrap_or_default();
        let now = self.clock.now();
        for (session, input) in batch {
            match input {
                Input::Report { role, report, .. } => self.tracker.handle(session, role, report, now),
                Input::Ended => self.tracker.disconnected(session, now),
            }
        }
        self.tracker.tick(now);
        self.perform().await
    }

    /// One commit covers the whole batch, and comes before all of its messages.
    async fn perform(&mut self) -> Result<(), Failure> {
        let (mut updates, mut revoked, mut messages) = (Vec::new(), Vec::new(), Vec::new());
        while let Some(action) = self.tracker.poll_action() {
            match action {
                Action::Save(key, record) => {
                    revoked.extend(record.revoked());
                    updates.push((key, Some(frame::encode(&record))));
                }
                Action::Erase(key) => updates.push((key, None)),
                Action::Send(session, order) => messages.push((session, Some(order))),
                Action::Close(session) => messages.push((session, None)),
                Action::Warn(text) => warn!("{text}"),
            }
        }
        self.reign.commit(updates).await?;
        self.endpoint.revoke(revoked);
        for (session, order) in messages {
            match order {
                Some(order) => self.sessions.send(session, &order),
                None => self.sessions.close(session, "replaced by a newer connection"),
            }
        }
        Ok(())
    }
}
