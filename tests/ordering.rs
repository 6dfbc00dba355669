//! Changes to a dest take effect in the order in which they began, also when the tracker's records have gone back.

use std::{fs, process::Command};

use rustix::process::Signal;
use serde_json::json;

use crate::cluster::{Build, Cluster, Process, column, has_released, noise, skip, wait_until};

/// A send to `model` that goes on until the test ends its input.
fn begin_slow_send(cluster: &Cluster, flags: &str) -> (Process, Vec<u8>) {
    let bytes = noise("slow", 1 << 20);
    let mut send = cluster.spawn_piped(&format!("send - --dest model --to all {flags}"));
    send.feed(&bytes);
    ["n1", "n2"].iter().for_each(|node| cluster.await_stored(node, 512 << 10));
    (send, bytes)
}

/// `n2` runs the given build.
fn two_nodes(build: Build) -> Cluster {
    let mut cluster = Cluster::new(1);
    cluster.using(build, |cluster| cluster.start_peer("n2", ""));
    cluster.await_peers(2);
    cluster
}

fn slow_sends_undo_nothing(build: Build) {
    let later = [
        ("send later --dest model --to n2", Some("later"), "version 2"),
        ("switch model 1 --to n2", Some("first"), "version 1"),
        ("rm model --to n2", None, "an rm"),
    ];
    for (change, stays, by) in later {
        let mut cluster = two_nodes(build);
        cluster.file("first", 100);
        cluster.file("later", 200);
        cluster.run("send first --dest model --to all").ok();
        let (send, slow) = begin_slow_send(&cluster, "--json");
        cluster.run(change).ok();
        let sent = send.wait().ok();
        assert_eq!(column(&sent.json()["targets"], "replaced_by"), json!([null, by]), "{change}");
        assert!(sent.stderr.contains(&format!("on n2, {by} of model has replaced")), "{sent:?}");
        let stays = stays.and_then(|name| cluster.read(name));
        assert!(cluster.holds("n1", "model", &slow) && cluster.read("n2/out/model") == stays, "{change}");
        if stays.is_none() {
            wait_until("n2 has let it go", || !cluster.store_names("n2").contains(&"record".into()));
        }

        // The order is on record, so it also holds for nodes that join again.
        cluster.kill("tracker");
        cluster.start_tracker("");
        cluster.run("send first --dest other --to all").ok();
        assert!(cluster.holds("n1", "model", &slow) && cluster.read("n2/out/model") == stays, "{change}");
        let missing = column(&cluster.json("ls model"), "missing");
        assert!(missing.as_array().unwrap().iter().all(|nodes| *nodes == json!([])), "{missing}");
    }
}

#[test]
fn a_slow_send_undoes_no_later_change() {
    slow_sends_undo_nothing(Build::Current);
}

#[test]
fn a_slow_send_undoes_no_later_change_on_a_released_node() {
    if has_released() {
        slow_sends_undo_nothing(Build::Released);
    }
}

#[test]
fn the_later_send_is_the_newest_although_it_was_numbered_first() {
    let mut cluster = two_nodes(Build::Current);
    let later = cluster.file("later", 200);
    let (send, _) = begin_slow_send(&cluster, "--json");
    assert_eq!(cluster.json("send later --dest model --to all")["version"], 1);
    assert_eq!(send.wait().ok().json()["version"], 2);
    cluster.start_peer("n3", "");
    wait_until("the newcomer has it", || cluster.holds("n3", "model", &later));
    cluster.run("get model got").ok();
    assert_eq!(cluster.read("got"), Some(later));
    assert_eq!(cluster.json("send later --dest model --to all")["version"], 3);
}

#[test]
fn a_send_that_was_never_current_pushes_out_no_version() {
    let cluster = two_nodes(Build::Current);
    let [good, _] = ["good", "bad"].map(|name| cluster.file(name, 100));
    cluster.run("send good --dest model --to all").ok();
    let (send, _) = begin_slow_send(&cluster, "");
    cluster.run("send bad --dest model --to all").ok();
    send.wait().ok();
    cluster.run("switch model 1 --to all").ok();
    assert!(cluster.holds("n1", "model", &good));
}

#[test]
fn an_rm_that_waits_for_a_node_takes_no_later_send_along() {
    let mut cluster = two_nodes(Build::Current);
    let [_, later] = ["first", "later"].map(|name| cluster.file(name, 100));
    cluster.run("send first --dest model --to all").ok();
    cluster.daemon("n2").signal(Signal::STOP);
    let _rm = cluster.spawn("rm model --to all");
    wait_until("n1 has removed it", || cluster.read("n1/out/model").is_none());
    let send = cluster.spawn("send later --dest model --to all --once --json");
    wait_until("it has a version", || cluster.holds("n1", "model", &later));
    cluster.kill("n2");
    cluster.start_peer("n2", "");
    assert_eq!(column(&send.wait().ok().json()["targets"], "replaced_by"), json!([null, null]));
    assert!(cluster.holds("n2", "model", &later));
}

#[test]
fn an_rm_overtakes_the_first_send_of_a_dest_and_a_released_sender_is_told() {
    if !has_released() {
        return;
    }
    let mut cluster = two_nodes(Build::Current);
    let (send, _) = cluster.using(Build::Released, |cluster| begin_slow_send(cluster, ""));
    cluster.run("rm model --to all").ok();
    let sent = send.wait().ok();
    assert!(sent.stderr.contains("on n1, an rm has replaced this send"), "{sent:?}");
    assert_eq!((cluster.read("n1/out/model"), cluster.read("n2/out/model")), (None, None));
}

/// Runs `after`, and then takes the tracker's records back to before that. The tracker is left stopped.
fn lose_records_of(cluster: &mut Cluster, after: impl FnOnce(&Cluster)) {
    cluster.stop("tracker");
    cluster
        .start(Command::new("cp").args(["-a", "tracker", "backup"]).current_dir(cluster.path("")))
        .wait()
        .ok();
    cluster.start_tracker("");
    after(cluster);
    cluster.stop("tracker");
    fs::remove_dir_all(cluster.path("tracker")).unwrap();
    fs::rename(cluster.path("backup"), cluster.path("tracker")).unwrap();
}

/// `wrapper` is what the restored tracker is started through.
fn a_restore_loses_nothing(build: Build, wrapper: &str) {
    let mut cluster = two_nodes(build);
    let [_, second, third, new] = ["first", "second", "third", "new"].map(|name| cluster.file(name, 100));
    for line in ["send first --dest model", "send second --dest back", "send first --dest back"] {
        cluster.run(&format!("{line} --to all")).ok();
    }
    lose_records_of(&mut cluster, |cluster| {
        for line in ["send third --dest model", "switch back 1"] {
            cluster.run(&format!("{line} --to all")).ok();
        }
    });
    cluster.through(wrapper, |cluster| cluster.start_tracker(""));
    wait_until("both nodes are known to be ahead for both dests", || {
        cluster
            .run("status")
            .ok()
            .stdout
            .lines()
            .filter(|line| line.contains("newer than the tracker's"))
            .count()
            >= 2
            && !cluster.run("status").ok().stdout.contains("on its way")
    });
    cluster.run("verify model --repair").fails(1, "newer than the tracker's records");
    for node in ["n1", "n2"] {
        assert!(cluster.holds(node, "model", &third) && cluster.holds(node, "back", &second), "{node}");
    }

    assert_eq!(cluster.json("send new --dest model --to all")["version"], 3);
    cluster.run("send new --dest back --to all").ok();
    for node in ["n1", "n2"] {
        assert!(cluster.holds(node, "model", &new) && cluster.holds(node, "back", &new), "{node}");
    }
}

#[test]
fn a_restored_tracker_loses_no_send_and_rolls_no_node_back() {
    a_restore_loses_nothing(Build::Current, "");
}

#[test]
fn a_restored_tracker_whose_clock_is_behind_does_no_harm_to_a_released_node() {
    let Ok(probe) = Command::new("faketime").args(["now", "printenv", "LD_PRELOAD"]).output() else {
        return skip("faketime");
    };
    let library = String::from_utf8(probe.stdout).unwrap();
    if has_released() {
        let wrapper = format!("env LD_PRELOAD={} DONT_FAKE_MONOTONIC=1 FAKETIME=-20h", library.trim());
        a_restore_loses_nothing(Build::Released, &wrapper);
    }
}

#[test]
fn an_rm_from_a_backup_takes_nothing_along_that_was_sent_after_it() {
    let mut cluster = two_nodes(Build::Current);
    let [first_bytes, second] = ["first", "second"].map(|name| cluster.file(name, 100));
    let first = cluster.json("send first --dest model --to all");
    cluster.run("rm model --to n1").ok();
    cluster.run("send first --dest back --to all").ok();
    cluster.run("rm back --to n2").ok();
    lose_records_of(&mut cluster, |cluster| {
        cluster.run("switch back 1 --to n2").ok();
        cluster.run("send second --dest model --to n1").ok();
        // With a version that is on record in its cache, the node looks as if it had missed the `rm`.
        cluster.run_on("n1", &format!("get {} got", first["id"].as_str().unwrap())).ok();
    });
    cluster.start_tracker("");
    cluster.run("send first --dest other --to all").ok();
    assert!(cluster.holds("n1", "model", &second) && cluster.holds("n2", "back", &first_bytes));
}

#[test]
fn a_node_tells_a_restored_tracker_of_the_released_version_of_no_false_success() {
    if !has_released() {
        return;
    }
    let mut cluster = Cluster::of(Build::Released, 0);
    cluster.using(Build::Current, |cluster| cluster.start_peer("n1", ""));
    cluster.await_peers(1);
    cluster.file("data", 100);
    lose_records_of(&mut cluster, |cluster| {
        (0..2).for_each(|_| drop(cluster.run("send data --to all").ok()))
    });
    cluster.start_tracker("");
    cluster.run("send data --to all").fails(1, "upgrade the tracker");
}

#[test]
fn sends_that_overlap_under_a_released_tracker_both_succeed() {
    if !has_released() {
        return;
    }
    let mut cluster = Cluster::of(Build::Released, 1);
    cluster.using(Build::Current, |cluster| cluster.start_peer("n2", "--max-download 300KB/s"));
    cluster.await_peers(2);
    let (large, small) = (cluster.file("large", 1 << 20), cluster.file("small", 10));
    let send = cluster.spawn("send large --dest model --to all");
    wait_until("it has a version", || cluster.holds("n1", "model", &large));
    cluster.run("send small --dest model --to all").ok();
    send.wait().ok();
    assert!(cluster.holds("n2", "model", &small));
}
