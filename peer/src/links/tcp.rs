//! Lanes over TLS on TCP, which cost less CPU than QUIC. A link's messages stay on QUIC, and its lanes end with it.
//!
//! The end that listens offers a ticket among the link's messages. The other end connects, sends the ticket, and gets
//! one byte. From then on the source sends each block as it would on a stream of its own: the header, and the bytes.

use std::{
    convert::Infallible,
    io,
    net::IpAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use dashmap::DashMap;
use strew_protocol::{link::BlockHeader, signing};
use strew_transport::{
    endpoint::{Endpoint, SecureStream, has_same_key},
    quic,
    session::canonical,
};
use tokio::{
    io::AsyncReadExt,
    net::TcpListener,
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    task::JoinSet,
    time,
};
use tracing::{debug, warn};

use super::{
    lanes::LANES_MAX,
    link::{LinkIo, Side},
};

/// Less would not repay the handshakes.
const CONTENT_BYTES_MIN: u64 = 16 << 20;
/// Linux gives a TCP connection 4 MiB by default, which is too little for a longer link.
pub const ROUND_TRIP_MAX: Duration = Duration::from_millis(5);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);
/// A link that closes, or a process that dies, ends its lanes too. So TCP has failed only if QUIC outlives it by this long.
const CLOSING_TIME: Duration = Duration::from_secs(1);
/// After a failure, links to that host keep to QUIC for this long.
const RETRY_TIME: Duration = Duration::from_secs(600);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// One process's use of TCP.
pub struct Tcp {
    endpoint: Endpoint,
    is_listening: bool,
    /// One for each descriptor. Without one, a link keeps to the lanes that it has.
    permits: Arc<Semaphore>,
    /// Where the lanes of each link that has made an offer go.
    tickets: DashMap<u64, mpsc::Sender<Lane>>,
    /// At most one for each host that has had a link lately.
    failures: DashMap<IpAddr, Instant>,
}

struct Lane {
    stream: SecureStream,
    _permit: OwnedSemaphorePermit,
}

/// It stands until it is dropped.
pub struct Offer {
    pub ticket: u64,
    lanes: mpsc::Receiver<Lane>,
    tcp: Arc<Tcp>,
}

impl Tcp {
    pub fn dialling(endpoint: Endpoint, lanes_max: usize) -> Arc<Self> {
        Arc::new(Self::new(endpoint, lanes_max))
    }

    /// Adds the task that accepts lanes to `tasks`. If the port is taken, it only dials.
    pub fn listening(endpoint: Endpoint, lanes_max: usize, tasks: &mut JoinSet<()>) -> Arc<Self> {
        match endpoint.listen_on_tcp() {
            Ok(listener) => {
                let tcp = Arc::new(Self { is_listening: true, ..Self::new(endpoint, lanes_max) });
                tasks.spawn(tcp.clone().listen(listener));
                tcp
            }
            Err(error) => {
                warn!(
                    "cannot listen on TCP port {} ({error}), so blocks go over QUIC",
                    endpoint.address().port()
                );
                Self::dialling(endpoint, lanes_max)
            }
        }
    }

    fn new(endpoint: Endpoint, lanes_max: usize) -> Self {
        Self {
            endpoint,
            is_listening: false,
            permits: Semaphore::new(lanes_max).into(),
            tickets: DashMap::new(),
            failures: DashMap::new(),
        }
    }

    async fn listen(self: Arc<Self>, listener: TcpListener) {
        loop {
            let Ok((socket, address)) = listener.accept().await else {
                time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let Ok(permit) = self.permits.clone().try_acquire_owned() else { continue };
            let tcp = self.clone();
            tokio::spawn(time::timeout(HANDSHAKE_TIMEOUT, async move {
                let handshake = tcp.endpoint.accept_tcp(socket).await;
                let mut stream =
                    handshake.inspect_err(|error| debug!("no TLS with {address}: {error}")).ok()?;
                let ticket = stream.read_u64_le().await.ok()?;
                tcp.tickets.get(&ticket)?.try_send(Lane { stream, _permit: permit }).ok()
            }));
        }
    }

    /// For a link that the other end has dialled.
    pub fn offer(self: &Arc<Self>, io: &LinkIo, beside: &quic::Connection) -> Option<Offer> {
        let is_large = io.content.spec.plan.size.is_none_or(|size| size >= CONTENT_BYTES_MIN);
        if !self.is_listening || !is_large || self.has_failed(beside) {
            return None;
        }
        let ticket = u64::from_le_bytes(signing::random());
        let (lanes_tx, lanes_rx) = mpsc::channel(LANES_MAX);
        self.tickets.insert(ticket, lanes_tx);
        Some(Offer { ticket, lanes: lanes_rx, tcp: self.clone() })
    }

    /// Takes up an offer, with more lanes as the link's rate grows. Returns when one breaks, since its blocks are lost.
    pub async fn dial(&self, io: &Arc<LinkIo>, beside: &quic::Connection, lanes_max: usize) {
        let ticket = *io.tcp_ticket.wait().await;
        while beside.min_rtt() > ROUND_TRIP_MAX {
            io.lanes.wait_until_fast(1).await;
        }
        let mut lanes = JoinSet::new();
        let mut may_widen = true;
        loop {
            let count = lanes.len();
            let open = async {
                if count > 0 {
                    io.lanes.wait_until_fast(count + 1).await;
                }
                self.open(beside, ticket, count == 0).await
            };
            tokio::select! {
                Some(Ok(Err(error))) = lanes.join_next() => return self.give_up(beside, &error).await,
                lane = open, if may_widen && count < lanes_max => match lane {
                    Some(lane) => drop(lanes.spawn(lane.carry(io.clone()))),
                    None => may_widen = false,
                },
                else => std::future::pending().await,
            }
        }
    }

    async fn open(&self, beside: &quic::Connection, ticket: u64, is_first: bool) -> Option<Lane> {
        let permit = self.permits.clone().try_acquire_owned().ok().filter(|_| !self.has_failed(beside))?;
        let handshake = async {
            let mut stream = self.endpoint.dial_tcp(beside).await?;
            stream.write_all(&ticket.to_le_bytes()).await?;
            stream.flush().await?;
            stream.read_u8().await?;
            io::Result::Ok(stream)
        };
        let opened = time::timeout(HANDSHAKE_TIMEOUT, handshake).await;
        match opened.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(stream) => return Some(Lane { stream, _permit: permit }),
            // A peer that has no descriptor to spare hangs up.
            Err(error)
                if matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) => {}
            Err(error) if is_first => self.give_up(beside, &error).await,
            Err(_) => {}
        }
        None
    }

    async fn give_up(&self, beside: &quic::Connection, error: &io::Error) {
        if !beside.answers_within(CLOSING_TIME).await {
            return;
        }
        self.failures.retain(|_, at| at.elapsed() < RETRY_TIME);
        let host = host_of(beside);
        if self.failures.insert(host, Instant::now()).is_none() {
            warn!("TCP with {host} has failed ({error}), so blocks go over QUIC");
        }
    }

    fn has_failed(&self, beside: &quic::Connection) -> bool {
        self.failures.get(&host_of(beside)).is_some_and(|at| at.elapsed() < RETRY_TIME)
    }
}

fn host_of(connection: &quic::Connection) -> IpAddr {
    canonical(connection.remote_address()).ip()
}

impl Offer {
    /// The other end's side of [`Tcp::dial`].
    pub async fn accept(mut self, io: &Arc<LinkIo>, beside: &quic::Connection) {
        let mut lanes = JoinSet::new();
        loop {
            tokio::select! {
                Some(Ok(Err(error))) = lanes.join_next() => return self.tcp.give_up(beside, &error).await,
                Some(mut lane) = self.lanes.recv() => {
                    if lanes.len() < LANES_MAX && has_same_key(&lane.stream, beside) {
                        let io = io.clone();
                        lanes.spawn(async move {
                            lane.stream.write_all(&[0]).await?;
                            lane.stream.flush().await?;
                            lane.carry(io).await
                        });
                    }
                }
            }
        }
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.tcp.tickets.remove(&self.ticket);
    }
}

impl Lane {
    async fn carry(mut self, io: Arc<LinkIo>) -> io::Result<Infallible> {
        io.lanes.has_tcp.store(true, Relaxed);
        loop {
            let bytes = match io.side {
                Side::Source => self.send_block(&io).await?,
                Side::Leecher => {
                    let mut header = [0; BlockHeader::BYTES];
                    self.stream.read_exact(&mut header).await?;
                    io.receive(BlockHeader::from_bytes(header), &mut self.stream).await?
                }
            };
            io.meter.over_tcp.inc_by(bytes as u64);
        }
    }

    async fn send_block(&mut self, io: &LinkIo) -> io::Result<usize> {
        let (header, bytes) = tokio::select! {
            biased;
            block = io.lanes.next_for_tcp() => block,
            // A whole window may be in the socket's buffer when it fails, and then no next block comes.
            read = self.stream.read_u8() => return read.and(Err(io::Error::other("a leecher has sent bytes"))),
        };
        self.stream.write_all(&header.to_bytes()).await?;
        for part in bytes.chunks(io.limits.upload.part_bytes()) {
            io.limits.upload.pass(part.len()).await;
            self.stream.write_all(part).await?;
        }
        self.stream.flush().await?;
        Ok(bytes.len())
    }
}
