//! What identifies a broadcast and its nodes, and the settings that all of them share.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Invalid, Seconds, invalid, signing::PublicKey};

/// A block's position in its content.
pub type Block = u32;

/// With the largest blocks this allows 32 TiB, and keeps a manifest within 512 MiB.
pub const BLOCKS_MAX: u32 = 1 << 24;

/// A broadcast's number. It is random, so that it stays unique when a tracker starts afresh.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BroadcastId(pub u64);

impl fmt::Display for BroadcastId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// A peer or an origin, as derived from its own key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

/// The fixed facts of one broadcast.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub broadcast: BroadcastId,
    /// Signs the manifest's pages.
    pub origin: PublicKey,
    pub plan: Plan,
}

/// The part of a [`Spec`] that the origin chooses.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub block_size: BlockSize,
    pub strategy: Strategy,
    pub max_degree: u32,
    /// What the origin expects to send. Only the seal is binding.
    pub size: Option<u64>,
    /// For a tree, how many files, folders and symlinks to expect.
    pub entries: Option<u64>,
    /// What a disk adds to a tree's size, by giving each entry whole pages.
    pub padding: u64,
    /// The origin reads its input once, and forgets blocks that peers hold.
    pub spooled: bool,
    /// Bytes per second, each way, for each node.
    pub max_rate: Option<u64>,
    pub compress: Compress,
}

impl Plan {
    /// The defaults for content of this size.
    pub fn new(strategy: Strategy, size: Option<u64>) -> Self {
        let max_degree = match strategy {
            Strategy::Swarm => 12,
            Strategy::Tree => 2,
            Strategy::Chain => 1,
            Strategy::Stripes => 4,
            Strategy::Central => u32::MAX,
        };
        Self {
            block_size: BlockSize::fitting(size),
            strategy,
            max_degree,
            size,
            entries: None,
            padding: 0,
            spooled: false,
            max_rate: None,
            compress: Compress::Auto,
        }
    }

    pub fn is_tree(&self) -> bool {
        self.entries.is_some()
    }

    /// How many blocks a node should have on their way at once, at most. Each of them adds to the
    /// delay of every hop, which must stay a small part of the whole.
    pub fn breadth(&self) -> usize {
        self.size.map_or(usize::MAX, |size| (self.block_size.count(size) / 20).max(3) as usize)
    }

    /// How long rate limits alone may keep a node waiting for a whole block. `own_limit` is the node's own.
    pub fn limited_wait(&self, own_limit: Option<u64>) -> Seconds {
        // About this many blocks share the rate before the first of them is whole.
        const BLOCKS_AT_ONCE: f64 = 16.0;
        let limit = self.max_rate.into_iter().chain(own_limit).min();
        limit.map_or(0.0, |limit| BLOCKS_AT_ONCE * self.block_size.bytes() as f64 / limit as f64)
    }

    pub fn check(&self) -> Result<(), Invalid> {
        match (self.strategy, self.max_degree) {
            (_, 0) => invalid!("the max degree must be at least 1"),
            (Strategy::Chain, 2..) => invalid!("a chain has max degree 1; use the tree strategy"),
            (Strategy::Stripes, degree) if degree > Share::COUNT_MAX.into() => {
                invalid!("stripes allows a max degree of at most {}", Share::COUNT_MAX)
            }
            _ => {}
        }
        if self.size.is_some_and(|size| self.block_size.count(size) > BLOCKS_MAX.into()) {
            invalid!("content has at most {BLOCKS_MAX} blocks; use a larger block size");
        }
        Ok(())
    }
}

/// A power of two, stored as its exponent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u8")]
pub struct BlockSize(u8);

impl BlockSize {
    const EXPONENT_MIN: u8 = 14;
    /// A longer stream could collect enough gaps for quinn to close its connection.
    const EXPONENT_MAX: u8 = 21;

    pub fn new(bytes: u64) -> Result<Self, Invalid> {
        Self::try_from(if bytes.is_power_of_two() { bytes.ilog2() as u8 } else { 0 })
    }

    /// The largest size that gives a thousand blocks, since each hop delays the end by a block.
    pub fn fitting(size: Option<u64>) -> Self {
        let exponent = size.map_or(18, |size| (size / 1000).max(1).ilog2() as u8);
        Self(exponent.clamp(Self::EXPONENT_MIN, Self::EXPONENT_MAX))
    }

    pub fn bytes(self) -> usize {
        1 << self.0
    }

    pub fn offset(self, block: Block) -> u64 {
        u64::from(block) << self.0
    }

    pub fn count(self, size: u64) -> u64 {
        size.div_ceil(1 << self.0)
    }
}

impl TryFrom<u8> for BlockSize {
    type Error = Invalid;

    fn try_from(exponent: u8) -> Result<Self, Invalid> {
        if !(Self::EXPONENT_MIN..=Self::EXPONENT_MAX).contains(&exponent) {
            invalid!("a block size is a power of two from 16K to 2M");
        }
        Ok(Self(exponent))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Strategy {
    Swarm,
    Tree,
    Chain,
    Stripes,
    Central,
}

impl Strategy {
    pub const ALL: [Self; 5] = [Self::Swarm, Self::Tree, Self::Chain, Self::Stripes, Self::Central];

    pub fn name(self) -> &'static str {
        match self {
            Self::Swarm => "swarm",
            Self::Tree => "tree",
            Self::Chain => "chain",
            Self::Stripes => "stripes",
            Self::Central => "central",
        }
    }
}

impl FromStr for Strategy {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let known = Self::ALL.into_iter().find(|strategy| strategy.name() == text);
        let names = Self::ALL.map(Self::name).join(", ");
        known.ok_or_else(|| Invalid(format!("unknown strategy {text:?}; use one of {names}")))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Compress {
    Auto,
    On,
    Off,
}

impl FromStr for Compress {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text {
            "auto" => Ok(Self::Auto),
            "on" => Ok(Self::On),
            "off" => Ok(Self::Off),
            _ => invalid!("use auto, on or off"),
        }
    }
}

/// The blocks that a link carries: those whose number, modulo `count`, is a bit of `mask`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Share {
    pub mask: u16,
    pub count: u8,
}

impl Share {
    pub const ALL: Self = Self { mask: 1, count: 1 };
    pub const COUNT_MAX: u8 = 16;

    pub fn contains(self, block: Block) -> bool {
        let stripe = block % u32::from(self.count.clamp(1, Self::COUNT_MAX));
        self.mask >> stripe & 1 == 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn block_size_gives_a_thousand_blocks_within_its_limits() {
        let cases = [(0, 16 << 10), (64 << 20, 64 << 10), (1 << 30, 1 << 20), (1 << 40, 2 << 20)];
        for (size, expected) in cases {
            assert_eq!(BlockSize::fitting(Some(size)).bytes(), expected);
        }
        assert_eq!(BlockSize::fitting(None).bytes(), 256 << 10);
        for bad in [0, 8 << 10, 48 << 10, 4 << 20] {
            assert!(BlockSize::new(bad).is_err(), "{bad}");
        }
    }
}
