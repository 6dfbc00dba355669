//! Whole clusters, with bytes: the real tracker, nodes, stores, senders and transfers, on disks in memory.
//!
//! One seed gives a cluster, what its users do, and what goes wrong meanwhile. Then everything heals, and the cluster
//! must converge by itself. At last all is removed, and nothing may be left.

mod checker;
mod commands;
mod faults;
mod hosts;
mod links;
mod mirror;
mod programs;
mod samples;
mod senders;
mod tracker;

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use strew_protocol::{Seconds, dest::Dest};

use self::{
    checker::Books, hosts::Host, links::Links, mirror::Mirror, programs::Programs, senders::SendCommand,
    tracker::TrackerHost,
};

/// Unix time at the start.
const START: Seconds = 1_000_000.0;
/// Longer than the tracker's longest wait before it tries again, twice over.
const HEALING_TIMEOUT: Seconds = 1500.0;

/// How often each kind of thing has happened in a run.
pub type Tally = BTreeMap<&'static str, u64>;

type Step = Box<dyn FnOnce(&mut World)>;

struct World {
    now: Seconds,
    rng: ChaCha8Rng,
    /// By their times, and then in the order in which they were planned.
    steps: BTreeMap<(u64, u64), Step>,
    ids_made: u64,
    dests: Vec<Dest>,
    hosts: Vec<Host>,
    tracker: TrackerHost,
    links: Links,
    senders: BTreeMap<u64, SendCommand>,
    errands: BTreeMap<u64, commands::Errand>,
    programs: Programs,
    mirror: Mirror,
    books: Books,
    tally: Tally,
    failure: Option<String>,
    traces: bool,
}

/// The error says when which promise was broken. With `traces`, each step is printed on standard error.
pub fn run(seed: u64, traces: bool) -> Result<Tally, String> {
    let mut world = World::new(seed, traces);
    let troubled_seconds = world.rng.random_range(2.0..40.0);
    for _ in 0..world.rng.random_range(4..16) {
        let at = world.rng.random_range(0.0..troubled_seconds);
        world.after(at, World::start_command);
        // Most of what can go wrong takes two things at once.
        if world.rng.random_bool(0.4) {
            let soon = at + world.delay();
            world.after(soon, World::start_command);
        }
        if world.rng.random_bool(0.5) {
            let soon = at + world.delay();
            world.after(soon, World::start_fault);
        }
    }
    let healed_at = START + troubled_seconds + faults::DURATION_MAX + 5.0;
    world.run_until("the troubles end", |world| (world.now < healed_at).then(String::new))?;
    world.heal();
    world.run_until("every command ends", World::running_command)?;
    world.run_until("the nodes converge", World::divergence)?;
    world.remove_everything()?;
    world.run_until("nothing is left", World::leftover)?;
    Ok(world.tally)
}

/// As [`run`], for a cluster whose programs pull through the mirror. Once all has healed, every node pulls once more.
pub fn run_mirror(seed: u64, traces: bool) -> Result<Tally, String> {
    let mut world = World::new(seed, traces);
    let troubled_seconds = world.rng.random_range(2.0..80.0);
    for _ in 0..world.rng.random_range(2..10) {
        let at = world.rng.random_range(0.0..troubled_seconds);
        world.after(at, World::start_pull);
        for fault in [World::start_fault, World::start_upstream_fault] {
            if world.rng.random_bool(0.5) {
                let soon = at + world.delay();
                world.after(soon, fault);
            }
        }
    }
    let wait = |world: &mut World, goal: &str, until: Seconds| {
        world.run_until(goal, |world| (world.now < until).then(String::new))
    };
    wait(&mut world, "the troubles end", START + troubled_seconds + faults::DURATION_MAX + 5.0)?;
    world.heal();
    world.run_until("every pull ends", |world| world.mirror.waiting_reader())?;

    let fed_bytes = |world: &World| world.tally.get("bytes from the upstream").copied().unwrap_or(0);
    let fed_before = fed_bytes(&world);
    let size = world.pull_everywhere();
    let started_by = world.now + strew_mirror::memory::LIFETIME + 2.0;
    wait(&mut world, "the last pull begins", started_by)?;
    world.run_until("the last pull ends", |world| world.mirror.waiting_reader())?;
    let last_fed_bytes = fed_bytes(&world) - fed_before;
    world.tally.insert("bytes that the last pull has", if last_fed_bytes > 0 { size } else { 0 });
    world.tally.insert("bytes that the last pull has cost the upstream", last_fed_bytes);
    world.run_until("the nodes rest", World::unrest)?;
    Ok(world.tally)
}

impl World {
    /// Why the nodes are not done, or what they hold beyond their quotas.
    fn unrest(&self) -> Option<String> {
        let is_restless = |host: &Host| {
            let node = host.process.as_ref().map(|process| &process.node);
            node.is_none_or(|node| !node.is_at_rest() || node.usage().cache_bytes > host.quota)
        };
        self.hosts.iter().position(is_restless).map(|host| format!("n{host} is at work, or over its quota"))
    }

    fn new(seed: u64, traces: bool) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let dests = ["a", "b/c", "b/d/e"].iter().take(rng.random_range(1..=3));
        let mut world = Self {
            now: START,
            steps: BTreeMap::new(),
            ids_made: 0,
            dests: dests.map(|dest| dest.parse().expect("these are dests")).collect(),
            hosts: (0..rng.random_range(1..=4)).map(|index| Host::new(index, &mut rng)).collect(),
            tracker: TrackerHost::default(),
            links: Links::default(),
            senders: BTreeMap::new(),
            errands: BTreeMap::new(),
            programs: Programs::default(),
            mirror: Mirror::default(),
            books: Books::default(),
            tally: Tally::new(),
            failure: None,
            traces,
            rng,
        };
        world.start_tracker();
        for host in 0..world.hosts.len() {
            world.start_host(host);
        }
        world
    }

    /// `obstacle` says why the goal has not been reached. It is asked once a second.
    fn run_until(&mut self, goal: &str, obstacle: impl Fn(&Self) -> Option<String>) -> Result<(), String> {
        self.trace(|| format!("until {goal}"));
        let deadline = self.now + HEALING_TIMEOUT;
        while let Some(why) = obstacle(self) {
            if self.now > deadline {
                self.fail(format!("it takes for ever until {goal}: {why}"));
            }
            let pause_at = self.now + 1.0;
            while self.failure.is_none()
                && let Some(next) =
                    self.steps.first_entry().filter(|next| f64::from_bits(next.key().0) <= pause_at)
            {
                self.now = f64::from_bits(next.key().0);
                next.remove()(self);
            }
            if let Some(failure) = self.failure.take() {
                return Err(failure);
            }
            self.now = pause_at;
        }
        Ok(())
    }

    fn at(&mut self, time: Seconds, step: impl FnOnce(&mut Self) + 'static) {
        let order = self.new_id();
        self.steps.insert((time.max(self.now).to_bits(), order), Box::new(step));
    }

    fn after(&mut self, delay: Seconds, step: impl FnOnce(&mut Self) + 'static) {
        self.at(self.now + delay, step);
    }

    /// From a tenth of a millisecond to a second, with each order of magnitude as likely.
    fn delay(&mut self) -> Seconds {
        10_f64.powf(self.rng.random_range(-4.0..0.0))
    }

    fn latency(&mut self) -> Seconds {
        self.rng.random_range(0.0002..0.004)
    }

    fn new_id(&mut self) -> u64 {
        self.ids_made += 1;
        self.ids_made
    }

    fn any_host(&mut self) -> usize {
        self.rng.random_range(0..self.hosts.len())
    }

    fn any_dest(&mut self) -> Dest {
        self.dests[self.rng.random_range(0..self.dests.len())].clone()
    }

    fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    fn fail(&mut self, why: String) {
        self.failure.get_or_insert(format!("at {:.4} s: {why}", self.now - START));
    }

    fn trace(&self, text: impl FnOnce() -> String) {
        if self.traces {
            eprintln!("{:9.4} {}", self.now - START, text());
        }
    }
}
