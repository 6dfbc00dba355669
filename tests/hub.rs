//! Paths, logins and repeated sends, with a mock of the Hugging Face Hub.

use std::{fs, os::unix::fs::FileExt};

use serde_json::{Value, json};

use crate::{
    cluster::{BLOCK, Cluster, Ended, noise},
    urls::{Server, object, path, reply, serve},
};

const FILES: [&str; 4] = ["config.json", "onnx/model.onnx", "onnx/vocab.txt", "weights.bin"];

/// Between the two commits, only the ONNX model changes.
fn bytes(commit: &str, name: &str) -> Vec<u8> {
    match name {
        "onnx/model.onnx" => noise(commit, 5 * BLOCK),
        "weights.bin" => noise(name, 9 * BLOCK + 1),
        _ => name.into(),
    }
}

/// As the Hub does, it lists only folders.
fn listing(commit: &str, folder: &str, is_recursive: bool) -> Vec<Value> {
    let is_listed = |name: &&&str| {
        let rest = if folder.is_empty() { Some(**name) } else { name.strip_prefix(&format!("{folder}/")) };
        rest.is_some_and(|rest| is_recursive || !rest.contains('/'))
    };
    let entry = |name: &&str| {
        let bytes = bytes(commit, name);
        json!({"type": "file", "path": name, "size": bytes.len(), "oid": blake3::hash(&bytes).to_hex()[..40]})
    };
    FILES.iter().filter(is_listed).map(entry).collect()
}

fn hub() -> Server {
    serve(|head, _| {
        let (route, query) = path(head).split_once('?').unwrap_or((path(head), ""));
        let found = |answer: Value| reply(200, "", answer.to_string().as_bytes());
        match &Vec::from_iter(route.split('/'))[1..] {
            ["api", "models", "org", _, "revision", "main"] => found(json!({"sha": "c1"})),
            ["api", "models", "org", _, "revision", "next%2fup"] => found(json!({"sha": "c2"})),
            ["api", "models", "org", _, "revision", "rotten"] => found(json!({"sha": "rotten"})),
            ["api", "models", "org", _, "tree", "rotten"] => {
                let mut entries = listing("rotten", "", true);
                entries[1]["lfs"] = json!({"oid": "0".repeat(64)});
                entries.remove(2);
                found(entries.into())
            }
            ["api", "models", "org", _, "tree", commit, folder @ ..] => {
                match listing(commit, &folder.join("/"), query.contains("recursive=true")) {
                    entries if entries.is_empty() => reply(404, "", b""),
                    entries => found(entries.into()),
                }
            }
            ["org", "gated", ..] if !head.contains("authorization: bearer saved") => reply(401, "", b""),
            ["org", _, "resolve", commit, name @ ..] => object(head, "", &bytes(commit, &name.join("/"))),
            _ => reply(404, "", b""),
        }
    })
}

fn send(cluster: &Cluster, hub: &Server, line: &str) -> Ended {
    hub.requests.lock().unwrap().clear();
    let mut command = cluster.command(&format!("send hf://org/{line} --json"));
    cluster.start(command.env("HF_ENDPOINT", &hub.url)).wait()
}

#[test]
fn a_path_names_a_file_or_a_folder_and_the_commit_is_shown() {
    let (cluster, hub) = (Cluster::new(1), hub());
    let sent = send(&cluster, &hub, "repo/onnx/model.onnx --to all").ok();
    assert!(sent.stderr.contains("is commit c1") && sent.json()["commit"] == "c1", "{sent:?}");
    let entry = &cluster.json("history")[0];
    assert!(entry["source"] == "hf://org/repo/onnx/model.onnx" && entry["commit"] == "c1", "{entry}");
    assert!(cluster.holds("n1", "model.onnx", &bytes("c1", "onnx/model.onnx")));
    send(&cluster, &hub, "repo@next/up/onnx --to all --include *.onnx").ok();
    assert!(cluster.holds("n1", "onnx/model.onnx", &bytes("c2", "onnx/model.onnx")));
    assert!(!hub.has_seen("vocab") && !hub.has_seen("weights"));
    assert_eq!(send(&cluster, &hub, "repo@next/up --to all").ok().json()["dest"], "repo");
    send(&cluster, &hub, "repo/onn --to all").fails(1, "revision main has no file or folder onn");
}

#[test]
fn the_saved_login_opens_a_gated_repository() {
    let (cluster, hub) = (Cluster::new(1), hub());
    send(&cluster, &hub, "gated --to all").fails(1, "`hf auth login` or HF_TOKEN");
    fs::create_dir_all(cluster.path("huggingface")).unwrap();
    fs::write(cluster.path("huggingface/token"), "\u{feff}saved\r\n").unwrap();
    send(&cluster, &hub, "gated --to all").ok();
    assert!(cluster.holds("n1", "gated/config.json", b"config.json"));
}

#[test]
fn what_a_target_holds_is_not_downloaded_again() {
    let (cluster, hub) = (Cluster::new(6), hub());
    let holds = |node: &str, commit: &str| {
        FILES.iter().all(|name| cluster.holds(node, &format!("repo/{name}"), &bytes(commit, name)))
    };
    let id = send(&cluster, &hub, "repo --to n1,n2").ok().json()["id"].clone();
    assert_eq!(send(&cluster, &hub, "repo --to n1,n2").ok().json()["id"], id);
    assert!(!hub.has_seen("weights.bin") && !hub.has_seen("model.onnx"));

    // What one node has lost comes from the other.
    let edited = fs::File::options().write(true).open(cluster.path("n1/out/repo/weights.bin")).unwrap();
    edited.write_all_at(b"edited in place", 7).unwrap();
    send(&cluster, &hub, "repo@next/up --to n1,n2").ok();
    assert!(!hub.has_seen("weights.bin") && holds("n1", "c2") && holds("n2", "c2"));
    send(&cluster, &hub, "repo --to n3").ok();
    assert!(hub.has_seen("weights.bin") && holds("n3", "c1"));

    // Nodes without it get it from one that has it, whatever their order.
    for (strategy, nodes) in [("swarm", "n2,n4"), ("chain", "n2,n5,n6")] {
        send(&cluster, &hub, &format!("repo@next/up --to {nodes} --strategy {strategy}")).ok();
        assert!(!hub.has_seen("weights.bin") && nodes.split(',').all(|node| holds(node, "c2")));
    }

    // A wrong download is noticed although the files after it are skipped.
    send(&cluster, &hub, "repo@rotten --to n1").fails(1, "SHA-256");

    // What the only node has lost is downloaded after all.
    fs::remove_file(cluster.path("n3/out/repo/weights.bin")).unwrap();
    assert!(send(&cluster, &hub, "repo --to n3").ok().stderr.contains("all of it is downloaded"));
    assert!(holds("n3", "c1"));
}
