//! How often one drafter's guesses have lately been right.

/// Drafters sort their guesses into so many kinds, from the least likely up. Each starts with a rate of acceptance.
pub(super) const KINDS: usize = PRIORS.len();
pub(super) const PRIORS: [f64; 7] = [0.1, 0.25, 0.4, 0.5, 0.6, 0.75, 0.9];
/// A copy of the model is right far more often than another guesser that is as sure.
pub(super) const PRIORS_OF_A_COPY: [f64; KINDS] = [0.2, 0.55, 0.7, 0.8, 0.88, 0.93, 0.98];
/// A prior counts as so many guesses, and a rate follows those of about the last so many steps.
const PRIOR_WEIGHT: f64 = 4.0;
const MEMORY: f64 = 48.0;

#[derive(Clone, Copy)]
struct Rate {
    value: f64,
    weight: f64,
}

impl Rate {
    fn add(&mut self, accepted: bool) {
        self.weight = MEMORY.min(self.weight + 1.0);
        self.value += (f64::from(u8::from(accepted)) - self.value) / self.weight;
    }
}

#[derive(Clone)]
pub(super) struct Acceptance {
    kinds: [Rate; KINDS],
    overall: Rate,
}

impl Acceptance {
    pub fn new(priors: [f64; KINDS]) -> Self {
        let rate = |value| Rate { value, weight: PRIOR_WEIGHT };
        Self { kinds: priors.map(rate), overall: rate(priors[KINDS - 2]) }
    }

    pub fn of(&self, kind: usize) -> f64 {
        self.kinds[kind].value
    }

    /// The rate of a guess that has yet to be made.
    pub fn overall(&self) -> f64 {
        self.overall.value
    }

    /// For a guess whose forerunners were all right, whether or not a step checked it.
    pub fn judged(&mut self, kind: usize, accepted: bool) {
        self.kinds[kind].add(accepted);
        self.overall.add(accepted);
    }

    /// Comes after each step, so that a rate which has had no guesses for long follows the next ones quickly.
    pub fn age(&mut self) {
        for rate in self.kinds.iter_mut().chain([&mut self.overall]) {
            rate.weight = PRIOR_WEIGHT.max(rate.weight * (1.0 - 1.0 / MEMORY));
        }
    }
}
