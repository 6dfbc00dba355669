//! Binds a node's or an origin's own key to one connection.

use strew_protocol::signing::{PublicKey, Signature, Signer};

use crate::quic::Connection;

/// Shows the other end of `connection`, and nobody else, that we hold this key.
pub fn prove(signer: &Signer, connection: &Connection) -> Signature {
    signer.sign(&binding(connection))
}

pub fn is_proven(key: &PublicKey, connection: &Connection, proof: &Signature) -> bool {
    key.verifies(&binding(connection), proof)
}

fn binding(connection: &Connection) -> [u8; 32] {
    connection.export_secret(b"EXPORTER-strew-proof")
}
