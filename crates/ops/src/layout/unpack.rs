//! What the parts of a unit mean, for each type.

use std::array::from_fn;

use half::{bf16, f16};
use outcore_formats::BlockType::{self, *};
use outcore_formats::{Codebook, Grid, e4m3_units};

use super::{BLOCK, CELL, PLANE, Row, Unit, short, word};

/// The one form that every quantized type unpacks to: weight `i` is `values[i] * halves[i / 16] * scale - minimum`.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// Signed bytes, in every type but F8_E4M3.
    pub values: [i32; BLOCK],
    pub halves: [i32; 2],
    pub scale: f32,
    pub minimum: Minimum,
}

#[derive(Clone, Copy, Debug)]
pub enum Minimum {
    None,
    Whole(f32),
    Halves([f32; 2]),
}

/// How many minimums a type's blocks have.
#[inline]
pub const fn minimums(kind: BlockType) -> usize {
    match kind {
        Q4_1 | Q5_1 | Q4_K | Q5_K => 1,
        Q2_K => 2,
        _ => 0,
    }
}

/// Whether a type's `halves` can be other than 1.
#[inline]
pub const fn has_halves(kind: BlockType) -> bool {
    matches!(kind, Q2_K | Q3_K | Q6_K | IQ1_M | IQ2_XS | IQ2_S | NVFP4)
}

/// Reads one row's block from a unit of a quantized type. `unit` must end where the unit does.
pub fn unpack(kind: BlockType, unit: &[u8], row: usize, block: usize) -> Block {
    let at = Row { parts: Unit::of(kind), row, unit_bytes: unit.len() };
    let half = |at: usize| f16::from_bits(short(&unit[at..], 0)).to_f32();
    let head = &unit[at.cell(0)..];
    let body = at.body(block);
    let nibble = |i: usize| (unit[body + i % 16] >> (i / 16 * 4) & 15) as i8;
    let bit = |i: usize| (unit[at.single(block) + i % 4] >> (i / 4) & 1) as i8;
    let pair = |i: usize| (unit[at.double(block) + i / 16 * 4 + i % 4] >> (i % 16 / 4 * 2) & 3) as i8;
    let plain = |values: [i8; BLOCK], scale| Block {
        values: values.map(i32::from),
        halves: [1, 1],
        scale,
        minimum: Minimum::None,
    };
    let float = |at: usize| f32::from_bits(word(&unit[at..], 0));
    let upper_half = |at: usize| u32::from(short(&unit[at..], 0)) << 16;
    let own_scale = || half(at.cell(0) + 2 * block);
    let own_minimum = || Minimum::Whole(-half(at.cell(1) + 2 * block));
    let tail = |byte: usize| unit[at.tail(byte)];
    let levels = || {
        let levels = Codebook::of(kind).expect("the type has codes").levels;
        from_fn(|i| levels[nibble(i) as usize])
    };
    match kind {
        Q2_0 => plain(from_fn(|i| (nibble(i) >> (block % 2 * 2) & 3) - 2), half(at.tail(block / 2 * 2))),
        Q4_0 => plain(from_fn(|i| nibble(i) - 8), own_scale()),
        Q4_BF16 => plain(from_fn(|i| nibble(i) - 8), f32::from_bits(upper_half(at.cell(0) + 2 * block))),
        INT4_G32 | INT4_G64 | INT4_G128 | INT4_F32 => {
            let (scale, zero_point) = at.scale_and_zero_point(kind, block);
            let rest = unit[zero_point];
            let lower_half =
                if kind == INT4_F32 { short(&unit[at.cell(1)..], block) } else { u16::from(rest & 0xe0) << 8 };
            plain(from_fn(|i| nibble(i) - (rest & 15) as i8), f32::from_bits(upper_half(scale) | u32::from(lower_half)))
        }
        // The tail has an F32 for each four blocks.
        F8_E4M3 => Block {
            values: from_fn(|i| e4m3_units(unit[body + i / 16 * PLANE + i % 16])),
            ..plain([0; BLOCK], float(at.tail(block / 4 * 4)))
        },
        // The head has a float of eight bits for each half block, and the tail an F32.
        NVFP4 => {
            Block { halves: [0, 1].map(|h| e4m3_units(head[2 * block + h])), ..plain(levels(), float(at.tail(0))) }
        }
        Q5_0 => plain(from_fn(|i| nibble(i) + 16 * bit(i) - 16), own_scale()),
        Q4_1 => Block { minimum: own_minimum(), ..plain(from_fn(nibble), own_scale()) },
        Q5_1 => Block { minimum: own_minimum(), ..plain(from_fn(|i| nibble(i) + 16 * bit(i)), own_scale()) },
        Q8_0 => plain(from_fn(|i| unit[body + i / 16 * PLANE + i % 16] as i8), own_scale()),
        // The head has a scale and a minimum for each half block, and the tail their factors.
        Q2_K => Block {
            halves: [0, 1].map(|h| i32::from(head[2 * block + h] & 15)),
            minimum: Minimum::Halves([0, 1].map(|h| half(at.tail(2)) * f32::from(head[2 * block + h] >> 4))),
            ..plain(from_fn(pair), half(at.tail(0)))
        },
        // The tail is GGUF's twelve bytes of scales.
        Q3_K => {
            let six_bits = |n: usize| (tail(n % 8) >> (n / 8 * 4) & 15) | (tail(8 + n % 4) >> (n / 4 * 2) & 3) << 4;
            Block {
                halves: [0, 1].map(|h| i32::from(six_bits(2 * block + h)) - 32),
                ..plain(from_fn(|i| pair(i) + 4 * bit(i) - 4), half(at.factor()))
            }
        }
        // The head is GGUF's: two f16 factors, and twelve bytes of scales and minimums.
        Q4_K | Q5_K => {
            let six_bits = |field: usize| match block {
                0..4 => head[4 + 4 * field + block] & 63,
                _ => (head[8 + block] >> (4 * field) & 15) | (head[4 * field + block] >> 6 << 4),
            };
            let [scale, minimum] = [0, 1].map(|field| half(at.cell(0) + 2 * field) * f32::from(six_bits(field)));
            let values = if kind == Q4_K { from_fn(nibble) } else { from_fn(|i| nibble(i) + 16 * bit(i)) };
            Block { minimum: Minimum::Whole(minimum), ..plain(values, scale) }
        }
        Q6_K => Block {
            halves: [0, 1].map(|half| i32::from(head[2 * block + half] as i8)),
            ..plain(from_fn(|i| nibble(i) + 16 * pair(i) - 32), half(at.factor()))
        },
        // The tail has the exponent of an f32 for each block.
        MXFP4 => plain(levels(), f32::from_bits(u32::from(tail(block)) << 23)),
        IQ4_NL => plain(levels(), own_scale()),
        // The tail is GGUF's: a factor, and the top pairs and then the nibbles of the scales.
        IQ4_XS => {
            let six_bits =
                (tail(4 + block / 2) >> (block % 2 * 4) & 15) | (tail(2 + block / 4) >> (block % 4 * 2) & 3) << 4;
            plain(levels(), half(at.tail(0)) * f32::from(six_bits as i8 - 32))
        }
        IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S => from_grid(kind, unit, at, block),
        F32 | F16 | BF16 => unreachable!("{kind} is not quantized"),
    }
}

fn from_grid(kind: BlockType, unit: &[u8], at: Row, block: usize) -> Block {
    let Some(Codebook { levels, grid: Some(grid) }) = Codebook::of(kind) else { unreachable!("{kind} has a grid") };
    let word_at = |at: usize| word(&unit[at..], 0);
    // The block's parts of the head and of the tail.
    let own = u32::from(short(&unit[at.cell(0)..], block));
    let tail = |byte: usize| u32::from(unit[at.tail(byte)]);
    let (indices, stored_signs) = match kind {
        IQ1_S => (at.single(block), 0_u32.wrapping_sub(own >> 15)),
        IQ1_M => (at.single(block), (0..4).map(|k| ((own >> (4 * k + 3) & 1) * 0x1111_1111) << k).sum()),
        IQ3_XXS | IQ3_S => (at.double(block), word_at(at.single(block))),
        _ => (at.double(block), word_at(at.double(block) + 4)),
    };
    let spare = stored_signs >> 28;
    let signs = match kind {
        IQ2_XXS | IQ2_XS | IQ3_XXS => (0..8).fold(stored_signs, |signs, i| signs ^ stored_signs >> (4 * i) << 28),
        _ => stored_signs,
    };
    // The indices' high bits, how far apart those are, and the scales' bits.
    let (highs, stride, scales) = match kind {
        IQ1_S => (own, 3, [own >> 12 & 7; 2]),
        IQ1_M => {
            (own, 4, [0, 3].map(|h| u32::from(short(&unit[at.tail(block / 2 * 2)..], 0)) >> (block % 2 * 6 + h) & 7))
        }
        IQ2_XS => (spare, 1, [tail(block) & 15, tail(block) >> 4]),
        IQ2_S => (own, 2, [own >> 8 & 15, own >> 12]),
        IQ3_S => (tail(block), 1, [tail(8 + block / 2) >> (block % 2 * 4) & 15; 2]),
        _ => (0, 0, [spare; 2]),
    };
    let factor = match kind {
        IQ1_M => (0..4).map(|i| (tail(2 * i + 1) as u16 >> 4) << (4 * i)).sum(),
        _ => short(&unit[at.factor()..], 0),
    };
    let entry = |e: usize| {
        let index = usize::from(unit[indices + e]) | (highs as usize >> (e * stride)) << 8;
        grid.entries[index & (grid.entries.len() - 1)]
    };
    let eights: [u32; 4] = from_fn(|k| {
        let sizes = if grid.width == 8 { entry(k) } else { entry(2 * k) | entry(2 * k + 1) << 4 };
        sizes | (signs << (3 - k) & 0x8888_8888)
    });
    let values = from_fn(|i| levels[(eights[i / 8] >> Grid::shift(i % 8) & 15) as usize].into());
    let factor = f16::from_bits(factor).to_f32() * grid.unit;
    let odd = scales.map(|bits| 2 * bits as i32 + 1);
    let (halves, scale) = if has_halves(kind) { (odd, factor) } else { ([1, 1], factor * odd[0] as f32) };
    Block { values, halves, scale, minimum: Minimum::None }
}

/// Reads one row's block from a unit of a float type.
pub fn unpack_floats(kind: BlockType, unit: &[u8], row: usize, block: usize) -> [f32; BLOCK] {
    let cell = |plane: usize| &unit[(Unit::of(kind).plane(block) + plane) * PLANE + row * CELL..][..CELL];
    match kind {
        F32 => from_fn(|i| f32::from_bits(word(cell(i / 4), i % 4))),
        F16 => from_fn(|i| f16::from_bits(short(cell(i / 8), i % 8)).to_f32()),
        BF16 => from_fn(|i| bf16::from_bits(short(cell(i / 8), i % 8)).to_f32()),
        _ => unreachable!("{kind} is quantized"),
    }
}

/// The weights of one row's block, from a unit of any type.
pub fn block_values(kind: BlockType, unit: &[u8], row: usize, block: usize) -> [f32; BLOCK] {
    if !kind.is_quantized() {
        return unpack_floats(kind, unit, row, block);
    }
    let Block { values, halves, scale, minimum } = unpack(kind, unit, row, block);
    let minimums = match minimum {
        Minimum::None => [0.0; 2],
        Minimum::Whole(minimum) => [minimum; 2],
        Minimum::Halves(minimums) => minimums,
    };
    from_fn(|i| scale * (halves[i / 16] * values[i]) as f32 - minimums[i / 16])
}
