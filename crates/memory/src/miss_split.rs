//! Whether the CPU takes a share of a step's missed experts, and what they cost it.
//!
//! Sharing costs every layer a hand-over, so it pays only where layers miss enough. The rates that were measured at load
//! are a first guess of the CPU's costs. Each layer that it computes corrects them.

use outcore_ops::{CpuCosts, ExpertLayer};

use crate::Rates;
use crate::experts::ExpertUses;
use crate::rates::BALANCED_TOKENS;

/// How much one step counts in the share of experts that miss, and one layer in the CPU's costs.
const STEP_WEIGHT: f64 = 1.0 / 8.0;
const LAYER_WEIGHT: f64 = 1.0 / 64.0;
/// A layer that takes longer than expected by more than this factor has been interrupted, and counts as only that slow.
const LARGEST_SURPRISE: f64 = 2.0;
/// How far each step that the CPU has no part in takes its costs back to the first guess, so that it is tried again
/// after a busy spell.
const FORGETTING: f64 = 1.0 / 256.0;

/// The work that the CPU has done for one layer.
#[derive(Clone, Copy, Debug)]
pub struct CpuWork {
    /// The bytes of one expert.
    pub bytes: usize,
    pub experts: usize,
    /// The tokens' choices of those experts.
    pub slots: usize,
    pub seconds: f64,
}

/// The CPU's seconds for a layer's misses.
#[derive(Clone, Copy, Debug)]
struct CpuSeconds {
    start: f64,
    /// For each byte of an expert: with its first token, and with each further one.
    read: f64,
    further_token: f64,
}

#[derive(Clone, Debug)]
pub struct MissSplit {
    /// The seconds of a byte over PCIe: alone, and while the CPU reads too.
    pcie_alone: f64,
    pcie_beside_cpu: f64,
    handover_seconds: f64,
    first_guess: CpuSeconds,
    cpu: CpuSeconds,
    /// The share of chosen experts that have missed lately.
    miss_rate: f64,
}

impl MissSplit {
    /// Gives `None` unless the rates of both paths are known.
    pub fn new(rates: &Rates) -> Option<Self> {
        let link = rates.link?;
        let [pcie, cpu] = rates.together.unwrap_or([link, rates.cpu?]);
        let first_guess = CpuSeconds {
            start: rates.handover_seconds / 2.0,
            read: cpu.recip(),
            further_token: cpu.recip() / BALANCED_TOKENS,
        };
        rates.cpu.map(|_| Self {
            pcie_alone: link.recip(),
            pcie_beside_cpu: pcie.recip(),
            handover_seconds: rates.handover_seconds + rates.op_seconds,
            first_guess,
            cpu: first_guess,
            miss_rate: 1.0,
        })
    }

    /// The share of a layer's missed bytes that the CPU takes, and the seconds of the layer's misses then.
    pub(crate) fn divide(&self, missed_bytes: f64) -> Division {
        let alone = Division { cpu_share: 0.0, seconds: missed_bytes * self.pcie_alone };
        let pcie_seconds = missed_bytes * self.pcie_beside_cpu;
        let cpu_share = ((pcie_seconds - self.cpu.start) / (pcie_seconds + missed_bytes * self.cpu.read)).max(0.0);
        let shared = Division { cpu_share, seconds: pcie_seconds * (1.0 - cpu_share) + self.handover_seconds };
        if shared.seconds < alone.seconds { shared } else { alone }
    }

    /// The CPU's costs in the next step, if it is to take a share of that.
    pub fn cpu_costs(&mut self, layer: &ExpertLayer, tokens: usize) -> Option<CpuCosts> {
        let bytes = layer.bytes as f64;
        if self.divide(self.miss_rate * chosen_experts(layer, tokens) * bytes).cpu_share == 0.0 {
            let toward = |now: f64, first: f64| now + (first - now) * FORGETTING;
            self.cpu = CpuSeconds {
                start: toward(self.cpu.start, self.first_guess.start),
                read: toward(self.cpu.read, self.first_guess.read),
                further_token: toward(self.cpu.further_token, self.first_guess.further_token),
            };
            return None;
        }
        let relative = |seconds: f64| CpuCosts::relative(seconds / (bytes * self.pcie_beside_cpu));
        Some(CpuCosts {
            start: relative(self.cpu.start),
            read: relative(self.cpu.read * bytes),
            further_token: relative(self.cpu.further_token * bytes),
        })
    }

    /// Notes where one step found its experts.
    pub fn observe_step(&mut self, uses: ExpertUses) {
        if uses.vram + uses.ram > 0.0 {
            self.miss_rate += (uses.ram / (uses.vram + uses.ram) - self.miss_rate) * STEP_WEIGHT;
        }
    }

    /// Each cost takes the blame for an error by its part in the expected time.
    pub fn observe_cpu(&mut self, work: CpuWork) {
        let reading = (work.experts * work.bytes) as f64 * self.cpu.read;
        let computing = ((work.slots - work.experts) * work.bytes) as f64 * self.cpu.further_token;
        let expected = self.cpu.start + reading + computing;
        let error = (work.seconds / expected).min(LARGEST_SURPRISE) - 1.0;
        let correction = |part: f64| 1.0 + LAYER_WEIGHT * error * part / expected;
        self.cpu.start *= correction(self.cpu.start);
        self.cpu.read *= correction(reading);
        self.cpu.further_token *= correction(computing);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Division {
    pub cpu_share: f64,
    pub seconds: f64,
}

/// How many different experts of a layer a step chooses, if its tokens choose independently of each other.
pub(crate) fn chosen_experts(layer: &ExpertLayer, tokens: usize) -> f64 {
    let experts = layer.experts.len() as f64;
    experts * (1.0 - (1.0 - layer.used as f64 / experts).powf(tokens as f64))
}

#[cfg(test)]
mod tests {
    use outcore_ops::Value;

    use super::*;

    const BYTES: usize = 2_000_000;

    /// An expert takes 40 µs over PCIe, and 20 µs on the CPU.
    fn split() -> MissSplit {
        let rates = Rates { link: Some(50e9), cpu: Some(100e9), handover_seconds: 30e-6, ..Rates::default() };
        MissSplit::new(&rates).unwrap()
    }

    fn costs(split: &mut MissSplit, tokens: usize) -> Option<CpuCosts> {
        let [routing, input, output] = [Value(0); 3];
        let matrices = Vec::new();
        let layer = ExpertLayer { routing, input, output, experts: 0..256, used: 8, matrices, bytes: BYTES, class: 0 };
        split.cpu_costs(&layer, tokens)
    }

    #[test]
    fn the_cpu_joins_only_steps_that_miss_enough() {
        let mut split = split();
        assert_eq!(costs(&mut split, 1).unwrap().read, CpuCosts::relative(0.5));
        (0..40).for_each(|_| split.observe_step(ExpertUses { vram: 9.0, ram: 1.0, disk: 0.0 }));
        assert!(costs(&mut split, 1).is_none() && costs(&mut split, 4).is_some());
    }

    #[test]
    fn layers_correct_the_cpus_costs_and_a_busy_cpu_is_tried_again() {
        let mut split = split();
        for layer in 0..4000 {
            let experts = 1 + layer % 7;
            let slots = experts * (1 + layer % 3);
            let seconds = 15e-6 + experts as f64 * 40e-6 + (slots - experts) as f64 * 10e-6;
            split.observe_cpu(CpuWork { bytes: BYTES, experts, slots, seconds });
        }
        let learned = costs(&mut split, 1).unwrap();
        assert!(learned.read.abs_diff(CpuCosts::relative(1.0)) < 20, "{learned:?}");
        assert!(learned.further_token.abs_diff(CpuCosts::relative(0.25)) < 15, "{learned:?}");

        (0..600).for_each(|_| split.observe_cpu(CpuWork { bytes: BYTES, experts: 2, slots: 2, seconds: 3e-3 }));
        assert!(costs(&mut split, 1).is_none());
        assert!((0..1000).any(|_| costs(&mut split, 1).is_some()));
    }
}
