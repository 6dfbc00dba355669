//! `init`, `tracker` and `peer`: what it takes to run a cluster.

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use strew_peer::daemon::{Mode, Upkeep};
use strew_protocol::{
    control::Profile,
    endpoint::Listen,
    keys::{self, Key},
    name::Name,
};

use strew_tracker::daemon::EtcdConfig;

use crate::cli::{Outcome, args, output, stop_signal};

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

pub async fn tracker(args: args::Tracker) -> Result<Outcome> {
    let stop = stop_signal(None)?;
    let daemon = strew_tracker::daemon::Daemon::open(strew_tracker::daemon::Config {
        key: Key::load(&args.key)?,
        listen: Listen { host: args.host, port: args.port },
        data_dir: args.data_dir,
        forget_after: args.forget_after,
        etcd: (!args.etcd.is_empty()).then_some(EtcdConfig {
            urls: args.etcd,
            authority: args.etcd_ca,
            identity: args.etcd_key,
        }),
    })?;
    daemon.run(async { drop(stop.await) }).await?;
    Ok(Outcome::Done)
}

pub async fn peer(args: args::Peer) -> Result<Outcome> {
    let stop = stop_signal(None)?;
    let (key, trackers) = args.cluster.load()?;
    // Each transfer and each local program takes a descriptor.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let name = args.name.or_else(|| key.credential.name.clone()).map_or_else(host_name, Ok)?;
    let daemon = strew_peer::daemon::Daemon::open(strew_peer::daemon::Config {
        key,
        trackers,
        listen: Listen { host: args.host, port: args.port },
        advertise: args.advertise,
        profile: Profile { name, zone: args.cluster.zone, labels: args.label.into_iter().collect() },
        dest_root: args.dest_root.unwrap_or_else(|| args.data_dir.join("dest")),
        data_dir: args.data_dir,
        max_upload: args.max_upload,
        max_download: args.max_download,
        quota: args.quota,
        upkeep: Upkeep { keep_parts: args.keep_parts, scrub_every: args.scrub_every },
        mode: Mode::Node,
    })?;
    daemon.run(async { drop(stop.await) }).await?;
    Ok(Outcome::Done)
}

pub fn host_name() -> Result<Name> {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .parse()
        .context("the host name will not do; give --name")
}
