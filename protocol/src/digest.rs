//! The hashes by which Hubs and registries name their files.

use std::{fmt, str::FromStr};

use aws_lc_rs::digest::{self, Context};
use serde::{Deserialize, Serialize};

use crate::{Invalid, invalid};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Digest {
    algorithm: Algorithm,
    hash: Vec<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Algorithm {
    Sha256,
    Sha512,
    /// SHA-1 of a header and the bytes. The Hub has no other hash of the files that it keeps in git itself.
    GitBlob,
}

#[derive(Clone)]
pub struct Hasher {
    algorithm: Algorithm,
    context: Context,
}

impl Digest {
    pub fn of(algorithm: Algorithm, bytes: &[u8]) -> Self {
        let mut hasher = Hasher::new(algorithm, bytes.len() as u64);
        hasher.update(bytes);
        hasher.finish()
    }

    /// `None` unless `digits` is a whole hash of that algorithm.
    pub fn from_hex(algorithm: Algorithm, digits: &str) -> Option<Self> {
        let hash = hex::decode(digits).ok().filter(|hash| hash.len() == algorithm.function().output_len())?;
        Some(Self { algorithm, hash })
    }

    pub fn algorithm(&self) -> Algorithm {
        self.algorithm
    }
}

impl Algorithm {
    const ALL: [Self; 3] = [Self::Sha256, Self::Sha512, Self::GitBlob];

    fn name(self) -> &'static str {
        match self {
            Self::Sha256 => "sha256",
            Self::Sha512 => "sha512",
            Self::GitBlob => "git",
        }
    }

    fn function(self) -> &'static digest::Algorithm {
        match self {
            Self::Sha256 => &digest::SHA256,
            Self::Sha512 => &digest::SHA512,
            Self::GitBlob => &digest::SHA1_FOR_LEGACY_USE_ONLY,
        }
    }
}

impl Hasher {
    /// `size` is that of all the bytes that will follow.
    pub fn new(algorithm: Algorithm, size: u64) -> Self {
        let mut context = Context::new(algorithm.function());
        if algorithm == Algorithm::GitBlob {
            context.update(format!("blob {size}\0").as_bytes());
        }
        Self { algorithm, context }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.context.update(bytes);
    }

    pub fn finish(self) -> Digest {
        Digest { algorithm: self.algorithm, hash: self.context.finish().as_ref().into() }
    }
}

impl FromStr for Digest {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (name, digits) = text.split_once(':').unwrap_or_default();
        let algorithm = Algorithm::ALL.into_iter().find(|algorithm| algorithm.name() == name);
        match algorithm.and_then(|algorithm| Self::from_hex(algorithm, digits)) {
            Some(digest) => Ok(digest),
            None => invalid!("a digest is sha256: or sha512:, and then the hash in hex"),
        }
    }
}

impl TryFrom<String> for Digest {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        text.parse()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}:{}", self.algorithm.name(), hex::encode(&self.hash)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digests_are_those_of_sha256sum_and_git_hash_object() {
        for text in [
            "sha256:5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03",
            "git:ce013625030ba8dba906f756967f9e9ca394464a",
        ] {
            let digest: Digest = text.parse().unwrap();
            assert_eq!(Digest::of(digest.algorithm(), b"hello\n").to_string(), text);
        }
        for bad in ["", "sha256:", "sha256:ce013625030ba8dba906f756967f9e9ca394464a", "md5:00", "git:../x"] {
            assert!(bad.parse::<Digest>().is_err(), "{bad}");
        }
    }
}
