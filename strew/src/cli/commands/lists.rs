//! `peers`, `ls` and `status`: questions for the tracker.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use serde_json::{Value, json};
use strew_protocol::{
    control::{
        BroadcastInfo, Order, PeerInfo, Report, Target, TargetState, Trouble, VersionInfo, rack_numbers,
    },
    features::Feature,
    manifest::Kind,
    name::{self, Name},
    object::{ObjectList, ObjectOrder},
    printable,
};
use strew_transport::{
    endpoint::Endpoint,
    keys::Key,
    session::{ReconnectingSession, SessionError, SessionEvent, Trackers},
};

use super::objects;
use crate::cli::{
    Outcome, args,
    output::{self, or_dash},
    stop_signal, units,
};

/// How long a command waits.
pub struct Limits {
    /// A tracker that is not there yet is no error.
    pub awaits_tracker: bool,
    pub timeout: Option<Duration>,
    pub stall_timeout: Option<Duration>,
}

/// Returns one answer for each question. With `waits`, a tracker that is not there yet is no error.
pub async fn ask(
    cluster: (Key, Trackers),
    questions: &[Report],
    waits: bool,
    timeout: Option<Duration>,
) -> Result<Vec<Order>> {
    let limits = Limits { awaits_tracker: waits, timeout, stall_timeout: None };
    follow(cluster, questions, limits, |order| !matches!(order, Order::Racks(_))).await
}

/// As [`ask`], for questions whose answers come in instalments. The pages of a list of versions come back as one
/// `Order::Versions`.
pub async fn follow(
    (key, trackers): (Key, Trackers),
    questions: &[Report],
    Limits { awaits_tracker, timeout, stall_timeout }: Limits,
    mut is_last: impl FnMut(&Order) -> bool,
) -> Result<Vec<Order>> {
    let (endpoint, stop) = (Endpoint::client(&key)?, stop_signal(timeout)?);
    let mut tracker = ReconnectingSession::new(endpoint.clone(), trackers.clone());
    let (mut answers, mut is_connected) = (Vec::new(), false);
    let mut versions = Vec::new();
    let converse = async {
        while answers.len() < questions.len() {
            match tracker.next().await {
                SessionEvent::Connected(_) => {
                    (answers, is_connected) = (Vec::new(), true);
                    versions.clear();
                    tracker.set_stall_timeout(stall_timeout)?;
                    questions.iter().for_each(|question| tracker.send(question));
                    // An older tracker has no objects, and never hears the question.
                    if matches!(questions, [Report::Object(_)]) && !tracker.features().has(Feature::Mirror) {
                        answers.push(Order::Object(ObjectOrder::List(ObjectList::default())));
                    }
                }
                SessionEvent::Order(Order::Refused(why)) => bail!(why),
                SessionEvent::Order(Order::NotYet) => {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    questions[answers.len()..].iter().for_each(|question| tracker.send(question));
                }
                SessionEvent::Order(Order::VersionPage { versions: page, next }) => {
                    let Report::VersionPage { under, .. } = &questions[answers.len()] else {
                        return Err(unexpected());
                    };
                    versions.extend(page);
                    match next {
                        Some(_) => tracker.send(&Report::VersionPage { under: under.clone(), after: next }),
                        None => answers.push(Order::Versions(std::mem::take(&mut versions))),
                    }
                }
                SessionEvent::Order(answer) => answers.extend(is_last(&answer).then_some(answer)),
                SessionEvent::Lost(SessionError::Lost(why)) if awaits_tracker => {
                    is_connected = false;
                    output::note(&format!("{why}; still trying"));
                }
                SessionEvent::Lost(error) => bail!(error),
            }
        }
        Ok(())
    };
    let result = tokio::select! {
        result = converse => result.map(|()| None),
        why = stop => Ok(Some(why)),
    };
    endpoint.close().await;
    match (result?, questions) {
        (None, _) => Ok(answers),
        (Some(why), [Report::Peers { alive_min }]) if is_connected => {
            bail!("{why} with fewer than {alive_min} peers alive; `strew peers` lists them")
        }
        (Some(why), [Report::Errand(..)]) if is_connected => bail!("{why}; the nodes go on"),
        (Some(why), _) => bail!("{why} with no answer from the tracker at {trackers}"),
    }
}

pub fn unexpected() -> anyhow::Error {
    anyhow!("the tracker answered another question")
}

pub async fn peers(args: args::Peers, json: bool) -> Result<Outcome> {
    let question = Report::Peers { alive_min: args.wait.unwrap_or(0) };
    let limits = Limits { awaits_tracker: args.wait.is_some(), timeout: args.timeout, stall_timeout: None };
    let mut racks = Vec::new();
    let is_last = |order: &Order| {
        let Order::Racks(found) = order else { return true };
        racks.clone_from(found);
        false
    };
    let answers = follow(args.cluster.load()?, &[question], limits, is_last).await?;
    let [Order::Peers(peers)] = &answers[..] else { return Err(unexpected()) };
    let racks = rack_numbers(&racks);
    let state = |peer: &PeerInfo| if peer.alive { "ALIVE" } else { "DEAD" };
    if json {
        let object = |peer @ PeerInfo { profile, address, .. }: &PeerInfo| {
            let mut object = json!({
                "name": profile.name,
                "address": address,
                "zone": profile.zone,
                "labels": profile.labels,
                "state": state(peer),
            });
            if let Some(&rack) = racks.get(&profile.name) {
                object["rack"] = rack.into();
            }
            object
        };
        output::json(&peers.iter().map(object).collect());
    } else if peers.is_empty() {
        output::line("No peer has joined. Start one with `strew peer`.");
    } else {
        let row = |peer @ PeerInfo { profile, address, .. }: &PeerInfo| {
            let labels: Vec<_> = profile.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
            let rack = racks.get(&profile.name).map(|number| format!("(rack-{number})"));
            let zone = profile.zone.as_ref().map(Name::to_string).or(rack);
            [
                profile.name.to_string(),
                state(peer).into(),
                address.to_string(),
                or_dash(zone.unwrap_or_default()),
                or_dash(labels.join(",")),
            ]
        };
        output::table(["NAME", "STATE", "ADDRESS", "ZONE", "LABELS"], peers.iter().map(row));
        if !racks.is_empty() {
            output::note(
                "Zones in brackets are racks that were found by measuring: their peers share a scarce uplink.",
            );
        }
    }
    Ok(Outcome::Done)
}

pub async fn ls(args: args::Ls, json: bool) -> Result<Outcome> {
    if args.mirror {
        return objects::ls(&args, json).await.map(|()| Outcome::Done);
    }
    let args = args.list;
    let question = Report::VersionPage { under: args.dest.clone(), after: None };
    let answers = ask(args.cluster.load()?, &[question], false, args.timeout).await?;
    let [Order::Versions(versions)] = &answers[..] else { return Err(unexpected()) };
    if let (Some(dest), []) = (&args.dest, &versions[..]) {
        bail!("nothing has been sent to {dest}; `strew ls` lists the dests");
    }
    if json {
        output::json(&versions.iter().map(version_json).collect());
    } else if versions.is_empty() {
        output::line("Nothing has been sent yet. Try `strew send FILE --to all`.");
    } else {
        // Without a dest, history that nobody holds or wants would bury the rest.
        let matters = |(index, version): &(usize, &VersionInfo)| {
            let is_newest =
                versions.get(index + 1).is_none_or(|next| next.change.dest != version.change.dest);
            args.dest.is_some()
                || is_newest
                || version.current.len() + version.kept.len() + version.missing.len() > 0
        };
        let row = |(_, version): (usize, &VersionInfo)| {
            [
                version.change.dest.to_string(),
                version.number.to_string(),
                version.seal.id.short(),
                units::size(version.seal.size),
                units::date(version.unix_seconds),
                format!("{}{}", version.change.selector, if version.change.once { " (once)" } else { "" }),
                or_dash(name::fold(&version.current)),
                or_dash(name::fold(&version.kept)),
                or_dash(name::fold(version.missing.iter().map(|(name, _)| name))),
            ]
        };
        let heading = ["DEST", "VERSION", "ID", "SIZE", "SENT", "TO", "CURRENT ON", "KEPT ON", "MISSING ON"];
        output::table(heading, versions.iter().enumerate().filter(matters).map(row));
    }
    if !json && args.dest.is_none() {
        let list = objects::list(&args).await?;
        if !list.objects.is_empty() {
            output::line("");
            objects::print_table(&list);
        }
    }
    Ok(Outcome::Done)
}

fn version_json(version: &VersionInfo) -> Value {
    json!({
        "dest": version.change.dest,
        "version": version.number,
        "id": version.seal.id.to_string(),
        "kind": if matches!(version.seal.kind, Kind::Tree { .. }) { "directory" } else { "file" },
        "bytes": version.seal.size,
        "sent": units::date(version.unix_seconds),
        "to": version.change.selector.to_string(),
        "once": version.change.once,
        "current": version.current,
        "kept": version.kept,
        "missing": version.missing.iter().map(|(name, error)| json!({ "name": name, "error": error })).collect::<Value>(),
    })
}

pub async fn status(args: args::List, json: bool) -> Result<Outcome> {
    let questions = [Report::Status, Report::VersionPage { under: args.dest.clone(), after: None }];
    let limits = Limits { awaits_tracker: false, timeout: args.timeout, stall_timeout: None };
    let mut troubles = Vec::new();
    let is_last = |order: &Order| {
        let Order::Troubles(by_node) = order else { return true };
        troubles.clone_from(by_node);
        false
    };
    let answers = follow(args.cluster.load()?, &questions, limits, is_last).await?;
    let [Order::Status(status), Order::Versions(versions)] = &answers[..] else { return Err(unexpected()) };
    let is_asked = |info: &&BroadcastInfo| {
        args.dest.as_ref().is_none_or(|dest| info.dest == *dest || info.dest.is_inside(dest))
    };
    let broadcasts: Vec<_> = status.broadcasts.iter().filter(is_asked).collect();
    if let (Some(dest), [], []) = (&args.dest, &versions[..], &broadcasts[..]) {
        bail!("nothing has been sent to {dest}; `strew ls` lists the dests");
    }
    let in_force: Vec<_> =
        versions.iter().filter(|version| version.current.len() + version.missing.len() > 0).collect();
    if json {
        let mut object = json!({
            "peers_alive": status.alive,
            "peers_dead": status.dead,
            "broadcasts": broadcasts.into_iter().map(broadcast_json).collect::<Value>(),
            "versions": in_force.into_iter().map(version_json).collect::<Value>(),
        });
        if !troubles.is_empty() {
            object["troubles"] = each_trouble(&troubles).map(trouble_json).collect();
        }
        output::json(&object);
        return Ok(Outcome::Done);
    }
    let dead =
        if status.dead.is_empty() { String::new() } else { format!("; dead: {}", name::fold(&status.dead)) };
    output::line(&format!("{} alive{dead}", units::count(status.alive as usize, "peer")));
    print_groups(each_trouble(&troubles).map(|(name, trouble)| {
        (name, format!("{}{}", if trouble.is_over { "earlier, " } else { "" }, printable(&trouble.text)))
    }));
    broadcasts.into_iter().for_each(print_broadcast);
    for version in in_force {
        let current = or_dash(name::fold(&version.current));
        output::line(&format!("{} version {} is on {current}", version.change.dest, version.number));
        print_groups(
            version
                .missing
                .iter()
                .map(|(name, why)| (name, format!("missing, {}", why.as_deref().unwrap_or("on its way")))),
        );
    }
    Ok(Outcome::Done)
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
            format!(
                "fetching, over {}%",
                (target.summary.held_bytes as f64 / size as f64 * 10.0).floor() * 10.0
            )
        }
        _ => state_name(target).to_lowercase(),
    };
    print_groups(info.nodes.iter().map(|(name, target)| (name, describe(target))));
}

/// One line for each remark, with the nodes that it is about.
fn print_groups<'a>(remarks: impl Iterator<Item = (&'a Name, String)>) {
    output::groups(remarks).for_each(|(names, remark)| output::line(&format!("  {names}: {remark}")));
}
