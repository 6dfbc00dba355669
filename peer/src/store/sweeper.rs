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

    /// Deletes a content, and the files that are beside it unless it is a copy.
    pub fn delete(&self, path: PathBuf) {
        self.then(move || {
            if let Err(error) = delete(&path.with_added_extension("part"))
                .and(delete(&manifest_path(&path)))
                .and(delete(&path))
            {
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
            delete_what_may_be(path);
        }
    }
    result
}

/// Goes on past what it may not delete, such as another user's files.
fn delete_what_may_be(root: &Path) {
    let (mut folders, mut next) = (vec![root.to_owned()], 0);
    while let Some(folder) = folders.get(next).cloned() {
        let _ = fs::set_permissions(&folder, Permissions::from_mode(0o700));
        for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
            match entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                true => folders.push(entry.path()),
                false => drop(fs::remove_file(entry.path())),
            }
        }
        next += 1;
    }
    folders.iter().rev().for_each(|folder| drop(fs::remove_dir(folder)));
}
