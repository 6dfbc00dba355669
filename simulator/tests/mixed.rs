//! Clusters with several troubles at once, racks without labels, and the verdict on what limited a send. All times
//! here are simulated.

use strew_protocol::{control::Limit, spec::Strategy};
use strew_simulator::{
    Bottleneck, Outcome, Scenario,
    clusters::{self, Summary},
    run_in_a_row,
};

const RATE: f64 = 5e6;

fn flat(peers: usize) -> Scenario {
    Scenario::flat(peers, 16 << 20, RATE, Strategy::Swarm)
}

/// The hosts are dealt out in turn, and each rack's uplink is as fast as one host.
fn racks(peers: usize, count: usize) -> Scenario {
    let mut scenario = Scenario { rack_rates: vec![RATE; count], ..flat(peers) };
    for (index, host) in scenario.hosts.iter_mut().enumerate() {
        host.rack = (index % count) as u32;
    }
    scenario
}

fn unlabelled(mut scenario: Scenario) -> Scenario {
    scenario.hosts.iter_mut().for_each(|host| host.labelled = false);
    scenario
}

fn with_stragglers(mut scenario: Scenario, hosts: &[usize]) -> Scenario {
    for &host in hosts {
        let host = &mut scenario.hosts[host];
        host.up = RATE / 8.0;
        host.down = RATE / 8.0;
        host.timed = false;
    }
    scenario
}

fn run(scenario: &Scenario) -> Outcome {
    strew_simulator::run(scenario, true, |_| {}).unwrap()
}

#[track_caller]
fn assert_within(scenario: &Scenario, outcome: &Outcome, most: f64) {
    let ratio = outcome.quantile(1.0) / scenario.ideal_seconds();
    assert!((1.0..=most).contains(&ratio), "{ratio} times the bound");
}

#[test]
fn small_random_clusters_stay_near_their_bound() {
    let seeds = (5000..).filter(|&seed| clusters::scenario(seed).hosts.len() <= 12).take(15);
    let summary = Summary::new(seeds.map(|seed| clusters::run(seed).unwrap()).collect());
    let ratios = [0.0, 0.5, 1.0].map(|share| summary.ratio(share));
    assert!(ratios[0] >= 1.0 && ratios[1] <= 1.1 && ratios[2] <= 1.5, "{ratios:?}");
}

#[test]
fn stragglers_in_racks_slow_nobody_else_and_get_their_own_links_worth() {
    let scenario = with_stragglers(racks(14, 3), &[3, 10]);
    let outcome = run(&scenario);
    assert_within(&scenario, &outcome, 1.15);
    for host in [3, 10] {
        let rate = outcome.held_bytes[host] as f64 / outcome.quantile(1.0);
        assert!(rate > 0.85 * scenario.hosts[host].down, "{rate}");
    }
}

#[test]
fn a_slow_node_does_not_pace_its_zone_when_the_sender_has_none() {
    for slow in 1..=3 {
        let mut scenario = with_stragglers(flat(3), &[slow]);
        scenario.hosts[0].labelled = false;
        assert_within(&scenario, &run(&scenario), 1.1);
    }
}

#[test]
fn nobody_waits_for_a_node_with_almost_no_uplink() {
    let mut scenario = flat(5);
    scenario.hosts[2].up = RATE / 100.0;
    assert_within(&scenario, &run(&scenario), 1.1);
}

#[test]
fn racks_without_labels_are_found_and_remembered() {
    let scenario = unlabelled(racks(12, 3));
    let outcomes = run_in_a_row([&scenario; 2], |_| {}).unwrap();
    assert_within(&scenario, &outcomes[0], 1.5);
    assert_within(&scenario, &outcomes[1], 1.2);
    assert_eq!(outcomes[1].racks, [[1, 4, 7, 10], [2, 5, 8, 11], [3, 6, 9, 12]]);
}

#[test]
fn a_sender_that_has_been_found_twice_is_as_fast_as_with_labels() {
    let labelled = racks(12, 3);
    let outcomes = run_in_a_row([&unlabelled(labelled.clone()); 3], |_| {}).unwrap();
    let ratio = outcomes[2].quantile(1.0) / run(&labelled).quantile(1.0);
    assert!(ratio < 1.02, "{ratio}");
}

#[test]
fn racks_are_found_anew_when_hosts_move_and_forgotten_when_their_uplinks_grow() {
    let before = unlabelled(racks(8, 2));
    let mut moved = before.clone();
    moved.hosts[1].rack = 0;
    moved.hosts[2].rack = 1;
    let grown = Scenario { rack_rates: Vec::new(), ..moved.clone() };
    let sends = [&before].into_iter().chain([&moved; 5]).chain([&grown; 5]);
    let outcomes = run_in_a_row(sends, |_| {}).unwrap();
    assert_eq!(outcomes[0].racks, [[1, 3, 5, 7], [2, 4, 6, 8]]);
    assert_eq!(outcomes[5].racks, [[1, 4, 6, 8], [2, 3, 5, 7]]);
    assert_eq!(outcomes[10].racks, [[0; 0]; 0]);
}

#[test]
fn labels_win_over_what_is_measured() {
    let mut scenario = unlabelled(racks(12, 3));
    scenario.hosts.iter_mut().filter(|host| host.rack == 1).for_each(|host| host.labelled = true);
    assert_eq!(run(&scenario).racks, [[2, 5, 8, 11], [3, 6, 9, 12]]);
}

#[test]
fn no_racks_are_invented_on_a_flat_network() {
    let mut weak = unlabelled(flat(10));
    weak.hosts.iter_mut().skip(1).step_by(2).for_each(|host| host.up /= 4.0);
    let mut slow_origin = unlabelled(flat(10));
    slow_origin.hosts[0].up /= 5.0;
    for scenario in [with_stragglers(weak.clone(), &[2, 3]), weak, slow_origin] {
        assert_eq!(run(&scenario).racks, [[0; 0]; 0]);
    }
}

/// The tracker's verdict on each timed host must be the scenario's tightest bound.
#[track_caller]
fn assert_verdict(scenario: &Scenario, hosts: &[usize]) {
    let (bottleneck, _) = scenario.bounds().into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
    let expected = match bottleneck {
        Bottleneck::OriginUplink | Bottleneck::OriginDisk => Limit::Origin,
        Bottleneck::Downlink(host) if scenario.hosts[host].joins > 0.0 => Limit::LateStart,
        Bottleneck::Downlink(_) if hosts.len() == 1 => Limit::Downlink,
        Bottleneck::Disk(_) => Limit::Disk,
        Bottleneck::RackUplink(_) => Limit::ZoneLinks,
        Bottleneck::Downlink(_) | Bottleneck::AllUplinks | Bottleneck::UplinksInRack(_) => Limit::NodeLinks,
    };
    let limits = run(scenario).limits;
    for host in hosts {
        assert_eq!(limits.get(host), Some(&expected), "host {host}, {bottleneck:?}");
    }
}

#[test]
fn the_verdict_on_one_slow_node_names_its_own_trouble() {
    let with = |change: fn(&mut strew_simulator::Host)| {
        let mut scenario = flat(4);
        change(&mut scenario.hosts[2]);
        scenario
    };
    assert_verdict(&with(|host| host.down /= 4.0), &[2]);
    assert_verdict(&with(|host| host.disk = RATE / 4.0), &[2]);
    assert_verdict(&with(|host| host.joins = 2.0), &[2]);
}

#[test]
fn the_verdict_blames_the_origin_only_if_it_is_the_limit() {
    let all = [1, 2, 3, 4, 5, 6];
    let with_origin = |rate: f64| {
        let mut scenario = flat(6);
        scenario.hosts[0].up = rate;
        scenario
    };
    assert_verdict(&with_origin(RATE / 3.0), &all);
    assert_verdict(&with_origin(RATE * 3.0), &all);
    let mut weak = flat(6);
    weak.hosts[1..].iter_mut().for_each(|host| host.up /= 3.0);
    assert_verdict(&weak, &all);
    assert_verdict(&Scenario { rack_rates: vec![RATE, RATE / 3.0], ..racks(6, 2) }, &[1, 3, 5]);
}

#[test]
fn with_one_receiver_the_verdict_blames_neither_end() {
    let mut scenario = flat(1);
    scenario.hosts[1].down /= 4.0;
    assert_eq!(run(&scenario).limits[&1], Limit::FirstHop);
}
