//! One head of a recurrent layer, and one token. Every batch runs this plain recurrence, so none changes a bit.

use super::math::{exp, settle, sigmoid, silu, softplus};
use super::rows::norm_factor;
use crate::{Activation, Decay, DeltaRule, Recurrence, RecurrentHeads, Rule};

const TAPS: usize = Recurrence::TAPS;
const MAX_SIZE: usize = RecurrentHeads::MAX_KEY_SIZE;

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
pub fn recur(
    passes: impl MatrixPasses,
    head: &RecurrentHead,
    state: &mut [f32],
    token: RecurrentToken,
    out: &mut [f32],
) {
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
    let lines = [query, key, &mut value[..heads.value_size]];
    match &head.net.rule {
        Rule::Delta(rule) => delta(passes, head, rule, cells, lines, token, out),
        Rule::Mamba { .. } => mamba(passes, head, cells, lines, token.decay[0], out),
    }
}

#[inline(always)]
fn convolve(taps: &[f32], bias: &[f32], recent: &mut [f32], input: &[f32], line: &mut [f32]) {
    let size = line.len();
    let [first, second, third, last] =
        [&recent[..size], &recent[size..][..size], &recent[2 * size..][..size], &input[..size]];
    for (at, (x, taps)) in line.iter_mut().zip(&taps.as_chunks::<TAPS>().0[..size]).enumerate() {
        *x = first[at] * taps[0] + second[at] * taps[1] + third[at] * taps[2] + last[at] * taps[3];
    }
    recent.copy_within(size.., 0);
    recent[2 * size..].copy_from_slice(input);
    line.iter_mut().zip(bias).for_each(|(x, bias)| *x += bias);
    for x in line {
        *x = settle(silu(*x));
    }
}

#[inline(always)]
fn delta(
    passes: impl MatrixPasses,
    head: &RecurrentHead,
    rule: &DeltaRule,
    cells: &mut [f32],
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
    passes.recall(cells, asked, out);
    value.iter_mut().zip(&*out).for_each(|(x, known)| *x = settle((*x - known * answer_decay) * step));
    passes.learn(cells, MatrixUpdate { decays, key, change: value }, query, out);
    out.iter_mut().for_each(|x| *x = settle(*x));

    super::norm(out, head.result_weights, rule.norm);
    let gated = out.iter_mut().zip(token.gate);
    match rule.activation {
        Activation::Sigmoid => gated.for_each(|(x, gate)| *x = settle(*x * sigmoid(*gate))),
        _ => gated.for_each(|(x, gate)| *x = settle(*x * silu(*gate))),
    }
}

#[inline(always)]
fn mamba(
    passes: impl MatrixPasses,
    head: &RecurrentHead,
    cells: &mut [f32],
    [query, key, value]: [&mut [f32]; 3],
    time: f32,
    out: &mut [f32],
) {
    let step = softplus(time + head.decay_bias[0]);
    let decays = &[exp(head.decay_rate * step); MAX_SIZE][..key.len()];
    let change = &mut [0.0; RecurrentHeads::MAX_VALUE_SIZE][..value.len()];
    change.iter_mut().zip(&*value).for_each(|(change, value)| *change = settle(value * step));
    passes.learn(cells, MatrixUpdate { decays, key, change }, query, out);
    let skip = head.result_weights[0];
    out.iter_mut().zip(&*value).for_each(|(x, value)| *x = settle(*x + value * skip));
}

/// A matrix's rows decay, and it adds the product of `key` and `change`.
#[derive(Clone, Copy)]
pub struct MatrixUpdate<'a> {
    pub decays: &'a [f32],
    pub key: &'a [f32],
    pub change: &'a [f32],
}

/// Nearly all of the work: the passes over a head's matrix, whose rows are as long as `out`. These bodies define them,
/// and a CPU's kernels have their own.
pub trait MatrixPasses: Copy {
    /// What the matrix gives for a key. Rows are summed in four parts, by their index modulo 4.
    fn recall(self, cells: &[f32], key: &[f32], out: &mut [f32]) {
        let mut parts = [[0.0; RecurrentHeads::MAX_VALUE_SIZE]; 4];
        for (index, (row, key)) in cells.chunks_exact(out.len()).zip(key).enumerate() {
            parts[index % 4].iter_mut().zip(row).for_each(|(sum, cell)| *sum += cell * key);
        }
        for (at, out) in out.iter_mut().enumerate() {
            *out = (parts[0][at] + parts[1][at]) + (parts[2][at] + parts[3][at]);
        }
    }

    /// Updates the matrix, and finds what it then gives for `query`.
    fn learn(self, cells: &mut [f32], update: MatrixUpdate, query: &[f32], out: &mut [f32]) {
        for (row, (decay, key)) in cells.chunks_exact_mut(out.len()).zip(update.decays.iter().zip(update.key)) {
            row.iter_mut().zip(update.change).for_each(|(cell, change)| *cell = settle(*cell * decay + key * change));
        }
        self.recall(cells, query, out);
    }
}

#[derive(Clone, Copy)]
pub struct ScalarPasses;

impl MatrixPasses for ScalarPasses {}
