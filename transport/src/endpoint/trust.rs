//! Whom an endpoint trusts, and as whom it speaks. Both may change while it runs.

use std::{
    collections::BTreeSet,
    sync::{Arc, Weak},
    time::Duration,
};

use quinn_proto::{
    ClientConfig, ServerConfig,
    crypto::rustls::{QuicClientConfig, QuicServerConfig},
};
use rustls::{
    crypto::{CryptoProvider, aws_lc_rs as provider},
    server::WebPkiClientVerifier,
};
use strew_protocol::{Invalid, invalid, keys::KeyId};
use tokio::{
    sync::watch,
    time::{self, Instant},
};
use tracing::{info, warn};

use super::{Endpoint, Service, cipher, gate::HANDSHAKES_MAX};
use crate::{
    keys::{Credential, Key, REVOKED_MAX},
    quic::Connection,
};

/// Closes a connection whose other end has a key that no longer counts.
pub const DISTRUSTED: u32 = 1;
/// Version 0.1 gives the same reason, also for a role that it does not know.
pub const NO_ROLE: &str = "the key has no role";
const RELOAD_INTERVAL: Duration = Duration::from_secs(2);
const WARNING_INTERVAL: Duration = Duration::from_secs(86_400);
/// Timers do not follow a clock that is set.
const CLOCK_INTERVAL: Duration = Duration::from_secs(60);
/// It names the version of what the stream carries.
const TCP_ALPN: &[u8] = b"strew-blocks-1";

pub type Revoked = Arc<BTreeSet<KeyId>>;

pub(super) struct Identity {
    pub key: Key,
    pub to_tracker: ClientConfig,
    pub to_peer: ClientConfig,
    pub server: Option<(Service, ServerConfig)>,
    pub to_tcp: Arc<rustls::ClientConfig>,
    pub from_tcp: Arc<rustls::ServerConfig>,
}

impl Identity {
    pub fn new(key: Key, service: Option<Service>) -> Result<Self, Invalid> {
        let build = || -> Result<_, TlsError> {
            Ok(Self {
                to_tracker: client_config(&key, Service::Tracker)?,
                to_peer: client_config(&key, Service::Peer)?,
                server: service.zip(service.map(|service| server_config(&key, service)).transpose()?),
                to_tcp: tls_client(&key, TCP_ALPN)?.into(),
                from_tcp: tls_server(&key, TCP_ALPN)?.into(),
                key,
            })
        };
        build().map_err(|error| Invalid(format!("the key file is damaged: {error}")))
    }

    fn successor(&self, key: Key) -> Result<Self, Invalid> {
        let (old, new) = (&self.key.credential, &key.credential);
        if key.cluster != self.key.cluster || new.grant.role != old.grant.role {
            invalid!("the key file now is for another cluster or role");
        }
        Self::new(key, self.server.as_ref().map(|(service, _)| *service))
    }
}

/// Takes up a replaced key file, and warns of expiry, for as long as the endpoint lives.
pub(super) async fn follow_key_file(identity: Weak<watch::Sender<Identity>>) -> Option<()> {
    let (mut warn_at, mut said) = (Instant::now(), String::new());
    loop {
        let Key { path, credential, .. } = identity.upgrade()?.borrow().key.clone();
        let path = path?;
        let shown = path.display().to_string();
        if credential.expires_soon() && warn_at <= Instant::now() {
            warn!("{shown} expires on {}; replace it with `strew key issue`", credential.expiry());
            warn_at = Instant::now() + WARNING_INTERVAL;
        }
        time::sleep(RELOAD_INTERVAL).await;
        // A pipe can be read only once.
        let loaded = tokio::task::spawn_blocking(move || path.is_file().then(|| Key::load(&path)));
        let (loaded, identity) = (loaded.await.ok()?, identity.upgrade()?);
        let loaded = loaded.filter(|loaded| loaded.as_ref().map(|key| &key.credential) != Ok(&credential));
        let Some(loaded) = loaded else { continue };
        match loaded.and_then(|key| identity.borrow().successor(key)) {
            Ok(new) => {
                info!("now using key {} from {shown}", new.key.credential.id);
                identity.send_replace(new);
                warn_at = Instant::now();
            }
            Err(Invalid(why)) if why != said => {
                warn!("{why}; the key in use stays");
                said = why;
            }
            Err(_) => {}
        }
    }
}

impl Endpoint {
    pub fn credential(&self) -> Credential {
        self.identity.borrow().key.credential.clone()
    }

    /// There is no way back.
    pub fn revoke(&self, keys: impl IntoIterator<Item = KeyId>) {
        self.revoked.send_if_modified(|revoked| {
            let room = REVOKED_MAX - revoked.len();
            let new: Vec<_> = keys.into_iter().filter(|key| !revoked.contains(key)).take(room).collect();
            (!new.is_empty()).then(|| Arc::make_mut(revoked).extend(new)).is_some()
        });
    }

    pub fn revoked(&self) -> watch::Receiver<Revoked> {
        self.revoked.subscribe()
    }

    /// Must follow every handshake. Closes the connection if the other end's key does not count.
    pub fn vet(&self, connection: &Connection) -> Result<Credential, Invalid> {
        let why = match Credential::of_remote(connection) {
            None => NO_ROLE.into(),
            Some(theirs) if self.revoked.borrow().contains(&theirs.id) => {
                format!("key {} has been revoked", theirs.id)
            }
            Some(theirs) if theirs.time_left().is_zero() => {
                format!("key {} expired on {}", theirs.id, theirs.expiry())
            }
            Some(theirs) => return Ok(theirs),
        };
        connection.close(DISTRUSTED, why.as_bytes());
        Err(Invalid(why))
    }

    /// Returns after closing the connection: when their key is revoked or expires, or ours is replaced.
    pub async fn guard(&self, connection: &Connection) {
        let (mut revoked, mut identity) = (self.revoked(), self.identity.subscribe());
        while let Ok(theirs) = self.vet(connection) {
            tokio::select! {
                _ = revoked.changed() => {}
                _ = identity.changed() => return connection.close(0, b"it has a new key"),
                () = time::sleep(theirs.time_left().min(CLOCK_INTERVAL)) => {}
            }
        }
    }
}

type TlsError = Box<dyn std::error::Error>;

fn client_config(key: &Key, service: Service) -> Result<ClientConfig, TlsError> {
    Ok(ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls_client(key, &service.alpn())?)?)))
}

fn server_config(key: &Key, service: Service) -> Result<ServerConfig, TlsError> {
    let mut config =
        ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls_server(key, &service.alpn())?)?));
    config.max_incoming(HANDSHAKES_MAX).incoming_buffer_size(64 << 10);
    Ok(config)
}

fn tls_client(key: &Key, alpn: &[u8]) -> Result<rustls::ClientConfig, TlsError> {
    let mut tls = rustls::ClientConfig::builder_with_provider(crypto())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(key.roots.clone())
        .with_client_auth_cert(vec![key.certificate.clone()], key.private.clone_key())?;
    tls.alpn_protocols = vec![alpn.into()];
    tls.resumption = rustls::client::Resumption::disabled();
    Ok(tls)
}

fn tls_server(key: &Key, alpn: &[u8]) -> Result<rustls::ServerConfig, TlsError> {
    let verifier = WebPkiClientVerifier::builder_with_provider(key.roots.clone(), crypto()).build()?;
    let mut tls = rustls::ServerConfig::builder_with_provider(crypto())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(verifier)
        .with_single_cert(vec![key.certificate.clone()], key.private.clone_key())?;
    tls.alpn_protocols = vec![alpn.into()];
    tls.send_tls13_tickets = 0;
    Ok(tls)
}

fn crypto() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        cipher_suites: vec![cipher::suite()],
        kx_groups: vec![provider::kx_group::X25519],
        ..provider::default_provider()
    })
}
