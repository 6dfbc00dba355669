//! Requests from this node's programs. However many want one content, it is fetched once.

use std::time::Instant;

use strew_protocol::{
    control::{Found, Report, Summary, Wanted},
    manifest::Seal,
    spec::{BroadcastId, Spec},
};
use strew_transport::session::PATIENCE;
use tokio::sync::watch;

use super::Daemon;
use crate::local::{About, Ask, Get, Held, Reply, Request};

pub struct Waiter {
    request: u64,
    question: Question,
    since: Instant,
    /// The tracker has heard it, and will answer.
    is_asked: bool,
    replies: watch::Sender<Reply>,
}

#[derive(PartialEq)]
pub enum Question {
    /// Becomes a broadcast as soon as the tracker names one.
    Find(Wanted),
    Publish(Spec, Seal),
    Release {
        broadcast: BroadcastId,
        destroys: bool,
    },
}

impl Waiter {
    fn wants(&self, broadcast: BroadcastId) -> bool {
        self.question == Question::Find(Wanted::Broadcast(broadcast))
    }

    fn publishes(&self) -> Option<BroadcastId> {
        if let Question::Publish(spec, _) = &self.question { Some(spec.broadcast) } else { None }
    }

    fn report(&self) -> Report {
        let request = self.request;
        match &self.question {
            Question::Find(what) => Report::Find { request, what: what.clone() },
            Question::Publish(spec, seal) => Report::Publish { request, spec: spec.clone(), seal: *seal },
            &Question::Release { broadcast, destroys } => Report::Release { request, broadcast, destroys },
        }
    }
}

impl Daemon {
    pub(super) async fn answer(&mut self, Request { ask, replies, blocks }: Request) {
        match (ask, blocks) {
            (Ask::Get(get), _) => self.start_get(get, replies).await,
            (Ask::Publish { size }, Some(blocks)) => self.start_publishing(size, blocks, replies).await,
            (Ask::Publish { .. }, None) => {}
            (Ask::Release { broadcast, destroys }, _) => {
                self.wait(Question::Release { broadcast, destroys }, replies)
            }
            (Ask::Watch, _) => self.watchers.push(replies),
        }
    }

    async fn start_get(&mut self, Get { what, damaged }: Get, replies: watch::Sender<Reply>) {
        let wanted = what.clone();
        let lent = self.with_store(move |store| {
            damaged
                .and_then(|broadcast| store.find(broadcast))
                .into_iter()
                .for_each(|found| store.withdraw(&found.name));
            store.lend(&wanted)
        });
        match lent.await {
            Ok(held) => self.pin(held, replies),
            Err(own) => self.wait(Question::Find(own.map_or(what, Wanted::Broadcast)), replies),
        }
    }

    pub(super) fn wait(&mut self, question: Question, replies: watch::Sender<Reply>) {
        self.requests_made += 1;
        let waiter =
            Waiter { request: self.requests_made, question, since: Instant::now(), is_asked: true, replies };
        self.tracker.send(&waiter.report());
        self.waiters.push(waiter);
    }

    /// Whether the tracker has yet to hear of this value.
    pub(super) fn is_publishing(&self, broadcast: BroadcastId) -> bool {
        self.waiters.iter().any(|waiter| waiter.publishes() == Some(broadcast))
    }

    /// A `get` asks again each time, which also finds out when the last holder has gone.
    pub(super) async fn review_gets(&mut self, has_rejoined: bool) {
        self.pins.retain(|(_, replies)| !replies.is_closed());
        self.watchers.retain(|replies| !replies.is_closed());
        let ended = self.waiters.extract_if(.., |waiter| {
            let is_flowing = matches!(waiter.question, Question::Find(Wanted::Broadcast(id)) if self.transfers.contains_key(&id));
            let patience = if is_flowing { 8 * PATIENCE } else { PATIENCE };
            let is_asked = waiter.is_asked && !has_rejoined && !matches!(waiter.question, Question::Find(_));
            match &self.contact.lost {
                Some((since, why)) if waiter.since.max(*since).elapsed() > patience => {
                    waiter.replies.send_replace(Reply::Failed(why.clone()));
                    return true;
                }
                None if !is_asked => {
                    self.tracker.send(&waiter.report());
                    waiter.is_asked = true;
                }
                _ => {}
            }
            waiter.replies.is_closed()
        });
        // Nobody has a handle to these.
        for broadcast in Vec::from_iter(ended.filter_map(|waiter| waiter.publishes())) {
            self.abandon(broadcast, false).await;
        }
    }

    pub(super) async fn found(&mut self, request: u64, answer: Found) {
        let index = self.waiters.iter().position(|waiter| waiter.request == request);
        let reply = match answer {
            // The tracker now counts on us to fetch it, even if the program has left.
            Found::Here(hold) => {
                let broadcast = hold.spec.broadcast;
                if let (Some(index), Some(version)) = (index, hold.version) {
                    let waiter = &mut self.waiters[index];
                    waiter.question = Question::Find(Wanted::Broadcast(broadcast));
                    if matches!(*waiter.replies.borrow(), Reply::Searching) {
                        let about = About {
                            broadcast,
                            dest: hold.dest.clone(),
                            version: Some(version.number),
                            seal: version.seal,
                        };
                        waiter.replies.send_replace(Reply::Progress { about, held_bytes: 0 });
                    }
                } else if hold.dest.publisher() == Some(self.host.signer.public().node()) {
                    return;
                }
                return self.hold(*hold, false).await;
            }
            Found::NotYet => {
                if let Some(waiter) = index.map(|index| &mut self.waiters[index]) {
                    waiter.is_asked = false;
                    // Saying it again shows a `get` that the wait is not this node's fault. A program that
                    // releases a value takes any reply for the last, so it must get none yet.
                    if matches!(waiter.question, Question::Find(_)) {
                        waiter.replies.send_if_modified(|reply| matches!(reply, Reply::Searching));
                    }
                }
                return;
            }
            Found::Failed(why) => Reply::Failed(why),
            Found::Gone => Reply::Gone,
            Found::Released => Reply::Released,
        };
        let Some(waiter) = index.map(|index| self.waiters.remove(index)) else { return };
        if let Some(broadcast) = waiter.publishes() {
            self.abandon(broadcast, false).await;
        }
        waiter.replies.send_replace(reply);
    }

    pub(super) fn show_progress(&self, broadcast: BroadcastId, summary: Summary) {
        for waiter in self.waiters.iter().filter(|waiter| waiter.wants(broadcast)) {
            waiter.replies.send_modify(|reply| {
                if let Reply::Progress { held_bytes, .. } = reply {
                    *held_bytes = summary.held_bytes;
                }
            });
        }
    }

    pub(super) async fn answer_gets(&mut self, broadcast: BroadcastId) {
        let what = Wanted::Broadcast(broadcast);
        if self.waiters.iter().any(|waiter| waiter.wants(broadcast))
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
        self.waiters.extract_if(.., |waiter| waiter.wants(broadcast)).collect()
    }
}
