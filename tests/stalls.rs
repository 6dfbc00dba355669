//! Every wait ends, or says truly what it waits for.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use strew_protocol::control::Order;
use strew_transport::{
    endpoint::{Endpoint, Service},
    frames::FrameReader,
    keys::Key,
};

use crate::{
    cluster::{Build, Cluster, column, has_released, noise, program, skip, wait_until},
    network::Network,
};

/// An hour, in milliseconds.
const FOR_GOOD: u32 = 3_600_000;

/// The strace that holds up a peer. That cannot even die while it is held, so this must be dropped first.
struct Tracer(Pid);

impl Drop for Tracer {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::KILL);
    }
}

fn delay_n2(cluster: &mut Cluster, calls: &str, milliseconds: u32) -> Tracer {
    cluster.kill("n2");
    start_delayed(cluster, "n2", calls, milliseconds)
}

/// Starts a peer with each of these system calls held up for so many milliseconds.
fn start_delayed(cluster: &mut Cluster, node: &str, calls: &str, milliseconds: u32) -> Tracer {
    let strace = format!(
        "strace -D -f --seccomp-bpf -o /dev/null -e trace={calls} -e inject={calls}:delay_enter={milliseconds}ms"
    );
    cluster.through(&strace, |cluster| cluster.start_peer(node, ""));
    cluster.daemon(node).await_log("joined the tracker");
    let status = fs::read_to_string(format!("/proc/{}/status", cluster.daemon(node).id())).unwrap();
    let tracer = status.split("TracerPid:").nth(1).unwrap().split_whitespace().next().unwrap();
    Tracer(Pid::from_raw(tracer.parse().unwrap()).unwrap())
}

/// What `status` says that a node of the first broadcast is doing.
fn activity(cluster: &Cluster, node: &str) -> Value {
    let nodes = cluster.json("status")["broadcasts"][0]["nodes"].as_array().cloned().unwrap_or_default();
    nodes
        .iter()
        .find(|found| found["name"] == node)
        .map_or(Value::Null, |found| found["waiting"]["activity"].clone())
}

#[test]
fn a_node_whose_disk_hangs_is_shown_and_named_and_the_others_finish() {
    if program("strace").is_none() {
        return skip("strace");
    }
    let mut cluster = Cluster::new(2);
    let bytes = cluster.file("data", 1 << 20);
    let tracer = delay_n2(&mut cluster, "pwrite64", FOR_GOOD);
    let send = cluster.spawn("send data --to all --stall-timeout 8s --json");
    wait_until("the stall is shown", || activity(&cluster, "n2") == "stalled");
    assert!(cluster.run("status").ok().stdout.contains("n2: stalled for"));
    let sent = send.wait().fails(3, "n2: it is connected, but has got nowhere for 8 s");
    assert_eq!(column(&sent.json()["targets"], "ok"), json!([true, false]));
    assert!(cluster.holds("n1", "data", &bytes));

    let switch = cluster.spawn("switch data 1 --to all --stall-timeout 1s");
    cluster.run_on("n2", "get data got --stall-timeout 1s").fails(1, "has got nowhere for 1 s");
    switch.wait().fails(3, "n2: it is connected, but has got nowhere for 1 s");

    cluster.daemon("n2").signal(Signal::KILL);
    drop(tracer);
    cluster.kill("n2");
    cluster.start_peer("n2", "");
    wait_until("it has caught up", || cluster.holds("n2", "data", &bytes));
}

#[test]
fn a_hung_disk_job_holds_up_no_other_work_and_is_shown() {
    if program("strace").is_none() {
        return skip("strace");
    }
    let mut cluster = Cluster::new(2);
    let bytes = cluster.file("tree/file", 100);
    cluster.run("send tree --dest elsewhere --to n1").ok();
    // Only a file is put at its dest by a hard link.
    let _tracer = delay_n2(&mut cluster, "linkat", FOR_GOOD);
    let _hung = cluster.spawn("send tree/file --dest hung --to n2");
    let is_shown = || cluster.run("status").stdout.contains("has not answered");
    wait_until("the disk is shown as hung", is_shown);

    cluster.run("send tree --to n2").ok();
    assert!(cluster.holds("n2", "tree/file", &bytes));
    cluster.run_on("n2", "get elsewhere got").ok();
    cluster.run("rm tree --to n2").ok();
    assert!(is_shown());
}

#[test]
fn those_below_a_hung_node_in_a_chain_are_not_blamed() {
    if program("strace").is_none() {
        return skip("strace");
    }
    let mut cluster = Cluster::new(2);
    cluster.file("data", 1 << 20);
    let _tracer = delay_n2(&mut cluster, "pwrite64", FOR_GOOD);
    for name in ["n3", "n4", "n5", "n6"] {
        cluster.start_peer(name, "");
    }
    cluster.await_peers(6);
    let sent = cluster.run("send data --to all --strategy chain --stall-timeout 4s --json").fails(3, "n2");
    assert_eq!(column(&sent.json()["targets"], "ok"), json!([true, false, true, true, true, true]));
}

#[test]
fn a_latecomer_whose_disk_hangs_does_not_hold_up_a_pipe() {
    if program("strace").is_none() {
        return skip("strace");
    }
    let mut cluster = Cluster::new(1);
    let bytes = noise("stream", 4 << 20);
    let mut send = cluster.spawn_piped("send - --dest data --to all --block-size 16K --stall-timeout 2s");
    send.feed(&bytes[..1 << 16]);
    cluster.await_stored("n1", 1 << 15);
    let _tracer = start_delayed(&mut cluster, "late", "pwrite64", FOR_GOOD);
    // The pipe may fill up, and the test must not hang with it.
    let feeding = std::thread::spawn(move || {
        send.feed(&bytes[1 << 16..]);
        (send.wait(), bytes)
    });
    wait_until("the send has ended", || feeding.is_finished());
    let (sent, bytes) = feeding.join().unwrap();
    sent.ok();
    assert!(cluster.holds("n1", "data", &bytes));
}

#[test]
fn a_node_whose_daemon_hangs_ends_an_rm_too() {
    if program("strace").is_none() {
        return skip("strace");
    }
    let mut cluster = Cluster::new(2);
    cluster.file("data", 100);
    cluster.run("send data --to all").ok();
    let _tracer = delay_n2(&mut cluster, "unlinkat", FOR_GOOD);
    cluster.run("rm data --to all --stall-timeout 2s").fails(3, "n2: it is connected, but has got nowhere");
}

#[test]
fn syncing_checking_and_waiting_for_input_are_no_stalls() {
    if program("strace").is_none() {
        return skip("strace");
    }
    let mut cluster = Cluster::new(2);
    let bytes = cluster.file("data", 100);
    let mut idle = cluster.spawn_piped("send - --dest idle --to n1 --stall-timeout 1s");
    idle.feed(&[7; 1 << 20]);
    let _tracer = delay_n2(&mut cluster, "fsync,fdatasync", 1500);
    let send = cluster.spawn("send data --to n2 --stall-timeout 1s");
    wait_until("the sync is shown", || cluster.run("status data").stdout.contains("n2: syncing for"));
    send.wait().ok();
    assert!(cluster.holds("n2", "data", &bytes));

    let _tracer = delay_n2(&mut cluster, "pread64", 5000);
    cluster.run("verify data --stall-timeout 1s").ok();
    idle.wait().ok();
}

#[test]
fn a_command_with_no_path_to_a_target_or_a_holder_names_it_and_ends() {
    let mut cluster = Cluster::empty();
    let Some(mut network) = Network::new(&mut cluster) else { return };
    cluster.start_tracker("");
    for name in ["n1", "n2"] {
        network.start_node(&mut cluster, name, &Cluster::peer_line(name));
    }
    cluster.await_peers(2);
    let bytes = cluster.file("data", 100);
    cluster.run("send data --to n1").ok();
    // As behind NAT, n1 still hears from the tracker that it has dialled.
    let port = cluster.address.rsplit_once(':').unwrap().1;
    let chain = format!("chain input {{ type filter hook input priority 0; udp sport != {port} drop; }}");
    network.run("n1", &format!("echo 'table inet cut {{ {chain}; }}' | nft -f -"));

    let send = cluster.spawn("send data --dest other --to n1");
    let switch = cluster.spawn("switch data 1 --to n2");
    let get = cluster.spawn("get data got");
    send.wait().fails(1, "no path from the sender to n1 at 10.77.0.2");
    switch.wait().fails(1, "no path from n2 to n1 at 10.77.0.2");
    get.wait().fails(1, "no path from get-");

    network.heal("n1");
    wait_until("the switch is carried out after all", || cluster.holds("n2", "data", &bytes));
}

#[test]
fn a_request_that_is_too_large_is_refused_and_not_tried_again() {
    let cluster = Cluster::new(1);
    cluster.file("data", 1);
    let selector = "gpu-node-[000001-199999].rack.datacenter.example.com";
    for command in ["send", "rm"] {
        let ended =
            cluster.run(&format!("{command} data --to {selector}")).fails(1, "the tracker's limit of 8 MiB");
        assert!(!ended.stderr.contains("still trying"), "{ended:?}");
    }

    // A client that does not check is told so in a way that it cannot take for an outage.
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let endpoint = Endpoint::client(&Key::read(&cluster.path("keys/admin.pem")).unwrap()).unwrap();
        let connection =
            endpoint.dial(cluster.address.parse().unwrap(), Service::Tracker).unwrap().await.unwrap();
        let (mut reports, orders) = connection.open_bi().await.unwrap();
        reports.write_all(b"strw\x01\0\x01\0\0\0\0\x01").await.unwrap();
        let mut orders = FrameReader::new(orders, 1 << 10);
        orders.next::<strew_protocol::control::Welcome>().await.unwrap();
        let answer: Result<Order, strew_transport::frames::FrameError> = orders.next().await;
        assert!(
            matches!(&answer, Ok(Order::Refused(why)) if why.contains("exceeds the limit")),
            "{answer:?}"
        );
    });
}

#[test]
fn a_flag_that_a_released_daemon_cannot_follow_says_what_to_upgrade() {
    if !has_released() {
        return;
    }
    let mut cluster = Cluster::of(Build::Released, 1);
    cluster.build = Build::Current;
    cluster.file("data", 1);
    cluster.run("send data --to all").ok();
    for line in ["send data --to all", "switch data 1 --to all"] {
        let advice = format!("upgrade the one at {}, which runs strew 0.1.0", cluster.address);
        cluster.run(&format!("{line} --stall-timeout 1m")).fails(1, &advice);
    }
    cluster.run_on("n1", "get data got --stall-timeout 1m").fails(1, "upgrade the one on this node");
}
