//! Recurrent layers. A task takes one head through one run's tokens.

use std::array::from_fn;
use std::ops::Range;

use outcore_ops::scalar::{RecurrentHead, RecurrentToken};
use outcore_ops::{Place, Recurrence, Rule, Value};

use super::Step;
use super::attend::span;
use crate::kernels::Workspace;
use crate::pool::Pool;
use crate::slabs::Grid;

/// Where one head finds its part of each token's inputs, other than the gate.
pub(super) struct RecurrentInputs<'a> {
    lines: [Grid<'a, f32>; 3],
    columns: [Range<usize>; 3],
    decay: Grid<'a, f32>,
    decays: Range<usize>,
    step: Option<Grid<'a, f32>>,
    head: usize,
}

impl<'a> RecurrentInputs<'a> {
    pub fn new(net: &Recurrence, head: usize, rows: impl Fn(Value) -> Grid<'a, f32>) -> Self {
        Self {
            lines: net.lines.map(|line| rows(line.input)),
            columns: columns(net, head),
            decay: rows(net.decay),
            decays: span(head, net.decays()),
            step: if let Rule::Delta(rule) = net.rule { Some(rows(rule.step)) } else { None },
            head,
        }
    }

    /// # Safety
    ///
    /// Nothing may write the row meanwhile.
    pub unsafe fn token(&self, row: usize, gate: &'a [f32]) -> RecurrentToken<'a> {
        // SAFETY: the caller's promise.
        unsafe {
            RecurrentToken {
                lines: from_fn(|side| self.lines[side].read(row, self.columns[side].clone())),
                decay: self.decay.read(row, self.decays.clone()),
                step: self.step.map_or(0.0, |step| step.row(row)[self.head]),
                gate,
            }
        }
    }
}

impl Step<'_> {
    pub(super) fn recur(&self, net: &Recurrence, output: Value, pool: &mut Pool<Workspace>) {
        let heads = net.heads;
        let output = self.value(output);
        let gates = if let Rule::Delta(rule) = net.rule { Some(self.value(rule.gate)) } else { None };
        pool.run(self.full.runs.len() * heads.values, &|task, _| {
            let run = &self.full.runs[task / heads.values];
            let rows = self.tokens_of(task / heads.values);
            let index = task % heads.values;
            let inputs = RecurrentInputs::new(net, index, |value| self.value(value));
            let head = self.recurrent_head(net, index);
            // SAFETY: a page that is written has one sequence, and this head one task.
            let mut state = unsafe { self.head_state(net, index, run.state) };
            if run.start == 0 {
                state.fill(0.0);
            }
            let mut copy = Vec::new();
            for row in rows.clone() {
                if let Some(capture) = run.capture.filter(|capture| row == rows.start + capture.tokens) {
                    // SAFETY: as for the state itself.
                    unsafe { self.head_state(net, index, capture.state) }.copy_from_slice(state);
                }
                if row == rows.end - run.tentative {
                    copy = std::mem::take(&mut state).to_vec();
                }
                let state = if copy.is_empty() { &mut *state } else { &mut copy[..] };
                let own = span(index, heads.value_size);
                // SAFETY: an earlier fused op wrote the inputs, and this part of the output is this task's.
                let (token, out) = unsafe {
                    let gate = gates.map_or(&[][..], |gates| gates.read(row, own.clone()));
                    (inputs.token(row, gate), output.write(row, own))
                };
                self.kernels.recur(&head, state, token, out);
            }
        });
    }

    /// # Safety
    ///
    /// Nothing else may use this head of this state meanwhile.
    #[expect(clippy::mut_from_ref, reason = "tasks share slabs without locks")]
    pub(super) unsafe fn head_state(&self, net: &Recurrence, index: usize, state: &[Place]) -> &mut [f32] {
        let floats = net.heads.state_floats();
        let place = self.graph.state.head(state, net.first_head + index);
        // SAFETY: the caller's promise.
        unsafe { self.slabs.grid(place, 1, floats).write(0, 0..floats) }
    }

    pub(super) fn recurrent_head<'a>(&'a self, net: &'a Recurrence, index: usize) -> RecurrentHead<'a> {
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
