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

#[cfg(test)]
mod tests {
    use strew_protocol::{
        control::Contact,
        link::ToLeecher,
        spec::{NodeId, Plan, Share, Strategy},
    };

    use super::*;
    use crate::transfer::{Event, LinkId, Transfer};

    const RELEASED: LinkId = LinkId(1);
    const NEWER: LinkId = LinkId(2);

    /// It has its only block, whose page has come without times.
    fn waiting_transfer() -> Transfer {
        let contact = |node| Contact {
            node: NodeId(node),
            address: ([127, 0, 0, 1], 1).into(),
            share: Share::ALL,
            crosses_zones: false,
        };
        let have = |link| Event::FromSource(link, ToLeecher::Have { pages: 1, runs: Vec::new() });
        let mut transfer = Transfer::leecher(Plan::new(Strategy::Swarm, Some(1)), NodeId(0), 0, 0.0);
        for event in [
            Event::Sources { sources: vec![contact(1), contact(2)], spares: Vec::new() },
            have(RELEASED),
            Event::LacksTimes(0),
            Event::Page { blocks: 1, sealed: true },
            Event::Reused(0),
            Event::HasVersion2(NEWER),
            have(NEWER),
        ] {
            transfer.handle(event, 0.0);
        }
        transfer
    }

    fn take_actions(transfer: &mut Transfer) -> Vec<Action> {
        let actions = std::iter::from_fn(|| transfer.poll_action());
        actions
            .filter(|action| {
                matches!(action, Action::Complete | Action::ToSource(_, ToSource::WantTimes { .. }))
            })
            .collect()
    }

    #[test]
    fn only_newer_sources_are_asked_for_times_and_not_for_long() {
        let mut answered = waiting_transfer();
        assert_eq!(take_actions(&mut answered), [Action::ToSource(NEWER, ToSource::WantTimes { first: 0 })]);
        answered.handle(Event::FromSource(NEWER, ToLeecher::TimesEnd), 0.1);
        assert_eq!(take_actions(&mut answered), [Action::Complete]);

        let mut ignored = waiting_transfer();
        ignored.tick(TIMES_TIMEOUT);
        assert_eq!(take_actions(&mut ignored).last(), Some(&Action::Complete));
    }
}
