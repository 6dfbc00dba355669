//! Saves an application's life at a cost in proportion to what has changed.
//!
//! A life is stored whole now and then, and in between as numbered entries with the slots that have changed. Each
//! save is one record, so none is ever stored in part.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use strew_protocol::{frame, hash::Id};

use super::{
    Action, Record, key,
    life::{Life, Slot},
};
use crate::app::{AppId, Part};

/// A master of disk version 1 decodes every key under its own prefix, and knows no entries.
pub const PREFIX: &str = "deploy-journal/";
/// A life of up to this many slots is always stored whole, so that such a master can take it over as it is.
const WHOLE_SLOTS_MAX: usize = 64;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Entry {
    pub app: AppId,
    number: u64,
    /// The hash of the whole life that it follows. It is void once any master has stored another.
    base: Id,
    slots: Vec<(Part, Slot)>,
}

#[derive(Default)]
pub struct Journal {
    /// `None` until the life has been stored whole, and whenever more than single slots has changed.
    base: Option<Id>,
    entry_count: u64,
    /// In all entries together.
    slot_count: usize,
    unsaved: BTreeSet<Part>,
}

impl Entry {
    pub fn key(&self) -> Vec<u8> {
        entry_key(self.app, self.number)
    }
}

impl Journal {
    /// Applies a stored life's entries to it, and erases those that are void.
    pub fn replay(life: &mut Life, mut entries: Vec<Entry>, out: &mut Vec<Action>) -> Self {
        let mut journal = Self { base: Some(hash(life)), ..Self::default() };
        entries.sort_by_key(|entry| entry.number);
        for entry in entries {
            if journal.base == Some(entry.base) && journal.entry_count == entry.number {
                journal.entry_count += 1;
                journal.slot_count += entry.slots.len();
                life.slots.extend(entry.slots);
            } else {
                out.push(Action::Erase(entry.key()));
            }
        }
        journal
    }

    pub fn mark_slot(&mut self, part: Part) {
        self.unsaved.insert(part);
    }

    pub fn mark_whole(&mut self) {
        self.base = None;
    }

    /// Saves what has been marked. A life that `is_over` is left without entries.
    pub fn save(&mut self, life: &Life, is_over: bool, out: &mut Vec<Action>) {
        let unsaved = std::mem::take(&mut self.unsaved);
        if self.base.is_some() && unsaved.is_empty() && !(is_over && self.entry_count > 0) {
            return;
        }
        self.slot_count += unsaved.len();
        // Storing it whole costs no more than the entries since the last time have.
        let is_long = self.slot_count >= life.slots.len();
        let Some(base) = self.base.filter(|_| life.slots.len() > WHOLE_SLOTS_MAX && !is_long && !is_over)
        else {
            return self.save_whole(life, out);
        };
        let slots = unsaved.into_iter().map(|part| (part, life.slots[&part].clone())).collect();
        let entry = Entry { app: life.id, number: self.entry_count, base, slots };
        self.entry_count += 1;
        out.push(Action::Save(entry.key(), Record::Journal(entry)));
    }

    fn save_whole(&mut self, life: &Life, out: &mut Vec<Action>) {
        out.push(Action::Save(key("life", life.id), Record::Life(life.clone())));
        out.extend((0..self.entry_count).map(|number| Action::Erase(entry_key(life.id, number))));
        *self = Self { base: Some(hash(life)), ..Self::default() };
    }
}

fn entry_key(app: AppId, number: u64) -> Vec<u8> {
    format!("{PREFIX}{app}/{number}").into()
}

fn hash(life: &Life) -> Id {
    Id(blake3::hash(&frame::encode(life)).into())
}
