//! A drafter that has weights, with how well it guesses and whether it has earned its memory.

use std::time::Instant;

use super::acceptance::{Acceptance, KINDS, PRIORS, PRIORS_OF_A_COPY};
use super::assistant::Assistant;
use super::draft_model::{DraftKind, DraftRunner};
use super::draft_sequences::DraftSequences;
use super::drafter::Drafter;
use super::rest_policy::{Price, RestPolicy};
use super::self_draft::SelfDraft;
use crate::error::Error;
use crate::notice::Notice;
use crate::runner::ModelRunner;
use crate::runtime::Share;
use crate::sequence::SequenceId;

pub(super) struct ModelDrafter {
    pub drafter: Box<dyn Drafter>,
    pub acceptance: Acceptance,
    priors: [f64; KINDS],
    pub rest_policy: RestPolicy,
    is_resting: bool,
    /// How many times as fast as a plain step it should make the coming one. It is `None` if that cannot be told, or if
    /// the step has not asked the draft model.
    pub expected_speedup: Option<f64>,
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
        Ok(Self {
            drafter,
            acceptance,
            priors,
            rest_policy: RestPolicy::default(),
            is_resting: false,
            expected_speedup: None,
        })
    }

    pub fn wrapped(self, wrap: impl FnOnce(Box<dyn Drafter>) -> Box<dyn Drafter>) -> Self {
        Self { drafter: wrap(self.drafter), ..self }
    }

    pub fn is_working(&self) -> bool {
        !self.is_resting
    }

    /// Comes after each step in which every sequence decoded.
    pub fn stepped(&mut self, seconds: f64, target: &ModelRunner) {
        self.acceptance.age();
        if let Some(speedup) = self.expected_speedup.take().or(self.is_resting.then_some(1.0)) {
            self.rest_policy.observe(seconds, speedup, || Price {
                share: target.time_saved_by(self.drafter.runner().lease.held()),
                handover_seconds: target.seconds_to_change_layout(),
            });
        }
    }

    /// Gives up its memory, which the target cannot do without.
    pub fn make_way(&mut self, sequences: impl Iterator<Item = SequenceId>) -> Result<(), Error> {
        self.rest_policy = RestPolicy::for_lack_of_memory(0.0);
        self.rest(sequences)
    }

    fn rest(&mut self, sequences: impl Iterator<Item = SequenceId>) -> Result<(), Error> {
        sequences.for_each(|id| self.drafter.release(id));
        self.is_resting = true;
        self.drafter.runner().sleep()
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
        if !self.is_resting {
            self.rest(sequences)?;
            target.take_up_spare_memory();
            self.rest_policy.handed_over(started.elapsed().as_secs_f64());
            return Ok(Some(Notice::DrafterRests));
        }
        match self.take_memory_back(target) {
            Ok(()) => {
                self.acceptance = Acceptance::new(self.priors);
                self.is_resting = false;
            }
            Err(error) if error.is_fatal() => return Err(error),
            // The target may need the memory for its KV by now.
            Err(_) => {
                self.drafter.runner().sleep()?;
                target.take_up_spare_memory();
                self.rest_policy = RestPolicy::for_lack_of_memory(started.elapsed().as_secs_f64());
            }
        }
        Ok(None)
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
