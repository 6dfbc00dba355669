//! What the tracker's daemon offers to the rest of its process.

use strew_protocol::{
    Invalid, Seconds,
    database::{Entry, Update},
    keys::Role,
};
use tokio::sync::{mpsc, oneshot};

use crate::{SessionId, Tracker};

/// A state machine that shares the tracker's sessions, storage and election.
pub trait Plugin: Send {
    /// A term begins. `entries` are all records, the tracker's too.
    fn start(&mut self, entries: &[Entry], now: Seconds) -> Result<(), Invalid>;
    /// An error means that the bytes are no message.
    fn handle(
        &mut self,
        tracker: &Tracker,
        session: SessionId,
        role: Role,
        bytes: &[u8],
        now: Seconds,
    ) -> Result<(), Invalid>;
    fn end_session(&mut self, session: SessionId);
    fn next_wake(&self) -> Seconds;
    fn step(&mut self, now: Seconds) -> Effects;
}

/// The updates are durable before any message leaves.
#[derive(Default)]
pub struct Effects {
    pub updates: Vec<Update>,
    pub messages: Vec<(SessionId, Vec<u8>)>,
}

/// Each call gives `None` while the tracker is a standby.
#[derive(Clone)]
pub struct Handle(pub(super) mpsc::Sender<Call>);

type Look = Box<dyn FnOnce(&Tracker, Seconds) + Send>;

pub(super) enum Call {
    Look(Look),
    Ask(Vec<u8>, oneshot::Sender<Vec<u8>>),
}

impl Handle {
    /// The tracker waits meanwhile, so copy out what you need and no more.
    pub async fn look<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Tracker, Seconds) -> T + Send + 'static,
    ) -> Option<T> {
        let (answer, answered) = oneshot::channel();
        self.0.send(Call::Look(Box::new(|tracker, now| drop(answer.send(look(tracker, now)))))).await.ok()?;
        answered.await.ok()
    }

    /// Sends the plugin one message as an admin, and returns its first answer.
    pub async fn ask(&self, bytes: Vec<u8>) -> Option<Vec<u8>> {
        let (answer, answered) = oneshot::channel();
        self.0.send(Call::Ask(bytes, answer)).await.ok()?;
        answered.await.ok()
    }
}
