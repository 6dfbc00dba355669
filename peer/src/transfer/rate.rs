//! Measures one direction of the node's link, to tell how many blocks keep it busy.

use strew_protocol::{Seconds, link::REQUESTS_MAX, spec::BlockSize};

/// What a window may take before its owner has allowed more. A node of 0.1.0 allows no more.
const FIRST_WINDOW_BYTES: usize = 32 << 20;
/// A source may have twice its window on its way, and all of that on one link.
pub const WINDOW_BLOCKS_MAX: usize = REQUESTS_MAX / 2;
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
    /// What the node's memory allows.
    window_limit: usize,
    first_window: usize,
}

/// When a block set out.
#[derive(Debug, Clone, Copy)]
pub struct Start {
    pub at: Seconds,
    delivered: u64,
    /// How many it takes at least.
    round_trips: f64,
}

/// What one link has shown.
#[derive(Debug, Clone, Copy, Default)]
pub struct LinkLatency {
    pub mean: Option<Seconds>,
    /// As the transport tells it.
    pub round_trip: Seconds,
}

pub fn first_window(block_size: BlockSize) -> usize {
    (FIRST_WINDOW_BYTES / block_size.bytes()).min(WINDOW_BLOCKS_MAX)
}

impl RateEstimator {
    pub fn new(block_size: BlockSize) -> Self {
        Self {
            delivered: 0,
            rate: 0.0,
            bdp_blocks: 0.0,
            latency: None,
            window_limit: first_window(block_size),
            first_window: first_window(block_size),
        }
    }

    pub fn start(&self, now: Seconds) -> Start {
        Start { at: now, delivered: self.delivered, round_trips: 1.0 }
    }

    /// An offer takes one round trip to become a request, and the block another.
    pub fn start_offer(&self, now: Seconds) -> Start {
        Start { round_trips: 2.0, ..self.start(now) }
    }

    pub fn finish(&mut self, start: Start, link: &mut LinkLatency, now: Seconds) {
        self.delivered += 1;
        let sample = (now - start.at).max(1e-6);
        let delay = (start.round_trips * link.round_trip + HANDLING).min(sample);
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
        self.wanted_window(queued).min(self.window_limit as f64)
    }

    pub fn wanted_window(&self, queued: f64) -> f64 {
        queued + 2.0 * self.bdp_blocks
    }

    pub fn limit_window(&mut self, blocks: usize) {
        self.window_limit = blocks.min(WINDOW_BLOCKS_MAX);
    }

    pub fn window_limit(&self) -> usize {
        self.window_limit
    }

    /// With the blocks that are overdue, and no longer count for the window.
    pub fn blocks_max(&self) -> usize {
        self.window_limit + self.window_limit.min(self.first_window)
    }

    pub fn delivered(&self) -> u64 {
        self.delivered
    }

    pub fn rate(&self) -> f64 {
        self.rate
    }

    /// The usual time from start to finish, or a guess before the first block.
    pub fn latency(&self) -> Seconds {
        self.latency.unwrap_or(0.25)
    }
}
