//! The types whose blocks follow from their extreme values.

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
