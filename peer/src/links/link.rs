//! Carries one link's messages between QUIC and the transfer's driver.

use std::{
    future::pending,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU8, Ordering::Relaxed},
    },
};

use strew_protocol::{
    Seconds, frame, invalid,
    link::{BASES_MAX, LeecherFrame, Open, REQUESTS_MAX, RUNS_MAX, SourceFrame, ToLeecher, ToSource},
    lock,
    spec::Block,
};
use strew_transport::{frames::FrameError, quic};
use tokio::{
    runtime,
    sync::{SetOnce, mpsc},
    task::AbortHandle,
};
use tracing::debug;

use super::{
    blocks::Loading,
    connections::{Channel, Connections},
    lanes::{self, LANES_MAX, Lanes, Route},
    limits::Limits,
    meters::Meter,
    round_trip,
};
use crate::{
    content::{Content, Form, Input, Request},
    transfer::{Event, LinkId},
};

/// Messages that may wait for a link whose other end does not read. Then it is closed.
const OUTBOX: usize = 1 << 17;
/// Messages overtake blocks.
const MESSAGE_PRIORITY: i32 = 1;
/// QUIC's windows follow the requests in steps of this many.
const WINDOW_STEP: usize = 8;
/// The round trip is looked up after this many messages, and more often at first.
const ROUND_TRIP_MESSAGES: u64 = 32;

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
    Pages {
        first: u32,
        count: u32,
    },
    /// Of this page, if there are any.
    Times(u32),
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
    pub connections: Connections,
}

/// What all of a link's tasks share.
pub struct LinkIo {
    pub id: LinkId,
    pub side: Side,
    pub content: Arc<Content>,
    pub disk: runtime::Handle,
    /// The other end has wire version 2. Among other things, it then makes use of a pack with blanks.
    pub has_version_2: AtomicBool,
    pub limits: Limits,
    pub meter: Meter,
    pub inputs: mpsc::Sender<Input>,
    pub lanes: Lanes,
    /// The share of the blocks that lose a packet, as the source sees it.
    resent_percent: AtomicU8,
    /// From the other end's offer of lanes over TCP.
    pub tcp_ticket: SetOnce<u64>,
    /// At a leecher, the only blocks that may arrive, which bounds the memory that a source can make
    /// us use. At a source, the requests that are not for a whole block.
    requests: Mutex<Vec<(Block, Request)>>,
}

impl Link {
    /// `connect` yields the stream, and if we are the end that dials, the first message.
    pub fn spawn(
        LinkSetup { id, side, token, content, disk, limits, meter, inputs, connections }: LinkSetup,
        connect: impl Future<Output = Option<(Channel, Option<Open>)>> + Send + 'static,
    ) -> Self {
        let io = Arc::new(LinkIo {
            id,
            side,
            content,
            disk,
            has_version_2: AtomicBool::new(false),
            limits,
            meter,
            inputs,
            lanes: Lanes::new(),
            resent_percent: AtomicU8::new(0),
            tcp_ticket: SetOnce::new(),
            requests: Mutex::default(),
        });
        let (lanes, offered) = mpsc::channel(LANES_MAX);
        let (outbox, outgoing) = mpsc::channel(OUTBOX);
        let (uploads, queued) = mpsc::channel(REQUESTS_MAX);
        let shared = io.clone();
        let task = tokio::spawn(async move {
            if let Some((channel, open)) = connect.await {
                let first = channel.connection.quic.clone();
                let tcp = connections.tcp.as_ref();
                // Only the end that was dialled has read a greeting by now.
                let offer = tcp
                    .filter(|_| channel.reader.version() >= Some(2))
                    .and_then(|tcp| tcp.offer(&shared, &first));
                let opening = shared.opening(open.as_ref(), offer.as_ref().map(|offer| offer.ticket));
                let quic_lanes = async {
                    match open.clone() {
                        Some(open) => lanes::widen(&shared, &connections, &first, open).await,
                        None => lanes::accept(&shared, offered).await,
                    }
                };
                let tcp_lanes = async {
                    match (offer, tcp) {
                        (Some(offer), _) => offer.accept(&shared, &first).await,
                        (None, Some(tcp)) if open.is_some() => {
                            tcp.dial(&shared, &first, connections.lanes_max()).await
                        }
                        _ => pending().await,
                    }
                };
                let error = tokio::select! {
                    biased;
                    error = shared.run(channel, opening, open.is_some(), outgoing, queued) => error,
                    () = quic_lanes => FrameError::Closed,
                    () = tcp_lanes => FrameError::Closed,
                };
                debug!("link {} has ended: {error}", id.0);
            }
            shared.send_event(Event::Closed(id)).await;
        });
        Self { outbox, uploads, lanes, token, io, task: task.abort_handle() }
    }

    /// Returns false if the link has fallen too far behind.
    pub fn send(&self, message: Outgoing) -> bool {
        if let Outgoing::ToLeecher(ToLeecher::Refused { block, .. }) = message {
            self.io.settle_request(block);
        }
        !matches!(self.outbox.try_send(message), Err(mpsc::error::TrySendError::Full(_)))
    }

    /// Without a `follow_up`, the content chooses the form. Returns as [`Self::send`] does.
    pub fn request(&self, block: Block, follow_up: Option<Request>) -> bool {
        let request =
            follow_up.unwrap_or_else(|| self.io.content.request(block, self.io.has_version_2.load(Relaxed)));
        let frame = match request.form.clone() {
            Form::Whole => LeecherFrame::Message(ToSource::Request(block)),
            Form::Files(picks) => LeecherFrame::RequestSome { block, picks },
            Form::Delta { bases, takes_outline } => {
                LeecherFrame::RequestDelta { block, bases, takes_outline }
            }
            Form::Ranges(ranges) => LeecherFrame::RequestRanges { block, ranges },
        };
        self.io.add_request(block, request);
        self.send(Outgoing::ToSource(frame))
    }

    pub fn add_lane(&self, channel: Channel) {
        let _ = self.lanes.try_send(channel);
    }

    pub fn upload(&self, block: Block, now: Seconds) -> bool {
        let form = self.io.settle_request(block).unwrap_or_default().form;
        let loading =
            match self.io.content.prepare_upload(block, form, self.io.has_version_2.load(Relaxed), now) {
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
    pub async fn send_event(&self, event: Event) {
        let _ = self.inputs.send(Input::Event(event)).await;
    }

    /// What this end says first.
    fn opening(&self, open: Option<&Open>, tcp_ticket: Option<u64>) -> Vec<u8> {
        let mut bytes = frame::greeting();
        if let Some(open) = open {
            frame::put(&mut bytes, open);
        }
        match (tcp_ticket, self.side) {
            (Some(ticket), Side::Source) => frame::put(&mut bytes, &SourceFrame::TcpOffer { ticket }),
            (Some(ticket), Side::Leecher) => frame::put(&mut bytes, &LeecherFrame::TcpOffer { ticket }),
            (None, _) => {}
        }
        bytes
    }

    async fn run(
        self: &Arc<Self>,
        channel: Channel,
        mut bytes: Vec<u8>,
        has_dialled: bool,
        mut outgoing: mpsc::Receiver<Outgoing>,
        uploads: mpsc::Receiver<(Block, Loading)>,
    ) -> FrameError {
        let route = Route::new(&channel, self);
        self.lanes.add(&route);
        let Channel { connection, mut writer, mut reader } = channel;
        writer.set_priority(MESSAGE_PRIORITY);
        if has_dialled {
            // The origin decides by it what it sends first.
            self.send_event(Event::RoundTrip(self.id, connection.quic.min_rtt().as_secs_f64())).await;
            self.send_event(Event::Opened(self.id)).await;
        }
        let write = async {
            while writer.write_all(&bytes).await.is_ok() {
                bytes.clear();
                let mut next = outgoing.recv().await;
                if next.is_none() {
                    break;
                }
                self.put_resent(&connection.quic, &mut bytes);
                while let Some(message) = next {
                    self.encode(message, &mut bytes);
                    next = (bytes.len() < 16 << 10).then(|| outgoing.try_recv().ok()).flatten();
                }
            }
        };
        let read = async {
            let mut round_trip = f64::INFINITY;
            for count in 0_u64.. {
                if count.is_power_of_two() || count % ROUND_TRIP_MESSAGES == 0 {
                    let now = round_trip::effective(&connection.quic, self.resent_percent.load(Relaxed));
                    if std::mem::replace(&mut round_trip, now) != now {
                        self.send_event(Event::RoundTrip(self.id, now)).await;
                    }
                }
                let input = match self.side {
                    Side::Source => self.handle_leecher_frame(reader.next().await?)?,
                    Side::Leecher => self.handle_source_frame(reader.next().await?),
                };
                if count == 0 && reader.version() >= Some(2) {
                    self.has_version_2.store(true, Relaxed);
                    self.send_event(Event::HasVersion2(self.id)).await;
                }
                if let Some(input) = input {
                    self.inputs.send(input).await.map_err(|_| FrameError::Closed)?;
                }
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

    fn put_resent(&self, connection: &quic::Connection, bytes: &mut Vec<u8>) {
        if self.side == Side::Source && self.has_version_2.load(Relaxed) {
            let percent = round_trip::resent_percent(connection, self.content.spec.plan.block_size.bytes());
            if self.resent_percent.swap(percent, Relaxed) != percent {
                frame::put(bytes, &SourceFrame::Resent { percent });
            }
        }
    }

    fn encode(&self, message: Outgoing, bytes: &mut Vec<u8>) {
        match message {
            Outgoing::ToSource(message) => frame::put(bytes, &message),
            Outgoing::ToLeecher(message) => frame::put(bytes, &SourceFrame::Message(message)),
            Outgoing::Pages { first, count } => {
                for index in first..first + count {
                    let manifest = self.content.manifest();
                    let Some(page) = manifest.page(index) else { continue };
                    let frame = match manifest.page_times(index).filter(|_| self.has_version_2.load(Relaxed))
                    {
                        Some(times) => SourceFrame::TimedPage { index, page, times },
                        None => SourceFrame::Page { index, page },
                    };
                    drop(manifest);
                    frame::put(bytes, &frame);
                }
            }
            Outgoing::Times(index) => {
                let times = self.content.manifest().page_times(index);
                if let Some(times) = times {
                    frame::put(bytes, &SourceFrame::Times { index, times });
                }
            }
        }
    }

    fn handle_leecher_frame(&self, frame: LeecherFrame) -> Result<Option<Input>, FrameError> {
        let input = |message| Ok(Some(Input::Event(Event::FromLeecher(self.id, message))));
        let (block, form) = match frame {
            LeecherFrame::Message(message) => return input(message),
            LeecherFrame::TcpOffer { ticket } => {
                let _ = self.tcp_ticket.set(ticket);
                return Ok(None);
            }
            LeecherFrame::RequestSome { block, picks } => (block, Form::Files(picks)),
            LeecherFrame::RequestDelta { bases, .. } if bases.len() > BASES_MAX => invalid!("too many bases"),
            LeecherFrame::RequestDelta { block, bases, takes_outline } => {
                (block, Form::Delta { bases, takes_outline })
            }
            LeecherFrame::RequestRanges { ranges, .. } if ranges.len() > RUNS_MAX => {
                invalid!("too many ranges")
            }
            LeecherFrame::RequestRanges { block, ranges } => (block, Form::Ranges(ranges)),
        };
        let mut requests = lock(&self.requests);
        if requests.len() >= REQUESTS_MAX {
            invalid!("too many requests");
        }
        requests.push((block, form.into()));
        input(ToSource::Request(block))
    }

    fn handle_source_frame(&self, frame: SourceFrame) -> Option<Input> {
        let link = self.id;
        match frame {
            SourceFrame::Page { index, page } => {
                Some(Input::Page { link, index, page: page.into(), times: None })
            }
            SourceFrame::TimedPage { index, page, times } => {
                Some(Input::Page { link, index, page: page.into(), times: Some(times.into()) })
            }
            SourceFrame::Times { index, times } => Some(Input::Times { link, index, times: times.into() }),
            SourceFrame::Message(message) => {
                if let ToLeecher::Refused { block, .. } = message {
                    self.settle_request(block);
                }
                Some(Input::Event(Event::FromSource(self.id, message)))
            }
            SourceFrame::Resent { percent } => {
                self.resent_percent.store(percent, Relaxed);
                None
            }
            SourceFrame::TcpOffer { ticket } => {
                let _ = self.tcp_ticket.set(ticket);
                None
            }
        }
    }

    fn add_request(&self, block: Block, request: Request) {
        let mut requests = lock(&self.requests);
        requests.push((block, request));
        if requests.len().is_multiple_of(WINDOW_STEP) {
            self.lanes.make_room_for(requests.len(), self.content.spec.plan.block_size.bytes());
        }
    }

    pub fn settle_request(&self, block: Block) -> Option<Request> {
        let mut requests = lock(&self.requests);
        let index = requests.iter().position(|&(other, _)| other == block)?;
        Some(requests.remove(index).1)
    }
}
