//! Blocks in memory: their buffers, the recent ones, and when to compress them.

mod allowance;
mod buffers;
mod compression;
mod recent;

pub use self::{
    allowance::Allowance,
    buffers::{Buffer, Pool},
    compression::Compression,
    recent::{CachedBlock, RecentBlocks},
};
