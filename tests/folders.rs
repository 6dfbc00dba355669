//! What happens to a node's folders behind its back.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use rustix::process::{Pid, Signal, kill_process};

use crate::cluster::{Cluster, has_mounts, skip, snapshot, wait_until};

fn only_record(cluster: &Cluster, node: &str) -> PathBuf {
    let paths =
        fs::read_dir(cluster.path(node).join("out/.strew")).unwrap().map(|entry| entry.unwrap().path());
    let mut records = paths.filter(|path| path.extension().is_some_and(|extension| extension == "record"));
    let record = records.next().unwrap();
    assert_eq!(records.next(), None);
    record
}

fn await_status(cluster: &Cluster, text: &str) {
    wait_until(text, || cluster.run("status").stdout.contains(text));
}

fn flip_a_bit(path: &Path, position: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[position] ^= 1;
    fs::write(path, bytes).unwrap();
}

#[test]
fn changes_go_to_the_folder_that_the_dest_root_leads_to_now() {
    let cluster = Cluster::new(2);
    let old = cluster.file("old", 1000);
    cluster.run("send old --dest model --to all").ok();
    cluster.run("send old --dest doomed --to all").ok();
    let swap = "mv n1/out moved && cp -a moved copy && mv -T copy n1/out";
    // Or the peer would make an empty root in between.
    cluster.daemon("n1").signal(Signal::STOP);
    cluster.start(Command::new("sh").args(["-c", swap]).current_dir(cluster.path(""))).wait().ok();
    cluster.daemon("n1").signal(Signal::CONT);

    let new = cluster.file("new", 1000);
    cluster.run("send new --dest model --to all").ok();
    assert!(cluster.holds("n1", "model", &new));
    cluster.run("rm doomed --to all").ok();
    assert_eq!(cluster.read("n1/out/doomed"), None);
    assert_eq!(cluster.read("moved/model"), Some(old));
    await_status(&cluster, "deleted, replaced or mounted over");

    fs::rename(cluster.path("n1/out"), cluster.path("gone")).unwrap();
    wait_until("the root is made and filled anew", || cluster.holds("n1", "model", &new));
}

#[test]
fn a_deleted_dest_is_shown_and_a_repair_or_the_scrub_puts_it_back() {
    let mut cluster = Cluster::new(1);
    cluster.start_peer("n2", "--scrub-every 1s");
    cluster.await_peers(2);
    let bytes = cluster.file("data", 1000);
    cluster.run("send data --to all").ok();
    fs::remove_file(cluster.path("n1/out/data")).unwrap();
    fs::remove_file(cluster.path("n2/out/data")).unwrap();
    wait_until("the scrub has put it back", || cluster.holds("n2", "data", &bytes));

    await_status(&cluster, "n1: data has been deleted");
    cluster.run("doctor").fails(1, "");
    cluster.run("verify data --repair").ok();
    assert!(cluster.holds("n1", "data", &bytes));
    wait_until("the trouble is over", || !cluster.run("status").stdout.contains("has been deleted"));
}

#[test]
fn a_damaged_record_heals_and_costs_no_added_file() {
    let mut cluster = Cluster::new(1);
    cluster.file("tree/file", 1000);
    cluster.run("send tree --to all").ok();
    let added = cluster.file("n1/out/tree/added", 10);
    let harms: [fn(&Path); 3] = [
        |record| fs::write(record, "").unwrap(),
        |record| fs::remove_file(record).unwrap(),
        // The origin's key lies there, and any bytes would make one.
        |record| flip_a_bit(record, 20),
    ];
    for harm in harms {
        cluster.stop("n1");
        harm(&only_record(&cluster, "n1"));
        cluster.start_peer("n1", "");
        cluster.daemon("n1").await_log("has been rebuilt");
        cluster.daemon("n1").await_log("delivered version 1");
        cluster.run("verify tree").ok();
        assert!(cluster.holds("n1", "tree/added", &added));
    }

    let old_version = cluster.path("n1/out/tree").canonicalize().unwrap();
    cluster.file("tree/other", 10);
    cluster.run("send tree --to all").ok();
    cluster.stop("n1");
    fs::write(old_version.with_extension("record"), "").unwrap();
    cluster.start_peer("n1", "");
    await_status(&cluster, "stays for the files that were added");
    cluster.run("rm tree --to all").ok();
    assert!(!cluster.path("n1/out/tree").is_symlink());
    assert_eq!(fs::read(old_version.join("added")).unwrap(), added);
}

#[test]
fn nodes_that_each_have_another_file_edited_make_a_whole_copy_for_a_newcomer() {
    let mut cluster = Cluster::new(2);
    for name in ["tree/a", "tree/b", "tree/c"] {
        cluster.file(name, 100);
    }
    cluster.run("send tree --to all").ok();
    for (node, edited) in [("n1", "a"), ("n2", "b")] {
        // Or it would serve the blocks that it still has in memory.
        cluster.stop(node);
        flip_a_bit(&cluster.path(node).join("out/tree").join(edited), 0);
        cluster.start_peer(node, "");
    }
    cluster.start_peer("n3", "");
    let tree = cluster.path("n3/out/tree");
    wait_until("the newcomer has it", || tree.exists());
    assert_eq!(snapshot(&tree), snapshot(&cluster.path("tree")));
}

#[test]
fn a_program_that_reaches_only_the_socket_gets_its_bytes() {
    if !has_mounts() {
        return;
    }
    let cluster = Cluster::new(1);
    cluster.file("file", 1 << 20);
    cluster.file("tree/large", 1 << 20);
    cluster.file("tree/folder/small", 10);
    for dest in ["file", "tree"] {
        cluster.run(&format!("send {dest} --to all")).ok();
        let script = format!("mount -t tmpfs none n1/out && exec \"$0\" get {dest} got/ --data-dir n1/data");
        let mut get = cluster.command_of(Path::new("unshare"), "-rm sh -c");
        cluster.start(get.arg(script).arg(cluster.build.binary())).wait().ok();
        assert_eq!(snapshot(&cluster.path("got").join(dest)), snapshot(&cluster.path(dest)));
    }
    assert!(!cluster.daemon("n1").log().contains("WARN"));
}

#[test]
fn the_socket_gives_another_user_nothing_that_the_modes_forbid() {
    if !rustix::process::geteuid().is_root() {
        return skip("root");
    }
    let mut cluster = Cluster::new(1);
    let bytes = cluster.file("secret", 100);
    fs::create_dir(cluster.path("got")).unwrap();
    for (path, mode) in [("", 0o755), ("n1/data", 0o755), ("got", 0o777), ("secret", 0o600)] {
        fs::set_permissions(cluster.path(path), Permissions::from_mode(mode)).unwrap();
    }
    cluster.run("send secret --to all").ok();
    let other_user = "setpriv --reuid=65534 --clear-groups";
    let get = "get secret got/ --data-dir n1/data";
    cluster.through(other_user, |cluster| cluster.run(get)).fails(1, "only the daemon's user");

    fs::set_permissions(cluster.path("secret"), Permissions::from_mode(0o640)).unwrap();
    cluster.run("send secret --to all").ok();
    cluster.through(other_user, |cluster| cluster.run(get)).ok();
    assert_eq!(cluster.read("got/secret"), Some(bytes));
}

#[test]
fn a_peer_starts_on_a_disk_without_room_or_inodes() {
    if !has_mounts() {
        return;
    }
    let mut cluster = Cluster::new(0);
    fs::create_dir(cluster.path("n1")).unwrap();
    let peer = format!("\"$0\" {}", Cluster::peer_line("n1"));
    let script = format!(
        "mount -t tmpfs -o size=2m,nr_inodes=50 none n1 || exit
        setpriv --pdeathsig KILL {peer} &
        echo $! > first
        wait
        cat /dev/zero > n1/filler
        for number in $(seq 50); do touch n1/$number; done
        echo the disk is full >&2
        exec {peer}"
    );
    let inside = cluster.start_peer_through("n1", Command::new("unshare").args(["-rm", "sh", "-c", &script]));
    cluster.await_peers(1);
    let bytes = cluster.file("data", 1 << 20);
    cluster.run("send data --to all").ok();
    let first = fs::read_to_string(cluster.path("first")).unwrap().trim().parse().unwrap();
    kill_process(Pid::from_raw(first).unwrap(), Signal::TERM).unwrap();
    cluster.daemon("n1").await_log("the disk is full");
    wait_until("it has joined again", || {
        cluster.daemon("n1").log().matches("joined the tracker").count() == 2
    });

    cluster.run("rm data --to all").ok();
    for name in ["filler", "1", "2", "3", "4"] {
        fs::remove_file(inside.join(name)).unwrap();
    }
    wait_until("the socket is made", || inside.join("data/peer.sock").exists());
    cluster.run("send data --dest other --to all").ok();
    assert_eq!(fs::read(inside.join("out/other")).unwrap(), bytes);
}
