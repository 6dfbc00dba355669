//! `/status` on a peer or a worker.

use std::sync::{Arc, Mutex};

use maud::{Markup, html};
use serde_json::{Value, json};
use strew_deploy::{
    app::Resources,
    runner::{Board, Shown},
};
use strew_peer::daemon::{CopyStatus, Monitor, Status, TransferStatus};
use strew_protocol::{lock, units};
use strew_ui::{Problem, Request, Tab};

use super::{
    logs,
    parts::{self, items, number, text},
    table::{Column, Show::*, Table},
    with,
};

type Node = (Monitor, Option<Arc<Mutex<Board>>>);

pub fn tab(monitor: &Monitor, board: &Option<Arc<Mutex<Board>>>) -> Tab {
    Tab::new("status", "Status").page("", with(&(monitor.clone(), board.clone()), load), render)
}

pub async fn look(monitor: &Monitor) -> Result<Status, Problem> {
    monitor.status().await.ok_or_else(|| Problem::unavailable("The daemon is stopping."))
}

pub fn booked(board: &Board) -> Resources {
    board
        .runs
        .iter()
        .filter(|run| run.state.is_active())
        .fold(Resources::default(), |all, run| all.plus(run.needs))
}

pub fn run_row(Shown { id, name, needs, state, started }: &Shown) -> Value {
    json!({
        "app": id.app.to_string(), "name": name, "run": id.folder(), "process": id.part.to_string(), "attempt": id.attempt,
        "state": state.name(id.part), "error": state.cause(), "needs": needs.to_string(), "started": units::date(*started as u64),
    })
}

pub const RUN_COLUMNS: &[Column] = &[
    ("Name", "name", Prose),
    ("Application", "app", Plain),
    ("Process", "process", Plain),
    ("Attempt", "attempt", Plain),
    ("State", "state", State),
    ("Books", "needs", Prose),
    ("Started", "started", Plain),
    ("Logs", "run", With(logs::links)),
    ("Cause", "error", Prose),
];

async fn load((monitor, board): Node, _: Request) -> Result<Value, Problem> {
    let (mut status, usage, mut copies) =
        (look(&monitor).await?, monitor.usage().await, monitor.copies().await);
    status.transfers.sort_by_key(|transfer| transfer.broadcast);
    copies.sort_by(|a, b| (&a.dest, b.version).cmp(&(&b.dest, a.version)));
    let transfer = |TransferStatus { broadcast, fetches, size, summary, leechers }: &TransferStatus| {
        json!({
            "broadcast": broadcast.to_string(), "dest": fetches.as_ref().map(ToString::to_string), "bytes": size,
            "state": if fetches.is_some() { "FETCHING" } else { "SERVING" },
            "progress": if fetches.is_some() { size.map(|size| (summary.held_bytes as f64 / size.max(1) as f64).min(1.0)) } else { Some(1.0) },
            "fetched_bytes": summary.fetched_bytes, "reused_bytes": summary.reused_bytes, "sent_bytes": summary.sent_bytes, "leechers": leechers,
        })
    };
    let copy = |CopyStatus { dest, version, seal, state }: &CopyStatus| json!({ "dest": dest.to_string(), "version": version, "id": seal.id.to_string(), "bytes": seal.size, "state": state });
    let worker = board.map(|board| {
        let board = lock(&board);
        let runs = |is_active| board.runs.iter().filter(|run| run.state.is_active() == is_active).map(run_row).collect::<Value>();
        json!({
            "is_registered": board.is_registered, "cores": board.total.cores, "cores_used": booked(&board).cores,
            "memory_bytes": board.total.memory, "memory_used_bytes": booked(&board).memory, "running": runs(true), "finished": runs(false),
        })
    });
    Ok(json!({
        "name": status.profile.name, "zone": status.profile.zone, "labels": status.profile.labels, "address": status.address, "problem": status.lost,
        "upload_rate": status.vitals.upload_rate, "download_rate": status.vitals.download_rate,
        "max_upload": status.rates.max_upload, "max_download": status.rates.max_download, "limits": parts::limits(status.rates),
        "dest_bytes": usage.dest_bytes, "cache_bytes": usage.cache_bytes, "quota_bytes": usage.quota, "free_bytes": usage.free_bytes,
        "transfers": status.transfers.iter().map(transfer).collect::<Value>(), "store": copies.iter().map(copy).collect::<Value>(), "worker": worker,
    }))
}

fn render(data: &Value, request: &Request) -> Markup {
    let (worker, size) = (&data["worker"], |value: &Value| units::size(number(value)));
    let mut stats = vec![
        ("Receiving", parts::rate(number(&data["download_rate"]) as f64)),
        ("Sending", parts::rate(number(&data["upload_rate"]) as f64)),
        ("Versions", size(&data["dest_bytes"])),
        ("Cache", format!("{} of {}", size(&data["cache_bytes"]), size(&data["quota_bytes"]))),
        ("Disk free", size(&data["free_bytes"])),
    ];
    if data["limits"] != "" {
        stats.insert(2, ("Limits", text(&data["limits"])));
    }
    if worker.is_object() {
        stats.push(("Cores", format!("{} of {}", worker["cores_used"], worker["cores"])));
        stats.push((
            "Memory",
            format!("{} of {}", size(&worker["memory_used_bytes"]), size(&worker["memory_bytes"])),
        ));
    }
    let transfers = Table {
        id: "transfers",
        title: "Transfers",
        empty: "Nothing is on its way. Try `strew get DEST` here, or `strew send FILE --to all` elsewhere.",
        columns: &[
            ("Broadcast", "broadcast", Plain),
            ("Dest", "dest", Prose),
            ("State", "state", State),
            ("Progress", "progress", Progress),
            ("Size", "bytes", Bytes),
            ("Fetched", "fetched_bytes", Bytes),
            ("Reused", "reused_bytes", Bytes),
            ("Passed on", "sent_bytes", Bytes),
            ("Leechers", "leechers", Plain),
        ],
        key: &["broadcast"],
    };
    let store = Table {
        id: "store",
        title: "Store",
        empty: "This node holds nothing yet. `strew ls` lists what there is.",
        columns: &[
            ("Dest", "dest", Prose),
            ("Version", "version", Plain),
            ("State", "state", State),
            ("Size", "bytes", Bytes),
            ("Id", "id", With(parts::short_id)),
        ],
        key: &["dest", "version", "id"],
    };
    let runs = |id, title, empty| {
        Table { id, title, empty, columns: RUN_COLUMNS, key: &["app", "run"] }
            .render(items(&worker[id]), request)
    };
    html! {
        h1 {
            (text(&data["name"])) " " span.muted { (text(&data["zone"])) " " (text(&data["labels"])) } " "
            (parts::badge(if data["problem"].is_null() { "ALIVE" } else { "AWAY" }))
        }
        div.card {
            (parts::stats(&stats))
            @if let Some(problem) = data["problem"].as_str() { ul.reasons { li.slow { (problem) } } }
        }
        (transfers.render(items(&data["transfers"]), request))
        @if worker.is_object() {
            (runs("running", "Running executors and drivers", "Nothing runs here. Try `strew submit -- hostname`"))
            (runs("finished", "Finished executors and drivers", "None has ended since this worker started."))
        }
        (store.render(items(&data["store"]), request))
    }
}
