use std::{
    fs,
    net::UdpSocket,
    os::unix::fs::{FileExt, symlink},
};

use rustix::process::Signal;
use serde_json::json;

use crate::cluster::{Cluster, column, wait_until};

#[test]
fn bad_sources_dests_and_flags() {
    let cluster = Cluster::new(1);
    cluster.file("data", 10);
    cluster.run("send data --dest a/b --to all").ok();
    symlink("loop", cluster.path("loop")).unwrap();
    let cases = [
        ("missing", 1, "cannot read missing: No such file"),
        ("loop", 1, "cannot read loop"),
        ("-", 2, "give --dest"),
        ("data --dest /etc/data", 2, "is absolute"),
        ("data --dest a/../../data", 2, "holds `..`"),
        ("data --dest .strew/data", 2, "where strew keeps its versions"),
        ("data --dest a", 1, "nests with dest a/b"),
        ("data --dest a/b/c", 1, "nests with dest a/b"),
        ("data --expect-size 11", 1, "has 10 bytes"),
        ("data --block-size 100K", 2, "power of two"),
        ("data --max-degree 0", 2, "at least 1"),
        ("data --strategy flood", 2, "unknown strategy"),
    ];
    for (flags, code, cause) in cases {
        cluster.run(&format!("send {flags} --to all")).fails(code, cause);
    }
    assert!(
        cluster.run("send missing --to all --json").json()["error"].as_str().unwrap().contains("missing")
    );
    assert_eq!(column(&cluster.json("ls"), "dest"), json!(["a/b"]));
}

#[test]
fn files_and_ranges_past_a_limit_are_refused_in_little_memory() {
    let mut cluster = Cluster::empty();
    cluster.address = "127.0.0.1:1".into();
    cluster.wrapper = vec!["prlimit".into(), "--data=400000000".into()];
    cluster.file("data", 10);
    fs::write(cluster.path("repeats"), "n[1-4000]\n".repeat(100_000)).unwrap();
    let hosts = "1-999,".repeat(100_000);
    let scenario = format!("peers = 999\nsize = '1MB'\nrate = '1Gbit'\n[[group]]\nhosts = '{hosts}1'");
    fs::write(cluster.path("scenario"), scenario).unwrap();
    let long = format!("{}[1-199999]", "x".repeat(20_000));
    let ssh = "send data --dest /x --ssh-command false --ssh";
    let cases = [
        (format!("send data --to {long}"), 2, "is too long"),
        ("send data --to @/dev/zero".into(), 2, "limit of 64 MiB"),
        ("send data --to @repeats".into(), 2, "line 251"),
        (format!("{ssh} @/dev/zero"), 2, "limit of 16 MiB"),
        (format!("{ssh} @repeats"), 2, "counting repeats"),
        (format!("{ssh} n[1-4097]"), 2, "more than 4096"),
        ("ls --env-file /dev/zero".into(), 2, "limit of 1 MiB"),
        ("sim --scenario /dev/zero".into(), 2, "limit of 1 MiB"),
        ("sim --scenario scenario".into(), 2, "more than 2000000 hosts"),
        ("ls --key /dev/zero".into(), 1, "limit of 1 MiB"),
        ("key issue new.pem --role peer --ca /dev/zero".into(), 1, "limit of 1 MiB"),
    ];
    for (line, code, cause) in cases {
        cluster.run(&line).fails(code, cause);
    }
}

#[test]
fn a_pipe_that_ends_early_replaces_nothing() {
    let cluster = Cluster::new(1);
    let bytes = cluster.file("data", 10);
    cluster.run("send data --to all").ok();
    cluster.run("send - --dest data --to all").fails(1, "the input is empty");
    for (size, cause) in [(1000, "has 1000 bytes"), (20_000, "has more than")] {
        let mut send = cluster.spawn_piped("send - --dest data --to all --expect-size 2K");
        send.feed(&vec![7; size]);
        send.wait().fails(1, cause);
    }
    assert!(cluster.holds("n1", "data", &bytes));
    cluster.run("send - --dest data --to all --force").ok();
    assert!(cluster.holds("n1", "data", b""));
}

#[test]
fn a_file_that_changes_while_it_is_sent_is_not_delivered() {
    let cluster = Cluster::new(1);
    let file = fs::File::create(cluster.path("data")).unwrap();
    file.set_len(80 << 20).unwrap();
    // The sender cannot read past its spool while the only target is frozen.
    cluster.daemon("n1").signal(Signal::STOP);
    let send = cluster.spawn("send data --to all");
    wait_until("the send has begun", || cluster.json("status")["broadcasts"] != json!([]));
    file.write_all_at(b"change", 0).unwrap();
    cluster.daemon("n1").signal(Signal::CONT);
    send.wait().fails(1, "data changed while it was being sent");
    assert!(cluster.read("n1/out/data").is_none());
    assert_eq!(cluster.json("ls"), json!([]));
}

#[test]
fn what_strew_did_not_deliver_stays() {
    let cluster = Cluster::new(4);
    let bytes = cluster.file("data", 10);
    for folder in ["n1/out/dir", "n2/out/dir/data", "outside"] {
        fs::create_dir_all(cluster.path(folder)).unwrap();
    }
    fs::write(cluster.path("n1/out/dir/data"), "mine").unwrap();
    symlink(cluster.path("outside"), cluster.path("n3/out/dir")).unwrap();

    let ended = cluster.run("send data --dest dir/data --to all --json").fails(3, "strew did not deliver it");
    assert_eq!(column(&ended.json()["targets"], "ok"), json!([false, false, false, true]));
    assert!(cluster.holds("n1", "dir/data", b"mine"));
    assert!(cluster.run("status").ok().stdout.contains("n3: missing, cannot deliver"));

    let ended = cluster.run("send data --dest dir/data --to all --json --force").fails(3, "symlink");
    assert_eq!(column(&ended.json()["targets"], "ok"), json!([true, false, false, true]));
    assert!(cluster.holds("n1", "dir/data", &bytes) && cluster.path("n2/out/dir/data").is_dir());
    assert_eq!(fs::read_dir(cluster.path("outside")).unwrap().count(), 0);
}

#[test]
fn a_silent_tracker_and_a_busy_port_are_named() {
    let cluster = Cluster::empty();
    let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap();
    cluster.file("data", 10);
    let commands = ["send data --to all", "peers", "get data copy"]
        .map(|line| cluster.spawn(&format!("{line} --tracker {address}")));
    for command in commands {
        command.wait().fails(1, &format!("no tracker answers at {address}"));
    }
    let port = address.port();
    for daemon in ["tracker --key keys/tracker.pem", &format!("peer --tracker {address}")] {
        cluster
            .run(&format!("{daemon} --data-dir d --host 127.0.0.1 -p {port}"))
            .fails(1, &format!("UDP port {port}"));
    }
}

#[test]
fn wrong_and_foreign_keys() {
    let cluster = Cluster::new(1);
    cluster.file("data", 10);
    cluster.run("init other").ok();
    cluster.run("send data --to all --key keys/peer.pem").fails(1, "use admin.pem");
    cluster.run("tracker --key keys/admin.pem --data-dir d").fails(1, "use tracker.pem");
    cluster.run("peer --key keys/tracker.pem --data-dir d").fails(1, "use peer.pem");
    cluster.run("peers --key keys/ca.key").fails(1, "is not a strew key");
    cluster.run("peers --key nothing.pem").fails(1, "cannot read the key file nothing.pem");
    cluster.run("send data --to all --key other/admin.pem").fails(1, "do not trust each other");
    cluster
        .run("peer --key other/peer.pem --data-dir d --host 127.0.0.1 -p 0")
        .fails(1, "do not trust each other");

    // A stranger can have our CA's certificate, and so trust our tracker. It must not trust back.
    let [ours, theirs] =
        ["keys", "other"].map(|folder| fs::read_to_string(cluster.path(folder).join("admin.pem")).unwrap());
    let authority = |key: &str| key.rfind("-----BEGIN CERTIFICATE").unwrap();
    fs::write(cluster.path("mixed.pem"), [&theirs[..authority(&theirs)], &ours[authority(&ours)..]].concat())
        .unwrap();
    cluster.run("send data --to all --key mixed.pem").fails(1, "do not trust each other");
    assert!(cluster.read("n1/out/data").is_none());

    let peer = cluster.daemon("n1").await_log("listening on ");
    cluster.run(&format!("peers --tracker {peer}")).fails(1, "is not a tracker");
}

#[test]
fn no_live_peers() {
    let cluster = Cluster::new(0);
    cluster.file("data", 10);
    cluster.run("send data --to all").fails(1, "no live peers");
    cluster.run("peers --wait 1 --timeout 2s").fails(1, "timed out");
}

#[test]
fn a_folder_or_a_name_has_one_owner() {
    let cluster = Cluster::new(1);
    let peer = "peer --host 127.0.0.1 -p 0";
    cluster
        .run("tracker --key keys/tracker.pem --data-dir tracker -p 0")
        .fails(1, "another strew tracker is using");
    cluster.run(&Cluster::peer_line("n1")).fails(1, "its own --data-dir");
    cluster.run(&format!("{peer} --data-dir d --dest-root n1/out")).fails(1, "its own --dest-root");
    cluster.run(&format!("{peer} --data-dir d --name n1")).fails(1, "the name n1 belongs to another node");

    fs::write(cluster.path("d/peer.format"), "2\n").unwrap();
    cluster.run(&format!("{peer} --data-dir d")).fails(1, "upgrade strew");
    cluster.file("data", 10);
    cluster.run("send data --to n1").ok();
}
