//! Messages between the two ends of a link.
//!
//! A link is one two-way stream, and each block follows on a one-way stream of its own. postcard
//! encodes by position, so what is new is a new last variant, which is sent only where the stream's agreed
//! version has it.

use std::ops::Range;

use bytes::Buf;
use serde::{Deserialize, Serialize};

use crate::{
    manifest::SignedPage,
    signing::{PublicKey, Signature},
    spec::{Block, BroadcastId, Share},
    times::SignedTimes,
};

/// Fits a full page, or a message with `RUNS_MAX` runs.
pub const FRAME_BYTES_MAX: usize = 64 << 10;
pub const RUNS_MAX: usize = 4096;
/// The most unanswered requests on one link.
pub const REQUESTS_MAX: usize = 1024;
pub const PAGES_ASKED_MAX: u32 = 32;
/// The most bases that one request names.
pub const BASES_MAX: usize = 4;
/// How often a leecher may ask again for a block that it has been sent: after its outline, and after a delta that failed.
pub const FOLLOW_UPS_MAX: u8 = 2;

/// Stands for a file from which a block could be derived. It covers only samples, so that it is cheap, and may be wrong.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BaseMark(pub [u8; 4]);

/// The first message, from whichever end dialled.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Open {
    pub broadcast: BroadcastId,
    pub share: Share,
    /// Random. The link's further lanes repeat it.
    pub token: u64,
    /// As the tracker has told the dialler. It serves the metrics alone.
    pub crosses_zones: bool,
    pub dialler: Dialler,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Dialler {
    /// `spare` marks a link that the tracker has not assigned.
    Leecher {
        key: PublicKey,
        proof: Signature,
        spare: bool,
    },
    Origin {
        proof: Signature,
    },
    /// Not a new link, but one more connection for the blocks of an open one. An empty frame accepts it.
    Lane,
}

/// Consecutive blocks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub first: Block,
    pub count: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ToLeecher {
    /// The source has this many pages, and these blocks besides those that it named before.
    /// Without news, it shows that the source is alive.
    Have { pages: u32, runs: Vec<Run> },
    /// The origin offers this block to nobody else for now: ask for it at once.
    Offer { pages: u32, block: Block },
    /// Ends a request without its block. With `gone`, the source no longer has it.
    Refused { block: Block, gone: bool },
    /// From version 2 on: the source has sent all the times that it has.
    TimesEnd,
}

/// What travels from a source on the link's own stream.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum SourceFrame {
    Message(ToLeecher),
    Page {
        index: u32,
        page: SignedPage,
    },
    /// From version 2 on: the end that was dialled takes lanes over TCP, from whoever shows this ticket.
    TcpOffer {
        ticket: u64,
    },
    /// From version 2 on: this share of the source's blocks loses a packet on the way.
    Resent {
        percent: u8,
    },
    /// From version 2 on, it takes the place of `Page` where the source has the times.
    TimedPage {
        index: u32,
        page: SignedPage,
        times: SignedTimes,
    },
    /// Answers `WantTimes`.
    Times {
        index: u32,
        times: SignedTimes,
    },
}

/// What travels from a leecher on the link's own stream.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum LeecherFrame {
    Message(ToSource),
    /// A request for only some entries of a pack, by their rising positions.
    RequestSome {
        block: Block,
        picks: Vec<u16>,
    },
    /// As [`SourceFrame::TcpOffer`].
    TcpOffer {
        ticket: u64,
    },
    /// From version 2 on: a request that a difference from one of these bases may answer, or the block's outline.
    RequestDelta {
        block: Block,
        bases: Vec<BaseMark>,
        takes_outline: bool,
    },
    /// From version 2 on: a request for only these bytes of a block, in rising order.
    RequestRanges {
        block: Block,
        ranges: Vec<Range<u32>>,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ToSource {
    WantPages {
        first: u32,
        count: u32,
    },
    /// Is answered once: by the block, or by `Refused`.
    Request(Block),
    /// Asks the source to refuse a request, unless the block is on its way.
    Cancel(Block),
    /// The block is verified and stored. This frees its upload slot.
    Got(Block),
    /// Tells the origin that another peer has got this block from us.
    Passed(Block),
    /// From version 2 on: asks for the times of the pages from this one on, which have come without.
    WantTimes {
        first: u32,
    },
    /// From version 2 on: tells the origin what a block would have taken as a difference. It is only shown.
    Saving(Saving),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Saving {
    pub sent_bytes: u64,
    pub difference_bytes: u64,
}

/// Starts a block's stream.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct BlockHeader {
    /// The QUIC id of the stream that opened the link, or the lane, on this connection. It is 0 over TCP.
    pub link: u64,
    pub block: Block,
    /// The length of the encoding that follows, or 0 if the block follows as it is.
    pub compressed_bytes: u32,
}

impl BlockHeader {
    pub const BYTES: usize = 16;

    pub fn to_bytes(self) -> Vec<u8> {
        [&self.link.to_le_bytes()[..], &self.block.to_le_bytes(), &self.compressed_bytes.to_le_bytes()]
            .concat()
    }

    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        let mut rest = &bytes[..];
        Self { link: rest.get_u64_le(), block: rest.get_u32_le(), compressed_bytes: rest.get_u32_le() }
    }
}
