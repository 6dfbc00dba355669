//! The one setting from which every count of threads, sockets and lanes follows.

use std::{env, sync::OnceLock, thread};

use crate::{Invalid, invalid};

pub const VARIABLE: &str = "STREW_THREADS";
const COUNT_MAX: usize = 1024;

static COUNT: OnceLock<usize> = OnceLock::new();

/// Takes the variable's value from wherever the caller has found it. It must come before any other call here.
pub fn configure(text: &str) -> Result<(), Invalid> {
    let count = parse(text)?;
    COUNT.get_or_init(|| count);
    Ok(())
}

/// How many threads may be busy at once: the setting, or else one for each core.
pub fn count() -> usize {
    *COUNT.get_or_init(|| {
        let cores = || thread::available_parallelism().map_or(1, usize::from).min(COUNT_MAX);
        from_environment(VARIABLE).unwrap_or_else(cores)
    })
}

/// Half of the threads drive QUIC. More would spend their time waking each other.
pub fn for_network() -> usize {
    from_environment("TOKIO_WORKER_THREADS").unwrap_or(count().div_ceil(2))
}

/// The other half read and hash what is sent.
pub fn for_hashing() -> usize {
    count().div_ceil(2)
}

/// The most that may wait for disks at once. They are started only as they are needed.
pub fn for_disks() -> usize {
    (2 * count()).max(64)
}

fn from_environment(variable: &str) -> Option<usize> {
    parse(&env::var(variable).ok()?).ok()
}

fn parse(text: &str) -> Result<usize, Invalid> {
    match text.trim().parse() {
        Ok(count @ 1..=COUNT_MAX) => Ok(count),
        _ => invalid!("{VARIABLE} is a number from 1 to {COUNT_MAX}, and not {text:?}"),
    }
}
