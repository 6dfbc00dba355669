//! Decides which blocks to compress: those for which it pays, while the link is slower than the
//! compressor.

use strew_protocol::{Seconds, spec::Compress};

/// The part of one core that compression may take. Blocks beyond that go as they are.
const CORE_SHARE: f64 = 0.5;
const BUDGET_MAX: Seconds = 0.02;
/// The verdict on the link's speed is taken over this many blocks.
const SAMPLE_BLOCKS: u32 = 64;
const SKIP_MAX: u32 = 64;
const REST_MAX: Seconds = 8.0;

pub struct Compression {
    mode: Compress,
    /// Compressor time in hand.
    budget: Seconds,
    budget_at: Seconds,
    /// After a block that did not shrink, ever more are left untried.
    skip: u32,
    next_skip: u32,
    seen: u32,
    unaffordable: u32,
    resting_until: Seconds,
    next_rest: Seconds,
}

impl Compression {
    pub fn new(mode: Compress) -> Self {
        Self {
            mode,
            budget: 0.0,
            budget_at: 0.0,
            skip: 0,
            next_skip: 1,
            seen: 0,
            unaffordable: 0,
            resting_until: 0.0,
            next_rest: 0.25,
        }
    }

    /// Whether to compress the block that is about to be sent.
    pub fn tries(&mut self, now: Seconds) -> bool {
        if self.mode != Compress::Auto || now < self.resting_until {
            return self.mode == Compress::On;
        }
        if self.skip > 0 {
            self.skip -= 1;
            return false;
        }
        self.budget =
            (self.budget + CORE_SHARE * (now - std::mem::replace(&mut self.budget_at, now))).min(BUDGET_MAX);
        self.seen += 1;
        self.unaffordable += u32::from(self.budget <= 0.0);
        if self.seen == SAMPLE_BLOCKS {
            // The link outruns the compressor, so the CPU is better spent on sending.
            if self.unaffordable > SAMPLE_BLOCKS / 2 {
                (self.resting_until, self.next_rest) =
                    (now + self.next_rest, REST_MAX.min(2.0 * self.next_rest));
            }
            (self.seen, self.unaffordable) = (0, 0);
        }
        self.budget > 0.0
    }

    /// Takes note of a try, and returns whether to send its result.
    pub fn keeps(&mut self, bytes: usize, compressed_bytes: usize, seconds: Seconds) -> bool {
        let pays = compressed_bytes <= bytes - bytes.div_ceil(16);
        self.budget -= seconds;
        (self.skip, self.next_skip) =
            if pays { (0, 1) } else { (self.next_skip, SKIP_MAX.min(2 * self.next_skip)) };
        pays
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of 10,000 blocks that is tried, when each takes the compressor a millisecond.
    fn tried(mode: Compress, wire_seconds: Seconds, compressed_bytes: usize) -> f64 {
        let mut compression = Compression::new(mode);
        let send = |block: u32| {
            compression
                .tries(1.0 + f64::from(block) * wire_seconds)
                .then(|| compression.keeps(1000, compressed_bytes, 0.001))
        };
        (0..10_000).filter_map(send).count() as f64 / 10_000.0
    }

    #[test]
    fn auto_compresses_only_what_shrinks_and_only_on_a_slow_link() {
        assert_eq!(tried(Compress::Auto, 0.01, 300), 1.0);
        assert!(tried(Compress::Auto, 0.01, 1000) < 0.02);
        assert!(tried(Compress::Auto, 0.0002, 300) < 0.02);
        assert_eq!((tried(Compress::On, 0.0002, 300), tried(Compress::Off, 0.01, 300)), (1.0, 0.0));
    }
}
