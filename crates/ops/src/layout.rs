//! The bytes of weights, which are the same in every tier and for every back end.
//!
//! A matrix is a list of *strips* of 8 rows. A strip is a list of *units*, one for each *group* of 256 inputs; the
//! last may have fewer than 8 *blocks* of 32. A unit is a list of *planes*, and a plane is a *cell* of 16 bytes for
//! each row, so that eight GPU threads, or one SIMD register pair, read 128 consecutive bytes.
//!
//! | Type | Header planes | Planes for each block | Tail |
//! |---|---|---|---|
//! | F32, F16, BF16 | | its values in order: 8 planes, or 4 | |
//! | Q8_0 | 8 f16 scales | 2: its bytes in order | |
//! | Q4_0 | 8 f16 scales | nibbles | |
//! | Q5_0 | 8 f16 scales; then 2 of fifth bits, a word a block | nibbles | |
//! | Q4_K | GGUF's two f16 factors and twelve bytes of scales and minimums | nibbles | |
//! | Q6_K | 16 i8 scales; then 4 of top bit pairs, a word for each half block | nibbles | an f16 factor a row |
//!
//! Byte `i` of a nibble cell holds value `i` low and value `i + 16` high. Value `4w + j` has its fifth bit at
//! `8j + w`, and in a half block its top pair at `8j + 2w`: one shift and mask lines them up with four nibbles.

use half::{bf16, f16};
use outcore_formats::BlockType;

/// Inputs that share a scale.
pub const BLOCK: usize = 32;
/// Inputs whose blocks are summed before they join the total.
pub const GROUP: usize = 256;
pub const GROUP_BLOCKS: usize = GROUP / BLOCK;
/// Rows that are stored together.
pub const STRIP: usize = 8;
pub const CELL: usize = 16;
pub const PLANE: usize = STRIP * CELL;
/// Positions in a page.
pub const PAGE: usize = 16;
/// Positions that attention sums before it folds them into the result.
pub const SEGMENT: usize = 128;

/// The parts of a type's units.
#[derive(Clone, Copy, Debug)]
pub struct Unit {
    pub header_planes: usize,
    pub block_planes: usize,
    pub tail_bytes: usize,
}

impl Unit {
    #[inline]
    pub const fn of(kind: BlockType) -> Self {
        let (header_planes, block_planes, tail_bytes) = match kind {
            BlockType::F32 => (0, 8, 0),
            BlockType::F16 | BlockType::BF16 => (0, 4, 0),
            BlockType::Q8_0 => (1, 2, 0),
            BlockType::Q4_0 | BlockType::Q4_K => (1, 1, 0),
            BlockType::Q5_0 => (3, 1, 0),
            BlockType::Q6_K => (5, 1, 2 * STRIP),
        };
        Self { header_planes, block_planes, tail_bytes }
    }

    /// The first plane of a block.
    #[inline]
    pub const fn plane(self, block: usize) -> usize {
        self.header_planes + block * self.block_planes
    }

    #[inline]
    pub const fn bytes(self, blocks: usize) -> usize {
        self.plane(blocks) * PLANE + self.tail_bytes
    }
}

#[inline]
pub const fn strip_bytes(kind: BlockType, columns: usize) -> usize {
    let (unit, rest) = (Unit::of(kind), columns % GROUP / BLOCK);
    columns / GROUP * unit.bytes(GROUP_BLOCKS) + if rest > 0 { unit.bytes(rest) } else { 0 }
}

/// Rearranges whole rows, as GGUF stores them, into the strips that fill `out`.
pub fn repack(kind: BlockType, columns: usize, rows: &[u8], out: &mut [u8]) {
    let (row_bytes, unit_bytes) = (kind.bytes(columns), Unit::of(kind).bytes(GROUP_BLOCKS));
    for (rows, strip) in rows.chunks(STRIP * row_bytes).zip(out.chunks_exact_mut(strip_bytes(kind, columns))) {
        strip.fill(0);
        for (row, stored) in rows.chunks_exact(row_bytes).enumerate() {
            for (group, unit) in stored.chunks(kind.bytes(GROUP)).zip(strip.chunks_mut(unit_bytes)) {
                repack_group(kind, group, unit, row);
            }
        }
    }
}

fn repack_group(kind: BlockType, group: &[u8], unit: &mut [u8], row: usize) {
    let parts = Unit::of(kind);
    if kind == BlockType::Q6_K {
        unit[parts.plane(GROUP_BLOCKS) * PLANE + 2 * row..][..2].copy_from_slice(&group[208..]);
    }
    let mut put = |plane: usize, at: usize, bytes: &[u8]| {
        unit[plane * PLANE + row * CELL + at..][..bytes.len()].copy_from_slice(bytes);
    };
    // The K types keep a block's low bits in one nibble of 32 bytes.
    let nibbles = |bytes: &[u8], shift: usize| -> [u8; CELL] {
        let bytes = &bytes[..BLOCK];
        std::array::from_fn(|i| (bytes[i] >> shift & 15) | (bytes[i + 16] >> shift << 4))
    };
    match kind {
        BlockType::F32 | BlockType::F16 | BlockType::BF16 => {
            group.chunks_exact(CELL).enumerate().for_each(|(plane, cell)| put(plane, 0, cell));
        }
        BlockType::Q4_0 | BlockType::Q5_0 | BlockType::Q8_0 => {
            for (block, stored) in group.chunks_exact(kind.bytes(BLOCK)).enumerate() {
                let (head, body) = stored.split_at(stored.len() - parts.block_planes * CELL);
                put(0, 2 * block, &head[..2]);
                body.chunks_exact(CELL).enumerate().for_each(|(i, cell)| put(parts.plane(block) + i, 0, cell));
                if kind == BlockType::Q5_0 {
                    let bit = |i: usize| u32::from(head[2 + i / 8] >> (i % 8) & 1) << (i % 4 * 8 + i / 4);
                    put(1 + block / 4, block % 4 * 4, &(0..BLOCK).map(bit).sum::<u32>().to_le_bytes());
                }
            }
        }
        BlockType::Q4_K => {
            put(0, 0, &group[..CELL]);
            for block in 0..GROUP_BLOCKS {
                put(parts.plane(block), 0, &nibbles(&group[CELL + block / 2 * 32..], block % 2 * 4));
            }
        }
        BlockType::Q6_K => {
            put(0, 0, &group[192..208]);
            for block in 0..GROUP_BLOCKS {
                let (side, quarter) = (block / 4, block % 4);
                put(parts.plane(block), 0, &nibbles(&group[side * 64 + quarter % 2 * 32..], quarter / 2 * 4));
                for (half, tops) in group[128 + side * 32..][..BLOCK].chunks_exact(16).enumerate() {
                    let pairs = |w: usize| (word(tops, w) >> (2 * quarter) & 0x0303_0303) << (2 * w);
                    put(1 + block / 2, block % 2 * 8 + half * 4, &(0..4).map(pairs).sum::<u32>().to_le_bytes());
                }
            }
        }
    }
}

fn word(bytes: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|i| bytes[4 * index + i]))
}

fn short(bytes: &[u8], index: usize) -> u16 {
    u16::from_le_bytes([bytes[2 * index], bytes[2 * index + 1]])
}

/// The one form that every quantized type unpacks to: weight `i` is `values[i] * halves[i / 16] * scale - minimum`.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub values: [i8; BLOCK],
    pub halves: [i32; 2],
    pub scale: f32,
    pub minimum: Option<f32>,
}

/// Reads one row's block from a unit of a quantized type.
pub fn unpack(kind: BlockType, unit: &[u8], row: usize, block: usize) -> Block {
    let parts = Unit::of(kind);
    let cell = |plane: usize| &unit[plane * PLANE + row * CELL..][..CELL];
    let half = |bytes: &[u8], index: usize| f16::from_bits(short(bytes, index)).to_f32();
    let (head, body) = (cell(0), cell(parts.plane(block)));
    let nibble = |i: usize| (body[i % 16] >> (i / 16 * 4) & 15) as i8;
    let plain = |values| Block { values, halves: [1, 1], scale: half(head, block), minimum: None };
    match kind {
        BlockType::Q4_0 => plain(std::array::from_fn(|i| nibble(i) - 8)),
        BlockType::Q8_0 => plain(std::array::from_fn(|i| cell(parts.plane(block) + i / 16)[i % 16] as i8)),
        BlockType::Q5_0 => {
            let fifths = word(cell(1 + block / 4), block % 4);
            plain(std::array::from_fn(|i| nibble(i) + 16 * (fifths >> (i % 4 * 8 + i / 4) & 1) as i8 - 16))
        }
        BlockType::Q4_K => {
            let six_bits = |field: usize| match block {
                0..4 => head[4 + 4 * field + block] & 63,
                _ => (head[8 + block] >> (4 * field) & 15) | (head[4 * field + block] >> 6 << 4),
            };
            let [scale, minimum] = [0, 1].map(|field| half(head, field) * f32::from(six_bits(field)));
            Block { values: std::array::from_fn(nibble), halves: [1, 1], scale, minimum: Some(minimum) }
        }
        BlockType::Q6_K => {
            let tops = [0, 1].map(|half| word(cell(1 + block / 2), block % 2 * 2 + half));
            let top = |i: usize| (tops[i / 16] >> (i % 4 * 8 + i % 16 / 4 * 2) & 3) as i8;
            Block {
                values: std::array::from_fn(|i| nibble(i) + 16 * top(i) - 32),
                halves: [0, 1].map(|half| i32::from(head[2 * block + half] as i8)),
                scale: half(&unit[parts.plane(GROUP_BLOCKS) * PLANE..], row),
                minimum: None,
            }
        }
        BlockType::F32 | BlockType::F16 | BlockType::BF16 => unreachable!("{kind} is not quantized"),
    }
}

/// Reads one row's block from a unit of a float type.
pub fn unpack_floats(kind: BlockType, unit: &[u8], row: usize, block: usize) -> [f32; BLOCK] {
    let cell = |plane: usize| &unit[(Unit::of(kind).plane(block) + plane) * PLANE + row * CELL..][..CELL];
    match kind {
        BlockType::F32 => std::array::from_fn(|i| f32::from_bits(word(cell(i / 4), i % 4))),
        BlockType::F16 => std::array::from_fn(|i| f16::from_bits(short(cell(i / 8), i % 8)).to_f32()),
        BlockType::BF16 => std::array::from_fn(|i| bf16::from_bits(short(cell(i / 8), i % 8)).to_f32()),
        _ => unreachable!("{kind} is quantized"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::probe::Random;

    #[test]
    fn repacked_weights_are_the_stored_ones() {
        for kind in BlockType::ALL {
            let (columns, rows) = (if kind.block().0 == GROUP { 512 } else { 576 }, 11);
            let stored = Random(7).weights(kind, columns, rows);
            let mut expected = vec![0.0; columns * rows];
            outcore_formats::dequantize(kind, &stored, &mut expected);
            expected.resize(columns * 16, 0.0);
            let mut strips = vec![0xff; 2 * strip_bytes(kind, columns)];
            repack(kind, columns, &stored, &mut strips);

            for (index, expected) in expected.chunks(BLOCK).enumerate() {
                let (row, block) = (index / (columns / BLOCK), index % (columns / BLOCK));
                let unit = &strips[row / STRIP * strips.len() / 2 + block / 8 * Unit::of(kind).bytes(8)..];
                let found = if kind.is_quantized() {
                    let Block { values, halves, scale, minimum } = unpack(kind, unit, row % STRIP, block % 8);
                    std::array::from_fn(|i| scale * halves[i / 16] as f32 * values[i] as f32 - minimum.unwrap_or(0.0))
                } else {
                    unpack_floats(kind, unit, row % STRIP, block % 8)
                };
                assert_eq!(found, expected, "{kind}, row {row}, block {block}");
            }
        }
    }
}
