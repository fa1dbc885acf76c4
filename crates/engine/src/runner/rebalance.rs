//! Says when weights and KV should trade VRAM, and how much before the next step.
//!
//! Any layout is correct for any context. KV that outgrows its VRAM gets more at once, if the planner finds that faster.
//! For any other change, the time that steps lose without it is added up, and it is made once that is as much as the last
//! such change took. So a short request between two long ones moves nothing. A large trade is spread over steps.

use std::time::Duration;

use outcore_memory::{Bytes, Plan, Rates};
use outcore_ops::Graph;
use outcore_ops::layout::PAGE;

use crate::load::{ModelPlan, PlanInputs, Planner};

/// Decode steps between two looks at whether KV has more room than it needs.
const PERIOD: usize = 16;
/// A loss under this share of a step is within what estimates get wrong.
const LEAST_LOSS: f64 = 0.03;
/// What a trade is expected to take, until one has been timed.
const FIRST_TRADE: Duration = Duration::from_millis(10);
/// The VRAM that changes hands between two steps, beyond what the last step's own tokens take.
const TRADED_AT_ONCE: Bytes = Bytes::mib(256);

pub(crate) struct ObservedStep {
    pub tokens: usize,
    /// Whether every sequence in it decoded.
    pub only_decodes: bool,
    /// The pages of KV and of states that it read, and all that sequences hold.
    pub pages_read: usize,
    pub pages_held: usize,
    /// The machine's rates, if steps have shown them to be other than the plan's.
    pub corrected_rates: Option<Rates>,
}

/// The inputs of a plan that follow the KV in use.
#[derive(Clone, Copy, PartialEq, Eq)]
struct KvInUse {
    expected: usize,
    min_room_pages: usize,
}

impl KvInUse {
    fn of(PlanInputs { expected, min_room_pages, .. }: PlanInputs) -> Self {
        Self { expected, min_room_pages }
    }
}

/// The best plan for other inputs than the current plan's.
struct Rival {
    inputs: PlanInputs,
    /// `None` if no plan could be made.
    plan: Option<ModelPlan>,
    is_trade: bool,
    /// The seconds that it would save in a step, as of the last look.
    gain_seconds: f64,
}

impl Rival {
    fn new(inputs: PlanInputs, current: &ModelPlan, planner: Planner) -> Self {
        let plan = planner.plan(inputs).ok();
        let is_trade = plan.as_ref().is_some_and(|it| current.plan.layout.can_trade_to(&it.plan.layout));
        Self { inputs, plan, is_trade, gain_seconds: 0.0 }
    }

    fn gives_kv_more_than(&self, current: &ModelPlan) -> bool {
        self.is_trade && self.plan.as_ref().is_some_and(|it| it.plan.layout.room.vram > current.plan.layout.room.vram)
    }

    fn estimate_gain(&mut self, step: &ObservedStep, current: &ModelPlan, graph: &Graph) {
        let rates = self.inputs.rates.with_usual_disk();
        let positions = step.pages_read.saturating_sub(current.plan.state_pages) * PAGE;
        let seconds = |it: &ModelPlan| {
            step.tokens as f64 / it.plan.estimate(graph, rates, step.tokens, positions, None).decode_tok_s
        };
        let now = seconds(current);
        let gain = self.plan.as_ref().map_or(0.0, |plan| now - seconds(plan));
        self.gain_seconds = if gain > LEAST_LOSS * now { gain } else { 0.0 };
    }
}

#[derive(Default)]
pub(crate) struct RebalancePolicy {
    /// What the last change took that read weights, and the last trade.
    load: Duration,
    trade: Option<Duration>,
    steps: usize,
    lost_seconds: f64,
    rival: Option<Rival>,
    /// The KV in use when a change was last due, and whether that failed. It is not tried again for the same.
    due_for: Option<KvInUse>,
    has_failed: bool,
}

/// Leaves room to grow by an eighth or more, and changes only every so often.
fn with_room_to_grow(positions: usize) -> usize {
    (positions + positions / 8).next_multiple_of((positions.next_power_of_two() / 8).max(1024))
}

impl RebalancePolicy {
    /// What the next trade is likely to take, or the next change of layout that reads weights.
    pub fn cost(&self, is_trade: bool) -> Duration {
        if is_trade { self.trade.unwrap_or(FIRST_TRADE) } else { self.load }
    }

    /// Notes how long a change of layout has taken.
    pub fn changed(&mut self, took: Duration, was_trade: bool) {
        if was_trade {
            self.trade = Some(took);
        } else {
            self.load = took;
            self.lost_seconds = 0.0;
            self.rival = None;
        }
    }

    /// Notes that the change which was due could not be made.
    pub fn failed(&mut self) {
        self.has_failed = true;
    }

    /// Returns a plan to change to.
    pub fn observe(&mut self, step: ObservedStep, current: &ModelPlan, planner: Planner) -> Option<ModelPlan> {
        let layout = &current.plan.layout;
        if !layout.is_elastic() || current.inputs.vram_pages.is_some() {
            return None;
        }
        if let Some(rates) = step.corrected_rates {
            self.rival = None;
            let plan = planner.plan(PlanInputs { rates, ..current.inputs }).ok();
            return plan.filter(|it| layout.can_trade_to(&it.plan.layout));
        }
        self.steps += usize::from(step.only_decodes);
        // A plan has room for one state beside the expected positions. The copy for a checkpoint needs another.
        let inputs = PlanInputs {
            expected: with_room_to_grow(step.pages_read * PAGE),
            min_room_pages: 2 * step.pages_held.next_power_of_two(),
            ..current.inputs
        };
        // Room that had to be made for held pages is looked at again when they are fewer.
        if Plan::expects(inputs.expected) == Plan::expects(current.inputs.expected)
            && inputs.min_room_pages >= current.inputs.min_room_pages
        {
            self.lost_seconds = 0.0;
            return None;
        }

        if self.has_failed && self.due_for == Some(KvInUse::of(inputs)) {
            return None;
        }

        let next_pages = step.pages_read + current.plan.state_pages + step.tokens.div_ceil(PAGE);
        let is_outgrown = layout.uses_vram() && next_pages > layout.room.vram;
        let is_look = step.only_decodes && self.steps.is_multiple_of(PERIOD);
        if !self.rival.as_ref().is_some_and(|rival| KvInUse::of(rival.inputs) == KvInUse::of(inputs)) {
            self.rival = (is_outgrown || is_look).then(|| Rival::new(inputs, current, planner));
        }
        let rival = self.rival.as_mut()?;
        if is_look {
            rival.estimate_gain(&step, current, &planner.model.graph);
        }
        let has_gain = step.only_decodes && rival.gain_seconds > 0.0;
        self.lost_seconds = if has_gain { self.lost_seconds + rival.gain_seconds } else { 0.0 };
        let is_trade = rival.is_trade;
        let is_due =
            is_outgrown && rival.gives_kv_more_than(current) || self.lost_seconds > self.cost(is_trade).as_secs_f64();
        if !is_due {
            return None;
        }
        self.lost_seconds = 0.0;
        self.due_for = Some(KvInUse::of(inputs));
        self.has_failed = false;
        self.next_plan(step.tokens, current, planner)
    }

    /// The rival's plan, or one on the way there.
    fn next_plan(&mut self, tokens: usize, current: &ModelPlan, planner: Planner) -> Option<ModelPlan> {
        let rival = self.rival.as_ref()?;
        let layout = &current.plan.layout;
        let planned = Plan::expects(current.inputs.expected);
        let held = layout.room.vram.saturating_sub(current.plan.state_pages) * PAGE;
        let reach = (TRADED_AT_ONCE.as_usize() / layout.page_bytes).max(1) * PAGE + tokens;
        let expected = rival.inputs.expected.clamp(planned.min(held).saturating_sub(reach), planned.max(held) + reach);
        if rival.is_trade && Plan::expects(expected) != Plan::expects(rival.inputs.expected) {
            let on_the_way = planner.plan(PlanInputs { expected, ..rival.inputs }).ok();
            if let Some(plan) = on_the_way.filter(|it| layout.can_trade_to(&it.plan.layout)) {
                return Some(plan);
            }
        }
        self.rival.take()?.plan
    }
}
