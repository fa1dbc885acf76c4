//! Whether the CPU takes a share of a step's missed experts, and what they cost it.
//!
//! Sharing costs every layer a hand-over, so it pays only where layers miss enough. An expert that the CPU computes is
//! not cached either, so the burst of misses at a change of topic is better fetched. One token's step is therefore shared
//! only if most of the last steps have missed enough. Layers with pageable experts are shared in any step.
//!
//! The rates that were measured at load are a first guess of the CPU's costs. Each layer that it computes corrects them.
//! Where it is a close call, a step now and then goes the other way, and its time beside that of neighbours of its size
//! corrects the cost of the hand-over.

use std::collections::VecDeque;

use outcore_ops::{CpuCosts, ExpertLayer};

use crate::Rates;
use crate::experts::ExpertUses;
use crate::rates::{BALANCED_TOKENS, seconds};

/// How much one step counts in the share of experts that miss, and one layer in the CPU's costs.
const STEP_WEIGHT: f64 = 1.0 / 8.0;
const LAYER_WEIGHT: f64 = 1.0 / 64.0;
/// A step of one token expects the misses that three quarters of so many last steps have had.
const RECENT_STEPS: usize = 32;
/// A layer that takes longer than expected by more than this factor has been interrupted, and counts as only that slow.
const LARGEST_SURPRISE: f64 = 2.0;
/// How far each step that the CPU has no part in takes its costs back to the first guess, so that it is tried again
/// after a busy spell.
const FORGETTING: f64 = 1.0 / 256.0;

/// In a close call, one step in this many goes the other way. Each such step and each of its neighbours count so much.
const TRIAL_PERIOD: usize = 32;
const TRIAL_WEIGHT: f64 = 1.0 / 8.0;
/// The CPU may take even a layer's only miss if it needs at most this share of PCIe's time.
const CLEARLY_QUICKER: f64 = 0.8;
/// In operations' latencies: what a layer's hits take beside their reads, and what sharing adds on the GPU.
const HIT_OPS: f64 = 6.0;
const SHARING_OPS: f64 = 2.0;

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

/// One step, with where it found its experts.
#[derive(Clone, Copy, Debug)]
pub struct StepTime {
    pub tokens: usize,
    /// The model's layers of experts.
    pub layers: usize,
    pub uses: ExpertUses,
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

/// A step, for comparison with the next.
#[derive(Clone, Copy, Debug)]
struct LastStep {
    tokens: usize,
    was_sharing: bool,
    /// A layer's seconds beyond those of its misses.
    rest: f64,
}

#[derive(Clone, Debug)]
pub struct MissSplit {
    /// It stands for all layers.
    layer: ExpertLayer,
    /// The seconds of a byte over PCIe: alone, and while the CPU reads too.
    pcie_alone: f64,
    pcie_beside_cpu: f64,
    /// What sharing adds to a layer, however little the CPU has to do.
    fixed_seconds: f64,
    /// The share of the layers whose misses only the CPU can take.
    pageable_share: f64,
    first_guess: CpuSeconds,
    cpu: CpuSeconds,
    /// The last steps' misses, as a share of their [`chosen_experts`]. Neighbouring tokens share many experts, and mostly
    /// those that hit, so this share changes little with a step's size.
    miss_rate: f64,
    recent_miss_rates: VecDeque<f64>,
    /// The most that one comparison of two steps may say of `fixed_seconds`, and the gain below which it is a close call.
    close_call: f64,
    steps: usize,
    /// Whether the CPU has a share in the step under way.
    is_sharing: bool,
    last_step: Option<LastStep>,
}

impl MissSplit {
    /// Gives `None` unless the rates of both paths are known.
    pub fn new(rates: &Rates, layer: &ExpertLayer, pageable_share: f64) -> Option<Self> {
        let link = rates.link?;
        let [pcie, cpu] = rates.together.unwrap_or([link, rates.cpu?]);
        let first_guess = CpuSeconds {
            start: rates.handover_seconds / 2.0,
            read: cpu.recip(),
            further_token: cpu.recip() / BALANCED_TOKENS,
        };
        // The GPU computes the layer's hits during the hand-over.
        let hits = HIT_OPS * rates.op_seconds + seconds((layer.used * layer.bytes) as f64, rates.vram);
        rates.cpu.map(|_| Self {
            layer: layer.clone(),
            pcie_alone: link.recip(),
            pcie_beside_cpu: pcie.recip(),
            fixed_seconds: (rates.handover_seconds - hits).max(0.0) + SHARING_OPS * rates.op_seconds,
            pageable_share,
            first_guess,
            cpu: first_guess,
            miss_rate: 1.0,
            recent_miss_rates: VecDeque::new(),
            close_call: rates.handover_seconds.max(layer.bytes as f64 / link / 2.0),
            steps: 0,
            is_sharing: false,
            last_step: None,
        })
    }

    /// Goes on with what another has learned, under this one's layout.
    pub fn inherit(&mut self, earlier: Self) {
        *self = Self { pageable_share: self.pageable_share, ..earlier };
    }

    fn alone(&self, missed_bytes: f64) -> Division {
        self.with_pageable_layers(Division { cpu_share: 0.0, seconds: missed_bytes * self.pcie_alone }, missed_bytes)
    }

    fn shared(&self, missed_bytes: f64) -> Division {
        let pcie_seconds = missed_bytes * self.pcie_beside_cpu;
        let cpu_share = ((pcie_seconds - self.cpu.start) / (pcie_seconds + missed_bytes * self.cpu.read)).max(0.0);
        let seconds = pcie_seconds * (1.0 - cpu_share) + self.fixed_seconds;
        self.with_pageable_layers(Division { cpu_share, seconds }, missed_bytes)
    }

    /// The mean over all layers, given that of a pinned one.
    fn with_pageable_layers(&self, pinned: Division, missed_bytes: f64) -> Division {
        let mean = |pinned: f64, pageable: f64| pinned + (pageable - pinned) * self.pageable_share;
        let cpu_seconds = self.cpu.start + missed_bytes * self.cpu.read + self.fixed_seconds;
        Division { cpu_share: mean(pinned.cpu_share, 1.0), seconds: mean(pinned.seconds, cpu_seconds) }
    }

    /// The quicker way to deal with a layer's misses.
    pub(crate) fn divide(&self, missed_bytes: f64) -> Division {
        std::cmp::min_by(self.alone(missed_bytes), self.shared(missed_bytes), |a, b| a.seconds.total_cmp(&b.seconds))
    }

    fn lasting_miss_rate(&self) -> f64 {
        let mut rates = Vec::from_iter(self.recent_miss_rates.iter().copied());
        rates.sort_unstable_by(f64::total_cmp);
        rates.get(rates.len() / 4).copied().unwrap_or(self.miss_rate)
    }

    /// Begins a step. Returns the CPU's costs, if it is to take a share.
    pub fn cpu_costs(&mut self, tokens: usize) -> Option<CpuCosts> {
        let bytes = self.layer.bytes as f64;
        let miss_rate = if tokens == 1 { self.lasting_miss_rate() } else { self.miss_rate };
        let missed_bytes = miss_rate * chosen_experts(&self.layer, tokens) * bytes;
        let gain = self.alone(missed_bytes).seconds - self.shared(missed_bytes).seconds;
        self.steps += 1;
        let is_comparable = self.last_step.is_some_and(|last| last.tokens == tokens);
        let is_trial = is_comparable && gain.abs() < self.close_call && self.steps.is_multiple_of(TRIAL_PERIOD);
        self.is_sharing = (gain > 0.0) != is_trial;
        if !self.is_sharing {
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
            spared: u32::from(self.cpu.start + self.cpu.read * bytes > CLEARLY_QUICKER * bytes * self.pcie_alone),
        })
    }

    /// Ends a step.
    pub fn observe_step(&mut self, StepTime { tokens, layers, uses, seconds }: StepTime) {
        let missed_bytes = uses.ram / layers as f64;
        if uses.vram + uses.ram > 0.0 {
            let miss_rate = missed_bytes / (chosen_experts(&self.layer, tokens) * self.layer.bytes as f64);
            self.miss_rate += (miss_rate - self.miss_rate) * STEP_WEIGHT;
            self.recent_miss_rates.truncate(RECENT_STEPS - 1);
            self.recent_miss_rates.push_front(miss_rate);
        }
        let misses = if self.is_sharing { self.shared(missed_bytes) } else { self.alone(missed_bytes) };
        let rest = seconds / layers as f64 - misses.seconds;
        let before = self.last_step.replace(LastStep { tokens, was_sharing: self.is_sharing, rest });
        // The rest of two neighbouring steps is the same work, so any difference is an error in what sharing costs.
        if let Some(other) = before.filter(|other| other.tokens == tokens && other.was_sharing != self.is_sharing) {
            let error = if self.is_sharing { rest - other.rest } else { other.rest - rest };
            let correction = error.clamp(-self.close_call, self.close_call) * TRIAL_WEIGHT;
            self.fixed_seconds = (self.fixed_seconds + correction).max(0.0);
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

/// The share of a layer's missed bytes that the CPU takes, and the seconds of its misses then.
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
        MissSplit::new(&rates, &layer(), 0.0).unwrap()
    }

    fn layer() -> ExpertLayer {
        let [routing, input, output] = [Value(0); 3];
        let matrices = Vec::new();
        ExpertLayer { routing, input, output, experts: 0..256, used: 8, matrices, bytes: BYTES, class: 0 }
    }

    /// A step of one token through one layer, which misses so many of its 8 experts.
    fn step(misses: f64, seconds: f64) -> StepTime {
        let uses =
            ExpertUses { vram: (8.0 - misses) * BYTES as f64, ram: misses * BYTES as f64, ..ExpertUses::default() };
        StepTime { tokens: 1, layers: 1, uses, seconds }
    }

    #[test]
    fn steps_settle_a_close_call_either_way() {
        for (tokens, shared_seconds, pays) in
            [(1, 150e-6, true), (1, 170e-6, false), (3, 150e-6, true), (3, 170e-6, false)]
        {
            let mut split = split();
            let mut shared_lately = 0;
            for count in 0..1000 {
                let is_shared = split.cpu_costs(tokens).is_some();
                split.observe_step(StepTime { tokens, ..step(1.6, if is_shared { shared_seconds } else { 160e-6 }) });
                shared_lately += usize::from(is_shared && count >= 900);
            }
            assert!(if pays { shared_lately > 90 } else { shared_lately < 10 }, "{shared_lately}");
        }
    }

    #[test]
    fn the_cpu_joins_only_steps_that_miss_enough() {
        let mut split = split();
        assert_eq!(split.cpu_costs(1).unwrap().read, CpuCosts::relative(0.5));
        (0..40).for_each(|_| split.observe_step(step(0.8, 0.0)));
        assert!(split.cpu_costs(1).is_none() && split.cpu_costs(4).is_some());

        // A burst is fetched, and misses that go on are shared.
        (0..8).for_each(|_| split.observe_step(step(5.0, 0.0)));
        assert!(split.cpu_costs(1).is_none());
        (0..20).for_each(|_| split.observe_step(step(5.0, 0.0)));
        assert!(split.cpu_costs(1).is_some());
    }

    #[test]
    fn tokens_that_share_their_hits_are_not_expected_to_miss_more() {
        let mut split = split();
        // Four tokens with 8 experts among them, of which one misses.
        (0..60).for_each(|_| split.observe_step(StepTime { tokens: 4, ..step(1.0, 0.0) }));
        assert!(split.cpu_costs(4).is_none() && split.cpu_costs(16).is_some());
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
        let learned = split.cpu_costs(1).unwrap();
        assert!(learned.read.abs_diff(CpuCosts::relative(1.0)) < 20, "{learned:?}");
        assert!(learned.further_token.abs_diff(CpuCosts::relative(0.25)) < 15, "{learned:?}");

        (0..600).for_each(|_| split.observe_cpu(CpuWork { bytes: BYTES, experts: 2, slots: 2, seconds: 3e-3 }));
        assert!(split.cpu_costs(2).is_none());
        assert!((0..1000).any(|_| split.cpu_costs(2).is_some()));
    }
}
