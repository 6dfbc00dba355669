//! What this machine has to offer, and the user that programs run as.

use std::{
    ffi::CString,
    fs, io,
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
    path::{Path, PathBuf},
};

use nix::unistd;
use serde::{Deserialize, Serialize};
use strew_protocol::{Invalid, invalid};

use super::cgroups;

const GIB: u64 = 1 << 30;

pub fn cores() -> u32 {
    std::thread::available_parallelism().map_or(1, |count| count.get() as u32)
}

pub fn memory() -> u64 {
    let text = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let total =
        text.split("MemTotal:").nth(1).and_then(|rest| rest.split_whitespace().next()?.parse::<u64>().ok());
    offered(total.map(|kib| kib << 10).into_iter().chain(cgroups::memory_limit()).min())
}

/// The system and the worker need some too.
pub(crate) fn offered(total: Option<u64>) -> u64 {
    total.unwrap_or(2 * GIB).saturating_sub(GIB).max(GIB / 2)
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub home: PathBuf,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl User {
    /// Goes by the owner and the mode.
    pub(super) fn may_write(&self, path: &Path) -> bool {
        path.metadata().is_ok_and(|found| {
            let in_group = self.groups.contains(&found.gid());
            found.uid() == self.uid || found.mode() & 0o002 != 0 || in_group && found.mode() & 0o020 != 0
        })
    }

    /// Refuses a user who could read the key.
    pub fn find(name: &str, key: &Path) -> Result<Self, Invalid> {
        if !unistd::geteuid().is_root() {
            invalid!("--run-as needs a worker that runs as root");
        }
        let found = name.parse().map_or_else(
            |_| unistd::User::from_name(name),
            |uid| unistd::User::from_uid(unistd::Uid::from_raw(uid)),
        );
        let Ok(Some(user)) = found else { invalid!("there is no user {name:?}, from --run-as") };
        let groups =
            CString::new(user.name.clone()).ok().and_then(|name| unistd::getgrouplist(&name, user.gid).ok());
        let groups: Vec<_> = groups.unwrap_or_default().into_iter().map(unistd::Gid::as_raw).collect();
        let (uid, gid) = (user.uid.as_raw(), user.gid.as_raw());
        let is_readable = |key: fs::Metadata| {
            uid == 0
                || key.uid() == uid
                || key.mode() & 0o004 != 0
                || key.mode() & 0o040 != 0 && groups.contains(&key.gid())
        };
        if key.metadata().is_ok_and(is_readable) {
            invalid!(
                "{name} could read {}; give it to root with mode 600, and name another user than root",
                key.display()
            );
        }
        Ok(Self { name: user.name, home: user.dir, uid, gid, groups })
    }

    /// Lets its programs ask the peer for content, and read the manifests in the peer's stores. This call blocks.
    pub fn admit(&self, socket: &Path, stores: &[PathBuf]) -> io::Result<()> {
        for store in stores {
            chown(store, None, Some(self.gid))?;
            fs::set_permissions(store, fs::Permissions::from_mode(0o2711))?;
        }
        chown(socket, None, Some(self.gid))
    }
}
