//! The ways in which a file stores a tensor's values.

use std::fmt;

/// How a run of values is stored. The discriminant is GGUF's id for the type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(non_camel_case_types)] // the names that users know
pub enum BlockType {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q5_0 = 6,
    Q8_0 = 8,
    Q4_K = 12,
    Q6_K = 14,
    BF16 = 30,
    MXFP4 = 39,
}

impl BlockType {
    pub const ALL: [Self; 9] =
        [Self::F32, Self::F16, Self::BF16, Self::Q4_0, Self::Q5_0, Self::Q8_0, Self::Q4_K, Self::Q6_K, Self::MXFP4];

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
            Self::Q4_0 => (32, 18),
            Self::Q5_0 => (32, 22),
            Self::Q8_0 => (32, 34),
            Self::Q4_K => (256, 144),
            Self::Q6_K => (256, 210),
            Self::MXFP4 => (32, 17),
        }
    }

    /// The bytes that a file takes for `values` values, which must be whole blocks.
    pub const fn bytes(self, values: usize) -> usize {
        values / self.block().0 * self.block().1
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
