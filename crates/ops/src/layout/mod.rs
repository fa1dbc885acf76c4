//! The bytes of weights, which are the same in every tier and for every back end.
//!
//! A matrix is a list of *strips* of 8 rows. A strip is a list of *units*, one for each *group* of 256 inputs; the
//! last may have fewer than 8 *blocks* of 32. A unit is a list of *planes*, and a plane is a *cell* of 16 bytes for
//! each row, so that eight GPU threads, or one SIMD register pair, read 128 consecutive bytes.
//!
//! A row has these parts of a unit, in this order. [`Unit::of`] says which a type has, and `unpack.rs` what they mean.
//! They take as many bytes as in the file, except that each unit has its own copy of a scale that it shares there.
//!
//! | Part | For each row | Mostly holds |
//! |---|---|---|
//! | Heads | Up to two cells | Scales, then minimums |
//! | Singles | A word for each block: 2 planes | One bit of each value. Value `4w + j` has bit `8j + w` |
//! | Doubles | Two words for each block: 4 planes | Two bits of each value. In a half block's word, at `8j + 2w` |
//! | Bodies | Cells for each block | Floats or bytes in order; or nibbles, value `i` low and `i + 16` high in byte `i` |
//! | Tail | Up to three words, then perhaps an f16. Each lies beside the other rows' | Scales, and their *factor* |
//!
//! So one shift and mask lines up any bits of four values with the bytes of a word.
//!
//! Q2_0's blocks are *paired*: the two that share a scale also share a body, with two bits of each nibble for each.
//!
//! A type with a grid has the low bytes of a block's indices in its double, or if it has none in its single, and a word
//! of *signs* in what is left. Value `8k + i` has its sign at `Grid::shift(i) + k`. Where each eighth sign follows from
//! the others, their place, the top nibble, is *spare*.

mod repack;
mod unpack;

use outcore_formats::BlockType;

pub use self::repack::repack;
pub use self::unpack::{Block, Minimum, block_values, has_halves, minimums, unpack, unpack_floats};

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
    pub head_planes: usize,
    /// 1 for singles, 2 for doubles, and 3 for both.
    pub block_words: usize,
    /// The planes of each body.
    pub block_planes: usize,
    /// The bytes of each row's tail.
    pub tail_bytes: usize,
    /// Whether two blocks share each body. A short unit then has only the words of the tail that its blocks need.
    pub paired: bool,
}

impl Unit {
    #[inline]
    pub const fn of(kind: BlockType) -> Self {
        use BlockType::*;
        let (head_planes, block_words, block_planes, tail_bytes) = match kind {
            F32 => (0, 0, 8, 0),
            F16 | BF16 => (0, 0, 4, 0),
            Q8_0 => (1, 0, 2, 0),
            Q4_0 | Q4_K | IQ4_NL | Q4_BF16 => (1, 0, 1, 0),
            Q4_1 => (2, 0, 1, 0),
            Q5_0 | Q5_K => (1, 1, 1, 0),
            Q5_1 => (2, 1, 1, 0),
            Q2_K => (1, 2, 0, 4),
            Q3_K | IQ3_S => (0, 3, 0, 14),
            Q6_K => (1, 2, 1, 2),
            IQ1_S => (1, 1, 0, 2),
            IQ1_M => (1, 1, 0, 8),
            IQ2_XXS => (0, 2, 0, 2),
            IQ2_XS => (0, 2, 0, 10),
            IQ2_S => (1, 2, 0, 2),
            IQ3_XXS => (0, 3, 0, 2),
            IQ4_XS | MXFP4 | Q2_0 => (0, 0, 1, 8),
            NVFP4 => (1, 0, 1, 4),
            F8_E4M3 => (0, 0, 2, 8),
            INT4_F32 => (2, 0, 1, 8),
            INT4_G32 => (1, 0, 1, 8),
            INT4_G64 => (0, 0, 1, 12),
            INT4_G128 => (0, 0, 1, 6),
        };
        Self { head_planes, block_words, block_planes, tail_bytes, paired: matches!(kind, Q2_0) }
    }

    /// The first plane of the doubles.
    #[inline]
    pub const fn doubles(self) -> usize {
        self.head_planes + self.block_words % 2 * 2
    }

    /// The first plane of a block's body.
    #[inline]
    pub const fn plane(self, block: usize) -> usize {
        self.head_planes + 2 * self.block_words + (if self.paired { block / 2 } else { block }) * self.block_planes
    }

    #[inline]
    pub const fn bytes(self, blocks: usize) -> usize {
        self.plane(blocks) * PLANE + STRIP * if self.paired { blocks.next_multiple_of(4) } else { self.tail_bytes }
    }
}

/// Where one row's parts start in a unit, in bytes.
#[derive(Clone, Copy)]
struct Row {
    parts: Unit,
    row: usize,
    unit_bytes: usize,
}

impl Row {
    fn cell(self, plane: usize) -> usize {
        plane * PLANE + self.row * CELL
    }

    fn single(self, block: usize) -> usize {
        self.cell(self.parts.head_planes + block / 4) + block % 4 * 4
    }

    fn double(self, block: usize) -> usize {
        self.cell(self.parts.doubles() + block / 2) + block % 2 * 8
    }

    fn body(self, block: usize) -> usize {
        self.cell(self.parts.plane(block))
    }

    /// One byte of the tail's words. All rows' tails are less than a plane.
    fn tail(self, byte: usize) -> usize {
        self.unit_bytes / PLANE * PLANE + (byte / 4 * STRIP + self.row) * 4 + byte % 4
    }

    fn factor(self) -> usize {
        self.unit_bytes - 2 * (STRIP - self.row)
    }

    /// For a type with zero points: the upper half of the F32 that is a block's scale, and a byte with the F32's next
    /// three bits on top and the zero point below. INT4_F32 has the whole lower half in its second head.
    fn scale_and_zero_point(self, kind: BlockType, block: usize) -> (usize, usize) {
        let span = block * BLOCK / kind.span();
        match kind {
            BlockType::INT4_G64 => (self.tail(2 * span), self.tail(8 + span)),
            BlockType::INT4_G128 => (self.tail(2 * span), self.factor() + span),
            _ => (self.cell(0) + 2 * span, self.tail(span)),
        }
    }
}

#[inline]
pub const fn strip_bytes(kind: BlockType, columns: usize) -> usize {
    let unit = Unit::of(kind);
    let rest = columns % GROUP / BLOCK;
    columns / GROUP * unit.bytes(GROUP_BLOCKS) + if rest > 0 { unit.bytes(rest) } else { 0 }
}

fn word(bytes: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|i| bytes[4 * index + i]))
}

fn short(bytes: &[u8], index: usize) -> u16 {
    u16::from_le_bytes([bytes[2 * index], bytes[2 * index + 1]])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Random;

    #[test]
    fn a_strip_is_as_large_as_its_rows_in_the_file() {
        use BlockType::*;
        for kind in BlockType::ALL {
            // Where the view repeats scales, these are the bits of 256 weights.
            let bits = match kind {
                INT4_G128 => 1072,
                INT4_G64 => 1120,
                NVFP4 => 1184,
                INT4_G32 => 1216,
                F8_E4M3 => 2112,
                _ => 8 * kind.bytes(256),
            };
            assert_eq!(8 * strip_bytes(kind, 512), 2 * STRIP * bits, "{kind}");
        }
        assert_eq!(strip_bytes(Q2_0, 640), STRIP * Q2_0.bytes(640));
    }

    #[test]
    fn an_fp8_nan_is_not_lost() {
        let kind = BlockType::F8_E4M3;
        let mut stored = Random(1).weights(kind, GROUP, 1);
        stored[kind.bytes(6 * BLOCK) - 1] = 0xff;
        let mut unit = vec![0; strip_bytes(kind, GROUP)];
        repack(kind, GROUP, &stored, &mut unit);
        assert_eq!([3, 5].map(|block| unpack(kind, &unit, 0, block).scale.is_nan()), [false, true]);
    }

    #[test]
    fn repacked_weights_are_the_stored_ones() {
        for kind in BlockType::ALL {
            let columns = if kind.block().0 == GROUP { 512 } else { 576 };
            let rows = 11;
            let stored = Random(7).weights(kind, columns, rows);
            let mut expected = vec![0.0; columns * rows];
            outcore_formats::dequantize(kind, &stored, &mut expected);
            expected.resize(columns * 16, 0.0);
            let mut strips = vec![0xff; 2 * strip_bytes(kind, columns)];
            repack(kind, columns, &stored, &mut strips);

            for (index, expected) in expected.chunks(BLOCK).enumerate() {
                let row = index / (columns / BLOCK);
                let block = index % (columns / BLOCK);
                let strip = strips.chunks(strips.len() / 2).nth(row / STRIP).unwrap();
                let unit = strip.chunks(Unit::of(kind).bytes(8)).nth(block / 8).unwrap();
                let found = block_values(kind, unit, row % STRIP, block % 8);
                assert_eq!(found, expected, "{kind}, row {row}, block {block}");
            }
        }
    }
}
