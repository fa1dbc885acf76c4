//! What the shared kernel bodies ask of an instruction set.

use bytemuck::Pod;
use half::f16;
use outcore_ops::layout::{PLANE, STRIP};

/// An instruction set. Holding a value proves that the CPU has it.
///
/// Every method, and every function between it and [`vectorized`], must be `#[inline(always)]`: otherwise it is
/// compiled without the instruction set, and each instruction becomes a call.
pub trait Simd: Copy + Send + Sync + 'static {
    /// Lanes of 32 bits, which each method reads as floats, integers or bytes.
    type Vector: Pod;
    /// 8 or 16.
    const LANES: usize = size_of::<Self::Vector>() / size_of::<u32>();
    /// The strips of a *panel*, which has a row for each lane.
    const STRIPS: usize = Self::LANES / STRIP;
    /// How many vectors the registers hold.
    const REGISTERS: usize;
    /// The largest total that the weights met by one byte position may have in a run of [`Self::dot`].
    const DOT_LIMIT: usize;
    /// Whether [`Self::dot`] reads weights as signed bytes, and not as unsigned ones.
    const SIGNED_WEIGHTS: bool = false;

    /// Calls `body` from a function that is compiled for this instruction set.
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;
    /// A hint, for which any address will do.
    fn prefetch(self, address: *const u8);

    fn splat(self, bits: u32) -> Self::Vector;
    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn xor(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn shift_left(self, a: Self::Vector, bits: usize) -> Self::Vector;
    fn shift_right(self, a: Self::Vector, bits: usize) -> Self::Vector;
    fn shift_right_signed(self, a: Self::Vector, bits: usize) -> Self::Vector;
    fn add_integers(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn to_float(self, a: Self::Vector) -> Self::Vector;
    /// Replaces each byte, which is under 16, by that entry of a table.
    fn translate(self, bytes: Self::Vector, table: [u8; 16]) -> Self::Vector;
    /// Each lane's entry of a table, whose length is a power of two. Higher bits of an index are ignored.
    fn gather(self, table: &[u32], indices: Self::Vector) -> Self::Vector;

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`, rounded once: only for products that are exact.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// `b`, unless `a` is greater.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// Adds the products of each lane's four weights and four inputs, within ±127, to a run that began at zero.
    /// The run's form is the instruction set's own, until [`Self::end_dot`].
    fn dot(self, run: Self::Vector, weights: Self::Vector, inputs: Self::Vector) -> Self::Vector;
    fn end_dot(self, run: Self::Vector) -> Self::Vector;
    /// In each 16 bits, the sum of the products of its two bytes. Those of `small` are under 128, and `signed` within ±127.
    fn dot_pairs(self, small: Self::Vector, signed: Self::Vector) -> Self::Vector;
    /// Adds the products of each lane's two signed integers of 16 bits.
    fn dot_shorts(self, sums: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// Transposes the first [`Self::STRIPS`] planes: vector `w` has word `w` of each cell. The order of the cells is
    /// the instruction set's own, until [`Self::in_order`].
    fn words(self, planes: [&[u8; PLANE]; 2]) -> [Self::Vector; 4];
    /// A word for each row of the first [`Self::STRIPS`] strips, in the same order.
    fn row_words(self, words: [&[u8; 4 * STRIP]; 2]) -> Self::Vector;
    /// Moves what each lane holds for a cell to the lane with that cell's number.
    fn in_order(self, a: Self::Vector) -> Self::Vector;
    /// The low and the high f16 of each lane, as floats.
    fn halves(self, a: Self::Vector) -> [Self::Vector; 2];
    /// The first [`Self::STRIPS`] cells, as floats.
    fn widen(self, cells: [&[f16; 8]; 2]) -> Self::Vector;
    /// Rounds to nearest, with ties to even.
    fn narrow(self, floats: [f32; 8]) -> [f16; 8];

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat(0)
    }

    #[inline(always)]
    fn splat_float(self, x: f32) -> Self::Vector {
        self.splat(x.to_bits())
    }
}

/// Compiles an expression for an instruction set.
macro_rules! vectorized {
    ($simd:expr, $body:expr) => {
        $simd.enter(
            #[inline(always)]
            || $body,
        )
    };
}
pub(super) use vectorized;
