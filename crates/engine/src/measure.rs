//! Measures a machine by timing its own matrix kernels, for one token.

use std::ops::ControlFlow::Continue;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outcore_cpu::{Cpu, Helper};
use outcore_ops::Random;
use outcore_ops::layout::{GROUP, STRIP};
use outcore_ops::{
    Backend, Directory, Embedding, Error, Far, Graph, Host, Limits, Matrix, MatrixId, Page, Path, Place, Placement,
    RowRun, Run, SlabId, Task,
};

use crate::loader::{Extent, Reader, arrange};
use crate::profile::Profile;
use crate::{BlockType, Isa, Model, Rates, Tier};

/// The most weights to time in VRAM and in RAM: more than any cache holds.
pub(crate) const FULL_ROOM: [usize; 2] = [512 << 20, 1 << 30];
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
const DISK_SAMPLE_BYTES: usize = 128 << 20;
const SLABS: [SlabId; 3] = [SlabId(0), SlabId(1), SlabId(2)];

/// One strip of weights, which is repeated to make a matrix to measure with.
pub(crate) struct Gauge {
    pub matrix: Matrix,
    strip: Vec<u8>,
}

impl Gauge {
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
        Self::of(Matrix { stack: 1, ..matrix.clone() }, &stored)
    }

    fn of(matrix: Matrix, stored: &[u8]) -> Result<Self, Error> {
        let mut strip = vec![0; matrix.strip_bytes()];
        arrange(&matrix, stored, &mut strip)?;
        Ok(Self { matrix, strip })
    }

    /// `room` is the most bytes of weights to make. `threads` are the counts to try, from the most down.
    pub fn cpu(&self, isa: Isa, threads: &[usize], room: usize) -> Result<Profile, Error> {
        let measure = |threads| {
            let cpu = &mut Cpu::new(isa, threads)?;
            let [op_seconds, _] = Self::latencies(cpu, Tier::Ram, None)?;
            let rate = Stand::with(cpu, self, [Tier::Ram; 2], room, |stand| stand.rate(Path::Direct, None))?;
            Ok(Rates { cpu: Some(rate), op_seconds, ..Rates::default() })
        };
        fastest(threads, measure)
    }

    /// `room` is for VRAM and for RAM. The back end must have no slabs.
    pub fn gpu(&self, gpu: &mut dyn Backend, isa: Isa, threads: &[usize], room: [usize; 2]) -> Result<Profile, Error> {
        let near = if room[0] > 0 { Tier::Vram } else { Tier::Ram };
        let warmed = |stand: &mut Stand| {
            let (started, mut best) = (Instant::now(), stand.rate(Path::Direct, None)?);
            while started.elapsed() < WARMING {
                best = best.max(stand.rate(Path::Direct, None)?);
            }
            Ok(best)
        };
        let vram = (room[0] > 0).then(|| Stand::with(gpu, self, [near; 2], room[0], warmed)).transpose()?;
        let [op_seconds, handover_seconds] = Self::latencies(gpu, near, Some(&mut Helper::new(isa, threads[0])?))?;
        let base = Rates { vram, op_seconds, handover_seconds, ..Rates::default() };
        Stand::with(gpu, self, [Tier::Ram, near], room[1], |stand| {
            let link = stand.rate(Path::Direct, None)?;
            fastest(threads, |threads| {
                let helper = &mut Helper::new(isa, threads)?;
                let cpu = stand.rate(Path::Cpu, Some(helper))?;
                Ok(Rates {
                    link: Some(link),
                    cpu: Some(cpu),
                    together: Some(stand.together(link, cpu, helper)?),
                    ..base
                })
            })
        })
    }

    /// What a small matrix costs, and what it costs more on a helper.
    fn latencies(backend: &mut dyn Backend, tier: Tier, helper: Option<&mut Helper>) -> Result<[f64; 2], Error> {
        let (small, strips) = (Self::seeded(BlockType::Q4_0, GROUP)?, GROUP / STRIP);
        let mut each = |weights, path, mut helper: Option<&mut Helper>| {
            Stand::with(backend, &small, [weights, tier], strips * small.strip.len(), |stand| {
                let [one, many] =
                    [1, 1 + CHAIN].map(|times| stand.time(&[(strips, path)], times, helper.as_deref_mut()));
                Ok((many?[0] - one?[0]).max(0.0) / CHAIN as f64)
            })
        };
        let alone = each(tier, Path::Direct, None)?;
        let helped = helper.map(|helper| each(Tier::Ram, Path::Cpu, Some(helper))).transpose()?;
        Ok([alone, helped.map_or(0.0, |helped| (helped - alone).max(0.0))])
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

/// The bytes a second at which a reader gets some of its model's last matrices from disk.
pub(crate) fn disk(reader: &Reader) -> Result<f64, Error> {
    let (model, mut extents, mut bytes) = (reader.model(), Vec::new(), 0);
    for (index, matrix) in model.graph.matrices.iter().enumerate().rev() {
        let strips = matrix.strips().min(DISK_SAMPLE_BYTES.saturating_sub(bytes).div_ceil(matrix.strip_bytes()));
        extents.push(Extent { strips: 0..strips, ..Extent::unplaced(model, MatrixId(index), 0) });
        bytes += strips * matrix.strip_bytes();
    }
    let started = Instant::now();
    reader.read(&extents, &|_, _, _| Ok(()), &mut |_, _| Continue(()))?;
    Ok(bytes as f64 / started.elapsed().as_secs_f64())
}

/// A back end that holds a gauge's strip many times over.
struct Stand<'a> {
    backend: &'a mut dyn Backend,
    gauge: &'a Gauge,
    strips: usize,
}

/// Times the CPU's share.
struct Timer<'a> {
    helper: Option<&'a mut Helper>,
    directory: Directory,
    seconds: f64,
}

impl Host for Timer<'_> {
    fn directory(&self) -> &Directory {
        &self.directory
    }

    fn compute(&mut self, graph: &Graph, task: Task) -> &[f32] {
        let started = Instant::now();
        let results = self.helper.as_mut().expect("a CPU's run has a helper").compute(graph, task);
        self.seconds = started.elapsed().as_secs_f64();
        results
    }
}

const LIMITS: Limits = Limits { tokens: 1, outputs: 1, sequences: 1, context: 1, helped: 1, far: Far::NONE };

impl Stand<'_> {
    /// Makes up to `room` bytes of weights in the first tier and scratch in the second, and frees them after `work`.
    fn with<T>(
        backend: &mut dyn Backend,
        gauge: &Gauge,
        [weights, scratch]: [Tier; 2],
        room: usize,
        work: impl FnOnce(&mut Stand) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut stand = Stand { backend, gauge, strips: (room / gauge.strip.len()).max(2) };
        let (bytes, needs) =
            (stand.strips * gauge.strip.len(), stand.backend.needs(&stand.graph(stand.strips, 1), LIMITS));
        // A chain of small matrices has a few more buffers than one has.
        let sizes = [(weights, bytes), (scratch, needs.scratch + (16 << 10)), (Tier::Ram, needs.exchange)];
        let mut made = 0;
        let result = (SLABS.into_iter().zip(sizes))
            .try_for_each(|(slab, (tier, bytes))| stand.backend.allocate(slab, tier, bytes).map(|()| made += 1))
            .and_then(|()| {
                let (writer, piece) =
                    (stand.backend.writer(), gauge.strip.repeat((2_usize << 20).div_ceil(gauge.strip.len())));
                let write =
                    |offset| writer.write(Place { slab: SLABS[0], offset }, &piece[..piece.len().min(bytes - offset)]);
                (0..bytes).step_by(piece.len()).try_for_each(write)
            })
            .and_then(|()| work(&mut stand));
        SLABS[..made].iter().for_each(|&slab| stand.backend.release(slab));
        result
    }

    fn graph(&self, strips: usize, times: usize) -> Graph {
        let matrix = Matrix { rows: strips * STRIP, ..self.gauge.matrix.clone() };
        let embedding = Embedding { name: String::new(), width: matrix.columns, vocabulary: matrix.rows, scale: 1.0 };
        let mut graph = Graph::new(embedding, None, 1);
        let (input, id) = (graph.pick(Graph::INPUT), graph.matrix(matrix));
        (0..times).fold(input, |value, _| graph.project(value, id, None));
        graph
    }

    /// The seconds of a step that applies a matrix of these runs `times` over, and those of the CPU's share.
    fn time(&mut self, runs: &[(usize, Path)], times: usize, helper: Option<&mut Helper>) -> Result<[f64; 2], Error> {
        let ([weights, scratch, exchange], mut end) = (SLABS.map(|slab| Place { slab, offset: 0 }), 0);
        let run = |&(strips, path): &(usize, Path)| {
            end += strips;
            RowRun { strips: end - strips..end, place: weights.after((end - strips) * self.gauge.strip.len()), path }
        };
        let placement = Placement::fixed(vec![runs.iter().map(run).collect()], Vec::new(), scratch, exchange);
        self.backend.bind(Arc::new(self.graph(end, times)), LIMITS, placement)?;

        // The graph has no attention, so its page is never read.
        let runs = [Run { start: 0, tokens: 1, outputs: 1, tentative: 0, pages: &[Page::Memory(scratch)], state: &[] }];
        let (mut timer, mut random) = (Timer { helper, directory: Directory::default(), seconds: 0.0 }, Random(1));
        let step = |_| {
            self.backend.inputs(1).embeddings.fill_with(|| random.signed());
            let started = Instant::now();
            self.backend.step(&runs, &mut timer)?;
            Ok([started.elapsed().as_secs_f64(), timer.seconds])
        };
        let times = (0..TRIES).map(step).collect::<Result<Vec<_>, Error>>()?;
        Ok(times.into_iter().min_by(|a, b| a[0].total_cmp(&b[0])).expect("there are tries"))
    }

    /// Bytes a second over one path.
    fn rate(&mut self, path: Path, mut helper: Option<&mut Helper>) -> Result<f64, Error> {
        let idle = self.time(&[(1, path)], 1, helper.as_deref_mut())?[0];
        let mut strips = FIRST_BYTES / self.gauge.strip.len();
        loop {
            strips = strips.min(self.strips);
            let seconds = self.time(&[(strips, path)], 1, helper.as_deref_mut())?[0];
            if strips == self.strips || seconds > LONG_ENOUGH_SECONDS {
                return Ok((strips * self.gauge.strip.len()) as f64 / (seconds - idle).max(seconds / 2.0));
            }
            strips *= 8;
        }
    }

    /// The link's and the CPU's rates side by side, given each alone.
    fn together(&mut self, link: f64, cpu: f64, helper: &mut Helper) -> Result<[f64; 2], Error> {
        let strips = self.strips.min(((link + cpu) * LONG_ENOUGH_SECONDS) as usize / self.gauge.strip.len()).max(2);
        // The link gets more than its share, so that the CPU has company throughout.
        let by_cpu = ((strips as f64 * cpu / (1.5 * link + cpu)) as usize).clamp(1, strips - 1);
        let [all, beside] = self.time(&[(strips - by_cpu, Path::Direct), (by_cpu, Path::Cpu)], 1, Some(helper))?;
        let [link_bytes, cpu_bytes] = [strips - by_cpu, by_cpu].map(|strips| (strips * self.gauge.strip.len()) as f64);
        Ok([((link_bytes - link * (all - beside)) / beside).clamp(link / 100.0, link), (cpu_bytes / beside).min(cpu)])
    }
}
