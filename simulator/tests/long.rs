//! Fast and long links. All times here are simulated.

use strew_protocol::spec::Strategy;
use strew_simulator::{Outcome, Scenario};

const MIB: u64 = 1 << 20;

/// 10 Gbit/s with 40 ms each way, which holds 100 MB.
fn long(peers: usize) -> Scenario {
    Scenario { latency: 0.04, ..Scenario::flat(peers, 10_000_000_000, 1.25e9, Strategy::Swarm) }
}

/// With the time over the ideal.
fn run(scenario: &Scenario) -> (Outcome, f64) {
    let outcome = strew_simulator::run(scenario, true, |_| {}).unwrap();
    let ratio = outcome.quantile(1.0) / scenario.ideal_seconds();
    (outcome, ratio)
}

#[test]
fn windows_and_the_spool_grow_to_fill_a_long_link_and_only_there() {
    let (outcome, ratio) = run(&long(6));
    assert!(ratio < 1.3, "{ratio}");
    assert!(outcome.peer_memory_bytes <= 384 * MIB && outcome.spool_bytes <= 480 * MIB, "{outcome:?}");

    let (outcome, _) = run(&Scenario { latency: Scenario::LATENCY, ..long(1) });
    assert!(outcome.peer_memory_bytes <= 65 * MIB && outcome.spool_bytes == 48 * MIB, "{outcome:?}");
}

#[test]
fn a_small_budget_holds_and_costs_time() {
    let (outcome, ratio) = run(&Scenario { max_memory: 64 * MIB, ..long(1) });
    assert!(outcome.peer_memory_bytes <= 48 * MIB, "{outcome:?}");
    assert!(ratio > 1.4, "{ratio}");
}

#[test]
fn racks_may_be_far_apart_and_their_hosts_close() {
    let mut far = Scenario { latency: Scenario::LATENCY, rack_latency: Some(0.04), ..long(5) };
    for host in &mut far.hosts[3..] {
        host.rack = 1;
    }
    let (outcome, ratio) = run(&far);
    assert!(ratio < 1.3 && outcome.peer_memory_bytes > 100 * MIB, "{ratio} {outcome:?}");
    let (near, _) = run(&Scenario { rack_latency: None, ..far });
    assert!(near.quantile(1.0) + 0.16 < outcome.quantile(1.0), "{near:?} {outcome:?}");
}
