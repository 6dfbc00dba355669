//! What a build can do beyond wire version 1. Each end of a session with a tracker says so in a [`Hello`].

use serde::{Deserialize, Serialize};

use crate::checkup::VERSION;

/// The first wire version in which the two ends exchange a [`Hello`].
pub const HELLO_VERSION: u16 = 2;

/// Each is one bit on the wire, so none ever changes its number.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Feature {
    /// Nodes name their long disk work, and the tracker shows and ends waits that get nowhere.
    Stalls = 0,
    /// A change that a later one has replaced is reported as such.
    Overtaking = 1,
    /// A master says when only its storage keeps it from answering, so that a command can wait that out.
    /// A tracker that cannot write says why before a survey, in a warning.
    StorageOutages = 2,
    /// Nodes measure their links when asked. The tracker says what limited a send, and which racks it has found.
    Speeds = 3,
    /// A node is told which of its orders are only for catching up.
    CatchUp = 4,
    /// A `Find` that is answered with `NotYet` is answered again once there is more to say, so a node need not poll.
    LateAnswers = 5,
    /// Nodes report damaged and displaced copies, cancelled fetches and troubles, and commands show them.
    Health = 6,
    /// The tracker lists versions a page at a time.
    VersionPages = 7,
    /// Nodes share the objects of the mirror, and ask the tracker what names mean at its upstreams.
    Mirror = 8,
    /// Publishers' keys, the history, selectors with exceptions, `cancel`, `limit`, `forget`, backups, and switches
    /// that go back or together.
    Operating = 9,
    /// A master and its workers know what an application needs, and bring back its results.
    Results = 10,
}

/// Bits that this build does not know are ignored. The default is what wire version 1 can do.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Features(pub u64);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    /// The release's number. It is only shown, and decides nothing.
    pub release: String,
    pub features: Features,
}

impl Features {
    pub const OURS: Self = Self(
        1 << Feature::Stalls as u8
            | 1 << Feature::Overtaking as u8
            | 1 << Feature::StorageOutages as u8
            | 1 << Feature::Speeds as u8
            | 1 << Feature::CatchUp as u8
            | 1 << Feature::LateAnswers as u8
            | 1 << Feature::Health as u8
            | 1 << Feature::VersionPages as u8
            | 1 << Feature::Mirror as u8
            | 1 << Feature::Operating as u8
            | 1 << Feature::Results as u8,
    );

    pub fn has(self, feature: Feature) -> bool {
        self.0 >> feature as u8 & 1 == 1
    }
}

impl Hello {
    pub fn ours() -> Self {
        Self { release: VERSION.into(), features: Features::OURS }
    }

    /// Stands for the only release that sends no hello.
    pub fn of_version_1() -> Self {
        Self { release: "0.1.0".into(), features: Features::default() }
    }
}
