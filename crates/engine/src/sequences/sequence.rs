//! One sequence's tokens, and how far its pages have followed them.

use outcore_memory::{Key, PageId, PagePool, PageTable, PoolFull};
use outcore_ops::layout::PAGE;
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::executor::{Executor, Feed};
use crate::generation::Job;
use crate::{Error, Sampling};

/// A promise of room for `tokens` after a prefix that never changes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Budget {
    pub prefix: usize,
    pub tokens: usize,
}

impl Budget {
    pub fn end(self) -> usize {
        self.prefix.saturating_add(self.tokens)
    }

    /// The pages that are pinned, and those that are reserved. The prefix's last token may be computed again, for
    /// its logits, so its page is among the second.
    pub fn pages(self, context: usize) -> [usize; 2] {
        [self.prefix.saturating_sub(1) / PAGE, (self.tokens.div_ceil(PAGE) + 1).min(context.div_ceil(PAGE))]
    }
}

/// A frozen prefix is one too, which is computed to its end and takes no request.
#[derive(Default)]
pub(super) struct Sequence {
    pub ids: Vec<u32>,
    /// How many of `ids` have their keys and values in `pages`. The full pages among those are sealed.
    pub computed: usize,
    /// Of the first full pages of `ids`, as far as they have been needed.
    pub keys: Vec<Key>,
    pub pages: PageTable,
    pub budget: Option<Budget>,
    pub job: Option<Job>,
    /// Of the last request.
    pub sampling: Sampling,
    /// A page that the cache on disk seemed to have, and had not.
    pub missed: Option<usize>,
}

impl Sequence {
    /// The tokens that its request waits for.
    pub fn pending(&self) -> usize {
        if self.job.as_ref().is_some_and(Job::is_running) { self.ids.len() - self.computed } else { 0 }
    }

    pub fn add_keys(&mut self, root: &Key) {
        for ids in self.ids.chunks_exact(PAGE).skip(self.keys.len()) {
            self.keys.push(self.keys.last().unwrap_or(root).child(ids));
        }
    }

    /// A sequence with the same tokens, which holds no pages yet; and the pages that it can start from.
    pub fn copy(&self) -> (Self, Vec<PageId>) {
        let Self { computed, budget, sampling, .. } = *self;
        let copy =
            Self { ids: self.ids.clone(), computed, keys: self.keys.clone(), budget, sampling, ..Self::default() };
        (copy, self.pages.pages()[..computed.div_ceil(PAGE)].to_vec())
    }

    /// The same for other tokens, of which at most `most` count as computed. It has all that this sequence shares with
    /// them, and what the tree has beyond.
    pub fn continued(&self, ids: Vec<u32>, most: usize, pool: &PagePool, root: &Key) -> (Self, Vec<PageId>) {
        let common = self.ids.iter().zip(&ids).take_while(|(old, new)| old == new).count();
        let keys = self.keys[..self.keys.len().min(common / PAGE)].to_vec();
        let mut next = Self { ids, computed: common.min(self.computed).min(most), keys, ..Self::default() };
        next.add_keys(root);
        let mut pages = self.pages.pages()[..next.computed.div_ceil(PAGE)].to_vec();
        while let Some(id) = next.next_key(most).and_then(|key| pool.find(key)) {
            pages.splice(next.computed / PAGE.., [id]);
            next.skip_page(most);
        }
        (Self { budget: self.budget, sampling: self.sampling, ..next }, pages)
    }

    /// The key of the page that is computed next, if that is full and starts before `most`.
    pub fn next_key(&self, most: usize) -> Option<&Key> {
        self.keys.get(self.computed / PAGE).filter(|_| self.computed < most)
    }

    fn skip_page(&mut self, most: usize) {
        self.computed = (self.computed + 1).next_multiple_of(PAGE).min(most);
    }

    /// Gives `table` these pages, and room for its budget or else for `end` positions.
    pub fn reserve(
        &self,
        table: &mut PageTable,
        pages: Vec<PageId>,
        [end, context]: [usize; 2],
        pool: &mut PagePool,
    ) -> Result<(), PoolFull> {
        let whole = if end > self.computed { self.computed / PAGE } else { pages.len() };
        let [pinned, reserved] =
            self.budget.map_or([whole, end.div_ceil(PAGE).max(whole) - whole], |it| it.pages(context));
        // Until a budget's prefix has been computed, its pages are reserved too.
        pool.assign(table, pages, pinned.min(whole), reserved + pinned.saturating_sub(whole))
    }

    /// As [`Self::reserve`]; but if the pool is short, for as many positions as it has, down to `least`. Returns them.
    pub fn reserve_up_to(
        &self,
        table: &mut PageTable,
        pages: Vec<PageId>,
        [least, end, context]: [usize; 3],
        pool: &mut PagePool,
    ) -> Result<usize, PoolFull> {
        let Err(PoolFull { needed, free, .. }) = self.reserve(table, pages.clone(), [end, context], pool) else {
            return Ok(end);
        };
        let end = (end.div_ceil(PAGE).saturating_sub(needed - free) * PAGE).max(least);
        self.reserve(table, pages, [end, context], pool).map(|()| end)
    }

    /// As [`Self::reserve`], for a sequence that holds nothing yet.
    pub fn admit(mut self, pages: Vec<PageId>, limits: [usize; 2], pool: &mut PagePool) -> Result<Self, PoolFull> {
        let mut table = PageTable::default();
        self.reserve(&mut table, pages, limits, pool)?;
        self.pages = table;
        Ok(self)
    }

    /// Gives up all room but that for its budget, or else for `end` positions and those that it has.
    pub fn resize(&mut self, limits: [usize; 2], pool: &mut PagePool) {
        let mut table = std::mem::take(&mut self.pages);
        let pages = table.pages()[..self.computed.div_ceil(PAGE)].to_vec();
        self.reserve(&mut table, pages, limits, pool).expect("it asks for less than it has");
        self.pages = table;
    }

    /// Notes that `pages` now reach to `computed`, and seals those that this fills.
    pub fn advance(&mut self, computed: usize, context: &mut Context, root: &Key) {
        self.add_keys(root);
        let filled = std::mem::replace(&mut self.computed, computed) / PAGE..computed / PAGE;
        filled.clone().for_each(|index| context.pool.seal(&mut self.pages, index, self.keys[index]));
        context.keep(filled.start, &self.keys[filled]);
    }

    /// Takes the next pages, up to position `most`, from the tree; or else up to `from_disk` of them from the cache.
    /// Returns whether that may have more.
    pub fn catch_up(
        &mut self,
        most: usize,
        from_disk: usize,
        executor: &mut Executor,
        root: &Key,
    ) -> Result<bool, Error> {
        while let Some(id) = self.next_key(most).and_then(|key| executor.context.pool.find(key)) {
            executor.context.pool.put(&mut self.pages, self.computed / PAGE, id);
            self.skip_page(most);
        }
        executor.change_layout()?;
        let (first, from_disk) = (self.computed / PAGE, from_disk.min(executor.pages_at_once()));
        let Executor { context, setup, .. } = executor;
        // One token is sooner computed than read.
        let Some(store) = context.store.clone().filter(|_| most > self.computed + 1 && self.missed != Some(first))
        else {
            return Ok(false);
        };
        let only_on_disk = |key: &&Key| context.pool.find(key).is_none() && store.has(key);
        let keys = &self.keys[..self.keys.len().min(most.div_ceil(PAGE))];
        let end = first + keys[first..].iter().take(from_disk).take_while(only_on_disk).count();
        if end == first {
            return Ok(false);
        }
        let read = |index: usize, page: &mut [u8]| store.read(&keys[index], page);
        let reached = context.import(setup.processor.backend(), &mut self.pages, first..end, read)?;
        self.missed = (reached < end).then_some(reached);
        self.advance(self.computed.max(reached * PAGE), context, root);
        self.computed = self.computed.min(most);
        Ok(true)
    }

    /// Computes up to position `end` at once, with no logits, in steps that no other sequence shares.
    pub fn fill(&mut self, end: usize, executor: &mut Executor, root: &Key) -> Result<(), Error> {
        self.add_keys(root);
        while self.computed < end {
            if self.catch_up(end, executor.pages_at_once(), executor, root)? || self.computed == end {
                continue;
            }
            let (start, stop) = (self.computed, end.min(self.computed + executor.setup.plan.ubatch));
            executor.step(&mut [Feed { ids: &self.ids[start..stop], start, outputs: 0, pages: &mut self.pages }])?;
            self.advance(stop, &mut executor.context, root);
        }
        Ok(())
    }
}
