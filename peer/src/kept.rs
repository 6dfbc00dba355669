//! A whole content in a store, with its manifest. Users can edit it, so it is checked when it is used.

use std::{
    fs::File,
    io::{self, BufReader, BufWriter, Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use serde::de::DeserializeOwned;
use strew_protocol::{
    block::{Shape, Verified},
    frame,
    link::FRAME_BYTES_MAX,
    listing::Item,
    manifest::{Manifest, Seal, SignedPage},
    spec::Spec,
    threads,
};

use crate::{
    body::{Body, describe},
    buffers::Pool,
};

pub struct Kept {
    pub(crate) manifest: Manifest,
    pub(crate) body: Body,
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

impl Kept {
    /// `path` is the content's, in its store.
    pub fn open(path: &Path) -> Result<Self, CopyError> {
        let open = || {
            let manifest = read_manifest(File::open(manifest_path(path))?)?;
            let seal = manifest.seal().ok_or(io::ErrorKind::UnexpectedEof)?;
            Ok(Self { manifest, body: Body::open(rustix::fs::CWD, path)?, seal })
        };
        open().map_err(|error| unreadable(&[], error))
    }

    /// What programs have added to a tree does not count.
    pub fn check(&self) -> Result<(), CopyError> {
        self.check_with(threads::count())
    }

    pub(crate) fn check_with(&self, threads: usize) -> Result<(), CopyError> {
        let mut entries = self.manifest.packs().flat_map(|entries| entries.iter());
        let own = self.body.root_flaw(self.seal.kind, self.seal.size).map(|flaw| (&[][..], flaw));
        match own.or_else(|| entries.find_map(|entry| Some((&*entry.path, self.body.flaw(entry)?)))) {
            Some((path, flaw)) => Err(CopyError::Damaged(format!("{} {flaw}", describe(path)))),
            None => self.for_each_block(threads, |_| Ok(())),
        }
    }

    /// Makes a durable copy at a new path, from verified blocks.
    pub fn copy_to(&self, path: &Path) -> Result<(), CopyError> {
        self.copy_into(&Body::create(rustix::fs::CWD, path, self.manifest.spec().plan.is_tree())?)
    }

    /// Makes a checked copy that is not synced. Large files are reflinked if they can be.
    pub fn clone_to(&self, path: &Path) -> Result<(), CopyError> {
        let is_tree = self.manifest.spec().plan.is_tree();
        let (target, packs) =
            (Body::create(rustix::fs::CWD, path, is_tree)?, Vec::from_iter(self.manifest.packs().cloned()));
        let large = packs
            .iter()
            .flat_map(|entries| entries.iter())
            .filter(|entry| matches!(entry.item, Item::Large { .. }));
        let mut large = large.map(|entry| &*entry.path).chain((!is_tree).then_some(&[][..]));
        let is_linked = large.all(|path| target.reflink(&self.body, path).is_ok());
        self.for_each_block(threads::count(), |block| match block.expected().shape {
            Shape::Part { .. } if is_linked => Ok(()),
            _ => target.write(block),
        })?;
        Ok(target.arrange(&packs, self.seal, false)?)
    }

    pub(crate) fn copy_into(&self, target: &Body) -> Result<(), CopyError> {
        self.for_each_block(threads::count(), |block| target.write(block))?;
        Ok(target.finish(&self.manifest.packs().cloned().collect::<Vec<_>>(), self.seal)?)
    }

    fn for_each_block(
        &self,
        threads: usize,
        visit: impl Fn(&Verified) -> io::Result<()> + Sync,
    ) -> Result<(), CopyError> {
        let (next, pool) = (AtomicU32::new(0), Pool::new(self.manifest.spec().plan.block_size.bytes()));
        let work = || {
            while let Some(expected) = self.manifest.expected(next.fetch_add(1, Relaxed)) {
                let mut buffer = pool.take();
                self.body
                    .read(&expected, buffer.as_mut())
                    .map_err(|(path, error)| unreadable(path, error))?;
                let bytes = buffer.freeze(expected.len);
                match expected.clone().verify(bytes.clone()) {
                    Some(block) => visit(&block)?,
                    None => {
                        let path = expected.first_wrong(&bytes).unwrap_or_default();
                        return Err(CopyError::Damaged(format!("{} has other bytes", describe(path))));
                    }
                }
            }
            Ok(())
        };
        let work = || work().inspect_err(|_| next.store(self.manifest.blocks(), Relaxed));
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..threads.min(8)).map(|_| scope.spawn(work)).collect();
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }
}

/// Only an error that is about the content counts as damage, since damage gets it withdrawn.
fn unreadable(path: &[u8], error: io::Error) -> CopyError {
    use rustix::io::Errno;
    let why = format!("{} cannot be read: {error}", describe(path));
    match Errno::from_io_error(&error) {
        Some(Errno::ACCESS | Errno::MFILE | Errno::NFILE | Errno::NOMEM) => io::Error::other(why).into(),
        _ => CopyError::Damaged(why),
    }
}

pub(crate) fn manifest_path(content: &Path) -> PathBuf {
    content.with_added_extension("manifest")
}

/// Frames: the spec, and then each page. `page` is asked for one at a time, so it may take a lock.
pub(crate) fn write_manifest(
    content: &Path,
    spec: &Spec,
    page: impl FnMut(u32) -> Option<SignedPage>,
) -> io::Result<()> {
    // It lists what private folders hold, so only those who may ask the daemon can read it.
    let file = &File::options().write(true).create_new(true).mode(0o640).open(manifest_path(content))?;
    let (mut writer, mut bytes) = (BufWriter::new(file), Vec::new());
    frame::put(&mut bytes, spec);
    for page in (0..).map_while(page) {
        frame::put(&mut bytes, &page);
        writer.write_all(&std::mem::take(&mut bytes))?;
    }
    writer.flush()?;
    file.sync_all()
}

fn read_manifest(file: File) -> io::Result<Manifest> {
    fn next<T: DeserializeOwned>(reader: &mut impl Read) -> io::Result<T> {
        let mut len = [0; 4];
        reader.read_exact(&mut len)?;
        let mut bytes = vec![0; FRAME_BYTES_MAX.min(u32::from_le_bytes(len) as usize)];
        reader.read_exact(&mut bytes)?;
        frame::decode(&bytes).map_err(io::Error::other)
    }
    let mut reader = BufReader::new(file);
    let mut manifest = Manifest::new(next(&mut reader)?);
    while manifest.seal().is_none() {
        manifest.restore(next(&mut reader)?).map_err(io::Error::other)?;
    }
    Ok(manifest)
}
