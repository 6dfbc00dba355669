//! Who leeches which stripes from whom. The vertices are nodes, or whole zones.

use std::collections::BTreeSet;

use strew_protocol::{Seconds, spec::Share};

pub type V = usize;

/// Complaints that are remembered for one leecher. Older ones are forgiven.
const AVOIDED_MAX: usize = 32;

pub struct Links {
    pub stripes: u8,
    pub max_degree: u32,
    pub vertices: Vec<Vertex>,
    /// Leechers whose sources have changed, and sources whose leechers have.
    pub new_sources: BTreeSet<V>,
    pub new_leechers: BTreeSet<V>,
    listings: u64,
}

#[derive(Default)]
pub struct Vertex {
    pub present: bool,
    /// Holds the content, or is its origin.
    pub complete: bool,
    pub sources: Vec<Edge>,
    pub leechers: Vec<Edge>,
    /// Counts against the max degree: the sum of the leechers' weights.
    pub load: u32,
    /// Position in the list of sources.
    pub listed: u64,
    /// The one stripe that this vertex should pass on.
    pub home: Option<u8>,
    /// It takes any block from any of its sources, whatever their stripes.
    pub is_widened: bool,
    /// Sources that this leecher complained of, each with the time from which it may be tried again.
    pub avoided: Vec<(V, Seconds)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Edge {
    pub other: V,
    /// One bit for each stripe. With none, the link carries all blocks but is part of no tree.
    pub mask: u16,
    weight: u32,
}

impl Links {
    pub fn new(stripes: u8, max_degree: u32) -> Self {
        let (new_sources, new_leechers) = Default::default();
        Self { stripes, max_degree, vertices: Vec::new(), new_sources, new_leechers, listings: 0 }
    }

    pub fn full_mask(&self) -> u16 {
        u16::MAX >> (16 - self.stripes)
    }

    pub fn share(&self, mask: u16) -> Share {
        if mask == 0 || mask == self.full_mask() { Share::ALL } else { Share { mask, count: self.stripes } }
    }

    pub fn add(&mut self, v: V) {
        if self.vertices.len() <= v {
            self.vertices.resize_with(v + 1, Vertex::default);
        }
        self.vertices[v].present = true;
        self.relist(v);
    }

    pub fn remove(&mut self, v: V) {
        self.drop_sources(v);
        self.drop_leechers(v);
        self.vertices[v] = Vertex::default();
    }

    /// Frees the slots that `v` held. Their sources move to the end of the list.
    pub fn finish(&mut self, v: V) {
        self.vertices[v].complete = true;
        for edge in self.vertices[v].sources.clone() {
            self.relist(edge.other);
        }
        self.drop_sources(v);
    }

    pub fn relist(&mut self, v: V) {
        self.listings += 1;
        self.vertices[v].listed = self.listings;
    }

    /// Adds stripes to the link, which then takes `weight` more of the source's slots.
    pub fn link(&mut self, source: V, leecher: V, mask: u16, weight: u32) {
        let add = |edges: &mut Vec<Edge>, other: V, known: bool| match known
            .then(|| edges.iter_mut().find(|edge| edge.other == other))
            .flatten()
        {
            Some(edge) => *edge = Edge { other, mask: edge.mask | mask, weight: edge.weight + weight },
            None => edges.push(Edge { other, mask, weight }),
        };
        let known = self.edge(source, leecher).is_some();
        add(&mut self.vertices[leecher].sources, source, known);
        add(&mut self.vertices[source].leechers, leecher, known);
        self.vertices[source].load += weight;
        self.new_sources.insert(leecher);
        self.new_leechers.insert(source);
    }

    pub fn unlink(&mut self, source: V, leecher: V) {
        let Some(edge) = self.edge(source, leecher) else { return };
        self.vertices[leecher].sources.retain(|edge| edge.other != source);
        self.vertices[source].leechers.retain(|edge| edge.other != leecher);
        self.vertices[source].load -= edge.weight;
        self.new_sources.insert(leecher);
        self.new_leechers.insert(source);
    }

    pub fn drop_sources(&mut self, v: V) {
        while let Some(edge) = self.vertices[v].sources.last() {
            self.unlink(edge.other, v);
        }
    }

    pub fn drop_leechers(&mut self, v: V) {
        while let Some(edge) = self.vertices[v].leechers.last() {
            self.unlink(v, edge.other);
        }
    }

    pub fn edge(&self, source: V, leecher: V) -> Option<Edge> {
        self.vertices[leecher].sources.iter().find(|edge| edge.other == source).copied()
    }

    pub fn has_room(&self, v: V) -> bool {
        self.vertices[v].load < self.max_degree
    }

    pub fn avoid(&mut self, leecher: V, source: V, until: Seconds) {
        let avoided = &mut self.vertices[leecher].avoided;
        avoided.retain(|&(other, _)| other != source);
        if avoided.len() == AVOIDED_MAX {
            avoided.remove(0);
        }
        avoided.push((source, until));
    }

    pub fn avoids(&self, leecher: V, source: V) -> bool {
        self.vertices[leecher].avoided.iter().any(|&(other, _)| other == source)
    }

    /// Whether `leecher` has complained of `source` too recently to try it again.
    pub fn is_paused(&self, leecher: V, source: V, now: Seconds) -> bool {
        self.vertices[leecher].avoided.iter().any(|&(other, until)| other == source && now < until)
    }

    /// The last resort: of the sources that `leecher` avoids, the one that has served its time first.
    pub fn forgiven(&self, leecher: V, now: Seconds, fits: impl Fn(V) -> bool) -> Option<V> {
        let due = self.vertices[leecher].avoided.iter().filter(|&&(v, until)| until <= now && fits(v));
        due.min_by(|a, b| a.1.total_cmp(&b.1)).map(|&(v, _)| v)
    }

    pub fn present(&self) -> impl Iterator<Item = V> {
        (0..self.vertices.len()).filter(|&v| self.vertices[v].present)
    }

    pub fn unfinished(&self) -> impl Iterator<Item = V> {
        self.present().filter(|&v| !self.vertices[v].complete)
    }

    /// For each vertex, the stripes that have a path to it from a complete one.
    pub fn reach(&self) -> Vec<u16> {
        let mut reach = vec![0; self.vertices.len()];
        for v in self.present().filter(|&v| self.vertices[v].complete) {
            self.spread(&mut reach, v, self.full_mask(), |_| {});
        }
        reach
    }

    /// Notes that `mask` reaches `from`, and calls `gained` for each vertex that gains a stripe.
    pub fn spread(&self, reach: &mut [u16], from: V, mask: u16, mut gained: impl FnMut(V)) {
        let mut work = vec![(from, mask)];
        while let Some((v, mask)) = work.pop() {
            let new = mask & !reach[v];
            if new != 0 {
                reach[v] |= new;
                gained(v);
                work.extend(self.vertices[v].leechers.iter().map(|edge| (edge.other, edge.mask & new)));
            }
        }
    }
}
