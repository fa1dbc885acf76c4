//! Cuts matmuls into tasks. A task is some strips of one matrix, or of one expert's, by some inputs.
#![allow(unsafe_code)]

use outcore_ops::Matrix;
use outcore_ops::layout::STRIP;

use crate::kernels::{Kernels, MatMulTask, Workspace};
use crate::pool::{Pool, piece};
use crate::slabs::Grid;

/// Bounds on a task's bytes of weights times its inputs. Long streams read faster, and short tasks end together.
const LEAST_WORK: usize = 32 << 10;
const MOST_WORK: usize = 512 << 10;
/// Between those bounds, each thread has about this many tasks in a round.
const TASKS_EACH: usize = 16;

/// Consecutive strips in one extent, and the inputs that go through them.
pub struct MatMulPart<'a> {
    pub matrix: &'a Matrix,
    pub weights: &'a [u8],
    /// The input rows, each in the form that the matrix takes.
    pub inputs: &'a [&'a [u8]],
    /// The output's row for each input.
    pub rows: &'a [usize],
    /// Results past the output's width are dropped.
    pub output: Grid<'a, f32>,
    pub first_column: usize,
}

/// How a part is cut into tasks.
struct Cut {
    first_task: usize,
    strips: usize,
    inputs: usize,
}

/// # Safety
/// The parts' ranges of their outputs must lie apart, and nothing else may use them.
pub unsafe fn multiply(kernels: &dyn Kernels, pool: &mut Pool<Workspace>, parts: &[MatMulPart]) {
    let work: usize = parts.iter().map(|part| part.weights.len() * part.inputs.len()).sum();
    // In a short round, a thread with one task more than the others would keep them all waiting.
    let share = work.div_ceil(pool.threads());
    let task_work = share.div_ceil((share / LEAST_WORK).clamp(1, TASKS_EACH)).clamp(LEAST_WORK / 2, MOST_WORK);
    let mut tasks = 0;
    let cut = |part: &MatMulPart| {
        let count = part.inputs.len();
        let strip_bytes = part.matrix.strip_bytes();
        let inputs = count.div_ceil(count.div_ceil(MatMulTask::MAX_INPUTS));
        let together = kernels.strips_together(part.matrix.kind, inputs);
        let strips = task_work.div_ceil(strip_bytes * inputs * together) * together;
        let first_task = tasks;
        tasks += part.weights.len().div_ceil(strips * strip_bytes) * count.div_ceil(inputs);
        Cut { first_task, strips, inputs }
    };
    let cuts: Vec<Cut> = parts.iter().map(cut).collect();

    pool.run(tasks, &|task, workspace| {
        let index = cuts.partition_point(|cut| cut.first_task <= task) - 1;
        let part = &parts[index];
        let cut = &cuts[index];
        let &MatMulPart { matrix, output, .. } = part;
        let task = task - cut.first_task;
        // Strips vary first, so that a thread's inputs stay in its cache from task to task.
        let task_bytes = cut.strips * matrix.strip_bytes();
        let across = part.weights.len().div_ceil(task_bytes);
        let inputs = piece(task / across, cut.inputs, part.inputs.len());
        let work = MatMulTask {
            kind: matrix.kind,
            columns: matrix.columns,
            packing: matrix.packing,
            strips: &part.weights[piece(task % across, task_bytes, part.weights.len())],
            inputs: &part.inputs[inputs.clone()],
        };
        kernels.matmul(work, workspace, &mut |input, strip, results| {
            let first = part.first_column + (task % across * cut.strips + strip) * STRIP;
            let columns = first..output.width().min(first + results.len());
            // SAFETY: no other task has both these strips and this input.
            let out = unsafe { output.write(part.rows[inputs.start + input], columns) };
            out.copy_from_slice(&results[..out.len()]);
        });
    });
}
