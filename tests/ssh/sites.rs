//! ssh as sites really have it: jump hosts, configurations for people, and senders that UDP does not reach.

use std::fs;

use serde_json::json;

use super::Site;
use crate::{
    cluster::{column, snapshot, wait_until},
    network::HUB,
};

const DROP_UDP: &str =
    "table inet t { chain c { type filter hook input priority 0; iifname != lo meta l4proto udp drop; }; }";

#[test]
fn a_jump_host_with_default_limits_loses_no_host() {
    let Some(site) = Site::with_settings(&[true; 2], "", "MaxStartups 100") else { return };
    let bytes = site.cluster.file("data", 1000);
    let target = site.address("cn2");
    site.configure(&format!("Host far*\nHostName {target}\nProxyJump cn1\n"));
    site.send("data --ssh far[1-32]", "disk/data").wait().ok();
    assert!(site.cluster.read("cn2/disk/data") == Some(bytes));
    assert!(!site.servers[0].log().contains("MaxStartups"));
}

#[test]
fn a_dropped_login_is_tried_again_and_a_refused_key_is_not() {
    let Some(site) = Site::with_settings(&[true], "MaxStartups 2", "") else { return };
    site.cluster.file("data", 1000);
    site.configure(&format!("Host near*\nHostName {}\n", site.address("cn1")));
    let sent =
        site.send("data --ssh near[1-6],stranger@cn1", "disk/data").wait().fails(3, "Permission denied");
    assert_eq!(column(&sent.json()["targets"], "ok"), json!([false, true, true, true, true, true, true]));
    let log = site.servers[0].log();
    assert!(log.contains("MaxStartups") && log.matches("Invalid user stranger").count() == 1, "{log}");
}

#[test]
fn settings_for_interactive_logins_do_no_harm() {
    let Some(site) = Site::with_settings(&[true], "Port 2222", "") else { return };
    let bytes = site.cluster.file("data", 1000);
    site.configure(
        "IgnoreUnknown UseKeychain\nHost cn1\nUseKeychain yes\nRemoteCommand tmux attach\nRequestTTY force\nSessionType none\n\
         StdinNull yes\nLocalForward 8888 localhost:1\nLocalForward 8888 localhost:2\nRemoteForward 2222 localhost:1\n\
         ExitOnForwardFailure yes\nPermitLocalCommand yes\nLocalCommand touch ran\nControlMaster auto\nControlPath socket\n\
         ControlPersist 10\nPort 9\n",
    );
    site.send("data --ssh cn1:2222", "disk/data").wait().ok();
    assert!(site.cluster.read("cn1/disk/data") == Some(bytes));
    assert!(!site.cluster.path("ran").exists() && !site.cluster.path("socket").exists());
}

#[test]
fn content_crosses_ssh_once_if_udp_does_not_reach_the_sender() {
    const SIZE: usize = 16 << 20;
    let Some(site) = Site::new(&[true; 3]) else { return };
    let cluster = &site.cluster;
    site.network.run("hub", &format!("echo '{DROP_UDP}' | nft -f -"));
    let sent_bytes = || {
        let devices = fs::read_to_string(format!("/proc/{}/net/dev", site.network.id("hub"))).unwrap();
        let counts = devices.split("eth0:").nth(1).unwrap();
        counts.split_whitespace().nth(8).unwrap().parse::<usize>().unwrap()
    };
    let mut bytes = cluster.file("tree/large", SIZE);
    cluster.file("tree/small", 100);
    let sent = site.send("tree --ssh cn[1-3]", "disk/tree").wait().ok();
    assert!(sent.stderr.contains("No UDP passes between cn1 and this machine"));
    let first = sent_bytes();
    assert!((SIZE..SIZE * 3 / 2).contains(&first), "{first}");

    bytes.insert(5 << 20, 7);
    fs::write(cluster.path("tree/large"), bytes).unwrap();
    site.send("tree --ssh cn[1-3] --update --relay", "disk/tree").wait().ok();
    assert!(sent_bytes() - first < SIZE / 10, "{}", sent_bytes() - first);
    for host in ["cn1", "cn2", "cn3"] {
        assert_eq!(snapshot(&cluster.path(host).join("disk/tree")), snapshot(&cluster.path("tree")));
        assert_eq!(site.left(host), ["tree"]);
        wait_until("the relay has left", || site.guests(host).is_empty());
    }
}

#[test]
fn hosts_that_let_only_answers_in_from_the_sender_are_relayed() {
    let Some(site) = Site::new(&[true; 2]) else { return };
    let bytes = site.cluster.file("data", 1000);
    let rule =
        format!("type filter hook input priority 0; ip saddr {HUB} meta l4proto udp ct state new drop;");
    site.network.run("cn2", &format!("echo 'table inet t {{ chain c {{ {rule} }}; }}' | nft -f -"));
    let sent = site.send("data --ssh cn[1-2]", "disk/data").wait().ok();
    assert!(sent.stderr.contains("No UDP passes between cn2 and this machine"));
    assert!(
        site.cluster.read("cn1/disk/data") == Some(bytes.clone())
            && site.cluster.read("cn2/disk/data") == Some(bytes)
    );
}

#[test]
fn a_host_behind_its_own_firewall_does_not_become_the_relay() {
    let Some(site) = Site::new(&[true; 3]) else { return };
    let bytes = site.cluster.file("data", 1000);
    site.network.run("cn1", &format!("echo '{DROP_UDP}' | nft -f -"));
    let sent =
        site.send("data --ssh cn[1-3] --relay", "disk/data").wait().fails(3, "to cn1: it cannot reach");
    assert_eq!(column(&sent.json()["targets"], "ok"), json!([false, true, true]));
    assert!(site.cluster.read("cn3/disk/data") == Some(bytes));
}
