//! Starts strew on the hosts.

mod line;
mod process;
mod script;
mod slurm;
mod ssh;

use std::{
    env,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Mutex,
    time::Duration,
};

use anyhow::Result;
use strew_protocol::{lock, name::Name};
use tokio::{task::JoinSet, time::timeout};

pub(crate) use self::{line::Line, process::Process, script::is_shipping};
pub use self::{slurm::Slurm, ssh::Ssh};
use crate::messages::Job;

/// Their guests have cleaned up by then, so this only lets them end in good order.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

pub enum Launcher {
    Ssh(Ssh),
    Slurm(Slurm),
}

/// What has started this process on a host, and as what.
#[derive(Clone, Copy)]
pub struct Role {
    pub is_slurm: bool,
    pub is_relay: bool,
}

/// The tasks that read the processes. A process is killed when its task is dropped.
#[derive(Default)]
struct Readers(Mutex<JoinSet<()>>);

impl Launcher {
    pub fn names(&self) -> Vec<Name> {
        match self {
            Self::Ssh(ssh) => ssh.names(),
            Self::Slurm(slurm) => slurm.names(),
        }
    }

    /// The zone of this machine, where the site says.
    pub fn own_zone(&self) -> Option<Name> {
        Role { is_slurm: matches!(self, Self::Slurm(_)), is_relay: false }.zone()
    }

    /// It is called once for each host, and for all of them at once.
    pub(crate) async fn start_guest(&self, name: &Name, job: &Job) -> Result<Line> {
        match self {
            Self::Ssh(ssh) => ssh.start_guest(name).await,
            Self::Slurm(slurm) => slurm.start_guest(name, job).await,
        }
    }

    /// The relay runs the binary of the guest with that process id.
    pub(crate) async fn start_relay(&self, name: &Name, guest: u32) -> Result<Process> {
        let known = Path::new("/proc").join(guest.to_string()).join("exe");
        match self {
            Self::Ssh(ssh) => ssh.start(name, Role { is_slurm: false, is_relay: true }, &known).await,
            Self::Slurm(slurm) => slurm.start_relay(name, &known).await,
        }
    }

    /// How long to wait for guests that clean up. Through ssh they go on without us, but a job step ends with its srun.
    pub(crate) fn cleanup_timeout(&self) -> Duration {
        Duration::from_secs(if matches!(self, Self::Ssh(_)) { 30 } else { 600 })
    }

    /// All lines must have been dropped.
    pub(crate) async fn close(&self) {
        let (Self::Ssh(Ssh { readers, .. }) | Self::Slurm(Slurm { readers, .. })) = self;
        let tasks = std::mem::take(&mut *lock(&readers.0));
        let _ = timeout(EXIT_TIMEOUT, tasks.join_all()).await;
    }
}

impl Readers {
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        lock(&self.0).spawn(task);
    }
}

impl Role {
    fn arguments(self) -> String {
        let command = if self.is_slurm { "slurm-guest" } else { "ssh-guest" };
        if self.is_relay { format!("{command} --relay") } else { command.into() }
    }

    /// Through ssh, a host learns its name from the sender.
    pub(crate) fn name(self) -> Option<Name> {
        self.slurm_variable("SLURMD_NODENAME")?.parse().ok()
    }

    pub(crate) fn zone(self) -> Option<Name> {
        slurm::zone(
            &self.slurm_variable("SLURM_TOPOLOGY_ADDR")?,
            &self.slurm_variable("SLURM_TOPOLOGY_ADDR_PATTERN")?,
        )
    }

    /// Where the sender seems to be. Behind a jump host, it is that host.
    pub(crate) fn caller(self) -> Option<String> {
        self.slurm_variable("SLURM_LAUNCH_NODE_IPADDR").or_else(|| self.ssh_connection(0))
    }

    /// The address at which this host has been reached.
    pub(crate) fn called_address(self) -> Option<IpAddr> {
        self.ssh_connection(2)?.parse().ok()
    }

    fn slurm_variable(self, name: &str) -> Option<String> {
        env::var(name).ok().filter(|_| self.is_slurm)
    }

    fn ssh_connection(self, word: usize) -> Option<String> {
        let connection = env::var("SSH_CONNECTION").ok().filter(|_| !self.is_slurm)?;
        connection.split(' ').nth(word).map(String::from)
    }
}

/// Hosts that share a file system with the sender have this binary at the same path.
fn own_binary() -> PathBuf {
    env::current_exe().unwrap_or_default()
}
