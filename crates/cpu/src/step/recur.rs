//! Recurrent layers. A task takes one head through one run's tokens.

use std::array::from_fn;
use std::ops::Range;

use outcore_ops::scalar::{RecurrentHead, RecurrentToken};
use outcore_ops::{Recurrence, Rule, Value};

use super::Step;
use super::attend::span;
use crate::kernels::Workspace;
use crate::pool::Pool;

impl Step<'_> {
    pub(super) fn recur(&self, net: &Recurrence, output: Value, pool: &mut Pool<Workspace>) {
        let heads = net.heads;
        let runs = &self.full.runs;
        let lines = net.lines.map(|line| self.value(line.input));
        let [decay, output] = [net.decay, output].map(|value| self.value(value));
        let step_and_gate = match net.rule {
            Rule::Delta(rule) => Some([rule.step, rule.gate].map(|value| self.value(value))),
            Rule::Mamba { .. } => None,
        };
        pool.run(runs.len() * heads.values, &|task, _| {
            let run = task / heads.values;
            let index = task % heads.values;
            let columns = columns(net, index);
            let head = self.recurrent_head(net, index);
            let place = self.graph.state.head(runs[run].state, net.first_head + index);
            let floats = heads.state_floats();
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
                    let own = span(index, heads.value_size);
                    let lines = from_fn(|side| lines[side].read(row, columns[side].clone()));
                    let decay = decay.read(row, span(index, net.decays()));
                    let (step, gate) = match &step_and_gate {
                        Some([step, gate]) => (step.row(row)[index], gate.read(row, own.clone())),
                        None => (0.0, &[][..]),
                    };
                    (RecurrentToken { lines, decay, step, gate }, output.write(row, own))
                };
                self.kernels.recur(&head, state, token, out);
            }
        });
    }

    fn recurrent_head<'a>(&'a self, net: &'a Recurrence, index: usize) -> RecurrentHead<'a> {
        let columns = columns(net, index);
        let (conv_bias, result_weights) = match net.rule {
            Rule::Delta(rule) => (None, self.vector(rule.norm.weight)),
            Rule::Mamba { conv_bias, skip } => (conv_bias, &self.vector(skip)[span(index, 1)]),
        };
        let taps = |side: usize| self.vector(net.lines[side].taps).as_chunks::<{ Recurrence::TAPS }>().0;
        RecurrentHead {
            net,
            taps: from_fn(|side| taps(side)[columns[side].clone()].as_flattened()),
            conv_bias: columns.map(|columns| conv_bias.map_or(&[][..], |bias| &self.vector(bias)[columns])),
            decay_bias: &self.vector(net.decay_bias)[span(index, net.decays())],
            decay_rate: self.vector(net.decay_rate)[index],
            result_weights,
        }
    }
}

/// Where a value head's query, key and value are in their inputs.
fn columns(net: &Recurrence, head: usize) -> [Range<usize>; 3] {
    from_fn(|side| {
        let size = net.heads.sizes()[side];
        let start = net.lines[side].start + net.heads.read_by(head)[side] * size;
        start..start + size
    })
}
