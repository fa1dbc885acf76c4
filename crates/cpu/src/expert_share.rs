//! The experts that a GPU has missed and left to the CPU.
//!
//! A decode step leaves a few for each layer, which take some tens of microseconds. So buffers are kept between layers,
//! each expert's weights are read once for all its tokens, and the last matrix writes straight to the GPU's side.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ops::Range;

use outcore_ops::{ExpertAssignment, ExpertTask, Graph, Op, Value, VectorId, scalar};

use crate::kernels::{Form, Kernels, Workspace};
use crate::matmul::{MatMulPart, multiply};
use crate::pool::Pool;
use crate::slabs::Grid;
use crate::step::attend::span;

/// The calling thread does a row op alone on up to this many values, since a round of the pool would take longer.
const FEW_VALUES: usize = 4096;

#[derive(Default)]
pub(crate) struct ExpertShare {
    pub biases: HashMap<VectorId, Vec<f32>>,
    /// The rows of each of a layer's operations, and the encoded inputs of each of its matrices.
    results: Vec<Vec<f32>>,
    encoded: Vec<Vec<f32>>,
}

/// A value's rows, and which of them belongs to each assignment.
#[derive(Clone, Copy)]
struct Rows<'a> {
    grid: Grid<'a, f32>,
    indexes: &'a [usize],
}

/// One layer's work.
struct Layer<'a> {
    graph: &'a Graph,
    kernels: &'a dyn Kernels,
    pool: &'a mut Pool<Workspace>,
    /// Sorted by expert.
    assignments: &'a [ExpertAssignment<'a>],
}

/// Makes a buffer at least this long, and returns that much of it.
fn with_room(buffer: &mut Vec<f32>, floats: usize) -> &mut [f32] {
    buffer.resize(buffer.len().max(floats), 0.0);
    &mut buffer[..floats]
}

impl ExpertShare {
    /// Runs the operations from a routing to its layer's output.
    pub fn compute(&mut self, graph: &Graph, task: ExpertTask, kernels: &dyn Kernels, pool: &mut Pool<Workspace>) {
        let ExpertTask { layer, input, mut assignments, output } = task;
        assignments.sort_unstable_by_key(|it| (it.expert, it.slot));
        let slots: Vec<usize> = assignments.iter().map(|it| it.slot).collect();
        let mut distinct = slots.clone();
        distinct.sort_unstable();
        assert!(distinct.is_sorted_by(|a, b| a < b), "each slot has one expert");
        let tokens: Vec<usize> = slots.iter().map(|slot| slot / layer.used).collect();
        let in_order = Vec::from_iter(0..slots.len());

        let ops: Vec<(Value, Op)> = graph.expert_ops(layer).collect();
        self.results.resize(self.results.len().max(ops.len()), Vec::new());
        self.encoded.resize(self.results.len(), Vec::new());
        let width = |value| graph.shape(value).width;
        let mut values = vec![
            (layer.input, Rows { grid: Grid::over(input, width(layer.input)), indexes: &tokens }),
            (layer.output, Rows { grid: Grid::over(output, width(layer.output)), indexes: &slots }),
        ];
        for (&(value, _), buffer) in ops[..ops.len() - 1].iter().zip(&mut self.results) {
            let grid = Grid::over(with_room(buffer, slots.len() * width(value)), width(value));
            values.push((value, Rows { grid, indexes: &in_order }));
        }
        let rows_of = |value: Value| values.iter().find(|(own, _)| *own == value).expect("the value is the layer's").1;

        let mut work = Layer { graph, kernels, pool, assignments: &assignments };
        for ops in ops.chunk_by(|(_, a), (_, b)| a.runs_beside(b)) {
            let (result, op) = ops[0];
            match op {
                Op::MatMul { input, .. } => {
                    let target = |&(result, op): &(Value, Op)| {
                        let Op::MatMul { matrix, .. } = op else { unreachable!("only matrices run side by side") };
                        Target {
                            matrix: matrix.0,
                            offset: layer.offset(matrix).expect("it is this layer's"),
                            rows: rows_of(result),
                        }
                    };
                    work.matmul(rows_of(input), &ops.iter().map(target).collect::<Vec<_>>(), &mut self.encoded);
                }
                Op::Bias { input, bias, .. } => work.row_op([rows_of(input)], rows_of(result), |expert, [row], out| {
                    scalar::bias(row, &self.biases[&bias][span(expert, row.len())], out);
                }),
                Op::Glu { gate, up, activation } => {
                    work.row_op([gate, up].map(rows_of), rows_of(result), |_, [gate, up], out| {
                        kernels.glu(activation, gate, up, out);
                    });
                }
                _ => unreachable!("{op:?} is no operation of an expert"),
            }
        }
    }
}

/// One of the matrices that take an input, with its offset in an expert, and the rows that it makes.
struct Target<'a> {
    matrix: usize,
    offset: usize,
    rows: Rows<'a>,
}

impl Layer<'_> {
    fn for_each_row(&mut self, rows: usize, width: usize, work: impl Fn(usize) + Sync) {
        let together = if rows * width <= FEW_VALUES { rows } else { rows.div_ceil(self.pool.threads()) };
        self.pool.run(rows.div_ceil(together), &|task, _| crate::pool::piece(task, together, rows).for_each(&work));
    }

    /// `work` is given an expert, the rows of its inputs, and the row to write.
    fn row_op<const INPUTS: usize>(
        &mut self,
        inputs: [Rows; INPUTS],
        result: Rows,
        work: impl Fn(usize, [&[f32]; INPUTS], &mut [f32]) + Sync,
    ) {
        let assignments = self.assignments;
        let width = result.grid.width();
        self.for_each_row(assignments.len(), width, |at| {
            // SAFETY: earlier operations wrote the inputs, and each assignment has a row of the result to itself.
            let (rows, out) = unsafe {
                (inputs.map(|it| it.grid.row(it.indexes[at])), result.grid.write(result.indexes[at], 0..width))
            };
            work(assignments[at].expert, rows, out);
        });
    }

    /// Returns each assignment's row of `input` in a form. A row that several share is encoded once.
    fn encode<'b>(&mut self, input: Rows<'b>, form: Option<Form>, buffer: &'b mut Vec<f32>) -> Vec<&'b [u8]> {
        // SAFETY: an earlier operation wrote the input.
        let floats = |row: usize| unsafe { input.grid.row(row) };
        let Some(form) = form else {
            return input.indexes.iter().map(|&row| bytemuck::cast_slice(floats(row))).collect();
        };
        let mut rows = input.indexes.to_vec();
        rows.sort_unstable();
        rows.dedup();
        let kernels = self.kernels;
        let words = kernels.encoded_bytes(form, input.grid.width()) / size_of::<f32>();
        let encoded = Grid::over(with_room(buffer, rows.len() * words), words);
        self.for_each_row(rows.len(), input.grid.width(), |at| {
            // SAFETY: each row is written once.
            kernels.encode(form, floats(rows[at]), bytemuck::cast_slice_mut(unsafe { encoded.write(at, 0..words) }));
        });
        // SAFETY: all rows have been written.
        let encoded_row = |row: &usize| unsafe { encoded.row(rows.partition_point(|other| other < row)) };
        input.indexes.iter().map(|row| bytemuck::cast_slice(encoded_row(row))).collect()
    }

    fn matmul(&mut self, input: Rows, targets: &[Target], buffers: &mut [Vec<f32>]) {
        let graph = self.graph;
        let form_of = |target: &Target| Form::of(graph.matrices[target.matrix].kind);
        let mut forms: Vec<Option<Form>> = targets.iter().map(form_of).collect();
        forms.sort_unstable();
        forms.dedup();
        let inputs: Vec<Vec<&[u8]>> =
            forms.iter().zip(buffers).map(|(&form, buffer)| self.encode(input, form, buffer)).collect();

        let mut parts = Vec::new();
        let mut own: Range<usize> = 0..0;
        for of_expert in self.assignments.chunk_by(|a, b| a.expert == b.expert) {
            own = own.end..own.end + of_expert.len();
            for target in targets {
                let matrix = &graph.matrices[target.matrix];
                parts.push(MatMulPart {
                    first_strip: 0,
                    matrix,
                    weights: &of_expert[0].weights[target.offset..][..matrix.bytes()],
                    inputs: &inputs[forms.partition_point(|&form| form < form_of(target))][own.clone()],
                    rows: &target.rows.indexes[own.clone()],
                    output: target.rows.grid,
                    first_column: 0,
                });
            }
        }
        // SAFETY: each target has a grid of its own, and each assignment a row of that.
        unsafe { multiply(self.kernels, self.pool, &parts) };
    }
}
