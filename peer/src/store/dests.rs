//! What lies at each dest: delivering a version there, keeping older ones, and removing them all.
//!
//! Whether a copy is at its dest is never recorded: the dest's inode or target tells, also after a
//! crash.

use std::{cmp::Reverse, collections::BTreeSet, io};

use strew_protocol::{
    Invalid,
    control::{Hold, Version},
    dest::Dest,
    invalid,
    spec::BroadcastId,
};

use super::{Copy, Place, Record, Store, root::Occupant};

/// A version that is not at its dest, with the reasons to keep it.
struct Aside {
    name: String,
    /// It is among the last `keep` versions, so a program may still be reading it.
    is_recent: bool,
    /// It is among the last `keep` different contents that were at the dest and are not empty.
    is_rollback_target: bool,
}

impl Store {
    /// Whether the order has been carried out.
    pub fn has_applied(&self, hold: &Hold) -> bool {
        self.current_since(hold)
            .is_some_and(|copy| copy.broadcast() == hold.spec.broadcast && !copy.record.is_damaged)
    }

    /// The version at the dest, if that is other content and the order is not newer.
    pub fn later_change(&self, hold: &Hold) -> Option<Version> {
        self.current_since(hold).filter(|copy| copy.broadcast() != hold.spec.broadcast)?.record.version
    }

    /// The copy at the dest, if the order's own change or a later one has put it there.
    fn current_since(&self, hold: &Hold) -> Option<&Copy> {
        let ordered = hold.version?;
        let (_, copy) = self.current(&hold.dest)?;
        let applied = copy.record.version?;
        (applied.ledger == ordered.ledger && applied.serial >= ordered.serial).then_some(copy)
    }

    /// Puts a copy whose bytes are known to be right at its dest. If a later change is there, it returns that.
    pub fn deliver(&mut self, name: &str, hold: &Hold, version: Version) -> Result<Option<Version>, Invalid> {
        let Some(copy) = self.copies.get(name) else { invalid!("the content has been removed") };
        let mut record = copy.record.clone();
        if record.seal != version.seal {
            invalid!("the content has id {}, and the tracker names {}", record.seal.id, version.seal.id);
        }
        let later = self.later_change(hold);
        let is_overtaken = later.is_some() || self.has_applied(hold);
        if !is_overtaken {
            self.may_replace(hold)?;
            record.sequence = self.next_sequence(name);
        }
        if !is_overtaken {
            self.rewrite(name, Record { version: Some(version), is_wanted: true, ..record })?;
        } else if record.version.is_none() || self.fresh.contains(name) {
            // It has never been at the dest.
            self.rewrite(name, Record { version: Some(version), is_wanted: false, ..record })?;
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
        Ok(later)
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
        self.remove_aside(dest, in_use, |aside| !aside.is_recent && !aside.is_rollback_target)
    }

    /// Removes the versions that are only empty, or the same as a newer one, to make room for the next.
    pub(super) fn prune_repeats(&mut self, dest: &Dest, in_use: &[BroadcastId]) {
        self.remove_aside(dest, in_use, |aside| !aside.is_rollback_target);
    }

    fn remove_aside(&mut self, dest: &Dest, in_use: &[BroadcastId], goes: impl Fn(&Aside) -> bool) -> bool {
        let is_busy = |aside: &Aside| {
            let copy = &self.copies[&aside.name];
            !copy.record.is_damaged && in_use.contains(&copy.broadcast())
        };
        let (busy, free): (Vec<_>, Vec<_>) = self.aside(dest).into_iter().filter(goes).partition(is_busy);
        free.iter().for_each(|aside| self.remove(&aside.name));
        !busy.is_empty()
    }

    /// The versions of a dest that are not at it. There are none unless one is.
    fn aside(&self, dest: &Dest) -> Vec<Aside> {
        let Some((current_name, current)) = self.current(dest) else { return Vec::new() };
        let Some(Version { keep, .. }) = current.record.version else { return Vec::new() };
        let is_aside = |(name, copy): &(&String, &Copy)| {
            copy.place == Place::Dest
                && copy.record.version.is_some()
                && *name != current_name
                && !self.fresh.contains(*name)
        };
        let mut copies: Vec<_> = self.of(dest).filter(is_aside).collect();
        copies.sort_by_key(|(_, copy)| (copy.record.is_damaged, Reverse(copy.record.sequence)));
        let mut contents = BTreeSet::new();
        let mut counts = |copy: &Copy| {
            let seal = copy.record.seal;
            seal.size > 0 && contents.len() < keep as usize && contents.insert(seal.id)
        };
        counts(current);
        let judge = |(rank, (name, copy)): (u32, (&String, &Copy))| Aside {
            name: name.clone(),
            is_recent: !copy.record.is_damaged && rank < keep,
            is_rollback_target: !copy.record.is_damaged && copy.record.is_wanted && counts(copy),
        };
        (1..).zip(copies).map(judge).collect()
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
