//! How a send went: a result for each node, and a few lines that explain the transfer.

use serde_json::{Value, json};
use strew_peer::origin::State;
use strew_protocol::{
    control::{Target, TargetState},
    name::{self, Name},
    spec::Plan,
};

use super::verdict::verdict;
use crate::cli::{Outcome, output, units};

/// With more targets, names are folded in place of a row each.
const ROWS_MAX: usize = 24;
const SLOWEST_SHOWN: usize = 3;
/// `--base` is worth a tip if it would save this share of at least this much.
const SAVED_SHARE_MIN: f64 = 0.25;
const TIP_BYTES_MIN: u64 = 1 << 20;

pub struct Report {
    pub dest: String,
    pub plan: Plan,
    pub state: State,
    /// Why the command did not wait for the end.
    pub stopped: Option<String>,
    /// Of a source on the Hub.
    pub commit: Option<String>,
}

impl Report {
    pub fn outcome(&self) -> Outcome {
        let done = self.state.targets.iter().filter(|(_, target)| target.state.is_done());
        Outcome::of(done.count(), self.state.targets.len())
    }

    pub fn print(&self, json: bool) {
        if json {
            output::json(&self.to_json());
        } else {
            self.print_nodes();
            self.explain().iter().for_each(|line| output::line(line));
        }
        let replaced = self
            .state
            .targets
            .iter()
            .filter_map(|(name, target)| Some((name, target.state.replaced_by()?.into())));
        for (names, by) in output::groups(replaced) {
            output::note(&format!(
                "warning: on {names}, {by} of {} has replaced this send, which began earlier",
                self.dest
            ));
        }
        self.print_base_tip();
        self.print_failures("error");
    }

    fn print_base_tip(&self) {
        let State { saving, sent_bytes, .. } = self.state;
        let share = saving.difference_bytes as f64 / saving.sent_bytes as f64;
        if share <= 1.0 - SAVED_SHARE_MIN && sent_bytes >= TIP_BYTES_MIN {
            output::note(&format!(
                "tip: with the previous version as --base, this would have sent about {} in place of {}",
                units::size((share * sent_bytes as f64) as u64),
                units::size(sent_bytes)
            ));
        }
    }

    pub fn print_failures(&self, kind: &str) {
        let failures =
            self.state.targets.iter().filter_map(|(name, target)| Some((name, self.error(target)?)));
        for (names, error) in output::groups(failures) {
            output::note(&format!("{kind}: {} was not delivered to {names}: {error}", self.dest));
        }
    }

    fn to_json(&self) -> Value {
        let state = &self.state;
        let target = |(name, target): &(Name, Target)| {
            json!({
                "name": name,
                "ok": target.state.is_done(),
                "seconds": target.seconds,
                "fetched_bytes": target.summary.fetched_bytes,
                "reused_bytes": target.summary.reused_bytes,
                "error": self.error(target),
                "replaced_by": target.state.replaced_by(),
            })
        };
        let mut report = json!({
            "id": state.seal.map(|seal| seal.id.to_string()),
            "dest": self.dest,
            "version": state.version,
            "bytes": state.read_bytes,
            "seconds": state.seconds,
            "origin_sent_bytes": state.sent_bytes,
            "targets": state.targets.iter().map(target).collect::<Vec<_>>(),
        });
        if let Some(commit) = &self.commit {
            report["commit"] = commit.as_str().into();
        }
        report
    }

    fn error(&self, target: &Target) -> Option<String> {
        Some(match &target.state {
            TargetState::Delivered | TargetState::Replaced(_) => return None,
            TargetState::Failed(why) => why.clone(),
            TargetState::Down | TargetState::Away => "the node is down; check `strew peer` there".into(),
            TargetState::Fetching | TargetState::Waiting(_) => {
                let next = if self.state.version.is_some() {
                    "the node goes on fetching"
                } else {
                    "nothing has changed"
                };
                format!("{}; {next}", self.stopped.as_deref().unwrap_or("unfinished"))
            }
        })
    }

    /// Slowest first.
    fn delivered(&self) -> Vec<&(Name, Target)> {
        let mut done: Vec<_> =
            self.state.targets.iter().filter(|(_, target)| target.state == TargetState::Delivered).collect();
        done.sort_by(|a, b| b.1.seconds.total_cmp(&a.1.seconds));
        done
    }

    fn print_nodes(&self) {
        if self.state.targets.len() > ROWS_MAX {
            return output::line(&format!(
                "ok: {}",
                output::or_dash(name::fold(self.delivered().iter().map(|(name, _)| name)))
            ));
        }
        let row = |(name, target): &(Name, Target)| {
            let result = match target.state {
                TargetState::Delivered => "ok",
                TargetState::Replaced(_) => "replaced",
                _ => "FAILED",
            };
            let (fetched, served) =
                (units::size(target.summary.fetched_bytes), units::size(target.summary.sent_bytes));
            [
                name.to_string(),
                result.into(),
                units::time(target.seconds),
                fetched,
                units::size(target.summary.reused_bytes),
                served,
            ]
        };
        output::table(
            ["NODE", "RESULT", "TIME", "FETCHED", "REUSED", "PASSED ON"],
            self.state.targets.iter().map(row),
        );
    }

    fn explain(&self) -> Vec<String> {
        let (state, done) = (&self.state, self.delivered());
        let (Some(seal), Some((_, last))) = (state.seal, done.first()) else {
            return Vec::new();
        };
        let (size, all) = (seal.size, units::count(state.targets.len(), "node"));
        let nodes = if done.len() == state.targets.len() { all } else { format!("{} of {all}", done.len()) };
        let version = state.version.map(|number| format!("version {number} of ")).unwrap_or_default();
        if state.version.is_none() && state.sent_bytes == 0 && size > 0 {
            return vec![String::new(), format!("{} is already this content on {nodes}.", self.dest)];
        }
        let arrived = done.iter().map(|(_, target)| size.saturating_sub(target.summary.reused_bytes));
        let arrived_bytes = arrived.fold(0, u64::saturating_add);
        let mut lines = vec![
            String::new(),
            format!(
                "Sent {} to {nodes} as {version}{}, in {}.",
                units::size(size),
                self.dest,
                units::time(last.seconds)
            ),
            format!("  id       {}", seal.id),
            format!(
                "  rate     {} to each node, {} in all",
                units::rate(arrived_bytes / done.len() as u64, last.seconds),
                units::rate(arrived_bytes, last.seconds)
            ),
            format!(
                "  origin   sent {:.2} copies ({}, blocks of {})",
                state.sent_bytes as f64 / size.max(1) as f64,
                self.plan.strategy.name(),
                units::size(self.plan.block_size.bytes() as u64)
            ),
        ];
        let slowest = done
            .iter()
            .take(SLOWEST_SHOWN)
            .map(|(name, target)| format!("{name} ({})", units::time(target.seconds)));
        lines.push(format!("  slowest  {}", slowest.collect::<Vec<_>>().join(", ")));
        lines.push(format!("  limit    {}", verdict(state, &self.plan, last)));
        if state.would_gain_by_tcp {
            lines.push(
                "  tip      the sender's CPU was busy with QUIC; `strew peer --tcp` on the nodes costs less"
                    .into(),
            );
        }
        lines
    }
}
