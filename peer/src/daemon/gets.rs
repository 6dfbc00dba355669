//! Requests from this node's programs. However many want one content, it is fetched once.

use std::time::Instant;

use strew_protocol::{
    control::{Found, Report, Summary, Wanted},
    session::PATIENCE,
    spec::BroadcastId,
};
use tokio::sync::watch;

use super::Daemon;
use crate::local::{About, Get, Held, Reply, Request};

pub struct Waiter {
    request: u64,
    /// Becomes a broadcast as soon as the tracker names one.
    what: Wanted,
    since: Instant,
    replies: watch::Sender<Reply>,
}

impl Daemon {
    pub(super) async fn start_get(&mut self, Request { get: Get { what, damaged }, replies }: Request) {
        let wanted = what.clone();
        let lent = self.with_store(move |store| {
            damaged
                .and_then(|broadcast| store.find(broadcast))
                .into_iter()
                .for_each(|found| store.withdraw(&found.name));
            store.lend(&wanted)
        });
        let what = match lent.await {
            Ok(held) => return self.pin(held, replies),
            Err(own) => own.map_or(what, Wanted::Broadcast),
        };
        self.requests_made += 1;
        let request = self.requests_made;
        self.tracker.send(&Report::Find { request, what: what.clone() });
        self.waiters.push(Waiter { request, what, since: Instant::now(), replies });
    }

    /// Asks again, which also finds out when the last holder has gone.
    pub(super) fn review_gets(&mut self) {
        self.pins.retain(|(_, replies)| !replies.is_closed());
        self.waiters.retain(|waiter| {
            let is_flowing = matches!(waiter.what, Wanted::Broadcast(id) if self.transfers.contains_key(&id));
            let patience = if is_flowing { 8 * PATIENCE } else { PATIENCE };
            match &self.contact.lost {
                Some((since, why)) if waiter.since.max(*since).elapsed() > patience => {
                    waiter.replies.send_replace(Reply::Failed(why.clone()));
                    return false;
                }
                Some(_) => {}
                None => {
                    self.tracker.send(&Report::Find { request: waiter.request, what: waiter.what.clone() })
                }
            }
            !waiter.replies.is_closed()
        });
    }

    pub(super) async fn found(&mut self, request: u64, answer: Found) {
        let index = self.waiters.iter().position(|waiter| waiter.request == request);
        match (answer, index) {
            // The tracker now counts on us to fetch it, even if the program has left.
            (Found::Here(hold), index) => {
                let broadcast = hold.spec.broadcast;
                if let (Some(index), Some(version)) = (index, hold.version) {
                    let waiter = &mut self.waiters[index];
                    waiter.what = Wanted::Broadcast(broadcast);
                    if matches!(*waiter.replies.borrow(), Reply::Searching) {
                        let about = About {
                            broadcast,
                            dest: hold.dest.clone(),
                            version: Some(version.number),
                            seal: version.seal,
                        };
                        waiter.replies.send_replace(Reply::Progress { about, held_bytes: 0 });
                    }
                }
                self.hold(*hold, false).await;
            }
            (Found::Failed(why), Some(index)) => {
                drop(self.waiters.remove(index).replies.send_replace(Reply::Failed(why)))
            }
            _ => {}
        }
    }

    pub(super) fn show_progress(&self, broadcast: BroadcastId, summary: Summary) {
        for waiter in self.waiters.iter().filter(|waiter| waiter.what == Wanted::Broadcast(broadcast)) {
            waiter.replies.send_modify(|reply| {
                if let Reply::Progress { held_bytes, .. } = reply {
                    *held_bytes = summary.held_bytes;
                }
            });
        }
    }

    pub(super) async fn answer_gets(&mut self, broadcast: BroadcastId) {
        let what = Wanted::Broadcast(broadcast);
        if self.waiters.iter().any(|waiter| waiter.what == what)
            && let Ok(held) = self.with_store(move |store| store.lend(&what)).await
        {
            self.take_waiters(broadcast)
                .into_iter()
                .for_each(|waiter| self.pin(held.clone(), waiter.replies));
        }
    }

    pub(super) fn fail_gets(&mut self, broadcast: BroadcastId, why: &str) {
        self.take_waiters(broadcast)
            .into_iter()
            .for_each(|waiter| drop(waiter.replies.send_replace(Reply::Failed(why.into()))));
    }

    fn pin(&mut self, held: Held, replies: watch::Sender<Reply>) {
        let broadcast = held.about.broadcast;
        replies.send_replace(Reply::Done(held));
        self.pins.push((broadcast, replies));
    }

    fn take_waiters(&mut self, broadcast: BroadcastId) -> Vec<Waiter> {
        self.waiters.extract_if(.., |waiter| waiter.what == Wanted::Broadcast(broadcast)).collect()
    }
}
