//! Drives the [`Tracker`](crate::Tracker) over QUIC, and keeps its records in the embedded database or in etcd.

mod backups;
mod clients;
mod etcd;
mod leader;
mod plugin;
mod restore;
mod sessions;
mod storage;

use std::{convert::Infallible, net::SocketAddr, path::PathBuf, time::Duration};

use strew_protocol::{Invalid, data_folder, keys::Role};
use strew_transport::{
    endpoint::{Endpoint, Listen, Service},
    keys::Key,
};
use tokio::sync::mpsc;
use tracing::{info, warn};

use self::{
    etcd::Etcd,
    plugin::Call,
    restore::Restore,
    storage::{Failure, Leadership, Storage},
};
pub use self::{
    etcd::EtcdConfig,
    plugin::{Effects, Handle, Plugin, Unavailable},
    sessions::MirrorRequest,
};
use crate::database::Database;

/// Calls from this process that wait for the tracker.
const CALLS: usize = 64;

pub struct Config {
    pub key: Key,
    pub listen: Listen,
    pub data_dir: PathBuf,
    pub forget_after: Duration,
    pub etcd: Option<EtcdConfig>,
    /// A backup to put in the place of the records.
    pub restore: Option<PathBuf>,
    pub plugin: Option<Box<dyn Plugin>>,
    pub mirror: Option<mpsc::Sender<MirrorRequest>>,
}

pub struct Daemon {
    storage: Storage,
    restore: Option<Restore>,
    handle: Handle,
    host: Host,
}

/// What each term finds in place.
struct Host {
    endpoint: Endpoint,
    cluster: u64,
    forget_after: Duration,
    plugin: Option<Box<dyn Plugin>>,
    mirror: Option<mpsc::Sender<MirrorRequest>>,
    calls: mpsc::Receiver<Call>,
}

impl Daemon {
    pub fn open(config: Config) -> Result<Self, Invalid> {
        config.key.require(&[Role::Tracker], "run a tracker")?;
        let cluster = config.key.cluster;
        let restore =
            config.restore.map(|path| Restore::open(&path, cluster, &config.data_dir)).transpose()?;
        let database = Database::open(&config.data_dir, "tracker", restore.is_some())?;
        let secret = data_folder::secret(&config.data_dir, "tracker")?;
        let endpoint = Endpoint::server(&config.key, config.listen, Service::Tracker, &secret)?;
        let etcd = config.etcd.map(|etcd| Etcd::new(etcd, cluster)).transpose()?;
        let (handle, calls) = mpsc::channel(CALLS);
        Ok(Self {
            storage: Storage::new(database, etcd),
            restore,
            handle: Handle(handle),
            host: Host {
                endpoint,
                cluster,
                forget_after: config.forget_after,
                plugin: config.plugin,
                mirror: config.mirror,
                calls,
            },
        })
    }

    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    pub fn address(&self) -> SocketAddr {
        self.host.endpoint.address()
    }

    /// Serves until `stop`, or until its records cannot be read.
    pub async fn run(mut self, stop: impl Future<Output = ()>) -> Result<(), Invalid> {
        info!("tracker listening on {}", self.address());
        let mut leadership = None;
        let result = tokio::select! {
            error = self.serve(&mut leadership) => Err(error),
            () = stop => Ok(()),
        };
        self.host.endpoint.close().await;
        if let Some(leadership) = leadership {
            leadership.resign().await;
        }
        self.storage.close().await;
        result
    }

    async fn serve(&mut self, current: &mut Option<Leadership>) -> Invalid {
        loop {
            let stand_by = async { while self.host.endpoint.knock().await.is_some() {} };
            let turn_away = async { while self.host.calls.recv().await.is_some() {} };
            let refuse_restore =
                async { Some(self.restore.as_ref()?.refuse_to_stand_by(&self.storage).await) };
            let leadership = tokio::select! {
                biased;
                leadership = self.storage.await_turn() => current.insert(leadership),
                Some(error) = refuse_restore => return error,
                () = turn_away => continue,
                () = stand_by => return Invalid("the socket has failed".into()),
            };
            match self.lead(leadership).await {
                Err(Failure::Fatal(error)) => return error,
                Err(Failure::Deposed(why) | Failure::Unwritable(why)) => warn!("no longer the leader: {why}"),
            }
            if let Some(leadership) = current.take() {
                leadership.resign().await;
            }
        }
    }

    async fn lead(&mut self, leadership: &mut Leadership) -> Result<Infallible, Failure> {
        if let Some(restore) = &self.restore {
            restore.apply(&mut self.host, leadership).await?;
            self.restore = None;
        }
        leader::lead(&mut self.host, leadership).await
    }
}
