//! What a node keeps on its disks, and the work that changes it. Every call here blocks.
//!
//! The node hands a [`Job`] to a [`Store`], and gets a [`Done`] or a [`DiskError`] back. All of it is written against
//! [`OpenFile`], so the same steps and syncs run on real disks and on the simulator's.

mod arrange;
mod borrowing;
mod delete;
mod dests;
mod file;
mod files;
mod job;
mod large_writes;
mod load;
pub mod memory;
mod parts;
pub mod real;
mod record;
mod sparse;
mod store;
mod stored_copy;
mod subset;

pub use self::{
    delete::delete,
    file::{Access, File, FileKind, OpenFile, Space, Stat, SyncScope, Volume, join},
    files::{BlockWrite, ContentFiles, Original},
    job::{
        Create, Deliver, DiskError, Done, Epoch, Forebear, FoundCopy, Inventory, Job, Occupant, Replaceable,
    },
    record::{CopyName, Label, Record},
    store::{PerPlace, Place, Store},
    stored_copy::{CopyError, StoredCopy, is_damage},
    subset::Subset,
};
