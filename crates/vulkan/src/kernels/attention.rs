//! Attention: a wave that prepares the heads, and one that attends.

use outcore_ops::layout::SEGMENT;
use outcore_ops::{Attention, Heads, Pairing, Value};

use super::{Arguments, Dispatch, Setting, Shader, Step, Wave, bits};
use crate::Features;
use crate::description::Hardware;
use crate::program::Form;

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
    pub(super) fn attend(&self, attention: Attention, result: Value) -> [Wave; 2] {
        let (Heads { queries, kv, size, query_norm, key_norm, scale }, shape) = (attention.heads, self.shape);
        let heads = [(Setting::Heads, queries), (Setting::KvHeads, kv), (Setting::HeadSize, size)];
        let (tables, prepared) = (self.program.tables, self.buffer(result, Form::Queries));
        let tokens = self.scratch(tables.tokens);

        let together = 128 / (size / 8);
        let kernel = self.kernel(Shader::Heads, together * size / 8).with(heads).with([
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
        let prepare = Wave::one("heads", kernel, [(queries + 2 * kv).div_ceil(together), shape.tokens, 1], arguments);

        let kernel = match self.hardware.units.filter(|_| self.features.float_matrices) {
            Some(units) => self.kernel(Shader::AttentionUnits, 8 * units.lanes).on(units, units.float_k),
            None => self.kernel(Shader::Attention, SEGMENT),
        };
        let kernel = kernel.with(heads).with([(Setting::Rows, shape.item_rows), (Setting::Split, shape.split.into())]);
        let [vectors, states] = [Form::Vectors, Form::States].map(|form| self.buffer(result, form));
        let addresses = [self.scratch(tables.items), tokens, self.scratch(tables.pages), prepared, vectors, states];
        let groups = [kv, shape.items, (queries / kv).div_ceil(shape.item_rows)];
        let work = (groups.iter().product::<usize>() * shape.item_rows * shape.depth * 2 * size) as u64;
        let dispatch =
            Dispatch { kernel, groups, arguments: Arguments::new(&[attention.offset], &[scale], &addresses), work };
        [prepare, Wave::of("attention", dispatch)]
    }
}
