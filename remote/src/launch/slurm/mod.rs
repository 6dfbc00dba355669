//! One job step for all nodes of the allocation, beside whatever else runs there.

mod step;

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    path::Path,
    sync::Mutex,
};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::join_all;
use strew_protocol::{
    lock,
    name::{self, Name},
};
use tokio::{process::Command, sync::OnceCell, time::timeout};

use self::step::Step;
use super::{
    Line, Process, Readers, Role, own_binary,
    process::LOGIN_TIMEOUT,
    script::{self, Greeting},
};
use crate::{guest::workspace, messages::Job};

/// A step takes nothing away from the job's own, and a node that fails does not end it.
const OPTIONS: [&str; 12] = [
    "--job-name=strew",
    "--overlap",
    "--mem=0",
    "--gres=none",
    "--ntasks-per-node=1",
    "--cpu-bind=none",
    "--mpi=none",
    "--no-kill",
    "--kill-on-bad-exit=0",
    "--wait=0",
    "--export=ALL",
    "--chdir=/",
];
/// srun takes most of Slurm's variables for options, and those of the job are about the job's own tasks.
const KEPT_VARIABLES: [&str; 7] = [
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SLURM_CLUSTER_NAME",
    "SLURM_WORKING_CLUSTER",
    "SLURM_JWT",
    "SLURM_SACK_SOCKET",
    "SLURM_SRUN_COMM_IFHN",
];
/// One node that cannot start its task ends the whole step, which is then started without it.
const LAUNCHES_MAX: usize = 8;

pub struct Slurm {
    /// A heterogeneous job has several, and each needs a step of its own.
    components: Vec<Component>,
    /// Each is taken by its host.
    lines: OnceCell<Mutex<BTreeMap<Name, Result<Line, String>>>>,
    pub(super) readers: Readers,
}

#[derive(Clone)]
struct Component {
    job_id: String,
    het_group: Option<usize>,
    nodes: BTreeSet<Name>,
}

impl Slurm {
    /// The allocation that this process runs in.
    pub fn current() -> Result<Self> {
        let variable = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
        let job = variable("SLURM_JOB_ID_HET_GROUP_0").or_else(|| variable("SLURM_JOB_ID")).context(
            "--slurm needs an allocation, and SLURM_JOB_ID is not set; run it under salloc, or in a script for sbatch",
        )?;
        let component = |het_group: Option<usize>| {
            let suffix = het_group.map(|group| format!("_HET_GROUP_{group}")).unwrap_or_default();
            let source = format!("SLURM_JOB_NODELIST{suffix}");
            let list = variable(&source).with_context(|| {
                format!("job {job} has no {source}; run this under salloc, or in a script for sbatch")
            })?;
            let nodes = name::expand_list(&list).with_context(|| format!("cannot read {source}"))?;
            ensure!(!nodes.is_empty(), "{source} is empty");
            Ok(Component { job_id: job.clone(), het_group, nodes })
        };
        let components = match variable("SLURM_HET_SIZE").and_then(|size| size.parse().ok()) {
            Some(size) => (0..size).map(Some).map(component).collect::<Result<_>>()?,
            None => vec![component(None)?],
        };
        let mut slurm = Self { components, lines: OnceCell::new(), readers: Readers::default() };
        let mut seen = BTreeSet::new();
        for component in &mut slurm.components {
            component.nodes.retain(|node| seen.insert(node.clone()));
        }
        Ok(slurm)
    }

    pub(super) fn names(&self) -> Vec<Name> {
        let nodes = BTreeSet::from_iter(self.components.iter().flat_map(|component| &component.nodes));
        nodes.into_iter().cloned().collect()
    }

    pub(super) async fn start_guest(&self, name: &Name, job: &Job) -> Result<Line> {
        let start_all = async || {
            let started =
                join_all(self.components.iter().map(|component| self.start_guests(component, job))).await;
            Mutex::new(started.into_iter().flatten().collect())
        };
        let line = lock(self.lines.get_or_init(start_all).await).remove(name);
        line.expect("each node has one result").map_err(|why| anyhow!(why))
    }

    /// All tasks of a step read the same input, so the nodes that need the binary get a second step.
    async fn start_guests(&self, component: &Component, job: &Job) -> BTreeMap<Name, Result<Line, String>> {
        let mut results = BTreeMap::new();
        let mut nodes = component.nodes.clone();
        let mut may_ship = false;
        for _ in 0..LAUNCHES_MAX {
            if nodes.is_empty() {
                return results;
            }
            let mut step = match Process::spawn(component.guest_command(&nodes, may_ship)) {
                Ok(process) => Step::new(process),
                Err(error) => {
                    results.extend(nodes.into_iter().map(|node| (node, Err(format!("{error:#}")))));
                    return results;
                }
            };
            let greetings = match step.launch(&nodes, may_ship).await {
                Ok(greetings) => greetings,
                Err(failures) => {
                    nodes.retain(|node| !failures.contains_key(node));
                    results.extend(failures.into_iter().map(|(node, why)| (node, Err(why))));
                    continue;
                }
            };
            nodes.clear();
            let mut ready = Vec::new();
            for (node, greeting) in greetings {
                if greeting == Greeting::Missing && !may_ship {
                    nodes.insert(node);
                } else if let Err(error) = greeting.require_ready() {
                    results.insert(node, Err(error.to_string()));
                } else {
                    ready.push(node);
                }
            }
            let (component, job) = (component.clone(), job.clone());
            let (lines, reader) = step.into_lines(ready, move |killed| component.sweep_command(killed, &job));
            results.extend(lines.into_iter().map(|(node, line)| (node, Ok(line))));
            self.readers.spawn(reader);
            may_ship = true;
        }
        results
            .extend(nodes.into_iter().map(|node| (node, Err("too many nodes have failed to start".into()))));
        results
    }

    pub(super) async fn start_relay(&self, name: &Name, known: &Path) -> Result<Process> {
        let component = self.components.iter().find(|component| component.nodes.contains(name));
        let mut command = component.expect("it is a node of the job").srun(&BTreeSet::from([name.clone()]));
        // Otherwise Slurm holds back what does not end in a line end.
        command.arg("--unbuffered");
        command.args(["/bin/sh", "-c", &script::text(Role { is_slurm: true, is_relay: true }, known, true)]);
        let mut process = Process::spawn(command)?;
        let greeting =
            timeout(LOGIN_TIMEOUT, process.greeting()).await.context("its job step does not start")??;
        process.until_ready(greeting).await
    }
}

impl Component {
    fn guest_command(&self, nodes: &BTreeSet<Name>, may_ship: bool) -> Command {
        let role = Role { is_slurm: true, is_relay: false };
        let mut command = self.srun(nodes);
        command.args(["--label", "/bin/sh", "-c", &script::text(role, &own_binary(), may_ship)]);
        command
    }

    /// Cleans up after guests that have been killed outright, as by `scancel JOB.STEP`. The end of a job warns them first.
    /// A task epilog could do this, but would add a second to every send.
    fn sweep_command(&self, nodes: &BTreeSet<Name>, job: &Job) -> Option<Command> {
        let mut command = self.srun(nodes);
        command.env("STREW_GUEST_DEST", &job.path);
        command.env("STREW_GUEST_WORKSPACE", workspace::passing_name(job.token));
        command.env("STREW_GUEST_TOKEN", job.token.to_string());
        command.args(["/bin/sh", "-c", include_str!("sweep.sh")]);
        // What an update has fetched is meant to stay.
        (!job.update).then_some(command)
    }

    fn srun(&self, nodes: &BTreeSet<Name>) -> Command {
        let mut command = Command::new("srun");
        for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
            if (name.starts_with("SLURM") || name.starts_with("SRUN_"))
                && !KEPT_VARIABLES.contains(&name.as_str())
            {
                command.env_remove(name);
            }
        }
        command.env("SLURM_JOB_ID", &self.job_id);
        command.args(self.het_group.map(|group| format!("--het-group={group}")));
        command.args(OPTIONS);
        command.arg(format!("--nodes={}", nodes.len())).arg(format!("--ntasks={}", nodes.len()));
        command.arg(format!("--nodelist={}", node_list(nodes)));
        command
    }
}

/// Before version 23, Slurm takes no text after a range.
fn node_list(nodes: &BTreeSet<Name>) -> String {
    let (numbered, others): (Vec<_>, Vec<_>) =
        nodes.iter().partition(|node| node.as_str().ends_with(|c: char| c.is_ascii_digit()));
    let ranges = Some(name::fold(numbered)).filter(|ranges| !ranges.is_empty());
    Vec::from_iter(ranges.into_iter().chain(others.into_iter().map(Name::to_string))).join(",")
}

/// The switch or the block next to the node. `address` is like `core.leaf3.cn17`, and `pattern` like `switch.switch.node`.
pub fn zone(address: &str, pattern: &str) -> Option<Name> {
    let levels = pattern.split('.').count().checked_sub(2)?;
    // A node on several switches has a range of them.
    address.split('.').nth(levels)?.replace(['[', ']', ','], "_").parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_that_end_in_a_number_are_folded() {
        assert_eq!(
            node_list(&name::expand_list("gpu[1-2]-ib,cn[01-03]").unwrap()),
            "cn[01-03],gpu1-ib,gpu2-ib"
        );
    }

    #[test]
    fn the_zone_is_the_nearest_switch() {
        let zone = |address, pattern| zone(address, pattern).map(|name| name.to_string());
        assert_eq!(zone("core.leaf3.cn17.ib", "switch.switch.node").unwrap(), "leaf3");
        assert_eq!(zone("s[1,4].cn17", "switch.node").unwrap(), "s_1_4_");
        assert_eq!(zone("b2.cn17", "block.node").unwrap(), "b2");
        assert_eq!(zone("cn17.ib", "node"), None);
    }
}
