//! Between stored blocks and values. Whatever the `gguf` Python package also does has the same bits here.

mod decode;
mod encode;
mod search;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::BlockType;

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
        BlockType::Q2_0 => decode(bytes, out, decode::q2_0),
        BlockType::Q4_0 => decode(bytes, out, decode::q4_0),
        BlockType::Q4_1 => decode(bytes, out, decode::q4_1),
        BlockType::Q5_0 => decode(bytes, out, decode::q5_0),
        BlockType::Q5_1 => decode(bytes, out, decode::q5_1),
        BlockType::Q8_0 => decode(bytes, out, decode::q8_0),
        BlockType::Q2_K => decode(bytes, out, decode::q2_k),
        BlockType::Q3_K => decode(bytes, out, decode::q3_k),
        BlockType::Q4_K => decode(bytes, out, decode::q4_k),
        BlockType::Q5_K => decode(bytes, out, decode::q5_k),
        BlockType::Q6_K => decode(bytes, out, decode::q6_k),
        BlockType::IQ1_S => decode(bytes, out, decode::iq1_s),
        BlockType::IQ1_M => decode(bytes, out, decode::iq1_m),
        BlockType::IQ2_XXS => decode(bytes, out, decode::iq2_xxs),
        BlockType::IQ2_XS => decode(bytes, out, decode::iq2_xs),
        BlockType::IQ2_S => decode(bytes, out, decode::iq2_s),
        BlockType::IQ3_XXS => decode(bytes, out, decode::iq3_xxs),
        BlockType::IQ3_S => decode(bytes, out, decode::iq3_s),
        BlockType::IQ4_XS => decode(bytes, out, decode::iq4_xs),
        BlockType::IQ4_NL => decode(bytes, out, decode::iq4_nl),
        BlockType::MXFP4 => decode(bytes, out, decode::mxfp4),
        BlockType::NVFP4 => decode(bytes, out, decode::nvfp4),
        BlockType::F8_E4M3 => decode(bytes, out, decode::f8_e4m3),
        BlockType::Q4_BF16 => decode(bytes, out, decode::q4_bf16),
        BlockType::INT4_G32 | BlockType::INT4_G64 | BlockType::INT4_G128 | BlockType::INT4_F32 => {
            decode(bytes, out, decode::int4);
        }
    }
}

/// Turns values into blocks of F32, F16, BF16, Q8_0, Q6_K, Q5_0, Q4_K, Q4_0 or Q2_K.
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
        BlockType::Q4_0 => encode(values, out, encode::q4_0),
        BlockType::Q5_0 => encode(values, out, encode::q5_0),
        BlockType::Q2_K => encode(values, out, encode::q2_k),
        BlockType::Q4_K => encode(values, out, search::q4_k),
        BlockType::Q6_K => encode(values, out, search::q6_k),
        BlockType::Q8_0 => encode(values, out, encode::q8_0),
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
