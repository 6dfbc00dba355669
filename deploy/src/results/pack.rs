//! The worker's side: lists a run's output folder once, and reads the stream from any offset.
//!
//! The worker may be root, and the folder is the program's. So no symlink is followed, and with `--run-as` only that
//! user's own files are read, which rules out a hard link to the worker's key.

use std::{
    fs::{self, File},
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{FileExt, MetadataExt},
    },
    path::Path,
};

use strew_peer::disk::{join, real::open_beneath};
use strew_protocol::{data_folder, frame, hash::Id, listing::as_path, units};

use super::{BYTES_MAX, ENTRIES_MAX, Entry, FileInfo, LENGTH_BYTES, Listing, PATHS_BYTES_MAX};

/// In a run's folder: what the program writes to, and the list of that, which starts with a header and a checksum.
pub const OUTPUT: &str = "output";
const LISTING: &str = "output.list";
const HEADER: &[u8] = b"strew results 1\n";
const EXAMPLES_MAX: usize = 8;

/// Its calls block.
pub struct Packer<'a> {
    pub run_folder: &'a Path,
    pub owner: Option<u32>,
    /// Keeps the list if the disk has no room for it.
    pub unsaved_head: &'a mut Option<Vec<u8>>,
}

/// What the limits still allow.
struct Room {
    bytes: u64,
    path_bytes: usize,
}

impl Packer<'_> {
    /// The stream up to the first file's bytes. The first call hashes the files, so what changes later is noticed.
    fn head(&mut self) -> io::Result<Vec<u8>> {
        if let Some(head) = self.unsaved_head {
            return Ok(head.clone());
        }
        let path = self.run_folder.join(LISTING);
        let saved = fs::read(&path).unwrap_or_default();
        if let Some((checksum, head)) =
            saved.strip_prefix(HEADER).and_then(|rest| rest.split_first_chunk::<32>())
            && blake3::hash(head) == *checksum
        {
            return Ok(head.into());
        }
        let mut head = Vec::new();
        frame::put(&mut head, &self.list()?);
        if data_folder::replace_file(&path, &[HEADER, blake3::hash(&head).as_bytes(), &head].concat())
            .is_err()
        {
            *self.unsaved_head = Some(head.clone());
        }
        Ok(head)
    }

    pub fn read(&mut self, offset: u64, bytes_max: usize) -> io::Result<Vec<u8>> {
        let head = self.head()?;
        let listing: Listing = frame::decode(&head[LENGTH_BYTES..]).map_err(io::Error::other)?;
        let wanted = offset..offset.saturating_add(bytes_max as u64);
        let clamp = |at: u64| at.min(head.len() as u64) as usize;
        let mut bytes = head[clamp(wanted.start)..clamp(wanted.end)].to_vec();
        let root = self.open_root()?;
        let mut start = head.len() as u64;
        for Entry { path, file } in &listing.entries {
            let end = start + file.map_or(0, |file| file.size);
            let from = start.max(wanted.start);
            let to = end.min(wanted.end);
            if from < to {
                let filled = bytes.len();
                bytes.resize(filled + (to - from) as usize, 0);
                let read = self
                    .open_file(&root, path)
                    .and_then(|file| file.read_exact_at(&mut bytes[filled..], from - start));
                read.map_err(|error| io::Error::other(format!("{:?}: {error}", as_path(path))))?;
            }
            start = end;
        }
        if bytes.is_empty() {
            Err(io::Error::other("they have changed since they were listed"))
        } else {
            Ok(bytes)
        }
    }

    fn open_root(&self) -> io::Result<File> {
        open_beneath(&File::open(self.run_folder)?, OUTPUT.as_bytes())
    }

    fn open_file(&self, root: &File, path: &[u8]) -> io::Result<File> {
        let file = open_beneath(root, path)?;
        match file.metadata()? {
            found if !found.is_file() => Err(io::Error::other("it is no plain file")),
            found if self.owner.is_some_and(|owner| owner != found.uid()) => {
                Err(io::Error::other("it belongs to another user"))
            }
            _ => Ok(file),
        }
    }

    fn list(&self) -> io::Result<Listing> {
        let root = self.open_root()?;
        let mut listing = Listing::default();
        let mut room = Room { bytes: BYTES_MAX, path_bytes: PATHS_BYTES_MAX };
        let mut folders = vec![Vec::new()];
        while let Some(folder) = folders.pop() {
            let children = match children_of(&root, &folder) {
                Ok(children) => children,
                Err(error) => {
                    listing.leave_out(&folder, &error);
                    continue;
                }
            };
            for (path, kind) in children {
                let has_room = listing.entries.len() < ENTRIES_MAX && path.len() <= room.path_bytes;
                let file = match kind {
                    _ if !has_room => {
                        Err(io::Error::other(format!("results have at most {ENTRIES_MAX} entries")))
                    }
                    kind if kind.is_dir() => Ok(None),
                    kind if kind.is_file() => self.hash(&root, &path, room.bytes).map(Some),
                    _ => Err(io::Error::other("it is a symlink, or no plain file")),
                };
                match file {
                    Ok(file) => {
                        room.bytes -= file.map_or(0, |file| file.size);
                        room.path_bytes -= path.len();
                        folders.extend(file.is_none().then(|| path.clone()));
                        listing.entries.push(Entry { path, file });
                    }
                    Err(error) => listing.leave_out(&path, &error),
                }
            }
        }
        Ok(listing)
    }

    fn hash(&self, root: &File, path: &[u8], bytes_max: u64) -> io::Result<FileInfo> {
        let file = self.open_file(root, path)?;
        let found = file.metadata()?;
        if found.len() > bytes_max {
            return Err(io::Error::other(format!("results have at most {} in all", units::size(BYTES_MAX))));
        }
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader(io::Read::take(file, found.len()))?;
        Ok(FileInfo { size: hasher.count(), mode: found.mode(), id: Id(hasher.finalize().into()) })
    }
}

impl Listing {
    fn leave_out(&mut self, path: &[u8], why: &io::Error) {
        self.left_out.count += 1;
        if self.left_out.examples.len() < EXAMPLES_MAX {
            self.left_out.examples.push(format!("{:?}: {why}", as_path(path)));
        }
    }
}

/// Sorted by their paths.
fn children_of(root: &File, folder: &[u8]) -> io::Result<Vec<(Vec<u8>, fs::FileType)>> {
    let handle = open_beneath(root, if folder.is_empty() { b"." } else { folder })?;
    let mut children = Vec::new();
    for child in fs::read_dir(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&handle)))? {
        let child = child?;
        children.push((join(folder, child.file_name().as_bytes()), child.file_type()?));
    }
    children.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(children)
}
