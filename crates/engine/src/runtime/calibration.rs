//! Measures a machine by timing its own matrix kernels, for one token.

use std::sync::Arc;
use std::time::{Duration, Instant};

use outcore_cpu::{Cpu, CpuShare, Isa};
use outcore_formats::BlockType;
use outcore_memory::Rates;
use outcore_ops::layout::{GROUP, STRIP};
use outcore_ops::{
    Backend, Embedding, Error, ExpertTable, Graph, Host, KvOffload, Limits, Matrix, Page, Path, Place, Placement,
    Random, RowRun, RowTask, Run, SlabId, SlabOwner, Tier,
};

use super::machine_profile::Profile;
use crate::model::{Model, arrange};

/// The bytes of weights to time in each memory.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    pub vram: usize,
    pub ram: usize,
}

impl Room {
    /// More than any cache holds.
    pub const FULL: Self = Self { vram: 512 << 20, ram: 1 << 30 };
}

/// The part that is timed grows from this size to the whole, unless a step takes long enough before.
const FIRST_BYTES: usize = 16 << 20;
const LONG_ENOUGH_SECONDS: f64 = 0.03;
/// Small matrices in a row, whose time is all latency.
const CHAIN: usize = 32;
/// Each time is the best of this many steps, so that other programs matter less.
const TRIES: usize = 5;
/// A card that has been idle takes about this long to raise its clocks.
const WARMING: Duration = Duration::from_millis(300);
/// Fewer threads are chosen only if they are faster by this much, since prefill can use them all.
const FEWER_THREADS_GAIN: f64 = 1.05;

/// The counts of threads worth measuring, from `all` down. Half is one for each core, where cores run two threads. The
/// system gives threads its fast cores first, so as many as those leave the slow ones out.
pub(crate) fn thread_counts(all: usize, fast_cores: Option<usize>) -> Vec<usize> {
    let mut counts = vec![all, all - all / 4, all / 2];
    counts.extend(fast_cores.filter(|&cores| cores < all));
    counts.sort_by(|a, b| b.cmp(a));
    counts.dedup();
    counts
}

/// One strip of weights, which is repeated to make a matrix to measure with.
pub(crate) struct SampleMatrix {
    pub matrix: Matrix,
    strip: Vec<u8>,
}

impl SampleMatrix {
    pub fn seeded(kind: BlockType, columns: usize) -> Result<Self, Error> {
        let matrix = Matrix::unnamed(kind, columns, STRIP);
        Self::of(matrix, &Random(1).weights(kind, columns, STRIP))
    }

    /// A strip with the type and row length that hold most of a model's bytes. It is the one that packing samples.
    pub fn like(model: &Model) -> Result<Self, Error> {
        let matrices = &model.graph.matrices;
        let bytes_like = |one: &&Matrix| -> usize {
            let alike = matrices.iter().filter(|other| (other.kind, other.columns) == (one.kind, one.columns));
            alike.map(|matrix| matrix.stack_bytes()).sum()
        };
        let matrix = matrices.iter().rev().max_by_key(bytes_like).expect("a model has matrices");
        let (tensor, first) = (&model.rows_of(matrix), matrix.strips() / 2 * STRIP);
        let rows = first..matrix.rows.min(first + STRIP);
        let mut stored = vec![0; rows.len() * tensor.row_bytes()];
        model.file.read_rows(tensor, rows, &mut stored)?;
        Self::of(Matrix { stack: 1, groups: 1, ..matrix.clone() }, &stored)
    }

    fn of(matrix: Matrix, stored: &[u8]) -> Result<Self, Error> {
        let mut strip = vec![0; matrix.strip_bytes()];
        arrange(&matrix, stored, &mut strip)?;
        Ok(Self { matrix, strip })
    }

    /// `room` is the most bytes of weights to make. `threads` are the counts to try, from the most down.
    pub fn cpu(&self, isa: Isa, threads: &[usize], room: usize) -> Result<Profile, Error> {
        let measure = |threads| {
            let cpu = &Cpu::new(isa, threads)?;
            let op_seconds = Self::latency(cpu, Tiers::all(Tier::Ram), Path::Direct, None)?;
            let rate = Testbed::new(cpu, self, Tiers::all(Tier::Ram), room)?.rate(Path::Direct, None)?;
            Ok(Rates { cpu: Some(rate), op_seconds, ..Rates::default() })
        };
        fastest(threads, measure)
    }

    pub fn gpu(&self, gpu: &dyn Backend, isa: Isa, threads: &[usize], room: Room) -> Result<Profile, Error> {
        let near = if room.vram > 0 { Tier::Vram } else { Tier::Ram };
        let far = Tiers { weights: Tier::Ram, scratch: near };
        let cpu_share = |threads| Cpu::new(isa, threads).map(CpuShare::new);
        let vram =
            (room.vram > 0).then(|| Testbed::new(gpu, self, Tiers::all(near), room.vram)?.warmed_rate()).transpose()?;
        let op_seconds = Self::latency(gpu, Tiers::all(near), Path::Direct, None)?;
        let shared_seconds = Self::latency(gpu, far, Path::Cpu, Some(&mut cpu_share(threads[0])?))?;
        let base =
            Rates { vram, op_seconds, handover_seconds: (shared_seconds - op_seconds).max(0.0), ..Rates::default() };
        let testbed = Testbed::new(gpu, self, far, room.ram)?;
        let link = testbed.rate(Path::Direct, None)?;
        fastest(threads, |threads| {
            let share = &mut cpu_share(threads)?;
            let cpu = testbed.rate(Path::Cpu, Some(share))?;
            Ok(Rates { link: Some(link), cpu: Some(cpu), together: Some(testbed.together(link, cpu, share)?), ..base })
        })
    }

    /// The seconds that a small matrix takes on a path.
    fn latency(
        backend: &dyn Backend,
        tiers: Tiers,
        path: Path,
        mut share: Option<&mut CpuShare>,
    ) -> Result<f64, Error> {
        let small = Self::seeded(BlockType::Q4_0, GROUP)?;
        let strips = GROUP / STRIP;
        let testbed = Testbed::new(backend, &small, tiers, strips * small.strip.len())?;
        let one = testbed.time(&[(strips, path)], 1, share.as_deref_mut())?.step;
        let many = testbed.time(&[(strips, path)], 1 + CHAIN, share)?.step;
        Ok((many - one).max(0.0) / CHAIN as f64)
    }
}

fn fastest(threads: &[usize], mut measure: impl FnMut(usize) -> Result<Rates, Error>) -> Result<Profile, Error> {
    let speed = |rates: &Rates| rates.cpu.unwrap_or(0.0).max(rates.together.map_or(0.0, |[link, cpu]| link + cpu));
    let mut best = Profile { rates: measure(threads[0])?, threads: threads[0] };
    for &threads in &threads[1..] {
        let rates = measure(threads)?;
        if speed(&rates) > FEWER_THREADS_GAIN * speed(&best.rates) {
            best = Profile { rates, threads };
        }
    }
    Ok(best)
}

/// Where a testbed has its weights and its scratch memory.
#[derive(Clone, Copy)]
struct Tiers {
    weights: Tier,
    scratch: Tier,
}

impl Tiers {
    fn all(tier: Tier) -> Self {
        Self { weights: tier, scratch: tier }
    }
}

/// Slabs that hold a sample's strip many times over.
struct Testbed<'a> {
    backend: &'a dyn Backend,
    sample: &'a SampleMatrix,
    strips: usize,
    /// Of the weights, the scratch memory and the exchange.
    slabs: [SlabId; 3],
}

/// The seconds of a step, and of the CPU's share in it.
struct Seconds {
    step: f64,
    cpu: f64,
}

/// Times the CPU's share.
struct Timer<'a> {
    share: Option<&'a mut CpuShare>,
    experts: ExpertTable,
    seconds: f64,
}

impl Host for Timer<'_> {
    fn expert_table(&self) -> &ExpertTable {
        &self.experts
    }

    fn compute_rows(&mut self, graph: &Graph, task: RowTask) -> &[f32] {
        let started = Instant::now();
        let results = self.share.as_mut().expect("the CPU's runs have threads").compute_rows(graph, task);
        self.seconds = started.elapsed().as_secs_f64();
        results
    }
}

const LIMITS: Limits =
    Limits { tokens: 1, outputs: 1, drafts: 0, sequences: 1, context: 1, cpu_tokens: 1, kv_offload: KvOffload::NONE };

impl Drop for Testbed<'_> {
    fn drop(&mut self) {
        self.slabs.iter().for_each(|&slab| self.backend.release(slab));
    }
}

impl<'a> Testbed<'a> {
    /// Makes up to `room` bytes of weights.
    fn new(backend: &'a dyn Backend, sample: &'a SampleMatrix, tiers: Tiers, room: usize) -> Result<Self, Error> {
        let owner = SlabOwner::unique();
        let strips = (room / sample.strip.len()).max(2);
        let testbed = Self { backend, sample, strips, slabs: [0, 1, 2].map(|index| owner.slab(index)) };
        let bytes = strips * sample.strip.len();
        let needs = backend.needs(&testbed.graph(strips, 1), LIMITS);
        // A chain of small matrices has a few more buffers than one has.
        let sizes = [(tiers.weights, bytes), (tiers.scratch, needs.scratch + (16 << 10)), (Tier::Ram, needs.exchange)];
        for (slab, (tier, bytes)) in testbed.slabs.into_iter().zip(sizes) {
            backend.allocate(slab, backend.memories().of(tier), bytes)?;
        }
        let piece = sample.strip.repeat((2_usize << 20).div_ceil(sample.strip.len()));
        for offset in (0..bytes).step_by(piece.len()) {
            backend.write(Place { slab: testbed.slabs[0], offset }, &piece[..piece.len().min(bytes - offset)])?;
        }
        Ok(testbed)
    }

    fn graph(&self, strips: usize, times: usize) -> Graph {
        let matrix = Matrix { rows: strips * STRIP, ..self.sample.matrix.clone() };
        let embedding = Embedding::new(String::new(), matrix.columns, matrix.rows);
        let mut graph = Graph::new(embedding, None, 1);
        let (input, id) = (graph.select_rows(Graph::INPUT), graph.matrix(matrix));
        (0..times).fold(input, |value, _| graph.matmul(value, id, None));
        graph
    }

    /// Times a step that applies a matrix of these runs `times` over.
    fn time(&self, runs: &[(usize, Path)], times: usize, share: Option<&mut CpuShare>) -> Result<Seconds, Error> {
        let [weights, scratch, exchange] = self.slabs.map(|slab| Place { slab, offset: 0 });
        let mut end = 0;
        let run = |&(strips, path): &(usize, Path)| {
            end += strips;
            RowRun { strips: end - strips..end, place: weights.after((end - strips) * self.sample.strip.len()), path }
        };
        let placement = Placement::fixed(vec![runs.iter().map(run).collect()], Vec::new(), scratch, exchange);
        let mut program = self.backend.compile(Arc::new(self.graph(end, times)), LIMITS, placement)?;

        // The graph has no attention, so its page is never read.
        let runs = [Run {
            start: 0,
            tokens: 1,
            outputs: 1,
            tentative: 0,
            mask: Default::default(),
            capture: None,
            draws: &[],
            pages: &[Page::Memory(scratch)],
            state: &[],
        }];
        let (mut timer, mut random) = (Timer { share, experts: ExpertTable::default(), seconds: 0.0 }, Random(1));
        let step = |_| {
            program.inputs(1).embeddings.fill_with(|| random.signed());
            let started = Instant::now();
            program.run(&runs, &mut timer)?;
            Ok(Seconds { step: started.elapsed().as_secs_f64(), cpu: timer.seconds })
        };
        let times = (0..TRIES).map(step).collect::<Result<Vec<_>, Error>>()?;
        Ok(times.into_iter().min_by(|a, b| a.step.total_cmp(&b.step)).expect("there are tries"))
    }

    /// The best rate of the kernels while the card raises its clocks.
    fn warmed_rate(&self) -> Result<f64, Error> {
        let started = Instant::now();
        let mut best = self.rate(Path::Direct, None)?;
        while started.elapsed() < WARMING {
            best = best.max(self.rate(Path::Direct, None)?);
        }
        Ok(best)
    }

    /// Bytes a second over one path.
    fn rate(&self, path: Path, mut share: Option<&mut CpuShare>) -> Result<f64, Error> {
        let idle = self.time(&[(1, path)], 1, share.as_deref_mut())?.step;
        let mut strips = FIRST_BYTES / self.sample.strip.len();
        loop {
            strips = strips.min(self.strips);
            let seconds = self.time(&[(strips, path)], 1, share.as_deref_mut())?.step;
            if strips == self.strips || seconds > LONG_ENOUGH_SECONDS {
                return Ok((strips * self.sample.strip.len()) as f64 / (seconds - idle).max(seconds / 2.0));
            }
            strips *= 8;
        }
    }

    /// PCIe's and the CPU's rates side by side, given each alone.
    fn together(&self, link: f64, cpu: f64, share: &mut CpuShare) -> Result<[f64; 2], Error> {
        let strips = self.strips.min(((link + cpu) * LONG_ENOUGH_SECONDS) as usize / self.sample.strip.len()).max(2);
        // PCIe gets more than its share, so that the CPU has company throughout.
        let by_cpu = ((strips as f64 * cpu / (1.5 * link + cpu)) as usize).clamp(1, strips - 1);
        let Seconds { step: all, cpu: beside } =
            self.time(&[(strips - by_cpu, Path::Direct), (by_cpu, Path::Cpu)], 1, Some(share))?;
        let [link_bytes, cpu_bytes] = [strips - by_cpu, by_cpu].map(|strips| (strips * self.sample.strip.len()) as f64);
        Ok([((link_bytes - link * (all - beside)) / beside).clamp(link / 100.0, link), (cpu_bytes / beside).min(cpu)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_tries_the_fast_cores_alone() {
        assert_eq!(thread_counts(32, None), [32, 24, 16]);
        assert_eq!(thread_counts(32, Some(8)), [32, 24, 16, 8]);
        assert_eq!(thread_counts(8, Some(4)), [8, 6, 4]);
        assert_eq!(thread_counts(4, Some(8)), [4, 3, 2], "a quota allows fewer threads than there are fast cores");
    }
}
