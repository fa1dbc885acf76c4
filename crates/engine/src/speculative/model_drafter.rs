//! A drafter that has weights, with how well it guesses and whether it has earned its memory.

use std::time::Instant;

use super::acceptance::{Acceptance, KINDS, PRIORS, PRIORS_OF_A_COPY};
use super::assistant::Assistant;
use super::draft_model::{DraftKind, DraftRunner};
use super::draft_sequences::DraftSequences;
use super::drafter::Drafter;
use super::rest_policy::{JudgedStep, RestPolicy};
use super::self_draft::SelfDraft;
use crate::error::Error;
use crate::notice::Notice;
use crate::runner::ModelRunner;
use crate::runtime::Share;
use crate::sequence::SequenceId;

/// However little of the target lies outside the fastest tier, that is taken to cost at most this share of a step.
const HIGHEST_PRICE: f64 = 0.25;

pub(super) struct ModelDrafter {
    pub drafter: Box<dyn Drafter>,
    pub acceptance: Acceptance,
    priors: [f64; KINDS],
    pub rest_policy: RestPolicy,
    is_resting: bool,
    /// See [`JudgedStep::speedup`]. It is `None` if the step has not asked the draft model.
    promised: Option<f64>,
}

impl ModelDrafter {
    pub fn new(draft: DraftRunner, target: &ModelRunner) -> Result<Self, Error> {
        let priors = if matches!(draft.kind, DraftKind::Copy) { PRIORS_OF_A_COPY } else { PRIORS };
        let drafter: Box<dyn Drafter> = match draft.kind {
            DraftKind::Copy => Box::new(SelfDraft(draft.runner)),
            DraftKind::Assistant => Box::new(Assistant::new(draft.runner, target)?),
            _ => Box::new(DraftSequences::new(draft, target)?),
        };
        let acceptance = Acceptance::new(priors);
        Ok(Self { drafter, acceptance, priors, rest_policy: RestPolicy::default(), is_resting: false, promised: None })
    }

    pub fn wrapped(self, wrap: impl FnOnce(Box<dyn Drafter>) -> Box<dyn Drafter>) -> Self {
        Self { drafter: wrap(self.drafter), ..self }
    }

    pub fn is_working(&self) -> bool {
        !self.is_resting
    }

    /// Notes the speed-up that the length policy expects of it in the coming step, if that can be told yet.
    pub fn promise(&mut self, speedup: Option<f64>) {
        self.promised = speedup;
    }

    /// Comes after each step in which every sequence decoded.
    pub fn stepped(&mut self, seconds: f64, target: &ModelRunner) {
        self.acceptance.age();
        if let Some(speedup) = self.promised.take().or(self.is_resting.then_some(1.0)) {
            let price = target.share_of_overflow(self.drafter.runner().lease.held()).min(HIGHEST_PRICE);
            self.rest_policy.observe(JudgedStep { seconds, speedup, price });
        }
    }

    /// Hands its memory to the target, or takes it back, if the policy has changed its mind.
    pub fn follow_policy(
        &mut self,
        sequences: impl Iterator<Item = SequenceId>,
        target: &mut ModelRunner,
    ) -> Result<Option<Notice>, Error> {
        if self.rest_policy.wants_rest() == self.is_resting {
            return Ok(None);
        }
        let started = Instant::now();
        if self.is_resting {
            // The target may need the memory for its KV by now.
            if self.take_memory_back(target).is_err() {
                self.drafter.runner().sleep()?;
                self.rest_policy = RestPolicy::after_a_failed_return(started.elapsed().as_secs_f64());
                return Ok(None);
            }
            self.acceptance = Acceptance::new(self.priors);
            self.is_resting = false;
            return Ok(None);
        }
        sequences.for_each(|id| self.drafter.release(id));
        self.drafter.runner().sleep()?;
        self.is_resting = true;
        target.take_up_spare_memory();
        self.rest_policy.handed_over(started.elapsed().as_secs_f64());
        Ok(Some(Notice::DrafterRests))
    }

    fn take_memory_back(&mut self, target: &mut ModelRunner) -> Result<(), Error> {
        let runtime = target.runtime.clone();
        let _planning = runtime.planning();
        let draft = self.drafter.runner();
        target.fit_offer(draft.lacks_for_waking())?;
        draft.wake(None)?;
        // The layout stays, and its accounts show the draft model again.
        target.fit_offer(Share::default())
    }
}
