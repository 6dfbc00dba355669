//! Mending without help: a node that has failed or lost a version tries again, and one that has sent
//! bad data checks itself.

use strew_protocol::{
    Seconds,
    control::Order,
    spec::{BroadcastId, NodeId},
};

use super::Tracker;

const RETRY_DELAY_MIN: Seconds = 5.0;
const RETRY_DELAY_MAX: Seconds = 600.0;
/// A check reads the whole content, and the complaint may be false.
const CHECK_INTERVAL: Seconds = 60.0;

impl Tracker {
    /// Failures in a row wait ever longer.
    pub(super) fn plan_retry(&mut self, id: NodeId, has_failed: bool, now: Seconds) {
        let Some(node) = self.nodes.get_mut(id) else { return };
        let mut at = now;
        if has_failed {
            node.retry_delay = (2.0 * node.retry_delay).clamp(RETRY_DELAY_MIN, RETRY_DELAY_MAX);
            at += node.retry_delay;
        }
        node.retry_at = node.retry_at.min(at);
    }

    pub(super) fn retry_due(&mut self, now: Seconds) {
        let due = self.nodes.named().filter(|(_, node)| node.session.is_some() && node.retry_at <= now);
        for id in due.map(|(id, _)| id).collect::<Vec<_>>() {
            let Some(node) = self.nodes.get(id) else { continue };
            let missing = self.versions.dests().filter_map(|dest| self.versions.missing(dest, node)?.hold());
            let (mut ready, mut is_put_off) = (Vec::new(), false);
            for hold in missing {
                let broadcast = self.broadcasts.get(&hold.spec.broadcast);
                let member = broadcast.and_then(|broadcast| broadcast.members.get(&id));
                if member.is_some_and(|member| member.delivers && !member.target.state.is_settled()) {
                    continue;
                }
                // A send that has been told how the node fared is not told otherwise.
                match broadcast.is_some_and(|broadcast| broadcast.is_target(id)) {
                    true => is_put_off = true,
                    false => ready.push(hold),
                }
            }
            if let Some(node) = self.nodes.get_mut(id).filter(|_| !is_put_off) {
                node.retry_at = Seconds::INFINITY;
                node.retry_delay = if ready.is_empty() { 0.0 } else { node.retry_delay };
            }
            ready.into_iter().for_each(|hold| self.enlist(hold, id, true, now));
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
