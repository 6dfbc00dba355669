//! The master's pages.

use super::{gauge, start_app, token, url};
use crate::{
    browser::Browser,
    cluster::{Cluster, wait_until},
    deploy::{script, with_workers},
};

#[test]
fn a_drained_worker_stays_in_the_totals_and_a_killed_one_has_one_state() {
    let mut cluster = with_workers(Cluster::empty(), 2);
    let Some(browser) = Browser::new(&cluster) else { return };
    start_app(&cluster, "true", "--to w1");
    cluster.run("drain w1").ok();
    cluster.run(&script(&cluster, "true", "--detach --gang --executors 3")).ok();
    browser.open(&format!("{}workers", url(&cluster, "tracker")));
    let cores = || ["Cores", "Used", "Free", "Unavailable"].map(|name| browser.stats(name)[0].clone());
    assert_eq!(cores(), ["4", "1", "2", "1"]);
    assert_eq!(gauge(&cluster, "tracker", "strew_cluster_cores{state=\"used\"}"), 1.0);
    browser.click("Applications");
    browser.await_text("#running", "waiting for room for 1 more of 3 executors (1 core each); w1 is drained");

    cluster.kill("w1");
    for (tab, table) in [("Workers", "workers"), ("Peers", "peers"), ("Executors", "executors")] {
        browser.click(tab);
        browser.await_text(&format!("#{table} .badge"), "silent for ");
        assert!(browser.cells(table, "Remark")[0].contains("out of touch since 20"));
    }
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn the_focus_stays_on_its_job_and_the_question_names_that() {
    let cluster = with_workers(Cluster::empty(), 2);
    let Some(browser) = Browser::new(&cluster) else { return };
    let first = start_app(&cluster, "true", "--name first --executors 2");
    browser.open(&format!("{}applications", url(&cluster, "tracker")));
    let focused_row = || browser.eval("document.activeElement.closest('tr')?.dataset.id");
    browser.eval("document.querySelector('td a').focus()");
    start_app(&cluster, "true", "--name second");
    browser.await_cells("running", "Name", &["second", "first"]);
    assert_eq!(focused_row(), first);
    browser.eval("document.activeElement.closest('tr').querySelector('button').focus()");
    start_app(&cluster, "true", "--name third");
    browser.await_cells("running", "Name", &["third", "second", "first"]);
    assert_eq!(focused_row(), first);

    browser.eval("document.activeElement.click()");
    assert_eq!(browser.text("#question"), format!("Kill first ({first})?"));
    browser.fill("token", &(token(&cluster, "tracker") + "\n"));
    browser.await_cells("finished", "State", &["KILLED"]);
    assert_eq!(browser.cells("finished", "Executors"), ["2"]);
    browser.click(&first);
    wait_until("its page is open", || browser.stats("Executors") == ["2"]);
    assert_eq!(
        browser.texts("#processes th"),
        ["Process", "Attempt", "State", "Worker", "Books", "Logs", "Remark"]
    );
    browser.fill("processes-filter", "rank 1");
    browser.await_cells("processes", "Process", &["rank 1"]);

    browser.click("Sign out");
    browser.await_text("h1", "Broadcasts");
    assert_eq!(browser.eval("sessionStorage.length"), 0);
    assert_eq!(browser.errors(), [""; 0]);
}
