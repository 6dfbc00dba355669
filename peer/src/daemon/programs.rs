//! The daemon's end of the local socket.

use std::{
    fs, io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use strew_protocol::{Invalid, spec::BlockSize};
use strew_transport::frames::FrameError;
use tokio::{
    net::{UnixListener, UnixSocket, UnixStream},
    runtime,
    sync::{Semaphore, mpsc},
    time,
};
use tracing::warn;

use super::{Config, Mode, disks::Disks};
use crate::{
    blocks::Pool,
    disk::{CopyError, PerPlace, Place, Subset},
    ingest::Filter,
    links::on_disk,
    local::{self, Ask, Chunk, Held, Reply, Request, Socket},
};

/// The blocks of a value that wait for the disk.
const BLOCKS_QUEUED: usize = 4;
/// The system may allow fewer.
const BACKLOG: u32 = 16_384;
/// Programs that get a copy's bytes from one disk at once. Each takes a descriptor, a block and a manifest.
const READERS_MAX: usize = 16;
/// One that takes no bytes for this long loses its turn.
const READER_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub struct Server {
    /// `None` for as long as the disk has no room for the socket.
    listener: Option<Listener>,
    path: PathBuf,
    is_listed: bool,
    shared: Arc<Shared>,
}

/// It removes the socket and its symlink when it is dropped.
struct Listener {
    socket: UnixListener,
    paths: Vec<PathBuf>,
}

struct Shared {
    cluster: u64,
    cache_folder: PathBuf,
    disks: PerPlace<runtime::Handle>,
    readers: PerPlace<Semaphore>,
}

impl Server {
    /// The caller must hold the data folder's lock.
    pub fn bind(config: &Config, disks: &Disks) -> Result<Self, Invalid> {
        let failed = |error| format!("cannot make a socket in {}: {error}", config.data_dir.display());
        let path =
            config.data_dir.canonicalize().map_err(|error| Invalid(failed(error)))?.join(local::SOCKET);
        let is_listed = config.mode == Mode::Node;
        let listener = match Listener::bind(&path, is_listed) {
            Ok(listener) => Some(listener),
            // Only a peer that runs can carry out the `rm` that makes room.
            Err(error)
                if matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) =>
            {
                warn!("{}; programs cannot reach this peer until there is room", failed(error));
                None
            }
            Err(error) => return Err(Invalid(failed(error))),
        };
        let shared = Shared {
            cluster: config.key.cluster,
            cache_folder: disks.stores[Place::Cache].folder_path(),
            disks: PerPlace::new(|place| disks.block_threads(place)),
            readers: PerPlace::new(|_| Semaphore::new(READERS_MAX)),
        };
        Ok(Self { listener, path, is_listed, shared: Arc::new(shared) })
    }

    pub async fn run(self, requests: mpsc::Sender<Request>, programs_max: usize) {
        let mut listener = self.listener;
        while listener.is_none() {
            time::sleep(RETRY_INTERVAL).await;
            let path = self.path.clone();
            let bind = tokio::task::spawn_blocking(move || Listener::bind(&path, self.is_listed).ok());
            listener = bind.await.ok().flatten();
        }
        let room = Arc::new(Semaphore::new(programs_max));
        while let (Some(listener), Ok(permit)) = (&listener, room.clone().acquire_owned().await) {
            let Ok((stream, _)) = listener.socket.accept().await else {
                time::sleep(RETRY_INTERVAL / 10).await;
                continue;
            };
            let shared = self.shared.clone();
            let requests = requests.clone();
            tokio::spawn(async move {
                let _permit = permit;
                serve(stream, &shared, requests).await
            });
        }
    }
}

impl Listener {
    fn bind(path: &Path, is_listed: bool) -> io::Result<Self> {
        let _ = fs::remove_file(path);
        let socket = UnixSocket::new_stream()?;
        local::with_short_path(path, |path| socket.bind(path))?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o660))?;
        let socket = socket.listen(BACKLOG)?;
        let link = is_listed.then(|| local::list(path).ok()).flatten();
        Ok(Self { socket, paths: [path.to_owned()].into_iter().chain(link).collect() })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        for path in &self.paths {
            let _ = fs::remove_file(path);
        }
    }
}

async fn serve(
    stream: UnixStream,
    shared: &Shared,
    requests: mpsc::Sender<Request>,
) -> Result<(), FrameError> {
    let owners = [0, rustix::process::geteuid().as_raw()];
    let is_owner = stream.peer_cred().is_ok_and(|program| owners.contains(&program.uid()));
    let mut client = Socket::new(stream).await?;
    client.send(&shared.cluster).await?;
    let mut ask: Ask = client.reader.next().await?;
    loop {
        let value_bytes = if let Ask::Publish { size } = ask { size } else { 0 };
        let (request, mut replies) = Request::new(ask);
        let (blocks_tx, blocks_rx) = mpsc::channel(BLOCKS_QUEUED);
        requests
            .send(Request { blocks: Some(blocks_rx), ..request })
            .await
            .map_err(|_| FrameError::Closed)?;
        let block_bytes = BlockSize::fitting(Some(value_bytes)).bytes() as u64;
        let mut rest = value_bytes;
        while rest > 0 {
            let block = client.reader.raw(rest.min(block_bytes) as usize).await?;
            rest -= block.len() as u64;
            // A value that is refused is still read, so that the program gets to hear why.
            let _ = blocks_tx.send(block).await;
        }
        ask = loop {
            let next = tokio::select! {
                Ok(()) = replies.changed() => None,
                next = client.reader.next() => Some(next?),
            };
            let reply =
                if next.is_some() { replies.borrow().clone() } else { replies.borrow_and_update().clone() };
            match (next, reply) {
                (None, reply) => client.send(&reply).await?,
                (Some(Ask::Read), Reply::Done(held)) => {
                    send_bytes(&mut client, shared, held, Filter::default(), is_owner).await?
                }
                (Some(Ask::ReadSome(includes)), Reply::Done(held)) => {
                    send_bytes(&mut client, shared, held, Filter::new(&includes, &[])?, is_owner).await?
                }
                (Some(next), _) => break next,
            }
        };
    }
}

/// A program of another user gets only what the content's modes would let it read.
async fn send_bytes(
    client: &mut Socket,
    shared: &Shared,
    held: Held,
    filter: Filter,
    is_owner: bool,
) -> io::Result<()> {
    let place = if held.path.starts_with(&shared.cache_folder) { Place::Cache } else { Place::Dest };
    let _turn = shared.readers[place].acquire().await.expect("the semaphore is never closed");
    let disk = &shared.disks[place];
    let mut send = async |chunk: Chunk, bytes: &[u8]| {
        let sent = async {
            client.send(&chunk).await?;
            client.send_raw(bytes).await
        };
        time::timeout(READER_TIMEOUT, sent).await?
    };
    let failure = |error: CopyError| match error {
        CopyError::Damaged(why) => Chunk::Damaged(why),
        CopyError::Io(error) => Chunk::Failed(error.to_string()),
    };
    let open = move || held.open().map(|copy| (Subset::new(&copy.manifest, &filter), Arc::new(copy)));
    let (subset, copy) = match on_disk(disk, open).await {
        Ok(opened) => opened,
        Err(error) => return send(failure(error), &[]).await,
    };
    let stream = async {
        if !is_owner && !copy.is_readable_by_group(&subset) {
            return send(Chunk::Failed("its modes let only the daemon's user read it".into()), &[]).await;
        }
        let spec = copy.manifest.spec();
        let pool = Pool::new(spec.plan.block_size.bytes());
        send(Chunk::Spec(spec.clone().into()), &[]).await?;
        for (index, page) in (0..).map_while(|index| Some((index, copy.manifest.page(index)?))) {
            if let Some(times) = copy.manifest.page_times(index) {
                send(Chunk::Times(times), &[]).await?;
            }
            send(Chunk::Page(page.into()), &[]).await?;
        }
        for expected in (0..copy.manifest.blocks()).filter_map(|block| subset.expected(&copy.manifest, block))
        {
            let copy = copy.clone();
            let pool = pool.clone();
            match on_disk(disk, move || copy.read_block(expected, &pool)).await {
                Ok(block) => send(Chunk::Block, block.bytes()).await?,
                Err(error) => return send(failure(error), &[]).await,
            }
        }
        Ok(())
    };
    let sent = stream.await;
    // Closing the copy may block.
    disk.spawn_blocking(move || drop(copy));
    sent
}
