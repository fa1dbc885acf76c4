//! Fuses a graph's operations, and finds the fused ops that can run side by side. A barrier costs as much as a small
//! kernel.

use std::collections::HashSet;

use outcore_ops::layout::GROUP;
use outcore_ops::{Activation, Graph, MatrixId, Norm, NormForm, Op, Recurrence, StreamOp, Value};

use super::Form;
use crate::Features;

/// Where a row op gets its rows.
#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "a graph has few row ops, and they are copied")]
pub enum Source {
    Load(Value),
    Op(Op),
    /// Finishes the attention whose result is the row op's.
    Fold,
    /// An [`Op::Glu`] of two thin matrices, in a step that has left their results as [`Form::Partials`].
    GluOfPartials {
        gate: Value,
        up: Value,
        activation: Activation,
    },
}

/// A *row op* goes once over each row: a source, then perhaps a residual sum, then perhaps a norm.
#[derive(Clone, Copy, Debug)]
pub struct RowOp {
    pub source: Source,
    pub add: Option<Residual>,
    pub norm: Option<FusedNorm>,
    pub result: Value,
}

/// Turns a row `x` into `(base + x * scale) * gain`.
#[derive(Clone, Copy, Debug)]
pub struct Residual {
    pub base: Value,
    pub scale: f32,
    pub gain: f32,
}

#[derive(Clone, Copy, Debug)]
pub struct FusedNorm {
    pub norm: Norm,
    pub form: NormForm,
    /// The value before the norm, if another operation reads it.
    pub kept: Option<Value>,
}

impl RowOp {
    pub fn inputs(&self) -> Vec<Value> {
        let read = match self.source {
            Source::Load(input) => vec![input],
            Source::Op(op) => op.inputs(),
            Source::Fold => vec![self.result],
            Source::GluOfPartials { gate, up, .. } => vec![gate, up],
        };
        read.into_iter().chain(self.add.map(|add| add.base)).collect()
    }

    /// The parts of a row that each have their own workgroup, for their norm.
    pub fn norm_groups(&self) -> usize {
        self.norm.map_or(1, |norm| norm.form.groups)
    }

    /// Whether it can encode its result for matrices. That takes whole groups of values.
    pub fn encodes(&self, graph: &Graph) -> bool {
        self.norm_groups() == 1 || graph.shape(self.result).width.is_multiple_of(self.norm_groups() * GROUP)
    }

    fn results(&self) -> impl Iterator<Item = Value> + use<> {
        [self.result].into_iter().chain(self.norm.and_then(|norm| norm.kept))
    }
}

/// Matrices with one input, which run side by side.
#[derive(Clone, Debug)]
pub struct FusedMatMul {
    pub input: Value,
    /// The row op that makes the input, if that has yet to run. It may run inside the matrices' kernels.
    pub row_op: Option<RowOp>,
    pub routing: Option<Value>,
    pub targets: Vec<Target>,
}

/// One matrix of a fused matmul, and the value that it makes.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub id: MatrixId,
    pub result: Value,
}

#[derive(Clone, Debug)]
pub enum FusedOp {
    Rows(RowOp),
    MatMul(FusedMatMul),
    Attend {
        result: Value,
    },
    Recur {
        net: Recurrence,
        result: Value,
    },
    /// An operation that has kernels of its own, and nothing more to it.
    Alone {
        result: Value,
    },
    /// Writes the histories that the operation with this result has read.
    Remember {
        result: Value,
    },
    /// Copies a value to the exported rows, from this column on.
    Export {
        input: Value,
        column: usize,
    },
    Route {
        result: Value,
    },
    Send {
        input: Value,
        peer: usize,
    },
    Receive {
        result: Value,
        peer: usize,
    },
}

impl FusedOp {
    pub fn results(&self) -> Vec<Value> {
        match self {
            Self::Rows(row_op) => row_op.results().collect(),
            Self::MatMul(FusedMatMul { row_op, targets, .. }) => {
                targets.iter().map(|target| target.result).chain(row_op.iter().flat_map(RowOp::results)).collect()
            }
            Self::Attend { result }
            | Self::Recur { result, .. }
            | Self::Alone { result }
            | Self::Route { result }
            | Self::Receive { result, .. } => vec![*result],
            Self::Send { .. } | Self::Remember { .. } | Self::Export { .. } => Vec::new(),
        }
    }

    pub fn starts_layer(&self, graph: &Graph) -> bool {
        matches!(self, Self::Attend { result } | Self::Recur { result, .. } | Self::Alone { result } if graph.ops[result.0].starts_layer())
    }

    fn inputs(&self, graph: &Graph) -> Vec<Value> {
        match self {
            Self::Rows(row_op) => row_op.inputs(),
            Self::MatMul(FusedMatMul { input, row_op, routing, .. }) => {
                row_op.map_or(vec![*input], |row_op| row_op.inputs()).into_iter().chain(*routing).collect()
            }
            Self::Attend { result } => [graph.ops[result.0].inputs(), vec![graph.layer(*result).owner]].concat(),
            Self::Recur { result, .. } | Self::Alone { result } => graph.ops[result.0].inputs(),
            Self::Remember { result } => vec![*result],
            Self::Send { input, .. } | Self::Export { input, .. } => vec![*input],
            Self::Receive { .. } => Vec::new(),
            // A routing may hand the experts' input to the CPU.
            Self::Route { result } => {
                let is_routed = |op: &&Op| matches!(op, Op::MatMul { routing: Some(_), .. });
                let experts = graph.ops[result.0..].iter().find(is_routed);
                [&graph.ops[result.0]].into_iter().chain(experts).flat_map(Op::inputs).collect()
            }
        }
    }
}

/// The fused ops in order, in groups whose members need nothing of each other.
pub fn independent_groups(graph: &Graph, features: Features) -> Vec<Vec<FusedOp>> {
    let mut groups: Vec<Vec<FusedOp>> = Vec::new();
    for fused_op in fuse(graph, features) {
        let inputs = fused_op.inputs(graph);
        let is_apart =
            |group: &&mut Vec<FusedOp>| group.iter().flat_map(FusedOp::results).all(|it| !inputs.contains(&it));
        match groups.last_mut().filter(is_apart) {
            Some(group) => group.push(fused_op),
            None => groups.push(vec![fused_op]),
        }
    }
    // Nothing waits for a history, so it is written beside whatever comes next.
    for next in 1..groups.len() {
        let remembers = |fused_op: &FusedOp| match *fused_op {
            FusedOp::Alone { result } if !graph.ops[result.0].histories().is_empty() => {
                Some(FusedOp::Remember { result })
            }
            _ => None,
        };
        let remembered: Vec<FusedOp> = groups[next - 1].iter().filter_map(remembers).collect();
        groups[next].extend(remembered);
    }
    // Nor for an export, which frees its value's buffer early.
    for (input, column) in graph.export_columns() {
        let writes = |group: &Vec<FusedOp>| group.iter().any(|fused_op| fused_op.results().contains(&input));
        let next = groups.iter().rposition(writes).map_or(0, |writer| writer + 1);
        groups.resize_with(groups.len().max(next + 1), Vec::new);
        groups[next].push(FusedOp::Export { input, column });
    }
    groups
}

fn fuse(graph: &Graph, features: Features) -> Vec<FusedOp> {
    let mut readers = vec![0; graph.ops.len()];
    graph.ops.iter().flat_map(Op::inputs).chain(graph.exports.iter().copied()).for_each(|value| readers[value.0] += 1);
    let takes_encoded = |op: &Op| match *op {
        Op::MatMul { input, matrix, .. } => {
            (Form::taken_by(graph.matrices[matrix.0].kind, features) != Form::Floats).then_some(input)
        }
        _ => None,
    };
    let encoded: HashSet<Value> = graph.ops.iter().filter_map(takes_encoded).collect();

    let mut fused_ops = Vec::new();
    for (index, &op) in graph.ops.iter().enumerate() {
        let result = Value(index);
        let row_op = |source| RowOp { source, add: None, norm: None, result };
        let open = |row_op: &RowOp, value: Value| {
            let closed = row_op.norm.is_some() || matches!(row_op.source, Source::Fold);
            row_op.result == value && !closed && !encoded.contains(&value)
        };
        match (op, fused_ops.last_mut()) {
            (Op::Input, _) => {}
            (Op::Add { base, delta, scale, gain }, Some(FusedOp::Rows(last)))
                if open(last, delta) && last.add.is_none() && readers[delta.0] == 1 =>
            {
                *last = RowOp { add: Some(Residual { base, scale, gain }), result, ..*last };
            }
            (Op::Add { base, delta, scale, gain }, _) => {
                fused_ops.push(FusedOp::Rows(RowOp {
                    add: Some(Residual { base, scale, gain }),
                    ..row_op(Source::Load(delta))
                }));
            }
            (Op::Norm { input, norm, form }, Some(FusedOp::Rows(last))) if open(last, input) => {
                *last = RowOp {
                    norm: Some(FusedNorm { norm, form, kept: (readers[input.0] > 1).then_some(input) }),
                    result,
                    ..*last
                };
            }
            (Op::Norm { input, norm, form }, _) => {
                fused_ops.push(FusedOp::Rows(RowOp {
                    norm: Some(FusedNorm { norm, form, kept: None }),
                    ..row_op(Source::Load(input))
                }));
            }
            (Op::MatMul { input, matrix, routing }, Some(FusedOp::MatMul(last)))
                if (input, routing) == (last.input, last.routing) =>
            {
                last.targets.push(Target { id: matrix, result });
            }
            (Op::MatMul { input, matrix, routing }, last) => {
                let row_op = if let Some(FusedOp::Rows(row_op)) = last {
                    Some(*row_op).filter(|it| it.result == input)
                } else {
                    None
                };
                fused_ops.truncate(fused_ops.len() - usize::from(row_op.is_some()));
                fused_ops.push(FusedOp::MatMul(FusedMatMul {
                    input,
                    row_op,
                    routing,
                    targets: vec![Target { id: matrix, result }],
                }));
            }
            (Op::Attend(_), _) => fused_ops.extend([FusedOp::Attend { result }, FusedOp::Rows(row_op(Source::Fold))]),
            (Op::AttendSparse(_), _) => {
                fused_ops.extend([FusedOp::Alone { result }, FusedOp::Rows(row_op(Source::Fold))])
            }
            (Op::Convolve(_) | Op::Pool(_) | Op::CacheLines(_) | Op::Index(_) | Op::Shortlist(_), _)
            | (Op::Streams { op: StreamOp::Weigh(_) | StreamOp::Match { .. }, .. }, _) => {
                fused_ops.push(FusedOp::Alone { result });
            }
            (Op::Recur(net), _) => fused_ops.push(FusedOp::Recur { net, result }),
            (Op::Send { input, peer }, _) => fused_ops.push(FusedOp::Send { input, peer }),
            (Op::Receive { peer }, _) => fused_ops.push(FusedOp::Receive { result, peer }),
            (Op::Route { .. }, _) => fused_ops.push(FusedOp::Route { result }),
            _ => fused_ops.push(FusedOp::Rows(row_op(Source::Op(op)))),
        }
        // Only a row op encodes.
        let encodes =
            matches!(fused_ops.last(), Some(FusedOp::Rows(last)) if last.result == result && last.encodes(graph));
        if encoded.contains(&result) && !encodes {
            fused_ops.push(FusedOp::Rows(row_op(Source::Load(result))));
        }
    }
    fused_ops
}
