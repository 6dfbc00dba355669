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
        let ((plug, events), (reports, inbox)) = (mpsc::unbounded_channel(), mpsc::channel(INBOX));
        self.plug = Some(plug);
        self.inboxes.as_mut().map(|inboxes| inboxes.reports.insert(inbox));
        Plug { events, reports, requests: self.requests() }
    }

    pub(super) fn tell_plug(&self, event: PlugEvent) {
        let _ = self.plug.as_ref().map(|plug| plug.send(event));
    }
}
