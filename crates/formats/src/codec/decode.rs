//! The values of each type's stored block. A *run* is 32 of its values.

use std::array::from_fn;

use half::f16;

use crate::{BlockType, Codebook, E4M3_UNIT, Grid, e4m3_units};

fn half_at(block: &[u8], offset: usize) -> f32 {
    f16::from_le_bytes([block[offset], block[offset + 1]]).to_f32()
}

fn first_float(block: &[u8]) -> f32 {
    f32::from_le_bytes(from_fn(|i| block[i]))
}

/// Field `index` of the fields of `width` bits that fill `bytes`, from the lowest bit up.
fn field(bytes: &[u8], width: usize, index: usize) -> u8 {
    let byte = index * width / 8;
    let shift = index * width % 8;
    let next = if shift + width > 8 { bytes[byte + 1] } else { 0 };
    (u16::from_le_bytes([bytes[byte], next]) >> shift & ((1 << width) - 1)) as u8
}

/// Two bits of value `index` of 256, where four runs share each 32 bytes.
fn pair(bytes: &[u8], index: usize) -> u8 {
    (bytes[index / 128 * 32 + index % 32] >> (index % 128 / 32 * 2)) & 3
}

/// One bit of value `index` of 256, where all runs share 32 bytes.
fn bit(bytes: &[u8], index: usize) -> u8 {
    (bytes[index % 32] >> (index / 32)) & 1
}

fn codebook(kind: BlockType) -> Codebook {
    Codebook::of(kind).expect("the type has codes")
}

/// Four bits of value `index`, where the low halves of `bytes` come first and then their high halves.
fn nibble(bytes: &[u8], index: usize) -> u8 {
    (bytes[index % bytes.len()] >> (index / bytes.len() * 4)) & 15
}

/// A scale, then 64 pairs of bits offset by 1.
pub fn q2_0(block: &[u8; 18], out: &mut [f32; 64]) {
    let scale = half_at(block, 0);
    *out = from_fn(|i| scale * f32::from(field(&block[2..], 2, i) as i8 - 1));
}

/// A scale, then 32 nibbles offset by 8.
pub fn q4_0(block: &[u8; 18], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    *out = from_fn(|i| scale * f32::from(nibble(&block[2..], i) as i8 - 8));
}

pub fn q4_bf16(block: &[u8; 18], out: &mut [f32; 32]) {
    let scale = f32::from_le_bytes([0, 0, block[0], block[1]]);
    *out = from_fn(|i| scale * f32::from(nibble(&block[2..], i) as i8 - 8));
}

/// An F32 scale, the zero point, then 32 nibbles.
pub fn int4(block: &[u8; 21], out: &mut [f32; 32]) {
    let scale = first_float(block);
    *out = from_fn(|i| scale * (f32::from(nibble(&block[5..], i)) - f32::from(block[4])));
}

/// An F32 scale, then 32 floats of eight bits.
pub fn f8_e4m3(block: &[u8; 36], out: &mut [f32; 32]) {
    let scale = first_float(block);
    *out = from_fn(|i| match block[4 + i] {
        0x7f | 0xff => f32::NAN,
        0x80 => -0.0 * scale,
        code => e4m3_units(code) as f32 * E4M3_UNIT * scale,
    });
}

/// A scale, the minimum, then 32 nibbles.
pub fn q4_1(block: &[u8; 20], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    let minimum = half_at(block, 2);
    *out = from_fn(|i| scale * f32::from(nibble(&block[4..], i)) + minimum);
}

/// A value of five bits, from 32 fifth bits, and then 32 nibbles.
fn five_bits(bytes: &[u8], index: usize) -> i8 {
    (nibble(&bytes[4..], index) | field(bytes, 1, index) << 4) as i8
}

/// A scale, then values of five bits, offset by 16.
pub fn q5_0(block: &[u8; 22], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    *out = from_fn(|i| scale * f32::from(five_bits(&block[2..], i) - 16));
}

/// A scale, the minimum, then values of five bits.
pub fn q5_1(block: &[u8; 24], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    let minimum = half_at(block, 2);
    *out = from_fn(|i| scale * f32::from(five_bits(&block[4..], i)) + minimum);
}

/// A scale, then 32 signed bytes.
pub fn q8_0(block: &[u8; 34], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    *out = from_fn(|i| scale * f32::from(block[2 + i] as i8));
}

/// Nibbles of step and of minimum for each 16 values, pairs of bits, then a scale for the steps and for the minimums.
pub fn q2_k(block: &[u8; 84], out: &mut [f32; 256]) {
    let step_scale = half_at(block, 80);
    let minimum_scale = half_at(block, 82);
    *out = from_fn(|i| {
        let step = f32::from(block[i / 16] & 15);
        let minimum = f32::from(block[i / 16] >> 4);
        step_scale * step * f32::from(pair(&block[16..], i)) - minimum_scale * minimum
    });
}

/// Third bits and pairs of bits, offset by 4; nibbles and top pairs of a step for each 16, offset by 32; a scale.
pub fn q3_k(block: &[u8; 110], out: &mut [f32; 256]) {
    let scale = half_at(block, 108);
    let steps: [u8; 16] = from_fn(|i| nibble(&block[96..104], i) | field(&block[104 + i % 4..], 2, i / 4) << 4);
    *out = from_fn(|i| {
        let level = (pair(&block[32..], i) | bit(block, i) << 2) as i8 - 4;
        scale * f32::from(steps[i / 16] as i8 - 32) * f32::from(level)
    });
}

/// A scale for the steps and one for the minimums, then 6 bits of each for each run. It ends in nibbles for pairs of
/// runs.
fn six_bit_runs(block: &[u8], out: &mut [f32; 256], fifth: impl Fn(usize) -> u8) {
    let step_scale = half_at(block, 0);
    let minimum_scale = half_at(block, 2);
    let packed = &block[4..16];
    // `field` is 0 for the step and 1 for the minimum. The last four runs borrow the top bits of the first four's
    // bytes.
    let six_bits = |field: usize, run: usize| {
        let byte = packed[4 * field + run % 4];
        f32::from(if run < 4 { byte & 63 } else { nibble(&packed[8..], 4 * field + run % 4) | (byte >> 6 << 4) })
    };
    for (run, out) in out.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let step = step_scale * six_bits(0, run);
        let minimum = minimum_scale * six_bits(1, run);
        let both = &block[block.len() - 128 + run / 2 * 32..][..32];
        *out = from_fn(|i| step * f32::from(nibble(both, run % 2 * 32 + i) | fifth(32 * run + i) << 4) - minimum);
    }
}

pub fn q4_k(block: &[u8; 144], out: &mut [f32; 256]) {
    six_bit_runs(block, out, |_| 0);
}

pub fn q5_k(block: &[u8; 176], out: &mut [f32; 256]) {
    six_bit_runs(block, out, |i| bit(&block[16..], i));
}

/// Nibbles and then top bits, each for two halves of 128; a signed step for each 16 values; a scale. Offset by 32.
pub fn q6_k(block: &[u8; 210], out: &mut [f32; 256]) {
    let scale = half_at(block, 208);
    *out = from_fn(|i| {
        let level = nibble(&block[i / 128 * 64..][..64], i % 128) | pair(&block[128..], i) << 4;
        scale * f32::from(block[192 + i / 16] as i8) * f32::from(level as i8 - 32)
    });
}

fn coded_run(kind: BlockType, scale: f32, codes: &[u8]) -> [f32; 32] {
    let levels = codebook(kind).levels;
    from_fn(|i| scale * f32::from(levels[usize::from(nibble(&codes[..16], i))]))
}

/// An exponent, then 32 codes.
pub fn mxfp4(block: &[u8; 17], out: &mut [f32; 32]) {
    *out = coded_run(BlockType::MXFP4, libm::scalbnf(1.0, i32::from(block[0]) - 128), &block[1..]);
}

/// An F32 factor; a scale of eight bits for each 16 values, without its sign, and zero for NaN; then each 16's codes.
pub fn nvfp4(block: &[u8; 40], out: &mut [f32; 64]) {
    let factor = first_float(block);
    let levels = codebook(BlockType::NVFP4).levels;
    for (index, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let units = if block[4 + index] == 0x7f { 0 } else { e4m3_units(block[4 + index] & 0x7f) };
        let scale = units as f32 * (E4M3_UNIT / 2.0);
        let codes = &block[8 + 8 * index..][..8];
        *out = from_fn(|i| scale * f32::from(levels[usize::from(nibble(codes, i))]) * factor);
    }
}

/// A scale, then 32 codes.
pub fn iq4_nl(block: &[u8; 18], out: &mut [f32; 32]) {
    *out = coded_run(BlockType::IQ4_NL, half_at(block, 0), &block[2..]);
}

/// A scale; top pairs and then nibbles of a step for each run, offset by 32; then each run's codes.
pub fn iq4_xs(block: &[u8; 136], out: &mut [f32; 256]) {
    for (run, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
        let step = (field(&block[4..], 4, run) | field(&block[2..], 2, run) << 4) as i8 - 32;
        *out = coded_run(BlockType::IQ4_XS, half_at(block, 0) * f32::from(step), &block[8 + 16 * run..]);
    }
}

/// The values of a type with a grid. `index` gives an entry's low and high byte. For each eight values, `signs` gives
/// a bit for each, and `step` a number `n` that stands for `2n + 1`.
fn from_grid(
    kind: BlockType,
    scale: f32,
    index: impl Fn(usize) -> [u8; 2],
    signs: impl Fn(usize) -> u8,
    step: impl Fn(usize) -> u8,
) -> [f32; 256] {
    let Codebook { levels, grid } = codebook(kind);
    let Grid { entries, width, unit } = grid.expect("the type has a grid");
    from_fn(|i| {
        let entry = entries[usize::from(u16::from_le_bytes(index(i / width)))];
        let code = (entry >> Grid::shift(i % width)) as u8 & 7 | (signs(i / 8) >> (i % 8) & 1) << 3;
        scale * unit * f32::from(2 * step(i / 8) + 1) * f32::from(levels[usize::from(code)])
    })
}

/// Adds the eighth sign, which makes the number of negative values even.
fn even(seven: u8) -> u8 {
    seven | (seven.count_ones() as u8 & 1) << 7
}

/// A scale; low bytes of indices; then for each run, four top triples of indices, three bits of step, and one sign.
pub fn iq1_s(block: &[u8; 50], out: &mut [f32; 256]) {
    let rest = |eight: usize| &block[34 + eight / 4 * 2..];
    let index = |e: usize| [block[2 + e], field(rest(e), 3, e % 4)];
    *out = from_grid(
        BlockType::IQ1_S,
        half_at(block, 0),
        index,
        |e| 255 * field(rest(e), 1, 15),
        |e| field(rest(e), 3, 4),
    );
}

/// Low bytes of indices; a nibble for each, of top bits and a sign; then four times four steps and a nibble of scale.
pub fn iq1_m(block: &[u8; 56], out: &mut [f32; 256]) {
    let scale = f16::from_bits((0..4).map(|i| u16::from(block[49 + 2 * i] >> 4) << (4 * i)).sum()).to_f32();
    let rest = |eight: usize| field(&block[32..], 4, eight);
    let step = |e: usize| field(&block[48 + e / 8 * 2..], 3, e / 2 % 4);
    *out = from_grid(BlockType::IQ1_M, scale, |e| [block[e], rest(e) & 7], |e| 255 * (rest(e) >> 3), step);
}

/// A scale; then for each run, four indices, four times seven signs, and a nibble of step.
pub fn iq2_xxs(block: &[u8; 66], out: &mut [f32; 256]) {
    let run = |eight: usize| &block[2 + eight / 4 * 8..];
    let signs = |e: usize| even(field(&run(e)[4..], 7, e % 4));
    *out = from_grid(BlockType::IQ2_XXS, half_at(block, 0), |e| [run(e)[e % 4], 0], signs, |e| run(e)[7] >> 4);
}

/// A scale; nine bits of index and seven signs for each eight values; a nibble of step for each 16.
pub fn iq2_xs(block: &[u8; 74], out: &mut [f32; 256]) {
    let index = |e: usize| [block[2 + 2 * e], block[3 + 2 * e] & 1];
    let signs = |e: usize| even(block[3 + 2 * e] >> 1);
    *out = from_grid(BlockType::IQ2_XS, half_at(block, 0), index, signs, |e| field(&block[66..], 4, e / 2));
}

/// A scale; low bytes of indices; signs; top pairs of indices; a nibble of step for each 16.
pub fn iq2_s(block: &[u8; 82], out: &mut [f32; 256]) {
    let index = |e: usize| [block[2 + e], field(&block[66..], 2, e)];
    *out = from_grid(BlockType::IQ2_S, half_at(block, 0), index, |e| block[34 + e], |e| field(&block[74..], 4, e / 2));
}

/// A scale; indices; then for each run, four times seven signs, and a nibble of step.
pub fn iq3_xxs(block: &[u8; 98], out: &mut [f32; 256]) {
    let rest = |eight: usize| &block[66 + eight / 4 * 4..];
    let signs = |e: usize| even(field(rest(e), 7, e % 4));
    *out = from_grid(BlockType::IQ3_XXS, half_at(block, 0), |e| [block[2 + e], 0], signs, |e| rest(e)[3] >> 4);
}

/// A scale; low bytes of indices; their ninth bits; signs; a nibble of step for each run.
pub fn iq3_s(block: &[u8; 110], out: &mut [f32; 256]) {
    let index = |e: usize| [block[2 + e], field(&block[66..], 1, e)];
    *out = from_grid(BlockType::IQ3_S, half_at(block, 0), index, |e| block[74 + e], |e| field(&block[106..], 4, e / 4));
}
