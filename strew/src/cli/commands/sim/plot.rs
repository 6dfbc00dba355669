//! A sweep as SVG: time against nodes, and the spread of finishing times, beside the bound.

use super::results::Run;
use crate::cli::units;

/// Okabe and Ito's colours, which stay apart for colour-blind readers.
const COLOURS: [&str; 7] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"];
const BOUND: &str = r##"stroke="#000" stroke-width="1.2" stroke-dasharray="5 4""##;
const PANEL: (f64, f64) = (400.0, 300.0);
const TOP: f64 = 70.0;
const LEGEND_COLUMNS: usize = 3;
/// Points along one curve of finishing times.
const STEPS: usize = 200;

/// Runs that differ only in their peers and seed.
struct Series<'a> {
    label: String,
    stroke: String,
    runs: Vec<&'a Run>,
}

struct Axis {
    low: f64,
    high: f64,
    is_log: bool,
}

struct Panel {
    left: f64,
    x: Axis,
    y: Axis,
}

pub fn svg(runs: &[Run]) -> String {
    let series = series(runs);
    let mut sizes: Vec<_> = runs.iter().map(|run| run.point.size).collect();
    sizes.sort_unstable();
    sizes.dedup();
    let sizes = sizes.into_iter().map(units::size).collect::<Vec<_>>().join(", ");
    let rate = runs.first().map_or(0.0, |run| run.rate);
    let height = TOP + PANEL.1 + 76.0 + 20.0 * (series.len() + 1).div_ceil(LEGEND_COLUMNS) as f64;
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="1000" height="{height}" viewBox="0 0 1000 {height}" font-family="sans-serif" font-size="12">"#
        ),
        r##"<rect width="100%" height="100%" fill="#fff"/>"##.into(),
        format!(
            r#"<text x="80" y="28" font-size="16" font-weight="bold">Simulated: {sizes} at {} MB/s for each host</text>"#,
            number(rate / 1e6)
        ),
    ];
    scaling(runs, &series, &mut parts);
    spread(runs, &series, &mut parts);
    let entries = series
        .iter()
        .map(|series| (&series.stroke[..], &series.label[..]))
        .chain([(BOUND, "physical bound")]);
    for (index, (stroke, label)) in entries.enumerate() {
        let (x, y) = (
            80.0 + 300.0 * (index % LEGEND_COLUMNS) as f64,
            TOP + PANEL.1 + 70.0 + 20.0 * (index / LEGEND_COLUMNS) as f64,
        );
        parts.push(format!(r#"<path d="M{x} {y}h28" {stroke}/>{}"#, text(x + 36.0, y + 4.0, "start", label)));
    }
    parts.join("\n") + "\n</svg>\n"
}

fn series(runs: &[Run]) -> Vec<Series<'_>> {
    let varies = |run: &Run, differs: &dyn Fn(&Run) -> bool| {
        runs.iter().any(|other| other.point.plan.strategy == run.point.plan.strategy && differs(other))
    };
    let mut series: Vec<Series> = Vec::new();
    for run in runs {
        let (size, plan) = (run.point.size, run.point.plan);
        let mut label = plan.strategy.name().to_owned();
        if varies(run, &|other| other.point.size != size) {
            label += &format!(", {}", units::size(size));
        }
        if varies(run, &|other| other.point.plan.max_degree != plan.max_degree) {
            label += &format!(", degree {}", plan.max_degree);
        }
        if varies(run, &|other| other.point.size == size && other.point.plan.block_size != plan.block_size) {
            label += &format!(", {} blocks", units::size(plan.block_size.bytes() as u64));
        }
        match series.iter_mut().find(|series| series.label == label) {
            Some(series) => series.runs.push(run),
            None => {
                let dashes = ["none", "2 3", "8 3 2 3"][series.len() / COLOURS.len() % 3];
                let stroke = format!(
                    r#"stroke="{}" stroke-width="2" stroke-dasharray="{dashes}""#,
                    COLOURS[series.len() % COLOURS.len()]
                );
                series.push(Series { label, stroke, runs: vec![run] });
            }
        }
    }
    series.iter_mut().for_each(|series| series.runs.sort_by_key(|run| run.point.peers));
    series
}

fn scaling(runs: &[Run], series: &[Series], parts: &mut Vec<String>) {
    let times = runs.iter().flat_map(|run| [run.ideal_seconds, run.seconds()]);
    let panel = Panel {
        left: 80.0,
        x: Axis::around(runs.iter().map(|run| run.point.peers as f64), true),
        y: Axis::around(times, false),
    };
    panel.frame("Time until the last node has it", "nodes", "seconds", parts);
    for series in series {
        // A line goes through the mean of the seeds, and each seed has its dot.
        let line = |value: fn(&Run) -> f64| {
            let mean = |runs: &[&Run]| {
                (
                    runs[0].point.peers as f64,
                    runs.iter().map(|run| value(run)).sum::<f64>() / runs.len() as f64,
                )
            };
            series.runs.chunk_by(|a, b| a.point.peers == b.point.peers).map(mean).collect::<Vec<_>>()
        };
        let mut bound = line(|run| run.ideal_seconds);
        if let [(_, seconds)] = bound[..] {
            bound = vec![(panel.x.low, seconds), (panel.x.high, seconds)];
        }
        parts.extend([panel.line(&bound, BOUND), panel.line(&line(Run::seconds), &series.stroke)]);
        for (x, y) in series.runs.iter().map(|run| panel.place(run.point.peers as f64, run.seconds())) {
            parts.push(format!(r##"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="#fff" {}/>"##, series.stroke));
        }
    }
}

fn spread(runs: &[Run], series: &[Series], parts: &mut Vec<String>) {
    let peers = runs.iter().map(|run| run.point.peers).max().unwrap_or(0);
    let largest = || runs.iter().filter(|run| run.point.peers == peers);
    let times = largest().flat_map(|run| [run.ideal_seconds, run.outcome.quantile(0.0), run.seconds()]);
    let panel = Panel {
        left: 570.0,
        x: Axis::around(times, false),
        y: Axis { low: 0.0, high: 100.0, is_log: false },
    };
    panel.frame(
        &format!("When each of {} finishes", units::count(peers, "node")),
        "seconds",
        "nodes done, %",
        parts,
    );
    for series in series {
        for run in series.runs.iter().filter(|run| run.point.peers == peers) {
            let share = |step: usize| step as f64 / STEPS as f64;
            let curve: Vec<_> =
                (0..=STEPS).map(|step| (run.outcome.quantile(share(step)), 100.0 * share(step))).collect();
            parts.push(panel.line(&[(run.ideal_seconds, 0.0), (run.ideal_seconds, 100.0)], BOUND));
            parts.push(panel.line(&curve, &series.stroke));
        }
    }
}

impl Axis {
    /// Logarithmic if asked for, or if the values lie far apart.
    fn around(values: impl Iterator<Item = f64>, is_log: bool) -> Self {
        let (low, high) = values
            .fold((f64::MAX, 1e-9_f64), |(low, high), value| (low.min(value.max(1e-9)), high.max(value)));
        if is_log || high > 5.0 * low {
            let margin = (high / low).powf(0.04).max(1.25);
            return Self { low: low / margin, high: high * margin, is_log: true };
        }
        let margin = (0.08 * (high - low)).max(0.01 * high);
        Self { low: low - margin, high: high + margin, is_log: false }
    }

    fn share(&self, value: f64) -> f64 {
        let scale = |value: f64| if self.is_log { value.max(1e-9).ln() } else { value };
        (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))
    }

    fn ticks(&self) -> Vec<f64> {
        let round = |factors: &'static [f64]| {
            (-10..12).flat_map(move |power| factors.iter().map(move |f| f * 10_f64.powi(power)))
        };
        let inside = |value: &f64| (self.low..=self.high).contains(value);
        if self.is_log && self.high > 3.0 * self.low {
            return round(if self.high > 200.0 * self.low { &[1.0] } else { &[1.0, 2.0, 5.0] })
                .filter(inside)
                .collect();
        }
        let step =
            round(&[1.0, 2.0, 5.0]).find(|step| (self.high - self.low) / step <= 7.0).unwrap_or(self.high);
        (0..9).map(|index| ((self.low / step).floor() + f64::from(index)) * step).filter(inside).collect()
    }
}

impl Panel {
    fn place(&self, x: f64, y: f64) -> (f64, f64) {
        (self.left + PANEL.0 * self.x.share(x), TOP + PANEL.1 * (1.0 - self.y.share(y)))
    }

    fn line(&self, points: &[(f64, f64)], stroke: &str) -> String {
        let points: Vec<_> =
            points.iter().map(|&(x, y)| self.place(x, y)).map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        format!(r#"<polyline points="{}" fill="none" {stroke}/>"#, points.join(" "))
    }

    fn frame(&self, title: &str, x_label: &str, y_label: &str, parts: &mut Vec<String>) {
        const GRID: &str = r##"stroke="#e4e4e4""##;
        let (left, (width, height), Panel { x, y, .. }) = (self.left, PANEL, self);
        for tick in x.ticks() {
            parts.push(self.line(&[(tick, y.low), (tick, y.high)], GRID));
            parts.push(text(self.place(tick, y.low).0, TOP + height + 18.0, "middle", &number(tick)));
        }
        for tick in y.ticks() {
            parts.push(self.line(&[(x.low, tick), (x.high, tick)], GRID));
            parts.push(text(left - 8.0, self.place(x.low, tick).1 + 4.0, "end", &number(tick)));
        }
        parts.extend([
            format!(r##"<rect x="{left}" y="{TOP}" width="{width}" height="{height}" fill="none" stroke="#888"/>"##),
            format!(r#"<text x="{left}" y="{}" font-size="14">{title}</text>"#, TOP - 10.0),
            text(left + width / 2.0, TOP + height + 38.0, "middle", x_label),
            format!(r#"<g transform="translate({} {}) rotate(-90)">{}</g>"#, left - 58.0, TOP + height / 2.0, text(0.0, 0.0, "middle", y_label)),
        ]);
    }
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{words}</text>"#)
}

/// Without the noise of binary fractions.
fn number(value: f64) -> String {
    ((value * 1e6).round() / 1e6).to_string()
}
