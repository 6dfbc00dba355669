//! `/history` on a tracker or a master.

use maud::{Markup, html};
use serde_json::{Value, json};
use strew_protocol::history::Entry;
use strew_ui::{Problem, Request, Tab};

use super::{
    Leader,
    parts::{self, items, text},
    table::{Show::*, Table},
    with,
};

/// The tracker waits while they are copied, and an open page asks each second.
const ENTRIES_SHOWN: u64 = 1000;

pub fn tab(leader: &Leader) -> Tab {
    Tab::new("history", "History").page("", with(leader, load), render)
}

async fn load(leader: Leader, _: Request) -> Result<Value, Problem> {
    let (entries, has_older) = leader.look(|tracker, _| tracker.last_history(ENTRIES_SHOWN)).await?;
    let row = |entry: &Entry| {
        let mut row = json!(crate::cli::entry_json(entry));
        row["change"] = entry.event.to_string().into();
        row["by"] = entry.author.to_string().into();
        row
    };
    Ok(json!({ "entries": entries.iter().map(row).collect::<Value>(), "has_older": has_older }))
}

fn render(data: &Value, request: &Request) -> Markup {
    let table = Table {
        id: "entries",
        title: "Changes",
        empty: "Nothing has been changed yet. Try `strew send FILE --to all`",
        columns: &[
            ("Change", "change", Prose),
            ("Result", "result", State),
            ("Time", "time", Plain),
            ("Nodes", "to", Prose),
            ("By", "by", ProseWith(author)),
            ("Source", "source", Prose),
            ("Message", "message", Prose),
            ("Remark", "remark", Prose),
        ],
        key: &["number"],
    };
    html! {
        h1 { "History" }
        (table.render(items(&data["entries"]), request))
        @if data["has_older"] == true { (parts::advice("These are the latest. `strew history --json` has the older ones too.")) }
    }
}

/// The holder, or else the start of the key's id.
fn author(row: &Value) -> Markup {
    html! { span title=(text(&row["by"])) {
        @match (row["holder"].as_str(), row["key"].as_str()) {
            (Some(holder), _) => (holder),
            (None, Some(key)) => { "key " (format!("{key:.8}")) },
            (None, None) => (text(&row["by"])),
        }
    } }
}
