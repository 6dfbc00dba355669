//! The time that a driver gives its state machines.

use strew_protocol::Seconds;

/// A driver's clock: Unix time at its creation, and monotonic from there.
#[derive(Clone, Copy)]
pub struct Clock {
    started: tokio::time::Instant,
    unix: Seconds,
}

impl Clock {
    pub fn start() -> Self {
        let unix = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { started: tokio::time::Instant::now(), unix: unix.as_secs_f64() }
    }

    pub fn now(&self) -> Seconds {
        self.unix + self.started.elapsed().as_secs_f64()
    }

    /// The instant of `at`, or one an hour from now if that is sooner.
    pub fn instant(&self, at: Seconds) -> tokio::time::Instant {
        let since = (at.min(self.now() + 3600.0) - self.unix).max(0.0);
        self.started + std::time::Duration::from_secs_f64(since)
    }
}
