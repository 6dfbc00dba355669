//! A sweep's results as a table, as JSON and as CSV.

use serde_json::{Value, json};
use strew_simulator::{Outcome, Scenario};

use super::settings::Point;
use crate::cli::{output, units};

pub struct Run {
    pub point: Point,
    pub outcome: Outcome,
    pub ideal_seconds: f64,
    pub rate: f64,
    latency: f64,
}

impl Run {
    pub fn new(point: Point, scenario: &Scenario, rate: f64, outcome: Outcome) -> Self {
        Self { point, outcome, ideal_seconds: scenario.ideal_seconds(), rate, latency: scenario.latency }
    }

    pub fn seconds(&self) -> f64 {
        self.outcome.quantile(1.0)
    }

    pub fn max_degree(&self) -> Option<u32> {
        Some(self.point.plan.max_degree).filter(|&degree| degree < u32::MAX)
    }

    pub fn to_json(&self) -> Value {
        let round = |number: f64| (number * 1e6).round() / 1e6;
        let Point { peers, size, plan, seed } = self.point;
        json!({
            "peers": peers,
            "size": size,
            "rate": self.rate as u64,
            "latency": self.latency,
            "strategy": plan.strategy.name(),
            "max_degree": self.max_degree(),
            "block_size": plan.block_size.bytes(),
            "seed": seed,
            "seconds": round(self.seconds()),
            "p50_seconds": round(self.outcome.quantile(0.5)),
            "p99_seconds": round(self.outcome.quantile(0.99)),
            "ideal_seconds": round(self.ideal_seconds),
            "origin_copies": round(self.outcome.origin_copies),
            "tracker_messages_per_node": round(self.outcome.tracker_messages_per_node),
            "peer_memory": self.outcome.peer_memory_bytes,
            "origin_memory": self.outcome.spool_bytes,
        })
    }
}

pub fn print_table(runs: &[Run]) {
    let row = |run: &Run| {
        let Point { peers, size, plan, seed } = run.point;
        [
            peers.to_string(),
            units::size(size),
            plan.strategy.name().into(),
            run.max_degree().map_or("-".into(), |degree| degree.to_string()),
            units::size(plan.block_size.bytes() as u64),
            seed.to_string(),
            units::time(run.outcome.quantile(0.5)),
            units::time(run.seconds()),
            units::time(run.ideal_seconds),
            format!("{:.3}", run.seconds() / run.ideal_seconds),
            format!("{:.2}", run.outcome.origin_copies),
        ]
    };
    let heading = [
        "PEERS",
        "SIZE",
        "STRATEGY",
        "DEGREE",
        "BLOCK",
        "SEED",
        "MEDIAN",
        "LAST",
        "IDEAL",
        "X IDEAL",
        "ORIGIN COPIES",
    ];
    output::table(heading, runs.iter().map(row));
    output::line("Times are simulated. IDEAL is the least that the links and disks allow.");
}

/// The fields of the JSON. None holds a user's text, so none needs quotes.
pub fn csv(runs: &[Run]) -> String {
    let objects: Vec<_> = runs.iter().filter_map(|run| run.to_json().as_object().cloned()).collect();
    let cell = |value: &Value| match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        number => number.to_string(),
    };
    let heading = objects.first().map(|object| object.keys().cloned().collect::<Vec<_>>());
    let rows = objects.iter().map(|object| object.values().map(cell).collect());
    heading.into_iter().chain(rows).map(|cells| cells.join(",") + "\n").collect()
}
