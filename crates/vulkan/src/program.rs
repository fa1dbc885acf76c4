//! A graph as the GPU runs it: operations fused into stages, and their buffers laid out in scratch memory.

use std::collections::{BTreeMap, BTreeSet};

use outcore_formats::BlockType;
use outcore_ops::layout::GROUP;
use outcore_ops::scratch::{self, Buffer};
use outcore_ops::{Attention, Graph, Limits, MatrixId, Needs, Norm, Op, Place, Value};

use crate::Features;
use crate::batch::{self, Tables};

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
    /// Of a routing: its slots sorted by expert.
    List,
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

#[derive(Clone, Debug)]
pub enum Stage {
    Rows(RowPass),
    /// Matrices with one input, which run side by side.
    Project {
        input: Value,
        routing: Option<Value>,
        targets: Vec<(MatrixId, Value)>,
    },
    Attend {
        attention: Attention,
        result: Value,
    },
    Route {
        logits: Value,
        result: Value,
    },
}

pub struct Program {
    pub stages: Vec<Stage>,
    /// Offsets in scratch memory.
    buffers: BTreeMap<(usize, Form), usize>,
    /// The offset in scratch memory of each routed matrix's table of addresses.
    pub expert_tables: BTreeMap<usize, usize>,
    /// Where the batch's tables are, at the start of both scratch and exchange memory.
    pub tables: Tables,
    /// Offsets in exchange memory.
    pub embeddings: usize,
    pub logits: usize,
    pub needs: Needs,
}

impl Program {
    pub fn new(graph: &Graph, limits: Limits, features: Features) -> Self {
        let stages = fuse(graph, features);
        let tables = Tables::new(graph, limits);
        let (mut expert_tables, mut fixed) = (BTreeMap::new(), tables.bytes);
        for op in &graph.ops {
            if let Op::Project { matrix, routing: Some(_), .. } = op {
                expert_tables.insert(matrix.0, fixed);
                fixed += (graph.matrices[matrix.0].stack * size_of::<u64>()).next_multiple_of(Place::GRANULE);
            }
        }
        let lives = lives(graph, &stages, features);
        let buffer = |(&(value, form), &(first, last))| Buffer {
            bytes: bytes(graph, limits, Value(value), form),
            life: first..=last,
        };
        let (offsets, packed) = scratch::pack(&lives.iter().map(buffer).collect::<Vec<_>>());
        let buffers = lives.into_keys().zip(offsets.into_iter().map(|offset| fixed + offset)).collect();

        let floats = |value| bytes(graph, limits, value, Form::Floats).next_multiple_of(Place::GRANULE);
        let (embeddings, logits) = (tables.bytes, tables.bytes + floats(Graph::INPUT));
        let needs = Needs { scratch: fixed + packed, exchange: logits + floats(graph.logits()) };
        Self { stages, buffers, expert_tables, tables, embeddings, logits, needs }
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
        let open =
            |pass: &RowPass, value: Value| pass.result == value && pass.norm.is_none() && !encoded.contains(&value.0);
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
            (Op::Project { input, matrix, routing }, Some(Stage::Project { input: shared, routing: by, targets }))
                if (input, routing) == (*shared, *by) =>
            {
                targets.push((matrix, result));
            }
            (Op::Project { input, matrix, routing }, _) => {
                stages.push(Stage::Project { input, routing, targets: vec![(matrix, result)] });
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

/// For each buffer that is needed, the stage that writes it and the last that reads it.
fn lives(graph: &Graph, stages: &[Stage], features: Features) -> BTreeMap<(usize, Form), (usize, usize)> {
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
            Stage::Project { input, routing, ref targets } => {
                let form =
                    |(matrix, _): &(MatrixId, _)| (input, Form::taken_by(graph.matrices[matrix.0].kind, features));
                let routing = routing.into_iter().flat_map(|routing| [(routing, Form::Floats), (routing, Form::List)]);
                (targets.iter().map(form).chain(routing).collect(), targets.iter().map(|(_, result)| *result).collect())
            }
            Stage::Attend { attention: Attention { query, key, value, .. }, result } => {
                let own = [Form::Queries, Form::Vectors, Form::States].map(|form| (result, form));
                ([&floats(&[query, key, value])[..], &own].concat(), vec![result])
            }
            Stage::Route { logits, result } => (floats(&[logits]), vec![result]),
        };
        results.iter().for_each(|result| written[result.0] = time);
        if !matches!(stage, Stage::Rows(_) | Stage::Attend { .. }) {
            used.extend(floats(&results));
        }
        for (value, form) in used {
            let first = if value == Graph::INPUT { 0 } else { written[value.0] };
            lives.entry((value.0, form)).or_insert((first, time)).1 = time;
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
        (Form::Queries, _) => rows * shape.width * 2,
        (Form::Vectors, _) => batch::result_slots(limits) * shape.width * 4,
        (Form::States, Op::Attend(attention)) => batch::result_slots(limits) * attention.heads.queries * 8,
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
