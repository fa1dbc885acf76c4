//! What every draft model does: it adds guesses to chains.

use std::ops::Range;

use super::acceptance::KINDS;
use crate::error::Error;
use crate::generate::ActiveRequest;
use crate::generate::logits::best;
use crate::runner::ModelRunner;
use crate::sequence::{Sequence, SequenceId};

/// The gap between a drafter's best two logits that makes its guess one kind likelier.
const GAP_A_KIND: f32 = 0.6;
/// Where a grammar forbids a guess, the first that it allows of so many of the best tokens takes its place.
const STAND_INS: usize = 16;

#[derive(Clone, Copy)]
pub(crate) struct Guess {
    pub id: u32,
    /// How likely its drafter thinks it, below [`KINDS`].
    pub kind: usize,
}

impl Guess {
    /// The kind of a guess whose drafter says nothing of its chances.
    pub const USUAL_KIND: usize = KINDS - 2;
}

/// One sequence's guesses for the next step.
pub(crate) struct Chain<'a> {
    pub id: SequenceId,
    pub sequence: &'a mut Sequence,
    pub guesses: Vec<Guess>,
    /// How many guesses are expected to pay. A drafter may stop short of that, or go on up to `most`.
    pub wanted: usize,
    pub most: usize,
}

/// What a step has found out about a sequence.
pub(crate) struct Verified<'a> {
    pub id: SequenceId,
    pub sequence: &'a Sequence,
    /// The positions that it computed with the right tokens, and if the graph exports them, their hidden states.
    pub positions: Range<usize>,
    pub hidden: &'a [f32],
}

pub(crate) trait Drafter: Send + Sync {
    /// Adds at least one guess to each chain, or closes it.
    fn extend(&mut self, chains: &mut [&mut Chain], target: &mut ModelRunner) -> Result<(), Error>;

    /// It may compute up to so many `tokens`, to keep up with the sequence.
    fn learn(&mut self, _: &Verified, _tokens: usize) -> Result<(), Error> {
        Ok(())
    }

    /// Comes when a sequence's request is replaced by another.
    fn restart(&mut self, _: SequenceId) {}

    /// Comes when a sequence's request ends.
    fn release(&mut self, _: SequenceId) {}

    fn runner(&mut self) -> &mut ModelRunner;
}

/// Tokens, from the position `start` on.
pub(super) struct Unseen {
    pub start: usize,
    pub ids: Vec<u32>,
}

impl Chain<'_> {
    /// How many more guesses it can take.
    pub fn room(&self) -> usize {
        self.most - self.guesses.len()
    }

    /// The count of the sequence's tokens and of the guesses after them.
    pub fn length(&self) -> usize {
        self.sequence.ids.len() + self.guesses.len()
    }

    /// One of those.
    pub fn token(&self, position: usize) -> u32 {
        let ids = &self.sequence.ids;
        ids.get(position).copied().unwrap_or_else(|| self.guesses[position - ids.len()].id)
    }

    pub fn is_open(&self) -> bool {
        self.room() > 0
    }

    /// Whether its request has a grammar.
    pub fn is_constrained(&self) -> bool {
        self.sequence.request.as_ref().is_some_and(ActiveRequest::is_constrained)
    }

    /// How many of these ids the request's grammar allows after the chain's guesses.
    pub fn allowed(&mut self, ids: &[u32]) -> usize {
        if !self.is_constrained() {
            return ids.len();
        }
        let all: Vec<u32> = self.guesses.iter().map(|guess| guess.id).chain(ids.iter().copied()).collect();
        let allowed = self.sequence.request.as_mut().map_or(0, |request| request.allowed(&all));
        allowed.saturating_sub(self.guesses.len())
    }

    pub fn close(&mut self) {
        self.most = self.guesses.len();
    }

    /// The tokens of a draft model's next step, when it has `computed` so many of the sequence's own.
    /// A model that `replays` has kept no guess in its state, so it takes them all again.
    pub(super) fn unseen(&self, computed: usize, replays: bool) -> Unseen {
        let ids = &self.sequence.ids;
        let guesses = self.guesses.iter().map(|guess| guess.id);
        match self.guesses.last().filter(|_| !replays) {
            Some(last) => Unseen { start: ids.len() + self.guesses.len() - 1, ids: vec![last.id] },
            None => Unseen { start: computed, ids: ids[computed..].iter().copied().chain(guesses).collect() },
        }
    }

    /// Draws from a drafter's logits as the sequence will from its own.
    pub fn draw(&mut self, logits: &[f32], is_end: impl Fn(u32) -> bool) {
        let Sequence { ids, request, .. } = &mut *self.sequence;
        let known = ids.len();
        ids.extend(self.guesses.iter().map(|guess| guess.id));
        let drawn = request.as_ref().and_then(|request| request.guess(logits, ids));
        ids.truncate(known);
        let drawn = drawn.filter(|&id| self.allowed(&[id]) > 0).or_else(|| {
            let stand_ins = best(logits, STAND_INS).filter(|_| self.is_constrained())?;
            stand_ins.into_iter().map(|(id, _)| id).find(|&id| self.allowed(&[id]) > 0)
        });
        match (drawn.filter(|&id| !is_end(id)), best(logits, 2).as_deref()) {
            (Some(id), Some(&[(first, high), (_, low)])) => {
                let kind = if id == first { 1 + ((high - low) / GAP_A_KIND) as usize } else { 0 };
                self.guesses.push(Guess { id, kind: kind.min(KINDS - 1) });
            }
            _ => self.close(),
        }
    }
}
