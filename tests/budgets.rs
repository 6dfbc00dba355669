//! What a node takes on at once, and what it gives up.

use std::thread;

use serde_json::json;

use crate::cluster::{Cluster, wait_until};

#[test]
fn a_newcomer_with_the_least_of_budgets_catches_up_and_takes_sends_meanwhile() {
    const DESTS: usize = 80;
    let mut cluster = Cluster::new(1);
    let bytes = cluster.file("data", 1000);
    thread::scope(|scope| {
        for first in 0..4 {
            let cluster = &cluster;
            scope.spawn(move || {
                for number in (first..DESTS).step_by(4) {
                    cluster.run(&format!("send data --dest old/{number} --to all")).ok();
                }
            });
        }
    });
    cluster.through("prlimit --nofile=64", |cluster| cluster.start_peer("n2", "--max-memory 1K"));
    cluster.await_peers(2);
    let large = cluster.file("large", 4 << 20);
    let sends = [1, 2, 3].map(|number| cluster.spawn(&format!("send large --dest new/{number} --to n2")));
    for send in sends {
        send.wait().ok();
    }
    assert!((1..=3).all(|number| cluster.holds("n2", &format!("new/{number}"), &large)));
    wait_until("it has caught up", || {
        (0..DESTS).all(|number| cluster.holds("n2", &format!("old/{number}"), &bytes))
    });
    assert!(!cluster.daemon("n2").log().contains("Too many open files"));
}

#[test]
fn a_holder_with_room_to_serve_one_copy_serves_several_in_turn() {
    let mut cluster = Cluster::new(0);
    cluster.start_peer("holder", "");
    cluster.start_peer("slow", "--max-download 100KB/s");
    cluster.start_peer("fast", "");
    cluster.await_peers(3);
    cluster.file("endless", 32 << 20);
    let wanted = cluster.file("wanted", 2 << 20);
    cluster.run("send endless --to holder").ok();
    cluster.run("send wanted --to holder").ok();
    // The transfers of these sends would go on serving.
    cluster.stop("holder");
    cluster.start_peer("holder", "--max-memory 1K");
    cluster.await_peers(3);
    let _endless = cluster.spawn("get endless got/ --data-dir slow/data");
    wait_until("the holder is serving", || {
        cluster.json("status")["broadcasts"][0]["nodes"][0]["held_bytes"].as_u64() > Some(0)
    });
    cluster.run_on("fast", "get wanted got/").ok();
    assert_eq!(cluster.read("got/wanted"), Some(wanted));
}

#[test]
fn a_send_that_waits_its_turn_is_not_stalled() {
    let mut cluster = Cluster::new(0);
    cluster.start_peer("n1", "--max-memory 1K");
    cluster.await_peers(1);
    cluster.file("first", 4 << 20);
    let second = cluster.file("second", 100);
    let first = cluster.spawn("send first --to n1 --max-rate 500KB/s");
    cluster.daemon("n1").await_log("fetching first");
    cluster.run("send second --to n1 --stall-timeout 1s").ok();
    assert!(cluster.holds("n1", "second", &second));
    first.wait().ok();
}

#[test]
fn a_fetch_ends_when_its_last_program_has_left() {
    let mut cluster = Cluster::new(1);
    cluster.start_peer("slow", "--max-download 20KB/s");
    cluster.await_peers(2);
    cluster.file("data", 8 << 20);
    cluster.run("send data --to n1").ok();
    let get = cluster.spawn("get data got --data-dir slow/data");
    wait_until("it is fetching", || cluster.json("status")["broadcasts"] != json!([]));
    drop(get);
    wait_until("the fetch has ended", || cluster.json("status")["broadcasts"] == json!([]));
    assert_eq!(cluster.json("ls")[0]["kept"], json!([]));
}
