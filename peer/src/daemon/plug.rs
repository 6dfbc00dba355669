//! Lets a worker speak with the master over the peer's own session.

use std::net::IpAddr;

use tokio::sync::mpsc;

use super::{Daemon, INBOX};
use crate::local::Request;

pub struct Plug {
    /// Unbounded, so that the daemon never waits for the worker. It grows by one for each order.
    pub events: mpsc::UnboundedReceiver<PlugEvent>,
    /// Without a tracker they are dropped.
    pub reports: mpsc::Sender<Vec<u8>>,
    pub requests: mpsc::Sender<Request>,
}

pub enum PlugEvent {
    /// With the tracker's address.
    Joined(IpAddr),
    Lost(String),
    Message(Vec<u8>),
}

impl Daemon {
    /// Without a plug, the daemon ignores all that a master says.
    pub fn plug(&mut self) -> Plug {
        let (events_tx, events_rx) = mpsc::unbounded_channel();
        let (reports_tx, reports_rx) = mpsc::channel(INBOX);
        self.plug = Some(events_tx);
        self.inboxes.plug_reports = Some(reports_rx);
        Plug { events: events_rx, reports: reports_tx, requests: self.requests() }
    }

    pub(super) fn send_to_plug(&self, event: PlugEvent) {
        if let Some(plug) = &self.plug {
            let _ = plug.send(event);
        }
    }
}
