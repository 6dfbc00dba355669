//! Hands objects to the mirror's readers, and feeds those that the node has the lease of.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use strew_protocol::{
    control::Report,
    object::{Lease, Object, ObjectReport, Route},
    spec::BroadcastId,
};
use tokio::{
    runtime,
    sync::{mpsc, watch},
    task::JoinSet,
    time::Instant,
};

use super::{Daemon, INBOX, TaskResult};
use crate::{
    content::{Content, Input},
    disk::Place,
    links::{Limit, Meters, on_disk, write_back_if_due},
    local::Held,
    node::{ClientId, Event, ObjectAction, ObjectError, ObjectEvent, TransferId},
};

/// How often a feed tells the node of its bytes.
const COUNT_INTERVAL: Duration = Duration::from_millis(100);

/// One object at its upstream, with one reader's right to it.
pub trait Upstream: Send + Sync {
    /// The bytes from `start` to the end, unless an error ends them. Dropping the receiver ends the download.
    fn download(&self, start: u64, route: Route) -> mpsc::Receiver<Result<Bytes, String>>;
}

/// The way in for the mirror.
#[derive(Clone)]
pub struct Objects {
    /// Its blocking threads are those of the cache's disk.
    pub disk: runtime::Handle,
    pub meters: Arc<Meters>,
    download_limit: Limit,
    requests: mpsc::Sender<ObjectRequest>,
}

#[derive(Clone)]
pub enum ObjectState {
    Waiting,
    /// The receiver changes when [`Content::checked`] does.
    Arriving(Arc<Content>, watch::Receiver<()>),
    Stored(Held),
    Failed(ObjectError),
}

pub(super) enum ObjectRequest {
    Read { object: Object, damaged: Option<BroadcastId>, reader: Reader },
    PassedThrough { upstream_bytes: u64 },
    FromFeed(ObjectEvent),
}

pub(super) struct Reader {
    upstream: Arc<dyn Upstream>,
    state: watch::Sender<ObjectState>,
}

pub(super) struct ObjectDriver {
    requests: mpsc::Sender<ObjectRequest>,
    readers: HashMap<ClientId, Reader>,
    /// Dropping one stops it.
    feeds: HashMap<BroadcastId, JoinSet<()>>,
}

struct Feed {
    id: TransferId,
    lease: Lease,
    content: Arc<Content>,
    objects: Objects,
}

impl Objects {
    /// The node keeps the object coming, and then keeps its copy, until the receiver is dropped. `damaged` is a copy in
    /// which the reader has found a wrong block.
    pub async fn read(
        &self,
        object: Object,
        upstream: Arc<dyn Upstream>,
        damaged: Option<BroadcastId>,
    ) -> watch::Receiver<ObjectState> {
        let (state_tx, state_rx) = watch::channel(ObjectState::Waiting);
        let reader = Reader { upstream, state: state_tx };
        let _ = self.requests.send(ObjectRequest::Read { object, damaged, reader }).await;
        state_rx
    }

    /// Counts bytes that go from an upstream straight to a reader, and holds them to the node's rate limit.
    pub async fn pass_through(&self, bytes: usize) {
        self.admit_from_upstream(bytes).await;
        let _ = self.requests.send(ObjectRequest::PassedThrough { upstream_bytes: bytes as u64 }).await;
    }

    async fn admit_from_upstream(&self, bytes: usize) {
        self.meters.mirror_upstream_bytes().inc_by(bytes as u64);
        self.download_limit.pass(bytes).await;
    }
}

impl ObjectDriver {
    pub fn new() -> (Self, mpsc::Receiver<ObjectRequest>) {
        let (requests_tx, requests_rx) = mpsc::channel(INBOX);
        (Self { requests: requests_tx, readers: HashMap::new(), feeds: HashMap::new() }, requests_rx)
    }

    pub fn forget(&mut self, client: ClientId) {
        self.readers.remove(&client);
    }

    pub fn stop_feed(&mut self, broadcast: BroadcastId) {
        self.feeds.remove(&broadcast);
    }
}

impl Daemon {
    pub fn objects(&self) -> Objects {
        Objects {
            disk: self.disks.block_threads(Place::Cache),
            meters: self.host.connections.meters.clone(),
            download_limit: self.host.limits.download.clone(),
            requests: self.objects.requests.clone(),
        }
    }

    pub(super) fn handle_object_request(&mut self, request: ObjectRequest) {
        match request {
            ObjectRequest::Read { object, damaged, reader } => {
                let client = self.new_client();
                let state = reader.state.clone();
                self.tasks.spawn(async move {
                    state.closed().await;
                    TaskResult::Event(Event::ClientGone(client))
                });
                self.objects.readers.insert(client, reader);
                self.handle(Event::Object(ObjectEvent::Read { client, object, damaged }));
            }
            ObjectRequest::PassedThrough { upstream_bytes } => self.passed_through_bytes += upstream_bytes,
            ObjectRequest::FromFeed(event) => self.handle(Event::Object(event)),
        }
    }

    pub(super) fn report_passed_through(&mut self) {
        let upstream_bytes = std::mem::take(&mut self.passed_through_bytes);
        if upstream_bytes > 0 {
            self.tracker.send(&Report::Object(ObjectReport::PassedThrough { upstream_bytes }));
        }
    }

    pub(super) fn perform_on_object(&mut self, action: ObjectAction) {
        let (client, state) = match action {
            ObjectAction::Arriving(client, broadcast) => {
                let transfer = &self.transfers.running[&broadcast];
                (client, ObjectState::Arriving(transfer.content.clone(), transfer.checks.clone()))
            }
            ObjectAction::Stored(client, held) => (client, ObjectState::Stored(held)),
            ObjectAction::Failed(client, error) => (client, ObjectState::Failed(error)),
            ObjectAction::Feed { id, lease, reader } => return self.start_feed(id, lease, reader),
            ObjectAction::StopFeed(broadcast) => return self.objects.stop_feed(broadcast),
        };
        self.objects.readers[&client].state.send_replace(state);
    }

    fn start_feed(&mut self, id: TransferId, lease: Lease, reader: ClientId) {
        let transfer = &self.transfers.running[&id.broadcast];
        let feed = Feed { id, lease, content: transfer.content.clone(), objects: self.objects() };
        let mut task = JoinSet::new();
        task.spawn(feed.run(self.objects.readers[&reader].upstream.clone(), transfer.inlet()));
        self.objects.feeds.insert(id.broadcast, task);
    }
}

impl Feed {
    async fn run(self, upstream: Arc<dyn Upstream>, to_transfer: impl Fn(Input) + Send) {
        let plan = self.content.spec.plan;
        let size = plan.size.expect("an object has a size");
        let first = self.content.first_block_to_feed();
        if plan.block_size.offset(first) >= size {
            return;
        }
        let mut download = Download {
            chunks: upstream.download(plan.block_size.offset(first), self.lease.route),
            rest: Bytes::new(),
            uncounted_bytes: 0,
            counted_at: Instant::now(),
        };
        for block in (first..).take_while(|&block| plan.block_size.offset(block) < size) {
            let len = (size - plan.block_size.offset(block)).min(plan.block_size.bytes() as u64) as usize;
            let mut buffer = self.content.pool.take();
            let filled = self.fill(&mut download, &mut buffer.as_mut()[..len]).await;
            if filled.is_err() || plan.block_size.offset(block + 1) >= size {
                self.count(&mut download).await;
            }
            if let Err(why) = filled {
                return self.tell_node(ObjectEvent::FeedFailed { id: self.id, lease: self.lease, why }).await;
            }
            let content = self.content.clone();
            let input = on_disk(&self.objects.disk, move || content.feed(block, buffer.freeze(len))).await;
            let is_stored = matches!(input, Input::Fed(..));
            to_transfer(input);
            if !is_stored {
                return;
            }
            write_back_if_due(&self.objects.disk, &self.content);
        }
    }

    async fn fill(&self, download: &mut Download, mut room: &mut [u8]) -> Result<(), String> {
        while !room.is_empty() {
            if download.rest.is_empty() {
                download.rest = download.chunks.recv().await.ok_or("the download has ended early")??;
            }
            let part_bytes = self.objects.download_limit.part_bytes();
            let part = download.rest.split_to(download.rest.len().min(room.len()).min(part_bytes));
            self.objects.admit_from_upstream(part.len()).await;
            room.split_off_mut(..part.len()).expect("the part fits").copy_from_slice(&part);
            download.uncounted_bytes += part.len() as u64;
            if download.counted_at.elapsed() >= COUNT_INTERVAL {
                self.count(download).await;
            }
        }
        Ok(())
    }

    async fn count(&self, download: &mut Download) {
        download.counted_at = Instant::now();
        let upstream_bytes = std::mem::take(&mut download.uncounted_bytes);
        self.tell_node(ObjectEvent::Fed { id: self.id, upstream_bytes }).await;
    }

    async fn tell_node(&self, event: ObjectEvent) {
        let _ = self.objects.requests.send(ObjectRequest::FromFeed(event)).await;
    }
}

struct Download {
    chunks: mpsc::Receiver<Result<Bytes, String>>,
    /// What the last block has left of the last chunk.
    rest: Bytes,
    uncounted_bytes: u64,
    counted_at: Instant,
}
