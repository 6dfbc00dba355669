//! A rate limit.

use strew_protocol::Seconds;

/// Time that went unused is made up for, up to this much. It covers late timers and short gaps.
const CATCH_UP: Seconds = 0.05;
/// QUIC adds about this much to each byte of a block.
const FRAMING: f64 = 1.02;

pub struct Pacer {
    seconds_per_byte: Seconds,
    paid_until: Seconds,
}

impl Pacer {
    pub fn new(bytes_per_second: u64) -> Self {
        Self { seconds_per_byte: FRAMING / bytes_per_second.max(1) as f64, paid_until: Seconds::NEG_INFINITY }
    }

    /// Books these bytes behind all earlier ones, and returns when they may go.
    pub fn book(&mut self, bytes: usize, now: Seconds) -> Seconds {
        self.paid_until = self.paid_until.max(now - CATCH_UP) + bytes as f64 * self.seconds_per_byte;
        self.paid_until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_holds_with_late_timers_and_a_pause_earns_no_burst() {
        let (mut pacer, mut now) = (Pacer::new(1_000_000), 0.0_f64);
        for start in [0.0, 100.0] {
            now = now.max(start);
            (0..1000).for_each(|_| now = now.max(pacer.book(10_000, now)) + 0.002);
            assert!((10.0..10.3).contains(&(now - start)), "{}", now - start);
        }
    }
}
