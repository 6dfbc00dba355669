//! What the tracker concludes from the nodes' measurements: the limit of a send, and racks that have no labels.

use std::{collections::BTreeMap, fs};

use serde_json::json;

use crate::{
    cluster::{Cluster, column, noise, wait_until},
    network::Network,
};

#[test]
fn send_names_the_node_whose_max_download_is_the_limit_also_with_two_transfers() {
    let mut cluster = Cluster::new(2);
    cluster.start_peer("slow", "--max-download 500KB/s");
    cluster.await_peers(3);
    cluster.file("one", 1 << 20);
    cluster.file("two", 1 << 20);
    for send in ["one", "two"].map(|name| cluster.spawn(&format!("send {name} --to all"))) {
        let report = send.wait().ok().stdout;
        assert!(report.contains("limit    --max-download on slow\n"), "{report}");
    }
}

#[test]
fn peers_shows_the_racks_behind_a_scarce_uplink() {
    let mut cluster = Cluster::empty();
    let Some(mut network) = Network::new(&mut cluster) else { return };
    cluster.start_tracker("");
    let shape = |device: &str, mbit: u32| {
        format!("tc qdisc add dev {device} root tbf rate {mbit}mbit burst 80kb latency 40ms")
    };
    let nodes = ["a1", "a2", "a3", "b1", "b2", "b3"];
    for node in nodes {
        network.start_node(&mut cluster, node, &Cluster::peer_line(node));
    }
    for rack in ["a", "b"] {
        let steps = [
            format!("ip link add rack-{rack} up type bridge"),
            format!("ip link add up-{rack} up master rack-{rack} type veth peer name down-{rack}"),
            format!("ip link set down-{rack} master eth0 up"),
            format!("for n in 1 2 3; do ip link set {rack}$n master rack-{rack}; done"),
            shape(&format!("up-{rack}"), 4),
            shape(&format!("down-{rack}"), 4),
        ];
        network.run("hub", &steps.join(" && "));
    }
    cluster.await_peers(nodes.len());
    assert_eq!(column(&cluster.json("peers"), "rack"), json!([null, null, null, null, null, null]));

    let mut sends = 0;
    wait_until("the racks are found", || {
        sends += 1;
        fs::write(cluster.path("data"), noise(&sends.to_string(), 2 << 20)).unwrap();
        cluster.run("send data --to all").ok();
        column(&cluster.json("peers"), "rack") == json!([1, 1, 1, 2, 2, 2])
    });
    let table = cluster.run("peers").ok().stdout;
    let rows = table.lines().skip(1).map(|row| Vec::from_iter(row.split_whitespace()));
    let zones: BTreeMap<_, _> = rows.map(|cells| (cells[0], cells[3])).collect();
    assert_eq!([zones["a1"], zones["b3"]], ["(rack-1)", "(rack-2)"]);

    // No browser can reach the hub.
    let ui = cluster.daemon("tracker").await_log("web UI at ");
    let page = cluster.path("page");
    network.run("hub", &format!("curl -sSf --noproxy '*' -o {} {ui}peers", page.display()));
    let page = fs::read_to_string(page).unwrap();
    assert_eq!(
        ["(rack-1)", "(rack-2)"].map(|rack| page.matches(&format!(">{rack}<")).count()),
        [3, 3],
        "{page}"
    );
    assert!(page.contains("racks that were found by measuring"), "{page}");
}
