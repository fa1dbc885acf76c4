//! One head of a gated delta net, and one token. Every batch runs this plain recurrence, so none changes a bit.

use super::math::{exp, settle, sigmoid, silu, softplus};
use super::rows::norm_factor;
use crate::{Activation, DeltaNet};

const TAPS: usize = DeltaNet::TAPS;
/// Columns of the matrix that go through the recurrence together. They do not depend on each other.
const COLUMNS: usize = 16;

/// A head's weights.
pub struct DeltaHead<'a> {
    pub net: &'a DeltaNet,
    /// The convolution's weights for its query, its key and its value.
    pub taps: [&'a [f32]; 3],
    pub decay_bias: f32,
    pub decay_rate: f32,
    pub norm_weight: &'a [f32],
}

/// A head's part of each of the net's inputs.
pub struct DeltaToken<'a> {
    pub mixed: [&'a [f32]; 3],
    pub gate: &'a [f32],
    pub decay: f32,
    pub step: f32,
}

/// `state` is as [`DeltaNet::head_floats`] says, and zeros at position 0.
///
/// The matrix decays, and then takes a step toward giving the value for the key. The result is what it gives for the
/// query, normalized and gated. Rows are summed in four parts, by their index modulo 4.
#[inline(always)]
pub fn recur(head: &DeltaHead, state: &mut [f32], token: DeltaToken, out: &mut [f32]) {
    let size = head.net.size;
    let (epsilon, gains) = head.net.unit_norms();
    let (matrix, recent) = state.split_at_mut(size * size);
    let mut lines = [[0.0; DeltaNet::MAX_SIZE]; 3];
    for (side, (line, recent)) in lines.iter_mut().zip(recent.chunks_exact_mut((TAPS - 1) * size)).enumerate() {
        let line = &mut line[..size];
        let input = &token.mixed[side][..size];
        for (at, (x, taps)) in line.iter_mut().zip(head.taps[side].as_chunks::<TAPS>().0).enumerate() {
            *x = recent[at] * taps[0]
                + recent[size + at] * taps[1]
                + recent[2 * size + at] * taps[2]
                + input[at] * taps[3];
        }
        recent.copy_within(size.., 0);
        recent[2 * size..].copy_from_slice(input);
        line.iter_mut().for_each(|x| *x = settle(silu(*x)));
        if let Some(&gain) = gains.get(side) {
            let factor = norm_factor(line, epsilon, gain);
            line.iter_mut().for_each(|x| *x = settle(*x * factor));
        }
    }
    let [query, key, value] = &lines;
    let decay = exp(head.decay_rate * softplus(token.decay + head.decay_bias));
    let step = sigmoid(token.step);

    let total = |parts: &[[f32; COLUMNS]; 4], at: usize| (parts[0][at] + parts[1][at]) + (parts[2][at] + parts[3][at]);
    let cells = matrix.as_chunks_mut::<COLUMNS>().0;
    let pitch = size / COLUMNS;
    for (block, out) in out.as_chunks_mut::<COLUMNS>().0.iter_mut().enumerate() {
        let mut known = [[0.0; COLUMNS]; 4];
        let mut found = [[0.0; COLUMNS]; 4];
        let mut change = [0.0; COLUMNS];
        for four in 0..size / 4 {
            for (row, known) in (4 * four..).zip(&mut known) {
                let cell = cells[row * pitch + block];
                let key = key[row];
                (0..COLUMNS).for_each(|at| known[at] += cell[at] * key);
            }
        }
        for (at, change) in change.iter_mut().enumerate() {
            *change = settle((value[block * COLUMNS + at] - total(&known, at) * decay) * step);
        }
        for four in 0..size / 4 {
            for (row, found) in (4 * four..).zip(&mut found) {
                let cell = &mut cells[row * pitch + block];
                let key = key[row];
                let query = query[row];
                (0..COLUMNS).for_each(|at| cell[at] = settle(cell[at] * decay + key * change[at]));
                (0..COLUMNS).for_each(|at| found[at] += cell[at] * query);
            }
        }
        out.iter_mut().enumerate().for_each(|(at, out)| *out = settle(total(&found, at)));
    }
    super::norm(out, head.norm_weight, head.net.norm);
    let gated = out.iter_mut().zip(token.gate);
    match head.net.activation {
        Activation::Sigmoid => gated.for_each(|(x, gate)| *x = settle(*x * sigmoid(*gate))),
        _ => gated.for_each(|(x, gate)| *x = settle(*x * silu(*gate))),
    }
}
