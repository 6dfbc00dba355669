//! Deltas, planes and times, in a cluster with nodes that know none of them.

use std::fs;

use super::{BOTH_WAYS, has, make_tree};
use crate::{
    arrival::{backdate, times},
    cluster::{
        Build::{Current, Released},
        Cluster, has_released,
    },
    deltas::{shares, stepped, weights},
};

#[test]
fn both_versions_end_right_whoever_sends_and_relays() {
    if !has_released() {
        return;
    }
    let mut cluster = Cluster::new(2);
    cluster.using(Released, |cluster| cluster.start_peer("old", ""));
    cluster.await_peers(3);
    for (first, second) in BOTH_WAYS {
        let old = weights(&format!("{first:?}"), 1 << 20);
        fs::write(cluster.path("old.bin"), &old).unwrap();
        fs::write(cluster.path("new.bin"), [b"shifted!", &stepped("step", &old, 2)[..]].concat()).unwrap();
        cluster.using(first, |cluster| cluster.run("send old.bin --dest m --to all --compress on").ok());
        assert!(["n1", "n2", "old"].iter().all(|node| has(&cluster, node, "m", "old.bin")));
        let flags = if second == Current { "--base old.bin --strategy central" } else { "" };
        let sent =
            cluster.using(second, |cluster| cluster.json(&format!("send new.bin --dest m --to all {flags}")));
        assert!(["n1", "n2", "old"].iter().all(|node| has(&cluster, node, "m", "new.bin")));
        assert!(second == Released || shares(&sent)[0] < 0.03, "{sent}");
    }
    assert!(["n1", "n2", "old"].iter().all(|node| !cluster.daemon(node).log().contains("bad data")));
}

#[test]
fn times_arrive_although_pages_come_through_released_nodes() {
    if !has_released() {
        return;
    }
    let mut cluster = Cluster::new(0);
    for number in 1..=3 {
        cluster.using(Released, |cluster| cluster.start_peer(&format!("a{number}"), ""));
        cluster.start_peer(&format!("n{number}"), "");
    }
    cluster.await_peers(6);
    make_tree(&cluster, "tree");
    for number in 0..1500 {
        cluster.file(&format!("tree/many/{number}"), 100);
    }
    backdate(&cluster.path("tree"));
    for number in 1..=3 {
        cluster.run(&format!("send tree --to a1,a2,a3,n{number}")).ok();
        assert!(has(&cluster, &format!("a{number}"), "tree", "tree"));
        assert!(
            times(&cluster.path(format!("n{number}/out/tree"))) == times(&cluster.path("tree")),
            "n{number}"
        );
    }

    // The released version reads a manifest that has times, and fetches all files for a `get` that wants some.
    cluster.stop("n1");
    cluster.using(Released, |cluster| cluster.start_peer("n1", ""));
    cluster.await_peers(6);
    cluster.run("verify tree").ok();
    assert!(cluster.run_on("n1", "get tree some --include note").ok().stderr.contains("upgrade"));
    assert_eq!(fs::read_dir(cluster.path("some")).unwrap().count(), 1);
}
