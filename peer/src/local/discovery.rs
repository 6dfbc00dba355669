//! A symlink in the runtime folder lets a program find the socket without knowing the data folder.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{DirBuilderExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

const SYSTEM_FOLDER: &str = "/run/strew";

/// The sockets of the daemons on this node.
pub fn listed_sockets() -> Vec<PathBuf> {
    [runtime_folder(), SYSTEM_FOLDER.into()].iter().flat_map(|folder| listed(folder)).collect()
}

/// A socket's path must fit 107 bytes, and a data folder's need not.
pub fn with_short_path<T>(path: &Path, using: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let (Some(folder), Some(name), 100..) = (path.parent(), path.file_name(), path.as_os_str().len()) else {
        return using(path);
    };
    let folder = File::open(folder)?;
    using(&Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name))
}

fn runtime_folder() -> PathBuf {
    match (std::env::var_os("XDG_RUNTIME_DIR").filter(|folder| !folder.is_empty()), own_uid()) {
        (Some(folder), _) => Path::new(&folder).join("strew"),
        (None, 0) => SYSTEM_FOLDER.into(),
        (None, uid) => format!("/tmp/strew-{uid}").into(),
    }
}

fn own_uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Someone else's folder could point at someone else's daemon. The system's belongs to the
/// service's user, since only root can have made it.
fn is_trusted(folder: &Path) -> bool {
    let is_ours = |found: fs::Metadata| found.is_dir() && found.uid() == own_uid();
    folder == Path::new(SYSTEM_FOLDER) || folder.symlink_metadata().is_ok_and(is_ours)
}

/// Daemons in another network namespace are on another node.
fn link_prefix() -> String {
    format!("peer-{}-", fs::metadata("/proc/self/ns/net").map_or(0, |namespace| namespace.ino()))
}

fn listed(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().filter(|_| is_trusted(folder));
    let ours = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(&link_prefix()));
    let mut paths: Vec<_> = ours.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// Returns the symlink, which the caller must remove.
pub fn list(socket: &Path) -> io::Result<PathBuf> {
    let system = Path::new(SYSTEM_FOLDER);
    let is_service = std::env::var_os("XDG_RUNTIME_DIR").is_none()
        && system.metadata().is_ok_and(|f| f.uid() == own_uid());
    let folder = if is_service { system.into() } else { runtime_folder() };
    fs::DirBuilder::new().recursive(true).mode(0o755).create(&folder)?;
    if !is_trusted(&folder) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    // A daemon that was killed leaves its link behind.
    for link in fs::read_dir(&folder)?.flatten().map(|entry| entry.path()) {
        if link.read_link().is_ok_and(|target| target == socket || !target.exists()) {
            let _ = fs::remove_file(link);
        }
    }
    let link = folder.join(format!("{}{}", link_prefix(), std::process::id()));
    let _ = fs::remove_file(&link);
    std::os::unix::fs::symlink(socket, &link)?;
    Ok(link)
}
