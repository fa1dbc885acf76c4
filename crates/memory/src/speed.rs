//! The bytes that a decode step reads, and the speed that follows from them.

use std::fmt;

use outcore_ops::layout::PAGE;
use outcore_ops::{Graph, MatrixPlace, Place, Tier};

use crate::layout::{experts_used, page_bytes};
use crate::{Bytes, Plan};

/// Bytes read for a token, by path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub vram: Bytes,
    /// From RAM, by the GPU.
    pub link: Bytes,
    /// From RAM, by the CPU.
    pub cpu: Bytes,
    pub disk: Bytes,
}

/// How fast matrix kernels read their weights over each path, in bytes a second. A path that is not in use has none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rates {
    pub vram: Option<f64>,
    pub link: Option<f64>,
    pub cpu: Option<f64>,
    /// What a matrix costs however small it is.
    pub matrix_seconds: f64,
}

/// What a decode step spends most of its time on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bottleneck {
    Vram,
    Link,
    Cpu,
    /// Starting kernels and waiting for them.
    Latency,
}

impl fmt::Display for Bottleneck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Vram => "vram",
            Self::Link => "link",
            Self::Cpu => "cpu",
            Self::Latency => "latency",
        })
    }
}

/// What a placement and measured rates lead one to expect of decoding. Routing is taken to be uniform.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub decode_tok_s: f64,
    /// The rate if only bytes took time.
    pub limit_tok_s: f64,
    pub bottleneck: Bottleneck,
    pub traffic: Traffic,
    /// The share of experts that are in the fastest tier, if the model has any.
    pub expert_hit_rate: Option<f64>,
    pub rates: Rates,
}

impl Plan {
    /// For steps of `tokens` tokens, whose sequences have `history` positions in all.
    pub fn estimate(&self, graph: &Graph, rates: Rates, tokens: usize, history: usize) -> Estimate {
        let tier = |place: Place| self.layout.full.tier(place);
        let (mut read, mut experts) = ([0.0; 2], [0.0; 2]); // bytes a step, by tier
        for ((matrix, place), used) in
            graph.matrices.iter().zip(&self.layout.placement.matrices).zip(experts_used(graph))
        {
            let bytes = |strips: usize| (strips * matrix.strip_bytes()) as f64;
            match place {
                MatrixPlace::Rows(runs) => {
                    runs.iter().for_each(|run| read[tier(run.place) as usize] += bytes(run.strips.len()));
                }
                MatrixPlace::Experts(places) => {
                    let unused = (1.0 - used.unwrap_or(0) as f64 / matrix.stack as f64).powf(tokens as f64);
                    let expected = bytes(matrix.strips()) * (1.0 - unused);
                    places.iter().for_each(|&place| experts[tier(place) as usize] += expected);
                }
            }
        }
        let in_vram = history.min(self.layout.vram_pages * PAGE);
        let context = [in_vram, history - in_vram].map(|positions| (positions * page_bytes(graph) / PAGE) as f64);
        let [vram, ram] = [Tier::Vram, Tier::Ram]
            .map(|tier| (read[tier as usize] + experts[tier as usize] + context[tier as usize]) / tokens as f64);
        let (link, cpu) = if self.on_gpu { (ram, 0.0) } else { (0.0, ram) };

        let seconds = |bytes: f64, rate: Option<f64>| rate.map_or(0.0, |rate| bytes / rate);
        let paths = [
            (Bottleneck::Vram, seconds(vram, rates.vram)),
            (Bottleneck::Link, seconds(link, rates.link)),
            (Bottleneck::Cpu, seconds(cpu, rates.cpu)),
        ];
        let latency = (Bottleneck::Latency, graph.matrices.len() as f64 * rates.matrix_seconds / tokens as f64);
        let reading: f64 = paths.iter().map(|(_, seconds)| seconds).sum();
        let [vram, link, cpu] = [vram, link, cpu].map(|bytes| Bytes(bytes.round() as u64));
        let all_experts: f64 = experts.iter().sum();
        Estimate {
            decode_tok_s: (reading + latency.1).recip(),
            limit_tok_s: reading.recip(),
            bottleneck: paths.into_iter().fold(latency, |worst, path| if path.1 > worst.1 { path } else { worst }).0,
            traffic: Traffic { vram, link, cpu, disk: Bytes::ZERO },
            expert_hit_rate: (all_experts > 0.0)
                .then(|| experts[tier(self.layout.placement.scratch) as usize] / all_experts),
            rates,
        }
    }
}
