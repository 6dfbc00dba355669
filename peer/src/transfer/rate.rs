//! Measures one direction of the node's link, to tell how many blocks keep it busy.

use strew_protocol::{Seconds, link::REQUESTS_MAX, spec::BlockSize};

/// Caps the memory that blocks on their way can take.
const WINDOW_BYTES_MAX: usize = 32 << 20;
/// What the two ends add to a round trip as they hand a block from thread to thread.
const HANDLING: Seconds = 0.001;
/// How far one sample moves an average.
const GAIN: f64 = 1.0 / 8.0;

pub struct RateEstimator {
    delivered: u64,
    /// Blocks per second.
    rate: f64,
    /// The bandwidth-delay product, in blocks.
    bdp_blocks: f64,
    /// Follows the median, so that a few slow links do not move it.
    latency: Option<Seconds>,
    window_max: f64,
    /// Less than that, if the node is short of memory.
    window_limit: f64,
}

/// When a block set out.
#[derive(Debug, Clone, Copy)]
pub struct Start {
    pub at: Seconds,
    delivered: u64,
}

/// What one link has shown.
#[derive(Debug, Clone, Copy, Default)]
pub struct LinkLatency {
    pub mean: Option<Seconds>,
    /// The least round trip that the transport has seen.
    pub round_trip: Seconds,
}

impl RateEstimator {
    pub fn new(block_size: BlockSize) -> Self {
        let window_max = (WINDOW_BYTES_MAX / block_size.bytes()).min(REQUESTS_MAX / 2) as f64;
        Self { delivered: 0, rate: 0.0, bdp_blocks: 0.0, latency: None, window_max, window_limit: window_max }
    }

    pub fn start(&self, now: Seconds) -> Start {
        Start { at: now, delivered: self.delivered }
    }

    pub fn finish(&mut self, start: Start, link: &mut LinkLatency, now: Seconds) {
        self.delivered += 1;
        let sample = (now - start.at).max(1e-6);
        let delay = (link.round_trip + HANDLING).min(sample);
        link.mean = Some(link.mean.map_or(sample, |mean| mean + (sample - mean) / 4.0));
        let rate = (self.delivered - start.delivered) as f64 / sample;
        self.rate += GAIN * (rate - self.rate);
        self.bdp_blocks += GAIN * (rate * delay - self.bdp_blocks);
        // Early samples count for more: the first ones often come in a burst.
        let step = 1.0 + GAIN.max(4.0 / self.delivered as f64);
        self.latency = Some(self.latency.map_or(sample, |median| sample.clamp(median / step, median * step)));
    }

    /// Twice the product, so that a window which is the limit grows, and `queued` blocks more.
    pub fn window(&self, queued: f64) -> f64 {
        (queued + 2.0 * self.bdp_blocks).min(self.window_limit)
    }

    pub fn limit_window(&mut self, blocks: usize) {
        self.window_limit = self.window_max.min(blocks as f64);
    }

    pub fn window_limit(&self) -> usize {
        self.window_limit as usize
    }

    pub fn window_max(&self) -> usize {
        self.window_max as usize
    }

    pub fn rate(&self) -> f64 {
        self.rate
    }

    /// The usual time from start to finish, or a guess before the first block.
    pub fn latency(&self) -> Seconds {
        self.latency.unwrap_or(0.25)
    }
}
