//! A source of 0.1.0 passes pages on without their times. A leecher that has had such pages asks its other sources for
//! the times, before it calls the content complete.

use strew_protocol::{Seconds, link::ToSource};

use super::Leecher;
use crate::transfer::{Action, Shared};

/// Files are of more use with the wrong times than not at all.
const TIMES_TIMEOUT: Seconds = 2.0;

pub struct MissingTimes {
    pub first_page: u32,
    pub deadline: Option<Seconds>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Asking {
    NotYet,
    Asked,
    Answered,
}

impl Leecher {
    /// Call it once every wanted block is stored, until it says no.
    pub(in crate::transfer) fn awaits_times(&mut self, shared: &mut Shared) -> bool {
        let Some(missing) = &mut self.missing_times else { return false };
        let deadline = *missing.deadline.get_or_insert(shared.now + TIMES_TIMEOUT);
        let mut awaits = false;
        for link in &mut self.links {
            if link.has_version_2 && link.times == Asking::NotYet {
                link.times = Asking::Asked;
                shared.act(Action::ToSource(link.id, ToSource::WantTimes { first: missing.first_page }));
            }
            awaits |= link.times == Asking::Asked || link.heard_at.is_none();
        }
        if awaits && shared.now < deadline {
            shared.wake_leecher(deadline);
            return true;
        }
        false
    }
}
