//! How messages name a key, and what its holder may do.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::Invalid;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Peer,
    Admin,
    Tracker,
}

/// Derived from the public key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct KeyId(pub u128);

impl Role {
    /// An admin's certificate also names the peer role, so the order matters.
    pub const ALL: [Self; 3] = [Self::Tracker, Self::Admin, Self::Peer];

    /// The name that marks the role in a certificate. Nothing looks it up.
    pub fn server_name(self) -> &'static str {
        match self {
            Self::Peer => "peer.strew.invalid",
            Self::Admin => "admin.strew.invalid",
            Self::Tracker => "tracker.strew.invalid",
        }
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
        known.ok_or_else(|| Invalid("use peer, admin or tracker".into()))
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
