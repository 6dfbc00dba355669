//! A block as the numbers in which it differs from bytes that the leecher has. A training step moves few weights, and
//! those by little, so both the gaps between changes and the changes themselves are short.
//!
//! The format is the tag, a [`Header`], and zstd frames: one of the gaps, and one for each byte plane of the changes.

use serde::{Deserialize, Serialize};
use strew_protocol::{frame, link::BaseMark};

use super::{Encoding, read_frames, write_frames};

/// Numbers are compared a word at a time.
const WORD_BYTES: usize = 8;
/// A gap is a sum of bytes, of which all but the last have this value.
const GAP_STEP: u8 = u8::MAX;
/// The layout is chosen by this many changed words.
const SAMPLE_CHANGES: usize = 96;

/// Where the leecher finds the bytes that the block differs from.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Reference {
    pub base: BaseMark,
    /// From the block's offset in its file, to the offset in the base.
    pub shift: i64,
}

/// A difference that has been read, but not applied.
pub struct Difference<'a> {
    header: Header,
    frames: &'a [u8],
}

#[derive(Serialize, Deserialize)]
struct Header {
    reference: Reference,
    layout: Layout,
    /// The bytes before the first whole word, and after the last.
    edges: Vec<u8>,
    gap_bytes: u32,
    changes: u32,
}

/// Little-endian numbers of `width` bytes, the first of which starts at `start`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Layout {
    width: u8,
    start: u8,
}

const LAYOUTS: [Layout; 7] = [
    Layout { width: 2, start: 0 },
    Layout { width: 2, start: 1 },
    Layout { width: 1, start: 0 },
    Layout { width: 4, start: 0 },
    Layout { width: 4, start: 1 },
    Layout { width: 4, start: 2 },
    Layout { width: 4, start: 3 },
];

/// `base` has the size of `bytes`. Gives up once more than `changed_share_max` of the numbers have changed.
pub fn encode(bytes: &[u8], base: &[u8], reference: Reference, changed_share_max: f64) -> Option<Vec<u8>> {
    assert_eq!(bytes.len(), base.len(), "a block is compared with as many bytes");
    let layout = best_layout(bytes, base);
    let width = usize::from(layout.width);
    let changes_max = (changed_share_max * (bytes.len() / width) as f64) as usize;
    let mut gaps = Vec::new();
    let mut changes = Vec::new();
    layout.visit_changes(bytes, base, |gap, change| {
        gaps.resize(gaps.len() + gap / usize::from(GAP_STEP), GAP_STEP);
        gaps.push((gap % usize::from(GAP_STEP)) as u8);
        changes.push(change);
        (changes.len() <= changes_max).then_some(())
    })?;
    let words = layout.words(bytes.len());
    let edges = [&bytes[..words.start], &bytes[words.end..]].concat();
    let header =
        Header { reference, layout, edges, gap_bytes: gaps.len() as u32, changes: changes.len() as u32 };
    let plane = |index: usize| Vec::from_iter(changes.iter().map(|change| change.to_le_bytes()[index]));
    let planes = Vec::from_iter((0..width).map(plane));
    let mut encoded = vec![Encoding::Difference as u8];
    encoded.extend(frame::encode(&header));
    write_frames([&gaps].into_iter().chain(&planes), &mut encoded);
    Some(encoded)
}

impl<'a> Difference<'a> {
    pub fn parse(encoded: &'a [u8]) -> Option<Self> {
        let (header, frames) = postcard::take_from_bytes::<Header>(encoded.get(1..)?).ok()?;
        LAYOUTS.contains(&header.layout).then_some(Self { header, frames })
    }

    pub fn reference(&self) -> Reference {
        self.header.reference
    }

    pub fn is_empty(&self) -> bool {
        self.header.changes == 0
    }

    /// Turns the base's bytes into the block's.
    pub fn apply(&self, bytes: &mut [u8]) -> Option<()> {
        let Header { layout, ref edges, .. } = self.header;
        let width = usize::from(layout.width);
        let gap_bytes = self.header.gap_bytes as usize;
        let changes = self.header.changes as usize;
        let words = layout.words(bytes.len());
        if gap_bytes.max(changes) > words.len() / width || edges.len() != bytes.len() - words.len() {
            return None;
        }
        bytes[..words.start].copy_from_slice(&edges[..words.start]);
        bytes[words.end..].copy_from_slice(&edges[words.start..]);
        let mut streams = vec![0; gap_bytes + changes * width];
        read_frames(self.frames, &mut streams)?;
        let (gaps, planes) = streams.split_at(gap_bytes);
        let mut gaps = gaps.iter();
        let mut numbers = bytes[words].chunks_exact_mut(width);
        for index in 0..changes {
            let number = numbers.nth(next_gap(&mut gaps)?)?;
            let change = (0..width)
                .rev()
                .fold(0, |high, plane| high << 8 | u32::from(planes[plane * changes + index]));
            let old = number.iter().rev().fold(0, |high, &byte| high << 8 | u32::from(byte));
            for (byte, new) in number.iter_mut().zip(old.wrapping_add_signed(unfold(change)).to_le_bytes()) {
                *byte = new;
            }
        }
        Some(())
    }
}

impl Layout {
    /// The bytes that are whole words.
    fn words(self, len: usize) -> std::ops::Range<usize> {
        let start = usize::from(self.start).min(len);
        start..len - (len - start) % WORD_BYTES
    }

    /// `visit` gets the count of unchanged numbers before each change, and the change, folded. It stops with `None`.
    fn visit_changes(
        self,
        bytes: &[u8],
        base: &[u8],
        mut visit: impl FnMut(usize, u32) -> Option<()>,
    ) -> Option<()> {
        let bits = 8 * u32::from(self.width);
        let mask = u64::MAX >> (64 - bits);
        let per_word = WORD_BYTES / usize::from(self.width);
        let words = self.words(bytes.len());
        let pairs = bytes[words.clone()].as_chunks().0.iter().zip(base[words].as_chunks().0);
        let mut next = 0;
        for (word, (&new, &old)) in pairs.enumerate() {
            let new = u64::from_le_bytes(new);
            let old = u64::from_le_bytes(old);
            let mut changed = new ^ old;
            while changed != 0 {
                let place = changed.trailing_zeros() >> bits.ilog2();
                let low_bit = place * bits;
                changed &= !(mask << low_bit);
                let change = (new >> low_bit).wrapping_sub(old >> low_bit) as i32;
                let position = word * per_word + place as usize;
                visit(position - next, fold(change << (32 - bits) >> (32 - bits)))?;
                next = position + 1;
            }
        }
        Some(())
    }
}

/// Goes by the first changes. A number takes about as many bits as it has digits, and a change a few more.
fn best_layout(bytes: &[u8], base: &[u8]) -> Layout {
    let pairs = bytes.as_chunks::<WORD_BYTES>().0.iter().zip(base.as_chunks::<WORD_BYTES>().0);
    let mut changed_words = pairs.enumerate().filter(|(_, (new, old))| new != old).map(|(word, _)| word);
    let first = changed_words.next().unwrap_or(0);
    let last = changed_words.take(SAMPLE_CHANGES).last().unwrap_or(first);
    // With a word to spare at each end, no layout can hide a change in its edges.
    let sample = first.saturating_sub(1) * WORD_BYTES..bytes.len().min((last + 2) * WORD_BYTES);
    let bits = |layout: &Layout| {
        let mut bits = 0;
        layout.visit_changes(&bytes[sample.clone()], &base[sample.clone()], |gap, change| {
            bits += (gap + 1).ilog2() + change.ilog2() + 2;
            Some(())
        });
        bits
    };
    LAYOUTS.into_iter().min_by_key(bits).expect("there are layouts")
}

fn next_gap(steps: &mut std::slice::Iter<u8>) -> Option<usize> {
    let mut gap = 0;
    loop {
        let step = *steps.next()?;
        gap += usize::from(step);
        if step != GAP_STEP {
            return Some(gap);
        }
    }
}

/// Small changes of either sign become small numbers.
fn fold(change: i32) -> u32 {
    (change << 1 ^ change >> 31) as u32
}

fn unfold(folded: u32) -> i32 {
    (folded >> 1) as i32 ^ -((folded & 1) as i32)
}
