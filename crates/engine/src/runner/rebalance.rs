//! Says when the KV in use has grown or shrunk enough for a new layout of the weights to pay.
//!
//! Any layout is correct for any context, so there is no hurry. The time that steps lose against the best layout is
//! added up, and the change is made once that is as much as the last load took.

use std::time::Duration;

use outcore_memory::Plan;
use outcore_ops::layout::PAGE;

use crate::load::{ModelPlan, PlanInputs, Planner};

/// Small steps between two looks at the KV in use.
const PERIOD: usize = 16;
/// A loss under this share of a step is within what estimates get wrong.
const LEAST_LOSS: f64 = 0.03;

/// A step in which every sequence decoded.
pub(crate) struct DecodeStep {
    pub tokens: usize,
    /// The pages of KV that it read, and all that sequences hold.
    pub pages_read: usize,
    pub pages_held: usize,
}

#[derive(Default)]
pub(crate) struct RebalancePolicy {
    /// What a change is expected to take.
    cost: Duration,
    steps: usize,
    lost_seconds: f64,
    /// Other inputs, and the best plan for them if one could be made.
    rival: Option<(PlanInputs, Option<ModelPlan>)>,
}

/// Leaves room to grow by an eighth or more, and changes only every so often.
fn with_room_to_grow(positions: usize) -> usize {
    (positions + positions / 8).next_multiple_of((positions.next_power_of_two() / 8).max(1024))
}

impl RebalancePolicy {
    pub fn new(cost: Duration) -> Self {
        Self { cost, ..Self::default() }
    }

    /// Returns a plan to change to.
    pub fn observe(&mut self, step: DecodeStep, current: &ModelPlan, planner: Planner) -> Option<ModelPlan> {
        self.steps += 1;
        let can_trade = current.plan.layout.is_elastic() && current.inputs.vram_pages.is_none();
        if !self.steps.is_multiple_of(PERIOD) || !can_trade {
            return None;
        }
        let positions = step.pages_read * PAGE;
        let inputs = PlanInputs {
            expected: with_room_to_grow(positions),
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
        if self
            .rival
            .as_ref()
            .is_none_or(|(known, _)| (known.expected, known.min_room_pages) != (inputs.expected, inputs.min_room_pages))
        {
            self.rival = Some((inputs, planner.plan(inputs).ok()));
        }
        let rates = inputs.rates.with_usual_disk();
        let seconds = |it: &ModelPlan| {
            step.tokens as f64
                / it.plan.estimate(&planner.model.graph, rates, step.tokens, positions, None).decode_tok_s
        };
        let now = seconds(current);
        let loss = now - seconds(self.rival.as_ref()?.1.as_ref()?);
        self.lost_seconds = if loss > LEAST_LOSS * now { self.lost_seconds + PERIOD as f64 * loss } else { 0.0 };
        if self.lost_seconds <= self.cost.as_secs_f64() {
            return None;
        }
        self.lost_seconds = 0.0;
        self.rival.take().and_then(|(_, plan)| plan)
    }
}
