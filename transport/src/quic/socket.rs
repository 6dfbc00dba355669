//! One UDP socket's connections, and the task that hands them their packets.

use std::{
    collections::{HashMap, VecDeque},
    io::IoSliceMut,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Instant,
};

use bytes::BytesMut;
use quinn_proto::{
    ClientConfig, ConnectError, ConnectionError, ConnectionHandle, DatagramEvent, EcnCodepoint,
    EndpointConfig, EndpointEvent, ServerConfig,
};
use quinn_udp::RecvMeta;
use strew_protocol::lock;
use tokio::{sync::Notify, task::AbortHandle};

use super::{Connecting, Udp, connection, sending};

/// What one receive may hold: a datagram, or several that the kernel has joined.
const SLOT_BYTES: usize = 64 << 10;
/// With more at once, the first would have left the CPU's cache before it is read.
const SLOTS: usize = 4;
/// Other tasks get to run after this many bytes, or this many receives.
const TURN_BYTES: usize = 128 << 10;
const TURN_RECEIVES: usize = 16;

/// It is open for as long as a clone lives. Each connection has one.
#[derive(Clone)]
pub struct Socket {
    shared: Arc<Shared>,
    _receiver: Arc<Receiver>,
}

struct Receiver(AbortHandle);

struct Shared {
    udp: Udp,
    routes: Mutex<Routes>,
    /// A client has arrived, a connection has gone, or the socket was closed.
    changed: Notify,
}

struct Routes {
    endpoint: quinn_proto::Endpoint,
    connections: HashMap<ConnectionHandle, Arc<connection::Shared>>,
    /// The server's configuration limits their number.
    arrivals: VecDeque<quinn_proto::Incoming>,
    is_closed: bool,
}

/// A client's first packet. Dropping it refuses the client.
pub struct Incoming {
    /// `None` only once it has been answered.
    first: Option<quinn_proto::Incoming>,
    socket: Socket,
}

impl Socket {
    pub fn new(udp: Udp, config: EndpointConfig, server: Option<ServerConfig>) -> Self {
        let routes = Routes {
            endpoint: quinn_proto::Endpoint::new(
                config.into(),
                server.map(Arc::new),
                !udp.may_fragment(),
                None,
            ),
            connections: HashMap::new(),
            arrivals: VecDeque::new(),
            is_closed: false,
        };
        let shared = Arc::new(Shared { udp, routes: routes.into(), changed: Notify::new() });
        let receiver = Receiver(tokio::spawn(shared.clone().receive()).abort_handle());
        Self { shared, _receiver: receiver.into() }
    }

    pub fn udp(&self) -> &Udp {
        &self.shared.udp
    }

    pub fn connect(
        &self,
        config: ClientConfig,
        address: SocketAddr,
        server_name: &str,
    ) -> Result<Connecting, ConnectError> {
        let address = match (address, self.udp().address()) {
            (SocketAddr::V4(v4), SocketAddr::V6(_)) => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
            (SocketAddr::V6(_), SocketAddr::V4(_)) => {
                return Err(ConnectError::InvalidRemoteAddress(address));
            }
            _ => address,
        };
        let mut routes = lock(&self.shared.routes);
        if routes.is_closed {
            return Err(ConnectError::EndpointStopping);
        }
        let (handle, quic) = routes.endpoint.connect(Instant::now(), config, address, server_name)?;
        Ok(self.start(&mut routes, handle, quic))
    }

    fn start(
        &self,
        routes: &mut Routes,
        handle: ConnectionHandle,
        quic: quinn_proto::Connection,
    ) -> Connecting {
        let shared = connection::Shared::new(quic);
        if routes.is_closed {
            shared.close(0, b"");
        }
        routes.connections.insert(handle, shared.clone());
        tokio::spawn(sending::run(shared.clone(), self.clone(), handle));
        Connecting::new(shared)
    }

    /// Cancel-safe. `None` means that the socket is closed.
    pub async fn accept(&self) -> Option<Incoming> {
        loop {
            let changed = self.shared.changed.notified();
            {
                let mut routes = lock(&self.shared.routes);
                if routes.is_closed {
                    return None;
                }
                if let Some(first) = routes.arrivals.pop_front() {
                    return Some(Incoming { first: Some(first), socket: self.clone() });
                }
            }
            changed.await;
        }
    }

    /// Closes every connection, and refuses new ones.
    pub fn close(&self) {
        let mut routes = lock(&self.shared.routes);
        routes.is_closed = true;
        for connection in routes.connections.values() {
            connection.close(0, b"");
        }
        self.shared.changed.notify_waiters();
    }

    pub async fn wait_idle(&self) {
        loop {
            let changed = self.shared.changed.notified();
            if lock(&self.shared.routes).connections.is_empty() {
                return;
            }
            changed.await;
        }
    }

    /// Tells the endpoint of a connection's ids, or of its end.
    pub(super) fn handle_event(&self, handle: ConnectionHandle, event: EndpointEvent) {
        let mut routes = lock(&self.shared.routes);
        if event.is_drained() {
            routes.connections.remove(&handle);
            self.shared.changed.notify_waiters();
        }
        if let Some(answer) = routes.endpoint.handle_event(handle, event)
            && let Some(connection) = routes.connections.get(&handle)
        {
            connection.change().quic.handle_event(answer);
        }
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Shared {
    async fn receive(self: Arc<Self>) {
        let mut slots: [BytesMut; SLOTS] = Default::default();
        let mut metas = [RecvMeta::default(); SLOTS];
        loop {
            let mut bytes = 0;
            for _ in 0..TURN_RECEIVES {
                let mut rooms = slots.each_mut().map(|slot| {
                    // This takes the same memory again if its packets have been read.
                    slot.resize(SLOT_BYTES, 0);
                    IoSliceMut::new(slot)
                });
                let Ok(count) = self.udp.receive(&mut rooms, &mut metas).await else { return };
                let now = Instant::now();
                for (slot, meta) in slots.iter_mut().zip(&metas).take(count) {
                    bytes += meta.len;
                    self.route(take_datagrams(slot, meta.len), meta, now);
                }
                if bytes >= TURN_BYTES {
                    break;
                }
            }
            tokio::task::yield_now().await;
        }
    }

    fn route(&self, mut datagrams: BytesMut, meta: &RecvMeta, now: Instant) {
        let Routes { endpoint, connections, arrivals, is_closed } = &mut *lock(&self.routes);
        let ecn = meta.ecn.and_then(|ecn| EcnCodepoint::from_bits(ecn as u8));
        let mut response = Vec::new();
        // A batch is nearly always for one connection, which then is locked and woken once.
        let mut current: Option<(ConnectionHandle, connection::Change)> = None;
        while !datagrams.is_empty() {
            let datagram = datagrams.split_to(meta.stride.clamp(1, datagrams.len()));
            response.clear();
            match endpoint.handle(now, meta.addr, meta.dst_ip, ecn, datagram, &mut response) {
                Some(DatagramEvent::ConnectionEvent(handle, event)) => {
                    if current.as_ref().is_none_or(|(other, _)| *other != handle) {
                        current = connections.get(&handle).map(|connection| (handle, connection.change()));
                    }
                    if let Some((_, state)) = &mut current {
                        state.quic.handle_event(event);
                    }
                }
                Some(DatagramEvent::NewConnection(first)) if *is_closed => {
                    self.udp.respond(&endpoint.refuse(first, &mut response), &response);
                }
                Some(DatagramEvent::NewConnection(first)) => {
                    arrivals.push_back(first);
                    self.changed.notify_waiters();
                }
                Some(DatagramEvent::Response(transmit)) => self.udp.respond(&transmit, &response),
                None => {}
            }
        }
    }
}

/// A stream's bytes stay where they have arrived until they are read. So a little is copied out, or each packet that
/// waits would keep a whole slot.
fn take_datagrams(slot: &mut BytesMut, len: usize) -> BytesMut {
    if len < SLOT_BYTES / 2 {
        return slot[..len].into();
    }
    let datagrams = slot.split_to(len);
    slot.clear();
    datagrams
}

impl Drop for Routes {
    fn drop(&mut self) {
        for first in self.arrivals.drain(..) {
            self.endpoint.ignore(first);
        }
    }
}

impl Incoming {
    const UNANSWERED: &str = "an answer consumes it";

    pub fn remote_address(&self) -> SocketAddr {
        self.first.as_ref().expect(Self::UNANSWERED).remote_address()
    }

    /// The client has shown that its address is not forged.
    pub(crate) fn is_validated(&self) -> bool {
        self.first.as_ref().expect(Self::UNANSWERED).remote_address_validated()
    }

    pub(crate) fn accept(mut self, config: ServerConfig) -> Result<Connecting, ConnectionError> {
        let first = self.first.take().expect(Self::UNANSWERED);
        let mut routes = lock(&self.socket.shared.routes);
        let mut response = Vec::new();
        match routes.endpoint.accept(first, Instant::now(), &mut response, Some(config.into())) {
            Ok((handle, quic)) => Ok(self.socket.start(&mut routes, handle, quic)),
            Err(error) => {
                if let Some(transmit) = error.response {
                    self.socket.udp().respond(&transmit, &response);
                }
                Err(error.cause)
            }
        }
    }

    /// Has the client show that its address is not forged.
    pub(crate) fn retry(mut self) {
        let first = self.first.take().expect(Self::UNANSWERED);
        let mut response = Vec::new();
        let retried = lock(&self.socket.shared.routes).endpoint.retry(first, &mut response);
        match retried {
            Ok(transmit) => self.socket.udp().respond(&transmit, &response),
            Err(error) => self.first = Some(error.into_incoming()),
        }
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        if let Some(first) = self.first.take() {
            let mut response = Vec::new();
            let transmit = lock(&self.socket.shared.routes).endpoint.refuse(first, &mut response);
            self.socket.udp().respond(&transmit, &response);
        }
    }
}
