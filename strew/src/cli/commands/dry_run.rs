//! `send --dry-run`: what would be sent, and to whom.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use strew_client::internal::Conversation;
use strew_peer::{
    ingest::{TreeEntry, TreeEntryKind},
    origin::Input,
};
use strew_protocol::{
    control::{Change, Order, Report},
    listing::as_path,
    name,
};

use crate::cli::{Outcome, args, output, tracker, units};

pub async fn run(
    cluster: &args::Cluster,
    change: Change,
    input: &Input,
    timeout: Option<Duration>,
    json: bool,
) -> Result<Outcome> {
    let targets =
        tracker::converse(cluster, timeout, async |tracker| preview(tracker, &change).await).await?;
    print(change.dest.as_str(), &targets, input, json)
}

/// The targets of a send, each with whether it is alive.
pub async fn preview(tracker: &mut Conversation, change: &Change) -> Result<Vec<(name::Name, bool)>> {
    let read = |order| if let Order::Previewed(targets) = order { Some(targets) } else { None };
    Ok(tracker.ask(&[Report::Preview(change.clone().into())], read).await?)
}

/// Each target comes with whether it is alive.
pub fn print(dest: &str, targets: &[(name::Name, bool)], input: &Input, json: bool) -> Result<Outcome> {
    let listing = input.tree().map_or(&[][..], |tree| &tree.entries);
    let kind = |listed: &TreeEntry| match listed.kind {
        TreeEntryKind::Folder => "folder",
        TreeEntryKind::Link(_) => "symlink",
        TreeEntryKind::File { .. } => "file",
    };
    if json {
        let entry = |listed: &TreeEntry| json!({ "path": as_path(&listed.path).to_string_lossy(), "kind": kind(listed), "bytes": listed.size() });
        let targets: Value =
            targets.iter().map(|(name, alive)| json!({ "name": name, "alive": alive })).collect();
        let entries: Option<Value> = input.tree().map(|_| listing.iter().map(entry).collect());
        output::json(
            &json!({ "dry_run": true, "dest": dest, "bytes": input.size(), "entries": entries, "targets": targets }),
        );
        return Ok(Outcome::Done);
    }
    for listed in listing {
        let size = if kind(listed) == "file" { units::size(listed.size()) } else { kind(listed).into() };
        let path = as_path(&listed.path).to_str().filter(|path| !path.contains(char::is_control));
        output::line(&format!(
            "{size:>10}  {}",
            path.map_or_else(|| format!("{:?}", as_path(&listed.path)), String::from)
        ));
    }
    let size = input.size().map_or("input of unknown size".into(), units::size);
    let files = input.tree().map(|_| {
        format!(
            " in {}",
            units::count(listing.iter().filter(|listed| kind(listed) == "file").count(), "file")
        )
    });
    let names =
        |wanted: bool| name::fold(targets.iter().filter(|(_, alive)| *alive == wanted).map(|(name, _)| name));
    let down = Some(names(false)).filter(|down| !down.is_empty()).map(|down| format!(" Down: {down}."));
    let (files, down) = (files.unwrap_or_default(), down.unwrap_or_default());
    output::line(&format!("Would send {size}{files} as {dest} to {}.{down}", names(true)));
    Ok(Outcome::Done)
}
