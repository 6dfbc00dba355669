//! What the pages say of a broadcast that is not the simplest one.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use super::{data, url};
use crate::{
    browser::Browser,
    cluster::{Cluster, Process, noise, wait_until},
};

const MIB: usize = 1 << 20;

/// Starts a send that stays under way until its input goes on, and opens its page.
fn open_endless_send(cluster: &Cluster, browser: &Browser) -> Process {
    let mut send = cluster.spawn_piped("send - --dest model --to all --block-size 16K --expect-size 2M");
    send.feed(&noise("model", 64 << 10));
    browser.open(&url(cluster, "tracker"));
    browser.click("model");
    browser.await_text("h1", "RUNNING");
    send
}

fn open_running(cluster: &Cluster, browser: &Browser) -> String {
    browser.open(&url(cluster, "tracker"));
    browser.click_at("//table[@id = 'running']//td/a");
    browser.await_text("h1", "RUNNING");
    browser.eval("location.href").as_str().unwrap().into()
}

fn figure(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn rates_and_the_time_left_count_only_what_crosses_the_network() {
    const LIMIT: f64 = 50.0 * 1024.0;
    let cluster = Cluster::new(1);
    let Some(browser) = Browser::new(&cluster) else { return };
    let mut bytes = cluster.file("model", 20 * MIB);
    cluster.run("send model --to all --block-size 16K").ok();
    bytes[14 * MIB..].copy_from_slice(&noise("changed", 6 * MIB));
    fs::write(cluster.path("model"), bytes).unwrap();

    let send = cluster.spawn("send model --to all --block-size 16K --max-rate 50KiB/s");
    let page = open_running(&cluster, &browser);
    wait_until("all has been reused", || browser.stats("Reused, all nodes") == ["14.0 MiB"]);
    wait_until("it has a time left", || browser.stats("Time left").concat().starts_with("about"));
    wait_until("it has a curve", || data(&page)["throughput"][0].is_array());
    let detail = data(&page);
    let rates = [&detail["rate"], &detail["nodes"][0]["rate"], &detail["throughput"][0][1]];
    assert!(rates.map(figure).iter().all(|&rate| rate < 4.0 * LIMIT), "{detail}");
    let missing_bytes = (1.0 - figure(&detail["broadcast"]["progress"])) * 20.0 * MIB as f64;
    assert!(figure(&detail["seconds_left"]) > missing_bytes / (4.0 * LIMIT), "{detail}");
    send.await_log("(14.0 MiB reused)");

    cluster.run("cancel model").ok();
    browser.await_text("h1", "CANCELLED");
    browser.await_text("#remark", "nothing has changed");
    assert!(figure(&data(&page)["rate"]) < 4.0 * LIMIT);
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn many_nodes_are_grouped_by_zone_and_a_filter_finds_those_that_are_meant() {
    let mut cluster = Cluster::new(0);
    let Some(browser) = Browser::new(&cluster) else { return };
    for number in 1..=40 {
        let zone = ["east", "west", "north"][number % 3];
        cluster.start_peer(&format!("gpu{number:02}"), &format!("--zone {zone} --no-webui"));
    }
    cluster.await_peers(40);
    cluster.file("file", 1000);
    cluster.run("send file --to all --dest everywhere").ok();
    cluster.run("send file --to gpu39 --dest elsewhere").ok();
    let west = Vec::from_iter((1..=40).step_by(3).map(|number| format!("gpu{number:02}")));
    let west = Vec::from_iter(west.iter().map(String::as_str));

    browser.open(&url(&cluster, "tracker"));
    browser.click("everywhere");
    browser.await_text("h1", "DONE");
    assert_eq!(
        browser.texts("a[data-key] title"),
        ["east: 13 nodes, 100%", "north: 13 nodes, 100%", "west: 14 nodes, 100%"]
    );
    browser.click_at("//*[@data-id = 'west']//*[local-name() = 'circle']/following-sibling::*[last()]");
    browser.await_cells("nodes", "Name", &west);

    browser.click("Peers");
    browser.fill("peers-filter", "zone=west");
    browser.await_cells("peers", "Name", &west);
    browser.click("Storage");
    browser.fill("versions-filter", "gpu05");
    browser.await_cells("versions", "Current on", &["gpu[01-40]"]);
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn a_node_or_a_sender_that_has_died_is_out_of_touch_and_nothing_else() {
    let mut cluster = Cluster::new(1);
    let Some(browser) = Browser::new(&cluster) else { return };
    cluster.start_peer("n10", "");
    cluster.await_peers(2);
    let send = open_endless_send(&cluster, &browser);
    let await_without_advice = |text: &str| {
        wait_until(text, || {
            let shown = browser.text("main");
            assert!(["UDP", "CPU", "its disk"].iter().all(|advice| !shown.contains(advice)), "{shown}");
            shown.contains(text)
        })
    };

    // The page has it while the tracker still waits for the node, and drops it when the node is back.
    cluster.daemon("n1").signal(Signal::STOP);
    await_without_advice("n1: out of touch since 20");
    assert!(browser.cells("nodes", "State")[0].starts_with("silent for "));
    cluster.daemon("n1").signal(Signal::CONT);
    wait_until("it is back", || !browser.text("main").contains("n1: out of touch"));

    send.signal(Signal::KILL);
    await_without_advice("The sender is out of touch since 20");
    browser.click_at("//*[@data-id = 'n1']//*[local-name() = 'circle']/following-sibling::*[last()]");
    browser.await_cells("nodes", "Name", &["n1"]);
    assert_eq!(browser.eval("document.querySelector('input[type=search]').value"), "name=n1");
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn a_catch_up_keeps_its_true_rate_through_a_restart_and_keeps_a_node_that_dies() {
    const LIMIT: f64 = 20.0 * 1024.0;
    let mut cluster = Cluster::new(1);
    let Some(browser) = Browser::new(&cluster) else { return };
    cluster.file("model", 32 * MIB);
    cluster.run("send model --to all --block-size 16K").ok();
    cluster.run("limit all --max-download 2MiB/s").ok();
    cluster.start_peer("late", "");
    cluster.await_used("late", 2 * MIB);
    cluster.run("limit all --max-download 20KiB/s").ok();
    cluster.stop("tracker");
    cluster.start_tracker("");
    let page = open_running(&cluster, &browser);
    wait_until("it has a time left", || data(&page)["seconds_left"].is_number());
    let detail = data(&page);
    assert!(figure(&detail["nodes"][0]["fetched_bytes"]) < MIB as f64, "{detail}");
    assert!(figure(&detail["seconds_left"]) > 4.0 * MIB as f64 / LIMIT / 4.0, "{detail}");

    cluster.stop("late");
    browser.await_text("h1", "FAILED");
    browser.await_text(".columns .reasons", "late: out of touch since 20");
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn an_rm_a_limit_and_the_history_are_shown() {
    let mut cluster = Cluster::new(1);
    let Some(browser) = Browser::new(&cluster) else { return };
    cluster.file("model", 4 * MIB);
    cluster.run("send model --to all -m first").ok();
    cluster.start_peer("late", "--max-download 10KiB/s --max-upload 1MiB/s");
    open_running(&cluster, &browser);
    cluster.run("rm model --to all").ok();
    browser.await_text("h1", "REMOVED");
    browser.await_text("#remark", "An rm has ended it.");

    cluster.run("limit all --max-upload 2MiB/s").ok();
    browser.click("Peers");
    browser.await_cells("peers", "Limits", &["1.0 MiB/s up, 10.0 KiB/s down", "2.0 MiB/s up"]);
    browser.click("History");
    browser.await_cells(
        "entries",
        "Change",
        &["limit --max-upload 2.0 MiB/s", "rm model", "send model (version 1)"],
    );
    assert_eq!(browser.cells("entries", "Message")[2], "first");
    browser.open(&url(&cluster, "n1"));
    assert_eq!(browser.stats("Limits"), ["2.0 MiB/s up"]);
    assert_eq!(browser.errors(), [""; 0]);
}
