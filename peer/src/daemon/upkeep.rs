//! What the daemon does unasked: it reads its copies again, clears abandoned parts, and remembers
//! revoked keys.

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use strew_protocol::{Invalid, data_folder, frame, keys::KeyId, spec::BroadcastId};
use strew_transport::endpoint::Endpoint;
use tracing::{info, warn};

use super::{Daemon, chores::Chore};
use crate::{
    blocking,
    kept::{CopyError, Kept},
};

#[derive(Debug, Clone, Copy)]
pub struct Upkeep {
    /// How long an abandoned part waits for a send that resumes it.
    pub keep_parts: Duration,
    /// How often each copy is read again. Zero means never.
    pub scrub_every: Duration,
}

impl Default for Upkeep {
    fn default() -> Self {
        Self { keep_parts: Duration::from_secs(3600), scrub_every: Duration::from_secs(86_400) }
    }
}

pub struct Scrubs {
    upkeep: Upkeep,
    due_at: Instant,
    /// The copies that are being read.
    running: BTreeSet<String>,
}

impl Scrubs {
    pub fn new(upkeep: Upkeep) -> Self {
        Self { upkeep, due_at: Instant::now(), running: BTreeSet::new() }
    }
}

impl Daemon {
    pub(super) async fn keep_up(&mut self) {
        const INTERVAL_MAX: Duration = Duration::from_secs(10);
        let Scrubs { upkeep: Upkeep { keep_parts, scrub_every }, due_at, .. } = self.scrubs;
        // A part from before a restart must get its chance, and that takes the tracker.
        if Instant::now() < due_at || !self.contact.has_ever_joined {
            return;
        }
        let scrubs = !scrub_every.is_zero() && self.scrubs.running.is_empty();
        let shortest = if scrub_every.is_zero() { keep_parts } else { keep_parts.min(scrub_every) };
        self.scrubs.due_at = Instant::now() + INTERVAL_MAX.min(shortest / 4);
        let due = self.with_store(move |store| {
            store.clear_abandoned(keep_parts);
            scrubs.then(|| store.due_for_check(scrub_every)).flatten()
        });
        if let Some((name, path)) = due.await {
            self.scrub(name, path);
        }
    }

    /// The fault may be in memory, or on the disk.
    pub(super) async fn suspect(&mut self, broadcast: BroadcastId) {
        warn!("another node has had bad data from this one; checking broadcast {broadcast}");
        self.transfers.get(&broadcast).into_iter().for_each(|running| running.handle.content.forget_recent());
        self.fetches.entry(broadcast).and_modify(|fetch| fetch.is_suspect = true);
        if let Some(found) = self.with_store(move |store| store.find(broadcast)).await {
            self.scrub(found.name, found.path);
        }
    }

    fn scrub(&mut self, name: String, path: PathBuf) {
        if self.scrubs.running.insert(name.clone()) {
            self.start_chore(move || Chore::Scrubbed {
                name,
                result: Kept::open(&path).and_then(|kept| kept.check_with(1)),
            });
        }
    }

    pub(super) async fn end_scrub(&mut self, name: String, result: Result<(), CopyError>) {
        self.scrubs.running.remove(&name);
        self.scrubs.due_at = Instant::now();
        self.with_store(move |store| {
            match (store.dest_of(&name), result) {
                (Some(dest), Err(CopyError::Damaged(why))) => {
                    warn!("in a copy of {dest}, {why}; it is withdrawn, and fetched again if it is needed");
                    store.withdraw(&name);
                }
                (Some(dest), Err(error)) => warn!("cannot check a copy of {dest}: {error}"),
                (Some(dest), Ok(())) => info!("a copy of {dest} is intact"),
                (None, _) => {}
            }
            store.note_checked(&name);
        })
        .await;
        self.keep_up().await;
    }
}

/// Loads the keys that were revoked, and returns the task that saves new ones. So a stolen key stays
/// useless against a peer that starts while the tracker is down.
pub fn remember_revoked(
    endpoint: &Endpoint,
    data_dir: &Path,
) -> Result<impl Future<Output = ()> + use<>, Invalid> {
    let path = data_dir.join("peer.revoked");
    let known: Result<Vec<KeyId>, _> = match std::fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        read => read.and_then(|bytes| frame::decode(&bytes).map_err(io::Error::other)),
    };
    endpoint.revoke(known.map_err(|error| Invalid(format!("cannot read {}: {error}", path.display())))?);
    let mut revoked = endpoint.revoked();
    Ok(async move {
        while revoked.changed().await.is_ok() {
            let (path, bytes) = (path.clone(), frame::encode(&*revoked.borrow_and_update()));
            if let Err(error) = blocking(move || data_folder::replace_file(&path, &bytes)).await {
                warn!("cannot save the revoked keys: {error}");
            }
        }
    })
}
