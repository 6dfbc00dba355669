//! `sim`: sweeps and fault campaigns on the simulator.

mod clusters;
mod plot;
mod results;
mod settings;
mod values;

use std::{
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use serde_json::json;
use strew_protocol::spec::Strategy;
use strew_simulator::faults;

use self::{results::Run, settings::Settings};
use crate::cli::{Outcome, Usage, output, progress::Progress, units};

/// A longer campaign is several, each from its own `--seed`.
const SEEDS_MAX: u64 = 10_000_000;
/// Campaigns make their own scenarios, and take none of these.
const SWEEP_FLAGS: [&str; 13] = [
    "scenario",
    "csv",
    "plot",
    "peers",
    "size",
    "rate",
    "max_degree",
    "block_size",
    "latency",
    "disk",
    "racks",
    "rack_rate",
    "sends",
];

#[derive(clap::Args)]
#[command(
    after_help = "The first six flags take comma lists, and the sweep is their product. Flags beat the scenario file."
)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,
    /// Read the settings, odd hosts and incidents from a TOML file
    #[arg(long, value_name = "FILE")]
    scenario: Option<PathBuf>,
    /// Also write the results as CSV
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Also draw the results as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Check the scheduler under random faults, for this many seeds from --seed on
    #[arg(long, value_name = "SEEDS", value_parser = clap::value_parser!(u64).range(1..=SEEDS_MAX))]
    #[arg(conflicts_with_all = SWEEP_FLAGS)]
    faults: Option<u64>,
    /// Time a swarm on this many random clusters with several troubles at once, from --seed on
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=SEEDS_MAX))]
    #[arg(conflicts_with_all = SWEEP_FLAGS, conflicts_with_all = ["faults", "strategy"])]
    clusters: Option<u64>,
}

pub fn run(args: Args, json: bool) -> Result<Outcome> {
    let first_seed = args.settings.seed.as_ref().map_or(0, |list| list.0[0].0);
    if let Some(seeds) = args.faults {
        return Ok(campaign(first_seed, seeds, &args.settings, json));
    }
    if let Some(count) = args.clusters {
        return clusters::run(first_seed, count, json);
    }
    let sweep = args.settings.sweep(args.scenario.as_deref()).map_err(|error| Usage(format!("{error:#}")))?;
    // Hours of results should not be lost to a mistyped folder.
    for path in args.csv.iter().chain(&args.plot) {
        let scratch = tempfile::tempfile_in(Path::new(".").join(path.parent().unwrap_or(path)));
        anyhow::ensure!(scratch.is_ok() && !path.is_dir(), "cannot write {}", path.display());
    }
    let weights: Vec<_> =
        sweep.points.iter().map(|point| point.peers as f64 * point.blocks() as f64 + 1.0).collect();
    let runs = in_parallel(
        sweep.points.len(),
        |index| weights[index],
        sweep.runs_at_once,
        |index, progress| {
            let (point, scenario) = (sweep.points[index], sweep.scenario(&sweep.points[index]));
            let outcome =
                strew_simulator::run_in_a_row(std::iter::repeat_n(&scenario, sweep.sends), progress);
            let outcome = outcome
                .map(|mut outcomes| outcomes.pop().expect("there is at least one send"))
                .map_err(|why| anyhow!("{} peers, {}: {why}", point.peers, point.plan.strategy.name()))?;
            Ok(Run::new(point, &scenario, sweep.rate, outcome))
        },
    );
    let runs = runs.into_iter().collect::<Result<Vec<_>>>()?;
    match json {
        true => output::json(&runs.iter().map(Run::to_json).collect()),
        false => results::print_table(&runs),
    }
    let write = |path: &Path, text: String| {
        std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
    };
    args.csv.map(|path| write(&path, results::csv(&runs))).transpose()?;
    args.plot.map(|path| write(&path, plot::svg(&runs))).transpose()?;
    Ok(Outcome::Done)
}

fn campaign(first: u64, seeds: u64, settings: &Settings, json: bool) -> Outcome {
    let strategies = settings.strategy.as_ref().map_or(Strategy::ALL.to_vec(), |list| list.0.clone());
    let failures = in_parallel(
        seeds as usize,
        |_| 1.0,
        usize::MAX,
        |index, _| {
            let seed = first.wrapping_add(index as u64);
            strategies.iter().filter_map(|&strategy| faults::run(seed, strategy).err()).collect::<Vec<_>>()
        },
    );
    let (runs, failures) = (seeds as usize * strategies.len(), failures.concat());
    if json {
        output::json(&json!({ "runs": runs, "failures": failures }));
    } else {
        failures.iter().for_each(|failure| output::line(failure));
        output::line(&format!("{}, {} failed", units::count(runs, "simulated fault run"), failures.len()));
    }
    if failures.is_empty() { Outcome::Done } else { Outcome::Failed }
}

/// Does `count` jobs on all cores, with progress, and returns their results in order.
fn in_parallel<T: Send>(
    count: usize,
    weight: impl Fn(usize) -> f64 + Sync,
    threads_max: usize,
    job: impl Fn(usize, &mut dyn FnMut(f64)) -> T + Sync,
) -> Vec<T> {
    const PARTS: f64 = 1e15;
    let total: f64 = (0..count).map(&weight).sum();
    let (next, finished, parts_done, is_over) =
        (AtomicUsize::new(0), AtomicUsize::new(0), AtomicU64::new(0), AtomicBool::new(false));
    let work = || {
        // The last jobs of a sweep are usually its longest, so they start first.
        let indices = std::iter::from_fn(|| count.checked_sub(next.fetch_add(1, Relaxed) + 1));
        let run = |index: usize| {
            let mut counted = 0.0;
            let mut progress = |share: f64| {
                parts_done.fetch_add(((share - counted) * weight(index) / total * PARTS) as u64, Relaxed);
                counted = share;
            };
            let result = job(index, &mut progress);
            progress(1.0);
            finished.fetch_add(1, Relaxed);
            (index, result)
        };
        indices.map(run).collect::<Vec<_>>()
    };
    let threads = strew_protocol::threads::count().min(threads_max);
    let mut results: Vec<_> = thread::scope(|scope| {
        let display = scope.spawn(|| {
            let mut progress = Progress::new();
            while !is_over.load(Relaxed) {
                let (share, finished) = (parts_done.load(Relaxed) as f64 / PARTS, finished.load(Relaxed));
                progress.show_share(share, format!("{:.0}%, {finished} of {count} done", share * 100.0));
                thread::park_timeout(Duration::from_millis(100));
            }
        });
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        let results: Vec<_> = workers.into_iter().map(|worker| worker.join()).collect();
        is_over.store(true, Relaxed);
        display.thread().unpark();
        results
            .into_iter()
            .flat_map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
