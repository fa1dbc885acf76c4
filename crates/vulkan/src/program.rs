//! A graph as the GPU runs it: its stages, and their buffers laid out in scratch memory.

use std::collections::BTreeMap;

use outcore_formats::BlockType;
use outcore_ops::layout::{self, GROUP, SEGMENT, STRIP};
use outcore_ops::scratch::{self, Buffer};
use outcore_ops::{Graph, Heads, Lap, Limits, Matrix, MatrixId, Needs, Op, Place, Rows, Value};

use crate::Features;
use crate::batch::{self, Tables};
use crate::directory::Routing;
use crate::stages::{Product, RowPass, Source, Stage};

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
    /// And its two bays of history, or the bay of its ring.
    Bays,
    /// Of a delta net's result: its queries, keys and rates, as `recur.comp` lays them out.
    Prepared,
    /// Of a routing: where each slot's expert is, and its slots sorted by expert.
    Addresses,
    List,
    /// Of the result of a packed dense matrix: that matrix, unpacked.
    Weights,
}

/// From this many rows on, a packed dense matrix is unpacked once, before it is used.
pub const EXPANDING_ROWS: usize = 256;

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
    /// In groups, whose members need nothing of each other.
    pub stages: Vec<Vec<Stage>>,
    /// Offsets in scratch memory.
    buffers: BTreeMap<(usize, Form), usize>,
    /// Where the batch's tables and the experts' are, at the start of both scratch and exchange memory.
    pub tables: Tables,
    pub routing: Routing,
    /// Offsets in exchange memory. What is exported ends at the logits.
    pub embeddings: usize,
    pub logits: usize,
    pub cpu_input: usize,
    pub cpu_results: usize,
    /// Where the host puts pages from disk.
    pub ram_bay: usize,
    pub needs: Needs,
}

impl CompiledGraph {
    pub fn new(graph: &Graph, limits: Limits, features: Features) -> Self {
        let stages = crate::stages::of(graph, features);
        let tables = Tables::new(graph, limits);
        let routing = Routing::new(graph.expert_layers(), limits, tables.bytes);
        let (fixed, lives) = (routing.end, lives(graph, &stages, features, limits));
        let buffer = |(&(value, form), &(first, last))| Buffer {
            bytes: bytes(graph, limits, Value(value), form),
            life: first..=last,
        };
        let (offsets, packed) = scratch::pack(&lives.iter().map(buffer).collect::<Vec<_>>());
        let buffers = lives.into_keys().zip(offsets.into_iter().map(|offset| fixed + offset)).collect();

        let floats = |value| bytes(graph, limits, value, Form::Floats).next_multiple_of(Place::GRANULE);
        let (embeddings, logits) = (fixed, fixed + floats(Graph::INPUT) + graph.exported().map_or(0, floats));
        let helped = |value: Value| {
            let shape = graph.shape(value);
            let rows = shape.rows.count(limits.helped, limits.helped.min(limits.outputs));
            (rows * shape.width.next_multiple_of(STRIP) * 4).next_multiple_of(Place::GRANULE)
        };
        let products =
            || stages.iter().flatten().filter_map(|stage| if let Stage::Project(it) = stage { Some(it) } else { None });
        let cpu_input = logits + floats(graph.logits());
        // For attention, the CPU takes prepared queries, and gives vectors and then states.
        let attending = |bytes: &dyn Fn(Heads) -> usize| {
            let sizes = graph.full_attentions().filter(|_| limits.far.helped > 0).map(|layer| bytes(layer.heads));
            sizes.max().unwrap_or(0).next_multiple_of(Place::GRANULE)
        };
        let queries = attending(&|heads| limits.far.helped * heads.queries * heads.size * 2);
        let rows = batch::bucket(batch::result_slots(limits).min(limits.far.helped * limits.context.div_ceil(SEGMENT)));
        let attended = attending(&|heads| rows * heads.queries * (heads.size + 2) * 4);
        let cpu_results = cpu_input + products().map(|product| helped(product.input)).fold(queries, usize::max);
        let results = products().map(|product| product.targets.iter().map(|&(_, result)| helped(result)).sum());
        let ram_bay = cpu_results + results.fold(attended, usize::max);
        let exchange = ram_bay + usize::from(limits.far.spills) * limits.far.staging_pages * graph.layer_page_bytes();
        let needs = Needs { scratch: fixed + packed, exchange };
        Self { stages, buffers, tables, routing, embeddings, logits, cpu_input, cpu_results, ram_bay, needs }
    }

    /// Where a value is kept in some form, if anything reads it so.
    pub fn offset(&self, value: Value, form: Form) -> Option<usize> {
        self.buffers.get(&(value.0, form)).copied()
    }
}

/// For each buffer that is needed, the time at which it is written and the last at which it is read. The CPU takes its
/// inputs as floats.
fn lives(
    graph: &Graph,
    stages: &[Vec<Stage>],
    features: Features,
    limits: Limits,
) -> BTreeMap<(usize, Form), (usize, usize)> {
    const ROUTING: [Form; 3] = [Form::Floats, Form::Addresses, Form::List];
    let mut written = vec![0; graph.ops.len()];
    let mut lives = BTreeMap::new();
    for (time, stage) in stages.iter().enumerate().flat_map(|(time, stages)| stages.iter().map(move |it| (time, it))) {
        let floats = |values: Vec<Value>| values.into_iter().map(|value| (value, Form::Floats)).collect::<Vec<_>>();
        let read_by = |pass: RowPass| match pass.source {
            Source::Fold => vec![(pass.result, Form::Vectors), (pass.result, Form::States)],
            _ => floats(pass.inputs()),
        };
        let used = match *stage {
            Stage::Rows(pass) => read_by(pass),
            Stage::Project(Product { input, pass, routing, ref targets }) => {
                let form =
                    |(matrix, _): &(MatrixId, _)| (input, Form::taken_by(graph.matrices[matrix.0].kind, features));
                let routing = routing.into_iter().flat_map(|routing| ROUTING.map(|form| (routing, form)));
                let exported = (limits.helped > 0 && !matches!(graph.shape(input).rows, Rows::Slots(_)))
                    .then_some((input, Form::Floats));
                let expands = |&&(matrix, result): &&(MatrixId, Value)| {
                    let (matrix, rows) = (&graph.matrices[matrix.0], graph.shape(result).rows);
                    matrix.packing.is_some() && rows == Rows::Tokens && limits.tokens >= EXPANDING_ROWS
                };
                let expanded = targets.iter().filter(expands).map(|&(_, result)| (result, Form::Weights));
                let results = targets.iter().map(|&(_, result)| (result, Form::Floats));
                let used = targets.iter().map(form).chain(routing).chain(exported).chain(expanded).chain(results);
                used.chain(pass.into_iter().flat_map(read_by)).collect()
            }
            Stage::Attend { result } => {
                // Layers that read one ring share its bay.
                let layer = graph.layer(result);
                let bays = (layer.ring.map_or(result, |_| layer.owner), Form::Bays);
                let own = [Form::Queries, Form::Vectors, Form::States].map(|form| (result, form));
                [&floats(graph.ops[result.0].inputs())[..], &own, &[bays]].concat()
            }
            Stage::Recur { result, .. } => {
                [floats(graph.ops[result.0].inputs()), vec![(result, Form::Prepared), (result, Form::Floats)]].concat()
            }
            Stage::Route { result } => floats([graph.ops[result.0].inputs(), vec![result]].concat()),
        };
        stage.results().iter().for_each(|result| written[result.0] = time);
        for (value, form) in used {
            let first = if value == Graph::INPUT { 0 } else { written[value.0] };
            lives.entry((value.0, form)).or_insert((first, time)).1 = time;
        }
    }
    for Value(given) in graph.exported().into_iter().chain([graph.logits()]) {
        lives.entry((given, Form::Floats)).or_insert((written[given], 0)).1 = stages.len();
    }
    lives
}

fn bytes(graph: &Graph, limits: Limits, value: Value, form: Form) -> usize {
    let shape = graph.shape(value);
    let (rows, groups) = (shape.rows.count(limits.tokens, limits.outputs), shape.width.div_ceil(GROUP));
    match (form, graph.ops[value.0]) {
        (Form::Int8, _) => rows * groups * 320, // as common.glsl lays them out
        (Form::Halves, _) => rows * groups * 544,
        (Form::Addresses, _) => rows * size_of::<u64>(),
        (Form::Weights, Op::MatMul { matrix, .. }) => {
            let Matrix { kind, columns, .. } = graph.matrices[matrix.0];
            graph.matrices[matrix.0].strips() * layout::strip_bytes(kind, columns)
        }
        (Form::Queries, _) => rows * shape.width * 2,
        (Form::Prepared, Op::Recur(net)) => {
            rows * (2 * (net.key_heads * net.size + net.value_heads)).next_multiple_of(4) * 4
        }
        (Form::Vectors, _) => batch::result_slots(limits) * shape.width * 4,
        (Form::States, Op::Attend(attention)) => batch::result_slots(limits) * attention.heads.queries * 8,
        (Form::Bays, Op::Attend(layer)) => {
            layer.bytes() * layer.ring.map_or(2 * limits.far.staging_pages, |_| Lap::bay_rows(limits.tokens))
        }
        (Form::List, Op::Route { logits, .. }) => tile_room(rows, graph.shape(logits).width, MIN_TILE) * 16 + rows * 4,
        _ => rows * shape.width * 4,
    }
}

/// The fewest slots that a tile of a routed matrix is made for.
pub const MIN_TILE: usize = 8;

/// The most tiles that `slots` can make, as each expert's last may be part empty.
pub fn tile_room(slots: usize, experts: usize, tile: usize) -> usize {
    slots / tile + experts.min(slots)
}
