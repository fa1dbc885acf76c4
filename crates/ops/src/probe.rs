//! A small seeded model that uses every operation, for comparing back ends in tests and in the self-check at load.

use std::sync::Arc;

use outcore_formats::BlockType;

use crate::layout::{self, PAGE};
use crate::packing::Packing;
pub use crate::random::{Random, set_scales};
use crate::{
    Backend, ByClass, Directory, Embedding, Error, Far, Graph, Heads, KvType, Limits, Matrix, Norm, Op, Page,
    PageClass, Pairing, Path, Place, Placement, Rope, RowRun, Run, SlabId, Tier, Value, Vector,
};

/// The settings of a probe model. It has a layer for each type in `kinds`.
#[derive(Clone, Debug)]
pub struct Probe {
    pub kinds: Vec<BlockType>,
    /// A multiple of every type's block, as `query_heads * head_size` must be.
    pub width: usize,
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub head_norms: bool,
    pub pairing: Pairing,
    /// How many experts a layer has, and how many a token uses.
    pub experts: Option<(usize, usize)>,
    pub vocabulary: usize,
    /// Whether its F16 and BF16 matrices are packed. Their values are the same either way.
    pub packed: bool,
    pub kv_types: [KvType; 2],
}

/// The most used types. A GPU compiles kernels for each, and every load checks its own model's.
const PLAIN_KINDS: [BlockType; 8] = {
    use BlockType::*;
    [F32, F16, BF16, Q4_0, Q5_0, Q8_0, Q4_K, Q6_K]
};

impl Default for Probe {
    fn default() -> Self {
        Self {
            kinds: PLAIN_KINDS.to_vec(),
            width: layout::GROUP,
            query_heads: 4,
            kv_heads: 2,
            head_size: 64,
            head_norms: true,
            pairing: Pairing::Halves,
            experts: None,
            vocabulary: 43,
            packed: false,
            kv_types: [KvType::F16; 2],
        }
    }
}

/// A step of a probe: sequences, numbered from 0, each with how many more tokens it takes.
pub type Step = Vec<(usize, usize)>;

impl Probe {
    /// A probe with the types, head size and features of a real model.
    pub fn like(graph: &Graph) -> Self {
        let mut kinds: Vec<BlockType> = graph.matrices.iter().map(|matrix| matrix.kind).collect();
        kinds.sort();
        kinds.dedup();
        let head_size = graph.rope.width();
        let block = kinds.iter().map(|kind| kind.block().0).fold(layout::BLOCK, usize::max);
        let query_heads = (4..).step_by(2).find(|heads| (heads * head_size).is_multiple_of(block)).unwrap_or(4);
        Self {
            kinds,
            query_heads,
            head_size,
            head_norms: graph.attentions().any(|layer| layer.heads.key_norm.is_some()),
            pairing: graph.rope.pairing,
            experts: graph.ops.iter().any(|op| matches!(op, Op::Route { .. })).then_some((4, 2)),
            packed: graph.matrices.iter().any(|matrix| matrix.packing.is_some()),
            kv_types: graph.attentions().next().map(|layer| layer.types).unwrap_or_default(),
            ..Self::default()
        }
    }

    pub fn graph(&self) -> Graph {
        let (width, size) = (self.width, self.head_size);
        let embedding = Embedding { name: String::new(), width, vocabulary: self.vocabulary, scale: 1.0 };
        let frequencies = (0..size / 2).map(|pair| libm::powf(1e4, -2.0 * pair as f32 / size as f32)).collect();
        let mut graph = Graph::new(embedding, Rope { pairing: self.pairing, frequencies, magnitude: 1.0 }, usize::MAX);
        let norm = |graph: &mut Graph, length| Norm {
            weight: graph.vector(Vector { name: String::new(), length }),
            epsilon: 1e-5,
            gain: 0.9,
        };
        let normed = |graph: &mut Graph, x| {
            let norm = norm(graph, width);
            graph.norm(x, norm)
        };
        let project = |graph: &mut Graph, kind, x, rows, routing: Option<Value>| {
            let stack = routing.and(self.experts).map_or(1, |(count, _)| count);
            let columns = graph.shape(x).width;
            // Room for over a quarter of the weights: about a tenth are exceptions.
            let packing = (self.packed && Packing::suits(kind)).then_some(Packing { exceptions: 2 * columns + 32 });
            let matrix = graph.matrix(Matrix { name: String::new(), kind, columns, rows, stack, packing });
            match routing {
                Some(routing) => graph.project_experts(x, matrix, routing),
                None => graph.project(x, matrix),
            }
        };

        let (g, mut x) = (&mut graph, Graph::INPUT);
        for &kind in &self.kinds {
            let input = normed(g, x);
            let [query, key, value] = [self.query_heads, self.kv_heads, self.kv_heads]
                .map(|heads| project(g, kind, input, heads * size, None));
            let [query_norm, key_norm] = [(); 2].map(|()| self.head_norms.then(|| norm(g, size)));
            let scale = 2.0 / (size as f32).sqrt();
            let heads = Heads { queries: self.query_heads, kv: self.kv_heads, size, query_norm, key_norm, scale };
            let attended = g.attend(query, key, value, heads);
            let delta = project(g, kind, attended, width, None);
            x = g.add(x, delta, 1.0);

            let input = normed(g, x);
            let routing = self.experts.map(|(count, used)| {
                let logits = project(g, BlockType::F32, input, count, None);
                g.route(logits, used)
            });
            let [gate, up] = [(); 2].map(|()| project(g, kind, input, width, routing));
            let gated = g.gate(gate, up);
            let delta = project(g, kind, gated, width, routing);
            let delta = routing.map_or(delta, |routing| g.mix(delta, routing));
            x = g.add(x, delta, 0.7);
        }
        let picked = g.pick(x);
        let input = normed(g, picked);
        project(g, self.kinds[0], input, self.vocabulary, None);
        graph.with_kv_types(self.kv_types)
    }

    /// Runs the steps in a slab that it takes from `tier` and one from RAM, both freed again. Returns, for each
    /// sequence, the logits of all its tokens: these must not depend on how the tokens were cut into steps.
    pub fn run(&self, backend: &mut dyn Backend, tier: Tier, steps: &[Step]) -> Result<Vec<Vec<f32>>, Error> {
        let graph = Arc::new(self.graph());
        let mut lengths = vec![0; steps.iter().flatten().map(|(sequence, _)| sequence + 1).max().unwrap_or(0)];
        steps.iter().flatten().for_each(|&(sequence, tokens)| lengths[sequence] += tokens);
        let tokens = steps.iter().map(|step| step.iter().map(|(_, tokens)| tokens).sum()).max().unwrap_or(1);
        let context = lengths.iter().copied().max().unwrap_or(1);
        let limits = Limits { tokens, outputs: tokens, sequences: lengths.len(), context, helped: 0, far: Far::NONE };
        let needs = backend.needs(&graph, limits);

        let mut image = Image::default();
        let (matrices, vectors, mut directory) = image.weights(&graph);
        let poison = vec![0xff; graph.page_bytes[PageClass::Full]];
        let mut table =
            |length: &usize| (0..length.div_ceil(PAGE)).map(|_| Page::Memory(image.push(&poison))).collect();
        let mut pages: Vec<Vec<Page>> = lengths.iter().map(&mut table).collect();
        pages.iter_mut().for_each(|table| table.reverse());
        let scratch = image.push(&vec![0xff; needs.scratch]);
        let placement = Placement::fixed(matrices, vectors, scratch, Place { slab: EXCHANGE, offset: 0 });

        backend.allocate(MAIN, tier, image.0.len())?;
        let logits = backend.allocate(EXCHANGE, Tier::Ram, needs.exchange).and_then(|()| {
            let logits = (backend.writer().write(Place { slab: MAIN, offset: 0 }, &image.0))
                .and_then(|()| backend.bind(graph.clone(), limits, placement))
                .and_then(|()| run_steps(backend, &graph, &pages, steps, &mut directory));
            backend.release(EXCHANGE);
            logits
        });
        backend.release(MAIN);
        logits
    }
}

const MAIN: SlabId = SlabId(0);
const EXCHANGE: SlabId = SlabId(1);

/// The bytes of the main slab.
#[derive(Default)]
struct Image(Vec<u8>);

impl Image {
    fn push(&mut self, bytes: &[u8]) -> Place {
        let offset = self.0.len();
        self.0.extend(bytes);
        self.0.resize(self.0.len().next_multiple_of(Place::GRANULE), 0xff);
        Place { slab: MAIN, offset }
    }

    fn weights(&mut self, graph: &Graph) -> (Vec<Vec<RowRun>>, Vec<Place>, Directory) {
        let (mut random, mut matrices, mut vectors) = (Random(1), Vec::new(), Vec::new());
        for (index, matrix) in graph.matrices.iter().enumerate() {
            // Every other dense matrix is split unevenly, as a budget would split it.
            let (strips, cut) = (random.strips(matrix), index % 2 * matrix.strips() / 3);
            let runs = [0..cut, cut..matrix.strips()].into_iter().filter(|run| matrix.stack == 1 && !run.is_empty());
            let runs = runs.map(|run| RowRun {
                place: self.push(&strips[run.start * matrix.strip_bytes()..run.end * matrix.strip_bytes()]),
                strips: run,
                path: Path::Direct,
            });
            matrices.push(runs.collect());
        }
        let mut directory = Directory::default();
        for layer in graph.expert_layers() {
            for _ in layer.experts {
                let parts = layer.matrices.iter().map(|(id, _)| self.push(&random.strips(&graph.matrices[id.0])));
                directory.places.push(parts.min());
                directory.cached.push(true);
                directory.scores.push(0.0);
            }
        }
        for vector in &graph.vectors {
            let values: Vec<f32> = (0..vector.length).map(|_| 1.0 + 0.5 * random.signed()).collect();
            vectors.push(self.push(bytemuck::cast_slice(&values)));
        }
        (matrices, vectors, directory)
    }
}

fn run_steps(
    backend: &mut dyn Backend,
    graph: &Graph,
    pages: &[Vec<Page>],
    steps: &[Step],
    directory: &mut Directory,
) -> Result<Vec<Vec<f32>>, Error> {
    let Embedding { width, vocabulary, .. } = graph.embedding;
    let mut logits = vec![Vec::new(); pages.len()];
    for step in steps {
        let run = |&(sequence, tokens): &(usize, usize)| {
            let start = logits[sequence].len() / vocabulary;
            Run { start, tokens, outputs: tokens, pages: ByClass([&pages[sequence]]) }
        };
        let runs: Vec<Run> = step.iter().map(run).collect();
        let inputs = backend.inputs(runs.iter().map(|run| run.tokens).sum());
        let mut rows = inputs.embeddings.chunks_mut(width).zip(inputs.rotations.chunks_mut(graph.rope.width()));
        for (run, (sequence, _)) in runs.iter().zip(step) {
            for (position, (embedding, rotations)) in (run.start..run.start + run.tokens).zip(&mut rows) {
                let mut random = Random((sequence << 32 | position) as u64);
                embedding.fill_with(|| random.signed());
                graph.rope.rotations(position, rotations);
            }
        }
        let mut found = backend.step(&runs, directory)?.iter();
        for &(sequence, tokens) in step {
            logits[sequence].extend(found.by_ref().take(tokens * vocabulary));
        }
    }
    Ok(logits)
}
