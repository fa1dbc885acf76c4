//! Delta nets: one wave if each run has one token, and otherwise three.

use outcore_ops::{DeltaNet, Value};

use super::{Arguments, Dispatch, Setting, Shader, Step, Wave, Waves};
use crate::program::Form;

/// The tokens that a workgroup takes at once, outside the recurrence and in it.
const TILE: usize = 8;
const ADVANCING_TILE: usize = 16;

impl Step<'_> {
    pub(super) fn recur(&self, net: &DeltaNet, result: Value, waves: &mut Waves) {
        let (DeltaNet { key_heads, value_heads, size, norm, .. }, tables) = (*net, self.shape.state);
        let kernel = self.kernel(Shader::Recur, size).with([
            (Setting::Heads, value_heads),
            (Setting::KvHeads, key_heads),
            (Setting::HeadSize, size),
            (Setting::Items, self.graph.state.heads_a_page),
        ]);
        let (epsilon, [query_gain, key_gain]) = net.unit_norms();
        let inputs = [net.mixed, net.gate, net.decay, net.step].map(|value| self.buffer(value, Form::Floats));
        let vectors = [net.taps, net.decay_bias, net.decay_rate, norm.weight].map(|vector| self.vector(Some(vector)));
        let own = [Form::Prepared, Form::Floats].map(|form| self.buffer(result, form));
        let arguments = Arguments::new(
            &[net.first_head, tables.run_bytes()],
            &[epsilon, query_gain, key_gain, norm.epsilon, norm.gain, 1.0 / size as f32],
            &[&inputs[..], &vectors, &[self.scratch(self.program.tables.state)], &own].concat(),
        );
        let dispatch = |stage, threads, tile, depth, work| Dispatch {
            kernel: kernel.clone().with([
                (Setting::Stages, stage),
                (Setting::Threads, threads),
                (Setting::Tokens, tile),
            ]),
            groups: [value_heads, tables.runs, depth],
            arguments: arguments.clone(),
            work,
        };
        // Few workgroups take their tokens one after another, so a multiply-add counts for many.
        let work = (64 * self.shape.tokens * value_heads * size * size) as u64;
        if self.shape.tokens == tables.runs && 4 * size <= self.hardware.max_threads {
            return waves.push(Wave::of("recur", dispatch(0, 4 * size, 1, 1, work)));
        }
        let tiles = self.shape.tokens.div_ceil(TILE * tables.runs);
        waves.push(Wave::of("prepare recur", dispatch(1, size, TILE, tiles, 0)));
        waves.push(Wave::of("recur", dispatch(2, size, ADVANCING_TILE, 4, work)));
        waves.push(Wave::of("finish recur", dispatch(3, size, TILE, tiles, 0)));
    }
}
