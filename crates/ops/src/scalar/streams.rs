//! Hyper-connections, on one token's row. Streams are summed in their order.

use super::math::{LOWEST, exp, reciprocal, reciprocal_root, settle, sigmoid};
use crate::{StreamOp, Weighing};

/// The partial sums of a dot product in [`match_stream`].
const LANES: usize = 64;

/// `weight` is given a stream and a column of the whole row.
#[inline]
pub fn mix(streams: &[f32], weight: impl Fn(usize, usize) -> f32, out: &mut [f32]) {
    let width = out.len();
    out.fill(0.0);
    for (index, stream) in streams.chunks_exact(width).enumerate() {
        for (column, (out, x)) in out.iter_mut().zip(stream).enumerate() {
            *out += x * weight(index, index * width + column);
        }
    }
    out.iter_mut().for_each(|out| *out = settle(*out));
}

pub fn spread_by_gates(streams: &[f32], delta: &[f32], gates: &[f32], out: &mut [f32]) {
    for ((out, stream), &gate) in out.chunks_exact_mut(delta.len()).zip(streams.chunks_exact(delta.len())).zip(gates) {
        super::add(stream, delta, [2.0 * sigmoid(gate), 1.0], out);
    }
}

pub fn spread_by_weights(streams: &[f32], delta: &[f32], weights: &[f32], out: &mut [f32]) {
    let count = streams.len() / delta.len();
    let (shares, matrix) = weights[count..].split_at(count);
    for (target, out) in out.chunks_exact_mut(delta.len()).enumerate() {
        mix(streams, |source, _| matrix[source * count + target], out);
        out.iter_mut().zip(delta).for_each(|(out, delta)| *out = settle(*out + delta * shares[target]));
    }
}

/// `out` has the logits at first.
pub fn weigh(weighing: &Weighing, count: usize, scales: &[f32], biases: &[f32], out: &mut [f32]) {
    let epsilon = weighing.epsilon;
    for (index, (x, bias)) in out.iter_mut().zip(biases).enumerate() {
        let part = (index / count).min(2);
        let logit = *x * scales[part] + bias;
        *x = [sigmoid(logit) + epsilon, 2.0 * sigmoid(logit), logit][part];
    }
    if out.len() < StreamOp::weight_count(count) {
        return;
    }
    let matrix = &mut out[2 * count..];
    for row in matrix.chunks_exact_mut(count) {
        let maximum = row.iter().copied().fold(LOWEST, f32::max);
        row.iter_mut().for_each(|x| *x = exp(*x - maximum));
        let inverse = reciprocal(row.iter().fold(0.0, |sum, x| sum + x));
        row.iter_mut().for_each(|x| *x = *x * inverse + epsilon);
    }
    // Columns come first and last.
    for round in 1..2 * weighing.iterations {
        for line in 0..count {
            let members = (0..count).map(|at| if round % 2 == 1 { at * count + line } else { line * count + at });
            let inverse = reciprocal(members.clone().fold(0.0, |sum, at| sum + matrix[at]) + epsilon);
            members.for_each(|at| matrix[at] = settle(matrix[at] * inverse));
        }
    }
}

/// One stream of [`StreamOp::Match`]. The gate's logit is the signed root of the dot product over the root of the width.
pub fn match_stream(key: &[f32], query: &[f32], value: &[f32], out: &mut [f32]) {
    let mut sums = [0.0; LANES];
    for (keys, queries) in key.chunks(LANES).zip(query.chunks(LANES)) {
        sums.iter_mut().zip(keys.iter().zip(queries)).for_each(|(sum, (key, query))| *sum += settle(key * query));
    }
    let score = settle(sums.iter().fold(0.0, |total, sum| total + sum) * reciprocal_root(key.len() as f32));
    let size = score.abs().max(1e-6);
    let gate = sigmoid(if score == 0.0 { 0.0 } else { (size * reciprocal_root(size)).copysign(score) });
    out.iter_mut().zip(value).for_each(|(out, x)| *out = settle(x * gate));
}
