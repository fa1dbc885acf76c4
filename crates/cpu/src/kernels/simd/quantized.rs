//! The kernel bodies that all quantized types share, and their inputs.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use outcore_formats::BlockType::{self, *};
use outcore_formats::Codebook;
use outcore_ops::layout::{self, BLOCK, GROUP_BLOCKS, Unit};
use outcore_ops::scalar::math::{ROUNDER, reciprocal, settle};

use super::lanes::Simd;
use super::matrix::{PAIR, Panel, STREAMS, Weights};

/// Words of four values in a block.
pub const WORDS: usize = BLOCK / 4;

/// [`outcore_ops::scalar::InputBlock`], with the sums that take a type's offset out again.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Input {
    pub words: [u32; WORDS],
    pub scale: f32,
    sum: f32,
    half_sums: [f32; 2],
}

/// [`outcore_ops::scalar::quantize`], a group at a time, so that the blocks' reciprocals share a vector.
#[inline(always)]
pub fn quantize(inputs: &[[f32; BLOCK]], out: &mut [Input]) {
    for (blocks, out) in inputs.chunks(GROUP_BLOCKS).zip(out.chunks_mut(GROUP_BLOCKS)) {
        let mut scales = [0.0; GROUP_BLOCKS];
        let mut inverses = [0.0; GROUP_BLOCKS];
        for (scale, block) in scales.iter_mut().zip(blocks) {
            *scale = f32::from_bits(block.iter().fold(0, |largest, x| largest.max(x.abs().to_bits())));
        }
        for (scale, inverse) in scales.iter_mut().zip(&mut inverses) {
            *scale = settle(*scale * (1.0 / 127.0));
            *inverse = if *scale == 0.0 { 0.0 } else { reciprocal(*scale) };
        }
        for (index, (block, out)) in blocks.iter().zip(out).enumerate() {
            let mut values = [0; BLOCK];
            for i in 0..BLOCK {
                values[i] = (block[i] * inverses[index] + ROUNDER).to_bits() as i8;
            }
            let mut half_sums = [0.0; 2];
            for (sum, half) in half_sums.iter_mut().zip(values.as_chunks::<{ BLOCK / 2 }>().0) {
                *sum = half.iter().fold(0, |sum, &value| sum + i16::from(value)).into();
            }
            let sum = half_sums[0] + half_sums[1];
            *out = Input { words: bytemuck::cast(values), scale: scales[index], sum, half_sums };
        }
    }
}

/// [`outcore_ops::layout::Block`] for each row of a panel, with values raised by [`Unpacker::OFFSET`].
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Block<V> {
    pub words: [V; WORDS],
    pub scale: V,
    /// For a type with zero points, the first is the negated zero point.
    pub minimums: [V; 2],
    /// The scales of the two half blocks, as floats.
    pub halves: [V; 2],
}

// SAFETY: fields of one plain type leave no padding.
unsafe impl<V: Pod> Pod for Block<V> {}

/// A quantized type. A value holds what the blocks of one unit share.
pub trait Unpacker<S: Simd>: Sized {
    const KIND: BlockType;
    /// Unpacked values fit in so many bits, and are too large by `OFFSET`.
    const BITS: usize = match Self::KIND {
        Q2_0 | Q2_K => 2,
        Q3_K => 3,
        Q4_0 | Q4_1 | Q4_K | Q4_BF16 | INT4_G32 | INT4_G64 | INT4_G128 | INT4_F32 => 4,
        Q5_0 | Q5_1 | Q5_K | IQ1_S | IQ1_M | IQ3_S | MXFP4 | NVFP4 => 5,
        Q6_K => 6,
        IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS => 7,
        Q8_0 | IQ4_XS | IQ4_NL => 8,
        F32 | F16 | BF16 | F8_E4M3 => unreachable!(),
    };
    /// Whether values are signed bytes: where the type or its codebook has them so, and the instruction set takes them.
    const SIGNED: bool = S::SIGNED_WEIGHTS && (matches!(Self::KIND, Q8_0) || Codebook::of(Self::KIND).is_some());
    const OFFSET: u8 = if Self::MINIMUMS > 0 || Self::ZERO_POINTS || Self::SIGNED { 0 } else { 1 << (Self::BITS - 1) };
    /// Which of these fields blocks have.
    const MINIMUMS: usize = layout::minimums(Self::KIND);
    const ZERO_POINTS: bool = Self::KIND.has_zero_points();
    const HALVES: bool = layout::has_halves(Self::KIND);
    const PARTS: Unit = Unit::of(Self::KIND);

    fn new(simd: S, panel: Panel) -> Self;
    fn block(&self, simd: S, panel: Panel, block: usize) -> Block<S::Vector>;

    /// The unit's products with one input, straight from registers.
    #[inline(always)]
    fn multiply(&self, simd: S, panel: Panel, input: &[Input]) -> S::Vector {
        let mut sum = [[simd.zero()]];
        for (block, input) in input.iter().enumerate() {
            add_block::<S, Self, 1, 1>(simd, &[self.block(simd, panel, block)], 0, [input], &mut sum);
        }
        sum[0][0]
    }
}

/// `Like` unpacks to blocks of the same form as `U`.
pub struct Quantized<U, Like = U>(PhantomData<(U, Like)>);

impl<S: Simd, U: Unpacker<S>, Like: Unpacker<S>> Weights<S> for Quantized<U, Like> {
    const KIND: BlockType = {
        assert!(U::BITS == Like::BITS && U::OFFSET == Like::OFFSET && U::MINIMUMS == Like::MINIMUMS);
        assert!(U::HALVES == Like::HALVES && U::ZERO_POINTS == Like::ZERO_POINTS);
        U::KIND
    };
    const TILE: usize = match (S::REGISTERS, U::HALVES || by_nibbles::<S, U>()) {
        (32.., false) => 6,
        (32.., true) | (_, false) => 4,
        (_, true) => 2,
    };
    type Input = Input;
    type Unpacked = [Block<S::Vector>; PAIR];
    type Tiled = Quantized<Like>;

    #[inline(always)]
    fn stream(simd: S, panels: &[Panel], input: &[Input]) -> [S::Vector; STREAMS] {
        let mut sums = [simd.zero(); STREAMS];
        for (&panel, sum) in panels.iter().zip(&mut sums) {
            *sum = U::new(simd, panel).multiply(simd, panel, input);
        }
        sums
    }

    #[inline(always)]
    fn unpack(simd: S, panel: Panel, side: usize, out: &mut [Self::Unpacked]) {
        let unit = U::new(simd, panel);
        for (block, out) in out.iter_mut().enumerate() {
            let block = unit.block(simd, panel, block);
            let out = &mut out[side];
            (out.words, out.scale) = (block.words, block.scale);
            for i in 0..U::MINIMUMS + usize::from(U::ZERO_POINTS) {
                out.minimums[i] = block.minimums[i];
            }
            if U::HALVES {
                out.halves = block.halves;
            }
        }
    }

    #[inline(always)]
    fn tile<const T: usize>(simd: S, weights: &[Self::Unpacked], inputs: [&[Input]; T]) -> [[S::Vector; PAIR]; T] {
        let mut sums = [[simd.zero(); PAIR]; T];
        for (block, weights) in weights.iter().enumerate() {
            let mut blocks = [&inputs[0][block]; T];
            for t in 0..T {
                blocks[t] = &inputs[t][block];
            }
            add_block::<S, U, PAIR, T>(simd, weights, 0, blocks, &mut sums);
        }
        sums
    }
}

/// Adds one block of `P` panels by `T` inputs. Until the scales come in, every product is exact.
///
/// The values of a type without halves may lie `shift` bits up in their bytes, within the lower nibble.
#[inline(always)]
pub fn add_block<S: Simd, U: Unpacker<S>, const P: usize, const T: usize>(
    simd: S,
    weights: &[Block<S::Vector>; P],
    shift: usize,
    inputs: [&Input; T],
    sums: &mut [[S::Vector; P]; T],
) {
    let offset = simd.splat_float(-f32::from(U::OFFSET));
    let middle = if U::HALVES { WORDS / 2 } else { WORDS };
    let mut dots = integer_dots::<S, U, P, T>(simd, weights, inputs, 0..middle);
    let mut second = dots;
    if U::HALVES {
        second = integer_dots::<S, U, P, T>(simd, weights, inputs, middle..WORDS);
    }
    for t in 0..T {
        let input = inputs[t];
        let scale = simd.splat_float(inputs[t].scale);
        for p in 0..P {
            let dot = &mut dots[t][p];
            let sum = &mut sums[t][p];
            let block = &weights[p];
            *dot = simd.to_float(if shift > 0 { simd.shift_right_signed(*dot, shift) } else { *dot });
            if U::HALVES {
                let mut halves = [*dot, simd.to_float(second[t][p])];
                for half in 0..if U::OFFSET > 0 { 2 } else { 0 } {
                    halves[half] = simd.mul_add(simd.splat_float(input.half_sums[half]), offset, halves[half]);
                }
                *dot = simd.mul_add(halves[1], block.halves[1], simd.mul(halves[0], block.halves[0]));
            } else if U::ZERO_POINTS {
                *dot = simd.mul_add(simd.splat_float(input.sum), block.minimums[0], *dot);
            } else if U::OFFSET > 0 {
                *dot = simd.mul_add(simd.splat_float(input.sum), offset, *dot);
            }
            *sum = simd.add(*sum, simd.mul(*dot, simd.mul(block.scale, scale)));
            if U::MINIMUMS == 1 {
                *sum = simd.sub(*sum, simd.mul(block.minimums[0], simd.mul(scale, simd.splat_float(input.sum))));
            } else if U::MINIMUMS == 2 {
                let low = simd.mul(block.minimums[0], simd.splat_float(input.half_sums[0]));
                let high = simd.mul(block.minimums[1], simd.splat_float(input.half_sums[1]));
                *sum = simd.sub(*sum, simd.mul(simd.add(low, high), scale));
            }
        }
    }
}

/// The integer dot products over some words, in runs short enough for the instruction set. Values too large for even
/// one word go a nibble at a time.
#[inline(always)]
fn integer_dots<S: Simd, U: Unpacker<S>, const P: usize, const T: usize>(
    simd: S,
    weights: &[Block<S::Vector>; P],
    inputs: [&Input; T],
    words: Range<usize>,
) -> [[S::Vector; P]; T] {
    let by_nibbles = by_nibbles::<S, U>();
    let (parts, bits) = if by_nibbles { (2, 4) } else { (1, U::BITS) };
    let length = words.len().min(1 << (S::DOT_LIMIT / ((1 << bits) - 1)).ilog2());
    let mut dots = [[simd.zero(); P]; T];
    for run in 0..words.len() / length {
        let mut runs = [[[simd.zero(); P]; T]; 2];
        for word in 0..length {
            let word = words.start + run * length + word;
            for part in 0..parts {
                let mut values = [simd.zero(); P];
                for p in 0..P {
                    values[p] = weights[p].words[word];
                    if by_nibbles {
                        values[p] = simd.and(simd.shift_right(values[p], 4 * part), simd.splat(0x0f0f_0f0f));
                    }
                }
                for t in 0..T {
                    for p in 0..P {
                        runs[part][t][p] = simd.dot(runs[part][t][p], values[p], simd.splat(inputs[t].words[word]));
                    }
                }
            }
        }
        for part in 0..parts {
            for t in 0..T {
                for p in 0..P {
                    let sum = simd.shift_left(simd.end_dot(runs[part][t][p]), 4 * part);
                    dots[t][p] = simd.add_integers(dots[t][p], sum);
                }
            }
        }
    }
    dots
}

const fn by_nibbles<S: Simd, U: Unpacker<S>>() -> bool {
    S::DOT_LIMIT < (1 << U::BITS) - 1
}
