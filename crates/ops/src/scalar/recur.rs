//! One head of a recurrent layer, and one token. Every batch runs this plain recurrence, so none changes a bit.

use super::math::{exp, settle, sigmoid, silu, softplus};
use super::rows::norm_factor;
use crate::{Activation, Decay, DeltaRule, Recurrence, RecurrentHeads, Rule};

const TAPS: usize = Recurrence::TAPS;
const MAX_SIZE: usize = RecurrentHeads::MAX_KEY_SIZE;
/// Columns of the matrix that go through the recurrence together. They do not depend on each other.
const COLUMNS: usize = 16;

/// A head's weights.
pub struct RecurrentHead<'a> {
    pub net: &'a Recurrence,
    /// The convolution's weights for its query, its key and its value, and their biases, which may be empty.
    pub taps: [&'a [f32]; 3],
    pub conv_bias: [&'a [f32]; 3],
    pub decay_bias: &'a [f32],
    pub decay_rate: f32,
    /// Under the delta rule the weights of the result's norm, and under Mamba's the head's one `skip`.
    pub result_weights: &'a [f32],
}

/// A head's part of each of the layer's inputs.
pub struct RecurrentToken<'a> {
    pub lines: [&'a [f32]; 3],
    pub decay: &'a [f32],
    /// Only the delta rule reads the step and the gate.
    pub step: f32,
    pub gate: &'a [f32],
}

/// `state` is as [`RecurrentHeads::state_floats`] says, and zeros at position 0.
///
/// The matrix decays, and then learns from the key and the value by its [`Rule`]. The result is made of what it then
/// gives for the query.
#[inline(always)]
pub fn recur(head: &RecurrentHead, state: &mut [f32], token: RecurrentToken, out: &mut [f32]) {
    let heads = &head.net.heads;
    let (cells, mut recent) = state.split_at_mut(heads.key_size * heads.value_size);
    let mut lines = [[0.0; MAX_SIZE]; 3];
    for (side, (line, size)) in lines.iter_mut().zip(heads.sizes()).enumerate() {
        let recent = recent.split_off_mut(..(TAPS - 1) * size).expect("a state has each line's last inputs");
        convolve(head.taps[side], head.conv_bias[side], recent, token.lines[side], &mut line[..size]);
    }
    let [query, key, value] = &mut lines;
    let query = &mut query[..heads.key_size];
    let key = &mut key[..heads.key_size];
    let matrix = Matrix { cells: cells.as_chunks_mut().0, pitch: heads.value_size / COLUMNS };
    match &head.net.rule {
        Rule::Delta(rule) => delta(head, rule, matrix, [query, key, value], token, out),
        Rule::Mamba { .. } => mamba(head, matrix, [query, key, value], token.decay[0], out),
    }
}

#[inline(always)]
fn convolve(taps: &[f32], bias: &[f32], recent: &mut [f32], input: &[f32], line: &mut [f32]) {
    let size = line.len();
    let input = &input[..size];
    for (at, (x, taps)) in line.iter_mut().zip(taps.as_chunks::<TAPS>().0).enumerate() {
        *x = recent[at] * taps[0] + recent[size + at] * taps[1] + recent[2 * size + at] * taps[2] + input[at] * taps[3];
    }
    recent.copy_within(size.., 0);
    recent[2 * size..].copy_from_slice(input);
    line.iter_mut().zip(bias).for_each(|(x, bias)| *x += bias);
    line.iter_mut().for_each(|x| *x = settle(silu(*x)));
}

#[inline(always)]
fn delta(
    head: &RecurrentHead,
    rule: &DeltaRule,
    mut matrix: Matrix,
    [query, key, value]: [&mut [f32]; 3],
    token: RecurrentToken,
    out: &mut [f32],
) {
    let (epsilon, [query_gain, key_gain]) = head.net.heads.unit_norms();
    for (line, gain) in [(&mut *query, query_gain), (&mut *key, key_gain)] {
        let factor = norm_factor(line, epsilon, gain);
        line.iter_mut().for_each(|x| *x = settle(*x * factor));
    }
    let decays = &mut [0.0; MAX_SIZE][..key.len()];
    let rate = head.decay_rate;
    let inputs = decays.iter_mut().zip(token.decay.iter().zip(head.decay_bias));
    match rule.decay {
        Decay::PerHead => decays.fill(exp(rate * softplus(token.decay[0] + head.decay_bias[0]))),
        Decay::PerChannel { bound: None } => {
            for (decay, (x, bias)) in inputs {
                *decay = exp(rate * softplus(x + bias));
            }
        }
        Decay::PerChannel { bound: Some(bound) } => {
            for (decay, (x, bias)) in inputs {
                *decay = exp(bound * sigmoid(-rate * (x + bias)));
            }
        }
    }

    // What the decayed matrix gives for the key is found before it decays: a head's one decay multiplies the answer,
    // and those of its channels multiply the key.
    let mut decayed_key = [0.0; MAX_SIZE];
    let (asked, answer_decay) = if rule.decay == Decay::PerHead {
        (&*key, decays[0])
    } else {
        decayed_key.iter_mut().zip(key.iter().zip(&*decays)).for_each(|(x, (key, decay))| *x = settle(key * decay));
        (&decayed_key[..key.len()], 1.0)
    };
    let step = sigmoid(token.step);
    let blocks = out.as_chunks_mut::<COLUMNS>().0.iter_mut().zip(value.as_chunks::<COLUMNS>().0);
    for (block, (out, value)) in blocks.enumerate() {
        let mut change = matrix.recall(block, asked);
        change.iter_mut().zip(value).for_each(|(x, value)| *x = settle((value - *x * answer_decay) * step));
        let found = matrix.learn(block, decays, key, change, query);
        out.iter_mut().zip(found).for_each(|(out, found)| *out = settle(found));
    }

    super::norm(out, head.result_weights, rule.norm);
    let gated = out.iter_mut().zip(token.gate);
    match rule.activation {
        Activation::Sigmoid => gated.for_each(|(x, gate)| *x = settle(*x * sigmoid(*gate))),
        _ => gated.for_each(|(x, gate)| *x = settle(*x * silu(*gate))),
    }
}

#[inline(always)]
fn mamba(head: &RecurrentHead, mut matrix: Matrix, [query, key, value]: [&[f32]; 3], time: f32, out: &mut [f32]) {
    let step = softplus(time + head.decay_bias[0]);
    let decays = &[exp(head.decay_rate * step); MAX_SIZE][..key.len()];
    let skip = head.result_weights[0];
    let blocks = out.as_chunks_mut::<COLUMNS>().0.iter_mut().zip(value.as_chunks::<COLUMNS>().0);
    for (block, (out, value)) in blocks.enumerate() {
        let mut change = *value;
        change.iter_mut().for_each(|x| *x = settle(*x * step));
        let found = matrix.learn(block, decays, key, change, query);
        (0..COLUMNS).for_each(|at| out[at] = settle(found[at] + value[at] * skip));
    }
}

/// A head's matrix, in blocks of columns. Rows are summed in four parts, by their index modulo 4.
struct Matrix<'a> {
    cells: &'a mut [[f32; COLUMNS]],
    /// The blocks in a row.
    pitch: usize,
}

impl Matrix<'_> {
    /// What a block gives for a key.
    #[inline(always)]
    fn recall(&self, block: usize, key: &[f32]) -> [f32; COLUMNS] {
        let mut known = [[0.0; COLUMNS]; 4];
        for four in 0..key.len() / 4 {
            for (row, known) in (4 * four..).zip(&mut known) {
                let cell = self.cells[row * self.pitch + block];
                let key = key[row];
                (0..COLUMNS).for_each(|at| known[at] += cell[at] * key);
            }
        }
        total(known)
    }

    /// Decays a block's rows, and adds the product of `key` and `change`. Returns what it then gives for `query`.
    #[inline(always)]
    fn learn(
        &mut self,
        block: usize,
        decays: &[f32],
        key: &[f32],
        change: [f32; COLUMNS],
        query: &[f32],
    ) -> [f32; COLUMNS] {
        let mut found = [[0.0; COLUMNS]; 4];
        for four in 0..key.len() / 4 {
            for (row, found) in (4 * four..).zip(&mut found) {
                let stored = &mut self.cells[row * self.pitch + block];
                let mut cell = *stored;
                let [decay, key, query] = [decays[row], key[row], query[row]];
                (0..COLUMNS).for_each(|at| cell[at] = settle(cell[at] * decay + key * change[at]));
                (0..COLUMNS).for_each(|at| found[at] += cell[at] * query);
                *stored = cell;
            }
        }
        total(found)
    }
}

#[inline(always)]
fn total([mut sum, second, third, fourth]: [[f32; COLUMNS]; 4]) -> [f32; COLUMNS] {
    (0..COLUMNS).for_each(|at| sum[at] = (sum[at] + second[at]) + (third[at] + fourth[at]));
    sum
}
