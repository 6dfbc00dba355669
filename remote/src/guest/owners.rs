//! Gives new files the owners, groups and ACLs that they would have if they had been written in place, as scp writes them.
//!
//! Only root can give a file away, and a user only to their own groups. What cannot be done is left. Every call here blocks.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, lchown},
    path::Path,
};

use rustix::{
    buffer::spare_capacity,
    fs::{XattrFlags, lgetxattr, lsetxattr},
    process::getegid,
};

/// As in Linux.
const ACL_BYTES_MAX: usize = 64 << 10;
const SETGID: u32 = 0o2000;
const ACCESS_ACL: &str = "system.posix_acl_access";
const DEFAULT_ACL: &str = "system.posix_acl_default";

/// What a folder passes on to all that is made in it.
pub struct Heritage {
    group: Option<u32>,
    acl: Option<Vec<u8>>,
}

impl Heritage {
    pub fn of(folder: &Path) -> io::Result<Self> {
        let found = folder.metadata()?;
        Ok(Self {
            group: (found.mode() & SETGID != 0).then(|| found.gid()),
            acl: read_acl(folder, DEFAULT_ACL),
        })
    }

    /// For a file that has `inherited` from another folder. Returns whether it now has all of this instead.
    pub fn give(&self, file: &Path, inherited: &Self) -> bool {
        let group = self.group.unwrap_or(getegid().as_raw());
        self.acl == inherited.acl
            && (self.group == inherited.group || lchown(file, None, Some(group)).is_ok())
    }
}

/// For content that is about to take the place of all that is at `dest`.
pub fn inherit(fetched: &Path, dest: &Path, workspace: &Path) {
    copy(dest, fetched);
    // The files have the group already, but setting the folders' modes has stopped them from passing it on.
    if fetched.is_dir() && Heritage::of(workspace).is_ok_and(|heritage| heritage.group.is_some()) {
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

/// From a file to a file, or from a folder to a folder. The new one keeps its mode.
pub fn copy(old: &Path, new: &Path) {
    let (Ok(before), Ok(after)) = (old.symlink_metadata(), new.symlink_metadata()) else { return };
    if before.file_type() != after.file_type() || after.is_symlink() {
        return;
    }
    if let Some(acl) = read_acl(old, ACCESS_ACL) {
        let _ = lsetxattr(new, ACCESS_ACL, &acl, XattrFlags::empty());
        let _ = fs::set_permissions(new, after.permissions());
    }
    let _ = lchown(new, Some(before.uid()), Some(before.gid()))
        .or_else(|_| lchown(new, None, Some(before.gid())));
}

fn read_acl(path: &Path, name: &str) -> Option<Vec<u8>> {
    let mut acl = Vec::with_capacity(ACL_BYTES_MAX);
    lgetxattr(path, name, spare_capacity(&mut acl)).ok()?;
    Some(acl)
}
