//! Daemons of both versions in one cluster.

use serde_json::json;

use super::{BOTH_WAYS, has, make_tree};
use crate::{
    cluster::{
        Build::{Current, Released},
        Cluster, column, has_released, noise, wait_until,
    },
    deploy::{script, with_workers, worker_line},
};

const NODES: [&str; 3] = ["n1", "n2", "n3"];

/// Each version sends a slow file and a pipe. The pipes stay open, so that every step falls within a send.
fn upgrade_during_sends(order: [&str; 4]) {
    const PIECE: usize = 1 << 20;
    let mut cluster = Cluster::of(Released, NODES.len());
    let mut files = Vec::new();
    let mut pipes = Vec::new();
    for build in [Released, Current] {
        cluster.build = build;
        cluster.file(&format!("file-{build:?}"), 4 * PIECE + PIECE / 4);
        files.push(cluster.spawn(&format!("send file-{build:?} --to all --max-rate 500KB/s")));
        pipes.push((
            format!("pipe-{build:?}"),
            cluster.spawn_piped(&format!("send - --dest pipe-{build:?} --to all")),
        ));
    }
    let mut fed = 0;
    let mut feed = |cluster: &Cluster| {
        for (dest, send) in &mut pipes {
            send.feed(&noise(dest, fed + PIECE)[fed..]);
        }
        fed += PIECE;
        // A sender holds back the last blocks until more follow.
        let least = (fed - PIECE / 2) as u64;
        for node in NODES {
            wait_until("both pipes flow", || {
                let parts = cluster.stored(node);
                parts.iter().filter(|&&size| (least..=fed as u64).contains(&size)).count() >= 2
            });
        }
    };
    feed(&cluster);
    for daemon in order {
        cluster.stop(daemon);
        if daemon == "tracker" {
            cluster.start_tracker("");
        } else {
            cluster.start_peer(daemon, "");
        }
        cluster.await_peers(NODES.len());
        feed(&cluster);
    }
    for (dest, send) in pipes {
        send.wait().ok();
        assert!(NODES.iter().all(|node| cluster.holds(node, &dest, &noise(&dest, fed))), "{dest}");
    }
    for (send, file) in files.into_iter().zip(["file-Released", "file-Current"]) {
        send.wait().ok();
        assert!(NODES.iter().all(|node| has(&cluster, node, file, file)), "{file}");
    }
}

#[test]
fn the_tracker_is_upgraded_first_during_sends() {
    if has_released() {
        upgrade_during_sends(["tracker", "n1", "n2", "n3"]);
    }
}

#[test]
fn the_peers_are_upgraded_first_during_sends() {
    if has_released() {
        upgrade_during_sends(["n1", "n2", "n3", "tracker"]);
    }
}

#[test]
fn the_only_holder_feeds_a_peer_of_the_other_version() {
    if !has_released() {
        return;
    }
    for tracker in [Released, Current] {
        let mut cluster = Cluster::of(tracker, 0);
        for build in [Released, Current] {
            cluster.using(build, |cluster| cluster.start_peer(&format!("{build:?}"), ""));
        }
        cluster.await_peers(2);
        for (holder, leecher) in BOTH_WAYS {
            let dest = format!("from-{holder:?}");
            for version in [1, 2] {
                // The large file is new for each dest, and the second version reuses it.
                let tree = format!("{dest}{version}");
                make_tree(&cluster, &tree);
                std::fs::write(cluster.path(&tree).join("large"), noise(&dest, 1 << 20)).unwrap();
                cluster
                    .using(holder, |cluster| {
                        cluster.run(&format!("send {tree} --dest {dest} --to {holder:?}"))
                    })
                    .ok();
                let report = cluster.json(&format!("switch {dest} {version} --to {leecher:?}"));
                let fetched = report["targets"][0]["fetched_bytes"].as_u64().unwrap();
                assert_eq!(fetched >= 1 << 20, version == 1, "{report}");
                assert!(has(&cluster, &format!("{leecher:?}"), &dest, &tree));
            }
        }
    }
}

#[test]
fn blocks_are_passed_on_between_versions_under_every_strategy() {
    if !has_released() {
        return;
    }
    let mut cluster = Cluster::empty();
    // With several threads, links may get more lanes.
    cluster.threads = 2;
    cluster.start_tracker("");
    let nodes = [("n1", Released), ("n2", Current), ("n3", Released), ("n4", Current)];
    for (node, build) in nodes {
        cluster.using(build, |cluster| cluster.start_peer(node, ""));
    }
    cluster.await_peers(nodes.len());
    for sender in [Released, Current] {
        cluster.build = sender;
        for strategy in ["swarm", "chain", "tree", "stripes", "central"] {
            let file = format!("{sender:?}-{strategy}");
            cluster.file(&file, 2 << 20);
            cluster.run(&format!("send {file} --to all --strategy {strategy}")).ok();
            assert!(nodes.iter().all(|(node, _)| has(&cluster, node, &file, &file)), "{file}");
        }
    }
}

#[test]
fn a_master_and_its_workers_are_upgraded_while_an_application_runs() {
    if !has_released() {
        return;
    }
    for order in [["tracker", "w1"], ["w1", "tracker"]] {
        let mut cluster = with_workers(Cluster::empty_of(Released), 1);
        let text = "echo attempt $STREW_APP_ATTEMPT; until [ -e $TOP/go ]; do sleep 0.05; done; echo done";
        let submit = cluster.spawn(&script(&cluster, text, ""));
        wait_until("it runs", || submit.output() == "[0] attempt 1\n");
        cluster.build = Current;
        for daemon in order {
            cluster.stop(daemon);
            if daemon == "tracker" {
                cluster.start_leader("master", "tracker", &cluster.address.clone(), "");
            } else {
                cluster.start_node("w1", &worker_line("w1"));
                wait_until("it runs again", || submit.output().ends_with("attempt 2\n"));
            }
            cluster.run("workers --wait 1").ok();
        }
        cluster.file("go", 0);
        assert_eq!(submit.wait().ok().stdout, "[0] attempt 1\n[0] attempt 2\n[0] done\n");
        assert_eq!(column(&cluster.json("apps"), "state"), json!(["FINISHED"]));
    }
}
