//! Frozen prefixes, forks, and sequences with budgets.

use outcore_memory::PageId;

use super::sequence::{Budget, Sequence};
use super::{Engine, SequenceId};
use crate::Error;
use crate::error::within;

/// Prefixes may have this many times the tokens of all sequences when they are full. The host keeps their ids.
const PREFIX_ROOM: usize = 16;

/// Names a frozen prefix: tokens whose pages stay in the pool until it is released. An id is never given out twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PrefixId(u64);

impl Engine {
    /// Computes `tokens` after a parent's, and freezes them all. It shares the parent's pages, and outlives it.
    /// Requests wait meanwhile: to compute beside them, use a request of no tokens and [`Self::freeze`].
    pub fn prefix(&mut self, parent: Option<PrefixId>, tokens: &[u32]) -> Result<PrefixId, Error> {
        let empty = Sequence::default();
        let parent = parent.map_or(Ok(&empty), |parent| self.get_prefix(parent))?;
        let ids = [&parent.ids, tokens].concat();
        let start = parent.continued(ids, usize::MAX, &self.executor.context.pool, &self.identity.root);
        self.add_prefix(start)
    }

    /// Freezes all of a sequence's tokens. The sequence goes on as before.
    pub fn freeze(&mut self, id: SequenceId) -> Result<PrefixId, Error> {
        let (copy, pages) = self.get(id)?.copy();
        self.add_prefix((Sequence { budget: None, ..copy }, pages))
    }

    pub fn prefix_tokens(&self, id: PrefixId) -> Result<&[u32], Error> {
        Ok(&self.get_prefix(id)?.ids)
    }

    /// Sequences and prefixes that were made from it keep the pages that they share.
    pub fn release_prefix(&mut self, id: PrefixId) {
        if let Some(mut prefix) = self.prefixes.remove(&id) {
            self.executor.context.pool.release(&mut prefix.pages);
        }
    }

    /// Starts a sequence with a prefix's tokens. Its requests' prompts are whole, as always, and start with those.
    ///
    /// With a `budget` of so many more tokens, it reserves at most `budget.div_ceil(16) + 1` pages now, and then never
    /// lacks one. It fails with [`Error::PoolFull`], and a request beyond the budget with [`Error::PastBudget`].
    pub fn sequence_with(&mut self, prefix: Option<PrefixId>, budget: Option<usize>) -> Result<SequenceId, Error> {
        let start = self.adopt(prefix, budget)?;
        self.start_sequence(start)
    }

    /// Starts a sequence with another's tokens and budget, and no request. They share their pages so far.
    pub fn fork(&mut self, id: SequenceId) -> Result<SequenceId, Error> {
        let start = self.get(id)?.copy();
        self.start_sequence(start)
    }

    /// Drops a sequence's tokens and its request, and starts it again from a prefix, with the whole of its budget.
    pub fn reset(&mut self, id: SequenceId, prefix: Option<PrefixId>) -> Result<(), Error> {
        let (next, pages) = self.adopt(prefix, self.get(id)?.budget.map(|budget| budget.tokens))?;
        let (limits, sequence) = ([0, self.plan().context], self.sequences.get_mut(&id).ok_or(Error::Released)?);
        next.reserve(&mut sequence.pages, pages, limits, &mut self.executor.context.pool)?;
        *sequence = Sequence { pages: std::mem::take(&mut sequence.pages), ..next };
        Ok(())
    }

    fn adopt(&self, prefix: Option<PrefixId>, budget: Option<usize>) -> Result<(Sequence, Vec<PageId>), Error> {
        let (copy, pages) =
            prefix.map(|prefix| self.get_prefix(prefix)).transpose()?.map(Sequence::copy).unwrap_or_default();
        let (prefix, context) = (copy.ids.len(), self.plan().context);
        within("a budget", budget.unwrap_or(0), 0..=context - prefix)?;
        Ok((Sequence { budget: budget.map(|tokens| Budget { prefix, tokens }), ..copy }, pages))
    }

    fn start_sequence(&mut self, (sequence, pages): (Sequence, Vec<PageId>)) -> Result<SequenceId, Error> {
        self.check_sequence_room()?;
        let sequence = sequence.admit(pages, [0, self.plan().context], &mut self.executor.context.pool)?;
        Ok(self.add_sequence(sequence))
    }

    pub(super) fn get_prefix(&self, id: PrefixId) -> Result<&Sequence, Error> {
        self.prefixes.get(&id).ok_or(Error::Released)
    }

    pub(super) fn check_prefix_room(&self, ids: &[u32]) -> Result<(), Error> {
        self.executor.setup.check_prompt(ids)?;
        let most = PREFIX_ROOM * self.executor.setup.options.parallel * self.plan().context;
        let held: usize = self.prefixes.values().map(|prefix| prefix.ids.len()).sum();
        if held + ids.len() <= most { Ok(()) } else { Err(Error::TooManyPrefixes { most }) }
    }

    fn add_prefix(&mut self, (prefix, pages): (Sequence, Vec<PageId>)) -> Result<PrefixId, Error> {
        self.check_prefix_room(&prefix.ids)?;
        let (length, context) = (prefix.ids.len(), self.plan().context);
        let mut prefix = prefix.admit(pages, [length, context], &mut self.executor.context.pool)?;
        let filled = prefix.fill(length, &mut self.executor, &self.identity.root);
        filled.inspect_err(|_| self.executor.context.pool.release(&mut prefix.pages))?;
        prefix.resize([0, context], &mut self.executor.context.pool);
        Ok(self.insert_prefix(prefix))
    }

    pub(super) fn insert_prefix(&mut self, prefix: Sequence) -> PrefixId {
        self.next_id += 1;
        self.prefixes.insert(PrefixId(self.next_id), prefix);
        PrefixId(self.next_id)
    }
}
