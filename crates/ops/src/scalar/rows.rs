//! Operations on one token's row.

use super::Choice;
use super::math::{gelu, reciprocal, reciprocal_root, settle, sigmoid, silu, softplus};
use crate::layout::{BLOCK, GROUP};
use crate::{Activation, Norm};

/// Terms are summed by fours, then by blocks, then by groups.
#[inline(always)]
fn mean_of(row: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let four = |x: &[f32; 4]| term(x[0]) + term(x[1]) + term(x[2]) + term(x[3]);
    let block = |x: &[f32]| x.as_chunks().0.iter().fold(0.0, |sum, x| sum + four(x));
    let group = |x: &[f32]| x.chunks(BLOCK).fold(0.0, |sum, x| sum + block(x));
    row.chunks(GROUP).fold(0.0, |sum, x| sum + group(x)) * (1.0 / row.len() as f32)
}

#[inline(always)]
pub(super) fn norm_factor(row: &[f32], epsilon: f32, gain: f32) -> f32 {
    reciprocal_root(mean_of(row, |x| x * x) + epsilon) * gain
}

/// Subtracts the mean, which makes a layer norm of the norm that follows.
pub fn center(row: &mut [f32]) {
    let mean = mean_of(row, |x| x);
    row.iter_mut().for_each(|x| *x = settle(*x - mean));
}

/// Normalizes in place.
#[inline]
pub fn norm(row: &mut [f32], weight: &[f32], norm: Norm) {
    let factor = norm_factor(row, norm.epsilon, norm.gain);
    row.iter_mut().zip(weight).for_each(|(x, weight)| *x = *x * factor * weight);
}

#[inline(always)]
pub fn glu(activation: Activation, gate: &[f32], up: &[f32], out: &mut [f32]) {
    #[inline(always)]
    fn each(gate: &[f32], up: &[f32], out: &mut [f32], combine: impl Fn(f32, f32) -> f32) {
        let served = up.len() / gate.len();
        if served == 1 {
            return out.iter_mut().zip(gate.iter().zip(up)).for_each(|(out, (gate, up))| *out = combine(*gate, *up));
        }
        for (&gate, (out, up)) in gate.iter().zip(out.chunks_mut(served).zip(up.chunks(served))) {
            out.iter_mut().zip(up).for_each(|(out, up)| *out = combine(gate, *up));
        }
    }
    match activation {
        Activation::Silu => each(gate, up, out, |gate, up| silu(gate) * up),
        Activation::Gelu => each(gate, up, out, |gate, up| gelu(gate) * up),
        Activation::Sigmoid => each(gate, up, out, |gate, up| sigmoid(gate) * up),
        Activation::Identity => each(gate, up, out, |gate, up| gate * up),
        Activation::ClampedSilu => each(gate, up, out, |gate, up| {
            let gate = if gate > 7.0 { 7.0 } else { gate };
            gate * sigmoid(gate * 1.702) * (up.clamp(-7.0, 7.0) + 1.0)
        }),
        Activation::Relu => each(gate, up, out, |gate, up| if gate > 0.0 { settle(gate * up) } else { 0.0 }),
        Activation::Softplus => each(gate, up, out, |gate, up| softplus(gate) * up),
        Activation::LimitedSilu(limit) => {
            each(gate, up, out, |gate, up| silu(if gate > limit { limit } else { gate }) * up.clamp(-limit, limit));
        }
    }
}

#[inline]
pub fn add(base: &[f32], delta: &[f32], [scale, gain]: [f32; 2], out: &mut [f32]) {
    let terms = base.iter().zip(delta);
    out.iter_mut().zip(terms).for_each(|(out, (base, delta))| *out = settle((base + delta * scale) * gain));
}

#[inline]
pub fn bias(input: &[f32], bias: &[f32], out: &mut [f32]) {
    out.iter_mut().zip(input.iter().zip(bias)).for_each(|(out, (x, bias))| *out = settle(x + bias));
}

#[inline]
pub fn cap(input: &[f32], limit: f32, out: &mut [f32]) {
    let steepness = 2.0 * reciprocal(limit);
    out.iter_mut().zip(input).for_each(|(out, x)| *out = (2.0 * sigmoid(x * steepness) - 1.0) * limit);
}

/// Sums a token's slots, which are consecutive rows, in the order of their ranks.
#[inline]
pub fn moe_combine(slots: &[f32], choices: &[Choice], scales: Option<&[f32]>, out: &mut [f32]) {
    out.fill(0.0);
    for (slot, choice) in slots.chunks_exact(out.len()).zip(choices) {
        let weight = choice.weight * scales.map_or(1.0, |scales| scales[choice.expert as usize]);
        out.iter_mut().zip(slot).for_each(|(out, x)| *out += x * weight);
    }
}

/// Adds one tap of [`crate::Op::ConvolveOutputs`] to a sum that starts as zeros.
pub fn add_tap(input: &[f32], weights: &[f32], own_weights: &[f32], sum: &mut [f32]) {
    let group = sum.len() / own_weights.len();
    for (column, sum) in sum.iter_mut().enumerate() {
        *sum = settle(*sum + (weights[column] + own_weights[column / group]) * input[column]);
    }
}
