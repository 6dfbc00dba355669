//! Mending without help: a node that has failed or lost a version tries again, and one that has sent
//! bad data checks itself.

use strew_protocol::{
    Seconds,
    control::Order,
    dest::Dest,
    spec::{BroadcastId, NodeId},
};

use super::Tracker;

const RETRY_DELAY_MIN: Seconds = 5.0;
const RETRY_DELAY_MAX: Seconds = 600.0;
/// A check reads the whole content, and the complaint may be false.
const CHECK_INTERVAL: Seconds = 60.0;

impl Tracker {
    /// Failures in a row wait ever longer.
    pub(super) fn plan_retry(&mut self, id: NodeId, dest: Dest, has_failed: bool, now: Seconds) {
        let Some(node) = self.nodes.get_mut(id) else { return };
        node.backlog.retries.insert(dest);
        let mut at = now;
        if has_failed {
            node.retry_delay = (2.0 * node.retry_delay).clamp(RETRY_DELAY_MIN, RETRY_DELAY_MAX);
            at += node.retry_delay;
        }
        node.retry_at = node.retry_at.min(at);
    }

    pub(super) fn retry_if_missing(&mut self, id: NodeId, dest: Dest, now: Seconds) {
        if self.missing_version(id, &dest).is_some() {
            self.plan_retry(id, dest, false, now);
        }
    }

    pub(super) fn retry_due(&mut self, now: Seconds) {
        let due = self.nodes.named().filter(|(_, node)| node.session.is_some() && node.retry_at <= now);
        for id in due.map(|(id, _)| id).collect::<Vec<_>>() {
            let node = self.nodes.get_mut(id).expect("it was found among the nodes");
            node.retry_at = Seconds::INFINITY;
            let mut is_missing_any = false;
            for dest in std::mem::take(&mut node.backlog.retries) {
                is_missing_any |=
                    self.catch_up_with_removal(id, &dest) || self.queue(id, &dest, now).is_some();
            }
            if let Some(node) = self.nodes.get_mut(id).filter(|_| !is_missing_any) {
                node.retry_delay = 0.0;
            }
            self.windows_to_fill.insert(id);
        }
    }

    pub(super) fn accuse(&mut self, source: NodeId, leecher: NodeId, id: BroadcastId, now: Seconds) {
        let (Some(broadcast), Some(leecher)) = (self.broadcasts.get(&id), self.nodes.get(leecher)) else {
            return;
        };
        let (dest, leecher) = (&broadcast.hold.dest, leecher.name().clone());
        let Some(node) = self.nodes.get_mut(source).filter(|node| node.accused_at + CHECK_INTERVAL <= now)
        else {
            return;
        };
        node.accused_at = now;
        let text = format!("{} sent bad data of {dest} to {leecher}, and now checks its copy", node.name());
        self.out.send(node.session, Order::Check { broadcast: id });
        self.out
            .send(broadcast.sender.as_ref().and_then(|sender| sender.session), Order::Warning(text.clone()));
        self.out.warn(text);
    }
}
