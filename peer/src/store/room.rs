//! Room for new content: on the disk, and within the cache's quota.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use strew_protocol::{Invalid, control::Hold, invalid, spec::BroadcastId};

use super::{Place, Store};

/// However small they are.
const CACHED_COPIES_MAX: usize = 10_000;

impl Store {
    /// Evicts from the cache if need be, but nothing that is `in_use`. `at_hand` tells how much of the
    /// content already has its room.
    pub(super) fn make_room(
        &mut self,
        hold: &Hold,
        place: Place,
        in_use: &[BroadcastId],
        at_hand: impl Fn() -> u64,
    ) -> Result<(), Invalid> {
        let plan = hold.spec.plan;
        let size = hold.version.map(|version| version.seal.size).or(plan.size).unwrap_or(0);
        if place == Place::Cache {
            self.evict(size, in_use)?;
        }
        // What is still on its way has been promised its room.
        let parts = self.parts.values().filter(|part| self.root(part.place).shares_disk(self.root(place)));
        let promised: u64 = parts
            .map(|part| {
                part.size.saturating_sub(part.content.upgrade().map_or(0, |c| c.held_bytes.load(Relaxed)))
            })
            .sum();
        let (files, mut size) = (plan.entries.unwrap_or(1), size.saturating_add(plan.padding));
        let measure = |store: &Self| {
            store.root(place).free().map(|(bytes, files)| (bytes.saturating_sub(promised), files))
        };
        let is_short = |store: &Self, size| {
            measure(store).is_ok_and(|(free_bytes, free_files)| free_bytes < size || free_files < files)
        };
        if is_short(self, size) {
            size = size.saturating_sub(at_hand());
            self.sweeper.wait();
        }
        if is_short(self, size) {
            self.clear_abandoned(Duration::ZERO);
            self.prune_repeats(&hold.dest, in_use);
            self.sweeper.wait();
        }
        let root = self.root(place);
        let ((free_bytes, free_files), path) =
            (measure(self).map_err(|error| root.failed(&error))?, root.path().display());
        if free_bytes < size {
            invalid!(
                "{path} has {free_bytes} bytes free, and the content needs {size}; make room there, or use `strew rm`"
            );
        }
        if free_files < files {
            invalid!(
                "{path} has {free_files} inodes free, and the content needs {files}; make room there, or use `strew rm`"
            );
        }
        Ok(())
    }

    /// Frees `size` bytes of the quota, the least recently used first. If it cannot, it evicts nothing.
    pub(super) fn evict(&mut self, size: u64, in_use: &[BroadcastId]) -> Result<(), Invalid> {
        let mut cached: Vec<_> = self.copies.iter().filter(|(_, copy)| copy.place == Place::Cache).collect();
        cached.sort_by_key(|(_, copy)| copy.used_at);
        let coming = self.parts.values().filter(|part| part.place == Place::Cache).map(|part| part.size);
        let mut used =
            coming.chain(cached.iter().map(|(_, copy)| copy.record.seal.size)).fold(0, u64::saturating_add);
        let (mut evicted, excess) = (Vec::new(), (cached.len() + 1).saturating_sub(CACHED_COPIES_MAX));
        for (name, copy) in
            cached.into_iter().filter(|(_, copy)| !in_use.contains(&copy.broadcast()) && !copy.is_pinned())
        {
            if used.saturating_add(size) > self.quota || evicted.len() < excess {
                used -= copy.record.seal.size;
                evicted.push(name.clone());
            }
        }
        if used.saturating_add(size) > self.quota {
            invalid!(
                "the content needs {size} bytes, and of the cache's {} bytes, {used} are in use; raise the peer's --quota, or destroy values",
                self.quota
            );
        }
        if size > 0 && evicted.len() < excess {
            invalid!("the cache has {CACHED_COPIES_MAX} contents that are in use; destroy values");
        }
        evicted.iter().for_each(|name| self.remove(name));
        Ok(())
    }
}
