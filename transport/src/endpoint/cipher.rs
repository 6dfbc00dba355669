//! TLS_AES_128_GCM_SHA256, with packets and records sealed and opened by ring.
//!
//! ring uses vector AES on CPUs with AVX2, and aws-lc only on those with AVX-512. The handshake and
//! header protection stay with aws-lc. Enabling rustls's own ring provider instead would make its
//! default builders panic.

use std::sync::LazyLock;

use ring::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use rustls::{
    CipherSuite, ConnectionTrafficSecrets, ContentType, Error, ProtocolVersion, SupportedCipherSuite,
    Tls13CipherSuite,
    crypto::{
        CipherSuiteCommon,
        aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256,
        cipher::{
            self, AeadKey, InboundOpaqueMessage, InboundPlainMessage, Iv, MessageDecrypter, MessageEncrypter,
            OutboundOpaqueMessage, OutboundPlainMessage, PrefixedPayload, Tls13AeadAlgorithm,
            UnsupportedOperationError,
        },
    },
    quic,
};

static SUITE: LazyLock<Tls13CipherSuite> = LazyLock::new(|| Tls13CipherSuite {
    common: CipherSuiteCommon {
        suite: CipherSuite::TLS13_AES_128_GCM_SHA256,
        confidentiality_limit: if cfg!(test) { 100 } else { stock().common.confidentiality_limit },
        ..stock().common
    },
    quic: Some(&Algorithm),
    aead_alg: &Algorithm,
    ..*stock()
});

pub fn suite() -> SupportedCipherSuite {
    SupportedCipherSuite::Tls13(&SUITE)
}

fn stock() -> &'static Tls13CipherSuite {
    TLS13_AES_128_GCM_SHA256.tls13().expect("it is a TLS 1.3 suite")
}

struct Algorithm;

struct TrafficKey {
    key: LessSafeKey,
    iv: Iv,
}

impl quic::Algorithm for Algorithm {
    fn packet_key(&self, key: AeadKey, iv: Iv) -> Box<dyn quic::PacketKey> {
        TrafficKey::new(key, iv)
    }

    fn header_protection_key(&self, key: AeadKey) -> Box<dyn quic::HeaderProtectionKey> {
        stock().quic.expect("the suite supports QUIC").header_protection_key(key)
    }

    fn aead_key_len(&self) -> usize {
        AES_128_GCM.key_len()
    }
}

impl Tls13AeadAlgorithm for Algorithm {
    fn encrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageEncrypter> {
        TrafficKey::new(key, iv)
    }

    fn decrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageDecrypter> {
        TrafficKey::new(key, iv)
    }

    fn key_len(&self) -> usize {
        AES_128_GCM.key_len()
    }

    fn extract_keys(&self, _: AeadKey, _: Iv) -> Result<ConnectionTrafficSecrets, UnsupportedOperationError> {
        Err(UnsupportedOperationError)
    }
}

impl TrafficKey {
    fn new(key: AeadKey, iv: Iv) -> Box<Self> {
        let key =
            UnboundKey::new(&AES_128_GCM, key.as_ref()).expect("rustls derives a key of the stated length");
        Box::new(Self { key: LessSafeKey::new(key), iv })
    }

    /// No number of a packet or a record is used twice under one key.
    fn nonce(&self, number: u64) -> Nonce {
        Nonce::assume_unique_for_key(cipher::Nonce::new(&self.iv, number).0)
    }
}

impl quic::PacketKey for TrafficKey {
    fn encrypt_in_place(&self, number: u64, header: &[u8], payload: &mut [u8]) -> Result<quic::Tag, Error> {
        let sealed = self.key.seal_in_place_separate_tag(self.nonce(number), Aad::from(header), payload);
        sealed.map(|tag| tag.as_ref().into()).or(Err(Error::EncryptError))
    }

    fn decrypt_in_place<'a>(
        &self,
        number: u64,
        header: &[u8],
        payload: &'a mut [u8],
    ) -> Result<&'a [u8], Error> {
        let opened = self.key.open_in_place(self.nonce(number), Aad::from(header), payload);
        opened.map(|plain| &*plain).or(Err(Error::DecryptError))
    }

    fn tag_len(&self) -> usize {
        AES_128_GCM.tag_len()
    }

    /// In packets, from RFC 9001, section 6.6.
    fn confidentiality_limit(&self) -> u64 {
        1 << 23
    }

    fn integrity_limit(&self) -> u64 {
        1 << 52
    }
}

/// A record is as in RFC 8446, section 5.2: the content, its type, and the tag.
impl MessageEncrypter for TrafficKey {
    fn encrypt(&mut self, plain: OutboundPlainMessage, number: u64) -> Result<OutboundOpaqueMessage, Error> {
        let len = self.encrypted_payload_len(plain.payload.len());
        let mut record = PrefixedPayload::with_capacity(len);
        record.extend_from_chunks(&plain.payload);
        record.extend_from_slice(&[plain.typ.into()]);
        let header = Aad::from(cipher::make_tls13_aad(len));
        let sealed = self.key.seal_in_place_separate_tag(self.nonce(number), header, record.as_mut());
        record.extend_from_slice(sealed.or(Err(Error::EncryptError))?.as_ref());
        Ok(OutboundOpaqueMessage::new(ContentType::ApplicationData, ProtocolVersion::TLSv1_2, record))
    }

    fn encrypted_payload_len(&self, content_len: usize) -> usize {
        content_len + size_of::<u8>() + AES_128_GCM.tag_len()
    }
}

impl MessageDecrypter for TrafficKey {
    fn decrypt<'a>(
        &mut self,
        mut record: InboundOpaqueMessage<'a>,
        number: u64,
    ) -> Result<InboundPlainMessage<'a>, Error> {
        let header = Aad::from(cipher::make_tls13_aad(record.payload.len()));
        let opened = self.key.open_in_place(self.nonce(number), header, &mut record.payload);
        let len = opened.or(Err(Error::DecryptError))?.len();
        record.payload.truncate(len);
        record.into_tls13_unpadded_message()
    }
}

#[cfg(test)]
mod tests {
    use rustls::Side;

    use super::*;

    #[test]
    fn the_stock_suite_opens_our_packets_and_we_open_its_own() {
        let keys = |suite: &'static Tls13CipherSuite, side| {
            suite.quic_suite().unwrap().keys(b"id", side, quic::Version::V1)
        };
        let (ours, theirs) = (keys(&SUITE, Side::Client), keys(stock(), Side::Server));
        for (from, to) in
            [(&ours.local.packet, &theirs.remote.packet), (&theirs.local.packet, &ours.remote.packet)]
        {
            let mut packet = vec![7; 1400];
            let tag = from.encrypt_in_place(5, b"header", &mut packet).unwrap();
            packet.extend(tag.as_ref());
            assert!(to.decrypt_in_place(6, b"header", &mut packet.clone()).is_err());
            assert!(to.decrypt_in_place(5, b"forged", &mut packet.clone()).is_err());
            assert_eq!(to.decrypt_in_place(5, b"header", &mut packet).unwrap(), [7; 1400]);
            assert_eq!(
                (from.confidentiality_limit(), from.integrity_limit()),
                (to.confidentiality_limit(), to.integrity_limit())
            );
        }
    }
}
