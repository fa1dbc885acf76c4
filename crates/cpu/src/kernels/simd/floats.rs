//! The float types, and the tile of products that attention shares with them.

use std::marker::PhantomData;

use outcore_formats::BlockType;
use outcore_ops::layout::{BLOCK, Unit};

use super::lanes::Simd;
use super::matrix::{PAIR, Panel, STREAMS, Weights};

pub trait Float {
    const KIND: BlockType;
    const PER_WORD: usize = size_of::<u32>() / Self::KIND.block().1;
    /// Whether products with inputs are exact.
    const EXACT: bool = Self::PER_WORD == 2;

    /// The first [`Self::PER_WORD`] are the word's values.
    fn values<S: Simd>(simd: S, word: S::Vector) -> [S::Vector; 2];
}

pub struct F32;
pub struct F16;
pub struct BF16;

impl Float for F32 {
    const KIND: BlockType = BlockType::F32;

    #[inline(always)]
    fn values<S: Simd>(_: S, word: S::Vector) -> [S::Vector; 2] {
        [word; 2]
    }
}

impl Float for F16 {
    const KIND: BlockType = BlockType::F16;

    #[inline(always)]
    fn values<S: Simd>(simd: S, word: S::Vector) -> [S::Vector; 2] {
        simd.halves(word)
    }
}

impl Float for BF16 {
    const KIND: BlockType = BlockType::BF16;

    #[inline(always)]
    fn values<S: Simd>(simd: S, word: S::Vector) -> [S::Vector; 2] {
        [simd.shift_left(word, 16), simd.and(word, simd.splat(0xffff_0000))]
    }
}

/// The first `4 * F::PER_WORD` are the values in each cell of a transposed plane.
#[inline(always)]
pub fn cell_values<S: Simd, F: Float>(simd: S, words: [S::Vector; 4]) -> [S::Vector; 8] {
    let mut values = [simd.zero(); 8];
    for w in 0..4 {
        [values[w * F::PER_WORD], values[w * F::PER_WORD + 1]] = F::values(simd, words[w]);
    }
    values
}

pub struct Floats<F>(PhantomData<F>);

impl<S: Simd, F: Float> Weights<S> for Floats<F> {
    const KIND: BlockType = F::KIND;
    const TILE: usize = if S::REGISTERS >= 32 { 12 } else { 6 };
    type Input = [f32; BLOCK];
    type Unpacked = [[S::Vector; PAIR]; BLOCK];
    type Tiled = Self;

    #[inline(always)]
    fn stream(simd: S, panels: &[Panel], input: &[[f32; BLOCK]]) -> [S::Vector; STREAMS] {
        let mut sums = [simd.zero(); STREAMS];
        // A fixed count keeps the sums in registers, so missing panels repeat the last.
        let panels: [Panel; STREAMS] = std::array::from_fn(|p| panels[p.min(panels.len() - 1)]);
        for (block, input) in input.iter().enumerate() {
            let mut products = [simd.zero(); STREAMS];
            for (plane, input) in input.chunks_exact(4 * F::PER_WORD).enumerate() {
                for p in 0..STREAMS / S::STRIPS {
                    let values =
                        cell_values::<S, F>(simd, panels[p].words(simd, Unit::of(F::KIND).plane(block) + plane));
                    for i in 0..4 * F::PER_WORD {
                        products[p] = add_product(simd, F::EXACT, values[i], input[i], products[p]);
                    }
                }
            }
            for p in 0..STREAMS / S::STRIPS {
                sums[p] = simd.add(sums[p], products[p]);
            }
        }
        sums
    }

    #[inline(always)]
    fn unpack(simd: S, panel: Panel, side: usize, out: &mut [Self::Unpacked]) {
        for (plane, out) in out.as_flattened_mut().chunks_exact_mut(4 * F::PER_WORD).enumerate() {
            let values = cell_values::<S, F>(simd, panel.words(simd, plane));
            for i in 0..4 * F::PER_WORD {
                out[i][side] = values[i];
            }
        }
    }

    #[inline(always)]
    fn tile<const T: usize>(
        simd: S,
        weights: &[Self::Unpacked],
        inputs: [&[[f32; BLOCK]]; T],
    ) -> [[S::Vector; PAIR]; T] {
        let mut sums = [[simd.zero(); PAIR]; T];
        for (block, weights) in weights.iter().enumerate() {
            let mut blocks: [&[f32]; T] = [&[]; T];
            for t in 0..T {
                blocks[t] = &inputs[t][block];
            }
            let products = add_products(simd, F::EXACT, weights, blocks, [[simd.zero(); PAIR]; T]);
            for t in 0..T {
                for p in 0..PAIR {
                    sums[t][p] = simd.add(sums[t][p], products[t][p]);
                }
            }
        }
        sums
    }
}

/// Adds `weights[i][p] * inputs[t][i]` to `sums[t][p]`, in the order of `i`.
#[inline(always)]
pub fn add_products<S: Simd, const P: usize, const T: usize>(
    simd: S,
    exact: bool,
    weights: &[[S::Vector; P]],
    mut inputs: [&[f32]; T],
    mut sums: [[S::Vector; P]; T],
) -> [[S::Vector; P]; T] {
    for input in &mut inputs {
        *input = &input[..weights.len()];
    }
    for i in 0..weights.len() {
        // The shorter side goes inside, where it stays in registers.
        for outer in 0..const { if P < T { T } else { P } } {
            for inner in 0..const { if P < T { P } else { T } } {
                let (t, p) = if P < T { (outer, inner) } else { (inner, outer) };
                sums[t][p] = add_product(simd, exact, weights[i][p], inputs[t][i], sums[t][p]);
            }
        }
    }
    sums
}

#[inline(always)]
fn add_product<S: Simd>(simd: S, exact: bool, weights: S::Vector, input: f32, sum: S::Vector) -> S::Vector {
    let input = simd.splat_float(input);
    if exact { simd.mul_add(weights, input, sum) } else { simd.add(sum, simd.mul(weights, input)) }
}
