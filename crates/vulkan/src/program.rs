//! A graph as the GPU runs it: operations fused into stages, and their buffers laid out in scratch memory.

use std::collections::{BTreeMap, BTreeSet};

use outcore_formats::BlockType;
use outcore_ops::layout::{self, GROUP, SEGMENT, STRIP};
use outcore_ops::scratch::{self, Buffer};
use outcore_ops::{Attention, Graph, Heads, Limits, Matrix, MatrixId, Needs, Norm, Op, Place, Rows, Value};

use crate::Features;
use crate::batch::{self, Tables};
use crate::directory::Routing;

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
    /// And its two bays of history.
    Bays,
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

/// Where a pass over rows gets them.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    Load(Value),
    Pick(Value),
    Gate {
        gate: Value,
        up: Value,
    },
    Mix {
        input: Value,
        routing: Value,
    },
    /// Finishes the attention whose result this is.
    Fold {
        result: Value,
        head_size: usize,
    },
}

/// One pass over rows: a source, then perhaps a residual sum, then perhaps a norm.
#[derive(Clone, Copy, Debug)]
pub struct RowPass {
    pub source: Source,
    pub add: Option<(Value, f32)>,
    /// With the value before the norm, if something else reads that.
    pub norm: Option<(Norm, Option<Value>)>,
    pub result: Value,
}

/// Matrices with one input, which run side by side.
#[derive(Clone, Debug)]
pub struct Product {
    pub input: Value,
    pub routing: Option<Value>,
    pub targets: Vec<(MatrixId, Value)>,
}

#[derive(Clone, Debug)]
pub enum Stage {
    Rows(RowPass),
    Project(Product),
    Attend { attention: Attention, result: Value },
    Route { logits: Value, result: Value },
}

pub struct Program {
    pub stages: Vec<Stage>,
    /// Offsets in scratch memory.
    buffers: BTreeMap<(usize, Form), usize>,
    /// Where the batch's tables and the experts' are, at the start of both scratch and exchange memory.
    pub tables: Tables,
    pub routing: Routing,
    /// Offsets in exchange memory.
    pub embeddings: usize,
    pub logits: usize,
    pub cpu_input: usize,
    pub cpu_results: usize,
    /// Where the host puts pages from disk.
    pub ram_bay: usize,
    pub needs: Needs,
}

impl Program {
    pub fn new(graph: &Graph, limits: Limits, features: Features) -> Self {
        let stages = fuse(graph, features);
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
        let (embeddings, logits) = (fixed, fixed + floats(Graph::INPUT));
        let helped = |value: Value| {
            let shape = graph.shape(value);
            let rows = shape.rows.count(limits.helped, limits.helped.min(limits.outputs));
            (rows * shape.width.next_multiple_of(STRIP) * 4).next_multiple_of(Place::GRANULE)
        };
        let products =
            || stages.iter().filter_map(|stage| if let Stage::Project(it) = stage { Some(it) } else { None });
        let cpu_input = logits + floats(graph.logits());
        // For attention, the CPU takes prepared queries, and gives vectors and then states.
        let attending = |bytes: &dyn Fn(Heads) -> usize| {
            let sizes = graph.attentions().filter(|_| limits.far.helped > 0).map(|layer| bytes(layer.heads));
            sizes.max().unwrap_or(0).next_multiple_of(Place::GRANULE)
        };
        let queries = attending(&|heads| limits.far.helped * heads.queries * heads.size * 2);
        let rows = batch::bucket(batch::result_slots(limits).min(limits.far.helped * limits.context.div_ceil(SEGMENT)));
        let attended = attending(&|heads| rows * heads.queries * (heads.size + 2) * 4);
        let cpu_results = cpu_input + products().map(|product| helped(product.input)).fold(queries, usize::max);
        let results = products().map(|product| product.targets.iter().map(|&(_, result)| helped(result)).sum());
        let ram_bay = cpu_results + results.fold(attended, usize::max);
        let exchange = ram_bay + usize::from(limits.far.spills) * limits.far.bay_pages * graph.layer_page_bytes();
        let needs = Needs { scratch: fixed + packed, exchange };
        Self { stages, buffers, tables, routing, embeddings, logits, cpu_input, cpu_results, ram_bay, needs }
    }

    /// Where a value is kept in some form, if anything reads it so.
    pub fn offset(&self, value: Value, form: Form) -> Option<usize> {
        self.buffers.get(&(value.0, form)).copied()
    }
}

fn fuse(graph: &Graph, features: Features) -> Vec<Stage> {
    let mut readers = vec![0; graph.ops.len()];
    graph.ops.iter().flat_map(Op::inputs).for_each(|value| readers[value.0] += 1);
    let encoded: BTreeSet<usize> = (graph.ops.iter())
        .filter_map(|op| match op {
            Op::Project { input, matrix, .. } => {
                Some((input.0, Form::taken_by(graph.matrices[matrix.0].kind, features)))
            }
            _ => None,
        })
        .filter_map(|(input, form)| (form != Form::Floats).then_some(input))
        .collect();

    let mut stages = Vec::new();
    for (index, op) in graph.ops.iter().enumerate() {
        let result = Value(index);
        let pass = |source| RowPass { source, add: None, norm: None, result };
        let open = |pass: &RowPass, value: Value| {
            let closed = pass.norm.is_some() || matches!(pass.source, Source::Fold { .. });
            pass.result == value && !closed && !encoded.contains(&value.0)
        };
        match (*op, stages.last_mut()) {
            (Op::Input, _) => {}
            (Op::Add { base, delta, scale }, Some(Stage::Rows(last)))
                if open(last, delta) && last.add.is_none() && readers[delta.0] == 1 =>
            {
                *last = RowPass { add: Some((base, scale)), result, ..*last };
            }
            (Op::Add { base, delta, scale }, _) => {
                stages.push(Stage::Rows(RowPass { add: Some((base, scale)), ..pass(Source::Load(delta)) }));
            }
            (Op::Norm { input, norm }, Some(Stage::Rows(last))) if open(last, input) => {
                *last = RowPass { norm: Some((norm, (readers[input.0] > 1).then_some(input))), result, ..*last };
            }
            (Op::Norm { input, norm }, _) => {
                stages.push(Stage::Rows(RowPass { norm: Some((norm, None)), ..pass(Source::Load(input)) }));
            }
            (Op::Project { input, matrix, routing }, Some(Stage::Project(last)))
                if (input, routing) == (last.input, last.routing) =>
            {
                last.targets.push((matrix, result));
            }
            (Op::Project { input, matrix, routing }, _) => {
                stages.push(Stage::Project(Product { input, routing, targets: vec![(matrix, result)] }));
            }
            (Op::Attend(attention), _) => {
                let fold = Source::Fold { result, head_size: attention.heads.size };
                stages.extend([Stage::Attend { attention, result }, Stage::Rows(pass(fold))]);
            }
            (Op::Route { logits, .. }, _) => stages.push(Stage::Route { logits, result }),
            (Op::Gate { gate, up }, _) => stages.push(Stage::Rows(pass(Source::Gate { gate, up }))),
            (Op::Mix { input, routing }, _) => stages.push(Stage::Rows(pass(Source::Mix { input, routing }))),
            (Op::Pick { input }, _) => stages.push(Stage::Rows(pass(Source::Pick(input)))),
        }
        // Only a pass over rows encodes.
        if encoded.contains(&index) && matches!(op, Op::Input | Op::Project { .. }) {
            stages.push(Stage::Rows(pass(Source::Load(result))));
        }
    }
    stages
}

/// For each buffer that is needed, the stage that writes it and the last that reads it. The CPU takes its
/// inputs as floats.
fn lives(
    graph: &Graph,
    stages: &[Stage],
    features: Features,
    limits: Limits,
) -> BTreeMap<(usize, Form), (usize, usize)> {
    const ROUTING: [Form; 3] = [Form::Floats, Form::Addresses, Form::List];
    let mut written = vec![0; graph.ops.len()];
    let mut lives = BTreeMap::new();
    for (time, stage) in stages.iter().enumerate() {
        let floats = |values: &[Value]| values.iter().map(|&value| (value, Form::Floats)).collect::<Vec<_>>();
        let (mut used, results) = match *stage {
            Stage::Rows(RowPass { source, add, norm, result }) => {
                let mut used = match source {
                    Source::Load(input) | Source::Pick(input) => floats(&[input]),
                    Source::Gate { gate: a, up: b } | Source::Mix { input: a, routing: b } => floats(&[a, b]),
                    Source::Fold { result, .. } => vec![(result, Form::Vectors), (result, Form::States)],
                };
                used.extend(add.map(|(base, _)| (base, Form::Floats)));
                (used, [result].into_iter().chain(norm.and_then(|(_, kept)| kept)).collect())
            }
            Stage::Project(Product { input, routing, ref targets }) => {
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
                let used = targets.iter().map(form).chain(routing).chain(exported).chain(expanded);
                (used.collect(), targets.iter().map(|(_, result)| *result).collect())
            }
            Stage::Attend { attention: Attention { query, key, value, .. }, result } => {
                let own = [Form::Queries, Form::Vectors, Form::States, Form::Bays].map(|form| (result, form));
                ([&floats(&[query, key, value])[..], &own].concat(), vec![result])
            }
            Stage::Route { logits, result } => (floats(&[logits]), vec![result]),
        };
        results.iter().for_each(|result| written[result.0] = time);
        if !matches!(stage, Stage::Rows(_) | Stage::Attend { .. }) {
            used.extend(floats(&results));
        }
        // A pass may run inside the product that takes its result.
        let inline =
            matches!(stages[time..], [Stage::Rows(pass), Stage::Project(ref next), ..] if next.input == pass.result);
        for (value, form) in used {
            let first = if value == Graph::INPUT { 0 } else { written[value.0] };
            lives.entry((value.0, form)).or_insert((first, time)).1 = time + usize::from(inline);
        }
    }
    lives.entry((graph.logits().0, Form::Floats)).or_insert((written[graph.logits().0], 0)).1 = stages.len();
    lives
}

fn bytes(graph: &Graph, limits: Limits, value: Value, form: Form) -> usize {
    let shape = graph.shape(value);
    let (rows, groups) = (shape.rows.count(limits.tokens, limits.outputs), shape.width.div_ceil(GROUP));
    match (form, graph.ops[value.0]) {
        (Form::Int8, _) => rows * groups * 320, // as common.glsl lays them out
        (Form::Halves, _) => rows * groups * 544,
        (Form::Addresses, _) => rows * size_of::<u64>(),
        (Form::Weights, Op::Project { matrix, .. }) => {
            let Matrix { kind, columns, .. } = graph.matrices[matrix.0];
            graph.matrices[matrix.0].strips() * layout::strip_bytes(kind, columns)
        }
        (Form::Queries, _) => rows * shape.width * 2,
        (Form::Vectors, _) => batch::result_slots(limits) * shape.width * 4,
        (Form::States, Op::Attend(attention)) => batch::result_slots(limits) * attention.heads.queries * 8,
        (Form::Bays, Op::Attend(attention)) => 2 * limits.far.bay_pages * attention.bytes(),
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
