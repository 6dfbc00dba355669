//! What would arrive whole, and still be of no use on the nodes.

use std::path::{Component, Path, PathBuf};

use strew_peer::{
    ingest::{Tree, TreeEntry, TreeEntryKind},
    origin::Input,
};
use strew_protocol::listing::as_path;

use crate::cli::output;

/// As many as Linux follows in one path.
const LINKS_MAX: usize = 40;
/// Nodes are taken to have what the sender has in these.
const SYSTEM_FOLDERS: [&str; 11] =
    ["/bin", "/dev", "/etc", "/lib", "/lib32", "/lib64", "/proc", "/run", "/sbin", "/sys", "/usr"];

pub fn warn_of_dead_links(source: &Path, input: &Input) {
    let Some(tree) = input.tree() else { return };
    let is_dead = |entry: &&TreeEntry| {
        matches!(entry.kind, TreeEntryKind::Link(_)) && !leads_somewhere(tree, &entry.path)
    };
    let dead = tree.entries.iter().filter(is_dead).map(|entry| source.join(as_path(&entry.path)));
    let (followable, dangling): (Vec<_>, Vec<_>) = dead.partition(|path| path.exists());
    if let Some(links) = name_some(&followable, "symlink") {
        output::note(&format!(
            "warning: on the nodes, {links} may lead nowhere, since the target is not sent; --follow-links sends it"
        ));
    }
    if let Some(links) = name_some(&dangling, "symlink") {
        output::note(&format!(
            "warning: {links} will lead nowhere, as here; --exclude leaves it out, and --follow-links refuses it"
        ));
    }
}

pub fn warn_of_private_files(source: &Path, input: &Input) {
    let is_private = |mode: u32, is_folder: bool| {
        let needed = if is_folder { 0o5 } else { 0o4 };
        mode & needed != needed && mode >> 3 & needed != needed
    };
    let entries = input.tree().into_iter().flat_map(|tree| &tree.entries);
    let inside = entries.filter(|entry| is_private(entry.mode, entry.is_folder()));
    let root = is_private(input.kind().mode(), input.tree().is_some()).then(|| source.into());
    let private =
        Vec::from_iter(root.into_iter().chain(inside.map(|entry| source.join(as_path(&entry.path)))));
    if let Some(files) = name_some(&private, "file") {
        output::note(&format!(
            "warning: on the nodes, only the daemon's user will be able to read {files}; --chmod a+rX lets everyone"
        ));
    }
}

fn name_some(paths: &[PathBuf], kind: &str) -> Option<String> {
    Some(match paths {
        [] => return None,
        [only] => format!("{only:?}"),
        [first, _] => format!("{first:?} and 1 more {kind}"),
        [first, rest @ ..] => format!("{first:?} and {} more {kind}s", rest.len()),
    })
}

/// Follows a path through the tree as a node would.
fn leads_somewhere(tree: &Tree, path: &[u8]) -> bool {
    let mut reached = PathBuf::new();
    let mut ahead = Vec::from_iter(as_path(path).components().rev());
    let mut links = 0;
    while let Some(step) = ahead.pop() {
        match step {
            Component::RootDir | Component::Prefix(_) => {
                let outside = Path::new("/").join(PathBuf::from_iter(ahead.iter().rev()));
                return SYSTEM_FOLDERS.iter().any(|folder| outside.starts_with(folder)) && outside.exists();
            }
            Component::CurDir => {}
            Component::ParentDir if reached.pop() => {}
            Component::ParentDir => return false,
            Component::Normal(name) => {
                reached.push(name);
                match tree.find(reached.as_os_str().as_encoded_bytes()).map(|entry| &entry.kind) {
                    Some(TreeEntryKind::Link(target)) if links < LINKS_MAX => {
                        links += 1;
                        reached.pop();
                        ahead.extend(as_path(target).components().rev());
                    }
                    Some(TreeEntryKind::Link(_)) | None => return false,
                    Some(_) => {}
                }
            }
        }
    }
    true
}
