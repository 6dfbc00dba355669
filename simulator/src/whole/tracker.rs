//! The tracker's process, its records, and its sessions with nodes and commands.

use std::collections::BTreeMap;

use rand::RngExt;
use strew_protocol::{
    Seconds,
    control::{Order, Report},
    features::Hello,
    keys::{Actor, Role},
};
use strew_tracker::{Action, Record, SessionId, Settings, Tracker};
use strew_transport::endpoint::IDLE_TIMEOUT;

use super::World;

/// How often a process without a tracker tries again.
const RETRY_INTERVAL: Seconds = 0.5;

pub type Records = BTreeMap<Vec<u8>, Record>;

#[derive(Default)]
pub struct TrackerHost {
    /// `None` during an outage.
    process: Option<Tracker>,
    pub records: Records,
    pub backup: Option<Records>,
    sessions: BTreeMap<SessionId, Session>,
    wake_at: Option<Seconds>,
}

/// Whom a session is with.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Party {
    Node(usize),
    Sender(u64),
    Errand(u64),
}

/// Each direction keeps its order.
struct Session {
    party: Party,
    last_report_at: Seconds,
    last_order_at: Seconds,
    /// Nothing more crosses it, though its ends may not know that yet.
    is_cut: bool,
}

impl World {
    pub(super) fn is_tracker_up(&self) -> bool {
        self.tracker.process.is_some()
    }

    pub(super) fn start_tracker(&mut self) {
        if !self.is_tracker_up() {
            let settings = Settings { forget_after: 3600.0, seed: self.rng.random() };
            self.tracker.process =
                Some(Tracker::new(settings, self.tracker.records.values().cloned().collect(), self.now));
            self.drain_tracker();
        }
    }

    pub(super) fn stop_tracker(&mut self) {
        self.tracker.process = None;
        self.tracker.wake_at = None;
        self.stop_resolver();
        for (session, Session { party, .. }) in std::mem::take(&mut self.tracker.sessions) {
            let noticed = self.rng.random_range(0.0..2.0);
            self.after(noticed, move |world| world.lose_session(party, session));
        }
    }

    /// `None` if the tracker cannot be reached. The party should try again after a pause.
    pub(super) fn connect(&mut self, party: Party) -> Option<SessionId> {
        if !self.is_tracker_up() || self.reachable_at(party) > self.now {
            return None;
        }
        let session = SessionId(self.new_id());
        self.tracker
            .sessions
            .insert(session, Session { party, last_report_at: 0.0, last_order_at: 0.0, is_cut: false });
        self.send_report(Some(session), Report::Hello(Hello::ours()));
        Some(session)
    }

    pub(super) fn retry(&mut self, step: impl FnOnce(&mut Self) + 'static) {
        self.after(RETRY_INTERVAL, step);
    }

    fn reachable_at(&self, party: Party) -> Seconds {
        if let Party::Node(host) = party { self.hosts[host].cut_until } else { 0.0 }
    }

    pub(super) fn send_report(&mut self, session: Option<SessionId>, report: Report) {
        let Some((session, party)) = session.and_then(|id| Some((id, self.tracker.sessions.get(&id)?.party)))
        else {
            return;
        };
        let earliest = self.reachable_at(party).max(self.now) + self.latency();
        let state = self.tracker.sessions.get_mut(&session).expect("it has just been found");
        state.last_report_at = state.last_report_at.max(earliest);
        let at = state.last_report_at;
        if !state.is_cut {
            self.at(at, move |world| world.receive_report(session, party, report));
        }
    }

    fn receive_report(&mut self, session: SessionId, party: Party, report: Report) {
        if !self.tracker.sessions.contains_key(&session) {
            return;
        }
        if !matches!(report, Report::Blocks { .. } | Report::Hello(_) | Report::Measured { .. }) {
            self.trace(|| format!("{party:?} -> {report:?}"));
        }
        let role = if let Party::Node(_) = party { Role::Peer } else { Role::Admin };
        self.books.note_report(party, &report);
        self.tracker.process.as_mut().expect("only a running tracker has sessions").handle(
            session,
            &Actor::with_role(role),
            report,
            self.now,
        );
        while let Some(action) = self.tracker.process.as_mut().and_then(Tracker::poll_action) {
            if let Action::Save(_, record) = &action {
                self.note_saved(party, record);
            }
            self.perform_for_tracker(action);
        }
        self.drain_tracker();
    }

    /// The party hangs up. Its reports arrive first.
    pub(super) fn close_session(&mut self, session: Option<SessionId>) {
        if let Some((session, state)) = session.and_then(|id| Some((id, self.tracker.sessions.get(&id)?))) {
            self.at(state.last_report_at, move |world| world.end_session(session));
        }
    }

    /// Each end finds out by its idle timeout.
    pub(super) fn cut_session(&mut self, session: Option<SessionId>) {
        if let Some((session, state)) = session.and_then(|id| Some((id, self.tracker.sessions.get_mut(&id)?)))
        {
            state.is_cut = true;
            self.after(IDLE_TIMEOUT.as_secs_f64(), move |world| world.end_session(session));
        }
    }

    fn end_session(&mut self, session: SessionId) {
        let Some(Session { party, last_order_at, .. }) = self.tracker.sessions.remove(&session) else {
            return;
        };
        self.trace(|| format!("{party:?} has left the tracker"));
        self.tracker
            .process
            .as_mut()
            .expect("only a running tracker has sessions")
            .disconnected(session, self.now);
        self.drain_tracker();
        self.at(last_order_at, move |world| world.lose_session(party, session));
    }

    fn lose_session(&mut self, party: Party, session: SessionId) {
        match party {
            Party::Node(host) => self.lose_node_session(host, session),
            Party::Sender(id) => self.lose_sender_session(id, session),
            Party::Errand(id) => self.end_errand(id),
        }
    }

    fn drain_tracker(&mut self) {
        let Some(tracker) = &mut self.tracker.process else { return };
        tracker.tick(self.now);
        let wake_at = tracker.next_wake();
        let actions = Vec::from_iter(std::iter::from_fn(|| tracker.poll_action()));
        if self.tracker.wake_at.is_none_or(|planned| wake_at < planned) {
            self.tracker.wake_at = Some(wake_at);
            self.at(wake_at, move |world| {
                if world.tracker.wake_at.take_if(|planned| *planned == wake_at).is_some() {
                    world.drain_tracker();
                }
            });
        }
        for action in actions {
            self.perform_for_tracker(action);
        }
    }

    fn perform_for_tracker(&mut self, action: Action) {
        match action {
            Action::Save(key, record) => {
                self.tracker.records.insert(key, *record);
            }
            Action::Erase(key) => {
                self.tracker.records.remove(&key);
            }
            Action::Close(session) => self.after(0.0, move |world| world.end_session(session)),
            Action::Info(text) | Action::Warn(text) => self.trace(|| format!("tracker: {text}")),
            Action::Forgotten(_) => {}
            Action::Send(session, order) => self.send_order(session, order),
        }
    }

    fn send_order(&mut self, session: SessionId, order: Order) {
        let Some(party) = self.tracker.sessions.get(&session).map(|state| state.party) else { return };
        if !matches!(order, Order::Measure { .. }) {
            self.trace(|| format!("{party:?} <- {order:?}"));
        }
        self.check_order(party, &order);
        let earliest = self.reachable_at(party).max(self.now) + self.latency();
        let state = self.tracker.sessions.get_mut(&session).expect("it has just been found");
        state.last_order_at = state.last_order_at.max(earliest);
        let at = state.last_order_at;
        if !state.is_cut {
            self.at(at, move |world| match party {
                Party::Node(host) => world.order_node(host, session, order),
                Party::Sender(id) => world.order_sender(id, session, order),
                Party::Errand(id) => world.order_errand(id, order),
            });
        }
    }
}
