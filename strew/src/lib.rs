//! Puts a file or a directory on N machines in the time of one copy.
//!
//! A [`Broadcast`] is a tiny handle to a read-only value. Each node fetches the value on first use, from the nodes
//! that have it, however many tasks ask.
//!
//! ```no_run
//! use std::collections::HashMap;
//! use strew::{Broadcast, Client, Config};
//!
//! # async fn run() -> Result<(), strew::Error> {
//! let cluster = Client::connect(Config::from_env()?).await?;
//! let words = cluster.broadcast(&HashMap::from([("one".to_owned(), 1)])).await?;
//! let text = words.to_string(); // or any serde format
//!
//! // In another process, on any node:
//! let words: Broadcast<HashMap<String, u32>> = text.parse()?;
//! assert_eq!(words.value(&cluster).await?["one"], 1);
//! # Ok(()) }
//! ```
//!
//! Files and directories go by path.
//!
//! ```no_run
//! # async fn run(cluster: strew::Client) -> Result<(), strew::Error> {
//! let sending = cluster.send("./checkpoint", "llm/policy", "pool=gpu").keep(3);
//! let sent = sending.progress(|progress| eprintln!("{} bytes", progress.bytes)).await?;
//!
//! let policy = cluster.get("llm/policy").await?;
//! println!("version {} is in {}", sent.version, policy.path().display());
//! # Ok(()) }
//! ```
//!
//! With `default-features = false`, the crate has only this client: no command line, no web UI and no simulator.

#![warn(missing_docs)]

#[cfg(feature = "cli")]
mod cli;
#[cfg(feature = "cli")]
mod tabs;

pub use strew_client::{
    Broadcast, Client, Config, Delivery, Error, ErrorKind, Fetched, Get, Progress, Remove, SendPath, Sent,
    Switch, Version, Watch,
};

/// Tabs of your own in a daemon's web UI. [`main_with_ui`] gives you the [`Ui`](ui::Ui).
#[cfg(feature = "cli")]
pub mod ui {
    pub use strew_ui::{AttachError, Problem, Request, Tab, Ui};
}

/// Runs the `strew` command with this process's arguments. Call it first in `main`, outside any async runtime.
///
/// If the command serves a web UI, `started` gets that on a thread of its own, and may keep it to attach and
/// detach tabs at any time.
#[cfg(feature = "cli")]
pub fn main_with_ui(started: impl FnOnce(ui::Ui) + Send + 'static) -> std::process::ExitCode {
    cli::main(Box::new(started))
}
