use std::collections::BTreeSet;

use super::*;

const ORIGIN: NodeId = NodeId(b'O' as u64);

fn graph(strategy: Strategy, max_degree: u32, seed: u64) -> Graph {
    let mut graph = Graph::new(&Plan { max_degree, ..Plan::new(strategy, None) }, seed);
    graph.add_origin(ORIGIN, zone(0));
    graph
}

fn zone(number: u64) -> Zone {
    Zone::Labelled(format!("z{number}").parse().unwrap())
}

/// `+A` joins, `=A` finishes, `-A` dies, `!BA` is B's complaint of A. Returns `leecher<sources`.
fn play(strategy: Strategy, max_degree: u32, script: &str) -> String {
    let mut graph = graph(strategy, max_degree, 0);
    for step in script.split(' ').map(str::as_bytes) {
        let node = NodeId(step[1].into());
        match step[0] {
            b'-' => graph.remove(node),
            b'!' => graph.complain(node, Complaint::Broken(NodeId(step[2].into())), 0.0),
            sign => graph.add(node, zone(0), sign == b'='),
        }
        graph.settle(0.0);
    }
    let sources =
        |node: u8| graph.sources(NodeId(node.into())).iter().map(|s| s.0.0 as u8 as char).collect::<String>();
    let links = (b'A'..b'O').filter(|&node| !sources(node).is_empty());
    links.map(|node| format!("{}<{}", node as char, sources(node))).collect::<Vec<_>>().join(" ")
}

#[test]
fn tree_takes_the_fullest_free_source_and_then_the_earliest() {
    assert_eq!(play(Strategy::Tree, 2, "+A +B +C +D +E +F +G"), "A<O B<O C<A D<A E<B F<B G<C");
    assert_eq!(play(Strategy::Tree, 2, "+A =A +B"), "B<A");
    assert_eq!(play(Strategy::Tree, 2, "+A +B =A +C"), "B<O C<O");
}

#[test]
fn a_chain_closes_its_gap_and_moves_a_bad_source_to_its_end() {
    assert_eq!(play(Strategy::Chain, 1, "+A +B +C -B"), "A<O C<A");
    assert_eq!(play(Strategy::Chain, 1, "+A +B +C !BA"), "A<C B<O C<B");
}

#[test]
fn a_complainer_goes_neither_back_nor_under_its_descendant() {
    assert_eq!(play(Strategy::Tree, 2, "+A +B +C +D +E +F +G !CA"), "A<O B<O C<D D<A E<B F<B G<C");
}

#[test]
fn central_makes_a_leecher_wait_for_a_slot() {
    assert_eq!(play(Strategy::Central, 2, "+A +B +C"), "A<O B<O");
    assert_eq!(play(Strategy::Central, 2, "+A +B +C =A"), "B<O C<O");
    assert_eq!(play(Strategy::Central, 2, "+A +B =A -O"), "B<A");
}

#[test]
fn a_starved_leecher_goes_back_to_its_only_source_after_a_pause() {
    let (fed, starved) = (NodeId(1), NodeId(2));
    let mut graph = graph(Strategy::Central, 1, 0);
    graph.add(fed, zone(0), false);
    graph.add(starved, zone(0), false);
    graph.settle(0.0);
    graph.complain(starved, Complaint::Starved, 0.0);
    graph.complain(starved, Complaint::Corrupt(fed), 0.0);
    graph.complain(starved, Complaint::Starved, CORRUPT_PAUSE / 2.0);
    assert_eq!(graph.sources(starved), []);
    graph.complain(starved, Complaint::Starved, CORRUPT_PAUSE);
    assert_eq!(graph.sources(starved), [(fed, Share::ALL)]);
}

#[test]
fn starved_leechers_do_not_keep_every_slot() {
    let mut graph = graph(Strategy::Central, 1, 0);
    let nodes = [1, 2].map(NodeId);
    for node in nodes {
        graph.add(node, zone(0), false);
    }
    for node in nodes {
        graph.complain(node, Complaint::Starved, 0.0);
    }
    assert_eq!(graph.leechers(nodes[1]), [(nodes[0], Share::ALL)]);
    graph.complain(nodes[0], Complaint::Starved, 3.0);
    assert_eq!(graph.leechers(nodes[1]), []);
}

#[test]
fn a_ring_joins_every_leecher_to_every_other_and_closes_again_after_a_death() {
    let mut graph = crowd(Strategy::Swarm, 20, 3);
    graph.form_ring();
    assert!(!graph.is_closed_ring());
    graph.settle(0.0);
    graph.remove(NodeId(1000));
    assert!(!graph.is_closed_ring());
    assert!(!graph.settle(0.0).waiting && graph.is_closed_ring());
    let leechers: BTreeSet<_> = (1001..1020).map(NodeId).collect();
    for &node in &leechers {
        assert_eq!(graph.leechers(node).len(), 1);
        assert_eq!(reached(&graph, &[node].into(), 0), leechers);
    }
}

/// The nodes that `block` can reach from `holders`, going by the public lists alone.
fn reached(graph: &Graph, holders: &BTreeSet<NodeId>, block: u32) -> BTreeSet<NodeId> {
    let (mut seen, mut work) = (holders.clone(), Vec::from_iter(holders.iter().copied()));
    while let Some(node) = work.pop() {
        let next = graph.leechers(node).into_iter().filter(|(_, share)| share.contains(block));
        work.extend(next.map(|(node, _)| node).filter(|&node| seen.insert(node)));
    }
    seen
}

#[test]
fn every_leecher_has_a_path_and_no_source_exceeds_the_max_degree() {
    let plans = [
        (Strategy::Swarm, 12),
        (Strategy::Swarm, 6),
        (Strategy::Swarm, 3),
        (Strategy::Swarm, 1),
        (Strategy::Tree, 3),
        (Strategy::Chain, 1),
        (Strategy::Stripes, 4),
        (Strategy::Stripes, 2),
        (Strategy::Central, u32::MAX),
    ];
    for (seed, (strategy, max_degree)) in (0..270).zip(plans.into_iter().cycle()) {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let (nodes, zones) = (rng.random_range(1..40), rng.random_range(1..6));
        let mut graph = graph(strategy, max_degree, seed);
        let (mut holders, mut leechers) = (BTreeSet::from([ORIGIN]), BTreeSet::new());
        let mut now = 0.0;
        for _ in 0..20 {
            for _ in 0..rng.random_range(1..12) {
                let node = NodeId(1000 + rng.random_range(0..nodes));
                match (rng.random_range(0..10), graph.sources(node).choose(&mut rng)) {
                    (0, _) => {
                        graph.remove(node);
                        leechers.remove(&node);
                        holders.remove(&node);
                    }
                    (1, Some(_)) => {
                        graph.add(node, zone(node.0 % zones), true);
                        leechers.remove(&node);
                        holders.insert(node);
                    }
                    (2..5, Some(&(source, _))) => graph.complain(node, Complaint::Broken(source), now),
                    _ if !holders.contains(&node) => {
                        graph.add(node, zone(node.0 % zones), false);
                        leechers.insert(node);
                    }
                    _ => {}
                }
            }
            for _ in 0..10 {
                let waiting = graph.settle(now).waiting;
                now += 1.0;
                for &node in holders.union(&leechers) {
                    assert!(graph.leechers(node).len() <= max_degree as usize, "seed {seed}");
                }
                if !waiting {
                    break;
                }
            }
            for block in 0..12 {
                assert!(reached(&graph, &holders, block).is_superset(&leechers), "seed {seed}");
            }
        }
    }
}

fn crowd(strategy: Strategy, nodes: u64, zones: u64) -> Graph {
    let mut graph = graph(strategy, Plan::new(strategy, None).max_degree, 1);
    (1000..1000 + nodes).for_each(|node| graph.add(NodeId(node), zone(node % zones), false));
    assert!(!graph.settle(0.0).waiting);
    graph
}

/// For each block of a round of stripes, the nodes through which it may enter the zone.
fn gateways(graph: &Graph, nodes: &[NodeId]) -> Vec<BTreeSet<NodeId>> {
    let takes = |node: NodeId, block: u32| {
        let mut inlets = graph.sources(node).into_iter().filter(|(source, _)| !nodes.contains(source));
        inlets.any(|(_, share)| share.contains(block))
    };
    (0..12).map(|block| nodes.iter().copied().filter(|&node| takes(node, block)).collect()).collect()
}

#[test]
fn each_block_enters_a_zone_through_one_node() {
    let graph = crowd(Strategy::Swarm, 120, 6);
    for zone in 1..6 {
        let nodes: Vec<_> = (1000..1120).filter(|node| node % 6 == zone).map(NodeId).collect();
        assert!(gateways(&graph, &nodes).iter().all(|gateways| gateways.len() == 1), "zone {zone}");
    }
}

#[test]
fn a_small_zone_keeps_slots_for_its_own_nodes() {
    let mut graph = crowd(Strategy::Swarm, 60, 3);
    let pair = [2000, 2001].map(NodeId);
    for node in pair {
        graph.add(node, zone(7), false);
    }
    graph.remove(ORIGIN);
    graph.add_origin(ORIGIN, Zone::Outside);
    graph.start_over(&Plan::new(Strategy::Swarm, None));
    graph.settle(0.0);
    assert!(graph.sources(pair[0]).contains(&(pair[1], Share::ALL)));
    assert!(graph.sources(pair[1]).contains(&(pair[0], Share::ALL)));
}

#[test]
fn in_stripes_a_node_passes_on_one_stripe_and_the_origin_each_once() {
    let mut graph = crowd(Strategy::Stripes, 0, 1);
    for node in 1000..1064 {
        graph.add(NodeId(node), zone(0), false);
        graph.settle(0.0);
    }
    let masks = |node| graph.leechers(node).iter().map(|(_, share)| share.mask).collect::<Vec<_>>();
    assert_eq!(BTreeSet::from_iter(masks(ORIGIN)), [1, 2, 4, 8].into());
    for node in (1000..1064).map(NodeId) {
        assert!(masks(node).iter().fold(0, |all, mask| all | mask).count_ones() <= 1);
    }
}

#[test]
fn latecomers_to_a_swarm_each_get_an_earlier_peer() {
    let mut graph = crowd(Strategy::Swarm, 100, 1);
    (2000..2100).for_each(|node| graph.add(NodeId(node), zone(0), false));
    graph.settle(0.0);
    for sources in (2000..2100).map(|node| graph.sources(NodeId(node))) {
        assert!(sources.len() >= 8 && sources.iter().any(|(source, _)| source.0 < 2000));
    }
}

#[test]
fn the_last_of_a_trickle_gets_its_part_of_the_leechers_unless_it_is_behind() {
    for (held_by_last, leechers) in [(1000, 8), (500, 2)] {
        let (mut graph, last) = (crowd(Strategy::Swarm, 0, 1), NodeId(1015));
        for node in 1000..=last.0 {
            graph.add(NodeId(node), zone(0), false);
            graph.settle(0.0);
        }
        let mut picture = Picture::new(ORIGIN);
        for node in (1000..=last.0).map(NodeId) {
            picture.add(node, Default::default());
            picture.set_held_blocks(node, if node == last { held_by_last } else { 1000 });
        }
        assert!(picture.update(&BTreeSet::new(), |_| None));
        graph.review(&picture, &[]);
        assert!(!graph.settle(1.0).waiting);
        assert_eq!(graph.leechers(last).len(), leechers);
        assert!((1000..=last.0).all(|node| graph.sources(NodeId(node)).len() >= 8));
    }
}

#[test]
fn the_first_node_of_a_zone_does_not_keep_its_inlets() {
    let mut graph = crowd(Strategy::Swarm, 0, 1);
    let zone_of = |node: NodeId| if node == ORIGIN { 0 } else { 1 + node.0 % 2 };
    for node in (1000..1032).map(NodeId) {
        graph.add(node, zone(zone_of(node)), false);
        assert!(!graph.settle(0.0).waiting);
    }
    for zone in 1..=2 {
        let nodes: Vec<_> = (1000..1032).map(NodeId).filter(|&node| zone_of(node) == zone).collect();
        let mut gateways = gateways(&graph, &nodes);
        // The origin's leechers take all stripes.
        let fed: Vec<_> = graph.leechers(ORIGIN).into_iter().map(|(node, _)| node).collect();
        gateways.iter_mut().for_each(|nodes| nodes.retain(|node| !fed.contains(node)));
        let stripes_of = |node| gateways.iter().filter(|nodes| nodes.contains(node)).count();
        assert_eq!(nodes.iter().map(stripes_of).max(), Some(1), "zone {zone}");
    }
}
