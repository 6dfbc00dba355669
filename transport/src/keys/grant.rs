//! What a key is for, and how its certificate says so.
//!
//! The role is a DNS name, each of a publisher's dests a URI, the node the organisational unit, and the holder the
//! organisation. A publisher's certificate names no other role, so a daemon that knows no publishers refuses it.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use rcgen::{CertificateParams, DnType, SanType};
use strew_protocol::{Invalid, dest::Dest, invalid, keys::Role, name::Name};
use x509_parser::{certificate::X509Certificate, extensions::GeneralName};

const DEST_SCHEME: &str = "strew-dest:";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');
/// With each byte escaped, the certificate still fits a handshake.
const DESTS_BYTES_MAX: usize = 4096;
const DESTS_MAX: usize = 64;
const HOLDER_CHARS_MAX: usize = 64;

#[derive(Debug, Clone, PartialEq)]
pub struct Grant {
    pub role: Role,
    /// The only node that may join with this key.
    pub name: Option<Name>,
    /// Who has the key, for the history.
    pub holder: Option<String>,
    /// A publisher works at or under these.
    pub dests: Vec<Dest>,
}

impl From<Role> for Grant {
    fn from(role: Role) -> Self {
        Self { role, name: None, holder: None, dests: Vec::new() }
    }
}

impl Grant {
    pub fn check(&self) -> Result<(), Invalid> {
        if self.name.is_some() && self.role != Role::Peer {
            invalid!("only a key with the peer role can be bound to a --name");
        }
        match (self.role == Role::Publisher, self.dests.is_empty()) {
            (true, true) => invalid!("a publisher needs at least one --dest"),
            (false, false) => invalid!("only a key with the publisher role can be bound to a --dest"),
            _ => {}
        }
        let bytes: usize = self.dests.iter().map(|dest| dest.as_str().len()).sum();
        if self.dests.len() > DESTS_MAX || bytes > DESTS_BYTES_MAX {
            invalid!(
                "a key has at most {DESTS_MAX} dests, of {DESTS_BYTES_MAX} bytes in all; name a folder above them"
            );
        }
        if let Some(dest) = self.dests.iter().find(|dest| dest.as_str().ends_with('*')) {
            invalid!(
                "--dest takes no pattern such as {dest}; a key works at its dest and at all that is under it"
            );
        }
        if let Some(holder) = &self.holder
            && (holder.trim().is_empty()
                || holder.chars().count() > HOLDER_CHARS_MAX
                || holder.contains(char::is_control))
        {
            invalid!("a holder is one line of 1 to {HOLDER_CHARS_MAX} characters");
        }
        Ok(())
    }

    pub(super) fn write(&self, params: &mut CertificateParams) -> Result<(), rcgen::Error> {
        // An admin also serves blocks, when its `get` joins as a temporary peer.
        let also = (self.role == Role::Admin).then_some(Role::Peer);
        for role in [self.role].into_iter().chain(also) {
            params.subject_alt_names.push(SanType::DnsName(role.server_name().try_into()?));
        }
        for dest in &self.dests {
            let uri = format!("{DEST_SCHEME}{}", utf8_percent_encode(dest.as_str(), ESCAPED));
            params.subject_alt_names.push(SanType::URI(uri.try_into()?));
        }
        if let Some(name) = &self.name {
            params.distinguished_name.push(DnType::OrganizationalUnitName, name.as_str());
        }
        if let Some(holder) = &self.holder {
            params.distinguished_name.push(DnType::OrganizationName, holder.as_str());
        }
        Ok(())
    }

    pub(super) fn read(certificate: &X509Certificate) -> Option<Self> {
        let names = &certificate.subject_alternative_name().ok()??.value.general_names;
        let role =
            Role::ALL.into_iter().find(|role| names.contains(&GeneralName::DNSName(role.server_name())))?;
        let name = match certificate.subject().iter_organizational_unit().next() {
            Some(name) => Some(name.as_str().ok()?.parse().ok()?),
            None => None,
        };
        let holder = certificate.subject().iter_organization().find_map(|holder| holder.as_str().ok());
        let mut dests = Vec::new();
        for name in names {
            if let GeneralName::URI(uri) = name
                && let Some(escaped) = uri.strip_prefix(DEST_SCHEME)
            {
                dests.push(percent_decode_str(escaped).decode_utf8().ok()?.parse().ok()?);
            }
        }
        Some(Self { role, name, holder: holder.map(strew_protocol::printable), dests })
    }
}
