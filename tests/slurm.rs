//! `send --slurm`, on a real Slurm. Each node has its own `disk`. `n1` and `n2` share a switch, and `n3` has another.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    process::Command,
};

use rustix::process::Signal;
use serde_json::json;

use crate::{
    cluster::{Cluster, Ended, Process, column, program, skip, snapshot, wait_until},
    network::{HUB, Network},
    ssh::{HIDE_STREW, has_blocks, left_on},
};

const NODES: [&str; 3] = ["n1", "n2", "n3"];

struct Slurm {
    daemons: Vec<Process>,
    network: Network,
    cluster: Cluster,
}

impl Slurm {
    /// `n3` cannot see the sender's binary, if `hides_strew`.
    fn new(hides_strew: bool) -> Option<Self> {
        let mut cluster = Cluster::empty();
        let network = Network::new(&mut cluster)?;
        if ["slurmctld", "slurmd", "srun", "munged"].map(program).contains(&None) {
            skip("slurmctld, slurmd and slurm-client");
            return None;
        }
        let mut slurm = Self { daemons: Vec::new(), network, cluster };
        let top = slurm.cluster.path("").display().to_string();
        let mut settings = format!(
            "ClusterName=test\nSlurmctldHost=ctl({HUB})\nAuthInfo=socket={top}/munge\nStateSaveLocation={top}/state\n\
             SlurmctldPidFile={top}/pid\nSlurmdPidFile={top}/%n/pid\nSlurmdSpoolDir={top}/%n/spool\nProctrackType=proctrack/linuxproc\n\
             TaskPlugin=task/none\nSelectType=select/cons_tres\nSelectTypeParameters=CR_Core_Memory\nSlurmdParameters=config_overrides\n\
             SchedulerParameters=batch_sched_delay=0\nTopologyPlugin=topology/tree\nPartitionName=all Nodes=ALL Default=YES\n"
        );
        for node in NODES {
            let address = slurm.network.add(&slurm.cluster, node);
            settings += &format!("NodeName={node} NodeAddr={address} CPUs=2 RealMemory=1000\n");
            for folder in ["disk", "tmp", "spool"] {
                fs::create_dir_all(slurm.cluster.path(node).join(folder)).unwrap();
            }
        }
        let write = |name: &str, text: &str| fs::write(slurm.cluster.path(name), text).unwrap();
        write("slurm.conf", &settings);
        write("cgroup.conf", "CgroupPlugin=cgroup/v1\n");
        write(
            "topology.conf",
            "SwitchName=left Nodes=n[1-2]\nSwitchName=right Nodes=n3\nSwitchName=core Switches=left,right\n",
        );
        slurm.cluster.file("munge.key", 128);
        fs::set_permissions(slurm.cluster.path("munge.key"), Permissions::from_mode(0o600)).unwrap();
        for folder in ["disk", "tmp", "state"] {
            fs::create_dir(slurm.cluster.path(folder)).unwrap();
        }
        slurm.start_daemon(
            "hub",
            &format!(
                "munged -F -f --key-file=munge.key --socket={top}/munge --pid-file=munge.pid --seed-file=seed"
            ),
        );
        wait_until("munged listens", || slurm.cluster.path("munge").exists());
        slurm.start_daemon("hub", "hostname ctl && slurmctld -D");
        slurm.daemons[1].await_log("Running as primary");
        for node in NODES {
            let hide = if hides_strew && node == "n3" { HIDE_STREW } else { "true" };
            let mounts = format!("mount --bind {node}/disk disk && mount --bind {node}/tmp tmp && {hide}");
            slurm.start_daemon(node, &format!("{mounts} && slurmd -D -N {node}"));
        }
        wait_until("the nodes are idle", || slurm.run("sinfo --noheader --format=%D%t").stdout == "3idle\n");
        Some(slurm)
    }

    /// All that it starts ends with it.
    fn start_daemon(&mut self, host: &str, script: &str) {
        let mut command = Command::new("nsenter");
        command.args(["-t", &self.network.id(host).to_string(), "-n"]);
        command.args(["unshare", "--uts", "--pid", "--mount-proc", "--kill-child", "sh", "-c", script]);
        command.current_dir(self.cluster.path("")).env("PATH", "/usr/sbin:/usr/bin:/bin");
        self.daemons.push(self.cluster.start(command.env("SLURM_CONF", self.cluster.path("slurm.conf"))));
    }

    /// `$STREW` is the binary.
    fn start(&self, script: &str) -> Process {
        let mut command = self.cluster.command_of("/bin/sh".as_ref(), "-c");
        command.arg(script).env_remove("STREW_KEY").env("STREW", env!("CARGO_BIN_EXE_strew"));
        command.env("PATH", "/usr/bin:/bin").env("TMPDIR", self.cluster.path("tmp"));
        self.cluster.start(command.env("SLURM_CONF", self.cluster.path("slurm.conf")))
    }

    fn run(&self, script: &str) -> Ended {
        self.start(script).wait()
    }

    /// Runs the script in an allocation of all nodes.
    fn in_job(&self, script: &str) -> Process {
        fs::write(self.cluster.path("job"), script).unwrap();
        self.start("exec salloc --quiet --no-kill --nodes=3 --ntasks=6 --mem=1000 sh -e job")
    }

    fn assert_left(&self, names: &[&str]) {
        for node in NODES {
            wait_until("only the content is left", || left_on(&self.cluster, node) == names);
            wait_until("the guests have left", || self.network.commands(node, "slurm-guest").is_empty());
        }
    }
}

#[test]
fn outside_an_allocation_it_says_so() {
    let cluster = Cluster::empty();
    cluster.file("data", 10);
    cluster.run("send data --slurm --dest /tmp/data").fails(2, "--slurm needs an allocation");
    cluster.run("send data --slurm").fails(2, "--dest");
    cluster.run("send data --slurm --dest x --to all").fails(2, "cannot be used with");
    cluster.run("send data --update --to all").fails(2, "cannot be used with");
}

#[test]
fn a_job_script_sends_beside_a_step_that_has_all_the_cores() {
    let Some(slurm) = Slurm::new(true) else { return };
    let cluster = &slurm.cluster;
    cluster.file("tree/large", 2 << 20);
    cluster.file("tree/sub/small", 100);
    let script = "#!/bin/sh -e
        srun sh -c 'touch running; exec sleep 600' &
        until [ -e running ]; do sleep 0.1; done
        export SLURM_LABELIO=1 SRUN_CPUS_PER_TASK=9 SLURM_STDINMODE=none
        $STREW send tree --slurm --dest disk/tree --json --log info >sent 2>said
        kill $!";
    fs::write(cluster.path("job"), script).unwrap();
    let _job = slurm.start("sbatch --nodes=3 --ntasks=6 --mem=1000 job");
    wait_until("the job has ended", || {
        cluster.path("said").exists() && slurm.run("squeue --noheader").stdout.is_empty()
    });
    let said = String::from_utf8(cluster.read("said").unwrap()).unwrap();
    assert!(said.contains("n2 is in zone left") && said.contains("n3 is in zone right"), "{said}");
    let sent: serde_json::Value = serde_json::from_slice(&cluster.read("sent").unwrap()).unwrap();
    assert_eq!(column(&sent["targets"], "ok"), json!([true, true, true]), "{said}");
    for node in NODES {
        assert_eq!(snapshot(&cluster.path(node).join("disk/tree")), snapshot(&cluster.path("tree")));
    }
    slurm.assert_left(&["tree"]);
}

#[test]
fn a_flag_chooses_the_network_which_the_sender_need_not_be_on() {
    const SIZE: usize = 4 << 20;
    let Some(slurm) = Slurm::new(false) else { return };
    let bytes = slurm.cluster.file("data", SIZE);
    // The nodes cannot reach each other by the addresses that Slurm knows.
    for (number, node) in (1..).zip(NODES) {
        let rule = "type filter hook input priority 0; ip saddr 10.77.0.2-10.77.0.9 meta l4proto udp drop;";
        slurm.network.run(node, &format!("ip addr add 10.88.0.{number}/24 dev eth0 label eth0:fast"));
        slurm.network.run(node, &format!("echo 'table inet t {{ chain c {{ {rule} }}; }}' | nft -f -"));
    }
    let relayed = slurm.in_job("$STREW send data --slurm --dest disk/one --network 10.88.0.0/24").wait().ok();
    assert!(relayed.stderr.contains("the content goes through"));
    slurm.network.run("hub", "ip addr add 10.88.0.100/24 dev eth0 label eth0:fast");
    let direct =
        slurm.in_job("$STREW send data --slurm --dest disk/two --network eth0:fast --json").wait().ok();
    assert!(!direct.stderr.contains("the content goes through"));
    assert!(direct.json()["origin_sent_bytes"].as_u64().unwrap() < 2 * SIZE as u64);
    assert!(
        slurm.cluster.read("n2/disk/one") == Some(bytes.clone())
            && slurm.cluster.read("n3/disk/two") == Some(bytes)
    );
    slurm
        .in_job("$STREW send data --slurm --dest disk/three --network ib9")
        .wait()
        .fails(1, "no address in ib9");
    slurm.assert_left(&["one", "two"]);
}

#[test]
fn nothing_stays_behind_after_scancel() {
    let Some(slurm) = Slurm::new(false) else { return };
    slurm.cluster.file("data", 16 << 20);
    // The second kills the step at once.
    for (job, scancel) in [(1, "scancel 1"), (2, "scancel --signal=KILL 2.0")] {
        let send = slurm.in_job("exec $STREW send data --slurm --dest disk/deep/er/data --max-rate 100KB/s");
        wait_until("blocks have arrived", || {
            NODES.iter().all(|node| has_blocks(&slurm.cluster.path(node).join("disk/deep/er")))
        });
        slurm.run(scancel).ok();
        slurm.assert_left(&[]);
        send.signal(Signal::HUP);
        assert_ne!(send.wait().code, Some(0), "job {job}");
    }
}

#[test]
fn a_dead_node_and_long_errors_are_reported_and_the_rest_finish() {
    let Some(mut slurm) = Slurm::new(false) else { return };
    let bytes = slurm.cluster.file("data", 1000);
    let deep = format!("disk/{}data", ("é".repeat(100) + "/").repeat(4));
    slurm.cluster.file(&format!("n2/{deep}/own"), 10);
    let job = slurm.in_job(&format!(
        "touch started; until [ -e dead ]; do sleep 0.1; done; $STREW send data --slurm --dest {deep} --json"
    ));
    wait_until("the job has started", || slurm.cluster.path("started").exists());
    slurm.daemons.pop();
    slurm.cluster.file("dead", 0);
    let sent = job.wait().fails(3, &format!("{deep}/data")).fails(3, "failed on node n3");
    assert_eq!(column(&sent.json()["targets"], "ok"), json!([true, false, false]));
    assert!(slurm.cluster.read(&format!("n1/{deep}")) == Some(bytes));
}
