//! The second part of the self-check: it runs the pipelines that one model will use, from each memory.
//!
//! The CPU would take long over a prompt at a real model's widths. So it computes only the first few tokens, and the
//! GPU's kernels check each other: a whole prompt in one step must have the bits of the same prompt in steps of every
//! smaller size, with its weights and KV in any memory.

use std::collections::BTreeMap;

use outcore_ops::probe::{ModelProbe, ProbeWeights, ResultRow, Trial};
use outcore_ops::{Backend, Error, Graph, Limits, Tier};

use super::calibration::Room;
use crate::checksum::checksum;

/// A step for each size that has kernels of its own. The last two come after more than a segment of KV.
const STEPS: [usize; 10] = [1, 2, 3, 7, 15, 31, 63, 130, 6, 1];
/// The CPU computes so many of those steps.
const CPU_STEPS: usize = 2;
/// Experts take their largest tiles once each has about this many slots.
const FULL_TILE: usize = 50;
/// How far a row may be from the CPU's on float matrix units, as a share of its length.
const TOLERANCE: f32 = 0.1;

pub(crate) struct ModelCheck {
    probe: ModelProbe,
    /// The trial that the CPU runs too.
    short: Trial,
    whole: Trial,
    /// The trials that must give the bits of `whole`.
    cut: Vec<Trial>,
}

/// What a [`ModelCheck`] runs on, and what the CPU has made of it.
pub(crate) struct Reference {
    weights: ProbeWeights,
    rows: Vec<(ResultRow, Vec<f32>)>,
}

impl ModelCheck {
    /// The largest check that fits the room, for steps within `limits`. The least budgets hold none.
    pub fn new(model: &Graph, limits: Limits, backend: &dyn Backend, room: Room) -> Option<Self> {
        let layers = model.expert_layers();
        let prompt =
            layers.iter().map(|it| FULL_TILE * it.experts.len() / it.used).fold(STEPS.iter().sum(), usize::max);
        let halves =
            std::iter::successors(Some(prompt.min(limits.tokens)), |&tokens| (tokens > 1).then_some(tokens / 2));
        let scratch = if room.vram > 0 { Tier::Vram } else { Tier::Ram };
        let mut checks = halves.map(|tokens| Self::with_steps_of(model, tokens, limits.outputs, scratch));
        checks.find(|check| check.fits(backend, room))
    }

    fn with_steps_of(model: &Graph, most: usize, outputs: usize, scratch: Tier) -> Self {
        let steps: Vec<usize> = STEPS.iter().map(|&tokens| tokens.min(most)).collect();
        let trial =
            |steps: &[usize], weights| Trial { steps: steps.into(), outputs, weights, scratch, has_one_expert: false };
        let mut tiers = vec![scratch, Tier::Ram];
        tiers.dedup();
        Self {
            probe: ModelProbe::new(model),
            short: Trial { has_one_expert: true, ..trial(&steps[..CPU_STEPS], scratch) },
            whole: trial(&vec![most; steps.iter().sum::<usize>().div_ceil(most)], scratch),
            cut: tiers.into_iter().map(|tier| trial(&steps, tier)).collect(),
        }
    }

    /// The weights are in RAM twice: as they were made, and in a slab. The CPU's trial takes less than any other.
    fn fits(&self, backend: &dyn Backend, room: Room) -> bool {
        self.cut.iter().chain([&self.whole]).all(|trial| {
            let [vram, ram] = [Tier::Vram, Tier::Ram].map(|tier| self.probe.bytes(backend, trial, tier));
            vram <= room.vram && ram + self.probe.weight_bytes() <= room.ram
        })
    }

    /// All that its verdict on one device depends on.
    pub fn key(&self) -> String {
        let Graph { ops, values, matrices, .. } = self.probe.graph();
        format!("{ops:?} {values:?} {matrices:?} {:?} {:?}", self.whole, self.cut)
    }

    pub fn reference(&self, trusted: &dyn Backend) -> Result<Reference, Error> {
        let weights = self.probe.weights();
        let rows = self.short_rows(trusted, &weights)?;
        Ok(Reference { weights, rows })
    }

    fn short_rows(&self, backend: &dyn Backend, weights: &ProbeWeights) -> Result<Vec<(ResultRow, Vec<f32>)>, Error> {
        let mut rows = Vec::new();
        self.probe.run(backend, weights, &self.short, &mut |which, row| rows.push((which, row.to_vec())))?;
        Ok(rows)
    }

    /// What is wrong with a back end's results, if anything.
    pub fn fault(
        &self,
        reference: &Reference,
        backend: &dyn Backend,
        float_matrices: bool,
    ) -> Result<Option<String>, Error> {
        let found = self.short_rows(backend, &reference.weights)?;
        let pairs = found.iter().zip(&reference.rows).map(|((_, found), (_, expected))| (&found[..], &expected[..]));
        if !float_matrices && pairs.clone().any(|(found, expected)| digest(found) != digest(expected)) {
            return Ok(Some("at this model's sizes, results differ from the CPU's".into()));
        }
        // A rounding can turn one token's attention, so one token may be far off.
        if float_matrices && 2 * pairs.filter(|(found, expected)| !is_close(found, expected)).count() > found.len() {
            return Ok(Some("at this model's sizes, results are far from the CPU's".into()));
        }
        let mut digests = BTreeMap::new();
        self.probe
            .run(backend, &reference.weights, &self.whole, &mut |which, row| _ = digests.insert(which, digest(row)))?;
        for trial in &self.cut {
            let mut is_same = true;
            self.probe.run(backend, &reference.weights, trial, &mut |which, row| {
                is_same &= *digests.entry(which).or_insert(digest(row)) == digest(row);
            })?;
            if !is_same {
                let what = if trial.weights == self.whole.weights { "the batch size" } else { "weights and KV in RAM" };
                return Ok(Some(format!("at this model's sizes, results change with {what}")));
            }
        }
        Ok(None)
    }
}

fn digest(row: &[f32]) -> [u8; 16] {
    checksum(&[bytemuck::cast_slice(row)])
}

/// A row with a NaN is not close.
fn is_close(found: &[f32], expected: &[f32]) -> bool {
    let error: f32 = found.iter().zip(expected).map(|(a, b)| (a - b) * (a - b)).sum();
    error <= TOLERANCE * TOLERANCE * expected.iter().map(|x| x * x).sum::<f32>()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use outcore_cpu::{Cpu, Isa};
    use outcore_formats::BlockType;
    use outcore_ops::KvOffload;
    use outcore_ops::probe::Probe;
    use outcore_ops::tamper::{Tamper, Tampered};

    use super::*;

    const LIMITS: Limits = Limits {
        tokens: 512,
        outputs: 2,
        drafts: 0,
        sequences: 1,
        context: 4096,
        cpu_tokens: 0,
        kv_offload: KvOffload::NONE,
    };
    const ROOM: Room = Room { vram: 0, ram: 1 << 30 };

    /// What a driver makes of a correct result, given the tokens in the step.
    struct Driver<F>(F);

    impl<F: Fn(usize, f32) -> f32 + Send + Sync + 'static> Tamper for Driver<F> {
        fn after_step(&self, tokens: usize, results: &mut [f32]) -> Result<(), Error> {
            results.iter_mut().for_each(|result| *result = self.0(tokens, *result));
            Ok(())
        }
    }

    fn model() -> Graph {
        let probe = Probe { kinds: vec![BlockType::Q4_0; 9], width: 64, head_size: 16, ..Probe::default() };
        Probe { experts: Some((16, 2)), ..probe }.graph()
    }

    fn fault(float_matrices: bool, bug: impl Fn(usize, f32) -> f32 + Send + Sync + 'static) -> Option<String> {
        let cpu = Cpu::new(Isa::best(), 1).unwrap();
        let check = ModelCheck::new(&model(), LIMITS, &cpu, ROOM).unwrap();
        let driver = Tampered::new(Arc::new(cpu.clone()), Arc::new(Driver(bug)));
        check.fault(&check.reference(&cpu).unwrap(), &driver, float_matrices).unwrap()
    }

    #[test]
    fn one_wrong_bit_in_steps_of_any_size_is_caught() {
        assert_eq!(fault(false, |_, result| result), None);
        for sizes in [1..2, 2..3, 3..5, 5..9, 9..17, 17..33, 33..65, 65..256, 392..513] {
            let found =
                fault(true, move |tokens, result| if sizes.contains(&tokens) { result.next_up() } else { result });
            assert!(found.unwrap().contains("batch size"));
        }
    }

    #[test]
    fn an_error_that_all_sizes_share_is_caught_by_the_cpu() {
        assert!(fault(false, |_, result| result.next_up()).unwrap().contains("differ from the CPU's"));
        assert_eq!(fault(true, |_, result| result * 1.001), None);
        assert!(fault(true, |_, result| result * 1.2).unwrap().contains("far from the CPU's"));
        assert!(fault(true, |_, _| f32::NAN).is_some());
    }

    #[test]
    fn the_check_shrinks_to_its_room() {
        let cpu = Cpu::new(Isa::best(), 1).unwrap();
        let within = |ram| ModelCheck::new(&model(), LIMITS, &cpu, Room { ram, ..ROOM });
        let ample = within(ROOM.ram).unwrap();
        let bytes = ample.probe.bytes(&cpu, &ample.whole, Tier::Ram) + ample.probe.weight_bytes();
        assert_eq!([bytes, bytes - 1].map(|ram| within(ram).unwrap().whole.steps[0]), [400, 200]);
        assert!(within(ample.probe.weight_bytes()).is_none());
    }
}
