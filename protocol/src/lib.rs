//! What strew's parts agree on: ids, manifests, wire messages, keys and QUIC endpoints.
//!
//! Internal to strew. The stable interfaces are the command line and the `strew` crate.

pub mod block;
pub mod checkup;
pub mod control;
pub mod database;
pub mod dest;
pub mod endpoint;
pub mod features;
pub mod frame;
pub mod gauges;
pub mod hash;
pub mod keys;
pub mod link;
pub mod listing;
pub mod manifest;
pub mod name;
pub mod selector;
pub mod session;
pub mod signing;
pub mod small_file;
pub mod spec;
pub mod threads;
pub mod units;

/// A point on one process's clock, or a span of it. State machines get it as an argument.
pub type Seconds = f64;

/// A value that a user typed or a remote sent, and that breaks a rule. The text says which.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// Returns early with an [`Invalid`].
#[macro_export]
macro_rules! invalid {
    ($($text:tt)*) => { return Err($crate::Invalid(format!($($text)*)).into()) };
}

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

/// A panic ends the process, so no lock is ever seen poisoned.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Text from the network, fit for a terminal or a log.
pub fn printable(text: impl AsRef<str>) -> String {
    const CHARS_MAX: usize = 2000;
    text.as_ref().chars().filter(|c| !c.is_control()).take(CHARS_MAX).collect()
}
