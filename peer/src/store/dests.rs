//! What lies at each dest: delivering a version there, keeping older ones, and removing them all.
//!
//! Whether a copy is at its dest is never recorded: the dest's inode or target tells, also after a
//! crash.

use std::{cmp::Reverse, io};

use strew_protocol::{
    Invalid,
    control::{Hold, Version},
    dest::Dest,
    invalid,
    spec::BroadcastId,
};

use super::{Copy, Place, Record, Store, root::Occupant};

impl Store {
    /// Whether the order has been carried out, or overtaken by a later one.
    pub fn has_applied(&self, dest: &Dest, version: Version) -> bool {
        let current = self.current(dest).filter(|(_, copy)| !copy.record.is_damaged);
        let applied = current.and_then(|(_, copy)| copy.record.version);
        applied.is_some_and(|applied| applied.ledger == version.ledger && applied.serial >= version.serial)
    }

    /// Puts a copy whose bytes are known to be right at its dest, unless a later change is there.
    pub fn deliver(&mut self, name: &str, hold: &Hold, version: Version) -> Result<(), Invalid> {
        let Some(copy) = self.copies.get(name) else { invalid!("the content has been removed") };
        let mut record = copy.record.clone();
        if record.seal != version.seal {
            invalid!("the content has id {}, and the tracker names {}", record.seal.id, version.seal.id);
        }
        let is_overtaken = self.has_applied(&hold.dest, version);
        if !is_overtaken {
            self.may_replace(hold)?;
            record.sequence = self.next_sequence(name);
        }
        if !is_overtaken || record.version.is_none() {
            record.version = Some(version);
            self.rewrite(name, Record { is_wanted: record.is_wanted || !is_overtaken, ..record })?;
        }
        self.fresh.remove(name);
        if !is_overtaken && self.current(&hold.dest).is_none_or(|(current, _)| current != name) {
            let replace = self.may_replace(hold)?;
            let placed = self.dests.place(name, hold.spec.plan.is_tree(), &hold.dest, replace);
            placed.map_err(|error| self.blocked(&hold.dest, &error))?;
            // What programs have added belongs to the version, and so outlives a repair.
            let mended = self
                .of(&hold.dest)
                .filter(|(_, old)| old.record.is_damaged && old.broadcast() == hold.spec.broadcast);
            mended.for_each(|(old, _)| drop(self.dests.move_additions(old, name)));
        }
        Ok(())
    }

    /// Whether something lies at the dest. It is an error if that must stay.
    pub(super) fn may_replace(&self, Hold { dest, force, .. }: &Hold) -> Result<bool, Invalid> {
        let path = self.dests.path().join(dest.as_str());
        match self.dests.occupant(dest).map_err(|error| self.blocked(dest, &error))? {
            Occupant::Nothing => Ok(false),
            Occupant::Folder => {
                invalid!("{} is a folder that strew did not deliver; move it away", path.display())
            }
            _ if *force || self.current(dest).is_some() => Ok(true),
            _ => invalid!(
                "{} exists, and strew did not deliver it; move it away, or send with --force",
                path.display()
            ),
        }
    }

    /// Removes a dest's oldest versions beyond the number kept, but none that is `in_use`. Returns
    /// whether one had to stay for that.
    pub fn prune(&mut self, dest: &Dest, in_use: &[BroadcastId]) -> bool {
        let Some((current, Copy { record: Record { version: Some(Version { keep, .. }), .. }, .. })) =
            self.current(dest)
        else {
            return false;
        };
        let is_aside = |(name, copy): &(&String, &Copy)| {
            copy.place == Place::Dest
                && copy.record.version.is_some()
                && *name != current
                && !self.fresh.contains(*name)
        };
        let mut aside: Vec<_> = self.of(dest).filter(is_aside).collect();
        aside.sort_by_key(|(_, copy)| (copy.record.is_damaged, Reverse(copy.record.sequence)));
        let is_old = |&(rank, (_, copy)): &(u32, (&String, &Copy))| rank >= *keep || copy.record.is_damaged;
        let old = (1..).zip(aside).filter(is_old).map(|(_, (name, copy))| {
            (name.clone(), !copy.record.is_damaged && in_use.contains(&copy.broadcast()))
        });
        let (busy, free): (Vec<_>, Vec<_>) = old.partition(|&(_, is_busy)| is_busy);
        free.iter().for_each(|(name, _)| self.remove(name));
        !busy.is_empty()
    }

    /// Removes the dest and all of its versions. It needs no room on the disk, and leaves alone
    /// what strew did not deliver. `done` hears whether there is any such thing, once the room is free.
    pub fn remove_dest(&mut self, dest: &Dest, done: impl FnOnce(Result<bool, String>) + Send + 'static) {
        if let Some(Err(error)) = self.current(dest).map(|_| self.dests.clear(dest)) {
            return done(Err(format!(
                "cannot remove {}: {error}",
                self.dests.path().join(dest.as_str()).display()
            )));
        }
        let versions = self.of(dest).filter(|(_, copy)| copy.record.version.is_some() || dest.is_hidden());
        let versions: Vec<_> =
            versions.map(|(name, copy)| (name.clone(), self.root(copy.place).path_of(name))).collect();
        versions.iter().for_each(|(name, _)| self.remove(name));
        self.discard_abandoned_of(dest);
        let is_taken = self.dests.occupant(dest).is_ok_and(|occupant| occupant != Occupant::Nothing);
        let result = self.dests.sync().map(|()| is_taken).map_err(|error| self.dests.failed(&error).0);
        self.sweeper.then(move || match versions.iter().find(|(_, path)| path.symlink_metadata().is_ok()) {
            Some((_, path)) => {
                done(Err(format!("the peer may not delete some files in {}; delete them", path.display())))
            }
            None => done(result),
        });
    }

    /// The copy at the dest, which may be damaged.
    pub(super) fn current(&self, dest: &Dest) -> Option<(&String, &Copy)> {
        let mut copies = self.of(dest).filter(|(_, copy)| copy.place == Place::Dest).peekable();
        let occupant = copies.peek().and_then(|_| self.dests.occupant(dest).ok())?;
        copies.find(|(name, copy)| self.dests.is_at(name, copy.record.spec.plan.is_tree(), dest, &occupant))
    }

    pub(super) fn of(&self, dest: &Dest) -> impl Iterator<Item = (&String, &Copy)> {
        let dest = dest.clone();
        self.copies.iter().filter(move |(_, copy)| copy.record.dest == dest)
    }

    fn blocked(&self, dest: &Dest, error: &io::Error) -> Invalid {
        Invalid(format!("cannot deliver to {}: {error}", self.dests.path().join(dest.as_str()).display()))
    }
}
