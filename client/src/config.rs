//! Which cluster, and as whom.

use std::path::PathBuf;

use strew_protocol::name::Name;
use strew_transport::{keys::Key, session::Trackers};

use crate::{Error, variables::Variables};

/// Which cluster, and as whom. On a node with a daemon, only `send`, `switch`, `rm` and `ls` need any of it.
#[derive(Debug, Clone, Default)]
pub struct Config {
    tracker: Option<String>,
    pub(crate) key: Option<PathBuf>,
    zone: Option<String>,
    pub(crate) data_dir: Option<PathBuf>,
}

impl Config {
    /// Reads `STREW_TRACKER`, `STREW_KEY`, `STREW_ZONE` and `STREW_PEER_DATA_DIR` from the environment, else from
    /// `strew.env`, as the command line does.
    pub fn from_env() -> Result<Self, Error> {
        let variables = Variables::load(None)?;
        let text = |name| variables.get(&[name]).map(|value| value.to_string_lossy().into_owned());
        Ok(Self {
            tracker: text("STREW_TRACKER"),
            key: variables.get(&["STREW_KEY"]).map(PathBuf::from),
            zone: text("STREW_ZONE"),
            data_dir: variables.data_dir(),
        })
    }

    /// `HOST[:PORT][,…]`, on port 7440 unless given.
    pub fn tracker(self, tracker: impl Into<String>) -> Self {
        Self { tracker: Some(tracker.into()), ..self }
    }

    /// A key file from `strew init`.
    pub fn key(self, path: impl Into<PathBuf>) -> Self {
        Self { key: Some(path.into()), ..self }
    }

    /// This machine's rack or availability zone.
    pub fn zone(self, zone: impl Into<String>) -> Self {
        Self { zone: Some(zone.into()), ..self }
    }

    /// The data folder of the daemon to try first.
    pub fn data_dir(self, path: impl Into<PathBuf>) -> Self {
        Self { data_dir: Some(path.into()), ..self }
    }

    pub(crate) fn cluster(&self) -> Result<(Key, Trackers), Error> {
        let (Some(tracker), Some(key)) = (&self.tracker, &self.key) else {
            return Err(Error::usage("set STREW_TRACKER and STREW_KEY"));
        };
        Ok((Key::load(key).map_err(Error::usage)?, tracker.parse().map_err(Error::usage)?))
    }

    pub(crate) fn own_zone(&self) -> Result<Option<Name>, Error> {
        self.zone.as_deref().map(str::parse).transpose().map_err(Error::usage)
    }
}
