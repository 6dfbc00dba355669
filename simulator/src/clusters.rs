//! Seeded clusters that have several troubles at once, and how close a send comes to their bound.

use std::{fmt::Write, ops::RangeInclusive};

use rand::{
    RngExt, SeedableRng,
    seq::{IndexedRandom, SliceRandom},
};
use rand_chacha::ChaCha8Rng;
use strew_protocol::{Seconds, spec::Strategy};

use crate::{
    Failure, Fault, Incident, Outcome, Scenario,
    world::{ORIGIN, quantile},
};

/// How one cluster's send went.
pub struct Trial {
    pub seed: u64,
    /// The last healthy host's time, over the bound.
    pub ratio: f64,
    /// The least part of its own speed that any slow host got meanwhile.
    pub slow_host_share: Option<f64>,
}

/// The trials of many clusters, the best first.
pub struct Summary {
    pub trials: Vec<Trial>,
}

impl Summary {
    pub fn new(mut trials: Vec<Trial>) -> Self {
        trials.sort_by(|a, b| a.ratio.total_cmp(&b.ratio));
        Self { trials }
    }

    /// The ratio that this share of the clusters stays within.
    pub fn ratio(&self, share: f64) -> f64 {
        quantile(&Vec::from_iter(self.trials.iter().map(|trial| trial.ratio)), share).unwrap_or(0.0)
    }

    /// Of the clusters that have slow hosts.
    pub fn slow_host_share(&self, share: f64) -> Option<f64> {
        let mut shares = Vec::from_iter(self.trials.iter().filter_map(|trial| trial.slow_host_share));
        shares.sort_by(f64::total_cmp);
        quantile(&shares, share)
    }
}

pub fn run(seed: u64) -> Result<Trial, Failure> {
    let scenario = scenario(seed);
    let outcome = crate::run(&scenario, false, |_| {})?;
    let ratio = outcome.quantile(1.0) / scenario.ideal_seconds();
    Ok(Trial { seed, ratio, slow_host_share: slow_host_share(&scenario, &outcome) })
}

fn slow_host_share(scenario: &Scenario, outcome: &Outcome) -> Option<f64> {
    let dies = |host| scenario.incidents.iter().any(|incident| incident.fault == Fault::Die(host));
    let share = |index: usize| {
        let host = scenario.hosts[index];
        let possible = host.down.min(host.disk) * (outcome.quantile(1.0) - host.joins);
        outcome.held_bytes[index] as f64 / possible.min(scenario.size as f64)
    };
    let slow = (1..scenario.hosts.len()).filter(|&host| !scenario.hosts[host].timed && !dies(host));
    slow.map(share).reduce(f64::min)
}

/// Slow hosts and those that die are not timed. Hosts with weak uplinks and latecomers are.
pub fn scenario(seed: u64) -> Scenario {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let peers = log_uniform(&mut rng, 4.0..=200.0).round() as usize;
    let size = log_uniform(&mut rng, 64e6..=2e9);
    let copy_seconds = log_uniform(&mut rng, 2.0..=60.0);
    let rate = size / copy_seconds;
    let mut scenario = Scenario { seed, ..Scenario::flat(peers, size as u64, rate, Strategy::Swarm) };
    add_racks(&mut scenario, rate, &mut rng);

    // No host gets more than one of these troubles.
    let mut untroubled: Vec<usize> = (1..=peers).collect();
    untroubled.shuffle(&mut rng);
    let mut afflict = |rng: &mut ChaCha8Rng, chance: f64, share_max: f64| {
        let most = (share_max * peers as f64).max(1.0) as usize;
        let count = if rng.random_bool(chance) { rng.random_range(1..=most) } else { 0 };
        // One host always stays as it is.
        untroubled.split_off(untroubled.len().saturating_sub(count).max(1))
    };
    for host in afflict(&mut rng, 0.7, 0.2) {
        let host = &mut scenario.hosts[host];
        host.up = rate / rng.random_range(5.0..=20.0);
        host.down = host.up;
        host.timed = false;
    }
    for host in afflict(&mut rng, 0.5, 0.25) {
        scenario.hosts[host].up = rate / rng.random_range(2.0..=8.0);
    }
    for host in afflict(&mut rng, 0.3, 0.1) {
        scenario.hosts[host].up = rate / log_uniform(&mut rng, 30.0..=300.0);
    }
    for host in afflict(&mut rng, 0.25, 0.05) {
        scenario.hosts[host].disk = rate / rng.random_range(2.0..=10.0);
        scenario.hosts[host].timed = false;
    }
    for host in afflict(&mut rng, 0.25, 0.1) {
        let at = rng.random_range(0.0..copy_seconds);
        scenario.incidents.push(Incident { fault: Fault::Die(host), at, lasts: Seconds::INFINITY });
        scenario.hosts[host].timed = false;
    }
    if rng.random_bool(0.25) {
        add_latecomers(&mut scenario, copy_seconds, &mut rng);
    }
    scenario
}

fn add_racks(scenario: &mut Scenario, rate: f64, rng: &mut ChaCha8Rng) {
    let racks = rng.random_range(1..=8.min(scenario.hosts.len() as u32 - 1));
    let sizes: Vec<_> = (0..racks).map(|rack| (rack, log_uniform(rng, 1.0..=6.0))).collect();
    for host in &mut scenario.hosts {
        host.rack = sizes.choose_weighted(rng, |&(_, size)| size).expect("there is a rack").0;
    }
    scenario.rack_rates = (0..=racks).map(|_| rate * f64::from(rng.random_range(1..=4))).collect();
    // Half of the senders name no zone. Most of those stand outside the racks.
    let origin = &mut scenario.hosts[ORIGIN];
    origin.labelled = rng.random();
    if !origin.labelled && rng.random_bool(0.7) {
        origin.rack = racks;
    }
}

/// Some hosts, or all but the first, arrive one by one within up to half of a copy's time.
fn add_latecomers(scenario: &mut Scenario, copy_seconds: Seconds, rng: &mut ChaCha8Rng) {
    let dies = |host| scenario.incidents.iter().any(|incident| incident.fault == Fault::Die(host));
    let mut hosts: Vec<usize> = (1..scenario.hosts.len()).filter(|&host| !dies(host)).collect();
    hosts.shuffle(rng);
    let count = rng.random_range(1..hosts.len());
    let span = copy_seconds * rng.random_range(0.05..0.5);
    for (place, &host) in hosts[..count].iter().enumerate() {
        scenario.hosts[host].joins = span * (place + 1) as f64 / count as f64;
    }
}

fn log_uniform(rng: &mut ChaCha8Rng, range: RangeInclusive<f64>) -> f64 {
    rng.random_range(range.start().ln()..=range.end().ln()).exp()
}

/// One line for each rack. Speeds are given in those of a healthy host, and times in that of one copy.
pub fn describe(scenario: &Scenario) -> Vec<String> {
    let rate = scenario.hosts[ORIGIN].up;
    let copy_seconds = scenario.size as f64 / rate;
    let describe_host = |index: usize| {
        let host = scenario.hosts[index];
        let mut text = if index == ORIGIN { "origin".into() } else { index.to_string() };
        let mut add = |remark: String| write!(text, " ({remark})").expect("a string takes any text");
        if !host.labelled {
            add("no zone".into());
        }
        if host.down < rate {
            add(format!("link 1/{:.0}", rate / host.down));
        } else if host.up < rate {
            add(format!("up 1/{:.0}", rate / host.up));
        }
        if host.disk < rate {
            add(format!("disk 1/{:.0}", rate / host.disk));
        }
        if host.joins > 0.0 {
            add(format!("joins {:.2}", host.joins / copy_seconds));
        }
        for incident in scenario.incidents.iter().filter(|incident| incident.fault == Fault::Die(index)) {
            add(format!("dies {:.2}", incident.at / copy_seconds));
        }
        text
    };
    let describe_rack = |rack: u32| {
        let hosts = (0..scenario.hosts.len()).filter(|&host| scenario.hosts[host].rack == rack);
        let hosts: Vec<_> = hosts.map(describe_host).collect();
        let uplink = scenario.rack_rate(rack) / rate;
        (!hosts.is_empty()).then(|| format!("rack {rack}, uplink {uplink:.0}: {}", hosts.join(", ")))
    };
    (0..scenario.rack_rates.len() as u32).filter_map(describe_rack).collect()
}
