//! Routing, and what must happen before and after a layer's experts run.

use outcore_ops::{Misses, Op, Value};

use super::fused_matmul::Import;
use super::{Arguments, Dispatch, DispatchGroup, DispatchGroups, HostAction, Setting, Shader, Step, bits};
use crate::compile::{Form, VictimTables, tile_room};

/// The workgroups that fetch missed experts. Their loads in flight are several times what the fastest link holds.
const FETCHERS: usize = 16;

/// The halves of `route.comp` that one dispatch runs.
struct RouteHalves {
    /// Whether it chooses each token's experts.
    choose: bool,
    /// Whether it finds the chosen experts' addresses.
    locate: bool,
}

impl Step<'_> {
    pub(super) fn route(&self, result: Value, dispatch_groups: &mut DispatchGroups) {
        let (index, layer) = self.layer(result);
        let experts = layer.experts.len();
        let tokens = self.shape.tokens;
        let slots = self.count(result);
        // Fetching takes the whole step's choices, and routing first means that only the host can give addresses.
        let apart = self.routes_first() || self.misses == Misses::Fetch && tokens > 1;
        let mut first = DispatchGroup::of("route", self.routing(result, RouteHalves { choose: true, locate: !apart }));
        if self.misses == Misses::Cpu {
            first.dispatches.push(self.export(layer.input));
        }
        dispatch_groups.push(first);
        dispatch_groups.host_action(self.routes_first().then_some(HostAction::ReadExperts { layer: index }));
        dispatch_groups.host_action((self.misses == Misses::Cpu).then_some(HostAction::MarkCpuInput));
        if apart {
            dispatch_groups
                .push(DispatchGroup::of("locate", self.routing(result, RouteHalves { choose: false, locate: true })));
        }
        if let Some(tile) = self.routed_tile(slots, experts) {
            let kernel = self.kernel(Shader::Group, self.hardware.max_threads.min(1024));
            let addresses = [Form::Floats, Form::Addresses, Form::List].map(|form| self.buffer(result, form));
            let arguments = Arguments::new(&[slots, tile_room(slots, experts, tile)], &[], &addresses);
            let kernel = kernel.with([(Setting::Width, experts), (Setting::Tokens, tile)]);
            dispatch_groups.push(DispatchGroup::one("group", kernel, [1; 3], arguments));
        }
    }

    fn routing(&self, result: Value, RouteHalves { choose, locate }: RouteHalves) -> Dispatch {
        let Op::Route { logits, bias, .. } = self.graph.ops[result.0] else { unreachable!("it is a routing") };
        let (index, layer) = self.layer(result);
        let routing = &self.compiled.routing;
        let tokens = self.count(logits);
        let fetch = locate && self.misses == Misses::Fetch;
        let threads = match tokens {
            _ if fetch => 512,
            ..=8 => (4 * layer.experts.len()).next_multiple_of(32).min(512),
            _ => layer.experts.len().next_multiple_of(32).min(256),
        };
        let kernel = self.kernel(Shader::Route, threads.min(self.hardware.max_threads)).with([
            (Setting::Width, layer.experts.len()),
            (Setting::Used, layer.used),
            (Setting::Flags, bits(&[choose, locate, fetch, self.misses != Misses::None, bias.is_some()])),
        ]);
        // What the host reads or writes while the step runs stays on its side.
        let side = |hosts: bool, offset| if hosts { self.exchange(offset) } else { self.scratch(offset) };
        let VictimTables { victims, claims } = routing.victims(layer.class);
        let cursors = routing.cursors(index);
        let addresses = [
            self.buffer(logits, Form::Floats),
            self.vector(bias),
            self.buffer(result, Form::Floats),
            side(self.host_acts_at_routing(), routing.log(index, tokens)),
            self.buffer(result, Form::Addresses),
            side(self.routes_first(), routing.entries()),
            self.scratch(victims),
            self.exchange(claims),
            self.scratch(cursors.own),
            self.scratch(cursors.next),
        ];
        let (workgroups, slots) =
            if fetch { ([FETCHERS, 1, 1], self.count(result)) } else { ([1, tokens, 1], layer.used) };
        let arguments = Arguments::new(&[slots, layer.experts.start, layer.bytes / 16], &[], &addresses);
        Dispatch { kernel, workgroups, arguments, work: 0 }
    }

    pub(super) fn routes_first(&self) -> bool {
        self.placement.routes_first(self.shape.tokens)
    }

    pub(super) fn host_acts_at_routing(&self) -> bool {
        self.routes_first() || self.misses == Misses::Cpu
    }

    /// Takes the rows that the CPU has made of a layer's output.
    pub(super) fn import_experts(&self, routing: Value, dispatch_groups: &mut DispatchGroups) {
        let (index, layer) = self.layer(routing);
        let width = self.graph.shape(layer.output).width;
        let rows = self.count(layer.output);
        let import = Import {
            rows,
            width,
            source: self.exchange(self.compiled.cpu_results),
            source_stride: width,
            target: self.buffer(layer.output, Form::Floats),
            target_stride: width,
            addresses: self.buffer(routing, Form::Addresses),
        };
        dispatch_groups.host_action(Some(HostAction::CpuExperts { layer: index }));
        dispatch_groups.push(DispatchGroup::of("import", self.import(import)));
    }
}
