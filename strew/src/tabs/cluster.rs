//! `/peers` and `/storage`.

use maud::{Markup, html};
use serde_json::{Value, json};
use strew_protocol::{control::VersionInfo, name, units};
use strew_tracker::views::PeerView;
use strew_ui::{Problem, Request, Tab};

use super::{
    Leader,
    parts::{self, items, natural, number},
    table::{Show::*, Table},
    with,
};

pub fn peers(leader: &Leader) -> Tab {
    Tab::new("peers", "Peers").page("", with(leader, load_peers), render_peers)
}

async fn load_peers(leader: Leader, _: Request) -> Result<Value, Problem> {
    let mut peers = leader.look(|tracker, _| tracker.peer_views()).await?;
    peers.sort_by(|a, b| natural(a.info.profile.name.as_str()).cmp(&natural(b.info.profile.name.as_str())));
    let row = |PeerView { info, rack, vitals, leechers, max_degree }| {
        json!({
            "name": info.profile.name, "address": info.address, "zone": info.profile.zone, "labels": info.profile.labels,
            "state": if info.alive { "ALIVE" } else { "DEAD" }, "rack": rack, "leechers": leechers, "max_degree": max_degree,
            "upload_rate": vitals.map(|vitals| vitals.upload_rate), "download_rate": vitals.map(|vitals| vitals.download_rate),
            "stored_bytes": vitals.map(|vitals| vitals.stored_bytes), "free_bytes": vitals.map(|vitals| vitals.free_bytes),
        })
    };
    Ok(json!({ "peers": peers.into_iter().map(row).collect::<Value>() }))
}

fn render_peers(data: &Value, request: &Request) -> Markup {
    let peers = items(&data["peers"]);
    let alive = peers.iter().filter(|peer| peer["state"] == "ALIVE").count();
    let sum = |field: &str| peers.iter().map(|peer| number(&peer[field])).fold(0, u64::saturating_add);
    let table = Table {
        id: "peers",
        title: "Peers",
        empty: "No peer has joined. Start one on each node: `strew peer --tracker HOST --key peer.pem --data-dir DIR`",
        columns: &[
            ("Name", "name", Plain),
            ("State", "state", State),
            ("Zone", "zone", Plain),
            ("Found in rack", "rack", Plain),
            ("Labels", "labels", Prose),
            ("Address", "address", Plain),
            ("Leechers", "leechers", CountOf("max_degree")),
            ("Up", "upload_rate", Rate),
            ("Down", "download_rate", Rate),
            ("Stored", "stored_bytes", Bytes),
            ("Disk free", "free_bytes", Bytes),
        ],
    };
    html! {
        h1 { "Peers" }
        div.card { (parts::stats(&[
            ("Alive", alive.to_string()),
            ("Dead", (peers.len() - alive).to_string()),
            ("Receiving", parts::rate(sum("download_rate") as f64)),
            ("Stored", units::size(sum("stored_bytes"))),
        ])) }
        (table.render(peers, request))
    }
}

pub fn storage(leader: &Leader) -> Tab {
    Tab::new("storage", "Storage").page("", with(leader, load_storage), render_storage)
}

async fn load_storage(leader: Leader, _: Request) -> Result<Value, Problem> {
    let mut versions = leader.look(|tracker, _| tracker.version_views()).await?;
    versions.sort_by(|a, b| (&a.change.dest, b.number).cmp(&(&b.change.dest, a.number)));
    let row = |version: &VersionInfo| {
        json!({
            "dest": version.change.dest, "version": version.number, "id": version.seal.id.to_string(), "bytes": version.seal.size,
            "sent": units::date(version.unix_seconds), "to": version.change.selector.to_string(),
            "current": name::fold(&version.current), "kept": name::fold(&version.kept),
            "missing": name::fold(version.missing.iter().map(|(name, _)| name)),
        })
    };
    Ok(json!({ "versions": versions.iter().map(row).collect::<Value>() }))
}

fn render_storage(data: &Value, request: &Request) -> Markup {
    let table = Table {
        id: "versions",
        title: "Versions",
        empty: "Nothing has been sent. Try `strew send FILE --to all`",
        columns: &[
            ("Dest", "dest", Prose),
            ("Version", "version", Plain),
            ("Id", "id", With(parts::short_id)),
            ("Size", "bytes", Bytes),
            ("Sent", "sent", Plain),
            ("To", "to", Prose),
            ("Current on", "current", Prose),
            ("Kept on", "kept", Prose),
            ("Missing on", "missing", Prose),
        ],
    };
    html! { h1 { "Storage" } (table.render(items(&data["versions"]), request)) }
}
