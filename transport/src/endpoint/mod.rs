//! QUIC endpoints under mutual TLS, tuned for control messages or for blocks.

mod cipher;
mod gate;
mod probe;
mod tcp;
#[cfg(test)]
mod tests;
mod tls;
mod trust;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use aws_lc_rs::hmac;
use quinn_proto::{AckFrequencyConfig, EndpointConfig, MtuDiscoveryConfig, ServerConfig, TransportConfig};
use strew_protocol::{Invalid, keys::Role, name::NAMES_MAX, signing, threads};
use tokio::sync::watch;
use tracing::{debug, warn};

use self::{gate::Gate, trust::Identity};
pub use self::{
    gate::Seat,
    tcp::has_same_key,
    tls::SecureStream,
    trust::{DISTRUSTED, NO_ROLE, Revoked},
};
use crate::{
    keys::{Credential, Key},
    quic::{self, CongestionControl, Socket, Udp},
    session::canonical,
};

/// A connection that is silent for this long is dead.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(8);
pub const KEEP_ALIVE: Duration = Duration::from_secs(2);
/// The most links, on one connection.
const LINKS_MAX: u32 = 256;
/// One acknowledgement covers this much. It must stay below the least congestion window.
const ACK_BYTES: u32 = 68 << 10;
const SOCKETS_MAX: usize = 32;
/// Every packet carries one.
const CONNECTION_ID_BYTES: usize = 4;
/// Connections that others may have open to a tracker: every node, and as many commands.
const SESSIONS_MAX: usize = 2 * NAMES_MAX;
/// And to a peer.
const CONNECTIONS_MAX: usize = 16_384;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Service {
    Tracker,
    Peer,
}

/// Where an endpoint listens. No host means every address, IPv4 and IPv6.
#[derive(Debug, Clone, Copy, Default)]
pub struct Listen {
    pub host: Option<IpAddr>,
    pub port: u16,
}

/// With several threads it has several sockets, since one task reads each.
#[derive(Clone)]
pub struct Endpoint {
    /// They share one port, and the kernel deals the senders out to them.
    listeners: Vec<Socket>,
    /// Answers to a shared port could reach the wrong socket, so these have ports of their own.
    diallers: Vec<Socket>,
    turns: Arc<AtomicUsize>,
    identity: Arc<watch::Sender<Identity>>,
    revoked: watch::Sender<Revoked>,
    gate: Gate,
}

/// A client whose handshake is still to come.
pub struct Arrival(quic::Incoming, Seat);

impl Endpoint {
    /// An endpoint that only dials.
    pub fn client(key: &Key) -> Result<Self, Invalid> {
        Self::new(key, Listen::default(), None, &signing::random::<32>())
    }

    /// An endpoint that also accepts. With the same `secret` after a restart, it can tell the old
    /// connections that they are dead, which spares them the idle timeout.
    pub fn server(key: &Key, listen: Listen, service: Service, secret: &[u8]) -> Result<Self, Invalid> {
        Self::new(key, listen, Some(service), secret)
    }

    fn new(key: &Key, listen: Listen, service: Option<Service>, secret: &[u8]) -> Result<Self, Invalid> {
        let identity = Identity::new(key.clone(), service)?;
        let server = identity.server.as_ref().map(|(_, config)| config);
        let (listeners, diallers) = bind(listen, server, secret).map_err(|error| {
            let advice = match error.kind() {
                io::ErrorKind::AddrNotAvailable => "give --host an address of this machine",
                _ => "choose another with --port",
            };
            Invalid(format!("cannot listen on UDP port {}: {error}; {advice}", listen.port))
        })?;
        let gate = Gate::new(if service == Some(Service::Tracker) { SESSIONS_MAX } else { CONNECTIONS_MAX });
        let identity = Arc::new(watch::Sender::new(identity));
        tokio::spawn(trust::follow_key_file(Arc::downgrade(&identity)));
        Ok(Self { listeners, diallers, turns: Arc::default(), identity, revoked: Default::default(), gate })
    }

    pub fn address(&self) -> SocketAddr {
        self.listeners[0].udp().address()
    }

    /// How many connections can take in data at full speed.
    pub fn socket_count(&self) -> usize {
        self.diallers.len()
    }

    /// The handshake succeeds only with a server whose certificate has the service's role.
    pub fn dial(
        &self,
        address: SocketAddr,
        service: Service,
    ) -> Result<quic::Connecting, quic::ConnectError> {
        let (mut config, role) = match service {
            Service::Tracker => (self.identity.borrow().to_tracker.clone(), Role::Tracker),
            Service::Peer => (self.identity.borrow().to_peer.clone(), Role::Peer),
        };
        let mut transport = transport(service, address);
        transport.keep_alive_interval(Some(KEEP_ALIVE));
        config.transport_config(transport.into());
        let dialler = &self.diallers[self.turns.fetch_add(1, Relaxed) % self.diallers.len()];
        dialler.connect(config, address, role.server_name())
    }

    /// Turns away whoever is over a limit. `None` means that the endpoint is closed.
    pub async fn accept(&self) -> Option<Arrival> {
        loop {
            let incoming = self.knock().await?;
            if self.gate.wants_proof() && !incoming.is_validated() {
                incoming.retry();
            } else if let Some(seat) = self.gate.admit(canonical(incoming.remote_address()).ip()) {
                return Some(Arrival(incoming, seat));
            }
        }
    }

    /// Dropping what it returns refuses the client.
    pub async fn knock(&self) -> Option<quic::Incoming> {
        let mut accepts: Vec<_> = self.listeners.iter().map(|listener| Box::pin(listener.accept())).collect();
        let first = self.turns.fetch_add(1, Relaxed) % accepts.len();
        accepts.rotate_left(first);
        let mut poll =
            |cx: &mut Context| accepts.iter_mut().map(|accept| accept.as_mut().poll(cx)).find(Poll::is_ready);
        std::future::poll_fn(|cx| poll(cx).unwrap_or(Poll::Pending)).await
    }

    /// Logs why it fails.
    pub async fn handshake(
        &self,
        Arrival(incoming, mut seat): Arrival,
    ) -> Option<(quic::Connection, Credential, Seat)> {
        let address = canonical(incoming.remote_address());
        let (service, mut config) = self.identity.borrow().server.clone()?;
        config.transport_config(transport(service, address).into());
        let handshake = async { incoming.accept(config)?.await };
        let vetted = match tokio::time::timeout(IDLE_TIMEOUT, handshake).await.ok()? {
            Ok(connection) => self.vet(&connection).map(|theirs| (connection, theirs)),
            Err(quic::ConnectionError::TransportError(error)) => Err(Invalid(error.to_string())),
            Err(error) => {
                debug!("no handshake with {address}: {error}");
                return None;
            }
        };
        let (connection, theirs) = vetted.inspect_err(|why| warn!("refused {address}: {why}")).ok()?;
        seat.end_handshake();
        Some((connection, theirs, seat))
    }

    /// Tells every connection's other end, without waiting for an answer.
    pub async fn close(&self) {
        let sockets = || self.listeners.iter().chain(&self.diallers);
        sockets().for_each(Socket::close);
        let idle = async {
            for socket in sockets() {
                socket.wait_idle().await;
            }
        };
        let _ = tokio::time::timeout(Duration::from_millis(2), idle).await;
    }
}

/// Returns the listeners and the diallers. A single socket is both.
fn bind(
    listen: Listen,
    server: Option<&ServerConfig>,
    secret: &[u8],
) -> io::Result<(Vec<Socket>, Vec<Socket>)> {
    // A program that uses the library brings its own runtime, which may have fewer threads.
    let workers = tokio::runtime::Handle::current().metrics().num_workers();
    let count = threads::for_network().min(workers).min(SOCKETS_MAX);
    let open = |udp, number: usize, server: Option<&ServerConfig>| {
        // With one key for all, a socket could be made to reset another's connections.
        let key = blake3::derive_key("strew 1 stateless reset", &[secret, &[number as u8]].concat());
        let mut config = EndpointConfig::new(Arc::new(hmac::Key::new(hmac::HMAC_SHA256, &key)));
        config.cid_generator(|| Box::new(quinn_proto::RandomConnectionIdGenerator::new(CONNECTION_ID_BYTES)));
        // After a restart, all of the old connections knock within a second or two.
        config.min_reset_interval(Duration::from_micros(100));
        config.max_udp_payload_size(quic::PACKET_BYTES_MAX).expect("QUIC allows this size");
        Socket::new(udp, config, server.cloned())
    };
    let sole = Udp::bind(listen, false)?;
    if count == 1 {
        let sole = open(sole, 0, server);
        return Ok((vec![sole.clone()], vec![sole]));
    }
    let sockets = if server.is_some() { share_port(sole, listen, count)? } else { vec![sole] };
    let listeners = sockets.into_iter().enumerate().map(|(number, socket)| open(socket, number, server));
    let diallers = (count..2 * count)
        .map(|number| Ok(open(Udp::bind(Listen { port: 0, ..listen }, false)?, number, None)));
    Ok((listeners.collect(), diallers.collect::<io::Result<_>>()?))
}

/// Only a socket that shares nothing shows that a port is free. When any port will do and another process is quicker
/// to take it, or has just forked with that socket, the next is tried.
fn share_port(mut sole: Udp, listen: Listen, count: usize) -> io::Result<Vec<Udp>> {
    let mut retries = if listen.port == 0 { 16 } else { 0 };
    loop {
        let port = sole.address().port();
        drop(sole);
        match (0..count).map(|_| Udp::bind(Listen { port, ..listen }, true)).collect() {
            Err(_) if retries > 0 => (sole, retries) = (Udp::bind(listen, false)?, retries - 1),
            shared => return shared,
        }
    }
}

fn transport(service: Service, remote: SocketAddr) -> TransportConfig {
    let mut config = TransportConfig::default();
    config
        .max_idle_timeout(IDLE_TIMEOUT.try_into().ok())
        .initial_rtt(Duration::from_millis(50))
        .datagram_receive_buffer_size(None)
        .datagram_send_buffer_size(0);
    if service == Service::Tracker {
        config.max_concurrent_bidi_streams(1u8.into()).max_concurrent_uni_streams(0u8.into());
        config.receive_window((1u32 << 20).into()).mtu_discovery_config(None);
        return config;
    }
    // Up to Ethernet's size, one probe settles it. A search on every link would delay a small send.
    let (mut mtu, packet_bytes) =
        (MtuDiscoveryConfig::default(), quic::packet_bytes_towards(canonical(remote)));
    mtu.upper_bound(packet_bytes).minimum_change((packet_bytes - 1200).clamp(1, 272));
    // In a swarm, acknowledgements compete with blocks in both directions of every link.
    let mut acks = AckFrequencyConfig::default();
    acks.ack_eliciting_threshold((ACK_BYTES / u32::from(packet_bytes)).into())
        .reordering_threshold(3u8.into());
    config
        .max_concurrent_bidi_streams(LINKS_MAX.into())
        .max_concurrent_uni_streams(quic::FIRST_RECEIVE_WINDOW.streams.into())
        .stream_receive_window((4u32 << 20).into())
        .receive_window(quic::FIRST_RECEIVE_WINDOW.bytes.into())
        // The transfers' windows bound what is written.
        .send_window(u32::MAX.into())
        // A whole block can be passed on; several halves cannot.
        .send_fairness(false)
        .congestion_controller_factory(Arc::new(CongestionControl))
        .ack_frequency_config(Some(acks))
        .mtu_discovery_config(Some(mtu));
    config
}

impl Service {
    fn alpn(self) -> Vec<u8> {
        match self {
            Self::Tracker => b"strew-tracker".to_vec(),
            Self::Peer => b"strew-peer".to_vec(),
        }
    }
}
