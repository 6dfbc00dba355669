//! Numbers with their first bytes together, then their second, and so on. The byte with a weight's exponent takes
//! few values, which zstd cannot use while the random bytes of the mantissas lie in between.
//!
//! The format is the tag, the numbers' width, and a zstd frame for each plane.

use super::{Encoding, plain_zstd, read_frames, write_frames};

const SAMPLE_BYTES: usize = 8 << 10;
/// Wider planes must take at most this part of what narrower ones do.
const GAIN_MIN: f64 = 0.97;

/// The width of the numbers that these bytes seem to be, if planes would beat plain zstd.
pub fn best_width(bytes: &[u8]) -> Option<usize> {
    let start = bytes.len().checked_sub(SAMPLE_BYTES)? / 2;
    let sample = &bytes[start..start + SAMPLE_BYTES];
    let mut counts = [[0; 256]; 4];
    for (position, &byte) in sample.iter().enumerate() {
        counts[position % 4][usize::from(byte)] += 1;
    }
    let [plain, halves, quarters] = [1, 2, 4].map(|width| entropy_bits(&counts, width));
    let (width, bits) = if quarters < GAIN_MIN * halves { (4, quarters) } else { (2, halves) };
    // Records also differ by position, but plain zstd finds their repeats.
    (bits < GAIN_MIN * plain && bits / 8.0 < plain_zstd(sample).len() as f64).then_some(width)
}

/// The size of the counted bytes, if each plane has an ideal code.
fn entropy_bits(counts: &[[u32; 256]; 4], width: usize) -> f64 {
    let plane_bytes = (SAMPLE_BYTES / width) as f64;
    let mut bits = 0.0;
    for plane in 0..width {
        for byte in 0..256 {
            let count =
                f64::from(counts.iter().skip(plane).step_by(width).map(|counts| counts[byte]).sum::<u32>());
            bits += count * (plane_bytes / count.max(1.0)).log2();
        }
    }
    bits
}

/// `width` is 2 or 4.
pub fn encode(bytes: &[u8], width: usize) -> Vec<u8> {
    let planes = if width == 2 { split::<2>(bytes) } else { split::<4>(bytes) };
    let mut encoded = vec![Encoding::Planes as u8, width as u8];
    write_frames(&planes, &mut encoded);
    encoded
}

pub(super) fn decode(encoded: &[u8], room: &mut [u8]) -> Option<()> {
    let (&[_, width], frames) = encoded.split_first_chunk()?;
    let mut planes = vec![0; room.len()];
    read_frames(frames, &mut planes)?;
    match width {
        2 => join::<2>(&planes, room),
        4 => join::<4>(&planes, room),
        _ => return None,
    }
    Some(())
}

/// Bytes after the last whole number end the last plane.
fn split<const WIDTH: usize>(bytes: &[u8]) -> Vec<Vec<u8>> {
    let (numbers, rest) = bytes.as_chunks::<WIDTH>();
    let plane = |index: usize| Vec::from_iter(numbers.iter().map(|number| number[index]));
    let mut planes = Vec::from_iter((0..WIDTH).map(plane));
    planes[WIDTH - 1].extend(rest);
    planes
}

fn join<const WIDTH: usize>(planes: &[u8], room: &mut [u8]) {
    let (numbers, rest) = room.as_chunks_mut::<WIDTH>();
    let count = numbers.len();
    rest.copy_from_slice(&planes[count * WIDTH..]);
    let planes: [&[u8]; WIDTH] = std::array::from_fn(|index| &planes[index * count..][..count]);
    for (position, number) in numbers.iter_mut().enumerate() {
        *number = planes.map(|plane| plane[position]);
    }
}
