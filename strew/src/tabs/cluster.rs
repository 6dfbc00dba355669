//! `/peers` and `/storage`.

use std::collections::BTreeSet;

use maud::{Markup, html};
use serde_json::{Value, json};
use strew_protocol::{control::VersionInfo, history::VersionNote, name, units};
use strew_tracker::views::PeerView;
use strew_ui::{Problem, Request, Tab};

use super::{
    Leader,
    parts::{self, Silent, items, natural, number, text},
    table::{Show::*, Table},
    with,
};

const CAUSES_SHOWN: usize = 3;

pub fn peers(leader: &Leader) -> Tab {
    Tab::new("peers", "Peers").page("", with(leader, load_peers), render_peers)
}

async fn load_peers(leader: Leader, _: Request) -> Result<Value, Problem> {
    let (mut peers, now) = leader.look(|tracker, now| (tracker.peer_views(), now)).await?;
    peers.sort_by(|a, b| natural(a.info.profile.name.as_str()).cmp(&natural(b.info.profile.name.as_str())));
    let row = |PeerView { info, rack, silence, vitals, rates, troubles, leechers, max_degree }| {
        let silent = silence.map(|silence| Silent::new(silence, now));
        let troubles = troubles.into_iter().filter(|trouble| !trouble.is_over).map(|trouble| trouble.text);
        json!({
            "status": silent.map_or("ALIVE".into(), Silent::state), "silent_seconds": silent.and_then(Silent::seconds),
            "remark": Vec::from_iter(silent.map(Silent::remark).into_iter().chain(troubles)).join("; "),
            "place": parts::place(info.profile.zone.as_ref(), rack),
            "max_upload": rates.max_upload, "max_download": rates.max_download, "limits": parts::limits(rates),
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
    let alive = peers.iter().filter(|peer| peer["status"] == "ALIVE").count();
    let sum = |field: &str| peers.iter().map(|peer| number(&peer[field])).fold(0, u64::saturating_add);
    let table = Table {
        id: "peers",
        title: "Peers",
        empty: "No peer has joined. Start one on each node: `strew peer --tracker HOST --key peer.pem --data-dir DIR`",
        columns: &[
            ("Name", "name", Prose),
            ("State", "status", State),
            ("Zone", "place", Prose),
            ("Labels", "labels", Prose),
            ("Address", "address", Prose),
            ("Leechers", "leechers", CountOf("max_degree")),
            ("Up", "upload_rate", Rate),
            ("Down", "download_rate", Rate),
            ("Limits", "limits", Prose),
            ("Stored", "stored_bytes", Bytes),
            ("Disk free", "free_bytes", Bytes),
            ("Remark", "remark", Prose),
        ],
        key: &["name"],
    };
    html! {
        h1 { "Peers" }
        div.card { (parts::stats(&[
            ("Alive", alive.to_string()),
            ("Silent", (peers.len() - alive).to_string()),
            ("Receiving", parts::rate(sum("download_rate") as f64)),
            ("Stored", units::size(sum("stored_bytes"))),
        ])) }
        (table.render(peers, request))
        @if peers.iter().any(|peer| peer["rack"].is_number()) {
            (parts::advice("Zones in brackets are racks that were found by measuring: their peers share a scarce uplink."))
        }
    }
}

pub fn storage(leader: &Leader) -> Tab {
    Tab::new("storage", "Storage").page("", with(leader, load_storage), render_storage)
}

async fn load_storage(leader: Leader, _: Request) -> Result<Value, Problem> {
    let mut versions = leader.look(|tracker, _| tracker.version_views()).await?;
    versions.sort_by(|(a, _), (b, _)| (&a.change.dest, b.number).cmp(&(&b.change.dest, a.number)));
    let row = |(version, note): &(VersionInfo, VersionNote)| {
        let causes = BTreeSet::from_iter(version.missing.iter().filter_map(|(_, cause)| cause.as_deref()));
        json!({
            "message": note.message, "causes": Vec::from_iter(causes.into_iter().take(CAUSES_SHOWN)),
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
            ("Missing on", "missing", ProseWith(missing)),
            ("Current on", "current", Prose),
            ("Kept on", "kept", Prose),
            ("To", "to", Prose),
            ("Size", "bytes", Bytes),
            ("Sent", "sent", Plain),
            ("Id", "id", With(parts::short_id)),
            ("Message", "message", Prose),
        ],
        key: &["dest", "version", "id"],
    };
    html! { h1 { "Storage" } (table.render(items(&data["versions"]), request)) }
}

fn missing(row: &Value) -> Markup {
    html! { b { (text(&row["missing"])) } @for cause in items(&row["causes"]) { small { (text(cause)) } } }
}
