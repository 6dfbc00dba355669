//! Limits what is on its way through a tunnel. ssh and TCP would queue megabytes, which is many seconds of a slow line.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// As much may be on its way as has arrived in this time. So the window grows on any line with a shorter round trip.
const HORIZON: Duration = Duration::from_millis(500);
const BYTES_MIN: u64 = 128 << 10;

#[derive(Default)]
pub struct Window {
    sent_bytes: u64,
    taken_bytes: u64,
    /// For each recent report, when it came and the count before it.
    reports: VecDeque<(Instant, u64)>,
}

impl Window {
    pub fn has_room(&self) -> bool {
        let recent_bytes = self.reports.front().map_or(0, |(_, before)| self.taken_bytes - before);
        self.sent_bytes - self.taken_bytes < recent_bytes.max(BYTES_MIN)
    }

    pub fn handle_sent(&mut self, bytes: u64) {
        self.sent_bytes += bytes;
    }

    /// `bytes` counts from the start.
    pub fn handle_taken(&mut self, bytes: u64, now: Instant) {
        self.reports.push_back((now, self.taken_bytes));
        self.taken_bytes = bytes.clamp(self.taken_bytes, self.sent_bytes);
        while self.reports.pop_front_if(|(time, _)| now - *time > HORIZON).is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is on its way after 5 s on a line that carries this much in each 10 ms.
    fn queued_bytes(step_bytes: u64) -> u64 {
        let start = Instant::now();
        let mut window = Window::default();
        for step in 0..500 {
            window.handle_taken(window.taken_bytes + step_bytes, start + step * Duration::from_millis(10));
            while window.has_room() {
                window.handle_sent(1000);
            }
        }
        window.sent_bytes - window.taken_bytes
    }

    #[test]
    fn it_holds_half_a_second_of_any_line() {
        assert_eq!(queued_bytes(1000), 132_000);
        assert_eq!(queued_bytes(10_000), 510_000);
        assert_eq!(queued_bytes(1_000_000), 51_000_000);
    }
}
