//! What the rest of the process may see of the tracker.

use std::sync::Arc;

use strew_protocol::{
    Invalid, Seconds,
    control::{Hold, VersionInfo, Wanted, rack_numbers},
    dest::Dest,
    keys::{Actor, Role},
    selector::Selector,
    spec::BroadcastId,
};

use super::Tracker;
use crate::{
    queries,
    views::{self, BroadcastView, Overview, PeerView},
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
        running.map(|broadcast| views::view(broadcast, &self.nodes, now).into()).or_else(|| {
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
            let mut view = PeerView {
                vitals: node.vitals.filter(|_| info.alive),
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

    pub fn version_views(&self) -> Vec<VersionInfo> {
        let scope = queries::Scope { under: None, actor: &Actor::with_role(Role::Admin) };
        queries::versions(&self.versions, &self.nodes, scope)
    }

    /// The one version of a dest that programs on these nodes should use: the latest that any of them is meant to
    /// have, or else the one that `get` takes.
    pub fn version_for(&self, dest: &Dest, selector: &Selector) -> Result<Hold, Invalid> {
        let selected = self.nodes.named().filter(|(_, node)| node.is_selected(selector));
        let meant = selected.filter_map(|(_, node)| self.versions.meant(dest, node));
        let latest = meant.filter(|record| record.content.is_some()).max_by_key(|record| record.serial);
        let newest = || self.versions.find(&Wanted::Dest(dest.clone())).next();
        let hold = latest.and_then(|record| record.hold()).or_else(newest).filter(|_| !dest.is_hidden());
        hold.ok_or_else(|| Invalid(format!("nothing has been sent to {dest}; `strew ls` lists the dests")))
    }
}
