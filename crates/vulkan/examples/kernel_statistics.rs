//! Compiles every kernel that some models can need on the first Vulkan device, and prints a line of JSON for each, with
//! its driver's counts of registers and spills. `tools/test-mesa` reads these.
//!
//! Each argument is a model's file, of which only the header is read; or `types` or `heads`, which stand for made-up
//! models with every type of block, and with every common size of head and type of KV.

use std::error::Error;
use std::ops::ControlFlow::Continue;

use outcore_formats::{BlockType, ModelFile};
use outcore_ops::probe::Probe;
use outcore_ops::{Graph, KvOffload, KvType, Limits, Misses, Path, Place, Placement, RowRun, SlabOwner};
use outcore_vulkan::{Features, Gpu, KernelStatistics, devices};
use serde_json::json;

const LIMITS: Limits = Limits {
    tokens: 2048,
    outputs: 64,
    drafts: 15,
    sequences: 16,
    context: 32768,
    cpu_tokens: 8,
    kv_offload: KvOffload { staging_pages: 256, spills: true, cpu_tokens: 8 },
};

fn graphs(argument: &str) -> Result<Vec<Graph>, Box<dyn Error>> {
    use KvType::{F16, Q4_0, Q8_0};
    let wide = Probe { width: 4096, query_heads: 32, kv_heads: 8, head_size: 128, ..Probe::default() };
    let probes: Vec<Probe> = match argument {
        "types" => vec![
            Probe { kinds: BlockType::ALL.to_vec(), experts: Some((32, 4)), ..wide.clone() },
            Probe { kinds: vec![BlockType::F16, BlockType::BF16], packed: true, experts: Some((32, 4)), ..wide },
        ],
        "heads" => {
            let with = |head_size, kv_type| Probe {
                kinds: vec![BlockType::Q4_0],
                query_heads: 4096 / head_size,
                kv_heads: 512 / head_size,
                head_size,
                kv_types: [kv_type; 2],
                window: (kv_type == F16).then_some((1024, head_size)),
                extras: true,
                ..wide.clone()
            };
            let latent = |kv_type| Probe {
                head_size: 576,
                latent: Some(512),
                window: None,
                grouped: vec![(BlockType::Q8_0, 192), (BlockType::BF16, 128)],
                ..with(128, kv_type)
            };
            let plain = [64, 128, 256, 512].into_iter().flat_map(|size| [F16, Q8_0, Q4_0].map(|kv| with(size, kv)));
            plain.chain([F16, Q8_0, Q4_0].map(latent)).collect()
        }
        path => return Ok(vec![outcore_models::build(&ModelFile::open(path.as_ref())?)?]),
    };
    Ok(probes.iter().map(Probe::graph).collect())
}

/// Placements that between them use every way to reach weights. Nothing runs, so one place serves for all.
fn placements(graph: &Graph) -> Vec<Placement> {
    let place = Place { slab: SlabOwner::unique().slab(0), offset: 0 };
    let placement = |misses, path| {
        let runs = graph.matrices.iter().map(|matrix| {
            Vec::from_iter((matrix.stack == 1).then(|| RowRun { strips: 0..matrix.strips(), place, path }))
        });
        Placement { misses, ..Placement::fixed(runs.collect(), vec![place; graph.vectors.len()], place, place) }
    };
    vec![
        placement(Misses::None, Path::Direct),
        placement(Misses::Split, Path::Direct),
        placement(Misses::Cpu, Path::Cpu),
        Placement { experts_on_disk: true, ..placement(Misses::InPlace, Path::Direct) },
    ]
}

fn main() -> Result<(), Box<dyn Error>> {
    let gpu = Gpu::open(&devices()?.remove(0).with_statistics(), Features::ALL)?;
    for argument in std::env::args().skip(1) {
        for graph in graphs(&argument)? {
            for placement in placements(&graph) {
                gpu.compile_ahead(&graph, LIMITS, &placement, &mut || Continue(()))?;
            }
        }
    }
    for KernelStatistics { shader, settings, counts } in gpu.kernel_statistics()? {
        println!("{}", json!({"shader": shader, "settings": settings, "counts": counts}));
    }
    Ok(())
}
