//! Limits on cores and memory, through groups under the worker's own, in cgroups of either version.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use nix::{sys::signal, unistd::Pid};
use serde::{Deserialize, Serialize};

use crate::app::Resources;

const MOUNT: &str = "/sys/fs/cgroup";
const PERIOD_MICROSECONDS: u64 = 100_000;

/// In version 2 both are one folder.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Cgroups {
    cpu: PathBuf,
    memory: PathBuf,
}

/// Returns the mount, and this process's group in it.
fn own(controller: &str) -> Option<(PathBuf, PathBuf)> {
    let text = fs::read_to_string("/proc/self/cgroup").ok()?;
    let find = |wanted: &str| {
        let lines = text.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let (_, path) = lines.into_iter().find(|(names, _)| names.split(',').any(|name| name == wanted))?;
        let mount = Path::new(MOUNT).join(wanted);
        // A container sees its own group as the root.
        let group = Some(mount.join(path.trim_start_matches('/'))).filter(|group| group.exists());
        Some((mount.clone(), group.unwrap_or(mount)))
    };
    find(controller).or_else(|| find(""))
}

pub fn memory_limit() -> Option<u64> {
    let (mount, group) = own("memory")?;
    let groups = group.ancestors().take_while(|group| group.starts_with(&mount));
    let files = groups.flat_map(|group| ["memory.max", "memory.limit_in_bytes"].map(|name| group.join(name)));
    files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

/// Never makes the file, which would succeed on what is no cgroup.
fn set(group: &Path, name: &str, value: impl ToString) -> io::Result<()> {
    io::Write::write_all(
        &mut fs::File::options().write(true).open(group.join(name))?,
        value.to_string().as_bytes(),
    )
}

impl Cgroups {
    /// The error says why there are none to use.
    pub fn find() -> Result<Self, String> {
        let ((_, cpu), (_, memory)) = own("cpu").zip(own("memory")).ok_or("there are no cgroups")?;
        let own = Self { cpu, memory };
        let probe = || {
            own.delegate()?;
            let needs = Resources { cores: 1, memory: 1 << 30, gpus: 0 };
            own.make(&format!("probe-{:x}", u64::from_le_bytes(strew_protocol::signing::random())), needs)
                .map(|group| group.remove())
        };
        probe().map_err(|error| format!("cannot use the cgroup {}: {error}", own.memory.display()))?;
        Ok(own)
    }

    fn is_unified(&self) -> bool {
        self.cpu.join("cgroup.controllers").exists()
    }

    /// In version 2, a group with controllers for its children may hold no process itself.
    fn delegate(&self) -> io::Result<()> {
        let enable = || set(&self.cpu, "cgroup.subtree_control", "+cpu +memory");
        if !self.is_unified() || enable().is_ok() {
            return Ok(());
        }
        let leaf = self.cpu.join("strew-worker");
        fs::create_dir_all(&leaf)?;
        set(&leaf, "cgroup.procs", 0).and_then(|()| enable()).inspect_err(|_| {
            let _ = set(&self.cpu, "cgroup.procs", 0).and_then(|()| fs::remove_dir(&leaf));
        })
    }

    pub fn make(&self, name: &str, needs: Resources) -> io::Result<Self> {
        let name = format!("strew-{}-{name}", std::process::id());
        let group = Self { cpu: self.cpu.join(&name), memory: self.memory.join(&name) };
        let (quota, memory) =
            (u64::from(needs.cores) * PERIOD_MICROSECONDS, (needs.memory > 0).then_some(needs.memory));
        let limit = || {
            group.folders().try_for_each(fs::create_dir_all)?;
            if self.is_unified() {
                set(&group.cpu, "cpu.max", format!("{quota} {PERIOD_MICROSECONDS}"))?;
                let _ = memory.map(|_| set(&group.memory, "memory.swap.max", 0));
                return memory.map_or(Ok(()), |bytes| set(&group.memory, "memory.max", bytes));
            }
            // It is refused if the worker's own quota is lower, which then limits the process.
            let _ = set(&group.cpu, "cpu.cfs_quota_us", quota);
            memory.map_or(Ok(()), |bytes| set(&group.memory, "memory.limit_in_bytes", bytes))?;
            let _ = memory.map(|bytes| set(&group.memory, "memory.memsw.limit_in_bytes", bytes));
            Ok(())
        };
        limit().inspect_err(|_| group.remove())?;
        Ok(group)
    }

    /// Moves the calling process in.
    pub fn enter(&self) -> io::Result<()> {
        self.folders().try_for_each(|folder| set(folder, "cgroup.procs", 0))
    }

    pub fn has_run_out_of_memory(&self) -> bool {
        let texts = ["memory.events", "memory.oom_control"]
            .map(|name| fs::read_to_string(self.memory.join(name)).unwrap_or_default());
        texts
            .iter()
            .flat_map(|text| text.lines())
            .any(|line| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0"))
    }

    /// Kills what is still inside. Blocks for a second at most.
    pub fn remove(&self) {
        for folder in self.folders() {
            for _ in 0..100 {
                if !fs::remove_dir(folder).is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy) {
                    break;
                }
                let inside = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
                for pid in inside.lines().filter_map(|line| line.parse().ok()).filter(|&pid| pid > 0) {
                    let _ = signal::kill(Pid::from_raw(pid), signal::SIGKILL);
                }
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
        }
    }

    fn folders(&self) -> impl Iterator<Item = &Path> {
        [&*self.cpu].into_iter().chain((self.memory != self.cpu).then_some(&*self.memory))
    }
}
