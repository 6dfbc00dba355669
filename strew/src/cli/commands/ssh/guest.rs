//! A temporary peer on one host. It works in a folder beside the dest, which goes when it ends.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use strew_client::internal::Target;
use strew_peer::{
    daemon::{Config, Daemon, Mode, Monitor},
    local::{About, Get, Held, Reply, Request},
};
use strew_protocol::{control::Wanted, spec::BroadcastId};
use strew_transport::{
    keys::Key,
    session::{PATIENCE, Trackers},
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, oneshot},
    time::{self, Instant},
};

use super::messages::{DEST, FromGuest, Job, MARK, ToGuest};
use crate::cli::{Outcome, output, stop_signal};

/// If the network is cut, standard input may never end.
const ORPHAN_PATIENCE: Duration = Duration::from_secs(60);
const OWNER: &str = "owner-";

type Inbox = mpsc::Receiver<ToGuest>;

pub async fn run() -> Result<Outcome> {
    let ((inbox, mut orders), (is_open, closed)) = (mpsc::channel(4), oneshot::channel::<()>());
    std::thread::spawn(move || {
        let lines = io::stdin().lines().map_while(|line| serde_json::from_str(&line.ok()?).ok());
        lines.for_each(|order| drop(inbox.blocking_send(order)));
        drop(is_open);
    });
    let (stop, mut hangup) = (stop_signal(None)?, signal(SignalKind::hangup())?);
    let Some(ToGuest::Job(job)) = orders.recv().await else { bail!("only `strew send --ssh` runs this") };
    let missing =
        Path::new(&job.path).ancestors().skip(1).take_while(|above| !Path::new(".").join(above).exists());
    let missing: Vec<PathBuf> = missing.map(PathBuf::from).collect();
    let result = tokio::select! {
        result = host(job, &mut orders) => result,
        _ = closed => Err(anyhow::anyhow!("the sender has left")),
        _ = hangup.recv() => Err(anyhow::anyhow!("hung up")),
        why = stop => Err(anyhow::anyhow!(why)),
    };
    // Those that hold the content are not empty, and stay.
    missing.iter().for_each(|folder| drop(fs::remove_dir(folder)));
    say(&result.unwrap_or_else(|error| FromGuest::Failed(format!("{error:#}"))));
    Ok(Outcome::Done)
}

fn say(message: &FromGuest) {
    output::line(&format!("{MARK}{}", serde_json::json!(message)));
}

async fn host(job: Job, orders: &mut Inbox) -> Result<FromGuest> {
    let path = Path::new(&job.path);
    let mut target = match claim(&job).await.with_context(|| format!("cannot write {}", path.display()))? {
        Ok(target) => target,
        Err(owner) => return Ok(FromGuest::Shares(owner)),
    };
    if path.symlink_metadata().is_ok() {
        say(&FromGuest::Occupied);
        if let Some(ToGuest::Seal(Some(seal))) = orders.recv().await
            && target
                .is_already(&About { broadcast: BroadcastId(0), dest: DEST.parse()?, version: None, seal })
                .await?
        {
            return Ok(FromGuest::Same);
        }
    }
    let (key, trackers) = (Key::parse(job.key.as_bytes()).context("the key is damaged")?, tracker(&job)?);
    let mut config = Config::passing(Mode::Guest, (key, trackers.clone()), job.name, None, target.scratch());
    config.upkeep.scrub_every = Duration::ZERO;
    let daemon = Daemon::open(config)?;
    let (monitor, requests) = (daemon.monitor(), daemon.requests());
    let work = async {
        if !joins(&monitor, PATIENCE).await {
            bail!("it cannot reach the sender over UDP at {trackers}; open that port, or give --advertise");
        }
        say(&FromGuest::Joined);
        let orphaned = async {
            while joins(&monitor, ORPHAN_PATIENCE).await {
                time::sleep(Duration::from_secs(1)).await;
            }
        };
        tokio::select! {
            Some(ToGuest::Commit) = orders.recv() => {}
            () = orphaned => bail!("it has lost the sender"),
        }
        let (request, mut replies) = Request::new(Get { what: Wanted::Dest(DEST.parse()?), damaged: None });
        let _ = requests.send(request).await;
        let reply = replies.wait_for(|reply| !matches!(reply, Reply::Searching)).await?.clone();
        if let Reply::Done(held) = reply { Ok(held) } else { bail!("its copy is gone") }
    };
    let mut held = None;
    daemon.run(async { held = Some(work.await) }).await?;
    let Held { about, path } = held.context("the peer has stopped")??;
    if !target.is_already(&about).await? {
        target.publish(&path, &about)?;
    }
    Ok(FromGuest::Done)
}

/// Hosts that share a file system leave the work to the first of them, whose position the others get.
async fn claim(job: &Job) -> io::Result<Result<Target, usize>> {
    let deadline = Instant::now() + ORPHAN_PATIENCE;
    while Instant::now() < deadline {
        let taken = match Target::exact(job.path.as_ref(), job.force, job.token) {
            Ok(Ok(target)) => {
                return fs::write(target.scratch().join(format!("{OWNER}{}", job.position)), "")
                    .map(|()| Ok(target));
            }
            Ok(Err(taken)) => taken,
            Err(error) => return Err(error),
        };
        // NFS remembers that a name was missing, but lists a folder afresh.
        let mut names = fs::read_dir(taken).into_iter().flatten().flatten();
        if let Some(owner) =
            names.find_map(|entry| entry.file_name().to_str()?.strip_prefix(OWNER)?.parse().ok())
        {
            return Ok(Err(owner));
        }
        time::sleep(Duration::from_millis(20)).await;
    }
    Err(io::Error::other("another user of the file system has claimed it"))
}

fn tracker(Job { tracker: (host, port), .. }: &Job) -> Result<Trackers> {
    let seen = || Some(std::env::var("SSH_CONNECTION").ok()?.split(' ').next()?.to_owned());
    let host =
        host.clone().or_else(seen).context("ssh does not say where the sender is; give --advertise")?;
    format!("[{host}]:{port}").parse().context("give --advertise")
}

async fn joins(monitor: &Monitor, patience: Duration) -> bool {
    let joined = async {
        while monitor.status().await.is_none_or(|status| status.lost.is_some()) {
            time::sleep(Duration::from_millis(5)).await;
        }
    };
    time::timeout(patience, joined).await.is_ok()
}
