//! The tracker's decisions: reports and `now` go in, actions come out.

mod availability;
mod catch_up;
mod conditions;
mod controls;
mod dispatch;
mod errands;
mod exams;
mod finds;
mod forgetting;
mod healing;
mod health;
mod hidden;
mod looks;
mod nodes;
mod objects;
mod overtaking;
mod restores;
mod sends;
mod staging;
mod stalls;
mod switches;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use strew_protocol::{
    Invalid, Seconds,
    control::{Change, Hold, Order, Profile, Report, TargetState},
    features::{Feature, Features},
    history::{Annotation, Command, Event, Verdict},
    keys::{Actor, Author},
    name::{self, Name},
    object::ObjectHolding,
    printable,
    spec::{BroadcastId, NodeId},
    units,
};

use self::{
    availability::Unavailable,
    errands::{Errand, Happening},
    finds::OpenFinds,
    forgetting::Forgetting,
};
pub use self::{conditions::Conditions, overtaking::is_ended_by_removal};
use crate::{
    broadcast::Broadcast,
    broadcasts::Broadcasts,
    history::History,
    membership::Membership,
    outbox::{Action, Outbox, Record, RecordKey, SessionId},
    queries,
    rate_rules::RateRules,
    versions::Versions,
    views::{Interruption, Past},
};

/// Peers notice a new tracker at their next keep-alive, and have joined by this time.
const RECOVERY: Seconds = 4.0;
const HOUSEKEEPING_INTERVAL: Seconds = 1.0;

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// How long a dead node still counts as a target, and keeps its name.
    pub forget_after: Seconds,
    pub seed: u64,
}

pub struct Tracker {
    settings: Settings,
    nodes: Membership,
    versions: Versions,
    broadcasts: Broadcasts,
    sessions: BTreeMap<SessionId, Party>,
    clients: BTreeMap<SessionId, Client>,
    errands: BTreeMap<SessionId, Errand>,
    /// Sessions that wait for this many live peers.
    watchers: BTreeMap<SessionId, u32>,
    recovered_at: Seconds,
    /// The requests that waited for `recovered_at` have been answered.
    has_recovered: bool,
    housekeeping_at: Seconds,
    /// The nodes whose catching up may be able to go on. It is empty between calls.
    windows_to_fill: BTreeSet<NodeId>,
    unavailable: Unavailable,
    open_finds: OpenFinds,
    forgetting: Forgetting,
    hidden: hidden::Hidden,
    objects: objects::Objects,
    /// Sessions that run `doctor`, with the nodes that have yet to answer.
    exams: BTreeMap<SessionId, BTreeSet<NodeId>>,
    past: Past,
    history: History,
    rate_rules: RateRules,
    /// When the records last came from a backup.
    restored_at: Seconds,
    rng: ChaCha8Rng,
    out: Outbox,
}

/// Whom a session speaks for. It can speak for nobody else.
#[derive(Clone, Copy)]
enum Party {
    Node(NodeId),
    Origin(BroadcastId),
}

/// What a session has said about itself. One of wire version 1 says nothing.
#[derive(Default)]
struct Client {
    features: Features,
    release: Option<String>,
    /// For the change that follows.
    annotation: Annotation,
    stall_timeout: Option<Seconds>,
    /// For the `Join` that follows.
    objects: Vec<(Hold, ObjectHolding)>,
}

impl Tracker {
    /// `records` are those saved and not erased so far. `now` is Unix time.
    pub fn new(settings: Settings, records: Vec<Record>, now: Seconds) -> Self {
        let (mut rng, mut out) = (ChaCha8Rng::seed_from_u64(settings.seed), Outbox::default());
        let (mut ledger, mut nodes, mut versions, mut sends) =
            (None, Membership::default(), Vec::new(), Vec::new());
        let mut history = Vec::new();
        let mut notes = Vec::new();
        let mut rate_rules = Vec::new();
        let mut restores = Vec::new();
        let mut ahead = Vec::new();
        for record in records {
            match record {
                Record::Ledger(number) => ledger = Some(number),
                Record::Node(node) => nodes.restore(node, now),
                Record::Change(change) => versions.push(change),
                Record::Send(send) => sends.push(send),
                // The driver enforces these.
                Record::Revoked(_) => {}
                Record::History(record) => history.push(record),
                Record::Note(broadcast, note) => notes.push((broadcast, note)),
                Record::RateRule(rule) => rate_rules.push(rule),
                Record::Restore(restore) => restores.push(restore),
                Record::MayBeAhead(id) => ahead.push(id),
            }
        }
        for id in ahead {
            match nodes.get_mut(id) {
                Some(node) => node.may_be_ahead = true,
                None => out.erase(RecordKey::MayBeAhead(id)),
            }
        }
        let ledger = ledger.unwrap_or_else(|| {
            let ledger = rng.random();
            out.save(Record::Ledger(ledger));
            ledger
        });
        let mut versions = Versions::new(ledger, versions);
        sends.iter().for_each(|send| versions.note_serial(send.serial()));
        for (broadcast, note) in notes {
            versions.restore_note(broadcast, note, &mut out);
        }
        let recovered_at = now + RECOVERY;
        let mut broadcasts = Broadcasts::default();
        for send in sends {
            let id = send.spec.broadcast;
            let mut broadcast = Broadcast::for_send(send, TargetState::Away, rng.random(), now);
            broadcast.hold.version = versions.get(id).and_then(|record| record.version());
            broadcast.hold_links_until(recovered_at);
            broadcasts.insert(broadcast);
        }
        let history = History::new(history, |send| broadcasts.contains(send), &mut out);
        let (sessions, errands, watchers) = Default::default();
        let mut tracker = Self {
            settings,
            nodes,
            versions,
            broadcasts,
            sessions,
            clients: BTreeMap::new(),
            errands,
            watchers,
            recovered_at,
            has_recovered: false,
            housekeeping_at: now,
            windows_to_fill: BTreeSet::new(),
            unavailable: Unavailable::default(),
            open_finds: OpenFinds::default(),
            forgetting: Forgetting::default(),
            hidden: Default::default(),
            objects: Default::default(),
            exams: BTreeMap::new(),
            past: Past::default(),
            history,
            rate_rules: RateRules::new(rate_rules),
            restored_at: Seconds::NEG_INFINITY,
            rng,
            out,
        };
        for restore in restores {
            tracker.take_up_restore(restore, now);
        }
        for dest in Vec::from_iter(tracker.versions.dests().cloned()) {
            tracker.consider_forgetting(&dest);
        }
        tracker
    }

    pub fn ledger(&self) -> u64 {
        self.versions.ledger
    }

    /// The node that has joined on this session, unless it is a temporary peer.
    pub fn node_of(&self, session: SessionId) -> Option<(Profile, SocketAddr)> {
        let &Party::Node(id) = self.sessions.get(&session)? else { return None };
        self.nodes
            .get(id)
            .filter(|node| !node.temporary)
            .map(|node| (node.record.profile.clone(), node.record.address))
    }

    /// The driver has checked the proof of any key that the report claims.
    pub fn handle(&mut self, session: SessionId, actor: &Actor, report: Report, now: Seconds) {
        let is_question = report.is_question();
        if let Err(Invalid(why)) = self.dispatch(session, actor, report, now) {
            // Only questions are paced, so other reports could flood the log.
            if is_question {
                self.out.warn(refusal_line(&actor.author, &why));
            }
            self.out.send(session, Order::Refused(why));
        }
        self.fill_windows(now);
    }

    /// Adds a change that has ended to the history.
    pub fn record(&mut self, author: &Author, event: Event, result: (Verdict, String), now: Seconds) {
        self.history.add(author, event, result, now, &mut self.out);
    }

    /// What the history says of a change that this session has asked for.
    fn event_of(&self, session: SessionId, command: Command, change: &Change) -> Event {
        Event {
            dest: Some(change.dest.clone()),
            selector: Some(change.selector.to_string()),
            annotation: self
                .clients
                .get(&session)
                .map(|client| client.annotation.clone())
                .unwrap_or_default(),
            ..Event::new(command)
        }
    }

    pub fn disconnected(&mut self, session: SessionId, now: Seconds) {
        self.clients.remove(&session);
        self.watchers.remove(&session);
        self.drop_errand(session, now);
        self.exams.remove(&session);
        match self.sessions.remove(&session) {
            Some(Party::Node(id)) => {
                self.nodes.leave(id, now);
                self.open_finds.remove_node(id);
                self.forgetting.review_held();
                self.note_released(id, None);
                self.tell_errands(id, &Happening::Left, now);
                self.broadcasts
                    .values_mut()
                    .for_each(|broadcast| broadcast.drop_node(id, TargetState::Away, now));
            }
            Some(Party::Origin(id)) => {
                self.with(id, |broadcast| broadcast.lose_origin(now));
            }
            None => {}
        }
    }

    /// Notes since when nothing has come over a session, or that something has. It is shown, and decides nothing.
    pub fn note_silence(&mut self, session: SessionId, since: Option<Seconds>) {
        let silent_since = match self.sessions.get(&session) {
            Some(&Party::Node(id)) => self.nodes.get_mut(id).map(|node| &mut node.silent_since),
            Some(Party::Origin(id)) => {
                let sender = self.broadcasts.get_mut(id).and_then(|broadcast| broadcast.sender.as_mut());
                sender.map(|sender| &mut sender.silent_since)
            }
            None => None,
        };
        if let Some(silent_since) = silent_since {
            *silent_since = since;
        }
    }

    /// When [`Self::tick`] has work next. Any other call may move it closer.
    pub fn next_wake(&self) -> Seconds {
        let recovery_end = if self.has_recovered { Seconds::INFINITY } else { self.recovered_at };
        self.broadcasts.next_wake().min(self.housekeeping_at).min(recovery_end)
    }

    pub fn tick(&mut self, now: Seconds) {
        if !self.has_recovered && self.recovered_at <= now {
            self.has_recovered = true;
            self.answer_all_finds(now);
            self.answer_early_wants(now);
        }
        let is_due = self.housekeeping_at <= now;
        if is_due {
            // Time in which the tracker itself was held up counts against no node.
            let elapsed = HOUSEKEEPING_INTERVAL + (now - self.housekeeping_at).min(HOUSEKEEPING_INTERVAL);
            self.housekeeping_at = now + HOUSEKEEPING_INTERVAL;
            if self.nodes.forget(|_, left_at| left_at + self.settings.forget_after < now, &mut self.out) {
                self.forgetting.review_held();
            }
            self.broadcasts.values_mut().for_each(|broadcast| broadcast.review(now));
            let has_expired = |b: &Broadcast| {
                b.sender.as_ref().is_some_and(|s| s.session.is_none() && s.lease_until <= now)
            };
            let sends: Vec<_> =
                self.broadcasts.sends().map(|b| (b.hold.spec.broadcast, has_expired(b))).collect();
            for (id, has_expired) in sends {
                if has_expired {
                    self.with(id, Broadcast::note_sender_lost);
                    self.unregister(id, now);
                }
                self.call_off_if_lost(id, now);
            }
            self.watch_members(elapsed, now);
            self.give_up_on_targets(now);
            self.end_hopeless_fetches(now);
            self.watch_errands(elapsed, now);
            self.review_errands(now);
            self.retry_due(now);
            self.sweep_hidden(now);
            self.review_objects(elapsed, now);
            self.forget_removed(now);
            let catching_up = self.nodes.all().filter(|(_, node)| !node.backlog.is_empty());
            self.windows_to_fill.extend(catching_up.map(|(id, _)| id));
        }
        self.advance_stagings(now);
        self.fill_windows(now);
        self.report_errands(is_due);
        for broadcast in self.broadcasts.take_ended() {
            self.release_held_back(&broadcast);
            self.consider_forgetting(&broadcast.hold.dest);
            self.past.add(&broadcast, &self.nodes, now);
        }
        self.broadcasts.tick_due(now, |broadcast| broadcast.tick(&mut self.nodes, now, &mut self.out));
    }

    fn fill_windows(&mut self, now: Seconds) {
        while let Some(id) = self.windows_to_fill.pop_first() {
            self.fill_window(id, now);
        }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.out.0.pop_front()
    }

    /// Whether the session has said that it has the feature.
    pub fn client_has(&self, session: SessionId, feature: Feature) -> bool {
        self.clients.get(&session).is_some_and(|client| client.features.has(feature))
    }

    fn node_has(&self, id: NodeId, feature: Feature) -> bool {
        self.nodes.session(id).is_some_and(|session| self.client_has(session, feature))
    }

    fn with(&mut self, id: BroadcastId, change: impl FnOnce(&mut Broadcast)) {
        self.broadcasts.get_mut(&id).map(change);
    }

    fn interrupt(&mut self, id: BroadcastId, interruption: Interruption) {
        self.with(id, |broadcast| broadcast.interruption = Some(interruption));
    }

    fn answer_watchers(&mut self) {
        let alive = self.nodes.alive();
        for (session, _) in self.watchers.extract_if(.., |_, wanted| *wanted <= alive) {
            if self.nodes.racks().are_known() {
                self.out.send(session, Order::Racks(queries::racks(&self.nodes)));
            }
            self.out.send(session, Order::PeerDetails(queries::peer_details(&self.nodes)));
            self.out.send(session, Order::Peers(queries::peers(&self.nodes)));
        }
    }

    fn replace_session(&mut self, old: Option<SessionId>, now: Seconds) {
        if let Some(old) = old {
            self.disconnected(old, now);
            self.out.close(old);
        }
    }
}

/// How the log tells of a request that has been turned down.
pub fn refusal_line(author: &Author, why: &str) -> String {
    format!("refused a request by {author}: {}", printable(why))
}

/// What the history says of a change to these nodes. Each comes with whether it is done.
fn result_of<'a>(nodes: impl Iterator<Item = (&'a Name, bool)>) -> (Verdict, String) {
    let (done, others): (Vec<_>, Vec<_>) = nodes.partition(|&(_, is_done)| is_done);
    let all = done.len() + others.len();
    let remark = match name::fold(others.into_iter().map(|(name, _)| name)) {
        names if names.is_empty() => format!("on {}", units::count(all, "node")),
        names => format!("on {} of {}; not on {names}", done.len(), units::count(all, "node")),
    };
    (Verdict::of(done.len(), all), remark)
}
