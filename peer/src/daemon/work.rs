//! Tells the tracker of disk work that takes long, so that it is not taken for a stall.

use std::sync::{Arc, Weak};

use strew_protocol::control::{Report, Work};

#[derive(Default)]
pub struct WorkLog {
    running: Vec<Weak<Work>>,
    /// What the tracker was last told.
    reported: Vec<Work>,
}

impl WorkLog {
    /// The work counts as running until what this returns is dropped.
    pub fn begin(&mut self, work: Work) -> Arc<Work> {
        let guard = Arc::new(work);
        self.running.push(Arc::downgrade(&guard));
        guard
    }

    /// It is asked twice a second, so work that is soon over costs no message.
    pub fn news(&mut self) -> Option<Report> {
        self.running.retain(|work| work.strong_count() > 0);
        let running: Vec<_> =
            self.running.iter().filter_map(|work| Some(Work::clone(&*work.upgrade()?))).collect();
        if running == self.reported {
            return None;
        }
        self.reported.clone_from(&running);
        Some(Report::Working(running))
    }

    /// A tracker knows of no work on a node that has just joined.
    pub fn forget_reported(&mut self) {
        self.reported.clear();
    }
}
