//! Each stripe enters a zone through one link, its inlet, and the zones pass stripes on to each other
//! along a forest.

use strew_protocol::Seconds;

use super::Swarm;
use crate::graph::{
    forest,
    links::{Edge, Links, V},
};

impl Swarm {
    pub(super) fn settle_inlets(
        &mut self,
        links: &mut Links,
        members: &[Vec<V>],
        origin: Option<V>,
        now: Seconds,
    ) {
        self.route_zones(links, members, now);
        members.iter().for_each(|members| self.free_crowded_inlets(links, members));
        for zone in self.zones.unfinished().collect::<Vec<_>>() {
            (0..links.stripes).for_each(|stripe| self.drop_stale_inlet(links, zone, stripe));
            (0..links.stripes).for_each(|stripe| self.make_inlet(links, members, zone, stripe, origin));
        }
    }

    fn route_zones(&mut self, links: &Links, members: &[Vec<V>], now: Seconds) {
        for (zone, members) in members.iter().enumerate() {
            let known = self.zones.vertices.get(zone).is_some_and(|zone| zone.present);
            match (known, members.is_empty()) {
                (false, true) => continue,
                (true, true) => self.zones.remove(zone),
                (false, false) => self.zones.add(zone),
                (true, false) => {}
            }
            match members.iter().any(|&v| links.vertices[v].complete) {
                true => self.zones.finish(zone),
                false => self.zones.vertices[zone].complete = false,
            }
        }
        forest::settle(&mut self.zones, now);
    }

    /// How many stripes these links of `v` carry to or from other zones.
    fn crossing(&self, v: V, edges: &[Edge]) -> u32 {
        let outside = edges.iter().filter(|edge| self.zone_of[edge.other] != self.zone_of[v]);
        outside.map(|edge| edge.mask.count_ones()).sum()
    }

    /// A zone's first node gets every inlet, and would stay its bottleneck. So when the zone has grown,
    /// one that carries over twice its part gives them up, to be dealt out again.
    fn free_crowded_inlets(&self, links: &mut Links, members: &[V]) {
        if !members.iter().any(|&v| self.new[v]) {
            return;
        }
        let most = 2 * u32::from(links.stripes).div_ceil(members.len() as u32);
        let zone = self.zone_of[members[0]];
        let is_crowded = |&(source, leecher): &(V, V)| match self.zone_of[source] == zone {
            true => self.crossing(source, &links.vertices[source].leechers) > most,
            false => {
                self.zone_of[leecher] == zone
                    && self.crossing(leecher, &links.vertices[leecher].sources) > most
            }
        };
        let crowded: Vec<_> = self.inlets.iter().flatten().flatten().copied().filter(is_crowded).collect();
        crowded.into_iter().for_each(|(source, leecher)| links.unlink(source, leecher));
    }

    /// The zone that should pass this stripe on to `zone`.
    fn upstream(&self, zone: V, stripe: u8) -> Option<V> {
        let edge = self.zones.vertices[zone].sources.iter().find(|edge| edge.mask & 1 << stripe != 0);
        edge.map(|edge| edge.other)
    }

    /// The link's other stripes go with it, so this comes before any inlet is made.
    fn drop_stale_inlet(&self, links: &mut Links, zone: V, stripe: u8) {
        if let Some(upstream) = self.upstream(zone, stripe)
            && let Some((source, leecher)) = self.inlet(links, zone, stripe)
            && self.zone_of[source] != upstream
        {
            links.unlink(source, leecher);
        }
    }

    fn inlet(&self, links: &Links, zone: V, stripe: u8) -> Option<(V, V)> {
        self.inlets[zone][usize::from(stripe)].filter(|&(source, leecher)| {
            links.edge(source, leecher).is_some_and(|edge| edge.mask & 1 << stripe != 0)
        })
    }

    fn make_inlet(&mut self, links: &mut Links, members: &[Vec<V>], zone: V, stripe: u8, origin: Option<V>) {
        let (Some(upstream), None) = (self.upstream(zone, stripe), self.inlet(links, zone, stripe)) else {
            return;
        };
        self.inlets[zone][usize::from(stripe)] = None;
        // Either end may be why an inlet was slow, so both are passed over next time.
        let leecher = members[zone]
            .iter()
            .copied()
            .min_by_key(|&v| (links.vertices[v].avoided.len(), self.crossing(v, &links.vertices[v].sources)));
        let Some(leecher) = leecher else { return };
        let source =
            members[upstream].iter().copied().filter(|&v| !links.avoids(leecher, v)).min_by_key(|&v| {
                // The origin's uplink is taken by its own zone.
                let vertex = &links.vertices[v];
                (
                    Some(v) == origin,
                    links.edge(v, leecher).is_some(),
                    self.crossing(v, &vertex.leechers),
                    vertex.avoided.len(),
                    vertex.load,
                )
            });
        let Some(source) = source else { return };
        let weight = links.edge(source, leecher).is_none().into();
        if weight > 0 && !links.has_room(source) {
            let is_local = |&v: &V| self.zone_of[v] == upstream;
            let Some(local) = links.vertices[source].leechers.iter().map(|edge| edge.other).find(is_local)
            else {
                return;
            };
            links.unlink(source, local);
        }
        links.link(source, leecher, 1 << stripe, weight);
        self.inlets[zone][usize::from(stripe)] = Some((source, leecher));
    }
}
