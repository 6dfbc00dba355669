//! Carries transfers over QUIC and TCP: connections, their links and lanes, and the rate limits.

mod blocks;
mod connections;
mod driver;
mod lanes;
mod limits;
mod link;
mod meters;
mod reuse;
mod round_trip;
mod tcp;

use std::{io, panic, sync::Arc};

use tokio::runtime;

pub use self::{
    connections::{Connections, Detours, Incoming},
    driver::{Handle, Host, Start},
    lanes::LANES_MAX,
    limits::{Limit, Limits},
    meters::Meters,
    reuse::OpenReuse,
    tcp::Tcp,
};
use crate::content::Content;

/// Runs work that blocks on the threads of one disk, so that it holds up no other.
pub async fn on_disk<T: Send + 'static>(
    disk: &runtime::Handle,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    match disk.spawn_blocking(work).await {
        Ok(value) => value,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The threads are shutting down, and this task is dropped next.
        Err(_) => std::future::pending().await,
    }
}

/// Starts writing back, if enough has been written since the last time.
pub fn write_back_if_due(disk: &runtime::Handle, content: &Arc<Content>) {
    if content.is_write_back_due() {
        let content = content.clone();
        disk.spawn_blocking(move || content.write_back());
    }
}

/// In a library, a panic ends only its thread, and whoever waits for that must hear of it.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> io::Result<T> {
    panic::catch_unwind(panic::AssertUnwindSafe(work)).map_err(|_| io::Error::other(PANIC))
}

const PANIC: &str = "strew has panicked, which is a bug in it";
