//! The master's `/applications` and `/executors`.

use std::collections::BTreeMap;

use maud::{Markup, html};
use serde_json::{Value, json};
use strew_deploy::{
    app::{Part, Run, RunState},
    messages::{Answer, AppInfo, Ask},
};
use strew_protocol::units;
use strew_ui::{Problem, Request, Tab};

use super::{
    Leader, logs,
    parts::{self, items, number, text},
    table::{Column, Show::*, Table},
    unexpected, with,
};

const RUN_COLUMNS: [Column; 7] = [
    ("Process", "process", Plain),
    ("Attempt", "attempt", Plain),
    ("State", "status", State),
    ("Worker", "worker", Prose),
    ("Books", "needs", Prose),
    ("Logs", "run", With(logs::links)),
    ("Remark", "remark", Prose),
];

pub fn tabs(master: &Leader) -> [Tab; 2] {
    let kill = |master: Leader, request: Request| async move {
        master.ask(Ask::Kill(app_name(&request))).await.map(drop)
    };
    [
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

    /// `cached_blocks` and `disk_bytes` are those of each run's node, so they are only in the JSON.
    async fn run_rows(&self, apps: &[AppInfo]) -> Result<Value, Problem> {
        let peers = self.look(|tracker, _| tracker.peer_views()).await?;
        let vitals: BTreeMap<_, _> =
            peers.into_iter().filter_map(|peer| Some((peer.info.profile.name, peer.vitals?))).collect();
        let silent_nodes = self.silent_nodes().await?;
        let row = |app: &AppInfo, Run { id, worker, address, state, .. }: &Run| {
            let needs = app
                .driver
                .as_ref()
                .filter(|_| id.part == Part::Driver)
                .map_or(app.needs, |&(_, needs)| needs);
            let silent = silent_nodes.get(worker).filter(|_| state.is_active());
            let remark = silent.map(|silent| format!("its worker is {}", silent.remark()));
            json!({
                "status": silent.map_or(state.name(id.part).into(), |silent| silent.state()),
                "remark": remark.as_deref().or(state.cause()), "needs": needs.to_string(),
                "app": id.app.to_string(), "name": app.name, "run": id.folder(), "process": id.part.to_string(), "attempt": id.attempt,
                "state": state.name(id.part), "error": state.cause(), "worker": worker, "address": address,
                "cores": needs.cores, "memory_bytes": (needs.memory > 0).then_some(needs.memory),
                "cached_blocks": vitals.get(worker).map(|vitals| vitals.stored_blocks), "disk_bytes": vitals.get(worker).map(|vitals| vitals.stored_bytes),
            })
        };
        Ok(apps.iter().flat_map(|app| app.runs.iter().map(|run| row(app, run))).collect())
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
    html! { @if row["has_ended"] != true { button.danger data-post={ "applications/" (app) "/kill" } data-confirm={ "Kill " (text(&row["name"])) " (" (app) ")?" } { "Kill" } } }
}

/// Once an application has ended, how many of them run says nothing.
fn executors(row: &Value) -> Markup {
    let running = number(&row["running"]);
    let all = number(&row["executors"]);
    html! { @if row["has_ended"] == true { (all) } @else { (parts::bar(running as f64 / all as f64, "busy")) (running) " of " (all) } }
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
        ("Name", "name", Prose),
        ("Id", "app", With(app_link)),
        ("State", "state", State),
        ("Executors", "executors", With(executors)),
        ("Each with", "each", Prose),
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
        key: &["app"],
    };
    let finished = Table {
        id: "finished",
        title: "Finished",
        empty: "The last 200 applications will be listed here.",
        columns,
        key: &["app"],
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
    let empty = "None has been started.";
    let table = Table { id: "processes", title: "Processes", empty, columns: &RUN_COLUMNS, key: &["run"] };
    let executors = match app["has_ended"] == true {
        true => ("Executors", text(&app["executors"])),
        false => ("Executors running", format!("{} of {}", app["running"], app["executors"])),
    };
    html! {
        h1 { (text(&app["name"])) " " span.muted { (text(&app["app"])) } " " (parts::badge(&text(&app["state"]))) }
        div.card {
            (parts::stats(&[
                executors,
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
    let columns =
        &[&[("Name", "name", Prose), ("Application", "app", With(app_link))], &RUN_COLUMNS[..]].concat();
    let empty = "Nothing runs. Try `strew submit -- hostname`. Those that have ended are on their application's page.";
    let table =
        Table { id: "executors", title: "Executors and drivers", empty, columns, key: &["app", "run"] };
    html! { h1 { "Executors" } (table.render(items(&data["executors"]), request)) }
}
