//! The collector's side: checks the stream, and writes it to a new folder, which gets its name only when it is whole.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::PathBuf,
};

use strew_protocol::{data_folder::folder_of, frame, listing::as_path};
use tempfile::TempDir;

use super::{BYTES_MAX, ENTRIES_MAX, Entry, FileInfo, LENGTH_BYTES, LISTING_BYTES_MAX, LeftOut, Listing};

/// Its calls block. Dropping it removes what it has written.
pub struct Unpacker {
    target: PathBuf,
    staged: TempDir,
    offset: u64,
    /// What has come of the listing, until that is whole.
    head: Option<Vec<u8>>,
    /// The entries that have not been begun.
    entries: VecDeque<Entry>,
    open: Option<OpenFile>,
    summary: Summary,
}

#[derive(Default)]
pub struct Summary {
    pub files: u64,
    pub bytes: u64,
    pub left_out: LeftOut,
}

struct OpenFile {
    path: Vec<u8>,
    info: FileInfo,
    file: File,
    hasher: blake3::Hasher,
}

impl Unpacker {
    pub fn new(target: PathBuf) -> io::Result<Self> {
        let staged = tempfile::Builder::new()
            .prefix(".strew-results-")
            .permissions(fs::Permissions::from_mode(0o777))
            .tempdir_in(folder_of(&target))?;
        Ok(Self {
            target,
            staged,
            offset: 0,
            head: Some(Vec::new()),
            entries: VecDeque::new(),
            open: None,
            summary: Summary::default(),
        })
    }

    /// Of the bytes that it takes next.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn is_whole(&self) -> bool {
        self.head.is_none() && self.open.is_none()
    }

    pub fn push(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.offset += bytes.len() as u64;
        let Some(head) = &mut self.head else { return self.write(bytes) };
        head.extend(bytes);
        let Some((&length, rest)) = head.split_first_chunk::<LENGTH_BYTES>() else { return Ok(()) };
        let length = u32::from_le_bytes(length) as usize;
        if length > LISTING_BYTES_MAX {
            return Err(io::Error::other("its list of files is too long"));
        }
        let Some((listing, bytes)) = rest.split_at_checked(length) else { return Ok(()) };
        let listing = frame::decode(listing).map_err(io::Error::other)?;
        let bytes = bytes.to_vec();
        self.head = None;
        self.take_listing(listing)?;
        self.write(&bytes)
    }

    pub fn finish(mut self) -> io::Result<Summary> {
        assert!(self.is_whole(), "only whole results get their name");
        fs::rename(self.staged.path(), &self.target)?;
        self.staged.disable_cleanup(true);
        Ok(self.summary)
    }

    fn take_listing(&mut self, Listing { entries, left_out }: Listing) -> io::Result<()> {
        let is_plain = |name: &[u8]| !matches!(name, b"" | b"." | b"..");
        if let Some(entry) =
            entries.iter().find(|entry| !entry.path.split(|&byte| byte == b'/').all(is_plain))
        {
            return Err(io::Error::other(format!(
                "the path {:?} could leave the folder",
                as_path(&entry.path)
            )));
        }
        let files = || entries.iter().filter_map(|entry| entry.file);
        let bytes = files().map(|file| file.size).fold(0, u64::saturating_add);
        if entries.len() > ENTRIES_MAX || bytes > BYTES_MAX {
            return Err(io::Error::other("its worker offers more than the limit"));
        }
        self.summary = Summary { files: files().count() as u64, bytes, left_out };
        self.entries = entries.into();
        self.open_next()
    }

    fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while let Some(OpenFile { path, info, file, hasher }) = &mut self.open {
            let missing = usize::try_from(info.size - hasher.count()).unwrap_or(usize::MAX);
            let own = bytes.split_off(..missing.min(bytes.len())).expect("that many are there");
            file.write_all(own)?;
            hasher.update(own);
            if hasher.count() < info.size {
                return Ok(());
            }
            if hasher.finalize() != info.id.0 {
                let path = as_path(path);
                return Err(io::Error::other(format!("{path:?} has changed since it was first read")));
            }
            self.open_next()?;
        }
        if bytes.is_empty() { Ok(()) } else { Err(io::Error::other("bytes follow its last file")) }
    }

    /// Makes the folders up to the next file, and opens that.
    fn open_next(&mut self) -> io::Result<()> {
        self.open = None;
        while let Some(Entry { path, file }) = self.entries.pop_front() {
            let full = self.staged.path().join(as_path(&path));
            let Some(info) = file else {
                fs::create_dir(full)?;
                continue;
            };
            let file =
                File::options().write(true).create_new(true).mode(info.mode & 0o777 | 0o600).open(full)?;
            self.open = Some(OpenFile { path, info, file, hasher: blake3::Hasher::new() });
            break;
        }
        Ok(())
    }
}
