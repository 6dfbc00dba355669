//! What a send without a cluster does at its dest. A script stands in for ssh here, and gives each host a home folder.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt, chown, symlink},
    path::Path,
    process::Command,
};

use rustix::{
    fs::{XattrFlags, getxattr, setxattr},
    process::{Signal, geteuid},
};
use serde_json::Value;

use crate::{
    arrival::{backdate, times},
    cluster::{Cluster, Process, column, has_mounts, skip, snapshot, wait_until},
};

const MIB: usize = 1 << 20;
const NOBODY: u32 = 65534;

/// The hosts are `a` and `b`. `shell` starts the `sh` on each.
fn hosts(shell: &str) -> Cluster {
    let cluster = Cluster::empty();
    let script =
        format!("for word; do host=$last last=$word; done; export HOME=$PWD/$host; cd /; exec {shell}");
    fs::write(cluster.path("login"), script).unwrap();
    for host in ["a", "b"] {
        fs::create_dir(cluster.path(host)).unwrap();
    }
    cluster
}

fn send(cluster: &Cluster, line: &str) -> Process {
    let mut command = cluster.command(&format!("send {line} --json --advertise 127.0.0.1"));
    cluster.start(command.args(["--ssh-command", "sh login"]).env("PATH", "/usr/bin:/bin"))
}

fn fetched(sent: &Value) -> usize {
    let counts = column(&sent["targets"], "fetched_bytes");
    counts.as_array().unwrap().iter().map(|count| count.as_u64().unwrap() as usize).max().unwrap()
}

fn names(folder: &Path) -> Vec<String> {
    let mut names = Vec::from_iter(
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()),
    );
    names.sort();
    names
}

fn copy(cluster: &Cluster, from: &str, to: &str) {
    cluster.start(Command::new("cp").args(["-a", from, to]).current_dir(cluster.path(""))).wait().ok();
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// Keeps the file's size and its time.
fn edit_slyly(path: &Path, offset: usize) {
    let file = File::options().write(true).open(path).unwrap();
    let time = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(b"xy", offset as u64).unwrap();
    file.set_modified(time).unwrap();
}

#[test]
fn paths_mean_what_they_mean_to_scp() {
    let cluster = hosts("sh");
    let bytes = cluster.file("data", 100);
    cluster.file("tree/data", 10);
    fs::create_dir(cluster.path("a/elsewhere")).unwrap();
    symlink("elsewhere", cluster.path("a/link")).unwrap();
    for (dest, path) in [("~/x", "x"), ("y/z", "y/z"), ("~", "data"), ("~/new/", "new/data"), ("./~w", "~w")]
    {
        send(&cluster, &format!("data --ssh a --dest {dest}")).wait().ok();
        assert!(cluster.read(&format!("a/{path}")) == Some(bytes.clone()), "{dest}");
    }
    send(&cluster, "tree --ssh a --dest ~/").wait().ok();
    send(&cluster, "tree --ssh a --dest link").wait().ok();
    assert_eq!(names(&cluster.path("a/tree")), ["data"]);
    assert_eq!(names(&cluster.path("a/elsewhere")), ["data"]);
    symlink("elsewhere/later", cluster.path("a/dangling")).unwrap();
    send(&cluster, "data --ssh a --dest dangling --update").wait().ok();
    assert!(cluster.path("a/dangling").is_symlink() && cluster.read("a/elsewhere/later") == Some(bytes));
    send(&cluster, "tree --ssh a --dest link").wait().fails(1, "--force to replace only the symlink");
    let home = format!("tree --ssh a --update --dest {}/", cluster.path("a").display());
    send(&cluster, &home).wait().fails(1, "is your home folder");
    send(&cluster, "data --ssh a --dest ~no-such-user/x")
        .wait()
        .fails(1, "there is no user \"no-such-user\"");
    // Debian gives this user the home /bin, which cannot be replaced.
    send(&cluster, "data --ssh a --dest ~bin/sh/x").wait().fails(1, "cannot write /bin/sh/x");
}

#[test]
fn an_error_offers_the_gentle_ways_first_and_says_what_force_would_delete() {
    let cluster = hosts("sh");
    cluster.file("tree/data", 10);
    cluster.file("a/scratch/one", 3 * MIB);
    cluster.file("a/scratch/deep/two", MIB);
    let before = snapshot(&cluster.path("a"));
    let scratch = cluster.path("a/scratch").display().to_string();
    let advice = format!(
        "add --update to send only what differs and keep the host's own files, or name a path inside it, such as \
         {scratch}/tree; or add --force to delete all of it: 4.0 MiB in 2 files"
    );
    send(&cluster, "tree --ssh a --dest scratch").wait().fails(1, &advice);
    send(&cluster, "tree/data --ssh a --dest scratch --force")
        .wait()
        .fails(1, &format!("such as {scratch}/data"));
    send(&cluster, "tree/data --ssh a --dest scratch/one").wait().fails(1, "add --update");
    send(&cluster, "tree --ssh a --dest scratch/one --update").wait().fails(1, "is not a folder");
    assert_eq!(snapshot(&cluster.path("a")), before);
}

#[test]
fn the_source_itself_is_never_changed() {
    let cluster = hosts("sh");
    cluster.file("a/tree/data", 10);
    cluster.file("a/tree/notes", 10);
    let before = snapshot(&cluster.path("a"));
    send(&cluster, "a/tree --ssh a,b --dest tree --exclude notes --force").wait().ok();
    send(&cluster, "a/tree --ssh a --dest tree --chmod a-w --update").wait().fails(1, "is the source itself");
    assert_eq!(snapshot(&cluster.path("a")), before);
    assert_eq!(names(&cluster.path("b/tree")), ["data"]);
}

#[test]
fn an_update_of_a_file_fetches_only_what_differs() {
    let cluster = hosts("sh");
    let mut bytes = cluster.file("data", 16 * MIB);
    send(&cluster, "data --ssh a,b --dest data --update").wait().ok();
    let reader = File::open(cluster.path("a/data")).unwrap();
    let old = bytes.clone();
    bytes[MIB] ^= 1;
    bytes.splice(9 * MIB..9 * MIB, *b"shifts the rest");
    fs::write(cluster.path("data"), &bytes).unwrap();
    let sent = send(&cluster, "data --ssh a,b --dest data --update").wait().ok().json();
    assert!(fetched(&sent) < 16 * MIB / 20, "{sent}");
    assert!(cluster.read("a/data").as_ref() == Some(&bytes) && cluster.read("b/data") == Some(bytes));
    assert!(std::io::Read::bytes(std::io::BufReader::new(reader)).map(Result::unwrap).eq(old));

    let inode = cluster.path("a/data").metadata().unwrap().ino();
    set_mode(&cluster.path("data"), 0o700);
    send(&cluster, "data --ssh a --dest data --update").wait().ok();
    let found = cluster.path("a/data").metadata().unwrap();
    assert_eq!((found.ino(), found.mode() & 0o777), (inode, 0o700));
    assert_eq!(names(&cluster.path("a")), ["data"]);
}

#[test]
fn an_update_of_a_tree_replaces_what_differs_and_keeps_the_rest() {
    let cluster = hosts("sh");
    let source = |path: &str| cluster.path("tree").join(path);
    let there = |path: &str| cluster.path("a/tree").join(path);
    let kept = ["same/large", "same/small", "same/empty"];
    let replaced = ["large", "sly/large", "sly/small", "mode", "becomes-folder"];
    for path in kept.iter().chain(&replaced) {
        let size = if path.ends_with("large") { 4 * MIB } else { 1000 };
        cluster.file(&format!("tree/{path}"), if path.ends_with("empty") { 0 } else { size });
    }
    symlink("large", source("link")).unwrap();
    backdate(&source(""));
    send(&cluster, "tree --ssh a").wait().ok();
    cluster.file("a/tree/same/own", 10);
    // These second names show whether anything is written in place.
    fs::create_dir(cluster.path("old")).unwrap();
    for (number, path) in replaced.iter().enumerate() {
        fs::hard_link(there(path), cluster.path(format!("old/{number}"))).unwrap();
    }
    let old = snapshot(&cluster.path("old"));
    let inodes = || kept.map(|path| there(path).metadata().unwrap().ino());
    let inodes_before = inodes();

    File::options().write(true).open(source("large")).unwrap().write_all_at(b"xy", MIB as u64).unwrap();
    edit_slyly(&source("sly/large"), 2 * MIB);
    edit_slyly(&source("sly/small"), 5);
    set_mode(&source("mode"), 0o700);
    fs::remove_file(source("becomes-folder")).unwrap();
    cluster.file("tree/becomes-folder/deep/new", 10);
    fs::remove_file(source("link")).unwrap();
    symlink("mode", source("link")).unwrap();
    set_mode(&source("sly"), 0o555);
    let sent = send(&cluster, "tree --ssh a --update").wait().ok().json();
    assert!(fetched(&sent) < MIB / 4, "{sent}");
    assert_eq!((inodes(), snapshot(&cluster.path("old"))), (inodes_before, old));
    let (mut found, mut found_times) = (snapshot(&there("")), times(&there("")));
    assert!(
        found.remove(Path::new("same/own")).is_some() && found_times.remove(Path::new("same/own")).is_some()
    );
    assert_eq!((found, found_times), (snapshot(&source("")), times(&source(""))));
    assert_eq!(names(&cluster.path("a")), ["tree"]);
}

#[test]
fn an_update_changes_nothing_if_the_hosts_own_files_are_in_the_way() {
    let cluster = hosts("sh");
    for path in ["tree/first", "tree/clash", "tree/linked/new", "a/tree/clash/own", "b/tree/x", "outside/own"]
    {
        cluster.file(path, 10);
    }
    symlink("../../outside", cluster.path("b/tree/linked")).unwrap();
    let state = || ["a/tree", "b/tree", "outside"].map(|path| snapshot(&cluster.path(path)));
    let before = state();
    let refused = send(&cluster, "tree --ssh a,b --update")
        .wait()
        .fails(1, "add --force to delete it: 10 B in 1 file. What has arrived stays in");
    refused.fails(1, "linked is a symlink, and in the source it is a folder");
    assert_eq!(state(), before);
    send(&cluster, "tree --ssh a,b --update --force").wait().ok();
    fs::remove_file(cluster.path("b/tree/x")).unwrap();
    let wanted = snapshot(&cluster.path("tree"));
    assert_eq!(state(), [wanted.clone(), wanted, before[2].clone()]);
    assert_eq!(names(&cluster.path("a")), ["tree"]);
}

#[test]
fn an_interrupted_update_resumes() {
    let cluster = hosts("sh");
    cluster.file("tree/large", 8 * MIB);
    cluster.file("a/tree/large", 10);
    cluster.file("a/file", 10);
    let arrived_bytes = || {
        let usage = Command::new("du").args(["-s", "-B1"]).arg(cluster.path("a")).output().unwrap();
        String::from_utf8(usage.stdout).unwrap().split('\t').next().unwrap().parse::<usize>().unwrap()
    };
    for (source, dest, signal) in [("tree", "tree", Signal::INT), ("tree/large", "file", Signal::KILL)] {
        let line = format!("{source} --ssh a --dest {dest} --update");
        let before = (snapshot(&cluster.path("a").join(dest)), arrived_bytes());
        let first = send(&cluster, &format!("{line} --max-rate 2MB/s"));
        wait_until("blocks have arrived", || arrived_bytes() > before.1 + 2 * MIB);
        first.signal(signal);
        let ended = first.wait();
        if signal == Signal::INT {
            ended.fails(1, "the same command resumes");
        }
        assert_eq!(snapshot(&cluster.path("a").join(dest)), before.0);
        let sent = send(&cluster, &line).wait().ok().json();
        assert!(fetched(&sent) < 7 * MIB, "{sent}");
        assert_eq!(snapshot(&cluster.path("a").join(dest)), snapshot(&cluster.path(source)));
        assert_eq!(names(&cluster.path("a")), ["file", "tree"]);
    }
}

#[test]
fn an_update_needs_no_room_for_unchanged_files_and_crosses_mounts() {
    if !has_mounts() {
        return;
    }
    let mounts = "mount -t tmpfs -o size=6m,mode=755 none $HOME/tree && cp -a $HOME/old/. $HOME/tree && mount --bind $HOME/inner $HOME/tree/inner";
    let cluster = hosts(&format!("unshare -m sh -c '{mounts} && sh && cp -a $HOME/tree $HOME/result'"));
    cluster.file("tree/large", 4 * MIB);
    cluster.file("tree/inner/changed", 10);
    copy(&cluster, "tree", "a/old");
    cluster.file("tree/inner/changed", 20);
    cluster.file("a/inner/changed", 10);
    fs::create_dir(cluster.path("a/tree")).unwrap();
    send(&cluster, "tree --ssh a --update").wait().ok();
    let wanted = snapshot(&cluster.path("tree"));
    wait_until("the result is copied out", || {
        cluster.path("a/result").exists() && snapshot(&cluster.path("a/result")) == wanted
    });
}

#[test]
fn hosts_with_a_shared_home_each_fill_their_own_disk() {
    let cluster = hosts("env HOME=$HOME/../home sh");
    cluster.file("tree/data", 10);
    cluster.file("home/mount/.keep", 0);
    if !has_mounts() {
        return;
    }
    // Only `a` has a disk of its own there, and it comes second.
    let script = fs::read_to_string(cluster.path("login")).unwrap().replace(
        "exec env",
        "[ $host = b ] || until ls $HOME/../home/.strew-get-*/claim-*/b >/dev/null 2>&1; do sleep 0.05; done; exec \
         unshare -m sh -c '[ $0 = b ] || mount --bind $HOME $HOME/../home/mount; exec \"$@\"' $host env",
    );
    fs::write(cluster.path("login"), script).unwrap();
    send(&cluster, "tree --ssh a,b --dest mount --update").wait().ok();
    assert_eq!(names(&cluster.path("a")), ["data"]);
    assert_eq!(names(&cluster.path("home/mount")), [".keep", "data"]);
}

#[test]
fn acls_are_those_that_scp_would_give() {
    const ACCESS: &str = "system.posix_acl_access";
    // The owner, one more user, the group, the mask and the others, as Linux stores them.
    let acl_for = |user: u32| {
        let entries =
            [(1_u16, 7_u16, u32::MAX), (2, 4, user), (4, 5, u32::MAX), (16, 5, u32::MAX), (32, 5, u32::MAX)];
        let entries = entries.map(|(tag, rights, id)| {
            [&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat()
        });
        [2_u32.to_le_bytes().to_vec(), entries.concat()].concat()
    };
    let cluster = hosts("sh");
    for path in ["tree/old", "tree/new", "tree/sub/new", "a/tree/old", "a/tree/sub/own"] {
        cluster.file(path, 10);
    }
    for (path, name, user) in
        [("old", ACCESS, 11), ("", "system.posix_acl_default", 22), ("sub", "system.posix_acl_default", 33)]
    {
        if setxattr(cluster.path("a/tree").join(path), name, &acl_for(user), XattrFlags::empty()).is_err() {
            return skip("a file system with ACLs");
        }
    }
    send(&cluster, "tree --ssh a --update").wait().ok();
    let named_user = |path: &str| {
        let mut acl = [0; 44];
        getxattr(cluster.path("a/tree").join(path), ACCESS, &mut acl).unwrap();
        acl[16]
    };
    assert_eq!(["old", "new", "sub/new"].map(named_user), [11, 22, 33]);
}

#[test]
fn owners_and_groups_are_those_that_scp_would_give() {
    const PROJECT: u32 = 4242;
    const OTHER: u32 = 4343;
    if !geteuid().is_root() {
        return skip("root");
    }
    // `a` is a user in the project's group, and not in the other. `b` is root.
    let cluster = hosts(&format!(
        "$([ $host = a ] && echo setpriv --reuid={NOBODY} --regid={NOBODY} --groups={PROJECT}) sh"
    ));
    set_mode(&cluster.path(""), 0o755);
    let folder = |path: &str, group, mode| {
        fs::create_dir_all(cluster.path(path)).unwrap();
        chown(cluster.path(path), Some(NOBODY), Some(group)).unwrap();
        set_mode(&cluster.path(path), mode);
    };
    let rights = |path: &str| {
        let found = cluster.path(path).metadata().unwrap();
        (found.uid(), found.gid(), found.mode() & 0o2000 != 0)
    };
    cluster.file("tree/sub/data", 10);
    folder("a", NOBODY, 0o755);
    folder("a/project", PROJECT, 0o2775);
    send(&cluster, "tree --ssh a --dest project").wait().ok();
    send(&cluster, "tree --ssh a --dest project/sub/new").wait().ok();
    for path in ["a/project", "a/project/sub", "a/project/sub/new", "a/project/sub/new/sub"] {
        assert_eq!(rights(path), (NOBODY, PROJECT, true), "{path}");
    }
    assert_eq!(rights("a/project/sub/new/sub/data"), (NOBODY, PROJECT, false));

    folder("a/plain", NOBODY, 0o755);
    folder("a/plain/sub", OTHER, 0o2755);
    send(&cluster, "tree --ssh a --dest plain --update").wait().ok();
    assert_eq!(
        (rights("a/plain/sub"), rights("a/plain/sub/data")),
        ((NOBODY, OTHER, true), (NOBODY, OTHER, false))
    );

    // A colleague's folder, in which nothing differs, is left alone.
    copy(&cluster, "tree/sub", "a/project/theirs");
    copy(&cluster, "tree/sub", "tree/theirs");
    send(&cluster, "tree --ssh a --dest project --update").wait().ok();
    assert_eq!(rights("a/project/theirs/data").0, 0);

    for (path, line) in [("b/tree/sub/data", "tree --update"), ("b/data", "tree/sub/data --force")] {
        cluster.file(path, 20);
        chown(cluster.path(path), Some(NOBODY), Some(OTHER)).unwrap();
        send(&cluster, &format!("{line} --ssh b")).wait().ok();
        assert_eq!((rights(path), cluster.read(path).unwrap().len()), ((NOBODY, OTHER, false), 10));
    }
}
