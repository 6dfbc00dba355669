//! What a dest means on a host.

use std::{
    env,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result};
use nix::unistd::User;

/// Whether the path ends in a name of its own, as `/`, `.`, `..` and `~pat` do not.
pub fn has_name(path: &Path) -> bool {
    split_home(path).map_or(path, |(_, rest)| rest).file_name().is_some()
}

/// Expands `~` and `~USER`. Any other relative path starts in `start`, or else in the home folder.
pub fn resolve(path: &Path, start: Option<&Path>) -> Result<PathBuf> {
    let own_home = || env::home_dir().context("there is no home folder; give an absolute path");
    let whole = match (split_home(path), start) {
        (Some((user, rest)), _) if user.is_empty() => own_home()?.join(rest),
        (Some((user, rest)), _) => {
            let found = user.to_str().and_then(|name| User::from_name(name).ok()?);
            let unknown =
                || format!("there is no user {user:?}; write ./{} for a folder of that name", path.display());
            found.with_context(unknown)?.dir.join(rest)
        }
        (None, _) if path.is_absolute() => path.into(),
        (None, Some(start)) => start.join(path),
        (None, None) => own_home()?.join(path),
    };
    Ok(std::path::absolute(whole)?.components().collect())
}

/// The user after a leading `~`, and the path in that user's home folder.
fn split_home(path: &Path) -> Option<(&OsStr, &Path)> {
    let mut components = path.components();
    let Component::Normal(first) = components.next()? else { return None };
    Some((OsStr::from_bytes(first.as_bytes().strip_prefix(b"~")?), components.as_path()))
}
