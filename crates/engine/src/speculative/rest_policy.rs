//! Decides when a draft model rests, and leaves its memory to the target's weights and KV.

/// A draft model is judged over so many steps.
const WINDOW: usize = 96;
/// A rest lasts so long that the trial before it, with both changes of layout, has cost this share of decoding time.
const TRIAL_SHARE: f64 = 0.005;
/// The seconds of decoding after which a draft model asks again for memory that it has lacked.
const SHORTEST_WAIT: f64 = 10.0;

/// What it means for the target that the draft model holds its memory.
#[derive(Clone, Copy)]
pub(super) struct Price {
    /// The share of a step's time that the target would save with that memory.
    pub share: f64,
    /// What it would take to hand the memory over.
    pub handover_seconds: f64,
}

/// The steps of a draft model since it last paid.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Trial {
    /// The steps of the current window, their time, and what their tokens would have taken in plain steps.
    steps: usize,
    seconds: f64,
    plain_seconds: f64,
    /// The seconds that earlier windows have lost.
    loss: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum RestPolicy {
    Working(Trial),
    /// For so many more seconds of decoding.
    Resting {
        seconds: f64,
    },
}

impl Default for RestPolicy {
    fn default() -> Self {
        Self::Working(Trial::default())
    }
}

impl RestPolicy {
    /// The policy of a draft model that has had to go without its memory. Finding that out has `took` so many seconds.
    pub fn for_lack_of_memory(took: f64) -> Self {
        Self::Resting { seconds: SHORTEST_WAIT.max(took / TRIAL_SHARE) }
    }

    pub fn wants_rest(self) -> bool {
        matches!(self, Self::Resting { .. })
    }

    /// Notes a step in which every sequence decoded, and the draft model was expected to give this `speedup`.
    pub fn observe(&mut self, seconds: f64, speedup: f64, price: impl FnOnce() -> Price) {
        match self {
            Self::Resting { seconds: left } if *left > seconds => *left -= seconds,
            Self::Resting { .. } => *self = Self::default(),
            Self::Working(trial) => {
                trial.steps += 1;
                trial.seconds += seconds;
                trial.plain_seconds += seconds * speedup;
                if trial.steps == WINDOW {
                    *self = Self::judged(*trial, price());
                }
            }
        }
    }

    fn judged(trial: Trial, price: Price) -> Self {
        let loss = (trial.loss + trial.seconds - trial.plain_seconds * (1.0 - price.share)).max(0.0);
        if price.share > 0.0 && loss > price.handover_seconds {
            Self::Resting { seconds: loss / TRIAL_SHARE }
        } else {
            Self::Working(Trial { loss, ..Trial::default() })
        }
    }

    /// Notes how long it took to hand the memory over. Taking it back will take about as long.
    pub fn handed_over(&mut self, took: f64) {
        if let Self::Resting { seconds } = self {
            *seconds += 2.0 * took / TRIAL_SHARE;
        }
    }
}

#[cfg(test)]
mod tests {
    use outcore_ops::Random;

    use super::*;

    #[test]
    fn a_short_answer_does_not_pay_for_a_slow_handover() {
        let steps_until_rest = |handover_seconds| {
            let mut policy = RestPolicy::default();
            let rests = |_: &usize| {
                policy.observe(1.0, 1.0, || Price { share: 0.01, handover_seconds });
                policy.wants_rest()
            };
            (1..).find(rests).unwrap()
        };
        assert_eq!([0.1, 9.0].map(steps_until_rest), [WINDOW, 10 * WINDOW]);
    }

    #[test]
    fn it_comes_near_the_better_of_always_and_never_and_follows_a_change() {
        let mut random = Random(1);
        for _ in 0..40 {
            let mut policy = RestPolicy::default();
            let price = [0.0, 0.01, 0.08, 0.4][random.below(4)];
            let handover = [0.1, 20.0][random.below(2)];
            for _ in 0..3 {
                let speedup = [1.0, 1.05, 2.0][random.below(3)];
                // A plain step takes 1 s beside the draft model.
                let (mut tokens, mut time) = (0.0, 0.0);
                while time < 200_000.0 {
                    let rested = policy.wants_rest();
                    let seconds = if rested { 1.0 - price } else { 1.0 };
                    tokens += if rested { 1.0 } else { speedup };
                    time += seconds;
                    policy.observe(seconds, speedup, || Price { share: price, handover_seconds: handover });
                    if policy.wants_rest() != rested {
                        time += handover;
                        policy.handed_over(handover);
                    }
                }
                let alone = 1.0 / (1.0 - price);
                let least = if speedup > alone { 0.95 * speedup } else { 0.99 * alone };
                assert!(tokens / time > least, "{} with a speed-up of {speedup} at a price of {price}", tokens / time);
            }
        }
    }
}
