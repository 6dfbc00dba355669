//! Runs the [`Master`] inside the tracker's daemon, which has the connections, the storage and the election.

use std::{net::SocketAddr, time::Duration};

use strew_protocol::{Invalid, Seconds, control::Profile, database::Entry, frame, hash::Id, keys::Role};
use strew_tracker::{
    SessionId, Tracker,
    daemon::{Effects, Plugin},
};
use tracing::warn;

use super::{Action, Cluster, Master, PREFIX};

pub struct MasterPlugin(Master);

impl MasterPlugin {
    pub fn new(worker_timeout: Duration) -> Self {
        Self(Master::new(worker_timeout.as_secs_f64(), Vec::new(), 0.0))
    }
}

impl Cluster for Tracker {
    fn node_of(&self, session: SessionId) -> Option<(Profile, SocketAddr)> {
        Self::node_of(self, session)
    }

    fn is_held(&self, id: Id) -> bool {
        Self::is_held(self, id)
    }
}

impl Plugin for MasterPlugin {
    fn start(&mut self, entries: &[Entry], now: Seconds) -> Result<(), Invalid> {
        let own = entries.iter().filter(|(key, _)| key.starts_with(PREFIX.as_bytes()));
        let records = own.map(|(_, value)| frame::decode(value)).collect::<Result<_, _>>();
        let records =
            records.map_err(|error| Invalid(format!("cannot read the master's records: {error}")))?;
        self.0 = Master::new(self.0.worker_timeout, records, now);
        Ok(())
    }

    fn handle(
        &mut self,
        tracker: &Tracker,
        session: SessionId,
        role: Role,
        bytes: &[u8],
        now: Seconds,
    ) -> Result<(), Invalid> {
        frame::decode(bytes).map(|message| self.0.handle(tracker, session, role, message, now))
    }

    fn end_session(&mut self, session: SessionId) {
        self.0.disconnected(session);
    }

    fn next_wake(&self) -> Seconds {
        self.0.next_wake()
    }

    fn step(&mut self, now: Seconds) -> Effects {
        let mut effects = Effects::default();
        for action in self.0.step(now) {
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
