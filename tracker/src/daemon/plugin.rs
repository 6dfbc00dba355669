//! What the tracker's daemon offers to the rest of its process.

use strew_protocol::{Invalid, Seconds, keys::Actor, name::Name};
use tokio::sync::{mpsc, oneshot};

use crate::{
    SessionId, Tracker,
    database::{Entry, Update},
};

/// A state machine that shares the tracker's sessions, storage and election.
pub trait Plugin: Send {
    /// Starts over from `entries`, which are all records, the tracker's too.
    ///
    /// With `read_only`, its updates are dropped until the next start. It must then refuse changes with
    /// that text, and send no message that rests on an update.
    fn start(&mut self, entries: &[Entry], read_only: Option<&str>, now: Seconds) -> Result<(), Invalid>;
    /// Changes the records of a backup, before they take the place of all others.
    fn restore(&self, entries: &mut Vec<Entry>, now: Seconds) -> Result<(), Invalid>;
    /// It adds the changes that it makes to the tracker's history. An error means that the bytes are no message.
    fn handle(
        &mut self,
        tracker: &mut Tracker,
        session: SessionId,
        actor: &Actor,
        bytes: &[u8],
        now: Seconds,
    ) -> Result<(), Invalid>;
    /// The message that tells one of its commands that storage has failed, and why.
    fn refusal(&self, tracker: &Tracker, session: SessionId, why: &str) -> Vec<u8>;
    fn end_session(&mut self, session: SessionId);
    fn forget_node(&mut self, name: &Name, now: Seconds);
    fn next_wake(&self) -> Seconds;
    fn step(&mut self, now: Seconds) -> Effects;
}

/// The updates are durable before any message leaves.
#[derive(Default)]
pub struct Effects {
    pub updates: Vec<Update>,
    pub messages: Vec<(SessionId, Vec<u8>)>,
}

#[derive(Clone)]
pub struct Handle(pub(super) mpsc::Sender<Call>);

#[derive(Debug, thiserror::Error)]
pub enum Unavailable {
    #[error("This one is on STANDBY. Open the UI of the leader.")]
    Standby,
    #[error("No answer now: {0}.")]
    Storage(String),
}

pub(super) type Caller = oneshot::Sender<Result<Vec<u8>, Unavailable>>;
type Look = Box<dyn FnOnce(Result<(&Tracker, Seconds), Unavailable>) + Send>;

/// A standby drops it.
pub(super) enum Call {
    Look(Look),
    Ask(Vec<u8>, Caller),
}

impl Handle {
    /// The tracker waits meanwhile, so copy out what you need and no more.
    pub async fn look<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Tracker, Seconds) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        let (answer, answered) = oneshot::channel();
        let look: Look = Box::new(|state| {
            let _ = answer.send(state.map(|(tracker, now)| look(tracker, now)));
        });
        self.call(Call::Look(look), answered).await
    }

    /// Sends the plugin one message as an admin, and returns its first answer.
    pub async fn ask(&self, bytes: Vec<u8>) -> Result<Vec<u8>, Unavailable> {
        let (answer, answered) = oneshot::channel();
        self.call(Call::Ask(bytes, answer), answered).await
    }

    async fn call<T>(
        &self,
        call: Call,
        answered: oneshot::Receiver<Result<T, Unavailable>>,
    ) -> Result<T, Unavailable> {
        self.0.send(call).await.map_err(|_| Unavailable::Standby)?;
        answered.await.unwrap_or(Err(Unavailable::Standby))
    }
}

impl Call {
    pub(super) fn refuse(self, why: &str) {
        let error = Unavailable::Storage(why.into());
        match self {
            Self::Look(look) => look(Err(error)),
            Self::Ask(_, caller) => {
                let _ = caller.send(Err(error));
            }
        }
    }
}
