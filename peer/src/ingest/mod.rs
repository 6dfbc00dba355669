//! How bytes become content, whether they are a file's, a tree's, a pipe's, a URL's or a value's. Nothing here does I/O.
//!
//! A [`Cutter`] says which bytes make each block, and the caller reads them. A [`Pager`] turns the blocks' hashes into
//! signed pages. A [`Sender`] holds the conversation with the tracker.

mod chmod;
mod cutter;
mod filter;
mod pages;
mod sender;
mod spool;
mod tree;

pub use self::{
    chmod::Chmod,
    cutter::{Cut, Cutter, FileRead, Hashed},
    filter::{Filter, Pattern},
    pages::{Pager, page_blocks},
    sender::{Sender, SenderAction, SenderError, State},
    spool::Spool,
    tree::{FILE_MODE, Stamp, Tree, TreeEntry, TreeEntryKind},
};
