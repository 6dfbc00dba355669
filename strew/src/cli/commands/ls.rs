//! `ls`.

use anyhow::{Result, bail};
use serde_json::{Value, json};
use strew_client::internal::Listed;
use strew_protocol::{keys::Role, manifest::Kind, name, printable};

use super::objects;
use crate::cli::{
    Outcome, args,
    output::{self, or_dash},
    units,
};

pub async fn run(args: args::Ls, json: bool) -> Result<Outcome> {
    let args::List { dest, reach } = &args.list;
    if args.mirror {
        return objects::ls(reach, json).await.map(|()| Outcome::Done);
    }
    let versions = reach.converse(async |tracker| Ok(tracker.versions(dest.as_ref()).await?)).await?;
    if let (Some(dest), []) = (dest, &versions[..]) {
        bail!("nothing has been sent to {dest}; `strew ls` lists the dests");
    }
    if json {
        output::json(&versions.iter().map(version_json).collect());
        return Ok(Outcome::Done);
    }
    if versions.is_empty() {
        output::line("Nothing has been sent yet. Try `strew send FILE --to all`.");
    } else {
        print_table(&versions, dest.is_some());
    }
    if dest.is_none() && reach.cluster.load()?.0.role() != Role::Publisher {
        let list = objects::list(reach).await?;
        if !list.objects.is_empty() {
            output::line("");
            objects::print_table(&list);
        }
    }
    Ok(Outcome::Done)
}

/// Unless it `shows_all`, it leaves out old versions that nobody holds or wants, which would bury the rest.
fn print_table(versions: &[Listed], shows_all: bool) {
    let matters = |(index, Listed { info, .. }): &(usize, &Listed)| {
        let is_newest = versions.get(index + 1).is_none_or(|next| next.info.change.dest != info.change.dest);
        shows_all || is_newest || info.current.len() + info.kept.len() + info.missing.len() > 0
    };
    let row = |(_, Listed { info, note, is_on_record }): (usize, &Listed)| {
        let once = if info.change.once { " (once)" } else { "" };
        [
            info.change.dest.to_string(),
            info.number.to_string(),
            info.seal.id.short(),
            units::size(info.seal.size),
            units::date(info.unix_seconds),
            if *is_on_record { format!("{}{once}", info.change.selector) } else { "(not on record)".into() },
            or_dash(name::fold(&info.current)),
            or_dash(name::fold(&info.kept)),
            or_dash(name::fold(info.missing.iter().map(|(name, _)| name))),
            or_dash(note.holder.as_ref().map(printable).unwrap_or_default()),
            note.message.as_ref().map(printable).unwrap_or_default(),
        ]
    };
    output::table(
        [
            "DEST",
            "VERSION",
            "ID",
            "SIZE",
            "SENT",
            "TO",
            "CURRENT ON",
            "KEPT ON",
            "MISSING ON",
            "HOLDER",
            "MESSAGE",
        ],
        versions.iter().enumerate().filter(matters).map(row),
    );
    if versions.iter().any(|version| !version.is_on_record) {
        output::note(
            "Only nodes know of a version that is not on record, as after a restore. It stays until the next send or `rm`.",
        );
    }
}

pub fn version_json(Listed { info, note, is_on_record }: &Listed) -> Value {
    json!({
        "dest": info.change.dest,
        "version": info.number,
        "id": info.seal.id.to_string(),
        "kind": if matches!(info.seal.kind, Kind::Tree { .. }) { "directory" } else { "file" },
        "bytes": info.seal.size,
        "sent": units::date(info.unix_seconds),
        "to": if *is_on_record { info.change.selector.to_string() } else { name::fold(&info.current) },
        "once": info.change.once,
        "current": info.current,
        "kept": info.kept,
        "missing": info.missing.iter().map(|(name, error)| json!({ "name": name, "error": error })).collect::<Value>(),
        "holder": note.holder,
        "message": note.message,
        "on_record": is_on_record,
    })
}
