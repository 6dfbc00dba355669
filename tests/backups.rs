//! `backup` and `--restore`.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use serde_json::{Value, json};
use strew_tracker::backup::{Backup, Contents};

use crate::{
    cluster::{Cluster, column, wait_until},
    deploy::{script, with_workers},
    failover::{start_etcd, start_etcd_with},
};

fn send(cluster: &Cluster, seed: &str, flags: &str) -> u64 {
    cluster.file(seed, 1000);
    cluster.json(&format!("send {seed} {flags}"))["version"].as_u64().unwrap()
}

fn replace_tracker(cluster: &mut Cluster, command: &str, flags: &str) {
    cluster.kill("tracker");
    fs::remove_dir_all(cluster.path("tracker")).unwrap();
    cluster.start_leader(command, "tracker", &cluster.address.clone(), flags);
}

fn dests(cluster: &Cluster) -> Value {
    let mut dests = column(&cluster.json("ls"), "dest").as_array().unwrap().clone();
    dests.dedup();
    dests.into()
}

#[test]
fn a_backup_under_a_stream_of_sends_moves_to_etcd_and_back() {
    let mut cluster = Cluster::new(2);
    let Some((_etcd, etcd)) = start_etcd(&cluster) else { return };
    let mut last = 0;
    for (name, flags) in [("from-disk", &etcd[..]), ("from-etcd", "")] {
        let is_taken = AtomicBool::new(false);
        last = thread::scope(|scope| {
            let sends = scope.spawn(|| {
                let mut step = 0;
                let mut send_next = || {
                    step += 1;
                    send(&cluster, &format!("{name}-{step}"), "--dest app --to all")
                };
                while !is_taken.load(Ordering::Relaxed) {
                    send_next();
                }
                send_next()
            });
            wait_until("sends are flowing", || {
                cluster
                    .json("ls")
                    .as_array()
                    .unwrap()
                    .iter()
                    .any(|version| version["version"].as_u64() > Some(last + 1))
            });
            let taken = cluster.run(&format!("backup {name}"));
            is_taken.store(true, Ordering::Relaxed);
            taken.ok();
            sends.join().unwrap()
        });
        let before = cluster.read("n1/out/app");
        replace_tracker(&mut cluster, "tracker", &format!("{flags} --restore {name}"));
        cluster.await_peers(2);
        assert_eq!(cluster.json("ls")[0]["version"], 1);
        assert_eq!(cluster.read("n1/out/app"), before);
        let next = send(&cluster, &format!("after-{name}"), "--dest app --to all");
        assert!(next > last && cluster.read("n2/out/app") == cluster.read(&format!("after-{name}")));
        last = next;
    }
    assert!(!cluster.daemon("n1").log().contains("deposed"));
    assert_eq!(cluster.run("history --last 1000").ok().stdout.matches("restore the backup of").count(), 2);
}

#[test]
fn a_restore_undoes_nothing_and_shows_what_is_newer() {
    let mut cluster = Cluster::new(3);
    for dest in ["app", "removed", "switched"] {
        send(&cluster, "one", &format!("--dest {dest} --to all"));
    }
    send(&cluster, "two", "--dest switched --to all");
    cluster.run("backup saved").ok();
    assert_eq!(fs::metadata(cluster.path("saved")).unwrap().permissions().mode() & 0o777, 0o600);
    send(&cluster, "two", "--dest app --to all");
    let on_n3 =
        [send(&cluster, "three", "--dest app --to n3"), send(&cluster, "three", "--dest unseen --to n3")];
    send(&cluster, "one", "--dest newer --to all");
    cluster.run("rm removed --to n2").ok();
    cluster.run("switch switched 1 --to all").ok();
    cluster.run("key issue lost.pem --role admin --ca keys/ca.key").ok();
    cluster.run("key revoke lost.pem").ok();
    cluster.stop("n3");
    cluster.stop("tracker");
    cluster.start_tracker("--restore saved");
    cluster.await_peers(2);

    wait_until("the nodes have been asked", || {
        dests(&cluster) == json!(["app", "newer", "removed", "switched"])
    });
    assert_eq!(column(&cluster.json("ls app"), "on_record"), json!([true, false]));
    let status = cluster.run("status --check").fails(3, "behind").stdout;
    assert!(status.contains("n2: missing, it may have been removed since the backup"), "{status}");
    cluster.run("peers --key lost.pem").fails(1, "has been revoked");
    cluster.run("switch app previous --to n1").fails(1, "newer than the tracker's records");
    assert!(send(&cluster, "four", "--dest app --to n1") > on_n3[0]);
    assert!(send(&cluster, "four", "--dest unseen --to n1") > on_n3[1]);
    cluster.run("rm newer --to all").fails(3, "n3");

    // The flag has stayed, as in a unit file.
    cluster.kill("tracker");
    cluster.start_tracker("--restore saved");
    cluster.start_peer("n3", "");
    cluster.await_peers(3);
    wait_until("n3 has followed the rm", || {
        dests(&cluster) == json!(["app", "removed", "switched", "unseen"])
    });
    assert!(!cluster.path("n3/out/newer").exists() && !cluster.path("n2/out/removed").exists());
    for (path, seed) in
        [("n1/out/app", "four"), ("n2/out/app", "two"), ("n3/out/app", "three"), ("n1/out/switched", "one")]
    {
        assert_eq!(cluster.read(path), cluster.read(seed), "{path}");
    }
    assert_eq!(cluster.json("ls app")[1]["current"], json!(["n1"]));
    cluster.run("switch removed 1 --to n2").ok();
    let names = fs::read_dir(cluster.path("tracker")).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(names.filter(|name| name.to_string_lossy().starts_with("before-restore")).count(), 1);
}

#[test]
fn a_wrong_file_is_refused_and_a_damaged_database_is_replaced() {
    let mut cluster = Cluster::new(1);
    send(&cluster, "app", "--to all");
    cluster.run("backup app").fails(1, "is no backup");
    for _ in 0..2 {
        cluster.run("backup saved").ok();
    }
    cluster.stop("tracker");
    cluster.run("init other").ok();
    let saved = cluster.read("saved").unwrap();
    fs::write(cluster.path("short"), &saved[..saved.len() - 1]).unwrap();
    for (key, file, cause) in [
        ("keys", "app", "is not a file from"),
        ("keys", "short", "cut short"),
        ("other", "saved", "another cluster"),
    ] {
        cluster
            .run(&format!("tracker --key {key}/tracker.pem --data-dir tracker --restore {file}"))
            .fails(1, cause);
    }
    cluster.file("tracker/tracker.redb", 100_000);
    cluster.start_tracker("--restore saved");
    assert_eq!(dests(&cluster), json!(["app"]));
    assert!(cluster.path("tracker/tracker.redb.damaged").exists());

    // A flag that has stayed does not undo a later restore.
    let empty = Contents { entries: Vec::new(), ..Backup::decode(&saved).unwrap().contents };
    fs::write(cluster.path("nothing"), empty.encode()).unwrap();
    for file in ["nothing", "saved"] {
        cluster.stop("tracker");
        cluster.start_tracker(&format!("--restore {file}"));
        assert_eq!(column(&cluster.json("history"), "command"), json!(["restore"]));
    }
}

#[test]
fn a_restore_does_not_wait_for_a_failover() {
    let mut cluster = Cluster::empty();
    let Some((_etcd, etcd)) = start_etcd(&cluster) else { return };
    cluster.start_tracker(&etcd);
    cluster.daemon("tracker").await_log("leading, in epoch");
    cluster.run("backup saved").ok();
    let line = format!(
        "tracker --key keys/tracker.pem --data-dir t2 --host 127.0.0.1 --port 0 {etcd} --restore saved"
    );
    cluster.run(&line).fails(1, "stop all other trackers first");
}

#[test]
fn nobody_leads_on_half_a_restore() {
    let mut cluster = Cluster::new(1);
    let Some((_etcd, url)) = start_etcd_with(&cluster, "--max-request-bytes 50000") else { return };
    send(&cluster, "app", "--to all");
    cluster.run("backup saved").ok();
    let mut contents = Backup::read(&cluster.path("saved")).unwrap().contents;
    contents.entries.push((b"filler".into(), vec![0; 100_000]));
    fs::write(cluster.path("too-large"), contents.encode()).unwrap();
    let line = format!("tracker --key keys/tracker.pem --data-dir t2 --host 127.0.0.1 --port 0 --etcd {url}");
    cluster.spawn(&format!("{line} --restore too-large")).await_log("no longer the leader");
    cluster.run(&line).fails(1, "has been interrupted");
    replace_tracker(&mut cluster, "tracker", &format!("--etcd {url} --restore saved"));
    assert_eq!(dests(&cluster), json!(["app"]));
}

#[test]
fn a_restored_master_runs_nothing_again_and_keeps_what_still_runs() {
    let mut cluster = with_workers(Cluster::empty(), 1);
    let text = "echo $STREW_APP_ID >> $TOP/starts; until [ -e $TOP/$UNTIL ]; do sleep 0.05; done";
    for until in ["first", "second", "first"] {
        cluster.run(&script(&cluster, text, &format!("--detach --env UNTIL={until}"))).ok();
    }
    let starts = |cluster: &Cluster| {
        cluster.read("starts").unwrap_or_default().iter().filter(|&&byte| byte == b'\n').count()
    };
    wait_until("two run, and one waits", || starts(&cluster) == 2);
    cluster.run("backup saved").ok();
    cluster.file("first", 0);
    let await_states = |cluster: &Cluster, states: Value| {
        wait_until("the states are as they should be", || column(&cluster.json("apps"), "state") == states);
    };
    await_states(&cluster, json!(["FINISHED", "RUNNING", "FINISHED"]));
    replace_tracker(&mut cluster, "master", "--restore saved");
    wait_until("the worker is back", || cluster.json("workers")[0]["state"] == "ALIVE");
    cluster.file("second", 0);
    wait_until("the second has ended", || cluster.json("apps")[1]["state"] == "FINISHED");
    assert_eq!(cluster.json("apps")[2]["state"], "FAILED");
    wait_until("the first has ended", || cluster.json("apps")[0]["state"] != "RUNNING");
    assert_eq!(starts(&cluster), 3);
}
