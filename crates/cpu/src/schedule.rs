//! Cuts a graph into stages, between which threads meet, and lays out the buffers that the stages pass on.

use std::collections::BTreeMap;

use outcore_ops::layout::SEGMENT;
use outcore_ops::scratch::{self, Buffer};
use outcore_ops::{Attention, DeltaNet, Graph, Lap, Limits, MatrixId, Needs, Op, Place, Rows, Value};

use crate::kernels::{Form, Kernels, LINE};

/// In a step of at most this many tokens, threads share each head's history by segments.
pub const SPLIT_TOKENS: usize = 4;

pub enum Stage {
    /// Jobs that run one after another on each row.
    Rows {
        rows: Rows,
        jobs: Vec<RowJob>,
    },
    /// Projections of one input.
    Project {
        input: Value,
        routing: Option<Value>,
        outputs: Vec<(MatrixId, Value)>,
    },
    Attend {
        layer: Attention,
        output: Value,
    },
    Recur {
        net: DeltaNet,
        output: Value,
    },
}

#[derive(Clone, Copy)]
pub enum RowJob {
    /// The operation that writes this value.
    Compute(Value),
    Encode(Value, Form),
}

/// A buffer in the scratch extent.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Item {
    Value(usize),
    Encoded(usize, Form),
    /// The segments' results of the attention that writes this value.
    Segments(usize),
    /// Its states between two windows of history.
    Folds(usize),
    /// Its part of pages on disk; or with a window, of those that wait to enter the ring.
    Bay(usize),
}

impl Item {
    /// Layers that read one ring share its bay.
    pub fn bay(layer: &Attention, output: Value) -> Self {
        Self::Bay(layer.ring.map_or(output, |_| layer.owner).0)
    }
}

pub struct Schedule {
    pub stages: Vec<Stage>,
    pub scratch: BTreeMap<Item, usize>,
    /// Offsets in the exchange extent, which starts with the embeddings. What is exported ends at the logits.
    pub rotations: usize,
    pub logits: usize,
    pub needs: Needs,
}

impl Schedule {
    pub fn new(graph: &Graph, limits: Limits, kernels: &dyn Kernels) -> Self {
        let stages = stages(graph);
        let rows = |value: usize| graph.values[value].rows.count(limits.tokens, limits.outputs);
        let value_bytes = |value: usize| rows(value) * graph.values[value].width * size_of::<f32>();
        let bytes = |item: Item| match item {
            Item::Value(value) => value_bytes(value),
            Item::Encoded(value, form) => rows(value) * encoded_row_bytes(kernels, form, graph.values[value].width),
            Item::Segments(value) => {
                let (size, width) = (graph.layer(Value(value)).heads.size, graph.values[value].width);
                let heads = limits.tokens.min(SPLIT_TOKENS) * width / size;
                heads * limits.context.div_ceil(SEGMENT) * segment_floats(size) * size_of::<f32>()
            }
            Item::Folds(value) => 2 * value_bytes(value) / graph.layer(Value(value)).heads.size,
            Item::Bay(value) => {
                let layer = graph.layer(Value(value));
                layer.bytes() * layer.ring.map_or(limits.far.staging_pages, |_| Lap::bay_rows(limits.tokens))
            }
        };

        let mut buffers = BTreeMap::new();
        for (index, stage) in stages.iter().enumerate() {
            for item in stage.items(graph) {
                let buffer = buffers.entry(item).or_insert(Buffer { bytes: bytes(item), life: index..=index });
                buffer.life = *buffer.life.start()..=index;
            }
        }
        for exchanged in [Graph::INPUT, graph.logits()].into_iter().chain(graph.exported()) {
            buffers.remove(&Item::Value(exchanged.0));
        }
        let (items, buffers): (Vec<Item>, Vec<Buffer>) = buffers.into_iter().unzip();
        let (offsets, scratch) = scratch::pack(&buffers);

        let rotations = value_bytes(Graph::INPUT.0).next_multiple_of(Place::GRANULE);
        let floats = limits.tokens * (graph.rotation_width() + graph.exported_width());
        let logits = (rotations + floats * size_of::<f32>()).next_multiple_of(Place::GRANULE);
        let needs = Needs { scratch, exchange: logits + value_bytes(graph.logits().0) };
        Self { stages, scratch: items.into_iter().zip(offsets).collect(), rotations, logits, needs }
    }
}

/// An odd number of cache lines, so that the rows which a kernel reads side by side fall in different sets.
pub fn encoded_row_bytes(kernels: &dyn Kernels, form: Form, width: usize) -> usize {
    (kernels.encoded_bytes(form, width).div_ceil(LINE) | 1) * LINE
}

/// One head's result over one segment: its vector, its maximum and its sum.
pub fn segment_floats(head_size: usize) -> usize {
    head_size + 2
}

fn stages(graph: &Graph) -> Vec<Stage> {
    let mut stages = Vec::new();
    let mut encoded = Vec::new();
    for (index, op) in graph.ops.iter().enumerate() {
        let output = Value(index);
        match *op {
            Op::Input => {}
            Op::Attend(layer) => stages.push(Stage::Attend { layer, output }),
            Op::Recur(net) => stages.push(Stage::Recur { net, output }),
            Op::Route { .. } => push_job(&mut stages, Rows::Tokens, RowJob::Compute(output)),
            Op::MatMul { input, matrix, routing } => {
                let joins = |stage: &mut Stage| matches!(stage, Stage::Project { input: a, routing: b, .. } if (*a, *b) == (input, routing));
                let mut outputs = match stages.pop_if(joins) {
                    Some(Stage::Project { outputs, .. }) => outputs,
                    _ => Vec::new(),
                };
                let form = Form::of(graph.matrices[matrix.0].kind);
                if let Some(form) = form.filter(|&form| !encoded.contains(&(input, form))) {
                    encoded.push((input, form));
                    push_job(&mut stages, graph.shape(input).rows, RowJob::Encode(input, form));
                }
                outputs.push((matrix, output));
                stages.push(Stage::Project { input, routing, outputs });
            }
            _ => push_job(&mut stages, graph.shape(output).rows, RowJob::Compute(output)),
        }
    }
    stages
}

fn push_job(stages: &mut Vec<Stage>, rows: Rows, job: RowJob) {
    match stages.last_mut() {
        Some(Stage::Rows { rows: same, jobs }) if *same == rows => jobs.push(job),
        _ => stages.push(Stage::Rows { rows, jobs: vec![job] }),
    }
}

impl Stage {
    /// The buffers that this stage reads or writes.
    fn items(&self, graph: &Graph) -> Vec<Item> {
        let item = |value: Value| Item::Value(value.0);
        let touched = |output: Value| graph.ops[output.0].inputs().into_iter().chain([output]).map(item);
        match self {
            Self::Rows { jobs, .. } => (jobs.iter())
                .flat_map(|job| match *job {
                    RowJob::Compute(output) => touched(output).collect(),
                    RowJob::Encode(value, form) => vec![item(value), Item::Encoded(value.0, form)],
                })
                .collect(),
            Self::Project { input, routing, outputs } => {
                let source = |matrix: MatrixId| {
                    Form::of(graph.matrices[matrix.0].kind).map_or(item(*input), |form| Item::Encoded(input.0, form))
                };
                let matrices = outputs.iter().flat_map(|&(matrix, output)| [source(matrix), item(output)]);
                matrices.chain(routing.map(item)).collect()
            }
            Self::Attend { layer, output } => {
                let own = [Item::Segments(output.0), Item::Folds(output.0), Item::bay(layer, *output)];
                touched(*output).chain(own).collect()
            }
            Self::Recur { output, .. } => touched(*output).collect(),
        }
    }

    /// What a profile calls this stage.
    pub fn name(&self, graph: &Graph) -> String {
        let mut parts: Vec<String> = match self {
            Self::Attend { .. } => vec!["attend".into()],
            Self::Recur { .. } => vec!["recur".into()],
            Self::Project { routing, outputs, .. } => {
                let verb = if routing.is_some() { "experts" } else { "project" };
                outputs.iter().map(|(matrix, _)| format!("{verb} {}", graph.matrices[matrix.0].kind)).collect()
            }
            Self::Rows { jobs, .. } => jobs.iter().map(|job| job.name(graph).into()).collect(),
        };
        parts.dedup();
        parts.join(" + ")
    }
}

impl RowJob {
    fn name(self, graph: &Graph) -> &'static str {
        let Self::Compute(output) = self else { return "encode" };
        match graph.ops[output.0] {
            Op::Slice { .. } => "slice",
            Op::Bias { .. } => "bias",
            Op::Cap { .. } => "cap",
            Op::Norm { .. } => "norm",
            Op::Glu { .. } => "gate",
            Op::Route { .. } => "route",
            Op::MoeCombine { .. } => "mix",
            Op::Add { .. } => "add",
            Op::SelectRows { .. } => "pick",
            Op::Input | Op::MatMul { .. } | Op::Attend(_) | Op::Recur(_) => unreachable!("not an operation on rows"),
        }
    }
}
