//! The libraries of one version against the daemons of the other.

use std::{
    path::Path,
    process::{Command, Stdio},
};

use strew::{Broadcast, Client, Config, ErrorKind};
use tokio::runtime::Runtime;

use super::{has, make_tree};
use crate::cluster::{Build, Cluster, has_released, released, skip, snapshot, wait_until};

/// Runs library.rs or library.py on a node. Without one, the program has an admin key and no daemon.
fn call(cluster: &Cluster, program: &dyn Fn(&str) -> Command, node: Option<&str>, line: &str) -> String {
    let mut command = program(line);
    if let Some(node) = node {
        command.env_remove("STREW_KEY").env_remove("STREW_TRACKER");
        command.env("STREW_PEER_DATA_DIR", cluster.path(node).join("data"));
    }
    cluster.start(&mut command).wait().ok().stdout.trim().into()
}

fn use_every_call(cluster: &Cluster, program: &dyn Fn(&str) -> Command) {
    let on = |node, line: &str| call(cluster, program, Some(node), line);
    let alone = |line: &str| call(cluster, program, None, line);
    make_tree(cluster, "tree");
    assert_eq!(alone("send tree app"), "1");
    assert!(has(cluster, "n1", "app", "tree") && has(cluster, "n2", "app", "tree"));
    assert_eq!([on("n1", "read app note"), alone("read app note")], ["tree"; 2]);

    let handle = on("n1", "publish hello");
    let value = format!("value {handle}");
    assert_eq!([on("n2", &value), alone(&value)], ["hello"; 2]);
    on("n1", &format!("unpersist {handle}"));
    assert_eq!(on("n2", &value), "hello");
    on("n1", &format!("destroy {handle}"));
    assert_eq!(on("n2", &value), "destroyed");

    let publisher = cluster.start(program("publish far").stdin(Stdio::piped()));
    wait_until("it has published", || publisher.output().ends_with('\n'));
    assert_eq!(on("n2", &format!("value {}", publisher.output().trim())), "far");
    publisher.wait().ok();
}

/// Current daemons, for released programs.
fn current_daemons() -> Cluster {
    let mut cluster = Cluster::new(2);
    cluster.build = Build::Released;
    cluster
}

async fn connect(cluster: &Cluster, node: &str) -> Client {
    Client::connect(Config::default().data_dir(cluster.path(node).join("data"))).await.unwrap()
}

#[test]
fn the_released_rust_library_works_and_shares_handles_with_this_one() {
    if !has_released() {
        return;
    }
    let cluster = current_daemons();
    let program = |line: &str| cluster.command_of(&released("library"), line);
    use_every_call(&cluster, &program);

    let old: Broadcast<String> = call(&cluster, &program, Some("n1"), "publish old").parse().unwrap();
    let new = Runtime::new().unwrap().block_on(async {
        let client = connect(&cluster, "n2").await;
        assert_eq!(*old.value(&client).await.unwrap(), "old");
        client.broadcast(&"new".to_owned()).await.unwrap()
    });
    assert_eq!(call(&cluster, &program, Some("n1"), &format!("value {new}")), "new");
}

#[test]
fn the_released_python_package_works() {
    if !has_released() {
        return;
    }
    // `python3` may be a launcher that needs this process's variables.
    let Ok(found) = Command::new("python3").args(["-c", "import sys; print(sys.executable)"]).output() else {
        return skip("python3");
    };
    let python = String::from_utf8(found.stdout).unwrap();
    let cluster = current_daemons();
    use_every_call(&cluster, &|line| {
        let mut command = cluster.command_of(Path::new(python.trim()), "-B");
        command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/released/library.py"));
        command.args(line.split(' ')).env("PYTHONPATH", released("python"));
        command
    });
}

#[test]
fn this_rust_library_works_against_released_daemons() {
    if !has_released() {
        return;
    }
    let cluster = Cluster::of(Build::Released, 2);
    make_tree(&cluster, "tree");
    Runtime::new().unwrap().block_on(async {
        let config = Config::default().tracker(&cluster.address).key(cluster.path("keys/admin.pem"));
        let alone = Client::connect(config).await.unwrap();
        let n1 = connect(&cluster, "n1").await;
        let n2 = connect(&cluster, "n2").await;
        assert_eq!(alone.send(cluster.path("tree"), "app", "n1").await.unwrap().version, 1);
        let handle = n1.broadcast(&7).await.unwrap();
        for client in [&n1, &n2, &alone] {
            assert_eq!(snapshot(client.get("app").await.unwrap().path()), snapshot(&cluster.path("tree")));
            assert_eq!(*handle.value(client).await.unwrap(), 7);
        }
        handle.unpersist(&n1).await.unwrap();
        handle.destroy(&n1).await.unwrap();
        assert_eq!(handle.value(&n2).await.unwrap_err().kind(), ErrorKind::Destroyed);
    });
}
