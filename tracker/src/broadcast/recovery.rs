//! Finds the blocks that the origin of a pipe or URL has forgotten, or shows that they are lost.
//!
//! The tracker does not know who holds which block. So when every member is starved, it starts a
//! search: the origin stops reading, and the members form a ring, which brings every block that is
//! left to all of them. Either one then holds all that has been read, and the send goes on, or they
//! all come to rest short of that, and it fails.

use std::collections::BTreeMap;

use strew_protocol::{
    Seconds,
    control::{COPIES_TO_PAUSE, Order, TargetState},
    spec::NodeId,
};

use super::{Broadcast, Member, TARGET_GRACE};
use crate::outbox::Outbox;

/// Members and the origin report each second, so the tracker's byte counts are current after this long.
const REPORT_DELAY: Seconds = 2.5;
/// A member that gets other blocks, but not one that it has complained of, says so again within this time.
const STARVED_FOR: Seconds = 10.0;
/// How long a ring must be at rest. It exceeds the 8 s in which a silent node or origin is noticed.
const REST: Seconds = 10.0;
const LOST: &str = "blocks of this send are lost: its input cannot be read twice, and the nodes that held them \
                    have failed or are down; run it again";

pub struct Recovery {
    starved: BTreeMap<NodeId, Starved>,
    /// Until then, a member that is out of touch may return with its blocks.
    awaits_until: Seconds,
    search: Option<Search>,
}

/// A member's last complaint that it is starved.
struct Starved {
    at: Seconds,
    /// The one before it still held. A single one may be no more than a hiccup of the origin.
    is_repeated: bool,
}

impl Starved {
    fn still_holds(&self, member: &Member, now: Seconds) -> bool {
        member.trace.gained_at < self.at || now < self.at + STARVED_FOR
    }
}

struct Search {
    started: Seconds,
    /// When a link, or the number of bytes read, last changed.
    changed_at: Seconds,
    read_bytes: u64,
}

impl Recovery {
    /// A tracker that has just started does not know yet who is out of touch.
    pub fn new(now: Seconds) -> Self {
        Self { starved: BTreeMap::new(), awaits_until: now + TARGET_GRACE, search: None }
    }

    pub fn handle_departure(&mut self, id: NodeId, state: &TargetState, now: Seconds) {
        self.starved.remove(&id);
        if *state == TargetState::Away {
            self.awaits_until = now + TARGET_GRACE;
        }
    }

    pub fn handle_new_links(&mut self, now: Seconds) {
        if let Some(search) = &mut self.search {
            search.changed_at = now;
        }
    }
}

impl Broadcast {
    /// Returns whether the member should try another source.
    pub(super) fn handle_starved(&mut self, id: NodeId, now: Seconds) -> bool {
        let Some(member) = self.members.get(&id) else { return false };
        if !self.hold.spec.plan.spooled || !self.may_lack_blocks(member, now) {
            return false;
        }
        let is_repeated = self.recovery.starved.get(&id).is_some_and(|last| last.still_holds(member, now));
        self.recovery.starved.insert(id, Starved { at: now, is_repeated });
        self.recovery.search.is_none()
    }

    /// How many peers must hold a block before the origin forgets it.
    pub(super) fn copies(&self) -> u8 {
        if self.recovery.search.is_some() {
            return COPIES_TO_PAUSE;
        }
        let is_working =
            |member: &&Member| matches!(member.target.state, TargetState::Fetching | TargetState::Delivered);
        self.members.values().filter(is_working).take(2).count().max(1) as u8
    }

    /// Takes the next step, if a send of a pipe or URL is short of blocks.
    pub(super) fn recover(&mut self, now: Seconds, out: &mut Outbox) {
        if !self.hold.spec.plan.spooled {
            return;
        }
        let sender = self.sender.as_ref().filter(|sender| sender.session.is_some());
        let Some(sender) = sender.filter(|_| !self.graph.has_holder()) else { return self.end_search(now) };
        let (session, read_bytes) = (sender.session, sender.read_bytes);
        if !self.graph.has_origin() {
            // The holders that took its place have gone, and it may have the only copy of its last blocks.
            self.add_origin();
            self.settle.ask(now);
        }
        let Some(search) = &mut self.recovery.search else {
            if self.are_all_starved(now) {
                self.recovery.search = Some(Search { started: now, changed_at: now, read_bytes });
                self.graph.form_ring();
                self.settle.ask(now);
            }
            return;
        };
        if std::mem::replace(&mut search.read_bytes, read_bytes) != read_bytes {
            search.changed_at = now;
        }
        let (started, changed_at) = (search.started, search.changed_at);
        let most = self.fetching().map(|(_, member)| member.target.summary.held_bytes).max();
        if most.is_none_or(|held_bytes| held_bytes >= read_bytes) {
            if started + REPORT_DELAY <= now {
                self.end_search(now);
            }
        } else if self.recovery.awaits_until <= now && self.is_ring_at_rest(changed_at) {
            // The origin unregisters. If it misses this order, another search gives it again.
            out.send(session, Order::Refused(LOST.into()));
            self.end_search(now);
        }
    }

    fn end_search(&mut self, now: Seconds) {
        if self.recovery.search.take().is_some() {
            self.recovery.starved.clear();
            self.graph.start_over(&self.hold.spec.plan);
            self.settle.ask(now);
        }
    }

    /// False for a member that only waits for more input. While blocks flow, the counts are too old to tell.
    fn may_lack_blocks(&self, member: &Member, now: Seconds) -> bool {
        let is_behind = |read_bytes| member.target.summary.held_bytes < read_bytes;
        member.rate(now) > 0.0 || self.sender.as_ref().is_none_or(|sender| is_behind(sender.read_bytes))
    }

    fn are_all_starved(&self, now: Seconds) -> bool {
        let is_starved = |(id, member): (&NodeId, &Member)| {
            let last = self.recovery.starved.get(id);
            last.is_some_and(|last| last.is_repeated && last.still_holds(member, now))
                && self.may_lack_blocks(member, now)
        };
        self.fetching().next().is_some() && self.fetching().all(is_starved)
    }

    /// Whether all members hold the same, and each has said so long after anything last changed.
    fn is_ring_at_rest(&self, changed_at: Seconds) -> bool {
        let since = self.fetching().map(|(_, member)| member.trace.gained_at).fold(changed_at, f64::max);
        let held = || self.fetching().map(|(_, member)| member.target.summary.held_bytes);
        let is_starved = |id| self.recovery.starved.get(id).is_some_and(|last| since + REST <= last.at);
        self.graph.is_closed_ring()
            && held().min() == held().max()
            && self.fetching().all(|(id, _)| is_starved(id))
    }
}
