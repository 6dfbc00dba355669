//! The master's `/workers`.

use maud::{Markup, html};
use serde_json::{Value, json};
use strew_deploy::messages::{Answer, Ask, WorkerInfo, WorkerState};
use strew_protocol::units;
use strew_ui::{Problem, Request, Tab};

use super::{
    Leader,
    parts::{self, Silent, items, number, text},
    table::{Show::*, Table},
    unexpected, with,
};

pub fn tab(master: &Leader) -> Tab {
    Tab::new("workers", "Workers").page("", with(master, load), render)
}

impl Leader {
    pub(super) async fn workers(&self) -> Result<(bool, Vec<WorkerInfo>), Problem> {
        let Answer::Workers { is_recovering, workers } = self.ask(Ask::Workers).await? else {
            return Err(unexpected());
        };
        Ok((is_recovering, workers))
    }
}

async fn load(master: Leader, _: Request) -> Result<Value, Problem> {
    let (is_recovering, mut workers) = master.workers().await?;
    let silent_nodes = master.silent_nodes().await?;
    workers.sort_by(|a, b| parts::natural(a.name.as_str()).cmp(&parts::natural(b.name.as_str())));
    let row = |worker: &WorkerInfo| {
        let silent = silent_nodes.get(&worker.name).copied();
        let mut row = crate::cli::worker_json(worker);
        row["status"] = silent.map_or(worker.state.name().into(), Silent::state).into();
        row["remark"] = remark(worker, silent).into();
        row
    };
    let state = if is_recovering { "RECOVERING" } else { "ALIVE" };
    Ok(json!({ "state": state, "workers": workers.iter().map(row).collect::<Value>() }))
}

fn remark(worker: &WorkerInfo, silent: Option<Silent>) -> Option<String> {
    let consequence = match worker.state {
        WorkerState::Dead => Some("the master has given it up"),
        _ if silent.is_some() && worker.runs > 0 => {
            Some("its processes count as running until --worker-timeout")
        }
        WorkerState::Decommissioned => Some("drained: it finishes what it runs, and takes nothing new"),
        WorkerState::Alive | WorkerState::Unknown => None,
    };
    let clauses = Vec::from_iter(silent.map(Silent::remark).into_iter().chain(consequence.map(String::from)));
    (!clauses.is_empty()).then(|| clauses.join("; "))
}

fn render(data: &Value, request: &Request) -> Markup {
    let workers = items(&data["workers"]);
    let table = Table {
        id: "workers",
        title: "Workers",
        empty: "No worker has registered. Start one on each node: `strew worker --tracker HOST --key peer.pem --data-dir DIR`",
        columns: &[
            ("Name", "name", Prose),
            ("State", "status", State),
            ("Address", "address", Prose),
            ("Processes", "processes", Plain),
            ("Cores", "cores_used", CountOf("cores")),
            ("Memory", "memory_used_bytes", BytesOf("memory_bytes")),
            ("GPUs", "gpus_used", CountOf("gpus")),
            ("Remark", "remark", Prose),
        ],
        key: &["name"],
    };
    let count = |status: &str| workers.iter().filter(|worker| worker["status"] == status).count();
    let alive = count("ALIVE");
    let drained = count("DECOMMISSIONED");
    let plain = |count: u64| count.to_string();
    html! {
        h1 { "Workers " @if data["state"] != "ALIVE" { (parts::badge(&text(&data["state"]))) } }
        div.card.totals {
            (parts::stats(&[
                ("Workers", workers.len().to_string()),
                ("Alive", alive.to_string()),
                ("Drained", drained.to_string()),
                ("Silent", (workers.len() - alive - drained).to_string()),
            ]))
            (totals(workers, "Cores", ["cores", "cores_used"], plain))
            (totals(workers, "Memory", ["memory_bytes", "memory_used_bytes"], units::size))
            @if workers.iter().any(|worker| worker["gpus"] != 0) { (totals(workers, "GPUs", ["gpus", "gpus_used"], plain)) }
        }
        (table.render(workers, request))
    }
}

/// What a drained or silent worker does not use is unavailable. The three parts add up to the whole, which is that of the table's rows.
fn totals(workers: &[Value], name: &str, [total, used]: [&str; 2], show: fn(u64) -> String) -> Markup {
    let sum = |part: &dyn Fn(&Value) -> u64| show(workers.iter().map(part).fold(0, u64::saturating_add));
    let idle = |worker: &Value| number(&worker[total]).saturating_sub(number(&worker[used]));
    let is_open = |worker: &Value| worker["status"] == "ALIVE";
    parts::stats(&[
        (name, sum(&|worker| number(&worker[total]))),
        ("Used", sum(&|worker| number(&worker[used]))),
        ("Free", sum(&|worker| if is_open(worker) { idle(worker) } else { 0 })),
        ("Unavailable", sum(&|worker| if is_open(worker) { 0 } else { idle(worker) })),
    ])
}
