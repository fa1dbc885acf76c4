//! Frozen prefixes, forks, and sequences with budgets.

use super::state::Engine;
use crate::error::{Error, within};
use crate::generate::Positions;
use crate::sequence::{Budget, PrefixId, Sequence, SequenceId, SequenceStart};

/// Prefixes may have this many times the tokens of all sequences when they are full. The host keeps their ids.
const PREFIX_ROOM: usize = 16;

impl Engine {
    /// Starts an empty sequence. Up to [`crate::Options::parallel`] may exist at once.
    pub fn sequence(&mut self) -> Result<SequenceId, Error> {
        self.sequence_with(None, None)
    }

    /// Computes `tokens` after a parent's, and freezes them all. It shares the parent's pages, and outlives it.
    /// Requests wait meanwhile: to compute beside them, use a request of no tokens and [`Self::freeze`].
    pub fn prefix(&mut self, parent: Option<PrefixId>, tokens: &[u32]) -> Result<PrefixId, Error> {
        let Some(parent) = parent else { return self.prefix_with(None, tokens) };
        let parent = self.get_prefix(parent)?;
        let ids = [&parent.ids, tokens].concat();
        let most = parent.frozen_length(ids.len());
        self.add_prefix(parent.continued(ids, most, &self.runner.kv.pool).anchored())
    }

    /// A prefix with no parent, under one of [`crate::Options::adapters`]. All that is made from it has that adapter.
    pub fn prefix_with(&mut self, adapter: Option<usize>, tokens: &[u32]) -> Result<PrefixId, Error> {
        let empty = Sequence::new(self.origin(adapter)?);
        self.add_prefix(empty.continued(tokens.to_vec(), tokens.len(), &self.runner.kv.pool))
    }

    /// Freezes all of a sequence's tokens. The sequence goes on as before.
    pub fn freeze(&mut self, id: SequenceId) -> Result<PrefixId, Error> {
        let sequence = self.get(id)?;
        let most = sequence.frozen_length(sequence.ids.len());
        let mut start = sequence.continued(sequence.ids.clone(), most, &self.runner.kv.pool);
        start.sequence.budget = None;
        self.add_prefix(start.anchored())
    }

    pub fn prefix_tokens(&self, id: PrefixId) -> Result<&[u32], Error> {
        Ok(&self.get_prefix(id)?.ids)
    }

    /// Sequences and prefixes that were made from it keep the pages that they share.
    pub fn release_prefix(&mut self, id: PrefixId) {
        if let Some(mut prefix) = self.prefixes.remove(&id) {
            self.save_spilled();
            prefix.pages.release(&mut self.runner.kv.pool);
            self.runner.kv.close_empty_spill();
        }
    }

    /// Starts a sequence with a prefix's tokens. Its requests' prompts are whole, as always, and start with those.
    ///
    /// With a `budget` of so many more tokens, it reserves at most `budget.div_ceil(16) + 1` pages now, and those of
    /// its state, and then never lacks one. It fails with [`Error::PoolFull`], and a request beyond the budget with
    /// [`Error::PastBudget`].
    pub fn sequence_with(&mut self, prefix: Option<PrefixId>, budget: Option<usize>) -> Result<SequenceId, Error> {
        let start = self.adopt(prefix, None, budget)?;
        self.start_sequence(start)
    }

    /// Starts a sequence with another's tokens and budget, and no request. They share their pages so far.
    pub fn fork(&mut self, id: SequenceId) -> Result<SequenceId, Error> {
        let start = self.get(id)?.copy();
        self.start_sequence(start)
    }

    /// Drops a sequence's tokens and its request, and starts it again from a prefix, with the whole of its budget.
    /// Without a prefix it keeps its adapter.
    pub fn reset(&mut self, id: SequenceId, prefix: Option<PrefixId>) -> Result<(), Error> {
        self.restart(id, prefix, self.get(id)?.origin.adapter)
    }

    /// As a [`Self::reset`] without a prefix, and from then on it uses this one of [`crate::Options::adapters`], or none.
    pub fn set_adapter(&mut self, id: SequenceId, adapter: Option<usize>) -> Result<(), Error> {
        self.restart(id, None, adapter)
    }

    /// Keeps a sequence's first `length` tokens, and drops its request. One with a budget keeps at least its prefix.
    pub fn truncate(&mut self, id: SequenceId, length: usize) -> Result<(), Error> {
        let sequence = self.get(id)?;
        within("the length", length, sequence.budget.map_or(0, |budget| budget.prefix)..=sequence.ids.len())?;
        let ids = sequence.ids[..length].to_vec();
        self.replace(id, sequence.continued(ids, length.min(sequence.computed), &self.runner.kv.pool))
    }

    fn restart(&mut self, id: SequenceId, prefix: Option<PrefixId>, adapter: Option<usize>) -> Result<(), Error> {
        self.replace(id, self.adopt(prefix, adapter, self.get(id)?.budget.map(|budget| budget.tokens))?)
    }

    fn replace(&mut self, id: SequenceId, start: SequenceStart) -> Result<(), Error> {
        self.save_spilled();
        let sequence = self.sequences.get_mut(&id).ok_or(Error::Released)?;
        let next = start.admit_into(&mut sequence.pages, Positions::exactly(0), &mut self.runner.kv.pool)?.sequence;
        std::mem::replace(sequence, next).settle_recent(&mut self.runner.kv);
        self.runner.kv.close_empty_spill();
        self.stop_drafting(id);
        Ok(())
    }

    /// `adapter` counts only without a prefix.
    fn adopt(
        &self,
        prefix: Option<PrefixId>,
        adapter: Option<usize>,
        budget: Option<usize>,
    ) -> Result<SequenceStart, Error> {
        let empty = Sequence::new(self.origin(adapter)?);
        let mut start = prefix.map_or(Ok(&empty), |prefix| self.get_prefix(prefix))?.copy().anchored();
        let prefix = start.sequence.ids.len();
        within("a budget", budget.unwrap_or(0), 0..=self.plan().context - prefix)?;
        start.sequence.budget = budget.map(|tokens| Budget { prefix, tokens });
        Ok(start)
    }

    fn start_sequence(&mut self, start: SequenceStart) -> Result<SequenceId, Error> {
        self.check_sequence_room()?;
        let sequence = start.admit(0, &mut self.runner.kv.pool)?;
        Ok(self.add_sequence(sequence))
    }

    pub(super) fn get_prefix(&self, id: PrefixId) -> Result<&Sequence, Error> {
        self.prefixes.get(&id).ok_or(Error::Released)
    }

    pub(super) fn check_prefix_room(&self, ids: &[u32]) -> Result<(), Error> {
        self.runner.model.check_prompt(ids, self.plan().context)?;
        let most = PREFIX_ROOM * self.runner.options.parallel * self.plan().context;
        let held: usize = self.prefixes.values().map(|prefix| prefix.ids.len()).sum();
        if held + ids.len() <= most { Ok(()) } else { Err(Error::TooManyPrefixes { most }) }
    }

    fn add_prefix(&mut self, start: SequenceStart) -> Result<PrefixId, Error> {
        self.check_prefix_room(&start.sequence.ids)?;
        let length = start.sequence.ids.len();
        let mut prefix = start.admit(length, &mut self.runner.kv.pool)?;
        let end = prefix.frozen_length(length);
        let woken = if prefix.computed < end { self.wake(None) } else { Ok(()) };
        let filled = woken.and_then(|()| prefix.fill(end, &mut self.runner));
        filled.inspect_err(|_| prefix.pages.release(&mut self.runner.kv.pool))?;
        prefix.checkpoint(&mut self.runner.kv);
        prefix.anchor = 0;
        self.runner.kv.pool.release(&mut prefix.pages.anchor);
        prefix.shrink(0, &mut self.runner.kv.pool);
        Ok(self.insert_prefix(prefix))
    }

    pub(super) fn insert_prefix(&mut self, prefix: Sequence) -> PrefixId {
        let id = self.new_id();
        self.prefixes.insert(id, prefix);
        id
    }
}
