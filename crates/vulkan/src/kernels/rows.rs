//! Passes over rows.

use outcore_ops::layout::GROUP;
use outcore_ops::{Norm, Op, Value};

use super::{Arguments, Kernel, Setting, Shader, Step, Wave, bits};
use crate::program::Form;
use crate::stages::{RowPass, Source};

impl Step<'_> {
    pub(super) fn row_pass(&self, pass: RowPass) -> Wave {
        let (count, groups) = (self.count(pass.result), self.graph.shape(pass.result).width.div_ceil(GROUP));
        let split = Some(pass.result).filter(|_| matches!(pass.source, Source::Fold));
        let split = split.map(|result| self.walk(self.graph.layer(result))).filter(|walk| walk.split.is_some());
        // Threads come in 64s, a group of values each. A few rows take many threads, or many workgroups, to end sooner.
        let (shader, threads, items, across) = match pass {
            _ if split.is_some() => (Shader::Fold, GROUP, 1, groups),
            RowPass { norm: Some(_), .. } => {
                let items = groups.div_ceil(if count <= 64 { self.hardware.max_threads.min(1024) / 64 } else { 4 });
                (Shader::Rows, 64 * groups.div_ceil(items), items, 1)
            }
            _ => {
                let together = if count <= 8 { 1 } else { groups.min(4) };
                (Shader::Rows, 64 * together, 1, groups.div_ceil(together))
            }
        };
        let (name, kernel, mut arguments) = self.with_pass(self.kernel(shader, threads), pass, items, true);
        if let Some(last) = split.and_then(|walk| walk.passes.last()) {
            arguments.extend([last.segments.start, last.segments.end].map(|segment| segment as u32));
        }
        Wave::one(name, kernel, [across, count, 1], Arguments::new(&[], &[], &[]).then(arguments))
    }

    /// Adds a pass to a kernel whose threads each take `items` fours. Returns its name and its `PASS_ARGUMENTS` too.
    pub(super) fn with_pass(
        &self,
        kernel: Kernel,
        pass: RowPass,
        items: usize,
        writes: bool,
    ) -> (String, Kernel, Vec<u32>) {
        let RowPass { source, add, norm, result } = pass;
        let (width, tables) = (self.graph.shape(result).width, self.program.tables);
        let floats = |value: Value| self.program.offset(value, Form::Floats);
        let inverse = (1.0 / width as f32).to_bits() as usize;
        let mut kernel =
            kernel.with([(Setting::Width, width), (Setting::PassItems, items), (Setting::InverseWidth, inverse)]);
        let (mut detail, mut vector) = (0, None);
        let (name, id, [first, second]) = match source {
            Source::WeightLoad(input) => ("load", 0, [floats(input), None]),
            Source::Op(Op::SelectRows { input }) => ("pick", 1, [floats(input), Some(tables.picks)]),
            Source::Op(Op::Glu { gate, up, activation }) => {
                let settings =
                    [(Setting::Activation, activation as usize), (Setting::SourceWidth, self.graph.shape(gate).width)];
                kernel = kernel.with(settings);
                ("gate", 2, [gate, up].map(floats))
            }
            Source::Op(Op::MoeCombine { input, routing, scales }) => {
                (kernel, vector) = (kernel.with([(Setting::Used, self.count(routing) / self.count(result))]), scales);
                ("mix", 3, [input, routing].map(floats))
            }
            Source::Fold => {
                let layer = self.graph.layer(result);
                kernel = kernel.with([(Setting::HeadSize, layer.heads.size)]);
                (detail, vector) = (self.tables_of(layer)[1], layer.heads.sinks);
                ("fold", 4, [Form::Vectors, Form::States].map(|form| self.program.offset(result, form)))
            }
            Source::Op(Op::Slice { input, start }) => {
                (kernel, detail) = (kernel.with([(Setting::SourceWidth, self.graph.shape(input).width)]), start / 4);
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
            Source::Op(op) => unreachable!("{op:?} starts no pass"),
        };

        let kept = norm.and_then(|(_, kept)| floats(kept?));
        let mut outputs =
            [Form::Floats, Form::Rounded, Form::Int8, Form::Halves].map(|form| self.program.offset(result, form));
        if matches!(source, Source::WeightLoad(input) if input == result) {
            outputs[0] = None;
        }
        let stages = bits(
            &[
                &[add.is_some(), kept.is_some(), norm.is_some()][..],
                &outputs.map(|it| it.is_some()),
                &[vector.is_some()],
            ]
            .concat(),
        );
        let (base, [scale, sum_gain]) = add.map_or((None, [0.0; 2]), |(base, factors)| (floats(base), factors));
        let (weight, [epsilon, gain]) = self.norm_arguments(norm.map(|(norm, _)| norm));
        let offsets = [Some(writes.into()), first, second, Some(detail), base, kept].into_iter().chain(outputs);
        let words = (offsets.map(|offset| offset.unwrap_or(0) as u32))
            .chain([scale, sum_gain, epsilon, gain].map(f32::to_bits))
            .chain([self.scratch(0), weight, self.vector(vector)].into_iter().flat_map(Arguments::halves));
        let name = format!("{name}{}{} {width}", add.map_or("", |_| " add"), norm.map_or("", |_| " norm"));
        (name, kernel.with([(Setting::Source, id), (Setting::Stages, stages)]), words.collect())
    }

    /// The weight's address, then the epsilon and the gain.
    pub(super) fn norm_arguments(&self, norm: Option<Norm>) -> (u64, [f32; 2]) {
        (self.vector(norm.map(|norm| norm.weight)), norm.map_or([0.0; 2], |norm| [norm.epsilon, norm.gain]))
    }
}
