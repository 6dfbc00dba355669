//! Joins thousands of make-believe peers to a real tracker, each over its own QUIC connection, and
//! times how long a broadcast takes to give them all their sources. Then fills the history, and times `strew history`.
//!
//! Usage: `cargo run --release --example tracker_load -- target/release/strew [PEERS]`

use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
    sync::Arc,
    time::Instant,
};

use anyhow::{Context, Result, bail, ensure};
use strew_protocol::{
    control::{Change, Join, Order, Profile, Register, Report},
    history::Annotation,
    signing::{self, Signer},
    spec::{Plan, Strategy},
};
use strew_transport::{
    endpoint::Endpoint,
    keys::{self, Key},
    session::{Session, Trackers},
};
use tokio::sync::{Semaphore, mpsc};

const PEERS_PER_SOCKET: usize = 100;
/// The generator shares its cores with the tracker, so it paces its own handshakes.
const JOINS_AT_ONCE: usize = 200;
const HISTORY_ENTRIES: usize = 100_000;
/// The tracker paces each connection.
const SENDERS: usize = 250;

struct Tracker(Child);

impl Drop for Tracker {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let binary = std::fs::canonicalize(args.next().context("name the strew binary")?)?;
    let peers: usize = args.next().map_or(Ok(5000), |count| count.parse())?;
    let folder = tempfile::tempdir()?;
    keys::init(folder.path())?;
    let flags = "tracker --key tracker.pem --data-dir data --host 127.0.0.1 --port 0 --no-webui".split(' ');
    let mut tracker =
        Tracker(Command::new(&binary).args(flags).current_dir(&folder).stderr(Stdio::piped()).spawn()?);
    let greeting =
        BufReader::new(tracker.0.stderr.take().context("no log")?).lines().next().context("no log")??;
    let trackers: Trackers = greeting.rsplit(' ').next().unwrap_or_default().parse()?;
    let key = Key::load(&folder.path().join("admin.pem"))?;

    let (started, turns) = (Instant::now(), Arc::new(Semaphore::new(JOINS_AT_ONCE)));
    let (steps, mut done) = mpsc::unbounded_channel();
    let endpoints = (0..peers.div_ceil(PEERS_PER_SOCKET))
        .map(|_| Endpoint::client(&key))
        .collect::<Result<Vec<_>, _>>()?;
    for number in 0..peers {
        let peer = peer(
            number,
            endpoints[number / PEERS_PER_SOCKET].clone(),
            trackers.clone(),
            turns.clone(),
            steps.clone(),
        );
        let steps = steps.clone();
        tokio::spawn(async move { steps.send(peer.await).is_ok() });
    }
    let mut all_peers = async || {
        for _ in 0..peers {
            done.recv().await.context("the peers have ended")??;
        }
        anyhow::Ok(())
    };
    all_peers().await?;
    println!("{peers} peers joined in {:.2} s", started.elapsed().as_secs_f64());

    let (started, signer) = (Instant::now(), Signer::from_seed(&signing::random()));
    let mut origin = Session::connect(&endpoints[0], &trackers, None).await?;
    let change = Change::new("load".parse()?, "all".parse()?);
    let (proof, plan) =
        (strew_transport::prove(&signer, &origin.connection), Plan::new(Strategy::Swarm, Some(1 << 30)));
    origin.send(&Report::Register(Register { key: signer.public(), proof, zone: None, plan, change }.into()));
    tokio::spawn(async move { while origin.next().await.is_ok() {} });
    all_peers().await?;
    println!("all had their sources {:.2} s after the send began", started.elapsed().as_secs_f64());
    let status = std::fs::read_to_string(format!("/proc/{}/status", tracker.0.id()))?;
    println!(
        "the tracker's peak memory:{}",
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or_default()
    );

    let started = Instant::now();
    let senders = (0..SENDERS).map(|_| send_often(&endpoints[0], &trackers));
    futures_util::future::try_join_all(senders).await?;
    println!("{HISTORY_ENTRIES} sends have begun and ended in {:.1} s", started.elapsed().as_secs_f64());
    for flags in ["", "team/7", "--json"] {
        let started = Instant::now();
        let line = format!("history --key admin.pem --tracker {trackers} {flags}");
        let output = Command::new(&binary).args(line.split_whitespace()).current_dir(&folder).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let seconds = started.elapsed().as_secs_f64();
        println!("`history {flags}` has printed {} bytes in {seconds:.3} s", output.stdout.len());
    }
    Ok(())
}

async fn send_often(endpoint: &Endpoint, trackers: &Trackers) -> Result<()> {
    let mut session = Session::connect(endpoint, trackers, None).await?;
    let signer = Signer::from_seed(&signing::random());
    let proof = strew_transport::prove(&signer, &session.connection);
    for step in 0..HISTORY_ENTRIES / SENDERS {
        session.send(&Report::Annotate(Annotation {
            message: Some(format!("the checkpoint after step {step}, with the new tokenizer")),
            source: Some(format!("/mnt/training/runs/policy/checkpoints/step-{step}")),
            commit: None,
        }));
        let change = Change::new(format!("team/{step}").parse()?, "load0".parse()?);
        let plan = Plan::new(Strategy::Swarm, Some(1));
        session.send(&Report::Register(
            Register { key: signer.public(), proof, zone: None, plan, change }.into(),
        ));
        session.send(&Report::Unregister);
        while session.next().await? != Order::Unregistered {}
    }
    Ok(())
}

/// Reports one step when it has joined, and one when it has sources.
async fn peer(
    number: usize,
    endpoint: Endpoint,
    trackers: Trackers,
    turns: Arc<Semaphore>,
    steps: mpsc::UnboundedSender<Result<()>>,
) -> Result<()> {
    let (mut turn, signer) = (Some(turns.acquire().await?), Signer::from_seed(&signing::random()));
    let mut session = Session::connect(&endpoint, &trackers, None).await?;
    session.send(&Report::Join(Box::new(Join {
        instance: 0,
        key: signer.public(),
        proof: strew_transport::prove(&signer, &session.connection),
        profile: Profile { name: format!("load{number}").parse()?, zone: None, labels: Default::default() },
        address: ([127, 0, 0, 1], 9).into(),
        temporary: false,
        applied: Vec::new(),
        holdings: Vec::new(),
    })));
    let mut has_sources = false;
    loop {
        let is_step = match session.next().await? {
            Order::Joined => turn.take().is_some(),
            Order::Sources { sources, .. } => {
                !sources.is_empty() && !std::mem::replace(&mut has_sources, true)
            }
            Order::Refused(why) => bail!(why),
            _ => false,
        };
        if is_step {
            let _ = steps.send(Ok(()));
        }
    }
}
