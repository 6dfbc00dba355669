//! `--except`, `switch previous`, `switch --together`, and `get` by number and by short id.

use std::fs;

use serde_json::{Value, json};

use crate::cluster::{Cluster, column, wait_until};

fn current(cluster: &Cluster) -> Value {
    column(&cluster.json("ls app"), "current")
}

#[test]
fn an_exception_lasts_and_later_nodes_still_catch_up() {
    let mut cluster = Cluster::new(2);
    cluster.start_peer("n3.example.com", "--label ring=canary");
    cluster.await_peers(3);
    let bytes = cluster.file("app", 1000);
    cluster.run("send app --to all --except n3").fails(1, "did you mean n3.example.com?");
    cluster.run("send app --to all --except all").fails(2, "no node");
    let sent = cluster.json("send app --to all --except n2 --except ring=canary");
    assert_eq!(column(&sent["targets"], "name"), json!(["n1"]));
    cluster.kill("tracker");
    cluster.start_tracker("");
    cluster.start_peer("n4", "");
    cluster.await_peers(4);
    wait_until("the new node has it", || cluster.holds("n4", "app", &bytes));
    assert_eq!(column(&cluster.json("verify app")["targets"], "name"), json!(["n1", "n4"]));
    assert_eq!(cluster.json("ls")[0]["to"], "all except n2 except ring=canary");
    cluster.run("rm app --to all --except n4").ok();
    assert_eq!(current(&cluster), json!([["n4"]]));
}

#[test]
fn each_node_goes_back_to_its_own_previous_version() {
    let mut cluster = Cluster::new(4);
    let [stable, canary, _] = ["stable", "canary", "bad"].map(|name| cluster.file(name, 1000));
    cluster.run("send stable --dest app --to all").ok();
    cluster.run("switch app previous --to all").fails(1, "it has had no other version");
    cluster.run("send canary --dest app --to n1").ok();
    cluster.stop("n4");
    for _ in 0..2 {
        cluster.run("send bad --dest app --to all").fails(3, "n4");
    }
    let switched = cluster.run("switch app previous --to all --json").fails(3, "will follow").json();
    assert_eq!(column(&switched["targets"], "version"), json!([2, 1, 1, 1]));

    // Neither a node that was down nor a new one gets what has been rolled back.
    ["n4", "n5"].iter().for_each(|name| cluster.start_peer(name, ""));
    wait_until("all have followed", || {
        current(&cluster) == json!([["n2", "n3", "n4", "n5"], ["n1"], [], []])
    });
    assert!(cluster.holds("n5", "app", &stable) && cluster.holds("n1", "app", &canary));
    cluster.run("get app newest").ok();
    assert_eq!(cluster.read("newest"), Some(canary));
    cluster.run("switch app previous --to n2").ok();
    assert_eq!(current(&cluster), json!([["n3", "n4", "n5"], ["n1"], [], ["n2"]]));
}

#[test]
fn a_rollback_keeps_to_the_nodes_that_the_dest_was_for() {
    let mut cluster = Cluster::new(1);
    cluster.start_peer("gpu1", "--label pool=gpu");
    cluster.await_peers(2);
    let [old, _] = ["old", "new"].map(|name| cluster.file(name, 1000));
    cluster.run("send old --dest app --to pool=gpu").ok();
    cluster.run("send new --dest app --to pool=gpu").ok();
    cluster.run("switch app previous --to all").ok();
    cluster.start_peer("n2", "");
    cluster.start_peer("gpu2", "--label pool=gpu");
    cluster.await_peers(4);
    wait_until("the new one in the pool has it", || cluster.holds("gpu2", "app", &old));
    assert_eq!(column(&cluster.json("verify app")["targets"], "name"), json!(["gpu1", "gpu2"]));
}

#[test]
fn a_rollback_leaves_a_later_change_in_force_for_new_nodes() {
    let mut cluster = Cluster::new(1);
    cluster.start_peer("gpu1", "--label pool=gpu");
    cluster.await_peers(2);
    let [one, _, three] = ["one", "two", "three"].map(|name| cluster.file(name, 1000));
    for line in ["one --to all", "two --to all", "three --to pool=gpu"] {
        cluster.run(&format!("send {line} --dest app")).ok();
    }
    cluster.run("switch app previous --to n1").ok();
    cluster.start_peer("n2", "");
    cluster.start_peer("gpu2", "--label pool=gpu");
    wait_until("both have caught up", || {
        cluster.holds("n2", "app", &one) && cluster.holds("gpu2", "app", &three)
    });
}

#[test]
fn a_switch_together_waits_for_the_last_node_or_changes_nothing() {
    let mut cluster = Cluster::new(3);
    let [old, new] = ["old", "new"].map(|name| cluster.file(name, 1 << 20));
    cluster.run("send old --dest app --to n[1-2]").ok();
    let kept = cluster.path("kept");
    fs::hard_link(cluster.path("n2/out/app"), &kept).unwrap();
    cluster.run("send new --dest app --to all").ok();
    cluster.run("limit n3 --max-download 1KB/s").ok();
    let start = |cluster: &Cluster| {
        let switch = cluster.spawn("switch app 1 --to all --together");
        wait_until("only n3 is still at it", || {
            let status = cluster.json("status");
            status["broadcasts"][0]["nodes"].as_array().is_some_and(|nodes| {
                nodes.len() == 3
                    && nodes.iter().all(|node| (node["state"] == "DONE") == (node["name"] != "n3"))
            })
        });
        assert_eq!(current(cluster), json!([[], ["n1", "n2", "n3"]]));
        switch
    };
    let switch = start(&cluster);
    cluster.stop("n3");
    switch.wait().fails(1, "nothing has changed; n3: the node is down");
    cluster.run("switch app 1 --to all --together").fails(1, "these are down: n3");
    cluster.start_peer("n3", "");
    cluster.await_peers(3);
    cluster.run("verify app").ok();
    assert!(cluster.holds("n1", "app", &new));

    // A kept copy that has been edited is mended before any node switches.
    fs::write(&kept, "edited").unwrap();
    let switch = start(&cluster);
    cluster.daemon("n2").await_log("it is withdrawn");
    cluster.run("limit n3 --max-download none").ok();
    switch.wait().ok();
    assert!(["n1", "n2", "n3"].iter().all(|node| cluster.holds(node, "app", &old)));
    let switches = Vec::from_iter(cluster.json("history app").as_array().unwrap()[2..].iter().cloned());
    assert_eq!(column(&switches.into(), "result"), json!(["failed", "done"]));
}

#[test]
fn get_takes_a_number_or_a_short_id() {
    let cluster = Cluster::new(2);
    let [old, new] = ["old", "new"].map(|name| cluster.file(name, 1000));
    let id = cluster.json("send old --dest app --to n1")["id"].as_str().unwrap()[..12].to_owned();
    cluster.run("send new --dest app --to all").ok();
    cluster.run_on("n2", "get app on-node --version 1").ok();
    assert_eq!(cluster.json("get app alone --version 1")["version"], 1);
    cluster.run_on("n2", &format!("get {id} by-id")).ok();
    assert!(["on-node", "alone", "by-id"].iter().all(|path| cluster.read(path).as_ref() == Some(&old)));
    cluster.run_on("n2", "get app none --version 3").fails(1, "app has no version 3");
    cluster.run(&format!("send new --dest {id} --to n1")).ok();
    cluster.run_on("n2", &format!("get {id} by-name")).ok();
    assert_eq!(cluster.read("by-name"), Some(new));
}
