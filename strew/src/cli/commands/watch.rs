//! `watch`: a line for each version of a dest, so that a server can reload.

use std::{
    io::{self, Write},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Result, bail};
use serde_json::json;
use strew_client::{
    Client, Config,
    internal::{self, Node},
};
use strew_peer::local::{Ask, Get, Held, Reply, Socket};
use strew_protocol::{control::Wanted, dest::Dest};

use crate::cli::{Outcome, args, output, stop_signal, units, variables};

/// A node hears only of the versions that are sent to it. For others, it must ask.
const INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// The dest
    dest: Dest,
    /// Exit after this many lines
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Try the daemon with this data folder first
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Give up after this long
    #[arg(long, value_name = "TIME", value_parser = units::parse_time)]
    timeout: Option<Duration>,
    #[command(flatten)]
    cluster: args::Cluster,
}

pub async fn run(args: Args, json: bool) -> Result<Outcome> {
    let (stop, args::Cluster { tracker, key, zone }) = (stop_signal(None)?, args.cluster);
    let config =
        tracker.iter().fold(Config::default(), |config, tracker| config.tracker(tracker.to_string()));
    let config =
        zone.iter().fold(key.iter().fold(config, Config::key), |config, zone| config.zone(zone.as_str()));
    let client = Client::connect(
        args.data_dir.or_else(variables::peer_data_dir).iter().fold(config, Config::data_dir),
    )
    .await?;
    tokio::select! {
        () = watch(internal::node(&client), &args.dest, args.count, json) => {}
        _ = stop => {}
        () = tokio::time::sleep(args.timeout.unwrap_or_default()), if args.timeout.is_some() => bail!("timed out while watching {}", args.dest),
    }
    Ok(Outcome::Done)
}

/// Ends after `count` lines, or when nobody reads them. All else may pass, and is waited out.
async fn watch(node: &Node, dest: &Dest, mut count: Option<u64>, json: bool) {
    // The socket keeps the last version from being pruned.
    let (mut last, mut said, mut news) = (None::<(PathBuf, Socket)>, String::new(), None);
    while count != Some(0) {
        if news.is_none() {
            news = subscribe(node).await.ok();
        }
        match look(node, dest, last.is_none()).await {
            Ok((held, socket)) => {
                if last.as_ref().is_none_or(|(path, _)| *path != held.path) {
                    if print(&held, json).is_err() {
                        return;
                    }
                    count = count.map(|count| count - 1);
                }
                (last, said) = (Some((held.path, socket)), String::new());
            }
            Err(error) if error.to_string() != said => {
                said = error.to_string();
                output::note(&format!("waiting: {said}"));
            }
            Err(_) => {}
        }
        match &mut news {
            _ if count == Some(0) => {}
            Some(socket) => {
                if let Ok(Reply::Failed(_)) = tokio::time::timeout(INTERVAL, socket.reply()).await {
                    news = None;
                }
            }
            None => tokio::time::sleep(INTERVAL).await,
        }
    }
}

async fn subscribe(node: &Node) -> Result<Socket> {
    let mut socket = node.socket().await?;
    socket.send(&Ask::Watch).await?;
    Ok(socket)
}

/// The daemon checks what it delivers. Only what was there before needs to be read again.
async fn look(node: &Node, dest: &Dest, checks: bool) -> Result<(Held, Socket)> {
    let (mut socket, what) = (node.socket().await?, Wanted::Dest(dest.clone()));
    socket.send(&Ask::Get(Get::new(what.clone()))).await?;
    let mut held = internal::follow(node, &mut socket, &mut drop).await?;
    if !held.is_in_sight() {
        bail!("this program cannot see {}; mount the store at that path", held.path.display());
    }
    if checks {
        held = internal::fetch(node, &mut socket, what, &mut drop).await?.held;
    }
    Ok((held, socket))
}

fn print(Held { about, path }: &Held, json: bool) -> io::Result<()> {
    let object = json!({ "dest": about.dest, "version": about.version, "id": about.seal.id.to_string(), "bytes": about.seal.size, "path": path.to_string_lossy() }).to_string();
    io::stdout()
        .write_all(&[if json { object.as_bytes() } else { path.as_os_str().as_bytes() }, b"\n"].concat())
}
