//! The back end that makes system calls.

use std::{
    fs,
    io::{self, Write},
    ops::Range,
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, MetadataExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    sync::{Arc, LazyLock, PoisonError, RwLock},
    time::{Instant, SystemTime},
};

use rustix::{
    fs::{self as sys, AtFlags, FileType, Mode, OFlags, RenameFlags, ResolveFlags, StatVfsMountFlags},
    io::Errno,
};
use strew_protocol::{Seconds, data_folder, times::UnixNanos};

use super::{
    Access, ContentFiles, File, FileKind, OpenFile, Space, Stat, SyncScope, Volume, delete, file::downcast,
};

/// A FIFO that someone has put in a file's place must not hold us.
const OPEN: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC).union(OFlags::NONBLOCK).union(OFlags::NOCTTY);
const PUBLIC_MODE: u32 = 0o755;
const DEFAULT_ACL: &str = "system.posix_acl_default";
const NANOS_PER_SECOND: i64 = 1_000_000_000;
const EXT4_MAGIC: u32 = 0xef53;
const XFS_MAGIC: u32 = 0x5846_5342;

/// Closing a deleted file writes to its disk, and so may block. This does it on a thread that may wait.
pub type Closer = Box<dyn Fn(fs::File) + Send + Sync>;

pub struct RealVolume {
    path: PathBuf,
    shared: Arc<Shared>,
}

struct RealFile {
    /// `None` only while it is dropped.
    file: Option<fs::File>,
    shared: Arc<Shared>,
}

/// What all files under one folder share.
#[derive(Default)]
struct Shared {
    /// Write-locked while a file's mode is not what it should be.
    modes: RwLock<()>,
    closer: Option<Closer>,
}

impl RealVolume {
    pub fn new(path: PathBuf, closer: Closer) -> Self {
        Self { path, shared: Arc::new(Shared { modes: RwLock::default(), closer: Some(closer) }) }
    }
}

impl Volume for RealVolume {
    fn path(&self) -> &Path {
        &self.path
    }

    fn open(&self) -> io::Result<File> {
        let folder = sys::open(&self.path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Box::new(RealFile { file: Some(folder.into()), shared: self.shared.clone() }))
    }

    fn create(&self) -> io::Result<()> {
        let missing =
            Vec::from_iter(self.path.ancestors().take_while(|above| !Path::new(".").join(above).exists()));
        data_folder::create_folder(&self.path)?;
        missing.into_iter().try_for_each(|made| make_public(&fs::File::open(made)?))
    }

    fn delete(&self, inner_path: &str) -> io::Result<()> {
        delete(&self.path.join(inner_path))
    }
}

pub fn wrap(file: fs::File) -> File {
    Box::new(RealFile { file: Some(file), shared: Arc::default() })
}

/// A user's file or folder, in which no symlink is followed.
pub fn open_input(path: &Path) -> io::Result<ContentFiles> {
    let root = sys::open(path, OPEN - OFlags::NOFOLLOW, Mode::empty())?;
    ContentFiles::of_input(wrap(root.into()), false)
}

/// The folder that holds `path`, which the caller need not be allowed to list, and the name in it.
pub fn open_parent(path: &Path) -> io::Result<(File, &[u8])> {
    let folder = sys::open(data_folder::folder_of(path), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    Ok((wrap(folder.into()), path.file_name().unwrap_or_default().as_encoded_bytes()))
}

/// Opens a file for reading, and follows no symlink on the way.
pub fn open_beneath(folder: &fs::File, path: &[u8]) -> io::Result<fs::File> {
    open_with(folder, path, OPEN)
}

/// Opens a file for reading, wherever its symlinks lead.
pub fn open_following(folder: &fs::File, path: &[u8]) -> io::Result<fs::File> {
    Ok(sys::openat(folder, path, OPEN - OFlags::NOFOLLOW, Mode::empty())?.into())
}

/// Undoes the umask on a new folder. One that has inherited a default ACL was not subject to that.
fn make_public(folder: &fs::File) -> io::Result<()> {
    let mode = folder.metadata()?.mode();
    if mode & PUBLIC_MODE == PUBLIC_MODE || has_default_acl(folder) {
        return Ok(());
    }
    folder.set_permissions(fs::Permissions::from_mode(mode | PUBLIC_MODE))
}

fn has_default_acl(folder: &fs::File) -> bool {
    sys::fgetxattr_query(folder, DEFAULT_ACL).is_ok()
}

fn open_with(folder: &fs::File, path: &[u8], flags: OFlags) -> io::Result<fs::File> {
    match sys::openat2(folder, path, flags, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS)
    {
        // Old kernels and some sandboxes lack the call.
        Err(Errno::NOSYS | Errno::PERM) => {
            let enter =
                |folder: fs::File, name| sys::openat(folder, name, flags, Mode::empty()).map(fs::File::from);
            Ok(path.split(|&byte| byte == b'/').try_fold(folder.try_clone()?, enter)?)
        }
        opened => Ok(opened?.into()),
    }
}

impl RealFile {
    fn file(&self) -> &fs::File {
        self.file.as_ref().expect("it is taken only on drop")
    }

    /// Makes the file readable for a moment, if it is not.
    fn open_own(&self, path: &[u8]) -> io::Result<fs::File> {
        let denial = match open_beneath(self.file(), path) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => error,
            opened => return opened,
        };
        let _modes = self.shared.modes.write().unwrap_or_else(PoisonError::into_inner);
        let handle = open_with(self.file(), path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC)?;
        let name = format!("/proc/self/fd/{}", handle.as_raw_fd());
        let mode = Mode::from_raw_mode(handle.metadata()?.mode());
        sys::chmod(&name, mode | Mode::RUSR).or(Err(denial))?;
        let opened = open_beneath(self.file(), path);
        sys::chmod(&name, mode)?;
        opened
    }
}

impl Drop for RealFile {
    fn drop(&mut self) {
        if let (Some(file), Some(close)) = (self.file.take(), &self.shared.closer) {
            close(file);
        }
    }
}

impl OpenFile for RealFile {
    fn open(&self, path: &[u8], access: Access) -> io::Result<File> {
        let open = |flags, mode| sys::openat(self.file(), path, OPEN | flags, Mode::from_raw_mode(mode));
        let file = match access {
            Access::Read => open_beneath(self.file(), path)?,
            Access::ReadFollowing => open_following(self.file(), path)?,
            Access::ReadOwn => self.open_own(path)?,
            Access::Folder => open(OFlags::DIRECTORY, 0)?.into(),
            Access::Update => open(OFlags::RDWR, 0)?.into(),
            Access::Write => open(OFlags::RDWR | OFlags::CREATE, 0o600)?.into(),
            Access::Replace(mode) => open(OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC, mode)?.into(),
        };
        Ok(Box::new(Self { file: Some(file), shared: self.shared.clone() }))
    }

    #[allow(clippy::unnecessary_cast, reason = "the types differ between CPUs")]
    fn stat(&self, path: &[u8]) -> io::Result<Stat> {
        let _modes = self.shared.modes.read().unwrap_or_else(PoisonError::into_inner);
        let stat = sys::statat(self.file(), path, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(Stat {
            kind: match FileType::from_raw_mode(stat.st_mode) {
                FileType::RegularFile => FileKind::File,
                FileType::Directory => FileKind::Folder,
                FileType::Symlink => FileKind::Symlink,
                _ => FileKind::Other,
            },
            mode: stat.st_mode & 0o777,
            size: stat.st_size as u64,
            disk_bytes: stat.st_blocks as u64 * 512,
            device: stat.st_dev as u64,
            inode: stat.st_ino as u64,
            links: stat.st_nlink as u64,
            modified: stat.st_mtime as f64 + stat.st_mtime_nsec as f64 / 1e9,
        })
    }

    fn list(&self) -> io::Result<Vec<Vec<u8>>> {
        let mut names = Vec::new();
        for entry in sys::Dir::read_from(self.file())? {
            let name = entry?.file_name().to_bytes().to_vec();
            if name != b"." && name != b".." {
                names.push(name);
            }
        }
        Ok(names)
    }

    fn make_folder(&self, path: &[u8], mode: u32) -> io::Result<()> {
        Ok(sys::mkdirat(self.file(), path, Mode::from_raw_mode(mode))?)
    }

    fn make_public_folder(&self, path: &[u8]) -> io::Result<()> {
        self.make_folder(path, 0o777)?;
        make_public(&open_beneath(self.file(), path)?)
    }

    fn passes_on_rights(&self) -> bool {
        let is_setgid = |found: fs::Metadata| Mode::from_raw_mode(found.mode()).contains(Mode::SGID);
        self.file().metadata().is_ok_and(is_setgid) || has_default_acl(self.file())
    }

    fn make_symlink(&self, path: &[u8], target: &[u8]) -> io::Result<()> {
        Ok(sys::symlinkat(target, self.file(), path)?)
    }

    fn read_symlink(&self, path: &[u8]) -> io::Result<Vec<u8>> {
        Ok(sys::readlinkat(self.file(), path, Vec::new())?.into_bytes())
    }

    fn hard_link(&self, path: &[u8], folder: &dyn OpenFile, new_path: &[u8]) -> io::Result<()> {
        Ok(sys::linkat(self.file(), path, downcast::<Self>(folder).file(), new_path, AtFlags::empty())?)
    }

    fn rename(&self, path: &[u8], folder: &dyn OpenFile, new_path: &[u8], replaces: bool) -> io::Result<()> {
        let folder = downcast::<Self>(folder).file();
        match replaces {
            true => Ok(sys::renameat(self.file(), path, folder, new_path)?),
            false => Ok(sys::renameat_with(self.file(), path, folder, new_path, RenameFlags::NOREPLACE)?),
        }
    }

    fn remove_file(&self, path: &[u8]) -> io::Result<()> {
        Ok(sys::unlinkat(self.file(), path, AtFlags::empty())?)
    }

    fn remove_empty_folder(&self, path: &[u8]) -> io::Result<()> {
        Ok(sys::unlinkat(self.file(), path, AtFlags::REMOVEDIR)?)
    }

    fn read_exact_at(&self, room: &mut [u8], offset: u64) -> io::Result<()> {
        self.file().read_exact_at(room, offset)
    }

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.file().write_all_at(bytes, offset)
    }

    fn reopen_direct(&self) -> io::Result<File> {
        if !matches!(sys::fstatfs(self.file())?.f_type as u32, EXT4_MAGIC | XFS_MAGIC) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let name = format!("/proc/self/fd/{}", self.file().as_raw_fd());
        let file = sys::open(name, OFlags::WRONLY | OFlags::DIRECT | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Box::new(Self { file: Some(file.into()), shared: self.shared.clone() }))
    }

    fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        let len = range.end.saturating_sub(range.start);
        Ok(sys::fallocate(self.file(), sys::FallocateFlags::empty(), range.start, len)?)
    }

    fn punch_hole(&self, range: Range<u64>) -> io::Result<()> {
        let flags = sys::FallocateFlags::PUNCH_HOLE | sys::FallocateFlags::KEEP_SIZE;
        Ok(sys::fallocate(self.file(), flags, range.start, range.end - range.start)?)
    }

    fn append(&self, bytes: &[u8]) -> io::Result<()> {
        self.file().write_all(bytes)
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        self.file().set_len(len)
    }

    fn set_mode(&self, mode: u32) -> io::Result<()> {
        Ok(sys::fchmod(self.file(), Mode::from_raw_mode(mode))?)
    }

    fn touch(&self) -> io::Result<()> {
        self.file().set_modified(SystemTime::now())
    }

    fn set_modified(&self, path: &[u8], time: UnixNanos) -> io::Result<()> {
        let times = sys::Timestamps {
            last_access: sys::Timespec { tv_sec: 0, tv_nsec: sys::UTIME_OMIT },
            last_modification: sys::Timespec {
                tv_sec: time.div_euclid(NANOS_PER_SECOND),
                tv_nsec: time.rem_euclid(NANOS_PER_SECOND) as _,
            },
        };
        let set = match path {
            [] => sys::futimens(self.file(), &times),
            _ => sys::utimensat(self.file(), path, &times, AtFlags::SYMLINK_NOFOLLOW),
        };
        match set {
            // Some shares keep times of their own.
            Err(Errno::PERM | Errno::OPNOTSUPP | Errno::NOSYS | Errno::INVAL) => Ok(()),
            set => Ok(set?),
        }
    }

    #[allow(unsafe_code)]
    fn reflink_range(&self, range: Range<u64>, source: &dyn OpenFile, source_offset: u64) -> io::Result<()> {
        let request = libc::file_clone_range {
            src_fd: downcast::<Self>(source).file().as_raw_fd().into(),
            src_offset: source_offset,
            src_length: range.end - range.start,
            dest_offset: range.start,
        };
        // SAFETY: both descriptors are open, and the kernel only reads the struct, which is the one that this call takes.
        match unsafe { libc::ioctl(self.file().as_raw_fd(), libc::FICLONERANGE, &raw const request) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    fn reflink(&self, source: &dyn OpenFile) -> io::Result<()> {
        Ok(sys::ioctl_ficlone(self.file(), downcast::<Self>(source).file())?)
    }

    fn sync(&self, scope: SyncScope) -> io::Result<()> {
        match scope {
            SyncScope::Data => self.file().sync_data(),
            SyncScope::File => self.file().sync_all(),
            SyncScope::FileSystem => Ok(sys::syncfs(self.file())?),
        }
    }

    fn space(&self) -> io::Result<Space> {
        let stats = sys::fstatvfs(self.file())?;
        let bytes =
            |blocks: u64| if stats.f_blocks == 0 { u64::MAX } else { blocks.saturating_mul(stats.f_frsize) };
        Ok(Space {
            free_bytes: bytes(stats.f_bavail),
            total_bytes: bytes(stats.f_blocks),
            free_inodes: if stats.f_files == 0 { u64::MAX } else { stats.f_favail },
            is_read_only: stats.f_flag.contains(StatVfsMountFlags::RDONLY),
        })
    }

    fn try_lock(&self) -> io::Result<bool> {
        match self.file().try_lock() {
            Ok(()) => Ok(true),
            Err(fs::TryLockError::WouldBlock) => Ok(false),
            Err(fs::TryLockError::Error(error)) => Err(error),
        }
    }

    fn now(&self) -> Seconds {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed().as_secs_f64()
    }
}
