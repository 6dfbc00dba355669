//! A tree works as it arrives: its times, its rights, its links, and the files that were chosen.

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink},
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, SystemTime},
};

use rustix::{fs::XattrFlags, process::Signal};

use crate::{
    cluster::{BLOCK, Cluster, column, has_mounts, skip, snapshot, wait_until},
    deploy::{script, with_workers},
};

/// Each entry below the root, with its modification time.
pub fn times(root: &Path) -> BTreeMap<PathBuf, SystemTime> {
    let paths = snapshot(root).into_keys().filter(|path| path != Path::new(""));
    paths
        .map(|path| (path.clone(), root.join(path).symlink_metadata().unwrap().modified().unwrap()))
        .collect()
}

/// Gives each file and folder a time of its own, long ago.
pub fn backdate(root: &Path) {
    for (number, path) in (1..).zip(snapshot(root).into_keys().map(|path| root.join(path))) {
        if !path.is_symlink() {
            let time = SystemTime::UNIX_EPOCH + Duration::new(1_000_000_000 + 1000 * number, 123_456_789);
            File::open(path).unwrap().set_modified(time).unwrap();
        }
    }
}

fn old_tree(cluster: &Cluster, name: &str) {
    for (path, size) in [("empty", 0), ("a/small", 100), ("a/b/large", 3 * BLOCK), ("z", 9000)] {
        cluster.file(&format!("{name}/{path}"), size);
    }
    symlink("a/small", cluster.path(name).join("link")).unwrap();
    backdate(&cluster.path(name));
}

fn mode(path: PathBuf) -> u32 {
    path.metadata().unwrap().mode() & 0o777
}

fn paths(root: PathBuf) -> String {
    Vec::from_iter(snapshot(&root).into_keys().skip(1).map(|path| path.display().to_string())).join(" ")
}

#[test]
fn times_arrive_on_late_nodes_through_get_and_after_a_repair_but_change_no_id() {
    let mut cluster = Cluster::new(1);
    old_tree(&cluster, "src");
    let expected = times(&cluster.path("src"));
    let id = cluster.json("send src --to all")["id"].clone();
    cluster.stop("n1");
    cluster.start_peer("n1", "");
    cluster.start_peer("late", "");
    wait_until("the late node has it", || cluster.path("late/out/src").exists());
    fs::write(cluster.path("n1/out/src/z"), "edited").unwrap();
    cluster.run("verify src --repair").ok();
    cluster.run_on("n1", "get src through-daemon").ok();
    cluster.run("get src alone").ok();
    let recently = SystemTime::now() - Duration::from_secs(86_400);
    for copy in ["n1/out/src", "late/out/src", "through-daemon", "alone"] {
        assert_eq!(times(&cluster.path(copy)), expected, "{copy}");
        assert!(cluster.path(copy).metadata().unwrap().modified().unwrap() > recently, "{copy}");
    }
    assert_eq!(cluster.json("send src --to all --no-times")["id"], id);
    assert!(times(&cluster.path("late/out/src")).into_values().all(|time| time > recently));
}

#[test]
fn a_programs_files_keep_their_times() {
    let cluster = with_workers(Cluster::empty(), 1);
    old_tree(&cluster, "job");
    let expected = cluster.path("job/a/small").metadata().unwrap().mtime();
    let ran = cluster.run(&script(&cluster, "stat -c %Y a/small", "")).ok();
    assert!(ran.stdout.contains(&expected.to_string()), "{ran:?}");
}

#[test]
fn readers_get_the_rights_of_the_folder_around_a_dest_whatever_the_umask() {
    if !rustix::process::geteuid().is_root() {
        return skip("root");
    }
    const GROUP: u32 = 4242;
    let mut cluster = Cluster::new(0);
    let line = format!("umask 077 && exec \"$0\" {}", Cluster::peer_line("n1"));
    cluster.start_peer_through("n1", Command::new("sh").args(["-c", &line]));
    cluster.await_peers(1);
    let team = cluster.path("n1/out/team");
    fs::create_dir(&team).unwrap();
    chown(&team, None, Some(GROUP)).unwrap();
    fs::set_permissions(&team, Permissions::from_mode(0o2775)).unwrap();
    // The owner, user 777, the group, the mask and others, as the kernel keeps them.
    let rules: [(u16, u16, u32); 5] = [(1, 7, !0), (2, 5, 777), (4, 5, !0), (16, 7, !0), (32, 0, !0)];
    let rules = rules
        .map(|(tag, rights, id)| [&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat());
    let acl = [vec![2, 0, 0, 0], rules.concat()].concat();
    rustix::fs::setxattr(&team, "system.posix_acl_default", &acl, XattrFlags::empty()).unwrap();
    old_tree(&cluster, "src");
    for line in ["src --dest team/new/tree", "src/z --dest team/file", "src --dest open/to/all"] {
        cluster.run(&format!("send {line} --to all")).ok();
    }
    cluster.run("get open/to/all n1/out/team/got").ok();
    for path in ["new", "new/tree", "new/tree/a/small", "new/tree/a/b/large", "file", "got/a/small"] {
        assert_eq!(team.join(path).metadata().unwrap().gid(), GROUP, "{path}");
        let mut found = [0; 100];
        let len = rustix::fs::getxattr(team.join(path), "system.posix_acl_access", &mut found).unwrap();
        assert!(found[4..len].chunks(8).any(|rule| rule == rules[1]), "{path}");
    }
    assert_eq!(["", "open", "open/to"].map(|path| mode(cluster.path("n1/out").join(path))), [0o755; 3]);
    assert_eq!(fs::read_dir(&team).unwrap().count(), 3);
    cluster.run("verify team/new/tree").ok();
}

#[test]
fn links_that_would_lead_nowhere_and_private_files_are_warned_of_and_flags_mend_both() {
    let cluster = Cluster::new(1);
    let weights = cluster.file("repo/blobs/1", 5 * BLOCK);
    fs::set_permissions(cluster.path("repo/blobs/1"), Permissions::from_mode(0o600)).unwrap();
    cluster.file("repo/snapshot/config", 10);
    let link = |target: &str, name: &str| symlink(target, cluster.path("repo/snapshot").join(name)).unwrap();
    link("config", "inside");
    link("/bin/sh", "system");
    assert_eq!(cluster.run("send repo/snapshot --to all").ok().stderr, "");
    link("../blobs/1", "weights");
    link("../blobs", "folder");
    let warned = cluster.run("send repo/snapshot --to all").ok().stderr;
    assert!(
        warned.contains("snapshot/folder\" and 1 more symlink may") && warned.contains("--follow-links"),
        "{warned}"
    );

    let following = "send repo/snapshot --to all --follow-links --exclude system";
    let warned = cluster.run(following).ok().stderr;
    assert!(warned.contains("only the daemon's user") && warned.contains("--chmod"), "{warned}");
    assert_eq!(cluster.run(&format!("{following} --chmod a+rX,a-w")).ok().stderr, "");
    assert!(
        cluster.holds("n1", "snapshot/weights", &weights)
            && cluster.holds("n1", "snapshot/folder/1", &weights)
    );
    assert_eq!(
        ["", "folder", "weights"].map(|path| mode(cluster.path("n1/out/snapshot").join(path))),
        [0o555, 0o555, 0o444]
    );
    assert!(cluster.run("send repo/blobs/1 --to all").ok().stderr.contains("--chmod"));
    cluster.run("send repo/blobs/1 --to all --chmod 640").ok();
    assert_eq!(mode(cluster.path("n1/out/1")), 0o640);

    link(".", "circle");
    cluster.run(following).fails(1, "circle leads back to a folder above it");
    link("nothing", "dangling");
    cluster
        .run(&format!("{following} --exclude circle"))
        .fails(1, "dangling is a symlink that leads nowhere");
    cluster.run("send repo --to all --chmod u+s").fails(2, "setuid");
}

#[test]
fn include_chooses_and_a_negated_pattern_brings_back() {
    let cluster = Cluster::new(1);
    for name in ["big.gguf", "small.gguf", "docs/a.md", "docs/deep/b.json", "c.json", "other/d"] {
        cluster.file(&format!("src/{name}"), 10);
    }
    let sent = |flags: &str| {
        cluster.run(&format!("send src --to all {flags}")).ok();
        paths(cluster.path("n1/out/src"))
    };
    assert_eq!(sent("--exclude *.gguf --exclude !small.gguf --exclude */"), "c.json small.gguf");
    assert_eq!(sent("--include *.json"), "c.json docs docs/deep docs/deep/b.json");
    assert_eq!(
        sent("--include docs --include *.gguf --exclude big* --exclude deep"),
        "docs docs/a.md small.gguf"
    );
    cluster.run("send src --to all --include typo").fails(1, "nothing in the source matches --include");
    cluster.run("send src/c.json --to all --include *").fails(2, "--include is for directories");
}

fn shards(cluster: &Cluster) {
    for number in 0..4 {
        cluster.file(&format!("src/data/shard{number}.bin"), 20 * BLOCK);
        for part in 0..10 {
            cluster.file(&format!("src/notes/{part}.of{number}"), 1000);
        }
    }
    backdate(&cluster.path("src"));
}

fn assert_is_shard(cluster: &Cluster, copy: &str, number: usize) {
    let is_chosen = |path: &PathBuf| {
        let name = path.to_str().unwrap();
        !name.contains('/')
            || name.ends_with(&format!("{number}.bin"))
            || name.ends_with(&format!(".of{number}"))
    };
    let mut expected = snapshot(&cluster.path("src"));
    expected.retain(|path, _| is_chosen(path));
    assert_eq!(snapshot(&cluster.path(copy)), expected, "{copy}");
    let mut expected = times(&cluster.path("src"));
    expected.retain(|path, _| is_chosen(path));
    assert_eq!(times(&cluster.path(copy)), expected, "{copy}");
}

#[test]
fn get_fetches_only_the_chosen_files_also_where_all_would_not_fit() {
    let mut cluster = Cluster::new(1);
    cluster.start_peer("small", "--quota 700K");
    cluster.start_peer("roomy", "");
    cluster.await_peers(3);
    shards(&cluster);
    cluster.run("send src --to n1").ok();
    let line = |number: usize, path: &str| {
        format!("get src {path} --include shard{number}.bin --include *.of{number}")
    };
    cluster.run_on("small", &line(1, "one")).ok();
    assert_is_shard(&cluster, "one", 1);
    let cached = snapshot(&cluster.path("small/data/cache")).into_keys();
    let cached = Vec::from_iter(cached.filter_map(|path| Some(path.extension()?.to_str()?.to_owned())));
    assert_eq!(
        ["bin", "of1", "of2"].map(|kind| cached.iter().filter(|other| *other == kind).count()),
        [1, 10, 0]
    );
    assert_eq!(column(&cluster.json("ls"), "kept"), serde_json::json!([[]]));
    cluster.run_on("small", &line(1, "one")).ok();
    cluster.run_on("small", &line(2, "one")).fails(1, "add --force");
    cluster.run_on("small", "get src all --include data").fails(1, "--quota");

    // On one node at once, with one program that wants everything. Then as a temporary peer, and on the holder.
    let through_roomy = |line: String| cluster.spawn(&format!("{line} --data-dir roomy/data"));
    let gets = [line(0, "zero"), line(3, "three"), "get src whole".into()].map(through_roomy);
    for get in gets {
        get.wait().ok();
    }
    cluster.run(&line(2, "alone")).ok();
    cluster.run_on("n1", &line(2, "held")).ok();
    for (copy, number) in [("zero", 0), ("three", 3), ("alone", 2), ("held", 2)] {
        assert_is_shard(&cluster, copy, number);
    }
    assert_eq!(snapshot(&cluster.path("whole")), snapshot(&cluster.path("src")));
    cluster.run("get src none --include typo").fails(1, "nothing in it matches --include");
    assert!(!cluster.path("none").exists());
    cluster.run("send src/data/shard0.bin --to n1").ok();
    cluster.run_on("n1", "get shard0.bin --include x").fails(2, "--include is for directories");
}

#[test]
fn a_get_of_everything_or_a_switch_beside_a_get_of_one_shard_harms_neither() {
    let mut cluster = Cluster::new(1);
    cluster.start_peer("small", "--quota 700K");
    cluster.await_peers(2);
    shards(&cluster);
    cluster.run("send src --to n1").ok();
    cluster.daemon("n1").signal(Signal::STOP);
    let shard = cluster.spawn("get src one --include shard1.bin --include *.of1 --data-dir small/data");
    cluster.daemon("small").await_log("fetching src");
    cluster.run_on("small", "get src all").fails(1, "--quota");
    let switch = cluster.spawn("switch src 1 --to small");
    wait_until("it has started over", || cluster.daemon("small").log().matches("fetching src").count() == 2);
    cluster.daemon("n1").signal(Signal::CONT);
    shard.wait().ok();
    switch.wait().ok();
    assert_is_shard(&cluster, "one", 1);
    assert_eq!(snapshot(&cluster.path("small/out/src")), snapshot(&cluster.path("src")));
}

#[test]
fn nodes_that_each_get_another_shard_do_not_wait_for_each_other() {
    let cluster = Cluster::new(5);
    shards(&cluster);
    cluster.run("send src --to n1 --strategy chain").ok();
    let get = |number: usize| {
        let includes = format!("--include shard{number}.bin --include *.of{number}");
        cluster.spawn(&format!("get src got{number} {includes} --data-dir n{}/data", number + 2))
    };
    for (number, get) in [0, 1, 2, 3].map(get).into_iter().enumerate() {
        get.wait().ok();
        assert_is_shard(&cluster, &format!("got{number}"), number);
    }
}

#[test]
fn a_program_that_sees_only_the_socket_gets_its_files_and_their_times() {
    if !has_mounts() {
        return;
    }
    let cluster = Cluster::new(2);
    shards(&cluster);
    cluster.run("send src --to n1").ok();
    let line = "mount -t tmpfs none n2/data/cache && exec \"$0\" get src got --data-dir n2/data --include *1.bin --include '*.of1'";
    let mut get = Command::new("unshare");
    get.args(["-rm", "sh", "-c", line]).arg(cluster.build.binary()).current_dir(cluster.path(""));
    cluster.start(&mut get).wait().ok();
    assert_is_shard(&cluster, "got", 1);
}

#[test]
fn get_with_force_replaces_a_folder_from_an_image_and_a_mount_point() {
    if !has_mounts() {
        return;
    }
    let cluster = Cluster::new(1);
    old_tree(&cluster, "src");
    cluster.run("send src --to all").ok();
    cluster.file("image/model/a/stale", 10);
    let script = "mkdir root layers && mount -t tmpfs none layers && mkdir layers/upper layers/work \
        && mount -t overlay -o lowerdir=image,upperdir=layers/upper,workdir=layers/work,userxattr none root \
        && mkdir root/volume && mount -t tmpfs none root/volume && touch root/volume/stale \
        && for path in model volume; do \"$0\" get src root/$path --force --data-dir n1/data || exit; done \
        && mkdir -p root/nest/inner && mount -t tmpfs none root/nest && mkdir root/nest/inner && touch root/nest/mine \
        && mount -t tmpfs none root/nest/inner && ! \"$0\" get src root/nest --force --data-dir n1/data \
        && cp -a root result";
    let mut get = Command::new("unshare");
    get.args(["-rm", "sh", "-c", script]).arg(cluster.build.binary()).current_dir(cluster.path(""));
    cluster.start(&mut get).wait().ok();
    for path in ["result/model", "result/volume"] {
        assert_eq!(snapshot(&cluster.path(path)), snapshot(&cluster.path("src")), "{path}");
    }
    assert_eq!(fs::read_dir(cluster.path("result")).unwrap().count(), 3);
    assert_eq!(paths(cluster.path("result/nest")), "inner mine");
}
