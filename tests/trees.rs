use std::{
    ffi::OsStr,
    fs::{self, Permissions},
    os::unix::{
        ffi::OsStrExt,
        fs::{FileExt, MetadataExt, PermissionsExt, symlink},
    },
};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::cluster::{BLOCK, Cluster, column, noise, snapshot, wait_until};

fn fetched(report: &Value) -> Vec<usize> {
    let targets = report["targets"].as_array().unwrap().iter();
    targets.map(|target| target["fetched_bytes"].as_u64().unwrap() as usize).collect()
}

fn awkward_tree(cluster: &Cluster) {
    for (name, size) in
        [("empty", 0), ("a/one", 1), ("a.txt", BLOCK), ("a/b/c/large", 5 * BLOCK + 1), ("z", 2 * BLOCK)]
    {
        cluster.file(&format!("src/{name}"), size);
    }
    (0..300).for_each(|number| drop(cluster.file(&format!("src/many/{number}"), number)));
    let src = cluster.path("src");
    for name in [&b"\xff\xfe"[..], b"line\nbreak", b" -rf *", b".strew", &[b'x'; 255]] {
        fs::write(src.join(OsStr::from_bytes(name)), name).unwrap();
    }
    fs::create_dir_all(src.join("hollow/inside")).unwrap();
    for (target, name) in [("a/b", "to-folder"), ("nowhere", "dangling"), ("/etc/passwd", "a/absolute")] {
        symlink(target, src.join(name)).unwrap();
    }
    fs::hard_link(src.join("z"), src.join("twin")).unwrap();
    for (name, mode) in
        [("a/one", 0o400), ("a/b/c/large", 0o555), ("a/b", 0o500), ("hollow", 0o777), ("", 0o750)]
    {
        fs::set_permissions(src.join(name), Permissions::from_mode(mode)).unwrap();
    }
}

#[test]
fn a_tree_arrives_as_it_is_with_an_id_that_ignores_block_size_and_strategy() {
    let cluster = Cluster::new(3);
    awkward_tree(&cluster);
    let expected = snapshot(&cluster.path("src"));
    fs::set_permissions(cluster.path("src/a/b/c/large"), Permissions::from_mode(0o6555)).unwrap();
    cluster.socket("src/socket");
    let first = cluster.run("send src --dest deep/in/tree --to n1,n2 --json").ok();
    assert!(first.stderr.contains("skipping \"src/socket\""), "{first:?}");
    let second = cluster.json("send src/ --to n3 --block-size 64K --strategy chain");
    assert_eq!(first.json()["id"], second["id"]);
    for copy in ["n1/out/deep/in/tree", "n2/out/deep/in/tree", "n3/out/src"] {
        assert_eq!(snapshot(&cluster.path(copy)), expected, "{copy}");
        assert!(fs::read_link(cluster.path(copy)).unwrap().is_relative());
        assert_eq!(fs::metadata(cluster.path(copy).join("twin")).unwrap().nlink(), 1);
    }
    cluster.run("verify deep/in/tree").ok();
    fs::create_dir(cluster.path("nothing")).unwrap();
    cluster.run("send nothing --to all").ok();
    assert_eq!(snapshot(&cluster.path("n1/out/nothing")), snapshot(&cluster.path("nothing")));
}

#[test]
fn get_writes_a_plain_directory_and_replaces_one_only_when_forced() {
    let cluster = Cluster::new(2);
    awkward_tree(&cluster);
    let expected = snapshot(&cluster.path("src"));
    cluster.run("send src --dest app --to n1").ok();
    fs::create_dir(cluster.path("vacant")).unwrap();
    cluster.file("taken/mine", 5);
    cluster.run("get app fresh").ok();
    cluster.run("get app fresh").ok();
    cluster.run_on("n1", "get app vacant").ok();
    cluster.run_on("n2", "get app inside/").ok();
    cluster.run("get app taken").fails(1, "add --force");
    assert_eq!(fs::read_dir(cluster.path("taken")).unwrap().count(), 1);
    cluster.run_on("n2", "get app taken --force").ok();
    cluster
        .run(&format!("get app {} --force", cluster.path("x").parent().unwrap().display()))
        .fails(1, "is never replaced");
    for copy in ["fresh", "vacant", "inside/app", "taken"] {
        assert!(!cluster.path(copy).is_symlink());
        assert_eq!(snapshot(&cluster.path(copy)), expected, "{copy}");
    }
    // What the cache holds becomes the dest's without a transfer.
    assert_eq!(column(&cluster.json("switch app 1 --to n2")["targets"], "fetched_bytes"), json!([0]));
    assert_eq!(snapshot(&cluster.path("n2/out/app")), expected);
}

#[test]
fn a_new_version_replaces_the_old_whatever_changes_kind_or_was_written_into_it() {
    let cluster = Cluster::new(2);
    ["v1/gone", "v1/x", "v1/y/inner", "v2/x/inner", "v2/y"]
        .iter()
        .for_each(|name| drop(cluster.file(name, 100)));
    symlink("x", cluster.path("v1/z")).unwrap();
    fs::create_dir(cluster.path("v2/z")).unwrap();
    cluster.run("send v1 --dest app --to all").ok();
    let first = cluster.path("n1/out/app").canonicalize().unwrap();
    cluster.file("n1/out/app/__pycache__/a.pyc", 10);
    cluster.run("verify app").ok();
    cluster.run("send v2 --dest app --to all").ok();
    assert_eq!(snapshot(&cluster.path("n1/out/app")), snapshot(&cluster.path("v2")));
    assert!(first.join("__pycache__/a.pyc").exists() && first.join("gone").exists());
    let bytes = cluster.file("file", 100);
    cluster.run("send file --dest app --to all").ok();
    assert!(cluster.holds("n1", "app", &bytes));
    wait_until("the first version is gone", || !first.exists());
    cluster.run("send v1 --dest app --to all").ok();
    assert_eq!(snapshot(&cluster.path("n2/out/app")), snapshot(&cluster.path("v1")));
}

#[test]
fn only_what_changed_crosses_the_network() {
    let cluster = Cluster::new(1);
    (0..400).for_each(|number| drop(cluster.file(&format!("src/small/{number}"), 1000)));
    ["a", "b"].iter().for_each(|name| drop(cluster.file(&format!("src/{name}"), 20 * BLOCK + 7)));
    let send = |flags: &str| {
        let report = cluster.json(&format!("send src --to all {flags}"));
        let dest = report["dest"].as_str().unwrap();
        assert_eq!(snapshot(&cluster.path("n1/out").join(dest)), snapshot(&cluster.path("src")));
        let accounted = fetched(&report)[0] as u64 + report["targets"][0]["reused_bytes"].as_u64().unwrap();
        let outline_bytes = accounted - report["bytes"].as_u64().unwrap();
        assert!(outline_bytes < 100, "{report}");
        fetched(&report)[0]
    };
    assert_eq!(send(""), 400 * 1000 + 40 * BLOCK + 14);
    assert_eq!(send(""), 0);
    cluster.file("src/small/0-new", 123);
    fs::write(cluster.path("src/small/200"), noise("changed", 1000)).unwrap();
    assert_eq!(send(""), 1123);
    fs::rename(cluster.path("src/small"), cluster.path("src/moved")).unwrap();
    fs::rename(cluster.path("src/a"), cluster.path("src/moved/c")).unwrap();
    assert_eq!(send(""), 0);
    // Size and time stay as they were.
    let file = fs::File::options().write(true).open(cluster.path("src/b")).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(b"edit", 3 * BLOCK as u64).and_then(|()| file.set_modified(modified)).unwrap();
    assert!((4..BLOCK).contains(&send("")));
    fs::rename(cluster.path("src/moved/c"), cluster.path("src/d")).unwrap();
    assert_eq!(send("--block-size 64K --keep 1"), 0);
    assert_eq!(send("--block-size 512K"), 0);
    assert_eq!(send("--dest elsewhere"), 0);
}

#[test]
fn a_swarm_reuses_too_also_from_a_pipe_and_beside_a_node_that_has_nothing() {
    let cluster = Cluster::new(4);
    let mut bytes = cluster.file("data", 60 << 20);
    cluster.run("send data --to n[1-3]").ok();
    bytes[30 << 20] ^= 1;
    let mut send = cluster.spawn_piped("send - --dest data --to all --json");
    send.feed(&bytes);
    let fetched = fetched(&send.wait().ok().json());
    assert!(fetched[..3].iter().all(|&bytes| bytes <= 1 << 20) && fetched[3] >= bytes.len(), "{fetched:?}");
    assert!(["n1", "n2", "n3", "n4"].iter().all(|node| cluster.holds(node, "data", &bytes)));
}

#[test]
fn an_edited_version_never_leaks_into_the_next() {
    let cluster = Cluster::new(1);
    for (name, size) in [("large", 4 * BLOCK), ("small", 100), ("same", 100), ("swapped", 50), ("piped", 60)]
    {
        cluster.file(&format!("src/{name}"), size);
    }
    cluster.run("send src --to all").ok();
    let out = cluster.path("n1/out/src");
    fs::File::options().write(true).open(out.join("large")).unwrap().write_all_at(b"edit", 0).unwrap();
    fs::write(out.join("small"), [0; 100]).unwrap();
    ["swapped", "piped"].iter().for_each(|name| fs::remove_file(out.join(name)).unwrap());
    symlink("/dev/zero", out.join("swapped")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, out.join("piped"), 0o644.into()).unwrap();
    assert!((214..BLOCK).contains(&fetched(&cluster.json("send src --to all"))[0]));
    assert_eq!(snapshot(&out), snapshot(&cluster.path("src")));
    fs::write(out.join("same"), "edit").unwrap();
    cluster.run("switch src 1 --to all").fails(1, "no live node holds an intact copy");
}

#[test]
fn a_dry_run_lists_what_the_excludes_leave_and_sends_nothing() {
    let cluster = Cluster::new(1);
    ["src/.git/config", "src/a/x.pyc", "src/a/x.py", "src/log"]
        .iter()
        .for_each(|name| drop(cluster.file(name, 10)));
    let line = "send src --to all --exclude .git/ --exclude *.pyc --exclude log/";
    let preview = cluster.json(&format!("{line} --dry-run"));
    assert_eq!(
        (column(&preview["entries"], "path"), &preview["bytes"]),
        (json!(["a", "a/x.py", "log"]), &json!(20))
    );
    assert!(
        cluster
            .run(&format!("{line} --dry-run"))
            .ok()
            .stdout
            .ends_with("Would send 20 B in 2 files as src to n1.\n")
    );
    assert_eq!(cluster.json("ls"), json!([]));
    cluster.run("send src --to n2 --dry-run").fails(1, "no peer is named n2");
    cluster.run("send src --to all --exclude a[").fails(2, "unclosed");
    cluster.run("send src/log --to all --exclude a").fails(2, "for directories");
    cluster.run(line).ok();
    assert_eq!(snapshot(&cluster.path("n1/out/src")).len(), 4);
}

#[test]
fn a_tree_that_changes_while_it_is_sent_is_not_delivered() {
    let cluster = Cluster::new(1);
    cluster.file("src/z", 10);
    fs::File::create(cluster.path("src/a")).unwrap().set_len(80 << 20).unwrap();
    cluster.daemon("n1").signal(Signal::STOP);
    let send = cluster.spawn("send src --to all");
    wait_until("the send has begun", || cluster.json("status")["broadcasts"] != json!([]));
    fs::write(cluster.path("src/z"), [0; 10]).unwrap();
    cluster.daemon("n1").signal(Signal::CONT);
    send.wait().fails(1, "src/z changed while it was being sent");
    assert!(cluster.path("n1/out/src").symlink_metadata().is_err());
}
