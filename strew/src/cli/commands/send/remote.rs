//! `send --ssh` and `send --slurm`, and the commands that they start on the hosts.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use strew_peer::origin::{Input, State};
use strew_protocol::{dest, name};
use strew_remote::{
    Config, Guests, Network, Preparation,
    hosts::{self, Hosts},
    launch::{Launcher, Role, Slurm, Ssh},
    path,
};
use strew_transport::session;
use tokio::signal::unix::{SignalKind, signal};

use super::{Opened, last_name, open};
use crate::cli::{
    Outcome, Usage, args,
    commands::{daemons, dry_run, report::Report},
    output,
    progress::Progress,
    stop_signal,
};

const CLUSTER_FLAGS: [&str; 6] = ["to", "once", "together", "keep", "except", "message"];

#[derive(clap::Args)]
#[command(next_help_heading = "Without a cluster")]
pub struct Flags {
    /// Send to these hosts through ssh, in place of --to: a comma list of [USER@]HOST[:PORT], with ranges, or @FILE
    #[arg(long, value_name = "HOSTS", value_parser = hosts::parse, conflicts_with_all = CLUSTER_FLAGS)]
    ssh: Option<Hosts>,
    /// Send to every node of the current Slurm allocation, in place of --to
    #[arg(long, requires = "dest", conflicts_with_all = CLUSTER_FLAGS, conflicts_with_all = ["ssh", "ssh_command"])]
    slurm: bool,
    /// Change what is at the dest into the source, and fetch only what differs. The host's own files stay, and an interrupted send resumes
    #[arg(long, conflicts_with = "to")]
    update: bool,
    /// ssh with options of your own, as in 'ssh -p 2222 -i key'
    #[arg(long, value_name = "COMMAND", conflicts_with = "to")]
    ssh_command: Option<String>,
    /// The network for the content: an interface, as in ib0, or a subnet, as in 10.1.0.0/16 [default: the one that leads to this machine]
    #[arg(long, value_name = "INTERFACE|SUBNET", conflicts_with = "to")]
    network: Option<Network>,
    /// Where the hosts reach this machine over UDP [default: any of its addresses, and any port]
    #[arg(long, value_name = "HOST[:PORT]", conflicts_with = "to", value_parser = |text: &str| session::parse_host(text, 0))]
    advertise: Option<(String, u16)>,
    /// Pass the content through one host, without first trying UDP between the hosts and this machine
    #[arg(long, conflicts_with_all = ["to", "advertise"])]
    relay: bool,
}

#[derive(clap::Args)]
pub struct GuestFlags {
    /// Carry UDP between the sender and the hosts
    #[arg(long)]
    relay: bool,
}

pub async fn run(args: args::Send, json: bool) -> Result<Outcome> {
    let started = Instant::now();
    let stop = stop_signal(args.timeout)?;
    let launcher = args.remote.launcher()?;
    if args.dest.is_none() {
        last_name(&args.source)?;
    }
    let opened = open(&args).await?;
    let dest = exact_dest(&args, &opened)?;
    let shown = dest.display().to_string();
    if args.dry_run {
        let targets = Vec::from_iter(launcher.names().into_iter().map(|name| (name, true)));
        return dry_run::print(&shown, &targets, &opened.input, json);
    }
    let config = Config {
        launcher,
        path: if args.remote.slurm { resolve_here(&dest)? } else { dest },
        force: args.force,
        update: args.remote.update,
        advertise: args.remote.advertise.clone(),
        network: args.remote.network.clone(),
        relay: args.remote.relay,
        source: (!opened.plan.spooled).then_some((args.source.clone(), args.walk_options()?)),
        source_name: opened.last_name(&args.source).ok().map(|name| name.to_string()),
        alters_source: args.chmod.is_some() || args.follow_links,
        filters_source: !args.include.is_empty() || !args.exclude.is_empty(),
    };
    let Opened { input, plan, pinned } = opened;
    let commit = pinned.map(|pinned| pinned.commit);
    let mut report = Report { dest: shown, plan, state: State::default(), stopped: None, commit };
    daemons::raise_descriptor_limit();
    let mut guests = Guests::new(config, &input)?;
    let work = async {
        let mut progress = Progress::new();
        tokio::select! {
            prepared = guests.prepare(move |preparation| show(&mut progress, &preparation)) => prepared?,
            why = stop => bail!("{why} while the hosts were being prepared; nothing has changed"),
        }
        let time_left = args.timeout.map(|timeout| timeout.saturating_sub(started.elapsed()));
        deliver(&args, &mut guests, input, &mut report, time_left).await
    };
    let result = work.await;
    tokio::select! {
        has_finished = guests.close() => if !has_finished {
            output::note("warning: some hosts have not finished deleting the folder .strew-get-* beside the dest");
        },
        _ = stop_signal(None)? => {}
    }
    result?;
    report.state = guests.conclude(report.state);
    report.print(json);
    Ok(report.outcome())
}

async fn deliver(
    args: &args::Send,
    guests: &mut Guests,
    input: Input,
    report: &mut Report,
    timeout: Option<Duration>,
) -> Result<()> {
    let Some((config, detours)) =
        guests.origin(report.plan, args.cluster.zone.clone(), args.stall_timeout)?
    else {
        return Ok(());
    };
    if let Some(relay) = guests.relay().filter(|_| !args.remote.relay) {
        output::note(&format!(
            "No UDP passes between {relay} and this machine, so the content goes through that host."
        ));
    }
    let sent = super::send_by(detours, config, input, timeout).await?;
    report.state = sent.state;
    report.stopped = sent.stopped;
    tokio::select! {
        () = guests.commit(&report.state, report.stopped.as_deref()) => Ok(()),
        why = stop_signal(None)? => bail!("{why} while the hosts were putting the content in place"),
    }
}

impl Flags {
    fn launcher(&self) -> Result<Launcher, Usage> {
        let Some(Hosts { logins, warnings }) = self.ssh.clone() else {
            return Slurm::current().map(Launcher::Slurm).map_err(|error| Usage(format!("{error:#}")));
        };
        for warning in warnings {
            output::note(&format!("warning: {warning}"));
        }
        match shlex::split(self.ssh_command.as_deref().unwrap_or("ssh")) {
            Some(command) if !command.is_empty() => Ok(Launcher::Ssh(Ssh::new(command, logins))),
            _ => Err(Usage("--ssh-command is empty, or has a quote that is not closed".into())),
        }
    }
}

/// As with scp, the source goes inside `~` or `.`, and a file also inside `DIR/`.
fn exact_dest(args: &args::Send, opened: &Opened) -> Result<PathBuf, Usage> {
    let Some(given) = &args.dest else {
        let name = PathBuf::from(opened.last_name(&args.source)?.as_str());
        return Ok(if name.to_string_lossy().starts_with('~') {
            PathBuf::from(".").join(name)
        } else {
            name
        });
    };
    let is_file_into_folder = opened.input.tree().is_none() && dest::is_written_as_folder(given);
    if path::has_name(given) && !is_file_into_folder {
        return Ok(given.clone());
    }
    let nameless =
        |_| Usage(format!("the source has no name of its own, so add a name to {}", given.display()));
    Ok(given.join(opened.last_name(&args.source).map_err(nameless)?.as_str()))
}

/// As for sbcast, a relative path starts where the job script is.
fn resolve_here(dest: &std::path::Path) -> Result<PathBuf> {
    path::resolve(dest, Some(".".as_ref())).context("cannot use --dest")
}

fn show(progress: &mut Progress, Preparation { waiting, hosts, is_shipping }: &Preparation) {
    let shipping = if *is_shipping { ", which may need a copy of strew" } else { "" };
    let share = 1.0 - waiting.len() as f64 / *hosts as f64;
    progress.show_share(share, format!("preparing {}{shipping}", name::fold(*waiting)));
}

pub async fn run_guest(is_slurm: bool, flags: GuestFlags) -> Result<Outcome> {
    let role = Role { is_slurm, is_relay: flags.relay };
    daemons::raise_descriptor_limit();
    if role.is_relay {
        strew_remote::tunnel::relay(role).await?;
        return Ok(Outcome::Done);
    }
    let stop = stop_signal(None)?;
    let mut hangups = signal(SignalKind::hangup())?;
    let stop = async {
        tokio::select! {
            why = stop => why,
            _ = hangups.recv() => "hung up".into(),
        }
    };
    strew_remote::guest::run(role, stop).await?;
    Ok(Outcome::Done)
}
