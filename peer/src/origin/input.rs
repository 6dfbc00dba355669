//! What a send reads: a file, a directory, standard input or a URL.

use std::{
    fs::File,
    io::{self, Read},
    os::{fd::AsFd, unix::fs::FileExt},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use rustix::fs::FileType;
use strew_protocol::{
    Invalid,
    listing::as_path,
    manifest::Kind,
    spec::{Plan, Strategy},
};

use super::walk::{stamp_of, walk};
use crate::{
    disk::{ContentFiles, real},
    ingest::{Exclude, FILE_MODE, Stamp, Tree, TreeEntryKind},
};

const PAGE_BYTES: u64 = 4096;

pub struct Input {
    pub(super) name: String,
    pub(super) source: Source,
    pub(super) kind: Kind,
    tree: Option<Tree>,
    /// The input must have exactly this size.
    size: Option<u64>,
}

pub(super) enum Source {
    /// A lone file has a stamp here, and a tree's files have their own.
    Disk { root: File, files: Arc<ContentFiles>, stamp: Option<Stamp> },
    /// It can be read only once. A tree's files follow each other in it.
    Stream(Mutex<Box<dyn Read + Send>>),
}

impl Source {
    fn disk(root: File, stamp: Option<Stamp>) -> io::Result<Self> {
        let files = Arc::new(ContentFiles::of_input(real::wrap(root.try_clone()?))?);
        Ok(Self::Disk { root, files, stamp })
    }
}

impl Input {
    /// Blocks while a directory is listed.
    pub fn open(path: &Path, excludes: &[Exclude]) -> Result<Self, Invalid> {
        let name = path.display().to_string();
        let failed = |error: io::Error| Invalid(format!("cannot read {name}: {error}"));
        let file = File::open(path).map_err(failed)?;
        let stat = rustix::fs::fstat(&file).map_err(|error| failed(error.into()))?;
        let mode = stat.st_mode & 0o777;
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => {
                let tree = walk(&file, path, excludes)?;
                let size = Some(tree.size());
                let source = Source::disk(file, None).map_err(failed)?;
                Ok(Self { name, source, kind: Kind::Tree { mode }, tree: Some(tree), size })
            }
            // Files in /proc and the like claim to be empty.
            FileType::RegularFile
                if stat.st_size > 0 || file.read_at(&mut [0], 0).is_ok_and(|count| count == 0) =>
            {
                let source = Source::disk(file, Some(stamp_of(&stat))).map_err(failed)?;
                Ok(Self {
                    name,
                    source,
                    kind: Kind::File { mode },
                    tree: None,
                    size: Some(stat.st_size as u64),
                })
            }
            _ => Ok(Self::stream(name, file, None, None)),
        }
    }

    pub fn stdin() -> Result<Self, Invalid> {
        let file = io::stdin().as_fd().try_clone_to_owned();
        let file = file.map_err(|error| Invalid(format!("cannot read standard input: {error}")))?;
        // A wider pipe wakes both of its ends less often.
        let _ = rustix::pipe::fcntl_setpipe_size(&file, 1 << 20);
        Ok(Self::stream("standard input".into(), File::from(file), None, None))
    }

    /// `reader` is read once. The files of a `tree` follow each other in it.
    pub fn stream(
        name: String,
        reader: impl Read + Send + 'static,
        size: Option<u64>,
        tree: Option<Tree>,
    ) -> Self {
        let kind = if tree.is_some() { Kind::Tree { mode: 0o755 } } else { Kind::File { mode: FILE_MODE } };
        let size = tree.as_ref().map(Tree::size).or(size);
        Self { name, source: Source::Stream(Mutex::new(Box::new(reader))), kind, tree, size }
    }

    /// Input of any other size is never delivered.
    pub fn expect_size(&mut self, size: u64) -> Result<(), Invalid> {
        match self.size.replace(size) {
            Some(found) if found != size => Err(self.wrong_size(found, true)),
            _ => Ok(()),
        }
    }

    pub fn size(&self) -> Option<u64> {
        self.size
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn tree(&self) -> Option<&Tree> {
        self.tree.as_ref()
    }

    /// The defaults for this input.
    pub fn plan(&self, strategy: Strategy) -> Plan {
        let entries = self.tree.as_ref().map(|tree| tree.entries.len() as u64);
        let listing = self.tree.iter().flat_map(|tree| &tree.entries);
        let padding = listing
            .map(|entry| {
                if let TreeEntryKind::Folder = entry.kind {
                    PAGE_BYTES
                } else {
                    entry.size().wrapping_neg() % PAGE_BYTES
                }
            })
            .sum();
        Plan { spooled: self.files().is_none(), entries, padding, ..Plan::new(strategy, self.size) }
    }

    /// Where blocks can be read again, if anywhere.
    pub(super) fn files(&self) -> Option<Arc<ContentFiles>> {
        if let Source::Disk { files, .. } = &self.source { Some(files.clone()) } else { None }
    }

    /// `path` is empty for the input as a whole.
    pub(super) fn changed(&self, path: &[u8]) -> Invalid {
        Invalid(format!(
            "{} changed while it was being sent; send it again when nothing writes to it",
            self.name_of(path).display()
        ))
    }

    pub(super) fn failed(&self, path: &[u8], error: &io::Error) -> Invalid {
        Invalid(format!("cannot read {}: {error}", self.name_of(path).display()))
    }

    pub(super) fn wrong_size(&self, found: u64, is_all: bool) -> Invalid {
        let (more, expected) = (if is_all { "" } else { "more than " }, self.size.unwrap_or(0));
        Invalid(format!("{} has {more}{found} bytes, where {expected} are expected", self.name))
    }

    fn name_of(&self, path: &[u8]) -> PathBuf {
        if path.is_empty() { self.name.clone().into() } else { Path::new(&self.name).join(as_path(path)) }
    }
}
