//! Cuts matmuls into tasks. A task is some strips of one matrix, or of one expert's, by some inputs.
#![allow(unsafe_code)]

use std::ops::Range;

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
    /// The index in the matrix of the first strip of `weights`.
    pub first_strip: usize,
    pub weights: &'a [u8],
    /// The input rows, each in the form that the matrix takes.
    pub inputs: &'a [&'a [u8]],
    /// The output's row for each input.
    pub rows: &'a [usize],
    /// Results past the output's width are dropped.
    pub output: Grid<'a, f32>,
    pub first_column: usize,
}

impl MatMulPart<'_> {
    /// Each of the matrix's groups that this part has strips of, and which of the part's strips those are.
    fn groups(&self) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let each = self.matrix.strips() / self.matrix.groups;
        let first = self.first_strip;
        let end = first + self.weights.len() / self.matrix.strip_bytes();
        (first / each..end.div_ceil(each))
            .map(move |group| (group, first.max(group * each) - first..end.min((group + 1) * each) - first))
    }
}

/// How a part's strips in one of its matrix's groups are cut into tasks.
struct Cut<'a> {
    part: &'a MatMulPart<'a>,
    group: usize,
    all_strips: Range<usize>,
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
    let mut cuts = Vec::new();
    for part in parts {
        let count = part.inputs.len();
        let strip_bytes = part.matrix.strip_bytes();
        let inputs = count.div_ceil(count.div_ceil(MatMulTask::MAX_INPUTS));
        let together = kernels.strips_together(part.matrix.kind, inputs);
        let strips = task_work.div_ceil(strip_bytes * inputs * together) * together;
        for (group, all_strips) in part.groups() {
            let first_task = tasks;
            tasks += all_strips.len().div_ceil(strips) * count.div_ceil(inputs);
            cuts.push(Cut { part, group, all_strips, first_task, strips, inputs });
        }
    }

    pool.run(tasks, &|task, workspace| {
        let cut = &cuts[cuts.partition_point(|cut| cut.first_task <= task) - 1];
        let part = cut.part;
        let &MatMulPart { matrix, output, .. } = part;
        let task = task - cut.first_task;
        // Strips vary first, so that a thread's inputs stay in its cache from task to task.
        let across = cut.all_strips.len().div_ceil(cut.strips);
        let first_strip = cut.all_strips.start + task % across * cut.strips;
        let end_strip = cut.all_strips.end.min(first_strip + cut.strips);
        let inputs = piece(task / across, cut.inputs, part.inputs.len());
        let mut group_inputs = [&[][..]; MatMulTask::MAX_INPUTS];
        for (own, whole) in group_inputs.iter_mut().zip(&part.inputs[inputs.clone()]) {
            *own = &whole[piece(cut.group, whole.len() / matrix.groups, whole.len())];
        }
        let work = MatMulTask {
            kind: matrix.kind,
            columns: matrix.columns,
            packing: matrix.packing,
            strips: &part.weights[first_strip * matrix.strip_bytes()..end_strip * matrix.strip_bytes()],
            inputs: &group_inputs[..inputs.len()],
        };
        kernels.matmul(work, workspace, &mut |input, strip, results| {
            let first = part.first_column + (first_strip + strip) * STRIP;
            let columns = first..output.width().min(first + results.len());
            // SAFETY: no other task has both these strips and this input.
            let out = unsafe { output.write(part.rows[inputs.start + input], columns) };
            out.copy_from_slice(&results[..out.len()]);
        });
    });
}
