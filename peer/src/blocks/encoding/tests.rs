use rand::{Rng, RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use strew_protocol::link::BaseMark;

use super::{
    difference::{Difference, Reference},
    outline::{Outline, Window},
    *,
};

const REFERENCE: Reference = Reference { base: BaseMark([1; 4]), shift: -8 };

fn noise(rng: &mut impl Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill_bytes(&mut bytes);
    bytes
}

/// About normally distributed floats, cut down to their highest `width` bytes.
fn weights(rng: &mut impl Rng, count: usize, width: usize) -> Vec<u8> {
    let mut weight = || (0..4).map(|_| rng.random_range(-0.02..0.02)).sum::<f32>();
    (0..count).flat_map(|_| weight().to_le_bytes().into_iter().skip(4 - width)).collect()
}

/// Moves a share of the numbers by up to `step_max`.
fn stepped(rng: &mut impl Rng, bytes: &[u8], width: usize, share: f64, step_max: i32) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for number in bytes.chunks_exact_mut(width) {
        if rng.random_bool(share) {
            let mut value = [0; 4];
            value[..width].copy_from_slice(number);
            let step = rng.random_range(1..=step_max) * if rng.random() { 1 } else { -1 };
            number
                .copy_from_slice(&u32::from_le_bytes(value).wrapping_add_signed(step).to_le_bytes()[..width]);
        }
    }
    bytes
}

/// The size of the difference, which must give the block back.
fn difference_bytes(new: &[u8], old: &[u8]) -> usize {
    let encoded = difference::encode(new, old, REFERENCE, 1.0).unwrap();
    let difference = Difference::parse(&encoded).unwrap();
    let mut bytes = old.to_vec();
    difference.apply(&mut bytes).unwrap();
    assert!(bytes == new && difference.reference() == REFERENCE);
    encoded.len()
}

#[test]
fn any_block_comes_back_from_its_difference_and_from_its_planes() {
    for seed in 0..600 {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let len = rng.random_range(0..[20, 300, 9000][seed as usize % 3]);
        let old = noise(rng, len);
        let start = rng.random_range(0..4).min(len);
        let width = 1 << rng.random_range(0..3);
        let share = [0.0, 0.001, 0.05, 1.0][rng.random_range(0..4)];
        let step_max = [1, 300, i32::MAX][rng.random_range(0..3)];
        let new = [&old[..start], &stepped(rng, &old[start..], width, share, step_max)].concat();
        difference_bytes(&new, &old);
        for encoded in [planes::encode(&new, 2), planes::encode(&new, 4), compress(&new, true)] {
            let mut room = vec![0; len + 1];
            assert!(decompress(&encoded, &mut room[..len]).is_some() && room[..len] == new, "seed {seed}");
            assert!(decompress(&encoded, &mut room).is_none(), "seed {seed}");
        }
    }
}

#[test]
fn a_small_step_takes_little_more_than_its_position_at_any_width_and_alignment() {
    let rng = &mut ChaCha8Rng::seed_from_u64(1);
    for (width, start) in [(1, 0), (2, 0), (2, 1), (4, 0), (4, 3)] {
        let old = noise(rng, start + 100_000 * width);
        let new = [&old[..start], &stepped(rng, &old[start..], width, 0.015, 1)].concat();
        let bits_per_change = 8.0 * difference_bytes(&new, &old) as f64 / 1500.0;
        // The entropy is 8.5 bits, and each plane has a frame of its own.
        assert!(bits_per_change < 11.0, "{bits_per_change} at width {width} from {start}");
        assert!(difference::encode(&new, &old, REFERENCE, 0.01).is_none());
    }
}

#[test]
fn planes_are_chosen_for_weights_alone() {
    let rng = &mut ChaCha8Rng::seed_from_u64(2);
    let halves = weights(rng, 32 << 10, 2);
    assert!(compress(&halves, true).len() < halves.len() * 69 / 100);
    assert_eq!(Encoding::of(&compress(&halves, false)), Some(Encoding::Zstd));
    assert_eq!(planes::best_width(&weights(rng, 32 << 10, 4)), Some(4));
    let text = String::from_iter((0..9000).map(|number| format!("line {number}\n")));
    let records = noise(rng, 64).repeat(1000);
    for other in [text.as_bytes(), &records, &noise(rng, 64 << 10), &halves[..100]] {
        assert_eq!(planes::best_width(other), None);
    }
}

#[test]
fn an_outline_finds_all_but_the_chunks_at_each_edit() {
    for seed in 0..40 {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let base = Window { start: -5, bytes: noise(rng, 300_000) };
        let edits = seed as usize % 3;
        let mut block = Vec::new();
        for piece in 0..=edits {
            block.extend(noise(rng, 100 * piece));
            block.extend(&base.bytes[rng.random_range(0..200_000)..][..rng.random_range(40_000..90_000)]);
        }
        let encoded = outline::encode(&block);
        assert!(Outline::parse(&encoded, block.len() + 1).is_none());
        let mut outline = Outline::parse(&encoded, block.len()).unwrap();
        outline.find_moved(&base);
        assert!(outline.missing_bytes() <= edits * 32_768, "seed {seed}");
        let (matches, missing) = outline.split();
        let mut covered = missing.iter().map(|range| range.len()).sum::<usize>();
        for found in matches {
            covered += found.range.len();
            assert!(base.bytes[(found.base_offset - base.start) as usize..].starts_with(&block[found.range]));
        }
        assert_eq!(covered, block.len());
    }
}
