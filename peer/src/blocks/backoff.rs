//! Spaces out a search that keeps finding nothing.

const SKIP_MAX: u32 = 64;

/// Each miss in a row lets one more chance go. So `b` unrelated blocks cost about `√(2b)` tries, and as many
/// blocks are lost when related ones follow.
#[derive(Default)]
pub struct Backoff {
    misses: u32,
    skip: u32,
}

impl Backoff {
    pub fn tries(&mut self) -> bool {
        let tries = self.skip == 0;
        self.skip = self.skip.saturating_sub(1);
        tries
    }

    pub fn record(&mut self, is_hit: bool) {
        self.misses = if is_hit { 0 } else { SKIP_MAX.min(self.misses + 1) };
        // One miss is what any edit of a block's size costs.
        self.skip = self.misses.saturating_sub(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn misses_make_tries_rare_and_a_hit_ends_that() {
        let mut backoff = Backoff::default();
        let mut tries = |is_hit: bool| {
            (0..1000).filter(|_| backoff.tries().then(|| backoff.record(is_hit)).is_some()).count()
        };
        assert!((30..60).contains(&tries(false)));
        assert!(tries(true) > 950);
    }
}
