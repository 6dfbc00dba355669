//! The broadcasts under way, indexed so that no report and no tick has to look at all of them.

use std::collections::{BTreeMap, BTreeSet};

use strew_protocol::{Seconds, dest::Dest, spec::BroadcastId};

use crate::{
    broadcast::{Broadcast, Sender},
    dest_map,
};

#[derive(Default)]
pub struct Broadcasts {
    all: BTreeMap<BroadcastId, Broadcast>,
    by_dest: BTreeMap<Dest, BTreeSet<BroadcastId>>,
    /// Those that have a sender.
    sends: BTreeSet<BroadcastId>,
    /// Those that may have changed since their last tick. Each of the others is in `wakes` and `wake_of`.
    changed: BTreeSet<BroadcastId>,
    wakes: BTreeSet<(Wake, BroadcastId)>,
    wake_of: BTreeMap<BroadcastId, Wake>,
}

/// The bits of a time that is not negative, which sort as the time does.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Wake(u64);

impl Broadcasts {
    pub fn insert(&mut self, broadcast: Broadcast) {
        let id = broadcast.hold.spec.broadcast;
        self.by_dest.entry(broadcast.hold.dest.clone()).or_default().insert(id);
        if broadcast.sender.is_some() {
            self.sends.insert(id);
        }
        self.changed.insert(id);
        let replaced = self.all.insert(id, broadcast);
        assert!(replaced.is_none(), "a broadcast runs once at a time");
    }

    pub fn remove(&mut self, id: &BroadcastId) -> Option<Broadcast> {
        let broadcast = self.all.remove(id)?;
        let of_dest = self.by_dest.get_mut(&broadcast.hold.dest).expect("each broadcast is indexed");
        of_dest.remove(id);
        if of_dest.is_empty() {
            self.by_dest.remove(&broadcast.hold.dest);
        }
        self.sends.remove(id);
        self.changed.remove(id);
        self.unschedule(*id);
        Some(broadcast)
    }

    pub fn take_sender(&mut self, id: BroadcastId) -> Option<Sender> {
        self.sends.remove(&id);
        self.get_mut(&id)?.sender.take()
    }

    pub fn contains(&self, id: BroadcastId) -> bool {
        self.all.contains_key(&id)
    }

    pub fn get(&self, id: &BroadcastId) -> Option<&Broadcast> {
        self.all.get(id)
    }

    pub fn get_mut(&mut self, id: &BroadcastId) -> Option<&mut Broadcast> {
        if self.contains(*id) && self.changed.insert(*id) {
            self.unschedule(*id);
        }
        self.all.get_mut(id)
    }

    pub fn ids(&self) -> Vec<BroadcastId> {
        self.all.keys().copied().collect()
    }

    pub fn values(&self) -> impl Iterator<Item = &Broadcast> {
        self.all.values()
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut Broadcast> {
        self.changed.extend(self.all.keys());
        self.wakes.clear();
        self.wake_of.clear();
        self.all.values_mut()
    }

    pub fn sends(&self) -> impl ExactSizeIterator<Item = &Broadcast> {
        self.sends.iter().map(|id| &self.all[id])
    }

    pub fn of(&self, dest: &Dest) -> impl Iterator<Item = &Broadcast> {
        self.by_dest.get(dest).into_iter().flatten().map(|id| &self.all[id])
    }

    /// The dests with a broadcast that lie inside this one, or that it lies inside.
    pub fn dests_nesting_with<'a>(&'a self, dest: &'a Dest) -> impl Iterator<Item = &'a Dest> {
        dest_map::nesting_with(&self.by_dest, dest)
    }

    pub fn next_wake(&self) -> Seconds {
        let scheduled = self.wakes.first().map_or(Seconds::INFINITY, |(wake, _)| Seconds::from_bits(wake.0));
        self.changed.iter().filter_map(|id| self.all[id].next_wake()).fold(scheduled, Seconds::min)
    }

    /// Removes the broadcasts that have nothing left to do.
    pub fn take_ended(&mut self) -> Vec<Broadcast> {
        let ended: Vec<_> = self.changed.iter().copied().filter(|id| self.all[id].is_over()).collect();
        ended.iter().filter_map(|id| self.remove(id)).collect()
    }

    /// Calls `tick` for each broadcast that has changed or is due.
    pub fn tick_due(&mut self, now: Seconds, mut tick: impl FnMut(&mut Broadcast)) {
        while let Some(&(wake, id)) = self.wakes.first()
            && wake <= Wake::at(now)
        {
            self.unschedule(id);
            self.changed.insert(id);
        }
        for id in std::mem::take(&mut self.changed) {
            let broadcast = self.all.get_mut(&id).expect("a broadcast leaves the indexes when it ends");
            tick(broadcast);
            let wake = Wake::at(broadcast.next_wake().unwrap_or(Seconds::INFINITY));
            self.wakes.insert((wake, id));
            self.wake_of.insert(id, wake);
        }
    }

    fn unschedule(&mut self, id: BroadcastId) {
        if let Some(wake) = self.wake_of.remove(&id) {
            self.wakes.remove(&(wake, id));
        }
    }
}

impl Wake {
    fn at(time: Seconds) -> Self {
        Self(if time > 0.0 { time.to_bits() } else { 0 })
    }
}
