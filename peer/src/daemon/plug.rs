//! Lets a worker speak with the master, and the mirror with its part in the tracker, over the peer's own session.

use std::net::IpAddr;

use strew_protocol::{control::Report, features::Feature};
use tokio::sync::mpsc;

use super::{Daemon, INBOX};
use crate::local::Request;

pub struct Plug {
    /// Unbounded, so that the daemon never waits for its reader. It grows by one for each order.
    pub events: mpsc::UnboundedReceiver<PlugEvent>,
    /// Without a tracker they are dropped.
    pub reports: mpsc::Sender<Vec<u8>>,
    pub requests: mpsc::Sender<Request>,
}

#[derive(Clone)]
pub enum PlugEvent {
    /// With the tracker's address.
    Joined(IpAddr),
    Lost(String),
    Message(Vec<u8>),
}

/// The daemon's end of a plug. Without a plug, its messages are ignored.
#[derive(Default)]
pub(super) struct Socket(Option<(mpsc::UnboundedSender<PlugEvent>, mpsc::Receiver<Vec<u8>>)>);

impl Socket {
    fn connect(&mut self, requests: mpsc::Sender<Request>) -> Plug {
        let (events_tx, events_rx) = mpsc::unbounded_channel();
        let (reports_tx, reports_rx) = mpsc::channel(INBOX);
        self.0 = Some((events_tx, reports_rx));
        Plug { events: events_rx, reports: reports_tx, requests }
    }

    pub fn send(&self, event: PlugEvent) {
        if let Some((events, _)) = &self.0 {
            let _ = events.send(event);
        }
    }

    /// Cancel-safe.
    pub async fn next_report(&mut self) -> Option<Vec<u8>> {
        self.0.as_mut()?.1.recv().await
    }
}

impl Daemon {
    pub fn plug(&mut self) -> Plug {
        self.worker.connect(self.requests.clone())
    }

    pub fn plug_mirror(&mut self) -> Plug {
        self.mirror.connect(self.requests.clone())
    }

    pub(super) fn send_to_plugs(&self, event: PlugEvent) {
        self.worker.send(event.clone());
        self.mirror.send(event);
    }

    /// An older tracker would never hear the question, so it is answered here as one without upstreams would.
    pub(super) fn ask_for_mirror(&mut self, bytes: Vec<u8>) {
        if self.connection.is_some() && !self.tracker.features().has(Feature::Mirror) {
            self.mirror.send(PlugEvent::Message(Vec::new()));
        } else {
            self.tracker.send(&Report::Mirror(bytes));
        }
    }
}
