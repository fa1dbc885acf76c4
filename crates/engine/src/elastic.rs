//! Lays the weights out anew when the context in use has grown or shrunk enough for that to pay.
//!
//! Any layout is correct for any context, so there is no hurry. The time that steps lose against the best layout is
//! added up, and the change is made once that is as much as the last load took.

use std::time::Duration;

use outcore_ops::layout::PAGE;

use crate::planning::Terms;
use crate::{Plan, Setup};

/// Small steps between two looks at the context.
const PERIOD: usize = 16;
/// A loss under this share of a step is within what estimates get wrong.
const LEAST_LOSS: f64 = 0.03;

pub(crate) struct Elastic {
    /// What a change is expected to take.
    cost: Duration,
    steps: usize,
    lost_seconds: f64,
    /// The best plan on other terms, if it could be made.
    rival: Option<(Terms, Option<Plan>)>,
}

/// Leaves room to grow by an eighth or more, and changes only every so often.
fn rung(positions: usize) -> usize {
    (positions + positions / 8).next_multiple_of((positions.next_power_of_two() / 8).max(1024))
}

impl Elastic {
    pub fn new(cost: Duration) -> Self {
        Self { cost, steps: 0, lost_seconds: 0.0, rival: None }
    }

    /// Notes a small step of `tokens` that had `pages` in use, of those that are `held`. Returns a plan to change to.
    pub fn observe(&mut self, setup: &mut Setup, tokens: usize, [pages, held]: [usize; 2]) -> Option<(Terms, Plan)> {
        self.steps += 1;
        if !self.steps.is_multiple_of(PERIOD) || !setup.plan.layout.is_elastic() || setup.terms.guest.is_some() {
            return None;
        }
        let (history, wanted) = (pages * PAGE, rung(pages * PAGE));
        let terms = Terms { expected: wanted, backed: 2 * held.next_power_of_two(), ..setup.terms };
        // Room that had to be made for held pages is looked at again when they are fewer.
        if Plan::expects(wanted) == Plan::expects(setup.terms.expected) && terms.backed >= setup.terms.backed {
            self.lost_seconds = 0.0;
            return None;
        }
        if self.rival.as_ref().is_none_or(|(known, _)| (known.expected, known.backed) != (wanted, terms.backed)) {
            self.rival = Some((terms, setup.plan_on(terms).ok()));
        }
        let (graph, rates) = (&setup.model.graph, setup.terms.rates.with_usual_disk());
        let seconds = |plan: &Plan| tokens as f64 / plan.estimate(graph, rates, tokens, history, None).decode_tok_s;
        let (now, best) = (seconds(&setup.plan), seconds(self.rival.as_ref()?.1.as_ref()?));
        self.lost_seconds =
            if now - best > LEAST_LOSS * now { self.lost_seconds + PERIOD as f64 * (now - best) } else { 0.0 };
        if self.lost_seconds <= self.cost.as_secs_f64() {
            return None;
        }
        self.lost_seconds = 0.0;
        self.rival.take().and_then(|(terms, plan)| Some((terms, plan?)))
    }
}
