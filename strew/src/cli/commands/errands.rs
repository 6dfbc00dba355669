//! `switch`, `rm` and `verify`: the tracker runs them, and this shows how each node fared.

use anyhow::Result;
use serde_json::{Value, json};
use strew_client::internal::Conversation;
use strew_protocol::{
    control::{self, Change, Report, TargetState, Task},
    dest::Dest,
    name::{self, Name},
};

use crate::cli::{
    Outcome,
    args::{self, VersionChoice},
    output,
    progress::Progress,
    tracker::Stopped,
    units,
};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Switch { together: bool },
    Remove,
    Verify { repairs: bool },
}

pub async fn switch(args: args::Switch, json: bool) -> Result<Outcome> {
    let args::Switch { dest, version, force, together, message, errand } = args;
    let change = Box::new(Change { force, together, ..errand.change(&dest)? });
    let report = match version {
        VersionChoice::Number(number) => Report::Errand(change, Task::Switch { number }),
        VersionChoice::Previous => Report::SwitchBack(change),
    };
    run(&dest, Kind::Switch { together }, report, message.message, &errand, json).await
}

pub async fn rm(args::Rm { dest, message, errand }: args::Rm, json: bool) -> Result<Outcome> {
    let report = Report::Errand(errand.change(&dest)?.into(), Task::Remove);
    run(&dest, Kind::Remove, report, message.message, &errand, json).await
}

pub async fn verify(
    args::Verify { dest, repair: repairs, errand }: args::Verify,
    json: bool,
) -> Result<Outcome> {
    let report = Report::Errand(errand.change(&dest)?.into(), Task::Verify { repairs });
    run(&dest, Kind::Verify { repairs }, report, None, &errand, json).await
}

impl args::Errand {
    fn change(&self, dest: &Dest) -> Result<Change> {
        Ok(Change::new(dest.clone(), self.except.apply(&self.to)?))
    }
}

async fn run(
    dest: &Dest,
    kind: Kind,
    report: Report,
    message: Option<String>,
    args: &args::Errand,
    json: bool,
) -> Result<Outcome> {
    let mut outcomes = Vec::new();
    let mut progress = Progress::new();
    let follow = async |tracker: &mut Conversation| {
        tracker.stall_timeout = args.stall_timeout;
        let note = |news: &[(Name, control::Outcome)]| {
            outcomes = news.into();
            show(&mut progress, news);
        };
        Ok(tracker.run_errand(report, message, note).await?)
    };
    let followed = args.reach.converse(follow).await;
    drop(progress);
    let has_begun = outcomes.iter().any(|(_, outcome)| outcome.state.is_settled());
    let may_be_staging = kind == (Kind::Switch { together: true }) && !has_begun;
    let stopped = match followed.map_err(|error| explain(error, may_be_staging)) {
        Ok(_) => String::new(),
        Err(error) if outcomes.is_empty() || may_be_staging => return Err(error),
        Err(error) => error.to_string(),
    };
    Ok(print(dest, kind, &outcomes, &stopped, json))
}

fn explain(error: anyhow::Error, may_be_staging: bool) -> anyhow::Error {
    let Some(Stopped { why, was_connected: true, .. }) = error.downcast_ref() else { return error };
    match may_be_staging {
        true => anyhow::anyhow!("{why}; either no node switches or all do, and `strew history` says which"),
        false => anyhow::anyhow!("{why}; the nodes go on"),
    }
}

fn show(progress: &mut Progress, news: &[(Name, control::Outcome)]) {
    let open =
        Vec::from_iter(news.iter().filter(|(_, outcome)| !outcome.state.is_settled()).map(|(name, _)| name));
    if !open.is_empty() {
        let share = 1.0 - open.len() as f64 / news.len() as f64;
        let waits = output::waits(news.iter().map(|(name, outcome)| (name, &outcome.state)));
        let text = format!("waiting for {}{waits}", name::fold(open));
        tracing::debug!("{text}");
        progress.show_share(share, text);
    }
}

/// `stopped` says why the command has not waited for the nodes that are still at work.
fn print(
    dest: &Dest,
    kind: Kind,
    outcomes: &[(Name, control::Outcome)],
    stopped: &str,
    json: bool,
) -> Outcome {
    let error = |outcome: &control::Outcome| match &outcome.state {
        TargetState::Delivered | TargetState::Replaced(_) => None,
        TargetState::Failed(why) => Some(why.clone()),
        TargetState::Fetching | TargetState::Waiting(_) => Some(stopped.into()),
        _ if matches!(kind, Kind::Verify { .. }) => Some("the node is down".into()),
        _ => Some("the node is down, and will follow when it connects".into()),
    };
    let done = || outcomes.iter().filter(|(_, outcome)| outcome.state.is_done());
    if json {
        let target = |(name, outcome): &(Name, control::Outcome)| {
            let is_ok = outcome.state.is_done();
            let mut target = json!({ "name": name, "ok": is_ok, "error": error(outcome) });
            if kind != Kind::Remove {
                (target["version"], target["fetched_bytes"]) =
                    (json!(outcome.version), json!(outcome.fetched_bytes));
            }
            if let Kind::Switch { .. } = kind {
                target["replaced_by"] = json!(outcome.state.replaced_by());
            }
            if let Kind::Verify { .. } = kind {
                (target["problem"], target["repaired"]) =
                    (json!(outcome.problem), json!(is_ok && outcome.problem.is_some()));
            }
            target
        };
        output::json(&json!({ "dest": dest, "targets": outcomes.iter().map(target).collect::<Value>() }));
    } else {
        output::line(&format!("{dest}: {}", summary(kind, outcomes)));
        let remarks = done().map(|(name, outcome)| (name, remark(kind, outcome)));
        output::groups(remarks).for_each(|(names, remark)| output::line(&format!("  {names}: {remark}")));
    }
    let errors = outcomes.iter().filter_map(|(name, outcome)| Some((name, error(outcome)?)));
    output::groups(errors)
        .for_each(|(names, error)| output::note(&format!("error: {dest} on {names}: {error}")));
    if kind == (Kind::Verify { repairs: false })
        && outcomes.iter().any(|(_, outcome)| outcome.problem.is_some())
    {
        output::note(&format!("`strew verify {dest} --repair` fetches again what differs."));
    }
    Outcome::of(done().count(), outcomes.len())
}

fn summary(kind: Kind, outcomes: &[(Name, control::Outcome)]) -> String {
    let all = units::count(outcomes.len(), "node");
    let done = outcomes.iter().filter(|(_, outcome)| outcome.state.is_done()).count();
    let differing =
        outcomes.iter().filter(|(_, outcome)| outcome.problem.is_some() && !outcome.state.is_done()).count();
    match kind {
        Kind::Verify { .. } if differing > 0 => {
            format!("checked on {} of {all}, and damaged or missing on {differing}", done + differing)
        }
        _ => format!("done on {done} of {all}"),
    }
}

fn remark(kind: Kind, outcome: &control::Outcome) -> String {
    if let Some(by) = outcome.state.replaced_by() {
        return format!("replaced by {by}, which began later");
    }
    let version = outcome.version.unwrap_or(0);
    match (kind, &outcome.problem) {
        (Kind::Remove, None) => "removed".into(),
        (Kind::Remove, Some(problem)) => format!("the versions are removed; {problem}"),
        (Kind::Switch { .. }, _) if outcome.fetched_bytes == 0 => format!("now version {version}"),
        (Kind::Switch { .. }, _) => format!("now version {version}, fetched from other nodes"),
        (Kind::Verify { .. }, None) => format!("version {version} is intact"),
        (Kind::Verify { .. }, Some(problem)) => format!("version {version} is repaired; {problem}"),
    }
}
