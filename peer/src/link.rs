//! Carries one link's messages and blocks between QUIC and the transfer's driver.

use std::sync::{Arc, Mutex, atomic::Ordering::Relaxed};

use bytes::Bytes;
use quinn::RecvStream;
use strew_protocol::{
    frame::{self, FrameError},
    link::{BlockHeader, Open, REQUESTS_MAX, SourceFrame, ToLeecher, ToSource},
    spec::Block,
};
use tokio::{
    sync::mpsc,
    task::{AbortHandle, JoinHandle},
};
use tracing::debug;

use crate::{
    blocking,
    connections::{Channel, Connections},
    content::{Content, Stored},
    driver::Input,
    lanes::{self, LANES_MAX, Lanes, Route},
    limits::Limits,
    lock,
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
    intake: Arc<Intake>,
    task: AbortHandle,
}

pub enum Outgoing {
    ToSource(ToSource),
    ToLeecher(ToLeecher),
    Pages { first: u32, count: u32 },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Source,
    Leecher,
}

/// What all of a link's tasks share.
pub struct Intake {
    id: LinkId,
    content: Arc<Content>,
    limits: Limits,
    inputs: mpsc::Sender<Input>,
    pub lanes: Lanes,
    /// Only these blocks may arrive, which bounds the memory that a source can make us use.
    requested: Mutex<Vec<Block>>,
}

/// Reading and compressing start when the upload is decided, and not when its turn comes.
enum Loading {
    Done(Stored),
    Working(JoinHandle<Option<Stored>>),
}

impl Link {
    /// `connect` yields the stream, and if we are the end that dials, the first message and our dialler.
    pub fn spawn(
        id: LinkId,
        side: Side,
        token: u64,
        content: Arc<Content>,
        limits: Limits,
        inputs: mpsc::Sender<Input>,
        connect: impl Future<Output = Option<(Channel, Option<(Open, Connections)>)>> + Send + 'static,
    ) -> Self {
        let intake = Arc::new(Intake {
            id,
            content,
            limits,
            inputs,
            lanes: Lanes::default(),
            requested: Mutex::default(),
        });
        let (lanes, offered) = mpsc::channel(LANES_MAX);
        let ((outbox, outgoing), (uploads, queued)) = (mpsc::channel(OUTBOX), mpsc::channel(REQUESTS_MAX));
        let shared = intake.clone();
        let task = tokio::spawn(async move {
            if let Some((channel, dialled)) = connect.await {
                let (first, open) =
                    (channel.connection.quic.clone(), dialled.as_ref().map(|(open, _)| open.clone()));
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
            shared.tell(Event::Closed(id)).await;
        });
        Self { outbox, uploads, lanes, token, intake, task: task.abort_handle() }
    }

    /// Returns false if the link has fallen too far behind.
    pub fn send(&self, message: Outgoing) -> bool {
        if let Outgoing::ToSource(ToSource::Request(block)) = message {
            lock(&self.intake.requested).push(block);
        }
        !matches!(self.outbox.try_send(message), Err(mpsc::error::TrySendError::Full(_)))
    }

    pub fn add_lane(&self, channel: Channel) {
        let _ = self.lanes.try_send(channel);
    }

    pub fn upload(&self, block: Block) -> bool {
        let loading = match self.intake.content.load(block) {
            Ok(stored) => Loading::Done(stored),
            Err(work) => Loading::Working(tokio::task::spawn_blocking(work)),
        };
        !matches!(self.uploads.try_send((block, loading)), Err(mpsc::error::TrySendError::Full(_)))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Intake {
    async fn tell(&self, event: Event) {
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
        let _ = writer.set_priority(MESSAGE_PRIORITY);
        let mut bytes = frame::greeting();
        if let Some(open) = open {
            frame::put(&mut bytes, &open);
            self.tell(Event::Opened(self.id)).await;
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
                        self.tell(Event::RoundTrip(self.id, least)).await;
                    }
                }
                let input = match side {
                    Side::Source => Input::Event(Event::FromLeecher(self.id, reader.next().await?)),
                    Side::Leecher => self.note(reader.next().await?),
                };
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
                let manifest = self.content.manifest();
                for (index, page) in (first..first + count).zip(manifest.pages().iter().skip(first as usize))
                {
                    frame::put(bytes, &SourceFrame::Page { index, page: page.clone() });
                }
            }
        }
    }

    fn note(&self, frame: SourceFrame) -> Input {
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

    fn settle_request(&self, block: Block) -> bool {
        let mut requested = lock(&self.requested);
        requested.iter().position(|&other| other == block).map(|index| requested.remove(index)).is_some()
    }

    /// Returns only when the link is broken.
    async fn upload(&self, mut uploads: mpsc::Receiver<(Block, Loading)>) -> Option<()> {
        // A small send should not wait behind a large one on the same connection.
        let size = self.content.manifest().spec().plan.size;
        let priority = -(size.unwrap_or(u64::MAX).max(1).ilog2() as i32 / 4);
        loop {
            let (block, loading) = uploads.recv().await?;
            let stored = match loading {
                Loading::Done(stored) => Some(stored),
                Loading::Working(task) => task.await.ok()?,
            };
            let Some(Stored { bytes, packed }) = stored else {
                self.tell(Event::Withdrawn(self.id, block)).await;
                continue;
            };
            let (connection, link) = self.lanes.next()?;
            let packed_bytes = packed.as_ref().map_or(0, |packed| packed.len() as u32);
            let (mut bytes, mut header) =
                (packed.unwrap_or(bytes), Bytes::from(BlockHeader { link, block, packed_bytes }.to_bytes()));
            self.content.sent_bytes.fetch_add(bytes.len() as u64, Relaxed);
            let mut stream = connection.open_uni().await.ok()?;
            let _ = stream.set_priority(priority);
            let step = if self.limits.upload.is_set() { PACED_BYTES } else { usize::MAX };
            while !bytes.is_empty() {
                let part = bytes.split_to(step.min(bytes.len()));
                self.limits.upload.pass(part.len()).await;
                // The leecher stops a stream only when it has closed the link, which `read` reports.
                let _ = stream.write_all_chunks(&mut [std::mem::take(&mut header), part]).await;
            }
        }
    }

    /// Reads, verifies and stores one block.
    pub async fn receive(
        self: Arc<Self>,
        BlockHeader { block, packed_bytes, .. }: BlockHeader,
        mut stream: RecvStream,
    ) {
        let expected = self.content.manifest().expected(block);
        let Some(expected) =
            expected.filter(|expected| packed_bytes as usize <= expected.len && self.settle_request(block))
        else {
            return self.tell(Event::Corrupt(self.id)).await;
        };
        let (mut buffer, len) =
            (self.content.pool.take(), if packed_bytes > 0 { packed_bytes as usize } else { expected.len });
        let step = if self.limits.download.is_set() { PACED_BYTES } else { len };
        for part in buffer.as_mut()[..len].chunks_mut(step) {
            // An upload that is cut off looks like a short stream, and is no sign of bad bytes.
            if stream.read_exact(part).await.is_err() {
                return self.tell(Event::Closed(self.id)).await;
            }
            // The next request waits for this block, and so for the limit.
            self.limits.download.pass(part.len()).await;
        }
        self.content.fetched_bytes.fetch_add(len as u64, Relaxed);
        self.lanes.count_arrival();
        let intake = self.clone();
        let store = blocking(move || {
            let (content, arrived) = (&intake.content, buffer.freeze(len));
            let (bytes, packed) = match packed_bytes {
                0 => (Some(arrived), None),
                _ => (content.unpack(&arrived), Some(Bytes::copy_from_slice(&arrived))),
            };
            let input = match bytes
                .and_then(|bytes| expected.verify(bytes))
                .map(|block| content.write(&block, packed))
            {
                Some(Ok(())) => Input::Event(Event::Stored(intake.id, block)),
                Some(Err(error)) => Input::DiskFailed(error),
                None => Input::Event(Event::Corrupt(intake.id)),
            };
            let _ = intake.inputs.blocking_send(input);
        });
        // Reading the stream's end spares the source a message that stops it.
        let _ = tokio::join!(store, stream.read_chunk(1, true));
    }
}
