//! Asks the members what they measure, and has the links follow the picture that their answers give.

use std::collections::BTreeSet;

use strew_protocol::{
    Seconds,
    control::{Limit, Measurement, Order, TargetState},
    spec::NodeId,
};

use super::{Broadcast, Member};
use crate::{
    membership::{Membership, Node},
    outbox::Outbox,
};

/// A node is held back by its `--max-download` if all of its transfers together use this part of it.
/// The reports of other transfers may be a second old, so more is asked only if the origin looks like the limit.
const MAX_DOWNLOAD_USED: f64 = 0.7;
const MAX_DOWNLOAD_FULL: f64 = 0.93;
/// It is held back by its disk if that is busy for this part of the time.
const DISK_BUSY: f64 = 0.6;
/// It is late if it has missed this part of the broadcast.
const LATE: f64 = 0.15;

impl Broadcast {
    pub fn handle_measurement(&mut self, id: NodeId, measurement: &Measurement, now: Seconds) {
        self.picture.record(id, measurement);
        self.polls.handle_answer(id, now);
    }

    /// Ends the round that is open, or starts the next.
    pub(super) fn poll(&mut self, nodes: &mut Membership, now: Seconds, out: &mut Outbox) {
        match self.polls.end_round() {
            Some(silent) => self.conclude(&silent, nodes, now),
            None => self.ask(nodes, now, out),
        }
    }

    fn ask(&mut self, nodes: &Membership, now: Seconds, out: &mut Outbox) {
        let broadcast = self.hold.spec.broadcast;
        let mut asked = BTreeSet::new();
        for (&id, member) in &self.members {
            if let Some(node) = nodes.get(id).filter(|node| node.measures && !node.holds(broadcast))
                && member.target.state == TargetState::Fetching
            {
                out.send(node.session, Order::Measure { broadcast });
                asked.insert(id);
            }
        }
        self.polls.start_round(
            asked,
            self.graph.size(),
            self.picture.most_blocks(),
            self.graph.has_zones(),
            now,
        );
    }

    fn conclude(&mut self, silent: &BTreeSet<NodeId>, nodes: &mut Membership, now: Seconds) {
        // The other strategies keep their links, and give a node too few to tell what is slow.
        if !self.picture.update(silent, |node| self.graph.zone_of(node)) || !self.graph.is_swarm() {
            return;
        }
        if self.picture.is_first_copy() {
            for &id in self.members.keys() {
                if let Some((node, reading)) = nodes.get_mut(id).zip(self.picture.reading(id)) {
                    node.speeds = reading.speeds;
                }
            }
        }
        let probes = self.find_racks(nodes);
        self.graph.review(&self.picture, &probes);
        self.settle.ask(now);
    }

    /// What has held the member back so far, going by the picture and by what the node says of itself.
    pub(super) fn limit(&self, id: NodeId, member: &Member, node: &Node, now: Seconds) -> Option<Limit> {
        let seconds = now - member.trace.joined_at?;
        let fetched_bytes = node.fetched_bytes.saturating_sub(member.fetched_before) as f64;
        let max_download = node.vitals.and_then(|vitals| vitals.max_download);
        let measured = self.picture.limit(id);
        let used = if measured == Some(Limit::Origin) { MAX_DOWNLOAD_FULL } else { MAX_DOWNLOAD_USED };
        if max_download.is_some_and(|rate| fetched_bytes > used * rate as f64 * seconds) {
            Some(Limit::MaxDownload)
        } else if member.target.summary.disk_ms as f64 / 1e3 > DISK_BUSY * seconds {
            Some(Limit::Disk)
        } else if measured != Some(Limit::Downlink) && seconds < (1.0 - LATE) * (now - self.started) {
            Some(Limit::LateStart)
        } else {
            measured
        }
    }
}
