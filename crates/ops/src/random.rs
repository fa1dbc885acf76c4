//! Seeded numbers and weights.

use half::{bf16, f16};
use outcore_formats::BlockType;

use crate::{Matrix, layout, packing};

/// A seeded generator (SplitMix64).
pub struct Random(pub u64);

impl Random {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ z >> 31
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.bits() % limit as u64) as usize
    }

    /// Uniform between -1 and 1.
    pub fn signed(&mut self) -> f32 {
        (self.bits() >> 40) as f32 / (1 << 23) as f32 - 1.0
    }

    /// Rows in GGUF's form that keep an input's size. Quantized ones have every byte value, and some subnormal scales.
    pub fn weights(&mut self, kind: BlockType, columns: usize, rows: usize) -> Vec<u8> {
        let size = 1.7 / (columns as f32).sqrt();
        let mut bytes: Vec<u8> = (0..kind.bytes(columns) * rows).map(|_| self.bits() as u8).collect();
        for block in bytes.chunks_exact_mut(kind.block().1) {
            set_scales(kind, block, self.signed() * size * if self.below(16) == 0 { 1e-3 } else { 1.0 });
        }
        bytes.chunks_exact_mut(kind.bytes(columns)).for_each(|row| share_scales(kind, row));
        bytes
    }

    /// One matrix of a stack, as kernels read it.
    pub(crate) fn strips(&mut self, matrix: &Matrix) -> Vec<u8> {
        let mut strips = vec![0; matrix.bytes()];
        let &Matrix { kind, columns, rows, .. } = matrix;
        let mut stored = self.weights(kind, columns, rows);
        if kind == BlockType::F16 {
            // Most have only the bits of a BF16, which is what packs.
            stored.iter_mut().step_by(2).filter(|low| **low >= 8).for_each(|low| *low &= !7);
        }
        match matrix.packing {
            Some(room) => packing::pack(kind, columns, room, &stored, &mut strips).expect("the room is ample"),
            None => layout::repack(kind, columns, &stored, &mut strips),
        }
        strips
    }
}

/// Gives a row's blocks the first one's scale and zero point, wherever the type has them share these.
fn share_scales(kind: BlockType, row: &mut [u8]) {
    let span_bytes = if kind == BlockType::NVFP4 { row.len() } else { kind.bytes(kind.span()) };
    let shared_bytes = size_of::<f32>() + usize::from(kind.has_zero_points());
    for span in row.chunks_mut(span_bytes) {
        for start in (0..span.len()).step_by(kind.block().1).skip(1) {
            span.copy_within(..shared_bytes, start);
        }
    }
}

/// Gives a stored block the scales with which random codes make values of about `size`. A float becomes `size`.
pub fn set_scales(kind: BlockType, block: &mut [u8], size: f32) {
    let mut halves = |places: &[(usize, f32)]| {
        for &(at, spread) in places {
            block[at..at + 2].copy_from_slice(&f16::from_f32(size / spread).to_le_bytes());
        }
    };
    match kind {
        BlockType::F32 => block.copy_from_slice(&size.to_le_bytes()),
        BlockType::BF16 => block.copy_from_slice(&bf16::from_f32(size).to_le_bytes()),
        BlockType::F16 => halves(&[(0, 1.0)]),
        BlockType::Q2_0 => halves(&[(0, 1.2)]),
        BlockType::Q4_0 => halves(&[(0, 5.0)]),
        BlockType::Q5_0 => halves(&[(0, 9.0)]),
        BlockType::Q8_0 => halves(&[(0, 74.0)]),
        BlockType::Q4_K => halves(&[(0, 250.0), (2, 33.0)]),
        BlockType::Q6_K => halves(&[(208, 1400.0)]),
        BlockType::Q4_1 => halves(&[(0, 5.0), (2, -0.67)]),
        BlockType::Q5_1 => halves(&[(0, 9.0), (2, -0.58)]),
        BlockType::Q2_K => halves(&[(80, 14.0), (82, 9.3)]),
        BlockType::Q3_K => halves(&[(108, 43.0)]),
        BlockType::Q5_K => halves(&[(0, 500.0), (2, 32.0)]),
        BlockType::IQ1_S => halves(&[(0, 7.0)]),
        BlockType::IQ1_M => {
            let bits = f16::from_f32(size / 7.0).to_bits();
            (0..4).for_each(|i| block[49 + 2 * i] = block[49 + 2 * i] & 15 | ((bits >> (4 * i)) as u8) << 4);
        }
        BlockType::IQ2_XXS | BlockType::IQ2_XS | BlockType::IQ2_S => halves(&[(0, 50.0)]),
        BlockType::IQ3_XXS | BlockType::IQ3_S => halves(&[(0, 150.0)]),
        BlockType::IQ4_NL => halves(&[(0, 70.0)]),
        BlockType::IQ4_XS => halves(&[(0, 1300.0)]),
        BlockType::MXFP4 => block[0] = ((size / 2.0).to_bits() >> 23) as u8,
        BlockType::NVFP4 => block[..4].copy_from_slice(&(size / 300.0).to_le_bytes()),
        BlockType::F8_E4M3 => {
            block[..4].copy_from_slice(&(size / 100.0).to_le_bytes());
            // NaN becomes the largest number.
            block[4..].iter_mut().filter(|code| **code & 0x7f == 0x7f).for_each(|code| *code -= 1);
        }
        BlockType::Q4_BF16 => block[..2].copy_from_slice(&bf16::from_f32(size / 5.0).to_le_bytes()),
        BlockType::INT4_G32 | BlockType::INT4_G64 | BlockType::INT4_G128 | BlockType::INT4_F32 => {
            let kept_bits = if kind == BlockType::INT4_F32 { !0 } else { !0x1fff };
            block[..4].copy_from_slice(&((size / 6.5).to_bits() & kept_bits).to_le_bytes());
            block[4] &= 15;
        }
    }
}
