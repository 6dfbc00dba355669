//! The nodes that the tracker knows, and the key that each name is bound to.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    ops::Range,
};

use serde::{Deserialize, Serialize};
use strew_protocol::{
    Invalid, Seconds,
    control::{Holding, Join, LABELS_MAX, Rates, Trouble, Version, Work, v1},
    dest::Dest,
    gauges::Vitals,
    invalid,
    name::{self, NAMES_MAX, Name},
    selector::Selector,
    signing::PublicKey,
    spec::{BroadcastId, NodeId},
};

use crate::{
    backlog::Backlog,
    outbox::{Outbox, Record, RecordKey, SessionId},
    picture::Speeds,
    racks::Racks,
};

#[derive(Default)]
pub struct Membership {
    nodes: BTreeMap<NodeId, Node>,
    /// Temporary peers have no entry.
    names: BTreeMap<Name, NodeId>,
    alive: u32,
    racks: Racks,
}

pub struct Node {
    pub record: NodeRecord,
    pub temporary: bool,
    pub session: Option<SessionId>,
    pub holdings: BTreeMap<BroadcastId, Holding>,
    /// The copies that it has said are no longer whole. None of them is held.
    pub damaged: BTreeSet<BroadcastId>,
    /// The deliveries, by serial, that the tracker had no record of when the node joined.
    pub unrecorded: BTreeSet<(u64, BroadcastId)>,
    /// What it has said of its copies that are not on record. That is shown, and never ordered to other nodes.
    pub described: BTreeMap<BroadcastId, (Dest, Version)>,
    /// See [`Record::MayBeAhead`].
    pub may_be_ahead: bool,
    /// For each content that it holds, the serial of the last change that has put it at its dest.
    pub delivered_by: BTreeMap<BroadcastId, u64>,
    /// The contents that were at their dests, and no longer are as they should be.
    pub faults: BTreeMap<BroadcastId, Fault>,
    /// Its version of strew, once it has joined.
    pub release: Option<String>,
    /// When this tracker first knew of it.
    pub known_since: Seconds,
    /// How many `Remove` orders it has got since it joined, and has yet to answer.
    pub open_removals: BTreeMap<Dest, u32>,
    pub backlog: Backlog,
    pub troubles: Vec<Trouble>,
    /// The serials of changes that it must never go back behind.
    pub applied: BTreeMap<BroadcastId, u64>,
    /// Why the node gave up on a broadcast, since it last joined.
    pub failures: BTreeMap<BroadcastId, String>,
    /// When it is next ordered to fetch what it is missing, and the last wait for that.
    pub retry_at: Seconds,
    pub retry_delay: Seconds,
    pub accused_at: Seconds,
    pub vitals: Option<Vitals>,
    /// The limits that it has said are in force.
    pub rates: Option<Rates>,
    /// It is only shown. A node may be silent for a few seconds before its session ends.
    pub silent_since: Option<Seconds>,
    /// The long disk work that it has said that it is doing.
    pub work: BTreeSet<Work>,
    /// It answers `Order::Measure`.
    pub measures: bool,
    /// As the last broadcast has found them.
    pub speeds: Speeds,
    /// The one that it has been found in, if it has no zone.
    pub rack: Option<NodeId>,
    /// In all broadcasts.
    pub fetched_bytes: u64,
    /// Since this tracker started.
    pub has_joined: bool,
    left_at: Seconds,
    instance: u64,
    /// The process whose session this one took. If that returns, both are alive.
    ousted: Option<u64>,
}

pub struct Fault {
    pub since: Seconds,
    /// What a `verify` has found. Without `--repair` that changes nothing, so the node still counts as a holder.
    pub finding: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeRecord {
    pub key: PublicKey,
    pub profile: v1::Profile,
    pub address: SocketAddr,
}

impl Node {
    fn absent(record: NodeRecord, now: Seconds) -> Self {
        let (holdings, applied, failures) = Default::default();
        Self {
            record,
            temporary: false,
            session: None,
            holdings,
            damaged: BTreeSet::new(),
            unrecorded: BTreeSet::new(),
            described: BTreeMap::new(),
            may_be_ahead: false,
            delivered_by: BTreeMap::new(),
            faults: BTreeMap::new(),
            release: None,
            known_since: now,
            open_removals: BTreeMap::new(),
            backlog: Backlog::default(),
            troubles: Vec::new(),
            applied,
            failures,
            retry_at: Seconds::INFINITY,
            retry_delay: 0.0,
            accused_at: Seconds::MIN,
            vitals: None,
            rates: None,
            silent_since: Some(now),
            work: BTreeSet::new(),
            measures: false,
            speeds: Speeds::default(),
            rack: None,
            fetched_bytes: 0,
            has_joined: false,
            left_at: now,
            instance: 0,
            ousted: None,
        }
    }

    /// Whether it is down, and has left within this time or before this tracker started.
    pub fn may_have_left_within(&self, time: Range<Seconds>) -> bool {
        self.session.is_none() && (!self.has_joined || time.contains(&self.left_at))
    }

    pub fn note_fault(&mut self, broadcast: BroadcastId, now: Seconds) -> &mut Fault {
        self.faults.entry(broadcast).or_insert(Fault { since: now, finding: None })
    }

    pub fn finding(&self, broadcast: BroadcastId) -> Option<&str> {
        self.faults.get(&broadcast)?.finding.as_deref()
    }

    /// What the node has said about not having this content at its dest.
    pub fn cause_of_lack(&self, broadcast: BroadcastId) -> Option<&str> {
        self.failures.get(&broadcast).map(String::as_str).or(self.finding(broadcast))
    }

    /// Its versions of this dest that are not on record.
    pub fn described_at<'a>(&'a self, dest: &'a Dest) -> impl Iterator<Item = (BroadcastId, Version)> + 'a {
        let own = self.described.iter().filter(move |(_, (other, _))| other == dest);
        own.map(|(&broadcast, &(_, version))| (broadcast, version))
    }

    /// The version that lies at this dest, if that is not on record.
    pub fn unrecorded_at(&self, dest: &Dest) -> Option<Version> {
        self.described_at(dest)
            .find(|&(broadcast, _)| self.has_at_dest(broadcast))
            .map(|(_, version)| version)
    }

    pub fn has_at_dest(&self, broadcast: BroadcastId) -> bool {
        matches!(self.holdings.get(&broadcast), Some(Holding::Delivered { .. }))
    }

    pub fn ousted_by(&self, instance: u64) -> Option<u64> {
        if self.instance == instance { self.ousted } else { self.session.map(|_| self.instance) }
    }

    /// A label wins, and a temporary peer would be gone before its rack is of use.
    pub fn needs_rack(&self) -> bool {
        self.record.profile.zone.is_none() && !self.temporary
    }

    pub fn name(&self) -> &Name {
        &self.record.profile.name
    }

    pub fn holds(&self, broadcast: BroadcastId) -> bool {
        matches!(self.holdings.get(&broadcast), Some(Holding::Stored | Holding::Delivered { .. }))
    }

    /// Whether it has blocks of the content to offer, in a whole copy or a damaged one.
    pub fn is_source(&self, broadcast: BroadcastId) -> bool {
        self.holds(broadcast) || self.damaged.contains(&broadcast)
    }

    /// Whether it is still fetching the content by an order from before it joined.
    pub fn is_resuming(&self, broadcast: BroadcastId) -> bool {
        self.holdings.get(&broadcast) == Some(&Holding::Fetching)
    }

    pub fn is_selected(&self, selector: &Selector) -> bool {
        !self.temporary && selector.selects(&self.record.profile)
    }
}

impl Membership {
    pub fn restore(&mut self, record: NodeRecord, now: Seconds) {
        self.names.insert(record.profile.name.clone(), record.key.node());
        self.nodes.insert(record.key.node(), Node::absent(record, now));
    }

    pub fn check(&self, join: &Join) -> Result<(), Invalid> {
        let (id, name) = (join.key.node(), &join.profile.name);
        if join.profile.labels.len() > LABELS_MAX {
            invalid!("a node has at most {LABELS_MAX} labels");
        }
        match self.nodes.get(&id) {
            None if self.nodes.len() >= NAMES_MAX => invalid!("a cluster has at most {NAMES_MAX} nodes"),
            Some(known) if known.record.key != join.key || known.temporary != join.temporary => {
                invalid!("this node's key clashes with that of {}; use a new --data-dir", known.name())
            }
            Some(known)
                if known.session.is_some()
                    && (known.name() != name || known.ousted == Some(join.instance)) =>
            {
                let (name, address) = (known.name(), known.record.address);
                invalid!(
                    "{name} at {address} is running with a copy of this --data-dir; give each node its own"
                )
            }
            _ => {}
        }
        match self.names.get(name).filter(|&&owner| owner != id && !join.temporary) {
            Some(owner) if self.nodes[owner].session.is_some() => invalid!(
                "the name {name} belongs to another node, which is alive at {}; choose another --name, or stop that \
                 node and have an admin run `strew forget {name}`",
                self.nodes[owner].record.address
            ),
            Some(owner) => invalid!(
                "the name {name} belongs to another node, last seen at {}; if this one replaces it, it gets the name \
                 as soon as an admin has run `strew forget {name}`; otherwise choose another --name, or start with \
                 that node's --data-dir",
                self.nodes[owner].record.address
            ),
            None => Ok(()),
        }
    }

    /// `join` must have passed [`Self::check`], and the node's earlier session must have left.
    pub fn join(
        &mut self,
        session: SessionId,
        join: Join,
        ousted: Option<u64>,
        now: Seconds,
        out: &mut Outbox,
    ) -> NodeId {
        let Join { key, instance, profile, address, temporary, holdings, applied, .. } = join;
        let (id, record) = (key.node(), NodeRecord { key, profile, address });
        let speeds = self.nodes.get(&id).map(|node| node.speeds).unwrap_or_default();
        let fetched_bytes = self.nodes.get(&id).map_or(0, |node| node.fetched_bytes);
        let rack = self.racks.rack_of(id).filter(|_| record.profile.zone.is_none());
        let may_be_ahead = self.nodes.get(&id).is_some_and(|node| node.may_be_ahead);
        let known_since = self.nodes.get(&id).map_or(now, |node| node.known_since);
        let (known, mut faults) = match self.nodes.remove(&id) {
            Some(node) => (Some(node.record), node.faults),
            None => (None, BTreeMap::new()),
        };
        if !temporary {
            self.alive += 1;
            if known.as_ref() != Some(&record) {
                known.map(|old| self.names.remove(&old.profile.name));
                self.names.insert(record.profile.name.clone(), id);
                out.save(Record::Node(record.clone()));
            }
        }
        let session = Some(session);
        let holdings = BTreeMap::from_iter(holdings);
        let applied = BTreeMap::from_iter(applied);
        faults.retain(|broadcast, fault| {
            let is_at_dest = matches!(holdings.get(broadcast), Some(Holding::Delivered { .. }));
            applied.contains_key(broadcast) && (fault.finding.is_some() || !is_at_dest)
        });
        self.nodes.insert(
            id,
            Node {
                temporary,
                session,
                holdings,
                delivered_by: applied.clone(),
                applied,
                faults,
                may_be_ahead,
                known_since,
                instance,
                ousted,
                speeds,
                rack,
                fetched_bytes,
                silent_since: None,
                has_joined: true,
                ..Node::absent(record, now)
            },
        );
        id
    }

    pub fn leave(&mut self, id: NodeId, now: Seconds) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        if node.temporary {
            self.nodes.remove(&id);
        } else if node.session.take().is_some() {
            node.left_at = now;
            node.silent_since.get_or_insert(now);
            node.backlog = Backlog::default();
            node.troubles.clear();
            self.alive -= 1;
        }
    }

    /// Drops the dead nodes that `goes` picks, by their ids and the times at which they left. Returns whether there
    /// were any.
    pub fn forget(&mut self, goes: impl Fn(NodeId, Seconds) -> bool, out: &mut Outbox) -> bool {
        let mut forgotten = BTreeSet::new();
        for (id, node) in
            self.nodes.extract_if(.., |&id, node| node.session.is_none() && goes(id, node.left_at))
        {
            self.names.remove(node.name());
            out.erase(RecordKey::Node(id));
            if node.may_be_ahead {
                out.erase(RecordKey::MayBeAhead(id));
            }
            forgotten.insert(id);
        }
        if !forgotten.is_empty() {
            self.change_racks(|racks| racks.forget(|id| forgotten.contains(&id)));
        }
        !forgotten.is_empty()
    }

    /// The selected nodes, dead ones too, by name. It is an error if none of them is alive.
    pub fn select(&self, selector: &Selector) -> Result<Vec<(NodeId, Name)>, Invalid> {
        if self.alive == 0 {
            invalid!(
                "there are no live peers; start `strew peer` on the nodes, and check with `strew peers`"
            );
        }
        let selected = self.select_any(selector)?;
        if selected.iter().all(|(_, node)| node.session.is_none()) {
            let names = name::fold(selected.iter().map(|(_, node)| node.name()));
            invalid!("there are no live peers among the targets: {names}; start `strew peer` there");
        }
        Ok(selected.into_iter().map(|(id, node)| (id, node.name().clone())).collect())
    }

    /// As [`Self::select`], but all of them may be dead.
    pub fn select_any(&self, selector: &Selector) -> Result<Vec<(NodeId, &Node)>, Invalid> {
        let unknown = Vec::from_iter(selector.all_names().filter(|name| !self.names.contains_key(name)));
        if let Some(first) = unknown.first() {
            let advice =
                name::suggestion(first, self.names.keys()).unwrap_or("`strew peers` lists the names".into());
            invalid!("no peer is named {}; {advice}", name::fold(unknown));
        }
        let selected: Vec<_> = self.named().filter(|(_, node)| node.is_selected(selector)).collect();
        if selected.is_empty() {
            invalid!("no peer matches {selector}; `strew peers` lists the labels");
        }
        Ok(selected)
    }

    /// Live nodes, temporary peers left out.
    pub fn alive(&self) -> u32 {
        self.alive
    }

    /// Drops what is noted about content that no node has, and that is no longer on record.
    pub fn forget_contents(&mut self, contents: &[BroadcastId]) {
        for node in self.nodes.values_mut() {
            for content in contents {
                node.holdings.remove(content);
                node.applied.remove(content);
                node.failures.remove(content);
                node.delivered_by.remove(content);
                node.faults.remove(content);
            }
        }
    }

    pub fn get(&self, id: NodeId) -> Option<&Node> {
        self.nodes.get(&id)
    }

    pub fn get_mut(&mut self, id: NodeId) -> Option<&mut Node> {
        self.nodes.get_mut(&id)
    }

    pub fn session(&self, id: NodeId) -> Option<SessionId> {
        self.nodes.get(&id)?.session
    }

    pub fn all(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        self.nodes.iter().map(|(&id, node)| (id, node))
    }

    pub fn racks(&self) -> &Racks {
        &self.racks
    }

    pub fn change_racks<T>(&mut self, change: impl FnOnce(&mut Racks) -> T) -> T {
        let result = change(&mut self.racks);
        for (&id, node) in &mut self.nodes {
            node.rack = self.racks.rack_of(id).filter(|_| node.needs_rack());
        }
        result
    }

    /// All but the temporary peers, by name.
    pub fn named(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        self.names.values().map(|id| (*id, &self.nodes[id]))
    }

    /// Temporary peers count, since one may have published a value.
    pub fn live_holders(&self, broadcast: BroadcastId) -> impl Iterator<Item = (NodeId, &Node)> {
        self.all().filter(move |(_, node)| node.session.is_some() && node.holds(broadcast))
    }

    /// The live holders, and the live nodes with a damaged copy.
    pub fn live_sources(&self, broadcast: BroadcastId) -> impl Iterator<Item = (NodeId, &Node)> {
        self.all().filter(move |(_, node)| node.session.is_some() && node.is_source(broadcast))
    }
}
