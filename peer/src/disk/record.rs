//! The small files beside a content, as disk version 1 has them.
//!
//! A copy is three names in a store folder: the content, its `.manifest` and its `.record`. The record comes last and
//! goes first. Files serve here in place of a database, which would need room on a full disk to forget anything.

use std::fmt;

use serde::{Deserialize, Serialize};
use strew_protocol::{
    Invalid,
    control::v1,
    dest::Dest,
    frame, invalid,
    manifest::Seal,
    spec::{BroadcastId, Spec},
};

/// Version 1 has no field for a checksum, and refuses bytes after the last field. So `sequence` holds three things on
/// disk: the sequence itself in its high bits, then the checksum, and zeros in its low bits. The released version only
/// compares it and adds one, so it keeps the order, and what it writes is known by low bits that are not zero.
const SEQUENCE_SHIFT: u32 = 36;
const CHECKSUM_SHIFT: u32 = 12;

/// The name of one attempt to store a content. A damaged copy and its replacement are of one broadcast.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct CopyName {
    pub broadcast: BroadcastId,
    pub nonce: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub spec: Spec,
    pub dest: Dest,
    pub seal: Seal,
    /// From the last change that named it.
    pub version: Option<v1::Version>,
    /// It has been ordered to the dest. In the cache: this node has published it.
    pub is_wanted: bool,
    /// It is never delivered or lent. What is intact in it is still served and reused.
    pub is_damaged: bool,
    /// Orders a dest's copies by when they were last stored or delivered.
    pub sequence: u64,
}

/// The `.part` file of an unfinished content. The next content with the same label takes that over, and checks its
/// blocks where they lie, so nothing about a part needs to be synced.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Label {
    pub dest: Dest,
    pub is_tree: bool,
}

impl CopyName {
    pub fn parse(text: &str) -> Option<Self> {
        let (broadcast, nonce) = text.split_once('-')?;
        let name = Self {
            broadcast: BroadcastId(u64::from_str_radix(broadcast, 16).ok()?),
            nonce: u32::from_str_radix(nonce, 16).ok()?,
        };
        (name.to_string() == text).then_some(name)
    }

    /// The name of the content itself.
    pub fn content(self) -> Vec<u8> {
        self.to_string().into()
    }

    /// The name of a file beside the content.
    pub fn with(self, extension: &str) -> Vec<u8> {
        format!("{self}.{extension}").into()
    }
}

impl fmt::Display for CopyName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:08x}", self.broadcast, self.nonce)
    }
}

impl Record {
    pub fn label(&self) -> Label {
        Label { dest: self.dest.clone(), is_tree: self.spec.plan.is_tree() }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut stored =
            Self { sequence: self.sequence.clamp(1, u64::MAX >> SEQUENCE_SHIFT), ..self.clone() };
        stored.sequence = stored.sequence_with_checksum();
        frame::encode(&stored)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Invalid> {
        let mut record: Self = frame::decode(bytes)?;
        let stored = record.sequence;
        let added_by_version_1 = stored % (1 << CHECKSUM_SHIFT);
        record.sequence = stored >> SEQUENCE_SHIFT;
        if record.sequence == 0 {
            record.sequence = stored + 1;
        } else if added_by_version_1 > 0 {
            record.sequence += added_by_version_1;
        } else if record.sequence_with_checksum() != stored {
            invalid!("its checksum is wrong");
        }
        Ok(record)
    }

    fn sequence_with_checksum(&self) -> u64 {
        let [a, b, c, ..] = *blake3::hash(&frame::encode(self)).as_bytes();
        let checksum = u64::from(u32::from_le_bytes([a, b, c, 0]));
        self.sequence << SEQUENCE_SHIFT | checksum << CHECKSUM_SHIFT
    }
}

#[cfg(test)]
mod tests {
    use strew_protocol::{
        hash::Id,
        manifest::Kind,
        signing::PublicKey,
        spec::{Plan, Strategy},
    };

    use super::*;

    fn record(sequence: u64) -> Record {
        let seal = Seal { id: Id([7; 32]), size: 1000, kind: Kind::File { mode: 0o644 } };
        let plan = Plan::new(Strategy::Swarm, Some(1000));
        Record {
            spec: Spec { broadcast: BroadcastId(5), origin: PublicKey([3; 32]), plan },
            dest: "a/b".parse().unwrap(),
            seal,
            version: Some(v1::Version { ledger: 1, number: 2, seal, serial: 3, keep: 2 }),
            is_wanted: true,
            is_damaged: false,
            sequence,
        }
    }

    #[test]
    fn no_flipped_bit_changes_what_a_record_says_of_its_copy() {
        let bytes = record(9).encode();
        assert_eq!(Record::decode(&bytes), Ok(record(9)));
        for bit in 0..8 * bytes.len() {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            if let Ok(read) = Record::decode(&damaged) {
                assert_eq!(Record { sequence: 9, ..read }, record(9), "bit {bit}");
            }
        }
    }

    #[test]
    fn records_keep_their_order_through_the_released_version() {
        let as_released_reads = |record: Record| frame::decode::<Record>(&record.encode()).unwrap().sequence;
        assert!(as_released_reads(record(9)) < as_released_reads(record(10)));
        let read = |sequence| Record::decode(&frame::encode(&record(sequence))).unwrap().sequence;
        assert!(read(0) < read(1));
        assert_eq!(read(as_released_reads(record(9)) + 1), 10);
    }
}
