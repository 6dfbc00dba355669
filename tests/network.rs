//! Hosts in network namespaces on one switch. No route leads out, and all of it ends when dropped.

use std::{collections::BTreeMap, fs, process::Command};

use crate::cluster::{Cluster, Process, program, skip, wait_until};

/// The switch's own address, for the tracker and the commands.
pub const HUB: &str = "10.77.0.1";

/// Each namespace lasts as long as a process that sleeps in it.
pub struct Network(BTreeMap<String, Process>);

impl Network {
    /// From now on, the cluster's processes start on the hub. `None` means that the test is skipped.
    pub fn new(cluster: &mut Cluster) -> Option<Self> {
        let probe = Command::new("unshare").args(["-n", "true"]).output();
        if !probe.is_ok_and(|probe| probe.status.success()) || ["ip", "nft"].map(program).contains(&None) {
            skip("root, iproute2 and nftables");
            return None;
        }
        let mut network = Self(BTreeMap::new());
        network.make(cluster, "hub");
        network.run("hub", &format!("ip link add eth0 up type bridge && ip addr add {HUB}/24 dev eth0"));
        cluster.wrapper = network.wrapper("hub").split(' ').map(String::from).collect();
        cluster.host = HUB;
        Some(network)
    }

    fn make(&mut self, cluster: &Cluster, host: &str) {
        let holder = cluster.start(Command::new("unshare").args(["-n", "sleep", "3600"]));
        let name = format!("/proc/{}/comm", holder.id());
        wait_until("the namespace exists", || fs::read_to_string(&name).unwrap() == "sleep\n");
        self.0.insert(host.into(), holder);
        self.run(host, "ip link set lo up");
    }

    /// Returns its address.
    pub fn add(&mut self, cluster: &Cluster, host: &str) -> String {
        self.make(cluster, host);
        let (address, id) = (format!("10.77.0.{}", self.0.len()), self.0[host].id());
        self.run("hub", &format!("ip link add {host} up master eth0 type veth peer name eth0 netns {id}"));
        self.run(host, &format!("ip addr add {address}/24 dev eth0 && ip link set eth0 up"));
        address
    }

    /// Starts a daemon on a new host.
    pub fn start_node(&mut self, cluster: &mut Cluster, name: &str, line: &str) {
        self.add(cluster, name);
        cluster.host = "0.0.0.0";
        cluster.through(&self.wrapper(name), |cluster| cluster.start_node(name, line));
        cluster.host = HUB;
    }

    /// A process in the host's namespace.
    pub fn id(&self, host: &str) -> u32 {
        self.0[host].id()
    }

    /// The command lines on a host that hold this text.
    pub fn commands(&self, host: &str, text: &str) -> Vec<String> {
        let own = fs::read_link(format!("/proc/{}/ns/net", self.id(host))).unwrap();
        let processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
        let there =
            processes.filter(|process| fs::read_link(process.join("ns/net")).is_ok_and(|net| net == own));
        let lines = there.filter_map(|process| fs::read_to_string(process.join("cmdline")).ok());
        lines.filter(|line| line.contains(text)).collect()
    }

    pub fn wrapper(&self, host: &str) -> String {
        format!("nsenter -t {} -n", self.0[host].id())
    }

    pub fn run(&self, host: &str, script: &str) {
        let id = self.0[host].id().to_string();
        let script = format!("PATH=$PATH:/usr/sbin; {script}");
        let output = Command::new("nsenter").args(["-t", &id, "-n", "sh", "-c", &script]).output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
    }

    /// Drops all packets at a host's `input` or `output`.
    pub fn cut(&self, host: &str, hook: &str) {
        let chain = format!("chain {hook} {{ type filter hook {hook} priority 0; policy drop; }}");
        self.run(host, &format!("echo 'table inet cut {{ {chain}; }}' | nft -f -"));
    }

    pub fn heal(&self, host: &str) {
        self.run(host, "nft delete table inet cut");
    }
}
