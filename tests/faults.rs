//! Processes that die or freeze, disks that fail, and links that are cut.

use std::{fs, os::unix::fs::FileExt, process::Command};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    cluster::{Cluster, column, noise, program, skip, snapshot, wait_until},
    network::Network,
};

const SIZE: usize = 8 << 20;
/// Slow enough for a fault to land in the middle of `SIZE`.
const SLOWLY: &str = "--max-rate 2MB/s --json";
const ONE_COPY: [&str; 4] = ["content", "format", "manifest", "record"];

fn fetched(report: &Value, node: &str) -> usize {
    let target = report["targets"].as_array().unwrap().iter().find(|target| target["name"] == node);
    target.unwrap()["fetched_bytes"].as_u64().unwrap() as usize
}

/// A file and a tree, each of `SIZE` bytes.
fn sources(cluster: &Cluster) -> [&'static str; 2] {
    cluster.file("file", SIZE);
    (0..512).for_each(|number| drop(cluster.file(&format!("tree/{}/{number}", number % 7), 8 << 10)));
    cluster.file("tree/large", SIZE / 2);
    ["file", "tree"]
}

fn assert_arrived(cluster: &Cluster, node: &str, source: &str) {
    assert_eq!(snapshot(&cluster.path(format!("{node}/out/{source}"))), snapshot(&cluster.path(source)));
}

#[test]
fn a_killed_peer_resumes_and_leaves_no_stray_files() {
    let mut cluster = Cluster::new(2);
    for source in sources(&cluster) {
        let send = cluster.spawn(&format!("send {source} --to all {SLOWLY}"));
        cluster.await_used("n1", SIZE / 2);
        cluster.kill("n1");
        let held = cluster.used("n1");
        cluster.start_peer("n1", "");
        let report = send.wait().ok().json();
        assert!(held + fetched(&report, "n1") <= SIZE * 11 / 10, "{held} {report}");
        assert_arrived(&cluster, "n1", source);
        wait_until("only the copy is left", || cluster.store_names("n1") == ONE_COPY);
        cluster.run(&format!("rm {source} --to all")).ok();
    }
}

#[test]
fn the_same_command_resumes_after_its_sender_has_died() {
    let cluster = Cluster::new(2);
    for (source, signal) in sources(&cluster).into_iter().zip([Signal::KILL, Signal::INT]) {
        let old = cluster.file("old", 100);
        cluster.run(&format!("send old --dest {source} --to all --keep 1")).ok();
        let send = cluster.spawn(&format!("send {source} --to all {SLOWLY}"));
        cluster.await_used("n1", SIZE / 2);
        send.signal(signal);
        send.wait();
        assert!(cluster.holds("n1", source, &old));
        let report = cluster.json(&format!("send {source} --to all"));
        assert!(fetched(&report, "n1") <= SIZE * 6 / 10, "{report}");
        assert_arrived(&cluster, "n1", source);
        wait_until("only the copy is left", || cluster.store_names("n1") == ONE_COPY);
        cluster.run(&format!("rm {source} --to all")).ok();
    }
}

#[test]
fn a_frozen_target_is_named_and_catches_up_when_it_thaws() {
    let cluster = Cluster::new(3);
    let bytes = cluster.file("data", SIZE);
    let send = cluster.spawn(&format!("send data --to all {SLOWLY}"));
    cluster.await_used("n2", SIZE / 4);
    cluster.daemon("n2").signal(Signal::STOP);
    let ended = send.wait().fails(3, "not delivered to n2: the node is down");
    assert!(ended.stderr.contains("out of touch: n2"), "{ended:?}");
    assert_eq!(column(&ended.json()["targets"], "ok"), json!([true, false, true]));
    cluster.daemon("n2").signal(Signal::CONT);
    wait_until("it has caught up", || cluster.holds("n2", "data", &bytes));
}

#[test]
fn blocks_flow_without_the_tracker_and_it_forgets_nothing() {
    let mut cluster = Cluster::new(4);
    let early = cluster.file("early", 1000);
    cluster.run("send early --to n1").ok();
    let bytes = cluster.file("data", SIZE);
    let send = cluster.spawn(&format!("send data --to all {SLOWLY}"));
    cluster.await_used("n3", SIZE / 4);
    cluster.kill("tracker");
    cluster.kill("n4");
    cluster.start_peer("late", "");
    ["n1", "n2", "n3"].iter().for_each(|node| cluster.await_used(node, SIZE));
    cluster.start_peer("n4", "");
    cluster.start_tracker("");
    send.wait().ok();
    wait_until("the latecomer has caught up", || cluster.holds("late", "data", &bytes));
    cluster.run_on("late", "get early copy").ok();
    assert_eq!(cluster.read("copy"), Some(early));
}

#[test]
fn rot_is_found_and_mended_without_help() {
    let mut cluster = Cluster::new(1);
    cluster.start_peer("n2", "--scrub-every 1s");
    cluster.await_peers(2);
    let bytes = cluster.file("data", 1 << 20);
    cluster.run("send data --to all").ok();
    let file = fs::File::options().write(true).open(cluster.path("n2/out/data")).unwrap();
    file.write_all_at(b"rot", 500_000).unwrap();
    cluster.daemon("n2").await_log("it is withdrawn");
    wait_until("it is mended", || cluster.holds("n2", "data", &bytes));
    wait_until("only the copy is left", || cluster.store_names("n2") == ONE_COPY);
}

#[test]
fn a_failing_disk_fails_its_node_and_a_slow_one_takes_no_more_memory() {
    if program("strace").is_none() {
        return skip("strace");
    }
    let mut cluster = Cluster::new(1);
    let faults = [
        ("full", "pwrite64:error=ENOSPC"),
        ("readonly", "pwrite64:error=EROFS"),
        ("slow", "pwrite64:delay_enter=30000"),
        ("unsynced", "fdatasync:error=EIO"),
    ];
    for (name, fault) in faults {
        let call = fault.split(':').next().unwrap();
        let strace = format!("strace -D -f --seccomp-bpf -o /dev/null -e trace={call} -e inject={fault}");
        cluster.through(&strace, |cluster| cluster.start_peer(name, ""));
    }
    cluster.await_peers(5);
    let bytes = cluster.file("data", 96 << 20);
    let report = cluster.run("send data --to all --block-size 256K --json").fails(3, "No space left").json();
    assert_eq!(column(&report["targets"], "ok"), json!([false, true, false, true, false]));
    let errors = column(&report["targets"], "error");
    for (index, cause) in [(0, "No space left"), (2, "Read-only"), (4, "Input/output")] {
        let error = errors[index].as_str().unwrap();
        assert!(
            error.contains(cause) && error.contains("are free there, and the content has 100663296"),
            "{error}"
        );
    }
    assert!(cluster.holds("slow", "data", &bytes) && cluster.read("unsynced/out/data").is_none());
    assert!(cluster.daemon("slow").peak_memory() < cluster.daemon("n1").peak_memory() + (24 << 20));
}

#[test]
fn cut_links_and_a_new_address_heal_without_help() {
    let mut cluster = Cluster::empty();
    let Some(mut network) = Network::new(&mut cluster) else { return };
    cluster.start_tracker("");
    let nodes = ["deaf", "mute", "moved", "well"];
    nodes.iter().for_each(|name| network.start_node(&mut cluster, name, &Cluster::peer_line(name)));
    cluster.await_peers(4);
    let bytes = cluster.file("data", SIZE);
    let send = cluster.spawn(&format!("send data --to all {SLOWLY}"));
    cluster.await_used("well", SIZE / 4);
    network.cut("deaf", "input");
    network.cut("mute", "output");
    network.run("moved", "ip addr flush dev eth0 && ip addr add 10.77.0.99/24 dev eth0");
    wait_until("the others are done", || cluster.holds("well", "data", &bytes));
    cluster.daemon("deaf").await_log("lost the tracker");
    ["deaf", "mute"].iter().for_each(|name| network.heal(name));
    send.wait();
    wait_until("all have it", || nodes.iter().all(|node| cluster.holds(node, "data", &bytes)));
    wait_until("the new address is known", || cluster.json("peers").to_string().contains("10.77.0.99:"));
}

#[test]
fn two_sends_to_one_dest_end_on_one_version() {
    let cluster = Cluster::new(3);
    for round in 0..4 {
        let sends = ["n1,n2", "all"].map(|to| {
            cluster.file(&format!("{to}{round}"), 1 << 20);
            cluster.spawn(&format!("send {to}{round} --dest data --to {to} --json"))
        });
        let reports = sends.map(|send| send.wait().json());
        // `ls` lists versions in the order in which their sends began.
        let last = cluster.json("ls data").as_array().unwrap().last().unwrap().clone();
        let is_last = |node| {
            let bytes = cluster.read(&format!("{node}/out/data")).unwrap_or_default();
            last["id"] == blake3::hash(&bytes).to_string()
        };
        assert!(is_last("n1") && is_last("n2"), "{reports:?}");
    }
}

#[test]
fn eight_gets_on_one_node_make_one_download() {
    let cluster = Cluster::new(2);
    let bytes = cluster.file("data", 2 << 20);
    cluster.run(&format!("send data --to n1 {SLOWLY}")).ok();
    let gets: Vec<_> =
        (0..8).map(|n| cluster.spawn(&format!("get data copy{n} --data-dir n2/data"))).collect();
    gets.into_iter().for_each(|get| drop(get.wait().ok()));
    assert!((0..8).all(|n| cluster.read(&format!("copy{n}")).as_ref() == Some(&bytes)));
    assert_eq!(cluster.daemon("n2").log().matches("fetching data").count(), 1);
}

#[test]
fn clocks_may_differ_by_hours_and_a_clock_that_is_days_behind_is_named() {
    let Ok(probe) = Command::new("faketime").args(["now", "printenv", "LD_PRELOAD"]).output() else {
        return skip("faketime");
    };
    let library = String::from_utf8(probe.stdout).unwrap();
    let shifted = |by: &str| format!("env LD_PRELOAD={} DONT_FAKE_MONOTONIC=1 FAKETIME={by}", library.trim());
    let mut cluster = Cluster::empty();
    cluster.through(&shifted("+9h"), |cluster| cluster.start_tracker(""));
    cluster.through(&shifted("-20h"), |cluster| cluster.start_peer("n1", ""));
    cluster.through(&shifted("+30h"), |cluster| cluster.start_peer("n2", ""));
    cluster.await_peers(2);
    let bytes = cluster.file("data", 1 << 20);
    cluster.run("send data --to all").ok();
    assert!(cluster.holds("n1", "data", &bytes) && cluster.holds("n2", "data", &bytes));
    cluster.through(&shifted("-5d"), |cluster| cluster.run("peers")).fails(1, "set the clock");
}

#[test]
fn a_copied_data_folder_is_named() {
    let cluster = Cluster::new(1);
    fs::create_dir_all(cluster.path("twin/data")).unwrap();
    fs::copy(cluster.path("n1/data/peer.secret"), cluster.path("twin/data/peer.secret")).unwrap();
    cluster.run(&Cluster::peer_line("twin")).fails(1, "is running with a copy of this --data-dir");
    fs::write(cluster.path("data"), noise("data", 10)).unwrap();
    cluster.run("send data --to n1").ok();
}
