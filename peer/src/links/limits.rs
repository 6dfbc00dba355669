//! The rate limits that a transfer's blocks wait for: its own, and the node's.

use std::sync::{Arc, Mutex};

use strew_protocol::lock;
use strew_transport::Clock;

use crate::transfer::Pacer;

#[derive(Clone, Default)]
pub struct Limits {
    pub upload: Limit,
    pub download: Limit,
}

/// Clones share their pacers.
#[derive(Clone, Default)]
pub struct Limit(Vec<(Clock, Arc<Mutex<Pacer>>)>);

impl Limits {
    /// These limits, and further ones in bytes per second.
    pub fn and(&self, upload: Option<u64>, download: Option<u64>) -> Self {
        let and = |Limit(pacers): &Limit, rate: Option<u64>| {
            let new = rate.map(|rate| (Clock::start(), Arc::new(Mutex::new(Pacer::new(rate)))));
            Limit(pacers.iter().cloned().chain(new).collect())
        };
        Self { upload: and(&self.upload, upload), download: and(&self.download, download) }
    }
}

impl Limit {
    /// Under a limit, a block moves in parts.
    pub fn part_bytes(&self) -> usize {
        if self.0.is_empty() { usize::MAX } else { 64 << 10 }
    }

    /// The narrowest comes first, so that the node's rate is booked only for bytes that are due.
    pub async fn pass(&self, bytes: usize) {
        for (clock, pacer) in self.0.iter().rev() {
            let at = lock(pacer).book(bytes, clock.now());
            while clock.now() < at {
                tokio::time::sleep_until(clock.instant(at)).await;
            }
        }
    }
}
