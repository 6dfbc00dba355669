//! Seeded fault runs. Faults come first; then every host that has recovered must finish, unless the
//! blocks of a spooled send are lost.

use std::collections::BTreeSet;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use strew_protocol::{Seconds, spec::Strategy};

use crate::{Failure, Fault, Incident, Scenario, world::ORIGIN};

/// Runs one seed under the checker. An error says how to repeat it.
pub fn run(seed: u64, strategy: Strategy) -> Result<(), String> {
    let name = strategy.name();
    let repeat = format!("repeat it with `strew sim --faults 1 --seed {seed} --strategy {name}`");
    let scenario = scenario(seed, strategy);
    match crate::run(&scenario, true, |_| {}) {
        Ok(_) => Ok(()),
        // The checker has seen that some block is held by nobody.
        Err(Failure::Refused { .. }) if may_lose_blocks(&scenario) => Ok(()),
        Err(why) => Err(format!("seed {seed}, {name}, {why}; {repeat}")),
    }
}

/// A send with two targets from the start outlives whatever happens to any one of them.
fn may_lose_blocks(scenario: &Scenario) -> bool {
    let victim = |incident: &Incident| match incident.fault {
        Fault::Die(host) | Fault::Fail(host) | Fault::Freeze(host) if host != ORIGIN => Some(host),
        _ => None,
    };
    let victims: BTreeSet<_> = scenario.incidents.iter().filter_map(victim).collect();
    let targets = scenario.hosts[1..].iter().filter(|host| host.joins == 0.0).count();
    victims.len() >= targets.min(2)
}

pub fn scenario(seed: u64, strategy: Strategy) -> Scenario {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let (peers, size) = (rng.random_range(1..=24), rng.random_range(0..=100 << 14));
    // Sends of 1 to 16 s end both before and after the product's timeouts.
    let rate = size.max(1 << 18) as f64 / f64::from(1 << rng.random_range(0..=4));
    let mut scenario = Scenario { seed, ..Scenario::flat(peers, size, rate, strategy) };
    let span = scenario.ideal_seconds().max(1.0);
    scenario.latency = 10_f64.powf(rng.random_range(-4.0..-1.5));
    scenario.spool_blocks = Some(rng.random_range(4..40));
    scenario.plan.spooled = rng.random_ratio(1, 4);
    if strategy != Strategy::Chain && rng.random_ratio(1, 2) {
        scenario.plan.max_degree = rng.random_range(1..=6);
    }
    let racks = rng.random_range(1..=4);
    scenario.rack_rates = vec![rate * rng.random_range(0.5..3.0); racks as usize];
    for (index, host) in scenario.hosts.iter_mut().enumerate() {
        let mut vary = |usual: f64, odd: f64| {
            if rng.random_ratio(1, 6) { odd * rng.random_range(0.2..2.0) } else { usual }
        };
        (host.up, host.down, host.disk) = (vary(rate, rate), vary(rate, rate), vary(f64::INFINITY, rate));
        host.joins = if index > 1 { vary(0.0, span) } else { 0.0 };
        host.rack = rng.random_range(0..racks);
    }
    for _ in 0..rng.random_range(0..=8) {
        let (at, lasts) = (rng.random_range(0.0..1.5 * span), 10_f64.powf(rng.random_range(-1.0..1.3)));
        let (anyone, peer) = (rng.random_range(0..=peers), rng.random_range(1..=peers));
        let fault = match rng.random_range(0..9) {
            0 | 1 => Fault::Slow(anyone, rate / rng.random_range(3.0..100.0)),
            2 | 3 => Fault::Freeze(peer),
            // The peers of a spooled send have their turn below.
            4 | 5 if !scenario.plan.spooled => Fault::Die(peer),
            6 => Fault::TrackerOutage,
            // A send does not outlive its origin's lease, so that freezes once at most.
            7 if scenario.incidents.is_empty() => Fault::Freeze(0),
            _ => Fault::Corrupt(peer),
        };
        scenario.incidents.push(Incident { fault, at, lasts });
    }
    if scenario.plan.spooled {
        add_casualties(&mut scenario, span, &mut rng);
    }
    scenario
}

/// Up to three peers die or fail, some of them for good.
fn add_casualties(scenario: &mut Scenario, span: Seconds, rng: &mut ChaCha8Rng) {
    for _ in 0..rng.random_range(0..=3) {
        let peer = rng.random_range(1..scenario.hosts.len());
        let fault = if rng.random() { Fault::Die(peer) } else { Fault::Fail(peer) };
        let at = rng.random_range(0.0..1.5 * span);
        let is_for_good = rng.random_ratio(1, 3);
        let lasts = if is_for_good { Seconds::INFINITY } else { 10_f64.powf(rng.random_range(-1.0..1.5)) };
        scenario.hosts[peer].timed &= !is_for_good;
        scenario.incidents.push(Incident { fault, at, lasts });
    }
}
