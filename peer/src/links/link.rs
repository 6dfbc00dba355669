//! Carries one link's messages and blocks between QUIC and the transfer's driver.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use strew_protocol::{
    Seconds, frame, invalid,
    link::{BlockHeader, LeecherFrame, Open, REQUESTS_MAX, SourceFrame, ToLeecher, ToSource},
    lock,
    spec::Block,
};
use strew_transport::{
    frames::FrameError,
    quic::{RecvStream, SendStream},
};
use tokio::{
    io::AsyncReadExt,
    runtime,
    sync::mpsc,
    task::{AbortHandle, JoinHandle},
};
use tracing::{debug, warn};

use super::{
    connections::{Channel, Connections},
    lanes::{self, LANES_MAX, Lanes, Route},
    limits::Limits,
    meters::Meter,
    write_back_if_due,
};
use crate::{
    content::{Arrival, Content, Input, Picks, ReadError, Upload},
    transfer::{Event, LinkId},
};

/// Messages that may wait for a link whose other end does not read. Then it is closed.
const OUTBOX: usize = 1 << 17;
/// Messages overtake blocks.
const MESSAGE_PRIORITY: i32 = 1;
/// Under a rate limit, blocks move in parts of this size.
const PACED_BYTES: usize = 64 << 10;

/// The driver's end of a link. Dropping it closes the link.
pub struct Link {
    outbox: mpsc::Sender<Outgoing>,
    uploads: mpsc::Sender<(Block, Loading)>,
    lanes: mpsc::Sender<Channel>,
    pub token: u64,
    io: Arc<LinkIo>,
    task: AbortHandle,
}

pub enum Outgoing {
    ToSource(LeecherFrame),
    ToLeecher(ToLeecher),
    Pages { first: u32, count: u32 },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Source,
    Leecher,
}

pub struct LinkSetup {
    pub id: LinkId,
    pub side: Side,
    pub token: u64,
    pub content: Arc<Content>,
    pub disk: runtime::Handle,
    pub limits: Limits,
    pub meter: Meter,
    pub inputs: mpsc::Sender<Input>,
}

/// What all of a link's tasks share.
pub struct LinkIo {
    id: LinkId,
    content: Arc<Content>,
    disk: runtime::Handle,
    /// The other end has wire version 2, and so makes use of a pack with holes.
    takes_holes: AtomicBool,
    limits: Limits,
    meter: Meter,
    inputs: mpsc::Sender<Input>,
    pub lanes: Lanes,
    /// At a leecher, the only blocks that may arrive, which bounds the memory that a source can make
    /// us use. At a source, the requests that came with picks.
    requests: Mutex<Vec<(Block, Option<Picks>)>>,
}

/// Reading and compressing start when the upload is decided, and not when its turn comes.
enum Loading {
    Done(Upload),
    Working(JoinHandle<Result<Upload, ReadError>>),
}

impl Link {
    /// `connect` yields the stream, and if we are the end that dials, the first message and our dialler.
    pub fn spawn(
        LinkSetup { id, side, token, content, disk, limits, meter, inputs }: LinkSetup,
        connect: impl Future<Output = Option<(Channel, Option<(Open, Connections)>)>> + Send + 'static,
    ) -> Self {
        let io = Arc::new(LinkIo {
            id,
            content,
            disk,
            takes_holes: AtomicBool::new(false),
            limits,
            meter,
            inputs,
            lanes: Lanes::default(),
            requests: Mutex::default(),
        });
        let (lanes, offered) = mpsc::channel(LANES_MAX);
        let (outbox, outgoing) = mpsc::channel(OUTBOX);
        let (uploads, queued) = mpsc::channel(REQUESTS_MAX);
        let shared = io.clone();
        let task = tokio::spawn(async move {
            if let Some((channel, dialled)) = connect.await {
                let first = channel.connection.quic.clone();
                let open = dialled.as_ref().map(|(open, _)| open.clone());
                let lanes = async {
                    match dialled {
                        Some((open, connections)) => lanes::widen(&shared, &connections, &first, open).await,
                        None => lanes::accept(&shared, offered).await,
                    }
                };
                let error = tokio::select! {
                    biased;
                    error = shared.run(side, channel, open, outgoing, queued) => error,
                    () = lanes => FrameError::Closed,
                };
                debug!("link {} has ended: {error}", id.0);
            }
            shared.send_event(Event::Closed(id)).await;
        });
        Self { outbox, uploads, lanes, token, io, task: task.abort_handle() }
    }

    /// Returns false if the link has fallen too far behind.
    pub fn send(&self, mut message: Outgoing) -> bool {
        match message {
            Outgoing::ToSource(LeecherFrame::Message(ToSource::Request(block))) => {
                let picks = self.io.content.gaps(block);
                lock(&self.io.requests).push((block, picks.clone()));
                message = picks
                    .map_or(message, |picks| Outgoing::ToSource(LeecherFrame::RequestSome { block, picks }));
            }
            Outgoing::ToLeecher(ToLeecher::Refused { block, .. }) => drop(self.io.settle_request(block)),
            _ => {}
        }
        !matches!(self.outbox.try_send(message), Err(mpsc::error::TrySendError::Full(_)))
    }

    pub fn add_lane(&self, channel: Channel) {
        let _ = self.lanes.try_send(channel);
    }

    pub fn upload(&self, block: Block, now: Seconds) -> bool {
        let picks = self.io.settle_request(block).flatten();
        let loading = match self.io.content.prepare_upload(block, picks, now) {
            Ok(upload) => Loading::Done(upload),
            Err(work) => Loading::Working(self.io.disk.spawn_blocking(work)),
        };
        !matches!(self.uploads.try_send((block, loading)), Err(mpsc::error::TrySendError::Full(_)))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl LinkIo {
    async fn send_event(&self, event: Event) {
        let _ = self.inputs.send(Input::Event(event)).await;
    }

    async fn run(
        self: &Arc<Self>,
        side: Side,
        channel: Channel,
        open: Option<Open>,
        mut outgoing: mpsc::Receiver<Outgoing>,
        uploads: mpsc::Receiver<(Block, Loading)>,
    ) -> FrameError {
        let route = Route::new(&channel, self);
        self.lanes.add(&route);
        let Channel { connection, mut writer, mut reader } = channel;
        writer.set_priority(MESSAGE_PRIORITY);
        let mut bytes = frame::greeting();
        if let Some(open) = open {
            frame::put(&mut bytes, &open);
            self.send_event(Event::Opened(self.id)).await;
        }
        let write = async {
            while writer.write_all(&bytes).await.is_ok() {
                bytes.clear();
                let mut next = outgoing.recv().await;
                if next.is_none() {
                    break;
                }
                while let Some(message) = next {
                    self.encode(message, &mut bytes);
                    next = (bytes.len() < 16 << 10).then(|| outgoing.try_recv().ok()).flatten();
                }
            }
        };
        let read = async {
            let mut round_trip = f64::INFINITY;
            for count in 0_u64.. {
                // The least round trip soon settles, so it is looked up ever less often.
                if count.is_power_of_two() || count % 256 == 0 {
                    let least = connection.quic.min_rtt().as_secs_f64();
                    if std::mem::replace(&mut round_trip, least) != least {
                        self.send_event(Event::RoundTrip(self.id, least)).await;
                    }
                }
                let input = match side {
                    Side::Source => self.handle_leecher_frame(reader.next().await?)?,
                    Side::Leecher => self.handle_source_frame(reader.next().await?),
                };
                if count == 0 && reader.version() >= Some(2) {
                    self.takes_holes.store(true, Relaxed);
                    self.send_event(Event::TakesManyOffers(self.id)).await;
                }
                self.inputs.send(input).await.map_err(|_| FrameError::Closed)?;
            }
            Err(FrameError::Closed)
        };
        tokio::select! {
            biased;
            () = write => FrameError::Closed,
            _ = self.upload(uploads) => FrameError::Closed,
            Err::<(), _>(error) = read => error,
        }
    }

    fn encode(&self, message: Outgoing, bytes: &mut Vec<u8>) {
        match message {
            Outgoing::ToSource(message) => frame::put(bytes, &message),
            Outgoing::ToLeecher(message) => frame::put(bytes, &SourceFrame::Message(message)),
            Outgoing::Pages { first, count } => {
                for index in first..first + count {
                    let page = self.content.manifest().page(index);
                    page.into_iter().for_each(|page| frame::put(bytes, &SourceFrame::Page { index, page }));
                }
            }
        }
    }

    fn handle_leecher_frame(&self, frame: LeecherFrame) -> Result<Input, FrameError> {
        let mut requests = lock(&self.requests);
        let message = match frame {
            LeecherFrame::RequestSome { .. } if requests.len() >= REQUESTS_MAX => {
                invalid!("too many requests")
            }
            LeecherFrame::RequestSome { block, picks } => {
                requests.push((block, Some(picks)));
                ToSource::Request(block)
            }
            LeecherFrame::Message(message) => message,
        };
        Ok(Input::Event(Event::FromLeecher(self.id, message)))
    }

    fn handle_source_frame(&self, frame: SourceFrame) -> Input {
        match frame {
            SourceFrame::Page { index, page } => Input::Page { link: self.id, index, page: page.into() },
            SourceFrame::Message(message) => {
                if let ToLeecher::Refused { block, .. } = message {
                    self.settle_request(block);
                }
                Input::Event(Event::FromSource(self.id, message))
            }
        }
    }

    fn settle_request(&self, block: Block) -> Option<Option<Picks>> {
        let mut requests = lock(&self.requests);
        let index = requests.iter().position(|&(other, _)| other == block)?;
        Some(requests.remove(index).1)
    }

    /// Returns only when the link is broken.
    async fn upload(&self, mut uploads: mpsc::Receiver<(Block, Loading)>) -> Option<()> {
        // A small send should not wait behind a large one on the same connection.
        let size = self.content.spec.plan.size;
        let priority = -(size.unwrap_or(u64::MAX).max(1).ilog2() as i32 / 4);
        let mut sent = SentStreams::default();
        loop {
            let (block, loading) = uploads.recv().await?;
            let upload = match loading {
                Loading::Done(upload) => Ok(upload),
                Loading::Working(task) => task.await.ok()?,
            };
            let Upload { bytes, compressed, has_holes } = match upload {
                Ok(upload) if !upload.has_holes || self.takes_holes.load(Relaxed) => upload,
                Ok(_) | Err(ReadError::Gone) => {
                    self.send_event(Event::Withdrawn(self.id, block)).await;
                    continue;
                }
                // The leecher finds another source, or comes back.
                Err(ReadError::Io(error)) => {
                    warn!("cannot serve broadcast {}: {error}", self.content.spec.broadcast);
                    return None;
                }
            };
            if has_holes {
                let _ = self.inputs.send(Input::ServedInPart).await;
            }
            let (connection, link) = self.lanes.next()?;
            let compressed_bytes = compressed.as_ref().map_or(0, |compressed| compressed.len() as u32);
            let mut bytes = compressed.unwrap_or(bytes);
            let mut header = Bytes::from(BlockHeader { link, block, compressed_bytes }.to_bytes());
            self.content.sent_bytes.fetch_add(bytes.len() as u64, Relaxed);
            self.meter.sent.inc_by(bytes.len() as u64);
            let stream = sent.add(connection.open_uni().await.ok()?);
            stream.set_priority(priority);
            let step = if self.limits.upload.is_set() { PACED_BYTES } else { usize::MAX };
            while !(bytes.is_empty() && header.is_empty()) {
                let part = bytes.split_to(step.min(bytes.len()));
                self.limits.upload.pass(part.len()).await;
                // The leecher stops a stream only when it has closed the link, which `read` reports.
                let _ = stream.write_chunks(&mut [std::mem::take(&mut header), part]).await;
            }
            stream.finish();
        }
    }

    /// Reads, verifies and stores one block.
    pub async fn receive(
        self: Arc<Self>,
        BlockHeader { block, compressed_bytes, .. }: BlockHeader,
        mut stream: RecvStream,
    ) {
        let asked = self.settle_request(block);
        let expected = asked.as_ref().and_then(|picks| self.content.expected(block, picks.as_ref()));
        let Some(expected) = expected.filter(|expected| compressed_bytes as usize <= expected.len) else {
            self.meter.rejected.inc();
            return self.send_event(Event::Corrupt(self.id)).await;
        };
        let mut buffer = self.content.pool.take();
        let len = if compressed_bytes > 0 { compressed_bytes as usize } else { expected.len };
        let step = if self.limits.download.is_set() { PACED_BYTES } else { usize::MAX };
        for part in buffer.as_mut()[..len].chunks_mut(step) {
            // An upload that is cut off looks like a short stream, and is no sign of bad bytes.
            if stream.read_exact(part).await.is_err() {
                return self.send_event(Event::Closed(self.id)).await;
            }
            // The next request waits for this block, and so for the limit.
            self.limits.download.pass(part.len()).await;
        }
        self.content.fetched_bytes.fetch_add(len as u64, Relaxed);
        self.meter.received.inc_by(len as u64);
        self.lanes.count_arrival();
        let arrival = Arrival {
            link: self.id,
            expected,
            picks: asked.flatten(),
            bytes: buffer.freeze(len),
            is_compressed: compressed_bytes > 0,
        };
        let io = self.clone();
        let store = self.disk.spawn_blocking(move || {
            let input = io.content.receive(arrival);
            if let Input::Event(Event::Corrupt(_)) = input {
                io.meter.rejected.inc();
            }
            let _ = io.inputs.blocking_send(input);
            write_back_if_due(&io.disk, &io.content);
        });
        // Reading the stream's end spares the source a message that stops it.
        if let (Err(error), _) = tokio::join!(store, stream.read_u8()) {
            let _ = self.inputs.send(Input::DiskFailed(error.into())).await;
        }
    }
}

/// The streams of a link's last blocks. They are reset when it closes, or QUIC would go on sending what nobody reads,
/// and on a weak uplink the node's own requests would wait behind that.
#[derive(Default)]
struct SentStreams(VecDeque<SendStream>);

impl SentStreams {
    const KEPT: usize = 16;

    fn add(&mut self, stream: SendStream) -> &mut SendStream {
        if self.0.len() == Self::KEPT {
            self.0.pop_front();
        }
        self.0.push_back(stream);
        self.0.back_mut().expect("it has just been added")
    }
}

impl Drop for SentStreams {
    fn drop(&mut self) {
        for stream in &mut self.0 {
            stream.reset();
        }
    }
}
