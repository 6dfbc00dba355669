//! What the tracker notes of a broadcast's progress, mostly to show it.

use strew_protocol::{Seconds, gauges::BlockMap, spec::NodeId};

const SAMPLES_MAX: usize = 240;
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
    reported_at: Seconds,
    rate: f64,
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
        (self.gained_at, self.reported_at) = (now, now);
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

    #[test]
    fn a_long_broadcast_keeps_its_whole_span_in_few_samples() {
        let mut throughput = Throughput::default();
        (1..=10_240).for_each(|second| throughput.add(second.into(), f64::from(second % 2)));
        assert_eq!(throughput.samples.len(), 160);
        assert_eq!((throughput.samples[0], throughput.samples[159]), ((64.0, 0.5), (10_240.0, 0.5)));
    }
}
