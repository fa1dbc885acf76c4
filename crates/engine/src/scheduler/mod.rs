//! Decides what each sequence does in the next step. [`schedule`] is the whole policy, and a pure function: it touches
//! no tensor, file, device or clock.
//!
//! Prompts are prefilled in chunks, beside the sequences that decode. The scheduler need not ask whether pages are free:
//! a request has a reservation for all that it will use, or in a shared pool, `engine/preemption.rs` has made it room.
//! Requests that have no sequence yet wait in the server's `queue`.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::HashSet;

use outcore_memory::Key;
use outcore_ops::layout::PAGE;

/// While any sequence decodes, prompts get one part in this many of a full step, so that its tokens keep coming.
const PREFILL_BUDGET_DIVISOR: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Prefill,
    /// Someone waits for its next token. It may have several to compute, if its grammar has forced some.
    Decode,
}

/// A sequence whose request has tokens to compute.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate<'a> {
    pub phase: Phase,
    /// Whether the disk cache has more of its pages, which are sooner read than computed.
    pub is_restoring: bool,
    /// A request that came earlier has a lower number.
    pub arrival: u64,
    /// Its tokens, and how many of them have been computed.
    pub length: usize,
    pub computed: usize,
    /// If it scores its prompt: the position from which each token needs a row of logits.
    pub first_unscored: Option<usize>,
    /// The keys of its first full pages.
    pub keys: &'a [Key],
    /// `None` for a model with no recurrent or sliding-window state, which can go on from any page.
    pub checkpoints: Option<CheckpointPlan>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct CheckpointPlan {
    /// Where a step must end for the sequence's next checkpoint, and the first position at which it could make one.
    pub next: Option<usize>,
    pub earliest: usize,
    /// Whether it has been waiting for another prompt's checkpoint.
    pub is_awaiting_leader: bool,
}

/// The most tokens of a step, and the most rows of logits. It has a row for each sequence, or else for each token.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StepLimits {
    pub tokens: usize,
    pub outputs: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Computes so many of its tokens, which is at least one.
    Compute(usize),
    /// Does nothing in this step.
    Wait,
    /// Waits for the candidate with the index `leader`, which starts alike, to make a checkpoint at `position`.
    Follow { leader: usize, position: usize },
    /// Its leader has left, perhaps with an earlier checkpoint, so it looks in the cache once more.
    RetryPrefixLookup,
}

impl Candidate<'_> {
    fn pending(&self) -> usize {
        self.length - self.computed
    }

    /// The position at which it parts from `leader`, if it would gain a page by waiting for a checkpoint there.
    fn parting_from(&self, leader: &Self) -> Option<usize> {
        let first = leader.computed / PAGE;
        let alike = self.keys.iter().zip(leader.keys).skip(first).take_while(|(own, other)| own == other).count();
        let position = ((first + alike) * PAGE).min(self.length.min(leader.length) - 1);
        (alike > 0 && position > leader.computed && position >= self.computed + PAGE).then_some(position)
    }
}

/// Gives each candidate its action in the next step.
pub(crate) fn schedule(candidates: &[Candidate], limits: StepLimits) -> Vec<Action> {
    let waits = waits(candidates);
    let mut ends: Vec<usize> =
        candidates.iter().map(|it| it.checkpoints.and_then(|it| it.next).unwrap_or(it.length).min(it.length)).collect();
    for wait in &waits {
        if let Some(Action::Follow { leader, position }) = *wait
            && candidates[leader].checkpoints.is_some_and(|plan| position >= plan.earliest)
        {
            ends[leader] = ends[leader].min(position);
        }
    }
    let rows = scoring_rows(candidates, limits.outputs);
    for (end, candidate) in ends.iter_mut().zip(candidates) {
        *end = candidate.first_unscored.map_or(*end, |first| (first + rows).min(*end));
    }
    let ready = |index: usize| if waits[index].is_some() { 0 } else { ends[index] - candidates[index].computed };
    let shares = share_tokens(candidates, &(0..candidates.len()).map(ready).collect::<Vec<_>>(), limits.tokens);
    let action = |(wait, tokens): (Option<Action>, usize)| {
        if tokens > 0 { Action::Compute(tokens) } else { wait.unwrap_or(Action::Wait) }
    };
    waits.into_iter().zip(shares).map(action).collect()
}

/// The rows of logits for each prompt that is scored. Every candidate has one, and such prompts share the rest. While any
/// sequence decodes, they leave half of that rest to drafts.
fn scoring_rows(candidates: &[Candidate], outputs: usize) -> usize {
    let spare = outputs.saturating_sub(candidates.len());
    let spare = if candidates.iter().any(|it| it.phase == Phase::Decode) { spare / 2 } else { spare };
    1 + spare / candidates.iter().filter(|it| it.first_unscored.is_some()).count().max(1)
}

/// What each candidate waits for, if anything: no prompt computes what the disk or another prompt is about to give it.
fn waits(candidates: &[Candidate]) -> Vec<Option<Action>> {
    let mut waits: Vec<Option<Action>> = candidates.iter().map(|it| it.is_restoring.then_some(Action::Wait)).collect();
    // The last token is always computed, for its logits. So is all of a scored prompt, which is too slow to wait for.
    let could_reuse = (0..candidates.len())
        .filter(|&index| candidates[index].pending() > 1 && candidates[index].first_unscored.is_none());
    let (mut needing_checkpoints, stateless): (Vec<_>, Vec<_>) =
        could_reuse.partition(|&index| candidates[index].checkpoints.is_some());

    // Of prompts that have come to the same page, the first computes it, and the others then find it.
    let mut claimed = HashSet::new();
    for index in stateless.into_iter().filter(|&index| !candidates[index].is_restoring) {
        let Candidate { keys, computed, .. } = candidates[index];
        if keys.get(computed / PAGE).is_some_and(|key| !claimed.insert(key)) {
            waits[index] = Some(Action::Wait);
        }
    }

    // Where a model needs checkpoints, the furthest of the prompts that start alike computes up to where they part.
    needing_checkpoints.sort_by_key(|&index| Reverse(candidates[index].computed));
    while let Some(index) = needing_checkpoints.pop() {
        let own = &candidates[index];
        let follow =
            |&leader: &usize| Some(Action::Follow { leader, position: own.parting_from(&candidates[leader])? });
        let retry_lookup =
            own.checkpoints.is_some_and(|plan| plan.is_awaiting_leader).then_some(Action::RetryPrefixLookup);
        waits[index] = needing_checkpoints.iter().find_map(follow).or(retry_lookup).or(waits[index]);
    }
    waits
}

/// Shares a step among candidates that each have some tokens `ready`. Decoding comes first. The oldest prompt gets half
/// of the prompts' room, so that shorter ones cannot keep it waiting.
fn share_tokens(candidates: &[Candidate], ready: &[usize], max_tokens: usize) -> Vec<usize> {
    let in_phase = |phase, most: usize| -> Vec<usize> {
        candidates.iter().zip(ready).map(|(it, &tokens)| if it.phase == phase { tokens.min(most) } else { 0 }).collect()
    };
    let short = max_tokens.div_ceil(PREFILL_BUDGET_DIVISOR);
    let decoders = candidates.iter().filter(|it| it.phase == Phase::Decode).count();
    // A long run of forced tokens holds up other answers no more than a prompt does.
    let mut shares =
        shortest_first(&in_phase(Phase::Decode, if decoders > 1 { short } else { max_tokens }), max_tokens);

    let mut room = if decoders == 0 { max_tokens } else { short.min(max_tokens - shares.iter().sum::<usize>()) };
    let mut prompts = in_phase(Phase::Prefill, usize::MAX);
    if let Some(oldest) =
        (0..prompts.len()).filter(|&index| prompts[index] > 0).min_by_key(|&index| candidates[index].arrival)
    {
        shares[oldest] = prompts[oldest].min(room / 2);
        prompts[oldest] -= shares[oldest];
        room -= shares[oldest];
    }
    shares.iter().zip(shortest_first(&prompts, room)).map(|(first, rest)| first + rest).collect()
}

/// Shares `room` tokens among sequences that each have `pending` to compute. Those with the fewest go first, so that a
/// long prompt never holds up the decoding of others, and equals go in order.
pub(crate) fn shortest_first(pending: &[usize], mut room: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..pending.len()).collect();
    order.sort_by_key(|&sequence| pending[sequence]);
    let mut shares = vec![0; pending.len()];
    for sequence in order {
        shares[sequence] = pending[sequence].min(room);
        room -= shares[sequence];
    }
    shares
}

/// How many pages each prompt may take from the disk cache before one step, of the `most` that fit in memory at once.
pub(crate) fn restore_quota(phases: &[Phase], most: usize) -> usize {
    let prompts = phases.iter().filter(|&&phase| phase == Phase::Prefill).count();
    let all = if phases.contains(&Phase::Decode) { most.div_ceil(PREFILL_BUDGET_DIVISOR) } else { most };
    all.div_ceil(prompts.max(1))
}
