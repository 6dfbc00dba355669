//! What the store holds, for those who only look.

use strew_protocol::{dest::Dest, manifest::Seal};

use super::{Copy, Place, Store};

#[derive(Default)]
pub struct Usage {
    pub dest_bytes: u64,
    pub cache_bytes: u64,
    pub blocks: u64,
    pub quota: u64,
    /// Under the dest root.
    pub free_bytes: u64,
}

pub struct CopyStatus {
    pub dest: Dest,
    pub version: Option<u64>,
    pub seal: Seal,
    /// `current`, `kept`, `cached`, `pinned` or `damaged`.
    pub state: &'static str,
}

impl Store {
    pub fn usage(&self) -> Usage {
        let mut usage = Usage {
            quota: self.quota,
            free_bytes: self.dests.free().map_or(0, |(bytes, _)| bytes),
            ..Usage::default()
        };
        for Copy { record, place, .. } in self.copies.values() {
            *if *place == Place::Dest { &mut usage.dest_bytes } else { &mut usage.cache_bytes } +=
                record.seal.size;
            usage.blocks += record.spec.plan.block_size.count(record.seal.size);
        }
        usage
    }

    /// Under the dest root: free, and in all.
    pub fn disk_bytes(&self) -> Option<(u64, u64)> {
        Some((self.dests.free().ok()?.0, self.dests.size()?))
    }

    pub fn inventory(&self) -> Vec<CopyStatus> {
        let status = |(name, copy @ Copy { record, .. }): (&String, &Copy)| CopyStatus {
            dest: record.dest.clone(),
            version: record.version.map(|version| version.number),
            seal: record.seal,
            state: match copy.place {
                _ if record.is_damaged => "damaged",
                Place::Cache if copy.is_pinned() => "pinned",
                Place::Cache => "cached",
                Place::Dest if self.is_at_dest(name, copy) => "current",
                Place::Dest => "kept",
            },
        };
        self.copies.iter().map(status).collect()
    }
}
