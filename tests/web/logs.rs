//! Reading an application's log in a browser.

use std::fs;

use super::{data, get, start_app, url};
use crate::{
    browser::Browser,
    cluster::{Cluster, wait_until},
    deploy::{with_workers, worker_line},
};

fn log_page(cluster: &Cluster, daemon: &str, app: &str) -> String {
    format!("{}logs/{app}/rank-0.1/stdout", url(cluster, daemon))
}

#[test]
fn a_log_follows_unless_it_is_being_read_and_outlives_its_worker() {
    let mut cluster = with_workers(Cluster::empty(), 1);
    let Some(browser) = Browser::new(&cluster) else { return };
    let steps =
        "for step in 1 2 3; do until [ -e $TOP/go$step ]; do sleep 0.05; done; seq -f $step-%g 200; done";
    let app = start_app(&cluster, &format!("({steps}) & true"), "--name train");
    let page = log_page(&cluster, "tracker", &app);
    browser.open(&page);
    assert_eq!(browser.text("h1"), "train rank 0 on w1 RUNNING");
    let on_log = |script: &str| browser.eval(&format!("(log => {script})(document.querySelector('pre'))"));
    let await_at_end = |line: &str| {
        browser.await_text("pre", line);
        assert_eq!(
            on_log("log.scrollTop > 0 && log.scrollHeight - log.scrollTop - log.clientHeight < 2"),
            true
        );
    };
    let write_unseen = |step: u32| {
        cluster.file(&format!("go{step}"), 0);
        wait_until("it is written", || data(&page).to_string().contains(&format!("{step}-200")));
        browser.eval("refresh()");
        wait_until("it says that it stands still", || browser.shows(".held .hint"));
        assert!(!browser.text("pre").contains(&format!("{step}-200")));
    };

    cluster.file("go1", 0);
    await_at_end("1-200");
    on_log("log.scrollTop = 100");
    write_unseen(2);
    assert_eq!(on_log("log.scrollTop"), 100);
    on_log("log.scrollTop = log.scrollHeight");
    await_at_end("2-200");
    on_log("getSelection().setBaseAndExtent(log.firstChild, 0, log.firstChild, 5)");
    write_unseen(3);
    assert_eq!(browser.eval("getSelection().toString()"), "ready");
    browser.eval("getSelection().removeAllRanges()");
    await_at_end("3-200");

    cluster.kill("w1");
    browser.await_text("#remark", "The log is on w1, which is out of touch since 20");
    assert!(browser.text("h1").contains("silent for ") && browser.text("pre").ends_with("3-200\n"));
    assert_eq!(["json", "text"].map(|form| get(&format!("{page}/{form}")).0), [503; 2]);
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn a_log_is_readable_on_each_page_is_downloaded_whole_and_says_when_it_is_gone() {
    let cluster = with_workers(Cluster::empty(), 1);
    let Some(browser) = Browser::new(&cluster) else { return };
    let line = |number: u32| format!("{number} шаг 日本語 🙂{}\n", "я".repeat(number as usize % 7));
    let coloured = String::from_iter((0..120_000).map(|number| format!("\x1b[1;32m{}\x1b[0m", line(number))));
    assert!(coloured.len() > 5_000_000);
    fs::write(cluster.path("output"), &coloured).unwrap();
    let app = start_app(&cluster, "cat $TOP/output", "");
    let written = coloured + "ready\n";
    let readable = String::from_iter((0..120_000).map(line)) + "ready\n";
    let page = log_page(&cluster, "tracker", &app);
    browser.open(&page);
    let turn = |link: &str| {
        let before = browser.text(".pager .muted");
        browser.click(link);
        wait_until("the page has turned", || {
            ![before.as_str(), ""].contains(&browser.text(".pager .muted").as_str())
        });
        browser.text("pre")
    };
    let last = browser.text("pre");
    let before_last = turn("Earlier");
    assert!(before_last.len() > 50_000 && readable.ends_with(&format!("\n{before_last}{last}")));
    let first = turn("First");
    let second = turn("Later");
    assert!(second.len() > 50_000 && second.ends_with('\n') && readable.starts_with(&(first + &second)));

    browser.click("Download all");
    assert!(browser.download(&format!("{app}-rank-0.1-stdout.txt")) == written.as_bytes());
    assert!(get(&(log_page(&cluster, "w1", &app) + "/text")).1 == written);
    assert_eq!(get(&format!("{page}/text?offset=7&length=8")).1, "0 шаг");
    assert_eq!(get(&format!("{page}/text?length=6")).1, "ready\n");

    cluster.run(&format!("kill {app}")).ok();
    browser.click("Follow");
    browser.await_text("h1", "KILLED");
    fs::remove_dir_all(cluster.path("w1/data/work").join(&app)).unwrap();
    browser.await_text("[data-log]", "This log has been removed");
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn a_download_says_what_has_been_rolled_away() {
    let mut cluster = with_workers(Cluster::empty(), 0);
    cluster.start_node("w1", &(worker_line("w1") + " --max-log-size 4K"));
    cluster.run("workers --wait 1").ok();
    let app = start_app(&cluster, "seq 100000 109999", "");
    let (_, text) = get(&(log_page(&cluster, "tracker", &app) + "/text"));
    let (notice, kept) = text.split_once('\n').unwrap();
    assert!(notice.starts_with(&format!("[strew: {} bytes are missing", 70_006 - kept.len())), "{notice}");
    assert!(kept.ends_with("109999\nready\n"));
}
