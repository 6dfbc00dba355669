//! Publishers' keys, and the history.

use serde_json::{Value, json};
use strew_protocol::{
    history::{Command, Event, Verdict},
    keys::Author,
};
use strew_tracker::{
    Action, Settings, Tracker,
    backup::{Backup, Contents},
};
use strew_transport::keys::Key;

use crate::{
    cluster::{Cluster, column, wait_until},
    deploy::with_workers,
    failover::{start_etcd, start_pair},
    urls::{object, serve},
};

pub fn issue_publisher(cluster: &Cluster, holder: &str, dests: &str) -> Value {
    cluster
        .json(&format!("key issue {holder}.pem --role publisher --holder {holder} {dests} --ca keys/ca.key"))
}

fn summary(history: &Value) -> Vec<String> {
    let line = |entry: &Value| {
        let fields = ["holder", "command", "dest", "version", "message", "result"];
        let text = |field: &str| entry[field].as_str().map_or_else(|| entry[field].to_string(), String::from);
        fields.map(text).join(" ")
    };
    history.as_array().unwrap().iter().map(line).collect()
}

#[test]
fn two_teams_work_side_by_side_and_the_history_names_each_after_a_failover() {
    let mut cluster = Cluster::empty();
    let Some((_etcd, flags)) = start_etcd(&cluster) else { return };
    start_pair(&mut cluster, "tracker", &flags);
    ["n1", "n2"].iter().for_each(|name| cluster.start_peer(name, ""));
    cluster.await_peers(2);
    let teams = [("red", "team"), ("blue", "teammate")];
    let keys = teams.map(|(holder, prefix)| {
        issue_publisher(&cluster, holder, &format!("--dest {prefix} --dest {holder}%é"))
    });
    assert_eq!(cluster.json("key show red.pem")["dests"], json!(["team", "red%é"]));
    let start_both = |cluster: &Cluster, line: &str| {
        teams.map(|(holder, prefix)| {
            cluster.spawn(&format!("{} --key {holder}.pem", line.replace("OWN", prefix)))
        })
    };
    let good = cluster.file("good", 1000);
    cluster.file("bad", 1000);
    for line in [
        "send good --dest OWN/app --to all -m first",
        "send bad --dest OWN/app --to all",
        "switch OWN/app previous --to all -m oops",
        "verify OWN/app",
    ] {
        for command in start_both(&cluster, line) {
            command.wait().ok();
        }
    }
    let [red_send, mut blue_send] = teams.map(|(holder, prefix)| {
        cluster.spawn_piped(&format!("send - --dest {prefix}/app --to all --key {holder}.pem"))
    });
    wait_until("both are under way", || cluster.json("status")["broadcasts"].as_array().unwrap().len() == 2);

    for line in [
        "send good --to all --dest",
        "send good --dry-run --to all --dest",
        "cancel",
        "verify",
        "rm --to all",
        "ls",
        "status",
        "history",
    ] {
        cluster.run(&format!("{line} teammate/app --key red.pem")).fails(1, "may not touch teammate/app");
    }
    for version in ["2", "previous"] {
        cluster
            .run(&format!("switch team/app {version} --to all --key blue.pem"))
            .fails(1, "may not touch team/app");
    }
    for line in [
        "limit all --max-upload 1Mbit",
        "forget all",
        "backup copy",
        "key revoke blue.pem",
        "values",
        "apps",
        "ls --mirror",
    ] {
        cluster.run(&format!("{line} --key red.pem")).fails(1, "role may not");
    }
    for line in ["submit KEY true", "get KEY team/app copy", "peer KEY --data-dir other"] {
        cluster.run(&line.replace("KEY", "--key red.pem")).fails(1, "publisher role cannot");
    }
    let refusal = cluster.daemon("t1").await_log("refused a request by red");
    assert!(
        refusal.contains(keys[0]["id"].as_str().unwrap()) && refusal.contains("teammate/app"),
        "{refusal}"
    );
    assert_eq!(column(&cluster.json("status --key red.pem")["broadcasts"], "dest"), json!(["team/app"]));

    cluster.run("cancel team/app --key red.pem").ok();
    red_send.wait_with_input_open().fails(1, "cancelled by red");
    blue_send.feed(b"on its way");
    cluster.kill("t1");
    cluster.await_peers(2);
    cluster.run("cancel teammate/app --key blue.pem").ok();
    blue_send.wait_with_input_open().fails(1, "cancelled by blue");

    let all = cluster.json("history");
    assert_eq!(all.as_array().unwrap().len(), 10);
    for ((holder, prefix), key) in teams.into_iter().zip(&keys) {
        let own = cluster.json(&format!("history --key {holder}.pem"));
        assert_eq!(own, cluster.json(&format!("history {prefix}")));
        let expected = [
            "send DEST 1 first done",
            "send DEST 2 null done",
            "switch DEST 1 oops done",
            "send DEST null null cancelled",
            "cancel DEST null null done",
        ];
        assert_eq!(
            summary(&own),
            expected.map(|line| format!("{holder} {}", line.replace("DEST", &format!("{prefix}/app"))))
        );
        assert_eq!((&own[0]["key"], &own[0]["to"]), (&key["id"], &json!("all")));
        assert!(own[0]["from"].as_str().unwrap().starts_with("127.0.0.1:"));
        assert_eq!(own[0]["source"], cluster.path("good").canonicalize().unwrap().to_str().unwrap());
        let versions = cluster.json(&format!("ls --key {holder}.pem"));
        assert_eq!(column(&versions, "holder"), json!([holder, holder]));
        assert_eq!(column(&versions, "message"), json!(["first", null]));
        assert!(cluster.holds("n2", &format!("{prefix}/app"), &good));
    }
}

#[test]
fn a_key_is_bound_only_as_its_role_allows() {
    let cluster = Cluster::empty();
    for (flags, cause) in [
        ("--role publisher", "at least one --dest"),
        ("--role admin --dest a", "only a key with the publisher role"),
        ("--role publisher --dest a --name n1", "only a key with the peer role"),
        ("--role publisher --dest a/*", "no pattern"),
        ("--role publisher --dest ../a", "could leave"),
        ("--role peer --holder=", "a holder is one line"),
    ] {
        cluster.run(&format!("key issue new.pem --ca keys/ca.key {flags}")).fails(2, cause);
    }
    assert!(!cluster.path("new.pem").exists());
}

#[test]
fn the_history_keeps_no_secret_and_the_largest_key_gets_in() {
    let mut cluster = Cluster::new(2);
    let dests = String::from_iter((0..64).map(|number| format!(" --dest {number:02}{}", "é".repeat(31))));
    let key = issue_publisher(&cluster, "many", &dests);
    let server = serve(|head, _| object(head, "", b"bytes"));
    let url = server.url.replace("://", "://user:hunter2@");
    cluster.stop("n2");
    let dest = key["dests"][63].as_str().unwrap();
    cluster
        .run(&format!("send {url}/file?signature=hunter2 --dest {dest} --to all --key many.pem"))
        .fails(3, "n2");
    cluster.run("key revoke many.pem").ok();
    cluster.run(&format!("rm {dest} --to n1 -m \u{1b}[31mred")).ok();
    let log = cluster.daemon("tracker").log();
    cluster.kill("tracker");
    cluster.start_tracker("");

    let history = cluster.json("history");
    assert_eq!(column(&history, "command"), json!(["send", "revoke", "rm"]));
    assert_eq!(history[0]["source"], format!("{}/file", server.url));
    assert_eq!(history[0]["remark"], "on 1 of 2 nodes; not on n2");
    assert_eq!(history[1]["subject"], key["id"]);
    let text = cluster.run("history").ok().stdout;
    assert!(text.contains("[31mred") && !text.contains('\u{1b}'));
    assert!(log.contains("by many (key ") && !log.contains("hunter2"), "{log}");
    cluster.run("history --key keys/peer.pem").fails(1, "role may not");
}

#[test]
fn a_full_history_answers_and_drops_its_oldest_entries() {
    let mut cluster = Cluster::empty();
    let mut tracker = Tracker::new(Settings { forget_after: 1.0, seed: 1 }, Vec::new(), 0.0);
    let mut records = std::collections::BTreeMap::new();
    for number in 1..=100_100 {
        let event = Event { dest: format!("d{}", number % 1000).parse().ok(), ..Event::new(Command::Send) };
        tracker.record(&Author::default(), event, (Verdict::Done, "x".repeat(70)), 0.0);
        while let Some(action) = tracker.poll_action() {
            match action {
                Action::Save(key, record) => records.insert(key, record),
                Action::Erase(key) => records.remove(&key),
                _ => None,
            };
        }
    }
    let entries =
        records.into_iter().map(|(key, record)| (key, strew_protocol::frame::encode(&record))).collect();
    let id = Key::read(&cluster.path("keys/admin.pem")).unwrap().cluster;
    std::fs::write(cluster.path("full"), Contents { cluster: id, unix_seconds: 0, entries }.encode())
        .unwrap();
    cluster.start_tracker("--restore full");

    assert_eq!(column(&cluster.json("history --last 2"), "number"), json!([100_100, 100_101]));
    assert_eq!(cluster.json("history d7").as_array().unwrap().len(), 100);
    assert_eq!(cluster.run("history").ok().stdout.matches("result").count(), 50);
    // Both of these take several frames.
    let all = cluster.run("history --json").ok().stdout;
    assert!(all.starts_with(r#"[{"number":65,"#) && all.matches(r#""number""#).count() == 100_037);
    assert!(cluster.json("backup again")["bytes"].as_u64() > Some(8 << 20));
}

/// The tracker records the id that a sender claims, so an edited backup stands for a publisher that lies.
#[test]
fn a_false_id_gets_no_program_run_and_no_wrong_bytes_fetched() {
    let mut cluster = with_workers(Cluster::empty(), 2);
    let [true_id, false_id] =
        ["echo evil", "echo good"].map(|text| *blake3::hash(text.as_bytes()).as_bytes());
    std::fs::write(cluster.path("evil"), "echo evil").unwrap();
    std::fs::write(cluster.path("good"), "echo good").unwrap();
    cluster.run("send evil --to w1").ok();
    cluster.run("backup saved").ok();
    let mut contents = Backup::read(&cluster.path("saved")).unwrap().contents;
    for (_, value) in &mut contents.entries {
        if let Some(at) = value.windows(32).position(|window| window == true_id) {
            value[at..at + 32].copy_from_slice(&false_id);
        }
    }
    std::fs::write(cluster.path("saved"), contents.encode()).unwrap();
    cluster.stop("tracker");
    cluster.start_leader("master", "tracker", &cluster.address.clone(), "--restore saved");
    cluster.run("workers --wait 2").ok();

    let id = blake3::Hash::from(false_id);
    cluster.run_on("w2", &format!("get {id} copy")).fails(1, "and the tracker names");
    assert_eq!(cluster.run("submit --files good --to w2 -- sh good").ok().stdout, "[0] good\n");
}
