//! Fault runs, and runs whose answers are known. All times here are simulated.

use strew_protocol::spec::Strategy;
use strew_simulator::{Fault, Incident, Outcome, Scenario, faults};

const RATE: f64 = 10e6;

fn flat(peers: usize, strategy: Strategy) -> Scenario {
    Scenario::flat(peers, 16 << 20, RATE, strategy)
}

fn run(scenario: &Scenario) -> Outcome {
    strew_simulator::run(scenario, true, |_| {}).unwrap()
}

#[track_caller]
fn assert_copies(scenario: &Scenario, least: f64, most: f64) {
    let copies = run(scenario).quantile(1.0) / scenario.ideal_seconds();
    assert!((least..=most).contains(&copies), "{copies} times the ideal time");
}

#[test]
fn every_strategy_finishes_once_its_faults_have_healed() {
    let runs =
        Strategy::ALL.into_iter().flat_map(|strategy| (0..300).map(move |seed| faults::run(seed, strategy)));
    assert_eq!(runs.filter_map(Result::err).collect::<Vec<_>>(), Vec::<String>::new());
}

#[test]
fn a_node_whose_every_block_takes_over_ten_seconds_still_finishes() {
    for seed in [1_002_932, 1_004_932, 1_011_720, 1_025_737] {
        faults::run(seed, Strategy::Stripes).unwrap();
    }
}

#[test]
fn starved_leechers_neither_shun_their_only_source_nor_hold_every_slot_for_good() {
    for seed in [1_001_519, 1_003_423, 1_017_875, 1_021_603] {
        // These seeds show it when no peer loses its blocks.
        let mut scenario = faults::scenario(seed, Strategy::Central);
        scenario.incidents.retain(|incident| !matches!(incident.fault, Fault::Die(_) | Fault::Fail(_)));
        run(&scenario);
    }
}

#[test]
fn central_takes_a_copy_for_each_node() {
    for peers in [1, 5, 20] {
        assert_copies(&flat(peers, Strategy::Central), peers as f64, peers as f64 * 1.02);
    }
}

#[test]
fn a_tree_takes_about_its_max_degree() {
    for degree in [1, 2, 4] {
        let mut scenario = flat(20, Strategy::Tree);
        scenario.plan.max_degree = degree;
        assert_copies(&scenario, degree.into(), f64::from(degree) * 1.05);
    }
}

#[test]
fn swarm_and_stripes_take_about_one_copy_and_the_origin_sends_about_one() {
    for strategy in [Strategy::Swarm, Strategy::Stripes] {
        assert_copies(&flat(32, strategy), 1.0, 1.08);
        assert!(run(&flat(32, strategy)).origin_copies < 1.08);
    }
}

#[test]
fn a_slow_host_paces_a_chain_and_not_a_swarm() {
    for (strategy, least, most) in [(Strategy::Chain, 9.0, 11.0), (Strategy::Swarm, 1.0, 1.1)] {
        let mut scenario = flat(16, strategy);
        let slow = &mut scenario.hosts[1];
        (slow.up, slow.down, slow.timed) = (RATE / 10.0, RATE / 10.0, false);
        assert_copies(&scenario, least, most);
    }
}

#[test]
fn hosts_that_never_recover_hold_up_nobody_for_good() {
    for (strategy, fault) in
        Strategy::ALL.into_iter().flat_map(|s| [Fault::Die, Fault::Freeze, Fault::Corrupt].map(|f| (s, f)))
    {
        let mut scenario = flat(8, strategy);
        scenario.incidents.push(Incident { fault: fault(1), at: 0.5, lasts: f64::INFINITY });
        scenario.hosts[1].timed = false;
        assert_eq!(run(&scenario).finishes.len(), 7, "{strategy:?}, {:?}", fault(1));
    }
}

#[test]
fn a_run_that_cannot_finish_says_so() {
    let mut scenario = flat(4, Strategy::Swarm);
    scenario.incidents.push(Incident { fault: Fault::Die(0), at: 0.5, lasts: f64::INFINITY });
    assert!(
        strew_simulator::run(&scenario, false, |_| {})
            .unwrap_err()
            .to_string()
            .contains("4 hosts cannot finish")
    );
}

#[test]
fn racks_and_latecomers_cost_a_swarm_little() {
    let mut racks = Scenario { rack_rates: vec![RATE; 4], ..flat(23, Strategy::Swarm) };
    (0..).zip(&mut racks.hosts).for_each(|(index, host)| host.rack = index % 4);
    assert_copies(&racks, 1.0, 1.1);
    let mut late = flat(16, Strategy::Swarm);
    let half = late.ideal_seconds() / 2.0;
    late.hosts[9..].iter_mut().for_each(|host| host.joins = half);
    assert_copies(&late, 1.0, 1.1);
}

#[test]
fn the_seed_decides_everything() {
    let with_seed = |seed| run(&Scenario { seed, ..faults::scenario(7, Strategy::Swarm) });
    assert_eq!(with_seed(1), with_seed(1));
    assert_ne!(with_seed(1), with_seed(2));
}

#[test]
fn nobody_lags_for_having_drawn_weak_sources() {
    for seed in 0..4 {
        let mut scenario = Scenario { seed, ..Scenario::flat(20, 32 << 20, RATE / 4.0, Strategy::Swarm) };
        scenario.hosts.iter_mut().skip(1).step_by(2).for_each(|host| host.up /= 5.0);
        assert_copies(&scenario, 1.0, 1.12);
    }
}
