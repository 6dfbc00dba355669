//! A version as a local path.

use std::{fmt, path::Path, sync::Arc};

use strew_peer::{
    kept::{CopyError, Kept},
    local::{self, Ask, Held, Reply, Socket},
};
use strew_protocol::{control::Wanted, dest::Dest};

use crate::{Client, Error, ErrorKind, Pending, Progress, Show, blocking, node::Node};

/// From [`Client::get`]. Await it.
#[must_use = "nothing is fetched until this is awaited"]
pub struct Get {
    node: Arc<Node>,
    what: String,
    show: Show,
}

/// A version on this node. The node keeps it at least for as long as this lives.
pub struct Fetched {
    held: Held,
    _pin: (Socket, Arc<Node>),
}

impl Client {
    /// Fetches a dest or an id, once for each node, and checks every byte. Of a dest, it takes the node's own version
    /// if it has one, else the newest.
    pub fn get(&self, dest_or_id: impl Into<String>) -> Get {
        Get { node: self.node.clone(), what: dest_or_id.into(), show: Box::new(drop) }
    }
}

impl Get {
    /// `show` is called about once a second while blocks arrive, and at the end.
    pub fn progress(self, show: impl FnMut(Progress) + Send + 'static) -> Self {
        Self { show: Box::new(show), ..self }
    }
}

impl IntoFuture for Get {
    type Output = Result<Fetched, Error>;
    type IntoFuture = Pending<Fetched>;

    fn into_future(mut self) -> Self::IntoFuture {
        Box::pin(async move {
            let what = parse_wanted(&self.what.parse().map_err(Error::usage)?);
            let mut socket = self.node.socket().await?;
            let held = fetch(&self.node, &mut socket, what, &mut self.show).await?;
            (self.show)(Progress { bytes: held.about.seal.size, total: Some(held.about.seal.size) });
            Ok(Fetched { held, _pin: (socket, self.node) })
        })
    }
}

impl Fetched {
    /// The file or directory in the node's store. It never turns into another version. Only read it.
    pub fn path(&self) -> &Path {
        &self.held.path
    }

    /// The content's id. For a file, that is what `b3sum` prints.
    pub fn id(&self) -> String {
        self.held.about.seal.id.to_string()
    }

    /// Its number at its dest. A send that is still under way has none yet.
    pub fn version(&self) -> Option<u64> {
        self.held.about.version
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

pub fn parse_wanted(text: &Dest) -> Wanted {
    text.as_str().parse().map_or_else(|_| Wanted::Dest(text.clone()), Wanted::Id)
}

/// The node's copy may have been edited, so it is checked, and fetched again if need be.
pub async fn fetch(
    node: &Node,
    socket: &mut Socket,
    what: Wanted,
    show: &mut (dyn FnMut(Progress) + Send),
) -> Result<Held, Error> {
    let mut get = local::Get { what, damaged: None };
    loop {
        socket.send(&Ask::Get(get.clone())).await.map_err(|error| node.explain(error))?;
        let held = follow(node, socket, show).await?;
        let (path, seal, broadcast) = (held.path.clone(), held.about.seal, held.about.broadcast);
        let check = move || match Kept::open(&path)? {
            kept if kept.seal == seal => kept.check(),
            _ => Err(CopyError::Damaged("its manifest is another's".into())),
        };
        match blocking(check).await? {
            Ok(()) => return Ok(held),
            Err(CopyError::Damaged(_)) if get.damaged.is_none() => {
                get = local::Get { what: Wanted::Broadcast(broadcast), damaged: Some(broadcast) }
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
