//! Answers for `peers`, `ls` and `status`.

use std::collections::BTreeMap;

use strew_protocol::{
    Seconds,
    control::{BroadcastInfo, Holding, PeerInfo, Status, VersionInfo},
    dest::Dest,
    name::Name,
};

use crate::{
    broadcast::Broadcast,
    membership::{Membership, Node},
    versions::Versions,
};

pub fn peers(nodes: &Membership) -> Vec<PeerInfo> {
    let info = |(_, node): (_, &Node)| PeerInfo {
        profile: node.record.profile.clone(),
        address: node.record.address,
        alive: node.session.is_some(),
    };
    nodes.named().map(info).collect()
}

/// The racks that have been found, in the order of their first names.
pub fn racks(nodes: &Membership) -> Vec<Vec<Name>> {
    let mut racks: BTreeMap<_, Vec<Name>> = BTreeMap::new();
    for (_, node) in nodes.named() {
        if let Some(rack) = node.rack {
            racks.entry(rack).or_default().push(node.name().clone());
        }
    }
    // A node that is alone shares its uplink with no other that is known.
    let mut racks = Vec::from_iter(racks.into_values().filter(|names| names.len() > 1));
    racks.sort();
    racks
}

pub fn versions(versions: &Versions, nodes: &Membership, under: Option<&Dest>) -> Vec<VersionInfo> {
    let is_listed =
        |dest: &&Dest| !dest.is_hidden() && under.is_none_or(|under| *dest == under || dest.is_inside(under));
    let (mut list, mut places, mut held) = (Vec::new(), BTreeMap::new(), BTreeMap::new());
    for record in versions.dests().filter(is_listed).flat_map(|dest| versions.of(dest)) {
        let Some((spec, version)) =
            record.content.as_ref().filter(|(spec, _)| !places.contains_key(&spec.broadcast))
        else {
            continue;
        };
        places.insert(spec.broadcast, list.len());
        list.push(VersionInfo {
            change: record.change.clone(),
            number: version.number,
            seal: version.seal,
            unix_seconds: record.unix_seconds,
            current: Vec::new(),
            kept: Vec::new(),
            missing: Vec::new(),
        });
    }
    for (_, node) in nodes.named() {
        for (broadcast, holding) in &node.holdings {
            match (places.get(broadcast), holding) {
                (Some(&place), Holding::Delivered { .. }) => list[place].current.push(node.name().clone()),
                (Some(&place), Holding::Stored) => list[place].kept.push(node.name().clone()),
                _ => {}
            }
        }
        for broadcast in
            versions.dests().filter(is_listed).filter_map(|dest| versions.missing(dest, node)?.broadcast())
        {
            let is_held =
                *held.entry(broadcast).or_insert_with(|| nodes.live_holders(broadcast).next().is_some());
            let (broadcast, down) = (&broadcast, || match (node.session, is_held) {
                (None, _) => Some("the node is down".into()),
                (_, false) => Some("no live node holds an intact copy".into()),
                _ => None,
            });
            list[places[broadcast]]
                .missing
                .push((node.name().clone(), node.failures.get(broadcast).cloned().or_else(down)));
        }
    }
    list
}

pub fn status<'a>(
    broadcasts: impl Iterator<Item = &'a Broadcast>,
    nodes: &Membership,
    now: Seconds,
) -> Status {
    let info = |broadcast: &Broadcast| {
        let hold = &broadcast.hold;
        let members = broadcast.members.iter();
        BroadcastInfo {
            broadcast: hold.spec.broadcast,
            dest: hold.dest.clone(),
            strategy: hold.spec.plan.strategy,
            version: hold.version.map(|version| version.number),
            size: hold.version.map(|version| version.seal.size).or(hold.spec.plan.size),
            seconds: now - broadcast.started,
            nodes: members
                .filter_map(|(&id, member)| Some((nodes.get(id)?.name().clone(), member.shown())))
                .collect(),
        }
    };
    let dead = nodes.named().filter(|(_, node)| node.session.is_none());
    Status {
        alive: nodes.alive(),
        dead: dead.map(|(_, node)| node.name().clone()).collect(),
        broadcasts: broadcasts.filter(|broadcast| !broadcast.is_over()).map(info).collect(),
    }
}
