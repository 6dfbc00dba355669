//! Knows who is alive, which versions exist, and who leeches from whom. It carries no block bytes.
//!
//! [`Tracker`] decides and does no I/O; [`daemon`] drives it over QUIC. Internal to strew.

mod backlog;
pub mod backup;
mod broadcast;
mod broadcasts;
pub mod daemon;
pub mod database;
mod dest_map;
mod graph;
mod history;
mod lease;
mod membership;
mod outbox;
mod picture;
mod queries;
mod racks;
mod rate_rules;
mod trace;
mod tracker;
mod versions;
pub mod views;
mod watch;

pub use outbox::{Action, Record, SessionId};
pub use tracker::{Conditions, Settings, Tracker, refusal_line};
