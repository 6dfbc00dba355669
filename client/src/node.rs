//! The peer that a program fetches through: the node's daemon, or else one inside the program.

use std::{
    fs::File,
    future::poll_fn,
    path::{Path, PathBuf},
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use strew_peer::{
    daemon::{self, Daemon, Mode},
    local::{Ask, NoDaemon, Reply, Socket},
    origin::Input,
};
use strew_protocol::{dest::Dest, keys::Role, lock};
use strew_transport::{keys::Key, session::PATIENCE};
use tokio::{
    sync::{oneshot, watch},
    time::{self, Instant},
};

use crate::{
    Config, Error, catch_panic,
    own_folder::{PREFIX, clear_orphans},
    scratch::Scratch,
};

/// A send does not need the daemon on its node, and so waits little for it.
const PEEK_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Node {
    pub(crate) config: Config,
    embedded: Option<Embedded>,
    /// There is no daemon, and its key cannot run a peer.
    only_publishes: bool,
}

/// It stops when it is dropped.
struct Embedded {
    folder: Scratch,
    task: Supervised,
    stop: Mutex<Option<oneshot::Sender<()>>>,
}

/// A task whose error or panic is known by the time that anyone has seen its sockets close.
struct Supervised {
    failure: watch::Receiver<Option<String>>,
    /// Held while the task runs. One that fails drops what it owns before its failure can be stored.
    running: Arc<Mutex<()>>,
}

/// A program need not be able to read the key that the node's `strew.env` names.
pub async fn find_daemon(key: Option<&Path>, data_dir: Option<&Path>) -> Result<Socket, NoDaemon> {
    let cluster = key.filter(|key| {
        File::open(key).err().is_none_or(|error| error.kind() != std::io::ErrorKind::PermissionDenied)
    });
    let cluster =
        cluster.map(Key::read).transpose().map_err(|why| NoDaemon::Absent(why.0))?.map(|key| key.cluster);
    match data_dir {
        Some(folder) => match Socket::find(Some(folder), cluster).await {
            Err(why) => Socket::find(None, cluster).await.or(Err(why)),
            found => found,
        },
        None => Socket::find(None, cluster).await,
    }
}

/// Makes the version at this dest on the sender's own node the input's base, if there is one that can be read.
pub async fn use_own_copy(input: &mut Input, key: Option<&Path>, data_dir: Option<&Path>, dest: &Dest) {
    let peek = async {
        let mut socket = find_daemon(key, data_dir).await.ok().filter(Socket::has_version_2)?;
        socket.send(&Ask::Peek(dest.clone())).await.ok()?;
        if let Reply::Done(held) = socket.reply().await { Some(held.path) } else { None }
    };
    if let Ok(Some(path)) = time::timeout(PEEK_TIMEOUT, peek).await {
        let _ = input.set_base(&path);
    }
}

impl Node {
    pub(crate) async fn open(config: Config) -> Result<Self, Error> {
        let embedded = match find_daemon(config.key.as_deref(), config.data_dir.as_deref()).await {
            Ok(_) => None,
            Err(why @ NoDaemon::Forbidden(_)) if config.key.is_none() => return Err(Error::usage(why)),
            Err(why) if config.key.is_none() => {
                return Err(Error::usage(format!(
                    "{why}; set STREW_TRACKER and STREW_KEY to do without one"
                )));
            }
            Err(_) if config.cluster()?.0.role() == Role::Publisher => {
                return Ok(Self { config, embedded: None, only_publishes: true });
            }
            Err(_) => Some(Embedded::start(&config)?),
        };
        Ok(Self { config, embedded, only_publishes: false })
    }

    /// Of the temporary peer, if there is one. Other processes may use it as their daemon.
    pub fn own_folder(&self) -> Option<PathBuf> {
        self.embedded.as_ref().map(|embedded| embedded.folder.path().into())
    }

    /// For a program that ends without dropping its client.
    pub async fn close(&self) {
        if let Some(embedded) = &self.embedded {
            lock(&embedded.stop).take();
            self.failure().await;
            embedded.folder.clear();
        }
    }

    /// Waits for a daemon that is restarting.
    pub async fn socket(&self) -> Result<Socket, Error> {
        if let Some(embedded) = &self.embedded {
            return Socket::find(Some(embedded.folder.path()), None).await.map_err(|why| self.explain(why));
        }
        if self.only_publishes {
            return Err(Error::usage(
                "a key with the publisher role cannot fetch; run this on a node, or use peer.pem",
            ));
        }
        let deadline = Instant::now() + PATIENCE;
        loop {
            match find_daemon(self.config.key.as_deref(), self.config.data_dir.as_deref()).await {
                Err(_) if Instant::now() < deadline => time::sleep(Duration::from_millis(100)).await,
                found => return found.map_err(Error::failed),
            }
        }
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.embedded.as_ref().is_some_and(|embedded| embedded.task.failure().is_some())
    }

    /// If the temporary peer has stopped, its reason is the better one.
    pub(crate) fn explain(&self, why: impl ToString) -> Error {
        Error::failed(
            self.embedded
                .as_ref()
                .and_then(|embedded| embedded.task.failure())
                .unwrap_or_else(|| why.to_string()),
        )
    }

    /// Ends when the temporary peer has given up.
    pub(crate) async fn failure(&self) -> Error {
        match &self.embedded {
            Some(embedded) => drop(embedded.task.failure.clone().wait_for(Option::is_some).await),
            None => std::future::pending().await,
        }
        self.explain("the temporary peer has stopped")
    }
}

impl Embedded {
    fn start(config: &Config) -> Result<Self, Error> {
        let (cluster, zone, parent) = (config.cluster()?, config.own_zone()?, std::env::temp_dir());
        clear_orphans(&parent);
        let folder = Scratch::new(&parent, PREFIX).map_err(|error| {
            Error::failed(format!("cannot write in {}: {error}; set TMPDIR", parent.display()))
        })?;
        let name = format!("client-{}", std::process::id()).parse().map_err(Error::failed)?;
        let quota =
            rustix::fs::statvfs(folder.path()).ok().map(|disk| disk.f_bavail / 10 * 9 * disk.f_frsize);
        let daemon = Daemon::open(daemon::Config {
            quota,
            ..daemon::Config::passing(Mode::Embedded, cluster, name, zone, folder.path())
        });
        let daemon = daemon.map_err(Error::failed)?;
        let (stop, stopped) = oneshot::channel();
        let task = Supervised::spawn(async {
            daemon.run(async { drop(stopped.await) }).await.map_err(Error::failed)
        });
        Ok(Self { folder, task, stop: Some(stop).into() })
    }
}

impl Supervised {
    fn spawn(work: impl Future<Output = Result<(), Error>> + Send + 'static) -> Self {
        let (failure_tx, failure) = watch::channel(None);
        let running = Arc::<Mutex<()>>::default();
        let supervised = Self { failure, running: running.clone() };
        tokio::spawn(async move {
            let mut work = pin!(catch_panic(work));
            let finished = poll_fn(|context| {
                let _running = lock(&running);
                work.as_mut().poll(context).map(|result| {
                    failure_tx.send_replace(result.err().map(|error| error.to_string()));
                })
            });
            finished.await
        });
        supervised
    }

    fn failure(&self) -> Option<String> {
        let _running = lock(&self.running);
        self.failure.borrow().clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Keeps the task unwinding for a while after its channel has closed.
    struct SlowDrop;

    impl Drop for SlowDrop {
        fn drop(&mut self) {
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn whoever_loses_a_task_that_has_panicked_learns_why() {
        let (socket, closed) = oneshot::channel::<()>();
        let task = Supervised::spawn(async move {
            let _slow = SlowDrop;
            let _socket = socket;
            panic!("broken")
        });
        closed.await.unwrap_err();
        assert_eq!(task.failure().as_deref(), Some("a panic has ended the call: broken"));
    }
}
