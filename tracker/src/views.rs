//! Copies of the tracker's state, for the web UI.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use strew_protocol::{
    Seconds,
    control::{Activity, Hold, Limit, PeerInfo, Rates, Summary, Target, Trouble, rack_numbers},
    gauges::{BlockMap, Vitals},
    name::Name,
    spec::{BroadcastId, NodeId},
};

use crate::{
    broadcast::{Broadcast, Member},
    membership::{Membership, Node},
    queries,
    trace::HeadStart,
};
pub use crate::{trace::Pace, tracker::is_ended_by_removal};

/// Ended broadcasts that are remembered, and the nodes in all of them together.
const ENDED_MAX: usize = 50;
const ENDED_NODES_MAX: usize = 50_000;

/// A broadcast in one line.
#[derive(Clone)]
pub struct Overview {
    pub hold: Hold,
    /// As far as it is known.
    pub size: u64,
    pub started: Seconds,
    pub seconds: f64,
    pub has_ended: bool,
    pub nodes: usize,
    pub delivered: usize,
    pub held_bytes: u64,
    pub sender_silent_since: Option<Seconds>,
    pub interruption: Option<Interruption>,
}

/// What has cut a broadcast short.
#[derive(Clone)]
pub enum Interruption {
    /// By whom, and what that has left.
    Cancelled(String),
    /// Why a send that was `--together` has failed.
    CalledOff(String),
    Removed,
    /// By a later send.
    Overtaken,
    SenderLost {
        since: Seconds,
    },
}

/// Since when the tracker has not heard from a node.
#[derive(Clone, Copy)]
pub enum Silence {
    Since(Seconds),
    /// The node is on record, and has not joined this tracker.
    SinceStart,
}

pub struct BroadcastView {
    pub overview: Overview,
    pub nodes: Vec<NodeView>,
    /// Seconds from the start, and bytes per second over all nodes.
    pub throughput: Vec<(Seconds, f64)>,
}

pub struct NodeView {
    /// `None` for a temporary peer that has left.
    pub name: Option<Name>,
    pub zone: Option<Name>,
    pub rack: Option<usize>,
    pub silence: Option<Silence>,
    pub target: Target,
    pub map: BlockMap,
    pub pace: Pace,
    /// From the broadcast's start.
    pub joined_after: Seconds,
    pub reported_after: Seconds,
    pub stalled_for: Seconds,
    /// What it does meanwhile. `None` if it waits for the sender, for other nodes or for its turn.
    pub activity: Option<Activity>,
    pub has_silent_source: bool,
    pub max_download: Option<u64>,
    pub limit: Option<Limit>,
    pub sources: Vec<Source>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Origin,
    /// A node that had the content before this broadcast began.
    Holder,
    /// By its position in the view.
    Node(usize),
}

pub struct PeerView {
    pub info: PeerInfo,
    /// The number of the one that it has been found in.
    pub rack: Option<usize>,
    pub silence: Option<Silence>,
    pub vitals: Option<Vitals>,
    pub rates: Rates,
    pub troubles: Vec<Trouble>,
    /// Both are sums over the broadcasts in which it has leechers.
    pub leechers: usize,
    pub max_degree: u64,
}

#[derive(Default)]
pub(crate) struct Past {
    /// The newest first.
    pub ended: VecDeque<Arc<BroadcastView>>,
    /// Since the start: those that reached every node, and the rest.
    pub counts: (u64, u64),
}

impl Past {
    pub fn add(&mut self, broadcast: &Broadcast, nodes: &Membership, now: Seconds) {
        // Numbering the racks takes a pass over the whole cluster, which is too much for what ends as often as a
        // node's catching up, a value or an object does.
        let has_racks = broadcast.members.len() > 1 && !broadcast.hold.dest.is_hidden();
        let mut view = view(broadcast, nodes, has_racks, now);
        let overview = &mut view.overview;
        overview.has_ended = true;
        *if overview.delivered == overview.nodes { &mut self.counts.0 } else { &mut self.counts.1 } += 1;
        self.ended.push_front(view.into());
        let size =
            |ended: &VecDeque<Arc<BroadcastView>>| ended.iter().map(|view| view.nodes.len()).sum::<usize>();
        while self.ended.len() > ENDED_MAX || self.ended.len() > 1 && size(&self.ended) > ENDED_NODES_MAX {
            self.ended.pop_back();
        }
    }
}

impl Silence {
    pub(crate) fn of(node: &Node) -> Option<Self> {
        node.silent_since.map(|since| if node.has_joined { Self::Since(since) } else { Self::SinceStart })
    }
}

impl Overview {
    pub fn id(&self) -> BroadcastId {
        self.hold.spec.broadcast
    }
}

/// The member's counts, such that `fetched_bytes` is what has crossed the network in the broadcast's time.
pub(crate) fn shown_summary(member: &Member, hold: &Hold) -> Summary {
    let mut summary = member.target.summary;
    let arrived_bytes = |summary: Summary| summary.held_bytes.saturating_sub(summary.reused_bytes);
    // A node that has restarted since then counts from nothing.
    if let HeadStart::Known(first) = member.trace.head_start
        && first.fetched_bytes <= summary.fetched_bytes
    {
        summary.fetched_bytes -= first.fetched_bytes;
        summary.reused_bytes = summary.reused_bytes.saturating_add(arrived_bytes(first));
    }
    // A node does not count what it downloads for the mirror.
    if hold.dest.is_object() {
        summary.fetched_bytes = summary.fetched_bytes.max(arrived_bytes(summary));
    }
    summary
}

fn shown_members(broadcast: &Broadcast) -> impl Iterator<Item = (&NodeId, &Member)> {
    broadcast.members.iter().chain(&broadcast.lost_members)
}

pub fn is_delivered(target: &Target) -> bool {
    target.state.is_done() && !is_ended_by_removal(&target.state)
}

pub(crate) fn overview(broadcast: &Broadcast, now: Seconds) -> Overview {
    let hold = broadcast.hold.clone();
    let read = broadcast.sender.as_ref().map(|sender| sender.read_bytes);
    let targets = || shown_members(broadcast).map(|(_, member)| &member.target);
    let most = || targets().map(|target| target.summary.held_bytes).chain(read).max();
    let size =
        hold.version.map(|version| version.seal.size).or(hold.spec.plan.size).or_else(most).unwrap_or(0);
    let held =
        |target: &Target| if is_delivered(target) { size } else { target.summary.held_bytes.min(size) };
    Overview {
        hold,
        size,
        started: broadcast.started,
        seconds: now - broadcast.started,
        has_ended: false,
        nodes: targets().count(),
        delivered: targets().filter(|target| is_delivered(target)).count(),
        held_bytes: targets().map(held).fold(0, u64::saturating_add),
        sender_silent_since: broadcast.sender.as_ref().and_then(|sender| sender.silent_since),
        interruption: broadcast.interruption.clone(),
    }
}

pub(crate) fn view(
    broadcast: &Broadcast,
    nodes: &Membership,
    has_racks: bool,
    now: Seconds,
) -> BroadcastView {
    let positions: BTreeMap<NodeId, usize> = shown_members(broadcast).map(|(&id, _)| id).zip(0..).collect();
    let source = |id: &NodeId| match positions.get(id) {
        Some(&position) => Source::Node(position),
        None if *id == broadcast.hold.spec.origin.node() => Source::Origin,
        None => Source::Holder,
    };
    let racks = if has_racks { queries::racks(nodes) } else { Vec::new() };
    let racks = rack_numbers(&racks);
    let is_silent = |&id: &NodeId| nodes.get(id).is_some_and(|node| node.silent_since.is_some());
    let views = shown_members(broadcast).map(|(&id, member)| {
        let (node, trace) = (nodes.get(id), &member.trace);
        NodeView {
            name: node.map(|node| node.name().clone()),
            zone: node.and_then(|node| node.record.profile.zone.clone()),
            rack: node.and_then(|node| racks.get(node.name()).copied()),
            silence: node.and_then(Silence::of),
            target: Target { summary: shown_summary(member, &broadcast.hold), ..member.target.clone() },
            map: if is_delivered(&member.target) { BlockMap::FULL } else { trace.map },
            pace: trace.reports.pace(now),
            joined_after: trace.joined_at.map_or(0.0, |at| at - broadcast.started),
            reported_after: trace.reported_at - broadcast.started,
            stalled_for: now - trace.gained_at,
            activity: member.watch.activity(),
            has_silent_source: trace.sources.iter().any(is_silent),
            max_download: node.and_then(|node| node.vitals?.max_download),
            limit: member.limit,
            sources: trace.sources.iter().map(source).collect(),
        }
    });
    BroadcastView {
        overview: overview(broadcast, now),
        nodes: views.collect(),
        throughput: broadcast.throughput.samples.clone(),
    }
}
