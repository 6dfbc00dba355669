//! A discrete-event network that drives the tracker's and the peer's own decision code.
//!
//! It models links, disks and failures, and holds no copy of any algorithm. Internal to strew.

mod check;
pub mod faults;
mod network;
mod scenario;
mod world;

pub use scenario::{Fault, Host, Incident, Scenario};
pub use world::{Failure, Outcome, run};
