//! How bytes become content, whether they are a file's, a tree's, a pipe's, a URL's or a value's. Nothing here does I/O.
//!
//! A [`Cutter`] says which bytes make each block, and the caller reads them. A [`Pager`] turns the blocks' hashes into
//! signed pages. A [`Sender`] holds the conversation with the tracker.

mod cutter;
mod pages;
mod sender;
mod spool;
mod tree;

pub use self::{
    cutter::{Cut, Cutter, FileRead, Hashed},
    pages::{Pager, page_blocks},
    sender::{Sender, SenderAction, SenderError, State},
    spool::Spool,
    tree::{Exclude, FILE_MODE, Stamp, Tree, TreeEntry, TreeEntryKind, is_excluded},
};
