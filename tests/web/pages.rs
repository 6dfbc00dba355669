//! What all pages do: notices, sorting, and narrow windows.

use rustix::process::Signal;

use super::{MASTER_TABS, WORKER_TABS, data, start_app, url};
use crate::{
    browser::Browser,
    cluster::{Cluster, free_ports, wait_until},
    deploy::with_workers,
    servers::start_nginx,
};

#[test]
fn a_notice_is_seen_from_anywhere_and_goes_when_the_daemon_is_back() {
    let mut cluster = Cluster::empty();
    let Some(browser) = Browser::new(&cluster) else { return };
    let [ui_port] = free_ports();
    let flags = format!("--webui-port {ui_port}");
    cluster.address = cluster.start_leader("master", "tracker", "", &flags);
    let mut cluster = with_workers(cluster, 1);
    let proxy =
        format!("location / {{ proxy_pass http://127.0.0.1:{ui_port}; proxy_set_header Host $http_host; }}");
    let Some((_nginx, port)) = start_nginx(&cluster, &proxy) else { return };
    start_app(&cluster, "true", "--name train");
    browser.resize(400, 400);
    browser.open(&format!("http://127.0.0.1:{port}/applications"));
    browser.eval("window.isFirstLoad = true");
    let await_notice = |text: &str| {
        browser.await_text("#notice", text);
        assert!(browser.eval("scrollY > 100") == true && browser.shows("#notice"));
        assert_eq!(browser.cells("running", "Name"), ["train"]);
    };
    let await_recovery = || wait_until("the notice has gone", || browser.text("#notice").is_empty());

    browser.click("Kill");
    browser.fill("token", "wrong\n");
    await_notice("That is not the token.");
    cluster.daemon("tracker").signal(Signal::STOP);
    await_notice("The daemon does not answer.");
    cluster.daemon("tracker").signal(Signal::CONT);
    await_recovery();
    cluster.stop("tracker");
    await_notice("A proxy says 502.");
    cluster.start_leader("master", "tracker", &cluster.address.clone(), &flags);
    await_recovery();
    assert_eq!(browser.eval("window.isFirstLoad"), true);
    assert_eq!(browser.errors_but_failed_requests(), [""; 0]);
}

#[test]
fn sorting_keeps_the_scroll_the_focus_and_the_pause() {
    let cluster = Cluster::new(3);
    let Some(browser) = Browser::new(&cluster) else { return };
    browser.resize(1280, 240);
    browser.open(&format!("{}peers?peers-sort=name", url(&cluster, "tracker")));
    browser.click("Pause");
    browser.eval("scrollTo(0, 150)");
    browser.click("Name");
    browser.await_cells("peers", "Name", &["n3", "n2", "n1"]);
    let state = "[scrollY, document.activeElement.textContent, document.getElementById('pause').ariaPressed, location.search]";
    assert_eq!(browser.eval(state), serde_json::json!([150, "Name", "true", "?peers-sort=-name"]));
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn no_page_is_wider_than_its_window() {
    let mut cluster = with_workers(Cluster::empty(), 2);
    let Some(browser) = Browser::new(&cluster) else { return };
    let long = "a-name-that-goes-on/".repeat(8) + &"x".repeat(120);
    cluster.run("limit all --max-upload 1Gbit --max-download 1Gbit").ok();
    cluster.stop("w2");
    cluster.file("file", 1000);
    cluster.run(&format!("send file --to all --dest {long} -m {long}")).fails(3, "");
    let app = start_app(&cluster, "true", &format!("--name {}", "y".repeat(100)));
    let master = url(&cluster, "tracker");
    let broadcast = data(&format!("{master}broadcasts"))["finished"][1]["id"].as_str().unwrap().to_owned();
    let details = [
        format!("broadcasts/{broadcast}"),
        format!("applications/{app}"),
        format!("logs/{app}/rank-0.1/stdout"),
    ];
    let of_master =
        MASTER_TABS.into_iter().chain(details.iter().map(String::as_str)).map(|path| master.clone() + path);
    let overflows = "[document.documentElement, ...document.querySelectorAll('.scroll')].some(box => box.scrollWidth > box.clientWidth)";
    for page in of_master.chain(WORKER_TABS.map(|path| url(&cluster, "w1") + path)) {
        browser.open(&page);
        for width in [1280, 800, 360] {
            browser.resize(width, 800);
            assert_eq!(browser.eval(overflows), false, "{page} at {width} px");
        }
    }
    browser.open(&format!("{master}storage"));
    assert_eq!(browser.cells("versions", "Missing on"), ["w2the node is down"]);
    assert_eq!(browser.errors(), [""; 0]);
}
