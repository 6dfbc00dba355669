//! A program's folders under the temporary folder. Those that a killed program has left are cleared by the next.

use std::{
    env,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::Path,
};

use crate::scratch::Scratch;

pub const PREFIX: &str = "strew-client-";
/// A temporary peer has such a lock in its data folder, too.
const LOCK_FILE: &str = "peer.format";

/// For a copy of content. It goes when this is dropped.
pub struct OwnFolder {
    scratch: Scratch,
    _lock: File,
}

impl OwnFolder {
    pub fn new() -> io::Result<Self> {
        let parent = env::temp_dir();
        clear_orphans(&parent);
        let scratch = Scratch::new(&parent, PREFIX)?;
        let mut lock = File::create(scratch.path().join(LOCK_FILE))?;
        lock.lock()?;
        lock.write_all(b"in use\n")?;
        Ok(Self { scratch, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        self.scratch.path()
    }
}

/// A program that is killed leaves its folder behind, with a lock that nobody holds.
pub fn clear_orphans(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let is_ours = || {
            entry
                .metadata()
                .is_ok_and(|found| found.is_dir() && found.uid() == rustix::process::geteuid().as_raw())
        };
        // The file has its text only once its owner has locked it.
        let is_free =
            |lock: File| lock.metadata().is_ok_and(|found| found.len() > 0) && lock.try_lock().is_ok();
        if entry.file_name().to_string_lossy().starts_with(PREFIX)
            && is_ours()
            && File::open(entry.path().join(LOCK_FILE)).is_ok_and(is_free)
        {
            let _ = strew_peer::delete(&entry.path());
        }
    }
}
