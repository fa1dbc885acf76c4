//! The passes over a recurrent head's matrix. A lane is a column, so each sum keeps the order of its definition.

use bytemuck::{cast_slice, cast_slice_mut};
use outcore_ops::scalar::math::TINY;
use outcore_ops::scalar::{MatrixPasses, MatrixUpdate};

use super::lanes::Simd;

/// The vectors of a row that go through a pass together, with their sums in registers.
const SPAN: usize = 4;

#[derive(Clone, Copy)]
pub struct Passes<S>(pub S);

impl<S: Simd> MatrixPasses for Passes<S> {
    #[inline(always)]
    fn recall(self, cells: &[f32], key: &[f32], out: &mut [f32]) {
        let spanned = out.len() - out.len() % (SPAN * S::LANES);
        for column in (0..spanned).step_by(SPAN * S::LANES) {
            self.recall_span::<SPAN>(cells, column, key, out);
        }
        for column in (spanned..out.len()).step_by(S::LANES) {
            self.recall_span::<1>(cells, column, key, out);
        }
    }

    #[inline(always)]
    fn learn(self, cells: &mut [f32], update: MatrixUpdate, query: &[f32], out: &mut [f32]) {
        let spanned = out.len() - out.len() % (SPAN * S::LANES);
        for column in (0..spanned).step_by(SPAN * S::LANES) {
            self.learn_span::<SPAN>(cells, column, update, query, out);
        }
        for column in (spanned..out.len()).step_by(S::LANES) {
            self.learn_span::<1>(cells, column, update, query, out);
        }
    }
}

impl<S: Simd> Passes<S> {
    #[inline(always)]
    fn recall_span<const N: usize>(self, cells: &[f32], column: usize, key: &[f32], out: &mut [f32]) {
        let simd = self.0;
        let mut parts = [[simd.zero(); N]; 4];
        for part in 0..4 {
            let mut sums = [simd.zero(); N];
            for four in 0..key.len() / 4 {
                let row = 4 * four + part;
                let cells = self.load::<N>(&cells[row * out.len() + column..]);
                let key = simd.splat_float(key[row]);
                for at in 0..N {
                    sums[at] = simd.add(sums[at], simd.mul(cells[at], key));
                }
            }
            parts[part] = sums;
        }
        self.store(self.total(parts), &mut out[column..]);
    }

    #[inline(always)]
    fn learn_span<const N: usize>(
        self,
        cells: &mut [f32],
        column: usize,
        update: MatrixUpdate,
        query: &[f32],
        out: &mut [f32],
    ) {
        let simd = self.0;
        let change = self.load::<N>(&update.change[column..]);
        let mut parts = [[simd.zero(); N]; 4];
        for part in 0..4 {
            let mut sums = [simd.zero(); N];
            for four in 0..query.len() / 4 {
                let row = 4 * four + part;
                let stored = &mut cells[row * out.len() + column..];
                let mut cells = self.load::<N>(stored);
                let decay = simd.splat_float(update.decays[row]);
                let key = simd.splat_float(update.key[row]);
                let query = simd.splat_float(query[row]);
                for at in 0..N {
                    cells[at] = self.settle(simd.add(simd.mul(cells[at], decay), simd.mul(key, change[at])));
                    sums[at] = simd.add(sums[at], simd.mul(cells[at], query));
                }
                self.store(cells, stored);
            }
            parts[part] = sums;
        }
        self.store(self.total(parts), &mut out[column..]);
    }

    #[inline(always)]
    fn total<const N: usize>(self, [mut sums, second, third, fourth]: [[S::Vector; N]; 4]) -> [S::Vector; N] {
        let simd = self.0;
        for at in 0..N {
            sums[at] = simd.add(simd.add(sums[at], second[at]), simd.add(third[at], fourth[at]));
        }
        sums
    }

    /// As `math::settle`. The sum's top bit is set where a magnitude is at least [`TINY`].
    #[inline(always)]
    fn settle(self, x: S::Vector) -> S::Vector {
        const SIGN: u32 = 1 << 31;
        let simd = self.0;
        let sum = simd.add_integers(simd.and(x, simd.splat(!SIGN)), simd.splat(SIGN - TINY.to_bits()));
        simd.and(x, simd.shift_right_signed(sum, 31))
    }

    #[inline(always)]
    fn load<const N: usize>(self, floats: &[f32]) -> [S::Vector; N] {
        let mut vectors = [self.0.zero(); N];
        cast_slice_mut::<_, f32>(&mut vectors).copy_from_slice(&floats[..N * S::LANES]);
        vectors
    }

    #[inline(always)]
    fn store<const N: usize>(self, vectors: [S::Vector; N], floats: &mut [f32]) {
        floats[..N * S::LANES].copy_from_slice(cast_slice(&vectors));
    }
}
