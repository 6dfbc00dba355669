//! A backup of all records, and what becomes of them in a restore.
//!
//! Its file is a header, the BLAKE3 hash of the rest, and [`Contents`] in postcard.

use std::{collections::BTreeMap, path::Path};

use serde::{Deserialize, Serialize};
use strew_protocol::{Invalid, Seconds, frame, hash::Id, invalid, small_file};

use crate::{Record, database::Entry, outbox::RecordKey};

/// Starts the file of any format.
pub const MAGIC: &[u8] = b"strew backup ";
const FORMAT: &[u8] = b"1\n";
pub const MEBIBYTES_MAX: u64 = 8192;

pub struct Backup {
    /// The hash of its contents.
    pub id: Id,
    pub contents: Contents,
}

#[derive(Serialize, Deserialize)]
pub struct Contents {
    /// As in its keys.
    pub cluster: u64,
    pub unix_seconds: u64,
    pub entries: Vec<Entry>,
}

/// Marks the records as having come from a backup.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RestoreRecord {
    pub backup: Id,
    pub taken_at: u64,
    pub restored_at: Seconds,
    /// Changes with a lower one are from the backup. The first tracker that runs on the records sets it.
    pub serial: Option<u64>,
}

impl Contents {
    pub fn encode(&self) -> Vec<u8> {
        let body = frame::encode(self);
        [MAGIC, FORMAT, blake3::hash(&body).as_bytes(), &body].concat()
    }
}

impl Backup {
    pub fn read(path: &Path) -> Result<Self, Invalid> {
        let shown = path.display();
        let bytes = small_file::read(path, MEBIBYTES_MAX)
            .map_err(|error| Invalid(format!("cannot read {shown}: {error}")))?;
        Self::decode(&bytes).map_err(|problem| Invalid(format!("{shown} {problem}")))
    }

    /// An error goes on from the backup's name.
    pub fn decode(bytes: &[u8]) -> Result<Self, Invalid> {
        let Some(rest) = bytes.strip_prefix(MAGIC) else { invalid!("is not a file from `strew backup`") };
        let Some(rest) = rest.strip_prefix(FORMAT) else {
            invalid!(
                "has a newer format, or has been changed as if it were text; upgrade strew, or copy it again"
            )
        };
        match rest.split_first_chunk::<32>() {
            Some((&hash, body)) if blake3::hash(body) == hash => {
                Ok(Self { id: Id(hash), contents: frame::decode(body)? })
            }
            _ => invalid!("is damaged or cut short; use another backup"),
        }
    }

    /// The key that records have once this backup has been restored to them.
    pub(crate) fn mark(&self) -> Vec<u8> {
        RecordKey::Restore(self.id).bytes()
    }

    /// The records that take the place of the `current` ones.
    pub(crate) fn restored(&self, current: &[Entry], now: Seconds) -> Result<Vec<Entry>, Invalid> {
        let entries = &self.contents.entries;
        let mut restored =
            BTreeMap::from_iter(entries.iter().filter(|(key, _)| !Record::is_own(key)).cloned());
        let mut records = Record::decode_all(entries)?;
        // Such a send has ended long ago, perhaps as a version that nodes still have.
        records.retain(|record| !matches!(record, Record::Send(_)));
        // A key stays revoked, and an earlier backup counts as restored, also if other records cannot be read.
        let readable = current.iter().filter(|(key, _)| Record::is_own(key));
        let readable = readable.filter_map(|(_, value)| frame::decode::<Record>(value).ok());
        records.extend(readable.filter(|record| {
            matches!(record, Record::Revoked(_) | Record::Restore(RestoreRecord { serial: Some(_), .. }))
        }));
        records.push(Record::Restore(RestoreRecord {
            backup: self.id,
            taken_at: self.contents.unix_seconds,
            restored_at: now,
            serial: None,
        }));
        restored.extend(records.iter().map(Record::encode));
        Ok(restored.into_iter().collect())
    }
}
