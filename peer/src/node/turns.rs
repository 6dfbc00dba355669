//! When the budget is used up, transfers take turns, so that none waits for ever behind one that is stuck or long.

use strew_protocol::{Seconds, spec::BroadcastId};

use super::{
    Node,
    admission::Priority,
    entry::{Fetch, Stage},
    parts::Remains,
};

/// A copy is served for at least this long before it makes way for another.
const SERVING_TURN: Seconds = 5.0;
/// A fetch that has gained nothing for this long is stuck.
const STUCK_AFTER: Seconds = 10.0;
/// A fetch from the node's own cache has no sources to fall back on, so it starts over after this long.
const LOCAL_STUCK_AFTER: Seconds = 60.0;

impl Node {
    pub(super) fn take_turns(&mut self) {
        if self.admission.has_waiting(Priority::Serving)
            && let Some(broadcast) = self.longest_served()
        {
            // Its leechers dial again, and so it goes to the back.
            self.stop_transfer(broadcast);
        }
        let granted = Vec::from_iter(self.admission.granted());
        for (id, priority) in granted {
            let fetch = self.entries[&id.broadcast].fetch();
            let Some(fetch) = fetch.filter(|fetch| fetch.id == id && fetch.stage == Stage::Receiving) else {
                continue;
            };
            let silence = self.now - fetch.progressed_at;
            // A send may be waiting for its input, which cannot be read twice.
            let is_in_the_way = priority != Priority::Waited && self.admission.has_waiting(priority);
            let timeout = match self.is_local_copy(id.broadcast) {
                true => LOCAL_STUCK_AFTER,
                false if is_in_the_way => STUCK_AFTER,
                false => continue,
            };
            if silence > timeout {
                self.requeue(id.broadcast);
            }
        }
    }

    fn longest_served(&self) -> Option<BroadcastId> {
        let serving = self.admission.granted().filter(|&(_, priority)| priority == Priority::Serving);
        serving.map(|(id, _)| id.broadcast).find(|broadcast| {
            let transfer = self.entries[broadcast].transfer.as_ref();
            transfer.is_some_and(|transfer| transfer.is_running && self.now - transfer.since > SERVING_TURN)
        })
    }

    /// The fetch resumes when it has its next turn.
    fn requeue(&mut self, broadcast: BroadcastId) {
        let entry = &self.entries[&broadcast];
        let order = entry.order.clone().expect("a fetch has an order");
        let sources = entry.sources.clone();
        let dest = entry.dest.clone();
        self.abandon(broadcast, Remains::Everything);
        self.add_order(order);
        self.entry(broadcast, &dest).sources = sources;
    }

    /// The fetches that wait behind others which are getting somewhere. That is no stall.
    pub(super) fn fetches_in_line(&self) -> Vec<BroadcastId> {
        let is_moving = |fetch: &Fetch| fetch.is_whole() || self.now - fetch.progressed_at < STUCK_AFTER;
        if !self.running_fetches().any(is_moving) {
            return Vec::new();
        }
        self.admission.waiting_fetches().map(|id| id.broadcast).collect()
    }
}
