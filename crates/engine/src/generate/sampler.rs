//! Picks a token from logits, with the same bits on every machine.

use std::collections::BTreeMap;

use outcore_ops::scalar::math::exp;
use outcore_ops::{Draw, Random, Shortlist};

use super::infill_sampler::{InfillSampler, MOST_CANDIDATES};
use super::logits::{Candidate, best, by_rank, weight};
use crate::error::{Error, within};

/// Without top-k, this many of the best are sorted, by turns, and the others only summed. Most draws end in the first.
const SORTED: [usize; 3] = [256, 8192, usize::MAX];
/// Stands for minus infinity in a [`Draw`], since a GPU need not compute with that.
const BANNING_BIAS: f32 = -1e30;

/// How tokens are drawn. The order and the defaults are llama.cpp's: penalties, top-k, top-p, min-p, temperature.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Sampling {
    /// 0 always takes the best token.
    pub temperature: f32,
    /// Keeps this many tokens, or all for 0.
    pub top_k: usize,
    /// Keeps the fewest tokens whose probabilities add up to this.
    pub top_p: f32,
    /// Keeps the tokens that are at least this likely, relative to the best.
    pub min_p: f32,
    /// Divides a recent token's logit, or multiplies a negative one.
    pub repeat_penalty: f32,
    /// Is subtracted from a recent token's logit.
    pub presence_penalty: f32,
    /// Is subtracted for each recent use.
    pub frequency_penalty: f32,
    /// How many of the last tokens, the prompt's included, are recent.
    pub repeat_last_n: usize,
    /// A draw depends only on the seed, the choice and the position.
    pub seed: u64,
    /// Tells apart several answers with one seed.
    pub choice: u32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.8,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            repeat_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repeat_last_n: 64,
            seed: 0,
            choice: 0,
        }
    }
}

impl Sampling {
    pub fn check(&self) -> Result<(), Error> {
        within("--temp", self.temperature, 0.0..=1000.0)?;
        within("--top-p", self.top_p, 0.0..=1.0)?;
        within("--min-p", self.min_p, 0.0..=1.0)?;
        within("--repeat-penalty", self.repeat_penalty, 0.001..=1000.0)?;
        within("--presence-penalty", self.presence_penalty, -1000.0..=1000.0)?;
        within("--frequency-penalty", self.frequency_penalty, -1000.0..=1000.0)
    }

    /// The token that follows `history`, and is none of `banned`; or `None` if the logits are not finite.
    pub(crate) fn pick(&self, logits: &[f32], history: &[u32], banned: &[u32]) -> Option<u32> {
        let row = self.penalize(logits, history, banned);
        let drawn = self.draw(history.len());
        if self.temperature == 0.0 || (1..logits.len()).contains(&self.top_k) {
            return self.choose(row.best(if self.temperature == 0.0 { 1 } else { self.top_k })?, None, drawn);
        }
        SORTED
            .into_iter()
            .find_map(|count| self.choose(row.best(count)?, (count < logits.len()).then_some(&row), drawn))
    }

    /// As [`Self::pick`], with `infill` as the last sampler.
    pub(super) fn pick_infill(
        &self,
        logits: &[f32],
        history: &[u32],
        banned: &[u32],
        infill: &InfillSampler,
    ) -> Option<u32> {
        let top_k = if self.top_k == 0 { usize::MAX } else { self.top_k };
        let count = if self.temperature == 0.0 { 1 } else { top_k.min(MOST_CANDIDATES) };
        let mut candidates = self.penalize(logits, history, banned).best(count)?;
        let (first, highest) = *candidates.first()?;
        self.cut(&mut candidates, None);
        let temperature = self.temperature.max(f32::MIN_POSITIVE);
        let weights: Vec<f32> = candidates.iter().map(|(_, logit)| exp((logit - highest) / temperature)).collect();
        let total: f32 = weights.iter().sum();
        let kept = infill.narrow(candidates, weights.iter().map(|weight| weight / total).collect());
        let uncut = Self { top_p: 1.0, min_p: 0.0, ..*self };
        uncut.choose(kept, None, self.draw(history.len())).or_else(infill.end).or(Some(first))
    }

    /// How [`Self::pick`] would draw each of the next `count` tokens from a drafter's shortlist. The penalties of all are
    /// those after `history`, as far as a draw has room for them.
    pub(crate) fn draws(&self, count: usize, history: &[u32], biases: &[(u32, f32)], banned: &[u32]) -> Vec<Draw> {
        let mut draw = Draw::greedy();
        if self.temperature > 0.0 {
            draw.top_k = if self.top_k == 0 { usize::MAX } else { self.top_k }.min(Shortlist::CANDIDATES) as u32;
            draw.top_p = self.top_p;
            draw.min_p = self.min_p;
            draw.inverse_temperature = self.temperature.recip().min(f32::MAX);
        }
        for (id, bias) in banned.iter().map(|&id| (id, BANNING_BIAS)).chain(biases.iter().copied()) {
            let Some(adjustment) = draw.adjustment(id) else { break };
            adjustment.bias += bias.max(BANNING_BIAS);
        }
        for (id, uses) in self.recent_uses(history) {
            let Some(adjustment) = draw.adjustment(id) else { continue };
            adjustment.repeat_penalty = self.repeat_penalty;
            adjustment.subtracted = uses * self.frequency_penalty + self.presence_penalty;
        }
        let at = |position| {
            draw.uniform = self.draw(position) as f32;
            draw
        };
        (history.len()..history.len() + count).map(at).collect()
    }

    /// If `candidates` are only the best of a `row` that counts whole, `None` says that they are too few.
    fn choose(&self, mut candidates: Vec<Candidate>, mut row: Option<&Row>, drawn: f64) -> Option<u32> {
        let ((first, highest), given) = (*candidates.first()?, candidates.len());
        self.cut(&mut candidates, row);
        row = row.filter(|_| candidates.len() == given);
        if row.is_some() && (self.top_p < 1.0 || self.min_p > 0.0) {
            return None;
        }
        let totals = running_totals(&candidates, self.temperature);
        let drawn = drawn * row.map_or(totals[totals.len() - 1], |row| row.weight(highest, self.temperature));
        let chosen = candidates.get(totals.partition_point(|&total| total <= drawn));
        chosen.map(|&(id, _)| id).or(row.is_none().then_some(first))
    }

    /// Applies top-p and min-p to at least one candidate. `row` is as for [`Self::choose`].
    fn cut(&self, candidates: &mut Vec<Candidate>, row: Option<&Row>) {
        let highest = candidates[0].1;
        if self.top_p < 1.0 {
            let totals = running_totals(candidates, 1.0);
            let enough = f64::from(self.top_p) * row.map_or(totals[totals.len() - 1], |row| row.weight(highest, 1.0));
            candidates.truncate(totals.partition_point(|&total| total < enough) + 1);
        }
        let floor = highest + libm::logf(self.min_p);
        candidates.truncate(candidates.partition_point(|&(_, logit)| logit >= floor));
    }

    /// How often each token that is penalized has lately been used.
    fn recent_uses(&self, history: &[u32]) -> BTreeMap<u32, f32> {
        let mut uses = BTreeMap::new();
        if (self.repeat_penalty, self.presence_penalty, self.frequency_penalty) != (1.0, 0.0, 0.0) {
            history.iter().rev().take(self.repeat_last_n).for_each(|&id| *uses.entry(id).or_default() += 1.0);
        }
        uses
    }

    fn penalize<'a>(&self, logits: &'a [f32], history: &[u32], banned: &[u32]) -> Row<'a> {
        let mut changed = self.recent_uses(history);
        for (&id, uses) in &mut changed {
            let logit = logits[id as usize];
            let scaled = if logit > 0.0 { logit / self.repeat_penalty } else { logit * self.repeat_penalty };
            *uses = scaled - (*uses * self.frequency_penalty + self.presence_penalty);
        }
        changed.extend(banned.iter().filter(|&&id| (id as usize) < logits.len()).map(|&id| (id, f32::NEG_INFINITY)));
        Row { logits, changed }
    }

    /// Uniform, from 0 and below 1.
    fn draw(&self, position: usize) -> f64 {
        let key =
            [self.seed, self.choice.into(), position as u64].into_iter().fold(0, |key, part| Random(key ^ part).bits());
        (key >> 11) as f64 / (1_u64 << 53) as f64
    }
}

/// Logits after penalties and bans. Only a few change, so the row is not copied.
struct Row<'a> {
    logits: &'a [f32],
    changed: BTreeMap<u32, f32>,
}

impl Row<'_> {
    fn best(&self, count: usize) -> Option<Vec<Candidate>> {
        let mut candidates = best(self.logits, count.saturating_add(self.changed.len()))?;
        candidates.retain(|(id, _)| !self.changed.contains_key(id));
        candidates.extend(self.changed.iter().map(|(&id, &logit)| (id, logit)).filter(|it| it.1 > f32::NEG_INFINITY));
        candidates.sort_by(by_rank);
        candidates.truncate(count);
        Some(candidates)
    }

    fn weight(&self, highest: f32, temperature: f32) -> f64 {
        let (mut total, mut start) = (0.0, 0);
        for (&id, &logit) in &self.changed {
            total += weight(&self.logits[start..id as usize], highest, temperature);
            total += weight(&[logit], highest, temperature);
            start = id as usize + 1;
        }
        f64::from(total + weight(&self.logits[start..], highest, temperature))
    }
}

/// For each candidate, its weight and that of all before it.
fn running_totals(candidates: &[Candidate], temperature: f32) -> Vec<f64> {
    let mut total = 0.0;
    let add = |&(_, logit): &Candidate| {
        total += f64::from(exp((logit - candidates[0].1) / temperature));
        total
    };
    candidates.iter().map(add).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Sampling = Sampling {
        temperature: 1.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        repeat_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        repeat_last_n: 64,
        seed: 0,
        choice: 0,
    };

    /// Tokens whose probabilities are 0.1, 0.4, 0.2 and 0.3 must be drawn in proportion to `weights`.
    #[track_caller]
    fn assert_drawn(sampling: Sampling, weights: [f64; 4]) {
        const DRAWS: usize = 20_000;
        let (logits, history, mut counts) = ([0.1_f32, 0.4, 0.2, 0.3].map(f32::ln), vec![0; DRAWS], [0; 4]);
        (0..DRAWS)
            .for_each(|position| counts[sampling.pick(&logits, &history[..position], &[]).unwrap() as usize] += 1);
        for (count, weight) in counts.into_iter().zip(weights) {
            let error = f64::from(count) / DRAWS as f64 - weight / weights.iter().sum::<f64>();
            assert!(error.abs() < 0.015 && (count == 0) == (weight == 0.0), "{counts:?} for {weights:?}");
        }
    }

    #[test]
    fn each_setting_shapes_the_distribution() {
        assert_drawn(PLAIN, [1.0, 4.0, 2.0, 3.0]);
        assert_drawn(Sampling { temperature: 0.5, ..PLAIN }, [1.0, 16.0, 4.0, 9.0]);
        assert_drawn(Sampling { top_k: 2, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]);
        assert_drawn(Sampling { top_p: 0.75, ..PLAIN }, [0.0, 4.0, 2.0, 3.0]);
        assert_drawn(Sampling { min_p: 0.6, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]);
        for greedy in [(0.0, 1.0, 0.0), (1e-44, 1.0, 0.0), (1.0, 0.0, 0.0), (1.0, 1.0, 1.0)] {
            let (temperature, top_p, min_p) = greedy;
            assert_drawn(Sampling { temperature, top_p, min_p, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]);
        }
    }

    #[test]
    fn top_p_follows_top_k_and_temperature_comes_last() {
        assert_drawn(Sampling { top_k: 3, top_p: 0.75, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]);
        assert_drawn(Sampling { temperature: 0.5, min_p: 0.45, top_p: 0.85, ..PLAIN }, [0.0, 16.0, 4.0, 9.0]);
    }

    #[test]
    fn penalties_apply_to_recent_tokens() {
        let (logits, history) = ([4.0, -1.0, 3.0, 0.5, 2.0], [2, 0, 1, 0]);
        let penalized = Sampling { repeat_penalty: 2.0, presence_penalty: 0.25, frequency_penalty: 0.5, ..PLAIN };
        let recent = Sampling { repeat_last_n: 3, ..penalized }.penalize(&logits, &history, &[]).best(5);
        assert_eq!(recent.unwrap(), [(2, 3.0), (4, 2.0), (0, 0.75), (3, 0.5), (1, -2.75)]);
        let greedy = Sampling { temperature: 0.0, ..penalized };
        assert_eq!(greedy.pick(&logits, &history, &[]), Some(4));
        assert_eq!(greedy.pick(&logits, &history, &[4]), Some(0), "a tie goes to the lower id");
        assert_eq!(Sampling { presence_penalty: -20.0, ..greedy }.pick(&logits, &[1], &[]), Some(1));
    }

    #[test]
    fn sorting_only_the_best_draws_what_sorting_all_does() {
        let (mut random, mut deep) = (Random(1), [0; 2]);
        for seed in 0..300 {
            let spread = [0.2, 1.0, 3.0][random.below(3)];
            let logits: Vec<f32> = (0..12_000).map(|_| -spread * (1.0 + random.below(1 << 20) as f32).ln()).collect();
            let history: Vec<u32> = best(&logits, 9).unwrap().iter().step_by(2).map(|it| it.0).collect();
            let (temperature, top_p) = ([0.7, 1.0, 2.0][random.below(3)], [1.0, 1.0, 0.9][random.below(3)]);
            let (min_p, presence_penalty) = ([0.0, 0.0, 0.002][random.below(3)], random.below(3) as f32 - 1.0);
            let sampling = Sampling { temperature, top_p, min_p, presence_penalty, seed, ..PLAIN };
            let all = sampling.penalize(&logits, &history, &history[1..2]).best(usize::MAX).unwrap();
            let rank = |id: Option<u32>| all.iter().position(|it| Some(it.0) == id).unwrap();
            let expected = rank(sampling.choose(all.clone(), None, sampling.draw(history.len())));
            // Sums in another order may move a draw across a border.
            assert!(rank(sampling.pick(&logits, &history, &history[1..2])).abs_diff(expected) <= expected.min(1));
            deep.iter_mut().zip(SORTED).for_each(|(count, sorted)| *count += usize::from(expected >= sorted));
        }
        assert!(deep[0] > deep[1] && deep[1] > 0, "{deep:?}");
    }

    #[test]
    fn a_draw_from_a_shortlist_is_the_samplers() {
        let mut random = Random(1);
        for seed in 0..300 {
            let logits: Vec<f32> = (0..Shortlist::CANDIDATES).map(|_| 3.0 * random.signed()).collect();
            let history: Vec<u32> = (0..30).map(|_| random.below(logits.len()) as u32).collect();
            let mut one_of = |values: [f32; 3]| values[random.below(3)];
            let sampling = Sampling {
                temperature: one_of([0.0, 0.7, 1e-44]),
                top_k: one_of([0.0, 5.0, 500.0]) as usize,
                top_p: one_of([1.0, 0.8, 0.0]),
                min_p: one_of([0.0, 0.1, 1.0]),
                repeat_penalty: one_of([1.0, 1.3, 0.8]),
                presence_penalty: one_of([0.0, 1.5, -1.0]),
                frequency_penalty: one_of([0.0, 0.0, 0.4]),
                repeat_last_n: 20,
                seed,
                choice: 0,
            };
            let banned = [best(&logits, 1).unwrap()[0].0];
            let mut biased = logits.clone();
            biased[7] += 2.0;
            let candidates: Vec<_> =
                (0..).zip(logits).map(|(id, logit)| outcore_ops::Candidate { id, logit }).collect();
            let draws = sampling.draws(1, &history, &[(7, 2.0)], &banned);
            let found = outcore_ops::scalar::draw(&draws[0], &candidates);
            assert_eq!(Some(found), sampling.pick(&biased, &history, &banned), "{sampling:?}");
        }
    }

    #[test]
    fn draws_differ_by_seed_choice_and_position() {
        let mut draws = Vec::new();
        for (seed, choice, position) in (0..512).map(|index| (index as u64 / 64, index / 8 % 8, index as usize % 8)) {
            draws.push(Sampling { seed, choice, ..PLAIN }.draw(position).to_bits());
        }
        assert_eq!(draws.iter().collect::<std::collections::HashSet<_>>().len(), 512);
    }

    #[test]
    fn settings_outside_their_range_are_refused() {
        assert!(Sampling::default().check().is_ok());
        assert!(Sampling { temperature: f32::NAN, ..PLAIN }.check().is_err());
        assert!(Sampling { top_p: 1.5, ..PLAIN }.check().is_err());
        assert!(Sampling { repeat_penalty: 0.0, ..PLAIN }.check().is_err());
    }
}
