//! Attention: a wave that prepares the heads, and one for each pass over the history.

use outcore_ops::layout::SEGMENT;
use outcore_ops::{Attention, Heads, Pairing, Value};

use super::{Arguments, Dispatch, Kernel, Pause, Setting, Shader, Step, Wave, Waves, bits};
use crate::Features;
use crate::description::Hardware;
use crate::history::Pass;
use crate::program::{Form, RowPass, Source};

/// So many workgroups, each thread with so many loads in flight, keep a link busy.
const STAGING_GROUPS: usize = 16;
const STAGING_LOADS: usize = 4;

/// The row counts that the attention kernel comes in, ascending.
pub fn item_rows(hardware: Hardware, features: Features, head_size: usize) -> Vec<usize> {
    if !features.float_matrices {
        return vec![1, 2, 4, 8, 16];
    }
    // As attention_units.comp declares it: queries, scores and weights for each row, and the subgroups' stages.
    let shared_bytes = |rows: usize| rows * ((2 * head_size + 16) + 528 + 272 + 12) + 10240 + 64;
    [16, 32].into_iter().filter(|&rows| rows == 16 || shared_bytes(rows) <= hardware.shared_bytes).collect()
}

impl Step<'_> {
    pub(super) fn attend(&self, layer: Attention, result: Value, waves: &mut Waves) {
        let passes = &self.shape.passes;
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
            waves.push(Wave { name: "attention".into(), dispatches, then: Vec::new() });
            let Some(rows) = &pass.helped else { continue };
            if !rows.is_empty() {
                waves.pause(Some(Pause::History(layer, index)));
                waves.push(self.import_attention(layer, result, rows.start, rows.len()));
            }
            if index + 1 < passes.len() {
                waves.push(self.end_round(layer, result, pass));
            }
        }
    }

    fn with_heads(&self, kernel: Kernel, Attention { heads, types, .. }: Attention) -> Kernel {
        let kernel = kernel.with([(Setting::KeyBits, types[0].bits()), (Setting::ValueBits, types[1].bits())]);
        kernel.with([(Setting::Heads, heads.queries), (Setting::KvHeads, heads.kv), (Setting::HeadSize, heads.size)])
    }

    fn prepare_heads(&self, attention: Attention, result: Value) -> Wave {
        let Heads { queries, kv, size, query_norm, key_norm, .. } = attention.heads;
        let (tokens, prepared) = (self.scratch(self.program.tables.tokens), self.buffer(result, Form::Queries));
        let together = 128 / (size / 8);
        let kernel = self.with_heads(self.kernel(Shader::Heads, together * size / 8), attention).with([
            (Setting::Halves, (self.graph.rope.pairing == Pairing::Halves).into()),
            (Setting::Stages, bits(&[query_norm.is_some(), key_norm.is_some()])),
        ]);
        let [(query_weight, query_norm), (key_weight, key_norm)] =
            [query_norm, key_norm].map(|it| self.norm_arguments(it));
        let inputs = [attention.query, attention.key, attention.value].map(|value| self.buffer(value, Form::Floats));
        let arguments = Arguments::new(
            &[attention.offset],
            &[&query_norm[..], &key_norm, &[1.0 / size as f32]].concat(),
            &[&inputs[..], &[query_weight, key_weight, self.scratch(0), tokens, prepared]].concat(),
        );
        Wave::one("heads", kernel, [(queries + 2 * kv).div_ceil(together), self.shape.tokens, 1], arguments)
    }

    /// What fills a pass's bay, if there is such a pass and it has far pages. The host may have to read some first.
    fn stage(&self, layer: Attention, result: Value, pass: usize, waves: &mut Waves) -> Option<Dispatch> {
        let supplied = self.shape.passes.get(pass).filter(|pass| pass.stages)?.supplied;
        waves.pause(supplied.then_some(Pause::SupplyHistory(layer, pass)));
        let bay = self.buffer(result, Form::Bays) + (pass % 2 * self.limits.far.bay_pages * layer.bytes()) as u64;
        let addresses =
            [self.scratch(self.program.tables.starts + 4 * pass), self.scratch(self.program.tables.staged), bay];
        let kernel = self.kernel(Shader::Stage, 256).with([(Setting::Items, STAGING_LOADS)]);
        let arguments = Arguments::new(&[layer.offset, layer.bytes() / 16], &[], &addresses);
        Some(Dispatch { kernel, groups: [STAGING_GROUPS, 1, 1], arguments, work: 0 })
    }

    fn attend_pass(&self, layer: Attention, result: Value, Pass { segments, items, .. }: &Pass) -> Dispatch {
        let (Heads { queries, kv, size, scale, .. }, shape, tables) = (layer.heads, self.shape, self.program.tables);
        let kernel = match self.hardware.units.filter(|_| self.features.float_matrices) {
            Some(units) => self.kernel(Shader::AttentionUnits, 8 * units.lanes).on(units, units.float_k),
            None => self.kernel(Shader::Attention, SEGMENT),
        };
        let kernel = kernel.with([(Setting::Rows, shape.item_rows), (Setting::Split, shape.split.is_some().into())]);
        let tables = [tables.items + 16 * items.start, tables.tokens, tables.pages].map(|offset| self.scratch(offset));
        let buffers = [Form::Queries, Form::Vectors, Form::States, Form::Bays].map(|form| self.buffer(result, form));
        let counts = [layer.offset, segments.start, segments.end];
        let arguments = Arguments::new(&counts, &[scale], &[&tables[..], &buffers].concat());
        let groups = [kv, items.len(), (queries / kv).div_ceil(shape.item_rows)];
        let depth = SEGMENT * shape.split.unwrap_or(segments.len());
        let work = (groups.iter().product::<usize>() * shape.item_rows * depth * 2 * size) as u64;
        Dispatch { kernel: self.with_heads(kernel, layer), groups, arguments, work }
    }

    /// The CPU's results are as [`outcore_ops::history::HistoryTask`] says.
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
        let pass =
            RowPass { source: Source::Fold { result, head_size: layer.heads.size }, add: None, norm: None, result };
        let kernel = self.kernel(Shader::Fold, layer.heads.size).with([(Setting::Split, 1)]);
        let (_, kernel, mut words) = self.with_pass(kernel, pass, 1, true);
        words.extend([segments.start, segments.end].map(|segment| segment as u32));
        let groups = [layer.heads.queries, self.shape.tokens, 1];
        Wave::one("fold round", kernel, groups, Arguments::new(&[], &[], &[]).then(words))
    }
}
