//! Links that exist to be measured: they show whether two racks that the tracker has found are parts of one.

use super::{Probe, Swarm, Zone, fits};
use crate::graph::links::{Links, V};

impl Swarm {
    /// Keeps one link for each pair of zones, from the first into the second, and drops all other probes.
    pub fn set_probes(&mut self, links: &mut Links, origin: Option<V>, pairs: &[[Zone; 2]]) {
        let mut old = std::mem::take(&mut self.probes);
        old.retain(|_, probe| links.edge(probe.source, probe.leecher).is_some());
        self.probes = pairs.iter().filter_map(|pair| old.remove_entry(pair)).collect();
        for Probe { source, leecher } in old.into_values() {
            if !self.is_mesh_link(source, leecher) && !self.inlets.contains(source, leecher) {
                links.unlink(source, leecher);
            }
        }
        let members = self.members(links, origin);
        for pair in pairs {
            let [Some(sources), Some(leechers)] = pair.map(|zone| members.get(&zone)) else { continue };
            let unfinished = leechers.iter().copied().filter(|&v| !links.vertices[v].complete);
            let leecher = unfinished.min_by_key(|&v| links.vertices[v].sources.len());
            let Some(leecher) = leecher.filter(|_| !self.probes.contains_key(pair)) else { continue };
            let open = sources.iter().copied().filter(|&v| fits(links, v, leecher));
            let source =
                open.min_by(|&a, &b| self.crowding(links, a, 1).total_cmp(&self.crowding(links, b, 1)));
            if let Some(source) = source {
                links.link(source, leecher, links.full_mask(), 1);
                self.probes.insert(*pair, Probe { source, leecher });
            }
        }
    }

    pub(super) fn is_probe(&self, source: V, leecher: V) -> bool {
        let probe = self.probes.get(&[self.zone_of(source), self.zone_of(leecher)]);
        probe.is_some_and(|probe| probe.source == source && probe.leecher == leecher)
    }
}
