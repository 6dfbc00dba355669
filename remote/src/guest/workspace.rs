//! The hidden folder that a guest fetches into. It lies on the dest's own file system, so that a rename ends the job.
//!
//! Hosts that share that file system find the same folder, and leave the work to the first of them. The script
//! `launch/slurm/sweep.sh` relies on these names in it:
//!
//! | Name | Says |
//! |---|---|
//! | `claim-TOKEN/HOST` | Which host does the work |
//! | `made-N` | That the Nth folder above it has been made for this send |
//!
//! Every call here blocks.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, MetadataExt},
    },
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use rustix::process::geteuid;
use strew_client::internal::{SCRATCH_PREFIX, Scratch};
use strew_protocol::{dest::STORE_FOLDER, name::Name, signing};

use crate::messages::Job;

const LOCK_FILE: &str = "update.lock";
const STICKY: u32 = 0o1000;
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

pub enum Claim {
    Own(Workspace),
    /// That host has it.
    Shared(Name),
    /// None is needed, since the dest is the source.
    Source,
}

/// It is deleted when it is dropped, unless it holds what an update can resume from.
pub struct Workspace {
    pub dest: PathBuf,
    pub folder: PathBuf,
    /// An update has it for as long as it may be resumed. It keeps other updates of the dest out.
    lock: Option<File>,
    made: MadeFolders,
}

/// The folders on the way to a dest that have been made for it. Those that are empty go when this is dropped.
struct MadeFolders {
    dest: PathBuf,
    count: usize,
}

/// For a send that leaves nothing behind.
pub fn passing_name(token: u64) -> String {
    format!("{SCRATCH_PREFIX}{token:016x}")
}

/// Each user has one for each dest.
fn resumable_name(dest: &Path) -> String {
    let owner = geteuid().as_raw().to_le_bytes();
    let hash = blake3::hash(&[&owner, dest.file_name().unwrap_or_default().as_bytes()].concat()).to_hex();
    format!("{SCRATCH_PREFIX}update-{hash:.16}")
}

impl Workspace {
    pub fn claim(dest: &Path, job: &Job, host: &Name, time: Duration) -> Result<Claim> {
        let deadline = Instant::now() + time;
        let mut made = MadeFolders { dest: dest.into(), count: 0 };
        while Instant::now() < deadline {
            made.make()?;
            match Self::try_claim(dest, job, host, &mut made, deadline) {
                // Its last user has deleted the folder meanwhile.
                Err(error) if has_vanished(&error) && dest.parent().is_some_and(is_usable) => {}
                claim => return Ok(claim?),
            }
            thread::sleep(RETRY_INTERVAL);
        }
        bail!("its folder keeps vanishing")
    }

    fn try_claim(
        dest: &Path,
        job: &Job,
        host: &Name,
        made: &mut MadeFolders,
        deadline: Instant,
    ) -> io::Result<Claim> {
        let name = if job.update { resumable_name(dest) } else { passing_name(job.token) };
        let folder = find_or_make(dest, &name)?;
        let mut claim = || {
            made.write_marks(&folder)?;
            if let Some(owner) = find_owner(&folder.join(format!("claim-{}", job.token)), host, deadline)? {
                return Ok(Claim::Shared(owner));
            }
            Ok(Claim::Own(Self {
                lock: job.update.then(|| lock(&folder, deadline)).transpose()?,
                dest: dest.into(),
                folder: folder.clone(),
                made: MadeFolders { dest: dest.into(), count: std::mem::take(&mut made.count) },
            }))
        };
        claim().inspect_err(|error| {
            if !has_vanished(error) && error.kind() != io::ErrorKind::ResourceBusy && !has_content(&folder) {
                let _ = strew_peer::delete(&folder);
            }
        })
    }

    /// Where an update's blocks stay if it ends now.
    pub fn resumable(&self) -> Option<&Path> {
        (self.lock.is_some() && has_content(&self.folder)).then_some(&self.folder)
    }

    /// Nothing that an update has left is needed any more, here or from an earlier send. The workspace may move.
    pub fn give_up_resuming(&mut self) {
        if let Some(lock) = self.lock.take() {
            self.folder = retire(&self.folder, lock);
            return;
        }
        let name = resumable_name(&self.dest);
        for folder in [self.dest.with_file_name(&name), self.dest.join(&name)] {
            if check_own(&folder).is_ok()
                && let Ok(lock) = lock(&folder, Instant::now())
            {
                let _ = strew_peer::delete(&retire(&folder, lock));
            }
        }
    }

    /// Whoever gets this may delete the workspace.
    pub fn scratch(&self) -> Scratch {
        assert!(self.lock.is_none(), "an update gives up resuming first");
        Scratch::adopt(self.folder.clone())
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        if self.resumable().is_some() {
            return;
        }
        if let Some(lock) = self.lock.take() {
            self.folder = retire(&self.folder, lock);
        }
        self.made.read_marks(&self.folder);
        drop(self.scratch());
    }
}

impl MadeFolders {
    fn make(&mut self) -> io::Result<()> {
        let missing = self.dest.ancestors().skip(1).take_while(|above| !above.exists());
        self.count = self.count.max(missing.count());
        fs::create_dir_all(self.dest.parent().unwrap_or(&self.dest))
    }

    /// Another host may be the last to leave.
    fn write_marks(&self, workspace: &Path) -> io::Result<()> {
        (1..=self.count).try_for_each(|number| fs::write(workspace.join(format!("made-{number}")), ""))
    }

    fn read_marks(&mut self, workspace: &Path) {
        while workspace.join(format!("made-{}", self.count + 1)).exists() {
            self.count += 1;
        }
    }
}

impl Drop for MadeFolders {
    fn drop(&mut self) {
        for folder in self.dest.ancestors().skip(1).take(self.count) {
            let _ = fs::remove_dir(folder);
        }
    }
}

/// NFS cannot delete a folder with an open file in it. So it first gets out of the next update's way, and is then unlocked.
fn retire(folder: &Path, lock: File) -> PathBuf {
    let retired = folder.with_file_name(random_name());
    let moved = fs::rename(folder, &retired);
    drop(lock);
    moved.map_or_else(|_| folder.into(), |()| retired)
}

fn random_name() -> String {
    passing_name(u64::from_le_bytes(signing::random()))
}

/// The store has one file of its own.
fn has_content(folder: &Path) -> bool {
    fs::read_dir(folder.join(STORE_FOLDER)).is_ok_and(|names| names.count() > 1)
}

fn has_vanished(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle)
}

/// In `/proc`, for one, nothing can be made, and the error says that the folder is missing.
fn is_usable(folder: &Path) -> bool {
    !folder.exists() || Scratch::new(folder, SCRATCH_PREFIX).is_ok()
}

/// It lies beside the dest if it can, where the programs that read the dest do not come across it.
fn find_or_make(dest: &Path, name: &str) -> io::Result<PathBuf> {
    let beside = dest.with_file_name(name);
    let inside = dest.join(name);
    let Some(found) = dest.symlink_metadata().ok().filter(fs::Metadata::is_dir) else { return make(beside) };
    // A mount may be this host's own, although the folder around it is shared.
    if inside.symlink_metadata().is_ok() || found.dev() != dest.parent().unwrap_or(dest).metadata()?.dev() {
        return make(inside);
    }
    // What is made in the dest gets its group, its ACL and its quota. If that cannot move out, nothing could move in.
    if let Ok(mut made) = Scratch::new(dest, SCRATCH_PREFIX) {
        if made.move_into(dest.parent().unwrap_or(dest)).is_err() {
            return make(inside);
        }
        if beside.symlink_metadata().is_err() {
            let _ = fs::rename(made.path(), &beside);
        }
    }
    make(beside)
}

fn make(folder: PathBuf) -> io::Result<PathBuf> {
    match DirBuilder::new().mode(0o700).create(&folder) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => check_own(&folder),
        made => made,
    }
    .map(|()| folder)
}

/// In a folder such as `/tmp`, another user can take a name first. Elsewhere the owner says little, since shares map it.
fn check_own(folder: &Path) -> io::Result<()> {
    let found = folder.symlink_metadata()?;
    let is_public = folder.parent().unwrap_or(folder).metadata()?.mode() & STICKY != 0;
    if !found.is_dir() || is_public && found.uid() != geteuid().as_raw() {
        return Err(io::Error::other(format!("{} is in the way, and is not yours", folder.display())));
    }
    Ok(())
}

/// `None` means that this host is the first.
fn find_owner(claim: &Path, host: &Name, deadline: Instant) -> io::Result<Option<Name>> {
    match fs::create_dir(claim) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        made => return made.and_then(|()| fs::write(claim.join(host.as_str()), "")).map(|()| None),
    }
    while Instant::now() < deadline {
        // NFS remembers that a name was missing, but lists a folder afresh.
        let owner = fs::read_dir(claim)?.flatten().find_map(|entry| entry.file_name().to_str()?.parse().ok());
        if let Some(owner) = owner {
            return Ok(Some(owner).filter(|owner| owner != host));
        }
        thread::sleep(RETRY_INTERVAL);
    }
    Err(io::Error::other("another host has claimed it, and has not said which"))
}

fn lock(folder: &Path, deadline: Instant) -> io::Result<File> {
    let path = folder.join(LOCK_FILE);
    let file = File::options().append(true).create(true).open(&path)?;
    loop {
        match file.try_lock() {
            Ok(()) if path.metadata()?.ino() == file.metadata()?.ino() => return Ok(file),
            Ok(()) => return Err(io::ErrorKind::NotFound.into()),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => thread::sleep(RETRY_INTERVAL),
            Err(TryLockError::WouldBlock) => {
                return Err(io::Error::new(io::ErrorKind::ResourceBusy, "another send is updating it"));
            }
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}
