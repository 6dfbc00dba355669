//! The tracker's records, on disks that are damaged, full or hung.

use std::{fs, process::Command};

use rustix::process::Signal;
use serde_json::json;
use strew::{Client, Config};
use strew_tracker::database::Database;
use tokio::runtime::Runtime;

use crate::{
    browser::client,
    cluster::{Build, Cluster, Process, column, has_released, noise, program, skip, wait_until},
    deploy::{script, with_workers},
};

const PAGE: usize = 4096;
const FULL: &str = "tracker.redb: No space left on device";
const HUNG: &str = "the tracker's disk (with tracker/tracker.redb) has not answered";
/// A program that notes each of its starts, and runs until the file `go` exists.
const WAITER: &str = "echo >> $TOP/starts; until [ -e $TOP/go ]; do sleep 0.05; done";

/// Opens a database that has these bytes. Each gets a new folder: the lock on an old one lives on for a
/// moment in any process that another test is starting.
fn open_copy(cluster: &Cluster, bytes: &[u8]) -> Result<Database, String> {
    let folder = tempfile::tempdir_in(cluster.path("")).unwrap().keep();
    fs::write(folder.join("tracker.redb"), bytes).unwrap();
    Database::open(&folder, "tracker", false).map_err(|error| error.to_string())
}

#[test]
fn damage_to_any_page_is_named_or_harmless() {
    let cluster = Cluster::empty();
    let folder = cluster.path("records");
    let mut database = Database::open(&folder, "tracker", false).unwrap();
    for number in 0..20 {
        database.commit(&[(vec![number], Some(noise("value", 300)))]).unwrap();
    }
    let entries = database.read().unwrap();
    let after_crash = fs::read(database.path()).unwrap();
    drop(database);
    let after_close = fs::read(folder.join("tracker.redb")).unwrap();

    for intact in [after_crash, after_close] {
        let mut refusals = 0;
        let used = intact.chunks(PAGE).enumerate().filter(|(_, page)| page.iter().any(|&byte| byte != 0));
        for (index, page) in used {
            let mut with_flipped_bit = page.to_vec();
            with_flipped_bit[200] ^= 1;
            for bad_page in [noise("damage", PAGE), vec![0; PAGE], with_flipped_bit] {
                let mut bytes = intact.clone();
                bytes[index * PAGE..][..PAGE].copy_from_slice(&bad_page);
                match open_copy(&cluster, &bytes) {
                    Ok(mut database) => assert!(database.read().unwrap() == entries, "page {index}"),
                    Err(why) => {
                        assert!(why.contains("tracker.redb is damaged"), "page {index}: {why}");
                        refusals += 1;
                    }
                }
            }
        }
        assert!(refusals >= 9, "{refusals} refusals");
    }
}

#[test]
fn damage_under_an_open_database_alters_no_record() {
    let cluster = Cluster::empty();
    let folder = cluster.path("records");
    let updates: Vec<_> =
        (0..8000_u32).map(|key| (key.to_be_bytes().into(), Some(vec![b'v'; 1000]))).collect();
    Database::open(&folder, "tracker", false).unwrap().commit(&updates).unwrap();
    let mut database = open_copy(&cluster, &fs::read(folder.join("tracker.redb")).unwrap()).unwrap();
    let entries = database.read().unwrap();
    let mut bytes = fs::read(database.path()).unwrap();
    for chunk in bytes.chunks_mut(64).filter(|chunk| chunk.iter().all(|&byte| byte == b'v')) {
        chunk[0] = b'x';
    }
    fs::write(database.path(), bytes).unwrap();
    // Every page is written anew, with the records that were beside these.
    database.commit(&Vec::from_iter(updates.into_iter().step_by(2))).unwrap();
    assert!(database.read().unwrap() == entries);
}

#[test]
fn a_tracker_refuses_a_database_that_is_cut_short_and_starts_without_it() {
    let mut cluster = Cluster::new(1);
    cluster.kill("tracker");
    let path = cluster.path("tracker/tracker.redb");
    let intact = fs::read(&path).unwrap();
    for length in [0, 100, PAGE, 3 * PAGE] {
        fs::write(&path, &intact[..length]).unwrap();
        cluster
            .run("tracker --key keys/tracker.pem --data-dir tracker --host 127.0.0.1 --port 0")
            .fails(1, "tracker/tracker.redb is damaged");
    }
    fs::remove_file(path).unwrap();
    cluster.start_tracker("");
    cluster.await_peers(1);
}

/// Puts the tracker's data folder on a small disk, which lasts as long as the returned process.
fn mount_small_disk(cluster: &Cluster) -> Option<Process> {
    fs::create_dir(cluster.path("disk")).unwrap();
    let line = "unshare -rm sh -c 'mount -t tmpfs -o size=4m none disk && echo $$ && exec cat'; echo failed";
    let mut command = Command::new("sh");
    command.args(["-c", line]).current_dir(cluster.path("")).stdin(std::process::Stdio::piped());
    let holder = cluster.start(&mut command);
    wait_until("it has tried to mount", || holder.output().ends_with('\n'));
    let Ok(id) = holder.output().trim().parse::<u32>() else {
        skip("mounts in a user namespace");
        return None;
    };
    std::os::unix::fs::symlink(format!("/proc/{id}/cwd/disk"), cluster.path("tracker")).unwrap();
    Some(holder)
}

/// Returns when the tracker has noticed.
fn fill_disk(cluster: &Cluster) {
    fs::write(cluster.path("tracker/filler"), vec![1; 4 << 20]).unwrap_err();
    // Its record needs more room than the database has left.
    let labels: String = (0..2000).map(|number| format!("pool={number:0250}\n")).collect();
    fs::write(cluster.path("to"), labels + "pool=a").unwrap();
    cluster.run("rm a --to @to").fails(1, FULL);
}

fn free_disk(cluster: &Cluster) {
    fs::remove_file(cluster.path("tracker/filler")).unwrap();
    cluster.daemon("tracker").await_log("takes changes again");
}

fn publish_on(cluster: &Cluster, node: &str) -> Result<(), String> {
    let config = Config::default().data_dir(cluster.path(node).join("data"));
    let publish = async { Client::connect(config).await?.broadcast(&"value".to_owned()).await.map(drop) };
    let runtime = Runtime::new().unwrap();
    let publishing = runtime.spawn(publish);
    wait_until("publishing has ended", || publishing.is_finished());
    runtime.block_on(publishing).unwrap().map_err(|error| error.to_string())
}

#[test]
fn a_tracker_on_a_full_disk_refuses_changes_and_serves_the_rest() {
    let mut cluster = Cluster::empty();
    let Some(_disk) = mount_small_disk(&cluster) else { return };
    cluster.start_tracker("");
    cluster.start_peer("n1", "--label pool=a");
    cluster.start_peer("n2", "");
    cluster.await_peers(2);
    let bytes = cluster.file("a", 1000);
    cluster.run("send a --to n1").ok();
    let unsealed = cluster.spawn_piped("send - --dest piped --to all");
    // It has a version once n1 has all of it, and then waits for n2.
    cluster.daemon("n2").signal(Signal::STOP);
    let numbered = cluster.spawn("send a --dest numbered --to all");
    wait_until("both are under way", || {
        cluster.holds("n1", "numbered", &bytes) && cluster.run("status").stdout.contains("piped")
    });

    fill_disk(&cluster);
    cluster.daemon("n2").signal(Signal::CONT);
    unsealed.wait_with_input_open().fails(1, FULL);
    numbered.wait().ok();
    for change in
        ["send a --dest b --to all", "switch a 1 --to all", "rm a --to all", "key revoke keys/peer.pem"]
    {
        cluster.run(change).fails(1, FULL);
    }
    assert!(publish_on(&cluster, "n1").unwrap_err().contains(FULL));

    // Both start again with the disk still full, and the peer has a new port.
    cluster.kill("tracker");
    cluster.start_tracker("");
    cluster.run("rm a --to @to").fails(1, FULL);
    cluster.stop("n1");
    cluster.start_peer("n1", "--label pool=a");
    cluster.await_peers(2);
    assert_eq!(column(&cluster.json("ls"), "current"), json!([["n1"], ["n1", "n2"]]));
    for question in ["status", "verify a", "get a copy"] {
        cluster.run(question).ok();
    }
    cluster.run_on("n2", "get a copy2").ok();
    let examined = cluster.run("doctor");
    assert!(examined.code == Some(1) && examined.stdout.contains(FULL), "{examined:?}");
    if has_released() {
        cluster.using(Build::Released, |cluster| cluster.run("doctor").ok());
    }

    free_disk(&cluster);
    cluster.await_peers(2);
    cluster.run("doctor").ok();
    cluster.run("send a --dest b --to all").ok();
    cluster.kill("tracker");
    cluster.start_tracker("");
    assert_eq!(column(&cluster.json("ls"), "dest"), json!(["a", "b", "numbered"]));
}

#[test]
fn a_master_on_a_full_disk_tells_nobody_of_an_end_that_it_cannot_save() {
    let cluster = Cluster::empty();
    let Some(_disk) = mount_small_disk(&cluster) else { return };
    let mut cluster = with_workers(cluster, 1);
    cluster.start_peer("n1", "--label pool=a");
    cluster.await_peers(2);
    cluster.file("a", 1000);
    cluster.run("send a --to all").ok();
    let submit = cluster.spawn(&script(&cluster, WAITER, "--executor-cores 2"));
    wait_until("it runs", || cluster.read("starts").is_some());
    cluster.run(&script(&cluster, WAITER, "--executor-cores 2 --detach")).ok();

    fill_disk(&cluster);
    for change in ["submit -- true", "kill 1", "drain w1"] {
        cluster.run(change).fails(1, FULL);
    }
    cluster.run("workers --wait 1").ok();
    assert_eq!(column(&cluster.json("apps"), "state"), json!(["RUNNING", "WAITING"]));
    cluster.file("go", 0);
    wait_until("its end is listed", || cluster.json("apps")[0]["state"] == "FINISHED");
    submit.await_log(FULL);
    assert_eq!(cluster.read("starts").unwrap().len(), 1);

    free_disk(&cluster);
    submit.wait().ok();
    wait_until("both have run", || column(&cluster.json("apps"), "state") == json!(["FINISHED", "FINISHED"]));
    assert_eq!(cluster.read("starts").unwrap().len(), 2);
}

/// Makes each sync of the tracker hang, for as long as the returned process lasts.
fn hang_disk(cluster: &Cluster) -> Option<Process> {
    let id = cluster.daemon("tracker").id().to_string();
    let flags = "-f -e trace=fdatasync -e inject=fdatasync:delay_enter=600s -p";
    let strace =
        program("strace").map(|strace| cluster.start(Command::new(strace).args(flags.split(' ')).arg(id)));
    let strace = strace.filter(|strace| strace.await_log("strace: ").contains("attached"));
    if strace.is_none() {
        skip("strace, and the right to attach it");
    }
    strace
}

#[test]
fn commands_name_a_hung_disk_and_no_node_is_dropped() {
    let mut cluster = Cluster::empty();
    cluster.address = cluster.start_leader("master", "tracker", "", "--worker-timeout 8s");
    let mut cluster = with_workers(cluster, 1);
    cluster.start_peer("n1", "");
    cluster.await_peers(2);
    cluster.file("a", 1000);
    cluster.run("send a --to w1").ok();
    let submit = cluster.spawn(&script(&cluster, WAITER, ""));
    wait_until("it runs", || cluster.read("starts").is_some());
    let [piped, sealed] = ["piped", "sealed"].map(|dest| {
        let send = cluster.spawn_piped(&format!("send - --dest {dest} --to all --force"));
        wait_until("it is under way", || cluster.run("status").stdout.contains(dest));
        send
    });
    let watcher = cluster.spawn("peers --wait 3");

    let Some(hang) = hang_disk(&cluster) else { return };
    // Its commit is the one that hangs.
    assert!(publish_on(&cluster, "n1").unwrap_err().contains(HUNG));
    watcher.wait().fails(1, HUNG);
    // These have something to lose, so they say what they wait for.
    submit.await_log(HUNG);
    piped.await_log(HUNG);
    sealed.wait().fails(1, HUNG);
    let lines = [
        "send a --dest b --to all",
        "rm a --to all",
        "key revoke keys/peer.pem",
        "get a copy",
        "get a copy --data-dir n1/data",
        "verify a",
        "peers",
        "ls",
        "status",
        "submit -- true",
        "apps",
        "workers",
        "logs 1",
    ];
    for line in lines {
        cluster.run(line).fails(1, HUNG);
    }
    assert!(cluster.run("doctor").fails(1, "").stdout.contains(HUNG));
    let page = cluster.daemon("tracker").await_log("web UI at ") + "peers/json";
    assert!(client().get(page).send().unwrap().text().unwrap().contains(HUNG));

    drop(hang);
    cluster.daemon("tracker").await_log("answers again");
    cluster.run("send a --dest c --to all").ok();
    piped.wait().ok();
    // The send that was under way may take effect, as it has said. None of the refused ones does.
    let mut dests = column(&cluster.json("ls"), "dest");
    dests.as_array_mut().unwrap().retain(|dest| dest != "sealed");
    assert_eq!(dests, json!(["a", "c", "piped"]));
    cluster.file("go", 0);
    submit.wait().ok();
    wait_until("it has ended", || column(&cluster.json("apps"), "state") == json!(["FINISHED"]));
    assert_eq!(cluster.read("starts").unwrap().len(), 1);
    for node in ["n1", "w1"] {
        assert_eq!(cluster.daemon(node).log().matches("joined the tracker").count(), 1);
    }
}

#[test]
fn sigterm_ends_a_tracker_whose_disk_hangs() {
    let cluster = Cluster::new(0);
    let Some(_hang) = hang_disk(&cluster) else { return };
    let tracker = cluster.daemon("tracker");
    tracker.signal(Signal::TERM);
    // Its last thread is reaped only when strace lets go of it.
    let status = format!("/proc/{}/status", tracker.id());
    wait_until("it has ended", || fs::read_to_string(&status).unwrap().contains("zombie"));
}

#[test]
fn a_log_that_takes_no_more_does_not_stop_a_tracker() {
    let mut cluster = Cluster::new(1);
    cluster.kill("tracker");
    let (_unread, full) = crate::deploy::output::full_pipe();
    let port = cluster.address.rsplit_once(':').unwrap().1;
    let line = format!("tracker --key keys/tracker.pem --data-dir tracker --host 127.0.0.1 --port {port}");
    let mut tracker = cluster.command(&line).stderr(full.unwrap()).spawn().unwrap();
    let peers = cluster.run("peers --wait 1 --timeout 60s");
    tracker.kill().and_then(|()| tracker.wait()).unwrap();
    peers.ok();
}
