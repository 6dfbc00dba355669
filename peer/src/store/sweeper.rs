//! Deletes content on a thread of its own, since a large file or tree takes seconds.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::mpsc,
};

use tracing::warn;

use crate::kept::manifest_path;

/// Writers that were under way may add files to a tree for a moment.
const ATTEMPTS: usize = 8;

/// Its queue is as long as the store's list of copies, at most.
pub struct Sweeper(mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl Sweeper {
    pub fn start() -> Self {
        let (jobs, queue) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        std::thread::spawn(move || queue.into_iter().for_each(|job| job()));
        Self(jobs)
    }

    /// Deletes a content and its manifest.
    pub fn delete(&self, path: PathBuf) {
        self.then(move || {
            if let Err(error) = delete(&manifest_path(&path)).and(delete(&path)) {
                warn!("cannot delete {}: {error}", path.display());
            }
        });
    }

    /// Runs `job` when all earlier deletions are over.
    pub fn then(&self, job: impl FnOnce() + Send + 'static) {
        let _ = self.0.send(Box::new(job));
    }

    pub fn wait(&self) {
        let (done, wait) = mpsc::channel::<()>();
        self.then(move || drop(done));
        let _ = wait.recv();
    }
}

/// Follows no symlink, and gets through read-only folders.
pub fn delete(path: &Path) -> io::Result<()> {
    let mut result = Ok(());
    for _ in 0..ATTEMPTS {
        result = match path.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            Ok(found) if found.is_dir() => fs::remove_dir_all(path),
            _ => fs::remove_file(path),
        };
        if result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied) {
            unlock(path);
        }
    }
    result
}

fn unlock(root: &Path) {
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        let _ = fs::set_permissions(&folder, Permissions::from_mode(0o700));
        let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        folders.extend(
            entries
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                .map(|entry| entry.path()),
        );
    }
}
