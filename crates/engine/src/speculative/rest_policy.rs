//! Decides when a draft model rests, and leaves its memory to the target's weights and KV.

/// A draft model is judged over so many steps.
const WINDOW: usize = 96;
/// A rest lasts so long that the trial before it, with both changes of layout, has cost this share of decoding time.
const TRIAL_SHARE: f64 = 0.005;

/// One step in which every sequence decoded.
#[derive(Clone, Copy)]
pub(super) struct JudgedStep {
    pub seconds: f64,
    /// How many times as fast as plain steps the draft model promised to be. It is at least 1.
    pub speedup: f64,
    /// The share of the step's time that the target would save with the draft model's memory.
    pub price: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum RestPolicy {
    /// `loss` is in seconds, and negative while the draft model pays.
    Working { steps: usize, loss: f64 },
    /// For so many more seconds of decoding.
    Resting { seconds: f64 },
}

impl Default for RestPolicy {
    fn default() -> Self {
        Self::Working { steps: 0, loss: 0.0 }
    }
}

impl RestPolicy {
    /// The policy after an attempt to take the memory back has `took` so many seconds, and failed.
    pub fn after_a_failed_return(took: f64) -> Self {
        Self::Resting { seconds: took / TRIAL_SHARE }
    }

    pub fn wants_rest(self) -> bool {
        matches!(self, Self::Resting { .. })
    }

    pub fn observe(&mut self, JudgedStep { seconds, speedup, price }: JudgedStep) {
        *self = match *self {
            Self::Working { steps, loss } => {
                // Without the draft model, the step's tokens would have taken this long.
                let alone = seconds * speedup * (1.0 - price);
                match (steps + 1, loss + seconds - alone) {
                    (WINDOW, loss) if loss > 0.0 => Self::Resting { seconds: loss / TRIAL_SHARE },
                    (WINDOW, _) => Self::default(),
                    (steps, loss) => Self::Working { steps, loss },
                }
            }
            Self::Resting { seconds: left } if left > seconds => Self::Resting { seconds: left - seconds },
            Self::Resting { .. } => Self::default(),
        };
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
                    policy.observe(JudgedStep { seconds, speedup, price });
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
