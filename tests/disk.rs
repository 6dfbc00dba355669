use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use rustix::process::Signal;
use serde_json::json;

use crate::cluster::{Cluster, has_mounts, skip, snapshot, wait_until};

fn cached(cluster: &Cluster) -> Vec<String> {
    let versions = cluster.json("ls");
    let held = versions.as_array().unwrap().iter().filter(|version| version["kept"] == json!(["c"]));
    held.map(|version| version["dest"].as_str().unwrap().into()).collect()
}

#[test]
fn the_cache_evicts_the_least_recently_used_and_nothing_in_use() {
    let mut cluster = Cluster::new(1);
    cluster.start_peer("c", "--quota 250K");
    cluster.await_peers(2);
    for (name, size, flags) in [
        ("a", 100, ""),
        ("b", 100, ""),
        ("d", 100, ""),
        ("huge", 251, ""),
        ("slow", 200, "--max-rate 400KB/s"),
    ] {
        cluster.file(name, size << 10);
        cluster.run(&format!("send {name} --to n1 {flags}")).ok();
    }
    ["a", "b", "a", "d"].iter().for_each(|name| drop(cluster.run_on("c", &format!("get {name} got/")).ok()));
    wait_until("b is evicted", || cached(&cluster) == ["a", "d"]);
    cluster.run_on("c", "get huge got/").fails(1, "raise the peer's --quota");
    assert_eq!(cached(&cluster), ["a", "d"]);

    // A fetch that cannot end holds its room.
    cluster.daemon("n1").signal(Signal::STOP);
    let slow = cluster.spawn("get slow got/ --data-dir c/data");
    wait_until("it has begun", || cached(&cluster).is_empty());
    cluster.run_on("c", "get b got2/").fails(1, "204800 are in use");
    cluster.daemon("n1").signal(Signal::CONT);
    slow.wait().ok();
    assert_eq!(cluster.read("got/slow"), cluster.read("slow"));

    cluster.stop("c");
    cluster.start_peer("c", "--quota 100K");
    wait_until("the cache fits", || fs::read_dir(cluster.path("c/data/cache/.strew")).unwrap().count() == 1);
}

#[test]
fn room_is_checked_before_bytes_are_fetched_and_rm_works_on_a_full_disk() {
    if !has_mounts() {
        return;
    }
    let mut cluster = Cluster::new(0);
    fs::create_dir(cluster.path("n1")).unwrap();
    let mount = "mount -t tmpfs -o size=2m,nr_inodes=200 none n1";
    let line = format!("{mount} && exec \"$0\" {}", Cluster::peer_line("n1"));
    let inside = cluster.start_peer_through("n1", Command::new("unshare").args(["-rm", "sh", "-c", &line]));
    cluster.await_peers(1);
    cluster.file("large", 3 << 20);
    let report = cluster.run("send large --to all --json").fails(1, "the content needs 3145728").json();
    assert_eq!(report["origin_sent_bytes"], 0);
    (0..200).for_each(|number| drop(cluster.file(&format!("many/{number}"), 0)));
    cluster.run("send many --to all").fails(1, "inodes free");

    cluster.file("src/data", 1 << 20);
    cluster.run("send src --to all").ok();
    fs::write(inside.join("filler"), vec![1; 2 << 20]).unwrap_err();
    cluster.run("send src --to all").fails(1, "has 0 bytes free");
    cluster.run("rm src --to all").ok();
    assert!(!inside.join("out/src").exists());
    cluster.file("fits", 900 << 10);
    cluster.run("send fits --to all").ok();
}

#[test]
fn a_peer_without_privileges_serves_and_removes_what_its_modes_shut_it_out_of() {
    let mut cluster = Cluster::new(0);
    let powerless = ["--bounding-set=-all", "--inh-caps=-all"];
    if !rustix::process::geteuid().is_root()
        || !Command::new("setpriv").args(powerless).arg("true").status().is_ok_and(|end| end.success())
    {
        return skip("root and setpriv");
    }
    let line = format!("exec \"$0\" {}", Cluster::peer_line("n1"));
    cluster.start_peer_through("n1", Command::new("setpriv").args(powerless).args(["sh", "-c", &line]));
    cluster.await_peers(1);
    ["src/etc/shadow", "src/z"].iter().for_each(|name| drop(cluster.file(name, 40_000)));
    for (name, mode) in [("src/etc/shadow", 0), ("src/etc", 0o555)] {
        fs::set_permissions(cluster.path(name), fs::Permissions::from_mode(mode)).unwrap();
    }
    cluster.run("send src --to all").ok();
    cluster.run("get src copy").ok();
    cluster.run("verify src").ok();
    assert_eq!(snapshot(&cluster.path("copy")), snapshot(&cluster.path("src")));

    let added = cluster.file("n1/out/src/etc/cache/added", 10);
    fs::set_permissions(cluster.path("n1/out/src/etc/cache"), fs::Permissions::from_mode(0o555)).unwrap();
    fs::set_permissions(cluster.path("n1/out/src/z"), fs::Permissions::from_mode(0o400)).unwrap();
    cluster.run("verify src --repair").ok();
    assert!(cluster.holds("n1", "src/etc/cache/added", &added));
    cluster.run("verify src").ok();

    let version = cluster.path("n1/out/src").canonicalize().unwrap();
    cluster.file("n1/out/src/foreign/file", 1);
    std::os::unix::fs::chown(version.join("foreign"), Some(1), Some(1)).unwrap();
    cluster.run("rm src --to all").fails(1, "may not delete");
    assert_eq!(snapshot(&version).len(), 3);
}
