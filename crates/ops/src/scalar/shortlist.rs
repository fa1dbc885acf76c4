//! A drafter's candidates, their logits, and the draw among them.

use std::array::from_fn;

use super::math::exp;
use crate::layout::{self, GROUP_BLOCKS, Unit};
use crate::{Candidate, Draw, Matrix, Shortlist};

/// A float as an integer of the same order. That order is total, so that even NaNs name distinct tokens.
#[inline]
fn order_of(logit: f32) -> u32 {
    let bits = logit.to_bits();
    bits ^ ((bits as i32 >> 31) as u32 | 1 << 31)
}

/// Fills `out` with the best tokens of the best buckets. Ties go to the lower id in a bucket, and to the lower bucket
/// among those that differ only in their last few bits.
pub fn shortlist(logits: &[f32], out: &mut [Candidate]) {
    const BUCKETS: usize = Shortlist::BUCKETS;
    let mut orders = [0; BUCKETS];
    let mut firsts = [0; BUCKETS];
    for (logits, first) in logits.chunks(BUCKETS).zip((0_u32..).step_by(BUCKETS)) {
        for ((best, best_first), &logit) in orders.iter_mut().zip(&mut firsts).zip(logits) {
            *best_first = if order_of(logit) > *best { first } else { *best_first };
            *best = order_of(logit).max(*best);
        }
    }
    let mut buckets: [usize; BUCKETS] = from_fn(|bucket| bucket);
    buckets.sort_by_key(|&bucket| std::cmp::Reverse(orders[bucket] / BUCKETS as u32));
    for (candidate, bucket) in out.iter_mut().zip(buckets) {
        let id = firsts[bucket] + bucket as u32;
        *candidate = Candidate { id, logit: logits[id as usize] };
    }
}

/// The product of `input` with one row of a table's strip.
pub fn rescore(table: &Matrix, strip: &[u8], row: usize, input: &[f32]) -> f32 {
    let units = strip.chunks(Unit::of(table.kind).bytes(GROUP_BLOCKS));
    let blocks = units.flat_map(|unit| (0..GROUP_BLOCKS).map(move |block| (unit, block)));
    let product = |(input, (unit, block)): (&[f32], (&[u8], usize))| {
        let weights = layout::block_values(table.kind, unit, row, block);
        weights.iter().zip(input).map(|(weight, input)| weight * input).sum::<f32>()
    };
    input.chunks(layout::BLOCK).zip(blocks).map(product).sum()
}

/// Follows the engine's sampler: adjustments, top-k, top-p, min-p, and then the temperature.
pub fn draw(draw: &Draw, candidates: &[Candidate]) -> u32 {
    let adjusted = |&Candidate { id, logit }: &Candidate| {
        let adjustment = draw.adjustments().iter().find(|adjustment| adjustment.id == id);
        let logit = adjustment.map_or(logit, |it| {
            let biased = logit + it.bias;
            (if biased > 0.0 { biased / it.repeat_penalty } else { biased * it.repeat_penalty }) - it.subtracted
        });
        Candidate { id, logit }
    };
    let mut ranked: Vec<Candidate> = candidates.iter().map(adjusted).collect();
    ranked.sort_by_key(|candidate| std::cmp::Reverse(order_of(candidate.logit)));
    ranked.truncate(draw.top_k as usize);
    let best = ranked[0];
    let chance = |candidate: &Candidate| exp(candidate.logit - best.logit);
    let enough = draw.top_p * ranked.iter().map(chance).sum::<f32>();
    let mut before = 0.0;
    ranked.retain(|candidate| {
        let is_kept = before < enough && chance(candidate) >= draw.min_p;
        before += chance(candidate);
        is_kept
    });
    let weight = |candidate: &Candidate| exp((candidate.logit - best.logit) * draw.inverse_temperature);
    let mut left = draw.uniform * ranked.iter().map(weight).sum::<f32>();
    let is_drawn = |candidate: &&Candidate| {
        left -= weight(candidate);
        left < 0.0
    };
    ranked.iter().find(is_drawn).unwrap_or(&best).id
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Random;

    #[test]
    fn a_shortlist_has_distinct_tokens_and_loses_only_the_lesser_of_a_bucket() {
        let mut random = Random(1);
        for _ in 0..50 {
            let mut logits: Vec<f32> = (0..64 + random.below(3000)).map(|id| id as f32 - 900.0).collect();
            (1..logits.len()).for_each(|at| logits.swap(at, random.below(at + 1)));
            let mut found = [Candidate { id: 0, logit: 0.0 }; Shortlist::CANDIDATES];
            shortlist(&logits, &mut found);
            let mut ids = Vec::from_iter(0..logits.len());
            ids.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
            let mut buckets = std::collections::HashSet::new();
            ids.retain(|id| buckets.insert(id % Shortlist::BUCKETS));
            assert!(found.iter().zip(ids).all(|(it, id)| *it == Candidate { id: id as u32, logit: logits[id] }));

            logits.fill(f32::from_bits(u32::MAX));
            shortlist(&logits, &mut found);
            assert!(found.iter().map(|candidate| candidate.id).eq(0..Shortlist::CANDIDATES as u32));
        }
    }
}
