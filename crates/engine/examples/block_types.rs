//! Times each block type's matrix kernels on seeded weights, and prints a table.
//!
//! `cargo run --release --example block_types -- gpu|cpu|THREADS [TYPE]...`

use std::error::Error;
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use outcore::{BlockType, Features, Isa, Tier};
use outcore_cpu::Cpu;
use outcore_ops::Random;
use outcore_ops::layout::{PAGE, STRIP, repack, strip_bytes};
use outcore_ops::{
    Backend, Embedding, ExpertTable, Graph, KvOffload, Limits, Matrix, Page, Path, Place, Placement, RowRun, Run,
    SlabOwner,
};
use outcore_vulkan::Gpu;

/// Matrices go from one width to the other and back, as in Llama-3.1-8B's feed-forward blocks.
const WIDTHS: [usize; 2] = [4096, 14336];
const MATRIX_WEIGHTS: usize = WIDTHS[0] * WIDTHS[1];
/// More than any cache holds. A chain of matrices that is longer goes round again.
const BYTES: usize = 512 << 20;
const PREFILL_TOKENS: usize = 512;
/// Each time is the best of as many steps as fit in this, and of at least three.
const SECONDS: f64 = 0.1;

/// The starts of the three slabs.
struct Slabs {
    weights: Place,
    scratch: Place,
    exchange: Place,
}

static SLABS: LazyLock<Slabs> = LazyLock::new(|| {
    let owner = SlabOwner::unique();
    let [weights, scratch, exchange] = [0, 1, 2].map(|index| Place { slab: owner.slab(index), offset: 0 });
    Slabs { weights, scratch, exchange }
});

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (device, names) = arguments.split_first().ok_or("give gpu, cpu or a number of threads, and then any types")?;
    let named = |name: &String| BlockType::ALL.into_iter().find(|kind| kind.to_string() == *name);
    let kinds: Option<Vec<_>> =
        if names.is_empty() { Some(BlockType::ALL.into()) } else { names.iter().map(named).collect() };
    let kinds = kinds.ok_or(format!("the types are {:?}", BlockType::ALL))?;
    let (backend, tier) = open(device)?;
    backend.allocate(SLABS.weights.slab, backend.memories().of(tier), BYTES)?;

    println!("| Type | Bits | Decode, 10^9 weights/s | Decode, GB/s | Prefill, 10^12 products/s |");
    println!("|---|---|---|---|---|");
    for kind in kinds {
        write_weights(&*backend, kind)?;
        // A GPU needs a long chain to hide the cost of a step, and a CPU would take long over one in prefill.
        let lengths = if tier == Tier::Vram { [96, 32] } else { [stored(kind), 2] };
        let decode = rate(&*backend, tier, kind, lengths[0], 1)? / 1e9;
        let prefill = rate(&*backend, tier, kind, lengths[1], PREFILL_TOKENS)? / 1e12;
        let bytes = matrix_bytes(kind) as f64 / MATRIX_WEIGHTS as f64;
        println!("| {kind} | {:.2} | {decode:.1} | {:.1} | {prefill:.3} |", 8.0 * bytes, decode * bytes);
    }
    Ok(())
}

fn open(device: &str) -> Result<(Box<dyn Backend>, Tier)> {
    let threads = match device {
        "gpu" => {
            let devices = outcore_vulkan::devices()?;
            let software = devices.iter().find(|device| device.unusable.is_none());
            let description = outcore_vulkan::choose(&devices).or(software).ok_or("there is no GPU")?;
            return Ok((Box::new(Gpu::open(description, Features::ALL)?), Tier::Vram));
        }
        "cpu" => std::thread::available_parallelism()?.get(),
        number => number.parse()?,
    };
    Ok((Box::new(Cpu::new(Isa::best(), threads)?), Tier::Ram))
}

fn matrix_bytes(kind: BlockType) -> usize {
    strip_bytes(kind, WIDTHS[0]) * WIDTHS[1] / STRIP
}

/// How many matrices fit, in whole pairs.
fn stored(kind: BlockType) -> usize {
    BYTES / (2 * matrix_bytes(kind)) * 2
}

/// The matrices of each width repeat the same rows.
fn write_weights(backend: &dyn Backend, kind: BlockType) -> Result<()> {
    let bytes = matrix_bytes(kind);
    let mut random = Random(1);
    let matrices = WIDTHS.map(|columns| {
        let mut rows = vec![0; 4 * strip_bytes(kind, columns)];
        repack(kind, columns, &random.weights(kind, columns, 4 * STRIP), &mut rows);
        rows.repeat(bytes / rows.len())
    });
    Ok((0..stored(kind))
        .try_for_each(|index| backend.write(SLABS.weights.after(index * bytes), &matrices[index % 2]))?)
}

/// Weights times tokens in a second, through a chain of `length` matrices.
fn rate(backend: &dyn Backend, tier: Tier, kind: BlockType, length: usize, tokens: usize) -> Result<f64> {
    let embedding =
        Embedding { name: String::new(), width: WIDTHS[0], vocabulary: WIDTHS[0], scale: 1.0, ngrams: None };
    let mut graph = Graph::new(embedding, None, tokens);
    let (mut value, mut runs) = (graph.select_rows(Graph::INPUT), Vec::new());
    for index in 0..length {
        let (columns, rows) = (WIDTHS[index % 2], WIDTHS[1 - index % 2]);
        let matrix = Matrix::unnamed(kind, columns, rows);
        let place = SLABS.weights.after(index % stored(kind) * matrix.bytes());
        runs.push(vec![RowRun { strips: 0..matrix.strips(), place, path: Path::Direct }]);
        let matrix = graph.matrix(matrix);
        value = graph.matmul(value, matrix, None);
    }

    let limits = Limits {
        tokens,
        outputs: tokens,
        drafts: 0,
        sequences: 1,
        context: tokens,
        cpu_tokens: 0,
        kv_offload: KvOffload::NONE,
    };
    let needs = backend.needs(&graph, limits);
    backend.allocate(SLABS.scratch.slab, backend.memories().of(tier), needs.scratch)?;
    backend.allocate(SLABS.exchange.slab, backend.memories().host, needs.exchange)?;
    let mut program =
        backend.compile(Arc::new(graph), limits, Placement::fixed(runs, Vec::new(), SLABS.scratch, SLABS.exchange))?;

    // The graph has no attention, so its pages are never read.
    let pages = vec![Page::Memory(SLABS.scratch); tokens.div_ceil(PAGE)];
    let batch = [Run {
        start: 0,
        tokens,
        outputs: tokens,
        tentative: 0,
        mask: Default::default(),
        capture: None,
        draws: &[],
        pages: &pages,
        state: &[],
    }];
    let (mut random, mut times) = (Random(2), Vec::new());
    let inputs: Vec<f32> = (0..tokens * WIDTHS[0]).map(|_| random.signed()).collect();
    while times.len() < 3 || times[1..].iter().sum::<f64>() < SECONDS {
        program.inputs(tokens).embeddings.copy_from_slice(&inputs);
        let started = Instant::now();
        program.run(&batch, &mut ExpertTable::default())?;
        times.push(started.elapsed().as_secs_f64());
    }
    backend.release(SLABS.scratch.slab);
    backend.release(SLABS.exchange.slab);
    Ok((length * MATRIX_WEIGHTS * tokens) as f64 / times.into_iter().fold(f64::INFINITY, f64::min))
}
