//! What the rest of the process may see of the tracker.

use std::{collections::BTreeMap, sync::Arc};

use strew_protocol::{
    Invalid, Seconds,
    control::{Hold, Rates, VersionInfo, Wanted, rack_numbers},
    dest::Dest,
    history::{Entry, VersionNote},
    keys::{Actor, Role},
    name::Name,
    spec::BroadcastId,
};

use super::{Party, Tracker};
use crate::{
    SessionId, queries,
    views::{self, BroadcastView, Overview, PeerView, Silence},
};

impl Tracker {
    /// Those that run, and then those that have ended.
    pub fn overviews(&self, now: Seconds) -> Vec<Overview> {
        let running = self.broadcasts.values().map(|broadcast| views::overview(broadcast, now));
        running.chain(self.past.ended.iter().map(|view| view.overview.clone())).collect()
    }

    /// Each latecomer starts a broadcast anew, so `started`, in whole milliseconds, picks one run of it.
    pub fn view(&self, id: BroadcastId, started: Option<u64>, now: Seconds) -> Option<Arc<BroadcastView>> {
        let fits = |at: Seconds| started.is_none_or(|started| started == (at * 1e3) as u64);
        let running = self.broadcasts.get(&id).filter(|broadcast| fits(broadcast.started));
        running.map(|broadcast| views::view(broadcast, &self.nodes, true, now).into()).or_else(|| {
            self.past
                .ended
                .iter()
                .find(|view| view.overview.id() == id && fits(view.overview.started))
                .cloned()
        })
    }

    /// The broadcasts that have reached every node, and those that have ended otherwise.
    pub fn ended_counts(&self) -> (u64, u64) {
        self.past.counts
    }

    pub fn peer_views(&self) -> Vec<PeerView> {
        let racks = queries::racks(&self.nodes);
        let racks = rack_numbers(&racks);
        let views = self.nodes.named().zip(queries::peers(&self.nodes)).map(|((id, node), info)| {
            let rack = racks.get(node.name()).copied();
            // A node of version 0.1 tells only this one.
            let max_download = node.vitals.and_then(|vitals| vitals.max_download);
            let mut view = PeerView {
                silence: Silence::of(node),
                vitals: node.vitals.filter(|_| node.silent_since.is_none()),
                rates: node.rates.unwrap_or(Rates { max_upload: None, max_download }),
                troubles: node.troubles.clone(),
                info,
                rack,
                leechers: 0,
                max_degree: 0,
            };
            for broadcast in self.broadcasts.values() {
                if let count @ 1.. = broadcast.leecher_count(id) {
                    view.leechers += count;
                    view.max_degree += u64::from(broadcast.hold.spec.plan.max_degree);
                }
            }
            view
        });
        views.collect()
    }

    pub fn silences(&self) -> BTreeMap<Name, Silence> {
        self.nodes.named().filter_map(|(_, node)| Some((node.name().clone(), Silence::of(node)?))).collect()
    }

    pub fn version_views(&self) -> Vec<(VersionInfo, VersionNote)> {
        let scope = queries::Scope { under: None, actor: &Actor::with_role(Role::Admin) };
        let with_note = |info: VersionInfo| {
            let mut sends = self.versions.sends(&info.change.dest);
            let send = sends.find(|(_, version)| version.number == info.number);
            let note = send.and_then(|(record, _)| self.versions.note(record.broadcast()?)).cloned();
            drop(sends);
            (info, note.unwrap_or_default())
        };
        queries::versions(&self.versions, &self.nodes, scope).into_iter().map(with_note).collect()
    }

    /// The newest first, and whether there are older ones.
    pub fn last_history(&self, count_max: u64) -> (Vec<Entry>, bool) {
        self.history.page(u64::MAX, count_max, |_| true)
    }

    /// The one version of a dest that programs on the nodes of these sessions should use. That is the one that most of
    /// them are meant to have, so that no canary decides it, or else the one that `get` takes.
    pub fn version_for(&self, dest: &Dest, sessions: &[SessionId]) -> Result<Hold, Invalid> {
        let mut votes = BTreeMap::new();
        for session in sessions {
            if let Some(&Party::Node(id)) = self.sessions.get(session)
                && let Some(record) = self.nodes.get(id).and_then(|node| self.versions.meant(dest, node))
                && let Some(content) = record.id()
            {
                let (count, latest) = votes.entry(content).or_insert((0, record));
                *count += 1;
                *latest = std::cmp::max_by_key(*latest, record, |record| record.serial);
            }
        }
        let chosen = votes.into_values().max_by_key(|&(count, record)| (count, record.serial));
        let newest = || self.versions.find(&Wanted::Dest(dest.clone())).next();
        let hold = chosen.and_then(|(_, record)| record.hold()).or_else(newest).filter(|_| !dest.is_hidden());
        hold.ok_or_else(|| Invalid(format!("nothing has been sent to {dest}; `strew ls` lists the dests")))
    }
}
