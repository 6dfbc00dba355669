//! How programs on a node reach its daemon: a Unix socket in the data folder, which only the
//! daemon's user and group may use.

mod bytes;
mod discovery;
mod messages;

use std::{
    io,
    os::fd::{AsRawFd, RawFd},
    path::{Path, PathBuf},
};

use ::bytes::Bytes;
use serde::Serialize;
use strew_protocol::{frame, link::FRAME_BYTES_MAX};
use strew_transport::{
    endpoint::IDLE_TIMEOUT,
    frames::{FrameError, FrameReader},
};
use tokio::{
    io::AsyncWriteExt,
    net::{
        UnixStream,
        unix::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::{mpsc, watch},
    time,
};

use self::discovery::listed_sockets;
pub(crate) use self::discovery::{list, with_short_path};
pub use self::messages::{About, Ask, Chunk, Get, Held, Reply};

pub(crate) const SOCKET: &str = "peer.sock";

/// A request on its way to the daemon. It ends when nobody watches the replies.
pub struct Request {
    pub(crate) ask: Ask,
    pub(crate) replies: watch::Sender<Reply>,
    /// Of a value that is being published.
    pub(crate) blocks: Option<mpsc::Receiver<Bytes>>,
}

impl Request {
    pub fn new(ask: impl Into<Ask>) -> (Self, watch::Receiver<Reply>) {
        let (replies, receiver) = watch::channel(Reply::Searching);
        (Self { ask: ask.into(), replies, blocks: None }, receiver)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum NoDaemon {
    #[error(
        "permission to use the daemon at {} is denied; add this user to the daemon's group, and log in again",
        .0.display()
    )]
    Forbidden(PathBuf),
    #[error("{0}")]
    Absent(String),
}

/// Either end of the socket.
pub struct Socket {
    pub(crate) reader: FrameReader<OwnedReadHalf>,
    writer: OwnedWriteHalf,
}

impl Socket {
    pub(crate) async fn new(stream: UnixStream) -> io::Result<Self> {
        let (reader, mut writer) = stream.into_split();
        writer.write_all(&frame::greeting()).await?;
        Ok(Self { reader: FrameReader::new(reader, FRAME_BYTES_MAX), writer })
    }

    /// Finds this node's daemon: the one in `data_dir`, else a listed one that we may use. With a
    /// `cluster`, daemons of other clusters do not count.
    pub async fn find(data_dir: Option<&Path>, cluster: Option<u64>) -> Result<Self, NoDaemon> {
        let paths = match data_dir {
            Some(folder) => vec![folder.join(SOCKET)],
            None => listed_sockets(),
        };
        let mut problem = NoDaemon::Absent("no daemon runs on this node".into());
        for path in paths {
            let why = match time::timeout(IDLE_TIMEOUT, Self::connect(&path)).await {
                Ok(Ok((socket, found))) if cluster.is_none_or(|cluster| cluster == found) => {
                    return Ok(socket);
                }
                Ok(Ok(_)) => "this node's daemon belongs to another cluster".into(),
                Ok(Err(FrameError::Io(error))) if error.kind() == io::ErrorKind::PermissionDenied => {
                    problem = NoDaemon::Forbidden(path);
                    continue;
                }
                Ok(Err(error)) => format!("cannot use the daemon at {}: {error}", path.display()),
                Err(_) => format!("the daemon at {} does not answer", path.display()),
            };
            if !matches!(problem, NoDaemon::Forbidden(_)) {
                problem = NoDaemon::Absent(why);
            }
        }
        Err(problem)
    }

    async fn connect(path: &Path) -> Result<(Self, u64), FrameError> {
        let stream = with_short_path(path, |path| std::os::unix::net::UnixStream::connect(path))?;
        stream.set_nonblocking(true)?;
        let mut socket = Self::new(UnixStream::from_std(stream)?).await?;
        let cluster = socket.reader.next().await?;
        Ok((socket, cluster))
    }

    /// Such a daemon takes the newer requests, and its replies tell a stall from waiting for a send, and from syncing.
    pub fn has_version_2(&self) -> bool {
        self.reader.version() >= Some(2)
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut bytes = Vec::new();
        frame::put(&mut bytes, message);
        self.writer.write_all(&bytes).await
    }

    pub async fn send_raw(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.writer.write_all(bytes).await
    }

    /// It does not block.
    pub fn descriptor(&self) -> RawFd {
        self.writer.as_ref().as_raw_fd()
    }

    pub async fn reply(&mut self) -> Reply {
        self.reader
            .next()
            .await
            .unwrap_or_else(|error| Reply::Failed(format!("lost this node's daemon: {error}")))
    }
}
