//! `/mirror` on a tracker or a master.

use maud::{Markup, html};
use serde_json::{Value, json};
use strew_protocol::{
    object::{ObjectInfo, ObjectList},
    units,
};
use strew_ui::{Problem, Request, Tab};

use super::{
    Leader,
    parts::{self, items, number, text},
    table::{Show::*, Table},
    with,
};

pub fn tab(leader: &Leader) -> Tab {
    Tab::new("mirror", "Mirror").page("", with(leader, load), render)
}

pub fn objects_json(list: &ObjectList) -> Value {
    let row = |info: &ObjectInfo| {
        json!({
            "name": info.object.name,
            "digest": info.object.key.digest,
            "bytes": info.object.key.size,
            "nodes": info.holders,
            "fetching": info.fetchers,
            "fetched_through": info.feeder,
            "upstream_bytes": info.upstream_bytes,
            "peer_bytes": info.peer_bytes,
        })
    };
    json!({
        "objects": list.objects.iter().map(row).collect::<Value>(),
        "upstream_bytes": list.upstream_bytes,
        "peer_bytes": list.peer_bytes,
    })
}

async fn load(leader: Leader, _: Request) -> Result<Value, Problem> {
    Ok(objects_json(&leader.look(|tracker, _| tracker.objects()).await?))
}

fn render(data: &Value, request: &Request) -> Markup {
    let objects = items(&data["objects"]);
    let cached_bytes = objects.iter().map(|object| number(&object["bytes"])).fold(0, u64::saturating_add);
    let table = Table {
        id: "objects",
        title: "Files and blobs",
        empty: "Nothing has been pulled. Start peers with `--mirror 7442`, and set `HF_ENDPOINT=http://127.0.0.1:7442/hf`",
        columns: &[
            ("Name", "name", Prose),
            ("Digest", "digest", With(short_digest)),
            ("Size", "bytes", Bytes),
            ("Nodes", "nodes", Plain),
            ("Fetching", "fetching", Plain),
            ("Through", "fetched_through", Prose),
            ("From upstream", "upstream_bytes", Bytes),
            ("From peers", "peer_bytes", Bytes),
        ],
        key: &["digest", "name"],
    };
    html! {
        h1 { "Mirror" }
        div.card { (parts::stats(&[
            ("Cached", units::size(cached_bytes)),
            ("From upstreams", units::size(number(&data["upstream_bytes"]))),
            ("From peers", units::size(number(&data["peer_bytes"]))),
        ])) }
        (table.render(objects, request))
    }
}

fn short_digest(row: &Value) -> Markup {
    let digest = text(&row["digest"]);
    html! { code title=(digest) { (format!("{digest:.19}")) } }
}
