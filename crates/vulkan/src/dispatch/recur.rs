//! Recurrent layers: one dispatch group if each run has one token and a workgroup can hold a head, and otherwise three.

use outcore_ops::{Decay, HeadOrder, Journaled, Recurrence, RecurrentHeads, Rule, Value};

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
    Remember,
}

/// The offsets in scratch memory of what a layer reads and writes, beside its inputs.
struct Buffers {
    gates: usize,
    prepared: usize,
    outputs: usize,
}

impl Step<'_> {
    pub(super) fn recur(&self, net: &Recurrence, result: Value, dispatch_groups: &mut DispatchGroups) {
        let RecurrentHeads { key_size, value_size, .. } = net.heads;
        let offset = |value: Value, form| self.compiled.offset(value, form).expect("the layer's buffers are laid out");
        let floats = |value: Value| offset(value, Form::Floats);
        let (gates, last) = match net.rule {
            Rule::Delta(rule) => (floats(rule.gate), Phase::Finish),
            Rule::Mamba { .. } => (0, Phase::Remember),
        };
        let buffers = Buffers { gates, prepared: offset(result, Form::Prepared), outputs: floats(result) };
        let arguments = self.recurrent_arguments(net, floats, buffers);
        let holds_head = (key_size.max(value_size)..=self.hardware.max_threads).contains(&(PARTS * value_size));
        let phases = match self.shape.tokens == self.shape.state.runs && holds_head {
            true => &[("recur", Phase::Whole)][..],
            false => &[("prepare recur", Phase::Prepare), ("recur", Phase::Advance), ("finish recur", last)],
        };
        let mut copies = self.journal(result);
        for &(name, phase) in phases {
            let mut group = DispatchGroup::of(name, self.recurrent_phase(net, phase, &arguments));
            group.dispatches.append(&mut copies);
            dispatch_groups.push(group);
        }
    }

    /// The three phases that take a layer's state through the journal's rows.
    pub(super) fn recur_on_journal(&self, net: &Recurrence, result: Value) -> [Dispatch; 3] {
        let [prepared, outputs] = self.compiled.keeping_buffers[&result.0];
        let rows = |value: Value| self.compiled.journal_offset(Journaled::Value(value.0));
        let arguments = self.recurrent_arguments(net, rows, Buffers { gates: 0, prepared, outputs });
        [Phase::Prepare, Phase::Advance, Phase::Remember].map(|phase| self.recurrent_phase(net, phase, &arguments))
    }

    fn recurrent_phase(&self, net: &Recurrence, phase: Phase, arguments: &Arguments) -> Dispatch {
        let RecurrentHeads { values, key_size, value_size, .. } = net.heads;
        let runs = self.shape.state.runs;
        // Few workgroups take their tokens one after another, so a multiply-add counts for many.
        let work = Work::computing(64 * self.shape.tokens * values * key_size * value_size);
        let tiles = self.shape.tokens.div_ceil(TILE * runs);
        let channels = key_size.max(value_size);
        let slices = value_size.div_ceil(COLUMNS).next_power_of_two();
        let has_few_registers = self.hardware.workarounds.has(Workaround::FewRegisters);
        let is_short = prepared_lines(net) * key_size <= SHORT_LINES;
        let advancing_tile = if is_short && !has_few_registers { 2 * TILE } else { TILE };
        let (threads, tile, depth, work) = match phase {
            Phase::Whole => (PARTS * value_size, 1, 1, work),
            Phase::Prepare | Phase::Finish => (channels, TILE, tiles, Work::NONE),
            Phase::Advance => (PARTS * value_size / slices, advancing_tile, slices, work),
            Phase::Remember => (channels, 1, 1, Work::NONE),
        };
        let settings = [(Setting::Flags, phase as usize), (Setting::Threads, threads), (Setting::Tokens, tile)];
        let kernel = self.recurrent_kernel(net).with(settings);
        Dispatch { kernel, workgroups: [values, runs, depth], arguments: arguments.clone(), work }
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

    /// `floats` gives the offset of an input's rows.
    fn recurrent_arguments(&self, net: &Recurrence, floats: impl Fn(Value) -> usize, buffers: Buffers) -> Arguments {
        let (steps, norm, conv_bias, result_weights) = match net.rule {
            Rule::Delta(rule) => (floats(rule.step), Some(rule.norm), None, rule.norm.weight),
            Rule::Mamba { conv_bias, skip } => (0, None, conv_bias, skip),
        };
        let counts = [
            &[net.first_head, self.shape.state.run_bytes()][..],
            &net.lines.map(|line| floats(line.input)),
            &[floats(net.decay), steps, buffers.gates],
            &[self.compiled.tables.state, buffers.prepared, buffers.outputs],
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
