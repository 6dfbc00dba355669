//! One content's way through the daemon: ordered, fetched, stored and delivered.

use strew_protocol::{
    Invalid,
    control::{Complaint, Hold, Report, Summary, Wanted},
    dest::Dest,
    manifest::Manifest,
    spec::BroadcastId,
};
use tracing::{info, warn};

use super::{Daemon, Fetch, Running};
use crate::{
    content::Content,
    driver::{Handle, Notice},
};

impl Daemon {
    /// Takes the next step for this content, whichever that is. An order may come many times.
    pub(super) async fn hold(&mut self, hold: Hold, delivers: bool) {
        let broadcast = hold.spec.broadcast;
        if let Some(fetch) = self.transfers.get_mut(&broadcast).and_then(|running| running.fetch.as_mut()) {
            *fetch = Fetch { hold, delivers: delivers || fetch.delivers };
            return;
        }
        let is_stored =
            self.with_store(move |store| store.find(&Wanted::Broadcast(broadcast)).is_some()).await;
        let result = match is_stored {
            true if delivers => self.deliver(hold).await,
            true => Ok(()),
            false => self.fetch(hold, delivers).await,
        };
        match result {
            Ok(()) => self.answer_gets(broadcast).await,
            Err(error) => self.fail(broadcast, error).await,
        }
    }

    async fn fetch(&mut self, hold: Hold, delivers: bool) -> Result<(), Invalid> {
        let (broadcast, order) = (hold.spec.broadcast, hold.clone());
        let file = self.with_store(move |store| store.begin(&order, delivers)).await?;
        info!("fetching {} in broadcast {broadcast}", hold.dest);
        let handle =
            Handle::spawn(self.host.clone(), Content::new(Manifest::new(hold.spec.clone()), Some(file)));
        for (since, incoming) in std::mem::take(&mut self.early_links) {
            match incoming.open.broadcast == broadcast {
                true => handle.accept(incoming).await,
                false => self.early_links.push_back((since, incoming)),
            }
        }
        self.transfers.insert(broadcast, Running { handle, fetch: Some(Fetch { hold, delivers }) });
        Ok(())
    }

    async fn deliver(&mut self, hold: Hold) -> Result<(), Invalid> {
        let (Some(version), broadcast, order) = (hold.version, hold.spec.broadcast, hold.clone()) else {
            return Ok(());
        };
        if !self.with_store(move |store| store.deliver(&order, version)).await? {
            // Joining again tells the tracker what we hold, and it orders the rest.
            warn!("the kept copy of {} has changed, and will be fetched again", hold.dest);
            self.tracker.restart();
            return Ok(());
        }
        info!("delivered version {} of {}, id {}", version.number, hold.dest, version.seal.id.short());
        self.tracker.send(&Report::Delivered { broadcast });
        self.prune(hold.dest).await;
        Ok(())
    }

    /// A version that is still being served goes when its transfer ends.
    async fn prune(&mut self, dest: Dest) {
        let in_use: Vec<_> = self.transfers.keys().copied().collect();
        self.with_store(move |store| store.prune(&dest, &in_use)).await;
    }

    pub(super) async fn notice(&mut self, broadcast: BroadcastId, notice: Notice) {
        let Some(running) = self.transfers.get(&broadcast) else { return };
        match notice {
            Notice::Complain(complaint) => {
                if let Complaint::Corrupt(source) = complaint {
                    warn!("node {:016x} sent bad data in broadcast {broadcast}", source.0);
                }
                self.tracker.send(&Report::Complain { broadcast, complaint });
            }
            Notice::Progress(summary) => {
                self.show_progress(broadcast, summary);
                self.tracker.send(&Report::Progress { broadcast, summary });
            }
            Notice::Complete(summary) => {
                if let Err(error) = self.store_whole(broadcast, summary).await {
                    self.fail(broadcast, error).await;
                }
            }
            Notice::Failed(error) => {
                let error = self.with_store(|store| store.failed(error)).await;
                self.fail(broadcast, error).await;
            }
            Notice::Damaged => {
                self.with_store(move |store| store.withdraw(broadcast)).await;
                self.fail(
                    broadcast,
                    Invalid(
                        "its copy no longer matches the id: it was edited, or the disk is failing".into(),
                    ),
                )
                .await;
            }
            Notice::Idle if running.fetch.is_none() => {
                self.transfers.remove(&broadcast);
                if let Some(held) =
                    self.with_store(move |store| store.find(&Wanted::Broadcast(broadcast))).await
                {
                    self.prune(held.about.dest).await;
                }
            }
            Notice::Idle => {}
        }
    }

    async fn store_whole(&mut self, broadcast: BroadcastId, summary: Summary) -> Result<(), Invalid> {
        let Some(Running { handle, fetch }) = self.transfers.get_mut(&broadcast) else { return Ok(()) };
        let (content, seal) = (handle.content.clone(), handle.content.manifest().seal());
        let (Some(Fetch { hold, delivers }), Some(seal)) = (fetch.take(), seal) else { return Ok(()) };
        let order = hold.clone();
        self.with_store(move |store| {
            let pages = content.manifest().pages().to_vec();
            store.finish(&order, seal, &pages)
        })
        .await?;
        self.tracker.send(&Report::Stored { broadcast, summary });
        self.answer_gets(broadcast).await;
        if delivers { self.deliver(hold).await } else { Ok(()) }
    }

    async fn fail(&mut self, broadcast: BroadcastId, Invalid(why): Invalid) {
        warn!("broadcast {broadcast}: {why}");
        self.fail_gets(broadcast, &why);
        self.tracker.send(&Report::Dropped { broadcast, error: Some(why) });
        self.abandon(broadcast).await;
    }

    pub(super) async fn abandon(&mut self, broadcast: BroadcastId) {
        self.transfers.remove(&broadcast);
        self.with_store(move |store| store.abandon(broadcast)).await;
    }
}
