//! Whether a node that is waited for gets anywhere, and if not, what it is doing and for how long.

use strew_protocol::{
    Seconds,
    control::{Activity, Complaint, Summary, TargetState, Wait},
    spec::NodeId,
};

/// How long links may fail, with no block arriving, before it counts as having no path.
pub const NO_PATH_TIMEOUT: Seconds = 30.0;
/// A shorter pause is ordinary, and is not shown.
const STALL_SHOWN_AFTER: Seconds = 5.0;
/// Nodes report each second, and the tracker looks each second, so a healthy node may seem idle for this long.
const REPORT_LAG: Seconds = 2.0;
/// A node that cannot make its links complains several times within this.
const COMPLAINT_LIFETIME: Seconds = 15.0;
/// A node that stays starved says so again within this time.
const STARVED_FOR: Seconds = 5.0;

/// Of one node in one broadcast or errand.
#[derive(Default)]
pub struct Watch {
    /// What it has been doing since it last got somewhere, and for how long. `None` while nothing is its own fault.
    pause: Option<(Activity, Seconds)>,
    seen: Summary,
    complained_at: Option<Seconds>,
    starved_at: Option<Seconds>,
    pub failed_links: FailedLinks,
    /// It has stored the whole content, and has only to put it in place.
    pub has_stored: bool,
}

/// Links that have failed one after another, with no block arriving in between.
#[derive(Default)]
pub struct FailedLinks(Option<Streak>);

struct Streak {
    first_at: Seconds,
    last_at: Seconds,
    /// Whom the last link was to come from.
    source: NodeId,
}

impl Watch {
    /// Returns whether the node has got somewhere since the last call.
    pub fn take_progress(&mut self, summary: Summary) -> bool {
        let before = std::mem::replace(&mut self.seen, summary);
        // A tree's empty files and folders take disk time, and add no bytes.
        let has_progressed = summary.held_bytes > before.held_bytes || summary.disk_ms > before.disk_ms;
        // Blocks that arrive and are not stored show that the fault is not the network's.
        if has_progressed || summary.fetched_bytes > before.fetched_bytes {
            self.failed_links.clear();
        }
        has_progressed
    }

    /// Counts `elapsed` towards the activity, which starts anew if it is not the one from before.
    pub fn advance(&mut self, activity: Option<Activity>, elapsed: Seconds) {
        let so_far = self.pause.filter(|&(before, _)| Some(before) == activity).map_or(0.0, |(_, time)| time);
        self.pause = activity.map(|activity| (activity, so_far + elapsed));
    }

    pub fn note_complaint(&mut self, complaint: Complaint, now: Seconds) {
        self.complained_at = Some(now);
        if complaint == Complaint::Starved {
            self.starved_at = Some(now);
        }
    }

    /// Whether it is ready for blocks, and its sources have none for it.
    pub fn is_starved(&self, now: Seconds) -> bool {
        self.starved_at.is_some_and(|at| now - at < STARVED_FOR)
    }

    pub fn is_stalled(&self) -> bool {
        self.activity() == Some(Activity::Stalled)
    }

    /// Whether the node's daemon is known to be running, and to be looking for blocks.
    pub fn is_complaining(&self, now: Seconds) -> bool {
        self.complained_at.is_some_and(|at| now - at < COMPLAINT_LIFETIME)
    }

    pub fn activity(&self) -> Option<Activity> {
        self.pause.map(|(activity, _)| activity)
    }

    /// Whether the present activity has surely lasted this long.
    pub fn has_lasted(&self, limit: Seconds) -> bool {
        self.pause.is_some_and(|(_, time)| time >= limit + REPORT_LAG)
    }

    /// The pause, if it is worth showing.
    pub fn wait(&self) -> Option<Wait> {
        let (activity, time) = self.pause?;
        let is_shown = activity != Activity::Stalled || time >= STALL_SHOWN_AFTER;
        is_shown.then_some(Wait { activity, seconds: time as u32 })
    }

    /// The state as commands are told it.
    pub fn shown(&self, state: &TargetState) -> TargetState {
        match self.wait() {
            Some(wait) if *state == TargetState::Fetching => TargetState::Waiting(wait),
            _ => state.clone(),
        }
    }
}

impl FailedLinks {
    pub fn add(&mut self, source: NodeId, now: Seconds) {
        let first_at = self.current(now).map_or(now, |streak| streak.first_at);
        self.0 = Some(Streak { first_at, last_at: now, source });
    }

    pub fn clear(&mut self) {
        self.0 = None;
    }

    /// The last source that was tried, once links have kept failing for [`NO_PATH_TIMEOUT`].
    pub fn unreachable(&self, now: Seconds) -> Option<NodeId> {
        self.current(now)
            .filter(|streak| now - streak.first_at >= NO_PATH_TIMEOUT)
            .map(|streak| streak.source)
    }

    fn current(&self, now: Seconds) -> Option<&Streak> {
        self.0.as_ref().filter(|streak| now - streak.last_at < COMPLAINT_LIFETIME)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unbroken_run_of_failures_means_no_path() {
        let unreachable_after = |times: &[Seconds]| {
            let mut links = FailedLinks::default();
            times.iter().for_each(|&at| links.add(NodeId(7), at));
            links.unreachable(35.0)
        };
        assert_eq!(unreachable_after(&[3.0, 13.0, 23.0, 33.0]), Some(NodeId(7)));
        assert_eq!(unreachable_after(&[13.0, 23.0, 33.0]), None);
        assert_eq!(unreachable_after(&[3.0, 23.0, 33.0]), None);
        assert_eq!(unreachable_after(&[3.0, 13.0]), None);
    }
}
