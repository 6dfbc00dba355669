//! `/environment` and `/threads`: the daemon as a process.

use std::{fs, path::Path, time::Instant};

use maud::{Markup, html};
use serde::Serialize;
use serde_json::{Value, json};
use strew_protocol::units;
use strew_ui::{Problem, Request, Tab};
use tokio::runtime::Handle;

use super::{
    parts::{self, items, number, text},
    table::{Show::*, Table},
    with,
};

#[derive(Serialize)]
pub struct Setting {
    name: String,
    value: String,
}

/// What `/proc` says of a process or a thread.
pub struct Stat {
    name: String,
    state: String,
    pub cpu_seconds: f64,
    pub resident_bytes: u64,
}

impl Setting {
    /// Keys and tokens are given as files, so only a URL can hold a secret: in its user part or its query.
    pub fn new(name: String, values: impl Iterator<Item = impl AsRef<str>>) -> Self {
        let mask = |value: &str| {
            let Some((scheme, rest)) = value.split_once("://") else { return value.to_owned() };
            let rest = rest.rsplit_once('@').map_or(rest.into(), |(_, host)| format!("***@{host}"));
            format!(
                "{scheme}://{}",
                rest.split_once('?').map_or(rest.clone(), |(path, _)| format!("{path}?***"))
            )
        };
        Self { name, value: values.map(|value| mask(value.as_ref())).collect::<Vec<_>>().join(", ") }
    }
}

impl Stat {
    pub fn read(folder: &Path) -> Option<Self> {
        let line = fs::read_to_string(folder.join("stat")).ok()?;
        let (name, rest) = line.split_once('(')?.1.rsplit_once(')')?;
        // Numbered as in proc(5), where the state is the third.
        let field = |position: usize| rest.split_whitespace().nth(position - 3);
        let count = |position| field(position)?.parse::<u64>().ok();
        let state = match field(3)? {
            "R" => "running",
            "S" => "sleeping",
            "D" => "waiting for the disk",
            other => other,
        };
        Some(Self {
            name: name.into(),
            state: state.into(),
            cpu_seconds: (count(14)? + count(15)?) as f64 / rustix::param::clock_ticks_per_second() as f64,
            resident_bytes: count(24)? * rustix::param::page_size() as u64,
        })
    }
}

pub fn environment(settings: Vec<Setting>) -> Tab {
    let load = |(settings, started): (Value, Instant), _| async move {
        let system = rustix::system::uname();
        Ok(json!({
            "version": env!("CARGO_PKG_VERSION"), "host": system.nodename().to_string_lossy(), "kernel": system.release().to_string_lossy(),
            "machine": std::env::consts::ARCH, "pid": std::process::id(), "seconds": started.elapsed().as_secs(), "settings": settings,
        }))
    };
    Tab::new("environment", "Environment").page(
        "",
        with(&(json!(settings), Instant::now()), load),
        render_environment,
    )
}

fn render_environment(data: &Value, request: &Request) -> Markup {
    let table = Table {
        id: "settings",
        title: "Settings",
        empty: "No flag is set.",
        columns: &[("Flag", "name", Plain), ("Value", "value", Prose)],
        key: &["name"],
    };
    let [version, host, kernel, machine, pid] =
        ["version", "host", "kernel", "machine", "pid"].map(|field| text(&data[field]));
    let up = units::time(number(&data["seconds"]) as f64);
    html! {
        h1 { "Environment" }
        div.card { (parts::stats(&[("Version", version), ("Host", host), ("Linux", kernel), ("Machine", machine), ("Process id", pid), ("Running for", up)])) }
        (table.render(items(&data["settings"]), request))
    }
}

/// It shows the runtime that this is called on.
pub fn threads() -> Tab {
    Tab::new("threads", "Threads").page("", with(&Handle::current(), load_threads), render_threads)
}

async fn load_threads(runtime: Handle, _: Request) -> Result<Value, Problem> {
    let thread = |entry: fs::DirEntry| {
        let (stat, id) = (Stat::read(&entry.path())?, entry.file_name().to_str()?.parse::<u32>().ok()?);
        let waits_in = fs::read_to_string(entry.path().join("wchan")).ok().filter(|place| place != "0");
        Some(
            json!({ "id": id, "name": stat.name, "state": stat.state, "cpu_seconds": stat.cpu_seconds, "waits_in": waits_in }),
        )
    };
    let entries = fs::read_dir("/proc/self/task")
        .map_err(|error| Problem::unavailable(format!("Cannot read /proc: {error}")))?;
    let tasks = runtime.metrics();
    let busy: f64 =
        (0..tasks.num_workers()).map(|worker| tasks.worker_total_busy_duration(worker).as_secs_f64()).sum();
    Ok(json!({
        "tasks": { "alive": tasks.num_alive_tasks(), "queued": tasks.global_queue_depth(), "threads": tasks.num_workers(), "busy_seconds": busy },
        "threads": entries.flatten().filter_map(thread).collect::<Value>(),
    }))
}

fn render_threads(data: &Value, request: &Request) -> Markup {
    let columns = &[
        ("Id", "id", Plain),
        ("Name", "name", Plain),
        ("State", "state", Plain),
        ("CPU time", "cpu_seconds", Time),
        ("Waits in", "waits_in", Plain),
    ];
    let (table, tasks) = (
        Table { id: "threads", title: "Threads", empty: "Mount /proc to see them.", columns, key: &["id"] },
        &data["tasks"],
    );
    html! {
        h1 { "Threads" }
        div.card { (parts::stats(&[
            ("Tasks", text(&tasks["alive"])),
            ("Tasks queued", text(&tasks["queued"])),
            ("Threads for tasks", text(&tasks["threads"])),
            ("Time in tasks", units::time(tasks["busy_seconds"].as_f64().unwrap_or(0.0))),
        ])) }
        (table.render(items(&data["threads"]), request))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn urls_lose_their_secrets() {
        let values = ["https://root:p@s/s@etcd:2379/x?token=t", "http://etcd", "@hosts"];
        assert_eq!(
            super::Setting::new(String::new(), values.iter()).value,
            "https://***@etcd:2379/x?***, http://etcd, @hosts"
        );
    }
}
