//! Several trackers, and a real etcd.

mod etcd_faults;

use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::cluster::{Cluster, Process, column, free_ports, program, skip, wait_until};

/// Returns the server, and the flag that names it. `None` means that the test is skipped.
pub fn start_etcd(cluster: &Cluster) -> Option<(Process, String)> {
    start_etcd_with(cluster, "").map(|(server, url)| (server, format!("--etcd {url}")))
}

/// Returns the server and its URL.
pub fn start_etcd_with(cluster: &Cluster, more_flags: &str) -> Option<(Process, String)> {
    let Some(etcd) = program("etcd") else {
        skip("etcd");
        return None;
    };
    let [client, peer] = free_ports().map(|port| format!("http://127.0.0.1:{port}"));
    let flags = format!(
        "--data-dir etcd --listen-client-urls {client} --advertise-client-urls {client} --listen-peer-urls {peer} \
        --initial-advertise-peer-urls {peer} --initial-cluster default={peer} {more_flags}"
    );
    let server =
        cluster.start(Command::new(etcd).args(flags.split_whitespace()).current_dir(cluster.path("")));
    Some((server, client))
}

/// Starts `t1` as the leader, and `t2` as its standby. Returns the address of `t1`.
pub fn start_pair(cluster: &mut Cluster, command: &str, flags: &str) -> String {
    let first = cluster.start_leader(command, "t1", "", flags);
    cluster.daemon("t1").await_log("leading, in epoch");
    cluster.address = format!("{first},{}", cluster.start_leader(command, "t2", "", flags));
    cluster.daemon("t2").await_log("standing by");
    first
}

#[test]
fn a_killed_or_frozen_leader_is_replaced_and_no_version_is_lost() {
    let mut cluster = Cluster::empty();
    let Some((_etcd, flags)) = start_etcd(&cluster) else { return };
    let first = start_pair(&mut cluster, "tracker", &flags);
    ["n1", "n2"].iter().for_each(|name| cluster.start_peer(name, ""));
    cluster.await_peers(2);
    cluster.file("v1", 1000);
    cluster.run("send v1 --dest app --to all").ok();

    cluster.file("v2", 4 << 20);
    let send = cluster.spawn("send v2 --dest app --to all --max-rate 2MB/s");
    cluster.await_used("n1", 1 << 20);
    cluster.kill("t1");
    send.wait().ok();

    cluster.start_leader("tracker", "t1", &first, &flags);
    cluster.daemon("t2").signal(Signal::STOP);
    cluster.daemon("t1").await_log("leading, in epoch");
    cluster.daemon("t2").signal(Signal::CONT);
    cluster.daemon("t2").await_log("no longer the leader");
    cluster.await_peers(2);
    let bytes = cluster.file("v3", 1000);
    cluster.run("send v3 --dest app --to all").ok();
    assert_eq!(column(&cluster.json("ls app"), "version"), json!([1, 2, 3]));
    assert!(cluster.holds("n2", "app", &bytes));
}

#[test]
fn a_lone_tracker_brings_its_records_to_etcd() {
    let mut cluster = Cluster::new(1);
    let Some((_etcd, flags)) = start_etcd(&cluster) else { return };
    cluster.file("data", 1000);
    // Its record is too large for one request to etcd.
    let labels: String = (0..8000).map(|number| format!("pool={number:0250}\n")).collect();
    std::fs::write(cluster.path("to"), labels + "pool=a").unwrap();
    cluster.start_peer("n2", "--label pool=a");
    cluster.await_peers(2);
    cluster.run("send data --to @to").ok();
    cluster.stop("tracker");
    cluster.start_tracker(&flags);
    let before = cluster.json("ls")[0]["to"].clone();
    cluster.kill("tracker");
    std::fs::remove_dir_all(cluster.path("tracker")).unwrap();
    cluster.start_tracker(&flags);
    cluster.daemon("tracker").await_log("leading, in epoch");
    wait_until("the holder is back", || cluster.json("ls")[0]["current"] == json!(["n2"]));
    assert!(before.as_str().unwrap().len() > 2_000_000 && cluster.json("ls")[0]["to"] == before);
}
