//! Blocks in memory: their buffers, the recent ones, and when to compress them.

mod buffers;
mod compression;
mod recent;

pub use self::{
    buffers::{Buffer, Pool},
    compression::Compression,
    recent::{Allowance, CachedBlock, RecentBlocks},
};
