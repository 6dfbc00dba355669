//! How programs on a node reach its daemon: a Unix socket in the data folder, which only the
//! daemon's user and group may use.
//!
//! A symlink in the runtime folder lets a program find the socket without knowing that folder.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::{AsRawFd, RawFd},
        unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use strew_protocol::{
    Invalid,
    control::Wanted,
    dest::Dest,
    frame,
    manifest::Seal,
    spec::{BlockSize, BroadcastId},
};
use strew_transport::{
    endpoint::IDLE_TIMEOUT,
    frames::{FrameError, FrameReader},
};
use tokio::{
    io::AsyncWriteExt,
    net::{
        UnixListener, UnixStream,
        unix::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::{Semaphore, mpsc, watch},
    time,
};

pub(crate) const SOCKET: &str = "peer.sock";
const SYSTEM_FOLDER: &str = "/run/strew";
const FRAME_BYTES_MAX: usize = 16 << 10;
/// Programs that are served at once. More wait their turn.
const CLIENTS_MAX: usize = 16_384;
/// The blocks of a value that wait for the disk.
const BLOCKS_QUEUED: usize = 4;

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
}

impl From<Get> for Ask {
    fn from(get: Get) -> Self {
        Self::Get(get)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Get {
    pub what: Wanted,
    /// The caller has found that this copy does not match its id.
    pub damaged: Option<BroadcastId>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Reply {
    /// From wire version 2 on, it is repeated for as long as the content's first send is under way.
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

/// Removes the socket and its symlink when dropped.
pub(crate) struct Server {
    listener: UnixListener,
    paths: Vec<PathBuf>,
    cluster: u64,
}

impl Server {
    /// The caller must hold the data folder's lock.
    pub fn bind(data_dir: &Path, cluster: u64, is_listed: bool) -> Result<Self, Invalid> {
        let bind = || {
            let path = data_dir.canonicalize()?.join(SOCKET);
            let _ = fs::remove_file(&path);
            let socket = tokio::net::UnixSocket::new_stream()?;
            with_short_path(&path, |path| socket.bind(path))?;
            fs::set_permissions(&path, fs::Permissions::from_mode(0o660))?;
            io::Result::Ok((socket.listen(1024)?, path))
        };
        let failed = |error| Invalid(format!("cannot make a socket in {}: {error}", data_dir.display()));
        let (listener, path) = bind().map_err(failed)?;
        let link = is_listed.then(|| list(&path).ok()).flatten();
        Ok(Self { listener, paths: [path].into_iter().chain(link).collect(), cluster })
    }

    pub async fn run(self, requests: mpsc::Sender<Request>) {
        let room = Arc::new(Semaphore::new(CLIENTS_MAX));
        while let Ok(permit) = room.clone().acquire_owned().await {
            let Ok((stream, _)) = self.listener.accept().await else {
                time::sleep(time::Duration::from_millis(100)).await;
                continue;
            };
            let (cluster, requests) = (self.cluster, requests.clone());
            tokio::spawn(async move { (serve(stream, cluster, requests).await, drop(permit)) });
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.paths.iter().for_each(|path| drop(fs::remove_file(path)));
    }
}

async fn serve(stream: UnixStream, cluster: u64, requests: mpsc::Sender<Request>) -> Result<(), FrameError> {
    let mut client = Socket::new(stream).await?;
    client.send(&cluster).await?;
    let mut ask: Ask = client.reader.next().await?;
    loop {
        let size = if let Ask::Publish { size } = ask { Some(size) } else { None };
        let ((request, mut replies), (blocks, queue)) = (Request::new(ask), mpsc::channel(BLOCKS_QUEUED));
        requests.send(Request { blocks: Some(queue), ..request }).await.map_err(|_| FrameError::Closed)?;
        let mut rest = size.unwrap_or(0);
        while rest > 0 {
            let block = client.reader.raw(rest.min(BlockSize::fitting(size).bytes() as u64) as usize).await?;
            rest -= block.len() as u64;
            // A value that is refused is still read, so that the program gets to hear why.
            let _ = blocks.send(block).await;
        }
        ask = loop {
            tokio::select! {
                Ok(()) = replies.changed() => {
                    let reply = replies.borrow_and_update().clone();
                    client.send(&reply).await?;
                }
                next = client.reader.next() => break next?,
            }
        };
    }
}

/// Either end of the socket.
pub struct Socket {
    reader: FrameReader<OwnedReadHalf>,
    writer: OwnedWriteHalf,
}

impl Socket {
    async fn new(stream: UnixStream) -> io::Result<Self> {
        let (reader, mut writer) = stream.into_split();
        writer.write_all(&frame::greeting()).await?;
        Ok(Self { reader: FrameReader::new(reader, FRAME_BYTES_MAX), writer })
    }

    /// Finds this node's daemon: the one in `data_dir`, else a listed one that we may use. With a
    /// `cluster`, daemons of other clusters do not count.
    pub async fn find(data_dir: Option<&Path>, cluster: Option<u64>) -> Result<Self, Invalid> {
        let paths = match data_dir {
            Some(folder) => vec![folder.join(SOCKET)],
            None => {
                [runtime_folder(), SYSTEM_FOLDER.into()].iter().flat_map(|folder| listed(folder)).collect()
            }
        };
        let mut problem = "no daemon runs on this node".to_owned();
        for path in paths {
            match time::timeout(IDLE_TIMEOUT, Self::connect(&path)).await {
                Ok(Ok((socket, found))) if cluster.is_none_or(|cluster| cluster == found) => {
                    return Ok(socket);
                }
                Ok(Ok(_)) => problem = "this node's daemon belongs to another cluster".into(),
                Ok(Err(error)) => problem = format!("cannot use the daemon at {}: {error}", path.display()),
                Err(_) => problem = format!("the daemon at {} does not answer", path.display()),
            }
        }
        Err(Invalid(problem))
    }

    async fn connect(path: &Path) -> Result<(Self, u64), FrameError> {
        let stream = with_short_path(path, |path| std::os::unix::net::UnixStream::connect(path))?;
        stream.set_nonblocking(true)?;
        let mut socket = Self::new(UnixStream::from_std(stream)?).await?;
        let cluster = socket.reader.next().await?;
        Ok((socket, cluster))
    }

    /// Whether the daemon's replies tell a stall from waiting for a send, and from syncing.
    pub fn shows_stalls(&self) -> bool {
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

/// A socket's path must fit 107 bytes, and a data folder's need not.
fn with_short_path<T>(path: &Path, using: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let (Some(folder), Some(name), 100..) = (path.parent(), path.file_name(), path.as_os_str().len()) else {
        return using(path);
    };
    let folder = File::open(folder)?;
    using(&Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name))
}

fn runtime_folder() -> PathBuf {
    match (std::env::var_os("XDG_RUNTIME_DIR").filter(|folder| !folder.is_empty()), own_uid()) {
        (Some(folder), _) => Path::new(&folder).join("strew"),
        (None, 0) => SYSTEM_FOLDER.into(),
        (None, uid) => format!("/tmp/strew-{uid}").into(),
    }
}

fn own_uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Someone else's folder could point at someone else's daemon. The system's belongs to the
/// service's user, since only root can have made it.
fn is_trusted(folder: &Path) -> bool {
    let is_ours = |found: fs::Metadata| found.is_dir() && found.uid() == own_uid();
    folder == Path::new(SYSTEM_FOLDER) || folder.symlink_metadata().is_ok_and(is_ours)
}

/// Daemons in another network namespace are on another node.
fn link_prefix() -> String {
    format!("peer-{}-", fs::metadata("/proc/self/ns/net").map_or(0, |namespace| namespace.ino()))
}

fn listed(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().filter(|_| is_trusted(folder));
    let ours = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(&link_prefix()));
    let mut paths: Vec<_> = ours.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn list(socket: &Path) -> io::Result<PathBuf> {
    let system = Path::new(SYSTEM_FOLDER);
    let is_service = std::env::var_os("XDG_RUNTIME_DIR").is_none()
        && system.metadata().is_ok_and(|f| f.uid() == own_uid());
    let folder = if is_service { system.into() } else { runtime_folder() };
    fs::DirBuilder::new().recursive(true).mode(0o755).create(&folder)?;
    if !is_trusted(&folder) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    // A daemon that was killed leaves its link behind.
    for link in fs::read_dir(&folder)?.flatten().map(|entry| entry.path()) {
        if link.read_link().is_ok_and(|target| target == socket || !target.exists()) {
            let _ = fs::remove_file(link);
        }
    }
    let link = folder.join(format!("{}{}", link_prefix(), std::process::id()));
    let _ = fs::remove_file(&link);
    std::os::unix::fs::symlink(socket, &link)?;
    Ok(link)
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
