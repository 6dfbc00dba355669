//! One tree for each stripe. With a single stripe this is `tree` and `chain`; with more it is
//! `stripes`, and also the way that zones feed each other in a swarm.

use std::collections::{BTreeSet, VecDeque};

use strew_protocol::Seconds;

use super::links::{Links, V};

/// How long after its pause a complaint may keep someone waiting.
const GRUDGE: Seconds = 2.0;

/// Gives each unfinished vertex a source for each stripe. Returns false if one has to wait.
pub fn settle(links: &mut Links, now: Seconds) -> bool {
    give_homes(links);
    let mut reach = links.reach();
    if links.unfinished().any(|v| reach[v] != links.full_mask()) {
        free_borrowed_slots(links);
        reach = links.reach();
    }
    for at_home in [true, false] {
        for stripe in 0..links.stripes {
            Tree { links, reach: &mut reach, stripe, at_home, free: BTreeSet::new() }.grow(now);
        }
    }
    let all_served = links.unfinished().all(|v| reach[v] == links.full_mask());
    if !all_served {
        // Slots can be so scarce that old complaints leave no way to place everyone.
        links
            .vertices
            .iter_mut()
            .for_each(|vertex| vertex.avoided.retain(|&(_, until)| until + GRUDGE > now));
    }
    all_served
}

fn give_homes(links: &mut Links) {
    let mut counts = vec![0_usize; links.stripes.into()];
    let mut homeless = Vec::new();
    for v in links.unfinished() {
        match links.vertices[v].home {
            Some(home) => counts[usize::from(home)] += 1,
            None => homeless.push(v),
        }
    }
    for v in homeless {
        let home = (0..links.stripes).min_by_key(|&home| counts[usize::from(home)]).unwrap_or(0);
        counts[usize::from(home)] += 1;
        links.vertices[v].home = Some(home);
    }
}

/// A vertex passes on a stripe away from home only for want of a better source. When the forest
/// changes there may be one, and the slot may be needed at home. So may those of links outside
/// the trees.
fn free_borrowed_slots(links: &mut Links) {
    for source in links.present().collect::<Vec<_>>() {
        let vertex = &links.vertices[source];
        let (is_root, leechers) = (vertex.complete, vertex.leechers.clone());
        let mut own = if is_root { links.full_mask() } else { vertex.home.map_or(0, |home| 1 << home) };
        for edge in leechers {
            let kept = edge.mask & own;
            if is_root && links.stripes > 1 {
                own &= !kept;
            }
            if kept != edge.mask || kept == 0 {
                narrow(links, source, edge.other, kept);
            }
        }
    }
}

/// Leaves a link only the stripes in `mask`.
fn narrow(links: &mut Links, source: V, leecher: V, mask: u16) {
    let kept = links.edge(source, leecher).map_or(0, |edge| edge.mask & mask);
    links.unlink(source, leecher);
    if kept != 0 {
        links.link(source, leecher, kept, kept.count_ones());
    }
}

struct Tree<'a> {
    links: &'a mut Links,
    reach: &'a mut Vec<u16>,
    stripe: u8,
    /// Only vertices whose home is this stripe may take leechers.
    at_home: bool,
    /// Vertices with a free slot, the best first. Each has a path from a root, so none is the
    /// descendant of a vertex that looks for a source.
    free: BTreeSet<(i64, u64, V)>,
}

impl Tree<'_> {
    fn grow(mut self, now: Seconds) {
        let bit = 1 << self.stripe;
        let vertices = &self.links.vertices;
        let is_orphan = |&v: &V| vertices[v].sources.iter().all(|edge| edge.mask & bit == 0);
        let mut orphans: Vec<V> = self.links.unfinished().filter(is_orphan).collect();
        if orphans.is_empty() {
            return;
        }
        // Those that can pass the stripe on go first, and make room for the rest. Away from home the
        // emptiest lead, so that the stripes do not all run down one chain.
        let load = |v: V| if self.at_home { 0 } else { vertices[v].load };
        orphans.sort_by_key(|&v| (self.entry(v).is_none(), load(v), vertices[v].listed));
        self.list_free();
        let mut displacements = orphans.len();
        let mut orphans = VecDeque::from(orphans);
        while let Some(v) = orphans.pop_front() {
            let fresh = self.free.iter().map(|entry| entry.2).find(|&source| !self.links.avoids(v, source));
            if let Some(source) = fresh {
                self.attach(source, v);
            } else if let Some((source, displaced)) =
                (displacements > 0).then(|| self.find_slot(v, now)).flatten()
            {
                displacements -= 1;
                narrow(self.links, source, displaced, !bit);
                *self.reach = self.links.reach();
                self.list_free();
                self.attach(source, v);
                orphans.push_back(displaced);
            } else if let Some(source) = self.links.forgiven(v, now, |s| !self.at_home && self.is_free(s)) {
                self.attach(source, v);
            }
        }
    }

    fn is_rooted(&self, v: V) -> bool {
        self.reach[v] >> self.stripe & 1 == 1
    }

    fn is_free(&self, v: V) -> bool {
        self.is_rooted(v) && self.links.has_room(v)
    }

    fn list_free(&mut self) {
        self.free =
            self.links.present().filter(|&v| self.is_rooted(v)).filter_map(|v| self.entry(v)).collect();
    }

    /// At home the fullest source comes first, which keeps the tree shallow. Away from home the
    /// emptiest does, which spreads the extra load.
    fn entry(&self, v: V) -> Option<(i64, u64, V)> {
        let vertex = &self.links.vertices[v];
        let is_home = match vertex.complete {
            _ if self.links.stripes == 1 => true,
            // A root sends each stripe once.
            true => vertex.leechers.iter().all(|edge| edge.mask >> self.stripe & 1 == 0),
            false => vertex.home == Some(self.stripe),
        };
        let load = i64::from(vertex.load);
        let rank = match self.at_home {
            true => is_home.then_some(-load)?,
            false => load,
        };
        self.links.has_room(v).then_some((rank, vertex.listed, v))
    }

    fn attach(&mut self, source: V, leecher: V) {
        self.entry(source).map(|entry| self.free.remove(&entry));
        self.links.link(source, leecher, 1 << self.stripe, 1);
        let mut changed = vec![source];
        self.links.spread(self.reach, leecher, 1 << self.stripe, |v| changed.push(v));
        let entries: Vec<_> = changed.into_iter().filter_map(|v| self.entry(v)).collect();
        self.free.extend(entries);
    }

    /// A busy slot for `v` to take over, best that of the source which it complained of. A leecher
    /// that complains of everyone is the likelier fault, and displaces only if no slot is free.
    fn find_slot(&self, v: V, now: Seconds) -> Option<(V, V)> {
        let links = &*self.links;
        let is_home = |v: V| links.vertices[v].home == Some(self.stripe);
        if self.at_home && !(is_home(v) && links.stripes > 1) {
            return None;
        }
        if links.vertices[v].avoided.len() > 1 && !self.free.is_empty() {
            return None;
        }
        let is_allowed = |source: V| {
            !links.avoids(v, source)
                || self.free.is_empty() && links.forgiven(v, now, |s| s == source).is_some()
        };
        let sources = links.present().filter(|&source| self.is_rooted(source) && is_allowed(source));
        let slots = sources.flat_map(|source| {
            let edges =
                links.vertices[source].leechers.iter().filter(|edge| edge.mask >> self.stripe & 1 == 1);
            edges.map(move |edge| (source, edge.other))
        });
        // At home, only a leaf makes way.
        slots
            .filter(|&(_, leecher)| !self.at_home || !is_home(leecher))
            .max_by_key(|&(_, leecher)| (links.avoids(v, leecher), links.vertices[leecher].listed))
    }
}
