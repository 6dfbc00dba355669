//! The UDP socket under an endpoint. It joins quinn's batches of ten packets into the largest that
//! the kernel takes, since the cost of the network stack goes by the batch.

use std::{
    io::{self, IoSliceMut},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll, ready},
};

use quinn::{
    AsyncUdpSocket, Runtime, UdpPoller,
    udp::{EcnCodepoint, RecvMeta, Transmit},
};
use socket2::{Domain, Type};

use super::Listen;

const BUFFER_BYTES: usize = 8 << 20;
/// What one send may hold.
const BATCH_BYTES_MAX: usize = 65_507;
/// What quinn hands over at once when it has more to send.
const QUINN_PACKETS: usize = 10;
/// Ten larger packets would not fit one send, and would vanish without an error.
pub const PACKET_BYTES_MAX: u16 = 6500;

#[derive(Debug)]
pub struct Socket(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    inner: Arc<dyn AsyncUdpSocket>,
    held: Mutex<Held>,
}

#[derive(Debug, Default)]
struct Held {
    /// One for each connection that is in the middle of a burst.
    batches: Vec<Batch>,
    spare: Vec<Vec<u8>>,
    is_watched: bool,
}

#[derive(Debug)]
struct Batch {
    route: (SocketAddr, Option<IpAddr>, Option<EcnCodepoint>),
    packet_bytes: usize,
    bytes: Vec<u8>,
    has_grown: bool,
}

impl Socket {
    pub fn bind(Listen { host, port }: Listen) -> io::Result<Arc<Self>> {
        let open = |host: IpAddr| {
            let address = SocketAddr::new(host, port);
            let socket = socket2::Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
            if host.is_ipv6() {
                socket.set_only_v6(false)?;
            }
            // The kernel clamps these to its own limits.
            socket.set_recv_buffer_size(BUFFER_BYTES)?;
            socket.set_send_buffer_size(BUFFER_BYTES)?;
            socket.bind(&address.into())?;
            quinn::TokioRuntime.wrap_udp_socket(socket.into())
        };
        let inner = match open(host.unwrap_or(Ipv6Addr::UNSPECIFIED.into())) {
            Err(error) if host.is_none() && error.kind() != io::ErrorKind::AddrInUse => {
                open(Ipv4Addr::UNSPECIFIED.into())
            }
            opened => opened,
        }?;
        Ok(Arc::new(Self(Arc::new(Shared { inner, held: Mutex::default() }))))
    }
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

impl Shared {
    fn held(&self) -> MutexGuard<'_, Held> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// On an error the batch is held again.
    fn send(&self, mut batch: Batch) -> io::Result<()> {
        let (destination, src_ip, ecn) = batch.route;
        let segment_size = Some(batch.packet_bytes);
        let sent =
            self.inner.try_send(&Transmit { destination, ecn, contents: &batch.bytes, segment_size, src_ip });
        if sent.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            self.held().batches.insert(0, batch);
        } else {
            batch.bytes.clear();
            self.held().spare.push(batch.bytes);
        }
        sent
    }

    fn take(&self, wanted: impl FnMut(&Batch) -> bool) -> Option<Batch> {
        let mut held = self.held();
        let index = held.batches.iter().position(wanted)?;
        Some(held.batches.remove(index))
    }

    /// Sends each batch that has stopped growing. Every other ready task has a turn in between.
    fn poll_flush(&self, poller: &mut Pin<Box<dyn UdpPoller>>, cx: &mut Context) -> Poll<()> {
        while let Some(batch) = self.take(|batch| !batch.has_grown) {
            if self.send(batch).is_err() && ready!(poller.as_mut().poll_writable(cx)).is_err() {
                self.held().batches.clear();
            }
        }
        let mut held = self.held();
        held.batches.iter_mut().for_each(|batch| batch.has_grown = false);
        held.is_watched = !held.batches.is_empty();
        if held.is_watched {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(())
    }

    fn watch(self: &Arc<Self>) {
        let mut held = self.held();
        if !held.batches.is_empty() && !std::mem::replace(&mut held.is_watched, true) {
            let (shared, mut poller) = (self.clone(), self.inner.clone().create_io_poller());
            tokio::spawn(std::future::poll_fn(move |cx| shared.poll_flush(&mut poller, cx)));
        }
    }

    fn add(&self, transmit: &Transmit) -> io::Result<()> {
        let (route, contents) = ((transmit.destination, transmit.src_ip, transmit.ecn), transmit.contents);
        let packet_bytes = transmit.segment_size.unwrap_or(contents.len());
        let fits = |len: usize, packet_bytes: usize| {
            len + contents.len() <= BATCH_BYTES_MAX.min(packet_bytes * self.inner.max_transmit_segments())
        };
        let has_sequel =
            |len: usize| contents.len() == QUINN_PACKETS * packet_bytes && fits(len, packet_bytes);
        // Only the last packet of a batch may be shorter.
        let continues = |batch: &Batch| {
            let is_alike =
                batch.packet_bytes == packet_bytes || contents.len() == packet_bytes.min(batch.packet_bytes);
            let is_open = batch.bytes.len().is_multiple_of(batch.packet_bytes)
                && fits(batch.bytes.len(), batch.packet_bytes);
            batch.route == route && is_alike && is_open
        };
        let mut batch = match self.take(|batch| batch.route.0 == route.0) {
            Some(batch) if continues(&batch) => batch,
            earlier => {
                earlier.map_or(Ok(()), |batch| self.send(batch))?;
                if !has_sequel(contents.len()) {
                    return self.inner.try_send(transmit);
                }
                Batch {
                    route,
                    packet_bytes,
                    bytes: self.held().spare.pop().unwrap_or_default(),
                    has_grown: true,
                }
            }
        };
        batch.bytes.extend_from_slice(contents);
        batch.has_grown = true;
        if has_sequel(batch.bytes.len()) {
            self.held().batches.push(batch);
        } else {
            // The packets are ours now: if the socket is full, they leave later.
            let _ = self.send(batch);
        }
        Ok(())
    }
}

impl AsyncUdpSocket for Socket {
    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        let result = self.0.add(transmit);
        self.0.watch();
        result
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        self.0.inner.clone().create_io_poller()
    }

    fn poll_recv(
        &self,
        cx: &mut Context,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.0.inner.poll_recv(cx, buffers, meta)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.inner.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.0.inner.max_transmit_segments()
    }

    fn max_receive_segments(&self) -> usize {
        self.0.inner.max_receive_segments()
    }

    fn may_fragment(&self) -> bool {
        self.0.inner.may_fragment()
    }
}
