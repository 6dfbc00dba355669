//! The web UI in a browser, its guards, and the metrics.

mod broadcasts;
mod jobs;
mod logs;
mod pages;

use std::{fs, process::Command};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    browser::{Browser, client},
    cluster::{Cluster, column, example, program, skip, wait_until},
    deploy::{script, with_workers, worker_line},
};

const MASTER_TABS: [&str; 11] = [
    "broadcasts",
    "peers",
    "storage",
    "mirror",
    "history",
    "workers",
    "applications",
    "executors",
    "logs",
    "environment",
    "threads",
];
const WORKER_TABS: [&str; 4] = ["status", "logs", "environment", "threads"];

fn url(cluster: &Cluster, daemon: &str) -> String {
    cluster.daemon(daemon).await_log("web UI at ")
}

fn token(cluster: &Cluster, data_dir: &str) -> String {
    fs::read_to_string(cluster.path(data_dir).join("webui.token")).unwrap().trim().into()
}

fn request(method: &str, url: &str, headers: &[(&str, &str)]) -> (u16, String) {
    let bare = client().request(method.parse().unwrap(), url);
    let response =
        headers.iter().fold(bare, |request, (name, value)| request.header(*name, *value)).send().unwrap();
    (response.status().as_u16(), response.text().unwrap())
}

pub fn metrics(cluster: &Cluster, daemon: &str) -> String {
    get(&format!("{}metrics", url(cluster, daemon))).1
}

/// The value of one series in a daemon's metrics.
#[track_caller]
pub fn gauge(cluster: &Cluster, daemon: &str, series: &str) -> f64 {
    let text = metrics(cluster, daemon);
    let value = text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("no {series} in {text}")).parse().unwrap()
}

pub fn get(url: &str) -> (u16, String) {
    request("GET", url, &[])
}

#[track_caller]
fn data(page: &str) -> Value {
    let (status, text) = get(&format!("{page}/json"));
    assert_eq!(status, 200, "{page}: {text}");
    serde_json::from_str(&text).unwrap()
}

/// Returns the application's id once its one executor has printed all that it will.
fn start_app(cluster: &Cluster, text: &str, flags: &str) -> String {
    let line = script(cluster, &format!("{text}; echo ready; exec sleep 9999"), &format!("--detach {flags}"));
    let app = cluster.run(&line.replacen("submit", "submit --json", 1)).ok().json()["id"]
        .as_str()
        .unwrap()
        .to_owned();
    wait_until("it runs", || cluster.run(&format!("logs {app}")).stdout.contains("ready"));
    app
}

#[test]
fn a_broadcast_is_watched_to_its_end() {
    let mut cluster = Cluster::new(3);
    let Some(browser) = Browser::new(&cluster) else { return };
    cluster.start_peer("slow", "--max-download 100KB/s");
    cluster.await_peers(4);
    browser.open(&url(&cluster, "tracker"));
    browser.await_text(".empty", "strew send FILE");

    // The broadcast cannot end before its input does, however slow the browser is.
    let mut send = cluster
        .spawn_piped("send - --dest model --to all --max-rate 1MB/s --block-size 16K --expect-size 2M");
    let bytes = cluster.file("model", 2 << 20);
    send.feed(&bytes[..1 << 20]);
    browser.click("model");
    browser.await_text("h1", "RUNNING");
    browser.eval("window.isFirstLoad = true");
    let progress = || browser.eval("document.querySelector('progress').value").as_f64().unwrap();
    wait_until("it advances", || progress() > 0.3);
    assert!(progress() <= 0.5);
    send.feed(&bytes[1 << 20..]);
    browser.await_text(".reasons", "slow: its --max-download holds it to 97.7 KiB/s");
    send.wait().ok();
    browser.await_text("h1", "DONE");
    assert_eq!((progress(), browser.eval("window.isFirstLoad")), (1.0, json!(true)));
    assert!(browser.eval("document.querySelectorAll('.edge').length").as_u64().unwrap() >= 4);

    let names = || {
        browser.eval("[...document.querySelectorAll('#nodes td:first-child')].map(cell => cell.textContent)")
    };
    browser.click("Name");
    wait_until("it is sorted", || browser.text("th[aria-sort=ascending]") == "Name");
    browser.click("Name");
    wait_until("the order is reversed", || names() == json!(["slow", "n3", "n2", "n1"]));
    browser.fill("nodes-filter", "max-download");
    wait_until("it is filtered", || names() == json!(["slow"]));
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn markup_stays_text_on_every_page() {
    let mut cluster = with_workers(Cluster::empty(), 0);
    let Some(browser) = Browser::new(&cluster) else { return };
    let [name, label, dest, title, line] =
        ["name", "label", "dest", "title", "line"].map(|what| format!("\"'><marquee>{what}&lt;"));
    cluster.start_node(
        "w1",
        &(worker_line("w1").replace("--name w1", &format!("--name {name}")) + &format!(" --label k={label}")),
    );
    cluster.run("workers --wait 1").ok();
    cluster.file("file", 1000);
    cluster.run(&format!("send file --to all --dest {dest}")).ok();
    let app = start_app(&cluster, "echo \"$LINE\"", &format!("--name {title} --env LINE={line}"));

    let (master, worker) = (url(&cluster, "tracker"), url(&cluster, "w1"));
    let mut pages = Vec::from_iter(
        MASTER_TABS
            .map(|tab| format!("{master}{tab}"))
            .into_iter()
            .chain(WORKER_TABS.map(|tab| format!("{worker}{tab}"))),
    );
    let broadcasts = column(&data(&pages[0])["finished"], "id");
    pages.extend(
        broadcasts
            .as_array()
            .unwrap()
            .iter()
            .map(|id| format!("{master}broadcasts/{}", id.as_str().unwrap())),
    );
    let run = data(&format!("{master}executors"))["executors"][0]["run"].as_str().unwrap().to_owned();
    pages.extend([
        format!("{master}applications/{app}"),
        format!("{master}logs/{app}/{run}/stdout"),
        format!("{worker}logs/{app}/{run}/stdout"),
    ]);
    let mut shown = String::new();
    for page in &pages {
        assert!(data(page).is_object());
        browser.open(&format!("{page}?peers-sort=%22><marquee>"));
        assert_eq!(browser.eval("document.querySelectorAll('marquee').length"), 0, "{page}");
        shown += &browser.text("main");
    }
    for text in [name, label, dest, title, line] {
        assert!(shown.contains(&text), "{text}");
    }
    assert_eq!(browser.errors(), [""; 0]);
    for path in [
        "..%2f..%2fdata/peer.secret/stdout".into(),
        format!("{app}/{run}/..%2f..%2f..%2fwebui.token"),
        format!("{app}/..%2f{run}/stdout"),
    ] {
        assert_eq!([&master, &worker].map(|ui| get(&format!("{ui}logs/{path}/text")).0), [404; 2], "{path}");
    }
}

#[test]
fn nothing_changes_without_the_token() {
    let cluster = with_workers(Cluster::empty(), 1);
    let (app, ui, token) =
        (start_app(&cluster, "true", ""), url(&cluster, "tracker"), token(&cluster, "tracker"));
    let kill = format!("{ui}applications/{app}/kill");
    let bearer = format!("Bearer {token}");
    assert_eq!(request("POST", &kill, &[]).0, 403);
    assert_eq!(
        request("POST", &format!("{kill}?token={token}"), &[("authorization", "Bearer wrong")]).0,
        403
    );
    assert_eq!(request("GET", &kill, &[("authorization", &bearer)]).0, 404);
    assert_eq!(get(&format!("{ui}peers")).0, 200);
    assert_eq!(request("GET", &format!("{ui}peers"), &[("host", "rebound.example")]).0, 401);
    assert_eq!(column(&cluster.json("apps"), "state"), json!(["RUNNING"]));

    assert_eq!(request("POST", &kill, &[("authorization", &bearer)]).0, 200);
    assert_eq!(column(&cluster.json("apps"), "state"), json!(["KILLED"]));
    assert!(!(cluster.daemon("tracker").log() + &get(&format!("{ui}environment")).1).contains(&token));
}

#[test]
fn off_loopback_nothing_is_shown_without_the_token() {
    let mut cluster = Cluster::empty();
    cluster.address =
        cluster.start_leader("master", "tracker", "", "--webui-host 0.0.0.0 --webui-base-path /strew/ctl");
    let (cluster, secret) = (with_workers(cluster, 1), "w1");
    let ui = url(&cluster, "tracker");
    assert!(ui.ends_with("/strew/ctl/"));
    for path in MASTER_TABS
        .iter()
        .flat_map(|tab| [tab.to_string(), format!("{tab}/json")])
        .chain(["metrics", "logs/text", ""].map(String::from))
    {
        let (status, text) = get(&format!("{ui}{path}"));
        assert!(status == 401 && !text.contains(secret) && !text.contains("master"), "{path}: {text}");
    }

    let Some(browser) = Browser::new(&cluster) else { return };
    browser.open(&format!("{ui}workers"));
    browser.fill("token", "wrong\n");
    browser.await_text("main", "That is not the token");
    let after_wrong_token = browser.eval("location.href");
    browser.fill("token", &(token(&cluster, "tracker") + "\n"));
    browser.await_text("#workers", secret);
    assert!(browser.errors().iter().all(|error| error.contains("401")));
    browser.click("Peers");
    browser.await_text("#peers", secret);
    assert_eq!((browser.eval("location.pathname"), browser.errors()), (json!("/strew/ctl/peers"), vec![]));
    // A form on another site could send the cookie.
    assert_eq!(
        browser.eval("fetch('applications/x/kill', { method: 'POST' }).then(response => response.status)"),
        403
    );

    browser.click("Sign out");
    browser.await_text("main", "needs its token");
    browser.open(after_wrong_token.as_str().unwrap());
    browser.fill("token", &(token(&cluster, "tracker") + "\n"));
    browser.await_text("h1", "Broadcasts");
}

#[test]
fn a_tab_from_outside_attaches_and_detaches() {
    let cluster = Cluster::empty();
    let line = "tracker --key keys/tracker.pem --data-dir tracker --host 127.0.0.1 --port 0";
    let daemon = cluster.start(&mut cluster.command_of(&example("hello_tab"), line));
    let ui = daemon.await_log("web UI at ");
    wait_until("it is attached", || get(&format!("{ui}peers")).1.contains(">Hello<"));
    assert!(get(&format!("{ui}hello?name=<b>")).1.contains("Hello, &lt;b&gt;"));
    assert_eq!(data(&format!("{ui}hello"))["name"], "world");
    let statuses =
        || ["hello", "hello/json", "static/hello/hello.css"].map(|path| get(&format!("{ui}{path}")).0);
    let detach = || {
        request(
            "POST",
            &format!("{ui}hello/detach"),
            &[("authorization", &format!("Bearer {}", token(&cluster, "tracker")))],
        )
        .0
    };
    assert_eq!((statuses(), detach()), ([200; 3], 200));
    assert_eq!((statuses(), detach()), ([404; 3], 404));
    assert!(!get(&format!("{ui}peers")).1.contains(">Hello<"));
}

pub fn sample(metrics: &str, series: &str) -> f64 {
    let found = metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok());
    found.unwrap_or_else(|| panic!("no {series} in {metrics}"))
}

#[test]
fn metrics_count_what_happened_and_pass_promtool() {
    let mut cluster = with_workers(Cluster::empty(), 0);
    let scrape = |cluster: &Cluster, daemon| get(&(url(cluster, daemon) + "metrics")).1;
    let series_before = scrape(&cluster, "tracker").lines().count();
    cluster.start_node("w1", &(worker_line("w1") + " --zone east --metrics-port 0"));
    cluster.run("workers --wait 1").ok();
    cluster.file("near", 100_000);
    cluster.file("far", 200_000);
    cluster.run("send near --to all --zone east").ok();
    cluster.run("send far --to all --zone west").ok();
    let open = format!("http://127.0.0.1:{}/", cluster.daemon("w1").await_log("metrics on port "));
    let worker = get(&format!("{open}metrics")).1;
    for (zone, bytes) in [("same", 100_000.0), ("other", 200_000.0)] {
        assert!((bytes..bytes * 1.5).contains(&sample(
            &worker,
            &format!("strew_block_bytes_total{{direction=\"received\",zone=\"{zone}\"}}")
        )));
    }
    assert_eq!(sample(&worker, "strew_store_bytes{place=\"dest\"}"), 300_000.0);
    start_app(&cluster, "true", "");
    let master = scrape(&cluster, "tracker");
    assert_eq!(sample(&master, "strew_applications{state=\"RUNNING\"}"), 1.0);
    assert_eq!(sample(&master, "strew_cluster_cores{state=\"free\"}"), 1.0);
    assert_eq!(master.lines().count(), series_before);

    assert_eq!(
        ["healthz", "readyz", "status", "logs/text"].map(|path| get(&format!("{open}{path}")).0),
        [200, 200, 404, 404]
    );
    cluster.stop("tracker");
    wait_until("it is not ready", || get(&format!("{open}readyz")).0 == 503);
    let Some(promtool) = program("promtool") else { return skip("promtool") };
    for metrics in [master, worker] {
        fs::write(cluster.path("metrics"), metrics).unwrap();
        cluster
            .start(
                Command::new(&promtool)
                    .args(["check", "metrics"])
                    .stdin(fs::File::open(cluster.path("metrics")).unwrap()),
            )
            .wait()
            .ok();
    }
}

#[test]
fn logs_can_be_json() {
    let cluster = Cluster::empty();
    let daemon = cluster.spawn(
        "tracker --key keys/tracker.pem --data-dir tracker --host 127.0.0.1 --port 0 --log-format json",
    );
    daemon.await_log("listening on");
    daemon.signal(Signal::TERM);
    let lines: Value =
        daemon.wait().ok().stderr.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect();
    assert!(
        lines[0]["level"] == "INFO" && lines[0]["message"].as_str().unwrap().starts_with("web UI at"),
        "{lines}"
    );
}

#[test]
fn the_demo_has_a_broadcast_to_watch() {
    let cluster = Cluster::empty();
    cluster.file("file", 1000);
    let demo = cluster.spawn("demo file --peers 2 --stay");
    let page = demo.await_log("spread at ");
    wait_until("it is listed", || data(&page).to_string().contains("demo/slow.bin"));
    let token = fs::read_to_string(demo.await_log("ask for the token in ")).unwrap();
    let kill = page.replace("broadcasts", "applications/1/kill");
    let (status, text) = request("POST", &kill, &[("authorization", &format!("Bearer {}", token.trim()))]);
    assert!(status == 404 && text.contains("there is no application"), "{text}");
    demo.signal(Signal::INT);
    demo.wait().ok();
}
