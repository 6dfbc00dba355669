use std::{fs, os::unix::fs::PermissionsExt};

use rustix::process::Signal;
use serde_json::json;

use crate::cluster::{BLOCK, Cluster, column, snapshot, wait_until};

#[test]
fn switch_rolls_back_from_what_is_kept_and_promotes_a_canary() {
    let mut cluster = Cluster::new(3);
    let [one, two, three] = ["one", "two", "three"].map(|name| cluster.file(name, 9 * BLOCK));
    cluster.run("send one --dest app --to all").ok();
    cluster.run("send two --dest app --to n1").ok();
    let fetched = |report: serde_json::Value| column(&report["targets"], "fetched_bytes");
    let promoted = fetched(cluster.json("switch app 2 --to n1,n2"));
    assert!(promoted[0] == 0 && promoted[1].as_u64().unwrap() as usize / BLOCK == 9, "{promoted}");
    assert!(cluster.holds("n2", "app", &two) && cluster.holds("n3", "app", &one));

    cluster.stop("n2");
    for _ in 0..2 {
        assert_eq!(
            fetched(cluster.run("switch app 1 --to all --json").fails(3, "n2: the node is down").json()),
            json!([0, 0, 0])
        );
    }
    assert!(cluster.holds("n1", "app", &one));
    cluster.kill("tracker");
    cluster.start_tracker("");
    ["n2", "n4"].iter().for_each(|node| cluster.start_peer(node, ""));
    wait_until("the others follow", || {
        cluster.json("ls app")[0]["current"] == json!(["n1", "n2", "n3", "n4"])
    });
    assert!(cluster.holds("n2", "app", &one) && cluster.holds("n4", "app", &one));
    assert_eq!(cluster.json("get app here")["version"], 1);

    assert_eq!(cluster.json("send three --dest app --to all")["version"], 3);
    assert!(cluster.holds("n1", "app", &three));
    wait_until("the version that was current last is the one kept", || {
        cluster.json("ls app")[1]["kept"] == json!([])
    });
    cluster.run("switch app 2 --to all").fails(1, "no live node holds version 2");
    cluster.run("switch app 9 --to all").fails(1, "has no version 9");
    cluster.run("switch other 1 --to all").fails(1, "nothing has been sent to other");
    for line in ["switch app 1 --to all", "rm app --to all", "verify app --repair"] {
        cluster.run(&format!("{line} --key keys/peer.pem")).fails(1, "use admin.pem");
    }
}

#[test]
fn a_kept_version_that_was_edited_is_mended_before_it_returns() {
    let cluster = Cluster::new(2);
    ["v1/a", "v1/b", "v2/a"].iter().for_each(|name| drop(cluster.file(name, 500)));
    cluster.run("send v1 --dest app --to all").ok();
    fs::write(cluster.path("n1/out/app/a"), [0; 500]).unwrap();
    cluster.run("send v2 --dest app --to all").ok();
    assert_eq!(column(&cluster.json("switch app 1 --to all")["targets"], "fetched_bytes"), json!([500, 0]));
    assert_eq!(snapshot(&cluster.path("n1/out/app")), snapshot(&cluster.path("v1")));
}

#[test]
fn keep_is_remembered_for_the_dest() {
    let cluster = Cluster::new(1);
    for (size, flags, kept) in
        [(1, "--keep 3", 1), (2, "", 3), (4, "", 7), (8, "", 14), (16, "--keep 1", 16), (32, "", 32)]
    {
        cluster.file("data", size);
        cluster.run(&format!("send data --to all {flags}")).ok();
        wait_until("the old versions are gone", || cluster.stored("n1").iter().sum::<u64>() == kept);
    }
    cluster.run("send data --to all --keep 0").fails(2, "--keep");
}

#[test]
fn rm_reaches_a_node_that_was_down_and_frees_the_name() {
    let mut cluster = Cluster::new(3);
    let bytes = cluster.file("src/file", 100);
    (0..2).for_each(|_| drop(cluster.run("send src --dest a/b --to all").ok()));
    fs::remove_file(cluster.path("n3/out/a/b")).unwrap();
    let mine = cluster.file("n3/out/a/b", 5);
    cluster.stop("n2");
    cluster.run("rm a/b --to all").fails(3, "n2: the node is down");
    assert!(cluster.stored("n1").is_empty() && !cluster.path("n1/out/a").exists());
    assert!(cluster.stored("n3").is_empty() && cluster.holds("n3", "a/b", &mine));
    cluster.run("get a/b here").fails(1, "a/b has been removed");
    cluster.run("send src/file --dest a --to n1,n2").fails(3, "n2");
    cluster.start_peer("n2", "");
    wait_until("it has caught up", || cluster.holds("n2", "a", &bytes) && cluster.stored("n2") == [100]);
    cluster.run("rm never --to all").fails(1, "nothing has been sent to never");
}

#[test]
fn verify_names_each_kind_of_damage_and_repair_mends_it() {
    let cluster = Cluster::new(6);
    let (bytes, _) = (cluster.file("src/large", 8 * BLOCK), cluster.file("src/small", 10));
    cluster.run("send src --to all").ok();
    cluster.run("send src/large --to all").ok();
    fs::write(cluster.path("n1/out/src/large"), [&bytes[..7 * BLOCK], &[0; BLOCK]].concat()).unwrap();
    fs::remove_file(cluster.path("n2/out/src/small")).unwrap();
    fs::set_permissions(cluster.path("n3/out/src/small"), fs::Permissions::from_mode(0o777)).unwrap();
    fs::write(cluster.path("n4/out/src/large"), [&bytes[..], b"more"].concat()).unwrap();
    fs::remove_file(cluster.path("n5/out/src")).unwrap();
    let problems = json!([
        "\"large\" has other bytes",
        "\"small\" is missing",
        "\"small\" has other permissions",
        "\"large\" has another size",
        "the dest has been removed or replaced",
        null
    ]);
    for _ in 0..2 {
        assert_eq!(
            column(&cluster.run("verify src --json").fails(3, "--repair").json()["targets"], "error"),
            problems
        );
    }
    let repaired = cluster.json("verify src --repair")["targets"].clone();
    assert_eq!((column(&repaired, "problem"), &repaired[3]["fetched_bytes"]), (problems, &json!(0)));
    assert!((1..=6).all(|node| snapshot(&cluster.path(format!("n{node}/out/src"))) == snapshot(&cluster.path("src"))));
    cluster.run("verify src").ok();

    // An editor writes in place, or puts a new file there.
    fs::write(cluster.path("n1/out/large"), "edit").unwrap();
    fs::rename(cluster.path("src/small"), cluster.path("n2/out/large")).unwrap();
    cluster.run("verify large --to n1,n2").fails(1, "has another size");
    cluster.run("verify large --repair").ok();
    assert!(cluster.holds("n1", "large", &bytes) && cluster.holds("n2", "large", &bytes));
}

#[test]
fn together_no_node_switches_until_all_can() {
    let mut cluster = Cluster::new(3);
    let (old, new) = (cluster.file("old", 100), cluster.file("new", 3 * BLOCK));
    cluster.run("send old --dest app --to all").ok();
    cluster.daemon("n3").signal(Signal::STOP);
    let send = cluster.spawn("send new --dest app --to all --together");
    let has_record = |node| {
        fs::read_dir(cluster.path(node).join("out/.strew"))
            .unwrap()
            .flatten()
            .filter(|entry| entry.path().extension().is_some_and(|end| end == "record"))
            .count()
            == 2
    };
    wait_until("the others hold it", || has_record("n1") && has_record("n2"));
    assert!(cluster.holds("n1", "app", &old) && cluster.json("ls app").as_array().unwrap().len() == 1);
    cluster.daemon("n3").signal(Signal::CONT);
    send.wait().ok();
    assert!(["n1", "n2", "n3"].iter().all(|node| cluster.holds(node, "app", &new)));

    fs::remove_file(cluster.path("n3/out/app")).unwrap();
    cluster.file("n3/out/app", 1);
    cluster.run("send old --dest app --to all --together").fails(1, "nothing has changed; n3");
    cluster.stop("n3");
    cluster.run("send old --dest app --to all --together").fails(1, "these are down: n3");
    assert!(cluster.holds("n1", "app", &new));
}

#[test]
fn damaged_copies_mend_each_other_and_keep_what_programs_added() {
    let cluster = Cluster::new(2);
    ["src/d/a", "src/b"].iter().for_each(|name| drop(cluster.file(name, 3 * BLOCK)));
    cluster.run("send src --to all").ok();
    fs::write(cluster.path("n1/out/src/d/a"), "edit").unwrap();
    fs::write(cluster.path("n2/out/src/b"), "edit").unwrap();
    let added = cluster.file("n1/out/src/d/new/output", 10);
    cluster.run("verify src --repair").ok();
    assert_eq!(snapshot(&cluster.path("n2/out/src")), snapshot(&cluster.path("src")));
    assert!(cluster.holds("n1", "src/d/new/output", &added));
    cluster.run("verify src").ok();
}

#[test]
fn damage_never_takes_a_node_back_behind_a_version_that_was_sent_once() {
    let mut cluster = Cluster::new(2);
    let (_, new) = (cluster.file("old", 100), cluster.file("new", 100));
    cluster.run("send old --dest app --to all").ok();
    cluster.run("send new --dest app --to all --once").ok();
    fs::write(cluster.path("n1/out/app"), "edit").unwrap();
    // Without a holder, the copy is still damaged when its node restarts.
    cluster.stop("n2");
    let _get = cluster.spawn("get app copy --data-dir n1/data");
    cluster.daemon("n1").await_log("in a copy of app");
    assert_eq!(cluster.run("verify app --json").fails(1, "n1").json()["targets"][0]["version"], 2);
    cluster.stop("n1");
    cluster.start_peer("n1", "");
    cluster.daemon("n1").await_log("joined the tracker");
    cluster.start_peer("n2", "");
    wait_until("it is mended", || cluster.holds("n1", "app", &new));
    assert!(!cluster.daemon("n1").log().contains("version 1"));
}

#[test]
fn of_orders_that_overlap_on_a_node_the_last_wins() {
    let cluster = Cluster::new(2);
    let (one, _) = (cluster.file("one", 9 * BLOCK), cluster.file("two", 100));
    ["one", "two"]
        .iter()
        .for_each(|name| drop(cluster.run(&format!("send {name} --dest app --to all")).ok()));
    let race = |lines: &[&str]| {
        cluster.daemon("n1").signal(Signal::STOP);
        let start = |line: &&str| {
            let command = cluster.spawn(&format!("{line} --to n1 --log debug"));
            command.await_log("waiting for");
            command
        };
        let commands: Vec<_> = lines.iter().map(start).collect();
        cluster.daemon("n1").signal(Signal::CONT);
        commands.into_iter().map(|command| command.wait().code.unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(race(&["switch app 1", "rm app", "switch app 1"]), [1, 0, 0]);
    assert!(cluster.holds("n1", "app", &one));
    fs::write(cluster.path("n1/out/app"), "edit").unwrap();
    assert_eq!(race(&["verify app --repair", "rm app"]), [1, 0]);
    assert!(cluster.read("n1/out/app").is_none());
}
