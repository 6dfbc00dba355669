//! `/broadcasts`: the list, and the page of one.

mod causes;
mod groups;
mod model;
mod pictures;

use maud::{Markup, html};
use serde_json::{Value, json};
use strew_protocol::{spec::BroadcastId, units};
use strew_ui::{Problem, Request, Tab};

use self::model::{Detail, Line};
use super::{
    Leader,
    parts::{self, items, text},
    table::{Column, Show::*, Table},
    with,
};

const NODE_COLUMNS: &[Column] = &[
    ("Name", "name", Prose),
    ("Zone", "place", Prose),
    ("State", "status", State),
    ("Progress", "progress", Progress),
    ("Rate", "rate", Rate),
    ("Time", "seconds", Time),
    ("Fetched", "fetched_bytes", Bytes),
    ("Reused", "reused_bytes", Bytes),
    ("Passed on", "sent_bytes", Bytes),
    ("Fed by", "sources", Prose),
    ("Remark", "remark", Prose),
];

pub fn tab(leader: &Leader) -> Tab {
    Tab::new("broadcasts", "Broadcasts").page("", with(leader, load_list), render_list).page(
        "{id}",
        with(leader, load),
        render,
    )
}

async fn load_list(leader: Leader, _: Request) -> Result<Value, Problem> {
    let mut all = leader.look(|tracker, now| tracker.overviews(now)).await?;
    all.sort_by(|a, b| b.started.total_cmp(&a.started));
    let lines = |has_ended| {
        Vec::from_iter(all.iter().filter(|overview| overview.has_ended == has_ended).map(Line::new))
    };
    Ok(json!({ "running": lines(false), "finished": lines(true) }))
}

fn render_list(data: &Value, request: &Request) -> Markup {
    let link = |row: &Value| html! { a href={ "broadcasts/" (text(&row["id"])) } { (text(&row["dest"])) } };
    let columns: &[Column] = &[
        ("Dest", "dest", ProseWith(link)),
        ("Version", "version", Plain),
        ("State", "state", State),
        ("Progress", "progress", Progress),
        ("Nodes done", "delivered", CountOf("nodes")),
        ("Size", "bytes", Bytes),
        ("Time", "seconds", Time),
        ("Strategy", "strategy", Plain),
        ("Started", "started", Plain),
        ("Remark", "remark", Prose),
    ];
    let running = Table {
        id: "running",
        title: "Running",
        empty: "Nothing is on its way. Try `strew send FILE --to all`",
        columns,
        key: &["id"],
    };
    let finished = Table {
        id: "finished",
        title: "Finished",
        empty: "The last 50 broadcasts will be listed here, until this daemon restarts.",
        columns,
        key: &["id"],
    };
    html! { h1 { "Broadcasts" } (running.render(items(&data["running"]), request)) (finished.render(items(&data["finished"]), request)) }
}

async fn load(leader: Leader, request: Request) -> Result<Detail, Problem> {
    let unknown = || {
        Problem::not_found("There is no such broadcast. The last 50 are kept, until this daemon restarts.")
    };
    let named = request.get("id").unwrap_or_default();
    let (id, started) =
        named.split_once('-').map_or((named, None), |(id, started)| (id, started.parse().ok()));
    let id = BroadcastId(u64::from_str_radix(id, 16).map_err(|_| unknown())?);
    Ok(Detail::new(
        &*leader.look(move |tracker, now| tracker.view(id, started, now)).await?.ok_or_else(unknown)?,
    ))
}

fn render(detail: &Detail, request: &Request) -> Markup {
    let (line, is_running) = (&detail.line, detail.line.state == "RUNNING");
    let mut stats = vec![
        ("Progress", parts::percent(line.progress)),
        ("Nodes done", format!("{} of {}", line.delivered, line.nodes)),
        ("Size", units::size(line.bytes)),
        ("Fetched, all nodes", units::size(detail.fetched_bytes)),
        ("Reused, all nodes", units::size(detail.reused_bytes)),
        (if is_running { "Rate now, all nodes" } else { "Rate, all nodes" }, parts::rate(detail.rate)),
        ("Time", units::time(line.seconds)),
    ];
    stats.extend(is_running.then(|| ("Time left", time_left(detail))));
    let aside = |text: &str| html! { span.muted { (text) } };
    let grouping = if detail.groups.len() < detail.nodes.len() { "Nodes are grouped. " } else { "" };
    let nodes = Table {
        id: "nodes",
        title: "Nodes",
        empty: "Its nodes have left.",
        columns: NODE_COLUMNS,
        key: &["name"],
    };
    html! {
        h1 { (line.dest) " " span.muted { @if let Some(version) = line.version { "version " (version) " · " } (line.strategy) } " " (parts::badge(line.state)) }
        div.card {
            (parts::stats(&stats))
            (parts::bar(line.progress, parts::tone(line.state)))
            @if let Some(remark) = &line.remark { ul.reasons #remark { li.slow { (remark) } } }
        }
        div.columns {
            div {
                (parts::card("Who feeds whom", aside(&format!("{grouping}Point at one to see its links")), pictures::links(detail, request)))
            }
            div {
                (parts::card("Slowest nodes", html! {}, html! { ul.reasons {
                    @for slow in &detail.slowest { li class=(parts::tone(slow.state)) { b { (slow.names) } ": " (slow.why) } }
                    @if detail.slowest.is_empty() { li.good { (detail.pace) } }
                } }))
                (parts::card("Blocks on each node", aside("From the first block to the last"), pictures::blocks(detail)))
                (parts::card("Throughput", aside("Over the network, all nodes together"), pictures::throughput(detail)))
            }
        }
        (nodes.render(items(&json!(detail.nodes)), request))
    }
}

fn time_left(detail: &Detail) -> String {
    match (detail.seconds_left_with_reuse, detail.seconds_left) {
        (_, None) => "–".into(),
        (Some(least), Some(most)) if least < most / 2.0 => {
            format!("{} to {}", units::time(least), units::time(most))
        }
        (_, Some(left)) => format!("about {}", units::time(left)),
    }
}
