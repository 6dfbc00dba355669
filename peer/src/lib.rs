//! Fetches, verifies, stores and serves blocks.
//!
//! [`transfer`] decides and does no I/O. [`daemon`] and [`origin`] drive it over QUIC. Internal to
//! strew.

mod body;
mod buffers;
mod connections;
mod content;
pub mod daemon;
mod driver;
pub mod kept;
mod lanes;
mod limits;
mod link;
pub mod local;
pub mod meters;
pub mod origin;
mod reuse;
mod store;
pub mod transfer;

use strew_protocol::lock;

pub use self::store::delete;

/// Runs hashing or disk work off the threads that drive QUIC.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(value) => value,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and drops this task next.
        Err(_) => std::future::pending().await,
    }
}
