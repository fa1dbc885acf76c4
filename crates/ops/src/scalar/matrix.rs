//! One row of inputs through one strip of a matrix. Blocks are summed within a group, and then groups.

use outcore_formats::BlockType;

use super::math::{ROUNDER, reciprocal, settle};
use crate::layout::{self, BLOCK, GROUP_BLOCKS, Minimum, STRIP, Unit};

/// Inputs as quantized matrices take them.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct InputBlock {
    /// Within ±127.
    pub values: [i8; BLOCK],
    pub scale: f32,
    /// The sum of `values`.
    pub sum: i32,
}

#[inline]
pub fn quantize(inputs: &[f32; BLOCK]) -> InputBlock {
    let largest = f32::from_bits(inputs.iter().map(|x| x.abs().to_bits()).fold(0, u32::max));
    let scale = settle(largest * (1.0 / 127.0));
    let inverse = if scale == 0.0 { 0.0 } else { reciprocal(scale) };
    let values = inputs.map(|x| (x * inverse + ROUNDER).to_bits() as i8);
    InputBlock { values, scale, sum: values.iter().map(|&value| i32::from(value)).sum() }
}

pub fn matmul_quantized(kind: BlockType, strip: &[u8], inputs: &[InputBlock]) -> [f32; STRIP] {
    sum_groups(kind, strip, inputs, |partial, unit, row, block, input| {
        let weights = layout::unpack(kind, unit, row, block);
        let half = |h: usize| (16 * h..16 * h + 16).map(|i| weights.values[i] * input.values[i] as i32).sum::<i32>();
        // Only NVFP4's and F8_E4M3's can pass 2^24, and are then rounded, once.
        let dot = i64::from(weights.halves[0]) * i64::from(half(0)) + i64::from(weights.halves[1]) * i64::from(half(1));
        let partial = partial + dot as f32 * (weights.scale * input.scale);
        let sum = |h: usize| input.values[16 * h..][..16].iter().map(|&value| i32::from(value)).sum::<i32>() as f32;
        match weights.minimum {
            Minimum::None => partial,
            Minimum::Whole(minimum) => partial - minimum * (input.scale * input.sum as f32),
            Minimum::Halves([low, high]) => partial - (low * sum(0) + high * sum(1)) * input.scale,
        }
    })
}

/// For F16 and BF16 the caller passes each input through [`super::math::round11`], and the products are exact.
pub fn matmul_floats(kind: BlockType, strip: &[u8], inputs: &[f32]) -> [f32; STRIP] {
    sum_groups(kind, strip, inputs.as_chunks::<BLOCK>().0, |partial, unit, row, block, input| {
        let weights = layout::unpack_floats(kind, unit, row, block);
        partial + weights.iter().zip(input).fold(0.0, |sum, (weight, input)| sum + weight * input)
    })
}

fn sum_groups<T>(
    kind: BlockType,
    strip: &[u8],
    blocks: &[T],
    add_block: impl Fn(f32, &[u8], usize, usize, &T) -> f32,
) -> [f32; STRIP] {
    std::array::from_fn(|row| {
        let groups = strip.chunks(Unit::of(kind).bytes(GROUP_BLOCKS)).zip(blocks.chunks(GROUP_BLOCKS));
        settle(groups.fold(0.0, |total, (unit, blocks)| {
            total + blocks.iter().enumerate().fold(0.0, |sum, (block, input)| add_block(sum, unit, row, block, input))
        }))
    })
}
