//! Between stored blocks and values. Every result has the same bits as the `gguf` Python package gives.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::{BlockType, Codebook};

/// Turns whole blocks into their values.
///
/// # Panics
/// If `bytes` and `out` are not the same number of whole blocks.
pub fn dequantize(kind: BlockType, bytes: &[u8], out: &mut [f32]) {
    check_sizes(kind, bytes.len(), out.len());
    match kind {
        BlockType::F32 => decode(bytes, out, |bytes, [value]| *value = f32::from_le_bytes(*bytes)),
        BlockType::BF16 => decode(bytes, out, |&[low, high], [value]| *value = f32::from_le_bytes([0, 0, low, high])),
        BlockType::F16 => {
            let mut aligned = [f16::ZERO; F16_RUN];
            for (bytes, out) in bytes.chunks(2 * F16_RUN).zip(out.chunks_mut(F16_RUN)) {
                let halves = &mut aligned[..out.len()];
                bytemuck::cast_slice_mut(halves).copy_from_slice(bytes);
                halves.convert_to_f32_slice(out);
            }
        }
        BlockType::Q4_0 => decode(bytes, out, decode_q4_0),
        BlockType::Q5_0 => decode(bytes, out, decode_q5_0),
        BlockType::Q8_0 => decode(bytes, out, decode_q8_0),
        BlockType::Q4_K => decode(bytes, out, decode_q4_k),
        BlockType::Q6_K => decode(bytes, out, decode_q6_k),
        BlockType::MXFP4 => decode(bytes, out, decode_mxfp4),
    }
}

/// Turns values into blocks of F32, F16, BF16, Q8_0 or Q4_0.
///
/// # Panics
/// For another type, or if `values` and `out` are not the same number of whole blocks.
pub fn quantize(kind: BlockType, values: &[f32], out: &mut [u8]) {
    check_sizes(kind, out.len(), values.len());
    match kind {
        BlockType::F32 => encode(values, out, |[value], bytes| *bytes = value.to_le_bytes()),
        BlockType::BF16 => encode(values, out, |&[value], bytes| *bytes = bf16::from_f32(value).to_le_bytes()),
        BlockType::F16 => {
            let mut aligned = [f16::ZERO; F16_RUN];
            for (values, out) in values.chunks(F16_RUN).zip(out.chunks_mut(2 * F16_RUN)) {
                let halves = &mut aligned[..values.len()];
                halves.convert_from_f32_slice(values);
                out.copy_from_slice(bytemuck::cast_slice(halves));
            }
        }
        BlockType::Q4_0 => encode(values, out, encode_q4_0),
        BlockType::Q8_0 => encode(values, out, encode_q8_0),
        _ => panic!("{kind} can be read, but not written"),
    }
}

/// Halves converted at a time. Whole slices use the processor's vector conversion, but must be aligned.
const F16_RUN: usize = 1024;

fn check_sizes(kind: BlockType, bytes: usize, values: usize) {
    let whole = values.is_multiple_of(kind.block().0) && bytes == kind.bytes(values);
    assert!(whole, "{bytes} bytes are not {values} values of {kind}");
}

fn decode<const BYTES: usize, const VALUES: usize>(
    bytes: &[u8],
    out: &mut [f32],
    block: impl Fn(&[u8; BYTES], &mut [f32; VALUES]),
) {
    bytes.as_chunks().0.iter().zip(out.as_chunks_mut().0).for_each(|(bytes, out)| block(bytes, out));
}

fn encode<const VALUES: usize, const BYTES: usize>(
    values: &[f32],
    out: &mut [u8],
    block: impl Fn(&[f32; VALUES], &mut [u8; BYTES]),
) {
    values.as_chunks().0.iter().zip(out.as_chunks_mut().0).for_each(|(values, out)| block(values, out));
}

fn half_at(block: &[u8], offset: usize) -> f32 {
    f16::from_le_bytes([block[offset], block[offset + 1]]).to_f32()
}

/// Four bits of value `index`, where the low halves of `bytes` come first and then their high halves.
fn nibble(bytes: &[u8], index: usize) -> u8 {
    (bytes[index % bytes.len()] >> (index / bytes.len() * 4)) & 15
}

/// A scale, then 32 nibbles offset by 8.
fn decode_q4_0(block: &[u8; 18], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    *out = std::array::from_fn(|i| scale * f32::from(nibble(&block[2..], i) as i8 - 8));
}

/// A scale, 32 fifth bits, then 32 nibbles; offset by 16.
fn decode_q5_0(block: &[u8; 22], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    *out = std::array::from_fn(|i| {
        let fifth = (block[2 + i / 8] >> (i % 8)) & 1;
        scale * f32::from((nibble(&block[6..], i) | (fifth << 4)) as i8 - 16)
    });
}

/// A scale, then 32 signed bytes.
fn decode_q8_0(block: &[u8; 34], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    *out = std::array::from_fn(|i| scale * f32::from(block[2 + i] as i8));
}

/// A scale for the steps and one for the minimums, 6 bits of each for eight runs of 32, then nibbles for pairs of runs.
fn decode_q4_k(block: &[u8; 144], out: &mut [f32; 256]) {
    let (step_scale, minimum_scale, packed) = (half_at(block, 0), half_at(block, 2), &block[4..16]);
    // `field` is 0 for the step and 1 for the minimum. The last four runs borrow the top bits of the first four's bytes.
    let six_bits = |field: usize, run: usize| {
        let byte = packed[4 * field + run % 4];
        f32::from(if run < 4 { byte & 63 } else { nibble(&packed[8..], 4 * field + run % 4) | (byte >> 6 << 4) })
    };
    for (run, out) in out.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let (step, minimum) = (step_scale * six_bits(0, run), minimum_scale * six_bits(1, run));
        let pair = &block[16 + run / 2 * 32..][..32];
        *out = std::array::from_fn(|i| step * f32::from(nibble(pair, run % 2 * 32 + i)) - minimum);
    }
}

/// Nibbles and then top bits, each for two halves of 128; a signed step for each 16 values; a scale. Offset by 32.
fn decode_q6_k(block: &[u8; 210], out: &mut [f32; 256]) {
    let scale = half_at(block, 208);
    *out = std::array::from_fn(|i| {
        let (half, within) = (i / 128, i % 128);
        let low = nibble(&block[half * 64..][..64], within);
        let high = (block[128 + half * 32 + within % 32] >> (within / 32 * 2)) & 3;
        scale * f32::from(block[192 + i / 16] as i8) * f32::from((low | (high << 4)) as i8 - 32)
    });
}

/// An exponent, then 32 codes.
fn decode_mxfp4(block: &[u8; 17], out: &mut [f32; 32]) {
    let levels = const { Codebook::of(BlockType::MXFP4).unwrap().levels };
    let scale = libm::scalbnf(1.0, i32::from(block[0]) - 128);
    *out = std::array::from_fn(|i| scale * f32::from(levels[usize::from(nibble(&block[1..], i))]));
}

/// Stores `scale` at the start of a block, and returns what to multiply its values by.
fn put_scale(block: &mut [u8], scale: f32) -> f32 {
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

fn encode_q4_0(values: &[f32; 32], block: &mut [u8; 18]) {
    // The first value of the greatest size becomes -8, the one level that has no opposite.
    let extreme = values.iter().fold(values[0], |best, &value| if value.abs() > best.abs() { value } else { best });
    let inverse = put_scale(block, extreme / -8.0);
    let level = |value: f32| ((value * inverse + 8.5) as u8).min(15);
    for (i, byte) in block[2..].iter_mut().enumerate() {
        *byte = level(values[i]) | (level(values[i + 16]) << 4);
    }
}

fn encode_q8_0(values: &[f32; 32], block: &mut [u8; 34]) {
    let inverse = put_scale(block, values.iter().fold(0.0, |most, value| value.abs().max(most)) / 127.0);
    for (byte, value) in block[2..].iter_mut().zip(values) {
        // Exactly `round`, which is a call into the C library on plain x86-64.
        let level = value * inverse;
        *byte = (level + 0.5_f32.next_down().copysign(level)) as i8 as u8;
    }
}
