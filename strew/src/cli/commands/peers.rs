//! `peers`.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use serde_json::json;
use strew_client::internal::Conversation;
use strew_protocol::{
    control::{Order, PeerDetails, PeerInfo, Report, rack_numbers},
    name::Name,
    printable,
};
use strew_transport::session::SessionError;

use crate::cli::{
    Outcome, args,
    output::{self, or_dash},
    tracker::Stopped,
    units,
};

#[derive(Default)]
struct Answer {
    peers: Vec<PeerInfo>,
    racks: Vec<Vec<Name>>,
    details: BTreeMap<Name, PeerDetails>,
}

pub async fn run(args: args::Peers, json: bool) -> Result<Outcome> {
    let answer = args.reach.converse(async |tracker| ask(tracker, args.wait).await).await;
    let Answer { peers, racks, details } =
        answer.map_err(|error| match (error.downcast_ref(), args.wait) {
            (Some(Stopped { why, was_connected: true, .. }), Some(count)) => {
                anyhow!("{why} with fewer than {count} peers alive; `strew peers` lists them")
            }
            _ => error,
        })?;
    let racks = rack_numbers(&racks);
    let state = |peer: &PeerInfo| if peer.alive { "ALIVE" } else { "DEAD" };
    let release = |name| details.get(name).map(|details| printable(&details.release));
    let free_bytes = |name| details.get(name).and_then(|details| details.free_bytes);
    if json {
        let mut objects = Vec::new();
        for peer @ PeerInfo { profile, address, .. } in &peers {
            let mut object = json!({
                "name": profile.name,
                "address": address,
                "zone": profile.zone,
                "labels": profile.labels,
                "state": state(peer),
                "version": release(&profile.name),
                "free_bytes": free_bytes(&profile.name),
            });
            if let Some(&rack) = racks.get(&profile.name) {
                object["rack"] = rack.into();
            }
            objects.push(object);
        }
        output::json(&objects.into());
    } else if peers.is_empty() {
        output::line("No peer has joined. Start one with `strew peer`.");
    } else {
        let mut rows = Vec::new();
        for peer @ PeerInfo { profile, address, .. } in &peers {
            let labels: Vec<_> = profile.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
            let rack = racks.get(&profile.name).map(|number| format!("(rack-{number})"));
            let zone = profile.zone.as_ref().map(Name::to_string).or(rack);
            rows.push([
                profile.name.to_string(),
                state(peer).into(),
                address.to_string(),
                or_dash(zone.unwrap_or_default()),
                or_dash(labels.join(",")),
                or_dash(release(&profile.name).unwrap_or_default()),
                or_dash(free_bytes(&profile.name).map(units::size).unwrap_or_default()),
            ]);
        }
        output::table(["NAME", "STATE", "ADDRESS", "ZONE", "LABELS", "VERSION", "FREE DISK"], rows);
        if !racks.is_empty() {
            output::note(
                "Zones in brackets are racks that were found by measuring: their peers share a scarce uplink.",
            );
        }
    }
    Ok(Outcome::Done)
}

/// With `wait`, a tracker that is not there yet is no error.
async fn ask(tracker: &mut Conversation, wait: Option<u32>) -> Result<Answer> {
    loop {
        let mut answer = Answer::default();
        let read = |order| {
            match order {
                Order::Peers(peers) => return Some(peers),
                Order::Racks(racks) => answer.racks = racks,
                Order::PeerDetails(details) => answer.details = details.into_iter().collect(),
                _ => {}
            }
            None
        };
        match tracker.ask(&[Report::Peers { alive_min: wait.unwrap_or(0) }], read).await {
            Err(SessionError::Lost(why)) if wait.is_some() => output::note(&format!("{why}; still trying")),
            peers => return Ok(Answer { peers: peers?, ..answer }),
        }
    }
}
