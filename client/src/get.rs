//! A version as a local path.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use strew_peer::{
    disk::CopyError,
    local::{self, Ask, Held, Reply, Socket},
};
use strew_protocol::{control::Wanted, dest::Dest};

use crate::{
    Client, Error, ErrorKind, Pending, Progress, Show, catch_panic, node::Node, own_folder::OwnFolder,
};

/// From [`Client::get`]. Await it.
#[must_use = "nothing is fetched until this is awaited"]
pub struct Get {
    node: Arc<Node>,
    what: String,
    version: Option<u64>,
    show: Show,
}

/// A version on this node. The node keeps it at least for as long as this lives.
pub struct Fetched {
    lent: Lent,
    _pin: (Socket, Arc<Node>),
}

/// A copy that has been checked.
pub struct Lent {
    pub held: Held,
    /// A program that cannot reach the node's store has a copy of its own, in a folder of its own.
    own_copy: Option<(PathBuf, OwnFolder)>,
}

impl Lent {
    pub(crate) fn in_store(held: Held) -> Self {
        Self { held, own_copy: None }
    }

    pub fn path(&self) -> &Path {
        self.own_copy.as_ref().map_or(&self.held.path, |(path, _)| path)
    }
}

impl Client {
    /// Fetches a dest or an id, once for each node, and checks every byte. Of a dest, it takes the node's own version
    /// if it has one, else the newest.
    pub fn get(&self, dest_or_id: impl Into<String>) -> Get {
        Get { node: self.node.clone(), what: dest_or_id.into(), version: None, show: Box::new(drop) }
    }
}

impl Get {
    /// Takes the dest's version with this number.
    pub fn version(self, number: u64) -> Self {
        Self { version: Some(number), ..self }
    }

    /// `show` is called about once a second while blocks arrive, and at the end.
    pub fn progress(self, show: impl FnMut(Progress) + Send + 'static) -> Self {
        Self { show: Box::new(show), ..self }
    }
}

impl IntoFuture for Get {
    type Output = Result<Fetched, Error>;
    type IntoFuture = Pending<Fetched>;

    fn into_future(mut self) -> Self::IntoFuture {
        Box::pin(catch_panic(async move {
            let what = parse_wanted(&self.what.parse().map_err(Error::usage)?, self.version);
            let mut socket = self.node.socket().await?;
            check_understood(&socket, &what)?;
            let lent = fetch(&self.node, &mut socket, what, &mut self.show).await?;
            let size = lent.held.about.seal.size;
            (self.show)(Progress { bytes: size, total: Some(size) });
            Ok(Fetched::new(lent, socket, self.node))
        }))
    }
}

impl Fetched {
    pub(crate) fn new(lent: Lent, socket: Socket, node: Arc<Node>) -> Self {
        Self { lent, _pin: (socket, node) }
    }

    /// The file or directory in the node's store. It never turns into another version. Only read it.
    ///
    /// A program that cannot reach the store, as in a container, gets a copy in its own temporary folder.
    pub fn path(&self) -> &Path {
        self.lent.path()
    }

    /// The content's id. For a file, that is what `b3sum` prints.
    pub fn id(&self) -> String {
        self.lent.held.about.seal.id.to_string()
    }

    /// Its number at its dest. A send that is still under way has none yet.
    pub fn version(&self) -> Option<u64> {
        self.lent.held.about.version
    }
}

impl AsRef<Path> for Fetched {
    fn as_ref(&self) -> &Path {
        self.path()
    }
}

impl fmt::Debug for Fetched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Fetched").field(&self.path()).finish()
    }
}

pub fn held(fetched: &Fetched) -> &Held {
    &fetched.lent.held
}

pub fn parse_wanted(text: &Dest, version: Option<u64>) -> Wanted {
    match version {
        Some(number) => Wanted::Version(text.clone(), number),
        None => text.as_str().parse().map_or_else(|_| Wanted::Dest(text.clone()), Wanted::Id),
    }
}

/// An older daemon would hang up without a word.
pub fn check_understood(socket: &Socket, what: &Wanted) -> Result<(), Error> {
    if matches!(what, Wanted::Version(..)) && !socket.has_version_2() {
        return Err(Error::failed("--version needs a newer daemon; upgrade the one on this node"));
    }
    Ok(())
}

/// The node's copy may have been edited, so it is checked, and fetched again if need be.
pub async fn fetch(
    node: &Node,
    socket: &mut Socket,
    what: Wanted,
    show: &mut (dyn FnMut(Progress) + Send),
) -> Result<Lent, Error> {
    let mut get = local::Get::new(what);
    let mut attempts = 0;
    loop {
        socket.send(&Ask::Get(get)).await.map_err(|error| node.explain(error))?;
        let held = follow(node, socket, show).await?;
        let mut scratch = None;
        let own_path = || Ok(scratch.insert(OwnFolder::new()?).path().join("content"));
        attempts += 1;
        match socket.use_lent_copy(&held, |copy| copy.check(), own_path).await {
            Ok(own_path) => return Ok(Lent { held, own_copy: own_path.zip(scratch) }),
            Err(CopyError::Damaged(_)) if attempts < local::Get::ATTEMPTS => {
                get = local::Get::after_damage(&held)
            }
            Err(error) => {
                return Err(Error::failed(format!(
                    "cannot use the node's copy of {}: {error}",
                    held.about.dest
                )));
            }
        }
    }
}

/// Waits for the content that has been asked for.
pub async fn follow(
    node: &Node,
    socket: &mut Socket,
    show: &mut (dyn FnMut(Progress) + Send),
) -> Result<Held, Error> {
    loop {
        let reply = tokio::select! {
            reply = socket.reply() => reply,
            error = node.failure() => return Err(error),
        };
        match reply {
            Reply::Done(held) => return Ok(held),
            Reply::Progress { about, held_bytes } => {
                show(Progress { bytes: held_bytes, total: Some(about.seal.size) })
            }
            Reply::Failed(why) => return Err(node.explain(why)),
            Reply::Gone => {
                return Err(Error::new(ErrorKind::Destroyed, "the version is no longer on record"));
            }
            _ => {}
        }
    }
}
