//! What is at a dest already, and whether it may go.

use std::{
    fmt, fs,
    os::unix::ffi::OsStrExt,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use strew_client::internal::{SCRATCH_PREFIX, holds_own_folder, id_at};
use strew_protocol::{hash::Id, units};

use super::dest::Dest;
use crate::messages::Job;

/// A folder that was named by mistake may take hours to count.
const COUNTING_TIME_MAX: Duration = Duration::from_secs(3);

pub struct Occupant {
    dest: Dest,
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
    pub fn find(dest: Dest, job: &Job) -> Option<Self> {
        let found = dest.path.symlink_metadata().ok()?;
        if found.is_dir() && is_empty(&dest.path) {
            return None;
        }
        let is_alike = if job.is_tree() { found.is_dir() } else { found.is_file() };
        let tally = Tally::of(&dest.path, job.size.filter(|_| is_alike).unwrap_or(0));
        let may_be_content = is_alike && job.size.is_none_or(|size| size == tally.bytes);
        Some(Self { dest, tally, may_be_content, id: None })
    }

    pub async fn hash(&mut self) {
        let path = self.dest.path.clone();
        self.id = tokio::task::spawn_blocking(move || id_at(&path).ok()).await.ok().flatten();
    }

    /// For an occupant that is not the content. The gentlest way out is offered first.
    pub fn check_replaceable(&self, job: &Job) -> Result<()> {
        let Self { dest, tally, .. } = self;
        let shown = dest.shown().display();
        let is_folder = dest.path.is_dir() && !dest.path.is_symlink();
        let update = "add --update to send only what differs";
        let (what, gently) = match (is_folder, job.is_tree()) {
            (true, _) => (
                "something else",
                format!("{update} and keep the host's own files, or {}", dest.advise_inside(job)),
            ),
            (false, true) => ("not a folder", "name another path".into()),
            (false, false) if job.update => return Ok(()),
            (false, false) => ("something else", format!("{update}, or name another path")),
        };
        dest.check_not_home(job)?;
        if is_folder && dest.link.is_none() && holds_own_folder(&dest.path) {
            bail!("{shown} holds your home or working folder, and is never replaced; {gently}");
        }
        if job.force {
            return Ok(());
        }
        let by_force = match dest.link {
            Some(_) if !job.update => "replace only the symlink that leads there".into(),
            _ => format!("delete all of it: {tally}"),
        };
        bail!("{shown} exists and is {what}; {gently}; or add --force to {by_force}")
    }
}

fn is_empty(folder: &Path) -> bool {
    fs::read_dir(folder)
        .is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(|entry| is_scratch(&entry))))
}

fn is_scratch(entry: &fs::DirEntry) -> bool {
    entry.file_name().as_bytes().starts_with(SCRATCH_PREFIX.as_bytes())
}

impl Tally {
    /// It is exact if it has no more than `exact_bytes`. This call blocks.
    pub fn of(path: &Path, exact_bytes: u64) -> Self {
        if !path.is_dir() || path.is_symlink() {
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
