//! Why a node is behind the others, and what has cut a broadcast short.

use strew_protocol::control::{Activity, Limit, TargetState};
use strew_tracker::views::{Interruption, NodeView, Overview, Silence, is_delivered, is_ended_by_removal};

use crate::tabs::parts::{self, Silent};

/// A node is slow below this share of the median speed, once there has been time to tell.
const SLOW_SHARE: f64 = 0.75;
const SETTLING_SECONDS: f64 = 3.0;
const STALLED_SECONDS: f64 = 8.0;

/// In bytes per second, since the broadcast's start.
#[derive(Clone, Copy)]
pub struct Speeds {
    /// With what was reused.
    pub held: f64,
    pub fetched: f64,
}

impl Speeds {
    /// As of the node's last report, so that one which has just died does not seem to slow down.
    pub fn of(node: &NodeView, overview: &Overview) -> Self {
        let seconds = if node.target.state.is_settled() { node.target.seconds } else { node.reported_after };
        let speed = |bytes: u64| bytes as f64 / seconds.max(1e-3);
        Self { held: speed(held(node, overview)), fetched: speed(node.target.summary.fetched_bytes) }
    }

    pub fn median(nodes: &[NodeView], overview: &Overview) -> Self {
        let well =
            nodes.iter().filter(|node| is_fetching(node) || node.target.state == TargetState::Delivered);
        let all = Vec::from_iter(well.map(|node| Self::of(node, overview)));
        let median = |speed: fn(&Self) -> f64| {
            let mut speeds = Vec::from_iter(all.iter().map(speed));
            speeds.sort_by(f64::total_cmp);
            speeds.get(speeds.len() / 2).copied().unwrap_or(0.0)
        };
        Self { held: median(|speeds| speeds.held), fetched: median(|speeds| speeds.fetched) }
    }
}

pub fn is_fetching(node: &NodeView) -> bool {
    node.target.state == TargetState::Fetching && node.silence.is_none()
}

pub fn held(node: &NodeView, overview: &Overview) -> u64 {
    if is_delivered(&node.target) { overview.size } else { node.target.summary.held_bytes.min(overview.size) }
}

/// A node's silence is part of a broadcast only while the node is, or was, waited for.
pub fn silent(node: &NodeView, overview: &Overview) -> Option<Silent> {
    let is_missed =
        matches!(node.target.state, TargetState::Fetching | TargetState::Away | TargetState::Down);
    node.silence
        .filter(|_| is_missed)
        .map(|silence| Silent::new(silence, overview.started + overview.seconds))
}

pub fn is_stalled(node: &NodeView, overview: &Overview) -> bool {
    node.stalled_for > STALLED_SECONDS.max(overview.hold.spec.plan.limited_wait(node.max_download))
}

/// Without a version, no node has it all, and none can finish without the sender.
pub fn lacks_sender(overview: &Overview) -> bool {
    overview.sender_silent_since.is_some() && overview.hold.version.is_none()
}

pub fn of_broadcast(overview: &Overview) -> Option<String> {
    let out_of_touch =
        |since| Silent::new(Silence::Since(since), overview.started + overview.seconds).remark();
    let is_send = !overview.hold.dest.is_object();
    let is_abandoned =
        is_send && overview.has_ended && overview.hold.version.is_none() && overview.delivered == 0;
    Some(match (&overview.interruption, overview.sender_silent_since) {
        (Some(Interruption::Cancelled(how)), _) => format!("It was cancelled {how}."),
        (Some(Interruption::CalledOff(why)), _) => why.clone(),
        (Some(Interruption::SenderLost { since }), _) => {
            format!(
                "The sender was {}, so nothing has changed. The same command resumes.",
                out_of_touch(*since)
            )
        }
        (_, Some(since)) if lacks_sender(overview) => {
            format!("The sender is {}. If it stays away, this send fails.", out_of_touch(since))
        }
        (Some(Interruption::Removed), _) if overview.delivered == 0 && overview.has_ended => {
            "An rm has ended it.".into()
        }
        (Some(Interruption::Removed), _) => "An rm has ended it on some nodes.".into(),
        (Some(Interruption::Overtaken), _) => "A later send has taken its place.".into(),
        (None, Some(since)) => {
            format!("The sender is {}. The nodes finish among themselves.", out_of_touch(since))
        }
        (None, None) if is_abandoned => {
            "Its command ended before any node had it all, so nothing has changed.".into()
        }
        (None, None) => return None,
    })
}

/// Why the node is behind the others, if it is. Nodes with one cause get one text.
pub fn of_node(node: &NodeView, overview: &Overview, median: Speeds) -> Option<String> {
    if let Some(silent) = silent(node, overview) {
        return Some(silent.remark());
    }
    let speeds = Speeds::of(node, overview);
    let seconds = if node.target.state.is_settled() { node.target.seconds } else { overview.seconds };
    let is_behind = seconds > SETTLING_SECONDS && speeds.held < SLOW_SHARE * median.held;
    let is_stalled = is_stalled(node, overview);
    Some(match &node.target.state {
        state if is_ended_by_removal(state) => "an rm has ended it here".into(),
        TargetState::Failed(why) => why.clone(),
        TargetState::Replaced(by) => format!("replaced by {by}, which began later"),
        TargetState::Down => "it was down; check `strew peer` there".into(),
        TargetState::Away => "out of touch with the tracker".into(),
        TargetState::Fetching if overview.has_ended => "the send was stopped".into(),
        TargetState::Fetching if lacks_sender(overview) => "the sender is out of touch".into(),
        TargetState::Fetching if node.has_silent_source && (is_stalled || is_behind) => {
            "a node that feeds it is out of touch".into()
        }
        TargetState::Fetching if is_stalled => match node.activity {
            Some(Activity::Stalled) => {
                "no blocks are arriving; check its disk, and UDP between the nodes".into()
            }
            Some(work) => format!("it is {work} on its disk"),
            None => "it waits for the sender's input, for other nodes or for its turn".into(),
        },
        _ if !is_behind => return None,
        _ if speeds.fetched >= SLOW_SHARE * median.fetched && speeds.fetched > 0.0 => {
            "it has less to reuse than the others, and so more to fetch".into()
        }
        _ => of_limit(node),
    })
}

fn of_limit(node: &NodeView) -> String {
    match node.limit {
        Some(Limit::MaxDownload) => {
            format!("its --max-download holds it to {}", parts::rate(node.max_download.unwrap_or(0) as f64))
        }
        Some(Limit::LateStart) => "joined late".into(),
        Some(Limit::Disk) => "its disk is busy for most of the time".into(),
        Some(Limit::Downlink) => "its link or its CPU; its sources give others much more".into(),
        Some(Limit::ZoneLinks) => "its whole zone or rack waits for blocks from outside".into(),
        Some(Limit::NodeLinks) => "a link or a CPU, of its own or of its sources".into(),
        Some(Limit::Origin | Limit::FirstHop) => "it gets blocks as fast as the origin sends them".into(),
        None => "the cause has not been measured".into(),
    }
}
