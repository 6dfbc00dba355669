//! What `ls` shows of the mirror.

use anyhow::Result;
use strew_protocol::{
    control::{Order, Report},
    features::Feature,
    object::{ObjectInfo, ObjectList, ObjectOrder, ObjectReport},
    printable,
};

use crate::{
    cli::{args, output, units},
    tabs::objects_json,
};

pub async fn ls(reach: &args::Reach, json: bool) -> Result<()> {
    let list = list(reach).await?;
    if json {
        output::json(&objects_json(&list));
    } else if list.objects.is_empty() && list.upstream_bytes == 0 {
        output::line("The mirror holds nothing. Pull a model or an image through a peer that has --mirror.");
    } else {
        print_table(&list);
    }
    Ok(())
}

pub async fn list(reach: &args::Reach) -> Result<ObjectList> {
    let read = |order| if let Order::Object(ObjectOrder::List(list)) = order { Some(list) } else { None };
    reach
        .converse(async |tracker| {
            // An older tracker has no objects, and would never hear the question.
            if !tracker.features().await?.has(Feature::Mirror) {
                return Ok(ObjectList::default());
            }
            Ok(tracker.ask(&[Report::Object(ObjectReport::List)], read).await?)
        })
        .await
}

pub fn print_table(list: &ObjectList) {
    let row = |info: &ObjectInfo| {
        let feeder = info.feeder.as_ref().map(|name| format!(", through {name}")).unwrap_or_default();
        [
            printable(&info.object.name),
            format!("{:.19}", info.object.key.digest),
            units::size(info.object.key.size),
            info.holders.to_string(),
            if info.fetchers > 0 { format!("{}{feeder}", info.fetchers) } else { "-".into() },
            units::size(info.upstream_bytes),
            units::size(info.peer_bytes),
        ]
    };
    output::table(
        ["MIRRORED", "DIGEST", "SIZE", "NODES", "FETCHING", "FROM UPSTREAM", "FROM PEERS"],
        list.objects.iter().map(row),
    );
    output::line(&format!(
        "Since the tracker started, {} have come from upstreams, and {} from peers.",
        units::size(list.upstream_bytes),
        units::size(list.peer_bytes)
    ));
}
