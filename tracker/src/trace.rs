//! What the tracker notes of a broadcast's progress, mostly to show it.

use std::collections::VecDeque;

use strew_protocol::{Seconds, control::Summary, gauges::BlockMap, spec::NodeId};

const SAMPLES_MAX: usize = 240;
/// Blocks are counted when they are whole, so a rate over fewer reports would jump past a limit.
const REPORTS_KEPT: usize = 7;
/// A node reports each second, so an older rate no longer holds.
const RATE_LIFETIME: Seconds = 3.0;

/// Of one member.
#[derive(Default)]
pub struct Trace {
    pub map: BlockMap,
    /// The last that it was given. They stay when it has finished.
    pub sources: Vec<NodeId>,
    pub joined_at: Option<Seconds>,
    /// When it last held more than before.
    pub gained_at: Seconds,
    pub reported_at: Seconds,
    rate: f64,
    pub reports: Reports,
    pub head_start: HeadStart,
}

/// What a member had done under an earlier tracker, before the time that this one counts from.
#[derive(Default)]
pub enum HeadStart {
    #[default]
    None,
    /// Its first report will tell.
    Unknown,
    Known(Summary),
}

/// A member's last reports, the oldest first.
#[derive(Default)]
pub struct Reports(VecDeque<(Seconds, Summary)>);

/// How fast a member has lately been, in bytes per second.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Pace {
    /// As the bytes have crossed the network.
    pub fetched: f64,
    /// The content that they have become, which is more if they were compressed.
    pub arrived: f64,
    /// That and what it has reused, if it keeps finding bytes to reuse.
    pub with_reuse: Option<f64>,
}

/// Bytes per second over all members. The longer it runs, the coarser it gets.
#[derive(Default)]
pub struct Throughput {
    pub samples: Vec<(Seconds, f64)>,
    pending: Vec<f64>,
    halvings: u32,
}

impl Trace {
    pub fn join(&mut self, now: Seconds) {
        self.joined_at.get_or_insert(now);
        self.gained_at = now;
        self.reported_at = now;
        // A node that joins again may have gone on counting, or may start from nothing.
        self.reports = Reports::default();
    }

    pub fn gain(&mut self, bytes: u64, now: Seconds) {
        self.rate = bytes as f64 / (now - self.reported_at).max(0.5);
        self.reported_at = now;
        if bytes > 0 {
            self.gained_at = now;
        }
    }

    pub fn rate(&self, now: Seconds) -> f64 {
        if now - self.reported_at < RATE_LIFETIME { self.rate } else { 0.0 }
    }
}

impl Reports {
    pub fn add(&mut self, summary: Summary, now: Seconds) {
        if self.0.len() == REPORTS_KEPT {
            self.0.pop_front();
        }
        self.0.push_back((now, summary));
    }

    pub fn pace(&self, now: Seconds) -> Pace {
        let Some(&(last_at, last)) = self.0.back().filter(|&&(at, _)| now - at < RATE_LIFETIME) else {
            return Pace::default();
        };
        let rate_since = |position: usize, count: fn(Summary) -> u64| {
            let (at, earlier) = self.0[position];
            count(last).saturating_sub(count(earlier)) as f64 / (last_at - at).max(1.0)
        };
        let reused_bytes = |position: usize| self.0[position].1.reused_bytes;
        let reusing_since = self.0.len().checked_sub(3).filter(|&start| {
            reused_bytes(start) < reused_bytes(start + 1) && reused_bytes(start + 1) < last.reused_bytes
        });
        Pace {
            fetched: rate_since(0, |summary| summary.fetched_bytes),
            arrived: rate_since(0, |summary| summary.held_bytes.saturating_sub(summary.reused_bytes)),
            with_reuse: reusing_since.map(|start| rate_since(start, |summary| summary.held_bytes)),
        }
    }
}

impl Throughput {
    pub fn add(&mut self, seconds: Seconds, rate: f64) {
        self.pending.push(rate);
        if self.pending.len() < 1 << self.halvings {
            return;
        }
        self.samples.push((seconds, self.pending.iter().sum::<f64>() / self.pending.len() as f64));
        self.pending.clear();
        if self.samples.len() == SAMPLES_MAX {
            self.samples = self.samples.as_chunks().0.iter().map(|[a, b]| (b.0, (a.1 + b.1) / 2.0)).collect();
            self.halvings += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each report is what is held, fetched and reused, a second after the one before.
    fn pace_after(counts: &[(u64, u64, u64)]) -> Pace {
        let mut reports = Reports::default();
        for (second, &(held_bytes, fetched_bytes, reused_bytes)) in (1..).zip(counts) {
            reports.add(
                Summary { held_bytes, fetched_bytes, reused_bytes, ..Summary::default() },
                second.into(),
            );
        }
        reports.pace(counts.len() as f64)
    }

    #[test]
    fn reused_bytes_are_no_part_of_a_rate() {
        let pace = |fetched, arrived, with_reuse| Pace { fetched, arrived, with_reuse };
        // The first report may hold all that was fetched under an earlier tracker.
        assert_eq!(pace_after(&[(9000, 9000, 0)]), pace(0.0, 0.0, None));
        assert_eq!(pace_after(&[(0, 0, 0), (9010, 10, 9000), (9020, 20, 9000)]), pace(10.0, 10.0, None));
        // Compressed blocks, and then differences.
        assert_eq!(pace_after(&[(0, 0, 0), (30, 10, 0), (60, 20, 0)]), pace(10.0, 30.0, None));
        assert_eq!(pace_after(&[(0, 0, 0), (500, 10, 490), (1000, 20, 980)]), pace(10.0, 10.0, Some(500.0)));
    }

    #[test]
    fn a_long_broadcast_keeps_its_whole_span_in_few_samples() {
        let mut throughput = Throughput::default();
        (1..=10_240).for_each(|second| throughput.add(second.into(), f64::from(second % 2)));
        assert_eq!(throughput.samples.len(), 160);
        assert_eq!((throughput.samples[0], throughput.samples[159]), ((64.0, 0.5), (10_240.0, 0.5)));
    }
}
