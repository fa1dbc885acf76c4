//! Says when the KV in use has grown or shrunk enough for a new layout of the weights to pay.
//!
//! Any layout is correct for any context. The time that steps lose against the best layout is added up, and the change
//! is made once that is as much as the last change of its kind took. A trade between experts and KV takes a few steps'
//! time. Any other change loads the weights again.

use std::time::Duration;

use outcore_memory::Plan;
use outcore_ops::Graph;
use outcore_ops::layout::PAGE;

use crate::load::{ModelPlan, PlanInputs, Planner};

/// Decode steps between two looks at the KV in use.
const PERIOD: usize = 16;
/// A loss under this share of a step is within what estimates get wrong.
const LEAST_LOSS: f64 = 0.03;
/// What a trade is expected to take, until one has been timed.
const FIRST_TRADE: Duration = Duration::from_millis(10);

/// A step in which every sequence decoded.
pub(crate) struct DecodeStep {
    pub tokens: usize,
    /// The pages of KV that it read, and all that sequences hold.
    pub pages_read: usize,
    pub pages_held: usize,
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

    fn is_for(&self, inputs: PlanInputs) -> bool {
        (self.inputs.expected, self.inputs.min_room_pages) == (inputs.expected, inputs.min_room_pages)
    }

    fn estimate_gain(&mut self, step: &DecodeStep, current: &ModelPlan, graph: &Graph) {
        let rates = self.inputs.rates.with_usual_disk();
        let seconds = |it: &ModelPlan| {
            step.tokens as f64 / it.plan.estimate(graph, rates, step.tokens, step.pages_read * PAGE, None).decode_tok_s
        };
        let now = seconds(current);
        let gain = self.plan.as_ref().map_or(0.0, |plan| now - seconds(plan));
        self.gain_seconds = if gain > LEAST_LOSS * now { gain } else { 0.0 };
    }
}

#[derive(Default)]
pub(crate) struct RebalancePolicy {
    /// What the last load took, and the last trade since.
    load: Duration,
    trade: Option<Duration>,
    steps: usize,
    lost_seconds: f64,
    rival: Option<Rival>,
}

/// Leaves room to grow by an eighth or more, and changes only every so often.
fn with_room_to_grow(positions: usize) -> usize {
    (positions + positions / 8).next_multiple_of((positions.next_power_of_two() / 8).max(1024))
}

impl RebalancePolicy {
    pub fn new(load: Duration) -> Self {
        Self { load, ..Self::default() }
    }

    pub fn traded(&mut self, took: Duration) {
        *self = Self { trade: Some(took), ..Self::new(self.load) };
    }

    /// Returns a plan to change to.
    pub fn observe(&mut self, step: DecodeStep, current: &ModelPlan, planner: Planner) -> Option<ModelPlan> {
        self.steps += 1;
        let layout = &current.plan.layout;
        if !layout.is_elastic() || current.inputs.vram_pages.is_some() {
            return None;
        }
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

        // Planning takes some steps' time, so it waits for the next look, unless a trade could end reads from RAM.
        let is_known = self.rival.as_ref().is_some_and(|rival| rival.is_for(inputs));
        let is_urgent = !is_known && layout.caches_experts() && step.pages_read > layout.room.vram;
        if is_urgent || self.steps.is_multiple_of(PERIOD) {
            if !is_known {
                self.rival = Some(Rival::new(inputs, current, planner));
            }
            self.rival.as_mut()?.estimate_gain(&step, current, &planner.model.graph);
        }

        let rival = self.rival.as_ref().filter(|rival| rival.is_for(inputs))?;
        self.lost_seconds = if rival.gain_seconds > 0.0 { self.lost_seconds + rival.gain_seconds } else { 0.0 };
        let cost = if rival.is_trade { self.trade.unwrap_or(FIRST_TRADE) } else { self.load };
        if self.lost_seconds <= cost.as_secs_f64() {
            return None;
        }
        self.lost_seconds = 0.0;
        self.rival.take()?.plan
    }
}
