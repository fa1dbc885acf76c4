//! The bytes that a decode step reads, and the speed that follows from them.

use std::fmt;

use outcore_ops::layout::PAGE;
use outcore_ops::{Graph, Misses, Op, Path};

use crate::footprint::Footprint;
use crate::miss_split::chosen_experts;
use crate::rates::{Reads, seconds};
use crate::{Bytes, ExpertUses, Layout, MissSplit, Plan, Rates};

/// A cache that holds a share `s` of the experts misses about `1 - s` of their uses, to the power of this times the root
/// of the experts for each one used. An answer on a few topics gives 0.95, with 8 of 128 or of 256, and granite 1.15.
const MISS_POWER: f64 = 1.0;
/// The host's work between two steps: its passes over each logit, and over each expert that may move.
const LOGIT_SECONDS: f64 = 1e-9;
const EXPERT_SECONDS: f64 = 25e-9;

/// Bytes read for a token, by path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub vram: Bytes,
    /// From RAM, by the GPU.
    pub link: Bytes,
    /// From RAM, by the CPU.
    pub cpu: Bytes,
    /// Into RAM, from where they are read again.
    pub disk: Bytes,
}

/// What a decode step spends most of its time on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bottleneck {
    Vram,
    Link,
    Cpu,
    Disk,
    /// Starting kernels and waiting for them.
    Latency,
}

impl fmt::Display for Bottleneck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Vram => "vram",
            Self::Link => "link",
            Self::Cpu => "cpu",
            Self::Disk => "disk",
            Self::Latency => "latency",
        })
    }
}

/// What a placement and measured rates lead one to expect of decoding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub decode_tok_s: f64,
    /// The rate if only bytes took time.
    pub limit_tok_s: f64,
    pub bottleneck: Bottleneck,
    pub traffic: Traffic,
    /// The share of chosen experts' bytes that are found in the fastest tier, if the model has any.
    pub expert_hit_rate: Option<f64>,
    pub rates: Rates,
}

impl Estimate {
    /// The estimate for a step that has this part, and then one on another card. The rates and the hit rate stay this one's.
    #[doc(hidden)]
    pub fn followed_by(self, other: Self) -> Self {
        let in_series = |own: f64, other: f64| (own.recip() + other.recip()).recip();
        let Traffic { vram, link, cpu, disk } = other.traffic;
        let own = self.traffic;
        Self {
            decode_tok_s: in_series(self.decode_tok_s, other.decode_tok_s),
            limit_tok_s: in_series(self.limit_tok_s, other.limit_tok_s),
            bottleneck: if other.decode_tok_s < self.decode_tok_s { other.bottleneck } else { self.bottleneck },
            traffic: Traffic {
                vram: own.vram + vram,
                link: own.link + link,
                cpu: own.cpu + cpu,
                disk: own.disk + disk,
            },
            ..self
        }
    }
}

/// The decode step that an estimate is for.
#[derive(Clone, Copy)]
pub(crate) struct DecodeStep {
    pub tokens: usize,
    /// How many different positions of KV the step's sequences have.
    pub kv_positions: usize,
    /// The step's uses of experts, where they have been counted.
    pub expert_uses: Option<ExpertUses>,
}

impl Plan {
    /// Estimates steps of `tokens` tokens, whose sequences have `kv_positions` different positions. `expert_uses` is a
    /// step's uses of experts, where they have been counted.
    #[doc(hidden)]
    pub fn estimate(
        &self,
        graph: &Graph,
        rates: Rates,
        tokens: usize,
        kv_positions: usize,
        expert_uses: Option<ExpertUses>,
    ) -> Estimate {
        self.layout.estimate(graph, &Footprint::of(graph), rates, DecodeStep { tokens, kv_positions, expert_uses })
    }
}

impl Layout {
    pub(crate) fn estimate(&self, graph: &Graph, footprint: &Footprint, rates: Rates, step: DecodeStep) -> Estimate {
        let placement = &self.decode.placement;
        let tokens = step.tokens as f64;
        let rates = Rates { handover_seconds: if self.is_on_gpu() { rates.handover_seconds } else { 0.0 }, ..rates };

        // The parts of a step come one after another.
        let uses = step.expert_uses.unwrap_or_else(|| self.expected_uses(footprint, step.tokens));
        let expert_hits = Reads { vram: uses.vram, ..Reads::default() };
        let mut expert_misses = Reads { disk: uses.disk, ..Reads::default() };
        let layers = footprint.expert_layers.len();
        let missed = uses.ram + uses.disk;
        let pageable_share = self.pageable_expert_share();
        let split = footprint
            .expert_layers
            .first()
            .filter(|_| placement.misses == Misses::Split)
            .and_then(|layer| MissSplit::new(&rates, layer, pageable_share));
        let division = split.map(|split| split.divide(missed / layers as f64));
        let split_to_cpu = division.map_or(0.0, |division| missed * division.cpu_share);
        expert_misses.cpu = split_to_cpu;
        self.add_from_ram(&mut expert_misses, missed - split_to_cpu, placement.misses == Misses::Cpu, step);
        if split_to_cpu == 0.0 {
            expert_misses.staged = expert_misses.pcie * pageable_share;
        }
        let kv = self.kv_reads(graph, rates, step);
        let mut parts = self.dense_reads(graph, step);
        parts.extend([expert_hits, kv]);
        let miss_seconds =
            division.map_or(rates.product_seconds(expert_misses), |division| division.seconds * layers as f64);
        let memory_seconds =
            (parts.iter().map(|&reads| rates.product_seconds(reads)).sum::<f64>() + miss_seconds) / tokens;
        parts.push(expert_misses);

        let per_token = |path: fn(&Reads) -> f64| parts.iter().map(path).sum::<f64>() / tokens;
        let vram = per_token(|reads| reads.vram);
        let pcie = per_token(|reads| reads.pcie);
        let cpu = per_token(|reads| reads.cpu);
        let disk = per_token(|reads| reads.disk);

        let waits_for_host = placement.misses == Misses::Cpu || placement.routes_first(step.tokens);
        let crossings = graph.ops.iter().filter(|op| matches!(op, Op::Receive { .. })).count();
        let handovers = crossings + if waits_for_host { layers } else { 0 };
        let moving = if placement.misses == Misses::None { 0 } else { footprint.expert_counts().iter().sum() };
        let host_seconds = graph.shape(graph.logits()).width as f64 * LOGIT_SECONDS + moving as f64 * EXPERT_SECONDS;
        let latency =
            (graph.ops.len() as f64 * rates.op_seconds + handovers as f64 * rates.handover_seconds + host_seconds)
                / tokens;
        let vram_seconds = seconds(vram, rates.vram);
        let disk_seconds = seconds(disk, rates.disk);

        let best_ram_rate = match rates.concurrent_if_faster() {
            _ if cpu == 0.0 => rates.link,
            Some(both) => Some(both.pcie + both.cpu),
            None => rates.cpu,
        };
        // KV that the CPU may not take has only PCIe.
        let pcie_only = if kv.cpu == 0.0 { kv.pcie / tokens } else { 0.0 };
        let least_ram_seconds = seconds(pcie + cpu - pcie_only, best_ram_rate) + seconds(pcie_only, rates.link);

        let mut bottleneck = Bottleneck::Latency;
        let mut longest = latency;
        for (path, time) in [
            (Bottleneck::Vram, vram_seconds),
            (Bottleneck::Link, seconds(pcie, rates.link)),
            (Bottleneck::Cpu, seconds(cpu, rates.cpu)),
            (Bottleneck::Disk, disk_seconds),
        ] {
            if time > longest {
                bottleneck = path;
                longest = time;
            }
        }

        let all_uses = uses.vram + uses.ram + uses.disk;
        let hits = if self.uses_vram() { uses.vram } else { uses.ram };
        let bytes = |count: f64| Bytes(count.round() as u64);
        Estimate {
            decode_tok_s: (memory_seconds + disk_seconds + latency).recip(),
            limit_tok_s: (vram_seconds + least_ram_seconds).max(disk_seconds).recip(),
            bottleneck,
            traffic: Traffic { vram: bytes(vram), link: bytes(pcie), cpu: bytes(cpu), disk: bytes(disk) },
            expert_hit_rate: (all_uses > 0.0).then(|| hits / all_uses),
            rates,
        }
    }

    fn is_on_gpu(&self) -> bool {
        self.arena.budgets.memories.device.is_some()
    }

    /// Counts bytes in RAM for whoever reads them. Beside a GPU, the CPU reads its share only in small enough steps.
    fn add_from_ram(&self, reads: &mut Reads, bytes: f64, is_cpu_share: bool, step: DecodeStep) {
        if !self.is_on_gpu() || is_cpu_share && step.tokens <= self.decode.limits.cpu_tokens {
            reads.cpu += bytes;
        } else {
            reads.pcie += bytes;
        }
    }

    /// The reads of each product of dense matrices.
    fn dense_reads(&self, graph: &Graph, step: DecodeStep) -> Vec<Reads> {
        let placement = self.decode.placement.for_step(graph, self.decode.limits, step.tokens);
        let mut all = Vec::new();
        for product in graph.matmul_groups() {
            let mut reads = Reads::default();
            for id in &product.matrices {
                for run in &placement.matrices[id.0] {
                    let bytes = (run.strips.len() * graph.matrices[id.0].strip_bytes()) as f64;
                    if self.is_in_ram(run.place) {
                        self.add_from_ram(&mut reads, bytes, run.path == Path::Cpu, step);
                    } else {
                        reads.vram += bytes;
                    }
                    match run.path {
                        Path::Disk => reads.disk += bytes,
                        Path::Staged(_) => reads.staged += bytes,
                        Path::Direct | Path::Cpu => {}
                    }
                }
            }
            all.push(reads);
        }
        all
    }

    /// The reads of attention. KV is taken to fill VRAM first, then RAM, and then the spill file.
    fn kv_reads(&self, graph: &Graph, rates: Rates, step: DecodeStep) -> Reads {
        let limits = self.decode.limits;
        // A sequence's state counts as so much more KV.
        let states = step.tokens.min(limits.sequences);
        let positions = step.kv_positions + states * graph.state.pages(step.kv_positions) * PAGE;
        let bytes = |positions: usize| (positions * self.page_bytes / PAGE) as f64;
        let share_read = graph.share_of_kv_read(step.kv_positions / states.max(1));
        let bytes_beyond = |pages: usize| share_read * bytes(positions.saturating_sub(pages * PAGE));
        let outside_vram = bytes_beyond(self.room.vram);
        let state_bytes = bytes(positions - step.kv_positions);
        let vram = bytes_beyond(0) - outside_vram + (1.0 - share_read) * state_bytes;
        let disk = bytes_beyond(self.room.vram + self.room.ram + self.room.pageable);
        let pageable = bytes_beyond(self.room.vram + self.room.ram) - disk;
        let layers = graph.full_attentions().count().max(1) as f64;
        let cpu = if !self.is_on_gpu() {
            outside_vram
        } else if step.tokens <= limits.kv_offload.cpu_tokens {
            rates.cpu_kv_bytes((outside_vram - disk) / layers, None) * layers
        } else {
            0.0
        };
        let staged = pageable * (1.0 - cpu / (outside_vram - disk).max(1.0));
        Reads { vram, pcie: outside_vram - cpu, cpu, disk, staged }
    }

    /// A step's uses of experts, if its tokens choose independently of each other.
    fn expected_uses(&self, footprint: &Footprint, tokens: usize) -> ExpertUses {
        let layers = &footprint.expert_layers;
        let chosen: f64 = layers.iter().map(|layer| chosen_experts(layer, tokens) * layer.bytes as f64).sum();
        let sparsity = layers.first().map_or(1.0, |layer| layer.experts.len() as f64 / layer.used as f64);
        let absent = |held: usize| 1.0 - held as f64 / footprint.expert_bytes.max(1) as f64;
        let missed = |held: usize| chosen * absent(held).powf(MISS_POWER * sparsity.sqrt());
        let outside_vram = missed(self.expert_capacity.vram);
        let disk = missed(self.expert_capacity.vram_and_ram);
        ExpertUses { vram: chosen - outside_vram, ram: outside_vram - disk, disk, read_ahead: 0.0 }
    }
}
