//! The rows and the discs of the pictures. Each is one node, or in a large broadcast a zone, or a run of zones or names.

use std::collections::BTreeMap;

use serde::Serialize;
use strew_protocol::{
    gauges::BlockMap,
    name::{self, Name},
};
use strew_tracker::views::{BroadcastView, Source};

use super::{model::Node, pictures::LABEL_CHARS_MAX};
use crate::tabs::parts;

const GROUPS_MAX: usize = 32;
const GROUPS_USUAL: usize = 20;

#[derive(Serialize)]
pub struct Group {
    pub name: String,
    /// What finds its nodes in the table.
    #[serde(skip)]
    pub filter: String,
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
    let count = nodes.len();
    let mut groups = Vec::new();
    let mut group_of = vec![0; count];
    let mut rest = nodes;
    for (name, filter, len) in divide(rest) {
        let run = rest.split_off_mut(..len).expect("the groups' lengths add up to the nodes");
        for node in run.iter_mut() {
            (group_of[node.position], node.group) = (groups.len(), name.clone());
        }
        let fill = |cell: usize| {
            run.iter().map(|node| usize::from(view.nodes[node.position].map.cells()[cell])).sum::<usize>()
                / run.len()
        };
        let has = |tone: &&str| run.iter().any(|node| parts::tone(&node.status) == *tone);
        groups.push(Group {
            name,
            filter,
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

/// The name, the filter and the length of each run of nodes.
fn divide(nodes: &[Node]) -> Vec<(String, String, usize)> {
    if nodes.len() <= GROUPS_MAX {
        return nodes.iter().map(|node| (node.name.clone(), format!("name={}", node.name), 1)).collect();
    }
    let zones = Vec::from_iter(nodes.chunk_by(|a, b| a.place == b.place));
    let parts: Vec<(&str, usize)> = match zones.len() {
        1 => nodes.iter().map(|node| (node.name.as_str(), 1)).collect(),
        _ => zones.iter().map(|zone| (zone[0].place.as_deref().unwrap_or("(none)"), zone.len())).collect(),
    };
    let parts_in_each = if parts.len() > GROUPS_MAX { parts.len().div_ceil(GROUPS_USUAL) } else { 1 };
    let group = |parts: &[(&str, usize)]| {
        let name = name_of(&Vec::from_iter(parts.iter().map(|&(name, _)| name)));
        let filter = format!("group={name}");
        (name, filter, parts.iter().map(|&(_, len)| len).sum())
    };
    parts.chunks(parts_in_each).map(group).collect()
}

/// `gpu[01-04]`, or where that would not fit a picture, the first name and how many follow, as in `gpu01+3`.
fn name_of(names: &[&str]) -> String {
    let parsed = names.iter().map(|name| name.parse()).collect::<Result<Vec<Name>, _>>();
    match (names, parsed.map(|names| name::fold(&names))) {
        ([only], _) => only.to_string(),
        (_, Ok(folded)) if folded.chars().count() <= LABEL_CHARS_MAX => folded,
        _ => format!("{}+{}", names[0], names.len() - 1),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_claims_no_node_that_is_not_in_the_group() {
        assert_eq!(super::name_of(&["gpu15", "gpu16", "gpu17"]), "gpu[15-17]");
        assert_eq!(super::name_of(&["gpu15", "gpu18"]), "gpu[15,18]");
        assert_eq!(super::name_of(&["gpu15", "gpu18", "gpu21", "gpu24"]), "gpu15+3");
    }
}
