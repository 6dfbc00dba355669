//! Length-prefixed postcard frames, and the greeting that comes before them on every stream.

use bytes::Buf;
use serde::{Serialize, de::DeserializeOwned};

use crate::Invalid;

/// The oldest and the newest wire version that this build speaks.
const VERSIONS: (u16, u16) = (1, 2);
const MAGIC: &[u8; 4] = b"strw";
pub const GREETING_BYTES: usize = 8;

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("our types serialise")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Invalid> {
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Ok(value),
        Ok(_) => Err(Invalid("malformed data: bytes follow its end".into())),
        Err(error) => Err(Invalid(format!("malformed data: {error}"))),
    }
}

/// Appends one frame.
pub fn put(out: &mut Vec<u8>, value: &impl Serialize) {
    let start = out.len();
    out.extend([0; 4]);
    postcard::to_io(value, &mut *out).expect("our types serialise");
    let len = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&len.to_le_bytes());
}

/// What each side sends first. Its format never changes.
pub fn greeting() -> Vec<u8> {
    [&MAGIC[..], &VERSIONS.0.to_le_bytes(), &VERSIONS.1.to_le_bytes()].concat()
}

/// The newest version that both sides speak.
pub fn agree(mut bytes: &[u8]) -> Result<u16, Invalid> {
    let (magic, oldest, newest) = (bytes.get_u32(), bytes.get_u16_le(), bytes.get_u16_le());
    if magic.to_be_bytes() != *MAGIC {
        crate::invalid!("the other side is not strew");
    }
    let older = match (newest < VERSIONS.0, oldest > VERSIONS.1) {
        (true, _) => "the other side",
        (_, true) => "this strew",
        _ => return Ok(newest.min(VERSIONS.1)),
    };
    crate::invalid!(
        "{older} is older: it must be upgraded (wire version {} here, {newest} there)",
        VERSIONS.1
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_sides_agree_on_the_newest_version_that_both_speak() {
        assert_eq!(agree(b"strw\x01\0\x01\0"), Ok(1));
        assert_eq!(agree(&greeting()), Ok(2));
        assert_eq!(agree(b"strw\x02\0\x09\0"), Ok(2));
    }
}
