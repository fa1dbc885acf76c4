//! Delta nets. A task takes one head through one run's tokens.

use outcore_ops::scalar::{DeltaHead, DeltaToken};
use outcore_ops::{DeltaNet, Value};

use super::Step;
use super::attend::span;
use crate::kernels::Workspace;
use crate::pool::Pool;

impl Step<'_> {
    pub(super) fn recur(&self, net: &DeltaNet, output: Value, pool: &mut Pool<Workspace>) {
        let DeltaNet { key_heads, value_heads, size, .. } = *net;
        let runs = &self.full.runs;
        let [mixed, gate, decay, step, output] =
            [net.mixed, net.gate, net.decay, net.step, output].map(|value| self.value(value));
        pool.run(runs.len() * value_heads, &|task, _| {
            let run = task / value_heads;
            let index = task % value_heads;
            let lines = [index % key_heads, key_heads + index % key_heads, 2 * key_heads + index];
            let head = DeltaHead {
                net,
                taps: lines.map(|line| &self.vector(net.taps)[span(line, size * DeltaNet::TAPS)]),
                decay_bias: self.vector(net.decay_bias)[index],
                decay_rate: self.vector(net.decay_rate)[index],
                norm_weight: self.vector(net.norm.weight),
            };
            let place = self.graph.state.head(runs[run].state, net.first_head + index);
            let floats = DeltaNet::head_floats(size);
            // SAFETY: a page that is written has one sequence, and this head one task.
            let mut state = unsafe { self.slabs.grid(place, 1, floats).write(0, 0..floats) };
            if runs[run].start == 0 {
                state.fill(0.0);
            }
            let first = self.full.tokens.partition_point(|token| token.run < run);
            let end = first + runs[run].tokens;
            let mut copy = Vec::new();
            for row in first..end {
                if let Some(capture) = runs[run].capture.filter(|capture| row == first + capture.tokens) {
                    let place = self.graph.state.head(capture.state, net.first_head + index);
                    // SAFETY: as for the state itself.
                    unsafe { self.slabs.grid(place, 1, floats).write(0, 0..floats) }.copy_from_slice(state);
                }
                if row == end - runs[run].tentative {
                    copy = std::mem::take(&mut state).to_vec();
                }
                let state = if copy.is_empty() { &mut *state } else { &mut copy[..] };
                // SAFETY: an earlier fused op wrote the inputs, and this part of the output is this task's.
                let (token, out) = unsafe {
                    let mixed = lines.map(|line| mixed.read(row, span(line, size)));
                    let gate = gate.read(row, span(index, size));
                    let decay = decay.row(row)[index];
                    let step = step.row(row)[index];
                    (DeltaToken { mixed, gate, decay, step }, output.write(row, span(index, size)))
                };
                self.kernels.recur(&head, state, token, out);
            }
        });
    }
}
