//! A command's conversation with the master. It outlives a restart or a failover.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use strew_deploy::messages::{Answer, AppInfo, Ask, NO_MASTER, ToMaster};
use strew_protocol::{
    control::{Order, Report},
    features::Feature,
    frame,
};
use strew_transport::{
    endpoint::Endpoint,
    keys::Key,
    session::{ReconnectingSession, SessionError, SessionEvent, Trackers},
};

use super::printer::Printer;

/// Between questions that have brought no news.
pub const PAUSE: Duration = Duration::from_millis(100);

pub struct Master {
    endpoint: Endpoint,
    session: ReconnectingSession,
    /// The question whose answer is still to come.
    pending: Option<Report>,
    /// What that takes of the master, and the user's words for it.
    needed: Option<(Feature, &'static str)>,
    /// A master that does not answer is waited for.
    pub is_patient: bool,
    is_connected: bool,
    /// For the command's own remarks, which must not wait behind a program's output.
    pub notes: Printer,
}

impl Master {
    pub fn new((key, trackers): (Key, Trackers)) -> Result<Self> {
        let endpoint = Endpoint::client(&key)?;
        Ok(Self {
            session: ReconnectingSession::new(endpoint.clone(), trackers),
            endpoint,
            pending: None,
            needed: None,
            is_patient: false,
            is_connected: false,
            notes: Printer::new(),
        })
    }

    /// Cancel-safe, though the master may then still act on it.
    pub async fn ask(&mut self, ask: Ask) -> Result<Answer> {
        self.pending_answer().await?;
        let ask = ask.for_wire();
        self.needed = needed_for(&ask);
        self.check_needed()?;
        let question = Report::Plugin(frame::encode(&ToMaster::Command(ask)));
        loop {
            self.session.send(self.pending.insert(question.clone()));
            match self.answer().await? {
                Answer::NotYet => tokio::time::sleep(PAUSE).await,
                Answer::Refused(why) | Answer::Unavailable(why) => bail!(why),
                answer => return Ok(answer),
            }
        }
    }

    /// The answer to the question of an [`Self::ask`] that was cancelled. Cancel-safe.
    pub async fn pending_answer(&mut self) -> Result<Option<Answer>> {
        if self.pending.is_none() {
            return Ok(None);
        }
        self.answer().await.map(Some)
    }

    pub async fn ask_about(&mut self, ask: Ask) -> Result<AppInfo> {
        let Answer::App(app) = self.ask(ask).await? else { return Err(unexpected()) };
        Ok(*app)
    }

    pub async fn refresh(&mut self, app: &mut AppInfo) -> Result<()> {
        if let Answer::App(new) =
            self.ask(Ask::App { app: app.id.to_string(), known: Some(app.revision) }).await?
        {
            *app = *new;
        }
        Ok(())
    }

    async fn answer(&mut self) -> Result<Answer> {
        loop {
            match self.session.next().await {
                SessionEvent::Connected(_) => {
                    self.is_connected = true;
                    self.check_needed()?;
                    self.pending.iter().for_each(|question| self.session.send(question));
                }
                SessionEvent::Order(Order::Plugin(bytes)) if bytes.is_empty() => bail!(NO_MASTER),
                SessionEvent::Order(Order::Plugin(bytes)) => match frame::decode(&bytes)? {
                    // The real answer may still follow on this connection, so the question is asked on a new one.
                    Answer::Unavailable(why) if self.is_patient => {
                        self.session.restart();
                        self.note_outage(&why);
                    }
                    answer => {
                        self.pending = None;
                        return Ok(answer);
                    }
                },
                SessionEvent::Order(Order::Refused(why)) => bail!(why),
                SessionEvent::Order(_) => {}
                SessionEvent::Lost(SessionError::Lost(why))
                    if std::mem::take(&mut self.is_connected) || self.is_patient =>
                {
                    self.note_outage(&why)
                }
                SessionEvent::Lost(error) => bail!(error),
            }
        }
    }

    fn check_needed(&self) -> Result<()> {
        Ok(self.needed.map_or(Ok(()), |(feature, user)| self.session.require(feature, user))?)
    }

    /// It would only repeat itself to a reader that is not reading.
    fn note_outage(&mut self, why: &str) {
        if self.notes.is_flushed() {
            self.notes.note(&format!("{why}; still trying"));
        }
    }

    pub async fn close(&mut self) {
        self.notes.flush_until(std::future::ready(())).await;
        self.endpoint.close().await;
    }
}

fn needed_for(ask: &Ask) -> Option<(Feature, &'static str)> {
    let selector = match ask {
        Ask::Prepare(request) | Ask::Submit(request) => &request.selector,
        Ask::Drain { selector, .. } => selector,
        other => return other.results_use().map(|user| (Feature::Results, user)),
    };
    (!selector.exceptions.is_empty()).then_some((Feature::Operating, "--except"))
}

pub fn unexpected() -> anyhow::Error {
    anyhow!("the master answered another question")
}
