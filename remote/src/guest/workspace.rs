//! The hidden folder that a guest fetches into. It lies on the dest's own file system, so that a rename ends the job.
//!
//! Hosts that share that file system find the same folder, and leave the work to the first of them. Slurm's epilog
//! (`launch/slurm/epilog.sh`) relies on these names in it:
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
use strew_protocol::{dest::STORE_FOLDER, name::Name};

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
    is_resumable: bool,
    /// Keeps other updates of the dest out.
    _lock: Option<File>,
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
        let name = if job.update { resumable_name(dest) } else { passing_name(job.token) };
        let mut made = MadeFolders { dest: dest.into(), count: 0 };
        while Instant::now() < deadline {
            made.make()?;
            let mut attempt = || {
                let folder = find_or_make(dest, &name)?;
                made.write_marks(&folder)?;
                if let Some(owner) = find_owner(&folder.join(format!("claim-{}", job.token)), host, deadline)?
                {
                    return Ok(Claim::Shared(owner));
                }
                let lock = job.update.then(|| lock(&folder, deadline)).transpose()?;
                let made = MadeFolders { dest: dest.into(), count: std::mem::take(&mut made.count) };
                io::Result::Ok(Claim::Own(Self {
                    dest: dest.into(),
                    folder,
                    is_resumable: job.update,
                    _lock: lock,
                    made,
                }))
            };
            match attempt() {
                // Its last user has deleted the folder meanwhile.
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle
                    ) && dest.parent().is_some_and(is_usable) => {}
                claim => return Ok(claim?),
            }
            thread::sleep(RETRY_INTERVAL);
        }
        bail!("its folder keeps vanishing")
    }

    /// Whoever gets this may delete the workspace.
    pub fn scratch(&self) -> Scratch {
        Scratch::adopt(self.folder.clone())
    }

    /// The dest has the content, so nothing that an update has left is needed any more, here or from an earlier send.
    pub fn give_up_resuming(&mut self) {
        if std::mem::take(&mut self.is_resumable) {
            return;
        }
        let name = resumable_name(&self.dest);
        for folder in [self.dest.with_file_name(&name), self.dest.join(&name)] {
            if check_own(&folder).is_ok()
                && let Ok(_lock) = lock(&folder, Instant::now())
            {
                let _ = strew_peer::delete(&folder);
            }
        }
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        // The store has one file of its own.
        let has_content =
            || fs::read_dir(self.folder.join(STORE_FOLDER)).is_ok_and(|names| names.count() > 1);
        if !(self.is_resumable && has_content()) {
            self.made.read_marks(&self.folder);
            self.scratch().clear();
        }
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

/// In `/proc`, for one, nothing can be made, and the error says that the folder is missing.
fn is_usable(folder: &Path) -> bool {
    !folder.exists() || Scratch::new(folder, SCRATCH_PREFIX).is_ok()
}

/// It lies beside the dest if it can, where the programs that read the dest do not come across it.
fn find_or_make(dest: &Path, name: &str) -> io::Result<PathBuf> {
    let beside = dest.with_file_name(name);
    let inside = dest.join(name);
    let is_folder = dest.is_dir() && !dest.is_symlink();
    if is_folder && inside.symlink_metadata().is_ok() {
        return check_own(&inside).map(|()| inside);
    }
    // What is made in the dest gets its group, its ACL and its quota. If that cannot move out, nothing could move in.
    if is_folder
        && beside.symlink_metadata().is_err()
        && let Ok(made) = Scratch::new(dest, SCRATCH_PREFIX)
        && fs::rename(made.path(), &beside).is_err()
        && beside.symlink_metadata().is_err()
    {
        return make(inside);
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
            Err(TryLockError::WouldBlock) => return Err(io::Error::other("another send is updating it")),
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}
