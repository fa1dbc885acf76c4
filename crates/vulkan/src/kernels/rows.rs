//! Passes over rows, and routing.

use outcore_ops::Value;

use super::{Arguments, Setting, Shader, Step, Wave, bits};
use crate::program::{Form, RowPass, Source, tile_room};
use crate::tune::tune;

impl Step<'_> {
    pub(super) fn row_pass(&self, RowPass { source, add, norm, result }: RowPass) -> Wave {
        let (width, count, tables) = (self.graph.shape(result).width, self.count(result), self.program.tables);
        let floats = |value: Value| self.buffer(value, Form::Floats);
        // Threads come in 64s, a group of values each. A few rows take many threads, or many workgroups, to end sooner.
        let groups = width.div_ceil(256);
        let (items, threads) = match (norm, count) {
            (Some(_), _) => {
                let most = if count <= 64 { self.hardware.max_threads.min(tune("norm_threads", 1024)) } else { 256 };
                let items = groups.div_ceil(most / 64);
                (items, 64 * groups.div_ceil(items))
            }
            (None, ..=8) => (1, 64),
            (None, _) => (1, 64 * groups.min(4)),
        };
        let kernel = self.kernel(Shader::Rows, threads).with([(Setting::Width, width), (Setting::Items, items)]);
        let (name, id, kernel, [first, second]) = match source {
            Source::Load(input) => ("load", 0, kernel, [floats(input), 0]),
            Source::Pick(input) => ("pick", 1, kernel, [floats(input), self.scratch(tables.picks)]),
            Source::Gate { gate, up } => ("gate", 2, kernel, [gate, up].map(floats)),
            Source::Mix { input, routing } => {
                ("mix", 3, kernel.with([(Setting::Used, self.count(routing) / count)]), [input, routing].map(floats))
            }
            Source::Fold { result, head_size } => {
                let kernel = kernel.with([(Setting::HeadSize, head_size), (Setting::Split, self.shape.split.into())]);
                ("fold", 4, kernel, [Form::Vectors, Form::States].map(|form| self.buffer(result, form)))
            }
        };

        let kept = norm.and_then(|(_, kept)| kept).map_or(0, floats);
        let mut outputs = [Form::Floats, Form::Rounded, Form::Int8, Form::Halves].map(|form| self.buffer(result, form));
        if matches!(source, Source::Load(input) if input == result) {
            outputs[0] = 0;
        }
        let stages =
            bits(&[&[add.is_some(), kept != 0, norm.is_some()][..], &outputs.map(|address| address != 0)].concat());
        let (base, scale) = add.map_or((0, 0.0), |(base, scale)| (floats(base), scale));
        let (weight, [epsilon, gain]) = self.norm_arguments(norm.map(|(norm, _)| norm));
        let addresses = [&[first, second, self.scratch(tables.tokens), base, kept, weight][..], &outputs].concat();
        Wave::one(
            format!("{name}{}{} {width}", add.map_or("", |_| " add"), norm.map_or("", |_| " norm")),
            kernel.with([(Setting::Source, id), (Setting::Stages, stages)]),
            [width.div_ceil(4 * items * threads), count, 1],
            Arguments::new(&[], &[scale, epsilon, gain, 1.0 / width as f32], &addresses),
        )
    }

    /// The weight's address, then the epsilon and the gain.
    pub(super) fn norm_arguments(&self, norm: Option<outcore_ops::Norm>) -> (u64, [f32; 2]) {
        norm.map_or((0, [0.0; 2]), |norm| {
            ((self.address)(self.placement.vectors[norm.weight.0]), [norm.epsilon, norm.gain])
        })
    }

    pub(super) fn route(&self, logits: Value, result: Value) -> Vec<Wave> {
        let (experts, tokens, slots) = (self.graph.shape(logits).width, self.count(logits), self.count(result));
        let choices = self.buffer(result, Form::Floats);
        let kernel = self.kernel(Shader::Route, experts.next_multiple_of(32).min(256));
        let kernel = kernel.with([(Setting::Width, experts), (Setting::Used, slots / tokens)]);
        let arguments = Arguments::new(&[], &[], &[self.buffer(logits, Form::Floats), choices]);
        let mut waves = vec![Wave::one("route", kernel, [1, tokens, 1], arguments)];
        if let Some(tile) = self.routed_tile(slots, experts) {
            let kernel = self.kernel(Shader::Group, self.hardware.max_threads.min(1024));
            let addresses = [choices, self.buffer(result, Form::List)];
            let arguments = Arguments::new(&[slots, tile_room(slots, experts, tile)], &[], &addresses);
            waves.push(Wave::one(
                "group",
                kernel.with([(Setting::Width, experts), (Setting::Tokens, tile)]),
                [1; 3],
                arguments,
            ));
        }
        waves
    }
}
