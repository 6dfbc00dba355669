//! `cancel`, `limit` and `forget`.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::{
    cluster::{Cluster, column, wait_until},
    web::gauge,
};

#[test]
fn a_send_that_is_cancelled_after_its_first_node_reaches_no_other() {
    let mut cluster = Cluster::new(3);
    let old = cluster.file("old", 1000);
    let new = cluster.file("new", 2 << 20);
    cluster.run("send old --dest app --to all").ok();
    cluster.run("cancel app").fails(1, "no send to app is under way");
    cluster.stop("n3");
    cluster.run("limit n2 --max-download 20KB/s").ok();
    let send = cluster.spawn("send new --dest app --to all --strategy central");
    wait_until("n1 has it", || cluster.json("ls app")[1]["current"] == json!(["n1"]));
    assert_eq!(cluster.json("cancel app")["cancelled"], json!([{ "version": 2, "delivered": ["n1"] }]));
    send.wait().fails(1, "version 2 stays on n1");

    cluster.run("limit n2 --max-download none").ok();
    cluster.kill("tracker");
    cluster.start_tracker("");
    ["n3", "n4"].iter().for_each(|name| cluster.start_peer(name, ""));
    wait_until("a new node has the old version", || cluster.holds("n4", "app", &old));
    cluster.await_peers(4);
    cluster.run("verify app").ok();
    assert_eq!(column(&cluster.json("ls app"), "current"), json!([["n2", "n3", "n4"], ["n1"]]));
    assert!(cluster.holds("n1", "app", &new));
    cluster.run("get app copy").ok();
    assert_eq!(cluster.read("copy"), Some(old));
}

/// A busy machine can only lower a rate, so its lower end is left to `bench/local limit`.
#[test]
fn a_limit_takes_hold_in_mid_send_and_lifting_it_wakes_the_transfer() {
    const RATE: f64 = 1e6;
    let cluster = Cluster::new(1);
    let bytes = cluster.file("data", 24 << 20);
    cluster.run("limit all --max-download 5MB/s").ok();
    let send = cluster.spawn("send data --to all --block-size 32K");
    cluster.await_used("n1", 1 << 20);
    cluster.run("limit n1 --max-download 1MB/s").ok();
    let changed_at = Instant::now();
    let series = r#"strew_block_bytes_total{direction="received",zone="same"}"#;
    wait_until("2 s have passed", || changed_at.elapsed() > Duration::from_secs(2));
    let started = Instant::now();
    let before = gauge(&cluster, "n1", series);
    wait_until("more has arrived", || gauge(&cluster, "n1", series) >= before + 4.0 * RATE);
    let rate = 4.0 * RATE / started.elapsed().as_secs_f64();
    assert!(rate <= 1.05 * RATE, "{rate}");

    // At this rate, the bytes that wait get turns that are days away.
    cluster.run("limit n1 --max-download 8bit").ok();
    cluster.run("limit n1 --max-download none").ok();
    send.wait().ok();
    assert!(cluster.holds("n1", "data", &bytes));
}

#[test]
fn a_limit_lasts_holds_for_later_nodes_and_stays_under_a_peers_own() {
    let mut cluster = Cluster::new(2);
    cluster.stop("n2");
    cluster.run("limit all --max-upload 1MB/s --max-download 9MB/s").fails(3, "n2: the node is down");
    cluster.run("limit n1 --max-upload none").ok();
    cluster.kill("tracker");
    cluster.start_tracker("");
    cluster.start_peer("n2", "");
    cluster.start_peer("n3", "--max-download 2MB/s");
    cluster.await_peers(3);
    let targets = &cluster.json("limit all")["targets"];
    assert_eq!(column(targets, "max_upload"), json!([null, 1_000_000, 1_000_000]));
    assert_eq!(column(targets, "max_download"), json!([9_000_000, 9_000_000, 9_000_000]));
    cluster.file("data", 2_000_000);
    for (node, seconds_min) in [("n2", 0.15), ("n3", 0.9)] {
        let sent = cluster.json(&format!("send data --to {node}"));
        assert!(sent["targets"][0]["seconds"].as_f64() > Some(seconds_min), "{sent}");
    }
    assert_eq!(cluster.json("history")[1]["subject"], "--max-upload none");
}

#[test]
fn a_node_that_has_been_forgotten_is_no_target_and_its_name_is_free() {
    let mut cluster = Cluster::new(2);
    let bytes = cluster.file("data", 1000);
    cluster.run("forget n2").fails(1, "these are alive: n2");
    cluster.stop("n2");
    cluster.run("send data --to all").fails(3, "n2");
    strew_peer::delete(&cluster.path("n2")).unwrap();
    cluster.run(&Cluster::peer_line("n2")).fails(1, "`strew forget n2`");
    assert_eq!(cluster.json("forget all"), json!({ "forgotten": ["n2"], "alive": [] }));
    cluster.kill("tracker");
    cluster.start_tracker("");
    cluster.run("send data --to all").ok();
    cluster.start_peer("n2", "");
    wait_until("it has caught up", || cluster.holds("n2", "data", &bytes));
    assert_eq!(column(&cluster.json("history"), "command"), json!(["send", "forget", "send"]));
}
