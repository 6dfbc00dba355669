//! Which entries of a tree count: `--include` and `--exclude`, each read as the lines of a `.gitignore` are.

use std::{collections::HashSet, str::FromStr};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use serde::{Deserialize, Serialize};
use strew_protocol::{Invalid, invalid, listing::as_path};

/// One pattern, as a line of a `.gitignore`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Pattern(String);

/// The default lets everything through.
#[derive(Debug, Clone, Default)]
pub struct Filter {
    includes: Option<Gitignore>,
    excludes: Option<Gitignore>,
}

impl FromStr for Pattern {
    type Err = Invalid;

    /// Unlike a line of a file, an argument is never a comment, keeps its spaces, and may start with `./`.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (negation, glob) = text.strip_prefix('!').map_or(("", text), |glob| ("!", glob));
        let name = glob.trim_end_matches('/');
        let slash = if name == glob { "" } else { "/" };
        let anchored = match name.strip_prefix("./").or(name.strip_prefix('/')) {
            _ if name.is_empty() => invalid!("the pattern is empty"),
            Some(path) => format!("/{path}"),
            None if name.contains('/') => format!("/{name}"),
            None => format!("**/{name}"),
        };
        let whole = match anchored.strip_suffix(' ') {
            Some(start) if !start.ends_with('\\') => format!("{start}\\ "),
            _ => anchored,
        };
        let pattern = Self(format!("{negation}{whole}{slash}"));
        compile(std::slice::from_ref(&pattern))?;
        Ok(pattern)
    }
}

impl Filter {
    pub fn new(includes: &[Pattern], excludes: &[Pattern]) -> Result<Self, Invalid> {
        Ok(Self { includes: compile(includes)?, excludes: compile(excludes)? })
    }

    pub fn has_includes(&self) -> bool {
        self.includes.is_some()
    }

    /// The caller has asked about the folders above, since nothing comes back from inside an excluded one.
    pub fn excludes(&self, path: &[u8], is_folder: bool) -> bool {
        self.excludes.as_ref().is_some_and(|rules| rules.matched(as_path(path), is_folder).is_ignore())
    }

    /// The entry itself decides, or else the nearest folder above it that a pattern matches.
    pub fn includes(&self, path: &[u8], is_folder: bool) -> bool {
        let Some(rules) = &self.includes else { return true };
        let above = folders_above(path).map(|folder| rules.matched(as_path(folder), true));
        let mut matches = [rules.matched(as_path(path), is_folder)].into_iter().chain(above);
        matches.find(|found| !found.is_none()).is_some_and(|found| found.is_ignore())
    }

    /// The folders that stay only because they lead to something included. Each entry says whether it is a folder.
    pub fn folders_on_the_way<'a>(
        &self,
        entries: impl Iterator<Item = (&'a [u8], bool)>,
    ) -> HashSet<Box<[u8]>> {
        let mut folders = HashSet::new();
        for (path, _) in entries.filter(|&(path, is_folder)| self.includes(path, is_folder)) {
            for folder in folders_above(path) {
                if !folders.insert(folder.into()) {
                    break;
                }
            }
        }
        folders
    }
}

/// The nearest first.
fn folders_above(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    memchr::memrchr_iter(b'/', path).map(|len| &path[..len])
}

fn compile(patterns: &[Pattern]) -> Result<Option<Gitignore>, Invalid> {
    let failed = |error| match error {
        ignore::Error::Glob { err, .. } => Invalid(err),
        error => Invalid(error.to_string()),
    };
    let mut builder = GitignoreBuilder::new(".");
    builder.allow_unclosed_class(false);
    for Pattern(line) in patterns {
        builder.add_line(None, line).map_err(failed)?;
    }
    (!patterns.is_empty()).then(|| builder.build().map_err(failed)).transpose()
}
