//! Operations on the rows of the last few positions, and the upkeep of their rings.

use bytemuck::Pod;
use outcore_ops::scalar::{self, Pooled};
use outcore_ops::{Convolution, History, Place, PoolMember, Pooling, Value};

use super::attend::span;
use super::{Step, Token};
use crate::kernels::Workspace;
use crate::pool::Pool;
use crate::slabs::Grid;

impl<'a> Step<'a> {
    pub(super) fn convolve(&self, convolution: &Convolution, output: Value, pool: &mut Pool<Workspace>) {
        let Convolution { rows: history, weights, taps, dilation } = *convolution;
        let [input, output] = [history.input, output].map(|value| self.value(value));
        pool.run(self.tokens(), &|token, _| {
            let earlier = |tap: usize| self.full.tokens[token].position.checked_sub((taps - 1 - tap) * dilation);
            let rows: Vec<_> = (0..taps).map(|tap| Some(self.recall(&history, input, token, earlier(tap)?))).collect();
            // SAFETY: each task has its own row.
            scalar::convolve(&rows, self.vector(weights), unsafe { output.write(token, 0..output.width()) });
        });
        self.remember(&history, input);
    }

    pub(super) fn pool(&self, pooling: &Pooling, output: Value, pool: &mut Pool<Workspace>) {
        let output = self.value(output);
        pool.run(self.tokens(), &|token, _| {
            let pooled = |PoolMember { position, half }| {
                let columns = span(half, output.width());
                let row = |history: &History| self.recall(history, self.value(history.input), token, position);
                let values = row(&pooling.rows);
                let gates = pooling.gates.map(|gates| {
                    let biases = &self.vector(gates.biases)[span(position % pooling.group, values.len())];
                    [&row(&gates.rows)[columns.clone()], &biases[columns.clone()]]
                });
                Pooled { values: &values[columns], gates }
            };
            let members: Vec<Pooled> = pooling.members(self.full.tokens[token].position).map(pooled).collect();
            // SAFETY: each task has its own row.
            scalar::pool(&members, unsafe { output.write(token, 0..output.width()) });
        });
        for history in [pooling.rows].into_iter().chain(pooling.gates.map(|gates| gates.rows)) {
            self.remember(&history, self.value(history.input));
        }
    }

    /// The row at a token's own position or at an earlier one. `rows` are the step's own, which have been written.
    pub(super) fn recall<T: Pod>(&self, history: &History, rows: Grid<'a, T>, token: usize, wanted: usize) -> &'a [T] {
        let Token { run, position, .. } = self.full.tokens[token];
        let run = &self.full.runs[run];
        // SAFETY: only `remember` writes a ring, when no round is running.
        unsafe {
            match wanted >= run.start {
                true => rows.row(token - (position - wanted)),
                false => self.slabs.grid(history.place(run.state, wanted), 1, rows.width()).row(0),
            }
        }
    }

    /// Writes the step's rows to the ring, and to the captured copies of it.
    pub(super) fn remember<T: Pod>(&self, history: &History, rows: Grid<'a, T>) {
        for (index, run) in self.full.runs.iter().enumerate() {
            let last = self.tokens_of(index).end - 1;
            let write = |state: &[Place], position: usize| {
                let slot = self.slabs.grid(history.place(state, position), 1, rows.width());
                // SAFETY: no round is running. The row comes from the step, or from another state's ring.
                unsafe { slot.write(0, 0..rows.width()) }.copy_from_slice(self.recall(history, rows, last, position));
            };
            if let Some(capture) = run.capture {
                history.held(run.start + capture.tokens).for_each(|position| write(capture.state, position));
            }
            history.remembered(run).for_each(|position| write(run.state, position));
        }
    }
}
