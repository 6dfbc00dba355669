//! What the daemon shows of itself: to its own process, and to the tracker.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::Duration,
};

use strew_protocol::{
    control::{Profile, Report, Summary},
    dest::Dest,
    gauges::Vitals,
    lock,
    spec::BroadcastId,
};
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

use super::{Daemon, INBOX};
use crate::{
    blocking,
    meters::Meters,
    store::{CopyStatus, Store, Usage},
};

const BUSY_INTERVAL: Duration = Duration::from_secs(2);
const IDLE_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Monitor {
    pub meters: Arc<Meters>,
    store: Arc<Mutex<Store>>,
    looks: mpsc::Sender<oneshot::Sender<Status>>,
}

pub struct Status {
    pub profile: Profile,
    pub address: SocketAddr,
    /// Why it is not joined to the tracker.
    pub lost: Option<String>,
    pub vitals: Vitals,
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
pub struct Pulse {
    vitals: Vitals,
    bytes: (u64, u64),
    at: Instant,
    is_known: bool,
}

impl Monitor {
    pub(super) fn new(
        meters: Arc<Meters>,
        store: Arc<Mutex<Store>>,
    ) -> (Self, mpsc::Receiver<oneshot::Sender<Status>>) {
        let (looks, inbox) = mpsc::channel(INBOX);
        (Self { meters, store, looks }, inbox)
    }

    /// `None` once the daemon has stopped.
    pub async fn status(&self) -> Option<Status> {
        let (answer, answered) = oneshot::channel();
        self.looks.send(answer).await.ok()?;
        answered.await.ok()
    }

    pub async fn usage(&self) -> Usage {
        let store = self.store.clone();
        blocking(move || lock(&store).usage()).await
    }

    pub async fn copies(&self) -> Vec<CopyStatus> {
        let store = self.store.clone();
        blocking(move || lock(&store).inventory()).await
    }
}

impl Pulse {
    pub fn new(max_download: Option<u64>) -> Self {
        Self {
            vitals: Vitals { max_download, ..Vitals::default() },
            bytes: (0, 0),
            at: Instant::now(),
            is_known: false,
        }
    }

    /// The tracker has not heard the last vitals.
    pub fn forget(&mut self) {
        self.is_known = false;
    }
}

impl Daemon {
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    pub(super) fn status(&self) -> Status {
        let transfers = self.transfers.iter().map(|(&broadcast, running)| {
            let content = &running.handle.content;
            let size = {
                let manifest = content.manifest();
                manifest.seal().map(|seal| seal.size).or(manifest.spec().plan.size)
            };
            let fetches = self.fetches.get(&broadcast).map(|fetch| fetch.hold.dest.clone());
            TransferStatus {
                broadcast,
                fetches,
                size,
                summary: content.summary(0.0),
                leechers: content.leechers.load(Relaxed),
            }
        });
        Status {
            profile: self.profile.clone(),
            address: self.endpoint.address(),
            lost: self.contact.lost.as_ref().map(|(_, why)| why.clone()),
            vitals: self.pulse.vitals,
            transfers: transfers.collect(),
        }
    }

    pub(super) async fn examine(&mut self, ticket: u64, partners: Vec<strew_protocol::checkup::Partner>) {
        let (endpoint, disk) = (self.endpoint.clone(), self.with_store(|store| store.disk_bytes()).await);
        self.chores.spawn(async move {
            super::Chore::Examined { ticket, checkup: endpoint.examine(partners, disk).await }
        });
    }

    pub(super) async fn report_vitals(&mut self) {
        let (Pulse { vitals, bytes: before, at, is_known }, bytes) =
            (&self.pulse, self.monitor.meters.bytes());
        let is_idle =
            self.transfers.is_empty() && bytes == *before && vitals.upload_rate + vitals.download_rate == 0;
        let elapsed = at.elapsed();
        if self.mode.is_temporary()
            || *is_known && elapsed < if is_idle { IDLE_INTERVAL } else { BUSY_INTERVAL }
        {
            return;
        }
        // An idle spell says nothing about the rate of what has only just begun.
        let rate = |bytes: u64| (bytes as f64 / elapsed.as_secs_f64().clamp(0.5, 2.5)) as u64;
        let usage = self.monitor.usage().await;
        let vitals = Vitals {
            upload_rate: rate(bytes.0 - before.0),
            download_rate: rate(bytes.1 - before.1),
            stored_blocks: usage.blocks,
            stored_bytes: usage.dest_bytes.saturating_add(usage.cache_bytes),
            free_bytes: usage.free_bytes,
            ..*vitals
        };
        self.pulse = Pulse { vitals, bytes, at: Instant::now(), is_known: true };
        self.tracker.send(&Report::Vitals(vitals));
    }
}
