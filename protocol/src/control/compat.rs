//! What becomes of a message whose reader is older than its writer.
//!
//! An unknown variant would end the reader's session. So every message passes here on its way out, and each variant
//! that is newer than wire version 1 needs a line.

use std::borrow::Cow;

use super::{Order, Report, TargetState, Task, Wanted};
use crate::features::{Feature, Features};

impl Report {
    /// What the user has typed, if a tracker can only do this with [`Feature::Operating`].
    pub fn operating_use(&self) -> Option<&'static str> {
        let change = match self {
            Self::Annotate(annotation) => return annotation.message.as_ref().map(|_| "--message"),
            Self::SwitchBack(_) => return Some("`switch DEST previous`"),
            Self::Errand(change, Task::Switch { .. }) if change.together => {
                return Some("`switch --together`");
            }
            Self::Cancel(_) => return Some("`cancel`"),
            Self::Limit(..) => return Some("`limit`"),
            Self::Forget(_) => return Some("`forget`"),
            Self::History { .. } => return Some("`history`"),
            Self::Backup { .. } => return Some("`backup`"),
            Self::Values => return Some("`values`"),
            Self::Find { what: Wanted::Version(..), .. } => return Some("--version"),
            Self::Register(register) => &register.change,
            Self::Preview(change) | Self::Errand(change, _) => change,
            _ => return None,
        };
        (!change.selector.exceptions.is_empty()).then_some("--except")
    }

    /// What a tracker with these features is sent in its place, if anything.
    pub fn for_reader(&self, features: Features) -> Option<Cow<'_, Self>> {
        match self {
            Self::StallTimeout(_) | Self::Working(_) if !features.has(Feature::Stalls) => None,
            Self::Measured { .. } if !features.has(Feature::Speeds) => None,
            // Such a tracker would take `Delivered` at its word, also if it has no record of the later change.
            Self::Overtaken { broadcast, by } if !features.has(Feature::Overtaking) => {
                let error = format!(
                    "version {} is at the dest, by a later change; if the tracker's records are from a backup, \
                     upgrade the tracker and send again",
                    by.number
                );
                Some(Cow::Owned(Self::Dropped { broadcast: *broadcast, error: Some(error) }))
            }
            Self::Object(_) | Self::Mirror(_) if !features.has(Feature::Mirror) => None,
            _ if !features.has(Feature::Operating) && self.operating_use().is_some() => None,
            Self::Annotate(_) | Self::Described(_) | Self::Staged { .. } | Self::Rates(_)
                if !features.has(Feature::Operating) =>
            {
                None
            }
            Self::Troubles(_) if !features.has(Feature::Health) => None,
            &Self::Damaged { broadcast } if !features.has(Feature::Health) => {
                Some(Cow::Owned(Self::Dropped { broadcast, error: None }))
            }
            // Such a tracker would put the version back at once, and perhaps over a user's file.
            Self::Displaced { repairs: false, .. } if !features.has(Feature::Health) => None,
            // Such a tracker shows the cause, and soon orders the version to its dest again.
            Self::Displaced { broadcast, why, .. } if !features.has(Feature::Health) => {
                Some(Cow::Owned(Self::Dropped { broadcast: *broadcast, error: Some(why.clone()) }))
            }
            // Without an error, such a tracker would go on waiting for the node.
            &Self::Cancelled { broadcast } if !features.has(Feature::Health) => {
                Some(Cow::Owned(Self::Dropped { broadcast, error: Some("no program waits for it".into()) }))
            }
            // Such a tracker answers with all versions, so no second page is ever asked of it.
            Self::VersionPage { under, .. } if !features.has(Feature::VersionPages) => {
                Some(Cow::Owned(Self::Versions { under: under.clone() }))
            }
            _ => Some(Cow::Borrowed(self)),
        }
    }
}

impl Order {
    /// What a peer or a command with these features is sent in its place, if anything.
    pub fn for_reader(&self, features: Features) -> Option<Cow<'_, Self>> {
        if matches!(self, Self::Measure { .. } | Self::Limits(_) | Self::Racks(_)) {
            return features.has(Feature::Speeds).then_some(Cow::Borrowed(self));
        }
        if matches!(self, Self::Troubles(_)) {
            return features.has(Feature::Health).then_some(Cow::Borrowed(self));
        }
        if matches!(self, Self::VersionPage { .. }) {
            return features.has(Feature::VersionPages).then_some(Cow::Borrowed(self));
        }
        if matches!(self, Self::Object(_) | Self::Mirror(_)) {
            return features.has(Feature::Mirror).then_some(Cow::Borrowed(self));
        }
        if let Self::CatchUp(hold) = self
            && !features.has(Feature::CatchUp)
        {
            return Some(Cow::Owned(Self::Hold(hold.clone())));
        }
        if !features.has(Feature::Operating) {
            match self {
                Self::Cancelled(why) => return Some(Cow::Owned(Self::Refused(why.clone()))),
                Self::Stage(hold) => return Some(Cow::Owned(Self::Hold(hold.clone()))),
                Self::CancelledSends(_)
                | Self::SetRates(_)
                | Self::NodeRates(_)
                | Self::Forgotten { .. }
                | Self::History { .. }
                | Self::Backup { .. }
                | Self::Values(_)
                | Self::Describe(_)
                | Self::PeerDetails(_)
                | Self::VersionNotes(_)
                | Self::Unrecorded(_) => return None,
                _ => {}
            }
        }
        let has_states = matches!(self, Self::Targets { .. } | Self::Outcomes(_) | Self::Status(_));
        if !has_states || features == Features::OURS {
            return Some(Cow::Borrowed(self));
        }
        let mut order = self.clone();
        match &mut order {
            Self::Targets { changed, .. } => {
                for (_, target) in changed {
                    target.state.limit_to(features);
                }
            }
            Self::Outcomes(outcomes) => {
                for (_, outcome) in outcomes {
                    // The reader would say that the node now has the version that it was to switch to.
                    if matches!(outcome.state, TargetState::Replaced(_)) && !features.has(Feature::Overtaking)
                    {
                        outcome.state = TargetState::Failed("a later change has overtaken this one".into());
                    }
                    outcome.state.limit_to(features);
                }
            }
            Self::Status(status) => {
                // The reader would refuse such a dest.
                status.broadcasts.retain(|info| features.has(Feature::Mirror) || !info.dest.is_object());
                for (_, target) in status.broadcasts.iter_mut().flat_map(|info| &mut info.nodes) {
                    target.state.limit_to(features);
                }
            }
            _ => {}
        }
        Some(Cow::Owned(order))
    }
}

impl TargetState {
    fn limit_to(&mut self, features: Features) {
        match self {
            Self::Waiting(_) if !features.has(Feature::Stalls) => *self = Self::Fetching,
            // A failure would have scripts send it again, and so undo the later change.
            Self::Replaced(_) if !features.has(Feature::Overtaking) => *self = Self::Delivered,
            _ => {}
        }
    }
}
