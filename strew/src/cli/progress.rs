//! A bar on a terminal, and an occasional plain line elsewhere.

use std::{
    io::IsTerminal,
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};

use super::{output, units};

const LINE_INTERVAL: Duration = Duration::from_secs(5);

pub struct Progress {
    bar: Option<ProgressBar>,
    started: Instant,
    printed: Instant,
}

impl Progress {
    pub fn new() -> Self {
        let style =
            ProgressStyle::with_template("{bar:24.cyan/blue} {wide_msg}").expect("the template is valid");
        let bar = std::io::stderr().is_terminal().then(|| ProgressBar::new(1000).with_style(style));
        Self { bar, started: Instant::now(), printed: Instant::now() }
    }

    /// Of the `bytes` that are there, the rate counts only those that are not `reused_bytes`.
    pub fn show(&mut self, bytes: u64, reused_bytes: u64, size: Option<u64>, remark: &str) {
        let amount = match size {
            Some(size) => format!("{} of {}", units::size(bytes), units::size(size)),
            None => units::size(bytes),
        };
        let reused = match reused_bytes {
            0 => String::new(),
            _ => format!(" ({} reused)", units::size(reused_bytes)),
        };
        let rate = units::rate(bytes.saturating_sub(reused_bytes), self.started.elapsed().as_secs_f64());
        let text = format!("{amount}{reused}, {rate}{remark}");
        self.show_share(size.map_or(0.0, |size| bytes as f64 / size as f64), text);
    }

    pub fn show_share(&mut self, share: f64, text: String) {
        if let Some(bar) = &self.bar {
            bar.set_position((share * 1000.0) as u64);
            bar.set_message(text);
        } else if self.printed.elapsed() >= LINE_INTERVAL {
            self.printed = Instant::now();
            output::note(&text);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }
}
