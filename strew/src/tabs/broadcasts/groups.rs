//! The rows and the discs of the pictures. Each is one node, or in a large broadcast a zone or a run of names.

use std::collections::BTreeMap;

use serde::Serialize;
use strew_protocol::gauges::BlockMap;
use strew_tracker::views::{BroadcastView, Source};

use super::model::Node;
use crate::tabs::parts;

const GROUPS_MAX: usize = 32;
const GROUPS_USUAL: usize = 20;
const ZONES_MIN: usize = 4;

#[derive(Serialize)]
pub struct Group {
    pub name: String,
    pub nodes: usize,
    pub progress: f64,
    /// That of its worst node.
    pub tone: &'static str,
    /// How full each 64th of the content is, from 0 to 255.
    pub blocks: Vec<u8>,
}

/// The ends are positions among the groups. No source stands for the origin, and for earlier holders.
#[derive(Serialize)]
pub struct Link {
    pub source: Option<usize>,
    pub leecher: usize,
    pub count: usize,
}

/// `nodes` are sorted by zone, and then by name.
pub fn group(view: &BroadcastView, nodes: &mut [Node]) -> (Vec<Group>, Vec<Link>) {
    let (count, zones) = (nodes.len(), nodes.chunk_by(|a, b| a.zone == b.zone).count());
    let by_zone = count > GROUPS_MAX && (ZONES_MIN..=GROUPS_MAX).contains(&zones);
    let runs: Vec<&mut [Node]> = match by_zone {
        true => nodes.chunk_by_mut(|a, b| a.zone == b.zone).collect(),
        false => {
            nodes.chunks_mut(if count > GROUPS_MAX { count.div_ceil(GROUPS_USUAL) } else { 1 }).collect()
        }
    };
    let (mut groups, mut group_of) = (Vec::new(), vec![0; count]);
    for run in runs {
        let name = match &*run {
            [first, ..] if by_zone => first.zone.as_ref().map_or("no zone".into(), ToString::to_string),
            [first, .., last] => span(&first.name, &last.name),
            _ => run[0].name.clone(),
        };
        for node in run.iter_mut() {
            (group_of[node.position], node.group) = (groups.len(), name.clone());
        }
        let fill = |cell: usize| {
            run.iter().map(|node| usize::from(view.nodes[node.position].map.cells()[cell])).sum::<usize>()
                / run.len()
        };
        let has = |tone: &&str| run.iter().any(|node| parts::tone(node.state) == *tone);
        groups.push(Group {
            name,
            nodes: run.len(),
            progress: run.iter().map(|node| node.progress).sum::<f64>() / run.len() as f64,
            tone: ["bad", "slow", "busy", "good"].into_iter().find(has).unwrap_or("calm"),
            blocks: (0..BlockMap::CELLS).map(|cell| fill(cell) as u8).collect(),
        });
    }
    let mut counts = BTreeMap::new();
    for (node, &leecher) in view.nodes.iter().zip(&group_of) {
        let sources = node
            .sources
            .iter()
            .map(|source| if let Source::Node(position) = source { Some(group_of[*position]) } else { None });
        sources
            .filter(|&source| source != Some(leecher))
            .for_each(|source| *counts.entry((source, leecher)).or_insert(0) += 1);
    }
    (groups, counts.into_iter().map(|((source, leecher), count)| Link { source, leecher, count }).collect())
}

/// `gpu001–064`.
fn span(first: &str, last: &str) -> String {
    let stem = parts::natural(first).0;
    format!("{first}–{}", last.strip_prefix(stem).filter(|_| parts::natural(last).0 == stem).unwrap_or(last))
}
