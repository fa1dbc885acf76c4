//! One sequence's tokens, and how far its pages have followed them.

use outcore_memory::{Key, PagePool, PageTable, PoolFull};
use outcore_ops::State;
use outcore_ops::layout::PAGE;
use serde::{Deserialize, Serialize};

use super::checkpoints::Checkpoints;
use crate::context::{Context, Pages, Tables};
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

/// What a sequence's pages depend on, beside its tokens.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    /// The root of the requests that have no salt. Each adapter has its own.
    pub unsalted: Key,
    /// A hash of [`crate::Request::cache_salt`].
    pub salt: Option<Salt>,
    pub adapter: Option<usize>,
    pub state: State,
}

pub(super) type Salt = [u8; 32];

impl Origin {
    /// Where its keys start.
    pub fn root(&self) -> Key {
        self.salt.map_or(self.unsalted, |salt| self.unsalted.narrowed("salt", &salt))
    }
}

/// A frozen prefix is one too, which is computed as far as [`Self::frozen_length`] and takes no request.
pub(super) struct Sequence {
    pub origin: Origin,
    pub ids: Vec<u32>,
    /// How many of `ids` are in its history and its state. The full pages of history among those are sealed.
    pub computed: usize,
    /// The position of its anchor, or 0.
    pub anchor: usize,
    /// Of the first full pages of `ids`, as far as they have been needed.
    pub keys: Vec<Key>,
    pub pages: Tables,
    pub budget: Option<Budget>,
    pub job: Option<Job>,
    /// Of the last request.
    pub sampling: Sampling,
    /// A page that the cache on disk seemed to have, and had not.
    pub missed: Option<usize>,
    pub checkpoints: Checkpoints,
}

/// A sequence that holds no pages yet, and those that it can start from.
pub(super) struct Start(pub Sequence, pub Pages);

impl Sequence {
    pub fn new(origin: Origin) -> Self {
        let (ids, computed, anchor, keys, pages, budget, job, sampling, missed, checkpoints) = Default::default();
        Self { origin, ids, computed, anchor, keys, pages, budget, job, sampling, missed, checkpoints }
    }

    /// The tokens that its request waits for.
    pub fn pending(&self) -> usize {
        if self.job.as_ref().is_some_and(Job::is_running) { self.ids.len() - self.computed } else { 0 }
    }

    /// Whether someone waits for its next token. After a failed step it may be back in its prompt.
    pub fn decodes(&self) -> bool {
        let answered = self.job.as_ref().map_or(0, |job| job.answer().tokens.len());
        (1..=answered.max(1)).contains(&self.pending())
    }

    /// The most tokens that it can have. The last of an answer needs no room.
    pub fn end(&self, context: usize) -> usize {
        self.budget.map_or(context.min(self.pages.history.room() * PAGE + 1), Budget::end)
    }

    /// A state cannot go back a token, so it stops before a prefix's last, whose logits a request may want.
    pub fn frozen_length(&self, tokens: usize) -> usize {
        tokens.saturating_sub(usize::from(!self.origin.state.is_none()))
    }

    pub fn add_keys(&mut self) {
        for ids in self.ids.chunks_exact(PAGE).skip(self.keys.len()) {
            self.keys.push(self.keys.last().copied().unwrap_or_else(|| self.origin.root()).child(ids));
        }
    }

    /// Those of the first `positions` of its history, and those of its state and its anchor.
    fn held(&self, positions: usize) -> Pages {
        let Tables { history, state, anchor } = &self.pages;
        let state = state.pages().iter().take(self.origin.state.pages(self.computed)).copied().collect();
        Pages { history: history.pages()[..positions.div_ceil(PAGE)].to_vec(), state, anchor: anchor.pages().to_vec() }
    }

    /// With the same tokens.
    pub fn copy(&self) -> Start {
        let Self { origin, computed, anchor, budget, sampling, .. } = *self;
        let (ids, keys) = (self.ids.clone(), self.keys.clone());
        Start(Self { ids, computed, anchor, keys, budget, sampling, ..Self::new(origin) }, self.held(computed))
    }

    /// With other tokens, of which at most `most` count as computed. It has all that this sequence shares with them.
    /// If the model has no state, it also has what the tree has beyond.
    pub fn continued(&self, ids: Vec<u32>, most: usize, pool: &PagePool) -> Start {
        let common = self.ids.iter().zip(&ids).take_while(|(old, new)| old == new).count();
        let (keys, shared) =
            (self.keys[..self.keys.len().min(common / PAGE)].to_vec(), common.min(self.computed).min(most));
        let Self { origin, budget, sampling, .. } = *self;
        let (mut next, mut pages) =
            (Self { ids, computed: shared, keys, budget, sampling, ..Self::new(origin) }, self.held(shared));
        next.add_keys();
        if origin.state.is_none() {
            return Start(next, pages).with_tree(most, pool);
        }
        next.anchor = if self.anchor <= shared { self.anchor } else { 0 };
        pages.anchor.truncate(origin.state.pages(next.anchor));
        if shared < self.computed {
            (next.computed, pages.state) = (next.anchor, pages.anchor.clone());
        }
        Start(next, pages)
    }

    /// The key of the page that is computed next, if that is full and starts before `most`.
    pub fn next_key(&self, most: usize) -> Option<&Key> {
        self.keys.get(self.computed / PAGE).filter(|_| self.computed < most)
    }

    /// The history, the state and the anchor to ask for, with room for its budget or else for `end` positions.
    fn wanted(&self, Pages { history, state, anchor }: Pages, [end, context]: [usize; 2]) -> [PageTable; 3] {
        let (shape, grows) = (self.origin.state, end > self.computed);
        // A state that is lost is computed again from the anchor.
        let settled = if shape.is_none() || self.budget.is_some() { self.computed } else { self.anchor };
        let whole = if grows { settled / PAGE } else { history.len() };
        let [pinned, reserved] =
            self.budget.map_or([whole, end.div_ceil(PAGE).max(whole) - whole], |it| it.pages(context));
        let room = shape.pages(self.budget.map_or(end.max(self.computed), Budget::end));
        let kept = if grows || self.budget.is_some() || state.len() < room { 0 } else { room };
        let anchored = anchor.len();
        [
            // Until a budget's prefix has been computed, its pages are reserved too.
            PageTable::wanted(history, pinned.min(whole), reserved + pinned.saturating_sub(whole)),
            PageTable::wanted(state, kept, room - kept),
            PageTable::wanted(anchor, anchored, 0),
        ]
    }

    /// Gives up all room but that for its budget, or else for `end` positions and those that it has.
    pub fn resize(&mut self, limits: [usize; 2], pool: &mut PagePool) {
        self.reserve(limits, pool).expect("it asks for less than it has");
    }

    /// The same, for room that it may not have yet.
    pub fn reserve(&mut self, limits: [usize; 2], pool: &mut PagePool) -> Result<(), PoolFull> {
        let wanted = self.wanted(self.held(self.computed), limits);
        assign(&mut self.pages, wanted, pool)
    }

    /// Notes that its history now reaches to `computed`, and seals the pages that this fills.
    pub fn advance(&mut self, computed: usize, context: &mut Context) {
        self.add_keys();
        let filled = std::mem::replace(&mut self.computed, computed) / PAGE..computed / PAGE;
        filled.clone().for_each(|index| context.pool.seal(&mut self.pages.history, index, self.keys[index]));
        context.keep(filled.start, &self.keys[filled]);
    }

    /// Goes on toward position `most` with what the tree has, and with up to `from_disk` pages from the cache.
    /// Returns whether that may have more.
    pub fn catch_up(&mut self, most: usize, from_disk: usize, executor: &mut Executor) -> Result<bool, Error> {
        if !self.origin.state.is_none() {
            return self.resume(most, from_disk, executor);
        }
        let more;
        (self.computed, more) = self.fetch_history(self.computed..most, from_disk, executor)?;
        Ok(more)
    }

    /// The same for history alone. Returns the position that it has reached too.
    pub fn fetch_history(
        &mut self,
        positions: std::ops::Range<usize>,
        from_disk: usize,
        executor: &mut Executor,
    ) -> Result<(usize, bool), Error> {
        executor.change_layout()?;
        let (first, end) = (positions.start / PAGE, self.keys.len().min(positions.end.div_ceil(PAGE)));
        let keys = if positions.is_empty() { &[][..] } else { &self.keys[first..end] };
        // One token is sooner computed than read.
        let reads = positions.len() > 1 && self.missed != Some(first);
        let from_disk = if reads { from_disk.min(executor.pages_at_once()) } else { 0 };
        let Executor { context, setup, .. } = executor;
        let (count, damaged) =
            context.fetch(setup.processor.backend(), &mut self.pages.history, (first, keys), from_disk)?;
        self.missed = damaged.then_some(first + count).or(self.missed);
        let more = !damaged && count > 0 && keys.get(count).is_some_and(|key| context.has(key));
        Ok((((first + count) * PAGE).clamp(positions.start, positions.end.max(positions.start)), more))
    }

    /// Computes up to position `end` at once, with no logits, in steps that no other sequence shares.
    pub fn fill(&mut self, end: usize, executor: &mut Executor) -> Result<(), Error> {
        self.add_keys();
        while self.computed < end {
            if self.catch_up(end, executor.pages_at_once(), executor)? || self.computed == end {
                continue;
            }
            let (start, stop) = (self.computed, end.min(self.computed + executor.setup.plan.ubatch));
            let (ids, adapter) = (&self.ids[start..stop], self.origin.adapter);
            executor.step(&mut [Feed::new(ids, start, 0, &mut self.pages, adapter)])?;
            self.advance(stop, &mut executor.context);
            self.checkpoint_if_due(&mut executor.context);
        }
        Ok(())
    }
}

fn assign(tables: &mut Tables, [history, state, anchor]: [PageTable; 3], pool: &mut PagePool) -> Result<(), PoolFull> {
    pool.assign_all([(&mut tables.history, history), (&mut tables.state, state), (&mut tables.anchor, anchor)])
}

impl Start {
    /// Adds the history that the tree has, up to position `most`. A state does not follow.
    pub fn with_tree(mut self, most: usize, pool: &PagePool) -> Self {
        let Self(next, pages) = &mut self;
        while let Some(id) = next.next_key(most).and_then(|key| pool.find(key)) {
            pages.history.splice(next.computed / PAGE.., [id]);
            next.computed = (next.computed + 1).next_multiple_of(PAGE).min(most);
        }
        self
    }

    /// Makes where it starts its anchor.
    pub fn anchored(mut self) -> Self {
        (self.0.anchor, self.1.anchor) = (self.0.computed, self.1.state.clone());
        self
    }

    /// Takes the place of what `tables` hold, with room for its budget or else for `end` positions; or if the pool is
    /// short, for as many as it has, down to `least`. Returns them too. A refusal changes nothing.
    pub fn admit_into(
        self,
        tables: &mut Tables,
        [least, mut end, context]: [usize; 3],
        pool: &mut PagePool,
    ) -> Result<(Sequence, usize), PoolFull> {
        let Self(sequence, pages) = self;
        if let Err(PoolFull { needed, free, .. }) = assign(tables, sequence.wanted(pages.clone(), [end, context]), pool)
        {
            end = (end.div_ceil(PAGE).saturating_sub(needed - free) * PAGE).max(least);
            assign(tables, sequence.wanted(pages, [end, context]), pool)?;
        }
        let checkpoints = Checkpoints::after(sequence.computed);
        Ok((Sequence { pages: std::mem::take(tables), checkpoints, ..sequence }, end))
    }

    /// The same for a new sequence, and for exactly `end`.
    pub fn admit(self, [end, context]: [usize; 2], pool: &mut PagePool) -> Result<Sequence, PoolFull> {
        Ok(self.admit_into(&mut Tables::default(), [end, end, context], pool)?.0)
    }
}
