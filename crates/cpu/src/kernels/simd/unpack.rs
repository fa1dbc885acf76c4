//! Each quantized type's part in the kernels: [`outcore_ops::layout::unpack`], for all the rows of a panel at once.
//!
//! A type is a base, which reads its scales and low bits, inside layers that add to each block. `ID` is its GGUF id.

use outcore_formats::BlockType::{self, *};
use outcore_formats::{Codebook, Grid};
use outcore_ops::layout::{BLOCK, GROUP, GROUP_BLOCKS, Unit};

use super::lanes::Simd;
use super::matrix::Panel;
use super::quantized::{Block, Input, Unpacker, WORDS, add_block};

/// A scale for each block, and its body.
pub struct Scaled<S: Simd, const ID: u32>([S::Vector; GROUP_BLOCKS]);

impl<S: Simd, const ID: u32> Unpacker<S> for Scaled<S, ID> {
    const KIND: BlockType = BlockType::from_id(ID).unwrap();

    #[inline(always)]
    fn new(simd: S, panel: Panel) -> Self {
        if Self::KIND == Q4_BF16 {
            return Self(upper_halves(simd, panel.words(simd, 0)));
        } else if Self::PARTS.head_planes > 0 {
            return Self(halves(simd, panel, 0));
        }
        let tail = tail(simd, panel, Self::PARTS);
        let mut scales = [simd.zero(); GROUP_BLOCKS];
        for block in 0..GROUP_BLOCKS {
            scales[block] = if Self::KIND == MXFP4 {
                simd.shift_left(bits(simd, tail[block / 4], block % 4 * 8, 8), 23)
            } else {
                let top = simd.shift_left(bits(simd, tail[0], 16 + 2 * block, 2), 4);
                let six_bits = simd.to_float(simd.xor(top, bits(simd, tail[1], 4 * block, 4)));
                simd.mul(simd.halves(tail[0])[0], simd.sub(six_bits, simd.splat_float(32.0)))
            };
        }
        Self(scales)
    }

    #[inline(always)]
    fn block(&self, simd: S, panel: Panel, block: usize) -> Block<S::Vector> {
        if Self::PARTS.block_planes == 1 {
            return plain(simd, nibbles(simd, panel, Self::PARTS, block), self.0[block]);
        }
        let plane = Self::PARTS.plane(block);
        let signed = [panel.words(simd, plane), panel.words(simd, plane + 1)];
        let mut words = [simd.zero(); WORDS];
        for w in 0..WORDS {
            words[w] = simd.xor(signed[w / 4][w % 4], simd.splat(u32::from_ne_bytes([Self::OFFSET; 4])));
        }
        plain(simd, words, self.0[block])
    }
}

/// A scale and a body for each two blocks.
pub struct Paired<S: Simd, const ID: u32>([S::Vector; GROUP_BLOCKS / 2]);

impl<S: Simd, const ID: u32> Unpacker<S> for Paired<S, ID> {
    const KIND: BlockType = BlockType::from_id(ID).unwrap();

    #[inline(always)]
    fn new(simd: S, panel: Panel) -> Self {
        let tail = tail(simd, panel, Self::PARTS);
        Self(bytemuck::cast([simd.halves(tail[0]), simd.halves(tail[1])]))
    }

    #[inline(always)]
    fn block(&self, simd: S, panel: Panel, block: usize) -> Block<S::Vector> {
        let body = panel.words(simd, Self::PARTS.plane(block));
        let mut words = [simd.zero(); WORDS];
        for w in 0..WORDS {
            words[w] = field(simd, body[w % 4], w / 4 * 4 + block % 2 * 2, 2, 0);
        }
        plain(simd, words, self.0[block / 2])
    }

    /// The second block's bits stay where they are in their nibbles, so most words take only a mask.
    #[inline(always)]
    fn multiply(&self, simd: S, panel: Panel, input: &[Input]) -> S::Vector {
        let mut sum = [[simd.zero()]];
        for (pair, ([first, second], &scale)) in input.as_chunks().0.iter().zip(&self.0).enumerate() {
            let body = panel.words(simd, pair);
            let mut blocks = [plain(simd, [simd.zero(); WORDS], scale); 2];
            for w in 0..WORDS {
                blocks[0].words[w] = field(simd, body[w % 4], w / 4 * 4, 2, 0);
                blocks[1].words[w] = field(simd, body[w % 4], w / 4 * 4 + 2, 2, 2);
            }
            add_block::<S, Self, 1, 1>(simd, &[blocks[0]], 0, [first], &mut sum);
            add_block::<S, Self, 1, 1>(simd, &[blocks[1]], 2, [second], &mut sum);
        }
        sum[0][0]
    }
}

/// A scale and a zero point for each span, and nibbles.
pub struct ZeroPoints<S: Simd, const ID: u32> {
    scales: [S::Vector; GROUP_BLOCKS],
    negated: [S::Vector; GROUP_BLOCKS],
}

impl<S: Simd, const ID: u32> Unpacker<S> for ZeroPoints<S, ID> {
    const KIND: BlockType = BlockType::from_id(ID).unwrap();

    #[inline(always)]
    fn new(simd: S, panel: Panel) -> Self {
        let tail = tail(simd, panel, Self::PARTS);
        let (shorts, bytes) = match Self::KIND {
            INT4_G64 => ([tail[0], tail[1], simd.zero(), simd.zero()], [tail[2]; 2]),
            INT4_G128 => ([tail[0]; 4], [panel.last_short(simd); 2]),
            _ => (panel.words(simd, 0), [tail[0], tail[1]]),
        };
        let second_head = if Self::KIND == INT4_F32 { panel.words(simd, 1) } else { shorts };
        let mut scales = upper_halves(simd, shorts);
        let mut negated = [simd.zero(); GROUP_BLOCKS];
        for span in 0..const { GROUP / Self::KIND.span() } {
            let lower_half = match Self::KIND {
                INT4_F32 => bits(simd, second_head[span / 2], span % 2 * 16, 16),
                _ => simd.shift_left(bits(simd, bytes[span / 4], span % 4 * 8 + 5, 3), 13),
            };
            scales[span] = simd.xor(scales[span], lower_half);
            negated[span] = simd.sub(simd.zero(), simd.to_float(bits(simd, bytes[span / 4], span % 4 * 8, 4)));
        }
        Self { scales, negated }
    }

    #[inline(always)]
    fn block(&self, simd: S, panel: Panel, block: usize) -> Block<S::Vector> {
        let span = block / const { Self::KIND.span() / BLOCK };
        let words = nibbles(simd, panel, Self::PARTS, block);
        Block { minimums: [self.negated[span]; 2], ..plain(simd, words, self.scales[span]) }
    }
}

/// A float of eight bits for each half block, and nibbles.
pub struct FloatHalves<S: Simd, const ID: u32> {
    scale: S::Vector,
    /// For each two blocks, by half and then by block.
    halves: [[[S::Vector; 2]; 2]; 4],
}

impl<S: Simd, const ID: u32> Unpacker<S> for FloatHalves<S, ID> {
    const KIND: BlockType = BlockType::from_id(ID).unwrap();

    /// Shifted into an f16, such a float is 2^-18 of its units. The scale makes up for that, and no product changes.
    #[inline(always)]
    fn new(simd: S, panel: Panel) -> Self {
        let head = panel.words(simd, 0);
        let mask = simd.splat(0x3f80_3f80);
        let mut halves = [[[simd.zero(); 2]; 2]; 4];
        for w in 0..4 {
            halves[w][0] = simd.halves(simd.and(simd.shift_left(head[w], 7), mask));
            halves[w][1] = simd.halves(simd.and(simd.shift_right(head[w], 1), mask));
        }
        Self { scale: simd.mul(panel.tail(simd, Self::PARTS, 0), simd.splat_float((1 << 18) as f32)), halves }
    }

    #[inline(always)]
    fn block(&self, simd: S, panel: Panel, block: usize) -> Block<S::Vector> {
        let halves = [self.halves[block / 2][0][block % 2], self.halves[block / 2][1][block % 2]];
        Block { halves, ..plain(simd, nibbles(simd, panel, Self::PARTS, block), self.scale) }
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
        let head = panel.words(simd, 0);
        let mut six_bits = [[simd.zero(); 2]; 2];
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
        Block { minimums: [factors[1]; 2], ..plain(simd, nibbles(simd, panel, Self::PARTS, block), factors[0]) }
    }
}

/// A scale for each half block, and two bits of each value, above any nibbles.
pub struct Halved<S: Simd, const ID: u32> {
    /// The factor of the scales, and that of any minimums.
    factors: [S::Vector; 2],
    /// A byte for each half block.
    scales: [S::Vector; 4],
    pairs: [[S::Vector; 4]; 4],
}

impl<S: Simd, const ID: u32> Unpacker<S> for Halved<S, ID> {
    const KIND: BlockType = BlockType::from_id(ID).unwrap();

    #[inline(always)]
    fn new(simd: S, panel: Panel) -> Self {
        let factors = match Self::KIND {
            Q2_K => simd.halves(panel.tail(simd, Self::PARTS, 0)),
            _ => [panel.factor(simd); 2],
        };
        let mut scales = [simd.zero(); 4];
        if Self::KIND == Q3_K {
            let tail = tail(simd, panel, Self::PARTS);
            for i in 0..4 {
                scales[i] = simd.xor(field(simd, tail[i % 2], i / 2 * 4, 4, 0), field(simd, tail[2], 2 * i, 2, 4));
            }
        } else {
            scales = panel.words(simd, 0);
        }
        Self { factors, scales, pairs: planes(simd, panel, Self::PARTS.doubles()) }
    }

    #[inline(always)]
    fn block(&self, simd: S, panel: Panel, block: usize) -> Block<S::Vector> {
        let low_bits = 4 * Self::PARTS.block_planes;
        let low = if low_bits > 0 { nibbles(simd, panel, Self::PARTS, block) } else { [simd.zero(); WORDS] };
        let mut out = plain(simd, low, self.factors[0]);
        for w in 0..WORDS {
            let pairs = self.pairs.as_flattened()[2 * block + w / 4];
            out.words[w] = simd.xor(out.words[w], field(simd, pairs, w % 4 * 2, 2, low_bits));
        }
        for half in 0..2 {
            let scales = self.scales[block / 2];
            let at = block % 2 * 16 + half * 8;
            out.halves[half] = match Self::KIND {
                Q2_K => simd.to_float(bits(simd, scales, at, 4)),
                Q3_K => simd.sub(simd.to_float(bits(simd, scales, at, 6)), simd.splat_float(32.0)),
                _ => simd.to_float(simd.shift_right_signed(simd.shift_left(scales, 24 - at), 24)),
            };
            if Self::MINIMUMS > 0 {
                out.minimums[half] = simd.mul(self.factors[1], simd.to_float(bits(simd, scales, at + 4, 4)));
            }
        }
        out
    }
}

/// Codes from a grid, and odd scales. Parts that the type lacks are zero.
pub struct Gridded<S: Simd, const ID: u32> {
    factor: S::Vector,
    head: [S::Vector; 4],
    singles: [[S::Vector; 4]; 2],
    doubles: [[S::Vector; 4]; 4],
    tail: [S::Vector; 3],
}

impl<S: Simd, const ID: u32> Unpacker<S> for Gridded<S, ID> {
    const KIND: BlockType = BlockType::from_id(ID).unwrap();

    #[inline(always)]
    fn new(simd: S, panel: Panel) -> Self {
        let parts = Self::PARTS;
        let none = [simd.zero(); 4];
        let tail = tail(simd, panel, parts);
        let factor = if Self::KIND == IQ1_M {
            let mut half = simd.zero();
            for i in 0..4 {
                half = simd.xor(half, simd.shift_left(bits(simd, tail[i / 2], 12 + i % 2 * 16, 4), 4 * i));
            }
            simd.halves(half)[0]
        } else {
            panel.factor(simd)
        };
        Self {
            factor: simd.mul(factor, simd.splat_float(const { grid_of(Self::KIND).unit })),
            head: if parts.head_planes > 0 { panel.words(simd, 0) } else { none },
            singles: if parts.block_words != 2 { planes(simd, panel, parts.head_planes) } else { [none; 2] },
            doubles: if parts.block_words != 1 { planes(simd, panel, parts.doubles()) } else { [none; 4] },
            tail,
        }
    }

    #[inline(always)]
    fn block(&self, simd: S, _: Panel, block: usize) -> Block<S::Vector> {
        let single = self.singles.as_flattened()[block];
        let double = self.doubles.as_flattened().as_chunks().0[block];
        let own = simd.shift_right(self.head[block / 2], block % 2 * 16);
        let tail = simd.shift_right(self.tail[block / 4], block % 4 * 8);
        let (indices, mut signs) = match Self::PARTS.block_words {
            1 => ([single; 2], simd.zero()),
            2 => (double, double[1]),
            _ => (double, single),
        };
        let spare = simd.shift_right(signs, 28);
        if matches!(Self::KIND, IQ2_XXS | IQ2_XS | IQ3_XXS) {
            let mut parity = signs;
            for shift in [16, 8, 4] {
                parity = simd.xor(parity, simd.shift_left(parity, shift));
            }
            signs = simd.xor(signs, simd.and(parity, simd.splat(0xf000_0000)));
        }
        // The indices' high bits and how far apart those are; the scales' bits and their width.
        let (highs, stride, scales, width) = match Self::KIND {
            IQ1_S => (own, 3, simd.shift_right(own, 12), 3),
            IQ1_M => (own, 4, simd.shift_right(self.tail[block / 4], block % 4 / 2 * 16 + block % 2 * 6), 3),
            IQ2_XS => (spare, 1, tail, 4),
            IQ2_S => (own, 2, simd.shift_right(own, 8), 4),
            IQ3_S => (tail, 1, simd.shift_right(self.tail[2], 4 * block), 4),
            _ => (simd.zero(), 0, spare, 4),
        };

        let grid = const { grid_of(Self::KIND) };
        let mut out = plain(simd, [simd.zero(); WORDS], self.factor);
        for k in 0..4 {
            let minus = match Self::KIND {
                IQ1_S => simd.shift_right_signed(simd.shift_left(own, 16), 31),
                IQ1_M => simd.shift_right_signed(simd.shift_left(own, 28 - 4 * k), 31),
                _ => simd.shift_left(signs, 3 - k),
            };
            let mut codes = simd.and(minus, simd.splat(0x8888_8888));
            for part in 0..8 / grid.width {
                let e = k * (8 / grid.width) + part;
                let high = simd.shift_left(simd.shift_right(highs, e * stride), 8);
                let entry = simd.gather(grid.entries, simd.xor(bits(simd, indices[e / 4], e % 4 * 8, 8), high));
                codes = simd.xor(codes, simd.shift_left(entry, 4 * part));
            }
            [out.words[2 * k], out.words[2 * k + 1]] = [field(simd, codes, 0, 4, 0), field(simd, codes, 4, 4, 0)];
        }
        for half in 0..2 {
            let twice = simd.shift_left(bits(simd, scales, half * width, width), 1);
            out.halves[half] = simd.to_float(simd.xor(twice, simd.splat(1)));
        }
        if !Self::HALVES {
            out.scale = simd.mul(out.scale, out.halves[0]);
        }
        out
    }
}

const fn grid_of(kind: BlockType) -> Grid {
    Codebook::of(kind).unwrap().grid.unwrap()
}

/// Adds each block's least value, from the second head.
pub struct Raised<S: Simd, U>(U, [S::Vector; GROUP_BLOCKS]);

impl<S: Simd, U: Unpacker<S>> Unpacker<S> for Raised<S, U> {
    const KIND: BlockType = U::KIND;

    #[inline(always)]
    fn new(simd: S, panel: Panel) -> Self {
        Self(U::new(simd, panel), halves(simd, panel, 1))
    }

    #[inline(always)]
    fn block(&self, simd: S, panel: Panel, block: usize) -> Block<S::Vector> {
        Block { minimums: [simd.xor(self.1[block], simd.splat_float(-0.0)); 2], ..self.0.block(simd, panel, block) }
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
        let levels = const { raised(Codebook::of(U::KIND).unwrap().levels, U::OFFSET) };
        let mut out = self.0.block(simd, panel, block);
        for w in 0..WORDS {
            out.words[w] = simd.translate(out.words[w], levels);
        }
        out
    }
}

const fn raised(levels: [i8; 16], offset: u8) -> [u8; 16] {
    let mut out = [0; 16];
    let mut code = 0;
    while code < 16 {
        out[code] = offset.wrapping_add_signed(levels[code]);
        code += 1;
    }
    out
}

#[inline(always)]
fn plain<S: Simd>(simd: S, words: [S::Vector; WORDS], scale: S::Vector) -> Block<S::Vector> {
    Block { words, scale, minimums: [simd.zero(); 2], halves: [simd.zero(); 2] }
}

#[inline(always)]
fn planes<S: Simd, const COUNT: usize>(simd: S, panel: Panel, first: usize) -> [[S::Vector; 4]; COUNT] {
    let mut planes = [[simd.zero(); 4]; COUNT];
    for i in 0..COUNT {
        planes[i] = panel.words(simd, first + i);
    }
    planes
}

#[inline(always)]
fn tail<S: Simd>(simd: S, panel: Panel, parts: Unit) -> [S::Vector; 3] {
    let mut words = [simd.zero(); 3];
    for i in 0..parts.tail_bytes / 4 {
        words[i] = panel.tail(simd, parts, i);
    }
    words
}

/// A plane of eight f16s.
#[inline(always)]
fn halves<S: Simd>(simd: S, panel: Panel, plane: usize) -> [S::Vector; GROUP_BLOCKS] {
    let words = panel.words(simd, plane);
    let mut scales = [simd.zero(); GROUP_BLOCKS];
    for w in 0..4 {
        [scales[2 * w], scales[2 * w + 1]] = simd.halves(words[w]);
    }
    scales
}

/// Eight upper halves of floats.
#[inline(always)]
fn upper_halves<S: Simd>(simd: S, words: [S::Vector; 4]) -> [S::Vector; GROUP_BLOCKS] {
    let mut floats = [simd.zero(); GROUP_BLOCKS];
    for w in 0..4 {
        floats[2 * w] = simd.shift_left(words[w], 16);
        floats[2 * w + 1] = simd.and(words[w], simd.splat(0xffff_0000));
    }
    floats
}

#[inline(always)]
fn nibbles<S: Simd>(simd: S, panel: Panel, parts: Unit, block: usize) -> [S::Vector; WORDS] {
    let packed = panel.words(simd, parts.plane(block));
    let mut words = [simd.zero(); WORDS];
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
pub fn field<S: Simd>(simd: S, bytes: S::Vector, from: usize, bits: usize, to: usize) -> S::Vector {
    let moved = if from > to { simd.shift_right(bytes, from - to) } else { simd.shift_left(bytes, to - from) };
    simd.and(moved, simd.splat((((1 << bits) - 1) << to) * 0x0101_0101))
}
