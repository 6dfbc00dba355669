//! `peer --tcp`.

use std::net::TcpListener;

use rustix::process::Signal;

use crate::{
    cluster::{BLOCK, Build, Cluster, Process, free_ports, has_released, noise, wait_until},
    network::Network,
    web::{get, sample},
};

const FLAGS: &str = "--tcp --metrics-port 0";

/// A send that goes on for as long as a test needs it.
struct Pipe {
    send: Process,
    fed: Vec<u8>,
}

impl Pipe {
    fn start(cluster: &Cluster, flags: &str) -> Self {
        let send = cluster.spawn_piped(&format!("send - --dest data --to all --block-size 16K {flags}"));
        Self { send, fed: Vec::new() }
    }

    fn feed_until(&mut self, what: &str, mut condition: impl FnMut(&Process) -> bool) {
        wait_until(what, || {
            let bytes = noise(&self.fed.len().to_string(), 12 * BLOCK);
            self.send.feed(&bytes);
            self.fed.extend(bytes);
            condition(&self.send)
        });
    }

    fn arrives_on(self, cluster: &Cluster, nodes: &[&str]) {
        self.send.wait().ok();
        assert!(nodes.iter().all(|node| cluster.holds(node, "data", &self.fed)));
    }
}

fn metric(cluster: &Cluster, node: &str, series: &str) -> f64 {
    let port = cluster.daemon(node).await_log("metrics on port ");
    sample(&get(&format!("http://127.0.0.1:{port}/metrics")).1, series)
}

fn tcp_bytes(cluster: &Cluster, node: &str) -> f64 {
    metric(cluster, node, "strew_tcp_bytes_total")
}

#[test]
fn blocks_take_tcp_from_the_sender_and_between_peers_and_a_peer_without_the_flag_takes_none() {
    let mut cluster = Cluster::new(0);
    cluster.start_peer("n1", FLAGS);
    cluster.start_peer("n2", FLAGS);
    cluster.await_peers(2);
    let mut pipe = Pipe::start(&cluster, "--strategy chain");
    let is_relaying = |node| {
        let received = metric(&cluster, node, r#"strew_block_bytes_total{direction="received",zone="same"}"#);
        tcp_bytes(&cluster, node) > 1.2 * received.max(4e6)
    };
    pipe.feed_until("one peer both gets and passes on over TCP", |_| is_relaying("n1") || is_relaying("n2"));
    pipe.arrives_on(&cluster, &["n1", "n2"]);

    cluster.start_peer("plain", "--metrics-port 0");
    cluster.await_peers(3);
    let before = tcp_bytes(&cluster, "n1");
    let mut pipe = Pipe::start(&cluster, "");
    pipe.feed_until("the swarm uses TCP", |_| tcp_bytes(&cluster, "n1") > before + 2e6);
    pipe.arrives_on(&cluster, &["n1", "n2", "plain"]);
    assert_eq!(tcp_bytes(&cluster, "plain"), 0.0);
    assert!(!cluster.daemon("n1").log().contains("TCP"));
}

#[test]
fn a_port_that_another_program_has_leaves_quic() {
    let mut cluster = Cluster::new(0);
    let [port] = free_ports();
    let _other = TcpListener::bind(("127.0.0.1", port)).unwrap();
    cluster.start_node("n1", &Cluster::peer_line("n1").replace("--port 0", &format!("--tcp --port {port}")));
    cluster.await_peers(1);
    let bytes = cluster.file("data", 17 << 20);
    cluster.run("send data --to all").ok();
    assert!(cluster.holds("n1", "data", &bytes));
    cluster.daemon("n1").await_log("cannot listen on TCP port");
}

#[test]
fn a_firewall_that_drops_tcp_at_once_or_midway_leaves_quic() {
    for passed_bytes in [0, 2_000_000] {
        let mut cluster = Cluster::empty();
        let Some(mut network) = Network::new(&mut cluster) else { return };
        cluster.start_tracker("");
        network.start_node(&mut cluster, "n1", &(Cluster::peer_line("n1") + " --tcp"));
        let rule = format!("meta l4proto tcp quota over {passed_bytes} bytes drop");
        let chain = format!("chain input {{ type filter hook input priority 0; {rule}; }}");
        network.run("n1", &format!("echo 'table inet cut {{ {chain}; }}' | nft -f -"));
        cluster.await_peers(1);
        let mut pipe = Pipe::start(&cluster, "--stall-timeout 60s");
        pipe.feed_until("TCP is given up", |send| send.log().contains("so blocks go over QUIC"));
        pipe.arrives_on(&cluster, &["n1"]);
    }
}

#[test]
fn revoking_the_senders_key_ends_its_lanes() {
    let mut cluster = Cluster::new(0);
    cluster.start_peer("n1", FLAGS);
    cluster.await_peers(1);
    cluster.run("key issue stolen.pem --role admin --ca keys/ca.key").ok();
    let port = cluster.json("peers")[0]["address"].as_str().unwrap().rsplit(':').next().unwrap().to_owned();
    let established = format!("0100007F:{:04X} 0100007F:", port.parse::<u16>().unwrap());
    let has_lane = || {
        let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
        table.lines().any(|line| line.contains(&established) && line.split_whitespace().nth(3) == Some("01"))
    };
    let mut pipe = Pipe::start(&cluster, "--key stolen.pem");
    pipe.feed_until("it uses TCP", |_| tcp_bytes(&cluster, "n1") > 0.0);
    assert!(has_lane());
    // A thief would not obey the tracker.
    pipe.send.signal(Signal::STOP);
    cluster.run("key revoke stolen.pem").ok();
    wait_until("the lane is closed", || !has_lane());
}

#[test]
fn released_peers_and_senders_are_offered_no_tcp() {
    if !has_released() {
        return;
    }
    let mut cluster = Cluster::new(0);
    cluster.start_peer("new", FLAGS);
    cluster.using(Build::Released, |cluster| cluster.start_peer("old", ""));
    cluster.await_peers(2);
    let bytes = cluster.file("data", 17 << 20);
    cluster.using(Build::Released, |cluster| cluster.run("send data --to all").ok());
    assert!(cluster.holds("new", "data", &bytes) && cluster.holds("old", "data", &bytes));
    assert_eq!(tcp_bytes(&cluster, "new"), 0.0);
    assert!(metric(&cluster, "new", r#"strew_block_bytes_total{direction="sent",zone="same"}"#) > 0.0);
}
