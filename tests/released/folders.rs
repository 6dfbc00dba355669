//! Each version opens the folders and the etcd records that the other has written.

use rustix::process::Signal;
use serde_json::json;
use strew::{Broadcast, Client, Config};
use tokio::runtime::Runtime;

use super::{BOTH_WAYS, has, make_tree};
use crate::{
    cluster::{
        Build::{Current, Released},
        Cluster, column, has_released, wait_until,
    },
    deploy::{script, with_workers, worker_line},
    failover::start_etcd,
};

async fn connect(cluster: &Cluster, node: &str) -> Client {
    Client::connect(Config::default().data_dir(cluster.path(node).join("data"))).await.unwrap()
}

#[test]
fn the_folders_of_a_tracker_and_a_peer_open() {
    if !has_released() {
        return;
    }
    const PART: usize = 8 << 20;
    let runtime = Runtime::new().unwrap();
    for (writer, reader) in BOTH_WAYS {
        let mut cluster = Cluster::of(writer, 1);
        cluster.file("file", 300_000);
        cluster.run("send file --to all").ok();
        for tree in ["v1", "v2", "v3"] {
            make_tree(&cluster, tree);
            cluster.run(&format!("send {tree} --dest app --to all --keep 3")).ok();
        }
        cluster.run("switch app 2 --to all").ok();
        let handle: Broadcast<u32> =
            runtime.block_on(async { connect(&cluster, "n1").await.broadcast(&7).await.unwrap() });
        let versions = cluster.json("ls app");
        cluster.file("part", PART);
        let used = cluster.used("n1");
        let send = cluster.spawn("send part --to all --max-rate 2MB/s");
        cluster.await_used("n1", used + PART / 4);
        send.signal(Signal::INT);
        send.wait().fails(1, "interrupted");
        // An `rm` stays on record only while some node has yet to carry it out.
        cluster.start_peer("n3", "");
        cluster.await_peers(2);
        cluster.run("send file --dest removed --to all").ok();
        cluster.stop("n3");
        cluster.run("rm removed --to all").fails(3, "n3: the node is down");
        cluster.kill("n1");
        cluster.kill("tracker");

        cluster.build = reader;
        cluster.start_tracker("");
        cluster.start_peer("n1", "");
        cluster.await_peers(1);
        wait_until("the same versions are listed", || {
            let listed = cluster.json("ls app");
            ["version", "id", "current", "kept"]
                .iter()
                .all(|key| column(&listed, key) == column(&versions, key))
        });
        assert!(has(&cluster, "n1", "app", "v2") && has(&cluster, "n1", "file", "file"));
        cluster.run("verify app --to n1").ok();
        cluster.run("get removed here").fails(1, "has been removed");
        cluster.start_peer("n3", "");
        wait_until("the node that was down has removed it", || cluster.read("n3/out/removed").is_none());
        let resumed = cluster.json("send part --to all");
        assert!(resumed["targets"][0]["fetched_bytes"].as_u64().unwrap() < PART as u64 * 9 / 10, "{resumed}");
        assert!(has(&cluster, "n1", "part", "part"));
        assert_eq!(cluster.json("switch app 1 --to all")["targets"][0]["fetched_bytes"], 0);

        cluster.start_peer("n2", "");
        wait_until("a new node has caught up", || {
            has(&cluster, "n2", "app", "v1") && has(&cluster, "n2", "file", "file")
        });
        runtime
            .block_on(async { assert_eq!(*handle.value(&connect(&cluster, "n2").await).await.unwrap(), 7) });
        make_tree(&cluster, "v4");
        assert_eq!(cluster.json("send v4 --dest app --to all")["version"], 4);
    }
}

#[test]
fn the_folders_of_a_master_and_a_worker_open() {
    if !has_released() {
        return;
    }
    for (writer, reader) in BOTH_WAYS {
        let mut cluster = with_workers(Cluster::empty_of(writer), 1);
        cluster.run(&script(&cluster, "echo attempt $STREW_APP_ATTEMPT", "")).ok();
        cluster.run("submit --retries 0 -- false").fails(1, "exited with code 1");
        cluster.run("drain w1").ok();
        cluster.run("submit --detach -- echo queued").ok();
        cluster.kill("w1");
        cluster.kill("tracker");

        cluster.build = reader;
        cluster.start_leader("master", "tracker", &cluster.address.clone(), "");
        cluster.start_node("w1", &worker_line("w1"));
        wait_until("the worker is back", || cluster.json("workers")[0]["state"] == "DECOMMISSIONED");
        assert_eq!(column(&cluster.json("apps"), "state"), json!(["FINISHED", "FAILED", "WAITING"]));
        assert_eq!(cluster.run("logs 1").ok().stdout, "[0] attempt 1\n");
        cluster.run("drain w1 --undo").ok();
        assert_eq!(cluster.run("logs 3 --follow").ok().stdout, "[0] queued\n");
        let again = cluster.run(&script(&cluster, "echo attempt $STREW_APP_ATTEMPT", "")).ok();
        assert!(again.stderr.contains("-0004") && !again.stderr.contains("Sent "), "{again:?}");
    }
}

#[test]
fn trackers_of_both_versions_take_turns_on_one_etcd() {
    if !has_released() {
        return;
    }
    let mut cluster = Cluster::empty_of(Released);
    let Some((_etcd, flags)) = start_etcd(&cluster) else { return };
    let old = cluster.start_leader("tracker", "old", "", &flags);
    cluster.daemon("old").await_log("leading, in epoch");
    let new = cluster.using(Current, |cluster| cluster.start_leader("tracker", "new", "", &flags));
    cluster.daemon("new").await_log("standing by");
    cluster.address = format!("{old},{new}");
    cluster.start_peer("n1", "");
    cluster.using(Current, |cluster| cluster.start_peer("n2", ""));
    let send = |cluster: &Cluster, version: usize| {
        cluster.await_peers(2);
        let source = format!("v{version}");
        make_tree(cluster, &source);
        assert_eq!(cluster.json(&format!("send {source} --dest app --to all"))["version"], version);
        assert!(has(cluster, "n1", "app", &source) && has(cluster, "n2", "app", &source));
    };
    send(&cluster, 1);

    cluster.kill("old");
    cluster.daemon("new").await_log("leading, in epoch");
    cluster.using(Current, |cluster| send(cluster, 2));

    // With an empty folder, all that it knows comes from etcd.
    cluster.start_leader("tracker", "blank", &old, &flags);
    cluster.daemon("blank").await_log("standing by");
    cluster.kill("new");
    cluster.daemon("blank").await_log("leading, in epoch");
    send(&cluster, 3);
    assert_eq!(column(&cluster.json("ls app"), "version"), json!([1, 2, 3]));
}
