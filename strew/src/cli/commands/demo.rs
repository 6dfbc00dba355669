//! `demo`: a master and workers on loopback, with throw-away keys. Each has its own socket and
//! folders, as on a machine of its own.

use std::{
    fs::File,
    io::{self, Read},
    net::Ipv4Addr,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use strew_client::internal::Conversation;
use strew_client::internal::Scratch;
use strew_deploy::{
    master::MasterPlugin,
    runner::{self, Runner},
};
use strew_peer::{
    daemon::Mode,
    origin::{self, WalkOptions},
};
use strew_protocol::{
    Invalid,
    control::{Change, Order, Profile, Report},
    signing,
    spec::{Plan, Strategy},
};
use strew_transport::{
    endpoint::Listen,
    keys::{self, Key},
    session::Trackers,
};
use tokio::task::JoinSet;

use super::send;
use crate::{
    cli::{
        Outcome, args, output, stop_signal, units,
        web::{TOKEN_FILE, Web},
    },
    tabs::Subject,
};

const SAMPLE_BYTES: u64 = 64 << 20;
/// With `--stay`, one more broadcast runs slowly enough to be watched.
const SLOW_RATE: u64 = 512 << 10;
const SLOW_SECONDS: u64 = 60;
const LOOPBACK: Listen = Listen { host: Some(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST)), port: 0 };

type Daemons = JoinSet<Result<(), Invalid>>;

pub async fn run(args: args::Demo, json: bool, web: Web) -> Result<Outcome> {
    let folder = Scratch::new(&std::env::temp_dir(), "strew-demo-").context("cannot make a folder")?;
    // On a large machine, each peer has dozens of sockets.
    super::daemons::raise_descriptor_limit();
    let mut daemons = Daemons::new();
    let result = show(&args, json, folder.path(), &mut daemons, web).await;
    daemons.shutdown().await;
    result
}

async fn show(
    args: &args::Demo,
    json: bool,
    folder: &Path,
    daemons: &mut Daemons,
    web: Web,
) -> Result<Outcome> {
    let stop = stop_signal(None)?;
    let source = args.path.clone().unwrap_or_else(|| folder.join("sample.bin"));
    if args.path.is_none() {
        write_sample(&source, SAMPLE_BYTES)?;
    }
    let (input, dest) =
        (send::open_path(&source, WalkOptions::default()).await?, send::default_dest(&source)?);
    let (trackers, master) = start(folder, args.peers, daemons)?;
    let admin = || Key::load(&folder.join("admin.pem"));
    let mut tracker = Conversation::new((admin()?, trackers.clone()))?;
    let question = [Report::Peers { alive_min: args.peers }];
    let joined = tracker.ask(&question, |order| matches!(order, Order::Peers(_)).then_some(()));
    tokio::select! {
        joined = joined => joined?,
        why = stop_signal(Some(Duration::from_secs(60)))? => anyhow::bail!("{why} before the peers had joined"),
    }
    tracker.close().await;
    let peers = units::count(args.peers as usize, "peer");
    output::note(&format!(
        "Sending {} to {peers} on loopback, with a tracker at {trackers}.\n",
        source.display()
    ));

    let config_for = |dest, plan| -> Result<origin::Config> {
        Ok(origin::Config {
            key: admin()?,
            trackers: trackers.clone(),
            zone: None,
            change: Change::new(dest, "all".parse()?),
            plan,
            stall_timeout: None,
            message: None,
        })
    };
    let config = config_for(dest, input.plan(Strategy::Swarm))?;
    let report = send::send(config, input, None).await?;
    report.print(json);
    let (Outcome::Done, Some(seal)) = (report.outcome(), report.state.seal) else {
        return Ok(report.outcome());
    };
    for (name, _) in &report.state.targets {
        let copy = folder.join(name.as_str()).join("dest").join(report.dest.as_str());
        ensure!(
            origin::id_of(&copy, &WalkOptions::default())? == seal.id,
            "the copy on {name} does not match the id"
        );
    }
    output::note("\nEach copy has been read back, and matches the id.");
    if args.stay {
        let ui = web.start(&Default::default(), folder, master)?.context("the demo has no web UI")?;
        let slow = folder.join("slow.bin");
        write_sample(&slow, SLOW_RATE * SLOW_SECONDS)?;
        let input = send::open_path(&slow, WalkOptions::default()).await?;
        let plan = Plan { max_rate: Some(SLOW_RATE), ..input.plan(Strategy::Swarm) };
        let config = config_for("demo/slow.bin".parse()?, plan)?;
        daemons.spawn(async { origin::send(config, input, |_| (), std::future::pending()).await.map(drop) });
        output::note(&format!("\nWatch a slow broadcast spread at {}broadcasts", ui.url()));
        let folder = folder.display();
        output::note(&format!("Its buttons ask for the token in {folder}/{TOKEN_FILE}\n"));
        output::note(&format!(
            "The cluster runs until Ctrl-C, and delivers under {folder}/peer*/dest. In another terminal, try:

  export STREW_TRACKER={trackers} STREW_KEY={folder}/admin.pem
  strew peers
  strew send FILE --to all
  strew ls
  strew submit --executors 4 -- sh -c 'echo hello from rank $RANK'
  strew apps"
        ));
        stop.await;
    }
    Ok(Outcome::Done)
}

fn start(folder: &Path, peers: u32, daemons: &mut Daemons) -> Result<(Trackers, Subject)> {
    keys::init(folder)?;
    let tracker = strew_tracker::daemon::Daemon::open(strew_tracker::daemon::Config {
        key: Key::load(&folder.join("tracker.pem"))?,
        listen: LOOPBACK,
        data_dir: folder.join("tracker"),
        forget_after: Duration::from_secs(3600),
        etcd: None,
        restore: None,
        plugin: Some(Box::new(MasterPlugin::new(Duration::from_secs(60)))),
        mirror: None,
    })?;
    let trackers: Trackers = tracker.address().to_string().parse()?;
    let master = Subject::tracker(tracker.handle(), true);
    daemons.spawn(tracker.run(std::future::pending()));
    for name in (1..=peers).map(|number| format!("peer{number}")) {
        let mut peer = strew_peer::daemon::Daemon::open(strew_peer::daemon::Config {
            key: Key::load(&folder.join("peer.pem"))?,
            trackers: trackers.clone(),
            listen: LOOPBACK,
            advertise: None,
            profile: Profile { name: name.parse()?, zone: None, labels: Default::default() },
            data_dir: folder.join(&name),
            dest_root: folder.join(&name).join("dest"),
            tcp: false,
            max_upload: None,
            max_download: None,
            max_memory: strew_peer::node::MAX_MEMORY,
            max_open_files: None,
            quota: None,
            upkeep: Default::default(),
            mode: Mode::Unlisted,
        })?;
        let worker = runner::Config {
            cores: 2,
            memory: 1 << 30,
            gpus: Vec::new(),
            work_dir: folder.join(&name).join("work"),
            data_dir: folder.join(&name),
            run_as: None,
            register_timeout: Duration::from_secs(20),
            register_attempts: 0,
            app_data_ttl: Duration::from_secs(86_400),
            log_bytes_max: 64 << 20,
            uses_cgroups: false,
        };
        daemons.spawn(Runner::open(worker, &mut peer)?.run(peer, std::future::pending()));
    }
    Ok((trackers, master))
}

fn write_sample(path: &Path, bytes: u64) -> Result<()> {
    let mut noise = blake3::Hasher::new_keyed(&signing::random()).finalize_xof().take(bytes);
    let written = File::create(path)
        .and_then(|file| io::copy(&mut noise, &mut io::BufWriter::with_capacity(1 << 20, file)));
    written.map(drop).context("cannot write a sample file")
}
