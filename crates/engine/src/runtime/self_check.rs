//! Compares a device's kernels with the CPU's on a small seeded model, because drivers have bugs. `model_check` then
//! does so at a real model's sizes.

use outcore_ops::layout::SEGMENT;
use outcore_ops::probe::{Probe, Step};
use outcore_ops::{Backend, Tier};
use outcore_vulkan::Features;

use crate::error::{Error, cause_of};
use crate::notice::Notice;

/// A chunk that crosses a segment, and the single tokens after it.
const CHUNK: usize = SEGMENT + 6;
const SINGLES: usize = 3;
/// How far a token's logits may be from the CPU's on float matrix units, as a share of their length.
const TOLERANCE: f32 = 0.05;

/// A probe, and the logits that it should give.
pub(crate) struct SelfCheck {
    probe: Probe,
    expected: Vec<f32>,
}

/// Takes `features` away, with a notice each time, until `fault` finds nothing wrong with those that are left.
pub(crate) fn settle(
    mut features: Features,
    notices: &mut Vec<Notice>,
    mut fault: impl FnMut(Features) -> Result<Option<String>, outcore_ops::Error>,
) -> Result<Features, Error> {
    loop {
        let cause = match fault(features) {
            Ok(None) => return Ok(features),
            Ok(Some(cause)) => cause,
            Err(error @ outcore_ops::Error::Device(_)) => cause_of(&error),
            Err(error) => return Err(error.into()),
        };
        let Some(next) = features.plainer() else { return Err(Error::SelfCheck { cause }) };
        notices.push(Notice::PlainerKernels { failed: features, cause, next });
        features = next;
    }
}

impl SelfCheck {
    pub fn new(probe: Probe, trusted: &dyn Backend) -> Result<Self, Error> {
        Ok(Self { expected: logits(&probe, trusted, Tier::Ram, 0)?, probe })
    }

    /// What is wrong with a back end's results, if anything. Float matrix units round in their own way, so with them
    /// the logits need only be close to the CPU's, and the same however the tokens are cut into steps.
    pub fn fault(
        &self,
        backend: &dyn Backend,
        tier: Tier,
        float_matrices: bool,
    ) -> Result<Option<String>, outcore_ops::Error> {
        let found = logits(&self.probe, backend, tier, SINGLES)?;
        Ok(if !float_matrices {
            difference(&found, &self.expected, "differ from the CPU's")
        } else if self.is_close(&found) {
            difference(&found, &logits(&self.probe, backend, tier, 0)?, "change with the batch size")
        } else {
            Some("the logits are far from the CPU's".into())
        })
    }

    /// A rounding can send a token to another expert, so a few tokens may be far off.
    fn is_close(&self, found: &[f32]) -> bool {
        let rows = found.chunks(self.probe.logits()).zip(self.expected.chunks(self.probe.logits()));
        let far = rows.filter(|(found, expected)| {
            let error: f32 = found.iter().zip(*expected).map(|(a, b)| (a - b) * (a - b)).sum();
            error > TOLERANCE * TOLERANCE * expected.iter().map(|x| x * x).sum::<f32>()
        });
        far.count() <= CHUNK / 8 && found.iter().all(|logit| logit.is_finite())
    }
}

/// The logits of all tokens, of which the last `singles` get a step each.
fn logits(probe: &Probe, backend: &dyn Backend, tier: Tier, singles: usize) -> Result<Vec<f32>, outcore_ops::Error> {
    let mut steps: Vec<Step> = vec![vec![(0, CHUNK + SINGLES - singles)]];
    steps.resize(1 + singles, vec![(0, 1)]);
    Ok(probe.run(backend, tier, &steps)?.concat())
}

fn difference(found: &[f32], expected: &[f32], how: &str) -> Option<String> {
    let count = found.iter().zip(expected).filter(|(a, b)| a.to_bits() != b.to_bits()).count();
    (count > 0).then(|| format!("{count} of {} logits {how}", expected.len()))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use outcore_cpu::{Cpu, Isa};
    use outcore_formats::BlockType;
    use outcore_ops::Error as BackendError;
    use outcore_ops::tamper::{Tamper, Tampered};

    use super::*;

    /// What a driver makes of a correct logit, given its features and the tokens in the step.
    type Bug = fn(Features, usize, f32) -> Result<f32, BackendError>;

    struct Driver {
        features: Features,
        bug: Bug,
    }

    impl Tamper for Driver {
        fn after_step(&self, tokens: usize, logits: &mut [f32]) -> Result<(), BackendError> {
            logits.iter_mut().try_for_each(|logit| (self.bug)(self.features, tokens, *logit).map(|bad| *logit = bad))
        }
    }

    /// The features that are left, and how many notices were given.
    fn settle(bug: Bug) -> Result<(Features, usize), Error> {
        let probe = Probe {
            kinds: vec![BlockType::Q4_0],
            width: 64,
            query_heads: 2,
            kv_heads: 1,
            head_size: 32,
            head_norms: false,
            vocabulary: 20,
            ..Probe::default()
        };
        let cpu = Cpu::new(Isa::best(), 1)?;
        let mut notices = Vec::new();
        let with = |features| Tampered::new(Arc::new(cpu.clone()), Arc::new(Driver { features, bug }));
        let check = SelfCheck::new(probe, &cpu)?;
        let fault = |features: Features| check.fault(&with(features), Tier::Ram, features.float_matrices);
        let features = super::settle(Features::ALL, &mut notices, fault)?;
        let said = notices.last().map(Notice::to_string);
        assert!(said.is_none_or(|it| it.contains("failed the self-check") && it.ends_with(&features.to_string())));
        Ok((features, notices.len()))
    }

    #[test]
    fn float_matrices_may_round_in_their_own_way() {
        assert_eq!(settle(|_, _, logit| Ok(logit)).unwrap(), (Features::ALL, 0));
        assert_eq!(settle(|_, _, logit| Ok(logit * 1.001)).unwrap(), (Features::ALL, 0));
    }

    #[test]
    fn faulty_float_matrices_are_switched_off() {
        let bugs: [Bug; 4] = [
            |features, _, logit| Ok(if features.float_matrices { logit * 1.2 } else { logit }),
            |features, _, logit| Ok(if features.float_matrices { f32::NAN } else { logit }),
            |features, tokens, logit| Ok(if features.float_matrices && tokens == 1 { logit.next_up() } else { logit }),
            |features, _, logit| (!features.float_matrices).then_some(logit).ok_or(BackendError::Device("no".into())),
        ];
        for bug in bugs {
            let (features, notices) = settle(bug).unwrap();
            assert!(!features.float_matrices && features.integer_dot && notices > 0);
        }
    }

    #[test]
    fn one_wrong_bit_in_a_portable_kernel_is_caught() {
        let bug: Bug =
            |features, tokens, logit| Ok(if features.integer_dot && tokens == 1 { logit.next_up() } else { logit });
        assert!(!settle(bug).unwrap().0.integer_dot);
    }

    #[test]
    fn a_lack_of_memory_is_no_fault_of_a_kernel() {
        assert!(settle(|_, _, _| Err(BackendError::DriverFull("run a step"))).unwrap_err().is_out_of_memory());
    }

    #[test]
    fn a_device_that_nothing_mends_is_refused() {
        assert!(matches!(settle(|_, _, logit| Ok(-logit)), Err(Error::SelfCheck { .. })));
        assert!(matches!(
            settle(|_, _, _| Err(BackendError::DeviceLost)),
            Err(Error::Backend(BackendError::DeviceLost))
        ));
    }
}
