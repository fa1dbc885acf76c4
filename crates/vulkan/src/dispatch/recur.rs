//! Recurrent layers: one dispatch group if each run has one token and a workgroup can hold a head, and otherwise three.

use outcore_ops::{Decay, HeadOrder, Recurrence, RecurrentHeads, Rule, Value};

use super::{Arguments, Dispatch, DispatchGroup, DispatchGroups, Kernel, Setting, Shader, Step, Work};
use crate::Workaround;
use crate::compile::{Form, prepared_lines};

/// The tokens that a workgroup takes at once outside the recurrence, and at least in it.
const TILE: usize = 8;
/// In the recurrence it takes twice as many, if a token's prepared lines have no more floats than this.
const SHORT_LINES: usize = 256;
/// The threads that share a column of a head's matrix.
const PARTS: usize = 4;
/// The most columns that a workgroup takes through the recurrence.
const COLUMNS: usize = 32;

/// The phases of a recurrent layer, as `recur.comp` numbers them.
#[derive(Clone, Copy)]
enum Phase {
    Whole,
    Prepare,
    Advance,
    Finish,
}

impl Step<'_> {
    pub(super) fn recur(&self, net: &Recurrence, result: Value, dispatch_groups: &mut DispatchGroups) {
        let RecurrentHeads { values, key_size, value_size, .. } = net.heads;
        let runs = self.shape.state.runs;
        let kernel = self.recurrent_kernel(net);
        let arguments = self.recurrent_arguments(net, result);
        // Few workgroups take their tokens one after another, so a multiply-add counts for many.
        let work = Work::computing(64 * self.shape.tokens * values * key_size * value_size);
        let tiles = self.shape.tokens.div_ceil(TILE * runs);
        // Mamba's results need no norm or gate, so one tile finishes: it keeps the convolution's last inputs.
        let finishing_tiles = if matches!(net.rule, Rule::Mamba { .. }) { 1 } else { tiles };
        let channels = key_size.max(value_size);
        let slices = value_size.div_ceil(COLUMNS).next_power_of_two();
        let is_whole =
            self.shape.tokens == runs && (channels..=self.hardware.max_threads).contains(&(PARTS * value_size));
        let has_few_registers = self.hardware.workarounds.has(Workaround::FewRegisters);
        let is_short = prepared_lines(net) * key_size <= SHORT_LINES;
        let advancing_tile = if is_short && !has_few_registers { 2 * TILE } else { TILE };
        for &phase in if is_whole { &[Phase::Whole][..] } else { &[Phase::Prepare, Phase::Advance, Phase::Finish] } {
            let (name, threads, tile, depth, work) = match phase {
                Phase::Whole => ("recur", PARTS * value_size, 1, 1, work),
                Phase::Prepare => ("prepare recur", channels, TILE, tiles, Work::NONE),
                Phase::Advance => ("recur", PARTS * value_size / slices, advancing_tile, slices, work),
                Phase::Finish => ("finish recur", channels, TILE, finishing_tiles, Work::NONE),
            };
            let settings = [(Setting::Flags, phase as usize), (Setting::Threads, threads), (Setting::Tokens, tile)];
            let kernel = kernel.clone().with(settings);
            let workgroups = [values, runs, depth];
            dispatch_groups
                .push(DispatchGroup::of(name, Dispatch { kernel, workgroups, arguments: arguments.clone(), work }));
        }
    }

    fn recurrent_kernel(&self, net: &Recurrence) -> Kernel {
        let RecurrentHeads { keys, values, key_size, value_size, order } = net.heads;
        let (rule, activation) = match net.rule {
            Rule::Delta(rule) => (usize::from(rule.decay != Decay::PerHead), rule.activation.id()),
            Rule::Mamba { .. } => (2, 0),
        };
        let bound = if let Decay::PerChannel { bound: Some(bound) } = net.decay_kind() { bound } else { 0.0 };
        self.kernel(Shader::Recur, key_size).with([
            (Setting::Heads, values),
            (Setting::KvHeads, keys),
            (Setting::HeadSize, key_size),
            (Setting::ValueHeadSize, value_size),
            (Setting::InverseWidth, (1.0 / value_size as f32).to_bits() as usize),
            (Setting::TiledHeads, usize::from(order == HeadOrder::Tiled)),
            (Setting::Width, self.graph.shape(net.lines[0].input).width),
            (Setting::QueryColumn, net.lines[0].start),
            (Setting::KeyColumn, net.lines[1].start),
            (Setting::ValueColumn, net.lines[2].start),
            (Setting::Rule, rule),
            (Setting::DecayBound, bound.to_bits() as usize),
            (Setting::Activation, activation),
            (Setting::Items, self.graph.state.heads_a_page),
        ])
    }

    fn recurrent_arguments(&self, net: &Recurrence, result: Value) -> Arguments {
        let offset = |value: Value, form| self.compiled.offset(value, form).expect("the layer's buffers are laid out");
        let floats = |value: Value| offset(value, Form::Floats);
        let (step_and_gate, norm, conv_bias, result_weights) = match net.rule {
            Rule::Delta(rule) => ([rule.step, rule.gate].map(floats), Some(rule.norm), None, rule.norm.weight),
            Rule::Mamba { conv_bias, skip } => ([0; 2], None, conv_bias, skip),
        };
        let counts = [
            &[net.first_head, self.shape.state.run_bytes()][..],
            &net.lines.map(|line| floats(line.input)),
            &[floats(net.decay)],
            &step_and_gate,
            &[self.compiled.tables.state, offset(result, Form::Prepared), floats(result)],
        ];
        let (_, unit_gains) = net.heads.unit_norms();
        let (_, norm) = self.norm_arguments(norm);
        let addresses = [
            &[self.scratch(0)][..],
            &net.lines.map(|line| self.vector(Some(line.taps))),
            &[self.vector(conv_bias)],
            &[net.decay_bias, net.decay_rate, result_weights].map(|vector| self.vector(Some(vector))),
        ];
        Arguments::new(&counts.concat(), &[unit_gains, norm].concat(), &addresses.concat())
    }
}
