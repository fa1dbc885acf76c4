//! Measures a device by timing its own matrix kernels on seeded weights, for one token.

use std::sync::Arc;
use std::time::Instant;

use outcore_ops::layout::{GROUP, STRIP, repack, strip_bytes};
use outcore_ops::probe::Random;
use outcore_ops::{
    Backend, ByClass, Embedding, Graph, Limits, Matrix, MatrixPlace, Pairing, Place, Placement, Rope, RowRun, Run,
    SlabId,
};

use crate::{BlockType, Error, Rates, Tier};

/// A matrix grows from the first size to the last, which no cache holds, unless a step takes long enough before.
const FIRST_BYTES: usize = 8 << 20;
const LAST_BYTES: usize = 512 << 20;
const LONG_ENOUGH_SECONDS: f64 = 0.02;
/// Small matrices in a row, whose time is all latency.
const CHAIN: usize = 32;
/// Each time is the best of this many steps.
const TRIES: usize = 6;
const SLABS: [SlabId; 3] = [SlabId(0), SlabId(1), SlabId(2)];

/// The kind of matrix to measure with.
#[derive(Clone, Copy)]
pub(crate) struct Gauge {
    pub kind: BlockType,
    pub columns: usize,
}

impl Gauge {
    /// The type and row length that hold most of a model's bytes.
    pub fn like(graph: &Graph) -> Self {
        let bytes_like = |one: &&Matrix| -> usize {
            let alike = graph.matrices.iter().filter(|other| (other.kind, other.columns) == (one.kind, one.columns));
            alike.map(|matrix| matrix.stack * matrix.strips() * matrix.strip_bytes()).sum()
        };
        let commonest = graph.matrices.iter().max_by_key(bytes_like).expect("a model has matrices");
        Self { kind: commonest.kind, columns: commonest.columns }
    }

    /// `room` is the most bytes of weights to make in VRAM and in RAM. The back end must have no slabs.
    pub fn rates(self, backend: &mut dyn Backend, on_gpu: bool, room: [usize; 2]) -> Result<Rates, Error> {
        let fastest = if room[Tier::Vram as usize] > 0 { Tier::Vram } else { Tier::Ram };
        let mut bench = Stand { backend, fastest };
        let small = Self { columns: GROUP, ..self };
        let idle = bench.time(small, fastest, GROUP / STRIP, 1)?;
        let chained = bench.time(small, fastest, GROUP / STRIP, 1 + CHAIN)?;

        let strip = strip_bytes(self.kind, self.columns);
        let mut rate = |tier: Tier| {
            let (most, mut bytes) = (room[tier as usize].min(LAST_BYTES), FIRST_BYTES);
            loop {
                let strips = (bytes.min(most) / strip).max(1);
                let seconds = bench.time(self, tier, strips, 1)?;
                if bytes >= most || seconds > LONG_ENOUGH_SECONDS {
                    return Ok::<_, Error>((strips * strip) as f64 / (seconds - idle).max(seconds / 2.0));
                }
                bytes *= 8;
            }
        };
        let (vram, ram) = ((fastest == Tier::Vram).then(|| rate(Tier::Vram)).transpose()?, rate(Tier::Ram)?);
        let matrix_seconds = (chained - idle).max(0.0) / CHAIN as f64;
        Ok(Rates { vram, link: on_gpu.then_some(ram), cpu: (!on_gpu).then_some(ram), matrix_seconds })
    }
}

struct Stand<'a> {
    backend: &'a mut dyn Backend,
    fastest: Tier,
}

impl Stand<'_> {
    /// The seconds that a step takes to apply one matrix in `tier`, `times` over.
    fn time(&mut self, Gauge { kind, columns }: Gauge, tier: Tier, strips: usize, times: usize) -> Result<f64, Error> {
        let matrix = Matrix { name: String::new(), kind, columns, rows: strips * STRIP, stack: 1, packing: None };
        let embedding = Embedding { name: String::new(), width: columns, vocabulary: matrix.rows, scale: 1.0 };
        let mut graph =
            Graph::new(embedding, Rope { pairing: Pairing::Halves, frequencies: vec![0.0; 8], magnitude: 1.0 }, 1);
        let (input, id) = (graph.pick(Graph::INPUT), graph.matrix(matrix.clone()));
        (0..times).fold(input, |value, _| graph.project(value, id));

        let limits = Limits { tokens: 1, outputs: 1, sequences: 1, context: 1 };
        let needs = self.backend.needs(&graph, limits);
        let sizes = [(tier, strips * matrix.strip_bytes()), (self.fastest, needs.scratch), (Tier::Ram, needs.exchange)];
        let mut made = 0;
        let seconds = (SLABS.into_iter().zip(sizes))
            .try_for_each(|(slab, (tier, bytes))| self.backend.allocate(slab, tier, bytes.max(1)).map(|()| made += 1))
            .and_then(|()| self.best_time(graph, limits));
        SLABS[..made].iter().for_each(|&slab| self.backend.release(slab));
        Ok(seconds?)
    }

    fn best_time(&mut self, graph: Graph, limits: Limits) -> Result<f64, outcore_ops::Error> {
        let [place, scratch, exchange] = SLABS.map(|slab| Place { slab, offset: 0 });
        let (matrix, mut random) = (&graph.matrices[0], Random(1));
        let mut strip = vec![0; matrix.strip_bytes()];
        repack(matrix.kind, matrix.columns, &random.weights(matrix.kind, matrix.columns, STRIP), &mut strip);
        let (piece, bytes) = (strip.repeat((1_usize << 20).div_ceil(strip.len())), matrix.strips() * strip.len());
        for offset in (0..bytes).step_by(piece.len()) {
            self.backend.write(place.after(offset), &piece[..piece.len().min(bytes - offset)])?;
        }
        let matrices = vec![MatrixPlace::Rows(vec![RowRun { strips: 0..matrix.strips(), place }])];
        self.backend.bind(Arc::new(graph), limits, Placement { matrices, vectors: Vec::new(), scratch, exchange })?;

        // The graph has no attention, so its page is never read.
        let runs = [Run { start: 0, tokens: 1, outputs: 1, pages: ByClass([&[scratch]]) }];
        (0..TRIES).try_fold(f64::INFINITY, |best, _| {
            self.backend.inputs(1).embeddings.fill_with(|| random.signed());
            let started = Instant::now();
            self.backend.step(&runs)?;
            Ok(best.min(started.elapsed().as_secs_f64()))
        })
    }
}
