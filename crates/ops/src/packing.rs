//! F16 and BF16 matrices in under three quarters of their bytes, with every bit kept.
//!
//! A value has a *plain* byte, its sign and top 7 mantissa bits, and a *rank*: its exponent, with F16's low 3
//! mantissa bits above that. Most ranks in a row's group are its *base* plus a *code* of 3 bits. The others are
//! *exceptions*, whose codes mean nothing.
//!
//! A strip is its units, then a [`Header`] for each group and row, then a pool of exceptions in the same order, and
//! zeros up to a whole plane. In the terms of [`crate::layout`]:
//!
//! - A unit has 3 planes of codes for each 4 blocks, 6 in all, and then 2 plain planes for each block. A word in any
//!   of them serves the same word of several raw planes, so expanding moves nothing between lanes.
//! - A plain word holds one raw word's signs and mantissas where BF16 has them, and the next plane's rotated right
//!   by 8 bits.
//! - A block's codes are 12 bits in each half of a word, 3 for each raw plane. Three blocks have theirs at the bottom
//!   of a plane each, and the fourth has 4 bits at the top of each.
//! - An exception is its index in the group and its rank, a byte each.

use std::array::from_fn;

use bytemuck::{cast, pod_read_unaligned};
use outcore_formats::BlockType;

use crate::layout::{BLOCK, CELL, GROUP, GROUP_BLOCKS, PLANE, STRIP, Unit};

/// The parts of a packed unit.
pub const UNIT: Unit = Unit { head_planes: 6, block_words: 0, block_planes: 2, tail_bytes: 0, paired: false };
const HEADER_BYTES: usize = size_of::<Header>();
const EXCEPTION_BYTES: usize = 2;

const PLAIN: u32 = 0x807f_807f;
const SIGNS: u32 = 0x8000_8000;
/// Times a number of 16 bits, that number in each half of a word.
const BOTH: u32 = 0x0001_0001;
const CODES: u8 = 8;

/// How a matrix is packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    /// The room for exceptions in each strip.
    pub exceptions: usize,
}

impl Packing {
    #[inline]
    pub const fn suits(kind: BlockType) -> bool {
        matches!(kind, BlockType::F16 | BlockType::BF16)
    }

    #[inline]
    pub const fn strip_bytes(self, columns: usize) -> usize {
        (pool_start(columns) + self.exceptions * EXCEPTION_BYTES).next_multiple_of(PLANE)
    }
}

/// What a strip says of one row's group.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Header {
    /// The index in the pool of its first exception, little-endian.
    first: [u8; 3],
    pub base: u8,
    /// How many exceptions there are up to the end of each pair of blocks.
    ends: [u8; 4],
}

/// Some strip has more exceptions than there is room for, or than the format can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("these weights have more exceptions than their packing has room for")]
pub struct Overflow;

/// Where a strip's headers start, in bytes.
#[inline]
pub const fn headers_start(columns: usize) -> usize {
    (columns.div_ceil(GROUP) * UNIT.head_planes + columns / BLOCK * UNIT.block_planes) * PLANE
}

/// Where a strip's pool starts, in bytes.
const fn pool_start(columns: usize) -> usize {
    headers_start(columns) + columns.div_ceil(GROUP) * STRIP * HEADER_BYTES
}

/// The most exceptions in any strip of these whole rows, as GGUF stores them. `None` if they cannot be packed.
pub fn exceptions(kind: BlockType, columns: usize, rows: &[u8]) -> Option<usize> {
    if !Packing::suits(kind) {
        return None;
    }
    rows.chunks(STRIP * kind.bytes(columns)).try_fold(0, |most, strip| {
        let groups = strip.chunks_exact(kind.bytes(columns)).flat_map(|row| row.chunks(kind.bytes(GROUP)));
        let counts = groups.map(|group| u8::try_from(Ranks::of(kind, group).exceptions).ok().map(usize::from));
        Some(most.max(counts.sum::<Option<usize>>()?))
    })
}

/// Packs whole rows, as GGUF stores them, into the strips that fill `out`.
pub fn pack(kind: BlockType, columns: usize, packing: Packing, rows: &[u8], out: &mut [u8]) -> Result<(), Overflow> {
    assert!(Packing::suits(kind), "{kind} cannot be packed");
    let row_bytes = kind.bytes(columns);
    for (rows, strip) in rows.chunks(STRIP * row_bytes).zip(out.chunks_exact_mut(packing.strip_bytes(columns))) {
        strip.fill(0);
        let (units, rest) = strip.split_at_mut(headers_start(columns));
        let (headers, pool) = rest.split_at_mut(pool_start(columns) - headers_start(columns));
        let pool = &mut pool.as_chunks_mut().0[..packing.exceptions];
        let mut used = 0;
        for (group, unit) in units.chunks_mut(UNIT.bytes(GROUP_BLOCKS)).enumerate() {
            for (row, stored) in rows.chunks_exact(row_bytes).enumerate() {
                let stored = &stored[kind.bytes(group * GROUP)..kind.bytes(columns.min((group + 1) * GROUP))];
                let ranks = Ranks::of(kind, stored);
                u8::try_from(ranks.exceptions).map_err(|_| Overflow)?;
                let ends = ranks.list(pool.get_mut(used..used + ranks.exceptions).ok_or(Overflow)?);
                let header = Header { first: from_fn(|i| (used >> (8 * i)) as u8), base: ranks.base, ends };
                bytemuck::cast_slice_mut(headers)[group * STRIP + row] = header;
                used += ranks.exceptions;
                pack_cells(kind, stored, &ranks, unit.as_chunks_mut().0, row);
            }
        }
    }
    Ok(())
}

/// One row's group: its ranks, and the base that suits them.
struct Ranks {
    ranks: [u8; GROUP],
    length: usize,
    base: u8,
    exceptions: usize,
}

impl Ranks {
    /// With more exceptions than this, outliers or zeros may have misled the guess at a base.
    const SUSPECT: usize = 20;

    fn of(kind: BlockType, stored: &[u8]) -> Self {
        let mut all = [0; GROUP];
        let length = stored.len() / 2;
        let pairs = all.iter_mut().zip(stored.as_chunks().0.iter().map(|bytes| u16::from_le_bytes(*bytes)));
        let highest: u8 = if kind == BlockType::F16 {
            pairs.for_each(|(rank, value)| *rank = (value >> 10 & 31 | (value & 7) << 5) as u8);
            31
        } else {
            pairs.for_each(|(rank, value)| *rank = (value >> 7) as u8);
            255
        };
        let ranks = &all[..length];
        let misses = |base: u8| {
            let misses = |half: &[u8]| half.iter().map(|rank| u8::from(rank.wrapping_sub(base) >= CODES)).sum::<u8>();
            ranks.chunks(GROUP / 2).map(|half| usize::from(misses(half))).sum::<usize>()
        };
        let top = ranks.iter().map(|rank| rank & highest).fold(0, u8::max);
        let guesses = [1, 0].map(|above| top.saturating_sub(CODES - above)).map(|base| (misses(base), base));
        let mut best = guesses[0].min(guesses[1]);
        if best.0 > Self::SUSPECT {
            let mut counts = [0; 256];
            ranks.iter().for_each(|&rank| counts[usize::from(rank)] += 1);
            let windows = counts[..=usize::from(top.max(CODES - 1))].windows(CODES.into());
            best = windows
                .zip(0..=u8::MAX)
                .map(|(hits, base)| (length - hits.iter().sum::<usize>(), base))
                .fold(best, Ord::min);
        }
        Self { ranks: all, length, base: best.1, exceptions: best.0 }
    }

    /// Fills `out` with the exceptions, and returns their ends.
    fn list(&self, out: &mut [[u8; EXCEPTION_BYTES]]) -> [u8; 4] {
        let mut flags = [0; GROUP];
        let mut count = 0;
        for (flag, rank) in flags.iter_mut().zip(&self.ranks[..self.length]) {
            *flag = u8::from(rank.wrapping_sub(self.base) >= CODES);
        }
        from_fn(|pair| {
            // The product gathers the low bits of eight bytes in its top byte.
            let gather =
                |at| (u64::from_le_bytes(flags.as_chunks().0[at]).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
            let mut left = u64::from_le_bytes(from_fn(|eight| gather(8 * pair + eight)));
            while left != 0 {
                let index = 2 * BLOCK * pair + left.trailing_zeros() as usize;
                out[count] = [index as u8, self.ranks[index]];
                (count, left) = (count + 1, left & (left - 1));
            }
            count as u8
        })
    }
}

fn pack_cells(kind: BlockType, stored: &[u8], ranks: &Ranks, cells: &mut [[u8; CELL]], row: usize) {
    // Flat loops vectorize, which more than pays for joining each cell with the next when only half are wanted.
    let mut plain = [0; GROUP / 2 + 4];
    let mut joined = [0; GROUP / 2];
    let shift = if kind == BlockType::F16 { 3 } else { 0 };
    for (plain, word) in plain.iter_mut().zip(stored.as_chunks().0.iter().map(|bytes| u32::from_le_bytes(*bytes))) {
        *plain = word >> shift & PLAIN & !SIGNS | word & SIGNS;
    }
    for (w, joined) in joined.iter_mut().enumerate() {
        *joined = plain[w] | plain[w + 4].rotate_right(8);
    }
    for (plane, cell) in joined[..stored.len() / 4].as_chunks::<4>().0.iter().step_by(2).enumerate() {
        cells[(UNIT.head_planes + plane) * STRIP + row] = cast(*cell);
    }
    let mut codes = [0; GROUP];
    for (code, rank) in codes.iter_mut().zip(&ranks.ranks) {
        *code = u16::from(rank.wrapping_sub(ranks.base) % CODES);
    }
    for (half, codes) in codes.as_chunks::<{ 4 * BLOCK }>().0.iter().enumerate() {
        let block =
            |b: usize, i: usize| (0..4).fold(0, |bits, plane| bits | codes[b * BLOCK + 8 * plane + i] << (3 * plane));
        let fourth: [u16; 8] = from_fn(|i| block(3, i));
        for b in 0..3 {
            cells[(3 * half + b) * STRIP + row] =
                cast(from_fn::<u16, 8, _>(|i| block(b, i) | fourth[i] >> (4 * b) << 12));
        }
    }
}

/// The words of a plane.
pub type Plane = [u32; PLANE / 4];
/// Room for a raw unit of 16-bit values.
pub type RawUnit = [[Plane; 4]; GROUP_BLOCKS];

/// Writes the raw unit of one group of a packed strip.
pub fn expand(kind: BlockType, columns: usize, strip: &[u8], group: usize, out: &mut RawUnit) {
    let blocks = GROUP_BLOCKS.min(columns / BLOCK - group * GROUP_BLOCKS);
    let planes = strip[group * UNIT.bytes(GROUP_BLOCKS)..][..UNIT.bytes(blocks)].as_chunks::<PLANE>().0;
    let bases: Plane = from_fn(|w| (u32::from(headers(columns, strip, group)[w / 4].base) * BOTH) << 7);
    for (block, out) in out[..blocks].iter_mut().enumerate() {
        let mut codes: Plane = pod_read_unaligned(&planes[block / 4 * 3 + block % 4 % 3]);
        if block % 4 == 3 {
            let [second, third]: [Plane; 2] = pod_read_unaligned(planes[block / 4 * 3 + 1..][..2].as_flattened());
            for w in 0..codes.len() {
                codes[w] =
                    codes[w] >> 12 & (0xf * BOTH) | second[w] >> 8 & (0xf0 * BOTH) | third[w] >> 4 & (0xf00 * BOTH);
            }
        }
        let plain = &planes[UNIT.plane(block)..][..2];
        let [low, high]: [Plane; 2] = pod_read_unaligned(plain.as_flattened());
        for (w, code) in codes.into_iter().enumerate() {
            out[0][w] = raw_word(kind, low[w], code << 7, bases[w]);
            out[1][w] = raw_word(kind, low[w].rotate_left(8), code << 4, bases[w]);
            out[2][w] = raw_word(kind, high[w], code << 1, bases[w]);
            out[3][w] = raw_word(kind, high[w].rotate_left(8), code >> 2, bases[w]);
        }
    }
    restore_exceptions(kind, columns, strip, group, out);
}

/// The headers of a group's rows.
#[inline(always)]
pub fn headers(columns: usize, strip: &[u8], group: usize) -> &[Header; STRIP] {
    bytemuck::from_bytes(&strip[headers_start(columns)..].as_chunks::<{ STRIP * HEADER_BYTES }>().0[group])
}

/// The last step of [`expand`].
#[inline(always)]
pub fn restore_exceptions(kind: BlockType, columns: usize, strip: &[u8], group: usize, out: &mut RawUnit) {
    // One loop takes all rows, since the end of each row's own would be mispredicted. Most rows have under `SHORT`.
    const SHORT: usize = 16;
    let headers = headers(columns, strip, group);
    let mut rows = [0; STRIP * GROUP];
    let mut count = 0;
    for (row, header) in (0_u8..).zip(headers) {
        let own = usize::from(header.ends[3]);
        rows[count..][..SHORT].fill(row);
        if own > SHORT {
            rows[count..][..own].fill(row);
        }
        count += own;
    }
    let [low, middle, high] = headers[0].first;
    let pool = strip[pool_start(columns)..].as_chunks::<EXCEPTION_BYTES>().0;
    let exceptions = &pool[u32::from_le_bytes([low, middle, high, 0]) as usize..][..count];
    let values: &mut [u16; STRIP * GROUP] = bytemuck::cast_mut(out);
    for (&[index, rank], &row) in exceptions.iter().zip(&rows) {
        let index = usize::from(index);
        let rank = u16::from(rank);
        let value = &mut values[(index / 8 * STRIP + usize::from(row) % STRIP) * 8 + index % 8];
        let (bits, mask) = if kind == BlockType::F16 { (rank << 10 | rank >> 5, 0x7c07) } else { (rank << 7, 0x7f80) };
        *value = *value & !mask | bits & mask;
    }
}

/// `codes` and `bases` are where BF16 has its exponents.
#[inline(always)]
fn raw_word(kind: BlockType, plain: u32, codes: u32, bases: u32) -> u32 {
    let exponents = (codes & (0x380 * BOTH)) + bases;
    if kind == BlockType::F16 {
        (plain & PLAIN & !SIGNS | exponents) << 3 | plain & SIGNS
    } else {
        plain & PLAIN | exponents
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;
    use crate::Random;
    use crate::layout;

    const KINDS: [BlockType; 2] = [BlockType::F16, BlockType::BF16];

    /// Bell-shaped weights that were trained as BF16.
    fn trained(kind: BlockType, count: usize) -> Vec<u16> {
        let mut random = Random(11);
        let weights = (0..count).map(|_| bf16::from_f32((0..12).map(|_| random.signed()).sum::<f32>() * 0.01));
        weights
            .map(|x| if kind == BlockType::F16 { f16::from_f32(x.to_f32()).to_bits() } else { x.to_bits() })
            .collect()
    }

    /// Checks that the least room is exactly enough, and that expanding gives the raw strips.
    fn round_trip(kind: BlockType, columns: usize, values: &[u16]) -> Packing {
        let stored = bytemuck::cast_slice(values);
        let strips = values.len().div_ceil(STRIP * columns);
        let packing = Packing { exceptions: exceptions(kind, columns, stored).unwrap() };
        let mut packed = vec![0xff; strips * packing.strip_bytes(columns)];
        if let Some(exceptions) = packing.exceptions.checked_sub(1) {
            assert_eq!(pack(kind, columns, Packing { exceptions }, stored, &mut packed), Err(Overflow));
        }
        pack(kind, columns, packing, stored, &mut packed).unwrap();
        let mut raw = vec![0xff; strips * layout::strip_bytes(kind, columns)];
        layout::repack(kind, columns, stored, &mut raw);
        for (packed, raw) in packed.chunks(packed.len() / strips).zip(raw.chunks(raw.len() / strips)) {
            for (group, expected) in raw.chunks(size_of::<RawUnit>()).enumerate() {
                let mut unit = RawUnit::default();
                expand(kind, columns, packed, group, &mut unit);
                assert!(bytemuck::bytes_of(&unit).starts_with(expected), "{kind}, {columns} columns, group {group}");
            }
        }
        packing
    }

    #[test]
    fn every_pattern_survives() {
        for kind in KINDS {
            // In order, nearly all that can have a code have one. Scattered, most are exceptions.
            for step in [1, 40503] {
                round_trip(kind, 512, &(0..=u16::MAX).map(|bits| bits.wrapping_mul(step)).collect::<Vec<_>>());
            }
        }
    }

    /// `PROPTEST_CASES` makes the search longer, as for the other parsers.
    #[test]
    fn any_mixture_of_weights_and_odd_bits_survives_or_is_refused() {
        let cases = std::env::var("PROPTEST_CASES").map_or(256, |cases| cases.parse().unwrap());
        let pools = KINDS.map(|kind| trained(kind, 1 << 15));
        let mut packed = 0;
        for mut random in (0..cases).map(Random) {
            let which = random.below(2);
            let columns = BLOCK * (1 + random.below(20));
            let mut values = pools[which][random.below(4096)..][..columns * (1 + random.below(40))].to_vec();
            for _ in 0..random.below(12) {
                let start = random.below(values.len());
                let mask = random.bits() as u16;
                let odd = random.bits() as u16;
                let odd = [0, 0x8000, 0x7c00, 0x7f80, 0xffff, odd][random.below(6)];
                let run = values.iter_mut().skip(start).step_by(1 + random.below(3)).take(1 << random.below(11));
                let mask = [0, mask][random.below(2)];
                run.for_each(|value| *value = odd ^ (random.bits() as u16 & mask));
            }
            if exceptions(KINDS[which], columns, bytemuck::cast_slice(&values)).is_some() {
                round_trip(KINDS[which], columns, &values);
                packed += 1;
            }
        }
        assert!(packed > cases / 2);
    }

    #[test]
    fn short_groups_and_ragged_strips() {
        for kind in KINDS {
            for blocks in 1..=17 {
                round_trip(kind, blocks * BLOCK, &trained(kind, blocks * BLOCK * (blocks + 2)));
            }
        }
    }

    #[test]
    fn trained_weights_take_under_73_percent() {
        for kind in KINDS {
            let packing = round_trip(kind, 4096, &trained(kind, 4096 * 64));
            assert!(packing.strip_bytes(4096) * 100 < layout::strip_bytes(kind, 4096) * 73, "{kind}: {packing:?}");
        }
    }

    #[test]
    fn outliers_and_zeros_cost_only_themselves() {
        for kind in KINDS {
            let mut row = [0x2c00; GROUP];
            row[..40].fill(0);
            row[100..103].fill(0x7800);
            assert_eq!(round_trip(kind, GROUP, &row).exceptions, 43);
            assert_eq!(round_trip(kind, GROUP, &[0; GROUP]).exceptions, 0);
        }
    }

    #[test]
    fn what_the_format_cannot_hold_is_refused() {
        let mut row = [0x3c01_u16; GROUP];
        let packing = Packing { exceptions: 1000 };
        let stored = bytemuck::cast_slice(&row);
        let mut out = vec![0; packing.strip_bytes(GROUP)];
        assert_eq!(exceptions(BlockType::F16, GROUP, stored), None);
        assert_eq!(exceptions(BlockType::F32, GROUP / 2, stored), None);
        assert_eq!(pack(BlockType::F16, GROUP, packing, stored, &mut out), Err(Overflow));
        row[9] = 0x3c00;
        assert_eq!(round_trip(BlockType::F16, GROUP, &row).exceptions, 255);
    }
}
