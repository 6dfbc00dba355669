//! Sends whose input is read once, with peers that die or fail. All times here are simulated.

use strew_protocol::{Seconds, spec::Strategy};
use strew_simulator::{Failure, Fault, Incident, Scenario, faults};

const FOR_GOOD: Seconds = Seconds::INFINITY;

/// The input trickles in for this long, and the links are much faster.
fn pipe(peers: usize, strategy: Strategy, seconds: Seconds) -> Scenario {
    let size = 8 << 20;
    let mut scenario = Scenario::flat(peers, size, 10e6, strategy);
    scenario.plan.spooled = true;
    scenario.spool_blocks = Some(16);
    scenario.hosts[0].disk = size as f64 / seconds;
    scenario
}

fn add(scenario: &mut Scenario, fault: fn(usize) -> Fault, host: usize, at: Seconds, lasts: Seconds) {
    scenario.incidents.push(Incident { fault: fault(host), at, lasts });
    scenario.hosts[host].timed &= lasts.is_finite();
}

#[track_caller]
fn assert_delivered(scenario: &Scenario) {
    let result = strew_simulator::run(scenario, true, |_| {});
    assert!(result.is_ok(), "{result:?}, {:?}, {:?}", scenario.plan.strategy, scenario.incidents);
}

#[track_caller]
fn assert_lost_by(scenario: &Scenario, latest: Seconds) {
    let result = strew_simulator::run(scenario, true, |_| {});
    assert!(
        matches!(&result, Err(Failure::Refused { at, why }) if *at < latest && why.contains("are lost")),
        "{result:?}, {:?}",
        scenario.plan.strategy
    );
}

#[test]
fn either_of_two_targets_gets_a_pipe_whenever_the_other_fails() {
    for strategy in Strategy::ALL {
        for victim in [1, 2] {
            for at in [0.1, 0.4, 0.7] {
                let mut scenario = pipe(2, strategy, 0.1);
                add(&mut scenario, Fault::Fail, victim, at, FOR_GOOD);
                assert_delivered(&scenario);
            }
        }
    }
}

#[test]
fn a_pipe_outlives_the_loss_of_every_peer_in_turn() {
    for strategy in Strategy::ALL {
        for peers in [2, 4] {
            let mut scenario = pipe(peers, strategy, 150.0);
            for peer in 1..=peers {
                add(&mut scenario, Fault::Die, peer, 30.0 * peer as f64, 1.0);
            }
            assert_delivered(&scenario);
        }
    }
}

#[test]
fn a_pipe_whose_blocks_are_lost_fails_long_before_its_input_ends() {
    for strategy in Strategy::ALL {
        for peers in [1, 2, 12] {
            let mut scenario = pipe(peers, strategy, 200.0);
            for peer in 1..=peers {
                add(&mut scenario, Fault::Die, peer, 20.0, 1.0);
            }
            assert_lost_by(&scenario, 50.0);
        }
    }
}

#[test]
fn a_pipe_waits_for_an_only_holder_that_is_briefly_out_of_touch() {
    for strategy in Strategy::ALL {
        let mut scenario = pipe(2, strategy, 60.0);
        scenario.hosts[2].joins = 20.0;
        add(&mut scenario, Fault::Freeze, 1, 19.0, 22.0);
        assert_delivered(&scenario);
        scenario.incidents[0].lasts = FOR_GOOD;
        assert_lost_by(&scenario, 60.0);
    }
}

#[test]
fn the_origin_hears_of_second_holders_that_got_their_blocks_elsewhere() {
    for (seed, strategy) in [
        (353, Strategy::Chain),
        (1245, Strategy::Central),
        (3029, Strategy::Swarm),
        (6258, Strategy::Tree),
        (7798, Strategy::Stripes),
    ] {
        faults::run(seed, strategy).unwrap();
    }
}
