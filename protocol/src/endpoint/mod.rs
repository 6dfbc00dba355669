//! QUIC endpoints under mutual TLS, tuned for control messages or for blocks.

mod bursts;
mod cipher;
mod socket;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use aws_lc_rs::hmac;
use quinn::{
    AckFrequencyConfig, ClientConfig, EndpointConfig, MtuDiscoveryConfig, ServerConfig, TransportConfig,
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
};

/// A connection that is silent for this long is dead.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(8);
pub const KEEP_ALIVE: Duration = Duration::from_secs(2);
/// The most links, and the most blocks on their way, on one connection.
const LINKS_MAX: u32 = 256;
const BLOCK_STREAMS_MAX: u32 = 256;
/// One acknowledgement covers this much. It must stay below the least congestion window.
const ACK_BYTES: u32 = 68 << 10;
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

#[derive(Clone)]
pub struct Endpoint {
    quic: quinn::Endpoint,
    to_tracker: ClientConfig,
    to_peer: ClientConfig,
    server: Option<(Service, ServerConfig)>,
}

impl Endpoint {
    /// An endpoint that only dials.
    pub fn client(key: &Key) -> Result<Self, Invalid> {
        Self::new(key, Listen::default(), None, EndpointConfig::default())
    }

    /// An endpoint that also accepts. With the same `secret` after a restart, it can tell the old
    /// connections that they are dead, which spares them the idle timeout.
    pub fn server(key: &Key, listen: Listen, service: Service, secret: &[u8]) -> Result<Self, Invalid> {
        let reset_key = blake3::derive_key("strew 1 stateless reset", secret);
        let id_key = blake3::derive_key("strew 1 connection ids", secret);
        let id_key = u64::from_le_bytes(*id_key.first_chunk().expect("32 bytes hold 8"));
        let mut config = EndpointConfig::new(Arc::new(hmac::Key::new(hmac::HMAC_SHA256, &reset_key)));
        config.cid_generator(move || Box::new(quinn_proto::HashedConnectionIdGenerator::from_key(id_key)));
        // After a restart, all of the old connections knock within a second or two.
        config.min_reset_interval(Duration::from_micros(100));
        Self::new(key, listen, Some(service), config)
    }

    fn new(
        key: &Key,
        listen: Listen,
        service: Option<Service>,
        mut config: EndpointConfig,
    ) -> Result<Self, Invalid> {
        let unusable = |error| Invalid(format!("the key file is damaged: {error}"));
        let server = service.map(|service| server_config(key, service)).transpose().map_err(unusable)?;
        let to_tracker = client_config(key, Service::Tracker).map_err(unusable)?;
        let to_peer = client_config(key, Service::Peer).map_err(unusable)?;
        config.max_udp_payload_size(socket::PACKET_BYTES_MAX).expect("QUIC allows this size");
        let quic = Socket::bind(listen)
            .and_then(|socket| {
                quinn::Endpoint::new_with_abstract_socket(
                    config,
                    server.clone(),
                    socket,
                    Arc::new(quinn::TokioRuntime),
                )
            })
            .map_err(|error| {
                let advice = match error.kind() {
                    io::ErrorKind::AddrNotAvailable => "give --host an address of this machine",
                    _ => "choose another with --port",
                };
                Invalid(format!("cannot listen on UDP port {}: {error}; {advice}", listen.port))
            })?;
        Ok(Self { quic, to_tracker, to_peer, server: service.zip(server) })
    }

    pub fn address(&self) -> SocketAddr {
        self.quic.local_addr().expect("a bound socket has an address")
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
        self.quic.connect_with(config, address, role.server_name())
    }

    pub async fn accept(&self) -> Option<quinn::Incoming> {
        self.quic.accept().await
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
        self.quic.close(0u8.into(), b"");
        let _ = tokio::time::timeout(Duration::from_millis(2), self.quic.wait_idle()).await;
    }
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
