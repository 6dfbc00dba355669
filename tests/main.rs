//! The whole product: real processes, and real QUIC on loopback.

mod bad_input;
mod cluster;
mod commands;
mod get;
mod send;
mod sim;
mod versions;
