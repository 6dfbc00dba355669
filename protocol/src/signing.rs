//! The key that a node or an origin makes for itself.

use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};

use crate::spec::NodeId;

pub struct Signer(Ed25519KeyPair);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublicKey(pub [u8; 32]);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature([[u8; 32]; 2]);

impl Signer {
    pub fn from_seed(seed: &[u8; 32]) -> Self {
        Self(Ed25519KeyPair::from_seed_unchecked(seed).expect("any 32 bytes are a seed"))
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.0.public_key().as_ref().try_into().expect("Ed25519 keys have 32 bytes"))
    }

    pub fn sign(&self, message: &[u8]) -> Signature {
        let mut signature = Signature::default();
        signature.0.as_flattened_mut().copy_from_slice(self.0.sign(message).as_ref());
        signature
    }
}

impl Signature {
    /// Stands in where damage must show, and nobody vouches.
    pub fn checksum(hash: [u8; 32]) -> Self {
        Self([hash, [0; 32]])
    }
}

impl PublicKey {
    pub fn node(&self) -> NodeId {
        NodeId(u64::from_le_bytes(*self.0.first_chunk().expect("32 bytes hold 8")))
    }

    pub fn verifies(&self, message: &[u8], signature: &Signature) -> bool {
        UnparsedPublicKey::new(&ED25519, self.0).verify(message, signature.0.as_flattened()).is_ok()
    }
}

/// Bytes from the system's secure generator.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system provides randomness");
    bytes
}
