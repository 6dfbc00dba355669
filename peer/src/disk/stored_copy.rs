//! A whole content in a store, with its manifest. Users can edit it, so it is checked when it is used.

use std::{
    io,
    path::Path,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use rustix::io::Errno;
use serde::de::DeserializeOwned;
use strew_protocol::{
    block::{Expected, Shape, Verified},
    frame,
    link::FRAME_BYTES_MAX,
    listing::{Item, as_path},
    lock,
    manifest::{Manifest, Seal},
    threads,
    times::SignedTimes,
};

use super::{Access, ContentFiles, OpenFile, Subset, SyncScope, real};
use crate::{blocks::Pool, ingest::Filter};

/// More would only wait for the disk.
const THREADS_MAX: usize = 8;
/// Starts the times, which follow the last page. 0.1.0 reads no further than that page.
const TIMES_HEADER: [u8; 12] = *b"strew times1";

pub struct StoredCopy {
    pub manifest: Manifest,
    pub files: Arc<ContentFiles>,
    pub seal: Seal,
}

#[derive(Debug, thiserror::Error)]
pub enum CopyError {
    /// Says how the content differs from its id.
    #[error("{0}")]
    Damaged(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl StoredCopy {
    /// `path` is the content's, in its store.
    pub fn open(path: &Path) -> Result<Self, CopyError> {
        let (folder, name) = real::open_parent(path).map_err(|error| unreadable(&[], error))?;
        Self::open_in(&*folder, name)
    }

    pub(super) fn open_in(folder: &dyn OpenFile, name: &[u8]) -> Result<Self, CopyError> {
        let open = || {
            let manifest = read_manifest(&*folder.open(&manifest_name(name), Access::Read)?)?;
            let seal = manifest.seal().ok_or(io::ErrorKind::UnexpectedEof)?;
            Ok(Self { manifest, files: ContentFiles::open(folder, name)?.into(), seal })
        };
        open().map_err(|error| unreadable(&[], error))
    }

    /// What programs have added to a tree does not count.
    pub fn check(&self) -> Result<(), CopyError> {
        self.check_with(threads::count())
    }

    pub(super) fn check_with(&self, threads: usize) -> Result<(), CopyError> {
        let judge = |path: &[u8], mismatch: io::Result<Option<&str>>| match mismatch {
            Ok(None) => Ok(()),
            Ok(Some(mismatch)) => Err(CopyError::Damaged(format!("{} {mismatch}", describe(path)))),
            Err(error) => Err(unreadable(path, error)),
        };
        judge(&[], self.files.root_mismatch(self.seal, self.manifest.spec().plan.is_tree()))?;
        for entry in self.manifest.packs().flat_map(|entries| entries.iter()) {
            judge(&entry.path, self.files.mismatch(entry))?;
        }
        self.for_each_block(&Subset::all(&self.manifest), threads, |_| Ok(()))
    }

    /// Whether its modes let users other than its owner read all of these entries.
    pub fn is_readable_by_group(&self, subset: &Subset) -> bool {
        let allows = |mode: u32, rights: u32| mode >> 3 & rights == rights || mode & rights == rights;
        let is_readable = |item: &Item| match *item {
            Item::Folder { mode } => allows(mode, 0o5),
            Item::Small { mode, .. } | Item::Large { mode, .. } => allows(mode, 0o4),
            Item::Link { .. } => true,
        };
        allows(self.seal.kind.mode(), if self.manifest.spec().plan.is_tree() { 0o5 } else { 0o4 })
            && subset.entries().all(|(entry, _)| is_readable(&entry.item))
    }

    /// Makes a durable copy of what the filter includes at a new path, from verified blocks, and gives its seal.
    pub fn copy_to(&self, path: &Path, filter: &Filter) -> Result<Seal, CopyError> {
        let subset = &Subset::new(&self.manifest, filter);
        let target = self.create_target(path)?;
        self.for_each_block(subset, threads::count(), |block| target.write(block))?;
        target.finish(subset)?;
        Ok(subset.seal)
    }

    /// Makes a checked copy that is not synced. Large files are reflinked if they can be.
    pub fn clone_to(&self, path: &Path) -> Result<(), CopyError> {
        let target = self.create_target(path)?;
        let all = Subset::all(&self.manifest);
        let entries = all.entries().map(|(entry, _)| entry);
        let large =
            entries.filter(|entry| matches!(entry.item, Item::Large { .. })).map(|entry| &*entry.path);
        let lone_file = (!self.manifest.spec().plan.is_tree()).then_some(&[][..]);
        let is_linked = large.chain(lone_file).all(|path| target.reflink(&self.files, path).is_ok());
        self.for_each_block(&all, threads::count(), |block| match block.expected().shape {
            Shape::Part { .. } if is_linked => Ok(()),
            _ => target.write(block),
        })?;
        Ok(target.arrange(&all, false)?)
    }

    fn create_target(&self, path: &Path) -> io::Result<ContentFiles> {
        let (folder, name) = real::open_parent(path)?;
        ContentFiles::create(&*folder, name, self.manifest.spec().plan.is_tree())
    }

    pub fn read_block(&self, expected: Expected, pool: &Pool) -> Result<Verified, CopyError> {
        let mut buffer = pool.take();
        self.files.read(&expected, buffer.as_mut()).map_err(|(path, error)| unreadable(path, error))?;
        let bytes = buffer.freeze(expected.len);
        expected.clone().verify(bytes.clone()).ok_or_else(|| {
            let path = expected.first_wrong(&bytes).unwrap_or_default();
            CopyError::Damaged(format!("{} has other bytes", describe(path)))
        })
    }

    fn for_each_block(
        &self,
        subset: &Subset,
        threads: usize,
        visit: impl Fn(&Verified) -> io::Result<()> + Sync,
    ) -> Result<(), CopyError> {
        let next = AtomicU32::new(0);
        let pool = Pool::new(self.manifest.spec().plan.block_size.bytes());
        let work = || {
            let blocks = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
            let blocks = blocks.take_while(|&block| block < self.manifest.blocks());
            for expected in blocks.filter_map(|block| subset.expected(&self.manifest, block)) {
                visit(&self.read_block(expected, &pool)?)?;
            }
            Ok(())
        };
        // An error stops the other threads too.
        let work = || work().inspect_err(|_| next.store(self.manifest.blocks(), Relaxed));
        let threads = threads.min(THREADS_MAX).min(self.manifest.blocks() as usize);
        std::thread::scope(|scope| {
            let helpers = Vec::from_iter((1..threads).map(|_| scope.spawn(work)));
            let mut result = work();
            for helper in helpers {
                result = result.and(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            }
            result
        })
    }
}

/// Whether a failed read says something about the file. Any other error, such as a lack of descriptors or of rights,
/// is about the process.
pub fn is_damage(error: &io::Error) -> bool {
    match Errno::from_io_error(error) {
        Some(errno) => [
            Errno::NOENT,
            Errno::NOTDIR,
            Errno::ISDIR,
            Errno::LOOP,
            Errno::SPIPE,
            Errno::NXIO,
            Errno::IO,
            Errno::BADMSG,
            Errno::UCLEAN,
        ]
        .contains(&errno),
        None => matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidData),
    }
}

fn unreadable(path: &[u8], error: io::Error) -> CopyError {
    let why = format!("{} cannot be read: {error}", describe(path));
    if is_damage(&error) { CopyError::Damaged(why) } else { io::Error::new(error.kind(), why).into() }
}

/// Names a file in a message.
fn describe(path: &[u8]) -> String {
    if path.is_empty() { "the content".into() } else { format!("{:?}", as_path(path)) }
}

fn manifest_name(content_name: &[u8]) -> Vec<u8> {
    [content_name, b".manifest"].concat()
}

/// Writes the spec, each page, and a tree's times, as frames, and returns the file's size. The lock is taken for one
/// page at a time.
pub(super) fn write_manifest(
    folder: &dyn OpenFile,
    content_name: &[u8],
    manifest: &Mutex<Manifest>,
) -> io::Result<u64> {
    // It lists what private folders hold, so only those who may ask the daemon can read it.
    let file = folder.open(&manifest_name(content_name), Access::Replace(0o640))?;
    let flush_if_long = |bytes: &mut Vec<u8>| match bytes.len() > FRAME_BYTES_MAX {
        true => file.append(&std::mem::take(bytes)),
        false => Ok(()),
    };
    let spec = lock(manifest).spec().clone();
    let pages = 0..lock(manifest).page_ends().len() as u32;
    let mut bytes = Vec::new();
    frame::put(&mut bytes, &spec);
    for page in pages.clone().filter_map(|index| lock(manifest).page(index)) {
        flush_if_long(&mut bytes)?;
        frame::put(&mut bytes, &page);
    }
    if spec.plan.is_tree() {
        frame::put(&mut bytes, &TIMES_HEADER);
    }
    for times in pages.filter_map(|index| Some((index, lock(manifest).page_times(index)?))) {
        flush_if_long(&mut bytes)?;
        frame::put(&mut bytes, &times);
    }
    file.append(&bytes)?;
    file.sync(SyncScope::File)?;
    Ok(file.stat(b"")?.size)
}

fn read_manifest(file: &dyn OpenFile) -> io::Result<Manifest> {
    fn next<T: DeserializeOwned>(file: &dyn OpenFile, offset: &mut u64) -> io::Result<T> {
        let mut len = [0; 4];
        file.read_exact_at(&mut len, *offset)?;
        let mut bytes = vec![0; FRAME_BYTES_MAX.min(u32::from_le_bytes(len) as usize)];
        file.read_exact_at(&mut bytes, *offset + 4)?;
        *offset += 4 + bytes.len() as u64;
        frame::decode(&bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
    }
    let mut offset = 0;
    let mut manifest = Manifest::new(next(file, &mut offset)?);
    while manifest.seal().is_none() {
        // A page with a damaged signature would be served, and every leecher would refuse it.
        manifest.accept(next(file, &mut offset)?).map_err(|_| {
            io::Error::new(io::ErrorKind::InvalidData, "its manifest is not the one that was signed")
        })?;
    }
    // Times that are missing or damaged leave the content whole. Their signatures serve as checksums.
    let mut read_times = || {
        let mut has_more =
            manifest.spec().plan.is_tree() && next::<[u8; 12]>(file, &mut offset)? == TIMES_HEADER;
        while has_more {
            let (index, times): (u32, SignedTimes) = next(file, &mut offset)?;
            has_more = manifest.accept_times(index, &times);
        }
        io::Result::Ok(())
    };
    let _ = read_times();
    Ok(manifest)
}
