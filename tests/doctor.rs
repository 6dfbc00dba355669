//! `doctor`, on a sound cluster and on broken ones.

use std::net::UdpSocket;

use serde_json::{Value, json};
use strew_protocol::control::{Join, Order, Report, Trouble};
use strew_transport::{endpoint::Endpoint, keys::Key, session::Session};
use tokio::runtime::Runtime;

use crate::{
    cluster::{Cluster, program, skip},
    network::Network,
    samples,
};

/// The exit code, and each finding as `RESULT CHECK: TEXT`.
fn doctor(cluster: &Cluster, flags: &str) -> (i32, String) {
    let ended = cluster.run(&format!("doctor --json {flags}"));
    let line = |found: &Value| {
        assert!(
            found["remedy"].is_string() || found["result"] == "ok" || found["result"] == "skipped",
            "{found}"
        );
        format!("{} {}: {}\n", found["result"], found["check"], found["text"]).replace('"', "")
    };
    (ended.code.unwrap(), ended.json()["checks"].as_array().unwrap().iter().map(line).collect())
}

#[track_caller]
fn says((code, found): (i32, String), wanted_code: i32, wanted: &[&str]) {
    assert!(code == wanted_code && wanted.iter().all(|line| found.contains(line)), "{code}\n{found}");
}

#[test]
fn keys_trackers_and_nodes_are_checked() {
    let mut cluster = Cluster::new(3);
    says(
        doctor(&cluster, ""),
        0,
        &[
            "ok key",
            "ok tracker",
            "ok udp: 9 paths",
            "ok mtu",
            " buffers",
            "ok clock",
            "ok versions",
            " disk",
        ],
    );
    says(doctor(&cluster, "--key keys/peer.pem"), 0, &["skipped nodes", "ok udp: 3 paths"]);
    says(doctor(&cluster, "--key missing.pem"), 1, &["failed key: cannot read"]);
    cluster.run("init other").ok();
    says(doctor(&cluster, "--key other/admin.pem"), 1, &["failed tracker", "do not trust each other"]);

    cluster.run("key issue keys/short.pem --role peer --lifetime 3d --ca keys/ca.key").ok();
    cluster.start_node("n4", &Cluster::peer_line("n4").replace("peer.pem", "short.pem"));
    cluster.await_peers(4);
    cluster.stop("n1");
    says(
        doctor(&cluster, ""),
        1,
        &["failed nodes: n1: down", "warning key: n4: the key expires within 3 days"],
    );
}

#[test]
fn a_closed_port_a_narrow_path_and_a_wrong_clock_are_named() {
    let mut cluster = Cluster::empty();
    let Some(mut network) = Network::new(&mut cluster) else { return };
    let Some(faketime) = program("faketime") else { return skip("faketime") };
    cluster.start_tracker("");
    for name in ["n1", "n2"] {
        network.start_node(&mut cluster, name, &Cluster::peer_line(name).replace("--port 0", "--port 7441"));
    }
    let preload = std::process::Command::new(faketime)
        .args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"])
        .output()
        .unwrap()
        .stdout;
    let wrapper = format!(
        "{} env LD_PRELOAD={} FAKETIME=+2h FAKETIME_DONT_FAKE_MONOTONIC=1",
        network.wrapper("hub"),
        String::from_utf8(preload).unwrap()
    );
    cluster.through(&wrapper, |cluster| cluster.start_peer("ahead", ""));
    cluster.await_peers(3);
    let filter = |host, rule| {
        network.run(host, &format!("echo 'table inet t {{ chain c {{ type filter hook input priority 0; {rule} drop; }}; }}' | nft -f -"))
    };
    filter("n1", "udp dport 7441 udp sport != 7440");
    network.run("hub", "ip link set n2 mtu 1300 && ip link set eth0 mtu 1500");
    says(
        doctor(&cluster, ""),
        1,
        &[
            "failed udp: n1: not reached",
            "warning mtu",
            "warning clock: ahead: the clock is 120 minutes ahead",
        ],
    );
}

#[test]
fn a_nodes_troubles_are_shown_by_status_and_doctor() {
    let cluster = Cluster::new(1);
    assert!(cluster.json("status").get("troubles").is_none());
    let runtime = Runtime::new().unwrap();
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let _session = runtime.block_on(async {
        let endpoint = Endpoint::client(&Key::read(&cluster.path("keys/peer.pem")).unwrap()).unwrap();
        let mut session = Session::connect(&endpoint, &cluster.address.parse().unwrap(), None).await.unwrap();
        let join = samples::join(strew_transport::prove(&samples::signer(), &session.connection));
        session.send(&Report::Join(Join { address: socket.local_addr().unwrap(), ..join }.into()));
        session.send(&Report::Troubles(vec![
            Trouble { text: "it is read-only".into(), is_over: false },
            Trouble { text: "it was full".into(), is_over: true },
        ]));
        session.send(&Report::Status);
        while !matches!(session.next().await.unwrap(), Order::Status(_)) {}
        session
    });
    let text = cluster.run("status").ok().stdout;
    assert!(
        text.contains("rogue: it is read-only") && text.contains("rogue: earlier, it was full"),
        "{text}"
    );
    assert_eq!(
        cluster.json("status")["troubles"][1],
        json!({ "name": "rogue", "text": "it was full", "over": true })
    );
    let findings = ["failed health: rogue: it is read-only", "warning health: rogue: it was full"];
    says(doctor(&cluster, "--key keys/peer.pem"), 1, &findings);
}
