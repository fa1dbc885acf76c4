//! Each quantized type's part in the kernels: [`outcore_ops::layout::unpack`], for all the rows of a panel at once.
//!
//! A type is a base, which reads its scales and low bits, inside layers that add to each block. `ID` is its GGUF id.

use outcore_formats::{BlockType, Codebook};
use outcore_ops::layout::{GROUP_BLOCKS, Unit};

use super::lanes::Simd;
use super::matrix::Panel;
use super::quantized::{Block, Unpacker, WORDS};

/// A scale for each block, and its body.
pub struct Scaled<S: Simd, const ID: u32>([S::Vector; GROUP_BLOCKS]);

impl<S: Simd, const ID: u32> Unpacker<S> for Scaled<S, ID> {
    const KIND: BlockType = BlockType::from_id(ID).unwrap();

    #[inline(always)]
    fn new(simd: S, panel: Panel) -> Self {
        if Self::PARTS.head_planes > 0 {
            return Self(halves(simd, panel, 0));
        }
        let tail = [panel.tail(simd, Self::PARTS, 0), panel.tail(simd, Self::PARTS, 1)];
        let mut scales = [simd.zero(); GROUP_BLOCKS];
        for block in 0..GROUP_BLOCKS {
            scales[block] = simd.shift_left(bits(simd, tail[block / 4], block % 4 * 8, 8), 23);
        }
        Self(scales)
    }

    #[inline(always)]
    fn block(&self, simd: S, panel: Panel, block: usize) -> Block<S::Vector> {
        if Self::PARTS.block_planes == 1 {
            return plain(simd, nibbles(simd, panel, Self::PARTS, block), self.0[block]);
        }
        let plane = Self::PARTS.plane(block);
        let (signed, mut words) = ([panel.words(simd, plane), panel.words(simd, plane + 1)], [simd.zero(); WORDS]);
        for w in 0..WORDS {
            words[w] = simd.xor(signed[w / 4][w % 4], simd.splat(0x8080_8080));
        }
        plain(simd, words, self.0[block])
    }
}

/// Six bits of scale and of minimum for each block, and nibbles. Each array is of the scales, and then of the minimums.
pub struct SixBits<S: Simd, const ID: u32> {
    factors: [S::Vector; 2],
    /// A byte for each block.
    six_bits: [[S::Vector; 2]; 2],
}

impl<S: Simd, const ID: u32> Unpacker<S> for SixBits<S, ID> {
    const KIND: BlockType = BlockType::from_id(ID).unwrap();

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
            factors[i] = simd.mul(factors[i], simd.to_float(bits(simd, self.six_bits[i][block / 4], block % 4 * 8, 8)));
        }
        Block { minimum: factors[1], ..plain(simd, nibbles(simd, panel, Self::PARTS, block), factors[0]) }
    }
}

/// A scale for each half block, and two bits of each value, above any nibbles.
pub struct Halved<S: Simd, const ID: u32> {
    factor: S::Vector,
    /// A byte for each half block.
    scales: [S::Vector; 4],
    pairs: [[S::Vector; 4]; 4],
}

impl<S: Simd, const ID: u32> Unpacker<S> for Halved<S, ID> {
    const KIND: BlockType = BlockType::from_id(ID).unwrap();

    #[inline(always)]
    fn new(simd: S, panel: Panel) -> Self {
        Self {
            factor: panel.factor(simd),
            scales: panel.words(simd, 0),
            pairs: planes(simd, panel, Self::PARTS.doubles()),
        }
    }

    #[inline(always)]
    fn block(&self, simd: S, panel: Panel, block: usize) -> Block<S::Vector> {
        let mut out = plain(simd, nibbles(simd, panel, Self::PARTS, block), self.factor);
        for w in 0..WORDS {
            let pairs = self.pairs.as_flattened()[2 * block + w / 4];
            out.words[w] = simd.xor(out.words[w], field(simd, pairs, w % 4 * 2, 2, 4));
        }
        for half in 0..2 {
            let at_top = simd.shift_left(self.scales[block / 2], 24 - block % 2 * 16 - half * 8);
            out.halves[half] = simd.to_float(simd.shift_right_signed(at_top, 24));
        }
        out
    }
}

/// Adds each value's highest bit, from the singles.
pub struct TopBit<S: Simd, U>(U, [[S::Vector; 4]; 2]);

impl<S: Simd, U: Unpacker<S>> Unpacker<S> for TopBit<S, U> {
    const KIND: BlockType = U::KIND;

    #[inline(always)]
    fn new(simd: S, panel: Panel) -> Self {
        Self(U::new(simd, panel), planes(simd, panel, Self::PARTS.head_planes))
    }

    #[inline(always)]
    fn block(&self, simd: S, panel: Panel, block: usize) -> Block<S::Vector> {
        let mut out = self.0.block(simd, panel, block);
        for w in 0..WORDS {
            out.words[w] = simd.xor(out.words[w], field(simd, self.1.as_flattened()[block], w, 1, Self::BITS - 1));
        }
        out
    }
}

/// Turns codes into their levels.
pub struct Coded<U>(U);

impl<S: Simd, U: Unpacker<S>> Unpacker<S> for Coded<U> {
    const KIND: BlockType = U::KIND;

    #[inline(always)]
    fn new(simd: S, panel: Panel) -> Self {
        Self(U::new(simd, panel))
    }

    #[inline(always)]
    fn block(&self, simd: S, panel: Panel, block: usize) -> Block<S::Vector> {
        let levels = const { unsigned(Codebook::of(U::KIND).unwrap().levels, U::OFFSET) };
        let mut out = self.0.block(simd, panel, block);
        for w in 0..WORDS {
            out.words[w] = simd.translate(out.words[w], levels);
        }
        out
    }
}

const fn unsigned(levels: [i8; 16], offset: u8) -> [u8; 16] {
    let (mut out, mut code) = ([0; 16], 0);
    while code < 16 {
        out[code] = offset.wrapping_add_signed(levels[code]);
        code += 1;
    }
    out
}

#[inline(always)]
fn plain<S: Simd>(simd: S, words: [S::Vector; WORDS], scale: S::Vector) -> Block<S::Vector> {
    Block { words, scale, minimum: simd.zero(), halves: [simd.zero(); 2] }
}

#[inline(always)]
fn planes<S: Simd, const COUNT: usize>(simd: S, panel: Panel, first: usize) -> [[S::Vector; 4]; COUNT] {
    let mut planes = [[simd.zero(); 4]; COUNT];
    for i in 0..COUNT {
        planes[i] = panel.words(simd, first + i);
    }
    planes
}

/// A plane of eight f16s.
#[inline(always)]
fn halves<S: Simd>(simd: S, panel: Panel, plane: usize) -> [S::Vector; GROUP_BLOCKS] {
    let (words, mut scales) = (panel.words(simd, plane), [simd.zero(); GROUP_BLOCKS]);
    for w in 0..4 {
        [scales[2 * w], scales[2 * w + 1]] = simd.halves(words[w]);
    }
    scales
}

#[inline(always)]
fn nibbles<S: Simd>(simd: S, panel: Panel, parts: Unit, block: usize) -> [S::Vector; WORDS] {
    let (packed, mut words) = (panel.words(simd, parts.plane(block)), [simd.zero(); WORDS]);
    for w in 0..WORDS {
        words[w] = field(simd, packed[w % 4], w / 4 * 4, 4, 0);
    }
    words
}

/// The number that `count` bits of each word make.
#[inline(always)]
fn bits<S: Simd>(simd: S, words: S::Vector, from: usize, count: usize) -> S::Vector {
    simd.and(simd.shift_right(words, from), simd.splat((1 << count) - 1))
}

/// Keeps `bits` bits of each byte, moved from bit `from` to bit `to`.
#[inline(always)]
fn field<S: Simd>(simd: S, bytes: S::Vector, from: usize, bits: usize, to: usize) -> S::Vector {
    let moved = if from > to { simd.shift_right(bytes, from - to) } else { simd.shift_left(bytes, to - from) };
    simd.and(moved, simd.splat((((1 << bits) - 1) << to) * 0x0101_0101))
}
