//! The constant tables of the types whose values are codes. They are part of GGUF, as ggml defines it.

use crate::BlockType;

/// What a type's codes of four bits stand for.
#[derive(Clone, Copy, Debug)]
pub struct Codebook {
    pub levels: [i8; 16],
    /// The grid, for a type that stores indices into one and not the codes themselves.
    pub grid: Option<Grid>,
}

/// The runs of codes that a type can store, each without its highest bit, which is a sign.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    /// The entries, whose number is a power of two. Code `i` is at [`Self::shift`]`(i)`.
    pub entries: &'static [u32],
    /// The codes in an entry: 4 or 8.
    pub width: usize,
    /// The power of two that makes up for levels and scales being whole numbers.
    pub unit: f32,
}

impl Grid {
    /// Nibbles in this order become two words of four bytes by a mask and a shift.
    pub const fn shift(code: usize) -> usize {
        code % 4 * 8 + code / 4 * 4
    }
}

impl Codebook {
    #[inline]
    pub const fn of(kind: BlockType) -> Option<Self> {
        use BlockType::*;
        let levels = match kind {
            // Twice the floats of two exponent bits and one of mantissa.
            MXFP4 | NVFP4 => signed([0, 1, 2, 3, 4, 6, 8, 12]),
            IQ4_NL | IQ4_XS => [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113],
            IQ3_S => signed([1, 3, 5, 7, 9, 11, 13, 15]),
            IQ3_XXS => signed([4, 12, 20, 28, 36, 44, 52, 62]),
            IQ2_XXS | IQ2_XS | IQ2_S => signed([8, 25, 43, 0, 0, 0, 0, 0]),
            // In eighths: -1, 0 or 1, and an eighth that has the sign.
            IQ1_S | IQ1_M => [-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0],
            _ => return None,
        };
        let (entries, width, unit): (&[u32], _, _) = match kind {
            IQ1_S | IQ1_M => (&IQ1_GRID, 8, 0.125),
            IQ2_XXS => (&IQ2_XXS_GRID, 8, 0.125),
            IQ2_XS => (&IQ2_XS_GRID, 8, 0.125),
            IQ2_S => (&IQ2_S_GRID, 8, 0.125),
            IQ3_XXS => (&IQ3_XXS_GRID, 4, 0.25),
            IQ3_S => (&IQ3_S_GRID, 4, 1.0),
            _ => return Some(Self { levels, grid: None }),
        };
        Some(Self { levels, grid: Some(Grid { entries, width, unit }) })
    }
}

/// What [`e4m3_units`] counts in.
pub const E4M3_UNIT: f32 = 1.0 / 1024.0;

/// A float of a sign, four exponent bits and three of mantissa, as a whole number. The codes of NaN count as ±480.
#[inline]
pub const fn e4m3_units(code: u8) -> i32 {
    let exponent = code >> 3 & 15;
    let mantissa = (code & 7) as i32;
    let size = if exponent == 0 { 2 * mantissa } else { (8 + mantissa) << exponent };
    if code < 0x80 { size } else { -size }
}

const fn signed(sizes: [i8; 8]) -> [i8; 16] {
    let [a, b, c, d, e, f, g, h] = sizes;
    [a, b, c, d, e, f, g, h, -a, -b, -c, -d, -e, -f, -g, -h]
}

static IQ1_GRID: [u32; 2048] = entries(include_bytes!("grids/iq1_s.txt"));
static IQ2_XXS_GRID: [u32; 256] = entries(include_bytes!("grids/iq2_xxs.txt"));
static IQ2_XS_GRID: [u32; 512] = entries(include_bytes!("grids/iq2_xs.txt"));
static IQ2_S_GRID: [u32; 1024] = entries(include_bytes!("grids/iq2_s.txt"));
static IQ3_XXS_GRID: [u32; 256] = entries(include_bytes!("grids/iq3_xxs.txt"));
static IQ3_S_GRID: [u32; 512] = entries(include_bytes!("grids/iq3_s.txt"));

/// Reads a word for each entry, with a digit for each code.
const fn entries<const COUNT: usize>(mut text: &[u8]) -> [u32; COUNT] {
    let mut entries = [0; COUNT];
    let mut entry = 0;
    let mut code = 0;
    while let [byte, rest @ ..] = text {
        if byte.is_ascii_digit() {
            entries[entry] |= ((*byte - b'0') as u32) << Grid::shift(code);
            code += 1;
        } else if code > 0 {
            entry += 1;
            code = 0;
        }
        text = rest;
    }
    assert!(entry == COUNT);
    entries
}
