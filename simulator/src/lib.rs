//! A discrete-event network that drives the tracker's and the peer's own decision code.
//!
//! It models links, disks and failures, and holds no copy of any algorithm. Internal to strew.

mod bound;
mod check;
pub mod clusters;
pub mod faults;
mod network;
mod scenario;
pub mod whole;
mod world;

pub use bound::Bottleneck;
pub use scenario::{Fault, Host, Incident, Scenario};
pub use world::{Failure, Outcome, run, run_in_a_row};
