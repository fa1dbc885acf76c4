//! The constant tables of the types whose values are codes.

use crate::BlockType;

/// What a type's codes of four bits stand for.
#[derive(Clone, Copy, Debug)]
pub struct Codebook {
    pub levels: [i8; 16],
}

impl Codebook {
    #[inline]
    pub const fn of(kind: BlockType) -> Option<Self> {
        let levels = match kind {
            // Twice the floats of two exponent bits and one of mantissa.
            BlockType::MXFP4 => [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12],
            _ => return None,
        };
        Some(Self { levels })
    }
}
