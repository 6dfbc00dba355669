//! `init`, and the daemons: what it takes to run a cluster.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use strew_deploy::{
    master::MasterPlugin,
    runner::{self, Runner, User, machine},
};
use strew_peer::daemon::{Mode, Upkeep};
use strew_protocol::{control::Profile, name::Name};
use strew_transport::{
    endpoint::Listen,
    keys::{self, Key},
};
use tokio::signal::unix::{SignalKind, signal};
use tracing::warn;

use crate::{
    cli::{Outcome, args, mirror, output, stop_signal, web::Web},
    tabs::Subject,
};

pub fn init(args::Init { dir }: &args::Init, json: bool) -> Result<Outcome> {
    let expiry = keys::init(dir)?;
    if json {
        output::json(&json!({ "dir": dir.to_string_lossy(), "expires": expiry }));
        return Ok(Outcome::Done);
    }
    output::line(&format!(
        "Made keys in {}. They expire on {expiry}.
  tracker.pem  for the tracker
  peer.pem     for every node
  admin.pem    for whoever may send
  ca.key       signs keys: keep it offline",
        dir.display()
    ));
    Ok(Outcome::Done)
}

/// With a `worker_timeout`, it is a master.
pub async fn tracker(args: args::Tracker, worker_timeout: Option<Duration>, web: Web) -> Result<Outcome> {
    let stop = daemon_stop()?;
    let daemon = strew_tracker::daemon::Daemon::open(strew_tracker::daemon::Config {
        key: Key::load(&args.key)?,
        listen: Listen { host: args.host, port: args.port },
        data_dir: args.data_dir.clone(),
        forget_after: args.forget_after,
        plugin: worker_timeout.map(|timeout| Box::new(MasterPlugin::new(timeout)) as _),
        mirror: strew_mirror::resolver::start(args.upstreams.config(&args.data_dir)?)?,
        etcd: args.etcd.config(),
        restore: args.restore,
    })?;
    web.start(&args.web, &args.data_dir, Subject::tracker(daemon.handle(), worker_timeout.is_some()))?;
    daemon.run(async { drop(stop.await) }).await?;
    Ok(Outcome::Done)
}

pub async fn peer(args: args::Peer, web: Web) -> Result<Outcome> {
    let stop = daemon_stop()?;
    let (mut daemon, name) = open_peer(&args)?;
    let _mirror = mirror::serve(&args, &mut daemon)?;
    web.start(&args.web, &args.data_dir, Subject::peer(&name, daemon.monitor(), None))?;
    daemon.run(async { drop(stop.await) }).await?;
    Ok(Outcome::Done)
}

pub async fn worker(args: args::Worker, web: Web) -> Result<Outcome> {
    let (stop, data_dir) = (daemon_stop()?, args.peer.data_dir.clone());
    let key = args.peer.cluster.key.clone().unwrap_or_default();
    let mut seen = BTreeSet::new();
    let config = runner::Config {
        cores: args.cores.unwrap_or_else(machine::cores),
        memory: args.memory.unwrap_or_else(machine::memory),
        gpus: args.gpus.iter().filter(|gpu| seen.insert(*gpu)).map(Name::to_string).collect(),
        work_dir: args.work_dir.unwrap_or_else(|| data_dir.join("work")),
        data_dir,
        run_as: args.run_as.map(|name| User::find(&name, &key)).transpose()?,
        register_timeout: args.register_timeout,
        register_attempts: args.register_attempts,
        app_data_ttl: args.app_data_ttl,
        log_bytes_max: args.max_log_size.max(4096),
        uses_cgroups: true,
    };
    let (mut peer, name) = open_peer(&args.peer)?;
    let _mirror = mirror::serve(&args.peer, &mut peer)?;
    let runner = Runner::open(config, &mut peer)?;
    web.start(
        &args.peer.web,
        &args.peer.data_dir,
        Subject::peer(&name, peer.monitor(), Some(runner.board())),
    )?;
    runner.run(peer, async { drop(stop.await) }).await?;
    Ok(Outcome::Done)
}

/// As [`stop_signal`]. A hang-up, which often means "reload", does not end a daemon.
fn daemon_stop() -> Result<impl Future<Output = String>> {
    let mut hangups = signal(SignalKind::hangup())?;
    tokio::spawn(async move {
        while hangups.recv().await.is_some() {
            warn!("ignoring SIGHUP: a new key file is taken up by itself, and other settings need a restart");
        }
    });
    stop_signal(None)
}

fn open_peer(args: &args::Peer) -> Result<(strew_peer::daemon::Daemon, Name)> {
    let (key, trackers) = args.cluster.load()?;
    raise_descriptor_limit();
    let name = args.name.clone().or_else(|| key.credential.grant.name.clone()).map_or_else(host_name, Ok)?;
    let daemon = strew_peer::daemon::Daemon::open(strew_peer::daemon::Config {
        key,
        trackers,
        listen: Listen { host: args.host, port: args.port },
        advertise: args.advertise,
        profile: Profile {
            name: name.clone(),
            zone: args.cluster.zone.clone(),
            labels: args.label.iter().cloned().collect(),
        },
        dest_root: args.dest_root.clone().unwrap_or_else(|| args.data_dir.join("dest")),
        data_dir: args.data_dir.clone(),
        max_upload: args.max_upload,
        max_download: args.max_download,
        tcp: args.tcp,
        quota: args.quota,
        max_memory: args.max_memory,
        max_open_files: args.max_open_files,
        upkeep: Upkeep { keep_parts: args.keep_parts, scrub_every: args.scrub_every },
        mode: Mode::Node,
    })?;
    Ok((daemon, name))
}

/// Each transfer, each local program and each ssh takes descriptors.
pub fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

pub fn host_name() -> Result<Name> {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .parse()
        .context("the host name will not do; give --name")
}
