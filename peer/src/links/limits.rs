//! The rate limits that a transfer's blocks wait for: its own, and the node's.

use std::{
    pin::pin,
    sync::{Arc, Mutex},
};

use strew_protocol::{control::Rates, lock};
use strew_transport::Clock;
use tokio::{sync::Notify, time};

use crate::transfer::Pacer;

const PART_BYTES: usize = 64 << 10;

#[derive(Clone, Default)]
pub struct Limits {
    pub upload: Limit,
    pub download: Limit,
}

/// Clones share their throttles.
#[derive(Clone, Default)]
pub struct Limit(Vec<Arc<Throttle>>);

/// A rate that can change while bytes wait for it.
struct Throttle {
    clock: Clock,
    /// With its rate. `None` lets everything pass.
    pacer: Mutex<Option<(u64, Pacer)>>,
    changed: Notify,
}

impl Limits {
    /// A node's limits, which [`Self::set`] can change.
    pub fn adjustable(rates: Rates) -> Self {
        Self {
            upload: Limit(vec![Throttle::new(rates.max_upload)]),
            download: Limit(vec![Throttle::new(rates.max_download)]),
        }
    }

    /// These limits, and a further one in each direction, in bytes per second.
    pub fn and(&self, rate: Option<u64>) -> Self {
        let mut limits = self.clone();
        if rate.is_some() {
            limits.upload.0.push(Throttle::new(rate));
            limits.download.0.push(Throttle::new(rate));
        }
        limits
    }

    /// Changes a node's limits, also for the transfers that have been given them.
    pub fn set(&self, rates: Rates) {
        self.upload.0[0].set(rates.max_upload);
        self.download.0[0].set(rates.max_download);
    }
}

impl Limit {
    /// Under a limit, a block moves in parts.
    pub fn part_bytes(&self) -> usize {
        let is_limited = self.0.iter().any(|throttle| lock(&throttle.pacer).is_some());
        if is_limited { PART_BYTES } else { usize::MAX }
    }

    /// The narrowest comes first, so that the node's rate is booked only for bytes that are due.
    pub async fn pass(&self, bytes: usize) {
        for throttle in self.0.iter().rev() {
            throttle.pass(bytes).await;
        }
    }
}

impl Throttle {
    fn new(rate: Option<u64>) -> Arc<Self> {
        let throttle = Self { clock: Clock::start(), pacer: Mutex::new(None), changed: Notify::new() };
        throttle.set(rate);
        throttle.into()
    }

    fn set(&self, rate: Option<u64>) {
        let mut pacer = lock(&self.pacer);
        if pacer.as_ref().map(|&(old, _)| old) != rate {
            *pacer = rate.map(|rate| (rate, Pacer::new(rate)));
            self.changed.notify_waiters();
        }
    }

    /// Bytes that wait when the rate changes are booked anew, since their turn at the old one may be far off.
    async fn pass(&self, bytes: usize) {
        loop {
            let changed = pin!(self.changed.notified());
            let booked = lock(&self.pacer).as_mut().map(|(_, pacer)| pacer.book(bytes, self.clock.now()));
            let Some(at) = booked else { return };
            let turn = async {
                while self.clock.now() < at {
                    time::sleep_until(self.clock.instant(at)).await;
                }
            };
            tokio::select! {
                biased;
                () = turn => return,
                () = changed => {}
            }
        }
    }
}
