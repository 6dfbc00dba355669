//! `watch`: a line for each version of a dest, so that a server can reload.

use std::{
    io::{self, Write},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Result, bail};
use serde_json::json;
use strew_client::{Client, Config, Error, Watch, internal};
use strew_peer::local::Held;
use strew_protocol::dest::Dest;

use crate::cli::{Outcome, args, output, stop_signal, units, variables};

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
        watched = watch(client.watch(args.dest.as_str()), args.count, json) => watched?,
        _ = stop => {}
        () = tokio::time::sleep(args.timeout.unwrap_or_default()), if args.timeout.is_some() => bail!("timed out while watching {}", args.dest),
    }
    Ok(Outcome::Done)
}

/// Ends after `count` lines, or when nobody reads them.
async fn watch(mut watch: Watch, count: Option<u64>, json: bool) -> Result<()> {
    // It keeps the last version from being pruned.
    let mut _last = None;
    for _ in 0..count.unwrap_or(u64::MAX) {
        let mut said = None;
        let mut say = |error: Option<&Error>| {
            let cause = error.map(Error::to_string);
            if let Some(cause) = cause.as_ref().filter(|_| cause != said) {
                output::note(&format!("waiting: {cause}"));
            }
            said = cause;
        };
        let fetched = internal::next_version(&mut watch, true, &mut say).await?;
        if print(internal::held(&fetched), json).is_err() {
            break;
        }
        _last = Some(fetched);
    }
    Ok(())
}

fn print(Held { about, path }: &Held, json: bool) -> io::Result<()> {
    let object = json!({ "dest": about.dest, "version": about.version, "id": about.seal.id.to_string(), "bytes": about.seal.size, "path": path.to_string_lossy() }).to_string();
    io::stdout()
        .write_all(&[if json { object.as_bytes() } else { path.as_os_str().as_bytes() }, b"\n"].concat())
}
