//! Routing, and what must happen before and after a layer's experts run.

use outcore_ops::{ExpertTable, Misses, Op, Router, RoutingInputs, Value};

use super::fused_matmul::Import;
use super::{Arguments, Dispatch, DispatchGroup, DispatchGroups, HostAction, Setting, Shader, Step, Work, bits};
use crate::compile::{Form, tile_room};

/// The workgroups that fetch missed experts. Their loads in flight are several times what the fastest link holds.
const FETCHERS: usize = 16;
/// The scoring that `scores.glsl` calls `LOGITS`.
const RANKS_LOGITS: usize = 3;

/// The parts of `route.comp` that one dispatch runs.
#[derive(Clone, Copy, Default)]
struct RouteParts {
    /// Whether it chooses each token's experts.
    choose: bool,
    /// Whether it works out which misses the CPU takes.
    share: bool,
    /// Whether it finds the chosen experts' addresses, and fetches misses if the step does that.
    locate: bool,
}

impl Step<'_> {
    pub(super) fn route(&self, result: Value, dispatch_groups: &mut DispatchGroups) {
        let (index, layer) = self.layer(result);
        let experts = layer.experts.len();
        let slots = self.count(result);
        let misses = self.misses_of(index);
        let share = misses == Misses::Split;
        // Misses are dealt with for the whole step, which only a single token's workgroup knows as it chooses.
        let is_single = self.shape.tokens == 1;
        // Routing first means that only the host can give addresses, and the CPU must not wait for a fetch.
        let locates_apart = self.routes_first() || share || self.misses.fetches() && !is_single;

        let parts = RouteParts { choose: true, share: share && is_single, locate: !locates_apart };
        let mut first = DispatchGroup::of("route", self.routing(result, parts));
        if misses.uses_cpu() {
            first.dispatches.push(self.export(layer.input));
        }
        let guesses = self.placement.experts_on_disk && self.shape.tokens <= Router::GUESSED_TOKENS;
        let router = self.graph.router(result).filter(|_| guesses);
        let router_input_bytes = router.map_or(0, |router| self.float_bytes(router.input));
        first.dispatches.extend(router.map(|Router { input, .. }| {
            self.copy(self.buffer(input, Form::Floats), self.exchange(self.compiled.router_input), router_input_bytes)
        }));
        dispatch_groups.push(first);
        if share && !is_single {
            dispatch_groups
                .push(DispatchGroup::of("share", self.routing(result, RouteParts { share, ..Default::default() })));
        }
        dispatch_groups
            .host_action(self.routes_first().then_some(HostAction::ReadExperts { layer: index, router_input_bytes }));
        dispatch_groups.host_action(misses.uses_cpu().then_some(HostAction::MarkCpuInput));
        if locates_apart {
            let parts = RouteParts { choose: false, share, locate: true };
            dispatch_groups.push(DispatchGroup::of("locate", self.routing(result, parts)));
        }
        if let Some(tile) = self.routed_tile(slots, experts) {
            let kernel = self.kernel(Shader::Group, self.hardware.max_threads.min(1024));
            let addresses = [Form::Floats, Form::Addresses, Form::List].map(|form| self.buffer(result, form));
            let arguments = Arguments::new(&[slots, tile_room(slots, experts, tile)], &[], &addresses);
            let kernel = kernel.with([(Setting::Width, experts), (Setting::Tokens, tile)]);
            dispatch_groups.push(DispatchGroup::one("group", kernel, [1; 3], arguments));
        }
    }

    fn routing(&self, result: Value, RouteParts { choose, share, locate }: RouteParts) -> Dispatch {
        let Op::Route { logits, rule, inputs, .. } = self.graph.ops[result.0] else { unreachable!("it is a routing") };
        let RoutingInputs { bias, selection_bias, given } = inputs;
        let (index, layer) = self.layer(result);
        let routing = &self.compiled.routing;
        let tokens = self.count(logits);
        let fetch = locate && self.misses.fetches();
        let threads = match tokens {
            _ if fetch || share => 512,
            ..=8 => (4 * layer.experts.len()).next_multiple_of(32).min(512),
            _ => layer.experts.len().next_multiple_of(32).min(256),
        };
        let ranks_logits = rule.ranks_logits(selection_bias.is_some()) && given.is_none();
        let goes_alone = self.routed_tile(self.count(result), layer.experts.len()).is_none();
        let flags = [
            choose,
            locate,
            fetch,
            self.misses != Misses::None,
            bias.is_some(),
            share,
            selection_bias.is_some(),
            rule.normalized,
            rule.groups.is_some_and(|groups| groups.sums_two),
            (fetch || share) && tokens > 1 && goes_alone,
        ];
        let kernel = self.kernel(Shader::Route, threads.min(self.hardware.max_threads)).with([
            (Setting::Width, layer.experts.len()),
            (Setting::Used, layer.used),
            (Setting::Flags, bits(&flags)),
            (Setting::Scoring, if ranks_logits { RANKS_LOGITS } else { rule.scoring as usize }),
            (Setting::ExpertGroups, rule.groups.map_or(1, |groups| groups.count)),
            (Setting::UsedGroups, rule.groups.map_or(1, |groups| groups.used)),
            (Setting::SourceWidth, given.map_or(0, |given| self.graph.shape(given).width)),
        ]);
        // What the host reads or writes while the step runs stays on its side.
        let side = |hosts: bool, offset| if hosts { self.exchange(offset) } else { self.scratch(offset) };
        let addresses = [
            self.buffer(logits, Form::Floats),
            self.vector(bias),
            self.vector(selection_bias),
            given.map_or(0, |given| self.buffer(given, Form::Floats)),
            self.buffer(result, Form::Floats),
            side(self.logs_for_host(), routing.log(index, tokens)),
            self.buffer(result, Form::Addresses),
            side(self.routes_first(), routing.entries),
            self.scratch(routing.victims),
            self.exchange(routing.claims(index)),
            self.scratch(routing.cpu_costs),
            self.exchange(routing.for_cpu),
        ];
        let (workgroups, slots) = match fetch || share {
            true => ([if fetch { FETCHERS } else { 1 }, 1, 1], self.count(result)),
            false => ([1, tokens, 1], layer.used),
        };
        let counts = [slots, layer.experts.start, layer.bytes / 16, index * ExpertTable::MAX_VICTIMS];
        let arguments = Arguments::new(&counts, &[rule.scale], &addresses);
        Dispatch { kernel, workgroups, arguments, work: Work::NONE }
    }

    pub(super) fn routes_first(&self) -> bool {
        self.placement.routes_first(self.shape.tokens)
    }

    /// Whether choices are logged where the host can read them while the step runs.
    pub(super) fn logs_for_host(&self) -> bool {
        self.routes_first() || self.misses.uses_cpu() || self.pageable_layers.contains(&true)
    }

    /// A layer with pageable experts hands its misses over even in a step that otherwise only fetches.
    pub(super) fn misses_of(&self, layer: usize) -> Misses {
        if self.misses == Misses::Fetch && self.pageable_layers.get(layer) == Some(&true) {
            Misses::Split
        } else {
            self.misses
        }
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
