//! Which roles may send which report. A publisher's dests are checked apart from this.

use super::Report;
use crate::keys::Role;

impl Report {
    pub fn is_allowed(&self, role: Role) -> bool {
        let is_for_nodes = matches!(role, Role::Peer | Role::Admin);
        match self {
            Self::Examine
            | Self::Revoke(_)
            | Self::Limit(..)
            | Self::Forget(_)
            | Self::Backup { .. }
            | Self::Values => role == Role::Admin,
            Self::Register(_)
            | Self::Resume { .. }
            | Self::Seal(_)
            | Self::Unregister
            | Self::Preview(_)
            | Self::Errand(..)
            | Self::Annotate(_)
            | Self::SwitchBack(_)
            | Self::Cancel(_)
            | Self::History { .. } => matches!(role, Role::Admin | Role::Publisher),
            // An origin sends these too.
            Self::Progress { .. } | Self::Complain { .. } => is_for_nodes || role == Role::Publisher,
            Self::Join(_)
            | Self::Stored { .. }
            | Self::Delivered { .. }
            | Self::Dropped { .. }
            | Self::Removed { .. }
            | Self::Verified { .. }
            | Self::Blocks { .. }
            | Self::Vitals(_)
            | Self::Publish { .. }
            | Self::Release { .. }
            | Self::Examined { .. }
            | Self::Working(_)
            | Self::Overtaken { .. }
            | Self::Measured { .. }
            | Self::Damaged { .. }
            | Self::Displaced { .. }
            | Self::Cancelled { .. }
            | Self::Troubles(_)
            | Self::Described(_)
            | Self::Staged { .. }
            | Self::Rates(_)
            | Self::Find { .. } => is_for_nodes,
            Self::Object(_) | Self::Mirror(_) | Self::Plugin(_) => role != Role::Publisher,
            Self::Hello(_)
            | Self::StallTimeout(_)
            | Self::Peers { .. }
            | Self::Versions { .. }
            | Self::VersionPage { .. }
            | Self::Survey
            | Self::Status => true,
        }
    }
}
