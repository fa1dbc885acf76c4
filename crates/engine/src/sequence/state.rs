//! One sequence's tokens, and how far its pages have followed them.

use std::collections::BTreeSet;

use outcore_memory::{Key, PagePool, PageTable, PoolFull};
use outcore_ops::State;
use outcore_ops::layout::PAGE;
use serde::{Deserialize, Serialize};

use crate::generate::{ActiveRequest, Positions, Sampling};
use crate::kv::{KvCache, PageLists, PageTables};
use crate::runner::ModelRunner;

/// A promise of room for `tokens` after a prefix that never changes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Budget {
    pub prefix: usize,
    pub tokens: usize,
}

impl Budget {
    pub fn end(self) -> usize {
        self.prefix.saturating_add(self.tokens)
    }

    /// The prefix's last token may be computed again, for its logits, so its page is reserved and not pinned.
    fn pages(self, context: usize) -> KvRoom {
        let reserved = (self.tokens.div_ceil(PAGE) + 1).min(context.div_ceil(PAGE));
        KvRoom { pinned: self.prefix.saturating_sub(1) / PAGE, reserved }
    }
}

/// The pages of a sequence's KV that never change, and those that it may come to have after them.
struct KvRoom {
    pinned: usize,
    reserved: usize,
}

/// Where a sequence with a state has made checkpoints, and where it is to. See [`super::checkpoints`].
#[derive(Default)]
pub(crate) struct Checkpoints {
    /// The position of the last checkpoint. No other is made within a page of it.
    pub last: usize,
    /// Positions at which steps should end, to make one.
    pub wanted: BTreeSet<usize>,
    /// The checkpoints that this request has made or started from.
    pub passed: BTreeSet<usize>,
    /// See [`super::recent`]. From the oldest.
    pub recent: Vec<usize>,
    /// The checkpoint that is being fetched.
    pub(super) fetching: Option<Fetching>,
    /// Until the sequence has computed this far, there is no checkpoint to find.
    pub none_before: usize,
    /// A checkpoint that another prompt is to make.
    pub awaited: Option<usize>,
    /// A checkpoint that seemed to be cached, and was not. Until it has been passed, only earlier ones are tried.
    pub(super) lost: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Fetching {
    pub position: usize,
    /// How far the KV before it has been fetched, and how far full pages can take that.
    pub reached: usize,
    pub covered: usize,
}

impl Checkpoints {
    pub fn after(last: usize) -> Self {
        Self { last, ..Self::default() }
    }
}

/// What a sequence's pages depend on, beside its tokens.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    /// The root of the requests that have no salt. Each adapter has its own.
    pub unsalted: Key,
    /// A hash of [`crate::Request::cache_salt`].
    pub salt: Option<Salt>,
    pub adapter: Option<usize>,
    pub state: State,
    /// The longest sequence that the plan allows.
    pub context: usize,
    /// See [`crate::Options::shared_pool`].
    pub has_shared_pool: bool,
}

pub(crate) type Salt = [u8; 32];

impl Origin {
    /// For a runner's sequences that have no salt and no adapter.
    pub fn of(runner: &ModelRunner, root: Key) -> Self {
        Self {
            unsalted: root,
            salt: None,
            adapter: None,
            state: runner.model.graph.state,
            context: runner.plan().context,
            has_shared_pool: runner.options.shared_pool,
        }
    }

    /// Where its keys start.
    pub fn root(&self) -> Key {
        self.salt.map_or(self.unsalted, |salt| self.unsalted.narrowed("salt", &salt))
    }
}

/// A frozen prefix is one too, which is computed as far as [`Self::frozen_length`] and takes no request.
pub(crate) struct Sequence {
    pub origin: Origin,
    pub ids: Vec<u32>,
    /// How many of `ids` are in its KV and its state. The full pages of KV among those are sealed.
    pub computed: usize,
    /// The position of [`PageTables::anchor`], or 0.
    pub anchor: usize,
    /// The keys of the first full pages of `ids`, as far as they have been needed.
    pub keys: Vec<Key>,
    pub pages: PageTables,
    pub budget: Option<Budget>,
    pub request: Option<ActiveRequest>,
    /// How many requests had come to the engine before its own.
    pub arrival: u64,
    /// The sampling of its last request.
    pub sampling: Sampling,
    /// A page that the disk cache seemed to have, and had not.
    pub missed: Option<usize>,
    pub checkpoints: Checkpoints,
}

/// A sequence that holds no pages yet, and the pages that it can start from.
pub(crate) struct SequenceStart {
    pub sequence: Sequence,
    pages: PageLists,
}

/// A sequence that has been given room for `end` positions.
pub(crate) struct Admitted {
    pub sequence: Sequence,
    pub end: usize,
}

impl Sequence {
    pub fn new(origin: Origin) -> Self {
        Self {
            origin,
            ids: Vec::new(),
            computed: 0,
            anchor: 0,
            keys: Vec::new(),
            pages: PageTables::default(),
            budget: None,
            request: None,
            arrival: 0,
            sampling: Sampling::default(),
            missed: None,
            checkpoints: Checkpoints::default(),
        }
    }

    /// The tokens that its request waits for.
    pub fn pending(&self) -> usize {
        if self.request.as_ref().is_some_and(ActiveRequest::is_running) { self.ids.len() - self.computed } else { 0 }
    }

    /// See [`ActiveRequest::first_unscored`].
    pub fn first_unscored(&self) -> Option<usize> {
        self.request.as_ref()?.first_unscored()
    }

    /// The first position whose logits its request needs. The cache has no logits, so it can serve only the earlier ones.
    pub fn first_output(&self) -> usize {
        self.first_unscored().unwrap_or(self.ids.len() - 1)
    }

    /// Whether someone waits for its next token. After a failed step it may be back in its prompt.
    pub fn decodes(&self) -> bool {
        let answered = self.request.as_ref().map_or(0, |request| request.answer().tokens.len());
        (1..=answered.max(1)).contains(&self.pending())
    }

    /// The most tokens that it can have. The last of an answer needs no room.
    pub fn end(&self) -> usize {
        let room = if self.shares_pool() { usize::MAX } else { self.pages.kv.room() * PAGE + 1 };
        self.budget.map_or(self.origin.context.min(room), Budget::end)
    }

    /// Whether its requests take their room as they grow, and may have to give it up.
    pub fn shares_pool(&self) -> bool {
        self.origin.has_shared_pool && self.budget.is_none()
    }

    /// Leaves it its tokens, with none computed.
    pub fn give_up_pages(&mut self, pool: &mut PagePool) {
        self.pages.release(pool);
        self.computed = 0;
        self.anchor = 0;
        self.missed = None;
        self.checkpoints =
            Checkpoints { wanted: std::mem::take(&mut self.checkpoints.wanted), ..Checkpoints::default() };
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

    /// The pages of the first `positions` of its KV, and those of its state and its anchor.
    fn held(&self, positions: usize) -> PageLists {
        let PageTables { kv, state, anchor } = &self.pages;
        let state = state.pages().iter().take(self.origin.state.pages(self.computed)).copied().collect();
        PageLists { kv: kv.pages()[..positions.div_ceil(PAGE)].to_vec(), state, anchor: anchor.pages().to_vec() }
    }

    /// A start with the same tokens.
    pub fn copy(&self) -> SequenceStart {
        let Self { origin, computed, anchor, budget, sampling, .. } = *self;
        let ids = self.ids.clone();
        let keys = self.keys.clone();
        SequenceStart {
            sequence: Self { ids, computed, anchor, keys, budget, sampling, ..Self::new(origin) },
            pages: self.held(computed),
        }
    }

    /// A start with other tokens, of which at most `most` count as computed. It has all that this sequence shares with them.
    /// If the model has no state, it also has what the tree has beyond.
    pub fn continued(&self, ids: Vec<u32>, most: usize, pool: &PagePool) -> SequenceStart {
        let common = self.ids.iter().zip(&ids).take_while(|(old, new)| old == new).count();
        let keys = self.keys[..self.keys.len().min(common / PAGE)].to_vec();
        let shared = common.min(self.computed).min(most);
        let Self { origin, budget, sampling, .. } = *self;
        let mut next = Self { ids, computed: shared, keys, budget, sampling, ..Self::new(origin) };
        let mut pages = self.held(shared);
        next.add_keys();
        if origin.state.is_none() {
            return SequenceStart { sequence: next, pages }.with_tree(most, pool);
        }
        next.anchor = if self.anchor <= shared { self.anchor } else { 0 };
        pages.anchor.truncate(origin.state.pages(next.anchor));
        if shared < self.computed {
            next.computed = next.anchor;
            pages.state = pages.anchor.clone();
        }
        SequenceStart { sequence: next, pages }
    }

    /// The tables to ask the pool for, with room for its budget or else for `end` positions.
    fn wanted(&self, PageLists { kv, state, anchor }: PageLists, end: usize) -> PageTables {
        let shape = self.origin.state;
        let grows = end > self.computed;
        // A state that is lost is computed again from the anchor.
        let settled = if shape.is_none() || self.budget.is_some() { self.computed } else { self.anchor };
        let whole = if grows { settled / PAGE } else { kv.len() };
        let unbudgeted = KvRoom { pinned: whole, reserved: end.div_ceil(PAGE).max(whole) - whole };
        let KvRoom { pinned, reserved } = self.budget.map_or(unbudgeted, |it| it.pages(self.origin.context));
        let room = shape.pages(self.budget.map_or(end.max(self.computed), Budget::end));
        let kept = if grows || self.budget.is_some() || state.len() < room { 0 } else { room };
        let anchored = anchor.len();
        PageTables {
            // Until a budget's prefix has been computed, its pages are reserved too.
            kv: PageTable::wanted(kv, pinned.min(whole), reserved + pinned.saturating_sub(whole)),
            state: PageTable::wanted(state, kept, room - kept),
            anchor: PageTable::wanted(anchor, anchored, 0),
        }
    }

    /// Gives up all room but that for its budget, or else for `end` positions and those that it has.
    pub fn shrink(&mut self, end: usize, pool: &mut PagePool) {
        self.reserve(end, pool).expect("it asks for less than it has");
    }

    /// As [`Self::shrink`], for room that it may not have yet.
    pub fn reserve(&mut self, end: usize, pool: &mut PagePool) -> Result<(), PoolFull> {
        let wanted = self.wanted(self.held(self.computed), end);
        self.pages.assign(wanted, pool)
    }

    /// Notes that its KV now reaches to `computed`, and seals the pages that this fills.
    pub fn advance(&mut self, computed: usize, kv: &mut KvCache) {
        self.add_keys();
        let filled = std::mem::replace(&mut self.computed, computed) / PAGE..computed / PAGE;
        filled.clone().for_each(|index| kv.pool.seal(&mut self.pages.kv, index, self.keys[index]));
        kv.keep(filled.start, &self.keys[filled]);
    }
}

impl SequenceStart {
    /// Adds the KV that the prefix tree has, up to position `most`. A state does not follow.
    pub fn with_tree(mut self, most: usize, pool: &PagePool) -> Self {
        let Self { sequence, pages } = &mut self;
        while sequence.computed < most
            && let Some(id) = sequence.keys.get(sequence.computed / PAGE).and_then(|key| pool.find(key))
        {
            pages.kv.splice(sequence.computed / PAGE.., [id]);
            sequence.computed = (sequence.computed + 1).next_multiple_of(PAGE).min(most);
        }
        self
    }

    /// Makes the position where it starts its anchor.
    pub fn anchored(mut self) -> Self {
        self.sequence.anchor = self.sequence.computed;
        self.pages.anchor = self.pages.state.clone();
        self
    }

    /// Takes the place of what `tables` hold, with room for its budget, or else for as many of the `positions` as the
    /// pool has. A refusal changes nothing.
    pub fn admit_into(
        self,
        tables: &mut PageTables,
        positions: Positions,
        pool: &mut PagePool,
    ) -> Result<Admitted, PoolFull> {
        let Self { sequence, pages } = self;
        let mut end = positions.most;
        if let Err(PoolFull { needed, free, .. }) = tables.assign(sequence.wanted(pages.clone(), end), pool) {
            end = (end.div_ceil(PAGE).saturating_sub(needed - free) * PAGE).max(positions.least);
            tables.assign(sequence.wanted(pages, end), pool)?;
        }
        let checkpoints = Checkpoints::after(sequence.computed);
        Ok(Admitted { sequence: Sequence { pages: std::mem::take(tables), checkpoints, ..sequence }, end })
    }

    /// As [`Self::admit_into`], for a new sequence and for exactly `end` positions.
    pub fn admit(self, end: usize, pool: &mut PagePool) -> Result<Sequence, PoolFull> {
        Ok(self.admit_into(&mut PageTables::default(), Positions::exactly(end), pool)?.sequence)
    }
}
