//! Answers for `peers`, `ls`, `status` and `values`.

use std::collections::BTreeMap;

use strew_protocol::{
    Seconds,
    control::{
        BroadcastInfo, Change, Holding, Order, PeerDetails, PeerInfo, Status, Trouble, ValueInfo, Version,
        VersionInfo,
    },
    dest::Dest,
    history::VersionNote,
    keys::Actor,
    name::Name,
    selector::Selector,
    spec::BroadcastId,
};

use crate::{
    broadcast::Broadcast,
    membership::{Membership, Node},
    versions::{ChangeRecord, Versions},
};

/// A page ends once it has passed this many changes, or this many pairs of a change and a node.
const PAGE_CHANGES_MAX: usize = 2048;
const PAGE_PAIRS_MAX: usize = 1 << 18;
const UNRECORDED_LISTED_MAX: usize = 16_384;
/// Of their holders' names, so that the list fits a frame.
const UNRECORDED_NAME_BYTES_MAX: usize = 32 << 20;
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

/// Which dests a list has.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub under: Option<&'a Dest>,
    pub actor: &'a Actor,
}

impl Scope<'_> {
    pub fn has(self, dest: &Dest) -> bool {
        !dest.is_hidden()
            && self.under.is_none_or(|under| dest.is_at_or_under(under))
            && self.actor.reaches(dest)
    }
}

pub fn peer_details(nodes: &Membership) -> Vec<(Name, PeerDetails)> {
    let details = |(_, node): (_, &Node)| {
        let free_bytes = node.vitals.filter(|_| node.session.is_some()).map(|vitals| vitals.free_bytes);
        Some((node.name().clone(), PeerDetails { release: node.release.clone()?, free_bytes }))
    };
    nodes.named().filter_map(details).collect()
}

pub fn versions(versions: &Versions, nodes: &Membership, scope: Scope) -> Vec<VersionInfo> {
    let dests = versions.dests_starting_with(scope.under, None).filter(|dest| scope.has(dest));
    versions_of(&Vec::from_iter(dests), versions, nodes)
}

/// The page, after the orders that come before it.
pub fn version_page(
    versions: &Versions,
    nodes: &Membership,
    scope: Scope,
    after: Option<&Dest>,
) -> Vec<Order> {
    let changes_max = (PAGE_PAIRS_MAX / (nodes.named().count() + 1)).min(PAGE_CHANGES_MAX);
    let mut dests =
        versions.dests_starting_with(scope.under, after).filter(|dest| scope.has(dest)).peekable();
    let mut page = Vec::new();
    let mut changes = 0;
    let mut next = None;
    while let Some(dest) = dests.next() {
        page.push(dest);
        changes += versions.of(dest).len();
        if changes >= changes_max && dests.peek().is_some() {
            next = Some(dest.clone());
            break;
        }
    }
    let unrecorded = if after.is_none() { unrecorded(nodes, scope) } else { Vec::new() };
    let notes = notes_of(&page, versions);
    let mut orders = Vec::new();
    if !unrecorded.is_empty() {
        orders.push(Order::Unrecorded(unrecorded));
    }
    if !notes.is_empty() {
        orders.push(Order::VersionNotes(notes));
    }
    orders.push(Order::VersionPage { versions: versions_of(&page, versions, nodes), next });
    orders
}

fn notes_of(dests: &[&Dest], versions: &Versions) -> Vec<(Dest, u64, VersionNote)> {
    let note = |(send, version): (&ChangeRecord, Version)| {
        Some((send.change.dest.clone(), version.number, versions.note(send.broadcast()?)?.clone()))
    };
    dests.iter().flat_map(|dest| versions.sends(dest)).filter_map(note).collect()
}

/// The versions that only nodes know of, as after a restore.
fn unrecorded(nodes: &Membership, scope: Scope) -> Vec<VersionInfo> {
    let copies = nodes.named().flat_map(|(_, node)| node.described.iter().map(move |copy| (node, copy)));
    let mut list = BTreeMap::new();
    let mut name_bytes = 0;
    for (node, (&broadcast, (dest, version))) in copies.filter(|(_, (_, (dest, _)))| scope.has(dest)) {
        let key = (dest, version.number, broadcast);
        if list.len() >= UNRECORDED_LISTED_MAX && !list.contains_key(&key) {
            continue;
        }
        let info = list.entry(key).or_insert_with(|| VersionInfo {
            change: Change::new(dest.clone(), Selector::default()),
            number: version.number,
            seal: version.seal,
            unix_seconds: version.serial / 1000,
            current: Vec::new(),
            kept: Vec::new(),
            missing: Vec::new(),
        });
        name_bytes += node.name().as_str().len() + 2;
        if name_bytes <= UNRECORDED_NAME_BYTES_MAX {
            let names = if node.has_at_dest(broadcast) { &mut info.current } else { &mut info.kept };
            names.push(node.name().clone());
        }
    }
    list.into_values().collect()
}

pub fn values(versions: &Versions, nodes: &Membership) -> Vec<ValueInfo> {
    let mut holders = BTreeMap::<BroadcastId, u32>::new();
    for (_, node) in nodes.all().filter(|(_, node)| node.session.is_some()) {
        for &broadcast in node.holdings.keys().filter(|&&broadcast| node.holds(broadcast)) {
            *holders.entry(broadcast).or_default() += 1;
        }
    }
    let info = |dest: &Dest| {
        let publisher = nodes.get(dest.publisher()?).map(|node| node.name().clone());
        let (record, version) = versions.sends(dest).next()?;
        let broadcast = record.broadcast()?;
        let holders = holders.get(&broadcast).copied().unwrap_or(0);
        Some(ValueInfo {
            broadcast,
            seal: version.seal,
            unix_seconds: record.unix_seconds,
            publisher,
            holders,
        })
    };
    versions.dests().filter_map(info).collect()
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
                _ if node.finding(*broadcast).is_some() => {}
                Some(Holding::Delivered { .. }) => list[place].current.push(node.name().clone()),
                Some(Holding::Stored) => list[place].kept.push(node.name().clone()),
                _ => {}
            }
        }
        for record in dests.iter().filter_map(|dest| versions.lacked(dest, node)) {
            let broadcast = record.broadcast().expect("only a version is lacked");
            let is_held =
                *held.entry(broadcast).or_insert_with(|| nodes.live_holders(broadcast).next().is_some());
            let cause = node.cause_of_lack(broadcast).map(String::from).or_else(|| {
                Some(match node.unrecorded_at(&record.change.dest) {
                    _ if node.session.is_none() => "the node is down".into(),
                    Some(version) if version.serial > record.serial => newer_than_records(version),
                    _ if versions.is_withheld(record, node) => {
                        "it may have been removed since the backup; `strew switch` delivers it, and `strew rm` confirms \
                         its removal"
                            .into()
                    }
                    _ if !is_held => "no live node holds an intact copy".into(),
                    _ => return None,
                })
            });
            list[places[&broadcast]].missing.push((node.name().clone(), cause));
        }
    }
    list
}

pub fn newer_than_records(version: Version) -> String {
    format!(
        "it has version {}, which is newer than the tracker's records, and keeps that until the next change",
        version.number
    )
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
