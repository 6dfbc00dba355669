//! `send`.

mod held_files;
pub mod remote;
mod source;
mod warnings;

use std::{
    cell::OnceCell,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use strew_client::internal;
use strew_peer::origin::{self, Config, Detours, Input, State};
use strew_protocol::{
    Invalid,
    control::{Change, TargetState},
    dest::Dest,
    name,
};

pub use self::source::{Opened, default_dest, last_name, open, open_path};
use super::{dry_run, report::Report};
use crate::cli::{Outcome, Usage, args, output, progress::Progress, stop_signal, variables};

pub async fn run(args: args::Send, json: bool) -> Result<Outcome> {
    let Some(selector) = &args.to else { return remote::run(args, json).await };
    let selector = args.except.apply(selector)?;
    // These are checked before a slow source is opened.
    match &args.dest {
        Some(path) => parse_dest(path)?,
        None => last_name(&args.source)?,
    };
    args.cluster.load()?;
    let started = Instant::now();
    let time_left = || args.timeout.map(|timeout| timeout.saturating_sub(started.elapsed()));
    let mut opened = open(&args).await?;
    if args.chmod.is_none() {
        warnings::warn_of_private_files(&args.source, &opened.input);
    }
    let dest = match &args.dest {
        Some(path) => parse_dest(&opened.place_inside(path, &args.source)?)?,
        None => opened.last_name(&args.source)?,
    };
    let args::Send { once, force, together, keep, .. } = args;
    let change = Change { dest, selector, once, force, together, keep };
    if args.dry_run {
        return dry_run::run(&args.cluster, change, &opened.input, time_left(), json).await;
    }
    let skips_files = held_files::skip(&args, &change, &mut opened).await?;
    let mut sent = send_opened(&args, change.clone(), opened, time_left()).await;
    let has_failed = sent.as_ref().map_or(true, |Report { stopped, state, .. }| {
        stopped.is_none() && state.cancellation.is_none() && state.version.is_none()
    });
    if skips_files && has_failed {
        output::note("warning: the nodes' copies have not served, so all of it is downloaded");
        sent = send_opened(&args, change, open(&args).await?, time_left()).await;
    }
    let report = sent?;
    if let Some(why) = report.state.cancellation {
        bail!(why);
    }
    report.print(json);
    Ok(report.outcome())
}

async fn send_opened(
    args: &args::Send,
    change: Change,
    opened: Opened,
    timeout: Option<Duration>,
) -> Result<Report> {
    let Opened { mut input, mut plan, pinned } = opened;
    if args.base.is_none() {
        let data_dir = variables::peer_data_dir();
        internal::use_own_copy(&mut input, args.cluster.key.as_deref(), data_dir.as_deref(), &change.dest)
            .await;
        // The block size of a download has been settled by what it skips.
        if pinned.is_none() {
            plan = args.tuning.plan(&input)?;
        }
    }
    let (key, trackers) = args.cluster.load()?;
    let zone = args.cluster.zone.clone();
    let message = args.message.message.clone();
    let config = Config { key, trackers, zone, change, plan, stall_timeout: args.stall_timeout, message };
    let mut report = send(config, input, timeout).await?;
    if let Some(pinned) = pinned {
        if let Some(seal) = report.state.seal {
            // Without its notes, the next send only downloads more.
            let _ = pinned.known_files.save(seal.id, plan.block_size);
        }
        report.commit = Some(pinned.commit);
    }
    Ok(report)
}

fn parse_dest(path: &Path) -> Result<Dest, Usage> {
    let text = path.to_str().ok_or_else(|| Usage("a dest must be UTF-8".into()))?;
    text.parse().map_err(|Invalid(why)| Usage(why))
}

/// Sends with live progress.
pub async fn send(config: Config, input: Input, timeout: Option<Duration>) -> Result<Report> {
    send_by(Detours::new(), config, input, timeout).await
}

async fn send_by(
    detours: Detours,
    config: Config,
    input: Input,
    timeout: Option<Duration>,
) -> Result<Report> {
    let (dest, plan, trackers) = (config.change.dest.to_string(), config.plan, config.trackers.to_string());
    let (stop, stopped, mut progress) = (stop_signal(timeout)?, OnceCell::new(), Progress::new());
    let stop = async { drop(stopped.set(stop.await)) };
    let state =
        origin::send_by(detours, config, input, |state| show(&mut progress, state, plan.size), stop).await?;
    if let (Some(why), []) = (stopped.get(), &state.targets[..]) {
        bail!("{why} before the tracker at {trackers} had accepted the send");
    }
    Ok(Report { dest, plan, state, stopped: stopped.into_inner(), commit: None })
}

/// The bar follows the average target, and the text names those that hold up the end.
fn show(progress: &mut Progress, state: &State, size: Option<u64>) {
    if state.targets.is_empty() {
        return progress.show_share(0.0, "waiting for the tracker to accept the send".into());
    }
    let named = |fits: fn(&TargetState) -> bool| {
        Vec::from_iter(state.targets.iter().filter(|(_, target)| fits(&target.state)).map(|(name, _)| name))
    };
    let done = named(TargetState::is_done).len();
    let working = named(TargetState::is_at_work);
    let away = named(|state| *state == TargetState::Away);
    let waits = output::waits(state.targets.iter().map(|(name, target)| (name, &target.state)));
    let average = state.average_bytes(|summary| summary.held_bytes);
    let mut remark = format!(", {done} of {} nodes done", state.targets.len());
    if state.has_lost_tracker {
        remark += ", waiting for the tracker";
    } else if !waits.is_empty() {
        remark += &waits;
    } else if done > 0 && (1..=8).contains(&working.len()) {
        remark += &format!(", waiting for {}", name::fold(working));
    } else if state.seal.is_none() && average >= state.read_bytes {
        remark += match state.is_spool_full {
            true => ", waiting for a second node to hold the blocks; see `strew status`",
            false => ", waiting for input",
        };
    }
    if !away.is_empty() {
        remark += &format!(", out of touch: {}", name::fold(away));
    }
    // A node counts a block as reused just before it counts it as held.
    let reused_bytes = state.average_bytes(|summary| summary.reused_bytes.min(summary.held_bytes));
    progress.show(average, reused_bytes, state.seal.map(|seal| seal.size).or(size), &remark);
}
