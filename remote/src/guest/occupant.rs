//! What is at a dest already, and whether it may go.

use std::{
    fmt, fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use strew_client::internal::{SCRATCH_PREFIX, holds_own_folder, id_at};
use strew_protocol::{hash::Id, manifest::Kind, units};

use crate::messages::Job;

/// A folder that was named by mistake may take hours to count.
const COUNTING_TIME_MAX: Duration = Duration::from_secs(3);

pub struct Occupant {
    path: PathBuf,
    tally: Tally,
    /// It has the content's kind and size.
    pub may_be_content: bool,
    /// Once it has been hashed, if all of it can be read.
    pub id: Option<Id>,
}

/// What deleting a path would lose.
#[derive(Default)]
pub struct Tally {
    files: usize,
    bytes: u64,
    is_cut_short: bool,
}

impl Occupant {
    /// An empty folder is no occupant. This call blocks.
    pub fn find(path: PathBuf, job: &Job) -> Option<Self> {
        let found = path.symlink_metadata().ok()?;
        if found.is_dir() && is_empty_folder(&path) {
            return None;
        }
        let is_alike = if is_tree(job) { path.is_dir() } else { found.is_file() };
        let tally = Tally::of(&path, job.size.filter(|_| is_alike).unwrap_or(0));
        let may_be_content = is_alike && job.size.is_none_or(|size| size == tally.bytes);
        Some(Self { path, tally, may_be_content, id: None })
    }

    pub async fn hash(&mut self) {
        let path = self.path.clone();
        self.id = tokio::task::spawn_blocking(move || id_at(&path).ok()).await.ok().flatten();
    }

    /// For an occupant that is not the content. The gentlest way out is offered first.
    pub fn check_replaceable(&self, job: &Job) -> Result<()> {
        let Self { path, tally, .. } = self;
        let shown = path.display();
        let update = "add --update to send only what differs";
        if path.is_dir() {
            let gently = format!("{update} and keep the host's own files, or {}", name_inside(path, job));
            if !path.is_symlink() && holds_own_folder(path) {
                bail!("{shown} holds your home or working folder, and is never replaced; {gently}");
            }
            if !job.force && path.is_symlink() {
                bail!(
                    "{shown} is a symlink to something else; {gently}; or add --force to replace only the symlink"
                );
            }
            if !job.force {
                bail!(
                    "{shown} exists and is something else; {gently}; or add --force to delete all of it: {tally}"
                );
            }
        } else if !job.force && is_tree(job) {
            bail!(
                "{shown} exists and is not a folder; name another path, or add --force to delete it: {tally}"
            );
        } else if !job.force && !job.update {
            bail!(
                "{shown} exists and is something else; {update}, or name another path; or add --force to delete it: {tally}"
            );
        }
        Ok(())
    }
}

/// No flag lets a file take the place of a folder, nor anything that of a device. A symlink to a folder is a folder to
/// its user.
pub fn check_kind(path: &Path, job: &Job) -> Result<()> {
    if path.is_dir() && !is_tree(job) {
        bail!("{} exists and is not a file; {}", path.display(), name_inside(path, job));
    }
    if path.symlink_metadata().is_ok_and(|found| !(found.is_file() || found.is_dir() || found.is_symlink())) {
        bail!("{} exists and is not a file; name another path", path.display());
    }
    Ok(())
}

pub fn is_empty_folder(path: &Path) -> bool {
    fs::read_dir(path)
        .is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(|entry| is_scratch(&entry))))
}

fn is_scratch(entry: &fs::DirEntry) -> bool {
    entry.file_name().as_bytes().starts_with(SCRATCH_PREFIX.as_bytes())
}

fn is_tree(job: &Job) -> bool {
    matches!(job.kind, Kind::Tree { .. })
}

fn name_inside(folder: &Path, job: &Job) -> String {
    let example = job.source_name.as_ref().map(|name| format!(", such as {}", folder.join(name).display()));
    format!("name a path inside it{}", example.unwrap_or_default())
}

impl Tally {
    /// It is exact if it has no more than `exact_bytes`. This call blocks.
    pub fn of(path: &Path, exact_bytes: u64) -> Self {
        if !path.is_dir() {
            return Self {
                files: 1,
                bytes: path.symlink_metadata().map_or(0, |found| found.len()),
                is_cut_short: false,
            };
        }
        let started = Instant::now();
        let mut tally = Self::default();
        let mut folders = vec![path.to_owned()];
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
                if tally.bytes > exact_bytes && started.elapsed() > COUNTING_TIME_MAX {
                    return Self { is_cut_short: true, ..tally };
                }
                match entry.metadata() {
                    Ok(_) if folder == path && is_scratch(&entry) => {}
                    Ok(found) if found.is_dir() => folders.push(entry.path()),
                    Ok(found) => {
                        tally.files += 1;
                        tally.bytes =
                            tally.bytes.saturating_add(if found.is_file() { found.len() } else { 0 });
                    }
                    Err(_) => {}
                }
            }
        }
        tally
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let more = if self.is_cut_short { "more than " } else { "" };
        write!(f, "{more}{} in {}", units::size(self.bytes), units::count(self.files, "file"))
    }
}
