//! Delta nets: one dispatch group if each run has one token and a workgroup can hold a head, and otherwise three.

use outcore_ops::{DeltaNet, Value};

use super::{Arguments, Dispatch, DispatchGroup, DispatchGroups, Setting, Shader, Step, Work};
use crate::Workaround;
use crate::compile::Form;

/// The tokens that a workgroup takes at once, outside the recurrence and in it.
const TILE: usize = 8;
const ADVANCING_TILE: usize = 16;
/// The threads that share a column of a head's matrix.
const PARTS: usize = 4;

/// The phases of a delta net, as `recur.comp` numbers them.
#[derive(Clone, Copy)]
enum Phase {
    Whole,
    Prepare,
    Advance,
    Finish,
}

impl Step<'_> {
    pub(super) fn recur(&self, net: &DeltaNet, result: Value, dispatch_groups: &mut DispatchGroups) {
        let DeltaNet { key_heads, value_heads, size, norm, .. } = *net;
        let tables = self.shape.state;
        let kernel = self.kernel(Shader::Recur, size).with([
            (Setting::Heads, value_heads),
            (Setting::KvHeads, key_heads),
            (Setting::HeadSize, size),
            (Setting::Activation, net.activation.id()),
            (Setting::Items, self.graph.state.heads_a_page),
        ]);
        let (epsilon, [query_gain, key_gain]) = net.unit_norms();
        let inputs = [net.mixed, net.gate, net.decay, net.step].map(|value| self.buffer(value, Form::Floats));
        let vectors = [net.taps, net.decay_bias, net.decay_rate, norm.weight].map(|vector| self.vector(Some(vector)));
        let own = [Form::Prepared, Form::Floats].map(|form| self.buffer(result, form));
        let arguments = Arguments::new(
            &[net.first_head, tables.run_bytes()],
            &[epsilon, query_gain, key_gain, norm.epsilon, norm.gain, 1.0 / size as f32],
            &[&inputs[..], &vectors, &[self.scratch(self.compiled.tables.state)], &own].concat(),
        );
        // Few workgroups take their tokens one after another, so a multiply-add counts for many.
        let work = Work::computing(64 * self.shape.tokens * value_heads * size * size);
        let tiles = self.shape.tokens.div_ceil(TILE * tables.runs);
        let is_whole = self.shape.tokens == tables.runs && PARTS * size <= self.hardware.max_threads;
        let has_few_registers = self.hardware.workarounds.has(Workaround::FewRegisters);
        let advancing_tile = if has_few_registers { TILE } else { ADVANCING_TILE };
        for &phase in if is_whole { &[Phase::Whole][..] } else { &[Phase::Prepare, Phase::Advance, Phase::Finish] } {
            let (name, threads, tile, depth, work) = match phase {
                Phase::Whole => ("recur", PARTS * size, 1, 1, work),
                Phase::Prepare => ("prepare recur", size, TILE, tiles, Work::NONE),
                Phase::Advance => ("recur", size, advancing_tile, PARTS, work),
                Phase::Finish => ("finish recur", size, TILE, tiles, Work::NONE),
            };
            let settings = [(Setting::Flags, phase as usize), (Setting::Threads, threads), (Setting::Tokens, tile)];
            let kernel = kernel.clone().with(settings);
            let workgroups = [value_heads, tables.runs, depth];
            dispatch_groups
                .push(DispatchGroup::of(name, Dispatch { kernel, workgroups, arguments: arguments.clone(), work }));
        }
    }
}
