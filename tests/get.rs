use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::json;

use crate::cluster::{BLOCK, Cluster, column, noise, wait_until};

#[test]
fn without_a_daemon_it_fetches_by_dest_or_id_and_leaves_only_the_file() {
    let cluster = Cluster::new(2);
    let (old, new) = (cluster.file("old", 20 * BLOCK), cluster.file("new", 30 * BLOCK + 1));
    let id = cluster.json("send old --dest llm/policy --to all")["id"].clone();
    cluster.run("send new --dest llm/policy --to n1").ok();

    assert!(cluster.run("get llm/policy here/").ok().stdout.contains("a temporary peer"));
    assert_eq!(
        cluster.json(&format!("get {} here/old --key keys/peer.pem", id.as_str().unwrap()))["version"],
        1
    );
    assert_eq!((cluster.read("here/policy"), cluster.read("here/old")), (Some(new), Some(old)));
    cluster.run("get llm/other here/other").fails(1, "nothing has been sent to llm/other");
    assert_eq!(fs::read_dir(cluster.path("here")).unwrap().count(), 2);
    assert_eq!(column(&cluster.json("peers"), "name"), json!(["n1", "n2"]));
}

#[test]
fn on_a_node_it_needs_no_key_and_takes_the_nodes_own_version() {
    let cluster = Cluster::new(3);
    let (old, new) = (cluster.file("old", 20 * BLOCK), cluster.file("new", 30 * BLOCK));
    cluster.run("send old --dest app --to n1,n2").ok();
    cluster.run("send new --dest app --to n1").ok();

    assert!(cluster.run_on("n2", "get app own").ok().stdout.contains("this node's daemon"));
    cluster.run_on("n3", "get app fetched").ok();
    assert_eq!((cluster.read("own"), cluster.read("fetched")), (Some(old), Some(new)));
    assert!(cluster.read("n3/out/app").is_none());
    let socket = fs::metadata(cluster.path("n3/data/peer.sock")).unwrap();
    assert_eq!(socket.permissions().mode() & 0o777, 0o660);
    cluster.run_on("nowhere", "get app").fails(2, "no daemon runs on this node");
}

#[test]
fn an_edited_copy_is_fetched_again() {
    let cluster = Cluster::new(2);
    let bytes = cluster.file("data", 20 * BLOCK);
    cluster.run("send data --to all").ok();
    fs::write(cluster.path("n1/out/data"), noise("edit", bytes.len())).unwrap();
    cluster.run_on("n1", "get data copy").ok();
    assert!(cluster.read("copy").is_some_and(|copy| copy == bytes));
    wait_until("the dest is mended too", || cluster.holds("n1", "data", &bytes));
}

#[test]
fn another_file_at_the_path_stays_unless_forced() {
    let cluster = Cluster::new(1);
    let (bytes, mine) = (cluster.file("data", 1000), cluster.file("mine", 1000));
    cluster.run("send data --to all").ok();
    cluster.run("get data").ok();
    cluster.run("get data mine").fails(1, "add --force");
    assert_eq!(cluster.read("mine"), Some(mine));
    cluster.run("get data mine --force").ok();
    assert_eq!(cluster.read("mine"), Some(bytes));
}

#[test]
fn content_that_no_live_node_holds_is_an_error() {
    let mut cluster = Cluster::new(1);
    cluster.file("data", 1000);
    cluster.run("send data --to all").ok();
    cluster.stop("n1");
    cluster.run("get data copy").fails(1, "no live node holds version 1 of data");
}
