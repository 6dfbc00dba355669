//! Answers for `peers`, `ls` and `status`.

use std::collections::BTreeMap;

use strew_protocol::{
    Seconds,
    control::{BroadcastInfo, Holding, Order, PeerInfo, Status, Trouble, VersionInfo},
    dest::Dest,
    name::Name,
};

use crate::{
    broadcast::Broadcast,
    membership::{Membership, Node},
    versions::Versions,
};

/// A page ends once it has passed this many changes, or this many pairs of a change and a node.
const PAGE_CHANGES_MAX: usize = 2048;
const PAGE_PAIRS_MAX: usize = 1 << 18;
/// Nodes beyond this much text are left out of the troubles, so that those always fit a frame.
const TROUBLES_BYTES_MAX: usize = 16 << 20;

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

pub fn troubles(nodes: &Membership) -> Vec<(Name, Vec<Trouble>)> {
    let mut bytes = 0;
    let troubled = nodes.named().map(|(_, node)| node).filter(|node| !node.troubles.is_empty());
    let fitting = troubled.take_while(|node| {
        bytes += node.troubles.iter().map(|trouble| trouble.text.len()).sum::<usize>();
        bytes <= TROUBLES_BYTES_MAX
    });
    fitting.map(|node| (node.name().clone(), node.troubles.clone())).collect()
}

pub fn versions(versions: &Versions, nodes: &Membership, under: Option<&Dest>) -> Vec<VersionInfo> {
    let dests = versions.dests_starting_with(under, None).filter(|dest| is_listed(dest, under));
    versions_of(&Vec::from_iter(dests), versions, nodes)
}

pub fn version_page(
    versions: &Versions,
    nodes: &Membership,
    under: Option<&Dest>,
    after: Option<&Dest>,
) -> Order {
    let changes_max = (PAGE_PAIRS_MAX / (nodes.named().count() + 1)).min(PAGE_CHANGES_MAX);
    let mut dests = versions.dests_starting_with(under, after).peekable();
    let mut page = Vec::new();
    let mut changes = 0;
    let mut next = None;
    while let Some(dest) = dests.next() {
        if is_listed(dest, under) {
            page.push(dest);
        }
        changes += versions.of(dest).len();
        if changes >= changes_max && dests.peek().is_some() {
            next = Some(dest.clone());
            break;
        }
    }
    Order::VersionPage { versions: versions_of(&page, versions, nodes), next }
}

fn is_listed(dest: &Dest, under: Option<&Dest>) -> bool {
    !dest.is_hidden() && under.is_none_or(|under| dest == under || dest.is_inside(under))
}

fn versions_of(dests: &[&Dest], versions: &Versions, nodes: &Membership) -> Vec<VersionInfo> {
    let mut list = Vec::new();
    let mut places = BTreeMap::new();
    let mut held = BTreeMap::new();
    for record in dests.iter().flat_map(|dest| versions.of(dest)) {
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
        for (broadcast, &place) in &places {
            match node.holdings.get(broadcast) {
                Some(Holding::Delivered { .. }) => list[place].current.push(node.name().clone()),
                Some(Holding::Stored) => list[place].kept.push(node.name().clone()),
                _ => {}
            }
        }
        for broadcast in dests.iter().filter_map(|dest| versions.missing(dest, node)?.broadcast()) {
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
