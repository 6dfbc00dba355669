//! The forms other than its plain bytes in which a block can travel. The first byte tells them apart.
//!
//! A decoder takes any bytes, and uses memory only in proportion to the block. What it gives is not trusted: the
//! block's hash decides.

pub mod difference;
pub mod outline;
pub mod planes;
#[cfg(test)]
mod tests;

use std::cell::RefCell;

use zstd::{
    bulk::{Compressor, Decompressor},
    zstd_safe::CParameter,
};

const ZSTD_LEVEL: i32 = 1;

thread_local! {
    /// Making one asks the CPU for its features, which in a virtual machine takes longer than decoding a difference.
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Encoding {
    /// One zstd frame, whose magic number starts with this byte. Wire version 1 has no other encoding.
    Zstd = 0x28,
    Planes = 1,
    Difference = 2,
    Outline = 3,
}

impl Encoding {
    pub fn of(encoded: &[u8]) -> Option<Self> {
        let all = [Self::Zstd, Self::Planes, Self::Difference, Self::Outline];
        all.into_iter().find(|&encoding| encoded.first() == Some(&(encoding as u8)))
    }
}

/// The better of the encodings that need no base.
pub fn compress(bytes: &[u8], may_use_planes: bool) -> Vec<u8> {
    match may_use_planes.then(|| planes::best_width(bytes)).flatten() {
        Some(width) => planes::encode(bytes, width),
        None => plain_zstd(bytes),
    }
}

/// Undoes [`compress`]. `None` unless the result has exactly the size of `room`.
pub fn decompress(encoded: &[u8], room: &mut [u8]) -> Option<()> {
    match Encoding::of(encoded)? {
        Encoding::Zstd => read_frames(encoded, room),
        Encoding::Planes => planes::decode(encoded, room),
        Encoding::Difference | Encoding::Outline => None,
    }
}

fn plain_zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::bulk::compress(bytes, ZSTD_LEVEL).expect("zstd compresses any bytes")
}

/// Appends a zstd frame for each stream, so that each gets a code of its own. In such streams some bytes are frequent,
/// but sequences repeat only by chance, and a match costs more than it saves. So zstd is set to find few.
fn write_frames<'a>(streams: impl IntoIterator<Item = &'a Vec<u8>>, encoded: &mut Vec<u8>) {
    let write = || {
        let mut compressor = Compressor::new(ZSTD_LEVEL)?;
        compressor.set_parameter(CParameter::MinMatch(7))?;
        compressor.set_parameter(CParameter::HashLog(6))?;
        for stream in streams.into_iter().filter(|stream| !stream.is_empty()) {
            encoded.extend(compressor.compress(stream)?);
        }
        std::io::Result::Ok(())
    };
    write().expect("zstd compresses any bytes");
}

/// The frames' contents, one after another, must fill `room`.
fn read_frames(frames: &[u8], room: &mut [u8]) -> Option<()> {
    let len =
        DECOMPRESSOR.with_borrow_mut(|decompressor| decompressor.decompress_to_buffer(frames, room)).ok()?;
    (len == room.len()).then_some(())
}
