//! The master's `/workers`, `/applications` and `/executors`.

use std::collections::BTreeMap;

use maud::{Markup, html};
use serde_json::{Value, json};
use strew_deploy::{
    app::{Part, Run, RunState},
    messages::{Answer, AppInfo, Ask, WorkerInfo},
};
use strew_protocol::units;
use strew_ui::{Problem, Request, Tab};

use super::{
    Leader, logs,
    parts::{self, items, number, text},
    table::{Column, Show::*, Table},
    unexpected, with,
};

const RUN_COLUMNS: [Column; 10] = [
    ("Process", "process", Plain),
    ("Attempt", "attempt", Plain),
    ("State", "state", State),
    ("Worker", "worker", Plain),
    ("Address", "address", Plain),
    ("Cores", "cores", Plain),
    ("Memory", "memory_bytes", Bytes),
    ("Cached blocks", "cached_blocks", Plain),
    ("Disk used", "disk_bytes", Bytes),
    ("Logs", "run", With(logs::links)),
];

pub fn tabs(master: &Leader) -> [Tab; 3] {
    let kill = |master: Leader, request: Request| async move {
        master.ask(Ask::Kill(app_name(&request))).await.map(drop)
    };
    [
        Tab::new("workers", "Workers").page("", with(master, load_workers), render_workers),
        Tab::new("applications", "Applications")
            .page("", with(master, load_apps), render_apps)
            .page("{app}", with(master, load_app), render_app)
            .action("{app}/kill", with(master, kill)),
        Tab::new("executors", "Executors").page("", with(master, load_executors), render_executors),
    ]
}

fn app_name(request: &Request) -> String {
    request.get("app").unwrap_or_default().into()
}

impl Leader {
    pub(super) async fn workers(&self) -> Result<(bool, Vec<WorkerInfo>), Problem> {
        let Answer::Workers { is_recovering, workers } = self.ask(Ask::Workers).await? else {
            return Err(unexpected());
        };
        Ok((is_recovering, workers))
    }

    pub(super) async fn apps(&self) -> Result<Vec<AppInfo>, Problem> {
        if let Answer::Apps(apps) = self.ask(Ask::Apps).await? { Ok(apps) } else { Err(unexpected()) }
    }

    pub(super) async fn app(&self, request: &Request) -> Result<AppInfo, Problem> {
        if let Answer::App(app) = self.ask(Ask::App { app: app_name(request), known: None }).await? {
            Ok(*app)
        } else {
            Err(unexpected())
        }
    }

    /// The cache and the disk are those of each run's node.
    async fn run_rows(&self, apps: &[AppInfo]) -> Result<Value, Problem> {
        let peers = self.look(|tracker, _| tracker.peer_views()).await?;
        let vitals: BTreeMap<_, _> =
            peers.into_iter().filter_map(|peer| Some((peer.info.profile.name, peer.vitals?))).collect();
        let row = |app: &AppInfo, Run { id, worker, address, state, .. }: &Run| {
            let needs = app
                .driver
                .as_ref()
                .filter(|_| id.part == Part::Driver)
                .map_or(app.needs, |&(_, needs)| needs);
            json!({
                "app": id.app.to_string(), "name": app.name, "run": id.folder(), "process": id.part.to_string(), "attempt": id.attempt,
                "state": state.name(id.part), "error": state.cause(), "worker": worker, "address": address,
                "cores": needs.cores, "memory_bytes": (needs.memory > 0).then_some(needs.memory),
                "cached_blocks": vitals.get(worker).map(|vitals| vitals.stored_blocks), "disk_bytes": vitals.get(worker).map(|vitals| vitals.stored_bytes),
            })
        };
        Ok(apps.iter().flat_map(|app| app.runs.iter().map(|run| row(app, run))).collect())
    }
}

async fn load_workers(master: Leader, _: Request) -> Result<Value, Problem> {
    let (is_recovering, mut workers) = master.workers().await?;
    workers.sort_by(|a, b| parts::natural(a.name.as_str()).cmp(&parts::natural(b.name.as_str())));
    let workers: Value = workers.iter().map(crate::cli::worker_json).collect();
    Ok(json!({ "state": if is_recovering { "RECOVERING" } else { "ALIVE" }, "workers": workers }))
}

fn render_workers(data: &Value, request: &Request) -> Markup {
    let workers = items(&data["workers"]);
    let alive = || workers.iter().filter(|worker| worker["state"] == "ALIVE");
    let sum = |field: &str| alive().map(|worker| number(&worker[field])).fold(0, u64::saturating_add);
    let table = Table {
        id: "workers",
        title: "Workers",
        empty: "No worker has registered. Start one on each node: `strew worker --tracker HOST --key peer.pem --data-dir DIR`",
        columns: &[
            ("Name", "name", Plain),
            ("State", "state", State),
            ("Address", "address", Plain),
            ("Processes", "processes", Plain),
            ("Cores", "cores_used", CountOf("cores")),
            ("Memory", "memory_used_bytes", BytesOf("memory_bytes")),
            ("GPUs", "gpus_used", CountOf("gpus")),
        ],
    };
    html! {
        h1 { "Workers" }
        div.card { (parts::stats(&[
            ("Master", text(&data["state"])),
            ("Workers alive", alive().count().to_string()),
            ("Cores used", sum("cores_used").to_string()),
            ("Cores free", sum("cores").saturating_sub(sum("cores_used")).to_string()),
            ("Memory used", units::size(sum("memory_used_bytes"))),
            ("Memory free", units::size(sum("memory_bytes").saturating_sub(sum("memory_used_bytes")))),
        ])) }
        (table.render(workers, request))
    }
}

fn app_row(app: &AppInfo) -> Value {
    let running =
        app.runs.iter().filter(|run| run.id.part != Part::Driver && run.state == RunState::Running).count();
    json!({
        "app": app.id.to_string(), "name": app.name, "state": app.state.name(), "has_ended": app.state.has_ended(), "remark": app.remark,
        "executors": app.executors, "running": running, "each": app.needs.to_string(), "driver": app.driver.as_ref().map(|(state, _)| state),
        "submitted": units::date(app.id.unix_seconds.into()), "seconds": app.seconds,
    })
}

fn app_link(row: &Value) -> Markup {
    html! { a href={ "applications/" (text(&row["app"])) } { (text(&row["app"])) } }
}

fn kill_button(row: &Value) -> Markup {
    let app = text(&row["app"]);
    html! { @if row["has_ended"] != true { button.danger data-post={ "applications/" (app) "/kill" } data-confirm={ "Kill " (app) "?" } { "Kill" } } }
}

async fn load_apps(master: Leader, _: Request) -> Result<Value, Problem> {
    let apps = master.apps().await?;
    let rows = |has_ended| {
        apps.iter().rev().filter(|app| app.state.has_ended() == has_ended).map(app_row).collect::<Value>()
    };
    Ok(json!({ "running": rows(false), "finished": rows(true) }))
}

fn render_apps(data: &Value, request: &Request) -> Markup {
    let columns: &[Column] = &[
        ("Id", "app", With(app_link)),
        ("Name", "name", Prose),
        ("State", "state", State),
        ("Executors", "running", CountOf("executors")),
        ("Each with", "each", Plain),
        ("Driver", "driver", State),
        ("Time", "seconds", Time),
        ("Remark", "remark", Prose),
        ("", "has_ended", With(kill_button)),
    ];
    let running = Table {
        id: "running",
        title: "Running",
        empty: "Nothing runs. Try `strew submit -- hostname`",
        columns,
    };
    let finished = Table {
        id: "finished",
        title: "Finished",
        empty: "The last 200 applications will be listed here.",
        columns,
    };
    html! { h1 { "Applications" } (running.render(items(&data["running"]), request)) (finished.render(items(&data["finished"]), request)) }
}

async fn load_app(master: Leader, request: Request) -> Result<Value, Problem> {
    let app = master.app(&request).await?;
    let mut data = app_row(&app);
    data["processes"] = master.run_rows(&[app]).await?;
    Ok(data)
}

fn render_app(app: &Value, request: &Request) -> Markup {
    let columns = &[&RUN_COLUMNS[..], &[("Cause", "error", Prose)]].concat();
    let table = Table { id: "processes", title: "Processes", empty: "None has been started.", columns };
    html! {
        h1 { (text(&app["name"])) " " span.muted { (text(&app["app"])) } " " (parts::badge(&text(&app["state"]))) }
        div.card {
            (parts::stats(&[
                ("Executors running", format!("{} of {}", app["running"], app["executors"])),
                ("Each with", text(&app["each"])),
                ("Driver", app["driver"].as_str().unwrap_or("none").into()),
                ("Time", units::time(app["seconds"].as_f64().unwrap_or(0.0))),
                ("Submitted", text(&app["submitted"])),
            ]))
            p.pager { (kill_button(app)) (text(&app["remark"])) }
        }
        (table.render(items(&app["processes"]), request))
    }
}

async fn load_executors(master: Leader, _: Request) -> Result<Value, Problem> {
    Ok(json!({ "executors": master.run_rows(&master.apps().await?).await? }))
}

fn render_executors(data: &Value, request: &Request) -> Markup {
    let columns = &[&[("Application", "app", With(app_link))], &RUN_COLUMNS[..]].concat();
    let empty = "Nothing runs. Try `strew submit -- hostname`. Those that have ended are on their application's page.";
    let table = Table { id: "executors", title: "Executors and drivers", empty, columns };
    html! { h1 { "Executors" } (table.render(items(&data["executors"]), request)) }
}
