//! `apps`, `kill`, `workers` and `drain`.

use anyhow::Result;
use serde_json::{Value, json};
use strew_deploy::{
    app::{Part, Run, RunState},
    messages::{Answer, AppInfo, Ask, WorkerInfo, WorkerState},
};
use strew_protocol::{name, printable, selector::Selector};

use super::master::{Master, PAUSE, unexpected};
use crate::cli::{
    Outcome,
    output::{self, or_dash},
    progress::Progress,
    units,
};

pub fn rank(part: Part) -> Value {
    if let Part::Rank(rank) = part { rank.into() } else { "driver".into() }
}

fn running(app: &AppInfo) -> usize {
    app.runs.iter().filter(|run| run.id.part != Part::Driver && run.state == RunState::Running).count()
}

pub fn to_json(app: &AppInfo) -> Value {
    let process = |Run { id, worker, state, .. }: &Run| json!({ "rank": rank(id.part), "attempt": id.attempt, "worker": worker, "state": state.name(id.part), "error": state.cause() });
    json!({
        "id": app.id.to_string(),
        "name": app.name,
        "state": app.state.name(),
        "remark": app.remark,
        "executors": app.executors,
        "running": running(app),
        "driver": app.driver.as_ref().map(|(state, _)| state),
        "submitted": units::date(app.id.unix_seconds.into()),
        "seconds": app.seconds,
        "processes": app.runs.iter().map(process).collect::<Value>(),
    })
}

fn print_table(apps: &[AppInfo]) {
    let row = |app: &AppInfo| {
        [
            app.id.to_string(),
            printable(&app.name),
            app.state.name().into(),
            format!("{}/{}", running(app), app.executors),
            or_dash(app.driver.iter().map(|(state, _)| state.as_str()).collect()),
            units::time(app.seconds),
            app.remark.clone().unwrap_or_default(),
        ]
    };
    output::table(["ID", "NAME", "STATE", "RUNNING", "DRIVER", "TIME", "REMARK"], apps.iter().map(row));
}

pub async fn list(master: &mut Master, json: bool) -> Result<Outcome> {
    let Answer::Apps(apps) = master.ask(Ask::Apps).await? else { return Err(unexpected()) };
    match json {
        true => output::json(&apps.iter().map(to_json).collect()),
        false if apps.is_empty() => {
            output::line("Nothing has been submitted yet. Try `strew submit -- hostname`.")
        }
        false => print_table(&apps),
    }
    Ok(Outcome::Done)
}

pub async fn show(master: &mut Master, app: &str, json: bool) -> Result<Outcome> {
    let app = master.ask_about(Ask::App { app: app.into(), known: None }).await?;
    if json {
        output::json(&json!([to_json(&app)]));
        return Ok(Outcome::Done);
    }
    print_table(std::slice::from_ref(&app));
    let row = |Run { id, worker, state, .. }: &Run| {
        [
            id.part.to_string(),
            id.attempt.to_string(),
            worker.to_string(),
            state.name(id.part).into(),
            state.cause().unwrap_or_default().into(),
        ]
    };
    output::line("");
    output::table(["PROCESS", "ATTEMPT", "WORKER", "STATE", "CAUSE"], app.runs.iter().map(row));
    Ok(Outcome::Done)
}

pub async fn kill(master: &mut Master, app: String, json: bool) -> Result<Outcome> {
    let (mut app, mut progress) = (master.ask_about(Ask::Kill(app)).await?, Progress::new());
    while !app.is_over() {
        let left = name::fold(app.runs.iter().filter(|run| run.state.is_active()).map(|run| &run.worker));
        progress.show_share(0.0, format!("waiting for its processes on {left}"));
        tokio::time::sleep(PAUSE).await;
        master.refresh(&mut app).await?;
    }
    drop(progress);
    match json {
        true => output::json(&to_json(&app)),
        false => output::line(&format!("{} is {}.", app.id, app.state.name())),
    }
    Ok(Outcome::Done)
}

pub async fn workers(master: &mut Master, wait: Option<usize>, json: bool) -> Result<Outcome> {
    master.is_patient = wait.is_some();
    let mut progress = Progress::new();
    loop {
        let Answer::Workers { workers, .. } = master.ask(Ask::Workers).await? else {
            return Err(unexpected());
        };
        let (alive, wanted) =
            (workers.iter().filter(|worker| worker.state == WorkerState::Alive).count(), wait.unwrap_or(0));
        if alive >= wanted {
            drop(progress);
            return Ok(print_workers(&workers, json));
        }
        progress.show_share(alive as f64 / wanted as f64, format!("{alive} of {wanted} workers are alive"));
        tokio::time::sleep(PAUSE).await;
    }
}

pub async fn drain(master: &mut Master, selector: Selector, drains: bool, json: bool) -> Result<Outcome> {
    let Answer::Workers { workers, .. } = master.ask(Ask::Drain { selector, drains }).await? else {
        return Err(unexpected());
    };
    Ok(print_workers(&workers, json))
}

pub fn worker_json(WorkerInfo { name, address, state, total, used, runs }: &WorkerInfo) -> Value {
    json!({
        "name": name, "address": address, "state": state.name(), "processes": runs,
        "cores": total.cores, "cores_used": used.cores,
        "memory_bytes": total.memory, "memory_used_bytes": used.memory,
        "gpus": total.gpus, "gpus_used": used.gpus,
    })
}

fn print_workers(workers: &[WorkerInfo], json: bool) -> Outcome {
    let row = |WorkerInfo { name, state, total, used, runs, .. }: &WorkerInfo| {
        [
            name.to_string(),
            state.name().into(),
            runs.to_string(),
            format!("{}/{}", used.cores, total.cores),
            format!("{}/{}", units::size(used.memory), units::size(total.memory)),
            format!("{}/{}", used.gpus, total.gpus),
        ]
    };
    match json {
        true => output::json(&workers.iter().map(worker_json).collect()),
        false if workers.is_empty() => {
            output::line("No worker has registered. Start one with `strew worker`.")
        }
        false => {
            output::table(["NAME", "STATE", "PROCESSES", "CORES", "MEMORY", "GPUS"], workers.iter().map(row))
        }
    }
    Outcome::Done
}
