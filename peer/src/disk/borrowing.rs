//! Lets a tree take hard links to the unchanged files of the folder that it is to update, so that they cost no room and
//! no writing. Those files are a user's, and in use: nothing is ever written to them.

use std::{
    collections::HashSet,
    io,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use strew_protocol::{
    listing::{Entry, Item},
    lock, signing,
    times::UnixNanos,
};

use super::{Access, ContentFiles, FileKind, OpenFile, sparse};

const COPY_BYTES: usize = 1 << 20;

type Paths = HashSet<Box<[u8]>>;

/// The file or the folder that a content is to update.
pub(super) struct Lender {
    files: Arc<ContentFiles>,
    /// The paths of the borrowed files. It is held while a file is linked, opened for writing, or replaced.
    borrowed: Mutex<Paths>,
    /// Bytes that had been verified have been copied since, and may have been edited in between.
    has_copied: AtomicBool,
}

impl Lender {
    pub fn new(files: Arc<ContentFiles>) -> Self {
        Self { files, borrowed: Mutex::default(), has_copied: AtomicBool::new(false) }
    }
}

impl ContentFiles {
    /// What this content is to update. This call does not block.
    pub fn outdated(&self) -> Option<&Arc<ContentFiles>> {
        self.lender.as_ref().map(|lender| &lender.files)
    }

    /// Links a file that has the entry's size, mode and time. Its bytes must be verified all the same. Returns whether
    /// it has done so.
    pub fn borrow(&self, Entry { path, item }: &Entry, time: Option<UnixNanos>) -> bool {
        let (mode, size) = match *item {
            Item::Small { mode, size, .. } => (mode, size.into()),
            Item::Large { mode, size } => (mode, size),
            _ => return false,
        };
        let Some(Lender { files, borrowed, .. }) = &self.lender else { return false };
        let link = || {
            let found = files.entry(path)?.stat(b"")?;
            let is_alike = found.kind == FileKind::File
                && (found.mode, found.size) == (mode, size)
                && time.is_none_or(|time| is_same_time(found.modified, time));
            if !is_alike {
                return Ok(false);
            }
            let mut borrowed = lock(borrowed);
            let link = || files.root.hard_link(path, &*self.root, path);
            link().or_else(|_| self.make_folders_for(path).and_then(|()| link()))?;
            borrowed.insert(path.to_vec().into());
            // Where links are not counted, an update that resumes would take the file for its own.
            if self.root.stat(path)?.links == 1 {
                self.root.remove_file(path)?;
                borrowed.remove(&**path);
            }
            io::Result::Ok(borrowed.contains(&**path))
        };
        link().unwrap_or(false)
    }

    pub fn is_borrowed(&self, path: &[u8]) -> bool {
        self.lender.as_ref().is_some_and(|lender| lock(&lender.borrowed).contains(path))
    }

    /// A file may be opened for writing while the guard is held. If it is borrowed, it has turned out to differ, and a
    /// copy takes its place.
    pub(super) fn stop_borrowing(&self, path: &[u8]) -> io::Result<Option<MutexGuard<'_, Paths>>> {
        let Some(lender) = &self.lender else { return Ok(None) };
        let mut borrowed = lock(&lender.borrowed);
        if borrowed.contains(path) {
            lender.has_copied.store(true, Relaxed);
            // The path must lead to the verified blocks all along, since they are being served.
            let staged = format!(".strew-{:016x}", u64::from_le_bytes(signing::random())).into_bytes();
            copy(&*self.entry(path)?, &*self.root.open(&staged, Access::Write)?)?;
            self.root.rename(&staged, &*self.root, path, true)?;
            borrowed.remove(path);
        }
        Ok(Some(borrowed))
    }

    /// Whether all must be read again before it counts as verified.
    pub(super) fn has_unverified_bytes(&self) -> bool {
        self.lender.as_ref().is_some_and(|lender| lender.has_copied.load(Relaxed))
    }
}

/// Some file systems keep only whole seconds.
fn is_same_time(found: f64, wanted: UnixNanos) -> bool {
    let wanted = wanted as f64 / 1e9;
    (found - wanted).abs() < 1e-6 || found == wanted.floor()
}

fn copy(source: &dyn OpenFile, target: &dyn OpenFile) -> io::Result<()> {
    if target.reflink(source).is_ok() {
        return Ok(());
    }
    let size = source.stat(b"")?.size;
    let mut buffer = vec![0; COPY_BYTES];
    for offset in (0..size).step_by(COPY_BYTES) {
        let bytes = &mut buffer[..(size - offset).min(COPY_BYTES as u64) as usize];
        source.read_exact_at(bytes, offset)?;
        sparse::write(target, bytes, offset)?;
    }
    Ok(())
}
