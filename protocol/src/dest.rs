//! Where content lands under each peer's dest root.

use std::{borrow::Borrow, fmt, path::Path, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{
    Invalid,
    digest::Digest,
    hash::Id,
    invalid, printable,
    spec::{BroadcastId, NodeId},
};

/// The folder in a dest root that holds the versions.
pub const STORE_FOLDER: &str = ".strew";

const BUNDLES: &str = ".strew/bundle/";
const VALUES: &str = ".strew/value/";
const OBJECTS: &str = ".strew/object/";
const OBJECT_NAME_CHARS_MAX: usize = 200;
const BYTES_MAX: usize = 1024;
/// What Linux allows for one name.
const PART_BYTES_MAX: usize = 255;

/// A relative path that cannot leave the dest root.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Dest(String);

impl Dest {
    /// Where the tracker files a program's bundle.
    pub fn bundle(id: Id) -> Self {
        Self(format!("{BUNDLES}{id}"))
    }

    /// Where it files the value behind a handle. The name says who may release it.
    pub fn value(publisher: NodeId, broadcast: BroadcastId) -> Self {
        Self(format!("{VALUES}{broadcast}{:016x}", publisher.0))
    }

    /// Where an object of the mirror is filed. The dests of one digest sort together, from the one with an empty name on.
    pub fn object(digest: &Digest, name: &str) -> Self {
        let name: String = printable(name).chars().take(OBJECT_NAME_CHARS_MAX).collect();
        Self(format!("{OBJECTS}{digest}/{name}"))
    }

    /// The digest and the name, if it is an object's.
    pub fn as_object(&self) -> Option<(Digest, &str)> {
        parse_object(&self.0)
    }

    pub fn is_object(&self) -> bool {
        self.0.starts_with(OBJECTS)
    }

    /// `None` unless it is a value's.
    pub fn publisher(&self) -> Option<NodeId> {
        u128::from_str_radix(self.0.strip_prefix(VALUES)?, 16).ok().map(|both| NodeId(both as u64))
    }

    /// Its content goes to the cache, and to no path. Users cannot name such a dest.
    pub fn is_hidden(&self) -> bool {
        self.0.starts_with(BUNDLES) || self.0.starts_with(VALUES) || self.is_object()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The folders on the way, and the last name.
    pub fn split(&self) -> (impl Iterator<Item = &str>, &str) {
        let (folders, name) = self.0.rsplit_once('/').unwrap_or(("", &self.0));
        (folders.split_terminator('/'), name)
    }

    pub fn is_inside(&self, other: &Self) -> bool {
        self.0.strip_prefix(&other.0).is_some_and(|rest| rest.starts_with('/'))
    }

    pub fn is_at_or_under(&self, other: &Self) -> bool {
        self == other || self.is_inside(other)
    }

    pub fn nests_with(&self, other: &Self) -> bool {
        self.is_inside(other) || other.is_inside(self)
    }
}

fn parse_object(dest: &str) -> Option<(Digest, &str)> {
    let (digest, name) = dest.strip_prefix(OBJECTS)?.split_once('/')?;
    Some((digest.parse().ok()?, name))
}

/// Whether a path is written as a folder, as `data/` is. A file that is sent there goes inside it.
pub fn is_written_as_folder(path: &Path) -> bool {
    let text = path.as_os_str().as_encoded_bytes();
    path.file_name().is_none() || text.ends_with(b"/") || text.ends_with(b"/.")
}

impl Borrow<str> for Dest {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl FromStr for Dest {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.len() > BYTES_MAX {
            invalid!("a dest has at most {BYTES_MAX} bytes");
        }
        if text.starts_with('/') {
            invalid!("dest {text:?} is absolute; give a path relative to the peers' --dest-root");
        }
        let parts: Vec<_> = text.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
        let problem = match parts[..] {
            [] => "is empty",
            [STORE_FOLDER, ..] => "lies in the folder where strew keeps its versions",
            _ if parts.contains(&"..") => "holds `..`, which could leave the peers' --dest-root",
            _ if text.contains(char::is_control) => "holds a control character",
            _ if parts.iter().any(|part| part.len() > PART_BYTES_MAX) => "has a name of more than 255 bytes",
            _ => return Ok(Self(parts.join("/"))),
        };
        invalid!("dest {text:?} {problem}")
    }
}

impl TryFrom<String> for Dest {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        if let Some(both) = text.strip_prefix(VALUES).and_then(|digits| u128::from_str_radix(digits, 16).ok())
        {
            return Ok(Self::value(NodeId(both as u64), BroadcastId((both >> 64) as u64)));
        }
        if let Some((digest, name)) = parse_object(&text) {
            return Ok(Self::object(&digest, name));
        }
        match text.strip_prefix(BUNDLES) {
            Some(id) => id.parse().map(Self::bundle),
            None => text.parse(),
        }
    }
}

impl fmt::Display for Dest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((digest, name)) = self.as_object() {
            return write!(f, "{name} ({digest:.19})");
        }
        match (self.0.strip_prefix(BUNDLES), self.0.strip_prefix(VALUES)) {
            (Some(id), _) => write!(f, "bundle {id:.12}"),
            (_, Some(broadcast)) => write!(f, "value {broadcast:.16}"),
            _ => f.pad(&self.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame;

    #[test]
    fn a_dest_that_could_leave_the_root_is_refused_also_from_the_wire() {
        let long = "x".repeat(256);
        for bad in ["", ".", "/etc", "..", "a/../b", "./.strew/x", "a\0b", "a\nb", &long] {
            assert!(bad.parse::<Dest>().is_err(), "{bad:?}");
            assert!(frame::decode::<Dest>(&frame::encode(&bad)).is_err(), "{bad:?}");
        }
        assert_eq!("./a//b..c/".parse::<Dest>().unwrap().as_str(), "a/b..c");
    }

    #[test]
    fn nesting_goes_by_whole_names() {
        let nests = |a: &str, b: &str| a.parse::<Dest>().unwrap().nests_with(&b.parse().unwrap());
        assert!(nests("a", "a/b") && nests("a/b/c", "a"));
        assert!(!nests("a", "a") && !nests("a", "ab/c") && !nests("a/b", "a/c"));
    }
}
