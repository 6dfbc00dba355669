//! Disk work as data: what the node asks of a store, and what comes back.

use std::sync::{Arc, Mutex, Weak};

use strew_protocol::{Seconds, dest::Dest, manifest::Manifest};

use super::{ContentFiles, CopyName, Label, Record, Space, StoredCopy};

/// Counts the folders that a store's path has led to. A job that was meant for an earlier one must not touch the new.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Epoch(u64);

impl Epoch {
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// Each is answered with [`Done::Nothing`], unless it names another answer.
pub enum Job {
    /// Claims whatever folder the store's path leads to now, and reads it. `Loaded` answers.
    Load,
    /// Looks whether these copies are still at their dests, and notes that others have been used. `Probed` answers.
    Probe { delivered: Vec<(Dest, CopyName)>, used: Vec<CopyName> },
    /// `own` are the dest's copies, and `current` is the one that is known to lie there. `Looked` answers.
    Look { dest: Dest, own: Vec<CopyName>, current: Option<CopyName> },
    /// `Created` answers.
    Create(Box<Create>),
    /// Completes a part whose blocks are all written, and makes it and its manifest durable. With `rereads`, it is
    /// checked afterwards. `Synced` answers.
    Sync { name: CopyName, files: Arc<ContentFiles>, manifest: Arc<Mutex<Manifest>>, rereads: bool },
    /// In one durable step. This is what makes a synced part a copy.
    WriteRecord { name: CopyName, record: Box<Record> },
    /// Makes a copy a part again.
    Unrecord { name: CopyName, label: Label },
    /// When it is done, the copy is at its dest, and stays there through a loss of power.
    Deliver(Box<Deliver>),
    /// Durably takes away what strew has put at a dest. It needs no room. `Looked` answers with what is left.
    Clear { dest: Dest, own: Vec<CopyName> },
    /// Deletes a copy or a part. `heir` gets the files that programs have added to it.
    Delete { name: CopyName, files: Weak<ContentFiles>, heir: Option<CopyName> },
    /// Lets programs open a part of which they want only what has arrived.
    WriteManifest { name: CopyName, files: Arc<ContentFiles>, manifest: Arc<Mutex<Manifest>> },
    /// `Opened` answers. `bases` are other versions, which leechers may have too.
    Open { name: CopyName, bases: Vec<CopyName> },
    /// Reads every byte. `Checked` answers if the content is intact.
    Check { name: CopyName, record: Box<Record>, threads: usize },
}

/// Makes what the blocks go into, unless it is already clear that they would be wasted.
pub struct Create {
    pub name: CopyName,
    pub label: Label,
    /// For content that is to go to its dest.
    pub replaceable: Option<Replaceable>,
    /// The content's, or 0 if that is unknown.
    pub size: u64,
    pub needed_bytes: u64,
    pub needed_inodes: u64,
    /// The room that other content on its way to this disk has yet to take.
    pub promised_bytes: u64,
    pub forebears: Vec<Forebear>,
}

/// An abandoned part with the same label, whose bytes may be of use.
pub struct Forebear {
    pub name: CopyName,
    /// If this process has written it. Some of those writes may still be under way.
    pub files: Weak<ContentFiles>,
}

pub struct Deliver {
    pub name: CopyName,
    pub record: Record,
    pub is_record_written: bool,
    pub replaceable: Replaceable,
    /// Damaged copies of the same content. What programs have added to them belongs to the version.
    pub mended: Vec<CopyName>,
}

/// What may give way at a dest.
pub struct Replaceable {
    /// The dest's copies.
    pub own: Vec<CopyName>,
    /// Also files and symlinks that strew did not deliver.
    pub force: bool,
}

pub enum Done {
    Nothing,
    Loaded(Box<Inventory>),
    Probed {
        space: Space,
        changed: Vec<Dest>,
    },
    Looked(Occupant),
    /// `old_trees` are the forebears of a tree, whose files can move to it.
    Created {
        files: Arc<ContentFiles>,
        old_trees: Vec<ContentFiles>,
    },
    Synced {
        manifest_bytes: u64,
        disk_ms: u64,
    },
    Opened {
        copy: Box<StoredCopy>,
        bases: Vec<ContentFiles>,
    },
    Checked {
        is_record_intact: bool,
    },
}

/// What lies at a dest. It is never recorded: the dest's inode or target tells, also after a crash.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Occupant {
    Nothing,
    Copy(CopyName),
    /// A symlink of strew's, to content that is gone.
    DeadLink(CopyName),
    Folder,
    Foreign,
}

/// The variants go by what the node does next.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum DiskError {
    /// The store's path leads to another folder than the one that was loaded, or to none. Load it again.
    #[error("the folder has been deleted, replaced or mounted over")]
    Moved,
    /// The copy differs from its id, as the text says.
    #[error("{0}")]
    Damaged(String),
    /// It may work once something has been deleted.
    #[error("{0}")]
    NoRoom(String),
    /// This says nothing about any copy.
    #[error("{0}")]
    Failed(String),
}

#[derive(Default)]
pub struct Inventory {
    pub copies: Vec<FoundCopy>,
    pub parts: Vec<(CopyName, Label)>,
    /// What an earlier process has left, and nothing can be made of.
    pub garbage: Vec<CopyName>,
    /// What has been found wrong, and has been dealt with.
    pub notes: Vec<String>,
    pub space: Space,
    pub device: u64,
}

pub struct FoundCopy {
    pub name: CopyName,
    pub record: Record,
    /// The record was lost, and this one has yet to be written.
    pub is_rebuilt: bool,
    pub is_at_dest: bool,
    pub used_at: Seconds,
    pub checked_at: Seconds,
    pub manifest_bytes: u64,
}
