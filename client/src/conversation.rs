//! A command's questions to the tracker, and the answers to them.

use std::{collections::BTreeMap, time::Duration};

use strew_protocol::{
    Invalid,
    control::{Order, Outcome, Report, VersionInfo},
    dest::Dest,
    features::Features,
    history::{Annotation, VersionNote},
    name::Name,
};
use strew_transport::{
    endpoint::Endpoint,
    keys::Key,
    session::{ReconnectingSession, SessionError, SessionEvent, Trackers},
};

/// Before a question is asked again of a tracker that has just started.
const PAUSE: Duration = Duration::from_millis(100);

pub struct Conversation {
    endpoint: Endpoint,
    tracker: ReconnectingSession,
    is_connected: bool,
    /// How long the nodes of a change may get nowhere, if the user has said so.
    pub stall_timeout: Option<Duration>,
}

pub struct Listed {
    pub info: VersionInfo,
    pub note: VersionNote,
    /// Otherwise only nodes know of it, as after a restore.
    pub is_on_record: bool,
}

impl Conversation {
    pub fn new((key, trackers): (Key, Trackers)) -> Result<Self, Invalid> {
        let endpoint = Endpoint::client(&key)?;
        let tracker = ReconnectingSession::new(endpoint.clone(), trackers);
        Ok(Self { endpoint, tracker, is_connected: false, stall_timeout: None })
    }

    pub fn is_connected(&self) -> bool {
        self.is_connected
    }

    /// Connects, and returns what the tracker can do.
    pub async fn features(&mut self) -> Result<Features, SessionError> {
        while !self.is_connected {
            self.next_order().await?;
        }
        Ok(self.tracker.features())
    }

    /// Gives `read` each order that follows, until that has made an answer of them.
    pub async fn ask<T>(
        &mut self,
        reports: &[Report],
        mut read: impl FnMut(Order) -> Option<T>,
    ) -> Result<T, SessionError> {
        self.features().await?;
        'asking: loop {
            for report in reports {
                self.tracker.ask(report).map_err(rejected)?;
            }
            loop {
                match self.next_order().await? {
                    // Done twice, it would undo itself.
                    None if reports.iter().any(|report| matches!(report, Report::SwitchBack(_))) => {
                        let why = "another tracker has taken over; `strew history` says whether the switch was made";
                        return Err(SessionError::Lost(why.into()));
                    }
                    None => continue 'asking,
                    Some(Order::NotYet) => {
                        tokio::time::sleep(PAUSE).await;
                        continue 'asking;
                    }
                    Some(Order::Refused(why)) => return Err(SessionError::Rejected(why)),
                    Some(order) => {
                        if let Some(answer) = read(order) {
                            return Ok(answer);
                        }
                    }
                }
            }
        }
    }

    /// `None` means that a new connection has been made.
    async fn next_order(&mut self) -> Result<Option<Order>, SessionError> {
        match self.tracker.next().await {
            SessionEvent::Connected(_) => {
                self.is_connected = true;
                self.tracker.set_stall_timeout(self.stall_timeout).map_err(rejected)?;
                Ok(None)
            }
            SessionEvent::Order(order) => Ok(Some(order)),
            SessionEvent::Lost(error) => {
                self.is_connected = false;
                Err(error)
            }
        }
    }

    /// The versions of each dest at or under this one, in the order of the dests.
    pub async fn versions(&mut self, under: Option<&Dest>) -> Result<Vec<Listed>, SessionError> {
        let mut recorded = Vec::new();
        let mut unrecorded = Vec::new();
        let mut notes = BTreeMap::new();
        let mut after = None;
        loop {
            let question = Report::VersionPage { under: under.cloned(), after };
            let read = |order| {
                match order {
                    Order::VersionPage { versions, next } => return Some((versions, next)),
                    Order::Versions(versions) => return Some((versions, None)),
                    Order::Unrecorded(versions) => unrecorded = versions,
                    Order::VersionNotes(more) => {
                        notes.extend(more.into_iter().map(|(dest, number, note)| ((dest, number), note)))
                    }
                    _ => {}
                }
                None
            };
            let (page, next) = self.ask(&[question], read).await?;
            recorded.extend(page);
            after = next;
            if after.is_none() {
                break;
            }
        }
        let mut list = Vec::new();
        for info in recorded {
            let note = notes.remove(&(info.change.dest.clone(), info.number)).unwrap_or_default();
            list.push(Listed { info, note, is_on_record: true });
        }
        list.extend(unrecorded.into_iter().map(|info| Listed {
            info,
            note: VersionNote::default(),
            is_on_record: false,
        }));
        list.sort_by(|a, b| a.info.change.dest.cmp(&b.info.change.dest));
        Ok(list)
    }

    /// Follows a `switch`, an `rm` or a `verify` until every node has settled. `show` gets each state on the way.
    pub async fn run_errand(
        &mut self,
        errand: Report,
        message: Option<String>,
        mut show: impl FnMut(&[(Name, Outcome)]),
    ) -> Result<Vec<(Name, Outcome)>, SessionError> {
        let read = |order| {
            let Order::Outcomes(outcomes) = order else { return None };
            show(&outcomes);
            outcomes.iter().all(|(_, outcome)| outcome.state.is_settled()).then_some(outcomes)
        };
        let annotation = message.map(|message| Report::Annotate(Annotation::with_message(Some(message))));
        self.ask(&Vec::from_iter(annotation.into_iter().chain([errand])), read).await
    }

    pub async fn close(self) {
        self.endpoint.close().await;
    }
}

fn rejected(Invalid(why): Invalid) -> SessionError {
    SessionError::Rejected(why)
}
