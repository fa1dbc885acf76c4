//! Operations on one token's row.

use super::math::{exp, gelu, reciprocal, reciprocal_root, settle, sigmoid, silu};
use crate::layout::{BLOCK, GROUP};
use crate::{Activation, Norm};

/// Squares are summed by fours, then by blocks, then by groups.
#[inline(always)]
pub(super) fn norm_factor(row: &[f32], epsilon: f32, gain: f32) -> f32 {
    let four = |x: &[f32; 4]| x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3];
    let block = |x: &[f32]| x.as_chunks().0.iter().fold(0.0, |sum, x| sum + four(x));
    let group = |x: &[f32]| x.chunks(BLOCK).fold(0.0, |sum, x| sum + block(x));
    let squares = row.chunks(GROUP).fold(0.0, |sum, x| sum + group(x));
    reciprocal_root(squares * (1.0 / row.len() as f32) + epsilon) * gain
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
        match *gate {
            [gate] => out.iter_mut().zip(up).for_each(|(out, up)| *out = combine(gate, *up)),
            _ => out.iter_mut().zip(gate.iter().zip(up)).for_each(|(out, (gate, up))| *out = combine(*gate, *up)),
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

/// One slot of a routing.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Choice {
    pub expert: u32,
    pub weight: f32,
}

/// Fills `out` with the best experts, best first, weighted by a softmax over them. Ties go to the lower index.
/// The order is total, so that even NaN logits name distinct experts.
pub fn route(logits: &[f32], out: &mut [Choice]) {
    let better = |a: &usize, b: &usize| logits[*a].total_cmp(&logits[*b]).then(b.cmp(a));
    let mut last = None;
    for choice in out.iter_mut() {
        last = (0..logits.len()).filter(|expert| last.is_none_or(|last| better(expert, &last).is_lt())).max_by(better);
        choice.expert = last.expect("a token uses no more experts than there are") as u32;
    }
    let best = logits[out[0].expert as usize];
    out.iter_mut().for_each(|choice| choice.weight = exp(logits[choice.expert as usize] - best));
    let inverse = reciprocal(out.iter().fold(0.0, |sum, choice| sum + choice.weight));
    out.iter_mut().for_each(|choice| choice.weight *= inverse);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ties_go_to_the_lower_expert_and_nan_names_none_twice() {
        let experts = |logits: &[f32]| {
            let mut out = [Choice { expert: 9, weight: 0.0 }; 3];
            route(logits, &mut out);
            out.map(|choice| choice.expert)
        };
        assert_eq!(experts(&[1.0, 2.0, -3.0, 2.0, 1.0]), [1, 3, 0]);
        assert_eq!(experts(&[f32::NAN; 4]), [0, 1, 2]);
    }
}
