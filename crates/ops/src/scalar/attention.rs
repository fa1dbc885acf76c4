//! Attention for one query head. KV is cut at fixed positions, so a result never depends on the batch.

use std::ops::Range;

use half::f16;

use super::math::{LOWEST, exp, reciprocal, round11, settle, to_half};
use crate::layout::{PAGE, SEGMENT};
use crate::{Norm, Pairing, page};

/// Turns a projected head into the f16s that attention uses. A value has no rotations.
#[inline]
pub fn prepare_head(
    head: &mut [f32],
    norm: Option<(&[f32], Norm)>,
    pairing: Pairing,
    rotations: &[f32],
    out: &mut [f16],
) {
    if let Some((weight, norm)) = norm {
        super::norm(head, weight, norm);
    }
    rotate(head, pairing, rotations);
    out.iter_mut().zip(&*head).for_each(|(out, x)| *out = to_half(*x));
}

/// Rotates the first values, as many as there are cosines and sines.
#[inline]
pub fn rotate(head: &mut [f32], pairing: Pairing, rotations: &[f32]) {
    for (pair, [cos, sin]) in rotations.as_chunks().0.iter().enumerate() {
        let (a, b) = match pairing {
            Pairing::Adjacent => (2 * pair, 2 * pair + 1),
            Pairing::Halves => (pair, pair + rotations.len() / 2),
        };
        (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[b] * cos + head[a] * sin);
    }
}

/// The softmax's state over some segments. Its vector is kept by the caller.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Fold {
    pub maximum: f32,
    pub sum: f32,
}

impl Fold {
    /// Goes with a vector of zeros.
    pub const EMPTY: Self = Self { maximum: LOWEST, sum: 0.0 };

    /// Folds in the next segment.
    #[inline]
    pub fn add(&mut self, vector: &mut [f32], segment: Self, segment_vector: &[f32]) {
        let maximum = self.maximum.max(segment.maximum);
        let old = exp(self.maximum - maximum);
        let new = exp(segment.maximum - maximum);
        *self = Self { maximum, sum: self.sum * old + segment.sum * new };
        vector.iter_mut().zip(segment_vector).for_each(|(x, segment)| *x = *x * old + segment * new);
    }

    /// A sink counts as one last segment.
    #[inline]
    pub fn finish(self, sink: Option<f32>, vector: &mut [f32]) {
        let mut sum = self.sum;
        if let Some(sink) = sink {
            let maximum = self.maximum.max(sink);
            let old = exp(self.maximum - maximum);
            vector.iter_mut().for_each(|x| *x *= old);
            sum = sum * old + exp(sink - maximum);
        }
        let inverse = reciprocal(sum);
        vector.iter_mut().for_each(|x| *x = settle(*x * inverse));
    }
}

/// Attends over the positions of one segment that a query sees. `page(i)` gives the KV head's keys and then values in
/// page `i`, as f16. If it gives only keys, they are the values too.
///
/// Products with keys and with values are exact. Probabilities are summed within a page, and then by pages.
pub fn attend<'a>(
    query: &[f16],
    scale: f32,
    positions: Range<usize>,
    page: impl Fn(usize) -> &'a [f16],
) -> (Fold, Vec<f32>) {
    assert!(positions.start % SEGMENT + positions.len() <= SEGMENT);
    let size = query.len();
    let stored = |side: usize, position: usize, dimension: usize| {
        let halves = page(position / PAGE);
        halves[side * (halves.len() - PAGE * size) + page::index(position, dimension)].to_f32()
    };
    let score = |position| (0..size).fold(0.0, |sum, d| sum + query[d].to_f32() * stored(0, position, d)) * scale;
    let scores: Vec<f32> = positions.clone().map(score).collect();
    let maximum = scores.iter().copied().fold(LOWEST, f32::max);
    let weights: Vec<f32> = scores.iter().map(|score| round11(exp(score - maximum))).collect();
    let by_pages = [&[0.0; PAGE][..positions.start % PAGE], &weights].concat();
    let sum = by_pages.chunks(PAGE).fold(0.0, |sum, page| sum + page.iter().fold(0.0, |sum, weight| sum + weight));
    let weigh = |d| positions.clone().zip(&weights).fold(0.0, |sum, (at, weight)| sum + weight * stored(1, at, d));
    (Fold { maximum, sum }, (0..size).map(weigh).collect())
}
