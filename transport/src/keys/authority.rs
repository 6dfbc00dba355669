//! The cluster's certificate authority, which makes key files.

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::Path,
    time::Duration,
};

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PKCS_ED25519,
};
use strew_protocol::{Invalid, invalid, small_file};
use time::OffsetDateTime;

use super::{Credential, FILE_MEBIBYTES_MAX, Grant, Key, Role};

pub const LIFETIME: Duration = Duration::from_secs(3653 * 86_400);
/// New keys must work on a node whose clock is behind.
const BACKDATING: Duration = Duration::from_secs(2 * 86_400);

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: String,
}

impl Authority {
    pub fn generate() -> Result<Self, Invalid> {
        let cluster = u32::from_le_bytes(strew_protocol::signing::random());
        let mut own = params(&format!("strew CA {cluster:08x}"), LIFETIME);
        own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        own.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate_for(&PKCS_ED25519).map_err(failed)?;
        let certificate = own.self_signed(&key).map_err(failed)?.pem();
        Ok(Self { issuer: Issuer::new(own, key), certificate })
    }

    pub fn load(path: &Path) -> Result<Self, Invalid> {
        let shown = path.display();
        let bytes = small_file::read(path, FILE_MEBIBYTES_MAX)
            .map_err(|error| Invalid(format!("cannot read {shown}: {error}")))?;
        let text = String::from_utf8_lossy(&bytes);
        let parse = || {
            let (key, certificate) = text.split_at(text.find("-----BEGIN CERTIFICATE")?);
            let issuer = Issuer::from_ca_cert_pem(certificate, KeyPair::from_pem(key).ok()?).ok()?;
            Some(Self { issuer, certificate: certificate.into() })
        };
        parse().ok_or_else(|| Invalid(format!("{shown} is not the ca.key from `strew init`")))
    }

    /// The text of a key file.
    pub fn issue(&self, grant: impl Into<Grant>, lifetime: Duration) -> Result<String, Invalid> {
        let grant = grant.into();
        let mut leaf = params(&format!("strew {}", grant.role), lifetime);
        grant.write(&mut leaf).map_err(failed)?;
        leaf.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let key = KeyPair::generate_for(&PKCS_ED25519).map_err(failed)?;
        Ok(leaf.signed_by(&key, &self.issuer).map_err(failed)?.pem()
            + &key.serialize_pem()
            + &self.certificate)
    }

    pub fn issue_to(
        &self,
        path: &Path,
        grant: impl Into<Grant>,
        lifetime: Duration,
    ) -> Result<Credential, Invalid> {
        write_new(path, &self.issue(grant, lifetime)?)?;
        Ok(Key::read(path)?.credential)
    }
}

/// Makes a new cluster's keys in `folder`, and returns the day on which they expire.
pub fn init(folder: &Path) -> Result<String, Invalid> {
    let paths = ["ca.key", "tracker.pem", "peer.pem", "admin.pem"].map(|name| folder.join(name));
    if let Some(taken) = paths.iter().find(|path| path.symlink_metadata().is_ok()) {
        invalid!("{} exists, and keys are never overwritten; name another folder", taken.display());
    }
    let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(folder);
    made.map_err(|error| Invalid(format!("cannot write to {}: {error}", folder.display())))?;
    let (authority, [own, tracker, peer, admin]) = (Authority::generate()?, paths);
    write_new(&own, &(authority.issuer.key().serialize_pem() + &authority.certificate))?;
    authority.issue_to(&tracker, Role::Tracker, LIFETIME)?;
    authority.issue_to(&peer, Role::Peer, LIFETIME)?;
    Ok(authority.issue_to(&admin, Role::Admin, LIFETIME)?.expiry())
}

fn write_new(path: &Path, text: &str) -> Result<(), Invalid> {
    let write = || {
        let mut file = fs::File::options().write(true).create_new(true).mode(0o600).open(path)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::File::open(Path::new(".").join(path.parent().unwrap_or(path)))?.sync_all()
    };
    write().map_err(|error: io::Error| match error.kind() {
        io::ErrorKind::AlreadyExists => {
            Invalid(format!("{} exists, and keys are never overwritten; name another file", path.display()))
        }
        _ => Invalid(format!("cannot write {}: {error}", path.display())),
    })
}

fn params(common_name: &str, lifetime: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    let now = OffsetDateTime::now_utc();
    params.distinguished_name.push(DnType::CommonName, common_name);
    (params.not_before, params.not_after) = (now - BACKDATING, now + lifetime);
    params
}

fn failed(error: rcgen::Error) -> Invalid {
    Invalid(format!("cannot make a key: {error}"))
}
