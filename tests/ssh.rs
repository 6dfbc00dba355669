//! `send --ssh`, with a real sshd on each host. Each has its own `disk`, and all share `shared`.

mod dests;
mod sites;

use std::{fs, path::Path, process::Command};

use rustix::process::Signal;
use serde_json::json;

use crate::{
    arrival::{backdate, times},
    cluster::{Cluster, Process, column, program, skip, snapshot, wait_until},
    network::Network,
};

/// Takes the sender's binary out of sight, in a mount namespace.
pub const HIDE_STREW: &str = concat!("mount --bind /dev/null ", env!("CARGO_BIN_EXE_strew"));

struct Site {
    servers: Vec<Process>,
    network: Network,
    cluster: Cluster,
}

impl Site {
    /// The hosts are `cn1` and on. `installed` says which of them have strew.
    fn new(installed: &[bool]) -> Option<Self> {
        Self::with_settings(installed, "", "")
    }

    /// With a line for the first host's sshd, and one for the others'.
    fn with_settings(installed: &[bool], first: &str, others: &str) -> Option<Self> {
        let mut cluster = Cluster::empty();
        let mut network = Network::new(&mut cluster)?;
        let Some(sshd) = program("sshd") else {
            skip("openssh-server");
            return None;
        };
        let top = cluster.path("").display().to_string();
        for key in ["host", "user"] {
            cluster
                .start(
                    Command::new("ssh-keygen")
                        .args(["-q", "-t", "ed25519", "-N", "", "-f"])
                        .arg(cluster.path(key)),
                )
                .wait()
                .ok();
        }
        let threads =
            std::env::var("STREW_THREADS").map(|count| format!(" STREW_THREADS={count}")).unwrap_or_default();
        let (mut servers, mut config) = (Vec::new(), String::new());
        for (number, &has_strew) in (1..).zip(installed) {
            let (host, address) = (format!("cn{number}"), network.add(&cluster, &format!("cn{number}")));
            ["disk", "shared", &format!("{host}/disk"), &format!("{host}/tmp")]
                .iter()
                .for_each(|folder| fs::create_dir_all(cluster.path(folder)).unwrap());
            let bin = env!("CARGO_BIN_EXE_strew").trim_end_matches("/strew");
            let hide = if has_strew { "true" } else { HIDE_STREW };
            let own = if number == 1 { first } else { others };
            let settings = format!(
                "HostKey {top}/host\nAuthorizedKeysFile {top}/user.pub\nStrictModes no\nPidFile none\nUsePAM yes\n\
                 SetEnv PATH={bin}:/usr/bin:/bin HOME={top}/{host}/tmp TMPDIR={top}/{host}/tmp{threads}\n{own}\n"
            );
            fs::write(cluster.path(&host).join("sshd_config"), settings).unwrap();
            let start = format!(
                "mount -t tmpfs none /run && mkdir /run/sshd && mount --bind {top}/{host}/disk {top}/disk && {hide} && exec {} -D -e -f {top}/{host}/sshd_config",
                sshd.display()
            );
            let wrapper = network.wrapper(&host);
            servers.push(
                cluster.start(
                    Command::new("nsenter")
                        .args(wrapper.split(' ').skip(1))
                        .args(["unshare", "-m", "sh", "-c", &start]),
                ),
            );
            config += &format!("Host {host}\nHostName {address}\n");
        }
        servers.iter().for_each(|server| drop(server.await_log("Server listening")));
        config += &format!(
            "Host refusing\nHostName 127.0.0.1\nHost *\nIdentityFile {top}/user\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel ERROR\n"
        );
        fs::write(cluster.path("ssh_config"), config).unwrap();
        Some(Self { servers, network, cluster })
    }

    fn send(&self, line: &str, dest: &str) -> Process {
        let mut command = self.cluster.command(&format!("send {line} --json"));
        command.env_remove("STREW_KEY").env("PATH", "/usr/bin:/bin").args([
            "--ssh-command",
            "ssh -F ssh_config",
            "--dest",
        ]);
        self.cluster.start(command.arg(self.cluster.path(dest)))
    }

    fn address(&self, host: &str) -> String {
        let config = fs::read_to_string(self.cluster.path("ssh_config")).unwrap();
        config.split(&format!("Host {host}\nHostName ")).nth(1).unwrap().lines().next().unwrap().into()
    }

    /// Puts these lines at the top of the user's configuration.
    fn configure(&self, lines: &str) {
        let path = self.cluster.path("ssh_config");
        fs::write(&path, format!("{lines}{}", fs::read_to_string(&path).unwrap())).unwrap();
    }

    fn left(&self, host: &str) -> Vec<String> {
        left_on(&self.cluster, host)
    }

    /// The command lines of the guests that run on a host.
    fn guests(&self, host: &str) -> Vec<String> {
        self.network.commands(host, "ssh-guest")
    }
}

/// All that is on a host's own disk, and in its temporary folder.
pub fn left_on(cluster: &Cluster, host: &str) -> Vec<String> {
    let entries =
        ["disk", "tmp"].into_iter().flat_map(|folder| fs::read_dir(cluster.path(host).join(folder)).unwrap());
    let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

/// Whether a file is arriving in this folder.
pub fn has_blocks(folder: &Path) -> bool {
    let workspaces = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut stored =
        workspaces.flat_map(|entry| fs::read_dir(entry.path().join(".strew"))).flatten().flatten();
    stored.any(|entry| entry.metadata().is_ok_and(|found| found.len() > 10_000))
}

#[test]
fn hosts_without_strew_get_the_content_and_nothing_else() {
    let Some(site) = Site::new(&[true, false, true]) else { return };
    let (cluster, name) = (&site.cluster, "it's $(touch x) `y`;\n*");
    let dest = format!("disk/{name}");
    cluster.file("tree/large", 2 << 20);
    cluster.file("tree/sub/small", 100);
    backdate(&cluster.path("tree"));
    fs::write(
        cluster.path("hosts"),
        "\u{feff}# the rack\r\n cn[1-2] \r\n\r\n\"root@cn3\"\r\nrefusing # retired\r\n",
    )
    .unwrap();
    let sent = site
        .send("tree --ssh @hosts", &dest)
        .wait()
        .fails(3, "not delivered to refusing: ssh: connect to host")
        .json();
    assert_eq!(column(&sent["targets"], "ok"), json!([true, true, true, false]));
    let all_hold_it = || {
        for host in ["cn1", "cn2", "cn3"] {
            assert_eq!((site.left(host), site.guests(host)), (vec![name.into()], vec![]));
            assert!(!cluster.path(host).join(&dest).is_symlink());
            assert_eq!(snapshot(&cluster.path(host).join(&dest)), snapshot(&cluster.path("tree")));
            assert_eq!(times(&cluster.path(host).join(&dest)), times(&cluster.path("tree")));
        }
    };
    all_hold_it();

    let again = site.send("tree --ssh cn1,cn3", &dest).wait().ok().json();
    assert_eq!((&again["id"], &again["origin_sent_bytes"]), (&sent["id"], &json!(0)));
    let edited = cluster.path("cn1").join(&dest).join("sub/small");
    fs::write(&edited, "mine").unwrap();
    site.send("tree --ssh cn1,cn3", &dest).wait().fails(3, "add --force");
    assert_eq!(fs::read(&edited).unwrap(), b"mine");
    site.send("tree --ssh cn1,cn3 --force", &dest).wait().ok();
    site.send("tree/large --ssh cn1 --force", &dest).wait().fails(1, "is not a file");
    std::os::unix::fs::symlink(name, cluster.path("cn1/disk/link")).unwrap();
    site.send("tree/large --ssh cn1 --force", "disk/link").wait().fails(1, "is not a file");
    fs::remove_file(cluster.path("cn1/disk/link")).unwrap();
    all_hold_it();
}

#[test]
fn hosts_that_share_a_file_system_write_once() {
    let Some(site) = Site::new(&[true; 3]) else { return };
    for (source, flags) in [("first", ""), ("second", "--force")] {
        let bytes = site.cluster.file(source, 1 << 20);
        let sent =
            site.send(&format!("{source} --ssh cn[1-3] {flags}"), "shared/new/data").wait().ok().json();
        assert_eq!(
            column(&sent["targets"], "fetched_bytes")
                .as_array()
                .unwrap()
                .iter()
                .filter(|bytes| **bytes != 0)
                .count(),
            1
        );
        assert!(
            site.cluster.read("shared/new/data") == Some(bytes)
                && snapshot(&site.cluster.path("shared/new")).len() == 2
        );
    }
    site.send("first --ssh cn[1-3]", "shared/new/data").wait().fails(1, "not delivered to cn[1-3]");
}

#[test]
fn an_interrupted_send_leaves_nothing() {
    let Some(site) = Site::new(&[true; 2]) else { return };
    site.cluster.file("data", 16 << 20);
    for signal in [Signal::INT, Signal::KILL] {
        let send = site.send("data --ssh cn[1-2] --max-rate 100KB/s", "disk/deep/er/data");
        let has_blocks = |host: &str| has_blocks(&site.cluster.path(host).join("disk/deep/er"));
        wait_until("blocks have arrived", || has_blocks("cn1") && has_blocks("cn2"));
        assert_eq!(site.guests("cn1"), ["strew\0ssh-guest\0"]);
        send.signal(signal);
        let ended = send.wait();
        if signal == Signal::INT {
            ended.fails(1, "interrupted");
        } else {
            wait_until("the guests have left", || {
                site.guests("cn1").is_empty() && site.guests("cn2").is_empty()
            });
        }
        assert!(site.left("cn1").is_empty() && site.left("cn2").is_empty());
        assert!(
            !fs::read_dir(site.cluster.path("")).unwrap().any(|entry| entry
                .unwrap()
                .file_name()
                .to_string_lossy()
                .starts_with("strew-ssh"))
        );
    }
}

#[test]
fn a_host_without_udp_is_named() {
    let Some(site) = Site::new(&[true; 2]) else { return };
    let bytes = site.cluster.file("data", 1000);
    site.network.run("cn2", "echo 'table inet t { chain c { type filter hook input priority 0; meta l4proto udp drop; }; }' | nft -f -");
    site.send("data --ssh cn[1-2]", "disk/data").wait().fails(3, "cn2: it cannot reach the sender over UDP");
    assert!(site.cluster.read("cn1/disk/data") == Some(bytes) && site.left("cn2").is_empty());
}

#[test]
fn bad_hosts_and_dests_start_no_ssh() {
    let cluster = Cluster::empty();
    cluster.file("data", 10);
    let cases = [
        ("--ssh=-oProxyCommand", "is not [USER@]HOST"),
        ("--ssh a;b", "is not [USER@]HOST"),
        ("--ssh $(id)@a", "is not [USER@]HOST"),
        ("--ssh x@a,y@a", "two users"),
        ("--ssh ,", "is empty"),
        ("--ssh a --to all", "cannot be used with"),
        ("--ssh a --network 10.1.0.0", "write an interface"),
    ];
    for (flags, cause) in cases {
        cluster.run(&format!("send data --ssh-command ./none {flags}")).fails(2, cause);
    }
    cluster.run("send - --ssh-command ./none --ssh a --dest /scratch/").fails(2, "add a name to /scratch/");
    cluster.run("send data --ssh-command ./none --ssh a").fails(1, "cannot run ./none");
}
