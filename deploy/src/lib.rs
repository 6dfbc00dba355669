//! Ships a program through the swarm, and runs it.
//!
//! [`master::Master`] and [`worker::Worker`] decide and do no I/O. The first plugs into the tracker's
//! daemon, and [`runner`] drives the second beside a peer. Internal to strew.

pub mod app;
pub mod master;
pub mod messages;
pub mod results;
pub mod runner;
#[cfg(test)]
mod tests;
pub mod worker;
