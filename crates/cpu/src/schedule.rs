//! Cuts a graph into fused ops, between which threads meet, and lays out the buffers that the fused ops pass on.

use std::collections::BTreeMap;

use outcore_ops::layout::SEGMENT;
use outcore_ops::scalar::SCORED_LINES;
use outcore_ops::scratch::{self, Buffer};
use outcore_ops::{Attention, Graph, Journal, Limits, MatrixId, Needs, Op, Place, Recurrence, RingStep, Rows, Value};

use crate::kernels::{Form, Kernels, LINE};

/// The tokens that an indexer scores at once.
pub const SCORED_TOKENS: usize = 16;
/// In a step of at most this many tokens, threads share each head's KV by segments.
pub const SPLIT_TOKENS: usize = 4;

pub enum FusedOp {
    /// Jobs that run one after another on each row.
    Rows {
        rows: Rows,
        jobs: Vec<RowJob>,
    },
    /// Matrices that take one input.
    MatMul {
        input: Value,
        routing: Option<Value>,
        outputs: Vec<(MatrixId, Value)>,
    },
    Attend {
        layer: Attention,
        output: Value,
    },
    Recur {
        net: Recurrence,
        output: Value,
    },
    /// A convolution, a pool, a part of sparse attention, or a shortlist.
    Alone(Value),
}

#[derive(Clone, Copy)]
pub enum RowJob {
    /// The operation that writes this value.
    Compute(Value),
    Encode(Value, Form),
    /// Copies the value to the exported rows, from this column on.
    Export(Value, usize),
}

/// A buffer in the scratch extent.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ScratchItem {
    Value(usize),
    Encoded(usize, Form),
    /// The segments' results of the attention that writes this value.
    Segments(usize),
    /// The softmax states of the attention that writes this value, between two chunks of KV.
    Folds(usize),
    /// An attention's part of pages on disk; or with a sliding window, of the pages that wait to enter the ring.
    Staging(usize),
    /// The scores of some tokens, in the indexer that writes this value.
    Scores(usize),
    /// The step's lines of a sparse attention's sliding window.
    Lines(usize),
    /// The segments' results of some tokens, in a sparse attention.
    ListSegments(usize),
    /// A cache's part of the pages that one run has on disk, for the operation that writes this value.
    SpilledLines(usize),
}

impl ScratchItem {
    /// Layers that read one ring share its staging buffer.
    pub fn staging(layer: &Attention, output: Value) -> Self {
        Self::Staging(layer.ring.map_or(output, |_| layer.owner).0)
    }
}

pub struct Schedule {
    pub fused_ops: Vec<FusedOp>,
    /// The scratch extent starts with the journal.
    pub journal: Journal,
    pub scratch: BTreeMap<ScratchItem, usize>,
    /// Offsets in the exchange extent, which starts with the embeddings. What is exported ends at the logits.
    pub rotations: usize,
    pub logits: usize,
    pub needs: Needs,
}

impl Schedule {
    pub fn new(graph: &Graph, limits: Limits, kernels: &dyn Kernels) -> Self {
        let fused_ops = fused_ops(graph);
        let rows = |value: usize| graph.values[value].rows.count(limits.tokens, limits.outputs);
        let value_bytes = |value: usize| rows(value) * graph.values[value].width * size_of::<f32>();
        let bytes = |item: ScratchItem| match item {
            ScratchItem::Value(value) => value_bytes(value),
            ScratchItem::Encoded(value, form) => {
                rows(value) * encoded_row_bytes(kernels, form, graph.values[value].width)
            }
            ScratchItem::Segments(value) => {
                let size = graph.layer(Value(value)).heads.value_size();
                let width = graph.values[value].width;
                let heads = limits.tokens.min(SPLIT_TOKENS) * width / size;
                heads * limits.context.div_ceil(SEGMENT) * segment_floats(size) * size_of::<f32>()
            }
            ScratchItem::Folds(value) => 2 * value_bytes(value) / graph.layer(Value(value)).heads.value_size(),
            ScratchItem::Scores(value) => {
                let Op::Index(indexer) = graph.ops[value] else { unreachable!("only an indexer scores") };
                let lines = graph.line_cache(indexer.cache).lines(limits.context - 1).next_multiple_of(SCORED_LINES);
                limits.tokens.min(SCORED_TOKENS) * lines * size_of::<f32>()
            }
            ScratchItem::Lines(value) => {
                graph.ops[value].histories().iter().map(|it| limits.tokens * it.row_bytes).sum()
            }
            ScratchItem::ListSegments(value) => {
                let Op::AttendSparse(layer) = &graph.ops[value] else { unreachable!("only attention has lists") };
                let heads = limits.tokens.min(SPLIT_TOKENS) * layer.heads.queries;
                heads
                    * graph.lists(layer).segments(limits.context)
                    * segment_floats(layer.heads.size)
                    * size_of::<f32>()
            }
            ScratchItem::SpilledLines(_) => limits.spilled_line_pages() * graph.line_cache_page_bytes(),
            ScratchItem::Staging(value) => {
                let layer = graph.layer(Value(value));
                layer.bytes()
                    * layer.ring.map_or(limits.kv_offload.staging_pages, |_| RingStep::staging_rows(limits.tokens))
            }
        };

        let mut buffers = BTreeMap::new();
        for (index, fused_op) in fused_ops.iter().enumerate() {
            for item in fused_op.items(graph) {
                let buffer = buffers.entry(item).or_insert(Buffer { bytes: bytes(item), life: index..=index });
                buffer.life = *buffer.life.start()..=index;
            }
        }
        for exchanged in [Graph::INPUT, graph.logits()] {
            buffers.remove(&ScratchItem::Value(exchanged.0));
        }
        let (items, buffers): (Vec<ScratchItem>, Vec<Buffer>) = buffers.into_iter().unzip();
        let journal = Journal::new(graph, limits);
        let (offsets, packed) = scratch::pack(&buffers);
        let offsets: Vec<usize> = offsets.into_iter().map(|offset| journal.bytes + offset).collect();
        let scratch = journal.bytes + packed;

        let rotations = value_bytes(Graph::INPUT.0).next_multiple_of(Place::GRANULE);
        let floats = limits.tokens * graph.rotation_width() + graph.exported_floats(limits.tokens, limits.outputs);
        let logits = (rotations + floats * size_of::<f32>()).next_multiple_of(Place::GRANULE);
        let needs = Needs { scratch, exchange: logits + value_bytes(graph.logits().0) };
        Self { fused_ops, journal, scratch: items.into_iter().zip(offsets).collect(), rotations, logits, needs }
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

fn fused_ops(graph: &Graph) -> Vec<FusedOp> {
    let mut fused_ops = Vec::new();
    let mut encoded = Vec::new();
    let mut exports: Vec<(Value, usize)> = graph.export_columns().collect();
    for (index, op) in graph.ops.iter().enumerate() {
        let output = Value(index);
        // Matrices that run side by side stay together.
        let is_due = |(value, _): &mut (Value, usize)| value.0 < index && !op.runs_beside(&graph.ops[value.0]);
        for (value, column) in exports.extract_if(.., is_due) {
            push_job(&mut fused_ops, graph.shape(value).rows, RowJob::Export(value, column));
        }
        match *op {
            Op::Input => {}
            Op::Send { .. } | Op::Receive { .. } => unreachable!("only GPUs share a graph"),
            Op::Attend(layer) => fused_ops.push(FusedOp::Attend { layer, output }),
            Op::Recur(net) => fused_ops.push(FusedOp::Recur { net, output }),
            Op::Convolve(_)
            | Op::Pool(_)
            | Op::CacheLines(_)
            | Op::Index(_)
            | Op::AttendSparse(_)
            | Op::Shortlist(_) => {
                fused_ops.push(FusedOp::Alone(output));
            }
            // It reads other rows than its own.
            Op::ConvolveOutputs { .. } => fused_ops.push(FusedOp::Alone(output)),
            Op::Route { .. } => push_job(&mut fused_ops, Rows::Tokens, RowJob::Compute(output)),
            Op::MatMul { input, matrix, routing } => {
                let joins = |fused_op: &mut FusedOp| matches!(fused_op, FusedOp::MatMul { input: a, routing: b, .. } if (*a, *b) == (input, routing));
                let mut outputs = match fused_ops.pop_if(joins) {
                    Some(FusedOp::MatMul { outputs, .. }) => outputs,
                    _ => Vec::new(),
                };
                let form = Form::of(graph.matrices[matrix.0].kind);
                if let Some(form) = form.filter(|&form| !encoded.contains(&(input, form))) {
                    encoded.push((input, form));
                    push_job(&mut fused_ops, graph.shape(input).rows, RowJob::Encode(input, form));
                }
                outputs.push((matrix, output));
                fused_ops.push(FusedOp::MatMul { input, routing, outputs });
            }
            _ => push_job(&mut fused_ops, graph.shape(output).rows, RowJob::Compute(output)),
        }
    }
    // These were written beside the logits.
    for (value, column) in exports {
        push_job(&mut fused_ops, graph.shape(value).rows, RowJob::Export(value, column));
    }
    fused_ops
}

fn push_job(fused_ops: &mut Vec<FusedOp>, rows: Rows, job: RowJob) {
    match fused_ops.last_mut() {
        Some(FusedOp::Rows { rows: same, jobs }) if *same == rows => jobs.push(job),
        _ => fused_ops.push(FusedOp::Rows { rows, jobs: vec![job] }),
    }
}

impl FusedOp {
    /// The buffers that this fused op reads or writes.
    fn items(&self, graph: &Graph) -> Vec<ScratchItem> {
        let item = |value: Value| ScratchItem::Value(value.0);
        let touched = |output: Value| graph.ops[output.0].inputs().into_iter().chain([output]).map(item);
        match self {
            Self::Rows { jobs, .. } => (jobs.iter())
                .flat_map(|job| match *job {
                    // The host may read a router's input once the routing is known.
                    RowJob::Compute(output) => {
                        touched(output).chain(graph.router(output).map(|router| item(router.input))).collect()
                    }
                    RowJob::Encode(value, form) => vec![item(value), ScratchItem::Encoded(value.0, form)],
                    RowJob::Export(value, _) => vec![item(value)],
                })
                .collect(),
            Self::MatMul { input, routing, outputs } => {
                let source = |matrix: MatrixId| {
                    Form::of(graph.matrices[matrix.0].kind)
                        .map_or(item(*input), |form| ScratchItem::Encoded(input.0, form))
                };
                let matrices = outputs.iter().flat_map(|&(matrix, output)| [source(matrix), item(output)]);
                matrices.chain(routing.map(item)).collect()
            }
            Self::Attend { layer, output } => {
                let own = [
                    ScratchItem::Segments(output.0),
                    ScratchItem::Folds(output.0),
                    ScratchItem::staging(layer, *output),
                ];
                touched(*output).chain(own).collect()
            }
            Self::Recur { output, .. } => touched(*output).collect(),
            Self::Alone(output) => {
                use ScratchItem::{Lines, ListSegments, Scores, SpilledLines};
                let own: &[fn(usize) -> ScratchItem] = match graph.ops[output.0] {
                    Op::Index(_) => &[Scores, SpilledLines],
                    Op::AttendSparse(_) => &[Lines, ListSegments, SpilledLines],
                    _ => &[],
                };
                touched(*output).chain(own.iter().map(|item| item(output.0))).collect()
            }
        }
    }

    pub fn starts_layer(&self, graph: &Graph) -> bool {
        matches!(self, Self::Attend { output, .. } | Self::Recur { output, .. } | Self::Alone(output) if graph.ops[output.0].starts_layer())
    }

    /// What a profile calls this fused op.
    pub fn name(&self, graph: &Graph) -> String {
        let mut parts: Vec<String> = match self {
            Self::Attend { .. } => vec!["attend".into()],
            Self::Recur { .. } => vec!["recur".into()],
            Self::Alone(output) => vec![RowJob::Compute(*output).name(graph).into()],
            Self::MatMul { routing, outputs, .. } => {
                let verb = if routing.is_some() { "experts" } else { "matmul" };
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
        let output = match self {
            Self::Compute(output) => output,
            Self::Encode(..) => return "encode",
            Self::Export(..) => return "export",
        };
        match graph.ops[output.0] {
            Op::Slice { .. } => "slice",
            Op::Bias { .. } => "bias",
            Op::Cap { .. } => "cap",
            Op::Norm { .. } => "norm",
            Op::Rotate { .. } => "rotate",
            Op::Streams { .. } => "streams",
            Op::Convolve(_) | Op::ConvolveOutputs { .. } => "convolve",
            Op::Pool(_) => "pool",
            Op::CacheLines(_) => "cache lines",
            Op::Index(_) => "index",
            Op::AttendSparse(_) => "sparse attention",
            Op::Glu { .. } => "glu",
            Op::Route { .. } => "route",
            Op::MoeCombine { .. } => "combine",
            Op::Add { .. } => "add",
            Op::SelectRows { .. } => "select",
            Op::PlaceRows { .. } => "place",
            Op::Concat { .. } => "concat",
            Op::Shortlist(_) => "shortlist",
            Op::Input | Op::MatMul { .. } | Op::Attend(_) | Op::Recur(_) | Op::Send { .. } | Op::Receive { .. } => {
                unreachable!("not an operation on rows")
            }
        }
    }
}
