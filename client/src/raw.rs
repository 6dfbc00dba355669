//! Values as plain bytes, and the handle that names one. Each language puts its own encoding on top.

use std::{fmt, fs::File, io, os::fd::RawFd, path::PathBuf, str::FromStr, sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use strew_peer::local::{Ask, Get, Held, Reply, Socket};
use strew_protocol::{
    control::{Found, Order, Report, Wanted},
    hash::Id,
    keys::Role,
    spec::BroadcastId,
};
use strew_transport::{
    endpoint::Endpoint,
    keys::Key,
    session::{Session, Trackers},
};

use crate::{
    Client, Error, ErrorKind, blocking,
    get::{fetch, follow},
    node::Node,
};

/// Starts a handle's text, and says which format follows.
const TAG: &str = "1";

/// The number finds the value, and the id proves its bytes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Handle {
    pub(crate) broadcast: BroadcastId,
    id: Id,
}

/// A value on its way into the node's cache. Dropping it publishes nothing.
pub struct Upload {
    node: Arc<Node>,
    pub(crate) socket: Socket,
}

impl Upload {
    /// Exactly `size` bytes must follow.
    pub async fn begin(client: &Client, size: u64) -> Result<Self, Error> {
        let (node, mut socket) = (client.node.clone(), client.node.socket().await?);
        socket.send(&Ask::Publish { size }).await.map_err(|error| node.explain(error))?;
        Ok(Self { node, socket })
    }

    pub fn descriptor(&self) -> RawFd {
        self.socket.descriptor()
    }

    pub async fn finish(mut self) -> Result<Handle, Error> {
        let Held { about, .. } = follow(&self.node, &mut self.socket, &mut |_| ()).await?;
        Ok(Handle { broadcast: about.broadcast, id: about.seal.id })
    }
}

impl Handle {
    pub fn new(broadcast: BroadcastId, id: Id) -> Self {
        Self { broadcast, id }
    }

    pub fn number(self) -> BroadcastId {
        self.broadcast
    }

    /// The node's copy, checked against the id. Its path exists for as long as the node keeps it.
    pub async fn open(self, client: &Client) -> Result<(File, PathBuf), Error> {
        let mut socket = client.node.socket().await?;
        let mut attempts = 0;
        loop {
            let lent = fetch(&client.node, &mut socket, Wanted::Broadcast(self.broadcast), &mut drop).await;
            let lent = lent.map_err(|error| self.explain(error))?;
            if lent.held.about.seal.id != self.id {
                return Err(Error::usage("the handle is damaged: its value has another id"));
            }
            attempts += 1;
            match blocking(move || File::open(lent.path()).map(|file| (file, lent.held.path))).await? {
                Ok(opened) => return Ok(opened),
                // A value that is unpersisted goes, although it has been lent.
                Err(error) if error.kind() == io::ErrorKind::NotFound && attempts < Get::ATTEMPTS => {}
                Err(error) => return Err(Error::failed(format!("cannot read the node's copy: {error}"))),
            }
        }
    }

    /// An admin asks the tracker itself, since the node's daemon may have less right to.
    pub async fn release(self, client: &Client, destroys: bool) -> Result<(), Error> {
        let reply = match client.node.config.cluster() {
            Ok((key, trackers)) if key.role() == Role::Admin => {
                self.ask_tracker(&key, &trackers, destroys).await?
            }
            _ => {
                let mut socket = client.node.socket().await?;
                socket
                    .send(&Ask::Release { broadcast: self.broadcast, destroys })
                    .await
                    .map_err(|error| client.node.explain(error))?;
                socket.reply().await
            }
        };
        match reply {
            Reply::Failed(why) => Err(client.node.explain(why)),
            Reply::Gone if !destroys => Err(self.destroyed()),
            _ => Ok(()),
        }
    }

    async fn ask_tracker(self, key: &Key, trackers: &Trackers, destroys: bool) -> Result<Reply, Error> {
        let endpoint = Endpoint::client(key).map_err(Error::failed)?;
        let mut session = Session::connect(&endpoint, trackers, None).await.map_err(Error::failed)?;
        let reply = loop {
            session.send(&Report::Release { request: 0, broadcast: self.broadcast, destroys });
            match session.next().await.map_err(Error::failed)? {
                Order::Found { answer: Found::Released, .. } => break Reply::Released,
                Order::Found { answer: Found::Gone, .. } => break Reply::Gone,
                Order::Found { answer: Found::Failed(why), .. } | Order::Refused(why) => {
                    break Reply::Failed(why);
                }
                _ => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        };
        endpoint.close().await;
        Ok(reply)
    }

    fn explain(self, error: Error) -> Error {
        if error.kind() == ErrorKind::Destroyed { self.destroyed() } else { error }
    }

    fn destroyed(self) -> Error {
        Error::new(
            ErrorKind::Destroyed,
            format!(
                "value {} has been destroyed, or no node of this cluster holds it any more; broadcast it again",
                self.broadcast
            ),
        )
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{TAG}{}",
            URL_SAFE_NO_PAD.encode([&self.broadcast.0.to_be_bytes()[..], &self.id.0].concat())
        )
    }
}

impl FromStr for Handle {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let bytes = URL_SAFE_NO_PAD.decode(text.trim().strip_prefix(TAG)?).ok()?;
            let (number, id) = bytes.split_first_chunk()?;
            Some(Self { broadcast: BroadcastId(u64::from_be_bytes(*number)), id: Id(id.try_into().ok()?) })
        };
        parse().ok_or_else(|| Error::usage("this is not a strew handle, or is one of a newer strew"))
    }
}
