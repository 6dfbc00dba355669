//! The Rust library, and `watch`.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::PermissionsExt,
    sync::{Arc, Mutex},
};

use rustix::process::Signal;
use serde_json::{Value, json};
use strew::{Broadcast, Client, Config, ErrorKind};
use tokio::runtime::Runtime;

use crate::{
    cluster::{Cluster, example, snapshot, wait_until},
    deploy::with_workers,
};

fn on(cluster: &Cluster, node: &str) -> Config {
    Config::default().data_dir(cluster.path(node).join("data"))
}

fn alone(cluster: &Cluster, role: &str) -> Config {
    Config::default().tracker(&cluster.address).key(cluster.path(format!("keys/{role}.pem")))
}

async fn connect(config: Config) -> Client {
    Client::connect(config).await.unwrap()
}

fn cached(cluster: &Cluster, node: &str) -> Vec<std::path::PathBuf> {
    let entries = fs::read_dir(cluster.path(node).join("data/cache/.strew")).unwrap().flatten();
    entries.map(|entry| entry.path()).filter(|path| path.extension().is_none()).collect()
}

fn fetches(cluster: &Cluster, node: &str) -> usize {
    cluster.daemon(node).log().matches("fetching value").count()
}

fn text(seed: &str, size: usize) -> String {
    crate::cluster::noise(seed, size).iter().map(|byte| char::from(32 + byte % 95)).collect()
}

#[test]
fn a_value_is_fetched_once_for_each_node_and_then_released() {
    let (cluster, words) = (Cluster::new(3), text("words", 3 << 20));
    Runtime::new().unwrap().block_on(async {
        let [n1, n2, n3] = [
            connect(on(&cluster, "n1")).await,
            connect(on(&cluster, "n2")).await,
            connect(on(&cluster, "n3")).await,
        ];
        let (handle, twin) = (n1.broadcast(&words).await.unwrap(), n1.broadcast(&words).await.unwrap());
        let passed = serde_json::to_string(&handle).unwrap();
        assert_eq!((passed.len(), cached(&cluster, "n2").len()), (57, 0));

        let mut tasks = tokio::task::JoinSet::new();
        for _ in 0..8 {
            let (client, handle) = (
                connect(on(&cluster, "n2")).await,
                serde_json::from_str::<Broadcast<String>>(&passed).unwrap(),
            );
            tasks.spawn(async move { handle.value(&client).await.unwrap() });
        }
        assert!(tasks.join_all().await.iter().all(|value| **value == words));
        let (first, second) = tokio::join!(handle.value(&n2), handle.value(&n2));
        assert!(Arc::ptr_eq(&first.unwrap(), &second.unwrap()));
        assert_eq!((fetches(&cluster, "n2"), cluster.json("ls")), (1, json!([])));

        assert!(
            handle.destroy(&n2).await.unwrap_err().to_string().contains("only the node that has published")
        );
        handle.unpersist(&n1).await.unwrap();
        assert_eq!(["n1", "n2"].map(|node| cached(&cluster, node).len()), [2, 0]);
        assert!(*handle.value(&n2).await.unwrap() == words && fetches(&cluster, "n2") == 2);

        handle.destroy(&n1).await.unwrap();
        handle.destroy(&n1).await.unwrap();
        for client in [&n1, &n2, &n3] {
            assert_eq!(handle.value(client).await.unwrap_err().kind(), ErrorKind::Destroyed);
            assert!(*twin.value(client).await.unwrap() == words);
        }
        twin.destroy(&connect(alone(&cluster, "admin")).await).await.unwrap();
        assert_eq!(["n1", "n2", "n3"].map(|node| cached(&cluster, node).len()), [0; 3]);
    });
}

#[test]
fn one_handle_does_not_wait_for_another() {
    let cluster = Cluster::new(3);
    Runtime::new().unwrap().block_on(async {
        let stuck = connect(on(&cluster, "n1")).await.broadcast(&1).await.unwrap();
        let free = connect(on(&cluster, "n2")).await.broadcast(&2).await.unwrap();
        let client = connect(on(&cluster, "n3")).await;
        cluster.daemon("n1").signal(Signal::STOP);
        tokio::select! {
            biased;
            value = stuck.value(&client) => panic!("{value:?}"),
            value = free.value(&client) => assert_eq!(*value.unwrap(), 2),
        }
        cluster.daemon("n1").signal(Signal::CONT);
        assert_eq!(*stuck.value(&client).await.unwrap(), 1);
    });
}

#[test]
fn the_pinned_copy_outlives_restarts_and_a_full_cache() {
    let (mut cluster, runtime, words) = (Cluster::new(1), Runtime::new().unwrap(), text("pinned", 600_000));
    cluster.start_peer("small", "--quota 1M");
    cluster.await_peers(2);
    let small = runtime.block_on(connect(on(&cluster, "small")));
    let handle = runtime.block_on(small.broadcast(&words)).unwrap();
    cluster.kill("small");
    cluster.kill("tracker");
    cluster.start_tracker("");
    cluster.start_peer("small", "--quota 1M");
    cluster.await_peers(2);
    runtime.block_on(async {
        assert!(small.broadcast(&words).await.unwrap_err().to_string().contains("--quota"));
        assert!(*handle.value(&connect(on(&cluster, "n1")).await).await.unwrap() == words);
    });

    // A node that was down drops its copy when it returns.
    cluster.stop("n1");
    runtime.block_on(handle.destroy(&small)).unwrap();
    cluster.start_peer("n1", "");
    wait_until("it has dropped it", || cached(&cluster, "n1").is_empty());
}

#[test]
fn wrong_bytes_and_wrong_types_are_never_a_value() {
    let cluster = Cluster::new(2);
    Runtime::new().unwrap().block_on(async {
        let value = json!({ "any": ["shape", 1.5, null] });
        let handle = connect(on(&cluster, "n1")).await.broadcast(&value).await.unwrap();
        assert_eq!(*handle.value(&connect(on(&cluster, "n2")).await).await.unwrap(), value);
        let copy = &cached(&cluster, "n2")[0];
        fs::set_permissions(copy, fs::Permissions::from_mode(0o644)).unwrap();
        fs::write(copy, String::from_utf8_lossy(&fs::read(copy).unwrap()).replace("shape", "SHAPE")).unwrap();
        let client = connect(on(&cluster, "n2")).await;
        assert_eq!(*handle.value(&client).await.unwrap(), value);

        let mistaken: Broadcast<BTreeMap<u8, u8>> = handle.to_string().parse().unwrap();
        assert_eq!(mistaken.value(&client).await.unwrap_err().kind(), ErrorKind::Usage);
        assert!(
            ["", "1abc", &handle.to_string().replacen('1', "2", 1)]
                .iter()
                .all(|text| text.parse::<Broadcast<Value>>().is_err())
        );
    });
}

#[test]
fn a_program_without_a_daemon_publishes_sends_and_gets() {
    let mut cluster = Cluster::new(2);
    cluster.file("tree/a", 100_000);
    cluster.file("tree/skipped.log", 10);
    cluster.stop("n2");
    Runtime::new().unwrap().block_on(async {
        let (laptop, node) = (connect(alone(&cluster, "admin")).await, connect(on(&cluster, "n1")).await);
        assert_eq!(*laptop.broadcast(&[1, 2]).await.unwrap().value(&node).await.unwrap(), [1, 2]);

        let seen = Arc::new(Mutex::new(Vec::new()));
        let note = || {
            let seen = seen.clone();
            move |progress: strew::Progress| seen.lock().unwrap().push((progress.bytes, progress.total))
        };
        let error = laptop.send(cluster.path("tree"), "first", "all").await.unwrap_err();
        assert!(error.kind() == ErrorKind::Partial && error.to_string().contains("n2"), "{error}");
        let sent = laptop
            .send(cluster.path("tree"), "llm/tree", "n1")
            .exclude("*.log")
            .progress(note())
            .await
            .unwrap();
        assert_eq!(
            (sent.version, sent.bytes, seen.lock().unwrap().pop()),
            (1, 100_000, Some((100_000, Some(100_000))))
        );
        fs::remove_file(cluster.path("tree/skipped.log")).unwrap();
        for (client, what) in [(&laptop, "llm/tree"), (&node, &sent.id)] {
            let fetched = client.get(what).progress(note()).await.unwrap();
            assert_eq!(
                (snapshot(fetched.path()), fetched.id()),
                (snapshot(&cluster.path("tree")), sent.id.clone())
            );
            assert_eq!(seen.lock().unwrap().pop(), Some((100_000, Some(100_000))));
        }
        assert!(node.get("nothing").await.unwrap_err().to_string().contains("nothing has been sent"));
        assert_eq!(node.send("tree", "x", "all").await.unwrap_err().kind(), ErrorKind::Usage);

        let fetched = laptop.get("llm/tree").await.unwrap();
        let path = fetched.path().to_owned();
        drop((fetched, laptop));
        assert!(!path.exists());

        cluster.run("init other").ok();
        let stranger = connect(alone(&cluster, "peer").key(cluster.path("other/peer.pem"))).await;
        assert!(stranger.get("llm/tree").await.unwrap_err().to_string().contains("do not trust each other"));
    });
}

#[test]
fn executors_use_handles_through_their_workers() {
    let (cluster, lookup) = (with_workers(Cluster::empty(), 2), example("lookup"));
    let run = |line: &str| {
        cluster.run(&format!("submit {}", line.replace("lookup", lookup.to_str().unwrap()))).ok().stdout
    };
    let published = run("--to w1 -- lookup publish one=1 two=zwei");
    assert_eq!(
        run(&format!("--executors 4 -- lookup {} two", published.split_whitespace().last().unwrap()))
            .matches("zwei")
            .count(),
        4
    );
    assert_eq!(["w1", "w2"].map(|worker| fetches(&cluster, worker)), [0, 1]);
}

#[test]
fn watch_prints_each_versions_own_path() {
    let mut cluster = Cluster::new(1);
    let watchers =
        ["watch model --count 3 --data-dir n1/data", "watch model --count 3"].map(|line| cluster.spawn(line));
    watchers.iter().for_each(|watcher| drop(watcher.await_log("nothing has been sent")));
    let await_line = |number: usize, text: &str| {
        for watcher in &watchers {
            wait_until("it has printed", || watcher.output().matches('\n').count() == number);
            assert_eq!(fs::read_to_string(watcher.output().lines().last().unwrap()).unwrap(), text);
        }
    };
    for (number, text) in [(1, "one"), (2, "two")] {
        fs::write(cluster.path("model"), text).unwrap();
        cluster.run("send model --to all").ok();
        await_line(number, text);
    }
    cluster.kill("n1");
    cluster.start_peer("n1", "");
    cluster.daemon("n1").await_log("joined");
    cluster.run("switch model 1 --to all").ok();
    for watcher in watchers {
        let lines = Vec::from_iter(watcher.wait().ok().stdout.lines().map(String::from));
        assert!(lines.len() == 3 && lines[0] == lines[2] && lines[0] != lines[1], "{lines:?}");
    }
    assert_eq!(cluster.run_on("n1", "watch model --count 1 --json").ok().json()["version"], 1);
    cluster.run("watch other --timeout 0.2").fails(1, "timed out");
}

#[test]
fn a_publisher_sends_a_url_switches_lists_and_removes_while_a_node_watches() {
    let cluster = Cluster::new(2);
    crate::teams::issue_publisher(&cluster, "red", "--dest team");
    let server = crate::urls::serve(|head, _| crate::urls::object(head, "", b"one"));
    cluster.file("tree/kept", 10);
    cluster.file("tree/skipped", 10);
    std::os::unix::fs::symlink("kept", cluster.path("tree/kept-link")).unwrap();
    Runtime::new().unwrap().block_on(async {
        let red = connect(Config::default().tracker(&cluster.address).key(cluster.path("red.pem"))).await;
        let mut watch = connect(on(&cluster, "n1")).await.watch("team/app");
        red.send(format!("{}/app", server.url), "team/", "all").message("first").await.unwrap();
        assert_eq!(fs::read(watch.next().await.unwrap()).unwrap(), b"one");

        let tree = red.send(cluster.path("tree"), "team/app", "all").except("n2");
        tree.include("kept*").follow_links(true).chmod("a+x").await.unwrap();
        let second = watch.next().await.unwrap();
        let link = fs::symlink_metadata(second.path().join("kept-link")).unwrap();
        assert!(link.is_file() && link.permissions().mode() & 0o111 == 0o111);
        assert!(second.version() == Some(2) && !second.path().join("skipped").exists());

        assert_eq!(red.switch_to_previous("team/app", "all").await.unwrap_err().kind(), ErrorKind::Partial);
        assert_eq!(watch.next().await.unwrap().version(), Some(1));
        let switched = red.switch("team/app", 2, "all").together(true).await.unwrap();
        assert_eq!(Vec::from_iter(switched.iter().map(|node| node.version)), [Some(2); 2]);
        let [first, second] = &red.ls(None).await.unwrap()[..] else { panic!() };
        assert_eq!((first.holder.as_deref(), first.message.as_deref()), (Some("red"), Some("first")));
        assert_eq!(second.current, ["n1", "n2"]);

        red.rm("team/app", "n2").await.unwrap();
        assert!(!cluster.path("n2/out/team/app").exists());
        assert!(red.rm("other", "all").await.unwrap_err().to_string().contains("may not touch"));
        assert_eq!(red.get("team/app").await.unwrap_err().kind(), ErrorKind::Usage);
    });
}

#[test]
fn values_are_listed_and_destroyed_from_the_command_line() {
    let cluster = Cluster::new(1);
    Runtime::new().unwrap().block_on(async {
        let client = connect(on(&cluster, "n1")).await;
        let first = client.broadcast(&1).await.unwrap();
        let second = client.broadcast(&2).await.unwrap();
        let values = cluster.json("values");
        let listed =
            values.as_array().unwrap().iter().find(|value| value["handle"] == first.to_string()).unwrap();
        assert_eq!((&listed["publisher"], &listed["holders"]), (&json!("n1"), &json!(1)));
        cluster.run(&format!("values --rm {} {second}", listed["value"].as_str().unwrap())).ok();
        assert_eq!(cluster.json("values"), json!([]));
        assert_eq!(first.value(&client).await.unwrap_err().kind(), ErrorKind::Destroyed);
    });
}

#[test]
fn a_user_outside_the_daemons_group_is_told_to_join_it() {
    if !rustix::process::geteuid().is_root() {
        return crate::cluster::skip("root");
    }
    let mut cluster = Cluster::new(1);
    fs::set_permissions(cluster.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    fs::create_dir(cluster.path("open")).unwrap();
    fs::set_permissions(cluster.path("open"), fs::Permissions::from_mode(0o777)).unwrap();
    let as_nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups";
    for line in ["get app open/copy", "get app open/copy --data-dir n1/data", "watch app"] {
        let ended = cluster.through(as_nobody, |cluster| {
            let mut command = cluster.command(line);
            cluster.start(command.env_remove("STREW_KEY").env("STREW_PEER_DATA_DIR", "n1/data")).wait()
        });
        assert!(
            ended.stderr.contains("the daemon's group") && !ended.stderr.to_lowercase().contains("key"),
            "{ended:?}"
        );
    }
}
