//! F8_E4M3, whose values are integers of up to 19 bits. Each becomes two of 16 bits, of which one is zero.
//!
//! A code's low nibble gives a number under 31, and its high nibble a sign and a power of four. The four smaller powers
//! make the *low* part of a block's dot product, and the others the *high* part, which counts 256 times.
#![allow(unsafe_code)]

use bytemuck::{Pod, Zeroable};
use outcore_formats::BlockType;
use outcore_ops::layout::Unit;

use super::lanes::Simd;
use super::matrix::{PAIR, Panel, STREAMS, Weights};
use super::quantized::{Input, WORDS};
use super::unpack::field;

const PARTS: Unit = Unit::of(BlockType::F8_E4M3);
/// By the low nibble.
const NUMBERS: [u8; 16] = [8, 9, 10, 11, 12, 13, 14, 15, 16, 18, 20, 22, 24, 26, 28, 30];
/// The bits in which twice the nibble differs from those. That is the number under the least power, where the
/// subnormals are.
const SUBNORMAL_BITS: [u8; 16] = [8, 9 ^ 2, 10 ^ 4, 11 ^ 6, 12 ^ 8, 13 ^ 10, 14 ^ 12, 15 ^ 14, 0, 0, 0, 0, 0, 0, 0, 0];
/// By the high nibble.
const IS_LEAST: [u8; 16] = [0xff, 0, 0, 0, 0, 0, 0, 0, 0xff, 0, 0, 0, 0, 0, 0, 0];
const POWERS: [[i8; 16]; 2] = [
    [1, 4, 16, 64, 0, 0, 0, 0, -1, -4, -16, -64, 0, 0, 0, 0],
    [0, 0, 0, 0, 1, 4, 16, 64, 0, 0, 0, 0, -1, -4, -16, -64],
];
/// The even bytes of a word, and the odd ones.
const BYTES: [u32; 2] = [0x00ff_00ff, 0xff00_ff00];

/// A word's four values: by part, and then the even and the odd ones.
type Shorts<V> = [[V; 2]; 2];

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Block<V> {
    words: [Shorts<V>; WORDS],
    scale: V,
}

// SAFETY: fields of one plain type leave no padding.
unsafe impl<V: Pod> Pod for Block<V> {}

pub struct Fp8;

impl<S: Simd> Weights<S> for Fp8 {
    const KIND: BlockType = BlockType::F8_E4M3;
    const TILE: usize = if S::REGISTERS >= 32 { 4 } else { 2 };
    type Input = Input;
    type Unpacked = [Block<S::Vector>; PAIR];
    type Tiled = Self;

    #[inline(always)]
    fn stream(simd: S, panels: &[Panel], input: &[Input]) -> [S::Vector; STREAMS] {
        let mut sums = [simd.zero(); STREAMS];
        for (&panel, sum) in panels.iter().zip(&mut sums) {
            let scales = [panel.tail(simd, PARTS, 0), panel.tail(simd, PARTS, 1)];
            for (block, input) in input.iter().enumerate() {
                let mut parts = [simd.zero(); 2];
                for half in 0..2 {
                    let codes = panel.words(simd, PARTS.plane(block) + half);
                    for w in 0..4 {
                        add_word(simd, &shorts(simd, codes[w]), widened(simd, input.words[4 * half + w]), &mut parts);
                    }
                }
                *sum = add_block(simd, *sum, parts, scales[block / 4], input);
            }
        }
        sums
    }

    #[inline(always)]
    fn unpack(simd: S, panel: Panel, side: usize, out: &mut [Self::Unpacked]) {
        let scales = [panel.tail(simd, PARTS, 0), panel.tail(simd, PARTS, 1)];
        for (block, out) in out.iter_mut().enumerate() {
            out[side].scale = scales[block / 4];
            for half in 0..2 {
                let codes = panel.words(simd, PARTS.plane(block) + half);
                for w in 0..4 {
                    out[side].words[4 * half + w] = shorts(simd, codes[w]);
                }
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
            let mut parts = [[[simd.zero(); 2]; PAIR]; T];
            for word in 0..WORDS {
                for t in 0..T {
                    let input = widened(simd, blocks[t].words[word]);
                    for p in 0..PAIR {
                        add_word(simd, &weights[p].words[word], input, &mut parts[t][p]);
                    }
                }
            }
            for t in 0..T {
                for p in 0..PAIR {
                    sums[t][p] = add_block(simd, sums[t][p], parts[t][p], weights[p].scale, blocks[t]);
                }
            }
        }
        sums
    }
}

#[inline(always)]
fn shorts<S: Simd>(simd: S, codes: S::Vector) -> Shorts<S::Vector> {
    let low = field(simd, codes, 0, 4, 0);
    let high = field(simd, codes, 4, 4, 0);
    let correction = simd.and(simd.translate(low, SUBNORMAL_BITS), simd.translate(high, IS_LEAST));
    let numbers = simd.xor(simd.translate(low, NUMBERS), correction);
    let mut shorts = [[simd.zero(); 2]; 2];
    for part in 0..2 {
        let powers = simd.translate(high, bytemuck::cast(POWERS[part]));
        for parity in 0..2 {
            shorts[part][parity] = simd.dot_pairs(simd.and(numbers, simd.splat(BYTES[parity])), powers);
        }
    }
    shorts
}

/// The even and the odd inputs of a word, in 16 bits each.
#[inline(always)]
fn widened<S: Simd>(simd: S, word: u32) -> [S::Vector; 2] {
    let inputs = simd.splat(word);
    [simd.dot_pairs(simd.splat(0x0001_0001), inputs), simd.dot_pairs(simd.splat(0x0100_0100), inputs)]
}

#[inline(always)]
fn add_word<S: Simd>(simd: S, weights: &Shorts<S::Vector>, inputs: [S::Vector; 2], parts: &mut [S::Vector; 2]) {
    for parity in 0..2 {
        for part in 0..2 {
            parts[part] = simd.dot_shorts(parts[part], weights[part][parity], inputs[parity]);
        }
    }
}

#[inline(always)]
fn add_block<S: Simd>(
    simd: S,
    sum: S::Vector,
    [low, high]: [S::Vector; 2],
    scale: S::Vector,
    input: &Input,
) -> S::Vector {
    let dot = simd.to_float(simd.add_integers(low, simd.shift_left(high, 8)));
    simd.add(sum, simd.mul(dot, simd.mul(scale, simd.splat_float(input.scale))))
}
