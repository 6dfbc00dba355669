//! What one node has yet to catch up on, and how much of that it may fetch at once.

use std::collections::{BTreeMap, BTreeSet};

use strew_protocol::{dest::Dest, spec::BroadcastId};

/// Enough to hide the round trips and syncs of small content.
const WINDOW_BROADCASTS_MAX: usize = 32;
/// However large they are, one is fetched while another is synced.
const WINDOW_BROADCASTS_MIN: usize = 2;
/// More at once would fill no link better, and would only make each dest arrive later.
const WINDOW_BYTES_MAX: u64 = 64 << 20;
/// Content up to this size needs no room among those bytes, so it never waits for large content to end.
const SMALL_BYTES_MAX: u64 = 1 << 20;

/// Each set has at most a few entries for each dest.
#[derive(Default)]
pub struct Backlog {
    /// The dests that the node was fetching when it joined, by size.
    resumed: BTreeSet<(u64, Dest)>,
    /// The other dests that wait for the window, by size.
    queued: BTreeSet<(u64, Dest)>,
    /// The size of each broadcast in the window.
    window: BTreeMap<BroadcastId, u64>,
    /// The dests that are queued again at the node's next retry.
    pub retries: BTreeSet<Dest>,
}

impl Backlog {
    pub fn push(&mut self, dest: Dest, size: u64, is_resumed: bool) {
        let queue = if is_resumed { &mut self.resumed } else { &mut self.queued };
        queue.insert((size, dest));
    }

    pub fn is_empty(&self) -> bool {
        self.resumed.is_empty() && self.queued.is_empty()
    }

    /// Takes the next dest that the window has room for.
    pub fn pop(&mut self) -> Option<Dest> {
        let queue = if self.has_room_for_first(&self.resumed) {
            &mut self.resumed
        } else if self.has_room_for_first(&self.queued) {
            &mut self.queued
        } else {
            return None;
        };
        queue.pop_first().map(|(_, dest)| dest)
    }

    pub fn occupy(&mut self, broadcast: BroadcastId, size: u64) {
        self.window.insert(broadcast, size);
        assert!(self.window.len() <= WINDOW_BROADCASTS_MAX, "only what `pop` gives enters the window");
    }

    pub fn free_unless(&mut self, is_running: impl Fn(BroadcastId) -> bool) {
        self.window.retain(|&broadcast, _| is_running(broadcast));
    }

    fn has_room_for_first(&self, queue: &BTreeSet<(u64, Dest)>) -> bool {
        let Some(&(size, _)) = queue.first() else { return false };
        let bytes = self.window.values().copied().fold(size, u64::saturating_add);
        let has_bytes = size <= SMALL_BYTES_MAX || bytes <= WINDOW_BYTES_MAX;
        self.window.len() < WINDOW_BROADCASTS_MIN || self.window.len() < WINDOW_BROADCASTS_MAX && has_bytes
    }
}
