//! The types whose blocks follow from their extreme values.

use std::array::from_fn;

use half::f16;

/// Stores `scale` at the start of a block, and returns what to multiply its values by.
fn put_scale(block: &mut [u8], scale: f32) -> f32 {
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

/// The first value of the greatest size. It takes the lowest level, the one that has no opposite.
pub fn extreme(values: &[f32]) -> f32 {
    values.iter().fold(values[0], |best, &value| if value.abs() > best.abs() { value } else { best })
}

/// Stores the scale and the nibbles, and returns the levels, which are too large by `offset`.
fn with_offset(values: &[f32; 32], block: &mut [u8], offset: u8) -> [u8; 32] {
    let inverse = put_scale(block, extreme(values) / -f32::from(offset));
    let levels = values.map(|value| ((value * inverse + (f32::from(offset) + 0.5)) as u8).min(2 * offset - 1));
    let start = block.len() - 16;
    put_nibbles(&levels, &mut block[start..]);
    levels
}

/// The first half of `levels` goes in the low halves of `bytes`.
pub fn put_nibbles(levels: &[u8], bytes: &mut [u8]) {
    let (low, high) = levels.split_at(bytes.len());
    bytes.iter_mut().zip(low.iter().zip(high)).for_each(|(byte, (low, high))| *byte = low & 15 | high << 4);
}

pub fn q4_0(values: &[f32; 32], block: &mut [u8; 18]) {
    with_offset(values, block, 8);
}

pub fn q5_0(values: &[f32; 32], block: &mut [u8; 22]) {
    let fifths: u32 =
        with_offset(values, block, 16).iter().enumerate().map(|(i, level)| u32::from(level >> 4) << i).sum();
    block[2..6].copy_from_slice(&fifths.to_le_bytes());
}

pub fn q8_0(values: &[f32; 32], block: &mut [u8; 34]) {
    let inverse = put_scale(block, values.iter().fold(0.0, |most, value| value.abs().max(most)) / 127.0);
    for (byte, value) in block[2..].iter_mut().zip(values) {
        // Exactly `round`, which is a call into the C library on plain x86-64.
        let level = value * inverse;
        *byte = (level + 0.5_f32.next_down().copysign(level)) as i8 as u8;
    }
}

/// The four levels of each run of 16 span its values. A search would find less error, but only by cutting off the largest
/// values, which decide the best logits of an output matrix. Runs are the innermost index, for the sake of vectors.
pub fn q2_k(values: &[f32; 256], block: &mut [u8; 84]) {
    let by_index: [[f32; 16]; 16] = from_fn(|index| from_fn(|run| values[16 * run + index]));
    let mut lowest = [0.0; 16];
    let mut highest = by_index[0];
    for values in &by_index {
        lowest = from_fn(|run| if values[run] < lowest[run] { values[run] } else { lowest[run] });
        highest = from_fn(|run| if values[run] > highest[run] { values[run] } else { highest[run] });
    }
    let mut as_nibbles = |sizes: [f32; 16], at: usize| {
        let scale = f16::from_f32(sizes.into_iter().fold(0.0, f32::max) / 15.0).to_f32();
        let inverse = put_scale(&mut block[at..], scale);
        let nibbles = sizes.map(|size| ((size * inverse + 0.5) as u8).min(15));
        (nibbles, nibbles.map(|nibble| scale * f32::from(nibble)))
    };
    let (step_nibbles, steps) = as_nibbles(from_fn(|run| (highest[run] - lowest[run]) / 3.0), 80);
    let (minimum_nibbles, minimums) = as_nibbles(lowest.map(|lowest| -lowest), 82);
    let mut levels = [0_u8; 256];
    for (run, (levels, values)) in levels.as_chunks_mut::<16>().0.iter_mut().zip(values.as_chunks::<16>().0).enumerate()
    {
        block[run] = step_nibbles[run] | minimum_nibbles[run] << 4;
        let [low, middle, high] = [0.5, 1.5, 2.5].map(|border| border * steps[run] - minimums[run]);
        for (level, &value) in levels.iter_mut().zip(values) {
            *level = u8::from(value > low) + u8::from(value > middle) + u8::from(value > high);
        }
    }
    for (bytes, levels) in block[16..80].as_chunks_mut::<32>().0.iter_mut().zip(levels.as_chunks::<128>().0) {
        *bytes = from_fn(|i| levels[i] | levels[32 + i] << 2 | levels[64 + i] << 4 | levels[96 + i] << 6);
    }
}

#[cfg(test)]
mod tests {
    use crate::{BlockType, dequantize, quantize};

    #[test]
    fn two_bits_keep_each_value_within_half_a_step_and_the_largest_whole() {
        let mut values: Vec<f32> = (0..768).map(|index| (index as f32 * 2.4).sin()).collect();
        values[300] = 9.0;
        values[512..].fill(0.0);
        let mut blocks = vec![0; BlockType::Q2_K.bytes(values.len())];
        quantize(BlockType::Q2_K, &values, &mut blocks);
        let mut found = vec![1.0; values.len()];
        dequantize(BlockType::Q2_K, &blocks, &mut found);
        assert!(found[..256].iter().zip(&values).all(|(found, value)| (found - value).abs() < 0.36));
        assert!((found[300] - 9.0).abs() < 0.05 && found[512..] == values[512..]);
    }
}
