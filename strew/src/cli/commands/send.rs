//! `send`.

use std::{cell::OnceCell, io::IsTerminal, path::Path, time::Duration};

use anyhow::Result;
use strew_peer::origin::{self, Config, Input, State};
use strew_protocol::{
    control::{Change, TargetState},
    dest::Dest,
    name,
    spec::Plan,
};

use super::report::Report;
use crate::cli::{Outcome, Usage, args, progress::Progress, stop_signal};

pub async fn run(args: args::Send, json: bool) -> Result<Outcome> {
    let is_stdin = args.source == Path::new("-");
    let dest = match args.dest {
        Some(dest) => dest,
        None if is_stdin => Err(Usage("standard input has no name; give --dest".into()))?,
        None => default_dest(&args.source)?,
    };
    if is_stdin && std::io::stdin().is_terminal() {
        Err(Usage("standard input is a terminal; pipe the content in, or name a file".into()))?;
    }
    let (key, trackers) = args.cluster.load()?;
    let mut input = if is_stdin { Input::stdin()? } else { Input::open(&args.source)? };
    args.expect_size.map(|size| input.expect_size(size)).transpose()?;
    let plan = Plan { spooled: input.is_stream(), ..args.tuning.plan(input.size())? };
    let change = Change { dest, selector: args.to, once: args.once, force: args.force };
    let report =
        send(Config { key, trackers, zone: args.cluster.zone, change, plan }, input, args.timeout).await?;
    report.print(json);
    Ok(report.outcome())
}

impl args::Tuning {
    fn plan(&self, size: Option<u64>) -> Result<Plan, Usage> {
        let usual = Plan::new(self.strategy, size);
        let block_size = self.block_size.unwrap_or(usual.block_size);
        let plan = Plan {
            block_size,
            max_degree: self.max_degree.unwrap_or(usual.max_degree),
            max_rate: self.max_rate,
            compress: self.compress,
            ..usual
        };
        plan.check().map(|()| plan).map_err(|error| Usage(error.0))
    }
}

pub fn default_dest(source: &Path) -> Result<Dest, Usage> {
    let name = source.file_name().and_then(|name| name.to_str()).and_then(|name| name.parse().ok());
    name.ok_or_else(|| Usage(format!("the name of {} will not do as a dest; give --dest", source.display())))
}

/// Sends with live progress.
pub async fn send(config: Config, input: Input, timeout: Option<Duration>) -> Result<Report> {
    let (dest, plan, trackers) = (config.change.dest.clone(), config.plan, config.trackers.to_string());
    let (stop, stopped, mut progress) = (stop_signal(timeout)?, OnceCell::new(), Progress::new());
    let stop = async { drop(stopped.set(stop.await)) };
    let state = origin::send(config, input, |state| show(&mut progress, state, plan.size), stop).await?;
    if let (Some(why), []) = (stopped.get(), &state.targets[..]) {
        anyhow::bail!("{why} before the tracker at {trackers} had accepted the send");
    }
    Ok(Report { dest, plan, state, stopped: stopped.into_inner() })
}

/// The bar follows the average target, and the text names those that hold up the end.
fn show(progress: &mut Progress, state: &State, size: Option<u64>) {
    let size = state.seal.map(|seal| seal.size).or(size);
    let named = |wanted: TargetState| state.targets.iter().filter(move |(_, target)| target.state == wanted);
    let (done, working) = (named(TargetState::Delivered).count(), named(TargetState::Fetching).count());
    let held =
        named(TargetState::Fetching).chain(named(TargetState::Delivered)).map(|(_, t)| t.summary.held_bytes);
    let Some(average) = held.fold(0, u64::saturating_add).checked_div((done + working) as u64) else {
        return;
    };
    let mut remark = format!(", {done} of {} nodes done", state.targets.len());
    if done > 0 && (1..=8).contains(&working) {
        remark +=
            &format!(", waiting for {}", name::fold(named(TargetState::Fetching).map(|(name, _)| name)));
    } else if state.seal.is_none() && average >= state.read_bytes {
        remark += ", waiting for input";
    }
    if named(TargetState::Away).next().is_some() {
        remark += &format!(", out of touch: {}", name::fold(named(TargetState::Away).map(|(name, _)| name)));
    }
    progress.show(average, size, &remark);
}
