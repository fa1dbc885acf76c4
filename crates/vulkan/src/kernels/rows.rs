//! Passes over rows.

use outcore_ops::layout::GROUP;
use outcore_ops::{Norm, Value};

use super::{Arguments, Kernel, Setting, Shader, Step, Wave, bits};
use crate::program::{Form, RowPass, Source};

impl Step<'_> {
    pub(super) fn row_pass(&self, pass: RowPass) -> Wave {
        let (count, groups) = (self.count(pass.result), self.graph.shape(pass.result).width.div_ceil(GROUP));
        // Threads come in 64s, a group of values each. A few rows take many threads, or many workgroups, to end sooner.
        let (shader, threads, items, across) = match pass {
            RowPass { source: Source::Fold { .. }, .. } if self.shape.split.is_some() => {
                (Shader::Fold, GROUP, 1, groups)
            }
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
        if let Some(last) = self.shape.passes.last().filter(|_| shader == Shader::Fold) {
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
        let kernel = kernel.with([(Setting::Width, width), (Setting::PassItems, items)]);
        let (name, id, kernel, [first, second]) = match source {
            Source::Load(input) => ("load", 0, kernel, [floats(input), None]),
            Source::Pick(input) => ("pick", 1, kernel, [floats(input), Some(tables.picks)]),
            Source::Gate { gate, up } => ("gate", 2, kernel, [gate, up].map(floats)),
            Source::Mix { input, routing } => {
                let used = self.count(routing) / self.count(result);
                ("mix", 3, kernel.with([(Setting::Used, used)]), [input, routing].map(floats))
            }
            Source::Fold { result, head_size } => {
                let parts = [Form::Vectors, Form::States].map(|form| self.program.offset(result, form));
                ("fold", 4, kernel.with([(Setting::HeadSize, head_size)]), parts)
            }
        };

        let kept = norm.and_then(|(_, kept)| floats(kept?));
        let mut outputs =
            [Form::Floats, Form::Rounded, Form::Int8, Form::Halves].map(|form| self.program.offset(result, form));
        if matches!(source, Source::Load(input) if input == result) {
            outputs[0] = None;
        }
        let stages =
            bits(&[&[add.is_some(), kept.is_some(), norm.is_some()][..], &outputs.map(|it| it.is_some())].concat());
        let (base, scale) = add.map_or((None, 0.0), |(base, scale)| (floats(base), scale));
        let (weight, [epsilon, gain]) = self.norm_arguments(norm.map(|(norm, _)| norm));
        let offsets = [Some(writes.into()), first, second, Some(tables.tokens), base, kept].into_iter().chain(outputs);
        let words = (offsets.map(|offset| offset.unwrap_or(0) as u32))
            .chain([scale, epsilon, gain, 1.0 / width as f32].map(f32::to_bits))
            .chain([self.scratch(0), weight].into_iter().flat_map(Arguments::halves));
        let name = format!("{name}{}{} {width}", add.map_or("", |_| " add"), norm.map_or("", |_| " norm"));
        (name, kernel.with([(Setting::Source, id), (Setting::Stages, stages)]), words.collect())
    }

    /// The weight's address, then the epsilon and the gain.
    pub(super) fn norm_arguments(&self, norm: Option<Norm>) -> (u64, [f32; 2]) {
        norm.map_or((0, [0.0; 2]), |norm| {
            ((self.address)(self.placement.vectors[norm.weight.0]), [norm.epsilon, norm.gain])
        })
    }
}
