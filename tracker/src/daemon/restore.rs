//! `--restore`: puts a backup in the place of all records, once.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use strew_protocol::{Invalid, checkup, data_folder, invalid, units};
use tokio::time;
use tracing::{info, warn};

use super::{
    Host,
    storage::{Failure, Leadership, Storage},
};
use crate::backup::{Backup, Contents};

/// The lease of a leader that has just been killed ends well within this.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Restore {
    backup: Backup,
    path: PathBuf,
    data_dir: PathBuf,
}

impl Restore {
    pub fn open(path: &Path, cluster: u64, data_dir: &Path) -> Result<Self, Invalid> {
        let backup = Backup::read(path)?;
        if backup.contents.cluster != cluster {
            invalid!("{} is a backup of another cluster than --key is for", path.display());
        }
        Ok(Self { backup, path: path.into(), data_dir: data_dir.into() })
    }

    /// Ends if this tracker has had to stand by for too long. Left waiting, the restore would surprise everyone at
    /// some later failover.
    pub async fn refuse_to_stand_by(&self, storage: &Storage) -> Invalid {
        time::sleep(ELECTION_TIMEOUT).await;
        if storage.etcd_has(&self.backup.mark()).await {
            return std::future::pending().await;
        }
        Invalid(format!(
            "cannot restore {}: another tracker leads, or etcd does not answer; stop all other trackers first",
            self.path.display()
        ))
    }

    /// The flag may stay in a unit file, so a backup that has been restored is not restored again.
    pub async fn apply(&self, host: &mut Host, leadership: &mut Leadership) -> Result<(), Failure> {
        let shown = self.path.display();
        let (current, is_whole) = leadership.read_any().await?;
        let mark = self.backup.mark();
        if is_whole && current.iter().any(|(key, _)| *key == mark) {
            info!("{shown} has been restored already, so the records stay as they are; --restore can go");
            return Ok(());
        }
        let now = checkup::unix_seconds();
        let mut restored = self.backup.restored(&current, now)?;
        if let Some(plugin) = &host.plugin {
            plugin.restore(&mut restored, now)?;
        }
        let old_keys = current.iter().map(|(key, _)| key.clone()).collect();
        if is_whole && !current.is_empty() {
            let path = self.data_dir.join(format!("before-restore-{}.backup", (now * 1e3) as u64));
            let bytes =
                Contents { cluster: host.cluster, unix_seconds: now as u64, entries: current }.encode();
            data_folder::replace_file(&path, &bytes)
                .map_err(|error| Invalid(format!("cannot write {}: {error}", path.display())))?;
            info!("the records from before the restore are in {}", path.display());
        }
        match leadership.restore(old_keys, restored).await {
            Err(Failure::Unwritable(why)) => invalid!("cannot restore {shown}: {why}"),
            result => result?,
        }
        let date = units::date(self.backup.contents.unix_seconds);
        warn!("restored {shown}, of {date}; repeat any `key revoke`, `limit` or `forget` since then");
        Ok(())
    }
}
