//! Sizes the one pool that a server's requests share. Its context is the one that a lone sequence gets from the same
//! budgets. It holds as many of those as memory has room for, up to one for each sequence.

use outcore_memory::{ContextSource, Plan};

use crate::load::{ModelPlan, PlanInputs, Planner, Promise};

/// The plan that keeps the `lone` plan's context, or `None` if the other sequences' working memory leaves no room for it.
pub(crate) fn plan_shared_pool(
    planner: Planner,
    own: &Plan,
    inputs: PlanInputs,
    lone: &Plan,
    lone_outputs: usize,
) -> Option<ModelPlan> {
    let sequences = planner.options.parallel;
    let inputs = PlanInputs { promise: Some(Promise::of(own).with_context_of(lone)), ..inputs };
    // A context that memory has shortened leaves no room for a second.
    let most = if lone.context_source == ContextSource::Budgets { 1 } else { sequences };
    let halves = std::iter::successors(Some(most), |&contexts| Some(contexts / 2).filter(|&half| half > 0));
    let mut roomy = halves.filter_map(|contexts| planner.plan(PlanInputs { contexts, ..inputs }).ok());
    // Where even one is crowded, drafts share the rows of logits that the lone sequence had.
    let outputs = inputs.outputs.min(lone_outputs.max(sequences));
    roomy
        .find(|it| !it.plan.layout.is_crowded())
        .or_else(|| planner.plan(PlanInputs { contexts: 1, outputs, ..inputs }).ok())
}
