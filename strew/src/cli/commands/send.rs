//! `send`.

use std::{
    cell::OnceCell,
    io::IsTerminal,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use strew_peer::origin::{self, Config, Exclude, Input, State};
use strew_protocol::{
    Invalid,
    control::{Change, TargetState},
    dest::{self, Dest},
    listing::as_path,
    name,
    spec::Plan,
};
use strew_sources::Url;

use super::{dry_run, report::Report};
use crate::cli::{Outcome, Usage, args, output, progress::Progress, stop_signal};

const SKIPPED_SHOWN: usize = 10;

pub async fn run(args: args::Send, json: bool) -> Result<Outcome> {
    let Some(selector) = args.to.clone() else { return super::ssh::run(args, json).await };
    let mut dest = match &args.dest {
        Some(path) => parse_dest(path)?,
        None => last_name(&args.source)?,
    };
    let ((key, trackers), started) = (args.cluster.load()?, Instant::now());
    let (input, plan) = open(&args).await?;
    if let Some(path) = &args.dest {
        dest = parse_dest(&place_inside(path, &args.source, &input)?)?;
    }
    let timeout = args.timeout.map(|timeout| timeout.saturating_sub(started.elapsed()));
    let args::Send { once, force, together, keep, stall_timeout, .. } = args;
    let change = Change { dest, selector, once, force, together, keep };
    if args.dry_run {
        return dry_run::run((key, trackers), change, &input, timeout, json).await;
    }
    let report =
        send(Config { key, trackers, zone: args.cluster.zone, change, plan, stall_timeout }, input, timeout)
            .await?;
    report.print(json);
    Ok(report.outcome())
}

fn parse_dest(path: &Path) -> Result<Dest, Usage> {
    let text = path.to_str().ok_or_else(|| Usage("a dest must be UTF-8".into()))?;
    text.parse().map_err(|Invalid(why)| Usage(why))
}

/// A file goes into a dest that is written as a folder, and never takes its place.
fn place_inside(dest: &Path, source: &Path, input: &Input) -> Result<PathBuf, Usage> {
    if input.tree().is_some() || !dest::is_written_as_folder(dest) {
        return Ok(dest.into());
    }
    let nameless =
        |_| Usage(format!("the source has no name of its own, so add a name to {}", dest.display()));
    Ok(dest.join(last_name(source).map_err(nameless)?.as_str()))
}

pub fn last_name(source: &Path) -> Result<Dest, Usage> {
    match source.to_str().and_then(Url::recognise) {
        _ if source == Path::new("-") => Err(Usage("standard input has no name; give --dest".into())),
        Some(url) => {
            let dest = url.last_name().and_then(|name| name.parse().ok());
            dest.ok_or_else(|| Usage("the URL ends in no name that will do as a dest; give --dest".into()))
        }
        None => default_dest(source),
    }
}

pub async fn open(args: &args::Send) -> Result<(Input, Plan)> {
    let (is_stdin, url) = (args.source == Path::new("-"), args.source.to_str().and_then(Url::recognise));
    if is_stdin && std::io::stdin().is_terminal() {
        Err(Usage("standard input is a terminal; pipe the content in, or name a file".into()))?;
    }
    let open = async {
        match url {
            Some(url) => Ok(url.open(&args.exclude, args.expect_size.is_some()).await?),
            None if is_stdin => Ok(Input::stdin()?),
            None => open_path(&args.source, args.exclude.clone()).await,
        }
    };
    let mut input = tokio::select! {
        input = open => input?,
        why = stop_signal(args.timeout)? => bail!("{why} while the source was being opened; nothing has changed"),
    };
    if input.tree().is_none() && !args.exclude.is_empty() {
        Err(Usage("the source is a single file, and --exclude is for directories".into()))?;
    }
    if input.tree().is_some() && input.size() == Some(0) {
        let name = if args.source.is_dir() { args.source.display().to_string() } else { "the source".into() };
        output::note(&format!("warning: {name} is empty, or has only empty files; is a share not mounted?"));
    }
    args.expect_size.map(|size| input.expect_size(size)).transpose()?;
    let plan = args.tuning.plan(&input)?;
    Ok((input, plan))
}

pub async fn open_path(path: &Path, excludes: Vec<Exclude>) -> Result<Input> {
    let source = path.to_owned();
    let input = tokio::task::spawn_blocking(move || Input::open(&source, &excludes)).await??;
    let skipped = input.tree().map_or(&[][..], |tree| &tree.skipped);
    for name in skipped.iter().take(SKIPPED_SHOWN) {
        output::note(&format!(
            "warning: skipping {:?}, which is a socket, a device or a named pipe",
            path.join(as_path(name))
        ));
    }
    if skipped.len() > SKIPPED_SHOWN {
        output::note(&format!("warning: skipping {} more of those", skipped.len() - SKIPPED_SHOWN));
    }
    Ok(input)
}

impl args::Tuning {
    fn plan(&self, input: &Input) -> Result<Plan, Usage> {
        let usual = input.plan(self.strategy);
        let plan = Plan {
            block_size: self.block_size.unwrap_or(usual.block_size),
            max_degree: self.max_degree.unwrap_or(usual.max_degree),
            max_rate: self.max_rate,
            compress: self.compress,
            ..usual
        };
        plan.check().map(|()| plan).map_err(|error| Usage(error.0))
    }
}

/// `.` and `..` stand for their folders' names.
pub fn default_dest(source: &Path) -> Result<Dest, Usage> {
    let named =
        if source.file_name().is_some() { source.into() } else { source.canonicalize().unwrap_or_default() };
    let name = named.file_name().and_then(|name| name.to_str()).and_then(|name| name.parse().ok());
    name.ok_or_else(|| Usage(format!("the name of {} will not do as a dest; give --dest", source.display())))
}

/// Sends with live progress.
pub async fn send(config: Config, input: Input, timeout: Option<Duration>) -> Result<Report> {
    let (dest, plan, trackers) = (config.change.dest.to_string(), config.plan, config.trackers.to_string());
    let (stop, stopped, mut progress) = (stop_signal(timeout)?, OnceCell::new(), Progress::new());
    let stop = async { drop(stopped.set(stop.await)) };
    let state = origin::send(config, input, |state| show(&mut progress, state, plan.size), stop).await?;
    if let (Some(why), []) = (stopped.get(), &state.targets[..]) {
        bail!("{why} before the tracker at {trackers} had accepted the send");
    }
    Ok(Report { dest, plan, state, stopped: stopped.into_inner() })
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
    let average = state.average_bytes();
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
    progress.show(average, state.seal.map(|seal| seal.size).or(size), &remark);
}
