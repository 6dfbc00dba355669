//! The kernel's UDP socket, with a send queue of a few milliseconds.
//!
//! TCP keeps little in a host's own queue. UDP fills that queue until it drops, and each request and
//! acknowledgement waits behind the blocks. So when the link is the limit, connections take turns to send a batch, and
//! small packets pass them.

use std::{
    io::{self, IoSliceMut},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    sync::Mutex,
    time::{Duration, Instant},
};

use quinn_proto::Transmit;
use quinn_udp::{EcnCodepoint, RecvMeta, UdpSocketState};
use rustix::event::{PollFd, PollFlags, Timespec};
use socket2::{Domain, SockRef, Type};
use strew_protocol::lock;
use tokio::io::{Interest, unix::AsyncFd};

use crate::endpoint::Listen;

/// The largest jumbo frame that switches carry, less the headers of IP and UDP.
pub const PACKET_BYTES_MAX: u16 = 9216 - 28;
/// What one send may hold.
const BATCH_BYTES_MAX: usize = 65_507;
/// Up to this much waits for no turn: messages, handshakes, and the end of a block.
const SMALL_BYTES: usize = 4 << 10;
/// The kernel clamps both buffers to its own limits.
pub const BUFFER_BYTES_MAX: usize = 8 << 20;
/// The queue outlasts a late wake-up, and always holds a whole batch.
const QUEUE_TIME: Duration = Duration::from_millis(4);
const QUEUE_BYTES_MIN: usize = 64 << 10;
/// A guess that suits a slow link.
const FIRST_WAIT: Duration = Duration::from_millis(50);
/// Linux gives up on an address after this long.
const STUCK_TIME: Duration = Duration::from_secs(3);
const RATE_INTERVAL: Duration = Duration::from_millis(10);

pub struct Udp {
    /// Watched for reading only. Watching for room would wake us for each packet that leaves.
    socket: AsyncFd<UdpSocket>,
    address: SocketAddr,
    state: UdpSocketState,
    queue: Mutex<Queue>,
    /// Connections that wait for room get it in the order in which they have asked.
    turn: tokio::sync::Mutex<()>,
}

struct Queue {
    bytes_max: usize,
    since: Instant,
    sent_bytes: usize,
    usual_wait: Duration,
    /// Room for packets that do not leave, and until when.
    stuck: (usize, Instant),
}

impl Udp {
    /// With `is_shared`, other such sockets may take the same port, and a part of its senders each.
    pub fn bind(Listen { host, port }: Listen, is_shared: bool) -> io::Result<Self> {
        let open = |host: IpAddr| {
            let address = SocketAddr::new(host, port);
            let socket = socket2::Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
            if host.is_ipv6() {
                socket.set_only_v6(false)?;
            }
            socket.set_reuse_port(is_shared)?;
            socket.set_recv_buffer_size(BUFFER_BYTES_MAX)?;
            socket.set_send_buffer_size(QUEUE_BYTES_MIN)?;
            socket.bind(&address.into())?;
            io::Result::Ok(UdpSocket::from(socket))
        };
        let socket = match open(host.unwrap_or(Ipv6Addr::UNSPECIFIED.into())) {
            Err(error) if host.is_none() && error.kind() != io::ErrorKind::AddrInUse => {
                open(Ipv4Addr::UNSPECIFIED.into())
            }
            opened => opened,
        }?;
        let now = Instant::now();
        let queue = Queue {
            bytes_max: QUEUE_BYTES_MIN,
            since: now,
            sent_bytes: 0,
            usual_wait: FIRST_WAIT,
            stuck: (0, now),
        };
        Ok(Self {
            address: socket.local_addr()?,
            turn: Default::default(),
            state: UdpSocketState::new((&socket).into())?,
            socket: watch(socket, Interest::READABLE)?,
            queue: queue.into(),
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn may_fragment(&self) -> bool {
        self.state.may_fragment()
    }

    /// How many packets one send may hold. The cost of the network stack goes by the batch.
    pub fn batch_packets(&self, packet_bytes: u16) -> usize {
        self.state.max_gso_segments().min(BATCH_BYTES_MAX / usize::from(packet_bytes))
    }

    /// Returns false if the batch must wait for its turn.
    pub fn try_send(&self, transmit: &Transmit, batch: &[u8]) -> bool {
        let may_go = transmit.size <= SMALL_BYTES || self.turn.try_lock().is_ok() && self.has_room();
        may_go && self.send(transmit, batch).is_ok()
    }

    pub async fn send_in_turn(&self, transmit: &Transmit, batch: &[u8]) {
        let _turn = self.turn.lock().await;
        self.room().await;
        while self.send(transmit, batch).is_err() {
            self.room().await;
        }
    }

    /// For a packet that belongs to no connection. If the queue is full it is lost, and the other end asks again.
    pub fn respond(&self, transmit: &Transmit, packet: &[u8]) {
        let _ = self.send(transmit, packet);
    }

    /// The kernel takes twice the size that it was given, and reports room below that size. The
    /// upper half is left for small packets.
    fn has_room(&self) -> bool {
        let mut watched = [PollFd::new(&self.socket, PollFlags::OUT)];
        rustix::event::poll(&mut watched, Some(&Timespec::default())) != Ok(0)
    }

    /// A wait far longer than usual means that packets for a dead host sit in the queue while the
    /// kernel asks for its address. Those must not hold up the rest, so the queue grows for a while.
    async fn room(&self) {
        if self.has_room() {
            return;
        }
        let (started, usual) = (Instant::now(), lock(&self.queue).usual_wait);
        let writable = async {
            match self.socket.get_ref().try_clone().and_then(|twin| watch(twin, Interest::WRITABLE)) {
                Ok(twin) => drop(twin.writable().await),
                Err(_) => tokio::time::sleep(QUEUE_TIME / 4).await,
            }
        };
        let is_stuck = tokio::time::timeout(3 * usual + 4 * QUEUE_TIME, writable).await.is_err();
        let mut queue = lock(&self.queue);
        queue.usual_wait = (3 * usual + started.elapsed()) / 4;
        if is_stuck {
            queue.stuck =
                (BUFFER_BYTES_MAX.min(queue.stuck.0 + QUEUE_BYTES_MIN), Instant::now() + STUCK_TIME);
            self.resize(&queue);
        }
    }

    fn resize(&self, queue: &Queue) {
        let _ = SockRef::from(&self.socket).set_send_buffer_size(queue.bytes_max + queue.stuck.0);
    }

    /// Fails only if the queue is full. Any other error is a lost packet.
    fn send(&self, transmit: &Transmit, batch: &[u8]) -> io::Result<()> {
        let transmit = quinn_udp::Transmit {
            destination: transmit.destination,
            ecn: transmit.ecn.and_then(|ecn| EcnCodepoint::from_bits(ecn as u8)),
            contents: &batch[..transmit.size],
            segment_size: transmit.segment_size,
            src_ip: transmit.src_ip,
        };
        self.state.send((&self.socket).into(), &transmit)?;
        let mut queue = lock(&self.queue);
        queue.sent_bytes += transmit.contents.len();
        let elapsed = queue.since.elapsed();
        // A full queue's worth ends the interval early, so that a fast link gets its size at once.
        if elapsed >= RATE_INTERVAL || queue.sent_bytes > 8 * queue.bytes_max {
            let wanted = queue.sent_bytes as f64 * QUEUE_TIME.div_duration_f64(elapsed);
            let least = QUEUE_BYTES_MIN.max(queue.bytes_max * 3 / 4);
            let bytes_max = (wanted as usize).clamp(least, BUFFER_BYTES_MAX);
            let (before, now) = ((queue.bytes_max, queue.stuck.0), Instant::now());
            let stuck = if now < queue.stuck.1 { queue.stuck } else { (0, now) };
            *queue = Queue { bytes_max, since: now, sent_bytes: 0, stuck, ..*queue };
            if before != (bytes_max, stuck.0) {
                self.resize(&queue);
            }
        }
        Ok(())
    }

    /// Fails only when the runtime ends.
    pub async fn receive(&self, buffers: &mut [IoSliceMut<'_>], meta: &mut [RecvMeta]) -> io::Result<usize> {
        loop {
            let mut guard = self.socket.readable().await?;
            let received = self.state.recv((&self.socket).into(), buffers, meta);
            // A short batch has emptied the socket, and the next packet raises a new event.
            if received.as_ref().map_or_else(
                |error| error.kind() == io::ErrorKind::WouldBlock,
                |&count| count < buffers.len(),
            ) {
                guard.clear_ready();
            }
            if let Ok(count) = received {
                return Ok(count);
            }
        }
    }
}

#[allow(unsafe_code)]
fn watch(socket: UdpSocket, interest: Interest) -> io::Result<AsyncFd<UdpSocket>> {
    // SAFETY: the socket owns its descriptor, and is never replaced or closed while it is watched.
    Ok(unsafe { AsyncFd::register_with_interest(socket, interest) }?)
}

/// The largest packet that the first hop towards `address` takes. Nothing is sent to find out.
pub fn packet_bytes_towards(address: SocketAddr) -> u16 {
    let ask = |any: IpAddr| {
        UdpSocket::bind((any, 0)).and_then(|socket| socket.connect(address).map(|()| socket)).ok()
    };
    let (mtu, headers) = match address {
        SocketAddr::V4(_) => (ask(Ipv4Addr::UNSPECIFIED.into()).map(rustix::net::sockopt::ip_mtu), 28),
        SocketAddr::V6(_) => (ask(Ipv6Addr::UNSPECIFIED.into()).map(rustix::net::sockopt::ipv6_mtu), 48),
    };
    let mtu = mtu.and_then(Result::ok).unwrap_or(1500);
    mtu.saturating_sub(headers).clamp(1200, PACKET_BYTES_MAX.into()) as u16
}
