//! Where the tracker's records live, and when this tracker is the one that may write them.

use std::sync::Arc;

use strew_protocol::{
    Invalid,
    database::{Database, Entry, Update},
};
use tracing::info;

use super::etcd::{Etcd, Lease};

/// In etcd, it marks the records as whole and names their format.
const FORMAT_KEY: &[u8] = b"format";
const FORMAT: &[u8] = b"1";

pub struct Storage {
    pub database: Arc<Database>,
    pub etcd: Option<Etcd>,
}

/// The right to write. A lone tracker has it for good.
pub struct Reign {
    database: Arc<Database>,
    lease: Option<Lease>,
}

pub enum Failure {
    Deposed(String),
    Fatal(Invalid),
}

impl From<Invalid> for Failure {
    fn from(error: Invalid) -> Self {
        Self::Fatal(error)
    }
}

impl Storage {
    pub async fn await_turn(&self) -> Reign {
        let lease = match &self.etcd {
            Some(etcd) => Some(etcd.campaign().await),
            None => None,
        };
        Reign { database: self.database.clone(), lease }
    }
}

impl Reign {
    pub fn epoch(&self) -> u64 {
        self.lease.as_ref().map_or(0, Lease::epoch)
    }

    /// The first leader in an empty etcd brings along the records of its embedded database.
    pub async fn read(&mut self) -> Result<Vec<Entry>, Failure> {
        let Some(lease) = &mut self.lease else { return Ok(self.database.read()?) };
        let entries = lease.read().await.map_err(Failure::Deposed)?;
        match entries.iter().find(|(key, _)| key == FORMAT_KEY) {
            Some((_, format)) if format == FORMAT => return Ok(entries),
            Some(_) => Err(Invalid("the records in etcd have a newer format; upgrade strew".into()))?,
            None => {}
        }
        let own = self.database.read()?;
        info!("copying {} records from the data folder to etcd", own.len());
        let copied = own.iter().cloned().chain([(FORMAT_KEY.into(), FORMAT.into())]);
        let cleared = entries.into_iter().map(|(key, _)| (key, None));
        self.commit(cleared.chain(copied.map(|(key, value)| (key, Some(value)))).collect()).await?;
        Ok(own)
    }

    /// Durable, in order, when it returns. Also with no updates, it fails once the reign is over.
    pub async fn commit(&mut self, updates: Vec<Update>) -> Result<(), Failure> {
        match &mut self.lease {
            Some(lease) => lease.commit(updates).await.map_err(Failure::Deposed),
            None if updates.is_empty() => Ok(()),
            None => {
                let database = self.database.clone();
                let commit = tokio::task::spawn_blocking(move || database.commit(&updates));
                Ok(commit.await.map_err(|error| Invalid(error.to_string()))??)
            }
        }
    }

    pub async fn resign(self) {
        if let Some(lease) = self.lease {
            lease.give_up().await;
        }
    }
}
