//! When the members of a broadcast are asked what they have measured.

use std::collections::BTreeSet;

use strew_protocol::{Seconds, spec::NodeId};

/// A round is worth its messages once each of a leecher's links has carried a few blocks.
const ROUND_BLOCKS: f64 = 32.0;
const INTERVAL_MIN: Seconds = 0.04;
/// An input that has been idle for long may start to flow at any time.
const INTERVAL_MAX: Seconds = 30.0;
/// A round costs the tracker an answer and a review for each node. This keeps it at 5,000 of them a second.
const INTERVAL_PER_NODE: Seconds = 200e-6;
/// Later rounds take this part of the broadcast's age. One between zones is watched more closely, since a node that
/// fails there holds up a whole stripe.
const AGE_PART: f64 = 1.0 / 4.0;
const AGE_PART_WITH_ZONES: f64 = 1.0 / 32.0;
/// Age alone does not make a round longer than this.
const AGED_INTERVAL_MAX: Seconds = 2.0;
/// The part of a round for which its answers are awaited.
const PATIENCE: f64 = 0.75;

pub struct Polls {
    started: Seconds,
    /// The broadcast's age when the last round began.
    last_age: Seconds,
    /// When the next round starts, or when the one that is open ends without its missing answers.
    due_at: Seconds,
    open: Option<Round>,
}

struct Round {
    next_at: Seconds,
    awaited: BTreeSet<NodeId>,
}

impl Polls {
    pub fn new(now: Seconds) -> Self {
        Self { started: now, last_age: 0.0, due_at: now + INTERVAL_MIN, open: None }
    }

    pub fn due_at(&self) -> Seconds {
        self.due_at
    }

    /// `blocks` is the most that any member held in the last round. `nodes` also counts those that are only sources.
    pub fn start_round(
        &mut self,
        asked: BTreeSet<NodeId>,
        nodes: usize,
        blocks: u32,
        has_zones: bool,
        now: Seconds,
    ) {
        let age = now - self.started;
        let last_age = std::mem::replace(&mut self.last_age, age);
        let for_blocks = (last_age * ROUND_BLOCKS / f64::from(blocks)).min(age / 2.0);
        let for_age = age * if has_zones { AGE_PART_WITH_ZONES } else { AGE_PART };
        let for_nodes = INTERVAL_PER_NODE * nodes as f64;
        let interval = for_blocks.max(for_age.min(AGED_INTERVAL_MAX)).max(for_nodes);
        let interval = interval.clamp(INTERVAL_MIN, INTERVAL_MAX);
        self.due_at = now + PATIENCE * interval;
        self.open = Some(Round { next_at: now + interval, awaited: asked });
    }

    pub fn handle_answer(&mut self, node: NodeId, now: Seconds) {
        if let Some(round) = &mut self.open
            && round.awaited.remove(&node)
            && round.awaited.is_empty()
        {
            self.due_at = now;
        }
    }

    /// Returns those who have not answered, or `None` if no round is open.
    pub fn end_round(&mut self) -> Option<BTreeSet<NodeId>> {
        let round = self.open.take()?;
        self.due_at = round.next_at;
        Some(round.awaited)
    }
}
