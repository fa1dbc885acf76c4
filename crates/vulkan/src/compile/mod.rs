//! A graph as the GPU runs it: its fused ops, and their buffers laid out in scratch and exchange memory.
//!
//! `fusion` makes the fused ops. `batch` and `expert_table` lay out and write the tables, which hold all that differs
//! between two steps of one shape.

pub mod batch;
mod expert_table;
mod fusion;
pub mod sparse;

use std::collections::BTreeMap;

use outcore_formats::BlockType;
use outcore_ops::layout::{self, GROUP, SEGMENT, STRIP};
use outcore_ops::scratch::{self, Buffer};
use outcore_ops::{
    Draw, ExpertLayer, Graph, Heads, Journal, Journaled, Limits, Matrix, Needs, Op, Place, Recurrence, RingStep,
    Router, Rows, Shortlist, Value,
};

use self::batch::BatchTables;
pub use self::expert_table::ExpertTableLayout;
pub use self::fusion::{FusedMatMul, FusedOp, Residual, RowOp, Source, Target};
use crate::Features;
use crate::attention::SMALL_STEP;

/// One of the buffers that a value may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Form {
    Floats,
    /// The three encodings that matrices other than F32 take.
    Rounded,
    Int8,
    Halves,
    /// Of an attention's result: its prepared queries, and what its kernel leaves to be folded.
    Queries,
    Vectors,
    States,
    /// Of an attention's result: its two KV staging buffers, or the staging buffer of its ring.
    KvStaging,
    /// Of a recurrent layer's result: its lines and rates, as `recur.comp` lays them out.
    Prepared,
    /// Of an indexer's result: the scores of some of the tokens.
    Scores,
    /// Of a sparse attention's result: the step's lines of its window, and each token's length and slot of results.
    Lines,
    Lengths,
    /// Of a routing: where each slot's expert is, and its slots sorted by expert.
    Addresses,
    List,
    /// Of the result of a packed dense matrix: that matrix, unpacked.
    Weights,
    /// Of the result of a thin matrix: each group's sum, in a step of few tokens. Of a shortlist: each
    /// bucket's best.
    Partials,
}

/// From this many rows on, a packed dense matrix is unpacked once, before it is used.
pub const EXPANDING_ROWS: usize = 256;

/// A float matrix with few rows of many inputs would keep few of a GPU's cores busy, for a long time. So in a step of up to
/// [`SMALL_STEP`], workgroups share its inputs too.
pub fn is_thin(matrix: &Matrix) -> bool {
    !matrix.kind.is_quantized() && matrix.stack * matrix.groups == 1 && matrix.rows <= 512 && matrix.columns >= 8192
}

impl Form {
    /// What a matrix of this type takes as input.
    pub fn taken_by(kind: BlockType, features: Features) -> Self {
        match kind {
            BlockType::F32 => Self::Floats,
            _ if kind.is_quantized() => Self::Int8,
            _ if features.float_matrices => Self::Halves,
            _ => Self::Rounded,
        }
    }
}

pub struct CompiledGraph {
    /// The fused ops in order, in groups whose members need nothing of each other.
    pub fused_ops: Vec<Vec<FusedOp>>,
    /// The offset in scratch memory of each form of each value.
    buffers: BTreeMap<(usize, Form), usize>,
    /// Where the batch's tables and the experts' are, at the start of both scratch and exchange memory.
    pub tables: BatchTables,
    pub routing: ExpertTableLayout,
    /// The journal follows those in scratch memory.
    pub journal: Journal,
    /// For each recurrent layer's result, the offsets of its prepared lines and its values while drafts are kept. They
    /// take the place of the step's buffers.
    pub keeping_buffers: BTreeMap<usize, [usize; 2]>,
    /// Offsets in exchange memory. What is exported ends at the logits.
    pub embeddings: usize,
    pub logits: usize,
    /// A value on its way to or from another card.
    pub crossing: usize,
    /// The input of the router of the layer last routed, where the host looks ahead.
    pub router_input: usize,
    pub cpu_input: usize,
    pub cpu_results: usize,
    /// An indexer's result for a few tokens, by which the host knows which pages to read.
    pub selection: usize,
    /// Where the host puts pages from pageable RAM and from disk.
    pub host_staging: usize,
    /// Each run's draw, and the id that it gives.
    pub draws: usize,
    pub drawn: usize,
    /// A graph that takes rounds has all these twice, on two *sides* of this length.
    pub side_bytes: usize,
    pub needs: Needs,
}

impl CompiledGraph {
    pub fn new(graph: &Graph, limits: Limits, features: Features) -> Self {
        let fused_ops = fusion::independent_groups(graph, features);
        let tables = BatchTables::new(graph, limits);
        let routing = ExpertTableLayout::new(graph.expert_layers(), limits, tables.bytes);
        let fixed = routing.end;
        let lives = lives(graph, &fused_ops, features, limits);
        let buffer = |(&(value, form), &Lifetime { first, last })| Buffer {
            bytes: bytes(graph, limits, Value(value), form),
            life: first..=last,
        };
        let (offsets, packed) = scratch::pack(&lives.iter().map(buffer).collect::<Vec<_>>());
        let journal = Journal::new(graph, limits);
        let first_buffer = fixed + journal.bytes;
        let buffers = lives.into_keys().zip(offsets.into_iter().map(|offset| first_buffer + offset)).collect();
        let (keeping_buffers, keeping_end) = keeping_buffers(graph, limits, first_buffer);

        let floats = |value| bytes(graph, limits, value, Form::Floats).next_multiple_of(Place::GRANULE);
        let embeddings = fixed;
        let exported = (4 * graph.exported_floats(limits.tokens, limits.outputs)).next_multiple_of(Place::GRANULE);
        let logits = fixed + floats(Graph::INPUT) + exported;
        let cpu_bytes = |value: Value| {
            let shape = graph.shape(value);
            let rows = shape.rows.count(limits.cpu_tokens, limits.cpu_tokens.min(limits.outputs));
            (rows * shape.width.next_multiple_of(STRIP) * 4).next_multiple_of(Place::GRANULE)
        };
        let matmuls = || {
            fused_ops
                .iter()
                .flatten()
                .filter_map(|fused_op| if let FusedOp::MatMul(it) = fused_op { Some(it) } else { None })
        };
        let crossing = logits + floats(graph.logits());
        let crosses = |fused_op: &FusedOp| match *fused_op {
            FusedOp::Send { input: value, .. } | FusedOp::Receive { result: value, .. } => floats(value),
            _ => 0,
        };
        let selection = crossing + fused_ops.iter().flatten().map(crosses).max().unwrap_or(0);
        let chosen = graph.sparse_attentions().filter_map(|layer| graph.lists(layer).chosen).max().unwrap_or(0);
        let router_input = selection + (SMALL_STEP * chosen * 4).next_multiple_of(Place::GRANULE);
        let routers = routing.layers.iter().filter_map(|layer| graph.router(layer.routing));
        let router_row_bytes = routers.map(|router| graph.shape(router.input).width * 4).max().unwrap_or(0);
        let guessed_tokens = limits.tokens.min(Router::GUESSED_TOKENS);
        let cpu_input = router_input + (guessed_tokens * router_row_bytes).next_multiple_of(Place::GRANULE);
        // For attention, the CPU takes prepared queries, and gives vectors and then states.
        let attending = |bytes: &dyn Fn(Heads) -> usize| {
            let sizes =
                graph.full_attentions().filter(|_| limits.kv_offload.cpu_tokens > 0).map(|layer| bytes(layer.heads));
            sizes.max().unwrap_or(0).next_multiple_of(Place::GRANULE)
        };
        let queries = attending(&|heads| limits.kv_offload.cpu_tokens * heads.queries * heads.size * 2);
        let rows = batch::bucket(
            batch::result_slots(limits).min(limits.kv_offload.cpu_tokens * limits.context.div_ceil(SEGMENT)),
        );
        let attended = attending(&|heads| rows * heads.queries * (heads.value_size() + 2) * 4);
        let of_experts = |value: fn(&ExpertLayer) -> Value| {
            routing.layers.iter().filter(|_| limits.cpu_tokens > 0).map(move |layer| floats(value(layer)))
        };
        let inputs = matmuls().map(|matmul| cpu_bytes(matmul.input)).chain(of_experts(|layer| layer.input));
        let cpu_results = cpu_input + inputs.fold(queries, usize::max);
        let results =
            matmuls().map(|matmul| matmul.targets.iter().map(|&Target { result, .. }| cpu_bytes(result)).sum());
        let host_staging = cpu_results + results.chain(of_experts(|layer| layer.output)).fold(attended, usize::max);
        let staging_end = host_staging
            + usize::from(limits.kv_offload.spills) * limits.kv_offload.staging_pages * graph.layer_page_bytes()
            + limits.spilled_line_pages() * graph.line_cache_page_bytes();
        let drawing_runs = graph.embedding_table.map_or(0, |_| limits.runs());
        let draws = staging_end.next_multiple_of(Place::GRANULE);
        let drawn = draws + drawing_runs * size_of::<Draw>();
        let side_bytes = (drawn + drawing_runs * size_of::<u32>()).next_multiple_of(Place::GRANULE);
        let exchange = side_bytes * graph.embedding_table.map_or(1, |_| 2);
        let needs = Needs { scratch: keeping_end.max(first_buffer + packed), exchange };
        Self {
            fused_ops,
            buffers,
            tables,
            routing,
            journal,
            keeping_buffers,
            embeddings,
            logits,
            crossing,
            router_input,
            cpu_input,
            cpu_results,
            selection,
            host_staging,
            draws,
            drawn,
            side_bytes,
            needs,
        }
    }

    /// Where a value is kept in some form, if anything reads it so.
    pub fn offset(&self, value: Value, form: Form) -> Option<usize> {
        self.buffers.get(&(value.0, form)).copied()
    }

    pub fn journal_offset(&self, source: Journaled) -> usize {
        self.routing.end + self.journal.part(source).offset
    }
}

/// See [`CompiledGraph::keeping_buffers`]. Returns them with their end.
fn keeping_buffers(graph: &Graph, limits: Limits, mut end: usize) -> (BTreeMap<usize, [usize; 2]>, usize) {
    let of_drafts = Limits { tokens: limits.drafts, ..limits };
    let mut append = |result: usize, form: Form| {
        let offset = end;
        end += bytes(graph, of_drafts, Value(result), form).next_multiple_of(Place::GRANULE);
        offset
    };
    let results = (0..graph.ops.len()).filter(|&result| matches!(graph.ops[result], Op::Recur(_)));
    let buffers = results.map(|result| (result, [Form::Prepared, Form::Floats].map(|form| append(result, form))));
    (buffers.collect(), end)
}

/// When a buffer is written and when it is last read, as indexes of groups of fused ops.
struct Lifetime {
    first: usize,
    last: usize,
}

/// The lifetime of each buffer that is needed. The CPU takes its inputs as floats.
fn lives(
    graph: &Graph,
    fused_ops: &[Vec<FusedOp>],
    features: Features,
    limits: Limits,
) -> BTreeMap<(usize, Form), Lifetime> {
    const ROUTING: [Form; 3] = [Form::Floats, Form::Addresses, Form::List];
    let mut written = vec![0; graph.ops.len()];
    let mut lives = BTreeMap::new();
    for (time, fused_op) in
        fused_ops.iter().enumerate().flat_map(|(time, fused_ops)| fused_ops.iter().map(move |it| (time, it)))
    {
        let floats = |values: Vec<Value>| values.into_iter().map(|value| (value, Form::Floats)).collect::<Vec<_>>();
        let read_by = |row_op: RowOp| match row_op.source {
            Source::Fold => [Form::Vectors, Form::States, Form::Lengths].map(|form| (row_op.result, form)).into(),
            // The row op that encodes such a result writes it too, so its floats must start here.
            _ if !row_op.encodes(graph) => floats([row_op.inputs(), vec![row_op.result]].concat()),
            _ => floats(row_op.inputs()),
        };
        let used = match *fused_op {
            FusedOp::Rows(row_op) => read_by(row_op),
            FusedOp::MatMul(FusedMatMul { input, row_op, routing, ref targets }) => {
                let form = |Target { id: matrix, .. }: &Target| {
                    (input, Form::taken_by(graph.matrices[matrix.0].kind, features))
                };
                let routing = routing.into_iter().flat_map(|routing| ROUTING.map(|form| (routing, form)));
                let exported = (limits.cpu_tokens > 0 && !matches!(graph.shape(input).rows, Rows::Slots(_)))
                    .then_some((input, Form::Floats));
                let expands = |&&Target { id: matrix, result }: &&Target| {
                    let matrix = &graph.matrices[matrix.0];
                    let rows = graph.shape(result).rows;
                    matrix.packing.is_some() && rows == Rows::Tokens && limits.tokens >= EXPANDING_ROWS
                };
                let expanded = targets.iter().filter(expands).map(|&Target { result, .. }| (result, Form::Weights));
                let thin = targets.iter().filter(|target| is_thin(&graph.matrices[target.id.0]));
                let partials = thin.map(|target| (target.result, Form::Partials));
                let results = targets.iter().map(|&Target { result, .. }| (result, Form::Floats)).chain(partials);
                let used = targets.iter().map(form).chain(routing).chain(exported).chain(expanded).chain(results);
                used.chain(row_op.into_iter().flat_map(read_by)).collect()
            }
            FusedOp::Attend { result } => {
                // Layers that read one ring share its staging buffer.
                let layer = graph.layer(result);
                let kv_staging = (layer.ring.map_or(result, |_| layer.owner), Form::KvStaging);
                let own = [Form::Queries, Form::Vectors, Form::States].map(|form| (result, form));
                [&floats(graph.ops[result.0].inputs())[..], &own, &[kv_staging]].concat()
            }
            FusedOp::Alone { result } => {
                let op = &graph.ops[result.0];
                let forms = if matches!(op, Op::Shortlist(_)) { &[Form::Partials] } else { sparse::forms(op) };
                let own = forms.iter().map(|&form| (result, form));
                // A fold writes attention's result.
                let written = Some(result).filter(|_| !op.starts_layer());
                floats(op.inputs().into_iter().chain(written).collect()).into_iter().chain(own).collect()
            }
            FusedOp::Remember { result } => match graph.ops[result.0] {
                Op::AttendSparse(_) => vec![(result, Form::Lines)],
                op => floats(op.inputs()),
            },
            FusedOp::Recur { result, .. } => {
                [floats(graph.ops[result.0].inputs()), vec![(result, Form::Prepared), (result, Form::Floats)]].concat()
            }
            FusedOp::Send { input: value, .. } | FusedOp::Receive { result: value, .. } => floats(vec![value]),
            FusedOp::Export { input, .. } => floats(vec![input]),
            FusedOp::Route { result } => {
                let router_input = graph.router(result).map(|router| router.input);
                floats(graph.ops[result.0].inputs().into_iter().chain([result]).chain(router_input).collect())
            }
        };
        fused_op.results().iter().for_each(|result| written[result.0] = time);
        for (value, form) in used {
            let first = if value == Graph::INPUT { 0 } else { written[value.0] };
            lives.entry((value.0, form)).or_insert(Lifetime { first, last: time }).last = time;
        }
    }
    // A thin matrix's groups may be summed beside the next row op.
    let thin: Vec<usize> = lives.keys().filter(|(_, form)| *form == Form::Partials).map(|&(value, _)| value).collect();
    for buffer in thin.into_iter().flat_map(|value| [(value, Form::Partials), (value, Form::Floats)]) {
        lives.entry(buffer).and_modify(|life| life.last = life.last.max(life.first + 1));
    }
    let Value(logits) = graph.logits();
    lives.entry((logits, Form::Floats)).or_insert(Lifetime { first: written[logits], last: 0 }).last = fused_ops.len();
    lives
}

fn bytes(graph: &Graph, limits: Limits, value: Value, form: Form) -> usize {
    let shape = graph.shape(value);
    let rows = shape.rows.count(limits.tokens, limits.outputs);
    if let Some(bytes) = sparse::bytes(graph, limits, &graph.ops[value.0], form) {
        return bytes;
    }
    let parts = graph.encoded_parts(value);
    let groups = parts * (shape.width / parts).div_ceil(GROUP);
    match (form, graph.ops[value.0]) {
        (Form::Lengths, _) => 0,
        (Form::Int8, _) => rows * groups * 320, // as common.glsl lays them out
        (Form::Halves, _) => rows * groups * 544,
        (Form::Addresses, _) => rows * size_of::<u64>(),
        (Form::Weights, Op::MatMul { matrix, .. }) => {
            let Matrix { kind, columns, .. } = graph.matrices[matrix.0];
            graph.matrices[matrix.0].strips() * layout::strip_bytes(kind, columns)
        }
        (Form::Queries, Op::Attend(layer)) => rows * layer.heads.queries * layer.heads.size * 2,
        (Form::Partials, Op::MatMul { matrix, .. }) => {
            rows.min(SMALL_STEP) * graph.matrices[matrix.0].columns.div_ceil(GROUP) * shape.width * 4
        }
        (Form::Partials, Op::Shortlist(_)) => rows * Shortlist::BUCKETS * 8,
        (Form::Queries, _) => rows * shape.width * 2,
        (Form::Prepared, Op::Recur(net)) => {
            let lines = prepared_lines(&net) * net.heads.keys * net.heads.key_size;
            rows * (lines + 2 * net.heads.values).next_multiple_of(4) * 4
        }
        (Form::Vectors, _) => batch::result_slots(limits) * shape.width * 4,
        (Form::States, Op::Attend(attention)) => batch::result_slots(limits) * attention.heads.queries * 8,
        (Form::KvStaging, Op::Attend(layer)) => {
            layer.bytes()
                * layer.ring.map_or(2 * limits.kv_offload.staging_pages, |_| RingStep::staging_rows(limits.tokens))
        }
        (Form::List, Op::Route { logits, .. }) => tile_room(rows, graph.shape(logits).width, MIN_TILE) * 16 + rows * 4,
        _ => rows * shape.width * 4,
    }
}

/// How many lines a recurrent layer prepares for each key head and token: the query and the key, and where each channel
/// has a decay, the decays and the decayed key.
pub fn prepared_lines(net: &Recurrence) -> usize {
    if net.decays() > 1 { 4 } else { 2 }
}

/// The fewest slots that a tile of a routed matrix is made for.
pub const MIN_TILE: usize = 8;

/// The most tiles that `slots` can make, as each expert's last may be part empty.
pub fn tile_room(slots: usize, experts: usize, tile: usize) -> usize {
    slots / tile + experts.min(slots)
}
