//! A master, workers, and the programs that they run.

pub mod output;
mod results;

use std::{fs, os::unix::fs::PermissionsExt};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    cluster::{Cluster, column, program, skip, wait_until},
    failover,
    network::Network,
};

/// Runs until the file `go` exists. Its children try to get away from it.
const WAITER: &str = "setsid sh -c 'sleep 9999 &' ; until [ -e $TOP/go ]; do sleep 0.05; done; echo done";

pub fn worker_line(name: &str) -> String {
    Cluster::peer_line(name).replacen("peer", "worker", 1) + " -c 2 -m 1G"
}

pub fn with_workers(mut cluster: Cluster, count: usize) -> Cluster {
    if cluster.address.is_empty() {
        cluster.address = cluster.start_leader("master", "tracker", "", "");
    }
    (1..=count)
        .map(|number| format!("w{number}"))
        .for_each(|name| cluster.start_node(&name, &worker_line(&name)));
    cluster.run(&format!("workers --wait {count}")).ok();
    cluster
}

fn write_program(cluster: &Cluster, name: &str, bytes: impl AsRef<[u8]>, mode: u32) {
    fs::create_dir_all(cluster.path("job")).unwrap();
    fs::write(cluster.path("job").join(name), bytes).unwrap();
    fs::set_permissions(cluster.path("job").join(name), fs::Permissions::from_mode(mode)).unwrap();
}

/// The command line that runs this script.
pub fn script(cluster: &Cluster, text: &str, flags: &str) -> String {
    write_program(cluster, "run", format!("#!/bin/sh\n{text}\n"), 0o755);
    format!("submit --files job --env TOP={} {flags} -- ./run", cluster.path("").display())
}

/// The rank and attempt of each process that really runs for this cluster, children included.
fn real(cluster: &Cluster) -> Vec<(u64, u64)> {
    let top = format!("TOP={}\0", cluster.path("").display());
    let of = |entry: fs::DirEntry| {
        let text = String::from_utf8_lossy(&fs::read(entry.path().join("environ")).ok()?).into_owned();
        let value = |name: &str| text.split('\0').find_map(|pair| pair.strip_prefix(name)?.parse().ok());
        value("RANK=").zip(value("STREW_APP_ATTEMPT=")).filter(|_| text.contains(&top))
    };
    let found: std::collections::BTreeSet<_> =
        fs::read_dir("/proc").unwrap().flatten().filter_map(of).collect();
    found.into_iter().collect()
}

fn await_running(cluster: &Cluster, wanted: &[(u64, u64)]) {
    wait_until("`apps` and the machine agree", || {
        let apps = cluster.run("apps --json");
        let apps = if apps.code == Some(0) { apps.json() } else { return false };
        let processes = apps.as_array().unwrap().iter().flat_map(|app| app["processes"].as_array().unwrap());
        let pair = |run: &Value| (run["rank"].as_u64().unwrap(), run["attempt"].as_u64().unwrap());
        let known: Vec<_> = processes.filter(|run| run["state"] == "RUNNING").map(pair).collect();
        known == wanted && real(cluster) == wanted
    });
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort();
    lines
}

#[test]
fn the_word_count_example_counts() {
    if program("python3").is_none() {
        return skip("python3");
    }
    let cluster = with_workers(Cluster::empty(), 2);
    let mut submit = cluster.command("submit --executors 3 --files");
    submit.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/wordcount"));
    let ended = cluster
        .start(submit.args(["--driver", "./wordcount.py driver", "--", "./wordcount.py", "executor"]))
        .wait()
        .ok();
    assert_eq!(ended.stdout, "[driver] block 5\n[driver] peer 4\n[driver] tracker 2\n");
    assert_eq!(cluster.run("logs 1 --driver").ok().stdout, "block 5\npeer 4\ntracker 2\n");
}

#[test]
fn each_application_has_its_own_copy_and_variables_and_a_bundle_is_sent_once() {
    let mut cluster = with_workers(Cluster::empty(), 2);
    cluster.start_peer("plain", "");
    let text =
        "echo $RANK/$WORLD_SIZE $LOCAL_RANK $STREW_APP_CORES key=$STREW_KEY $(cat note); echo $RANK >&2
                [ $RANK = 2 ] && echo edited >>note; printf end";
    write_program(&cluster, "note", "shipped", 0o644);
    let line = script(&cluster, text, "--executors 3 --gang");
    for is_first in [true, false] {
        let ended = cluster.run(&line).ok();
        let wanted = [
            "[0] 0/3 0 1 key= shipped",
            "[0] end",
            "[1] 1/3 1 1 key= shipped",
            "[1] end",
            "[2] 2/3 0 1 key= shipped",
            "[2] end",
        ];
        assert_eq!(sorted(&ended.stdout), wanted);
        assert!(ended.stderr.contains("[1] 1\n") && ended.stderr.contains("Sent ") == is_first, "{ended:?}");
    }
    assert_eq!(column(&cluster.json("apps"), "state"), json!(["FINISHED", "FINISHED"]));
    assert_eq!(
        (column(&cluster.json("workers"), "name"), cluster.json("ls")),
        (json!(["w1", "w2"]), json!([]))
    );
    assert_eq!(cluster.run("submit --files job/run --json -- run").ok().json()["state"], "FINISHED");
    for line in ["submit -- true", "kill 1", "logs 1", "drain all"] {
        cluster.run(&line.replacen(' ', " --key keys/peer.pem ", 1)).fails(1, "admin.pem");
    }
}

#[test]
fn what_cannot_start_fails_with_the_systems_own_error() {
    let mut cluster = with_workers(Cluster::empty(), 1);
    let mut foreign = fs::read("/bin/true").unwrap();
    foreign[18] = 2;
    write_program(&cluster, "foreign", foreign, 0o755);
    write_program(&cluster, "orphan", "#!/no/such/interpreter\n", 0o755);
    write_program(&cluster, "plain", "#!/bin/sh\n", 0o644);
    for (command, cause) in [
        ("nothing", "No such file"),
        ("./orphan", "interpreter"),
        ("./plain", "Permission denied"),
        ("./foreign", "Exec format error"),
    ] {
        let ended = cluster.run(&format!("submit --files job --json -- {command}")).fails(1, cause);
        assert_eq!(column(&ended.json()["processes"], "attempt"), json!([1]));
    }
    cluster.through("prlimit --stack=2097152", |cluster| cluster.start_node("w2", &worker_line("w2")));
    cluster.run("workers --wait 2").ok();
    let long = format!("{} ", "x".repeat(100_000)).repeat(8);
    cluster.run(&format!("submit --to w2 -- true {long}")).fails(1, "Argument list too long");
    cluster.run("submit --executor-cores 3 -- true").fails(1, "no worker could ever fit 3 cores");
    cluster.run("submit --executor-memory 4 -- true").fails(2, "no unit");
    cluster.run("submit --files missing -- true").fails(1, "cannot read missing");
    cluster.run("logs 99").fails(1, "no application");
    let all_fail = script(&cluster, "exit 7", "--executors 1 --retries 1");
    cluster.run(&all_fail).fails(1, "error: rank 0 on w1: it exited with code 7");
}

#[test]
fn a_tracker_is_no_master() {
    let cluster = Cluster::new(0);
    for line in ["apps", &worker_line("w1")] {
        cluster.run(line).fails(1, "run `strew master`");
    }
    cluster
        .run(&(worker_line("w1") + " --tracker 127.0.0.1:9 --register-timeout 1s --register-attempts 1"))
        .fails(1, "no master answers");
}

#[test]
fn no_descendant_outlives_a_kill_or_its_worker() {
    let mut cluster = with_workers(Cluster::empty(), 1);
    cluster.run(&script(&cluster, &format!("trap '' TERM; {WAITER}"), "--detach")).ok();
    await_running(&cluster, &[(0, 1)]);
    assert_eq!(cluster.json("kill 1")["state"], "KILLED");
    assert_eq!(real(&cluster), []);

    let submit = cluster.spawn(&script(&cluster, WAITER, ""));
    await_running(&cluster, &[(0, 1)]);
    cluster.kill("w1");
    wait_until("its processes are gone", || real(&cluster).is_empty());
    cluster.start_node("w1", &worker_line("w1"));
    await_running(&cluster, &[(0, 2)]);
    cluster.stop("w1");
    assert_eq!((real(&cluster), column(&cluster.json("workers"), "state")), (vec![], json!(["DEAD"])));
    cluster.start_node("w1", &worker_line("w1"));
    await_running(&cluster, &[(0, 3)]);
    submit.signal(Signal::INT);
    submit.wait().fails(1, "is KILLED");
    assert_eq!(real(&cluster), []);
}

#[test]
fn a_worker_that_is_cut_off_keeps_its_programs_until_they_are_replaced() {
    let mut cluster = Cluster::empty();
    let Some(mut network) = Network::new(&mut cluster) else { return };
    cluster.address = cluster.start_leader("master", "tracker", "", "--worker-timeout 20s");
    ["w1", "w2"].iter().for_each(|name| network.start_node(&mut cluster, name, &worker_line(name)));
    cluster.run("workers --wait 2").ok();
    let submit = cluster.spawn(&script(&cluster, WAITER, "--executors 2"));
    await_running(&cluster, &[(0, 1), (1, 1)]);
    network.cut("w2", "input");
    cluster.daemon("w2").await_log("lost the tracker");
    network.heal("w2");
    wait_until("it is back", || cluster.daemon("w2").log().matches("registered with").count() == 2);
    await_running(&cluster, &[(0, 1), (1, 1)]);
    network.cut("w2", "output");
    wait_until("it is replaced", || real(&cluster) == [(0, 1), (1, 1), (1, 2)]);
    network.heal("w2");
    await_running(&cluster, &[(0, 1), (1, 2)]);
    cluster.file("go", 0);
    assert_eq!(sorted(&submit.wait().ok().stdout), ["[0] done", "[1] done"]);
}

#[test]
fn a_master_that_restarts_or_fails_over_disturbs_nothing() {
    for has_etcd in [false, true] {
        let mut cluster = Cluster::empty();
        let Some(etcd) = (if has_etcd { failover::start_etcd(&cluster).map(Some) } else { Some(None) })
        else {
            return;
        };
        etcd.iter().for_each(|(_, flags)| drop(failover::start_pair(&mut cluster, "master", flags)));
        let mut cluster = with_workers(cluster, 1);
        let submit = cluster.spawn(&script(&cluster, WAITER, "--executors 2"));
        await_running(&cluster, &[(0, 1), (1, 1)]);
        assert_eq!(cluster.run("submit --detach --json -- true").ok().json()["state"], "WAITING");
        cluster.kill(if has_etcd { "t1" } else { "tracker" });
        if !has_etcd {
            cluster.start_leader("master", "tracker", &cluster.address.clone(), "");
        }
        await_running(&cluster, &[(0, 1), (1, 1)]);
        cluster.file("go", 0);
        assert_eq!(sorted(&submit.wait().ok().stdout), ["[0] done", "[1] done"]);
        wait_until("the queued one has run", || {
            column(&cluster.json("apps"), "state") == json!(["FINISHED", "FINISHED"])
        });
    }
}

#[test]
fn logs_are_rolled_and_old_folders_are_cleared_but_no_running_one() {
    let mut cluster = with_workers(Cluster::empty(), 0);
    cluster.start_node("w1", &(worker_line("w1") + " --max-log-size 64K --app-data-ttl 1s"));
    let id = cluster.run(&script(&cluster, &format!("seq 100000; {WAITER}"), "--detach")).ok().stdout;
    wait_until("it has printed", || cluster.run("logs 1 --rank 0").stdout.ends_with("\n100000\n"));
    let logs = cluster.run("logs 1 --rank 0").ok();
    assert!(logs.stdout.len() <= 64 << 10 && logs.stderr.contains("no longer kept"));
    let short = cluster.run("submit --json -- true").ok().json();
    cluster.daemon("w1").await_log(&format!("cleared the folder of {}", short["id"].as_str().unwrap()));
    cluster.run("logs 2").fails(3, "w1 has no log of rank 0: its folder has been cleared");
    assert!(cluster.path("w1/data/work").join(id.trim()).join("files/run").exists());
    assert_eq!(cluster.json("drain w1")[0]["state"], "DECOMMISSIONED");
}

#[test]
fn a_program_of_another_user_cannot_read_the_key_or_outgrow_its_memory() {
    if !rustix::process::geteuid().is_root() {
        return skip("root");
    }
    let mut cluster = with_workers(Cluster::empty(), 0);
    fs::set_permissions(cluster.path("keys"), fs::Permissions::from_mode(0o755)).unwrap();
    cluster.start_node("w1", &(worker_line("w1") + " --run-as nobody"));
    let text = "id -un; touch own $HOME/own && echo wrote; cat ../../../../../keys/peer.pem /proc/$PPID/environ ../../../peer.secret; exit 0";
    let ended = cluster.run(&script(&cluster, text, "")).ok();
    assert_eq!(
        (&*ended.stdout, ended.stderr.matches("Permission denied").count()),
        ("[0] nobody\n[0] wrote\n", 3)
    );
    // Without cgroups, the worker has said so.
    if !cluster.daemon("w1").log().contains("not enforced") {
        let greedy = script(
            &cluster,
            "head -c 300M /dev/zero | tail -c 200M >/dev/null",
            "--executor-memory 32M --retries 0",
        );
        cluster.run(&greedy).fails(1, "ran out of memory");
    }
}
