//! From flags and a scenario file to the runs of a sweep. All that can be refused is refused here.

use std::{ops::Range, path::Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use strew_protocol::spec::{Plan, Strategy};
use strew_simulator::{Fault, Host, Incident, Scenario};
use toml::Spanned;

use super::values::{Block, Count, Many, One, Pick, Rate, Seed, Size, Time};
use crate::cli::{units, variables};

const RUNS_MAX: usize = 100_000;
const SENDS_MAX: usize = 100;
/// The hosts of all groups and incidents together, counting repeats.
const PICKED_MAX: usize = 2_000_000;
/// Simulated timers tick every second, so a longer send would take too long to compute.
const IDEAL_SECONDS_MAX: f64 = 30.0 * 86_400.0;

#[derive(Default, clap::Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// How many nodes receive
    #[arg(long, value_name = "N")]
    peers: Option<Many<Count>>,
    /// The content's size, as in 3GB
    #[arg(long)]
    size: Option<Many<Size>>,
    /// swarm, tree, chain, stripes or central [default: swarm]
    #[arg(long)]
    pub strategy: Option<Many<Strategy>>,
    /// The most leechers for one source; a chain always has 1 [default: as for send]
    #[arg(long, value_name = "N")]
    #[serde(alias = "max-degree")]
    max_degree: Option<Many<Count>>,
    /// A power of two from 16K to 2M [default: as for send]
    #[arg(long, value_name = "SIZE")]
    #[serde(alias = "block-size")]
    block_size: Option<Many<Block>>,
    /// The same seed gives the same results [default: 1]
    #[arg(long, value_name = "N")]
    pub seed: Option<Many<Seed>>,
    /// What one plain copy between two hosts gets, as in 10Gbit or 300MB/s
    #[arg(long)]
    rate: Option<One<Rate>>,
    /// One way, between two hosts [default: 0.1ms]
    #[arg(long, value_name = "TIME")]
    latency: Option<One<Time>>,
    /// Each host's disk speed [default: no limit]
    #[arg(long, value_name = "RATE")]
    disk: Option<One<Rate>>,
    /// Deal the hosts out to this many racks, each a zone [default: 1]
    #[arg(long, value_name = "N")]
    racks: Option<One<Count>>,
    /// Each rack's uplink [default: no limit]
    #[arg(long, value_name = "RATE")]
    #[serde(alias = "rack-rate")]
    rack_rate: Option<One<Rate>>,
    /// One way, between hosts of different racks [default: --latency]
    #[arg(long, value_name = "TIME")]
    #[serde(alias = "rack-latency")]
    rack_latency: Option<One<Time>>,
    /// Each peer's memory for transfers [default: as for peer]
    #[arg(long, value_name = "SIZE")]
    #[serde(alias = "max-memory")]
    max_memory: Option<One<Size>>,
    /// Send this many times with one tracker, which remembers racks, and show the last [default: 1]
    #[arg(long, value_name = "N")]
    sends: Option<One<Count>>,
    #[arg(skip)]
    #[serde(default)]
    group: Vec<Spanned<Group>>,
    #[arg(skip)]
    #[serde(default)]
    incident: Vec<Spanned<IncidentEntry>>,
}

/// Hosts that differ from the rest.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Group {
    hosts: Many<Pick>,
    rate: Option<One<Rate>>,
    up: Option<One<Rate>>,
    down: Option<One<Rate>>,
    disk: Option<One<Rate>>,
    rack: Option<u16>,
    joins: Option<One<Time>>,
    timed: Option<bool>,
    labelled: Option<bool>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct IncidentEntry {
    kind: IncidentKind,
    hosts: Option<Many<Pick>>,
    at: One<Time>,
    lasts: Option<One<Time>>,
    rate: Option<One<Rate>>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum IncidentKind {
    Slow,
    Freeze,
    Die,
    BadBlocks,
    TrackerOutage,
}

pub struct Sweep {
    pub points: Vec<Point>,
    pub rate: f64,
    pub sends: usize,
    /// As many as fit in memory.
    pub runs_at_once: usize,
    settings: Settings,
}

/// What varies within a sweep.
#[derive(Clone, Copy, PartialEq)]
pub struct Point {
    pub peers: usize,
    pub size: u64,
    pub plan: Plan,
    pub seed: u64,
}

impl Point {
    pub fn blocks(&self) -> u64 {
        self.plan.block_size.count(self.size)
    }
}

/// A scenario file's text, for errors that name a line.
#[derive(Default)]
struct Source {
    name: String,
    text: String,
}

impl Source {
    fn place(&self, span: Range<usize>) -> String {
        format!(
            "{}, line {}",
            self.name,
            self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count() + 1
        )
    }

    /// The line that sets `key`, unless its flag has replaced it.
    fn place_of(&self, key: &str, has_flag: bool) -> String {
        let table = toml::de::DeTable::parse(&self.text).ok().filter(|_| !has_flag);
        let spelled = |name: &str| name.replace('-', "_") == key;
        let span = table
            .and_then(|table| table.get_ref().keys().find(|name| spelled(name.get_ref())).map(Spanned::span));
        span.map_or_else(|| format!("--{}", key.replace('_', "-")), |span| self.place(span))
    }
}

impl Settings {
    pub fn sweep(self, file: Option<&Path>) -> Result<Sweep> {
        let read = |path: &Path| {
            variables::read_text(path).map(|text| Source { name: path.display().to_string(), text })
        };
        let source = file.map(read).transpose()?.unwrap_or_default();
        let saved: Self = toml::from_str(&source.text).map_err(|error| {
            anyhow!("{}: {}", source.place(error.span().unwrap_or_default()), error.message())
        })?;
        let places = [
            ("peers", self.peers.is_some()),
            ("size", self.size.is_some()),
            ("max_degree", self.max_degree.is_some()),
        ];
        let [peers_place, size_place, degree_place] =
            places.map(|(key, has_flag)| source.place_of(key, has_flag));
        let settings = self.or(saved);
        let Some(One(Rate(rate))) = settings.rate else { return Err(missing("rate", "10Gbit")) };
        let points = settings.points()?;
        let (available, mut largest) = (available_memory(), 1);
        for point in &points {
            Plan { size: None, ..point.plan }.check().context(degree_place.clone())?;
            point.plan.check().context(size_place.clone())?;
            let needed = Scenario::memory_bytes(point.peers, point.blocks());
            ensure!(
                needed <= available,
                "{peers_place}: {} peers with {} blocks each need about {} of memory, and {} is available; use fewer peers or a smaller size",
                point.peers,
                point.blocks(),
                units::size(needed),
                units::size(available)
            );
            largest = largest.max(needed);
        }
        let sends = settings.sends.map_or(1, |One(Count(sends))| sends as usize);
        ensure!(sends <= SENDS_MAX, "a run has at most {SENDS_MAX} sends");
        let sweep = Sweep { points, rate, sends, runs_at_once: (available / largest) as usize, settings };
        for point in
            sweep.points.chunk_by(|a, b| (a.peers, a.size) == (b.peers, b.size)).map(|alike| &alike[0])
        {
            sweep.settings.check_entries(point.peers, &source)?;
            let scenario = sweep.scenario(point);
            ensure!(
                scenario.hosts[1..].iter().any(|host| host.timed),
                "{peers_place}: no host is left to time"
            );
            ensure!(
                scenario.ideal_seconds() <= IDEAL_SECONDS_MAX,
                "{size_place}: at these rates the send takes more than 30 days"
            );
        }
        Ok(sweep)
    }

    fn or(self, saved: Self) -> Self {
        Self {
            peers: self.peers.or(saved.peers),
            size: self.size.or(saved.size),
            strategy: self.strategy.or(saved.strategy),
            max_degree: self.max_degree.or(saved.max_degree),
            block_size: self.block_size.or(saved.block_size),
            seed: self.seed.or(saved.seed),
            rate: self.rate.or(saved.rate),
            latency: self.latency.or(saved.latency),
            disk: self.disk.or(saved.disk),
            racks: self.racks.or(saved.racks),
            rack_rate: self.rack_rate.or(saved.rack_rate),
            rack_latency: self.rack_latency.or(saved.rack_latency),
            max_memory: self.max_memory.or(saved.max_memory),
            sends: self.sends.or(saved.sends),
            ..saved
        }
    }

    fn points(&self) -> Result<Vec<Point>> {
        /// `None` stands for the default.
        fn choices<T: Copy>(list: &Option<Many<T>>) -> Vec<Option<T>> {
            list.as_ref().map_or(vec![None], |list| list.0.iter().copied().map(Some).collect())
        }
        let peers = &self.peers.as_ref().ok_or_else(|| missing("peers", "100"))?.0;
        let sizes = &self.size.as_ref().ok_or_else(|| missing("size", "3GB"))?.0;
        let mut points = Vec::new();
        for (&Count(peers), &Size(size)) in
            peers.iter().flat_map(|peers| sizes.iter().map(move |size| (peers, size)))
        {
            for strategy in choices(&self.strategy) {
                let usual = Plan::new(strategy.unwrap_or(Strategy::Swarm), Some(size));
                let degrees =
                    if usual.strategy == Strategy::Chain { vec![None] } else { choices(&self.max_degree) };
                for (degree, block) in degrees.iter().flat_map(|degree| {
                    choices(&self.block_size).into_iter().map(move |block| (degree, block))
                }) {
                    let max_degree = degree.map_or(usual.max_degree, |degree| degree.0);
                    let plan = Plan {
                        max_degree,
                        block_size: block.map_or(usual.block_size, |block| block.0),
                        ..usual
                    };
                    let point = |seed: Option<Seed>| Point {
                        peers: peers as usize,
                        size,
                        plan,
                        seed: seed.map_or(1, |seed| seed.0),
                    };
                    points.extend(choices(&self.seed).into_iter().map(point));
                    ensure!(points.len() <= RUNS_MAX, "a sweep has at most {RUNS_MAX} runs");
                }
            }
        }
        Ok(points)
    }

    fn check_entries(&self, peers: usize, source: &Source) -> Result<()> {
        let of_groups = self.group.iter().map(|group| &group.get_ref().hosts);
        let of_incidents = self.incident.iter().filter_map(|incident| incident.get_ref().hosts.as_ref());
        let picks = of_groups.chain(of_incidents).flat_map(|picks| &picks.0);
        ensure!(
            picks.map(|pick| pick.count(peers)).sum::<usize>() <= PICKED_MAX,
            "{}: its groups and incidents name more than {PICKED_MAX} hosts, counting repeats",
            source.name
        );
        let exist = |picks: &Many<Pick>| match picks
            .0
            .iter()
            .find(|pick| matches!(pick, Pick::Range(_, last) if *last > peers))
        {
            Some(Pick::Range(_, last)) => bail!("there is no host {last} among {peers} peers"),
            _ => Ok(()),
        };
        for group in &self.group {
            let Group { hosts, joins, .. } = group.get_ref();
            let check = || match joins.is_some() && picked(hosts, peers).contains(&0) {
                true => bail!("the origin cannot join late"),
                false => exist(hosts),
            };
            check().with_context(|| source.place(group.span()))?;
        }
        for incident in &self.incident {
            let IncidentEntry { kind, hosts, rate, lasts, .. } = incident.get_ref();
            let check = || {
                ensure!(
                    rate.is_some() == (*kind == IncidentKind::Slow),
                    "a slow incident needs a `rate`, and no other kind takes one"
                );
                match (kind, hosts) {
                    (IncidentKind::TrackerOutage, None) if lasts.is_some() => Ok(()),
                    (IncidentKind::TrackerOutage, _) => {
                        bail!("a tracker outage needs `lasts`, and takes no `hosts`")
                    }
                    (_, None) => bail!("this incident needs `hosts`"),
                    (IncidentKind::Die, Some(hosts))
                        if lasts.is_some() && picked(hosts, peers).contains(&0) =>
                    {
                        bail!("an origin that dies does not come back; leave out `lasts`")
                    }
                    (_, Some(hosts)) => exist(hosts),
                }
            };
            check().with_context(|| source.place(incident.span()))?;
        }
        Ok(())
    }
}

impl Sweep {
    pub fn scenario(&self, point: &Point) -> Scenario {
        let settings = &self.settings;
        let rate_or = |rate: Option<One<Rate>>, usual: f64| rate.map_or(usual, |One(Rate(rate))| rate);
        let time_or = |time: Option<One<Time>>, usual: f64| time.map_or(usual, |One(Time(time))| time);
        let (racks, disk) =
            (settings.racks.map_or(1, |One(Count(racks))| racks), rate_or(settings.disk, f64::INFINITY));
        let mut hosts: Vec<_> = (0..=point.peers as u32)
            .map(|host| Host { rack: host % racks, disk, ..Host::new(self.rate) })
            .collect();
        for group in settings.group.iter().map(Spanned::get_ref) {
            for index in picked(&group.hosts, point.peers) {
                let host = hosts[index];
                hosts[index] = Host {
                    up: rate_or(group.up.or(group.rate), host.up),
                    down: rate_or(group.down.or(group.rate), host.down),
                    disk: rate_or(group.disk, host.disk),
                    rack: group.rack.map_or(host.rack, u32::from),
                    joins: time_or(group.joins, host.joins),
                    timed: group.timed.unwrap_or(host.timed),
                    labelled: group.labelled.unwrap_or(host.labelled),
                };
            }
        }
        let mut incidents = Vec::new();
        for entry in settings.incident.iter().map(Spanned::get_ref) {
            let (at, lasts) = (entry.at.0.0, time_or(entry.lasts, f64::INFINITY));
            for host in entry.hosts.as_ref().map_or(vec![0], |picks| picked(picks, point.peers)) {
                let fault = match entry.kind {
                    IncidentKind::Slow => Fault::Slow(host, rate_or(entry.rate, self.rate)),
                    IncidentKind::Freeze => Fault::Freeze(host),
                    IncidentKind::Die => Fault::Die(host),
                    IncidentKind::BadBlocks => Fault::Corrupt(host),
                    IncidentKind::TrackerOutage => Fault::TrackerOutage,
                };
                hosts[host].timed &= lasts.is_finite() || !matches!(fault, Fault::Freeze(_) | Fault::Die(_));
                incidents.push(Incident { fault, at, lasts });
            }
        }
        let last_rack = hosts.iter().map(|host| host.rack as usize).max().unwrap_or(0);
        Scenario {
            size: point.size,
            plan: point.plan,
            hosts,
            rack_rates: vec![rate_or(settings.rack_rate, f64::INFINITY); last_rack + 1],
            latency: time_or(settings.latency, Scenario::LATENCY),
            rack_latency: settings.rack_latency.map(|One(Time(time))| time),
            max_memory: settings.max_memory.map_or(strew_peer::node::MAX_MEMORY, |One(Size(bytes))| bytes),
            spool_blocks: None,
            incidents,
            seed: point.seed,
        }
    }
}

fn picked(picks: &Many<Pick>, peers: usize) -> Vec<usize> {
    picks.0.iter().flat_map(|pick| pick.hosts(peers)).collect()
}

fn missing(key: &str, example: &str) -> anyhow::Error {
    anyhow!("give --{key}, as in --{key} {example}, or set `{key}` in a --scenario file")
}

/// What the machine has free, within this process's cgroup.
fn available_memory() -> u64 {
    let read = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
    let free = read("/proc/meminfo").lines().find_map(|line| {
        line.strip_prefix("MemAvailable:")?
            .trim()
            .strip_suffix(" kB")?
            .parse::<u64>()
            .ok()
            .map(|kib| kib << 10)
    });
    let cgroup = read("/proc/self/cgroup")
        .lines()
        .find_map(|line| line.strip_prefix("0::").map(str::to_owned))
        .unwrap_or_default();
    let limit = read(&format!("/sys/fs/cgroup{cgroup}/memory.max")).trim().parse().ok();
    free.into_iter().chain(limit).min().unwrap_or(u64::MAX)
}
