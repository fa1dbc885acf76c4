//! The bytes that a decode step reads, and the speed that follows from them.

use std::fmt;

use outcore_ops::layout::PAGE;
use outcore_ops::{Graph, Misses, Path, Tier};

use crate::division::Contents;
use crate::rates::seconds;
use crate::{Bytes, Layout, Plan, Rates, Uses};

/// A cache that holds a share `s` of the experts misses about `1 - s` of their uses, to the power of this times the root
/// of the experts for each one used. It fits granite (8 of 32) and the benchmark's routing (8 of 128).
const MISS_POWER: f64 = 1.2;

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

/// Bytes that are read at the same time: from VRAM, over the link, by the CPU, and from disk.
type Reads = [f64; 4];

impl Plan {
    /// For steps of `tokens` tokens, whose sequences have `history` different positions. `counted` is a step's uses of
    /// experts, where they are known.
    #[doc(hidden)]
    pub fn estimate(
        &self,
        graph: &Graph,
        rates: Rates,
        tokens: usize,
        history: usize,
        counted: Option<Uses>,
    ) -> Estimate {
        self.layout.estimate(graph, self.on_gpu, rates, [tokens, history], counted)
    }
}

impl Layout {
    pub(crate) fn estimate(
        &self,
        graph: &Graph,
        on_gpu: bool,
        rates: Rates,
        [tokens, history]: [usize; 2],
        counted: Option<Uses>,
    ) -> Estimate {
        let (contents, phase) = (Contents::of(graph), &self.decode);
        let helped = tokens <= phase.limits.cpu_tokens;
        let from_ram = |by_cpu: bool| if by_cpu && helped || !on_gpu { 2 } else { 1 };
        let (mut parts, placement) = (Vec::<Reads>::new(), phase.placement.for_tokens(graph, tokens));
        for product in graph.matmul_groups() {
            let mut reads = [0.0; 4];
            for (id, run) in
                product.matrices.iter().flat_map(|id| placement.matrices[id.0].iter().map(move |run| (id, run)))
            {
                let bytes = (run.strips.len() * graph.matrices[id.0].strip_bytes()) as f64;
                let in_vram = self.arena.tier(run.place) == Tier::Vram;
                reads[if in_vram { 0 } else { from_ram(run.path == Path::Cpu) }] += bytes;
                reads[3] += if run.path == Path::Supplied { bytes } else { 0.0 };
            }
            parts.push(reads);
        }

        let uses = counted.unwrap_or_else(|| self.expected_uses(&contents, tokens));
        let mut missed = [0.0, 0.0, 0.0, uses.disk];
        missed[from_ram(phase.placement.misses == Misses::Cpu)] = uses.ram + uses.disk;
        // A state counts as so much more history.
        let states = tokens.min(phase.limits.sequences);
        let history = history + states * graph.state.pages(history) * PAGE;
        let beyond = |pages: usize| (history.saturating_sub(pages * PAGE) * contents.page_bytes / PAGE) as f64;
        let [all, far, spilled] = [0, self.room.vram, self.room.vram + self.room.ram].map(beyond);
        let layers = graph.full_attentions().count().max(1) as f64;
        let by_cpu = rates.history_share((far - spilled) / layers, None) * layers;
        let mut context =
            [all - far, 0.0, if tokens <= phase.limits.kv_offload.cpu_tokens { by_cpu } else { 0.0 }, spilled];
        context[from_ram(false)] = far - context[2];
        parts.extend([[uses.vram, 0.0, 0.0, 0.0], missed, context]);

        let [vram, link, cpu, disk]: Reads =
            std::array::from_fn(|path| parts.iter().map(|reads| reads[path]).sum::<f64>() / tokens as f64);
        let rates = Rates { handover_seconds: if on_gpu { rates.handover_seconds } else { 0.0 }, ..rates };
        let pauses = if phase.placement.misses == Misses::Cpu || phase.placement.experts_supplied {
            contents.layers.len()
        } else {
            0
        };
        let latency =
            (graph.ops.len() as f64 * rates.op_seconds + pauses as f64 * rates.handover_seconds) / tokens as f64;
        let reading: f64 = parts.iter().map(|&[vram, link, cpu, _]| rates.product_seconds(vram, link, cpu)).sum();
        let paths = [
            (Bottleneck::Vram, seconds(vram, rates.vram)),
            (Bottleneck::Link, seconds(link, rates.link)),
            (Bottleneck::Cpu, seconds(cpu, rates.cpu)),
            (Bottleneck::Disk, seconds(disk, rates.disk)),
        ];
        let best_from_ram = match rates.both() {
            _ if cpu == 0.0 => rates.link,
            Some([link, cpu]) => Some(link + cpu),
            None => rates.cpu,
        };
        // History that the CPU may not take has only the link.
        let alone = if context[2] == 0.0 { context[1] / tokens as f64 } else { 0.0 };
        let from_ram = seconds(link + cpu - alone, best_from_ram) + seconds(alone, rates.link);
        let (worst, all_uses) = ((Bottleneck::Latency, latency), uses.vram + uses.ram + uses.disk);
        let bytes = |count: f64| Bytes(count.round() as u64);
        Estimate {
            decode_tok_s: (reading / tokens as f64 + paths[3].1 + latency).recip(),
            limit_tok_s: (paths[0].1 + from_ram).max(paths[3].1).recip(),
            bottleneck: paths.into_iter().fold(worst, |worst, path| if path.1 > worst.1 { path } else { worst }).0,
            traffic: Traffic { vram: bytes(vram), link: bytes(link), cpu: bytes(cpu), disk: bytes(disk) },
            expert_hit_rate: (all_uses > 0.0)
                .then(|| if self.arena.usage().vram > Bytes::ZERO { uses.vram } else { uses.ram } / all_uses),
            rates,
        }
    }

    /// The tokens of a step are taken to choose apart from each other.
    fn expected_uses(&self, contents: &Contents, tokens: usize) -> Uses {
        let chosen = contents.layers.iter().map(|layer| {
            let unused = (1.0 - layer.used as f64 / layer.experts.len() as f64).powf(tokens as f64);
            (layer.experts.len() * layer.bytes) as f64 * (1.0 - unused)
        });
        let chosen: f64 = chosen.sum();
        let sparsity = contents.layers.first().map_or(1.0, |layer| layer.experts.len() as f64 / layer.used as f64);
        let absent = |held: usize| 1.0 - held as f64 / contents.expert_bytes.max(1) as f64;
        let missed = |held: usize| absent(held).powf(MISS_POWER * sparsity.sqrt());
        let [outside, disk] = self.experts_held.map(|held| chosen * missed(held));
        Uses { vram: chosen - outside, ram: outside - disk, disk }
    }
}
