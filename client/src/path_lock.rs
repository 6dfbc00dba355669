//! Lets processes that write the same path take turns.

use std::{
    fs::{self, File},
    io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use rustix::fs::{Mode, OFlags};

/// A lock on a file that exists only while the lock is in use. The folder itself is not locked, since a user may run
/// the command under `flock` on that.
pub struct PathLock {
    file: File,
    path: PathBuf,
}

#[derive(Clone, Copy)]
pub enum Purpose {
    Read,
    Write,
}

impl PathLock {
    /// Blocks until it is this process's turn. `None` means that no lock can be had there.
    ///
    /// The file's name starts with `prefix`. It lies beside `guarded`, or else inside it.
    pub fn acquire(guarded: &Path, prefix: &str, purpose: Purpose) -> Option<Self> {
        let hash = blake3::hash(guarded.file_name()?.as_bytes()).to_hex();
        let name = format!("{prefix}lock-{hash:.16}");
        let places = [guarded.with_file_name(&name), guarded.join(&name)];
        places.into_iter().find_map(|path| Self::at(path, purpose).ok())
    }

    fn at(path: PathBuf, purpose: Purpose) -> io::Result<Self> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        loop {
            let file = File::from(rustix::fs::open(&path, flags, Mode::from_raw_mode(0o666))?);
            let locked = match purpose {
                Purpose::Read => file.lock_shared(),
                Purpose::Write => file.lock(),
            };
            match locked {
                Ok(()) if is_at(&file, &path)? => return Ok(Self { file, path }),
                // Its last holder has deleted it meanwhile.
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => {
                    let _ = fs::remove_file(&path);
                    return Err(error);
                }
            }
        }
    }
}

impl Drop for PathLock {
    fn drop(&mut self) {
        // Whoever still holds the lock deletes the file later.
        let _ = self.file.unlock();
        if self.file.try_lock().is_ok() && is_at(&self.file, &self.path).unwrap_or(false) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn is_at(file: &File, path: &Path) -> io::Result<bool> {
    let own = file.metadata()?;
    match path.symlink_metadata() {
        Ok(found) => Ok(found.dev() == own.dev() && found.ino() == own.ino()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(error),
    }
}
