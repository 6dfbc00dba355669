//! Input that is read once, with targets that fail on the way.

use std::{fs, process::Command};

use crate::cluster::{Cluster, noise, skip};

#[test]
fn a_pipe_reaches_the_healthy_node_when_the_disk_of_the_other_fills() {
    let mut cluster = Cluster::new(1);
    fs::create_dir(cluster.path("small")).unwrap();
    let mount = "mount -t tmpfs -o size=3m none small";
    let probe =
        Command::new("unshare").args(["-rm", "sh", "-c", mount]).current_dir(cluster.path("")).output();
    if !probe.is_ok_and(|probe| probe.status.success()) {
        return skip("mounts in a user namespace");
    }
    let line = format!("{mount} && exec \"$0\" {}", Cluster::peer_line("small"));
    cluster.start_peer_through("small", Command::new("unshare").args(["-rm", "sh", "-c", &line]));
    cluster.await_peers(2);
    for strategy in ["swarm", "stripes", "chain", "tree", "central"] {
        let bytes = noise(strategy, 12 << 20);
        let mut send =
            cluster.spawn_piped(&format!("send - --dest {strategy} --to all --strategy {strategy}"));
        send.feed(&bytes);
        let ended = send.wait().fails(3, "not delivered to small");
        assert!(cluster.holds("n1", strategy, &bytes), "{ended:#?}");
        cluster.run(&format!("rm {strategy} --to all")).ok();
    }
}

#[test]
fn blocks_that_only_a_lost_node_had_got_are_sent_again() {
    let mut cluster = Cluster::new(1);
    // It is too slow to become the second holder of any block.
    cluster.start_peer("n2", "--max-download 1KB/s");
    cluster.await_peers(2);
    let bytes = noise("input", 8 << 20);
    let mut send = cluster.spawn_piped("send - --dest piped --to all");
    send.feed(&bytes[..6 << 20]);
    cluster.await_used("n1", 2 << 20);
    for node in ["n1", "n2"] {
        cluster.stop(node);
    }
    fs::remove_dir_all(cluster.path("n1/out/.strew")).unwrap();
    for node in ["n1", "n2"] {
        cluster.start_peer(node, "");
    }
    send.feed(&bytes[6 << 20..]);
    send.wait().ok();
    assert!(cluster.holds("n1", "piped", &bytes) && cluster.holds("n2", "piped", &bytes));
}

#[test]
fn a_pipe_whose_blocks_are_lost_says_so_before_its_input_ends() {
    let mut cluster = Cluster::new(1);
    let bytes = noise("input", 4 << 20);
    let mut send = cluster.spawn_piped("send - --dest piped --to all");
    send.feed(&bytes);
    cluster.await_used("n1", 3 << 20);
    cluster.kill("n1");
    fs::remove_dir_all(cluster.path("n1/out/.strew")).unwrap();
    cluster.start_peer("n1", "");
    send.wait_with_input_open().fails(1, "blocks of this send are lost").fails(1, "run it again");
    assert_eq!(cluster.read("n1/out/piped"), None);

    let mut again = cluster.spawn_piped("send - --dest piped --to all");
    again.feed(&bytes);
    again.wait().ok();
    assert!(cluster.holds("n1", "piped", &bytes));
}
