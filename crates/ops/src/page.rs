//! The bytes of KV, which are the same in every tier and for every back end.
//!
//! A page holds 16 positions of some layers. A layer holds, for each KV head, two *sides*: keys and then
//! values. A side is a list of *cells* of 8 values, in the order `[size / 8][position]`. Latent attention has
//! only keys, whose first cells are its values.
//!
//! A quantized side has signed integers in its cells, from the low bits up. They are followed by an f16 scale for each
//! 32 values, in the order `[size / 64][position][2]`. A scale has so few significant bits that each of its multiples
//! is an f16, so no device rounds when it reads one.

use std::fmt;
use std::ops::Range;

use half::f16;

use crate::layout::{BLOCK, PAGE};
use crate::scalar::math::{ROUNDER, reciprocal, to_half};

/// How keys or values are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(non_camel_case_types)] // the names that users know
pub enum KvType {
    #[default]
    F16,
    Q8_0,
    Q4_0,
}

impl fmt::Display for KvType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The bytes of two scales.
const PAIR: usize = 4;

impl KvType {
    pub const ALL: [Self; 3] = [Self::F16, Self::Q8_0, Self::Q4_0];

    /// The bits of a value, and so the bytes of a cell.
    #[inline]
    pub const fn bits(self) -> usize {
        match self {
            Self::F16 => 16,
            Self::Q8_0 => 8,
            Self::Q4_0 => 4,
        }
    }

    #[inline]
    const fn scale_pairs(self, size: usize) -> usize {
        if matches!(self, Self::F16) { 0 } else { size.div_ceil(2 * BLOCK) }
    }

    #[inline]
    const fn side_bytes(self, size: usize) -> usize {
        PAGE * (size / 8 * self.bits() + self.scale_pairs(size) * PAIR)
    }

    /// Where a side keeps a position's cell.
    #[inline]
    const fn cell(self, cell: usize, position: usize) -> usize {
        (cell * PAGE + position % PAGE) * self.bits()
    }

    #[inline]
    const fn scales(self, size: usize, pair: usize, position: usize) -> usize {
        self.cell(size / 8, 0) + (pair * PAGE + position % PAGE) * PAIR
    }

    /// Q8_0 rounds its scale up to 4 bits. Q4_0 rounds its to 8, and gives the largest value the level -8.
    fn quantize(self, block: &[f16; BLOCK]) -> (f16, [i32; BLOCK]) {
        let extreme = block.iter().map(|x| x.to_bits().rotate_left(1)).fold(0, u16::max);
        let size = f16::from_bits(extreme >> 1).to_f32();
        let (bits, negative, low, high) = match self {
            Self::Q4_0 => (((to_half(size * 0.125).to_bits() + 4) & !7).min(0x6ff8), extreme & 1 == 0, -8, 7),
            _ => (((to_half(size * (1.0 / 127.0)).to_bits() + 0x7f) & !0x7f).min(0x6000), false, -127, 127),
        };
        let inverse = if bits == 0 { 0.0 } else { reciprocal(f16::from_bits(bits).to_f32()) };
        let inverse = if negative { -inverse } else { inverse };
        let level = |x: f16| (x.to_f32() * inverse + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
        (f16::from_bits(bits | u16::from(negative) << 15), block.map(|x| level(x).clamp(low, high)))
    }
}

/// Where an f16 side keeps one number: an index of f16s.
#[inline]
pub const fn index(position: usize, dimension: usize) -> usize {
    (dimension / 8 * PAGE + position % PAGE) * 8 + dimension % 8
}

/// One KV head's part of a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeadFormat {
    /// A multiple of 32, if a side is quantized.
    pub size: usize,
    /// As [`crate::Heads::latent`].
    pub latent: Option<usize>,
    pub types: [KvType; 2],
}

impl HeadFormat {
    #[inline]
    pub const fn bytes(self) -> usize {
        self.side(self.sides() - 1).end
    }

    #[inline]
    pub const fn sides(self) -> usize {
        if self.latent.is_some() { 1 } else { 2 }
    }

    #[inline]
    pub fn value_size(self) -> usize {
        self.latent.unwrap_or(self.size)
    }

    /// The f16s that [`Self::expand`] writes.
    #[inline]
    pub const fn halves(self) -> usize {
        self.sides() * PAGE * self.size
    }

    #[inline]
    pub fn is_plain(self) -> bool {
        self.types == [KvType::F16; 2]
    }

    #[inline]
    const fn side(self, side: usize) -> Range<usize> {
        let start = side * self.types[0].side_bytes(self.size);
        start..start + self.types[side].side_bytes(self.size)
    }

    /// Gives `put` the bytes of one position's key or value, piece by piece, each with its offset.
    #[inline]
    pub fn store(self, side: usize, position: usize, halves: &[f16], mut put: impl FnMut(usize, &[u8])) {
        let kind = self.types[side];
        let start = self.side(side).start;
        if kind == KvType::F16 {
            let cells = halves.as_chunks::<8>().0.iter().enumerate();
            return cells.for_each(|(cell, it)| put(start + kind.cell(cell, position), bytemuck::bytes_of(it)));
        }
        for (pair, blocks) in halves.as_chunks().0.chunks(2).enumerate() {
            let mut scales = [f16::ZERO; 2];
            for (index, block) in blocks.iter().enumerate() {
                let levels;
                (scales[index], levels) = kind.quantize(block);
                for (cell, levels) in (8 * pair + 4 * index..).zip(levels.as_chunks::<8>().0) {
                    let add = |word: u64, &level: &i32| word << kind.bits() | level as u64 & ((1 << kind.bits()) - 1);
                    put(start + kind.cell(cell, position), &levels.iter().rfold(0, add).to_le_bytes()[..kind.bits()]);
                }
            }
            put(start + kind.scales(self.size, pair, position), bytemuck::bytes_of(&scales));
        }
    }

    /// Writes a head's part of a page as it would be with f16 sides. `narrow` is given only values that are f16s.
    #[inline(always)]
    pub fn expand(self, head: &[u8], out: &mut [f16], narrow: impl Fn([f32; 8]) -> [f16; 8]) {
        for (side, out) in out.chunks_exact_mut(PAGE * self.size).enumerate() {
            let kind = self.types[side];
            let bytes = &head[self.side(side)];
            if kind == KvType::F16 {
                bytemuck::cast_slice_mut(out).copy_from_slice(bytes);
                continue;
            }
            for (block, out) in out.as_chunks_mut::<8>().0.as_chunks_mut::<{ 4 * PAGE }>().0.iter_mut().enumerate() {
                let mut scales = [0.0; PAGE];
                let pairs = bytes[kind.scales(self.size, block / 2, 0)..].as_chunks::<PAIR>().0;
                for (scale, pair) in scales.iter_mut().zip(pairs) {
                    *scale = f16::from_le_bytes(pair.as_chunks().0[block % 2]).to_f32_const();
                }
                let cells = &bytes[kind.cell(4 * block, 0)..];
                for (at, out) in out.iter_mut().enumerate() {
                    let levels: [i32; 8] = if kind == KvType::Q8_0 {
                        cells.as_chunks::<8>().0[at].map(|byte| i32::from(byte as i8))
                    } else {
                        let word = i32::from_le_bytes(cells.as_chunks().0[at]);
                        std::array::from_fn(|index| word << (28 - 4 * index) >> 28)
                    };
                    *out = narrow(levels.map(|level| level as f32 * scales[at % PAGE]));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Random;

    #[test]
    fn a_stored_value_comes_back_within_a_level_and_is_exactly_an_f16() {
        let mut random = Random(1);
        for case in 0..600 {
            let types = [(); 2].map(|()| KvType::ALL[random.below(3)]);
            let latent = (case % 4 == 0).then_some(BLOCK / 2);
            let format = HeadFormat { size: BLOCK * (1 + random.below(4)), latent, types };
            let range = [1e-6, 0.01, 3.0, 900.0, 1e6][case % 5];
            let halves: Vec<f16> = (0..format.halves()).map(|_| to_half(random.signed() * range)).collect();
            let mut head = vec![0; format.bytes()];
            let mut writes = vec![0; format.bytes()];
            for (row, halves) in halves.chunks(format.size).enumerate() {
                format.store(row / PAGE, row, halves, |at, bytes| {
                    head[at..][..bytes.len()].copy_from_slice(bytes);
                    writes[at..][..bytes.len()].iter_mut().for_each(|count| *count += 1);
                });
            }
            assert!(writes.iter().all(|&count| count == 1));
            let mut out = vec![f16::NAN; halves.len()];
            let exactly = |x: f32| Some(f16::from_f32(x)).filter(|half| half.to_f32() == x).unwrap();
            format.expand(&head, &mut out, |floats| floats.map(exactly));
            for (at, stored) in halves.iter().enumerate() {
                let row = at / format.size;
                let dimension = at % format.size;
                let found = out[row / PAGE * PAGE * format.size + index(row, dimension)].to_f32();
                let level = [0.0, 1.0 / 127.0, 1.04 / 8.0][types[row / PAGE] as usize] * range.min(65504.0) + 4e-6;
                assert!((found - stored.to_f32()).abs() <= level, "{format:?}: {stored} came back as {found}");
            }
        }
    }
}
