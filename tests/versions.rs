use std::fs;

use serde_json::json;

use crate::cluster::{BLOCK, Cluster, column, noise, wait_until};

#[test]
fn nodes_that_connect_later_catch_up_from_peers_unless_the_send_was_once() {
    let mut cluster = Cluster::new(2);
    let (first, newest) = (cluster.file("first", 40 * BLOCK), cluster.file("newest", 90 * BLOCK));
    cluster.run("send first --dest model --to all").ok();
    cluster.stop("n2");
    cluster.run("send first --dest once --to all --once").fails(3, "n2");
    cluster.run("send newest --dest model --to all").fails(3, "n2");
    assert!(cluster.holds("n2", "model", &first));

    cluster.start_peer("n2", "");
    cluster.start_peer("n3", "");
    wait_until("all three hold it", || cluster.json("ls model")[1]["current"] == json!(["n1", "n2", "n3"]));
    assert!(cluster.holds("n2", "model", &newest) && cluster.holds("n3", "model", &newest));
    assert_eq!(cluster.json("ls model")[0]["kept"], json!(["n1", "n2"]));
    assert_eq!(cluster.json("ls once")[0]["missing"], json!([]));
    assert!(cluster.read("n2/out/once").is_none() && cluster.read("n3/out/once").is_none());
}

#[test]
fn a_node_wants_the_newest_change_that_selects_it() {
    let mut cluster = Cluster::new(1);
    let (stable, canary) = (cluster.file("stable", 100), cluster.file("canary", 200));
    cluster.start_peer("c1", "--label ring=canary");
    cluster.await_peers(2);
    cluster.run("send stable --dest app --to all").ok();
    cluster.run("send canary --dest app --to ring=canary").ok();
    cluster.start_peer("c2", "--label ring=canary");
    cluster.start_peer("n2", "");
    wait_until("both have caught up", || {
        cluster.holds("c2", "app", &canary) && cluster.holds("n2", "app", &stable)
    });
    assert!(cluster.holds("n1", "app", &stable) && cluster.holds("c1", "app", &canary));
}

#[test]
fn a_node_keeps_two_versions() {
    let cluster = Cluster::new(1);
    for size in 1..=4 {
        cluster.file("data", size);
        assert_eq!(cluster.json("send data --to all")["version"], size);
    }
    wait_until("the old versions are gone", || cluster.stored("n1").iter().sum::<u64>() == 3 + 4);
}

#[test]
fn versions_outlive_a_restart_of_every_daemon() {
    let mut cluster = Cluster::new(1);
    let bytes = cluster.file("data", 30 * BLOCK);
    cluster.run("send data --to all").ok();
    cluster.kill("n1");
    cluster.kill("tracker");
    cluster.start_peer("n2", "");
    cluster.start_tracker("");
    cluster.start_peer("n1", "");
    wait_until("the new node has caught up", || cluster.holds("n2", "data", &bytes));
    assert_eq!(cluster.json("send data --to all")["version"], 2);
}

#[test]
fn a_send_outlives_its_tracker() {
    let mut cluster = Cluster::new(3);
    let bytes = noise("stream", 3 << 20);
    let mut send = cluster.spawn_piped("send - --dest data --to all");
    send.feed(&bytes[..1 << 20]);
    ["n1", "n2", "n3"].iter().for_each(|node| cluster.await_stored(node, 512 << 10));
    cluster.kill("tracker");
    send.feed(&bytes[1 << 20..]);
    ["n1", "n2", "n3"].iter().for_each(|node| cluster.await_stored(node, 2 << 20));
    cluster.start_tracker("");
    send.wait().ok();
    assert!(["n1", "n2", "n3"].iter().all(|node| cluster.holds(node, "data", &bytes)));
}

#[test]
fn an_edited_file_is_never_passed_on_and_the_next_version_replaces_it() {
    let mut cluster = Cluster::new(2);
    let bytes = cluster.file("data", 64 * BLOCK);
    cluster.run("send data --to all").ok();
    cluster.stop("n1");
    cluster.stop("n2");
    fs::write(cluster.path("n1/out/data"), noise("edit", bytes.len())).unwrap();
    cluster.start_peer("n1", "");
    cluster.start_peer("n3", "");
    cluster.daemon("n1").await_log("no longer matches");
    assert!(cluster.read("n3/out/data").is_none());
    cluster.start_peer("n2", "");
    wait_until("the good copy has arrived", || cluster.holds("n3", "data", &bytes));

    let next = cluster.file("next", 100);
    cluster.run("send next --dest data --to all").ok();
    assert!(cluster.holds("n1", "data", &next));
}

#[test]
fn a_dead_node_is_forgotten_in_time() {
    let mut cluster = Cluster::empty();
    cluster.start_tracker("--forget-after 1s");
    cluster.start_peer("n1", "");
    cluster.start_peer("n2", "");
    cluster.await_peers(2);
    cluster.stop("n2");
    wait_until("it is forgotten", || column(&cluster.json("peers"), "name") == json!(["n1"]));
    cluster.file("data", 1);
    cluster.run("send data --to all").ok();
}
