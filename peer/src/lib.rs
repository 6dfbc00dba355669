//! Fetches, verifies, stores and serves blocks. Internal to strew.
//!
//! Each folder uses only those above it:
//!
//! | Folder | Holds |
//! |---|---|
//! | [`transfer`] | Which block to ask of whom, and whom to serve. No I/O |
//! | [`blocks`] | Buffers, recent blocks and compression |
//! | [`ingest`] | How an input becomes blocks and pages, and the sender's talk with the tracker. No I/O |
//! | [`disk`] | Stores and their jobs, on real disks or in memory |
//! | [`content`] | One content's bytes: verifying, writing, reading and reusing them |
//! | [`local`] | The socket on which programs reach the daemon |
//! | [`node`] | All that a peer decides about its copies, dests and programs. No I/O |
//! | `links` | Transfers over QUIC and TCP |
//! | [`origin`], [`daemon`] | tokio: they turn the actions of a sender and of a node into I/O |

pub mod blocks;
pub mod content;
pub mod daemon;
pub mod disk;
pub mod ingest;
mod links;
pub mod local;
pub mod node;
pub mod origin;
pub mod transfer;

pub use self::disk::delete;
