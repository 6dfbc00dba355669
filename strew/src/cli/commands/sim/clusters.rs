//! `sim --clusters`: how close sends come to their bound, on random clusters that have several troubles at once.

use anyhow::{Result, anyhow};
use serde_json::json;
use strew_simulator::clusters::{self, Summary, Trial};

use super::in_parallel;
use crate::cli::{Outcome, output, units};

/// The worst clusters that are named.
const WORST_SHOWN: usize = 5;

pub fn run(first_seed: u64, count: u64, json: bool) -> Result<Outcome> {
    let seed = |index: usize| first_seed.wrapping_add(index as u64);
    let trial = |index: usize, _: &mut dyn FnMut(f64)| {
        clusters::run(seed(index)).map_err(|why| anyhow!("the cluster of seed {}: {why}", seed(index)))
    };
    let trials = in_parallel(count as usize, |_| 1.0, usize::MAX, trial);
    let summary = Summary::new(trials.into_iter().collect::<Result<_>>()?);
    if json {
        print_json(&summary);
    } else {
        print(&summary);
    }
    Ok(Outcome::Done)
}

fn print_json(summary: &Summary) {
    let trial = |&Trial { seed, ratio, slow_host_share }| {
        json!({
            "seed": seed,
            "ratio": ratio,
            "slow_host_share": slow_host_share,
        })
    };
    output::json(&json!({
        "median": summary.ratio(0.5),
        "p90": summary.ratio(0.9),
        "worst": summary.ratio(1.0),
        "repeat_worst": repeat(summary),
        "clusters": summary.trials.iter().map(trial).collect::<Vec<_>>(),
    }));
}

fn print(summary: &Summary) {
    if let [trial] = &summary.trials[..] {
        clusters::describe(&clusters::scenario(trial.seed)).iter().for_each(|line| output::line(line));
        return output::line(&format!(
            "The last healthy host took {:.3}x the bound, simulated.",
            trial.ratio
        ));
    }
    let clusters = units::count(summary.trials.len(), "random cluster");
    output::line(&format!("{clusters}, simulated. The last healthy host's time, over the bound:"));
    output::line(&format!("  median  {:.3}x", summary.ratio(0.5)));
    output::line(&format!("  p90     {:.3}x", summary.ratio(0.9)));
    let worst = summary.trials.iter().rev().take(WORST_SHOWN);
    let worst: Vec<_> = worst.map(|trial| format!("{:.3}x (seed {})", trial.ratio, trial.seed)).collect();
    output::line(&format!("  worst   {}", worst.join(", ")));
    if let Some(share) = summary.slow_host_share(0.5) {
        output::line(&format!(
            "Meanwhile, the worst served slow host of the median cluster used {:.0}% of its own speed.",
            share * 100.0
        ));
    }
    output::line(&format!("Repeat the worst with `{}`.", repeat(summary)));
}

fn repeat(summary: &Summary) -> String {
    format!("strew sim --clusters 1 --seed {}", summary.trials.last().map_or(0, |worst| worst.seed))
}
