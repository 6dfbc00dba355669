//! Gives each leecher a path for every stripe. Chance does that nearly always, and this does the rest.

use strew_protocol::Seconds;

use super::{Members, Swarm, fits, is_open};
use crate::graph::links::{Links, V};

/// Making room for one leecher can cost another its path, which the next pass then repairs.
const PASSES_MAX: usize = 8;

impl Swarm {
    /// Returns false if a leecher has to wait for a source.
    pub(super) fn repair(&mut self, links: &mut Links, members: &Members, now: Seconds) -> bool {
        self.repairs.retain(|&(leecher, source)| links.edge(source, leecher).is_some());
        let mut reach = links.reach();
        if reach.iter().all(|&stripes| stripes == 0) {
            return links.unfinished().next().is_none();
        }
        let all = links.full_mask();
        for _ in 0..PASSES_MAX {
            for leecher in Vec::from_iter(links.unfinished().filter(|&v| reach[v] != all)) {
                self.connect(links, &members[&self.zone_of(leecher)], leecher, &mut reach, now);
            }
        }
        links.unfinished().all(|v| {
            let is_short = links.vertices[v].sources.len() < 2 && !links.vertices[v].avoided.is_empty();
            reach[v] == all && !is_short
        })
    }

    fn connect(
        &mut self,
        links: &mut Links,
        neighbours: &[V],
        leecher: V,
        reach: &mut Vec<u16>,
        now: Seconds,
    ) {
        let all = links.full_mask();
        while reach[leecher] != all {
            let helps = |v: V| reach[v] & !reach[leecher] != 0;
            let is_good = |&v: &V| helps(v) && self.can_take(links, v, leecher);
            let source = (neighbours.iter().copied().find(is_good))
                .or_else(|| links.vertices[leecher].sources.iter().map(|edge| edge.other).find(|&v| helps(v)))
                .or_else(|| links.present().find(is_good))
                .or_else(|| links.present().find(|&v| helps(v) && fits(links, v, leecher)))
                .or_else(|| links.forgiven(leecher, now, |v| helps(v) && is_open(links, v, leecher)));
            if let Some(source) = source {
                self.link_fully(links, source, leecher);
                let stripes = reach[source];
                links.spread(reach, leecher, stripes, |_| {});
                continue;
            }
            let is_busy = |v: V| helps(v) && !links.has_room(v);
            let busy = links.present().find(|&v| is_busy(v) && !links.avoids(leecher, v));
            if let Some(source) = busy.or_else(|| links.forgiven(leecher, now, is_busy)) {
                self.splice(links, source, leecher);
                *reach = links.reach();
            }
            return;
        }
    }

    /// Puts `leecher` between a full source and one of its leechers, so that this one keeps its path.
    fn splice(&mut self, links: &mut Links, source: V, leecher: V) {
        let displaced = best_supplied_leecher(links, source);
        links.unlink(source, displaced);
        self.link_fully(links, source, leecher);
        if !links.avoids(displaced, leecher) {
            links.unlink(leecher, displaced);
            if !links.has_room(leecher) {
                links.unlink(leecher, best_supplied_leecher(links, leecher));
            }
            self.link_fully(links, leecher, displaced);
        }
    }

    /// The link carries all stripes from now on, also if it was an inlet.
    fn link_fully(&mut self, links: &mut Links, source: V, leecher: V) {
        self.inlets.remove(source, leecher);
        self.repairs.insert((leecher, source));
        links.unlink(source, leecher);
        links.link(source, leecher, links.full_mask(), 1);
    }
}

/// The one that is the most likely to do without the source.
fn best_supplied_leecher(links: &Links, source: V) -> V {
    let leechers = links.vertices[source].leechers.iter().map(|edge| edge.other);
    let stripes = |&v: &V| links.vertices[v].sources.iter().map(|edge| edge.mask.count_ones()).sum::<u32>();
    leechers.max_by_key(stripes).expect("a full source has leechers")
}
