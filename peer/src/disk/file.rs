//! The system calls that a store needs, as a trait, so that a disk can also be simulated.

use std::{any::Any, io, ops::Range, path::Path};

use strew_protocol::{Seconds, times::UnixNanos};

pub type File = Box<dyn OpenFile>;

/// A folder that is known by its path. Users can replace it, or mount over it, at any time.
pub trait Volume: Send + Sync {
    fn path(&self) -> &Path;

    /// Whatever the path leads to now.
    fn open(&self) -> io::Result<File>;

    /// Makes the folder if it is missing, durably.
    fn create(&self) -> io::Result<()>;

    /// Deletes a file or a whole tree. It is no error if there is none.
    fn delete(&self, inner_path: &str) -> io::Result<()>;
}

/// An open file or folder. Paths are relative to it, and a symlink at their end is never followed.
pub trait OpenFile: Any + Send + Sync {
    fn open(&self, path: &[u8], access: Access) -> io::Result<File>;

    /// An empty path stands for the open file itself.
    fn stat(&self, path: &[u8]) -> io::Result<Stat>;

    /// The names in a folder, without `.` and `..`.
    fn list(&self) -> io::Result<Vec<Vec<u8>>>;

    fn make_folder(&self, path: &[u8], mode: u32) -> io::Result<()>;

    /// Everyone may enter and list it, whatever the umask, unless this folder's default ACL says otherwise.
    fn make_public_folder(&self, path: &[u8]) -> io::Result<()> {
        self.make_folder(path, 0o755)
    }

    /// Whether what is made in this folder gets its group, or an ACL, from it.
    fn passes_on_rights(&self) -> bool {
        false
    }

    fn make_symlink(&self, path: &[u8], target: &[u8]) -> io::Result<()>;

    fn read_symlink(&self, path: &[u8]) -> io::Result<Vec<u8>>;

    fn hard_link(&self, path: &[u8], folder: &dyn OpenFile, new_path: &[u8]) -> io::Result<()>;

    fn rename(&self, path: &[u8], folder: &dyn OpenFile, new_path: &[u8], replaces: bool) -> io::Result<()>;

    fn remove_file(&self, path: &[u8]) -> io::Result<()>;

    fn remove_empty_folder(&self, path: &[u8]) -> io::Result<()>;

    fn read_exact_at(&self, room: &mut [u8], offset: u64) -> io::Result<()>;

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;

    /// The same file, for aligned writes past the page cache, where the file system runs several of those at once.
    fn reopen_direct(&self) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Gives the file room on the disk, and at least this size.
    fn allocate(&self, _range: Range<u64>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Makes these bytes zeros that take no room. The size stays.
    fn punch_hole(&self, _range: Range<u64>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// For a file that was empty when it was opened.
    fn append(&self, bytes: &[u8]) -> io::Result<()>;

    fn set_len(&self, len: u64) -> io::Result<()>;

    fn set_mode(&self, mode: u32) -> io::Result<()>;

    /// Sets the modification time to now.
    fn touch(&self) -> io::Result<()>;

    /// An empty path stands for the open file itself.
    fn set_modified(&self, path: &[u8], time: UnixNanos) -> io::Result<()>;

    /// As [`Self::reflink`], for the bytes that start at `source_offset`. `InvalidInput` is about this range alone.
    fn reflink_range(
        &self,
        _range: Range<u64>,
        _source: &dyn OpenFile,
        _source_offset: u64,
    ) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Makes this file share its disk blocks with `source`, where the file system can.
    fn reflink(&self, source: &dyn OpenFile) -> io::Result<()>;

    fn sync(&self, scope: SyncScope) -> io::Result<()>;

    fn space(&self) -> io::Result<Space>;

    /// Returns false if another process has the lock. It lasts until the file is closed.
    fn try_lock(&self) -> io::Result<bool>;

    /// A clock that tells how long calls take on this disk.
    fn now(&self) -> Seconds;
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Access {
    /// No symlink is followed anywhere on the path, since users may have put some into a delivered tree.
    Read,
    /// For a user's input, whose symlinks stand for what they lead to.
    ReadFollowing,
    /// As `Read`, also if the file's mode shuts its owner out, as that of `/etc/shadow` may.
    ReadOwn,
    Folder,
    /// The file must exist.
    Update,
    /// The file is made if it is missing, for its owner alone.
    Write,
    /// The file is made with this mode, or emptied.
    Replace(u32),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SyncScope {
    /// A file's bytes.
    Data,
    /// A file with its mode, or a folder with its names.
    File,
    FileSystem,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Stat {
    pub kind: FileKind,
    /// The permission bits.
    pub mode: u32,
    pub size: u64,
    pub disk_bytes: u64,
    pub device: u64,
    pub inode: u64,
    pub links: u64,
    /// In Unix time.
    pub modified: Seconds,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum FileKind {
    File,
    Folder,
    Symlink,
    Other,
}

/// Of a file system. What one does not count is `u64::MAX`.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Space {
    pub free_bytes: u64,
    pub total_bytes: u64,
    pub free_inodes: u64,
    pub is_read_only: bool,
}

impl Stat {
    pub fn is_same_file(&self, other: &Self) -> bool {
        self.device == other.device && self.inode == other.inode
    }
}

/// Turns "there is no such file" into `None`.
pub fn if_exists<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// The two ends of a rename or a link are always of one back end.
pub fn downcast<T: OpenFile>(file: &dyn OpenFile) -> &T {
    (file as &dyn Any).downcast_ref().expect("both files are of one back end")
}

/// `folder` is empty for the folder that paths are relative to.
pub fn join(folder: &[u8], name: &[u8]) -> Vec<u8> {
    if folder.is_empty() { name.to_vec() } else { [folder, b"/", name].concat() }
}
