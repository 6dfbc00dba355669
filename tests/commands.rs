use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::json;

use crate::cluster::{Cluster, column};

#[test]
fn init_makes_private_keys_and_never_overwrites() {
    let cluster = Cluster::empty();
    let before = cluster.read("keys/admin.pem");
    for name in ["tracker.pem", "peer.pem", "admin.pem", "ca.key"] {
        assert_eq!(
            fs::metadata(cluster.path("keys").join(name)).unwrap().permissions().mode() & 0o777,
            0o600
        );
    }
    cluster.run("init keys").fails(1, "never overwritten");
    assert_eq!(cluster.read("keys/admin.pem"), before);
}

#[test]
fn demo_sends_a_file_and_cleans_up() {
    let cluster = Cluster::empty();
    let bytes = cluster.file("data", 300_000);
    let report = cluster.json("demo data");
    assert_eq!(report["id"], blake3::hash(&bytes).to_string());
    assert_eq!(column(&report["targets"], "ok"), json!(vec![true; 8]));
    let mut left = fs::read_dir(cluster.path("")).unwrap().flatten();
    assert!(!left.any(|entry| entry.file_name().to_string_lossy().starts_with("strew-demo")));
}

#[test]
fn a_result_that_cannot_be_written_is_a_failure_unless_its_reader_has_left() {
    let cluster = Cluster::new(1);
    for line in ["peers", "ls --json", "completions bash"] {
        let full = fs::File::create("/dev/full").unwrap();
        let ended = cluster.start_with(&mut cluster.command(line), Some(full.into()), None).wait();
        ended.fails(1, "cannot write to standard output: No space left on device");

        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        cluster.start_with(&mut cluster.command(line), Some(writer.into()), None).wait().ok();
    }
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let mut cluster = Cluster::new(0);
    let lines = "\u{feff}# a node\r\nexport STREW_PEER_NAME=file\r\nSTREW_ZONE=\"file\"\r\n STREW_PEER_LABEL=a=1,b=2\r\n\
                 STREW_PEER_PORT=0\r\nSTREW_UNKNOWN=1\r\n";
    fs::write(cluster.path("node.env"), lines).unwrap();
    let mut command = cluster.command("peer --env-file node.env --name flag --host 127.0.0.1");
    command.env("STREW_PEER_NAME", "variable").env("STREW_ZONE", "variable").env("STREW_PEER_DATA_DIR", "d");
    let peer = cluster.start(command.env("STREW_PEER_PORT", "udp://127.0.0.1:7441"));
    let address = peer.await_log("listening on ");
    let peers = cluster.json("peers --wait 1");
    assert_eq!(
        json!(["name", "address", "zone", "labels", "state"].map(|key| &peers[0][key])),
        json!(["flag", address, "variable", {"a": "1", "b": "2"}, "ALIVE"])
    );

    cluster.run("peers --env-file missing.env").fails(2, "cannot read missing.env");
    cluster.start(cluster.command("peers").env("STREW_ZONE", "a,b")).wait().fails(2, "a,b");
    cluster.address.clear();
    cluster.run("peers").fails(2, "set STREW_TRACKER");
}

#[test]
fn completions_and_manual_pages_cover_the_commands() {
    let cluster = Cluster::empty();
    for shell in ["bash", "zsh", "fish"] {
        let script = cluster.run(&format!("completions {shell}")).ok().stdout;
        assert!(
            script.contains("dest-root") && script.contains("doctor") && !script.contains("ssh-guest"),
            "{shell}"
        );
    }
    cluster.run("man pages").ok();
    let page = fs::read_to_string(cluster.path("pages/strew-send.1")).unwrap();
    assert!(
        page.contains("STREW_KEY") && !page.contains("admin.pem]") && cluster.path("pages/strew.1").exists()
    );
}
