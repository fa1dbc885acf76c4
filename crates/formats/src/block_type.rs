//! The ways in which a file stores a tensor's values.

use std::fmt;

/// How a run of values is stored. The discriminant is GGUF's id for the type, if it has one.
///
/// Files keep the scales of the types from NVFP4 on in tensors of their own, wholly or in part. The view copies a scale
/// into each block that it is for, and kernels keep it once for each [`Self::span`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(non_camel_case_types)] // the names that users know
pub enum BlockType {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q2_K = 10,
    Q3_K = 11,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    IQ2_XXS = 16,
    IQ2_XS = 17,
    IQ3_XXS = 18,
    IQ1_S = 19,
    IQ4_NL = 20,
    IQ3_S = 21,
    IQ2_S = 22,
    IQ4_XS = 23,
    IQ1_M = 29,
    BF16 = 30,
    MXFP4 = 39,
    Q2_0 = 42,
    NVFP4 = 40,
    F8_E4M3 = 43,
    /// Q4_0 with a BF16 for its scale.
    Q4_BF16 = 100,
    /// Nibbles with a zero point and a scale for each 32, 64 or 128. The scale has no more bits than an F16.
    INT4_G32 = 101,
    INT4_G64 = 102,
    INT4_G128 = 103,
    /// As INT4_G32, with any F32 for its scale.
    INT4_F32 = 104,
}

impl BlockType {
    pub const ALL: [Self; 31] = {
        use BlockType::*;
        [
            F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS,
            IQ2_S, IQ3_XXS, IQ3_S, IQ4_XS, IQ4_NL, MXFP4, Q2_0, NVFP4, F8_E4M3, Q4_BF16, INT4_G32, INT4_G64, INT4_G128,
            INT4_F32,
        ]
    };

    pub const fn from_id(id: u32) -> Option<Self> {
        let mut index = 0;
        while index < Self::ALL.len() && Self::ALL[index] as u32 != id {
            index += 1;
        }
        if index < Self::ALL.len() { Some(Self::ALL[index]) } else { None }
    }

    /// The values in one stored block, and its bytes.
    pub const fn block(self) -> (usize, usize) {
        match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::BF16 => (1, 2),
            Self::MXFP4 => (32, 17),
            Self::Q4_0 | Self::IQ4_NL | Self::Q4_BF16 => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::INT4_G32 | Self::INT4_G64 | Self::INT4_G128 | Self::INT4_F32 => (32, 21),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q8_0 => (32, 34),
            Self::F8_E4M3 => (32, 36),
            Self::Q2_0 => (64, 18),
            Self::NVFP4 => (64, 40),
            Self::IQ1_S => (256, 50),
            Self::IQ1_M => (256, 56),
            Self::IQ2_XXS => (256, 66),
            Self::IQ2_XS => (256, 74),
            Self::IQ2_S => (256, 82),
            Self::Q2_K => (256, 84),
            Self::IQ3_XXS => (256, 98),
            Self::Q3_K | Self::IQ3_S => (256, 110),
            Self::IQ4_XS => (256, 136),
            Self::Q4_K => (256, 144),
            Self::Q5_K => (256, 176),
            Self::Q6_K => (256, 210),
        }
    }

    /// The bytes that a file takes for `values` values, which must be whole blocks.
    pub const fn bytes(self, values: usize) -> usize {
        values / self.block().0 * self.block().1
    }

    /// So many values, counted from a row's start, have the same scale and zero point in all their blocks. NVFP4's
    /// blocks have the same F32 in a whole row.
    pub const fn span(self) -> usize {
        match self {
            Self::INT4_G64 => 64,
            Self::INT4_G128 | Self::F8_E4M3 => 128,
            _ => self.block().0,
        }
    }

    pub const fn has_zero_points(self) -> bool {
        matches!(self, Self::INT4_G32 | Self::INT4_G64 | Self::INT4_G128 | Self::INT4_F32)
    }

    pub(crate) const fn is_in_gguf(self) -> bool {
        (self as u32) < Self::Q4_BF16 as u32
    }

    /// The bytes at a block's start that a GGUF file lacks: an F32 from the matrix's `.scale` tensor.
    pub(crate) const fn factor_bytes(self) -> usize {
        if matches!(self, Self::NVFP4 | Self::F8_E4M3) { size_of::<f32>() } else { 0 }
    }

    pub const fn is_quantized(self) -> bool {
        self.block().0 > 1
    }
}

impl fmt::Display for BlockType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
