//! Hands each link that another node opens to its transfer, which starts if the content is in the store.

use std::time::{Duration, Instant};

use strew_protocol::spec::BroadcastId;
use tracing::warn;

use super::{Daemon, Running, chores::Chore};
use crate::{
    connections::Incoming,
    content::Content,
    driver::Handle,
    kept::{CopyError, Kept},
    store::Found,
};

/// A leecher may hear of a broadcast before we do. Its link waits this long, among this many.
const EARLY_LINK_PATIENCE: Duration = Duration::from_secs(3);
const EARLY_LINKS_MAX: usize = 4096;

impl Daemon {
    pub(super) async fn route(&mut self, incoming: Incoming) {
        let broadcast = incoming.open.broadcast;
        if let Some(running) = self.transfers.get(&broadcast) {
            return running.handle.accept(incoming).await;
        }
        if self.early_links.len() >= EARLY_LINKS_MAX {
            self.early_links.pop_front();
        }
        self.early_links.push_back((Instant::now(), incoming));
        if !self.opening.contains(&broadcast)
            && let Some(Found { name, path, .. }) = self.with_store(move |store| store.find(broadcast)).await
        {
            self.opening.insert(broadcast);
            self.start_chore(move || Chore::Opened {
                broadcast,
                name,
                result: Kept::open(&path).map(Box::new),
            });
        }
    }

    pub(super) async fn end_opening(
        &mut self,
        broadcast: BroadcastId,
        name: String,
        result: Result<Box<Kept>, CopyError>,
    ) {
        self.opening.remove(&broadcast);
        let found = self.with_store(move |store| store.find(broadcast)).await;
        match result.map(|kept| *kept) {
            _ if found.is_none_or(|found| found.name != name) || self.transfers.contains_key(&broadcast) => {}
            Ok(Kept { manifest, body, .. }) => {
                let handle =
                    Handle::spawn(self.host.clone(), Content::new(manifest, Some(body.into())), Vec::new());
                self.start_serving(broadcast, Running { handle, name }).await;
            }
            Err(CopyError::Damaged(_)) => self.with_store(move |store| store.withdraw(&name)).await,
            Err(error) => warn!("cannot serve broadcast {broadcast}: {error}"),
        }
    }

    pub(super) async fn start_serving(&mut self, broadcast: BroadcastId, running: Running) {
        for (since, incoming) in std::mem::take(&mut self.early_links) {
            match incoming.open.broadcast == broadcast {
                true => running.handle.accept(incoming).await,
                false => self.early_links.push_back((since, incoming)),
            }
        }
        self.transfers.insert(broadcast, running);
    }

    pub(super) fn review_links(&mut self) {
        self.early_links.retain(|(since, _)| since.elapsed() < EARLY_LINK_PATIENCE);
    }
}
