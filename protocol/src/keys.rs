//! How messages name a key, and what its holder may do.

use std::{fmt, net::SocketAddr, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Invalid, dest::Dest, invalid};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Peer,
    Admin,
    Tracker,
    /// It changes only the dests that its key names.
    Publisher,
}

/// Who is at the other end of a session.
#[derive(Debug, Clone, PartialEq)]
pub struct Actor {
    pub role: Role,
    /// A publisher's.
    pub dests: Vec<Dest>,
    pub author: Author,
}

/// How the history names whoever has made a change. Without a key, it was made inside the tracker's own process.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Author {
    pub key: Option<KeyId>,
    pub holder: Option<String>,
    pub address: Option<SocketAddr>,
}

/// Derived from the public key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct KeyId(pub u128);

impl Role {
    /// An admin's certificate also names the peer role, so the order matters.
    pub const ALL: [Self; 4] = [Self::Publisher, Self::Tracker, Self::Admin, Self::Peer];

    /// The name that marks the role in a certificate. Nothing looks it up.
    pub fn server_name(self) -> &'static str {
        match self {
            Self::Peer => "peer.strew.invalid",
            Self::Admin => "admin.strew.invalid",
            Self::Tracker => "tracker.strew.invalid",
            Self::Publisher => "publisher.strew.invalid",
        }
    }
}

impl Actor {
    /// One of whom nothing else is known.
    pub fn with_role(role: Role) -> Self {
        Self { role, dests: Vec::new(), author: Author::default() }
    }

    /// Whether the key extends to this dest. What it may do there is a matter of its role.
    pub fn reaches(&self, dest: &Dest) -> bool {
        self.role != Role::Publisher || self.dests.iter().any(|own| dest.is_at_or_under(own))
    }

    pub fn check_reach(&self, dest: &Dest) -> Result<(), Invalid> {
        if !self.reaches(dest) {
            let own = Vec::from_iter(self.dests.iter().map(Dest::as_str)).join(", ");
            invalid!("this key may not touch {dest}; it works only at or under {own}");
        }
        Ok(())
    }

    /// A list of what is under a dest is refused if the key reaches none of that.
    pub fn check_listing(&self, under: Option<&Dest>) -> Result<(), Invalid> {
        match under {
            Some(under) if !self.dests.iter().any(|own| own.is_inside(under)) => self.check_reach(under),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Author {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.holder, self.key) {
            (Some(holder), Some(key)) => write!(f, "{holder} (key {key})")?,
            (Some(holder), None) => f.write_str(holder)?,
            (None, Some(key)) => write!(f, "key {key}")?,
            (None, None) => f.write_str("the tracker")?,
        }
        self.address.map_or(Ok(()), |address| write!(f, " from {address}"))
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.server_name().split('.').next().unwrap_or_default())
    }
}

impl FromStr for Role {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let known = Self::ALL.into_iter().find(|role| role.to_string() == text);
        known.ok_or_else(|| Invalid("use peer, publisher, admin or tracker".into()))
    }
}

impl fmt::Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl FromStr for KeyId {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let is_whole = text.len() == 32 && !text.starts_with('+');
        let number = u128::from_str_radix(text, 16).ok().filter(|_| is_whole);
        number.map(Self).ok_or_else(|| Invalid("a key's id has 32 hex digits".into()))
    }
}
