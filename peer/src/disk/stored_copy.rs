//! A whole content in a store, with its manifest. Users can edit it, so it is checked when it is used.

use std::{
    io,
    path::Path,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use rustix::io::Errno;
use serde::de::DeserializeOwned;
use strew_protocol::{
    block::{Expected, Shape, Verified},
    frame,
    link::FRAME_BYTES_MAX,
    listing::{Item, as_path},
    manifest::{Manifest, Seal, SignedPage},
    spec::Spec,
    threads,
};

use super::{Access, ContentFiles, OpenFile, SyncScope, real};
use crate::blocks::Pool;

/// More would only wait for the disk.
const THREADS_MAX: usize = 8;

pub struct StoredCopy {
    pub manifest: Manifest,
    pub files: ContentFiles,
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
            Ok(Self { manifest, files: ContentFiles::open(folder, name)?, seal })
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
        self.for_each_block(threads, |_| Ok(()))
    }

    /// Whether its modes let users other than its owner read all of it.
    pub fn is_readable_by_group(&self) -> bool {
        let allows = |mode: u32, rights: u32| mode >> 3 & rights == rights || mode & rights == rights;
        let is_readable = |item: &Item| match *item {
            Item::Folder { mode } => allows(mode, 0o5),
            Item::Small { mode, .. } | Item::Large { mode, .. } => allows(mode, 0o4),
            Item::Link { .. } => true,
        };
        allows(self.seal.kind.mode(), if self.manifest.spec().plan.is_tree() { 0o5 } else { 0o4 })
            && self.manifest.packs().flat_map(|entries| entries.iter()).all(|entry| is_readable(&entry.item))
    }

    /// Makes a durable copy at a new path, from verified blocks.
    pub fn copy_to(&self, path: &Path) -> Result<(), CopyError> {
        let target = self.create_target(path)?;
        self.for_each_block(threads::count(), |block| target.write(block))?;
        Ok(target.finish(&Vec::from_iter(self.manifest.packs().cloned()), self.seal)?)
    }

    /// Makes a checked copy that is not synced. Large files are reflinked if they can be.
    pub fn clone_to(&self, path: &Path) -> Result<(), CopyError> {
        let target = self.create_target(path)?;
        let packs = Vec::from_iter(self.manifest.packs().cloned());
        let entries = packs.iter().flat_map(|entries| entries.iter());
        let large =
            entries.filter(|entry| matches!(entry.item, Item::Large { .. })).map(|entry| &*entry.path);
        let lone_file = (!self.manifest.spec().plan.is_tree()).then_some(&[][..]);
        let is_linked = large.chain(lone_file).all(|path| target.reflink(&self.files, path).is_ok());
        self.for_each_block(threads::count(), |block| match block.expected().shape {
            Shape::Part { .. } if is_linked => Ok(()),
            _ => target.write(block),
        })?;
        Ok(target.arrange(&packs, self.seal, false)?)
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
        threads: usize,
        visit: impl Fn(&Verified) -> io::Result<()> + Sync,
    ) -> Result<(), CopyError> {
        let next = AtomicU32::new(0);
        let pool = Pool::new(self.manifest.spec().plan.block_size.bytes());
        let work = || {
            while let Some(expected) = self.manifest.expected(next.fetch_add(1, Relaxed)) {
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

/// Writes the spec and then each page, as frames, and returns the file's size. `page` is asked for one at a time, so it
/// may take a lock.
pub(super) fn write_manifest(
    folder: &dyn OpenFile,
    content_name: &[u8],
    spec: &Spec,
    page: impl FnMut(u32) -> Option<SignedPage>,
) -> io::Result<u64> {
    // It lists what private folders hold, so only those who may ask the daemon can read it.
    let file = folder.open(&manifest_name(content_name), Access::Replace(0o640))?;
    let mut bytes = Vec::new();
    frame::put(&mut bytes, spec);
    for page in (0..).map_while(page) {
        if bytes.len() > FRAME_BYTES_MAX {
            file.append(&std::mem::take(&mut bytes))?;
        }
        frame::put(&mut bytes, &page);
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
    Ok(manifest)
}
