//! Key files, and what a certificate says about its holder.

mod authority;
mod grant;

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use strew_protocol::{
    Invalid, invalid,
    keys::{Actor, Author, KeyId, Role},
    small_file,
};
use time::OffsetDateTime;

pub use self::{
    authority::{Authority, LIFETIME, init},
    grant::Grant,
};

pub const REVOKED_MAX: usize = 50_000;
const WARNING_DAYS: i64 = 30;
const FILE_MEBIBYTES_MAX: u64 = 1;

#[derive(Debug, Clone, PartialEq)]
pub struct Credential {
    pub id: KeyId,
    pub grant: Grant,
    starts: OffsetDateTime,
    expires: OffsetDateTime,
}

/// The contents of one `.pem`: a certificate, its private key, and the CA's certificate.
#[derive(Clone)]
pub struct Key {
    pub credential: Credential,
    /// Tells clusters apart. It is derived from the CA's certificate.
    pub cluster: u64,
    /// Endpoints watch it for a replacement.
    pub path: Option<PathBuf>,
    pub(crate) certificate: CertificateDer<'static>,
    pub(crate) private: Arc<PrivateKeyDer<'static>>,
    pub(crate) roots: Arc<RootCertStore>,
}

impl Credential {
    /// Of the other end, whose chain TLS has verified.
    pub(crate) fn of_remote(connection: &crate::quic::Connection) -> Option<Self> {
        Self::of(&connection.certificate()?)
    }

    fn of(certificate: &[u8]) -> Option<Self> {
        let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
        Some(Self {
            id: KeyId(u128::from_be_bytes(*blake3::hash(parsed.public_key().raw).as_bytes().first_chunk()?)),
            grant: Grant::read(&parsed)?,
            starts: parsed.validity().not_before.to_datetime(),
            expires: parsed.validity().not_after.to_datetime(),
        })
    }

    pub fn actor(&self, address: SocketAddr) -> Actor {
        let Grant { role, holder, dests, .. } = self.grant.clone();
        Actor { role, dests, author: Author { key: Some(self.id), holder, address: Some(address) } }
    }

    /// The day, in UTC.
    pub fn expiry(&self) -> String {
        self.expires.date().to_string()
    }

    /// Zero once it has expired.
    pub fn time_left(&self) -> std::time::Duration {
        (self.expires - OffsetDateTime::now_utc()).try_into().unwrap_or_default()
    }

    pub fn expires_soon(&self) -> bool {
        (self.expires - OffsetDateTime::now_utc()).whole_days() < WARNING_DAYS
    }
}

impl Key {
    /// Refuses a key that is not valid now.
    pub fn load(path: &Path) -> Result<Self, Invalid> {
        let (key, shown, now) = (Self::read(path)?, path.display(), OffsetDateTime::now_utc());
        if now < key.credential.starts {
            let (day, today) = (key.credential.starts.date(), now.date());
            invalid!("{shown} is valid from {day}, and this machine's clock says {today}; set the clock");
        }
        if key.credential.time_left().is_zero() {
            let (day, today) = (key.credential.expiry(), now.date());
            invalid!(
                "{shown} expired on {day}, and this machine's clock says {today}; replace it with `strew key issue`"
            );
        }
        Ok(key)
    }

    pub fn read(path: &Path) -> Result<Self, Invalid> {
        let shown = path.display();
        // The text of a key, given in place of its path, must not reach a log.
        if shown.to_string().contains("-----BEGIN") {
            invalid!("give the path of the key file, and not its text");
        }
        let text = small_file::read(path, FILE_MEBIBYTES_MAX)
            .map_err(|error| Invalid(format!("cannot read the key file {shown}: {error}")))?;
        match Self::parse(&text) {
            Some(key) => Ok(Self { path: Some(path.into()), ..key }),
            None => {
                invalid!(
                    "{shown} is not a strew key; use tracker.pem, peer.pem or admin.pem from `strew init`"
                )
            }
        }
    }

    pub fn parse(text: &[u8]) -> Option<Self> {
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text).collect();
        let [certificate, authority] = <[_; 2]>::try_from(chain.ok()?).ok()?;
        let cluster = u64::from_le_bytes(*blake3::hash(&authority).as_bytes().first_chunk()?);
        let mut roots = RootCertStore::empty();
        roots.add(authority).ok()?;
        let (credential, private) =
            (Credential::of(&certificate)?, PrivateKeyDer::from_pem_slice(text).ok()?);
        Some(Self {
            credential,
            cluster,
            path: None,
            certificate,
            private: private.into(),
            roots: roots.into(),
        })
    }

    pub fn role(&self) -> Role {
        self.credential.grant.role
    }

    /// Fails unless the key has one of these roles. `purpose` ends "cannot …".
    pub fn require(&self, roles: &[Role], purpose: &str) -> Result<(), Invalid> {
        if !roles.contains(&self.role()) {
            invalid!("a key with the {} role cannot {purpose}; use {}.pem", self.role(), roles[0]);
        }
        Ok(())
    }
}
