//! One broadcast under way: its members, its links, and what its origin has been told.

mod measuring;
mod recovery;
mod zones;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use strew_protocol::{
    Seconds,
    control::{
        Activity, Change, Complaint, Contact, Hold, Holding, Limit, Order, Summary, Target, TargetState, v1,
    },
    manifest::Seal,
    name::Name,
    spec::{NodeId, Share, Spec},
};

use self::{recovery::Recovery, zones::Zoning};
use crate::{
    graph::Graph,
    membership::{Membership, Node},
    outbox::{Outbox, SessionId},
    picture::{Picture, Polls},
    trace::{HeadStart, Throughput, Trace},
    views::{self, Interruption},
    watch::{FailedLinks, Watch},
};

/// How long `send` waits for a target that has dropped out.
pub const TARGET_GRACE: Seconds = 15.0;
/// How long a broadcast outlives its origin's connection.
const ORIGIN_LEASE: Seconds = 30.0;
const LOST_MEMBERS_MAX: usize = 1024;
const NEWS_INTERVAL: Seconds = 0.1;
const RETRY_INTERVAL: Seconds = 0.5;

pub struct Broadcast {
    pub hold: Hold,
    pub started: Seconds,
    /// Without one, the broadcast serves latecomers from the peers that hold the content.
    pub sender: Option<Sender>,
    pub members: BTreeMap<NodeId, Member>,
    /// Nodes that were lost while they fetched, and that nothing waits for. They are only shown.
    pub lost_members: BTreeMap<NodeId, Member>,
    pub throughput: Throughput,
    /// What has cut it short, for all of its nodes or for some.
    pub interruption: Option<Interruption>,
    /// The origin's, for as long as no member gets anywhere.
    pub origin_links: FailedLinks,
    /// When a node with a damaged copy last became a source, if one ever has.
    pub damaged_source_added_at: Option<Seconds>,
    unsettled: usize,
    graph: Graph,
    picture: Picture,
    polls: Polls,
    zoning: Zoning,
    settle: Timer,
    recovery: Recovery,
    recovery_step: Timer,
}

pub struct Member {
    pub target: Target,
    /// False for a `get`, which leaves the node's dest alone.
    pub delivers: bool,
    /// Its place among the send's targets.
    position: Option<u32>,
    /// How the send had ended for this target, while a `get` has it fetch again.
    outcome: Option<TargetState>,
    pub trace: Trace,
    pub watch: Watch,
    /// As of its last report.
    pub limit: Option<Limit>,
    /// What its node had fetched, in all broadcasts, when it joined this one.
    fetched_before: u64,
}

pub struct Sender {
    pub record: SendRecord,
    pub session: Option<SessionId>,
    pub lease_until: Seconds,
    pub silent_since: Option<Seconds>,
    pub seal: Option<Seal>,
    /// How much of its input the origin has read.
    pub read_bytes: u64,
    copies: u8,
    changed: BTreeSet<NodeId>,
    news: Timer,
}

/// A send that has not ended.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SendRecord {
    pub spec: Spec,
    pub change: v1::Change,
    pub zone: Option<Name>,
    pub targets: Vec<(NodeId, Name)>,
    /// When it began, which is its serial in seconds.
    pub unix_seconds: Seconds,
}

impl SendRecord {
    pub fn serial(&self) -> u64 {
        (self.unix_seconds * 1e3).round() as u64
    }
}

/// Work that is done when asked for, but no sooner than an interval after the last time.
#[derive(Default)]
struct Timer {
    due: Option<Seconds>,
    not_before: Seconds,
}

impl Timer {
    fn ask(&mut self, at: Seconds) {
        let at = at.max(self.not_before);
        self.due = Some(self.due.map_or(at, |due| due.min(at)));
    }

    fn fires(&mut self, now: Seconds, interval: Seconds) -> bool {
        let fires = self.due.take_if(|due| *due <= now).is_some();
        if fires {
            self.not_before = now + interval;
        }
        fires
    }
}

impl Member {
    /// As commands are told it.
    pub fn shown(&self) -> Target {
        Target { state: self.watch.shown(&self.target.state), ..self.target }
    }

    /// How fast what it holds has grown in its last report, in bytes per second.
    pub fn rate(&self, now: Seconds) -> f64 {
        if self.target.state == TargetState::Fetching { self.trace.rate(now) } else { 0.0 }
    }
}

impl Broadcast {
    pub fn new(hold: Hold, graph: Graph, now: Seconds) -> Self {
        Self {
            picture: Picture::new(hold.spec.origin.node()),
            hold,
            started: now,
            sender: None,
            members: BTreeMap::new(),
            lost_members: BTreeMap::new(),
            throughput: Throughput::default(),
            interruption: None,
            origin_links: FailedLinks::default(),
            damaged_source_added_at: None,
            unsettled: 0,
            graph,
            polls: Polls::new(now),
            zoning: Zoning::default(),
            settle: Timer::default(),
            recovery: Recovery::new(now),
            recovery_step: Timer::default(),
        }
    }

    /// Its targets start in the state `absent`, until they are enlisted.
    pub fn for_send(record: SendRecord, absent: TargetState, seed: u64, now: Seconds) -> Self {
        let Change { dest, force, .. } = record.change.clone();
        let hold = Hold { spec: record.spec.clone(), dest, force, version: None };
        let mut broadcast =
            Self::new(hold, Graph::new(&record.spec.plan, seed), record.unix_seconds.min(now));
        for (position, &(id, _)) in (0..).zip(&record.targets) {
            broadcast.member(id).position = Some(position);
            broadcast.set_state(id, absent.clone(), now);
        }
        broadcast.sender = Some(Sender {
            record,
            session: None,
            lease_until: now + ORIGIN_LEASE,
            silent_since: Some(now),
            seal: None,
            read_bytes: 0,
            copies: 0,
            changed: BTreeSet::new(),
            news: Timer::default(),
        });
        broadcast
    }

    /// Keeps the links as they are while peers find their way back to a restarted tracker.
    pub fn hold_links_until(&mut self, at: Seconds) {
        self.settle.not_before = at;
    }

    /// Tells an origin that has connected all that there is to know.
    pub fn greet_origin(&mut self, session: SessionId, now: Seconds, out: &mut Outbox) {
        let Some(sender) = &mut self.sender else { return };
        let targets = sender.record.targets.iter().map(|(_, name)| name.clone()).collect();
        out.send(session, Order::Registered { spec: self.hold.spec.clone(), targets });
        sender.changed.extend(sender.record.targets.iter().map(|&(id, _)| id));
        sender.session = Some(session);
        sender.silent_since = None;
        sender.copies = 0;
        sender.news.ask(now);
        if !(self.hold.spec.plan.spooled && self.hold.version.is_some()) {
            self.add_origin();
        }
        self.settle.ask(now);
    }

    /// Its links stay for as long as nobody else holds the content.
    pub fn lose_origin(&mut self, now: Seconds) {
        if let Some(sender) = &mut self.sender {
            sender.session = None;
            sender.lease_until = now + ORIGIN_LEASE;
            sender.silent_since.get_or_insert(now);
        }
        if self.hold.version.is_some() {
            self.dismiss_origin(now);
        }
    }

    /// The sender has had its time. With a version, the nodes go on without it.
    pub fn note_sender_lost(&mut self) {
        if let Some(since) = self.sender.as_ref().and_then(|sender| sender.silent_since)
            && self.hold.version.is_none()
        {
            self.interruption = Some(Interruption::SenderLost { since });
        }
    }

    fn add_origin(&mut self) {
        self.graph.add_origin(self.hold.spec.origin.node(), self.first_zone_of_origin());
    }

    pub fn dismiss_origin(&mut self, now: Seconds) {
        self.graph.remove(self.hold.spec.origin.node());
        self.settle.ask(now);
    }

    /// Makes a live node a member. The caller tells it so.
    pub fn enlist(&mut self, id: NodeId, node: &Node, delivers: bool, now: Seconds) {
        let holds = node.holds(self.hold.spec.broadcast);
        self.lost_members.remove(&id);
        let member = self.member(id);
        member.watch.has_stored &= holds;
        // A node that keeps leaving and coming back does not start afresh each time.
        if member.target.state.is_settled() {
            member.watch = Watch::default();
            member.delivers = false;
            member.outcome = member.position.map(|_| member.target.state.clone());
        }
        if delivers {
            member.delivers = true;
            member.outcome = None;
        }
        if self.member(id).trace.joined_at.is_none() {
            self.member(id).fetched_before = node.fetched_bytes;
            // A node that is at work already has joined under an earlier tracker.
            if let Some(holding) = node.holdings.get(&self.hold.spec.broadcast) {
                // Only a send remembers when it began.
                if self.sender.is_none() && matches!(holding, Holding::Fetching | Holding::Getting) {
                    self.member(id).trace.head_start = HeadStart::Unknown;
                }
                self.member(id).trace.joined_at = Some(self.started);
            }
        }
        self.member(id).trace.join(now);
        self.set_state(id, TargetState::Fetching, now);
        // A node keeps no sources that it was given while it had no order.
        self.graph.repeat_sources(id);
        self.place(id, node, now);
    }

    /// Gives the node its place among the links: as a source alone if it holds the content, or has a damaged copy that
    /// it is not repairing.
    pub fn place(&mut self, id: NodeId, node: &Node, now: Seconds) {
        let mut is_only_source = node.holds(self.hold.spec.broadcast);
        if node.damaged.contains(&self.hold.spec.broadcast) {
            self.damaged_source_added_at.get_or_insert(now);
            is_only_source = self.members.get(&id).is_none_or(|member| member.target.state.is_settled());
            // The search for a spool's lost blocks would take the node for a holder of all of them.
            if is_only_source && self.hold.spec.plan.spooled && self.sender.is_some() {
                return;
            }
        }
        self.place_as(id, node, is_only_source, now);
    }

    pub fn place_as(&mut self, id: NodeId, node: &Node, is_only_source: bool, now: Seconds) {
        self.graph.add(id, self.zone_of(node), is_only_source);
        self.picture.add(id, node.speeds);
        if is_only_source {
            self.picture.finish(id);
        }
        self.graph.copy_reading(id, &self.picture);
        self.settle.ask(now);
    }

    /// Takes the node out of the links. If it was still at work, `state` says why it no longer is.
    pub fn drop_node(&mut self, id: NodeId, state: TargetState, now: Seconds) {
        self.graph.remove(id);
        self.picture.remove(id);
        self.settle.ask(now);
        if self.members.contains_key(&id) {
            self.recovery.handle_departure(id, &state, now);
        }
        match self.members.get(&id) {
            Some(member) if member.target.state.is_settled() => {}
            Some(member) if member.position.is_some() => {
                // Only a send waits for a node to come back.
                let is_over = state == TargetState::Away && self.sender.is_none();
                self.set_state(id, if is_over { TargetState::Down } else { state }, now);
            }
            Some(_) => {
                self.set_state(id, TargetState::Down, now);
                let member = self.members.remove(&id).expect("it is a member");
                if state == TargetState::Away && self.lost_members.len() < LOST_MEMBERS_MAX {
                    self.lost_members.insert(id, member);
                }
            }
            None => {}
        }
    }

    pub fn complain(&mut self, id: NodeId, complaint: Complaint, now: Seconds) {
        // A source that is damaged, or that fetches only some files, will never have the rest. Only another source can help.
        if complaint != Complaint::Starved
            || self.handle_starved(id, now)
            || self.damaged_source_added_at.is_some()
            || self.sender.is_none() && self.graph.has_holder()
        {
            self.graph.complain(id, complaint, now);
            self.settle.ask(now);
        }
    }

    pub fn set_summary(&mut self, id: NodeId, node: &mut Node, summary: Summary, now: Seconds) {
        let Some(member) = self.members.get_mut(&id) else { return };
        let before = std::mem::replace(&mut member.target.summary, summary);
        member.trace.gain(summary.held_bytes.saturating_sub(before.held_bytes), now);
        if let HeadStart::Unknown = member.trace.head_start {
            member.trace.head_start = HeadStart::Known(summary);
        }
        member.trace.reports.add(views::shown_summary(member, &self.hold), now);
        let fetched_bytes = summary.fetched_bytes.saturating_sub(before.fetched_bytes);
        node.fetched_bytes = node.fetched_bytes.saturating_add(fetched_bytes);
        let blocks = summary.held_bytes / self.hold.spec.plan.block_size.bytes() as u64;
        self.picture.set_held_blocks(id, blocks.try_into().unwrap_or(u32::MAX));
        // The time for which a node waits with all blocks in hand says nothing of what held it back.
        if summary.held_bytes > before.held_bytes || summary.disk_ms > before.disk_ms {
            self.member(id).limit = self.limit(id, &self.members[&id], node, now);
        }
        self.note_change(id, now);
    }

    pub fn set_state(&mut self, id: NodeId, state: TargetState, now: Seconds) {
        let Some(Member { target, outcome, .. }) = self.members.get_mut(&id) else { return };
        // However a `get` ends, that says nothing about the dest.
        let state = outcome.take_if(|_| state.is_settled()).unwrap_or(state);
        self.unsettled =
            self.unsettled + usize::from(target.state.is_settled()) - usize::from(state.is_settled());
        let is_settled = state.is_settled();
        (target.state, target.seconds) = (state, now - self.started);
        self.note_change(id, now);
        if let Some(sender) = self.sender.as_mut().filter(|_| is_settled && self.unsettled <= 1) {
            // The command's exit waits for this news.
            sender.news = Timer { due: Some(now), not_before: now };
        }
    }

    fn note_change(&mut self, id: NodeId, now: Seconds) {
        if let Some(sender) = &mut self.sender {
            sender.changed.insert(id);
            sender.news.ask(now);
        }
    }

    fn member(&mut self, id: NodeId) -> &mut Member {
        let target = Target { state: TargetState::Down, seconds: 0.0, summary: Summary::default() };
        self.members.entry(id).or_insert(Member {
            target,
            delivers: false,
            position: None,
            outcome: None,
            trace: Trace::default(),
            watch: Watch::default(),
            limit: None,
            fetched_before: 0,
        })
    }

    pub fn is_target(&self, id: NodeId) -> bool {
        self.sender.is_some() && self.members.get(&id).is_some_and(|member| member.position.is_some())
    }

    /// Whether the node has been ordered to deliver the content, and has yet to say how that ended.
    pub fn is_delivering(&self, id: NodeId) -> bool {
        self.members.get(&id).is_some_and(|member| member.delivers && !member.target.state.is_settled())
    }

    pub fn fetching(&self) -> impl Iterator<Item = (&NodeId, &Member)> {
        self.members.iter().filter(|(_, member)| member.target.state == TargetState::Fetching)
    }

    /// The targets of a send that has no version yet and is `--together`.
    pub fn awaited(&self) -> impl Iterator<Item = (NodeId, &Name, &TargetState)> {
        let record = self.sender.iter().map(|sender| &sender.record);
        let targets = record
            .filter(|record| record.change.together && self.hold.version.is_none())
            .flat_map(|record| &record.targets);
        targets.filter_map(|(id, name)| Some((*id, name, &self.members.get(id)?.target.state)))
    }

    /// A send that has a version goes on without its sender.
    pub fn is_send_under_way(&self) -> bool {
        let is_open_target =
            |(&id, member): (&NodeId, &Member)| member.position.is_some() && self.is_delivering(id);
        self.sender.is_some() || self.members.iter().any(is_open_target)
    }

    /// The names of a send's targets, each with whether it is done.
    pub fn results(&self) -> impl Iterator<Item = (&Name, bool)> {
        let targets = self.sender.iter().flat_map(|sender| &sender.record.targets);
        targets.map(|(id, name)| {
            (name, self.members.get(id).is_some_and(|member| member.target.state.is_done()))
        })
    }

    pub fn is_over(&self) -> bool {
        self.sender.is_none() && self.unsettled == 0
    }

    pub fn has_sources(&self, id: NodeId) -> bool {
        !self.graph.sources(id).is_empty()
    }

    /// The origin hears of a pause for as long as that is shown, and of its end.
    pub fn advance_watch(&mut self, id: NodeId, activity: Option<Activity>, elapsed: Seconds, now: Seconds) {
        let Some(Member { watch, .. }) = self.members.get_mut(&id) else { return };
        let before = watch.wait();
        watch.advance(activity, elapsed);
        if watch.wait() != before {
            self.note_change(id, now);
        }
    }

    pub fn leecher_count(&self, id: NodeId) -> usize {
        self.graph.leechers(id).len()
    }

    pub fn review(&mut self, now: Seconds) {
        // A rate takes two reports, and nodes report each second.
        if now - self.started > 2.2 {
            let rate = self.fetching().map(|(_, member)| member.trace.reports.pace(now).fetched).sum();
            self.throughput.add(now - self.started, rate);
        }
        self.recovery_step.ask(now);
        let is_late = |target: &Target| {
            target.state == TargetState::Away && self.started + target.seconds + TARGET_GRACE <= now
        };
        let late: Vec<_> =
            self.members.iter().filter(|(_, m)| is_late(&m.target)).map(|(&id, _)| id).collect();
        late.into_iter().for_each(|id| self.set_state(id, TargetState::Down, now));
    }

    pub fn next_wake(&self) -> Option<Seconds> {
        let news = self.sender.as_ref().and_then(|sender| sender.news.due);
        self.settle.due.into_iter().chain(news).chain([self.polls.due_at()]).reduce(f64::min)
    }

    pub fn tick(&mut self, nodes: &mut Membership, now: Seconds, out: &mut Outbox) {
        if self.polls.due_at() <= now {
            self.poll(nodes, now, out);
        }
        if self.recovery_step.fires(now, 0.0) {
            self.recover(now, out);
        }
        // A pass costs time in proportion to the graph, so a large one takes them less often.
        if self.settle.fires(now, 0.002 + 20e-6 * self.graph.size() as f64) {
            self.assign_sources(nodes, now, out);
        }
        if let Some(sender) = &mut self.sender
            && sender.news.fires(now, NEWS_INTERVAL)
        {
            let members = std::mem::take(&mut sender.changed);
            let members = members.iter().filter_map(|id| self.members.get(id));
            let done = members.clone().filter(|member| member.target.state.is_done());
            let limits: Vec<_> = done.filter_map(|member| member.position.zip(member.limit)).collect();
            if !limits.is_empty() {
                out.send(sender.session, Order::Limits(limits));
            }
            let changed = members.filter_map(|member| Some((member.position?, member.shown()))).collect();
            let version = self.hold.version.map(|version| version.number);
            out.send(sender.session, Order::Targets { version, changed });
        }
    }

    fn assign_sources(&mut self, nodes: &Membership, now: Seconds, out: &mut Outbox) {
        // The origin has no entry: it dials its leechers.
        let contacts = |zone: &Option<Name>, ends: Vec<(NodeId, Share)>| -> Vec<Contact> {
            let contact = |(node, share)| {
                let record = &nodes.get(node)?.record;
                Some(Contact {
                    node,
                    address: record.address,
                    share,
                    crosses_zones: record.profile.zone != *zone,
                })
            };
            ends.into_iter().filter_map(contact).collect()
        };
        let settled = self.graph.settle(now);
        if settled.waiting {
            self.settle.ask(now + RETRY_INTERVAL);
        }
        if settled.origin_changed || !settled.leechers.is_empty() {
            self.recovery.handle_new_links(now);
        }
        let copies = self.copies();
        if let Some(sender) = &mut self.sender
            && (std::mem::replace(&mut sender.copies, copies) != copies || settled.origin_changed)
        {
            let leechers = contacts(&sender.record.zone, self.graph.leechers(self.hold.spec.origin.node()));
            out.send(sender.session, Order::Leechers { leechers, copies });
        }
        for id in settled.leechers {
            let (sources, zone) =
                (self.graph.sources(id), nodes.get(id).map_or(&None, |node| &node.record.profile.zone));
            if let Some(member) = self.members.get_mut(&id).filter(|_| !sources.is_empty()) {
                member.trace.sources = sources.iter().map(|&(source, _)| source).collect();
            }
            let (sources, spares) = (contacts(zone, sources), contacts(zone, self.graph.spares(id)));
            out.send(
                nodes.session(id),
                Order::Sources { broadcast: self.hold.spec.broadcast, sources, spares },
            );
        }
    }
}
