//! `switch`, `rm` and `verify`: the tracker runs them, and this shows how each node fared.

use anyhow::Result;
use serde_json::{Value, json};
use strew_protocol::{
    control::{self, Change, Order, Report, TargetState, Task},
    name::{self, Name},
};

use super::lists;
use crate::cli::{Outcome, args, output, progress::Progress, units};

pub async fn run(args: args::Errand, task: Task, force: bool, json: bool) -> Result<Outcome> {
    let (dest, mut outcomes, mut progress) = (args.dest.clone(), Vec::new(), Progress::new());
    let question = Report::Errand(Change { force, ..Change::new(args.dest, args.to) }.into(), task);
    let is_last = |answer: &Order| {
        let Order::Outcomes(news) = answer else { return true };
        outcomes.clone_from(news);
        let open: Vec<_> =
            news.iter().filter(|(_, outcome)| !outcome.state.is_settled()).map(|(name, _)| name).collect();
        if open.is_empty() {
            return true;
        }
        let waits = output::waits(news.iter().map(|(name, outcome)| (name, &outcome.state)));
        let text = format!("waiting for {}{waits}", name::fold(open.clone()));
        tracing::debug!("{text}");
        progress.show_share(1.0 - open.len() as f64 / news.len() as f64, text);
        false
    };
    let limits =
        lists::Limits { awaits_tracker: false, timeout: args.timeout, stall_timeout: args.stall_timeout };
    let asked = lists::follow(args.cluster.load()?, &[question], limits, is_last).await;
    drop(progress);
    let stopped = match asked {
        Err(error) if outcomes.is_empty() => return Err(error),
        asked => asked.err().map(|error| error.to_string()).unwrap_or_default(),
    };
    let error = |outcome: &control::Outcome| match &outcome.state {
        TargetState::Delivered | TargetState::Replaced(_) => None,
        TargetState::Failed(why) => Some(why.clone()),
        TargetState::Fetching | TargetState::Waiting(_) => Some(stopped.clone()),
        _ if matches!(task, Task::Verify { .. }) => Some("the node is down".into()),
        _ => Some("the node is down, and will follow when it connects".into()),
    };
    let done = || outcomes.iter().filter(|(_, outcome)| outcome.state.is_done());
    if json {
        let target = |(name, outcome): &(Name, control::Outcome)| {
            let is_ok = outcome.state.is_done();
            let mut target = json!({ "name": name, "ok": is_ok, "error": error(outcome) });
            if task != Task::Remove {
                (target["version"], target["fetched_bytes"]) =
                    (json!(outcome.version), json!(outcome.fetched_bytes));
            }
            if let Task::Switch { .. } = task {
                target["replaced_by"] = json!(outcome.state.replaced_by());
            }
            if let Task::Verify { .. } = task {
                (target["problem"], target["repaired"]) =
                    (json!(outcome.problem), json!(is_ok && outcome.problem.is_some()));
            }
            target
        };
        output::json(&json!({ "dest": dest, "targets": outcomes.iter().map(target).collect::<Value>() }));
    } else {
        output::line(&format!(
            "{dest}: done on {} of {}",
            done().count(),
            units::count(outcomes.len(), "node")
        ));
        let remarks = done().map(|(name, outcome)| (name, remark(task, outcome)));
        output::groups(remarks).for_each(|(names, remark)| output::line(&format!("  {names}: {remark}")));
    }
    let errors = outcomes.iter().filter_map(|(name, outcome)| Some((name, error(outcome)?)));
    output::groups(errors)
        .for_each(|(names, error)| output::note(&format!("error: {dest} on {names}: {error}")));
    if task == (Task::Verify { repairs: false })
        && outcomes.iter().any(|(_, outcome)| outcome.problem.is_some())
    {
        output::note(&format!("`strew verify {dest} --repair` fetches again what differs."));
    }
    Ok(Outcome::of(done().count(), outcomes.len()))
}

fn remark(task: Task, outcome: &control::Outcome) -> String {
    if let Some(by) = outcome.state.replaced_by() {
        return format!("replaced by {by}, which began later");
    }
    let version = outcome.version.unwrap_or(0);
    match (task, &outcome.problem) {
        (Task::Remove, None) => "removed".into(),
        (Task::Remove, Some(problem)) => format!("the versions are removed; {problem}"),
        (Task::Switch { .. }, _) if outcome.fetched_bytes == 0 => format!("now version {version}"),
        (Task::Switch { .. }, _) => format!("now version {version}, fetched from other nodes"),
        (Task::Verify { .. }, None) => format!("version {version} is intact"),
        (Task::Verify { .. }, Some(problem)) => format!("version {version} is repaired; {problem}"),
    }
}
