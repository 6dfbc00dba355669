//! Measures one direction of the node's link, to tell how many blocks keep it busy.

use strew_protocol::{
    Seconds,
    link::REQUESTS_MAX,
    spec::{BlockSize, Plan},
};

/// Caps the memory that blocks on their way can take.
const WINDOW_BYTES_MAX: usize = 32 << 20;
/// What the two ends add to a round trip as they hand a block from thread to thread.
const HANDLING: Seconds = 0.001;
/// How far one sample moves an average.
const GAIN: f64 = 1.0 / 8.0;

pub struct Pipe {
    delivered: u64,
    /// Blocks per second.
    rate: f64,
    /// The bandwidth-delay product, in blocks.
    product: f64,
    /// Follows the median, so that a few slow links do not move it.
    latency: Option<Seconds>,
    window_max: f64,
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

impl Pipe {
    pub fn new(block_size: BlockSize) -> Self {
        let window_max = (WINDOW_BYTES_MAX / block_size.bytes()).min(REQUESTS_MAX / 2) as f64;
        Self { delivered: 0, rate: 0.0, product: 0.0, latency: None, window_max }
    }

    pub fn start(&self, now: Seconds) -> Start {
        Start { at: now, delivered: self.delivered }
    }

    /// Returns how long the block took beyond the round trip, in blocks at the current rate.
    pub fn finish(&mut self, start: Start, link: &mut LinkLatency, now: Seconds) -> f64 {
        self.delivered += 1;
        let sample = (now - start.at).max(1e-6);
        let delay = (link.round_trip + HANDLING).min(sample);
        link.mean = Some(link.mean.map_or(sample, |mean| mean + (sample - mean) / 4.0));
        let rate = (self.delivered - start.delivered) as f64 / sample;
        self.rate += GAIN * (rate - self.rate);
        self.product += GAIN * (rate * delay - self.product);
        // Early samples count for more: the first ones often come in a burst.
        let step = 1.0 + GAIN.max(4.0 / self.delivered as f64);
        self.latency = Some(self.latency.map_or(sample, |median| sample.clamp(median / step, median * step)));
        self.rate * (sample - delay)
    }

    /// Twice the product, so that a window which is the limit grows, and `queued` blocks more.
    pub fn window(&self, queued: f64) -> f64 {
        (queued + 2.0 * self.product).min(self.window_max)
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

/// How many uploads may wait in queues.
///
/// Too few, and the uplink idles while they wait at their leechers. Too many, and they wait in our
/// own uplink, as do our requests behind them. The quickest of a few uploads has waited nowhere
/// else, so it shows our own queue, and that is held to a few blocks.
pub struct Slack {
    pub blocks: f64,
    range: (f64, f64),
    least: f64,
    samples: u32,
}

impl Slack {
    const FIRST: f64 = 8.0;
    const LEAST: f64 = 2.0;
    const MOST: f64 = 12.0;
    const OWN_QUEUE: f64 = 5.0;
    const SAMPLES: u32 = 8;

    /// An origin has no requests to delay, and nothing makes up for its idle time, so it takes the most.
    pub fn new(plan: &Plan, is_origin: bool) -> Self {
        let most = Self::MOST.min(plan.breadth() as f64);
        let range = (if is_origin { most } else { Self::LEAST }, most);
        Self { blocks: Self::FIRST.clamp(range.0, range.1), range, least: f64::INFINITY, samples: 0 }
    }

    /// `waited` is what [`Pipe::finish`] returned.
    pub fn observe(&mut self, waited: f64) {
        self.least = self.least.min(waited);
        self.samples += 1;
        if self.samples == Self::SAMPLES {
            self.blocks =
                (self.blocks + (Self::OWN_QUEUE - self.least) / 2.0).clamp(self.range.0, self.range.1);
            (self.least, self.samples) = (f64::INFINITY, 0);
        }
    }
}
