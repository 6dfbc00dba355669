//! What the daemon shows of itself: to its own process, and to the tracker.

use std::{
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use strew_protocol::{
    control::{Profile, Rates, Report, Summary},
    dest::Dest,
    gauges::Vitals,
    spec::BroadcastId,
};
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

use super::{CopyStatus, Daemon, INBOX, Usage};
use crate::links::{Handle, Meters};

const BUSY_INTERVAL: Duration = Duration::from_secs(2);
const IDLE_INTERVAL: Duration = Duration::from_secs(30);

/// It runs in the daemon's loop.
pub(super) type Look = Box<dyn FnOnce(&Daemon) + Send>;

#[derive(Clone)]
pub struct Monitor {
    pub meters: Arc<Meters>,
    looks: mpsc::Sender<Look>,
}

pub struct Status {
    pub profile: Profile,
    pub address: SocketAddr,
    /// Why it is not joined to the tracker.
    pub lost: Option<String>,
    pub vitals: Vitals,
    /// The limits that are in force.
    pub rates: Rates,
    pub transfers: Vec<TransferStatus>,
}

pub struct TransferStatus {
    pub broadcast: BroadcastId,
    /// `None` when it only serves.
    pub fetches: Option<Dest>,
    pub size: Option<u64>,
    pub summary: Summary,
    pub leechers: u64,
}

/// The last vitals, and the totals that their rates were taken from.
pub(super) struct VitalsMeter {
    vitals: Vitals,
    rates: Rates,
    sent_bytes: u64,
    received_bytes: u64,
    at: Instant,
    is_reported: bool,
}

impl Monitor {
    pub(super) fn new(meters: Arc<Meters>) -> (Self, mpsc::Receiver<Look>) {
        let (looks_tx, looks_rx) = mpsc::channel(INBOX);
        (Self { meters, looks: looks_tx }, looks_rx)
    }

    /// `None` once the daemon has stopped.
    pub async fn status(&self) -> Option<Status> {
        self.look(Daemon::status).await
    }

    pub async fn usage(&self) -> Usage {
        self.look(|daemon| daemon.node.usage()).await.unwrap_or_default()
    }

    pub async fn copies(&self) -> Vec<CopyStatus> {
        self.look(|daemon| daemon.node.copies()).await.unwrap_or_default()
    }

    async fn look<T: Send + 'static>(&self, look: fn(&Daemon) -> T) -> Option<T> {
        let (answer_tx, answer_rx) = oneshot::channel();
        let answer = move |daemon: &Daemon| {
            let _ = answer_tx.send(look(daemon));
        };
        self.looks.send(Box::new(answer)).await.ok()?;
        answer_rx.await.ok()
    }
}

impl VitalsMeter {
    pub fn new(rates: Rates) -> Self {
        let vitals = Vitals { max_download: rates.max_download, ..Vitals::default() };
        Self { vitals, rates, sent_bytes: 0, received_bytes: 0, at: Instant::now(), is_reported: false }
    }

    pub fn set_rates(&mut self, rates: Rates) {
        self.is_reported &= self.vitals.max_download == rates.max_download;
        self.vitals.max_download = rates.max_download;
        self.rates = rates;
    }

    /// A tracker knows nothing of a node that has just joined.
    pub fn forget_reported(&mut self) {
        self.is_reported = false;
    }
}

impl Daemon {
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    fn status(&self) -> Status {
        let transfer = |(&broadcast, Handle { content, .. }): (&BroadcastId, &Handle)| TransferStatus {
            broadcast,
            fetches: self.node.fetched_dest(broadcast).cloned(),
            size: content.manifest().seal().map(|seal| seal.size).or(content.spec.plan.size),
            summary: content.summary(0.0),
            leechers: content.leechers.load(Relaxed),
        };
        Status {
            profile: self.identity.profile.clone(),
            address: self.endpoint.address(),
            lost: self.node.lost().map(String::from),
            vitals: self.vitals.vitals,
            rates: self.vitals.rates,
            transfers: self.transfers.running.iter().map(transfer).collect(),
        }
    }

    pub(super) fn report_vitals(&mut self) {
        let last = &self.vitals;
        let (sent_bytes, received_bytes) = self.monitor.meters.bytes();
        let is_idle = self.transfers.running.is_empty()
            && sent_bytes == last.sent_bytes
            && received_bytes == last.received_bytes
            && last.vitals.upload_rate + last.vitals.download_rate == 0;
        let elapsed = last.at.elapsed();
        if self.mode.is_temporary()
            || last.is_reported && elapsed < if is_idle { IDLE_INTERVAL } else { BUSY_INTERVAL }
        {
            return;
        }
        // An idle spell says nothing about the rate of what has only just begun.
        let rate = |bytes: u64| (bytes as f64 / elapsed.as_secs_f64().clamp(0.5, 2.5)) as u64;
        let usage = self.node.usage();
        let vitals = Vitals {
            upload_rate: rate(sent_bytes - last.sent_bytes),
            download_rate: rate(received_bytes - last.received_bytes),
            stored_blocks: usage.blocks,
            stored_bytes: usage.dest_bytes.saturating_add(usage.cache_bytes),
            free_bytes: usage.free_bytes,
            ..last.vitals
        };
        self.vitals = VitalsMeter {
            vitals,
            rates: last.rates,
            sent_bytes,
            received_bytes,
            at: Instant::now(),
            is_reported: true,
        };
        self.tracker.send(&Report::Vitals(vitals));
    }
}
