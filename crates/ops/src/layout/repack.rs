//! From a file's rows to strips.

use std::array::from_fn;

use outcore_formats::BlockType;

use super::{BLOCK, CELL, GROUP, GROUP_BLOCKS, PLANE, Row, STRIP, Unit, strip_bytes, word};

/// MXFP4's exponent for a scale of 2^-40. Smaller ones become zero, or sums could be subnormal, which GPUs may flush.
const LEAST_EXPONENT: u8 = 128 - 40;

/// Rearranges whole rows, as GGUF stores them, into the strips that fill `out`.
pub fn repack(kind: BlockType, columns: usize, rows: &[u8], out: &mut [u8]) {
    let (row_bytes, parts) = (kind.bytes(columns), Unit::of(kind));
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
    use BlockType::*;
    let mut put = |at: usize, bytes: &[u8]| unit[at..][..bytes.len()].copy_from_slice(bytes);
    match kind {
        F32 | F16 | BF16 => group.chunks_exact(CELL).enumerate().for_each(|(plane, cell)| put(at.cell(plane), cell)),
        Q4_0 | Q5_0 | Q8_0 | MXFP4 => {
            for (block, stored) in group.chunks_exact(kind.bytes(BLOCK)).enumerate() {
                let (head, body) = stored.split_at(stored.len() - at.parts.block_planes * CELL);
                body.chunks_exact(CELL).enumerate().for_each(|(i, cell)| put(at.body(block) + i * PLANE, cell));
                match kind {
                    MXFP4 => put(at.tail(block), &[if head[0] < LEAST_EXPONENT { 0 } else { head[0] - 1 }]),
                    _ => put(at.cell(0) + 2 * block, &head[..2]),
                }
                if kind == Q5_0 {
                    let bit = |i: usize| u32::from(head[2 + i / 8] >> (i % 8) & 1) << (i % 4 * 8 + i / 4);
                    put(at.single(block), &(0..BLOCK).map(bit).sum::<u32>().to_le_bytes());
                }
            }
        }
        Q4_K => {
            put(at.cell(0), &group[..CELL]);
            for block in 0..GROUP_BLOCKS {
                put(at.body(block), &nibbles(&group[CELL + block / 2 * 32..], block % 2 * 4));
            }
        }
        Q6_K => {
            put(at.cell(0), &group[192..208]);
            put(at.factor(), &group[208..210]);
            for block in 0..GROUP_BLOCKS {
                put(at.body(block), &nibbles(&group[block / 4 * 64 + block % 2 * 32..], block % 4 / 2 * 4));
                put(at.double(block), &pairs(&group[128..], block));
            }
        }
    }
}

/// The K types keep a block's low bits in one nibble of 32 bytes.
#[inline]
fn nibbles(bytes: &[u8], shift: usize) -> [u8; CELL] {
    let bytes = &bytes[..BLOCK];
    from_fn(|i| (bytes[i] >> shift & 15) | (bytes[i + 16] >> shift << 4))
}

/// A block's double, from 64 bytes in which four blocks share each 32.
#[inline]
fn pairs(bytes: &[u8], block: usize) -> [u8; 8] {
    let bytes = &bytes[block / 4 * 32..][..BLOCK];
    let four = |w: usize| u64::from(word(bytes, w) >> (block % 4 * 2) & 0x0303_0303) << (w / 4 * 32 + w % 4 * 2);
    (0..8).map(four).sum::<u64>().to_le_bytes()
}
