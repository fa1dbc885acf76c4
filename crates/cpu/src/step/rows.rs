//! Operations on rows.

use std::ops::Range;

use outcore_ops::scalar::math::sigmoid;
use outcore_ops::scalar::{self, streams};
use outcore_ops::{MixWeights, Norm, NormForm, Op, RoutingInputs, Rows, SpreadWeights, StreamOp, Value, VectorId};

use super::{Step, piece};
use crate::kernels::Workspace;
use crate::pool::Pool;
use crate::schedule::RowJob;

/// About how many values are worth a task: whole blocks.
const TASK_VALUES: usize = 2048;

impl Step<'_> {
    pub(super) fn rows(&self, rows: Rows, jobs: &[RowJob], pool: &mut Pool<Workspace>) {
        let rows = self.count(rows);
        let width = |&(RowJob::Compute(value) | RowJob::Encode(value, _) | RowJob::Export(value, _)): &RowJob| {
            self.graph.shape(value).width
        };
        let widest = jobs.iter().map(width).fold(1, usize::max);
        let by_columns = |job: &RowJob| match *job {
            RowJob::Compute(output) => match self.graph.ops[output.0] {
                Op::Glu { gate, .. } => [1, width(job)].contains(&self.graph.shape(gate).width),
                op => matches!(op, Op::Add { .. } | Op::Cap { .. }),
            },
            RowJob::Encode(..) | RowJob::Export(..) => true,
        };
        let cut = rows < pool.threads() && jobs.iter().all(|job| by_columns(job) && width(job) == widest);
        let task_columns = if cut { TASK_VALUES } else { widest };
        let task_rows = TASK_VALUES.div_ceil(widest);
        let parts = widest.div_ceil(task_columns);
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
    /// No other thread uses this part of the fused op's outputs.
    unsafe fn row_job(&self, job: RowJob, row: usize, columns: Range<usize>) {
        // SAFETY: an input comes from an earlier fused op, or from an earlier job on this same part.
        let read = |value: Value, row: usize| unsafe { self.value(value).read(row, columns.clone()) };
        // SAFETY: as above.
        let whole = |value: Value| unsafe { self.value(value).row(row) };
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
            RowJob::Export(value, first) => {
                let exported = self.exported(self.graph.shape(value).rows);
                // SAFETY: the part is this thread's.
                let out = unsafe { exported.write(row, first + columns.start..first + columns.end) };
                return out.copy_from_slice(read(value, row));
            }
        };
        // SAFETY: the part is this thread's, and each arm below calls this at most once.
        let out = || unsafe { self.value(output).write(row, columns.clone()) };
        match self.graph.ops[output.0] {
            Op::Norm { input, norm, form } => self.norm(whole(input), norm, form, out()),
            Op::Rotate { input, rope, size, start } => {
                let out = out();
                out.copy_from_slice(whole(input));
                for head in out.chunks_exact_mut(size) {
                    scalar::rotate(&mut head[start..], self.graph.ropes[rope.0].pairing, self.rotations(row, rope));
                }
            }
            Op::Streams { op, count } => self.streams(op, count, &whole, out()),
            Op::Slice { input, start } => out().copy_from_slice(&whole(input)[start..][columns.clone()]),
            Op::Bias { input, bias, routing } => {
                let expert = routing.map_or(0, |routing| whole(routing)[0].to_bits() as usize);
                scalar::bias(whole(input), &self.vector(bias)[expert * columns.len()..], out());
            }
            Op::Glu { gate, up, activation } => {
                let is_narrow = self.graph.shape(gate).width < self.graph.shape(up).width;
                let gate = if is_narrow { whole(gate) } else { read(gate, row) };
                self.kernels.glu(activation, gate, read(up, row), out());
            }
            Op::Add { base, delta, scale, gain } => {
                self.kernels.add(read(base, row), read(delta, row), [scale, gain], out());
            }
            Op::Cap { input, limit } => self.kernels.cap(read(input, row), limit, out()),
            Op::MoeCombine { input, routing, scales } => {
                let scales = scales.map(|scales| self.vector(scales));
                self.kernels.moe_combine(slots(input), bytemuck::cast_slice(slots(routing)), scales, out());
            }
            Op::SelectRows { input } => out().copy_from_slice(read(input, self.selected[row])),
            Op::PlaceRows { base, rows } => {
                let placed = self.selected.binary_search(&row).map(|output| read(rows, output));
                out().copy_from_slice(placed.unwrap_or_else(|_| read(base, row)));
            }
            Op::Concat { left, right } => {
                let (first, second) = out().split_at_mut(self.graph.shape(left).width);
                first.copy_from_slice(whole(left));
                second.copy_from_slice(whole(right));
            }
            Op::Route { logits, rule, inputs: RoutingInputs { bias, selection_bias, given }, .. } => {
                let [bias, selection_bias] = [bias, selection_bias].map(|bias| bias.map(|bias| self.vector(bias)));
                let inputs = RoutingInputs { bias, selection_bias, given: given.map(whole) };
                let choices = self.by_token(output);
                // SAFETY: the token is this thread's.
                let choices = unsafe { choices.write(row, 0..choices.width()) };
                scalar::route(whole(logits), rule, inputs, bytemuck::cast_slice_mut(choices));
            }
            op => unreachable!("{op:?} is no operation on rows"),
        }
    }

    pub(super) fn convolve_outputs(
        &self,
        input: Value,
        own_weights: Value,
        weights: VectorId,
        output: Value,
        pool: &mut Pool<Workspace>,
    ) {
        let width = self.graph.shape(output).width;
        let weights = self.vector(weights);
        let ranks: Vec<usize> = self.full.runs.iter().flat_map(|run| 0..run.outputs).collect();
        pool.run(ranks.len(), &|row, _| {
            // SAFETY: earlier fused ops wrote the inputs, and each task has its own row of the result.
            let (own, sum) = unsafe { (self.value(own_weights).row(row), self.value(output).write(row, 0..width)) };
            sum.fill(0.0);
            let taps = weights.chunks(width).zip(own.chunks(own.len() * width / weights.len()));
            for (tap, (weights, own)) in taps.take(ranks[row] + 1).enumerate() {
                // SAFETY: as above.
                scalar::add_tap(unsafe { self.value(input).row(row - tap) }, weights, own, sum);
            }
        });
    }

    fn norm(&self, input: &[f32], norm: Norm, form: NormForm, out: &mut [f32]) {
        let width = input.len() / form.groups;
        let weights = self.vector(norm.weight).chunks_exact(width).cycle();
        for ((input, out), weight) in input.chunks_exact(width).zip(out.chunks_exact_mut(width)).zip(weights) {
            if form.centers {
                out.copy_from_slice(input);
                scalar::center(out);
                scalar::norm(out, weight, norm);
            } else {
                self.kernels.norm(input, weight, norm, out);
            }
        }
    }

    /// `row` gives the token's row of a value.
    fn streams<'r>(&self, op: StreamOp, count: usize, row: &dyn Fn(Value) -> &'r [f32], out: &mut [f32]) {
        match op {
            StreamOp::Repeat { input } => {
                out.chunks_mut(out.len() / count).for_each(|out| out.copy_from_slice(row(input)))
            }
            StreamOp::Mix { streams: input, weights } => match weights {
                MixWeights::One => streams::mix(row(input), |_, _| 1.0, out),
                MixWeights::Gates(gates) => {
                    let gates = row(gates);
                    streams::mix(row(input), |_, column| sigmoid(gates[column]), out);
                }
                MixWeights::Weighed(weights) => {
                    let weights = row(weights);
                    streams::mix(row(input), |stream, _| weights[stream], out);
                }
            },
            StreamOp::Spread { streams: input, delta, weights } => match weights {
                SpreadWeights::Gates(gates) => streams::spread_by_gates(row(input), row(delta), row(gates), out),
                SpreadWeights::Weighed(weights) => {
                    streams::spread_by_weights(row(input), row(delta), row(weights), out)
                }
            },
            StreamOp::Weigh(weighing) => {
                out.copy_from_slice(row(weighing.logits));
                streams::weigh(&weighing, count, self.vector(weighing.scales), self.vector(weighing.biases), out);
            }
            StreamOp::Match { keys, queries, value } => {
                let width = out.len() / count;
                let pairs = row(keys).chunks_exact(width).zip(row(queries).chunks_exact(width));
                for ((key, query), out) in pairs.zip(out.chunks_exact_mut(width)) {
                    streams::match_stream(key, query, row(value), out);
                }
            }
        }
    }
}
