//! Each quantized type's part in the kernels: [`outcore_ops::layout::unpack`], for all the rows of a panel at once.

use bytemuck::cast_slice_mut;
use outcore_formats::BlockType;
use outcore_ops::layout::{GROUP_BLOCKS, PLANE, STRIP, Unit};

use super::lanes::Simd;
use super::matrix::Panel;
use super::quantized::{Block, Unpacker, WORDS};

pub struct Q4_0<S: Simd>([S::Vector; GROUP_BLOCKS]);

impl<S: Simd> Unpacker<S> for Q4_0<S> {
    const KIND: BlockType = BlockType::Q4_0;
    const BITS: usize = 4;
    const OFFSET: u8 = 8;

    #[inline(always)]
    fn new(simd: S, panel: Panel) -> Self {
        Self(scales(simd, panel))
    }

    #[inline(always)]
    fn block(&self, simd: S, panel: Panel, block: usize) -> Block<S::Vector> {
        plain(simd, nibbles(simd, panel, Self::KIND, block), self.0[block])
    }
}

pub struct Q5_0<S: Simd> {
    scales: [S::Vector; GROUP_BLOCKS],
    fifths: [[S::Vector; 4]; 2],
}

impl<S: Simd> Unpacker<S> for Q5_0<S> {
    const KIND: BlockType = BlockType::Q5_0;
    const BITS: usize = 5;
    const OFFSET: u8 = 16;

    #[inline(always)]
    fn new(simd: S, panel: Panel) -> Self {
        Self { scales: scales(simd, panel), fifths: [panel.words(simd, 1), panel.words(simd, 2)] }
    }

    #[inline(always)]
    fn block(&self, simd: S, panel: Panel, block: usize) -> Block<S::Vector> {
        let mut words = nibbles(simd, panel, Self::KIND, block);
        for w in 0..WORDS {
            words[w] = simd.xor(words[w], field(simd, self.fifths.as_flattened()[block], w, 1, 4));
        }
        plain(simd, words, self.scales[block])
    }
}

pub struct Q8_0<S: Simd>([S::Vector; GROUP_BLOCKS]);

impl<S: Simd> Unpacker<S> for Q8_0<S> {
    const KIND: BlockType = BlockType::Q8_0;
    const BITS: usize = 8;
    const OFFSET: u8 = 128;

    #[inline(always)]
    fn new(simd: S, panel: Panel) -> Self {
        Self(scales(simd, panel))
    }

    #[inline(always)]
    fn block(&self, simd: S, panel: Panel, block: usize) -> Block<S::Vector> {
        let plane = Unit::of(Self::KIND).plane(block);
        let (signed, mut words) = ([panel.words(simd, plane), panel.words(simd, plane + 1)], [simd.zero(); WORDS]);
        for w in 0..WORDS {
            words[w] = simd.xor(signed[w / 4][w % 4], simd.splat(0x8080_8080));
        }
        plain(simd, words, self.0[block])
    }
}

/// Each array is of the scales, and then of the minimums.
pub struct Q4K<S: Simd> {
    factors: [S::Vector; 2],
    /// A byte for each block.
    six_bits: [[S::Vector; 2]; 2],
}

impl<S: Simd> Unpacker<S> for Q4K<S> {
    const KIND: BlockType = BlockType::Q4_K;
    const BITS: usize = 4;
    const OFFSET: u8 = 0;
    const MINIMUM: bool = true;

    #[inline(always)]
    fn new(simd: S, panel: Panel) -> Self {
        let (head, mut six_bits) = (panel.words(simd, 0), [[simd.zero(); 2]; 2]);
        for i in 0..2 {
            let later = simd.xor(field(simd, head[3], 4 * i, 4, 0), field(simd, head[1 + i], 6, 2, 4));
            six_bits[i] = [field(simd, head[1 + i], 0, 6, 0), later];
        }
        Self { factors: simd.halves(head[0]), six_bits }
    }

    #[inline(always)]
    fn block(&self, simd: S, panel: Panel, block: usize) -> Block<S::Vector> {
        let mut factors = self.factors;
        for i in 0..2 {
            let byte = simd.and(simd.shift_right(self.six_bits[i][block / 4], block % 4 * 8), simd.splat(0xff));
            factors[i] = simd.mul(factors[i], simd.to_float(byte));
        }
        Block { minimum: factors[1], ..plain(simd, nibbles(simd, panel, Self::KIND, block), factors[0]) }
    }
}

pub struct Q6K<S: Simd> {
    factor: S::Vector,
    /// A byte for each half block.
    scales: [S::Vector; 4],
    /// A word for each half block.
    tops: [[S::Vector; 4]; 4],
}

impl<S: Simd> Unpacker<S> for Q6K<S> {
    const KIND: BlockType = BlockType::Q6_K;
    const BITS: usize = 6;
    const OFFSET: u8 = 32;
    const HALVES: bool = true;

    #[inline(always)]
    fn new(simd: S, panel: Panel) -> Self {
        let mut factors = [simd.zero()];
        for (lane, factor) in cast_slice_mut::<_, u32>(&mut factors).iter_mut().enumerate() {
            let (row, tail) = (S::cell_of(lane), Unit::of(Self::KIND).plane(GROUP_BLOCKS) * PLANE);
            *factor =
                u16::from_le_bytes(panel.units[row / STRIP][tail..][..2 * STRIP].as_chunks().0[row % STRIP]).into();
        }
        let tops = [panel.words(simd, 1), panel.words(simd, 2), panel.words(simd, 3), panel.words(simd, 4)];
        Self { factor: simd.halves(factors[0])[0], scales: panel.words(simd, 0), tops }
    }

    #[inline(always)]
    fn block(&self, simd: S, panel: Panel, block: usize) -> Block<S::Vector> {
        let mut out = plain(simd, nibbles(simd, panel, Self::KIND, block), self.factor);
        for w in 0..WORDS {
            let tops = self.tops.as_flattened()[2 * block + w / 4];
            out.words[w] = simd.xor(out.words[w], field(simd, tops, w % 4 * 2, 2, 4));
        }
        for half in 0..2 {
            let at_top = simd.shift_left(self.scales[block / 2], 24 - block % 2 * 16 - half * 8);
            out.halves[half] = simd.to_float(simd.shift_right_signed(at_top, 24));
        }
        out
    }
}

#[inline(always)]
fn plain<S: Simd>(simd: S, words: [S::Vector; WORDS], scale: S::Vector) -> Block<S::Vector> {
    Block { words, scale, minimum: simd.zero(), halves: [simd.zero(); 2] }
}

/// A first plane of eight f16s.
#[inline(always)]
fn scales<S: Simd>(simd: S, panel: Panel) -> [S::Vector; GROUP_BLOCKS] {
    let (words, mut scales) = (panel.words(simd, 0), [simd.zero(); GROUP_BLOCKS]);
    for w in 0..4 {
        [scales[2 * w], scales[2 * w + 1]] = simd.halves(words[w]);
    }
    scales
}

#[inline(always)]
fn nibbles<S: Simd>(simd: S, panel: Panel, kind: BlockType, block: usize) -> [S::Vector; WORDS] {
    let (packed, mut words) = (panel.words(simd, Unit::of(kind).plane(block)), [simd.zero(); WORDS]);
    for w in 0..WORDS {
        words[w] = field(simd, packed[w % 4], w / 4 * 4, 4, 0);
    }
    words
}

/// Keeps `bits` bits of each byte, moved from bit `from` to bit `to`.
#[inline(always)]
fn field<S: Simd>(simd: S, bytes: S::Vector, from: usize, bits: usize, to: usize) -> S::Vector {
    let moved = if from > to { simd.shift_right(bytes, from - to) } else { simd.shift_left(bytes, to - from) };
    simd.and(moved, simd.splat((((1 << bits) - 1) << to) * 0x0101_0101))
}
