//! Copies of the tracker's state, for the web UI.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use strew_protocol::{
    Seconds,
    control::{Hold, Limit, PeerInfo, Target},
    gauges::{BlockMap, Vitals},
    name::Name,
    spec::{BroadcastId, NodeId},
};

use crate::{broadcast::Broadcast, membership::Membership};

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
    pub target: Target,
    pub map: BlockMap,
    pub rate: f64,
    /// From the broadcast's start.
    pub joined_after: Seconds,
    pub stalled_for: Seconds,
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
    pub vitals: Option<Vitals>,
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
        let mut view = view(broadcast, nodes, now);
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

impl Overview {
    pub fn id(&self) -> BroadcastId {
        self.hold.spec.broadcast
    }
}

pub(crate) fn overview(broadcast: &Broadcast, now: Seconds) -> Overview {
    let hold = broadcast.hold.clone();
    let read = broadcast.sender.as_ref().map(|sender| sender.read_bytes);
    let targets = || broadcast.members.values().map(|member| &member.target);
    let most = || targets().map(|target| target.summary.held_bytes).chain(read).max();
    let size =
        hold.version.map(|version| version.seal.size).or(hold.spec.plan.size).or_else(most).unwrap_or(0);
    let is_delivered = |target: &Target| target.state.is_done();
    let held =
        |target: &Target| if is_delivered(target) { size } else { target.summary.held_bytes.min(size) };
    Overview {
        hold,
        size,
        started: broadcast.started,
        seconds: now - broadcast.started,
        has_ended: false,
        nodes: broadcast.members.len(),
        delivered: targets().filter(|target| is_delivered(target)).count(),
        held_bytes: targets().map(held).fold(0, u64::saturating_add),
    }
}

pub(crate) fn view(broadcast: &Broadcast, nodes: &Membership, now: Seconds) -> BroadcastView {
    let positions: BTreeMap<NodeId, usize> = broadcast.members.keys().copied().zip(0..).collect();
    let source = |id: &NodeId| match positions.get(id) {
        Some(&position) => Source::Node(position),
        None if *id == broadcast.hold.spec.origin.node() => Source::Origin,
        None => Source::Holder,
    };
    let views = broadcast.members.iter().map(|(&id, member)| {
        let (node, trace) = (nodes.get(id), &member.trace);
        NodeView {
            name: node.map(|node| node.name().clone()),
            zone: node.and_then(|node| node.record.profile.zone.clone()),
            target: member.target.clone(),
            map: if member.target.state.is_done() { BlockMap::FULL } else { trace.map },
            rate: member.rate(now),
            joined_after: trace.joined_at.map_or(0.0, |at| at - broadcast.started),
            stalled_for: now - trace.gained_at,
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
