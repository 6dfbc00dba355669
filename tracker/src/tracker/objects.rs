//! The mirror's objects: who holds each, who fetches it, and who has its lease.
//!
//! None of it is on record. Nodes say what they hold and fetch when they join, and so a new tracker carries on.

use std::collections::{BTreeMap, BTreeSet};

use rand::RngExt;
use strew_protocol::{
    Seconds,
    control::{Hold, Holding, Order, TargetState, Work},
    object::{Lease, Object, ObjectHolding, ObjectInfo, ObjectKey, ObjectList, ObjectOrder, ObjectReport},
    printable,
    spec::{BroadcastId, NodeId},
};

use super::Tracker;
use crate::lease::{Candidate, Change, Leasing, Situation};

const OBJECTS_MAX: usize = 100_000;
/// The requests that wait for the nodes to find their way back to a new tracker.
const EARLY_WANTS_MAX: usize = 100_000;
const SWEEP_INTERVAL: Seconds = 60.0;
/// With each second in which an upstream is used, its record rate counts this much.
const RECORD_DECAY: f64 = 0.98;
const WRONG_DIGEST: &str = "the bytes that arrived do not have the digest that the upstream names";

#[derive(Default)]
pub struct Objects {
    /// An object has several only if a tracker has begun one without knowing of another.
    swarms: BTreeMap<BroadcastId, Swarm>,
    by_key: BTreeMap<ObjectKey, BTreeSet<BroadcastId>>,
    /// Those that some node may be fetching.
    active: BTreeSet<BroadcastId>,
    early_wants: Vec<(NodeId, Object)>,
    /// The most that all leases on each upstream have lately come to, in bytes per second.
    record_rates: BTreeMap<String, f64>,
    upstream_bytes: u64,
    peer_bytes: u64,
    sweep_at: Seconds,
}

struct Swarm {
    object: Object,
    hold: Hold,
    leasing: Leasing,
    upstream_bytes: u64,
    peer_bytes: u64,
}

/// In bytes per second, over all objects.
#[derive(Default)]
struct Rates {
    from_peers: BTreeMap<NodeId, f64>,
    upstreams: BTreeMap<String, UpstreamRates>,
}

#[derive(Default)]
struct UpstreamRates {
    by_node: BTreeMap<NodeId, f64>,
    lease_max: f64,
}

impl Objects {
    pub fn contains(&self, broadcast: BroadcastId) -> bool {
        self.swarms.contains_key(&broadcast)
    }

    pub fn feeder(&self, broadcast: BroadcastId) -> Option<NodeId> {
        self.swarms.get(&broadcast)?.leasing.holder()
    }

    pub fn count_peer_bytes(&mut self, broadcast: BroadcastId, bytes: u64) {
        if let Some(swarm) = self.swarms.get_mut(&broadcast) {
            swarm.peer_bytes = swarm.peer_bytes.saturating_add(bytes);
            self.peer_bytes = self.peer_bytes.saturating_add(bytes);
        }
    }

    fn release_lease_of(&mut self, id: NodeId, broadcast: BroadcastId, now: Seconds) {
        if let Some(swarm) =
            self.swarms.get_mut(&broadcast).filter(|swarm| swarm.leasing.holder() == Some(id))
        {
            swarm.leasing.release(now);
        }
    }

    /// The object's name is taken from the dest, which has made it fit to be shown.
    fn insert(&mut self, hold: Hold) -> &mut Swarm {
        let object = Object::of(&hold.dest, &hold.spec.plan).expect("it is an object's hold");
        let broadcast = hold.spec.broadcast;
        self.by_key.entry(object.key.clone()).or_default().insert(broadcast);
        let swarm = Swarm { object, hold, leasing: Leasing::default(), upstream_bytes: 0, peer_bytes: 0 };
        self.swarms.entry(broadcast).or_insert(swarm)
    }

    fn remove(&mut self, broadcast: BroadcastId) -> Option<Swarm> {
        let swarm = self.swarms.remove(&broadcast)?;
        self.active.remove(&broadcast);
        let of_key = self.by_key.get_mut(&swarm.object.key).expect("each swarm is indexed");
        of_key.remove(&broadcast);
        if of_key.is_empty() {
            self.by_key.remove(&swarm.object.key);
        }
        Some(swarm)
    }
}

impl Tracker {
    pub(super) fn handle_object_report(&mut self, id: NodeId, report: ObjectReport, now: Seconds) {
        match report {
            ObjectReport::Want(object) => self.handle_want(id, object, now),
            ObjectReport::Fed { broadcast, lease, upstream_bytes, missing_bytes } => {
                self.objects.upstream_bytes = self.objects.upstream_bytes.saturating_add(upstream_bytes);
                if let Some(swarm) = self.objects.swarms.get_mut(&broadcast) {
                    swarm.upstream_bytes = swarm.upstream_bytes.saturating_add(upstream_bytes);
                    swarm.leasing.handle_fed(id, lease, upstream_bytes, missing_bytes);
                }
            }
            ObjectReport::FeedFailed { broadcast, lease, why } => {
                self.handle_feed_failure(id, broadcast, lease, &printable(why), now);
            }
            ObjectReport::WrongDigest { broadcast } => self.handle_wrong_digest(id, broadcast, now),
            ObjectReport::PassedThrough { upstream_bytes } => {
                self.objects.upstream_bytes = self.objects.upstream_bytes.saturating_add(upstream_bytes);
            }
            ObjectReport::Holdings(_) | ObjectReport::List => {}
        }
    }

    /// The node has just joined.
    pub(super) fn take_up_objects(&mut self, id: NodeId, holdings: Vec<(Hold, ObjectHolding)>, now: Seconds) {
        for (hold, holding) in holdings {
            let broadcast = hold.spec.broadcast;
            let is_known = self.objects.swarms.get(&broadcast).is_some_and(|swarm| swarm.hold == hold);
            if !is_known {
                let is_taken = self.objects.contains(broadcast) || self.dest_of(broadcast).is_some();
                let is_object = hold.version.is_none() && Object::of(&hold.dest, &hold.spec.plan).is_some();
                if is_taken || !is_object || self.check_new_object(&hold).is_err() {
                    continue;
                }
                self.objects.insert(hold.clone());
            }
            match holding {
                ObjectHolding::Stored => {
                    let node = self.nodes.get_mut(id).expect("the node has just joined");
                    node.holdings.insert(broadcast, Holding::Stored);
                    self.place(broadcast, id, now);
                }
                ObjectHolding::Fetching(lease) => self.resume_object(id, &hold, lease, now),
            }
        }
        self.answer_early_wants(now);
    }

    fn resume_object(&mut self, id: NodeId, hold: &Hold, lease: Option<Lease>, now: Seconds) {
        let broadcast = hold.spec.broadcast;
        self.objects.active.insert(broadcast);
        // Whatever the node was granted in its last session, it has only what it says now.
        self.objects.release_lease_of(id, broadcast, now);
        let leasing = &mut self.objects.swarms.get_mut(&broadcast).expect("it has been taken up").leasing;
        if lease.is_some_and(|lease| !leasing.adopt(id, lease)) {
            self.order_object(id, ObjectOrder::Lease { broadcast, lease: None });
        }
        self.enlist(hold, id, false, now);
        self.place_feeder(broadcast, now);
    }

    fn check_new_object(&self, hold: &Hold) -> Result<(), String> {
        if self.objects.swarms.len() >= OBJECTS_MAX {
            return Err(format!("the cluster has {OBJECTS_MAX} objects, which is the limit"));
        }
        hold.spec.plan.check().map_err(|_| "it is larger than 32 TiB".into())
    }

    /// Whether nodes that hold or feed objects may still be on their way back.
    fn awaits_nodes(&self, now: Seconds) -> bool {
        now < self.recovered_at && self.nodes.all().any(|(_, node)| node.session.is_none())
    }

    pub(super) fn answer_early_wants(&mut self, now: Seconds) {
        if !self.objects.early_wants.is_empty() && !self.awaits_nodes(now) {
            for (id, object) in std::mem::take(&mut self.objects.early_wants) {
                self.handle_want(id, object, now);
            }
        }
    }

    fn handle_want(&mut self, id: NodeId, object: Object, now: Seconds) {
        if self.nodes.session(id).is_none() {
            return;
        }
        let known = self.objects.by_key.get(&object.key).into_iter().flatten().copied();
        let running = known.clone().find(|&known| self.broadcasts.contains(known));
        let best = running.or_else(|| known.max_by_key(|&known| self.is_object_held(known)));
        let hold = match best {
            Some(broadcast) => self.objects.swarms[&broadcast].hold.clone(),
            None if self.awaits_nodes(now) && self.objects.early_wants.len() < EARLY_WANTS_MAX => {
                return self.objects.early_wants.push((id, object));
            }
            None => {
                let hold = object.hold(BroadcastId(self.rng.random()));
                if let Err(why) = self.check_new_object(&hold) {
                    return self.order_object(id, ObjectOrder::Failed { key: object.key, why });
                }
                self.objects.insert(hold).hold.clone()
            }
        };
        let broadcast = hold.spec.broadcast;
        // A node that asks has no copy and no lease, whatever it has said or been told before.
        self.objects.release_lease_of(id, broadcast, now);
        self.nodes.get_mut(id).expect("the node is alive").holdings.remove(&broadcast);
        self.objects.active.insert(broadcast);
        if self.broadcasts.get(&broadcast).is_none_or(|running| running.is_over())
            && let [only] =
                Vec::from_iter(self.nodes.live_holders(broadcast).map(|(holder, _)| holder).take(2))[..]
        {
            self.order_object(only, ObjectOrder::Ration { broadcast });
        }
        self.enlist(&hold, id, false, now);
        self.order_object(id, ObjectOrder::Fetch(hold.into()));
        if self.objects.feeder(broadcast).is_none() && !self.is_object_held(broadcast) {
            self.review_lease(broadcast, &Rates::default(), now);
        }
    }

    fn is_object_held(&self, broadcast: BroadcastId) -> bool {
        self.nodes.live_holders(broadcast).next().is_some()
    }

    fn handle_feed_failure(
        &mut self,
        id: NodeId,
        broadcast: BroadcastId,
        lease: u64,
        why: &str,
        now: Seconds,
    ) {
        let Some(swarm) = self.objects.swarms.get_mut(&broadcast) else { return };
        let was_feeder = swarm.leasing.holder() == Some(id);
        let change = swarm.leasing.handle_failure(id, lease, now);
        if was_feeder && swarm.leasing.holder().is_none() {
            self.place(broadcast, id, now);
        }
        if change == Some(Change::GiveUp) {
            self.fail_object(broadcast, why, now);
            let swarm = self.objects.swarms.get_mut(&broadcast).expect("a failure leaves the swarm");
            swarm.leasing = Leasing::default();
        } else if self.objects.feeder(broadcast).is_none() {
            self.review_lease(broadcast, &Rates::default(), now);
        }
    }

    /// The object gets a new broadcast, so that no page of this one can reach those that start over. A node that has
    /// the whole object has checked it, and keeps it for its own readers.
    fn handle_wrong_digest(&mut self, id: NodeId, broadcast: BroadcastId, now: Seconds) {
        let is_member =
            self.broadcasts.get(&broadcast).is_some_and(|running| running.members.contains_key(&id));
        if !is_member || !self.objects.contains(broadcast) {
            return;
        }
        self.fail_object(broadcast, WRONG_DIGEST, now);
        let mut old = self.objects.remove(broadcast).expect("it has just been found");
        self.nodes.forget_contents(&[broadcast]);
        old.leasing.start_over(now);
        let hold = old.object.hold(BroadcastId(self.rng.random()));
        let new = self.objects.insert(hold);
        *new = Swarm { hold: new.hold.clone(), ..old };
    }

    fn fail_object(&mut self, broadcast: BroadcastId, why: &str, now: Seconds) {
        let swarm = &self.objects.swarms[&broadcast];
        let key = swarm.object.key.clone();
        self.out.warn(format!("cannot mirror {}: {why}", swarm.hold.dest));
        let Some(running) = self.broadcasts.get(&broadcast) else { return };
        for id in Vec::from_iter(running.fetching().map(|(&id, _)| id)) {
            self.order_object(id, ObjectOrder::Failed { key: key.clone(), why: why.into() });
            self.dismiss(broadcast, id, TargetState::Failed(why.into()), now);
        }
    }

    /// Call it once a second.
    pub(super) fn review_objects(&mut self, elapsed: Seconds, now: Seconds) {
        self.answer_early_wants(now);
        let mut rates = Rates::default();
        for &broadcast in &self.objects.active {
            let swarm = self.objects.swarms.get_mut(&broadcast).expect("an active swarm is known");
            swarm.leasing.measure(elapsed);
            if let Some(feeder) = swarm.leasing.holder() {
                let upstream = rates.upstreams.entry(swarm.object.upstream().into()).or_default();
                *upstream.by_node.entry(feeder).or_default() += swarm.leasing.rate();
                upstream.lease_max = upstream.lease_max.max(swarm.leasing.rate());
            }
            for (&id, member) in self.broadcasts.get(&broadcast).iter().flat_map(|running| running.fetching())
            {
                if swarm.leasing.holder() != Some(id) {
                    *rates.from_peers.entry(id).or_default() += member.rate(now);
                }
            }
        }
        for (name, upstream) in &rates.upstreams {
            let record = self.objects.record_rates.entry(name.clone()).or_default();
            *record = (*record * RECORD_DECAY).max(upstream.by_node.values().sum());
        }
        for broadcast in self.objects.active.clone() {
            let situation = self.situation(broadcast, &rates, now);
            let swarm = self.objects.swarms.get_mut(&broadcast).expect("an active swarm is known");
            swarm.leasing.watch(&situation, elapsed);
            self.review_lease(broadcast, &rates, now);
            if situation.members.is_empty() && self.objects.feeder(broadcast).is_none() {
                self.objects.active.remove(&broadcast);
            }
        }
        self.sweep_objects(now);
    }

    /// If the node no longer fetches the object, another need not wait for the next review to get its lease.
    pub(super) fn note_object_left(&mut self, id: NodeId, broadcast: BroadcastId, now: Seconds) {
        if self.objects.feeder(broadcast) == Some(id) {
            self.review_lease(broadcast, &Rates::default(), now);
            self.place_feeder(broadcast, now);
        }
    }

    fn review_lease(&mut self, broadcast: BroadcastId, rates: &Rates, now: Seconds) {
        if self.awaits_nodes(now) {
            return;
        }
        let situation = self.situation(broadcast, rates, now);
        let leasing =
            &mut self.objects.swarms.get_mut(&broadcast).expect("only a known swarm is reviewed").leasing;
        let before = leasing.holder();
        let Some(Change::Grant(id, lease)) = leasing.review(&situation, self.rng.random(), now) else {
            return;
        };
        if let Some(former) =
            before.filter(|&former| situation.members.iter().any(|member| member.node == former))
        {
            self.order_object(former, ObjectOrder::Lease { broadcast, lease: None });
            self.place(broadcast, former, now);
        }
        self.order_object(id, ObjectOrder::Lease { broadcast, lease: Some(lease) });
        self.place_feeder(broadcast, now);
    }

    fn situation(&self, broadcast: BroadcastId, rates: &Rates, now: Seconds) -> Situation {
        let object = &self.objects.swarms[&broadcast].object;
        let upstream = rates.upstreams.get(object.upstream());
        let mut members = Vec::new();
        for (&id, member) in self.broadcasts.get(&broadcast).iter().flat_map(|running| running.fetching()) {
            let Some(node) = self.nodes.get(id) else { continue };
            members.push(Candidate {
                node: id,
                held_bytes: member.target.summary.held_bytes,
                rate: member.rate(now),
                peer_rate: rates.from_peers.get(&id).copied().unwrap_or(0.0),
                upstream_rate: upstream
                    .and_then(|upstream| upstream.by_node.get(&id))
                    .copied()
                    .unwrap_or(0.0),
                rate_limit: node.vitals.and_then(|vitals| vitals.max_download).unwrap_or(u64::MAX),
                is_queued: node.work.contains(&Work::Queued(broadcast)),
            });
        }
        Situation {
            size: object.key.size,
            members,
            is_held: self.is_object_held(broadcast),
            cluster_rate: upstream.map_or(0.0, |upstream| upstream.by_node.values().sum()),
            cluster_rate_max: self.objects.record_rates.get(object.upstream()).copied().unwrap_or(0.0),
            lease_rate_max: upstream.map_or(0.0, |upstream| upstream.lease_max),
        }
    }

    /// To the links, the node with the lease is one that has everything.
    fn place_feeder(&mut self, broadcast: BroadcastId, now: Seconds) {
        let feeder = self.objects.feeder(broadcast).and_then(|id| Some((id, self.nodes.get(id)?)));
        if let Some((id, node)) = feeder
            && let Some(running) = self.broadcasts.get_mut(&broadcast)
            && running.members.contains_key(&id)
        {
            running.place_as(id, node, true, now);
        }
    }

    /// Forgets the objects that no node has.
    fn sweep_objects(&mut self, now: Seconds) {
        if now < self.objects.sweep_at {
            return;
        }
        self.objects.sweep_at = now + SWEEP_INTERVAL;
        let held = self.nodes.all().flat_map(|(_, node)| node.holdings.keys());
        let in_use: BTreeSet<_> = held.chain(&self.objects.active).copied().collect();
        let unused = self.objects.swarms.keys().copied().filter(|broadcast| !in_use.contains(broadcast));
        for broadcast in Vec::from_iter(unused) {
            self.objects.remove(broadcast);
        }
        let upstreams =
            BTreeSet::from_iter(self.objects.swarms.values().map(|swarm| swarm.object.upstream()));
        self.objects.record_rates.retain(|name, _| upstreams.contains(name.as_str()));
    }

    /// What some live node holds or fetches, by name.
    pub fn objects(&self) -> ObjectList {
        let mut holders = BTreeMap::<BroadcastId, u32>::new();
        for (_, node) in self.nodes.all().filter(|(_, node)| node.session.is_some()) {
            for &broadcast in node.holdings.keys().filter(|&&broadcast| self.objects.contains(broadcast)) {
                *holders.entry(broadcast).or_default() += 1;
            }
        }
        let info = |(broadcast, swarm): (&BroadcastId, &Swarm)| {
            let running = self.broadcasts.get(broadcast);
            let feeder = swarm.leasing.holder().and_then(|id| self.nodes.get(id));
            ObjectInfo {
                object: swarm.object.clone(),
                holders: holders.get(broadcast).copied().unwrap_or(0),
                fetchers: running.map_or(0, |running| running.fetching().count() as u32),
                feeder: feeder.map(|node| node.name().clone()),
                upstream_bytes: swarm.upstream_bytes,
                peer_bytes: swarm.peer_bytes,
            }
        };
        let mut objects = Vec::from_iter(self.objects.swarms.iter().map(info));
        objects.retain(|info| info.holders > 0 || info.fetchers > 0);
        objects.sort_by(|a, b| (&a.object.name, &a.object.key).cmp(&(&b.object.name, &b.object.key)));
        ObjectList {
            objects,
            upstream_bytes: self.objects.upstream_bytes,
            peer_bytes: self.objects.peer_bytes,
        }
    }

    fn order_object(&mut self, id: NodeId, order: ObjectOrder) {
        self.out.send(self.nodes.session(id), Order::Object(order));
    }
}
