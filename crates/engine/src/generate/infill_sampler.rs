//! The last sampler for code completion, which llama.cpp calls `infill`. It keeps only what the model is sure of,
//! since an editor does better to show nothing than a guess.

use super::logits::Candidate;

/// It compares all pairs of candidates, so it gets at most so many.
pub(super) const MOST_CANDIDATES: usize = 256;
/// The answer ends if the end tokens' probability, times this and the number of candidates, is more than the texts'.
const END_WEIGHT: f32 = 3.0;
/// A less likely text is dropped.
const LEAST_PROBABILITY: f32 = 0.2;

pub(super) struct InfillSampler<'a> {
    pub is_end: &'a dyn Fn(u32) -> bool,
    /// What a token spells, which is nothing for a control token.
    pub text: &'a dyn Fn(u32) -> &'a [u8],
    /// An end token, unless the answer may not end here.
    pub end: &'a dyn Fn() -> Option<u32>,
}

impl InfillSampler<'_> {
    /// The `candidates` that may still be drawn, given their probabilities. None are left if no text is likely enough.
    pub fn narrow(&self, mut candidates: Vec<Candidate>, mut probabilities: Vec<f32>) -> Vec<Candidate> {
        let is_end: Vec<bool> = candidates.iter().map(|&(id, _)| (self.is_end)(id)).collect();
        let all = || 0..is_end.len();
        let of_ends: f32 = all().filter(|&index| is_end[index]).map(|index| probabilities[index]).sum();
        if END_WEIGHT * of_ends * candidates.len() as f32 > 1.0 - of_ends {
            candidates.retain(|&(id, _)| (self.is_end)(id));
            return candidates;
        }

        self.merge_prefixes(&candidates, &mut probabilities);
        let at_least = |least: f32| all().filter(|&index| is_end[index] || probabilities[index] >= least).collect();
        let likely: Vec<usize> = at_least(LEAST_PROBABILITY);
        let texts = likely.iter().filter(|&&index| !is_end[index]).count();
        if texts == 0 {
            return Vec::new();
        }
        let total: f32 = likely.iter().map(|&index| probabilities[index]).sum();
        let kept = at_least(LEAST_PROBABILITY.max(total / (texts + 1) as f32));
        kept.into_iter().map(|index| candidates[index]).collect()
    }

    /// Where one token's text starts another's, the likelier of the two takes the probability of both.
    fn merge_prefixes(&self, candidates: &[Candidate], probabilities: &mut [f32]) {
        let texts: Vec<&[u8]> = candidates.iter().map(|&(id, _)| (self.text)(id)).collect();
        for short in (0..texts.len()).filter(|&short| !texts[short].is_empty()) {
            for long in (0..texts.len()).filter(|&long| long != short && texts[long].starts_with(texts[short])) {
                if probabilities[short] > 0.0 {
                    let [kept, merged] =
                        if probabilities[long] > probabilities[short] { [long, short] } else { [short, long] };
                    probabilities[kept] += std::mem::take(&mut probabilities[merged]);
                }
            }
        }
    }
}
