//! Blocks in memory: their buffers, the recent ones, their encodings, and when to use those.

mod allowance;
mod backoff;
mod buffers;
mod compression;
mod deltas;
pub mod encoding;
mod recent;

pub use self::{
    allowance::Allowance,
    backoff::Backoff,
    buffers::{Buffer, Pool},
    compression::Compression,
    deltas::RecentDeltas,
    recent::{CachedBlock, RecentBlocks},
};
