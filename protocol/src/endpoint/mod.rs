//! QUIC endpoints under mutual TLS, tuned for control messages or for blocks.

mod bursts;
mod cipher;
mod socket;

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
use quinn::{
    AckFrequencyConfig, AsyncUdpSocket, ClientConfig, EndpointConfig, MtuDiscoveryConfig, ServerConfig,
    TransportConfig,
    crypto::rustls::{QuicClientConfig, QuicServerConfig},
};
use rustls::{
    crypto::{CryptoProvider, aws_lc_rs as provider},
    server::WebPkiClientVerifier,
};

use self::socket::Socket;
use crate::{
    Invalid,
    keys::{Key, Role},
    session::canonical,
    signing,
};

/// A connection that is silent for this long is dead.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(8);
pub const KEEP_ALIVE: Duration = Duration::from_secs(2);
/// The most links, and the most blocks on their way, on one connection.
const LINKS_MAX: u32 = 256;
const BLOCK_STREAMS_MAX: u32 = 256;
/// One acknowledgement covers this much. It must stay below the least congestion window.
const ACK_BYTES: u32 = 68 << 10;
const SOCKETS_MAX: usize = 16;
/// Every packet carries one.
const CONNECTION_ID_BYTES: usize = 4;
/// Handshakes that may wait for their turn.
const INCOMING_MAX: usize = 16_384;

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
    listeners: Vec<quinn::Endpoint>,
    /// Answers to a shared port could reach the wrong socket, so these have ports of their own.
    diallers: Vec<quinn::Endpoint>,
    turns: Arc<AtomicUsize>,
    to_tracker: ClientConfig,
    to_peer: ClientConfig,
    server: Option<(Service, ServerConfig)>,
}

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
        let unusable = |error| Invalid(format!("the key file is damaged: {error}"));
        let server = service.map(|service| server_config(key, service)).transpose().map_err(unusable)?;
        let to_tracker = client_config(key, Service::Tracker).map_err(unusable)?;
        let to_peer = client_config(key, Service::Peer).map_err(unusable)?;
        let (listeners, diallers) = bind(listen, server.as_ref(), secret).map_err(|error| {
            let advice = match error.kind() {
                io::ErrorKind::AddrNotAvailable => "give --host an address of this machine",
                _ => "choose another with --port",
            };
            Invalid(format!("cannot listen on UDP port {}: {error}; {advice}", listen.port))
        })?;
        let (turns, server) = (Arc::default(), service.zip(server));
        Ok(Self { listeners, diallers, turns, to_tracker, to_peer, server })
    }

    pub fn address(&self) -> SocketAddr {
        self.listeners[0].local_addr().expect("a bound socket has an address")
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
    ) -> Result<quinn::Connecting, quinn::ConnectError> {
        let (config, role) = match service {
            Service::Tracker => (&self.to_tracker, Role::Tracker),
            Service::Peer => (&self.to_peer, Role::Peer),
        };
        let (mut config, mut transport) = (config.clone(), transport(service, address));
        transport.keep_alive_interval(Some(KEEP_ALIVE));
        config.transport_config(transport.into());
        let dialler = &self.diallers[self.turns.fetch_add(1, Relaxed) % self.diallers.len()];
        dialler.connect_with(config, address, role.server_name())
    }

    pub async fn accept(&self) -> Option<quinn::Incoming> {
        let mut accepts: Vec<_> = self.listeners.iter().map(|listener| Box::pin(listener.accept())).collect();
        let first = self.turns.fetch_add(1, Relaxed) % accepts.len();
        accepts.rotate_left(first);
        let mut poll =
            |cx: &mut Context| accepts.iter_mut().map(|accept| accept.as_mut().poll(cx)).find(Poll::is_ready);
        std::future::poll_fn(|cx| poll(cx).unwrap_or(Poll::Pending)).await
    }

    pub async fn handshake(
        &self,
        incoming: quinn::Incoming,
    ) -> Result<quinn::Connection, quinn::ConnectionError> {
        let Some((service, mut config)) = self.server.clone() else { return incoming.await };
        config.transport_config(transport(service, incoming.remote_address()).into());
        incoming.accept_with(config.into())?.await
    }

    /// Tells every connection's other end, without waiting for an answer.
    pub async fn close(&self) {
        let sockets = || self.listeners.iter().chain(&self.diallers);
        sockets().for_each(|quic| quic.close(0u8.into(), b""));
        let idle = async {
            for quic in sockets() {
                quic.wait_idle().await;
            }
        };
        let _ = tokio::time::timeout(Duration::from_millis(2), idle).await;
    }
}

/// Returns the listeners and the diallers. A single socket is both.
fn bind(
    mut listen: Listen,
    server: Option<&ServerConfig>,
    secret: &[u8],
) -> io::Result<(Vec<quinn::Endpoint>, Vec<quinn::Endpoint>)> {
    let count = tokio::runtime::Handle::current().metrics().num_workers().min(SOCKETS_MAX);
    let open = |socket, number: usize, server: Option<&ServerConfig>| {
        // With one key for all, a socket could be made to reset another's connections.
        let key = blake3::derive_key("strew 1 stateless reset", &[secret, &[number as u8]].concat());
        let mut config = EndpointConfig::new(Arc::new(hmac::Key::new(hmac::HMAC_SHA256, &key)));
        config.cid_generator(|| Box::new(quinn_proto::RandomConnectionIdGenerator::new(CONNECTION_ID_BYTES)));
        // After a restart, all of the old connections knock within a second or two.
        config.min_reset_interval(Duration::from_micros(100));
        config.max_udp_payload_size(socket::PACKET_BYTES_MAX).expect("QUIC allows this size");
        quinn::Endpoint::new_with_abstract_socket(
            config,
            server.cloned(),
            socket,
            Arc::new(quinn::TokioRuntime),
        )
    };
    let sole = Socket::bind(listen, false)?;
    if count == 1 {
        let sole = open(sole, 0, server)?;
        return Ok((vec![sole.clone()], vec![sole]));
    }
    // Only a socket that shares nothing shows that the port is free.
    listen.port = sole.local_addr()?.port();
    drop(sole);
    let listeners = (0..if server.is_some() { count } else { 1 })
        .map(|number| open(Socket::bind(listen, true)?, number, server));
    let diallers = (count..2 * count)
        .map(|number| open(Socket::bind(Listen { port: 0, ..listen }, false)?, number, None));
    Ok((listeners.collect::<io::Result<_>>()?, diallers.collect::<io::Result<_>>()?))
}

type TlsError = Box<dyn std::error::Error>;

fn client_config(key: &Key, service: Service) -> Result<ClientConfig, TlsError> {
    let mut tls = rustls::ClientConfig::builder_with_provider(crypto())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(key.roots.clone())
        .with_client_auth_cert(vec![key.certificate.clone()], key.private.clone_key())?;
    tls.alpn_protocols = vec![service.alpn()];
    tls.resumption = rustls::client::Resumption::disabled();
    Ok(ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls)?)))
}

fn server_config(key: &Key, service: Service) -> Result<ServerConfig, TlsError> {
    let verifier = WebPkiClientVerifier::builder_with_provider(key.roots.clone(), crypto()).build()?;
    let mut tls = rustls::ServerConfig::builder_with_provider(crypto())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(verifier)
        .with_single_cert(vec![key.certificate.clone()], key.private.clone_key())?;
    tls.alpn_protocols = vec![service.alpn()];
    tls.send_tls13_tickets = 0;
    let mut config = ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));
    config.max_incoming(INCOMING_MAX).incoming_buffer_size(64 << 10);
    Ok(config)
}

fn crypto() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        cipher_suites: vec![cipher::suite()],
        kx_groups: vec![provider::kx_group::X25519],
        ..provider::default_provider()
    })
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
        (MtuDiscoveryConfig::default(), socket::packet_bytes_towards(canonical(remote)));
    mtu.upper_bound(packet_bytes).minimum_change((packet_bytes - 1200).clamp(1, 272));
    // In a swarm, acknowledgements compete with blocks in both directions of every link.
    let mut acks = AckFrequencyConfig::default();
    acks.ack_eliciting_threshold((ACK_BYTES / u32::from(packet_bytes)).into())
        .reordering_threshold(3u8.into());
    config
        .max_concurrent_bidi_streams(LINKS_MAX.into())
        .max_concurrent_uni_streams(BLOCK_STREAMS_MAX.into())
        .stream_receive_window((4u32 << 20).into())
        .receive_window((64u32 << 20).into())
        .send_window(64 << 20)
        // A whole block can be passed on; several halves cannot.
        .send_fairness(false)
        .congestion_controller_factory(Arc::new(bursts::Factory))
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
