//! Stages of operations on rows.

use std::ops::Range;

use outcore_ops::{Op, Rows, Value, scalar};

use super::{Step, piece};
use crate::kernels::Workspace;
use crate::pool::Pool;
use crate::schedule::RowJob;

/// About how many values are worth a task: whole blocks.
const TASK_VALUES: usize = 2048;

impl Step<'_> {
    pub(super) fn rows(&self, rows: Rows, jobs: &[RowJob], pool: &mut Pool<Workspace>) {
        let rows = self.count(rows);
        let width = |&(RowJob::Compute(value) | RowJob::Encode(value, _)): &RowJob| self.graph.shape(value).width;
        let widest = jobs.iter().map(width).fold(1, usize::max);
        let by_columns = |job: &RowJob| match *job {
            RowJob::Compute(output) => matches!(self.graph.ops[output.0], Op::Gate { .. } | Op::Add { .. }),
            RowJob::Encode(..) => true,
        };
        let cut = rows < pool.threads() && jobs.iter().all(|job| by_columns(job) && width(job) == widest);
        let task_columns = if cut { TASK_VALUES } else { widest };
        let (task_rows, parts) = (TASK_VALUES.div_ceil(widest), widest.div_ceil(task_columns));
        pool.run(rows.div_ceil(task_rows) * parts, &|task, _| {
            for row in piece(task / parts, task_rows, rows) {
                for job in jobs {
                    // SAFETY: each task has its own rows, or its own columns where jobs go column by column.
                    unsafe { self.row_job(*job, row, piece(task % parts, task_columns, width(job))) };
                }
            }
        });
    }

    /// # Safety
    /// No other thread uses this part of the stage's outputs.
    unsafe fn row_job(&self, job: RowJob, row: usize, columns: Range<usize>) {
        // SAFETY: an input comes from an earlier stage, or from an earlier job on this same part.
        let read = |value: Value, row: usize| unsafe { self.value(value).read(row, columns.clone()) };
        // SAFETY: as above.
        let slots = |value: Value| unsafe { self.by_token(value).row(row) };
        let output = match job {
            RowJob::Compute(output) => output,
            RowJob::Encode(value, form) => {
                let [start, end] = [columns.start, columns.end].map(|column| self.kernels.encoded_bytes(form, column));
                // SAFETY: the part is this thread's.
                let out = unsafe { self.encoded(value, Some(form)).write(row, start..end) };
                return self.kernels.encode(form, read(value, row), out);
            }
        };
        // SAFETY: the part is this thread's, and each arm below calls this at most once.
        let out = || unsafe { self.value(output).write(row, columns.clone()) };
        match self.graph.ops[output.0] {
            Op::Norm { input, norm } => self.kernels.norm(read(input, row), self.vector(norm.weight), norm, out()),
            Op::Gate { gate, up } => self.kernels.gate(read(gate, row), read(up, row), out()),
            Op::Add { base, delta, scale } => self.kernels.add(read(base, row), read(delta, row), scale, out()),
            Op::Mix { input, routing } => self.kernels.mix(slots(input), bytemuck::cast_slice(slots(routing)), out()),
            Op::Pick { input } => out().copy_from_slice(read(input, self.picked[row])),
            Op::Route { logits, .. } => {
                let choices = self.by_token(output);
                // SAFETY: the token is this thread's.
                let (logits, out) = unsafe { (self.value(logits).row(row), choices.write(row, 0..choices.width())) };
                scalar::route(logits, bytemuck::cast_slice_mut(out));
            }
            Op::Input | Op::Project { .. } | Op::Attend(_) => unreachable!("not an operation on rows"),
        }
    }
}
