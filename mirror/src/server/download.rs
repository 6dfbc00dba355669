//! Downloads an object in order, in several ranges at once.
//!
//! The ranges follow from the size alone, so an upstream gets the same requests however busy the cluster is. Only how
//! many of them run at once follows the measured rate.

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use bytes::Bytes;
use strew_peer::daemon::Upstream;
use strew_protocol::{
    Invalid, lock,
    object::{Object, Route},
};
use strew_sources::{client::Client, retry::Failure};
use tokio::{
    runtime,
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    task::JoinSet,
    time,
};

use super::tracker::Tracker;
use crate::{
    messages::{Question, RELAYED_BYTES_MAX, Reply},
    name::Request,
    place::{self, OpenError, Place, RangeBody},
};

/// An object is cut into this many ranges, within these sizes.
const RANGES: u64 = 256;
const RANGE_BYTES: (u64, u64) = (2 << 20, 8 << 20);
/// Bytes that are ahead of the first missing one reach the swarm late, and so delay the end. So ranges start only one
/// part in this many of the object ahead, within these times at the measured rate.
const AHEAD_PARTS: u64 = 64;
const AHEAD_SECONDS: (f64, f64) = (0.1, 4.0);
const RUNNING_RANGES_MAX: usize = 12;
/// What all of a node's downloads may hold ahead.
const AHEAD_BYTES_MAX: usize = 128 << 20;
/// The chunks that a range may queue: one that is ahead, and one that is being passed on.
const CHUNKS_MAX: (usize, usize) = (4096, 2);
/// Without progress. After that another node has its turn.
const TRIES_MAX: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const ASKED_PAUSE_MAX: Duration = Duration::from_secs(5);
const QUICK_FAILURE: Duration = Duration::from_secs(1);
/// The ranges that a node has asked the tracker for. More would hold up its orders.
const RELAYS_MAX: usize = 16;
/// A node that has found no route to an upstream takes that for granted for this long.
const NO_ROUTE_LIFETIME: Duration = Duration::from_secs(60);

type Chunk = Result<Bytes, String>;

/// What all of a node's downloads share.
pub struct Downloads {
    client: Client,
    tracker: Tracker,
    runtime: runtime::Handle,
    room_ahead: Arc<Semaphore>,
    relays: Semaphore,
    /// By upstream. Only listed ones get this far.
    no_route: Mutex<HashMap<String, (Instant, String)>>,
}

/// An object, and the request that the upstream has allowed to read it.
#[derive(Clone)]
pub struct Source {
    pub downloads: Arc<Downloads>,
    pub object: Object,
    pub request: Arc<Request>,
}

struct Download {
    source: Source,
    route: Route,
    /// Where the last range has come from. It is looked up anew after a failure, since signed URLs and tokens expire.
    place: Mutex<Option<Place>>,
}

struct RunningRange {
    chunks: mpsc::Receiver<Chunk>,
    _task: JoinSet<()>,
    _room: Option<OwnedSemaphorePermit>,
}

impl Downloads {
    pub fn new(tracker: Tracker) -> Result<Self, Invalid> {
        Ok(Self {
            client: place::http_client()?,
            tracker,
            runtime: runtime::Handle::current(),
            room_ahead: Arc::new(Semaphore::new(AHEAD_BYTES_MAX)),
            relays: Semaphore::new(RELAYS_MAX),
            no_route: Mutex::default(),
        })
    }
}

impl Source {
    /// The tracker downloads these few bytes.
    pub async fn relay(&self, range: Range<u64>) -> Result<Bytes, String> {
        let _turn = self.downloads.relays.acquire().await;
        let len = range.end - range.start;
        let question =
            Question::Relay { request: Request::clone(&self.request), size: self.object.key.size, range };
        match self.downloads.tracker.ask(question).await {
            Reply::Bytes(bytes) if bytes.len() as u64 == len => Ok(bytes.into()),
            other => Err(other.into_failure()),
        }
    }

    async fn locate(&self) -> Result<Place, String> {
        match self.downloads.tracker.ask(Question::Locate(Request::clone(&self.request))).await {
            Reply::Located { url, authorization } => {
                let url = url.parse().map_err(|_| "the tracker has named an invalid URL")?;
                Ok(Place::new(url, authorization.as_deref()))
            }
            other => Err(other.into_failure()),
        }
    }
}

impl Upstream for Source {
    fn download(&self, start: u64, route: Route) -> mpsc::Receiver<Chunk> {
        let (chunks_tx, chunks_rx) = mpsc::channel(CHUNKS_MAX.1);
        let download = Arc::new(Download { source: self.clone(), route, place: Mutex::default() });
        let upstream = self.object.upstream().to_owned();
        self.downloads.runtime.spawn(async move {
            tokio::select! {
                () = chunks_tx.closed() => {}
                result = download.run(start, &chunks_tx) => if let Err(why) = result {
                    let _ = chunks_tx.send(Err(format!("cannot download from {upstream}: {why}"))).await;
                },
            }
        });
        chunks_rx
    }
}

impl Download {
    async fn run(self: Arc<Self>, start: u64, chunks: &mpsc::Sender<Chunk>) -> Result<(), String> {
        let size = self.source.object.key.size;
        let range_bytes = match self.route {
            Route::Direct => (size / RANGES).clamp(RANGE_BYTES.0, RANGE_BYTES.1),
            Route::ViaTracker => RELAYED_BYTES_MAX,
        };
        let range_at = |start: u64| start..size.min(start + range_bytes);
        let mut first_body = None;
        if self.route == Route::Direct {
            first_body = Some(self.open_first(&range_at(start)).await?);
        }
        if first_body.as_ref().is_some_and(|body| body.is_whole) {
            return self.read(start..size, first_body, chunks).await;
        }

        let began = Instant::now();
        let mut running = VecDeque::new();
        let mut position = start;
        let mut started_end = start;
        while position < size {
            let rate = (position - start) as f64 / began.elapsed().as_secs_f64().max(AHEAD_SECONDS.0);
            let ahead_bytes =
                ((size / AHEAD_PARTS) as f64).clamp(rate * AHEAD_SECONDS.0, rate * AHEAD_SECONDS.1);
            while started_end < size
                && running.len() < RUNNING_RANGES_MAX
                && (started_end - position) as f64 <= ahead_bytes
            {
                let room =
                    self.source.downloads.room_ahead.clone().try_acquire_many_owned(range_bytes as u32).ok();
                if room.is_none() && started_end > position {
                    break;
                }
                running.push_back(self.start_range(range_at(started_end), first_body.take(), room));
                started_end = range_at(started_end).end;
            }
            let first: &mut RunningRange = running.front_mut().expect("the first missing byte is in a range");
            match first.chunks.recv().await.transpose()? {
                Some(bytes) => {
                    position += bytes.len() as u64;
                    let _ = chunks.send(Ok(bytes)).await;
                }
                None => drop(running.pop_front()),
            }
        }
        Ok(())
    }

    fn start_range(
        self: &Arc<Self>,
        range: Range<u64>,
        body: Option<RangeBody>,
        room: Option<OwnedSemaphorePermit>,
    ) -> RunningRange {
        let (chunks_tx, chunks_rx) = mpsc::channel(if room.is_some() { CHUNKS_MAX.0 } else { CHUNKS_MAX.1 });
        let download = self.clone();
        let mut task = JoinSet::new();
        task.spawn(async move {
            if let Err(why) = download.read(range, body, &chunks_tx).await {
                let _ = chunks_tx.send(Err(why)).await;
            }
        });
        RunningRange { chunks: chunks_rx, _task: task, _room: room }
    }

    /// A node without a route says so at once, since another may have one.
    async fn open_first(&self, range: &Range<u64>) -> Result<RangeBody, String> {
        let no_route = &self.source.downloads.no_route;
        let upstream = self.source.object.upstream();
        if let Some((_, why)) =
            lock(no_route).get(upstream).filter(|(since, _)| since.elapsed() < NO_ROUTE_LIFETIME)
        {
            return Err(why.clone());
        }
        let began = Instant::now();
        let mut failures = 0;
        loop {
            match self.open(range).await? {
                Ok(body) => return Ok(body),
                // One connection that is reset says nothing about the route, and a quick failure is cheap to repeat.
                Err(OpenError::Unreachable(_)) if failures == 0 && began.elapsed() < QUICK_FAILURE => {
                    failures += 1
                }
                Err(OpenError::Unreachable(Invalid(why))) => {
                    lock(no_route).insert(upstream.into(), (Instant::now(), why.clone()));
                    return Err(why);
                }
                Err(OpenError::Refused(failure)) => pause_or_give_up(failure, &mut failures).await?,
            }
        }
    }

    /// The outer error is the tracker's, and is not worth another try.
    async fn open(&self, range: &Range<u64>) -> Result<Result<RangeBody, OpenError>, String> {
        let known = lock(&self.place).clone();
        let place = match known {
            Some(place) => place,
            None => self.source.locate().await?,
        };
        let opened = place.open(&self.source.downloads.client, range, self.source.object.key.size).await;
        *lock(&self.place) = opened.as_ref().ok().map(|body| body.place.clone());
        Ok(opened)
    }

    async fn read(
        &self,
        mut rest: Range<u64>,
        mut body: Option<RangeBody>,
        chunks: &mpsc::Sender<Chunk>,
    ) -> Result<(), String> {
        let mut failures = 0;
        while !rest.is_empty() {
            let result = match (self.route, &mut body) {
                (Route::ViaTracker, _) => {
                    let relayed = self.source.relay(rest.clone()).await.inspect(|_| rest.start = rest.end);
                    relayed.map_err(|why| Failure::temporary(Invalid(why)))
                }
                (Route::Direct, Some(body)) => body.next(&mut rest).await,
                (Route::Direct, None) => match self.open(&rest).await? {
                    Ok(opened) => {
                        body = Some(opened);
                        continue;
                    }
                    Err(OpenError::Unreachable(why)) => Err(Failure::temporary(why)),
                    Err(OpenError::Refused(failure)) => Err(failure),
                },
            };
            match result {
                Ok(bytes) => {
                    failures = 0;
                    let _ = chunks.send(Ok(bytes)).await;
                }
                Err(failure) => {
                    body = None;
                    pause_or_give_up(failure, &mut failures).await?;
                }
            }
        }
        Ok(())
    }
}

/// Even a refusal gets one more try, since it may be of a URL or a token that has expired.
async fn pause_or_give_up(failure: Failure, failures: &mut u32) -> Result<(), String> {
    *failures += 1;
    match failure {
        Failure::Permanent(_) if *failures == 1 => {}
        Failure::Temporary { asked_pause, .. } if *failures < TRIES_MAX => {
            time::sleep(asked_pause.unwrap_or_default().clamp(FIRST_PAUSE * *failures, ASKED_PAUSE_MAX))
                .await;
        }
        failure => return Err(failure.why().0),
    }
    Ok(())
}
