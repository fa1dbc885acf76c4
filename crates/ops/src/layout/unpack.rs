//! What the parts of a unit mean, for each type.

use std::array::from_fn;

use half::{bf16, f16};
use outcore_formats::{BlockType, Codebook};

use super::{BLOCK, CELL, PLANE, Row, Unit, short, word};

/// The one form that every quantized type unpacks to: weight `i` is `values[i] * halves[i / 16] * scale - minimum`.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub values: [i8; BLOCK],
    pub halves: [i32; 2],
    pub scale: f32,
    pub minimum: Option<f32>,
}

/// Reads one row's block from a unit of a quantized type. `unit` must end where the unit does.
pub fn unpack(kind: BlockType, unit: &[u8], row: usize, block: usize) -> Block {
    use BlockType::*;
    let at = Row { parts: Unit::of(kind), row, unit_bytes: unit.len() };
    let half = |at: usize| f16::from_bits(short(&unit[at..], 0)).to_f32();
    let (head, body) = (&unit[at.cell(0)..], at.body(block));
    let nibble = |i: usize| (unit[body + i % 16] >> (i / 16 * 4) & 15) as i8;
    let bit = |i: usize| (unit[at.single(block) + i % 4] >> (i / 4) & 1) as i8;
    let pair = |i: usize| (unit[at.double(block) + i / 16 * 4 + i % 4] >> (i % 16 / 4 * 2) & 3) as i8;
    let plain = |values, scale| Block { values, halves: [1, 1], scale, minimum: None };
    let own_scale = || half(at.cell(0) + 2 * block);
    let levels = || {
        let levels = Codebook::of(kind).expect("the type has codes").levels;
        from_fn(|i| levels[nibble(i) as usize])
    };
    match kind {
        Q4_0 => plain(from_fn(|i| nibble(i) - 8), own_scale()),
        Q5_0 => plain(from_fn(|i| nibble(i) + 16 * bit(i) - 16), own_scale()),
        Q8_0 => plain(from_fn(|i| unit[body + i / 16 * PLANE + i % 16] as i8), own_scale()),
        // The head is GGUF's: two f16 factors, and twelve bytes of scales and minimums.
        Q4_K => {
            let six_bits = |field: usize| match block {
                0..4 => head[4 + 4 * field + block] & 63,
                _ => (head[8 + block] >> (4 * field) & 15) | (head[4 * field + block] >> 6 << 4),
            };
            let [scale, minimum] = [0, 1].map(|field| half(at.cell(0) + 2 * field) * f32::from(six_bits(field)));
            Block { minimum: Some(minimum), ..plain(from_fn(nibble), scale) }
        }
        Q6_K => Block {
            halves: [0, 1].map(|half| i32::from(head[2 * block + half] as i8)),
            ..plain(from_fn(|i| nibble(i) + 16 * pair(i) - 32), half(at.factor()))
        },
        // The tail has the exponent of an f32 for each block.
        MXFP4 => plain(levels(), f32::from_bits(u32::from(unit[at.tail(block)]) << 23)),
        F32 | F16 | BF16 => unreachable!("{kind} is not quantized"),
    }
}

/// Reads one row's block from a unit of a float type.
pub fn unpack_floats(kind: BlockType, unit: &[u8], row: usize, block: usize) -> [f32; BLOCK] {
    let cell = |plane: usize| &unit[(Unit::of(kind).plane(block) + plane) * PLANE + row * CELL..][..CELL];
    match kind {
        BlockType::F32 => from_fn(|i| f32::from_bits(word(cell(i / 4), i % 4))),
        BlockType::F16 => from_fn(|i| f16::from_bits(short(cell(i / 8), i % 8)).to_f32()),
        BlockType::BF16 => from_fn(|i| bf16::from_bits(short(cell(i / 8), i % 8)).to_f32()),
        _ => unreachable!("{kind} is quantized"),
    }
}
