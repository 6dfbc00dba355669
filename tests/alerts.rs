//! What operators look at, and alert on.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use crate::{
    cluster::{Cluster, wait_until},
    web::gauge,
};

fn gauges(cluster: &Cluster) -> [f64; 3] {
    ["behind", "failing", "damaged"].map(|state| gauge(cluster, "tracker", &format!("strew_nodes_{state}")))
}

#[test]
fn the_check_and_the_gauges_follow_nodes_that_are_behind_failing_or_damaged() {
    let mut cluster = Cluster::new(3);
    cluster.file("app", 1000);
    cluster.run("send app --to all").ok();
    cluster.run("status --check").ok();
    assert_eq!(gauges(&cluster), [0.0; 3]);

    fs::write(cluster.path("n1/out/app"), "edited").unwrap();
    let verified = cluster.run("verify app").fails(3, "--repair");
    assert!(verified.stdout.contains("checked on 3 of 3 nodes, and damaged or missing on 1"), "{verified:?}");
    assert_eq!(cluster.run("status --check --json").fails(3, "").json()["peers_behind"], json!(["n1"]));
    assert_eq!(gauges(&cluster), [1.0, 0.0, 1.0]);
    cluster.run("verify app --repair").ok();
    cluster.run("status --check").ok();

    cluster.stop("n3");
    cluster.file("n2/out/other", 10);
    cluster.run("send app --dest other --to all").fails(3, "did not deliver");
    cluster.run("status app --check").ok();
    cluster.run("status --check").fails(3, "behind or damaged: n[2-3]");
    assert_eq!(gauges(&cluster), [2.0, 1.0, 0.0]);
    wait_until("the age grows", || gauge(&cluster, "tracker", "strew_nodes_behind_age_max_seconds") > 1.0);
    cluster.run("rm other --to all").fails(3, "n3");
    assert_eq!(gauge(&cluster, "tracker", "strew_nodes_behind_age_max_seconds"), 0.0);

    let peers = cluster.json("peers");
    assert_eq!(peers[0]["version"], env!("CARGO_PKG_VERSION"));
    assert!(peers[0]["free_bytes"].as_u64() > Some(1 << 20) && peers[2]["free_bytes"].is_null(), "{peers}");

    let rules = include_str!("../packaging/prometheus/rules.yml");
    let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let served = ["tracker", "n1"].map(|daemon| crate::web::metrics(&cluster, daemon)).concat();
    for series in words.filter(|word| word.starts_with("strew_")) {
        assert!(served.contains(&format!("# TYPE {series} ")), "the rules name {series}");
    }
}

#[test]
fn a_hang_up_ends_no_daemon() {
    let cluster = Cluster::new(1);
    for daemon in ["tracker", "n1"].map(|name| cluster.daemon(name)) {
        daemon.signal(Signal::HUP);
        daemon.await_log("ignoring SIGHUP");
    }
    cluster.file("app", 1000);
    cluster.run("send app --to all").ok();
}

#[test]
fn status_has_words_for_a_start_and_for_nobody() {
    let cluster = Cluster::new(1);
    cluster.file("app", 1 << 20);
    cluster.run("send app --to all").ok();
    fs::remove_file(cluster.path("n1/out/app")).unwrap();
    cluster.file("slow", 1 << 20);
    let _send = cluster.spawn("send slow --to all --max-rate 1KB/s");
    wait_until("it says both", || {
        let status = cluster.run("status").ok().stdout;
        status.contains("app version 1 is on no node")
            && status.contains("slow has been")
            && !status.contains("over 0%")
    });
}

#[test]
fn wrong_usage_is_json_too_and_only_the_clusters_flags_are_listed_under_it() {
    let cluster = Cluster::empty();
    for (line, cause) in [
        ("send --json", "<SOURCE>"),
        ("--json switch a b --to all", "previous"),
        ("ls --json --nope", "--nope"),
    ] {
        let error = cluster.run(line).fails(2, cause).json()["error"].to_string();
        assert!(error.contains(cause), "{error}");
    }
    let commands = cluster.run("--help").ok().stdout;
    let commands = commands.split("Commands:\n").nth(1).unwrap().split("\n\n").next().unwrap();
    for command in commands.lines().filter_map(|line| line.strip_prefix("  ")?.split(' ').next()) {
        if matches!(command, "" | "help") {
            continue;
        }
        let help = cluster.run(&format!("{command} -h")).ok().stdout;
        let Some(section) = help.split("\n\n").find(|section| section.starts_with("Cluster:")) else {
            continue;
        };
        let items = section.lines().skip(1).filter(|line| line.len() - line.trim_start().len() < 8);
        let names = Vec::from_iter(items.filter_map(|line| line.split_whitespace().next()));
        assert_eq!(names, ["--tracker", "--key", "--zone"], "{command}");
    }
}
