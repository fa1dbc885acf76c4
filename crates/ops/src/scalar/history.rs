//! Convolution and pooling over the rows of the last few positions. Terms are summed from the oldest.

use super::math::{LOWEST, exp, reciprocal, settle, silu};

/// `rows` has one for each tap, or `None` before the start of the sequence.
pub fn convolve(rows: &[Option<&[f32]>], weights: &[f32], out: &mut [f32]) {
    out.fill(0.0);
    for (tap, row) in rows.iter().enumerate() {
        for ((out, x), weights) in out.iter_mut().zip(row.unwrap_or_default()).zip(weights.chunks_exact(rows.len())) {
            *out += x * weights[tap];
        }
    }
    out.iter_mut().for_each(|out| *out = settle(silu(settle(*out))));
}

/// The columns that one position gives to a pool.
pub struct Pooled<'a> {
    pub values: &'a [f32],
    /// The gates, and their biases.
    pub gates: Option<[&'a [f32]; 2]>,
}

pub fn pool(members: &[Pooled], out: &mut [f32]) {
    for (column, out) in out.iter_mut().enumerate() {
        let logit = |member: &Pooled| member.gates.map_or(0.0, |[gates, biases]| gates[column] + biases[column]);
        let maximum = members.iter().map(logit).fold(LOWEST, f32::max);
        let mut total = 0.0;
        let mut sum = 0.0;
        for member in members {
            let weight = exp(logit(member) - maximum);
            total += member.values[column] * weight;
            sum += weight;
        }
        *out = if members.is_empty() { 0.0 } else { settle(total * reciprocal(sum)) };
    }
}
