//! What the page of a broadcast says: how far it is, and which nodes are slow and why.

use serde::Serialize;
use strew_protocol::{
    control::{Limit, TargetState},
    name::{self, Name},
    units,
};
use strew_tracker::views::{BroadcastView, NodeView, Overview, Source};

use super::groups::{self, Group, Link};
use crate::tabs::parts::{self, natural};

const SLOWEST_SHOWN: usize = 4;
/// A node is slow below this share of the median speed, once there has been time to tell.
const SLOW_SHARE: f64 = 0.75;
const SETTLING_SECONDS: f64 = 3.0;
const STALLED_SECONDS: f64 = 8.0;

#[derive(Serialize)]
pub struct Line {
    id: String,
    pub dest: String,
    pub version: Option<u64>,
    pub state: &'static str,
    pub strategy: &'static str,
    pub bytes: u64,
    pub progress: f64,
    pub nodes: usize,
    pub delivered: usize,
    started: String,
    pub seconds: f64,
}

#[derive(Serialize)]
pub struct Detail {
    #[serde(rename = "broadcast")]
    pub line: Line,
    pub rate: f64,
    pub seconds_left: Option<f64>,
    /// What to say when no node is slow.
    pub pace: String,
    pub slowest: Vec<Slow>,
    /// Without one, the content comes from nodes that held it before.
    pub has_origin: bool,
    pub throughput: Vec<(f64, f64)>,
    pub groups: Vec<Group>,
    pub links: Vec<Link>,
    pub nodes: Vec<Node>,
}

#[derive(Serialize)]
pub struct Slow {
    pub names: String,
    pub state: &'static str,
    pub why: String,
}

#[derive(Serialize)]
pub struct Node {
    pub name: String,
    pub zone: Option<Name>,
    /// Its group in the pictures.
    pub group: String,
    pub state: &'static str,
    pub progress: f64,
    rate: f64,
    seconds: f64,
    fetched_bytes: u64,
    reused_bytes: u64,
    sent_bytes: u64,
    sources: String,
    remark: Option<String>,
    /// In the tracker's view.
    #[serde(skip)]
    pub position: usize,
}

impl Line {
    pub fn new(overview @ Overview { hold, size, nodes, delivered, .. }: &Overview) -> Self {
        let state = match (overview.has_ended, *delivered) {
            (false, _) => "RUNNING",
            (_, 0) => "FAILED",
            _ if delivered < nodes => "PARTIAL",
            _ => "DONE",
        };
        Self {
            id: format!("{}-{}", overview.id(), (overview.started * 1e3) as u64),
            dest: hold.dest.to_string(),
            version: hold.version.filter(|_| !hold.dest.is_hidden()).map(|version| version.number),
            state,
            strategy: hold.spec.plan.strategy.name(),
            bytes: *size,
            progress: if state == "DONE" {
                1.0
            } else {
                overview.held_bytes as f64 / (*size as f64 * *nodes as f64).max(1.0)
            },
            nodes: *nodes,
            delivered: *delivered,
            started: units::date(overview.started as u64),
            seconds: overview.seconds,
        }
    }
}

impl Detail {
    pub fn new(view: &BroadcastView) -> Self {
        let overview = &view.overview;
        let mut speeds =
            Vec::from_iter(view.nodes.iter().filter(|node| is_well(node)).map(|node| speed(node, overview)));
        speeds.sort_by(f64::total_cmp);
        let median = speeds.get(speeds.len() / 2).copied().unwrap_or(0.0);
        let mut nodes =
            Vec::from_iter((0..view.nodes.len()).map(|position| Node::new(view, position, median)));
        nodes.sort_by(|a, b| (&a.zone, natural(&a.name)).cmp(&(&b.zone, natural(&b.name))));
        let (groups, links) = groups::group(view, &mut nodes);
        let fetching = || view.nodes.iter().filter(|node| node.target.state == TargetState::Fetching);
        let left = fetching().map(|node| {
            overview.size.saturating_sub(held(node, overview)) as f64 / speed(node, overview).max(node.rate)
        });
        let is_sized = overview.hold.spec.plan.size.is_some() || overview.hold.version.is_some();
        let limit = overview.hold.spec.plan.max_rate.filter(|&limit| median > 0.7 * limit as f64);
        Self {
            line: Line::new(overview),
            rate: match overview.has_ended {
                true => overview.held_bytes as f64 / overview.seconds.max(1e-3),
                false => fetching().fold(0.0, |sum, node| sum + node.rate),
            },
            seconds_left: left.reduce(f64::max).filter(|left| is_sized && !overview.has_ended && *left < 1e8),
            pace: match limit {
                Some(limit) => format!(
                    "No node is behind. The send's --max-rate holds each to {}.",
                    parts::rate(limit as f64)
                ),
                None => format!("No node is behind. The median node gets {}.", parts::rate(median)),
            },
            slowest: slowest(view, &nodes),
            has_origin: !view.nodes.iter().any(|node| node.sources.contains(&Source::Holder)),
            throughput: view.throughput.clone(),
            groups,
            links,
            nodes,
        }
    }
}

impl Node {
    fn new(view: &BroadcastView, position: usize, median: f64) -> Self {
        let (node, overview) = (&view.nodes[position], &view.overview);
        let (remark, summary) = (explain(node, overview, median), node.target.summary);
        let state = match node.target.state {
            TargetState::Delivered | TargetState::Replaced(_) => "DONE",
            TargetState::Fetching if overview.has_ended => "STOPPED",
            TargetState::Fetching if remark.is_some() => "SLOW",
            TargetState::Fetching | TargetState::Waiting(_) => "FETCHING",
            TargetState::Away => "AWAY",
            TargetState::Down => "DOWN",
            TargetState::Failed(_) => "FAILED",
        };
        let peers = name::fold(node.sources.iter().filter_map(|source| match source {
            Source::Node(position) => view.nodes[*position].name.as_ref(),
            _ => None,
        }));
        let others = [(Source::Origin, "the origin"), (Source::Holder, "holders")]
            .into_iter()
            .filter(|(source, _)| node.sources.contains(source));
        let sources =
            Vec::from_iter(others.map(|(_, name)| name).chain([&*peers]).filter(|name| !name.is_empty()));
        Self {
            name: node.name.as_ref().map_or("(has left)".into(), Name::to_string),
            zone: node.zone.clone(),
            group: String::new(),
            state,
            progress: if state == "DONE" {
                1.0
            } else {
                held(node, overview) as f64 / overview.size.max(1) as f64
            },
            rate: if state == "DONE" { speed(node, overview) } else { node.rate },
            seconds: seconds(node, overview),
            fetched_bytes: summary.fetched_bytes,
            reused_bytes: summary.reused_bytes,
            sent_bytes: summary.sent_bytes,
            sources: sources.join(", "),
            remark,
            position,
        }
    }
}

fn is_well(node: &NodeView) -> bool {
    matches!(node.target.state, TargetState::Fetching | TargetState::Delivered)
}

fn held(node: &NodeView, overview: &Overview) -> u64 {
    if node.target.state.is_done() {
        overview.size
    } else {
        node.target.summary.held_bytes.min(overview.size)
    }
}

fn seconds(node: &NodeView, overview: &Overview) -> f64 {
    if node.target.state.is_settled() { node.target.seconds } else { overview.seconds }
}

fn speed(node: &NodeView, overview: &Overview) -> f64 {
    held(node, overview) as f64 / seconds(node, overview).max(1e-3)
}

/// Why the node is behind the others, if it is. Nodes with one cause get one text.
fn explain(node: &NodeView, overview: &Overview, median: f64) -> Option<String> {
    let seconds = seconds(node, overview);
    let is_behind = seconds > SETTLING_SECONDS && speed(node, overview) < SLOW_SHARE * median;
    Some(match &node.target.state {
        TargetState::Failed(why) => why.clone(),
        TargetState::Replaced(by) => format!("replaced by {by}, which began later"),
        TargetState::Down => "down; check `strew peer` there".into(),
        TargetState::Away => "out of touch with the tracker".into(),
        TargetState::Fetching if overview.has_ended => "the send was stopped".into(),
        TargetState::Fetching if node.stalled_for > STALLED_SECONDS => {
            match held(node, overview) < overview.size {
                true => "no blocks are arriving; check the input, the disk there, and UDP between the nodes"
                    .into(),
                false => "has all that there is, and waits for its disk, for input or for other nodes".into(),
            }
        }
        _ if is_behind => explain_limit(node),
        _ => return None,
    })
}

fn explain_limit(node: &NodeView) -> String {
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

/// One entry for each cause, the node with the least progress first.
fn slowest(view: &BroadcastView, nodes: &[Node]) -> Vec<Slow> {
    let mut behind = Vec::from_iter(nodes.iter().filter(|node| node.remark.is_some()));
    behind.sort_by(|a, b| a.progress.total_cmp(&b.progress).then(b.seconds.total_cmp(&a.seconds)));
    let mut causes: Vec<Slow> = Vec::new();
    for first in &behind {
        let why = first.remark.clone().unwrap_or_default();
        if causes.len() < SLOWEST_SHOWN && causes.iter().all(|cause| cause.why != why) {
            let alike = Vec::from_iter(behind.iter().filter(|node| node.remark == first.remark));
            let mut names =
                name::fold(alike.iter().filter_map(|node| view.nodes[node.position].name.as_ref()));
            if names.is_empty() || names.len() > 80 {
                names = format!("{} and {} more", first.name, alike.len() - 1);
            }
            causes.push(Slow { names, state: if first.state == "DONE" { "SLOW" } else { first.state }, why });
        }
    }
    causes
}
