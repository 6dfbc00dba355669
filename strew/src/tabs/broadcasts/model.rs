//! What the page of a broadcast says: how far it is, and which nodes are slow.

use serde::Serialize;
use strew_protocol::{
    control::{Summary, TargetState},
    name::{self, Name},
    units,
};
use strew_tracker::views::{BroadcastView, Interruption, Overview, Source, is_ended_by_removal};

use super::{
    causes::{self, Speeds, held, is_fetching},
    groups::{self, Group, Link},
};
use crate::tabs::parts::{self, Silent, natural};

const SLOWEST_SHOWN: usize = 4;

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
    pub remark: Option<String>,
}

#[derive(Serialize)]
pub struct Detail {
    #[serde(rename = "broadcast")]
    pub line: Line,
    pub fetched_bytes: u64,
    pub reused_bytes: u64,
    /// All rates are those on the network.
    pub rate: f64,
    /// If all that is missing must be fetched.
    pub seconds_left: Option<f64>,
    pub seconds_left_with_reuse: Option<f64>,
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
    zone: Option<Name>,
    /// Its zone, or the rack that it has been found in.
    pub place: Option<String>,
    /// Its group in the pictures.
    pub group: String,
    state: &'static str,
    /// Its state, or for how long it has been silent.
    pub status: String,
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
        let state = match (&overview.interruption, *delivered) {
            _ if !overview.has_ended => "RUNNING",
            (Some(Interruption::Cancelled(_)), _) => "CANCELLED",
            (Some(Interruption::Removed), 0) => "REMOVED",
            (Some(Interruption::Overtaken), 0) => "REPLACED",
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
            remark: causes::of_broadcast(overview),
        }
    }
}

impl Detail {
    pub fn new(view: &BroadcastView) -> Self {
        let overview = &view.overview;
        let median = Speeds::median(&view.nodes, overview);
        let mut nodes =
            Vec::from_iter((0..view.nodes.len()).map(|position| Node::new(view, position, median)));
        nodes.sort_by(|a, b| a.order().cmp(&b.order()));
        let (groups, links) = groups::group(view, &mut nodes);
        let sum = |count: fn(&Node) -> u64| nodes.iter().map(count).fold(0, u64::saturating_add);
        let fetched_bytes = sum(|node| node.fetched_bytes);
        let left = seconds_left(view);
        let limit = overview.hold.spec.plan.max_rate.filter(|&limit| median.fetched > 0.7 * limit as f64);
        Self {
            line: Line::new(overview),
            fetched_bytes,
            reused_bytes: sum(|node| node.reused_bytes),
            rate: match overview.has_ended {
                true => fetched_bytes as f64 / overview.seconds.max(1e-3),
                false => view
                    .nodes
                    .iter()
                    .filter(|node| is_fetching(node))
                    .fold(0.0, |sum, node| sum + node.pace.fetched),
            },
            seconds_left: left.map(|(most, _)| most),
            seconds_left_with_reuse: left.map(|(_, least)| least),
            pace: match limit {
                Some(limit) => format!(
                    "No node is behind. The send's --max-rate holds each to {}.",
                    parts::rate(limit as f64)
                ),
                None => {
                    format!("No node is behind. The median node fetches {}.", parts::rate(median.fetched))
                }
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
    fn order(&self) -> impl Ord {
        (self.place.as_deref().map(natural), natural(&self.name))
    }

    fn new(view: &BroadcastView, position: usize, median: Speeds) -> Self {
        let node = &view.nodes[position];
        let overview = &view.overview;
        let summary = node.target.summary;
        let remark = causes::of_node(node, overview, median);
        let silent = causes::silent(node, overview);
        let state = match &node.target.state {
            state if is_ended_by_removal(state) => "REMOVED",
            TargetState::Delivered | TargetState::Replaced(_) => "DONE",
            TargetState::Fetching if overview.has_ended => "STOPPED",
            TargetState::Fetching if silent.is_some() => "AWAY",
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
            place: parts::place(node.zone.as_ref(), node.rack),
            group: String::new(),
            state,
            status: silent.filter(|_| !overview.has_ended).map_or(state.into(), Silent::state),
            progress: if state == "DONE" {
                1.0
            } else {
                held(node, overview) as f64 / overview.size.max(1) as f64
            },
            rate: match state {
                "DONE" => Speeds::of(node, overview).fetched,
                "FETCHING" | "SLOW" => node.pace.fetched,
                _ => 0.0,
            },
            seconds: if node.target.state.is_settled() { node.target.seconds } else { overview.seconds },
            fetched_bytes: summary.fetched_bytes,
            reused_bytes: summary.reused_bytes,
            sent_bytes: summary.sent_bytes,
            sources: sources.join(", "),
            remark,
            position,
        }
    }
}

/// How long the last node will take if it reuses nothing more, and if it goes on reusing as it does now.
fn seconds_left(view: &BroadcastView) -> Option<(f64, f64)> {
    let overview = &view.overview;
    let is_sized = overview.hold.spec.plan.size.is_some() || overview.hold.version.is_some();
    if !is_sized || overview.has_ended || causes::lacks_sender(overview) {
        return None;
    }
    let mut last = None;
    for node in view.nodes.iter().filter(|node| is_fetching(node)) {
        let bytes = overview.size.saturating_sub(held(node, overview)) as f64;
        let Summary { held_bytes, reused_bytes, .. } = node.target.summary;
        let rate = match node.pace.arrived {
            _ if bytes == 0.0 => continue,
            _ if causes::is_stalled(node, overview) => return None,
            // It has only just begun, or its blocks come seconds apart.
            0.0 => {
                held_bytes.saturating_sub(reused_bytes) as f64
                    / (node.reported_after - node.joined_after).max(1.0)
            }
            rate => rate,
        };
        if rate == 0.0 {
            return None;
        }
        let (most, least) = last.unwrap_or((0.0_f64, 0.0_f64));
        last =
            Some((most.max(bytes / rate), least.max(bytes / node.pace.with_reuse.unwrap_or(rate).max(rate))));
    }
    last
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
