//! What programs and their daemon say to each other.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use strew_protocol::{
    control::Wanted,
    dest::Dest,
    manifest::{Seal, SignedPage},
    spec::{BroadcastId, Spec},
    times::SignedTimes,
};

use crate::{
    disk::{CopyError, StoredCopy},
    ingest::Pattern,
};

/// From a program. Libraries and daemons are upgraded apart, so append variants, as on the wire.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Ask {
    Get(Get),
    /// That many raw bytes follow.
    Publish {
        size: u64,
    },
    Release {
        broadcast: BroadcastId,
        destroys: bool,
    },
    /// `Delivered` answers each time that a dest on this node changes.
    Watch,
    /// From wire version 2 on. It follows `Done`, and leaves the content lent. [`Chunk`]s answer.
    Read,
    /// From wire version 2 on: as `Get`, but the content that is lent may have only the files that these include.
    GetSome(Get, Vec<Pattern>),
    /// From wire version 2 on: as `Read`, for the entries that these include.
    ReadSome(Vec<Pattern>),
    /// From wire version 2 on: lends the version at this dest. It fetches nothing, and `Gone` says that there is none.
    Peek(Dest),
}

/// The answer to [`Ask::Read`]: the spec, every page, and then every block, unless an error ends it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Chunk {
    Spec(Box<Spec>),
    Page(Box<SignedPage>),
    /// Its raw bytes follow.
    Block,
    Damaged(String),
    Failed(String),
    /// Of the page that follows.
    Times(SignedTimes),
}

impl From<Get> for Ask {
    fn from(get: Get) -> Self {
        Self::Get(get)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Get {
    pub what: Wanted,
    /// The caller has found that this copy does not match its id. The node checks for itself before it answers.
    pub damaged: Option<BroadcastId>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Reply {
    /// From wire version 2 on, it is repeated while the content's first send is under way, while the node checks its
    /// copy, and while the fetch waits its turn.
    Searching,
    /// From wire version 2 on, the last one has all of the bytes, and so says that they are being synced.
    Progress {
        about: About,
        held_bytes: u64,
    },
    Done(Held),
    Failed(String),
    /// The tracker has no such broadcast on record.
    Gone,
    Released,
    Delivered,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct About {
    pub broadcast: BroadcastId,
    pub dest: Dest,
    pub version: Option<u64>,
    pub seal: Seal,
}

/// A whole version on this node.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Held {
    pub about: About,
    #[serde(with = "raw_path")]
    pub path: PathBuf,
}

impl Get {
    /// A copy may be edited again just after it has been mended, or be lent while its check is under way.
    pub const ATTEMPTS: usize = 4;

    pub fn new(what: Wanted) -> Self {
        Self { what, damaged: None }
    }

    /// What to ask next, when the copy that was lent does not match its id.
    pub fn after_damage(held: &Held) -> Self {
        Self { what: Wanted::Broadcast(held.about.broadcast), damaged: Some(held.about.broadcast) }
    }
}

impl Held {
    /// Whether this process can see the store, which it may not in a container.
    pub fn is_in_sight(&self) -> bool {
        self.path.parent().is_some_and(Path::exists)
    }

    /// This call blocks.
    pub fn open(&self) -> Result<StoredCopy, CopyError> {
        match StoredCopy::open(&self.path)? {
            copy if copy.seal == self.about.seal => Ok(copy),
            _ => Err(CopyError::Damaged("its manifest is another's".into())),
        }
    }
}

/// serde's own format for paths refuses those that are not UTF-8.
mod raw_path {
    use std::{
        ffi::OsString,
        os::unix::ffi::{OsStrExt, OsStringExt},
        path::{Path, PathBuf},
    };

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().as_bytes().serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
        Ok(OsString::from_vec(Vec::deserialize(deserializer)?).into())
    }
}
