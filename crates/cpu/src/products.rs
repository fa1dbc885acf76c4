//! Cuts matrix products into tasks. A task is some strips of one matrix, or of one expert's, by some inputs.
#![allow(unsafe_code)]

use outcore_ops::Matrix;
use outcore_ops::layout::STRIP;

use crate::kernels::{Kernels, Product, Workspace};
use crate::pool::{Pool, piece};
use crate::slabs::Grid;

/// Bounds on a task's bytes of weights times its inputs. Long streams read faster, and short tasks end together.
const LEAST_WORK: usize = 32 << 10;
const MOST_WORK: usize = 512 << 10;
/// Between those bounds, each thread has about this many tasks in a round.
const TASKS_EACH: usize = 16;

/// Consecutive strips in one extent, and the inputs that go through them.
pub struct Share<'a> {
    pub matrix: &'a Matrix,
    pub weights: &'a [u8],
    /// Each in the form that the matrix takes.
    pub inputs: &'a [&'a [u8]],
    /// The output's row for each input.
    pub rows: &'a [usize],
    /// Results past its width are dropped.
    pub output: Grid<'a, f32>,
    pub first_column: usize,
}

/// How a share is cut.
struct Cut {
    first_task: usize,
    strips: usize,
    inputs: usize,
}

/// # Safety
/// The shares' parts of their outputs must lie apart, and nothing else may use them.
pub unsafe fn multiply(kernels: &dyn Kernels, pool: &mut Pool<Workspace>, shares: &[Share]) {
    let work: usize = shares.iter().map(|share| share.weights.len() * share.inputs.len()).sum();
    let (task_work, mut tasks) = ((work / (TASKS_EACH * pool.threads())).clamp(LEAST_WORK, MOST_WORK), 0);
    let cut = |share: &Share| {
        let (count, strip_bytes) = (share.inputs.len(), share.matrix.strip_bytes());
        let inputs = count.div_ceil(count.div_ceil(Product::MAX_INPUTS));
        let together = kernels.strips_together(share.matrix.kind, inputs);
        let strips = (task_work / (strip_bytes * inputs * together)).max(1) * together;
        let first_task = tasks;
        tasks += share.weights.len().div_ceil(strips * strip_bytes) * count.div_ceil(inputs);
        Cut { first_task, strips, inputs }
    };
    let cuts: Vec<Cut> = shares.iter().map(cut).collect();

    pool.run(tasks, &|task, workspace| {
        let index = cuts.partition_point(|cut| cut.first_task <= task) - 1;
        let (share, cut) = (&shares[index], &cuts[index]);
        let (&Share { matrix, output, .. }, task) = (share, task - cut.first_task);
        // Strips vary first, so that a thread's inputs stay in its cache from task to task.
        let task_bytes = cut.strips * matrix.strip_bytes();
        let across = share.weights.len().div_ceil(task_bytes);
        let inputs = piece(task / across, cut.inputs, share.inputs.len());
        let product = Product {
            kind: matrix.kind,
            columns: matrix.columns,
            packing: matrix.packing,
            strips: &share.weights[piece(task % across, task_bytes, share.weights.len())],
            inputs: &share.inputs[inputs.clone()],
        };
        kernels.project(product, workspace, &mut |input, strip, results| {
            let first = share.first_column + (task % across * cut.strips + strip) * STRIP;
            let columns = first..output.width().min(first + results.len());
            // SAFETY: no other task has both these strips and this input.
            let out = unsafe { output.write(share.rows[inputs.start + input], columns) };
            out.copy_from_slice(&results[..out.len()]);
        });
    });
}
