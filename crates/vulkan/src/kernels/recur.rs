//! Delta nets: one wave, in which a workgroup takes one head of one run.

use outcore_ops::{DeltaNet, Value};

use super::{Arguments, Dispatch, Setting, Shader, Step, Wave};
use crate::program::Form;

/// The tokens that share each barrier, unless every run has only one.
const TILE: usize = 8;

impl Step<'_> {
    pub(super) fn recur(&self, net: &DeltaNet, result: Value) -> Wave {
        let (DeltaNet { key_heads, value_heads, size, norm, .. }, tables) = (*net, self.shape.state);
        let kernel = self.kernel(Shader::Recur, size).with([
            (Setting::Heads, value_heads),
            (Setting::KvHeads, key_heads),
            (Setting::HeadSize, size),
            (Setting::Items, self.graph.state.heads_a_page),
            (Setting::Tokens, if self.shape.tokens == tables.runs { 1 } else { TILE }),
        ]);
        let (epsilon, [query_gain, key_gain]) = net.unit_norms();
        let inputs = [net.mixed, net.gate, net.decay, net.step].map(|value| self.buffer(value, Form::Floats));
        let vectors = [net.taps, net.decay_bias, net.decay_rate, norm.weight].map(|vector| self.vector(Some(vector)));
        let arguments = Arguments::new(
            &[net.first_head, tables.run_bytes()],
            &[epsilon, query_gain, key_gain, norm.epsilon, norm.gain, 1.0 / size as f32],
            &[&inputs[..], &vectors, &[self.scratch(self.program.tables.state), self.buffer(result, Form::Floats)]]
                .concat(),
        );
        // Few workgroups take their tokens one after another, so a multiply-add counts for many.
        let work = (64 * self.shape.tokens * value_heads * size * size) as u64;
        Wave::of("recur", Dispatch { kernel, groups: [value_heads, tables.runs, 1], arguments, work })
    }
}
