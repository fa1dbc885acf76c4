//! Passes over a whole row of logits. They run once a token, so each is written for the compiler to vectorize.

use std::cmp::Ordering;

use outcore_ops::scalar::math::exp;

use crate::checksum::checksum;

/// Logits that are compared, or summed, side by side.
const LANES: usize = 64;

/// A pass over fewer logits is not worth waking a thread for.
const LOGITS_A_THREAD: usize = 200_000;

/// How many of so many `threads` to go over these logits with.
pub(crate) fn threads_for(logits: &[f32], threads: usize) -> usize {
    threads.min(logits.len() / LOGITS_A_THREAD)
}

/// A token's id and its logit.
pub(crate) type Candidate = (u32, f32);

/// Best first, and ties to the lower id.
pub(crate) fn by_rank(a: &Candidate, b: &Candidate) -> Ordering {
    // Adding zero makes the two zeros equal.
    (b.1 + 0.0).total_cmp(&(a.1 + 0.0)).then(a.0.cmp(&b.0))
}

/// The `count` best candidates, at least one, in order; or `None` if a logit is NaN or the best is infinite.
pub(crate) fn best(logits: &[f32], count: usize) -> Option<Vec<Candidate>> {
    let count = count.clamp(1, logits.len());
    let (mut kept, mut floor) = (Vec::new(), f32::NEG_INFINITY);
    for (chunk, first) in logits.chunks(LANES).zip((0..).step_by(LANES)) {
        if chunk.iter().fold(true, |all, &logit| all & (logit <= floor)) {
            continue;
        }
        if chunk.iter().any(|logit| logit.is_nan()) {
            return None;
        }
        kept.extend((first..).zip(chunk.iter().copied()).filter(|&(_, logit)| logit > floor));
        if kept.len() >= 2 * count {
            floor = kept.select_nth_unstable_by(count - 1, by_rank).1.1;
            kept.truncate(count);
        }
    }
    kept.sort_unstable_by(by_rank);
    kept.truncate(count);
    kept.first()?.1.is_finite().then_some(kept)
}

/// The sum of the probabilities at a temperature, where that of `highest` is 1.
pub(crate) fn weight(logits: &[f32], highest: f32, temperature: f32) -> f32 {
    let mut sums = [0.0; LANES];
    for chunk in logits.chunks(LANES) {
        sums.iter_mut().zip(chunk).for_each(|(sum, logit)| *sum += exp((logit - highest) / temperature));
    }
    sums.iter().sum()
}

/// The log probability of the `chosen` token, and the `count` best tokens with theirs.
pub(crate) fn logprobs(logits: &[f32], chosen: u32, count: usize) -> Option<(f32, Vec<Candidate>)> {
    let mut top = best(logits, count)?;
    // An answer keeps one of these for each token.
    top.shrink_to_fit();
    let highest = top[0].1;
    let log_total = libm::logf(weight(logits, highest, 1.0));
    let logprob = |logit: f32| logit - highest - log_total;
    Some((logprob(logits[chosen as usize]), top.into_iter().map(|(id, logit)| (id, logprob(logit))).collect()))
}

/// The place of a token in the order of [`by_rank`], from 1.
pub(crate) fn rank(logits: &[f32], id: u32) -> u32 {
    let (lower_ids, rest) = logits.split_at(id as usize);
    let own = rest[0];
    let ahead = lower_ids.iter().filter(|&&logit| logit >= own).count() + rest.iter().filter(|&&it| it > own).count();
    ahead as u32 + 1
}

/// XXH3-128 of the digest so far and of the next row of logits.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Digest([u8; 16]);

impl Digest {
    pub fn add(&mut self, logits: &[f32]) {
        self.0 = checksum(&[&self.0, bytemuck::cast_slice(logits)]);
    }

    pub fn include(&mut self, other: &Self) {
        self.0 = checksum(&[&self.0, &other.0]);
    }

    pub fn text(&self) -> String {
        format!("{:032x}", u128::from_le_bytes(self.0))
    }
}

#[cfg(test)]
mod tests {
    use outcore_ops::Random;

    use super::*;

    #[test]
    fn the_best_are_those_of_a_stable_sort() {
        let mut random = Random(1);
        for _ in 0..500 {
            let levels = 1 + random.below(300);
            let mut logits: Vec<f32> = (0..1 + random.below(700)).map(|_| random.below(levels) as f32 - 9.0).collect();
            let mut sorted: Vec<Candidate> = (0..).zip(logits.iter().copied()).collect();
            sorted.sort_by(|a, b| b.1.partial_cmp(&a.1).unwrap());
            let place = random.below(sorted.len());
            assert_eq!(rank(&logits, sorted[place].0) as usize, place + 1);
            let count = [1, 1 + random.below(50), usize::MAX][random.below(3)];
            sorted.truncate(count);
            assert_eq!(best(&logits, count), Some(sorted));

            let spoiled = random.below(logits.len());
            logits[spoiled] = [f32::NAN, -f32::NAN, f32::INFINITY][random.below(3)];
            assert_eq!(best(&logits, count), None);
        }
        assert_eq!(best(&[f32::NEG_INFINITY; 3], 1), None);
        assert_eq!(best(&[-0.0, 0.0], 1).unwrap()[0].0, 0);
    }

    #[test]
    fn logprobs_are_those_of_a_softmax() {
        let logits: Vec<f32> = (1..=100).map(|weight| (weight as f32).ln() + 30.0).collect();
        let (chosen, top) = logprobs(&logits, 6, 5).unwrap();
        for ((id, logprob), weight) in top.into_iter().chain([(6, chosen)]).zip([100, 99, 98, 97, 96, 7]) {
            assert!(id + 1 == weight && (logprob - (weight as f32 / 5050.0).ln()).abs() < 1e-5);
        }
    }
}
