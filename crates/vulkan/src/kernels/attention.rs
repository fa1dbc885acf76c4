//! Attention: a wave that prepares the heads, and one for each pass over the history.

use outcore_ops::layout::SEGMENT;
use outcore_ops::{Attention, Heads, Pairing, Value};

use super::{Arguments, Dispatch, Kernel, Pause, Setting, Shader, Step, Wave, Waves, bits};
use crate::batch::Walk;
use crate::description::Units;
use crate::history::Pass;
use crate::items::{ItemKernel, Method, SUBGROUPS};
use crate::program::Form;
use crate::stages::{RowPass, Source};

/// So many workgroups, each thread with so many loads in flight, keep a link busy.
const STAGING_GROUPS: usize = 16;
const STAGING_LOADS: usize = 4;

impl Step<'_> {
    pub(super) fn walk(&self, layer: &Attention) -> &Walk {
        if layer.ring.is_some() { &self.shape.windowed } else { &self.shape.full }
    }

    /// The offsets of a layer's items, tokens and pages.
    pub(super) fn tables_of(&self, layer: &Attention) -> [usize; 3] {
        let (tables, state) = (self.program.tables, self.shape.state);
        let Some([tokens, pages, _]) = layer.ring.map(|ring| state.ring(ring)) else {
            return [tables.items, tables.tokens, tables.pages];
        };
        [state.items(), tokens, pages].map(|offset| tables.state + offset)
    }

    fn bays(&self, layer: Attention, result: Value) -> u64 {
        self.buffer(layer.ring.map_or(result, |_| layer.owner), Form::Bays)
    }

    pub(super) fn attend(&self, layer: Attention, result: Value, waves: &mut Waves) {
        let Walk { kernel, passes, .. } = self.walk(&layer);
        let name = if matches!(kernel.method, Method::Tiles { .. }) { "attention in tiles" } else { "attention" };
        waves.push(self.prepare_heads(layer, result));
        if passes.iter().any(|pass| pass.helped.as_ref().is_some_and(|rows| !rows.is_empty())) {
            let (queries, bytes) = (self.buffer(result, Form::Queries), self.float_bytes(result) / 2);
            waves.push(Wave::of("export", self.copy(queries, self.exchange(self.program.cpu_input), bytes)));
            waves.pause(Some(Pause::Mark));
        }
        if let Some(stage) = self.stage(layer, result, 0, waves) {
            waves.push(Wave::of("stage history", stage));
        }
        for (index, pass) in passes.iter().enumerate() {
            let mut dispatches = Vec::from_iter(self.stage(layer, result, index + 1, waves));
            dispatches.push(self.attend_pass(layer, result, pass));
            waves.push(Wave { name: name.into(), dispatches, then: Vec::new() });
            let Some(rows) = &pass.helped else { continue };
            if !rows.is_empty() {
                waves.pause(Some(Pause::History(layer, index)));
                waves.push(self.import_attention(layer, result, rows.start, rows.len()));
            }
            if index + 1 < passes.len() {
                waves.push(self.end_round(layer, result, pass));
            }
        }
        if let Some(ring) = layer.ring.filter(|_| self.shape.state.returns > 0 && self.graph.is_last_reader(result)) {
            let returns = self.scratch(self.program.tables.state + self.shape.state.ring(ring)[2]);
            let arguments =
                Arguments::new(&[layer.offset, layer.bytes() / 16], &[], &[returns, self.bays(layer, result)]);
            waves.push(Wave::one(
                "empty bay",
                self.kernel(Shader::EmptyBay, 256),
                [1, self.shape.state.returns, 1],
                arguments,
            ));
        }
    }

    fn with_heads(&self, kernel: Kernel, Attention { heads, types, .. }: Attention) -> Kernel {
        let kernel = kernel.with([(Setting::KeyBits, types[0].bits()), (Setting::ValueBits, types[1].bits())]);
        kernel.with([(Setting::Heads, heads.queries), (Setting::KvHeads, heads.kv), (Setting::HeadSize, heads.size)])
    }

    fn prepare_heads(&self, layer: Attention, result: Value) -> Wave {
        let Heads { queries, kv, size, norms, rope, .. } = layer.heads;
        let (together, turned) = (128 / (size / 8), self.graph.rotation_span(rope));
        let kernel = self.with_heads(self.kernel(Shader::Heads, together * size / 8), layer).with([
            (Setting::Halves, (self.graph.ropes[rope.0].pairing == Pairing::Halves).into()),
            (Setting::Turned, turned.len()),
            (Setting::Stages, bits(&[&norms.map(|norm| norm.is_some())[..], &[layer.appended.is_some()]].concat())),
        ]);
        let (weights, norms): (Vec<u64>, Vec<[f32; 2]>) =
            norms.into_iter().map(|norm| self.norm_arguments(norm)).unzip();
        let [key, value] = layer.appended.unwrap_or([layer.query; 2]);
        let inputs = [layer.query, key, value].map(|value| self.buffer(value, Form::Floats));
        let tables = [4 * turned.start, self.tables_of(&layer)[1]].map(|offset| self.scratch(offset));
        let arguments = Arguments::new(
            &[layer.offset, 4 * self.graph.rotation_width()],
            &[&[1.0 / size as f32], norms.as_flattened()].concat(),
            &[&inputs[..], &weights, &tables, &[self.buffer(result, Form::Queries), self.bays(layer, result)]].concat(),
        );
        let heads = queries + layer.appended.map_or(0, |_| 2 * kv);
        Wave::one("heads", kernel, [heads.div_ceil(together), self.shape.tokens, 1], arguments)
    }

    /// What fills a pass's bay, if there is such a pass and it has far pages. The host may have to read some first.
    fn stage(&self, layer: Attention, result: Value, pass: usize, waves: &mut Waves) -> Option<Dispatch> {
        let supplied = self.walk(&layer).passes.get(pass).filter(|pass| pass.stages)?.supplied;
        waves.pause(supplied.then_some(Pause::SupplyHistory(layer, pass)));
        let bay = self.buffer(result, Form::Bays) + (pass % 2 * self.limits.far.staging_pages * layer.bytes()) as u64;
        let addresses =
            [self.scratch(self.program.tables.starts + 4 * pass), self.scratch(self.program.tables.staged), bay];
        let kernel = self.kernel(Shader::Stage, 256).with([(Setting::Items, STAGING_LOADS)]);
        let arguments = Arguments::new(&[layer.offset, layer.bytes() / 16], &[], &addresses);
        Some(Dispatch { kernel, groups: [STAGING_GROUPS, 1, 1], arguments, work: 0 })
    }

    fn attend_pass(&self, layer: Attention, result: Value, Pass { segments, items, .. }: &Pass) -> Dispatch {
        let (Heads { queries, kv, size, scale, window, .. }, shape) = (layer.heads, self.walk(&layer));
        let ItemKernel { method, rows, tokens } = shape.kernel;
        let on_units = |shader, units: Units| self.kernel(shader, SUBGROUPS * units.lanes).on(units, units.float_k);
        let kernel = match method {
            Method::Tiles { units, step, team } => on_units(Shader::AttentionTiles, units)
                .with([(Setting::Step, step), (Setting::Across, team)])
                .with([(Setting::SameLayout, self.features.matrix_layout.into())]),
            Method::Units(units) => on_units(Shader::AttentionUnits, units),
            Method::Threads => {
                let teams = if rows > 4 && rows.is_multiple_of(2) { 2 } else { 1 };
                self.kernel(Shader::Attention, SEGMENT).with([(Setting::Items, teams)])
            }
        };
        let kernel = kernel.with([(Setting::Rows, rows), (Setting::Split, shape.split.is_some().into())]);
        let kernel = kernel.with([(Setting::Tokens, tokens), (Setting::Window, window.unwrap_or(0))]);
        let [first_item, tokens, pages] = self.tables_of(&layer);
        let tables = [first_item + 16 * items.start, tokens, pages].map(|offset| self.scratch(offset));
        let buffers = [Form::Queries, Form::Vectors, Form::States].map(|form| self.buffer(result, form));
        let counts = [layer.offset, segments.start, segments.end];
        let arguments =
            Arguments::new(&counts, &[scale], &[&tables[..], &buffers, &[self.bays(layer, result)]].concat());
        let groups = [kv, items.len(), shape.kernel.parts(queries / kv)];
        let depth = (SEGMENT * shape.split.unwrap_or(segments.len())).min(window.map_or(usize::MAX, |it| it + SEGMENT));
        let work = (groups.iter().product::<usize>() * shape.kernel.work() * depth * size) as u64;
        Dispatch { kernel: self.with_heads(kernel, layer), groups, arguments, work }
    }

    /// The CPU's results are as [`outcore_ops::history::AttentionTask`] says.
    fn import_attention(&self, layer: Attention, result: Value, first: usize, rows: usize) -> Wave {
        let (width, slots) = (self.graph.shape(result).width, self.scratch(self.program.tables.helped + 4 * first));
        let import = |(form, offset, width): (Form, usize, usize)| {
            let addresses = [self.exchange(self.program.cpu_results + offset), self.buffer(result, form), slots];
            let import = self.import(rows, [width; 3], addresses);
            Dispatch { kernel: import.kernel.with([(Setting::Routed, 0), (Setting::Split, 1)]), ..import }
        };
        let parts = [(Form::Vectors, 0, width), (Form::States, 4 * rows * width, 2 * layer.heads.queries)];
        Wave { name: "import".into(), dispatches: parts.map(import).into(), then: Vec::new() }
    }

    fn end_round(&self, layer: Attention, result: Value, Pass { segments, .. }: &Pass) -> Wave {
        let pass = RowPass { source: Source::Fold, add: None, norm: None, result };
        let kernel = self.kernel(Shader::Fold, layer.heads.size).with([(Setting::Split, 1)]);
        let (_, kernel, mut words) = self.with_pass(kernel, pass, 1, true);
        words.extend([segments.start, segments.end].map(|segment| segment as u32));
        let groups = [layer.heads.queries, self.shape.tokens, 1];
        Wave::one("fold round", kernel, groups, Arguments::new(&[], &[], &[]).then(words))
    }
}
