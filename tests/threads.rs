//! Machines with many cores.

use std::{
    fs,
    net::{SocketAddr, UdpSocket},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use crate::cluster::{BLOCK, Cluster, Process, noise, wait_until};

/// One reader waits for more input while the others have blocks to pass on.
#[test]
fn no_reader_holds_up_the_blocks_that_others_have_read() {
    let mut cluster = Cluster::new(1);
    let bytes = noise("stream", 40 * BLOCK);
    let line = "send - --dest data --to all --block-size 16K";
    let mut send = cluster.through("env STREW_THREADS=16", |cluster| cluster.spawn_piped(line));
    // A block is passed on once the first byte after it has come.
    send.feed(&bytes[..1]);
    for (number, block) in (1..40).zip(bytes[1..].chunks(BLOCK)) {
        send.feed(block);
        cluster.await_stored("n1", number * BLOCK);
    }
    send.feed(&bytes[39 * BLOCK + 1..]);
    send.wait().ok();
    assert!(cluster.holds("n1", "data", &bytes));
}

#[test]
fn threads_and_sockets_follow_the_setting() {
    let mut cluster = Cluster::new(0);
    let mut sockets_with = |threads: usize, number: usize| {
        let name = format!("n{number}");
        let wrapper = format!("env -u TOKIO_WORKER_THREADS STREW_THREADS={threads}");
        cluster.through(&wrapper, |cluster| cluster.start_peer(&name, ""));
        cluster.await_peers(number);
        let process = format!("/proc/{}", cluster.daemon(&name).id());
        let udp = fs::read_to_string(format!("{process}/net/udp")).unwrap();
        let open = fs::read_dir(format!("{process}/fd")).unwrap().flatten();
        let targets = Vec::from_iter(open.filter_map(|entry| entry.path().read_link().ok()));
        let inodes = udp.lines().filter_map(|line| line.split_whitespace().nth(9));
        let sockets = inodes.map(|inode| std::path::PathBuf::from(format!("socket:[{inode}]")));
        sockets.filter(|socket| targets.contains(socket)).collect::<std::collections::BTreeSet<_>>().len()
    };
    // With several threads for QUIC, each has one socket to listen on and one to dial from.
    assert_eq!([sockets_with(2, 1), sockets_with(6, 2), sockets_with(64, 3)], [1, 6, 64]);

    for bad in ["0", "many", "1025"] {
        let ended = cluster.start(cluster.command("peers").env("STREW_THREADS", bad)).wait();
        ended.fails(2, "STREW_THREADS is a number from 1 to 1024");
    }
}

#[test]
fn with_several_threads_a_fast_link_spreads_over_several_connections() {
    let mut cluster = Cluster::new(0);
    cluster.threads = 3;
    ["n1", "n2"].iter().for_each(|node| cluster.start_peer(node, "--log debug"));
    cluster.await_peers(2);
    let port = cluster.daemon("n1").await_log("listening on 127.0.0.1:");
    cluster.run(&format!("peer --data-dir d --host 127.0.0.1 -p {port}")).fails(1, "UDP port");
    let mut send = cluster.spawn_piped("send - --dest data --to all --strategy chain --block-size 16K");
    let (mut bytes, mut widened) = (Vec::new(), 0);
    // The origin dials the first link and the leecher the second, so both directions are covered.
    wait_until("both links have had more lanes for a while", || {
        bytes.extend(noise(&bytes.len().to_string(), 1 << 20));
        send.feed(&bytes[bytes.len() - (1 << 20)..]);
        widened += usize::from(cluster.daemon("n1").log().matches("one more lane").count() == 4);
        widened == 8
    });
    send.wait().ok();
    assert!(cluster.holds("n1", "data", &bytes) && cluster.holds("n2", "data", &bytes));
}

/// Passes packets between `server` and the first socket that sends to it, and counts those of all others.
fn relay_for_one_socket(relay: UdpSocket, server: SocketAddr) -> Arc<AtomicUsize> {
    let dropped = Arc::new(AtomicUsize::new(0));
    let counter = dropped.clone();
    thread::spawn(move || {
        let mut packet = [0; 1 << 16];
        let mut client = None;
        while let Ok((length, from)) = relay.recv_from(&mut packet) {
            let client = *client.get_or_insert(from);
            if from == client || from == server {
                let _ = relay.send_to(&packet[..length], if from == client { server } else { client });
            } else {
                counter.fetch_add(1, Relaxed);
            }
        }
    });
    dropped
}

#[test]
fn a_link_outlives_a_lane_that_cannot_be_opened() {
    let mut cluster = Cluster::new(0);
    cluster.threads = 4;
    let relay = UdpSocket::bind("127.0.0.1:0").unwrap();
    cluster.start_peer("n1", &format!("--advertise {}", relay.local_addr().unwrap()));
    cluster.await_peers(1);
    let port = cluster.daemon("n1").await_log("listening on 127.0.0.1:");
    let dropped = relay_for_one_socket(relay, format!("127.0.0.1:{port}").parse().unwrap());
    let mut send = cluster.spawn_piped("send - --dest data --to all --block-size 16K --log debug");
    let mut bytes = Vec::new();
    let mut feed = |send: &mut Process| {
        let more = noise(&bytes.len().to_string(), 1 << 20);
        send.feed(&more);
        bytes.extend(more);
    };
    wait_until("a second lane is tried", || {
        feed(&mut send);
        dropped.load(Relaxed) > 0
    });
    send.await_log("cannot reach");
    feed(&mut send);
    cluster.await_stored("n1", bytes.len() - BLOCK);
    assert!(!send.log().contains("has ended"), "{}", send.log());
    send.wait().ok();
    assert!(cluster.holds("n1", "data", &bytes));
}
