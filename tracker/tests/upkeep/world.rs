//! A tracker with scripted nodes and commands. Node `n` has the name `n{n}` and the session `n`.

use std::collections::BTreeMap;

use strew_protocol::{
    Seconds,
    control::{
        Change, Complaint, Found, Hold, Holding, Join, Order, Profile, Register, Report, Summary, Task,
        VersionInfo, Wanted,
    },
    features::Hello,
    hash::Id,
    keys::{Actor, Role},
    manifest::{Kind, Seal},
    signing::{PublicKey, Signature, Signer},
    spec::{BroadcastId, NodeId, Plan, Strategy},
};
use strew_tracker::{Action, Record, SessionId, Settings, Tracker};

pub const FORGET_AFTER: Seconds = 100.0;

pub struct World {
    tracker: Tracker,
    now: Seconds,
    pub records: BTreeMap<Vec<u8>, Record>,
    orders: BTreeMap<u64, Vec<Order>>,
    last_command: u64,
    origin_key: PublicKey,
    /// The driver checks proofs, so any will do.
    proof: Signature,
}

pub struct Send {
    pub session: u64,
    pub broadcast: BroadcastId,
    size: u64,
}

fn key(node: u64) -> PublicKey {
    Signer::from_seed(&[node as u8; 32]).public()
}

pub fn node_id(node: u64) -> NodeId {
    key(node).node()
}

fn change(dest: &str) -> Change {
    Change::new(dest.parse().unwrap(), "all".parse().unwrap())
}

fn start(records: Vec<Record>, now: Seconds) -> Tracker {
    Tracker::new(Settings { forget_after: FORGET_AFTER, seed: now as u64 }, records, now)
}

/// What the node says of this version when it joins.
pub fn delivered(hold: &Hold) -> (BroadcastId, Holding) {
    (hold.spec.broadcast, Holding::Delivered { serial: hold.version.unwrap().serial })
}

impl World {
    /// The tracker's recovery is over, and node 1 has joined.
    pub fn new() -> Self {
        let now = 1000.0;
        let mut world = Self {
            tracker: start(Vec::new(), now),
            now,
            records: BTreeMap::new(),
            orders: BTreeMap::new(),
            last_command: 1000,
            origin_key: key(0),
            proof: Signer::from_seed(&[0; 32]).sign(b""),
        };
        world.join(1, &[]);
        world.pass(5);
        world
    }

    pub fn restart(&mut self) {
        self.tracker = start(self.records.values().cloned().collect(), self.now);
        self.orders.clear();
    }

    pub fn report(&mut self, session: u64, report: Report) {
        self.tracker.handle(SessionId(session), &Actor::with_role(Role::Admin), report, self.now);
        self.step();
    }

    pub fn pass(&mut self, seconds: u32) {
        for _ in 0..seconds {
            self.now += 1.0;
            self.step();
        }
    }

    fn step(&mut self) {
        self.tracker.tick(self.now);
        while let Some(action) = self.tracker.poll_action() {
            match action {
                Action::Send(session, order) => self.orders.entry(session.0).or_default().push(order),
                Action::Save(key, record) => {
                    self.records.insert(key, *record);
                }
                Action::Erase(key) => {
                    self.records.remove(&key);
                }
                Action::Close(_) | Action::Info(_) | Action::Warn(_) | Action::Forgotten(_) => {}
            }
        }
    }

    pub fn join(&mut self, node: u64, holdings: &[(BroadcastId, Holding)]) {
        self.report(node, Report::Hello(Hello::ours()));
        self.join_without_hello(node, holdings);
    }

    pub fn join_without_hello(&mut self, node: u64, holdings: &[(BroadcastId, Holding)]) {
        let join = Join {
            key: key(node),
            proof: self.proof,
            instance: 0,
            profile: Profile {
                name: format!("n{node}").parse().unwrap(),
                zone: None,
                labels: BTreeMap::new(),
            },
            address: ([127, 0, 0, 1], 9).into(),
            temporary: false,
            holdings: holdings.to_vec(),
            applied: Vec::new(),
        };
        self.report(node, Report::Join(join.into()));
    }

    pub fn leave(&mut self, session: u64) {
        self.tracker.disconnected(SessionId(session), self.now);
        self.step();
        self.take(session);
    }

    /// The session's orders since they were last taken.
    pub fn take(&mut self, session: u64) -> Vec<Order> {
        self.orders.remove(&session).unwrap_or_default()
    }

    pub fn take_catch_ups(&mut self, node: u64) -> Vec<Hold> {
        let hold = |order| if let Order::CatchUp(hold) = order { Some(*hold) } else { None };
        self.take(node).into_iter().filter_map(hold).collect()
    }

    pub fn take_answers(&mut self, node: u64) -> Vec<(u64, Found)> {
        let found =
            |order| if let Order::Found { request, answer } = order { Some((request, answer)) } else { None };
        self.take(node).into_iter().filter_map(found).collect()
    }

    pub fn is_told_to_abandon(&mut self, node: u64, broadcast: BroadcastId) -> bool {
        self.take(node).contains(&Order::Abandon { broadcast })
    }

    /// Returns the command's session.
    pub fn command(&mut self, report: Report) -> u64 {
        self.last_command += 1;
        self.report(self.last_command, report);
        self.last_command
    }

    pub fn ask(&mut self, question: Report) -> Vec<Order> {
        let session = self.command(question);
        self.take(session)
    }

    pub fn errand(&mut self, dest: &str, task: Task) -> u64 {
        self.command(Report::Errand(change(dest).into(), task))
    }

    pub fn list(&mut self) -> Vec<VersionInfo> {
        match self.ask(Report::Versions { under: None }).pop() {
            Some(Order::Versions(versions)) => versions,
            other => panic!("{other:?}"),
        }
    }

    pub fn broadcast_count(&self) -> usize {
        self.tracker.overviews(self.now).iter().filter(|overview| !overview.has_ended).count()
    }

    pub fn find(&mut self, node: u64, request: u64, dest: &str) {
        self.report(node, Report::Find { request, what: Wanted::Dest(dest.parse().unwrap()) });
    }

    pub fn register(&mut self, dest: &str, size: u64) -> u64 {
        let plan = Plan::new(Strategy::Swarm, Some(size));
        let register =
            Register { key: self.origin_key, proof: self.proof, zone: None, plan, change: change(dest) };
        self.command(Report::Register(register.into()))
    }

    pub fn begin_send(&mut self, dest: &str, size: u64) -> Send {
        let session = self.register(dest, size);
        match &self.take(session)[0] {
            Order::Registered { spec, .. } => Send { session, broadcast: spec.broadcast, size },
            other => panic!("{other:?}"),
        }
    }

    /// Node 1 stores the content, which gives it a version.
    pub fn commit(&mut self, send: &Send) {
        let seal = Seal { id: Id([7; 32]), size: send.size, kind: Kind::File { mode: 0o644 } };
        self.report(send.session, Report::Seal(seal));
        self.report(1, Report::Stored { broadcast: send.broadcast, summary: Summary::default() });
    }

    /// A whole send, which node 1 delivers.
    pub fn send(&mut self, dest: &str, size: u64) -> Hold {
        let send = self.begin_send(dest, size);
        self.commit(&send);
        let hold = |order| if let Order::Hold(hold) = order { Some(*hold) } else { None };
        let hold = self.take(1).into_iter().rev().find_map(hold).unwrap();
        self.deliver(1, &hold);
        self.report(send.session, Report::Unregister);
        hold
    }

    pub fn deliver(&mut self, node: u64, hold: &Hold) {
        let broadcast = hold.spec.broadcast;
        self.report(node, Report::Stored { broadcast, summary: Summary::default() });
        self.report(node, Report::Delivered { broadcast, serial: hold.version.unwrap().serial });
    }

    pub fn starve(&mut self, nodes: &[u64], broadcast: BroadcastId, seconds: u32) {
        for _ in 0..seconds {
            for &node in nodes {
                self.report(node, Report::Complain { broadcast, complaint: Complaint::Starved });
            }
            self.pass(1);
        }
    }
}
