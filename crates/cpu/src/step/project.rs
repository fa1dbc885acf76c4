//! Stages of projections. A task is some strips of one matrix, or of one expert's, by some rows of the input.

use std::ops::Range;

use outcore_ops::layout::STRIP;
use outcore_ops::{Matrix, MatrixId, MatrixPlace, Place, Value};

use super::{Step, piece};
use crate::kernels::{Form, Product, Workspace};
use crate::pool::Pool;
use crate::slabs::Grid;

/// Bounds on a task's bytes of weights times its inputs. Long streams read faster, and short tasks end together.
const LEAST_WORK: usize = 32 << 10;
const MOST_WORK: usize = 512 << 10;
/// Between those bounds, each thread has about this many tasks in a round.
const TASKS_EACH: usize = 16;

/// Consecutive strips in one extent, and the inputs that go through them.
struct Share<'a> {
    matrix: &'a Matrix,
    strips: Range<usize>,
    weights: &'a [u8],
    inputs: &'a [&'a [u8]],
    /// The output's row for each input.
    rows: &'a [usize],
    output: Grid<'a, f32>,
    first_task: usize,
    task_strips: usize,
    task_inputs: usize,
}

impl Step<'_> {
    pub(super) fn project(
        &self,
        input: Value,
        routing: Option<Value>,
        outputs: &[(MatrixId, Value)],
        pool: &mut Pool<Workspace>,
    ) {
        let input_rows = self.count(self.graph.shape(input).rows);
        if input_rows == 0 {
            return;
        }
        let experts: Vec<usize> = match routing.map(|routing| (self.value(routing), self.graph.shape(routing).rows)) {
            Some((grid, slots)) => {
                // SAFETY: an earlier stage wrote the routing.
                (0..self.count(slots)).map(|slot| unsafe { grid.row(slot) }[0].to_bits() as _).collect()
            }
            None => vec![0; input_rows],
        };
        // Slots go in order of expert, so that weights are unpacked once for all that use them.
        let mut rows: Vec<usize> = (0..experts.len()).collect();
        rows.sort_by_key(|&row| experts[row]);
        let gather = |&(matrix, _): &(MatrixId, Value)| {
            let Matrix { kind, columns, .. } = self.graph.matrices[matrix.0];
            let grid = self.encoded(input, Form::of(kind));
            let bytes = Form::of(kind).map_or(grid.width(), |form| self.kernels.encoded_bytes(form, columns));
            // SAFETY: an earlier stage wrote the input.
            rows.iter().map(|row| unsafe { grid.read(row / (rows.len() / input_rows), 0..bytes) }).collect()
        };
        let inputs: Vec<Vec<&[u8]>> = outputs.iter().map(gather).collect();

        let bytes =
            |(id, _): &(MatrixId, Value)| self.graph.matrices[id.0].strips() * self.graph.matrices[id.0].strip_bytes();
        let work = outputs.iter().map(bytes).sum::<usize>() * rows.len();
        let task_work = (work / (TASKS_EACH * pool.threads())).clamp(LEAST_WORK, MOST_WORK);
        let (mut shares, mut tasks) = (Vec::new(), 0);
        for (&(id, output), mut inputs) in outputs.iter().zip(inputs.iter().map(Vec::as_slice)) {
            let (matrix, output) = (&self.graph.matrices[id.0], self.value(output));
            for rows in rows.chunk_by(|&a, &b| experts[a] == experts[b]) {
                let inputs = inputs.split_off(..rows.len()).expect("each row has an input");
                let task_inputs = rows.len().div_ceil(rows.len().div_ceil(Product::MAX_INPUTS));
                let together = self.kernels.strips_together(matrix.kind, task_inputs);
                let task_strips = (task_work / (matrix.strip_bytes() * task_inputs * together)).max(1) * together;
                let mut share = |strips: Range<usize>, place: Place| {
                    // SAFETY: no step writes weights.
                    let weights = unsafe { self.slabs.grid(place, 1, strips.len() * matrix.strip_bytes()).row(0) };
                    let first_task = tasks;
                    tasks += strips.len().div_ceil(task_strips) * rows.len().div_ceil(task_inputs);
                    shares.push(Share {
                        matrix,
                        strips,
                        weights,
                        inputs,
                        rows,
                        output,
                        first_task,
                        task_strips,
                        task_inputs,
                    });
                };
                match &self.bound.placement.matrices[id.0] {
                    MatrixPlace::Rows(runs) => runs.iter().for_each(|run| share(run.strips.clone(), run.place)),
                    MatrixPlace::Experts(places) => share(0..matrix.strips(), places[experts[rows[0]]]),
                }
            }
        }
        pool.run(tasks, &|task, workspace| {
            let share = &shares[shares.partition_point(|share| share.first_task <= task) - 1];
            self.project_task(share, task - share.first_task, workspace);
        });
    }

    fn project_task(&self, share: &Share, task: usize, workspace: &mut Workspace) {
        let Share { matrix, output, .. } = *share;
        // Strips vary first, so that a thread's inputs stay in its cache from task to task.
        let across = share.strips.len().div_ceil(share.task_strips);
        let strips = piece(task % across, share.task_strips, share.strips.len());
        let inputs = piece(task / across, share.task_inputs, share.rows.len());
        let product = Product {
            kind: matrix.kind,
            columns: matrix.columns,
            packing: matrix.packing,
            strips: &share.weights[strips.start * matrix.strip_bytes()..strips.end * matrix.strip_bytes()],
            inputs: &share.inputs[inputs.clone()],
        };
        self.kernels.project(product, workspace, &mut |input, strip, results| {
            let first = (share.strips.start + strips.start + strip) * STRIP;
            let columns = first..matrix.rows.min(first + results.len());
            // SAFETY: no other task has both these strips and this input.
            let out = unsafe { output.write(share.rows[inputs.start + input], columns) };
            out.copy_from_slice(&results[..out.len()]);
        });
    }
}
