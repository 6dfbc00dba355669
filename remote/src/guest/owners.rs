//! Gives new files the owners and groups that they would have if they had been written in place, as scp writes them.
//!
//! Only root can give a file away, and a user only to their own groups. What cannot be done is left. Every call here blocks.

use std::{
    fs::{self, Metadata, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, lchown},
    path::Path,
};

const SETGID: u32 = 0o2000;

/// For content that is about to take the place of all that is at `dest`.
pub fn inherit(fetched: &Path, dest: &Path, workspace: &Path) {
    if let Ok(old) = dest.symlink_metadata()
        && old.is_dir() == fetched.is_dir()
        && !old.is_symlink()
    {
        copy(&old, fetched);
    }
    // The files have the group already, but setting the folders' modes has stopped them from passing it on.
    if fetched.is_dir() && workspace.metadata().is_ok_and(|found| passed_on_group(&found).is_some()) {
        let mut folders = vec![fetched.to_owned()];
        while let Some(folder) = folders.pop() {
            let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
            let inner = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
            folders.extend(inner.map(|entry| entry.path()));
            if let Ok(found) = folder.metadata() {
                let _ = fs::set_permissions(&folder, Permissions::from_mode(found.mode() | SETGID));
            }
        }
    }
}

pub fn copy(old: &Metadata, new: &Path) {
    let _ = lchown(new, Some(old.uid()), Some(old.gid())).or_else(|_| lchown(new, None, Some(old.gid())));
}

/// The group that what is made in this folder gets, unless that is its maker's own.
pub fn passed_on_group(folder: &Metadata) -> Option<u32> {
    (folder.mode() & SETGID != 0).then(|| folder.gid())
}
