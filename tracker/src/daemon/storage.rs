//! Where the tracker's records live, and when this tracker is the one that may write them.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use strew_protocol::{Invalid, lock};
use tokio::{task, time};
use tracing::info;

use super::etcd::{Etcd, Records};
use crate::database::{Database, Entry, Update};

/// In etcd, it marks the records as whole and names their format.
const FORMAT_KEY: &[u8] = b"format";
const FORMAT: &[u8] = b"1";
/// In its place, while the records are partly the old ones and partly those of a backup.
const RESTORING: &[u8] = b"restoring";
/// A disk counts as writable again with this much room, beside that for the commit that failed.
const ROOM_BYTES_MIN: u64 = 256 << 10;
/// Closing writes to the disk, which may hang. No record depends on it.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Storage {
    disk: Disk,
    etcd: Option<Etcd>,
    name: Arc<str>,
}

/// The embedded database, used on threads that may block.
#[derive(Clone)]
struct Disk(Arc<Mutex<Database>>);

/// The right to write. A lone tracker has it for good.
pub struct Leadership {
    disk: Disk,
    etcd: Option<Records>,
    storage_name: Arc<str>,
    last_commit_bytes: usize,
}

pub enum Failure {
    /// The disk or etcd takes no writes, as when it is full. Some of the updates may be there all the same.
    Unwritable(String),
    Deposed(String),
    Fatal(Invalid),
}

impl From<Invalid> for Failure {
    fn from(error: Invalid) -> Self {
        Self::Fatal(error)
    }
}

impl Storage {
    pub fn new(database: Database, etcd: Option<Etcd>) -> Self {
        let name = match etcd {
            Some(_) => "the tracker's etcd".into(),
            None => format!("the tracker's disk (with {})", database.path().display()),
        };
        Self { disk: Disk(Arc::new(Mutex::new(database))), etcd, name: name.into() }
    }

    pub async fn await_turn(&self) -> Leadership {
        let etcd = match &self.etcd {
            Some(etcd) => Some(Records::new(etcd.campaign().await)),
            None => None,
        };
        Leadership { disk: self.disk.clone(), etcd, storage_name: self.name.clone(), last_commit_bytes: 0 }
    }

    /// It needs no leadership. An etcd that does not answer has nothing.
    pub async fn etcd_has(&self, key: &[u8]) -> bool {
        match &self.etcd {
            Some(etcd) => etcd.has_record(key).await,
            None => false,
        }
    }

    pub async fn close(self) {
        let _ = time::timeout(CLOSE_TIMEOUT, task::spawn_blocking(move || drop(self.disk))).await;
    }
}

impl Disk {
    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Database) -> Result<T, Invalid> + Send + 'static,
    ) -> Result<T, Invalid> {
        let database = self.0.clone();
        let done = task::spawn_blocking(move || work(&mut lock(&database))).await;
        done.map_err(|error| Invalid(error.to_string()))?
    }

    async fn write(
        &self,
        work: impl FnOnce(&mut Database) -> Result<(), Invalid> + Send + 'static,
    ) -> Result<(), Failure> {
        self.run(work).await.map_err(|Invalid(why)| Failure::Unwritable(why))
    }
}

impl Leadership {
    pub fn epoch(&self) -> u64 {
        self.etcd.as_ref().map_or(0, |etcd| etcd.lease.epoch())
    }

    /// What messages call the place of the records.
    pub fn storage_name(&self) -> Arc<str> {
        self.storage_name.clone()
    }

    pub async fn read(&mut self) -> Result<Vec<Entry>, Failure> {
        match self.read_any().await? {
            (entries, true) => Ok(entries),
            _ => Err(Invalid("a restore to etcd has been interrupted; start with --restore again".into()))?,
        }
    }

    /// Also returns whether the records are whole. The first leader in an empty etcd brings along those of its
    /// embedded database.
    pub async fn read_any(&mut self) -> Result<(Vec<Entry>, bool), Failure> {
        let Some(etcd) = &mut self.etcd else { return Ok((self.disk.run(Database::read).await?, true)) };
        let mut entries = etcd.read().await?;
        let format = entries.extract_if(.., |(key, _)| key == FORMAT_KEY).next();
        match format {
            Some((_, format)) if format == FORMAT => return Ok((entries, true)),
            Some((_, format)) if format == RESTORING => return Ok((entries, false)),
            Some(_) => Err(Invalid("the records in etcd have a newer format; upgrade strew".into()))?,
            None => {}
        }
        let own = self.disk.run(Database::read).await?;
        info!("copying {} records from the data folder to etcd", own.len());
        self.replace(entries.into_iter().map(|(key, _)| key).collect(), own.clone()).await?;
        Ok((own, true))
    }

    /// In etcd this takes several steps, between which no tracker leads on the records.
    pub async fn restore(&mut self, old_keys: BTreeSet<Vec<u8>>, entries: Vec<Entry>) -> Result<(), Failure> {
        if self.etcd.is_some() {
            self.commit(vec![(FORMAT_KEY.into(), Some(RESTORING.into()))]).await?;
        }
        self.replace(old_keys, entries).await
    }

    /// A key that stays is never missing in between, so that no interruption loses a revocation.
    async fn replace(&mut self, mut old_keys: BTreeSet<Vec<u8>>, entries: Vec<Entry>) -> Result<(), Failure> {
        for (key, _) in &entries {
            old_keys.remove(key);
        }
        let mut updates = Vec::from_iter(old_keys.into_iter().map(|key| (key, None)));
        updates.extend(entries.into_iter().map(|(key, value)| (key, Some(value))));
        if self.etcd.is_some() {
            updates.push((FORMAT_KEY.into(), Some(FORMAT.into())));
        }
        self.commit(updates).await
    }

    /// Durable, in order, when it succeeds. Also with no updates, it fails once the leadership is over.
    pub async fn commit(&mut self, updates: Vec<Update>) -> Result<(), Failure> {
        match &mut self.etcd {
            Some(etcd) => etcd.commit(updates).await,
            None if updates.is_empty() => Ok(()),
            None => {
                self.last_commit_bytes = updates.iter().flat_map(|(_, value)| value).map(Vec::len).sum();
                self.disk.write(move |database| database.commit(&updates)).await
            }
        }
    }

    /// Writes, and changes no record. Once it has succeeded, no commit that has failed can still take effect.
    pub async fn check_writable(&mut self) -> Result<(), Failure> {
        // redb rounds a value's room up to a power of two.
        let bytes = ROOM_BYTES_MIN + 2 * self.last_commit_bytes as u64;
        match &mut self.etcd {
            Some(etcd) => etcd.lease.write(Vec::new()).await,
            None => self.disk.write(move |database| database.check_writable(bytes)).await,
        }
    }

    pub async fn resign(self) {
        if let Some(etcd) = self.etcd {
            etcd.lease.give_up().await;
        }
    }
}
