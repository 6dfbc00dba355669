//! Programs that ask for the same thing at the same path at once all succeed.

use std::fs;

use crate::cluster::{BLOCK, Cluster, snapshot};

const PROGRAMS: usize = 6;

fn get_at_once(cluster: &Cluster, line: &str) {
    let mut programs = Vec::new();
    for index in 0..PROGRAMS {
        // Those without a daemon fetch into the folder that they write to.
        let daemon = if index % 3 == 0 { "" } else { "--data-dir n1/data" };
        programs.push(cluster.spawn(&format!("{line} {daemon}")));
    }
    for program in programs {
        program.wait().ok();
    }
}

#[test]
fn all_get_the_same_file() {
    let cluster = Cluster::new(1);
    let bytes = cluster.file("data", 40 * BLOCK);
    cluster.run("send data --to all").ok();
    fs::create_dir(cluster.path("got")).unwrap();
    cluster.file("got/other", 10);
    for (path, flags) in [("got/new", ""), ("got/forced", "--force"), ("got/other", "--force")] {
        get_at_once(&cluster, &format!("get data {path} {flags}"));
        assert_eq!(cluster.read(path).as_ref(), Some(&bytes));
    }
    assert_eq!(fs::read_dir(cluster.path("got")).unwrap().count(), 3);
}

#[test]
fn all_get_the_same_tree() {
    let cluster = Cluster::new(1);
    for folder in ["tree/inner", "got/empty", "got/empty-forced", "got/other"] {
        fs::create_dir_all(cluster.path(folder)).unwrap();
    }
    for index in 0..20 {
        cluster.file(&format!("tree/{index}"), BLOCK);
        cluster.file(&format!("tree/inner/{index}"), 100);
    }
    cluster.file("got/other/old", 10);
    cluster.run("send tree --to all").ok();
    let cases = [
        ("got/new", "got/new"),
        ("got/new", "got/new"),
        ("got/forced --force", "got/forced"),
        ("got/empty", "got/empty"),
        ("got/empty-forced --force", "got/empty-forced"),
        ("got/other --force", "got/other"),
        ("got/", "got/tree"),
    ];
    for (arguments, path) in cases {
        get_at_once(&cluster, &format!("get tree {arguments}"));
        assert_eq!(snapshot(&cluster.path(path)), snapshot(&cluster.path("tree")), "{arguments}");
    }
    assert_eq!(fs::read_dir(cluster.path("got")).unwrap().count(), 6);
}
