//! The tracker's host: its sessions, and the records that outlive it.

use std::{collections::BTreeMap, net::Ipv4Addr};

use strew_protocol::{
    Seconds,
    control::{Change, Holding, Join, Limit, Order, Profile, Register, Report, Task},
    features::Hello,
    hash::Id,
    keys::{Actor, Role},
    manifest::{Kind, Seal},
    name::Name,
    signing::{PublicKey, Signature},
};
use strew_tracker::{Action, Record, SessionId, Settings, Tracker};

use super::{Arrival, ORIGIN, Timer, World};

/// How often a host without a tracker tries again.
const RETRY_INTERVAL: Seconds = 0.5;

pub struct TrackerHost {
    /// `None` during an outage.
    process: Option<Tracker>,
    settings: Settings,
    records: BTreeMap<Vec<u8>, Record>,
    sessions: BTreeMap<SessionId, usize>,
    sessions_made: u64,
    pub outages: u8,
    pub wake_at: Seconds,
    pub messages: u64,
}

impl TrackerHost {
    pub fn new(seed: u64) -> Self {
        let settings = Settings { forget_after: 3600.0, seed };
        let (process, records, sessions) =
            (Some(Tracker::new(settings, Vec::new(), 0.0)), BTreeMap::new(), BTreeMap::new());
        Self { process, settings, records, sessions, sessions_made: 0, outages: 0, wake_at: 0.0, messages: 0 }
    }

    /// Ends every session, and removes the content, so that no host catches up with it during the next send.
    pub fn end_send(&mut self, now: Seconds) {
        self.messages = 0;
        self.sessions_made += 1;
        let admin = SessionId(self.sessions_made);
        let Some(tracker) = &mut self.process else { return };
        for (&session, _) in self.sessions.iter().filter(|&(_, &host)| host == ORIGIN) {
            tracker.handle(session, &Actor::with_role(Role::Admin), Report::Unregister, now);
        }
        tracker.handle(
            admin,
            &Actor::with_role(Role::Admin),
            Report::Errand(change().into(), Task::Remove),
            now,
        );
        for session in std::mem::take(&mut self.sessions).into_keys().chain([admin]) {
            tracker.disconnected(session, now);
        }
        self.wake_at = now;
    }

    pub fn racks(&self) -> Vec<Vec<usize>> {
        let mut racks: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        for peer in self.process.iter().flat_map(Tracker::peer_views) {
            if let Some(rack) = peer.rack {
                racks.entry(rack).or_default().push(host_named(&peer.info.profile.name));
            }
        }
        racks.into_values().collect()
    }
}

impl World<'_> {
    pub(super) fn connect(&mut self, index: usize) {
        if self.hosts[index].session.is_some() {
            return;
        }
        if self.tracker.process.is_none() {
            return self.set(self.now + RETRY_INTERVAL, Timer::Arrival(index, Arrival::Connect));
        }
        self.tracker.sessions_made += 1;
        let session = SessionId(self.tracker.sessions_made);
        self.tracker.sessions.insert(session, index);
        self.hosts[index].session = Some(session);
        self.report(index, Report::Hello(Hello::ours()));
        self.report(index, self.introduction(index));
        if index == ORIGIN && self.is_sealed() {
            self.report(index, Report::Seal(self.seal()));
        }
    }

    /// A host's node id is its number. Proofs are a driver's business, and are left blank.
    fn introduction(&self, index: usize) -> Report {
        let (host, mut key, proof) = (&self.hosts[index], PublicKey([0; 32]), Signature::default());
        key.0[..8].copy_from_slice(&(index as u64).to_le_bytes());
        let name = |text: String| text.try_into().expect("letters and digits make a name");
        let crate::Host { rack, labelled, .. } = self.scenario.hosts[index];
        let zone = labelled.then(|| name(format!("rack{rack}")));
        match (index, host.broadcast) {
            (ORIGIN, Some(broadcast)) => Report::Resume { broadcast, key, proof },
            (ORIGIN, None) => Report::Register(
                Register { key, proof, zone, plan: self.scenario.plan, change: change() }.into(),
            ),
            (_, broadcast) => {
                let holding = if host.is_whole { Holding::Stored } else { Holding::Fetching };
                Report::Join(Box::new(Join {
                    instance: 0,
                    key,
                    proof,
                    profile: Profile { name: name(format!("h{index:06}")), zone, labels: BTreeMap::new() },
                    address: ([127, 0, 0, 1], 0).into(),
                    temporary: false,
                    applied: Vec::new(),
                    holdings: broadcast.map(|broadcast| (broadcast, holding)).into_iter().collect(),
                }))
            }
        }
    }

    pub(super) fn limits(&self) -> BTreeMap<usize, Limit> {
        let tracker = self.tracker.process.as_ref().zip(self.hosts[ORIGIN].broadcast);
        let view = tracker.and_then(|(tracker, broadcast)| tracker.view(broadcast, None, self.now));
        let nodes = view.iter().flat_map(|view| &view.nodes);
        nodes.filter_map(|node| Some((host_named(node.name.as_ref()?), node.limit?))).collect()
    }

    pub(super) fn seal(&self) -> Seal {
        Seal { id: Id([0; 32]), size: self.scenario.size, kind: Kind::File { mode: 0 } }
    }

    pub(super) fn report(&mut self, host: usize, report: Report) {
        if let Some(session) = self.hosts[host].session {
            self.send(ORIGIN, host, Arrival::Report(session, report.into()));
        }
    }

    pub(super) fn hear_report(&mut self, host: usize, session: SessionId, report: Report) {
        let Some(tracker) =
            self.tracker.process.as_mut().filter(|_| self.tracker.sessions.contains_key(&session))
        else {
            return;
        };
        self.tracker.messages += u64::from(self.now >= self.start);
        self.checker.iter_mut().for_each(|checker| checker.reported(host, &report));
        let mut actor = Actor::with_role(if host == ORIGIN { Role::Admin } else { Role::Peer });
        actor.author.address = Some((Ipv4Addr::from_bits(host as u32), 0).into());
        tracker.handle(session, &actor, report, self.now);
        // As in the daemon, reports that arrive together are handled before the next tick.
        self.tracker.wake_at = self.now;
    }

    pub(super) fn tick_tracker(&mut self) {
        let Some(tracker) = &mut self.tracker.process else { return };
        tracker.tick(self.now);
        self.tracker.wake_at = tracker.next_wake();
        while let Some(action) = self.tracker.process.as_mut().and_then(Tracker::poll_action) {
            match action {
                Action::Save(key, record) => drop(self.tracker.records.insert(key, *record)),
                Action::Erase(key) => drop(self.tracker.records.remove(&key)),
                Action::Close(session) => self.end_session(session),
                Action::Info(_) | Action::Warn(_) | Action::Forgotten(_) => {}
                Action::Send(session, order) => {
                    let Some(&host) = self.tracker.sessions.get(&session) else { continue };
                    self.tracker.messages += u64::from(self.now >= self.start);
                    self.check(|checker| checker.ordered(host, &order));
                    if matches!(order, Order::Refused(_)) && self.hosts[ORIGIN].transfer.is_some() {
                        let now = self.now;
                        self.check(|checker| checker.review_loss(now));
                    }
                    self.send(ORIGIN, host, Arrival::Order(session, order.into()));
                }
            }
        }
        self.check(crate::check::Checker::review_orders);
    }

    pub(super) fn end_session(&mut self, session: SessionId) {
        let Some(host) = self.tracker.sessions.remove(&session) else { return };
        if let Some(tracker) = &mut self.tracker.process {
            tracker.disconnected(session, self.now);
            self.tracker.wake_at = self.now;
        }
        let now = self.now;
        self.check(|checker| checker.left(host, now));
        self.send(ORIGIN, host, Arrival::Disconnected(session));
    }

    /// The session that the tracker still takes for this host's.
    pub(super) fn end_sessions_of(&mut self, host: usize) {
        let sessions = self.tracker.sessions.iter().filter(|&(_, &other)| other == host);
        sessions
            .map(|(&session, _)| session)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|session| self.end_session(session));
    }

    pub(super) fn stop_tracker(&mut self) {
        (self.tracker.process, self.tracker.wake_at) = (None, Seconds::INFINITY);
        let now = self.now;
        self.check(|checker| checker.tracker_stopped(now));
        // Nobody is told. Each host finds out at its idle timeout, or from the next tracker.
        for (session, host) in std::mem::take(&mut self.tracker.sessions) {
            let at = self.now + strew_transport::endpoint::IDLE_TIMEOUT.as_secs_f64();
            self.set(at, Timer::Arrival(host, Arrival::Disconnected(session)));
        }
    }

    pub(super) fn start_tracker(&mut self) {
        let tracker = &mut self.tracker;
        tracker.settings.seed = tracker.settings.seed.wrapping_add(1 << 32);
        tracker.process =
            Some(Tracker::new(tracker.settings, tracker.records.values().cloned().collect(), self.now));
        tracker.wake_at = self.now;
        let keep_alive = strew_transport::endpoint::KEEP_ALIVE.as_secs_f64();
        for host in 0..self.hosts.len() {
            if let Some(session) = self.hosts[host].session {
                let at = self.now + keep_alive * (host + 1) as f64 / self.hosts.len() as f64;
                self.set(at, Timer::Arrival(host, Arrival::Disconnected(session)));
            }
        }
    }
}

fn host_named(name: &Name) -> usize {
    name.as_str()[1..].parse().expect("a host's name is a letter and its number")
}

fn change() -> Change {
    Change::new("content".parse().expect("a word is a dest"), Default::default())
}
