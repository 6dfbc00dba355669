//! Joins downloads into one stream of bytes. Several run at once where one would not fill the link.

use std::{
    collections::VecDeque,
    io::{self, Read},
    pin::Pin,
    sync::Arc,
    time::Instant,
};

use bytes::{Buf, Bytes};
use strew_protocol::{Invalid, invalid};
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    task::AbortHandle,
};

/// A download gets this far ahead of the reader.
pub const AHEAD_BYTES: u64 = 8 << 20;
const DOWNLOADS_MAX: usize = 32;
/// Downloads that share a slow link are all late, so they start only as far ahead as this time
/// at the measured rate, within these limits.
const AHEAD_SECONDS: f64 = 0.5;
const STARTED_BYTES: (f64, f64) = (1e6, 128e6);

type Work = Pin<Box<dyn Future<Output = Result<(), Invalid>> + Send>>;
type Chunk = Result<Option<(Bytes, OwnedSemaphorePermit)>, Invalid>;

pub struct Download {
    /// It must bring exactly this many bytes.
    size: Option<u64>,
    start: Box<dyn FnOnce(Sink) -> Work + Send>,
}

/// Where a download puts its bytes.
pub struct Sink {
    chunks: mpsc::UnboundedSender<Chunk>,
    /// Bounds the queue of chunks, by their bytes.
    room: Arc<Semaphore>,
}

/// Reading blocks, and starts the downloads.
pub struct Stream {
    runtime: Handle,
    waiting: Box<dyn Iterator<Item = Download> + Send>,
    running: VecDeque<Running>,
    chunk: Bytes,
    since: Option<Instant>,
    read_bytes: u64,
}

struct Running {
    chunks: mpsc::UnboundedReceiver<Chunk>,
    rest: Option<u64>,
    task: AbortHandle,
}

impl Download {
    pub fn new<F>(size: Option<u64>, start: impl FnOnce(Sink) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<(), Invalid>> + Send + 'static,
    {
        Self { size, start: Box::new(|sink| Box::pin(start(sink))) }
    }
}

impl Sink {
    pub async fn put(&self, bytes: Bytes) {
        if let Ok(permit) =
            self.room.clone().acquire_many_owned((bytes.len() as u64).clamp(1, AHEAD_BYTES) as u32).await
        {
            let _ = self.chunks.send(Ok(Some((bytes, permit))));
        }
    }
}

impl Stream {
    pub fn new(downloads: impl Iterator<Item = Download> + Send + 'static) -> Self {
        let waiting = Box::new(downloads);
        Self {
            runtime: Handle::current(),
            waiting,
            running: VecDeque::new(),
            chunk: Bytes::new(),
            since: None,
            read_bytes: 0,
        }
    }

    fn start_more(&mut self) {
        let seconds = self.since.get_or_insert_with(Instant::now).elapsed().as_secs_f64();
        let budget = (self.read_bytes as f64 / seconds.max(AHEAD_SECONDS) * AHEAD_SECONDS)
            .clamp(STARTED_BYTES.0, STARTED_BYTES.1);
        while self.running.len() < DOWNLOADS_MAX
            && self.running.iter().map(|running| running.rest.unwrap_or(0) as f64).sum::<f64>() < budget
            && let Some(Download { size, start }) = self.waiting.next()
        {
            let (sender, chunks) = mpsc::unbounded_channel();
            let work =
                start(Sink { chunks: sender.clone(), room: Semaphore::new(AHEAD_BYTES as usize).into() });
            let task = self
                .runtime
                .spawn(async move { drop(sender.send(work.await.map(|()| None))) })
                .abort_handle();
            self.running.push_back(Running { chunks, rest: size, task });
        }
    }

    /// Returns false at the end.
    fn advance(&mut self) -> Result<bool, Invalid> {
        self.start_more();
        let Some(first) = self.running.front_mut() else { return Ok(false) };
        let Some(chunk) = first.chunks.blocking_recv() else { invalid!("the download was cancelled") };
        match (chunk?, first.rest) {
            (None, None | Some(0)) => drop(self.running.pop_front()),
            (Some((bytes, _)), rest) if rest.is_none_or(|rest| rest >= bytes.len() as u64) => {
                (first.rest, self.read_bytes) =
                    (rest.map(|rest| rest - bytes.len() as u64), self.read_bytes + bytes.len() as u64);
                self.chunk = bytes;
            }
            _ => invalid!("an object does not have the size that was announced; it may have changed"),
        }
        Ok(true)
    }
}

impl Read for Stream {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() && self.advance().map_err(io::Error::other)? {}
        let count = room.len().min(self.chunk.len());
        self.chunk.copy_to_slice(&mut room[..count]);
        Ok(count)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.task.abort();
    }
}
