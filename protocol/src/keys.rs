//! The cluster's certificate authority, and one key file for each role.

use std::{
    fmt, fs,
    io::Write,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::Path,
    sync::Arc,
};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose, PKCS_ED25519,
};
use rustls::{
    RootCertStore,
    client::verify_server_name,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::ParsedCertificate,
};
use time::{Duration, OffsetDateTime};

use crate::{Invalid, invalid};

const LIFETIME: Duration = Duration::days(3653);
/// New keys must work on a node whose clock is behind.
const BACKDATING: Duration = Duration::days(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Peer,
    Admin,
    Tracker,
}

impl Role {
    /// The name that marks the role in a certificate. Nothing looks it up.
    pub fn server_name(self) -> &'static str {
        match self {
            Self::Peer => "peer.strew.invalid",
            Self::Admin => "admin.strew.invalid",
            Self::Tracker => "tracker.strew.invalid",
        }
    }

    /// The role of the other end, whose chain TLS has verified.
    pub fn of_remote(connection: &quinn::Connection) -> Option<Self> {
        let chain = connection.peer_identity()?.downcast::<Vec<CertificateDer>>().ok()?;
        Self::of(chain.first()?)
    }

    fn of(certificate: &CertificateDer) -> Option<Self> {
        let parsed = ParsedCertificate::try_from(certificate).ok()?;
        [Self::Tracker, Self::Admin, Self::Peer].into_iter().find(|role| {
            ServerName::try_from(role.server_name())
                .is_ok_and(|name| verify_server_name(&parsed, &name).is_ok())
        })
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.server_name().split('.').next().unwrap_or_default())
    }
}

/// The contents of one `.pem`: a certificate, its private key, and the CA's certificate.
pub struct Key {
    pub role: Role,
    /// Tells clusters apart. It is derived from the CA's certificate.
    pub cluster: u64,
    pub(crate) certificate: CertificateDer<'static>,
    pub(crate) private: PrivateKeyDer<'static>,
    pub(crate) roots: Arc<RootCertStore>,
}

impl Key {
    pub fn load(path: &Path) -> Result<Self, Invalid> {
        let shown = path.display();
        let text =
            fs::read(path).map_err(|error| Invalid(format!("cannot read the key file {shown}: {error}")))?;
        Self::parse(&text).ok_or_else(|| {
            Invalid(format!(
                "{shown} is not a strew key; use tracker.pem, peer.pem or admin.pem from `strew init`"
            ))
        })
    }

    fn parse(text: &[u8]) -> Option<Self> {
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text).collect();
        let [certificate, authority] = <[_; 2]>::try_from(chain.ok()?).ok()?;
        let cluster = u64::from_le_bytes(*blake3::hash(&authority).as_bytes().first_chunk()?);
        let mut roots = RootCertStore::empty();
        roots.add(authority).ok()?;
        let private = PrivateKeyDer::from_pem_slice(text).ok()?;
        Some(Self { role: Role::of(&certificate)?, cluster, certificate, private, roots: roots.into() })
    }

    /// Fails unless the key has one of these roles. `purpose` ends "cannot …".
    pub fn require(&self, roles: &[Role], purpose: &str) -> Result<(), Invalid> {
        if !roles.contains(&self.role) {
            invalid!("a key with the {} role cannot {purpose}; use {}.pem", self.role, roles[0]);
        }
        Ok(())
    }
}

/// Makes a new cluster's keys in `folder`, and returns the day on which they expire.
pub fn init(folder: &Path) -> Result<String, Invalid> {
    let expiry = OffsetDateTime::now_utc() + LIFETIME;
    let files = generate(expiry).map_err(|error| Invalid(format!("cannot make keys: {error}")))?;
    let mut paths = files.iter().map(|(name, _)| folder.join(name));
    if let Some(taken) = paths.find(|path| path.symlink_metadata().is_ok()) {
        invalid!("{} exists, and keys are never overwritten; name another folder", taken.display());
    }
    let write = || -> std::io::Result<()> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        for (name, text) in &files {
            let mut options = fs::File::options();
            let mut file = options.write(true).create_new(true).mode(0o600).open(folder.join(name))?;
            file.write_all(text.as_bytes())?;
            file.sync_all()?;
        }
        fs::File::open(folder)?.sync_all()
    };
    write().map_err(|error| Invalid(format!("cannot write to {}: {error}", folder.display())))?;
    Ok(expiry.date().to_string())
}

fn generate(expiry: OffsetDateTime) -> Result<Vec<(String, String)>, rcgen::Error> {
    let params = |common_name: &str, roles: &[Role]| {
        let names: Vec<_> = roles.iter().map(|role| role.server_name().to_owned()).collect();
        let mut params = CertificateParams::new(names)?;
        params.distinguished_name.push(DnType::CommonName, common_name);
        (params.not_before, params.not_after) = (expiry - LIFETIME - BACKDATING, expiry);
        Ok::<_, rcgen::Error>(params)
    };
    let cluster = u32::from_le_bytes(crate::signing::random());
    let mut own = params(&format!("strew CA {cluster:08x}"), &[])?;
    own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    own.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let authority = CertifiedIssuer::self_signed(own, KeyPair::generate_for(&PKCS_ED25519)?)?;

    let mut files = vec![("ca.key".into(), authority.key().serialize_pem() + &authority.pem())];
    // An admin also serves blocks, when its `get` joins as a temporary peer.
    for roles in [&[Role::Tracker][..], &[Role::Peer], &[Role::Admin, Role::Peer]] {
        let key = KeyPair::generate_for(&PKCS_ED25519)?;
        let mut leaf = params(&format!("strew {}", roles[0]), roles)?;
        leaf.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let text = leaf.signed_by(&key, &authority)?.pem() + &key.serialize_pem();
        files.push((format!("{}.pem", roles[0]), text + &authority.pem()));
    }
    Ok(files)
}
