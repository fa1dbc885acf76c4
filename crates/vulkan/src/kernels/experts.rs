//! Routing, and what must happen before and after a layer's experts run.

use outcore_ops::{Misses, Op, Value};

use super::{Arguments, Dispatch, Pause, Setting, Shader, Step, Wave, Waves, bits};
use crate::program::{Form, tile_room};

/// Workgroups that fetch. Their loads in flight are several times what the fastest link holds.
const FETCHERS: usize = 16;

impl Step<'_> {
    pub(super) fn route(&self, result: Value, waves: &mut Waves) {
        let (index, layer) = self.layer(result);
        let (experts, tokens, slots) = (layer.experts.len(), self.shape.tokens, self.count(result));
        // Fetching takes the whole step's choices, and a supplied expert has no address until the host has answered.
        let apart = self.placement.experts_supplied || self.misses == Misses::Fetch && tokens > 1;
        let mut first = Wave::of("route", self.routing(result, [true, !apart]));
        if self.misses == Misses::Cpu {
            first.dispatches.push(self.export(layer.input));
        }
        waves.push(first);
        waves.pause(self.placement.experts_supplied.then_some(Pause::Routed(index)));
        waves.pause((self.misses == Misses::Cpu).then_some(Pause::Mark));
        if apart {
            waves.push(Wave::of("locate", self.routing(result, [false, true])));
        }
        if let Some(tile) = self.routed_tile(slots, experts) {
            let kernel = self.kernel(Shader::Group, self.hardware.max_threads.min(1024));
            let addresses = [Form::Floats, Form::Addresses, Form::List].map(|form| self.buffer(result, form));
            let arguments = Arguments::new(&[slots, tile_room(slots, experts, tile)], &[], &addresses);
            let kernel = kernel.with([(Setting::Width, experts), (Setting::Tokens, tile)]);
            waves.push(Wave::one("group", kernel, [1; 3], arguments));
        }
    }

    fn routing(&self, result: Value, [choose, locate]: [bool; 2]) -> Dispatch {
        let Op::Route { logits, bias, .. } = self.graph.ops[result.0] else { unreachable!("it is a routing") };
        let ((index, layer), routing) = (self.layer(result), &self.program.routing);
        let (tokens, fetch) = (self.count(logits), locate && self.misses == Misses::Fetch);
        let threads = match tokens {
            _ if fetch => 512,
            ..=8 => (4 * layer.experts.len()).next_multiple_of(32).min(512),
            _ => layer.experts.len().next_multiple_of(32).min(256),
        };
        let kernel = self.kernel(Shader::Route, threads.min(self.hardware.max_threads)).with([
            (Setting::Width, layer.experts.len()),
            (Setting::Used, layer.used),
            (Setting::Stages, bits(&[choose, locate, fetch, self.misses != Misses::None, bias.is_some()])),
        ]);
        // What the host reads or writes while the step runs stays on its side.
        let side = |hosts: bool, offset| if hosts { self.exchange(offset) } else { self.scratch(offset) };
        let ([victims, claims], cursors) = (routing.victims(layer.class), routing.cursors(index));
        let addresses = [
            self.buffer(logits, Form::Floats),
            self.vector(bias),
            self.buffer(result, Form::Floats),
            side(self.pauses_at_routing(), routing.log(index, tokens)),
            self.buffer(result, Form::Addresses),
            side(self.placement.experts_supplied, routing.entries()),
            self.scratch(victims),
            self.exchange(claims),
            self.scratch(cursors[0]),
            self.scratch(cursors[1]),
        ];
        let (groups, slots) = if fetch { ([FETCHERS, 1, 1], self.count(result)) } else { ([1, tokens, 1], layer.used) };
        let arguments = Arguments::new(&[slots, layer.experts.start, layer.bytes / 16], &[], &addresses);
        Dispatch { kernel, groups, arguments, work: 0 }
    }

    pub(super) fn pauses_at_routing(&self) -> bool {
        self.placement.experts_supplied || self.misses == Misses::Cpu
    }

    /// Takes the rows that the CPU has made of a layer's output.
    pub(super) fn import_experts(&self, routing: Value, waves: &mut Waves) {
        let (index, layer) = self.layer(routing);
        let (width, rows) = (self.graph.shape(layer.output).width, self.count(layer.output));
        let addresses = [
            self.exchange(self.program.cpu_results),
            self.buffer(layer.output, Form::Floats),
            self.buffer(routing, Form::Addresses),
        ];
        waves.pause(Some(Pause::Experts(index)));
        waves.push(Wave::of("import", self.import(rows, [width; 3], addresses)));
    }
}
