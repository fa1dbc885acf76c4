//! What every draft model does: it adds guesses to chains.

use std::ops::Range;

use outcore_ops::{Candidate, Draw, scalar};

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

    /// How many guesses one step of a draft model is to give each of these chains. A grammar must see each guess
    /// before the next is made.
    pub(super) fn rounds(chains: &[&Self], draft: &ModelRunner) -> usize {
        let wanted = chains.iter().map(|chain| chain.wanted.saturating_sub(chain.guesses.len())).fold(1, usize::max);
        let room = |chain: &&Self| if chain.is_constrained() { 1 } else { chain.room() };
        if draft.takes_rounds() { chains.iter().map(room).fold(wanted, usize::min) } else { 1 }
    }

    /// How its next `count` guesses are drawn from shortlists.
    pub(super) fn draws(&mut self, count: usize) -> Vec<Draw> {
        self.ask(|request, ids| request.draws(count, ids)).unwrap_or_else(|| vec![Draw::greedy(); count])
    }

    /// Asks its request, as if all its guesses had been right.
    fn ask<T>(&mut self, question: impl FnOnce(&ActiveRequest, &[u32]) -> T) -> Option<T> {
        let Sequence { ids, request, .. } = &mut *self.sequence;
        let known = ids.len();
        ids.extend(self.guesses.iter().map(|guess| guess.id));
        let answer = request.as_ref().map(|request| question(request, ids));
        ids.truncate(known);
        answer
    }

    /// As [`Self::draw`], among some candidates; unless a GPU has `drawn` one.
    pub fn draw_among(&mut self, candidates: &[Candidate], drawn: Option<u32>, is_end: impl Fn(u32) -> bool) {
        let logits: Vec<f32> = candidates.iter().map(|candidate| candidate.logit).collect();
        let Some(mut ranked) = best(&logits, STAND_INS) else { return self.close() };
        ranked.iter_mut().for_each(|(id, _)| *id = candidates[*id as usize].id);
        let drawn = drawn.unwrap_or_else(|| scalar::draw(&self.draws(1)[0], candidates));
        self.add(Some(drawn), &ranked, is_end);
    }

    /// Draws from a drafter's logits as the sequence will from its own.
    pub fn draw(&mut self, logits: &[f32], is_end: impl Fn(u32) -> bool) {
        let drawn = self.ask(|request, ids| request.guess(logits, ids)).flatten();
        let ranked = best(logits, if self.is_constrained() { STAND_INS } else { 2 });
        self.add(drawn, &ranked.unwrap_or_default(), is_end);
    }

    /// `ranked` has the drafter's best tokens with their logits, unless those are not finite.
    fn add(&mut self, drawn: Option<u32>, ranked: &[(u32, f32)], is_end: impl Fn(u32) -> bool) {
        let stand_ins = if self.is_constrained() { ranked } else { &[] };
        let allowed = drawn.into_iter().chain(stand_ins.iter().map(|&(id, _)| id)).find(|&id| self.allowed(&[id]) > 0);
        match (allowed.filter(|&id| !is_end(id)), ranked) {
            (Some(id), &[(first, high), (_, low), ..]) => {
                let kind = if id == first { 1 + ((high - low) / GAP_A_KIND) as usize } else { 0 };
                self.guesses.push(Guess { id, kind: kind.min(KINDS - 1) });
            }
            _ => self.close(),
        }
    }
}
