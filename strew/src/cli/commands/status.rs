//! `status`.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use serde_json::{Value, json};
use strew_client::internal::{Conversation, Listed};
use strew_protocol::{
    control::{BroadcastInfo, Order, Report, Target, TargetState, Trouble},
    name::{self, Name},
    printable,
};

use super::ls::version_json;
use crate::cli::{Outcome, args, output, units};

pub async fn run(args::Status { check, list: args }: args::Status, json: bool) -> Result<Outcome> {
    let mut troubles = Vec::new();
    let ask = async |tracker: &mut Conversation| {
        let read = |order| {
            match order {
                Order::Status(status) => return Some(status),
                Order::Troubles(by_node) => troubles = by_node,
                _ => {}
            }
            None
        };
        Ok((tracker.ask(&[Report::Status], read).await?, tracker.versions(args.dest.as_ref()).await?))
    };
    let (status, versions) = args.reach.converse(ask).await?;
    let is_asked =
        |info: &&BroadcastInfo| args.dest.as_ref().is_none_or(|dest| info.dest.is_at_or_under(dest));
    let broadcasts: Vec<_> = status.broadcasts.iter().filter(is_asked).collect();
    if let (Some(dest), [], []) = (&args.dest, &versions[..], &broadcasts[..]) {
        bail!("nothing has been sent to {dest}; `strew ls` lists the dests");
    }
    let in_force: Vec<_> =
        versions.iter().filter(|Listed { info, .. }| info.current.len() + info.missing.len() > 0).collect();
    let behind =
        BTreeSet::from_iter(versions.iter().flat_map(|version| &version.info.missing).map(|(name, _)| name));
    let outcome = if check && !behind.is_empty() { Outcome::Partial } else { Outcome::Done };
    if json {
        let mut object = json!({
            "peers_alive": status.alive,
            "peers_dead": status.dead,
            "broadcasts": broadcasts.into_iter().map(broadcast_json).collect::<Value>(),
            "versions": in_force.into_iter().map(version_json).collect::<Value>(),
            "peers_behind": behind,
        });
        if !troubles.is_empty() {
            object["troubles"] = each_trouble(&troubles).map(trouble_json).collect();
        }
        output::json(&object);
        return Ok(outcome);
    }
    let dead =
        if status.dead.is_empty() { String::new() } else { format!("; dead: {}", name::fold(&status.dead)) };
    output::line(&format!("{} alive{dead}", units::count(status.alive as usize, "peer")));
    print_groups(each_trouble(&troubles).map(|(name, trouble)| {
        (name, format!("{}{}", if trouble.is_over { "earlier, " } else { "" }, printable(&trouble.text)))
    }));
    broadcasts.into_iter().for_each(print_broadcast);
    for Listed { info: version, is_on_record, .. } in in_force {
        let current =
            if version.current.is_empty() { "no node".into() } else { name::fold(&version.current) };
        let remark = if *is_on_record { "" } else { ", but not on the tracker's records" };
        output::line(&format!("{} version {} is on {current}{remark}", version.change.dest, version.number));
        print_groups(
            version
                .missing
                .iter()
                .map(|(name, why)| (name, format!("missing, {}", why.as_deref().unwrap_or("on its way")))),
        );
    }
    if outcome == Outcome::Partial {
        output::note(&format!("error: behind or damaged: {}", name::fold(behind)));
    }
    Ok(outcome)
}

pub fn each_trouble(by_node: &[(Name, Vec<Trouble>)]) -> impl Iterator<Item = (&Name, &Trouble)> {
    by_node.iter().flat_map(|(name, troubles)| troubles.iter().map(move |trouble| (name, trouble)))
}

fn trouble_json((name, trouble): (&Name, &Trouble)) -> Value {
    json!({ "name": name, "text": trouble.text, "over": trouble.is_over })
}

fn state_name(target: &Target) -> &'static str {
    match target.state {
        TargetState::Fetching | TargetState::Waiting(_) => "FETCHING",
        TargetState::Away => "AWAY",
        TargetState::Down => "DOWN",
        TargetState::Delivered | TargetState::Replaced(_) => "DONE",
        TargetState::Failed(_) => "FAILED",
    }
}

fn broadcast_json(info: &BroadcastInfo) -> Value {
    let node = |(name, target): &(Name, Target)| {
        let waiting = match target.state {
            TargetState::Waiting(wait) => {
                json!({ "activity": wait.activity.to_string(), "seconds": wait.seconds })
            }
            _ => Value::Null,
        };
        json!({
            "name": name,
            "state": state_name(target),
            "held_bytes": target.summary.held_bytes,
            "waiting": waiting,
        })
    };
    json!({
        "broadcast": info.broadcast.to_string(),
        "dest": info.dest,
        "version": info.version,
        "strategy": info.strategy.name(),
        "bytes": info.size,
        "seconds": info.seconds,
        "nodes": info.nodes.iter().map(node).collect::<Value>(),
    })
}

fn print_broadcast(info: &BroadcastInfo) {
    let size = info.size.map_or("size unknown".into(), units::size);
    output::line(&format!(
        "{} has been under way for {} ({size}, {})",
        info.dest,
        units::time(info.seconds),
        info.strategy.name()
    ));
    let describe = |target: &Target| match (&target.state, info.size) {
        (TargetState::Failed(why), _) => format!("failed, {why}"),
        (TargetState::Replaced(by), _) => format!("replaced by {by}"),
        (TargetState::Waiting(wait), _) => format!("{} for {} s", wait.activity, wait.seconds),
        (TargetState::Fetching, Some(size @ 1..)) => {
            // Nodes in the same tenth share a line.
            match (target.summary.held_bytes as f64 / size as f64 * 10.0) as u64 {
                0 => "fetching, under 10%".into(),
                10.. => "fetched, and about to deliver".into(),
                tenths => format!("fetching, over {tenths}0%"),
            }
        }
        _ => state_name(target).to_lowercase(),
    };
    print_groups(info.nodes.iter().map(|(name, target)| (name, describe(target))));
}

/// One line for each remark, with the nodes that it is about.
fn print_groups<'a>(remarks: impl Iterator<Item = (&'a Name, String)>) {
    output::groups(remarks).for_each(|(names, remark)| output::line(&format!("  {names}: {remark}")));
}
