//! What strew's parts agree on: ids, manifests, names, and messages with their versions.
//!
//! Internal to strew. The stable interfaces are the command line and the `strew` crate.

pub mod block;
pub mod checkup;
pub mod control;
pub mod data_folder;
pub mod dest;
pub mod digest;
pub mod features;
pub mod frame;
pub mod gauges;
pub mod hash;
pub mod history;
pub mod keys;
pub mod link;
pub mod listing;
pub mod manifest;
pub mod name;
pub mod object;
pub mod selector;
pub mod signing;
pub mod small_file;
pub mod spec;
pub mod threads;
pub mod times;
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

/// A panic ends the process, so no lock is ever seen poisoned.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Text from the network, fit for a terminal or a log.
pub fn printable(text: impl AsRef<str>) -> String {
    const CHARS_MAX: usize = 2000;
    text.as_ref().chars().filter(|c| !c.is_control()).take(CHARS_MAX).collect()
}
