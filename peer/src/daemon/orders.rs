//! One content's way through the daemon: ordered, fetched, stored and delivered.

use std::{io, path::Path, sync::Arc};

use std::time::Instant;
use strew_protocol::{
    Invalid,
    control::{Complaint, Hold, Report, Summary, Work},
    dest::Dest,
    spec::BroadcastId,
};
use tracing::{info, warn};

use super::{Daemon, Fetch, Running, chores::Chore};
use crate::{
    content::Content,
    driver::{Handle, Notice},
    kept::{CopyError, Kept, write_manifest},
    local::Reply,
    store::Place,
};

impl Daemon {
    /// Takes the next step for this content, whichever that is. An order may come many times.
    pub(super) async fn hold(&mut self, hold: Hold, delivers: bool) {
        let broadcast = hold.spec.broadcast;
        if let Some(fetch) = self.fetches.get_mut(&broadcast) {
            if delivers || !fetch.delivers {
                (fetch.hold, fetch.delivers) = (hold, delivers);
            }
            return;
        }
        let order = hold.clone();
        let (found, is_applied, later) = self
            .with_store(move |store| {
                (store.find(broadcast), store.has_applied(&order), store.later_change(&order))
            })
            .await;
        let result = match found {
            None if delivers && let Some(by) = later => {
                self.tracker.send(&Report::Overtaken { broadcast, by });
                Ok(())
            }
            None => self.fetch(hold, delivers).await,
            // The tracker may have missed that it has arrived.
            Some(_) if delivers && hold.dest.is_hidden() => {
                self.tracker.send(&Report::Stored { broadcast, summary: Summary::default() });
                Ok(())
            }
            Some(_) if !delivers || hold.version.is_none() => Ok(()),
            Some(found) if is_applied || later.is_some() || found.is_fresh && found.place == Place::Dest => {
                self.deliver(found.name, hold).await
            }
            Some(found) => self.check_for_delivery(found, hold).await,
        };
        match result {
            Ok(()) => self.answer_gets(broadcast).await,
            Err(error) => self.fail(broadcast, error).await,
        }
    }

    async fn fetch(&mut self, hold: Hold, delivers: bool) -> Result<(), Invalid> {
        let (broadcast, order, in_use) = (hold.spec.broadcast, hold.clone(), self.in_use());
        let place = if delivers && !hold.dest.is_hidden() { Place::Dest } else { Place::Cache };
        let ((name, content, parts), wholes) = self
            .with_store(move |store| Ok((store.begin(&order, place, &in_use)?, store.donors(&order))))
            .await?;
        info!("fetching {} in broadcast {broadcast}", hold.dest);
        let handle = Handle::spawn(self.host.clone(), content, parts.into_iter().chain(wholes).collect());
        self.start_serving(broadcast, Running { handle, name }).await;
        self.fetches.insert(
            broadcast,
            Fetch { hold, delivers, place, checks: None, is_suspect: false, started: Instant::now() },
        );
        Ok(())
    }

    pub(super) async fn deliver(&mut self, name: String, hold: Hold) -> Result<(), Invalid> {
        let (Some(version), broadcast, order) = (hold.version, hold.spec.broadcast, hold.clone()) else {
            return Ok(());
        };
        let (was_applied, later) = self
            .with_store(move |store| {
                Ok::<_, Invalid>((store.has_applied(&order), store.deliver(&name, &order, version)?))
            })
            .await?;
        if let Some(by) = later {
            info!("version {} of {} stays in place, since it came later", by.number, hold.dest);
            // A tracker of wire version 1 takes `Overtaken` for a failure, so it is spared that where it can tell.
            let report = match self.contact.changed_dests.contains(&hold.dest) {
                true => Report::Delivered { broadcast, serial: version.serial },
                false => Report::Overtaken { broadcast, by },
            };
            self.prune(hold.dest).await;
            self.tracker.send(&report);
            return Ok(());
        }
        if !was_applied {
            self.contact.changed_dests.insert(hold.dest.clone());
        }
        info!("delivered version {} of {}, id {}", version.number, hold.dest, version.seal.id.short());
        self.watchers.iter().for_each(|replies| drop(replies.send_replace(Reply::Delivered)));
        self.prune(hold.dest).await;
        self.tracker.send(&Report::Delivered { broadcast, serial: version.serial });
        Ok(())
    }

    /// A version that is in use goes later.
    pub(super) async fn prune(&mut self, dest: Dest) {
        let (in_use, pruned) = (self.in_use(), dest.clone());
        if self.with_store(move |store| store.prune(&pruned, &in_use)).await {
            self.unpruned.insert(dest);
        }
    }

    pub(super) async fn notice(&mut self, broadcast: BroadcastId, notice: Notice) {
        let Some(running) = self.transfers.get(&broadcast) else { return };
        match notice {
            Notice::Complain(complaint) => {
                if let Complaint::Corrupt(_) = complaint {
                    warn!("a source sent bad data in broadcast {broadcast}; the tracker's log names it");
                }
                self.tracker.send(&Report::Complain { broadcast, complaint });
            }
            Notice::Measured(measurement) => self.tracker.send(&Report::Measured { broadcast, measurement }),
            Notice::Progress(summary, map) => {
                self.show_progress(broadcast, summary);
                self.tracker.send(&Report::Progress { broadcast, summary });
                self.tracker.send(&Report::Blocks { broadcast, map });
            }
            Notice::Complete(summary) => {
                self.show_progress(broadcast, summary);
                self.complete(broadcast, running.handle.content.clone(), summary).await
            }
            Notice::Failed(error) => {
                let error = self.with_store(move |store| store.failed(broadcast, &error)).await;
                self.fail(broadcast, error).await;
            }
            Notice::Refused(why) => {
                self.fail(broadcast, Invalid(format!("the manifest is refused: {why}"))).await
            }
            Notice::Damaged => {
                let name = running.name.clone();
                self.with_store(move |store| store.withdraw(&name)).await;
                let why = "its copy no longer matches the id: it was edited, or the disk is failing";
                self.fail(broadcast, Invalid(why.into())).await;
            }
            Notice::Idle if !self.fetches.contains_key(&broadcast) => drop(self.transfers.remove(&broadcast)),
            Notice::Idle => {}
        }
    }

    /// Serving goes on while the content is synced.
    async fn complete(&mut self, broadcast: BroadcastId, content: Arc<Content>, summary: Summary) {
        let Some(&Fetch { place, is_suspect, .. }) = self.fetches.get(&broadcast) else { return };
        let (path, folds_case) =
            self.with_store(move |store| (store.part_path(broadcast), store.folds_case(place))).await;
        let Some(path) = path else { return };
        self.start_work(Work::Syncing(broadcast), move || {
            let rereads = is_suspect || folds_case && content.manifest().spec().plan.is_tree();
            let result = make_durable(&content, &path, rereads);
            let summary = Summary { idle_ms: summary.idle_ms, ..content.summary(0.0) };
            Chore::Synced { broadcast, path, summary, result }
        });
    }

    pub(super) async fn store_whole(
        &mut self,
        broadcast: BroadcastId,
        summary: Summary,
    ) -> Result<(), Invalid> {
        let seal =
            self.transfers.get(&broadcast).and_then(|running| running.handle.content.manifest().seal());
        let (Some(Fetch { hold, delivers, started, .. }), Some(seal)) =
            (self.fetches.remove(&broadcast), seal)
        else {
            return Ok(());
        };
        let (order, is_own) = (hold.clone(), hold.dest.publisher() == Some(self.host.signer.public().node()));
        self.with_store(move |store| store.finish(&order, seal, is_own)).await?;
        self.host.connections.meters.fetch_seconds.observe(started.elapsed().as_secs_f64());
        self.tracker.send(&Report::Stored { broadcast, summary });
        if self.contact.lost.is_some() {
            self.contact.unreported.push(Report::Progress { broadcast, summary });
        }
        let delivers = delivers && !hold.dest.is_hidden();
        self.hold(hold, delivers).await;
        Ok(())
    }

    pub(super) async fn fail(&mut self, broadcast: BroadcastId, Invalid(why): Invalid) {
        warn!("broadcast {broadcast}: {why}");
        self.fail_gets(broadcast, &why);
        self.tracker.send(&Report::Dropped { broadcast, error: Some(why) });
        self.abandon(broadcast, false).await;
    }

    /// With `keeps`, a later send may resume from what has arrived.
    pub(super) async fn abandon(&mut self, broadcast: BroadcastId, keeps: bool) {
        self.transfers.remove(&broadcast);
        // A copy from the cache cannot be stopped.
        let is_copying = self.fetches.remove(&broadcast).is_some_and(|fetch| fetch.checks.is_some());
        self.with_store(move |store| store.abandon(broadcast, keeps && !is_copying)).await;
    }
}

pub(super) fn make_durable(content: &Content, path: &Path, rereads: bool) -> Result<(), CopyError> {
    let (spec, seal) = {
        let manifest = content.manifest();
        (manifest.spec().clone(), manifest.seal())
    };
    content.finish(seal.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?)?;
    write_manifest(path, &spec, |index| content.manifest().page(index))?;
    if rereads { Kept::open(path)?.check() } else { Ok(()) }
}
