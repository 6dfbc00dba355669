//! What a send reads: a file, a directory, standard input or a URL.

use std::{
    fs::File,
    io::{self, Read},
    os::{fd::AsFd, unix::fs::FileExt},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use rustix::fs::{FileType, Mode, OFlags};
use strew_protocol::{
    Invalid,
    history::Annotation,
    listing::as_path,
    manifest::Kind,
    spec::{BlockSize, Plan, Strategy},
};

use super::{
    KnownFiles, WalkOptions,
    walk::{stamp_of, walk},
};
use crate::{
    content::{Base, has_scattered_changes},
    disk::{ContentFiles, real},
    ingest::{Chmod, FILE_MODE, Stamp, Tree, TreeEntry, TreeEntryKind},
};

const PAGE_BYTES: u64 = 4096;
/// Blocks that travel as differences are this many times as large. Each costs the same messages however little of it
/// travels, while a node that turns out to lack the base still has over a hundred.
const DIFFERENCE_BLOCK_FACTOR: u64 = 8;
/// That may turn at most one in this many bytes of a tree from large files into packs.
const PACKED_PART_MAX: u64 = 20;

pub struct Input {
    pub(super) name: String,
    pub(super) source: Source,
    pub(super) kind: Kind,
    tree: Option<Tree>,
    /// The input must have exactly this size.
    size: Option<u64>,
    base: Option<Arc<ContentFiles>>,
    pub(super) known_files: Option<Arc<KnownFiles>>,
    /// Of a source on the Hub.
    commit: Option<String>,
}

pub(super) enum Source {
    /// A lone file has a stamp here, and a tree's files have their own.
    Disk { root: File, files: Arc<ContentFiles>, stamp: Option<Stamp>, follows_links: bool },
    /// It can be read only once. A tree's files follow each other in it.
    Stream(Mutex<Box<dyn Read + Send>>),
}

impl Source {
    fn disk(root: File, stamp: Option<Stamp>, follows_links: bool) -> io::Result<Self> {
        let files = Arc::new(ContentFiles::of_input(real::wrap(root.try_clone()?), follows_links)?);
        Ok(Self::Disk { root, files, stamp, follows_links })
    }
}

impl Input {
    /// Blocks while a directory is listed.
    pub fn open(path: &Path, options: &WalkOptions) -> Result<Self, Invalid> {
        let name = path.display().to_string();
        let failed = |error: io::Error| Invalid(format!("cannot read {name}: {error}"));
        let file = File::open(path).map_err(failed)?;
        let stat = rustix::fs::fstat(&file).map_err(|error| failed(error.into()))?;
        let file_type = FileType::from_raw_mode(stat.st_mode);
        let mode = options.chmod.apply(stat.st_mode & 0o777, file_type == FileType::Directory);
        match file_type {
            FileType::Directory => {
                let tree = walk(&file, path, options)?;
                let size = Some(tree.size());
                let source = Source::disk(file, None, options.follows_links).map_err(failed)?;
                Ok(Self::new(name, source, Kind::Tree { mode }, Some(tree), size))
            }
            // Files in /proc and the like claim to be empty.
            FileType::RegularFile
                if stat.st_size > 0 || file.read_at(&mut [0], 0).is_ok_and(|count| count == 0) =>
            {
                let source = Source::disk(file, Some(stamp_of(&stat)), false).map_err(failed)?;
                Ok(Self::new(name, source, Kind::File { mode }, None, Some(stat.st_size as u64)))
            }
            _ => {
                let mut input = Self::stream(name, file, None, None);
                input.change_modes(&options.chmod);
                Ok(input)
            }
        }
    }

    fn new(name: String, source: Source, kind: Kind, tree: Option<Tree>, size: Option<u64>) -> Self {
        Self { name, source, kind, tree, size, base: None, known_files: None, commit: None }
    }

    pub fn set_commit(&mut self, commit: String) {
        self.commit = Some(commit);
    }

    /// What the history says of a send of this input.
    pub(super) fn annotation(&self, message: Option<String>) -> Annotation {
        let absolute =
            std::path::absolute(&self.name).ok().filter(|_| matches!(self.source, Source::Disk { .. }));
        let source = absolute.map_or_else(|| self.name.clone(), |path| path.display().to_string());
        Annotation { message, source: Some(source), commit: self.commit.clone() }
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
        Self::new(name, Source::Stream(Mutex::new(Box::new(reader))), kind, tree, size)
    }

    /// For a stream. [`Self::open`] goes by its options.
    pub fn change_modes(&mut self, chmod: &Chmod) {
        let (Kind::File { mode } | Kind::Tree { mode }) = &mut self.kind;
        *mode = chmod.apply(*mode, self.tree.is_some());
        for entry in self.tree.iter_mut().flat_map(|tree| &mut tree.entries) {
            entry.mode = chmod.apply(entry.mode, entry.is_folder());
        }
    }

    /// The stream leaves out the files that these skip.
    pub fn set_known_files(&mut self, known_files: Arc<KnownFiles>) {
        self.known_files = Some(known_files);
    }

    /// Names the sender's copy of a version that the nodes may hold.
    pub fn set_base(&mut self, path: &Path) -> io::Result<()> {
        let root = rustix::fs::open(path, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
        self.base = Some(ContentFiles::of_input(real::wrap(root.into()), true)?.into());
        Ok(())
    }

    pub(super) fn bases(&self) -> Vec<Base> {
        Vec::from_iter(self.base.clone().map(|files| Base { files, is_related: true }))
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

    /// The defaults for this input. With a base, this call blocks.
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
        let factor = if self.travels_as_differences() { DIFFERENCE_BLOCK_FACTOR } else { 1 };
        let block_size = BlockSize::fitting(self.size.map(|size| size.saturating_mul(factor)));
        Plan {
            block_size,
            spooled: self.files().is_none(),
            entries,
            padding,
            ..Plan::new(strategy, self.size)
        }
    }

    /// Goes by the largest file. A tree's smaller files must keep blocks of their own, since packs have no differences.
    fn travels_as_differences(&self) -> bool {
        let (Some(files), Some(size), Some(_)) = (self.files(), self.size, &self.base) else { return false };
        let Some(tree) = &self.tree else { return has_scattered_changes(&files, &[], size, self.bases()) };
        let block_bytes = |size: u64| BlockSize::fitting(Some(size)).bytes() as u64;
        let newly_packed = block_bytes(size) + 1..=block_bytes(size.saturating_mul(DIFFERENCE_BLOCK_FACTOR));
        let packed_bytes: u64 =
            tree.entries.iter().map(TreeEntry::size).filter(|size| newly_packed.contains(size)).sum();
        let largest = tree
            .entries
            .iter()
            .max_by_key(|entry| entry.size())
            .filter(|_| packed_bytes <= size / PACKED_PART_MAX);
        largest.is_some_and(|file| has_scattered_changes(&files, &file.path, file.size(), self.bases()))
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
