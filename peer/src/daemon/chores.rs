//! Disk work that may take minutes, and so runs beside the daemon: syncing, checking and removing.

use std::path::PathBuf;

use std::time::Instant;
use strew_protocol::{
    Invalid,
    checkup::Checkup,
    control::{Hold, Report, Summary, Work},
    dest::Dest,
    manifest::Seal,
    spec::BroadcastId,
};
use tokio::sync::{oneshot, watch};
use tracing::{info, warn};

use super::{Daemon, Fetch};
use crate::{
    blocking,
    kept::{CopyError, Kept, write_manifest},
    local::Reply,
    store::{Found, Place, delete},
};

/// A chore that is over.
pub enum Chore {
    Synced {
        broadcast: BroadcastId,
        path: PathBuf,
        summary: Summary,
        result: Result<(), CopyError>,
    },
    /// A kept copy has been checked, or one in the cache has been copied to the part `copy`.
    Checked {
        broadcast: BroadcastId,
        name: String,
        copy: Option<String>,
        result: Result<(), CopyError>,
    },
    Verified {
        errand: u64,
        name: Option<String>,
        repairs: bool,
        was_wanted: bool,
        result: Result<(), CopyError>,
    },
    Removed(Dest, Result<bool, String>),
    Published {
        hold: Box<Hold>,
        result: Result<Seal, CopyError>,
        replies: watch::Sender<Reply>,
    },
    Examined {
        ticket: u64,
        checkup: Checkup,
    },
    /// A copy's manifest has been read, for the links that wait.
    Opened {
        broadcast: BroadcastId,
        name: String,
        result: Result<Box<Kept>, CopyError>,
    },
    Scrubbed {
        name: String,
        result: Result<(), CopyError>,
    },
}

impl Daemon {
    /// There is at most one for each content and each errand.
    pub(super) fn start_chore(&mut self, work: impl FnOnce() -> Chore + Send + 'static) {
        self.chores.spawn(blocking(work));
    }

    /// For a chore that a command waits for.
    pub(super) fn start_work(&mut self, work: Work, chore: impl FnOnce() -> Chore + Send + 'static) {
        let running = self.work.begin(work);
        self.start_chore(move || {
            let _running = running;
            chore()
        });
    }

    /// Someone may have edited the copy since it arrived.
    pub(super) async fn check_for_delivery(
        &mut self,
        Found { name, path, place, .. }: Found,
        hold: Hold,
    ) -> Result<(), Invalid> {
        let (broadcast, order, in_use) = (hold.spec.broadcast, hold.clone(), self.in_use());
        let begin = move |store: &mut crate::store::Store| {
            let part =
                (place == Place::Cache).then(|| store.begin(&order, Place::Dest, &in_use)).transpose()?;
            Ok(part.zip(store.part_path(broadcast)))
        };
        let part = self.with_store(begin).await?;
        self.fetches.insert(
            broadcast,
            Fetch {
                hold,
                delivers: true,
                place: Place::Dest,
                checks: Some(name.clone()),
                is_suspect: false,
                started: Instant::now(),
            },
        );
        self.start_work(Work::Checking(broadcast), move || {
            let result = Kept::open(&path).and_then(|kept| match &part {
                Some(((_, content, _), path)) => {
                    content.body.iter().try_for_each(|body| kept.copy_into(body))?;
                    Ok(write_manifest(path, kept.manifest.spec(), |index| kept.manifest.page(index))?)
                }
                None => kept.check(),
            });
            Chore::Checked { broadcast, name, copy: part.map(|((name, ..), _)| name), result }
        });
        Ok(())
    }

    /// Without `repairs` it changes nothing.
    pub(super) async fn verify(&mut self, errand: u64, broadcast: BroadcastId, repairs: bool) {
        let (found, was_wanted) =
            self.with_store(move |store| (store.find(broadcast), store.was_wanted(broadcast))).await;
        let why = match &found {
            Some(found) if found.is_at_dest => None,
            _ if self.fetches.contains_key(&broadcast) => Some("the version is still on its way"),
            Some(_) if was_wanted => Some("the dest has been removed or replaced"),
            None if was_wanted => Some("the copy was found damaged earlier"),
            _ => Some("the version has not been delivered"),
        };
        self.start_work(Work::Checking(broadcast), move || {
            let (name, result) = match found.filter(|_| why.is_none()) {
                Some(Found { name, path, .. }) => {
                    (Some(name), Kept::open(&path).and_then(|kept| kept.check()))
                }
                None => (None, Err(CopyError::Damaged(why.unwrap_or_default().into()))),
            };
            Chore::Verified { errand, name, repairs, was_wanted, result }
        });
    }

    pub(super) async fn remove(&mut self, dest: Dest) {
        let is_doomed =
            |(_, fetch): &(&BroadcastId, &Fetch)| fetch.hold.dest == dest && fetch.hold.version.is_some();
        for broadcast in self.fetches.iter().filter(is_doomed).map(|(&id, _)| id).collect::<Vec<_>>() {
            self.fail_gets(broadcast, &format!("{dest} has been removed"));
            self.abandon(broadcast, false).await;
        }
        let (removed, (swept, wait)) = (dest.clone(), oneshot::channel());
        self.with_store(move |store| store.remove_dest(&removed, |result| drop(swept.send(result)))).await;
        let running = self.work.begin(Work::Removing(dest.clone()));
        self.chores.spawn(async {
            let _running = running;
            Chore::Removed(dest, wait.await.unwrap_or(Ok(false)))
        });
    }

    pub(super) async fn end_chore(&mut self, chore: Chore) {
        let (broadcast, result) = match chore {
            Chore::Synced { broadcast, path, summary, result } => {
                if self.with_store(move |store| store.part_path(broadcast)).await.as_ref() != Some(&path) {
                    // It has been abandoned, and the sweeper may have come before its manifest.
                    return drop(blocking(move || delete(&crate::kept::manifest_path(&path))).await);
                }
                match result {
                    Ok(()) => (broadcast, self.store_whole(broadcast, summary).await),
                    Err(error) => (broadcast, Err(self.explain(broadcast, error).await)),
                }
            }
            Chore::Checked { broadcast, name, copy, result } => {
                (broadcast, self.end_check(broadcast, name, copy, result).await)
            }
            Chore::Verified { errand, name, repairs, was_wanted, result } => {
                if let (Some(name), true, Err(CopyError::Damaged(_))) = (name, repairs, &result) {
                    self.with_store(move |store| store.withdraw(&name)).await;
                }
                let problem = result.err().map(|error| error.to_string());
                return self.tracker.send(&Report::Verified { errand, problem, was_wanted });
            }
            Chore::Opened { broadcast, name, result } => {
                return self.end_opening(broadcast, name, result).await;
            }
            Chore::Published { hold, result, replies } => {
                return self.end_publishing(*hold, result, replies).await;
            }
            Chore::Examined { ticket, checkup } => {
                return self.tracker.send(&Report::Examined { ticket, checkup });
            }
            Chore::Scrubbed { name, result } => return self.end_scrub(name, result).await,
            Chore::Removed(dest, result) => {
                result.iter().for_each(|_| info!("removed {dest}"));
                return self.tracker.send(&Report::Removed { dest, result });
            }
        };
        if let Err(error) = result {
            self.fail(broadcast, error).await;
        }
    }

    async fn end_check(
        &mut self,
        broadcast: BroadcastId,
        name: String,
        copy: Option<String>,
        result: Result<(), CopyError>,
    ) -> Result<(), Invalid> {
        // The check may have been abandoned, and another fetch begun.
        let is_awaited =
            self.fetches.get(&broadcast).is_some_and(|fetch| fetch.checks.as_ref() == Some(&name));
        let part = self.with_store(move |store| store.part_path(broadcast)).await;
        let is_awaited =
            is_awaited && copy.as_ref().is_none_or(|copy| part.is_some_and(|part| part.ends_with(copy)));
        let Some(Fetch { hold, .. }) = is_awaited.then(|| self.fetches.remove(&broadcast)).flatten() else {
            return Ok(());
        };
        match (result, copy, hold.version) {
            (Ok(()), Some(copy), Some(version)) => {
                let order = hold.clone();
                self.with_store(move |store| store.finish(&order, version.seal, false)).await?;
                self.deliver(copy, hold).await?;
            }
            (Ok(()), ..) => self.deliver(name, hold).await?,
            (Err(CopyError::Damaged(why)), ..) => {
                warn!("in the kept copy of {}, {why}; fetching what differs", hold.dest);
                self.with_store(move |store| (store.abandon(broadcast, false), store.withdraw(&name))).await;
                self.hold(hold, true).await;
            }
            (Err(error), ..) => return Err(self.explain(broadcast, error).await),
        }
        self.answer_gets(broadcast).await;
        Ok(())
    }

    pub(super) async fn explain(&mut self, broadcast: BroadcastId, error: CopyError) -> Invalid {
        match error {
            CopyError::Io(error) => self.with_store(move |store| store.failed(broadcast, &error)).await,
            CopyError::Damaged(why) => {
                Invalid(format!("{why} when read back; the disk is failing, or it ignores case in names"))
            }
        }
    }
}
