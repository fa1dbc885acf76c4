//! The dispatches of row ops.

use std::ops::Range;

use outcore_ops::layout::GROUP;
use outcore_ops::{MixWeights, Norm, NormForm, Op, Pairing, SpreadWeights, StreamOp, Value, VectorId};

use super::{Arguments, DispatchGroup, Kernel, Setting, Shader, Step, bits};
use crate::compile::{Form, Residual, RowOp, Source};

/// What a fold needs to know of its attention.
struct Folding {
    head_size: usize,
    sinks: Option<VectorId>,
    /// The offset of the table that has each token's last position and first slot.
    tokens: usize,
    /// The segments of the last round, if each has a result of its own.
    split: Option<Range<usize>>,
}

impl Step<'_> {
    fn folding(&self, result: Value) -> Folding {
        if let Op::AttendSparse(layer) = &self.graph.ops[result.0] {
            let (segments, is_split) = self.list_segments(layer);
            let tokens = self.compiled.offset(result, Form::Lengths).expect("a fold reads the lengths");
            return Folding {
                head_size: layer.heads.size,
                sinks: layer.heads.sinks,
                tokens,
                split: is_split.then_some(0..segments),
            };
        }
        let layer = self.graph.layer(result);
        let shape = self.attention_shape(layer);
        let split = shape.split.and(shape.chunks.last()).map(|last| last.segments.clone());
        Folding {
            head_size: layer.heads.value_size(),
            sinks: layer.heads.sinks,
            tokens: self.last_seen_table(layer),
            split,
        }
    }
    pub(super) fn row_op(&self, row_op: RowOp) -> DispatchGroup {
        // Parts that are encoded one by one count as rows.
        let parts = self.graph.encoded_parts(row_op.result);
        let count = self.count(row_op.result) * parts;
        let groups = (self.graph.shape(row_op.result).width / parts / row_op.norm_groups()).div_ceil(GROUP);
        let split = matches!(row_op.source, Source::Fold).then(|| self.folding(row_op.result).split).flatten();
        // Threads come in 64s, a group of values each. A few rows take many threads, or many workgroups, to end sooner.
        let (shader, threads, items, across) = match row_op {
            _ if split.is_some() => (Shader::Fold, GROUP, 1, groups),
            RowOp { norm: Some(_), .. } => {
                // So does a wide row, which would not fit the registers of few.
                let is_few = count * row_op.norm_groups() <= 64 || groups > 48;
                let items = groups.div_ceil(if is_few { self.hardware.max_threads.min(1024) / 64 } else { 4 });
                (Shader::Rows, 64 * groups.div_ceil(items), items, row_op.norm_groups())
            }
            _ => {
                let together = if count <= 8 { 1 } else { groups.min(4) };
                (Shader::Rows, 64 * together, 1, groups.div_ceil(together))
            }
        };
        let (name, kernel, mut arguments) = self.with_row_op(self.kernel(shader, threads), row_op, items, true);
        arguments.extend(split.iter().flat_map(|segments| [segments.start as u32, segments.end as u32]));
        DispatchGroup::one(name, kernel, [across, count, 1], Arguments::new(&[], &[], &[]).then(arguments))
    }

    /// Adds a row op to a kernel whose threads each take `items` fours. Returns its name and its `ROW_OP_ARGUMENTS`
    /// too.
    pub(super) fn with_row_op(
        &self,
        kernel: Kernel,
        row_op: RowOp,
        items: usize,
        writes: bool,
    ) -> (String, Kernel, Vec<u32>) {
        let RowOp { source, add, norm, result } = row_op;
        let parts = self.graph.encoded_parts(result);
        let width = self.graph.shape(result).width / parts;
        let tables = self.compiled.tables;
        let floats = |value: Value| self.compiled.offset(value, Form::Floats);
        let inverse = (1.0 / (width / row_op.norm_groups()) as f32).to_bits() as usize;
        let mut kernel =
            kernel.with([(Setting::Width, width), (Setting::RowOpItems, items), (Setting::InverseWidth, inverse)]);
        if let Some(fused) = norm.filter(|fused| fused.form != NormForm::WHOLE_ROW) {
            kernel = kernel.with([
                (Setting::NormGroups, fused.form.groups),
                (Setting::NormWeights, self.graph.vectors[fused.norm.weight.0].length),
                (Setting::Centers, fused.form.centers.into()),
            ]);
        }
        let mut detail = 0;
        let mut vector = None;
        let (name, id, [first, second]) = match source {
            Source::Load(input) => ("load", 0, [floats(input), None]),
            Source::Op(Op::SelectRows { input }) => ("select", 1, [floats(input), Some(tables.output_tokens)]),
            Source::Op(Op::Glu { gate, up, activation }) | Source::GluOfPartials { gate, up, activation } => {
                let settings =
                    [(Setting::Activation, activation.id()), (Setting::SourceWidth, self.graph.shape(gate).width)];
                kernel = kernel.with(settings);
                detail = activation.limit().map_or(0, f32::to_bits) as usize;
                let mut form = Form::Floats;
                if let (Source::GluOfPartials { .. }, Op::MatMul { matrix, .. }) = (source, &self.graph.ops[gate.0]) {
                    kernel = kernel.with([(Setting::Partials, self.graph.matrices[matrix.0].columns.div_ceil(GROUP))]);
                    form = Form::Partials;
                }
                ("glu", 2, [gate, up].map(|value| self.compiled.offset(value, form)))
            }
            Source::Op(Op::MoeCombine { input, routing, scales }) => {
                (kernel, vector) = (kernel.with([(Setting::Used, self.count(routing) / self.count(result))]), scales);
                ("combine", 3, [input, routing].map(floats))
            }
            Source::Fold => {
                let Folding { head_size, sinks, tokens, .. } = self.folding(result);
                kernel = kernel.with([(Setting::HeadSize, head_size)]);
                (detail, vector) = (tokens, sinks);
                ("fold", 4, [Form::Vectors, Form::States].map(|form| self.compiled.offset(result, form)))
            }
            Source::Op(Op::Slice { input, start }) => {
                kernel = kernel.with([(Setting::SourceWidth, self.graph.shape(input).width / parts)]);
                detail = start / 4;
                ("slice", 5, [floats(input), None])
            }
            Source::Op(Op::Bias { input, bias, routing }) => {
                vector = Some(bias);
                ("bias", 6 + usize::from(routing.is_some()), [floats(input), routing.and_then(floats)])
            }
            Source::Op(Op::Cap { input, limit }) => {
                detail = limit.to_bits() as usize;
                ("cap", 8, [floats(input), None])
            }
            Source::Op(Op::PlaceRows { base, rows }) => {
                detail = floats(rows).expect("a row op reads floats");
                ("place", 9, [floats(base), Some(tables.token_outputs)])
            }
            Source::Op(Op::ConvolveOutputs { input, own_weights, weights }) => {
                let taps = self.graph.vectors[weights.0].length / width;
                kernel =
                    kernel.with([(Setting::Used, taps), (Setting::SourceWidth, self.graph.shape(own_weights).width)]);
                detail = floats(own_weights).expect("a row op reads floats");
                vector = Some(weights);
                ("convolve outputs", 11, [floats(input), Some(tables.output_ranks)])
            }
            Source::Op(Op::Concat { left, right }) => {
                kernel = kernel.with([(Setting::SourceWidth, self.graph.shape(left).width)]);
                ("concat", 10, [left, right].map(floats))
            }
            Source::Op(Op::Rotate { input, rope, size, start }) => {
                let turned = self.graph.rotation_span(rope);
                detail = start / 4;
                kernel = kernel.with([
                    (Setting::SourceWidth, self.graph.rotation_width()),
                    (Setting::HeadSize, size),
                    (Setting::Turned, turned.len()),
                    (Setting::Halves, (self.graph.ropes[rope.0].pairing == Pairing::Halves).into()),
                ]);
                ("rotate", 20, [floats(input), Some(4 * turned.start)])
            }
            Source::Op(Op::Streams { op, count }) => {
                let (name, id, streams, weights) = match op {
                    StreamOp::Repeat { input } => ("repeat", 21, input, None),
                    StreamOp::Mix { streams, weights } => match weights {
                        MixWeights::One => ("mix", 22, streams, None),
                        MixWeights::Gates(gates) => ("mix", 23, streams, Some(gates)),
                        MixWeights::Weighed(weights) => ("mix", 24, streams, Some(weights)),
                    },
                    StreamOp::Spread { streams, delta, weights } => {
                        detail = floats(delta).expect("a row op reads floats");
                        match weights {
                            SpreadWeights::Gates(gates) => ("spread", 25, streams, Some(gates)),
                            SpreadWeights::Weighed(weights) => ("spread", 26, streams, Some(weights)),
                        }
                    }
                    StreamOp::Weigh(_) | StreamOp::Match { .. } => unreachable!("{op:?} starts no row op"),
                };
                let weight_count = weights.map_or(0, |weights| self.graph.shape(weights).width);
                kernel = kernel.with([(Setting::Streams, count), (Setting::SourceWidth, weight_count)]);
                (name, id, [floats(streams), weights.and_then(floats)])
            }
            Source::Op(op) => unreachable!("{op:?} starts no row op"),
        };

        let kept = norm.and_then(|norm| floats(norm.kept?));
        let mut outputs =
            [Form::Floats, Form::Rounded, Form::Int8, Form::Halves].map(|form| self.compiled.offset(result, form));
        if matches!(source, Source::Load(input) if input == result) {
            outputs[0] = None;
        }
        if !row_op.encodes(self.graph) {
            outputs[1..].fill(None);
        }
        let flags = bits(
            &[
                &[add.is_some(), kept.is_some(), norm.is_some()][..],
                &outputs.map(|it| it.is_some()),
                &[vector.is_some()],
            ]
            .concat(),
        );
        let base = add.and_then(|add| floats(add.base));
        let [scale, sum_gain] = add.map_or([0.0; 2], |Residual { scale, gain, .. }| [scale, gain]);
        let (weight, [epsilon, gain]) = self.norm_arguments(norm.map(|fused| fused.norm));
        let offsets = [Some(writes.into()), first, second, Some(detail), base, kept].into_iter().chain(outputs);
        let words = (offsets.map(|offset| offset.unwrap_or(0) as u32))
            .chain([scale, sum_gain, epsilon, gain].map(f32::to_bits))
            .chain([self.scratch(0), weight, self.vector(vector)].into_iter().flat_map(Arguments::halves));
        let name = format!("{name}{}{} {width}", add.map_or("", |_| " add"), norm.map_or("", |_| " norm"));
        (name, kernel.with([(Setting::Source, id), (Setting::Flags, flags)]), words.collect())
    }

    /// The weight's address, then the epsilon and the gain.
    pub(super) fn norm_arguments(&self, norm: Option<Norm>) -> (u64, [f32; 2]) {
        (self.vector(norm.map(|norm| norm.weight)), norm.map_or([0.0; 2], |norm| [norm.epsilon, norm.gain]))
    }
}
