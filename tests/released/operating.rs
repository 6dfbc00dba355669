//! What the released version cannot do for operators is refused with what to upgrade, and never done by halves.

use serde_json::json;

use crate::{
    cluster::{
        Build::{Current, Released},
        Cluster, column, has_released, wait_until,
    },
    deploy::{with_workers, worker_line},
    teams::issue_publisher,
};

#[test]
fn a_released_master_takes_no_publisher_and_no_new_flag() {
    if !has_released() {
        return;
    }
    let mut cluster = with_workers(Cluster::empty_of(Released), 2);
    cluster.build = Current;
    issue_publisher(&cluster, "red", "--dest app");
    cluster.file("app", 1000);
    for line in ["send app --to all", "ls"] {
        cluster.run(&format!("{line} --key red.pem")).fails(1, "a publisher's key needs a newer tracker");
    }
    cluster.run("send app --to all").ok();
    for line in [
        "send app --to all --except w2",
        "send app --to all -m why",
        "rm app --to all --except w2",
        "rm app --to all -m why",
        "switch app previous --to all",
        "switch app 1 --to all --together",
        "get app copy --version 1",
        "cancel app",
        "limit all --max-upload 1Gbit",
        "forget all",
        "history",
        "backup saved",
        "values",
        "submit --needs app true",
        "submit --torchrun true",
        "submit --collect out true",
        "submit --except w2 true",
    ] {
        cluster.run(line).fails(1, "needs a newer tracker");
    }
    cluster.run_on("w1", "get app copy --version 1").fails(1, "needs a newer daemon");
    cluster.run("status --check").ok();
    assert_eq!(column(&cluster.json("ls"), "current"), json!([["w1", "w2"]]));
}

#[test]
fn released_nodes_take_part_as_far_as_they_can_and_a_released_master_opens_the_records() {
    if !has_released() {
        return;
    }
    let mut cluster = with_workers(Cluster::empty(), 1);
    cluster.using(Released, |cluster| cluster.start_node("old", &worker_line("old")));
    cluster.run("workers --wait 2").ok();
    issue_publisher(&cluster, "red", "--dest app");
    let [one, two] = ["one", "two"].map(|name| cluster.file(name, 200_000));
    cluster.run("send one --dest app --to old --key red.pem").fails(1, "upgrade at least one");
    cluster.run("send one --dest app --to all --key red.pem").ok();
    cluster.run("send two --dest app --to all --except old -m why").ok();
    assert!(cluster.holds("old", "app", &one));
    cluster.run("switch app 2 --to all --together").ok();
    assert!(cluster.holds("old", "app", &two));
    cluster.run("switch app previous --to all --together").ok();
    assert!(cluster.holds("old", "app", &one));
    cluster.run("limit all --max-upload 1Gbit").fails(3, "old: its strew knows no `limit`");
    assert_eq!(cluster.json("peers")[0]["version"], "0.1.0");
    cluster.run("submit --to old --needs app true").fails(1, "need newer workers");
    cluster.run("submit --to old --torchrun printenv GROUP_RANK").ok();
    let app = cluster.run("submit --json --executors 4 --needs app true").ok().json();
    assert_eq!(column(&app["processes"], "worker"), json!(["w1", "w1", "w1", "w1"]));

    let send = cluster.using(Released, |cluster| cluster.spawn_piped("send - --dest piped --to all"));
    wait_until("it is under way", || cluster.json("status")["broadcasts"] != json!([]));
    cluster.run("cancel piped").ok();
    send.wait_with_input_open().fails(1, "was cancelled");

    cluster.run("send two --dest spared --to all --except old").ok();
    cluster.kill("tracker");
    cluster
        .using(Released, |cluster| cluster.start_leader("master", "tracker", &cluster.address.clone(), ""));
    cluster.await_peers(2);
    assert_eq!(column(&cluster.json("verify spared")["targets"], "name"), json!(["w1"]));
}
