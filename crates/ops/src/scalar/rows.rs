//! Operations on one token's row.

use super::math::{exp, reciprocal, reciprocal_root, settle, silu};
use crate::Norm;
use crate::layout::{BLOCK, GROUP};

/// Normalizes in place. Squares are summed by fours, then by blocks, then by groups.
#[inline]
pub fn norm(row: &mut [f32], weight: &[f32], norm: Norm) {
    let four = |x: &[f32; 4]| x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3];
    let block = |x: &[f32]| x.as_chunks().0.iter().fold(0.0, |sum, x| sum + four(x));
    let group = |x: &[f32]| x.chunks(BLOCK).fold(0.0, |sum, x| sum + block(x));
    let squares = row.chunks(GROUP).fold(0.0, |sum, x| sum + group(x));
    let factor = reciprocal_root(squares * (1.0 / row.len() as f32) + norm.epsilon) * norm.gain;
    row.iter_mut().zip(weight).for_each(|(x, weight)| *x = *x * factor * weight);
}

#[inline]
pub fn gate(gate: &[f32], up: &[f32], out: &mut [f32]) {
    out.iter_mut().zip(gate.iter().zip(up)).for_each(|(out, (gate, up))| *out = silu(*gate) * up);
}

#[inline]
pub fn add(base: &[f32], delta: &[f32], scale: f32, out: &mut [f32]) {
    out.iter_mut().zip(base.iter().zip(delta)).for_each(|(out, (base, delta))| *out = settle(base + delta * scale));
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
pub fn mix(slots: &[f32], choices: &[Choice], out: &mut [f32]) {
    out.fill(0.0);
    for (slot, choice) in slots.chunks_exact(out.len()).zip(choices) {
        out.iter_mut().zip(slot).for_each(|(out, x)| *out += x * choice.weight);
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
