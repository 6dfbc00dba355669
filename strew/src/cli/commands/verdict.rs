//! The verdict on what limited a send.

use strew_peer::origin::State;
use strew_protocol::{
    control::{Limit, Target, TargetState},
    name,
    spec::{Plan, Strategy},
};

/// Nodes that took this part of the last one's time count as the slowest too.
const NEARLY_LAST: f64 = 0.9;

/// What held up the last node. The sender knows of its own input and rate limit, and the tracker of all else.
pub fn verdict(state: &State, plan: &Plan, last: &Target) -> String {
    let slowest = Slowest::new(state, last);
    let is_rate_limited =
        plan.max_rate.is_some_and(|rate| state.sent_bytes as f64 > 0.8 * rate as f64 * last.seconds);
    let has_sent_copies = state.sent_bytes as f64 > 1.8 * state.read_bytes as f64;
    if last.seconds < 0.5 && state.read_bytes < 4 << 20 {
        "round trips and syncing; the content is too small to fill a link".into()
    } else if is_rate_limited {
        "--max-rate".into()
    } else if let Some(names) = slowest.held_by(Limit::MaxDownload) {
        format!("--max-download on {names}")
    } else if let Some(names) = slowest.held_by(Limit::Downlink) {
        format!("the link or CPU of {names}; the sources had more to give")
    } else if last.summary.reused_bytes / 4 > last.summary.fetched_bytes {
        "reading the input, and copying what the nodes already held".into()
    } else if let Some(names) = slowest.held_by(Limit::Disk) {
        format!("writing to disk on {names}")
    } else if state.reading_seconds > 0.8 * last.seconds {
        "reading and hashing the input".into()
    } else if let Some(names) = slowest.held_by(Limit::LateStart) {
        format!("the late start of {names}")
    } else if has_sent_copies && plan.strategy != Strategy::Swarm {
        "the links, which carried several copies from one node; try --strategy swarm".into()
    } else {
        slowest.shared_limit().into()
    }
}

struct Slowest<'a> {
    state: &'a State,
    /// Their positions among the targets, the last one's first.
    positions: Vec<usize>,
}

impl<'a> Slowest<'a> {
    fn new(state: &'a State, last: &Target) -> Self {
        let target = |position: usize| &state.targets[position].1;
        let is_slowest = |&position: &usize| {
            target(position).state == TargetState::Delivered
                && target(position).seconds >= NEARLY_LAST * last.seconds
        };
        let mut positions: Vec<usize> = (0..state.targets.len()).filter(is_slowest).collect();
        positions.sort_by(|&a, &b| target(b).seconds.total_cmp(&target(a).seconds));
        Self { state, positions }
    }

    /// The names of those that have this limit, if any has.
    fn held_by(&self, limit: Limit) -> Option<String> {
        let held = self.positions.iter().filter(|position| self.state.limits.get(position) == Some(&limit));
        Some(name::fold(held.map(|&position| &self.state.targets[position].0)))
            .filter(|names| !names.is_empty())
    }

    fn shared_limit(&self) -> &'static str {
        match self.positions.iter().find_map(|position| self.state.limits.get(position)) {
            Some(Limit::Origin) => "the sender's link or CPU; the nodes kept pace with it",
            Some(Limit::FirstHop) => {
                "the first hop: a link or a CPU of the sender, or of a node that it feeds"
            }
            Some(Limit::ZoneLinks) => "the links between zones or racks",
            Some(_) => "the links or CPUs of the nodes",
            None => {
                "not measured; the send was too short, or the tracker or the nodes are of an older version"
            }
        }
    }
}
