//! A small seeded model that uses every operation, for comparing back ends in tests and in the self-check at load.

mod excerpt;
mod layers;
mod model_probe;
mod recurrent;
mod sparse_layers;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use outcore_formats::BlockType;

use self::layers::Builder;
pub use self::model_probe::{ModelProbe, ProbeWeights, ResultRow, Trial};
pub use self::recurrent::RecurrentForm;
use crate::Random;
use crate::layout::{self, PAGE};
pub use crate::random::set_scales;
use crate::{
    Activation, Backend, Embedding, Error, ExpertGroups, ExpertTable, Graph, Inputs, KvOffload, KvType, Limits, Mask,
    MaskedLayers, Matrix, Op, Page, Pairing, Path, Place, Placement, Program, Rescoring, RoutingRule, RowRun, Run,
    SlabId, SlabOwner, Tier,
};

/// The settings of a probe model. It has a layer for each type in `kinds`.
#[derive(Clone, Debug)]
pub struct Probe {
    pub kinds: Vec<BlockType>,
    /// A multiple of every type's block, as `query_heads * head_size` must be.
    pub width: usize,
    /// The width inside a feed-forward network, unless it is `width`.
    pub hidden: Option<usize>,
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// Makes all attention latent, with so many of `head_size` in the latent. There is then no window.
    pub latent: Option<usize>,
    pub head_norms: bool,
    pub pairing: Pairing,
    /// How many experts a layer has, and how many a token uses.
    pub experts: Option<(usize, usize)>,
    pub routing: RoutingRule,
    pub selection_bias: bool,
    /// Whether the experts are given, as by a table, and not chosen. Some then repeat.
    pub given_experts: bool,
    /// Whether each head's result goes through a softplus gate.
    pub head_gates: bool,
    pub vocabulary: usize,
    /// Whether its F16 and BF16 matrices are packed. Their values are the same either way.
    pub packed: bool,
    pub kv_types: [KvType; 2],
    pub activation: Activation,
    /// Adds two layers with this window and head size, of which the second reads the first's KV.
    pub window: Option<(usize, usize)>,
    /// Adds a recurrent layer.
    pub recurrent: Option<RecurrentForm>,
    /// Has hyper-connections and sparse attention, with heads of this size, in place of full attention.
    pub sparse_size: Option<usize>,
    /// Up to this many tokens at the end of each run are tentative, and up to `kept` of those are kept after it.
    pub tentative: usize,
    pub kept: usize,
    /// Adds what only some families have: biases, sinks, scales, a cap, rotation of half a head, and a query gain.
    pub extras: bool,
    /// Adds a grouped matrix with each of these types and inputs for a group.
    pub grouped: Vec<(BlockType, usize)>,
    /// Exports its input, and the residual stream after each block of those layers. A token's row comes before its logits.
    pub exports: bool,
    /// Adds what a drafter of blocks has: a span of all but the first token of each run, rows that are convolved
    /// and placed, and values side by side.
    pub blocks: bool,
    /// Ends with a shortlist, which a table of this type rescores.
    pub rescoring: Option<BlockType>,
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
            hidden: None,
            query_heads: 4,
            kv_heads: 2,
            head_size: 64,
            latent: None,
            head_norms: true,
            pairing: Pairing::Halves,
            experts: None,
            routing: RoutingRule::SOFTMAX,
            selection_bias: false,
            given_experts: false,
            head_gates: false,
            vocabulary: 43,
            packed: false,
            kv_types: [KvType::F16; 2],
            activation: Activation::Silu,
            window: None,
            recurrent: None,
            sparse_size: None,
            tentative: 0,
            kept: 0,
            extras: false,
            grouped: Vec::new(),
            exports: false,
            blocks: false,
            rescoring: None,
        }
    }
}

/// A step of a probe: sequences, numbered from 0, each with how many more tokens it takes.
pub type Step = Vec<(usize, usize)>;

impl Probe {
    /// A probe with the types, head size and features of a real model.
    pub fn like(graph: &Graph) -> Self {
        use Activation::{ClampedSilu, Gelu, LimitedSilu, Relu};
        let mut kinds: Vec<BlockType> = graph.matrices.iter().map(|matrix| matrix.kind).collect();
        kinds.sort();
        kinds.dedup();
        let first = graph.full_attentions().chain(graph.attentions()).next();
        let sparse_size = graph.sparse_attentions().next().map(|layer| layer.heads.size);
        let head_size = first.map(|layer| layer.heads.size).or(sparse_size).expect("a model attends");
        let activation = |op: &Op| if let Op::Glu { activation, .. } = *op { Some(activation) } else { None };
        let is_extra = |op: &Op| matches!(op, Op::Bias { .. } | Op::Cap { .. } | Op::Slice { .. } | Op::Recur(_));
        let sliding = graph.attentions().find(|layer| layer.ring.is_some());
        let route = |op: &Op| if let Op::Route { rule, inputs, .. } = *op { Some((rule, inputs)) } else { None };
        let last_route = graph.ops.iter().rev().find_map(route);
        let rule = last_route.map_or(RoutingRule::SOFTMAX, |(rule, _)| rule);
        let block = kinds.iter().map(|kind| kind.block().0).fold(layout::BLOCK, usize::max);
        let short = |columns: usize| columns.min(layout::GROUP + columns % layout::GROUP);
        let grouped = graph.matrices.iter().filter(|matrix| matrix.groups > 1);
        let grouped: BTreeSet<_> = grouped.map(|matrix| (matrix.kind, short(matrix.columns))).collect();
        let latent = first.and_then(|layer| layer.heads.latent);
        Self {
            kinds,
            grouped: grouped.into_iter().collect(),
            query_heads: (4..)
                .step_by(2)
                .find(|heads| (heads * latent.unwrap_or(head_size)).is_multiple_of(block))
                .unwrap_or(4),
            head_size,
            latent,
            sparse_size,
            head_norms: first.is_some_and(|layer| layer.heads.norms[1].is_some()),
            pairing: graph.ropes.first().map_or(Pairing::Halves, |rope| rope.pairing),
            experts: last_route.map(|_| (4, 2)),
            routing: RoutingRule { groups: rule.groups.map(|it| ExpertGroups { count: 2, used: 1, ..it }), ..rule },
            selection_bias: last_route.is_some_and(|(_, inputs)| inputs.selection_bias.is_some()),
            head_gates: graph.ops.iter().filter_map(activation).any(|it| it == Activation::Softplus),
            packed: graph.matrices.iter().any(|matrix| matrix.packing.is_some()),
            kv_types: graph.kv_types(),
            activation: (graph.ops.iter().filter_map(activation))
                .find(|activation| matches!(activation, Gelu | ClampedSilu | Relu | LimitedSilu(_)))
                .unwrap_or(Activation::Silu),
            window: sliding.map(|layer| (40, layer.heads.size)),
            recurrent: graph.recurrences().next().map(|net| RecurrentForm::of(net).small()),
            extras: graph.ops.iter().any(is_extra),
            ..Self::default()
        }
    }

    /// The logits of each token.
    pub fn logits(&self) -> usize {
        self.vocabulary.next_multiple_of(if self.extras { 4 } else { 1 })
    }

    pub fn graph(&self) -> Graph {
        let embedding = Embedding::new(String::new(), self.width, self.logits());
        let mut builder = Builder { probe: self, graph: Graph::new(embedding, None, usize::MAX) };
        let mut x = Graph::INPUT;
        let mut streams = vec![x];
        for &kind in &self.kinds {
            if let Some(latent) = self.latent {
                x = builder.latent_attention(kind, x, latent);
            } else if self.sparse_size.is_none() {
                x = builder.attention(kind, x, self.head_size, None, None).0;
            }
            streams.push(x);
            x = builder.feed_forward(kind, x);
            streams.push(x);
        }
        if let Some((window, size)) = self.window {
            let (next, owner) = builder.attention(BlockType::F32, x, size, Some(window), None);
            x = builder.attention(BlockType::F32, next, size, Some(window), Some(owner)).0;
        }
        if let Some(form) = self.recurrent {
            x = builder.recurrent(x, form);
        }
        for &(kind, columns) in &self.grouped {
            x = builder.grouped(kind, x, columns);
        }
        if let Some(size) = self.sparse_size {
            x = builder.sparse_layers(x, size);
        }
        if self.blocks {
            x = builder.block_ops(x);
            builder.graph.masked_layers = MaskedLayers::ALL;
        }
        let selected = builder.graph.select_rows(x);
        let input = builder.normed(selected);
        let logits = builder.matmul(self.kinds[0], input, self.logits(), None);
        if let Some(kind) = self.rescoring {
            let table = builder.graph.matrix(Matrix::unnamed(kind, self.width, self.logits()));
            builder.graph.shortlist(Some(Rescoring { input, table, limit: self.extras.then_some(2.0) }), None);
        } else if self.extras {
            builder.graph.cap(logits, 2.0);
        }
        builder.graph.exporting(if self.exports { streams } else { Vec::new() }).with_kv_types(self.kv_types)
    }

    /// Runs the steps in a slab that it takes from `tier` and one from RAM, both freed again. Returns, for each
    /// sequence, the logits of all its tokens: these must not depend on how the tokens were cut into steps.
    pub fn run(&self, backend: &dyn Backend, tier: Tier, steps: &[Step]) -> Result<Vec<Vec<f32>>, Error> {
        self.run_around(backend, tier, steps, &mut |_| ())
    }

    /// As [`Self::run`], and it calls `visit` with the program before the first step and after the last.
    pub fn run_around(
        &self,
        backend: &dyn Backend,
        tier: Tier,
        steps: &[Step],
        visit: &mut dyn FnMut(&mut dyn Program),
    ) -> Result<Vec<Vec<f32>>, Error> {
        let graph = Arc::new(self.graph());
        let mut lengths = vec![0; steps.iter().flatten().map(|(sequence, _)| sequence + 1).max().unwrap_or(0)];
        steps.iter().flatten().for_each(|&(sequence, tokens)| lengths[sequence] += tokens);
        let tokens = steps.iter().map(|step| step.iter().map(|(_, tokens)| tokens).sum()).max().unwrap_or(1);
        let context = lengths.iter().copied().max().unwrap_or(1);
        let limits = Limits {
            tokens,
            outputs: tokens,
            drafts: self.tentative * lengths.len(),
            sequences: lengths.len(),
            context,
            cpu_tokens: 0,
            kv_offload: KvOffload::NONE,
        };
        let needs = backend.needs(&graph, limits);

        let owner = SlabOwner::unique();
        let [main, exchange] = [0, 1].map(|index| owner.slab(index));
        let mut image = Image { slab: main, bytes: Vec::new() };
        let (matrices, vectors, mut expert_table) = image.weights(&graph);
        let poison = vec![0xff; graph.page_bytes];
        let mut table = |count: usize| (0..count).map(|_| image.push(&poison)).collect::<Vec<_>>().into_iter().rev();
        let tables = |&length: &usize| Tables {
            kv: table(length.div_ceil(PAGE)).map(Page::Memory).collect(),
            state: table(graph.state.pages(length)).collect(),
        };
        let pages: Vec<Tables> = lengths.iter().map(tables).collect();
        let scratch = image.push(&vec![0xff; needs.scratch]);
        let placement = Placement::fixed(matrices, vectors, scratch, Place { slab: exchange, offset: 0 });

        let memories = backend.memories();
        backend.allocate(main, memories.of(tier), image.bytes.len())?;
        let logits = backend.allocate(exchange, memories.host, needs.exchange).and_then(|()| {
            backend.write(Place { slab: main, offset: 0 }, &image.bytes)?;
            let mut program = backend.compile(graph.clone(), limits, placement)?;
            visit(&mut *program);
            run_steps(&mut *program, &graph, &pages, steps, self, &mut expert_table).inspect(|_| visit(&mut *program))
        });
        backend.release(exchange);
        backend.release(main);
        logits
    }
}

/// A sequence's KV and its state.
struct Tables {
    kv: Vec<Page>,
    state: Vec<Place>,
}

/// What a slab is to hold.
struct Image {
    slab: SlabId,
    bytes: Vec<u8>,
}

impl Image {
    fn push(&mut self, bytes: &[u8]) -> Place {
        let offset = self.bytes.len();
        self.bytes.extend(bytes);
        self.bytes.resize(self.bytes.len().next_multiple_of(Place::GRANULE), 0xff);
        Place { slab: self.slab, offset }
    }

    fn weights(&mut self, graph: &Graph) -> (Vec<Vec<RowRun>>, Vec<Place>, ExpertTable) {
        let mut random = Random(1);
        let mut matrices = Vec::new();
        let mut vectors = Vec::new();
        for (index, matrix) in graph.matrices.iter().enumerate() {
            // Every other dense matrix is split unevenly, as a budget would split it.
            let strips = random.strips(matrix);
            let cut = index % 2 * matrix.strips() / 3;
            let runs = [0..cut, cut..matrix.strips()].into_iter().filter(|run| matrix.stack == 1 && !run.is_empty());
            let runs = runs.map(|run| RowRun {
                place: self.push(&strips[run.start * matrix.strip_bytes()..run.end * matrix.strip_bytes()]),
                strips: run,
                path: Path::Direct,
            });
            matrices.push(runs.collect());
        }
        let mut expert_table = ExpertTable::default();
        for layer in graph.expert_layers() {
            for _ in layer.experts {
                let parts = layer.matrices.iter().map(|(id, _)| self.push(&random.strips(&graph.matrices[id.0])));
                expert_table.places.push(parts.min());
                expert_table.in_vram.push(true);
                expert_table.scores.push(0.0);
            }
        }
        for vector in &graph.vectors {
            let sign = if graph.recurrences().any(|net| net.decay_rate.0 == vectors.len()) { -0.2 } else { 1.0 };
            let values: Vec<f32> = (0..vector.length).map(|_| sign * (1.0 + 0.5 * random.signed())).collect();
            vectors.push(self.push(bytemuck::cast_slice(&values)));
        }
        (matrices, vectors, expert_table)
    }
}

fn run_steps(
    program: &mut dyn Program,
    graph: &Graph,
    pages: &[Tables],
    steps: &[Step],
    &Probe { tentative, kept, .. }: &Probe,
    expert_table: &mut ExpertTable,
) -> Result<Vec<Vec<f32>>, Error> {
    let vocabulary = graph.shape(graph.logits()).width;
    let mut logits = vec![Vec::new(); pages.len()];
    let mut lengths = vec![0; pages.len()];
    for step in steps {
        let spans: Vec<Range<usize>> = step.iter().map(|&(_, tokens)| 1..tokens).collect();
        let run = |(index, &(sequence, tokens)): (usize, &(usize, usize))| {
            let start = lengths[sequence];
            let tentative = tentative.min(tokens);
            lengths[sequence] += tokens - tentative + kept.min(tentative);
            Run {
                start,
                tokens,
                outputs: tokens,
                tentative,
                mask: Mask::Spans(&spans[index..=index]),
                capture: None,
                draws: &[],
                pages: &pages[sequence].kv,
                state: &pages[sequence].state,
            }
        };
        let runs: Vec<Run> = step.iter().enumerate().map(run).collect();
        let tokens = runs.iter().zip(step).flat_map(|(run, &(sequence, _))| {
            (run.start..run.start + run.tokens).map(move |position| (sequence, position))
        });
        write_inputs(program.inputs(runs.iter().map(|run| run.tokens).sum()), graph, tokens);
        let sequences = step.iter().flat_map(|&(sequence, tokens)| std::iter::repeat_n(sequence, tokens));
        let width = graph.exported_width();
        let (exported, found) = program.run(&runs, expert_table)?.split_at(sequences.clone().count() * width);
        for (token, sequence) in sequences.enumerate() {
            logits[sequence].extend(&exported[token * width..][..width]);
            logits[sequence].extend(&found[token * vocabulary..][..vocabulary]);
        }
        if kept > 0 {
            program.keep(&runs.iter().map(|run| kept.min(run.tentative)).collect::<Vec<_>>())?;
        }
    }
    Ok(logits)
}

/// Seeds each token's row by its sequence and its position.
fn write_inputs(inputs: Inputs, graph: &Graph, tokens: impl Iterator<Item = (usize, usize)>) {
    for ((sequence, position), Inputs { embeddings, rotations }) in tokens.zip(inputs.by_token(graph)) {
        let mut random = Random((sequence << 32 | position) as u64);
        embeddings.fill_with(|| random.signed());
        graph.rotations(position, rotations);
    }
}
