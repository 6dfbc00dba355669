//! Machines with many cores.

use std::fs;

use crate::cluster::{BLOCK, Cluster, noise};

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
    assert_eq!([sockets_with(2, 1), sockets_with(6, 2), sockets_with(64, 3)], [1, 6, 32]);

    for bad in ["0", "many", "1025"] {
        let ended = cluster.start(cluster.command("peers").env("STREW_THREADS", bad)).wait();
        ended.fails(2, "STREW_THREADS is a number from 1 to 1024");
    }
}
