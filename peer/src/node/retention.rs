//! Which copies may go: a dest's old versions, and what the cache has no room for.

use std::{cmp::Reverse, collections::BTreeSet};

use strew_protocol::{control::Version, dest::Dest, spec::BroadcastId};

use super::{Node, Usage, catalogue::CopyInfo, entry::Stage};
use crate::disk::{CopyName, Place};

/// By default, the cache may take one part in this many of its file system.
const QUOTA_PARTS: u64 = 4;
/// However small they are.
const CACHED_COPIES_MAX: usize = 10_000;

#[derive(Debug, thiserror::Error)]
pub enum QuotaError {
    #[error(
        "the content needs {size} bytes, and of the cache's {quota} bytes, {used} are in use; raise the peer's --quota, \
         or destroy values"
    )]
    Bytes { size: u64, quota: u64, used: u64 },
    #[error("the cache has {CACHED_COPIES_MAX} contents that are in use; destroy values")]
    Copies,
}

/// A version that is not at its dest, with the reasons to keep it.
struct Aside {
    name: CopyName,
    /// It is among the last `keep` versions, so a program may still be reading it.
    is_recent: bool,
    /// It is among the last `keep` different contents that were at the dest and are not empty.
    is_rollback_target: bool,
}

impl Node {
    /// Deletes a dest's oldest versions beyond the number kept. One that is in use goes later.
    pub(super) fn prune(&mut self, dest: &Dest) {
        if self.delete_aside(dest, |aside| !aside.is_recent && !aside.is_rollback_target) {
            self.unpruned.remove(dest);
        } else {
            self.unpruned.insert(dest.clone());
        }
    }

    /// Some content of the dest may no longer be in use.
    pub(super) fn prune_again(&mut self, dest: &Dest) {
        if self.unpruned.contains(dest) {
            let work = self.work(dest);
            work.needs_look = true;
            work.needs_pruning = true;
        }
    }

    /// Deletes what is only there in case it is of use: abandoned parts, and the dest's versions that are empty or the
    /// same as a newer one.
    pub(super) fn make_room(&mut self, place: Place, dest: &Dest) {
        self.discard_parts_older_than(0.0);
        if place == Place::Dest {
            self.delete_aside(dest, |aside| !aside.is_rollback_target);
        }
        self.resume_fetches_with_room();
    }

    pub(super) fn resume_fetches_with_room(&mut self) {
        let is_deleting_on = |place: Place| {
            let shares_disk =
                |other: &Place| self.disks.state[*other].device == self.disks.state[place].device;
            Place::ALL
                .iter()
                .filter(|other| shares_disk(other))
                .any(|&other| self.disks.state[other].deletions > 0)
        };
        let waiting = self
            .running_fetches()
            .filter(|fetch| fetch.stage == Stage::MakingRoom && !is_deleting_on(fetch.place));
        for id in Vec::from_iter(waiting.map(|fetch| fetch.id)) {
            self.set_stage(id, Stage::Admitted);
        }
    }

    /// Returns false if one had to stay, since it is in use.
    fn delete_aside(&mut self, dest: &Dest, goes: impl Fn(&Aside) -> bool) -> bool {
        let mut is_done = true;
        for Aside { name, .. } in self.aside(dest).into_iter().filter(goes) {
            if self.is_in_use(name.broadcast) && !self.is_mended(name) {
                is_done = false;
            } else {
                self.delete_copy(name);
            }
        }
        is_done
    }

    /// The versions of a dest that are not at it. There are none unless one is.
    fn aside(&self, dest: &Dest) -> Vec<Aside> {
        let Some((current_name, current)) = self.catalogue.current(dest) else { return Vec::new() };
        let Some(Version { keep, .. }) = current.record.version else { return Vec::new() };
        let mut copies = Vec::from_iter(self.catalogue.of_dest(dest));
        copies.retain(|&(name, copy)| {
            copy.place == Place::Dest && copy.is_version() && name != current_name && !copy.is_fresh
        });
        copies.sort_by_key(|(_, copy)| (copy.record.is_damaged, Reverse(copy.record.sequence)));
        let mut contents = BTreeSet::new();
        let mut is_another_content = |copy: &CopyInfo| {
            let seal = copy.record.seal;
            seal.size > 0 && contents.len() < keep as usize && contents.insert(seal.id)
        };
        is_another_content(current);
        let judge = |(rank, (name, copy)): (u32, (CopyName, &CopyInfo))| Aside {
            name,
            is_recent: rank < keep && !self.is_mended(name),
            is_rollback_target: !copy.record.is_damaged && copy.record.is_wanted && is_another_content(copy),
        };
        (1..).zip(copies).map(judge).collect()
    }

    /// Whether the copy is damaged, and an intact one has taken its place.
    fn is_mended(&self, name: CopyName) -> bool {
        let Some(copy) = self.catalogue.get(name).filter(|copy| copy.record.is_damaged) else { return false };
        let heir = self.catalogue.intact(name.broadcast);
        heir.is_some_and(|(heir, _)| copy.place == Place::Cache || self.catalogue.is_current(heir))
    }

    pub(super) fn delete_mended_in_cache(&mut self, broadcast: BroadcastId) {
        let mended = self
            .catalogue
            .of_content(broadcast)
            .filter(|&(name, copy)| copy.place == Place::Cache && self.is_mended(name));
        for name in Vec::from_iter(mended.map(|(name, _)| name)) {
            self.delete_copy(name);
        }
    }

    /// Whether it is being fetched, checked, served, or read by a program.
    fn is_in_use(&self, broadcast: BroadcastId) -> bool {
        self.entries.get(&broadcast).is_some_and(|entry| entry.is_in_use())
            || self.programs.uses(broadcast)
            || self.objects.uses(broadcast)
    }

    /// Frees `size` bytes of the quota, the least recently used first. If it cannot, it evicts nothing.
    pub(super) fn evict(&mut self, size: u64) -> Result<(), QuotaError> {
        let quota = self.quota();
        let coming = self.running_fetches().filter(|fetch| fetch.has_part() && fetch.place == Place::Cache);
        let mut used =
            coming.map(|fetch| fetch.size).fold(self.catalogue.bytes(Place::Cache), u64::saturating_add);
        // A damaged copy goes as soon as the one that it helps to make is there.
        let ordered =
            self.running_fetches().flat_map(|fetch| self.catalogue.of_content(fetch.name.broadcast));
        for (_, copy) in ordered.filter(|(_, copy)| copy.place == Place::Cache && copy.record.is_damaged) {
            used = used.saturating_sub(copy.record.seal.size);
        }
        let excess = (self.catalogue.in_place(Place::Cache).len() + 1).saturating_sub(CACHED_COPIES_MAX);
        let mut evicted = Vec::new();
        for (name, copy) in self.catalogue.in_place(Place::Cache) {
            if used.saturating_add(size) <= quota && evicted.len() >= excess {
                break;
            }
            let is_being_written =
                !copy.is_written && self.dests.get(&copy.record.dest).is_some_and(|work| work.has_job);
            if !self.is_in_use(name.broadcast) && !copy.is_pinned(self.now) && !is_being_written {
                used = used.saturating_sub(copy.record.seal.size);
                evicted.push(name);
            }
        }
        if used.saturating_add(size) > quota {
            return Err(QuotaError::Bytes { size, quota, used });
        }
        if size > 0 && evicted.len() < excess {
            return Err(QuotaError::Copies);
        }
        for name in evicted {
            self.delete_copy(name);
        }
        Ok(())
    }

    pub(super) fn quota(&self) -> u64 {
        self.settings.quota.unwrap_or(self.disks.state[Place::Cache].space.total_bytes / QUOTA_PARTS)
    }

    pub fn usage(&self) -> Usage {
        Usage {
            dest_bytes: self.catalogue.bytes(Place::Dest),
            cache_bytes: self.catalogue.bytes(Place::Cache),
            blocks: self.catalogue.blocks(),
            quota: self.quota(),
            free_bytes: self.disks.state[Place::Dest].space.free_bytes,
        }
    }

    pub fn copies(&self) -> Vec<super::CopyStatus> {
        self.catalogue.statuses(self.now)
    }
}
