//! How strew's processes reach each other: keys, TLS, QUIC endpoints, and the session with a tracker. Internal to strew.

mod clock;
pub mod endpoint;
pub mod frames;
pub mod keys;
mod proof;
pub mod quic;
pub mod session;

pub use self::{
    clock::Clock,
    proof::{is_proven, prove},
};
