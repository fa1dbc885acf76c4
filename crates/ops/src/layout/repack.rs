//! From a file's rows to strips.

use std::array::from_fn;

use outcore_formats::BlockType::{self, *};
use outcore_formats::{E4M3_UNIT, Grid};

use super::{BLOCK, CELL, GROUP, GROUP_BLOCKS, PLANE, Row, STRIP, Unit, short, strip_bytes, word};

/// MXFP4's exponent for a scale of 2^-40. Smaller ones become zero, or sums could be subnormal, which GPUs may flush.
const LEAST_EXPONENT: u8 = 128 - 40;
/// The same limit for the scales that are F32 or BF16.
const LEAST_SCALE: f32 = 1.0 / (1_u64 << 40) as f32;

/// Rearranges whole rows, as GGUF stores them, into the strips that fill `out`.
pub fn repack(kind: BlockType, columns: usize, rows: &[u8], out: &mut [u8]) {
    let row_bytes = kind.bytes(columns);
    let parts = Unit::of(kind);
    for (rows, strip) in rows.chunks(STRIP * row_bytes).zip(out.chunks_exact_mut(strip_bytes(kind, columns))) {
        strip.fill(0);
        for (row, stored) in rows.chunks_exact(row_bytes).enumerate() {
            for (group, unit) in stored.chunks(kind.bytes(GROUP)).zip(strip.chunks_mut(parts.bytes(GROUP_BLOCKS))) {
                repack_group(kind, group, Row { parts, row, unit_bytes: unit.len() }, unit);
            }
        }
    }
}

fn repack_group(kind: BlockType, group: &[u8], at: Row, unit: &mut [u8]) {
    // Where the file has the head, the words of the tail, and the factor, if these stay as they are.
    let (head, tail, factor) = match kind {
        Q2_K => (Some(0), Some(80..84), None),
        Q3_K => (None, Some(96..108), Some(108)),
        Q4_K | Q5_K => (Some(0), None, None),
        Q6_K => (Some(192), None, Some(208)),
        IQ1_S => (Some(34), None, Some(0)),
        IQ1_M => (Some(32), Some(48..56), None),
        IQ2_XS | IQ3_S => (None, Some(66..74), Some(0)),
        IQ2_XXS | IQ2_S | IQ3_XXS => (None, None, Some(0)),
        IQ4_XS => (None, Some(0..8), None),
        _ => (None, None, None),
    };
    let mut put = |at: usize, bytes: &[u8]| unit[at..][..bytes.len()].copy_from_slice(bytes);
    head.into_iter().for_each(|from| put(at.cell(0), &group[from..][..CELL]));
    group[tail.unwrap_or(0..0)].chunks_exact(4).enumerate().for_each(|(i, word)| put(at.tail(4 * i), word));
    factor.into_iter().for_each(|from| put(at.factor(), &group[from..][..2]));

    let blocks = 0..GROUP_BLOCKS;
    let bytes = |from: usize, count: usize| &group[from..][..count];
    match kind {
        F32 | F16 | BF16 => group.chunks_exact(CELL).enumerate().for_each(|(plane, cell)| put(at.cell(plane), cell)),
        Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q8_0 | IQ4_NL | MXFP4 => {
            for (block, stored) in group.chunks_exact(kind.bytes(BLOCK)).enumerate() {
                let (head, body) = stored.split_at(stored.len() - at.parts.block_planes * CELL);
                body.chunks_exact(CELL).enumerate().for_each(|(i, cell)| put(at.body(block) + i * PLANE, cell));
                let (halves, rest) = head.split_at(2 * at.parts.head_planes);
                halves.chunks_exact(2).enumerate().for_each(|(plane, half)| put(at.cell(plane) + 2 * block, half));
                if kind == MXFP4 {
                    put(at.tail(block), &[if rest[0] < LEAST_EXPONENT { 0 } else { rest[0] - 1 }]);
                } else if !rest.is_empty() {
                    let fifths = word(rest, 0);
                    put(at.single(block), &(0..8).map(|w| spread(fifths >> (4 * w)) << w).sum::<u32>().to_le_bytes());
                }
            }
        }
        // Values from -1 to 2 are negated, with their scale, and so have the range of two signed bits.
        Q2_0 => {
            for (pair, stored) in group.as_chunks::<18>().0.iter().enumerate() {
                put(at.tail(2 * pair), &(short(stored, 0) ^ 0x8000).to_le_bytes());
                put(at.body(2 * pair), &paired_body(&stored[2..]).map(|byte| !byte));
            }
        }
        Q4_BF16 => {
            for (block, stored) in group.as_chunks::<18>().0.iter().enumerate() {
                put(at.cell(0) + 2 * block, &kept_scale(u32::from(short(stored, 0)) << 16, 1.0)[2..]);
                put(at.body(block), &stored[2..]);
            }
        }
        INT4_G32 | INT4_G64 | INT4_G128 | INT4_F32 => {
            for (block, stored) in group.as_chunks::<21>().0.iter().enumerate() {
                let scale = kept_scale(word(stored, 0), 1.0);
                let (upper_half, zero_point) = at.scale_and_zero_point(kind, block);
                put(upper_half, &scale[2..]);
                put(zero_point, &[scale[1] & 0xe0 | stored[4]]);
                if kind == INT4_F32 {
                    put(at.cell(1) + 2 * block, &scale[..2]);
                }
                put(at.body(block), &stored[5..]);
            }
        }
        NVFP4 => {
            put(at.tail(0), &kept_scale(word(group, 0), E4M3_UNIT / 2.0));
            for (pair, stored) in group.as_chunks::<40>().0.iter().enumerate() {
                let scales = word(stored, 1).to_le_bytes().map(|scale| if scale == 0x7f { 0 } else { scale & 0x7f });
                put(at.cell(0) + 4 * pair, &scales);
                for (side, codes) in stored[8..].as_chunks::<CELL>().0.iter().enumerate() {
                    let nibble = |half: usize, i: usize| codes[8 * half + i % 8] >> (i / 8 * 4) & 15;
                    put(at.body(2 * pair + side), &from_fn::<_, CELL, _>(|i| nibble(0, i) | nibble(1, i) << 4));
                }
            }
        }
        F8_E4M3 => {
            for (index, span) in group.chunks(kind.bytes(kind.span())).enumerate() {
                let mut has_nan = false;
                for (block, stored) in (4 * index..).zip(span.as_chunks::<36>().0) {
                    has_nan |= stored[4..].iter().fold(false, |found, code| found | (code & 0x7f == 0x7f));
                    put(at.body(block), &stored[4..][..CELL]);
                    put(at.body(block) + PLANE, &stored[4 + CELL..]);
                }
                // Kernels would read the code as a number.
                put(at.tail(4 * index), &kept_scale(word(span, 0), if has_nan { f32::NAN } else { E4M3_UNIT }));
            }
        }
        Q2_K => blocks.for_each(|block| put(at.double(block), &pairs(&group[16..], block))),
        Q3_K => blocks.for_each(|block| {
            put(at.single(block), &top_bits(group, block));
            put(at.double(block), &pairs(&group[32..], block));
        }),
        Q4_K | Q5_K => blocks.for_each(|block| {
            put(at.body(block), &nibbles(&group[group.len() - 128 + block / 2 * 32..], block % 2 * 4));
            if kind == Q5_K {
                put(at.single(block), &top_bits(&group[16..], block));
            }
        }),
        Q6_K => blocks.for_each(|block| {
            put(at.body(block), &nibbles(&group[block / 4 * 64 + block % 2 * 32..], block % 4 / 2 * 4));
            put(at.double(block), &pairs(&group[128..], block));
        }),
        IQ1_S => blocks.for_each(|block| put(at.single(block), bytes(2 + 4 * block, 4))),
        IQ1_M => blocks.for_each(|block| put(at.single(block), bytes(4 * block, 4))),
        IQ2_XXS => blocks.for_each(|block| {
            put(at.double(block), bytes(2 + 8 * block, 4));
            put(at.double(block) + 4, &sevens(word(&group[6..], 2 * block)));
        }),
        IQ2_XS => blocks.for_each(|block| {
            let shorts: [u32; 4] = from_fn(|k| short(&group[2..], 4 * block + k).into());
            let rest = (0..4).map(|k| shorts[k] >> 9 << (7 * k) | (shorts[k] >> 8 & 1) << (28 + k)).sum();
            put(at.double(block), &shorts.map(|short| short as u8));
            put(at.double(block) + 4, &sevens(rest));
        }),
        IQ2_S => blocks.for_each(|block| {
            put(at.cell(0) + 2 * block, &[group[66 + block], group[74 + block]]);
            put(at.double(block), bytes(2 + 4 * block, 4));
            put(at.double(block) + 4, &signs(word(&group[34..], block), 8).to_le_bytes());
        }),
        IQ3_XXS => blocks.for_each(|block| {
            put(at.double(block), bytes(2 + 8 * block, 8));
            put(at.single(block), &sevens(word(&group[66..], block)));
        }),
        IQ3_S => {
            put(at.tail(8), bytes(106, 4));
            for block in blocks {
                put(at.double(block), bytes(2 + 8 * block, 8));
                put(at.single(block), &signs(word(&group[74..], block), 8).to_le_bytes());
            }
        }
        IQ4_XS => blocks.for_each(|block| put(at.body(block), bytes(8 + CELL * block, CELL))),
    }
}

/// The bytes of the scale for whole numbers of `unit`, from the bits of an F32.
#[inline]
fn kept_scale(bits: u32, unit: f32) -> [u8; 4] {
    let scale = f32::from_bits(bits) * unit;
    if scale.abs() < LEAST_SCALE { [0; 4] } else { scale.to_le_bytes() }
}

/// Moves each of the four lowest bits to the bottom of a byte.
#[inline]
fn spread(bits: u32) -> u32 {
    ((bits & 15) * 0x0020_4081) & 0x0101_0101
}

/// A word of signs, from `count` consecutive bits for each eight values.
#[inline]
fn signs(stored: u32, count: usize) -> u32 {
    let eight = |bits: u32| spread(bits) | spread(bits >> 4) << Grid::shift(4);
    (0..4).map(|k| eight(stored >> (count * k) & ((1 << count) - 1)) << k).sum()
}

/// The same from four times seven bits, and the spare nibble above them.
#[inline]
fn sevens(stored: u32) -> [u8; 4] {
    (signs(stored, 7) | stored >> 28 << 28).to_le_bytes()
}

/// A block's single, from 32 bytes that all blocks share.
#[inline]
fn top_bits(bytes: &[u8], block: usize) -> [u8; 4] {
    (0..8).map(|w| (word(&bytes[..BLOCK], w) >> block & 0x0101_0101) << w).sum::<u32>().to_le_bytes()
}

/// The K types keep a block's low bits in one nibble of 32 bytes.
#[inline]
fn nibbles(bytes: &[u8], shift: usize) -> [u8; CELL] {
    let bytes = &bytes[..BLOCK];
    from_fn(|i| (bytes[i] >> shift & 15) | (bytes[i + 16] >> shift << 4))
}

/// The body of two blocks, from 64 pairs of bits in order.
#[inline]
fn paired_body(bytes: &[u8]) -> [u8; CELL] {
    // Each word gets a byte from each half block, and is then a matrix of four by four pairs, which is transposed.
    let swap = |bits: u32, mask: u32, shift: u32| {
        let differing = (bits ^ bits >> shift) & mask;
        bits ^ differing ^ differing << shift
    };
    let gathered = |w: usize| u32::from_le_bytes([bytes[w], bytes[8 + w], bytes[4 + w], bytes[12 + w]]);
    bytemuck::cast::<[u32; 4], _>(from_fn(|w| swap(swap(gathered(w), 0x00cc_00cc, 6), 0x0000_f0f0, 12)))
}

/// A block's double, from 64 bytes in which four blocks share each 32.
#[inline]
fn pairs(bytes: &[u8], block: usize) -> [u8; 8] {
    let bytes = &bytes[block / 4 * 32..][..BLOCK];
    let four = |w: usize| u64::from(word(bytes, w) >> (block % 4 * 2) & 0x0303_0303) << (w / 4 * 32 + w % 4 * 2);
    (0..8).map(four).sum::<u64>().to_le_bytes()
}
