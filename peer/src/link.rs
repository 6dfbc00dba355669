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
    connections::{Channel, Connection},
    content::Content,
    driver::Input,
    lock,
    transfer::{Event, LinkId},
};

/// Messages that may wait for a link whose other end does not read. Then it is closed.
const OUTBOX: usize = 1 << 17;
/// Messages overtake blocks.
const MESSAGE_PRIORITY: i32 = 100;

/// The driver's end of a link. Dropping it closes the link.
pub struct Link {
    outbox: mpsc::Sender<Outgoing>,
    uploads: mpsc::Sender<(Block, Loading)>,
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
    inputs: mpsc::Sender<Input>,
    /// Only these blocks may arrive, which bounds the memory that a source can make us use.
    requested: Mutex<Vec<Block>>,
}

/// Reading starts when the upload is decided, and not when its turn comes.
enum Loading {
    Done(Bytes),
    Reading(JoinHandle<Option<Bytes>>),
}

impl Link {
    /// `connect` yields the stream, and the first message if we are the end that dials.
    pub fn spawn(
        id: LinkId,
        side: Side,
        content: Arc<Content>,
        inputs: mpsc::Sender<Input>,
        connect: impl Future<Output = Option<(Channel, Option<Open>)>> + Send + 'static,
    ) -> Self {
        let intake = Arc::new(Intake { id, content, inputs, requested: Mutex::default() });
        let ((outbox, outgoing), (uploads, queued)) = (mpsc::channel(OUTBOX), mpsc::channel(REQUESTS_MAX));
        let shared = intake.clone();
        let task = tokio::spawn(async move {
            if let Some((channel, open)) = connect.await {
                let error = shared.run(side, channel, open, outgoing, queued).await;
                debug!("link {} has ended: {error}", id.0);
            }
            shared.tell(Event::Closed(id)).await;
        });
        Self { outbox, uploads, intake, task: task.abort_handle() }
    }

    /// Returns false if the link has fallen too far behind.
    pub fn send(&self, message: Outgoing) -> bool {
        if let Outgoing::ToSource(ToSource::Request(block)) = message {
            lock(&self.intake.requested).push(block);
        }
        !matches!(self.outbox.try_send(message), Err(mpsc::error::TrySendError::Full(_)))
    }

    pub fn upload(&self, block: Block) -> bool {
        let content = self.intake.content.clone();
        let loading = match content.in_memory(block) {
            Some(bytes) => Loading::Done(bytes),
            None => Loading::Reading(tokio::task::spawn_blocking(move || content.read(block))),
        };
        !matches!(self.uploads.try_send((block, loading)), Err(mpsc::error::TrySendError::Full(_)))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Routes a connection's blocks to a link for as long as it lives.
struct Route(Arc<Connection>, u64);

impl Drop for Route {
    fn drop(&mut self) {
        self.0.intakes.remove(&self.1);
    }
}

impl Intake {
    async fn tell(&self, event: Event) {
        let _ = self.inputs.send(Input::Event(event)).await;
    }

    async fn run(
        self: &Arc<Self>,
        side: Side,
        Channel { connection, mut writer, mut reader }: Channel,
        open: Option<Open>,
        mut outgoing: mpsc::Receiver<Outgoing>,
        uploads: mpsc::Receiver<(Block, Loading)>,
    ) -> FrameError {
        let route = Route(connection, writer.id().into());
        route.0.intakes.insert(route.1, self.clone());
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
            loop {
                let input = match side {
                    Side::Source => Input::Event(Event::FromLeecher(self.id, reader.next().await?)),
                    Side::Leecher => self.note(reader.next().await?),
                };
                self.inputs.send(input).await.map_err(|_| FrameError::Closed)?;
            }
        };
        tokio::select! {
            biased;
            () = write => FrameError::Closed,
            _ = self.upload(&route, uploads) => FrameError::Closed,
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
    async fn upload(
        &self,
        Route(connection, link): &Route,
        mut uploads: mpsc::Receiver<(Block, Loading)>,
    ) -> Option<()> {
        loop {
            let (block, loading) = uploads.recv().await?;
            let bytes = match loading {
                Loading::Done(bytes) => Some(bytes),
                Loading::Reading(task) => task.await.ok()?,
            };
            let Some(bytes) = bytes else {
                self.tell(Event::Withdrawn(self.id, block)).await;
                continue;
            };
            self.content.sent_bytes.fetch_add(bytes.len() as u64, Relaxed);
            let header = Bytes::copy_from_slice(&BlockHeader { link: *link, block }.to_bytes());
            let mut stream = connection.quic.open_uni().await.ok()?;
            // The leecher stops a stream only when it has closed the link, which `read` reports.
            let _ = stream.write_all_chunks(&mut [header, bytes]).await;
        }
    }

    /// Reads, verifies and stores one block.
    pub async fn receive(self: Arc<Self>, block: Block, mut stream: RecvStream) {
        let expected = self.content.manifest().expected(block);
        let Some(expected) = expected.filter(|_| self.settle_request(block)) else {
            return self.tell(Event::Corrupt(self.id)).await;
        };
        let mut buffer = self.content.pool.take();
        // An upload that is cut off looks like a short stream, and is no sign of bad bytes.
        if stream.read_exact(&mut buffer.as_mut()[..expected.len]).await.is_err() {
            return self.tell(Event::Closed(self.id)).await;
        }
        self.content.fetched_bytes.fetch_add(expected.len as u64, Relaxed);
        let intake = self.clone();
        let store = blocking(move || {
            let input = match expected
                .verify(buffer.freeze(expected.len))
                .map(|block| intake.content.write(&block))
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
