//! Compares a device's kernels with the CPU's on a small seeded model, because drivers have bugs.

use outcore_ops::layout::SEGMENT;
use outcore_ops::probe::{Probe, Step};
use outcore_ops::{Backend, Tier};
use outcore_vulkan::Gpu;

use crate::device::cause_of;
use crate::{Error, Features, Notice};

/// A chunk that crosses a segment, and the single tokens after it.
const CHUNK: usize = SEGMENT + 6;
const SINGLES: usize = 3;
/// How far a token's logits may be from the CPU's on float matrix units, as a share of their length.
const TOLERANCE: f32 = 0.05;

/// A back end with kernels to choose from.
pub(crate) trait Adjustable: Backend {
    fn features(&self) -> Features;
    fn set_features(&mut self, features: Features);
}

impl Adjustable for Gpu {
    fn features(&self) -> Features {
        Gpu::features(self)
    }

    fn set_features(&mut self, features: Features) {
        Gpu::set_features(self, features);
    }
}

/// A probe, and the logits that it should give.
pub(crate) struct SelfCheck {
    probe: Probe,
    expected: Vec<f32>,
}

impl SelfCheck {
    pub fn new(probe: Probe, trusted: &mut dyn Backend) -> Result<Self, Error> {
        Ok(Self { expected: logits(&probe, trusted, 0)?, probe })
    }

    /// Takes features away, with a notice each time, until the device passes.
    pub fn settle(&self, device: &mut impl Adjustable, notices: &mut Vec<Notice>) -> Result<(), Error> {
        loop {
            let features = device.features();
            let Some(cause) = self.fault(device, features.float_matrices)? else { return Ok(()) };
            let Some(next) = features.plainer() else { return Err(Error::SelfCheck { cause }) };
            notices.push(Notice::PlainerKernels { failed: features, cause, next });
            device.set_features(next);
        }
    }

    /// What is wrong with a back end's results, if anything. Float matrix units round in their own way, so with them
    /// the logits need only be close to the CPU's, and the same however the tokens are cut into steps.
    pub fn fault(&self, backend: &mut dyn Backend, float_matrices: bool) -> Result<Option<String>, Error> {
        let mut compare = || {
            let found = logits(&self.probe, backend, SINGLES)?;
            Ok(if !float_matrices {
                difference(&found, &self.expected, "differ from the CPU's")
            } else if self.is_close(&found) {
                difference(&found, &logits(&self.probe, backend, 0)?, "change with the batch size")
            } else {
                Some("the logits are far from the CPU's".into())
            })
        };
        match compare() {
            Err(error @ outcore_ops::Error::Device(_)) => Ok(Some(cause_of(&error))),
            result => Ok(result?),
        }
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

/// The logits of all tokens, of which the last `singles` get a step each. It takes no VRAM from the budget.
fn logits(probe: &Probe, backend: &mut dyn Backend, singles: usize) -> Result<Vec<f32>, outcore_ops::Error> {
    let mut steps: Vec<Step> = vec![vec![(0, CHUNK + SINGLES - singles)]];
    steps.resize(1 + singles, vec![(0, 1)]);
    Ok(probe.run(backend, Tier::Ram, &steps)?.concat())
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
    use outcore_ops::{
        Error as BackendError, Graph, Host, Inputs, KernelTime, Limits, Move, Needs, Placement, Run, SlabId, Writer,
    };

    use super::*;

    /// What a driver makes of a correct logit, given its features and the tokens in the step.
    type Bug = fn(Features, usize, f32) -> Result<f32, BackendError>;

    struct Buggy {
        cpu: Cpu,
        features: Features,
        bug: Bug,
        logits: Vec<f32>,
    }

    impl Adjustable for Buggy {
        fn features(&self) -> Features {
            self.features
        }

        fn set_features(&mut self, features: Features) {
            self.features = features;
        }
    }

    impl Backend for Buggy {
        fn needs(&self, graph: &Graph, limits: Limits) -> Needs {
            self.cpu.needs(graph, limits)
        }

        fn allocate(&mut self, slab: SlabId, tier: Tier, bytes: usize) -> Result<(), BackendError> {
            self.cpu.allocate(slab, tier, bytes)
        }

        fn release(&mut self, slab: SlabId) {
            self.cpu.release(slab);
        }

        fn writer(&self) -> Box<dyn Writer> {
            self.cpu.writer()
        }

        fn start_moves(&mut self, moves: &[Move]) -> Result<(), BackendError> {
            self.cpu.start_moves(moves)
        }

        fn bind(&mut self, graph: Arc<Graph>, limits: Limits, placement: Placement) -> Result<(), BackendError> {
            self.cpu.bind(graph, limits, placement)
        }

        fn inputs(&mut self, tokens: usize) -> Inputs<'_> {
            self.cpu.inputs(tokens)
        }

        fn step(&mut self, runs: &[Run], host: &mut dyn Host) -> Result<&[f32], BackendError> {
            let logits =
                self.cpu.step(runs, host)?.iter().map(|&logit| (self.bug)(self.features, runs[0].tokens, logit));
            self.logits = logits.collect::<Result<_, _>>()?;
            Ok(&self.logits)
        }

        fn profile(&mut self) -> Vec<KernelTime> {
            self.cpu.profile()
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
        let mut cpu = Cpu::new(Isa::best(), 1)?;
        let (check, mut notices) = (SelfCheck::new(probe, &mut cpu)?, Vec::new());
        let mut device = Buggy { cpu, features: Features::ALL, bug, logits: Vec::new() };
        check.settle(&mut device, &mut notices)?;
        let said = notices.last().map(Notice::to_string);
        assert!(
            said.is_none_or(|it| it.contains("failed the self-check") && it.ends_with(&device.features.to_string()))
        );
        Ok((device.features, notices.len()))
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
