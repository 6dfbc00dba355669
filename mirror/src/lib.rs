//! Serves a Hub and registries to stock clients, with one download for the cluster. Internal to strew.
//!
//! | Part | Holds |
//! |---|---|
//! | [`name`], [`messages`] | What a request asks for, and what a node and the tracker say about it |
//! | [`memory`] | Which answers are remembered, and when the upstream is asked again. No I/O |
//! | [`resolver`] | In the tracker's process: asks the upstreams what names mean |
//! | [`server`] | In a peer's process: HTTP for clients, and the download of an object |
//!
//! An object's way through the swarm is the peer's and the tracker's own business: see [`strew_protocol::object`].

pub mod memory;
pub mod messages;
pub mod name;
mod place;
pub mod resolver;
pub mod server;
