//! Joins downloads into one sequence of bytes. Several run at once where one would not fill the link.

use std::{
    collections::VecDeque,
    ops::Range,
    pin::Pin,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use bytes::Bytes;
use reqwest::Response;
use strew_protocol::{Invalid, invalid, lock};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    task::AbortHandle,
};

use super::{client, retry::Failure};

/// A download gets this far ahead of the reader.
pub const AHEAD_BYTES: u64 = 8 << 20;
const DOWNLOADS_MAX: usize = 32;
/// Downloads that share a slow link are all late, so they start only as far ahead as this time
/// at the measured rate, within these limits.
const AHEAD_SECONDS: f64 = 0.5;
const STARTED_BYTES: (f64, f64) = (1e6, 128e6);
/// From a server that is slow to answer, they start this many of its delays ahead.
const AHEAD_DELAYS: f64 = 4.0;
/// What may be started is cut into this many ranges, unless they would be too small to be worth a request.
const RANGES: f64 = 16.0;
const RANGE_BYTES_MIN: u64 = 512 << 10;
const REFUSAL_MEMORY: Duration = Duration::from_secs(60);

type Work = Pin<Box<dyn Future<Output = Result<(), Invalid>> + Send>>;
type Chunk = Result<Option<(Bytes, OwnedSemaphorePermit)>, Invalid>;
pub type Waiting = Box<dyn Iterator<Item = Download> + Send>;

pub struct Download {
    /// It must bring exactly this many bytes.
    size: Option<u64>,
    start: Box<dyn FnOnce(Sink) -> Work + Send>,
}

/// Where a download puts its bytes.
pub struct Sink {
    pub pace: Pace,
    chunks: mpsc::UnboundedSender<Chunk>,
    /// Bounds the queue of chunks, by their bytes.
    room: Arc<Semaphore>,
}

pub struct Downloads {
    pace: Pace,
    waiting: Waiting,
    running: VecDeque<Running>,
}

struct Running {
    chunks: mpsc::UnboundedReceiver<Chunk>,
    rest: Option<u64>,
    task: AbortHandle,
}

/// What has been measured of one source. All of its files and ranges share it.
#[derive(Clone, Default)]
pub struct Pace(Arc<Mutex<Measured>>);

#[derive(Default)]
struct Measured {
    since: Option<Instant>,
    read_bytes: u64,
    /// The least time from a request to its answer, in seconds.
    delay: Option<f64>,
    /// How many ranges are being answered, and how many were when the server last refused one.
    open: usize,
    refused: Option<(usize, Instant)>,
}

pub struct OpenAnswer<'a>(&'a Pace);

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
        let room_bytes = (bytes.len() as u64).clamp(1, AHEAD_BYTES) as u32;
        if let Ok(permit) = self.room.clone().acquire_many_owned(room_bytes).await {
            let _ = self.chunks.send(Ok(Some((bytes, permit))));
        }
    }

    /// Passes on a body that must be `rest`, which shrinks by what is passed on.
    pub async fn put_range(&self, mut response: Response, rest: &mut Range<u64>) -> Result<(), Failure> {
        while let Some(bytes) = response.chunk().await.map_err(client::broken)? {
            if bytes.len() as u64 > rest.end - rest.start {
                invalid!("the server gives more than the range that was asked for");
            }
            rest.start += bytes.len() as u64;
            self.put(bytes).await;
        }
        if rest.is_empty() {
            Ok(())
        } else {
            Err(Failure::temporary(Invalid("the reply ended early".into())))
        }
    }
}

impl Pace {
    pub fn count_read(&self, bytes: usize) {
        lock(&self.0).read_bytes += bytes as u64;
    }

    /// The answer counts as open until the result is dropped.
    pub fn count_answer(&self, asked_at: Instant) -> OpenAnswer<'_> {
        let seconds = asked_at.elapsed().as_secs_f64();
        let mut measured = lock(&self.0);
        measured.delay = Some(measured.delay.map_or(seconds, |least| least.min(seconds)));
        measured.open += 1;
        OpenAnswer(self)
    }

    /// The server may limit the connections of each client, so for a while there are no more than it answers now.
    pub fn count_refusal(&self) {
        let mut measured = lock(&self.0);
        measured.refused = Some((measured.open.max(1), Instant::now()));
    }

    pub fn range_bytes(&self) -> u64 {
        ((self.started_bytes_max() / RANGES) as u64).clamp(RANGE_BYTES_MIN, AHEAD_BYTES)
    }

    fn started_bytes_max(&self) -> f64 {
        let mut measured = lock(&self.0);
        let seconds = measured.since.get_or_insert_with(Instant::now).elapsed().as_secs_f64();
        let ahead_seconds = AHEAD_SECONDS.max(AHEAD_DELAYS * measured.delay.unwrap_or(0.0));
        let rate = measured.read_bytes as f64 / seconds.max(AHEAD_SECONDS);
        (rate * ahead_seconds).clamp(STARTED_BYTES.0, STARTED_BYTES.1)
    }

    fn downloads_max(&self) -> usize {
        let refused = lock(&self.0).refused.filter(|(_, at)| at.elapsed() < REFUSAL_MEMORY);
        refused.map_or(DOWNLOADS_MAX, |(open, _)| open.min(DOWNLOADS_MAX))
    }
}

impl Drop for OpenAnswer<'_> {
    fn drop(&mut self) {
        lock(&self.0.0).open -= 1;
    }
}

impl Downloads {
    pub fn new(waiting: Waiting, pace: Pace) -> Self {
        Self { pace, waiting, running: VecDeque::new() }
    }

    /// The next bytes, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Invalid> {
        loop {
            self.start_more();
            let Some(first) = self.running.front_mut() else { return Ok(None) };
            let Some(chunk) = first.chunks.recv().await else { invalid!("the download was cancelled") };
            match (chunk?, first.rest) {
                (None, None | Some(0)) => drop(self.running.pop_front()),
                (Some((bytes, _)), rest) if rest.is_none_or(|rest| rest >= bytes.len() as u64) => {
                    first.rest = rest.map(|rest| rest - bytes.len() as u64);
                    return Ok(Some(bytes));
                }
                _ => invalid!("an object does not have the size that was announced; it may have changed"),
            }
        }
    }

    fn start_more(&mut self) {
        let bytes_max = self.pace.started_bytes_max();
        while self.running.len() < self.pace.downloads_max()
            && self.running.iter().map(|running| running.rest.unwrap_or(0) as f64).sum::<f64>() < bytes_max
            && let Some(Download { size, start }) = self.waiting.next()
        {
            let (sender, chunks) = mpsc::unbounded_channel();
            let room = Semaphore::new(AHEAD_BYTES as usize).into();
            let work = start(Sink { pace: self.pace.clone(), chunks: sender.clone(), room });
            let task = tokio::spawn(async move { drop(sender.send(work.await.map(|()| None))) });
            self.running.push_back(Running { chunks, rest: size, task: task.abort_handle() });
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.task.abort();
    }
}
