//! Answers nodes that want content which they have no order for, at once or when there is an answer.

use std::collections::{BTreeMap, BTreeSet};

use strew_protocol::{
    Seconds,
    control::{Found, Hold, Order, Wanted},
    features::Feature,
    spec::{BroadcastId, NodeId},
};

use super::Tracker;

/// The requests of one node that may wait for a late answer.
const OPEN_FINDS_MAX: usize = 16_384;

/// The requests that have been answered with `NotYet`, and that their nodes will not repeat.
#[derive(Default)]
pub struct OpenFinds {
    by_node: BTreeMap<NodeId, BTreeMap<u64, Wanted>>,
    by_wanted: BTreeMap<Wanted, BTreeSet<(NodeId, u64)>>,
}

impl OpenFinds {
    /// Returns false if the node has too many.
    fn insert(&mut self, id: NodeId, request: u64, what: Wanted) -> bool {
        let requests = self.by_node.entry(id).or_default();
        if requests.len() >= OPEN_FINDS_MAX {
            return false;
        }
        requests.insert(request, what.clone());
        self.by_wanted.entry(what).or_default().insert((id, request));
        true
    }

    fn remove(&mut self, id: NodeId, request: u64) {
        if let Some(what) = self.by_node.get_mut(&id).and_then(|requests| requests.remove(&request)) {
            self.unindex(id, request, &what);
        }
    }

    pub fn remove_node(&mut self, id: NodeId) {
        for (request, what) in self.by_node.remove(&id).unwrap_or_default() {
            self.unindex(id, request, &what);
        }
    }

    fn unindex(&mut self, id: NodeId, request: u64, what: &Wanted) {
        let askers = self.by_wanted.get_mut(what).expect("each request is in both maps");
        askers.remove(&(id, request));
        if askers.is_empty() {
            self.by_wanted.remove(what);
        }
    }
}

impl Tracker {
    pub(super) fn handle_find(&mut self, id: NodeId, request: u64, what: Wanted, now: Seconds) {
        self.open_finds.remove(id, request);
        let mut answer = self.find(id, &what, now);
        if answer == Found::NotYet
            && self.node_has(id, Feature::LateAnswers)
            && !self.open_finds.insert(id, request, what)
        {
            answer =
                Found::Failed(format!("{OPEN_FINDS_MAX} gets are waiting on this node; try again later"));
        }
        self.out.send(self.nodes.session(id), Order::Found { request, answer });
    }

    /// Answers the open requests for `what`, if there is more to say than `NotYet`.
    pub(super) fn answer_finds(&mut self, what: &Wanted, now: Seconds) {
        let Some(askers) = self.open_finds.by_wanted.get(what).cloned() else { return };
        let best = self.best_available(what);
        for (id, request) in askers {
            let answer = self.offer(id, what, best.clone(), now);
            if answer != Found::NotYet {
                self.open_finds.remove(id, request);
                self.out.send(self.nodes.session(id), Order::Found { request, answer });
            }
        }
    }

    /// As [`Self::answer_finds`], for each way in which this content can be named.
    pub(super) fn answer_finds_of_content(&mut self, broadcast: BroadcastId, now: Seconds) {
        if self.open_finds.by_wanted.is_empty() {
            return;
        }
        let Some(Hold { dest, version: Some(version), .. }) =
            self.versions.get(broadcast).and_then(|record| record.hold())
        else {
            return;
        };
        let by_number = Wanted::Version(dest.clone(), version.number);
        for what in [Wanted::Dest(dest), by_number, Wanted::Id(version.seal.id), Wanted::Broadcast(broadcast)]
        {
            self.answer_finds(&what, now);
        }
    }

    pub(super) fn answer_all_finds(&mut self, now: Seconds) {
        for what in Vec::from_iter(self.open_finds.by_wanted.keys().cloned()) {
            self.answer_finds(&what, now);
        }
    }

    pub(super) fn find(&mut self, id: NodeId, what: &Wanted, now: Seconds) -> Found {
        self.offer(id, what, self.best_available(what), now)
    }

    /// It looks at every node.
    fn best_available(&self, what: &Wanted) -> Option<Hold> {
        let is_held = |hold: &Hold| self.nodes.live_holders(hold.spec.broadcast).next().is_some();
        let is_worth_trying = |hold: &Hold| {
            let broadcast = hold.spec.broadcast;
            !self.unavailable.is_hopeless(broadcast) && self.nodes.live_sources(broadcast).next().is_some()
        };
        let intact = self.versions.find(what).find(is_held);
        intact.or_else(|| self.versions.find(what).find(is_worth_trying))
    }

    fn offer(&mut self, id: NodeId, what: &Wanted, best: Option<Hold>, now: Seconds) -> Found {
        let Some(hold) = best else { return self.explain_absence(what, now) };
        if !self.nodes.get(id).is_some_and(|node| node.holds(hold.spec.broadcast)) {
            self.enlist(&hold, id, false, now);
            let running = self.broadcasts.get(&hold.spec.broadcast);
            if let Some(why) = running.and_then(|broadcast| self.missing_path(broadcast, id, now)) {
                return Found::Failed(why);
            }
        }
        Found::Here(hold.into())
    }

    fn explain_absence(&self, what: &Wanted, now: Seconds) -> Found {
        let best = self.versions.find(what).next();
        let is_coming = match what {
            Wanted::Dest(dest) => self.broadcasts.of(dest).any(|broadcast| broadcast.hold.version.is_none()),
            _ => false,
        };
        if is_coming || now < self.recovered_at && best.is_some() {
            return Found::NotYet;
        }
        Found::Failed(match (best, what) {
            (None, Wanted::Broadcast(_)) => return Found::Gone,
            (Some(hold), _) if hold.dest.publisher().is_some() => {
                format!("no live node holds {}: its publisher has ended, or is down", hold.dest)
            }
            (Some(hold), _) => format!(
                "no live node holds version {} of {}; start one that does, or send it again",
                hold.version.map_or(0, |version| version.number),
                hold.dest
            ),
            (None, Wanted::Dest(dest)) if self.versions.is_known(dest) => format!("{dest} has been removed"),
            (None, Wanted::Dest(dest)) if !self.versions.ids_abbreviated_by(dest).is_empty() => {
                format!("several ids start with {dest}; give more digits, from `strew ls --json`")
            }
            (None, Wanted::Version(dest, number)) => {
                format!("{dest} has no version {number}; `strew ls {dest}` lists them")
            }
            (None, Wanted::Dest(dest)) => {
                format!("nothing has been sent to {dest}; `strew ls` lists the dests")
            }
            (None, _) => "no version has this id; `strew ls` lists the versions".into(),
        })
    }
}
