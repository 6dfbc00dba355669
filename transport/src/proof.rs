//! Binds a node's or an origin's own key to one connection.

use strew_protocol::signing::{PublicKey, Signature, Signer};

/// Shows the other end of `connection`, and nobody else, that we hold this key.
pub fn prove(signer: &Signer, connection: &quinn::Connection) -> Signature {
    signer.sign(&binding(connection))
}

pub fn is_proven(key: &PublicKey, connection: &quinn::Connection, proof: &Signature) -> bool {
    key.verifies(&binding(connection), proof)
}

fn binding(connection: &quinn::Connection) -> [u8; 32] {
    let mut bytes = [0; 32];
    let exported = connection.export_keying_material(&mut bytes, b"EXPORTER-strew-proof", b"");
    exported.expect("the handshake is over, and TLS exports 32 bytes");
    bytes
}
