//! Counts each expert's uses, and scores how likely it is to be chosen next.
//!
//! Text that moves from topic to topic is best foreseen by its last few tokens, and text that stays, or has no topic, by
//! its last hundred. So uses are counted both ways, and the two counts are mixed by how well each has foreseen the last
//! choices.

use outcore_ops::ExpertLayer;
use outcore_ops::scalar::Choice;

/// A sequence's tokens after which a use counts half: in the two counts that are mixed, and in the habits.
const RECENT_HALF_LIFE: f32 = 8.0;
const LASTING_HALF_LIFE: f32 = 48.0;
const HABIT_HALF_LIFE: f32 = 8192.0;
/// Uses further back than this in one step add nothing that counts beside a recent one.
const REMEMBERED_TOKENS: usize = 512;
/// Only steps whose runs have at most so many tokens show which count foresees the next.
const FORESEEN_TOKENS: usize = 4;
/// How strongly one step moves the mix, and the least share that each count keeps.
const LEARNING_RATE: i32 = 2;
const LEAST_SHARE: f32 = 0.1;
/// The chance that each count gives an expert which it has never seen.
const UNSEEN_CHANCE: f32 = 1e-3;

#[derive(Clone, Debug)]
pub(super) struct UseCounts {
    recent: Vec<f32>,
    lasting: Vec<f32>,
    pub habits: Vec<f32>,
    /// The recent count's share of the mix.
    recent_share: f32,
    /// The tokens of the longest run in the step under way.
    run_tokens: usize,
    /// That step's choices, and the sum of the recent count's part in foreseeing each.
    choices: usize,
    foreseen_by_recent: f32,
}

/// What a count with this half-life keeps of a use after so many tokens.
fn kept(tokens: usize, half_life: f32) -> f32 {
    (-(tokens as f32) / half_life).exp2()
}

impl UseCounts {
    pub fn new(experts: usize) -> Self {
        let zeros = vec![0.0; experts];
        let [recent, lasting, habits] = [(); 3].map(|()| zeros.clone());
        Self { recent, lasting, habits, recent_share: 0.5, run_tokens: 1, choices: 0, foreseen_by_recent: 0.0 }
    }

    /// Starts from an earlier run's habits, of which the strongest counts as one use.
    pub fn adopt_habits(&mut self, habits: &[f32], scores: &mut [f32]) {
        let strongest = habits.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
        self.lasting.iter_mut().zip(habits).for_each(|(count, habit)| *count = habit / strongest);
        self.habits.copy_from_slice(habits);
        self.write_scores(scores);
    }

    /// What a use in each count adds to an expert's chance for the next token.
    fn chances(&self) -> [f32; 2] {
        let recent = self.recent_share * (1.0 - kept(1, RECENT_HALF_LIFE));
        [recent, (1.0 - self.recent_share) * (1.0 - kept(1, LASTING_HALF_LIFE))]
    }

    /// The same for its score, to which a fresh use adds 1.
    fn weights(&self) -> [f32; 2] {
        let [recent, lasting] = self.chances();
        [recent, lasting].map(|chance| chance / (recent + lasting))
    }

    fn write_scores(&self, scores: &mut [f32]) {
        let [recent_weight, lasting_weight] = self.weights();
        for (score, (recent, lasting)) in scores.iter_mut().zip(self.recent.iter().zip(&self.lasting)) {
            *score = recent * recent_weight + lasting * lasting_weight;
        }
    }

    /// Learns from the last step, and fades the counts by the next one's longest run.
    pub fn begin_step(&mut self, run_tokens: usize, scores: &mut [f32]) {
        if self.choices > 0 {
            let part = self.foreseen_by_recent / self.choices as f32;
            let recent = self.recent_share * (part / self.recent_share).powi(LEARNING_RATE);
            let lasting = (1.0 - self.recent_share) * ((1.0 - part) / (1.0 - self.recent_share)).powi(LEARNING_RATE);
            self.recent_share = (recent / (recent + lasting)).clamp(LEAST_SHARE, 1.0 - LEAST_SHARE);
        }
        self.run_tokens = run_tokens;
        self.choices = 0;
        self.foreseen_by_recent = 0.0;
        for (counts, half_life) in [
            (&mut self.recent, RECENT_HALF_LIFE),
            (&mut self.lasting, LASTING_HALF_LIFE),
            (&mut self.habits, HABIT_HALF_LIFE),
        ] {
            let factor = kept(run_tokens, half_life);
            // Subnormal numbers are slow.
            counts.iter_mut().for_each(|count| *count = if *count < 1e-15 { 0.0 } else { *count * factor });
        }
        self.write_scores(scores);
    }

    pub fn record(&mut self, layer: &ExpertLayer, choices: &[Choice], scores: &mut [f32]) {
        let number = |choice: &Choice| layer.experts.start + choice.expert as usize;
        if self.run_tokens <= FORESEEN_TOKENS {
            let [recent_chance, lasting_chance] = self.chances();
            for expert in choices.iter().map(number) {
                let by_recent = self.recent[expert] * recent_chance + self.recent_share * UNSEEN_CHANCE;
                let by_lasting = self.lasting[expert] * lasting_chance + (1.0 - self.recent_share) * UNSEEN_CHANCE;
                self.foreseen_by_recent += by_recent / (by_recent + by_lasting);
            }
            self.choices += choices.len();
        }

        choices.iter().for_each(|choice| self.habits[number(choice)] += 1.0);
        let [recent_weight, lasting_weight] = self.weights();
        let tokens = choices.len() / layer.used;
        for (from_end, token) in choices.rchunks(layer.used).take(REMEMBERED_TOKENS).enumerate() {
            // Runs go side by side, so a step spans only as many tokens as its longest.
            let age = from_end * self.run_tokens / tokens;
            let [recent, lasting] = [RECENT_HALF_LIFE, LASTING_HALF_LIFE].map(|half_life| kept(age, half_life));
            for expert in token.iter().map(number) {
                self.recent[expert] += recent;
                self.lasting[expert] += lasting;
                scores[expert] += recent * recent_weight + lasting * lasting_weight;
            }
        }
    }
}
