//! The released version beside this one. tests/released/build makes it.

mod commands;
mod deltas;
mod folders;
mod libraries;
mod operating;
mod upgrade;

use crate::cluster::{
    Build::{self, Current, Released},
    Cluster, snapshot,
};

/// For a test that gives each version both roles.
const BOTH_WAYS: [(Build, Build); 2] = [(Released, Current), (Current, Released)];

/// Has small files, a file of many blocks, a symlink and an empty folder. Only `note` differs between two trees.
fn make_tree(cluster: &Cluster, name: &str) {
    let root = cluster.path(name);
    std::fs::create_dir_all(root.join("empty")).unwrap();
    std::fs::write(root.join("note"), name).unwrap();
    std::fs::write(root.join("large"), crate::cluster::noise("large", 1 << 20)).unwrap();
    std::fs::write(root.join("compressible"), "again and ".repeat(50_000)).unwrap();
    std::os::unix::fs::symlink("large", root.join("link")).unwrap();
}

/// Whether a node's dest is the same as `source`, which is a file or a tree.
fn has(cluster: &Cluster, node: &str, dest: &str, source: &str) -> bool {
    let path = cluster.path(format!("{node}/out/{dest}"));
    path.exists() && snapshot(&path) == snapshot(&cluster.path(source))
}
