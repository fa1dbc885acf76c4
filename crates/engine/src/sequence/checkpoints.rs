//! Checkpoints: the places from which a model with a state can go on.
//!
//! KV can be cut anywhere, but a state is that of one position. So its pages are sealed now and then, with the
//! last page of KV if that is not full, and are cached and written to disk like any others. The next step writes
//! to copies. A full page of a ring has the same key in every checkpoint, so it is kept once.
//!
//! A step ends where a checkpoint is wanted. But where weights are streamed, each step costs a pass over them, so a model
//! whose state is only delta nets *captures* one at the end of a page as a step goes by.

use outcore_memory::{Key, PagePool, PageTable};
use outcore_ops::layout::PAGE;
use outcore_text::Tokenizer;

use super::state::{Checkpoints, Sequence};
use crate::kv::{KvCache, PlannedCapture};

/// A step that ends this far past the last checkpoint makes one. Far from the prompt's end, where an edit leaves much to
/// compute anyway, the interval is one part in so many of the rest, up to a bound.
const INTERVAL: usize = 1024;
const PARTS_OF_THE_REST: usize = 4;
const LONGEST_INTERVAL: usize = 8192;
/// A long message has a checkpoint at most this far before its end, however long steps are.
const BEFORE_THE_END: usize = 1000;
/// A first message of this many tokens is likely to start other conversations too.
const LONG_OPENING: usize = 256;

impl Sequence {
    /// The key that stands for all tokens before a position.
    fn tip(&self, position: usize) -> Key {
        let parent = (position / PAGE).checked_sub(1).map_or_else(|| self.origin.root(), |page| self.keys[page]);
        if position.is_multiple_of(PAGE) { parent } else { parent.child(&self.ids[position / PAGE * PAGE..position]) }
    }

    pub(super) fn partial_key(&self, position: usize) -> Key {
        self.tip(position).of_checkpoint(usize::MAX)
    }

    pub(super) fn state_key(&self, position: usize, index: usize) -> Key {
        let index = self.origin.state.stand_in(index, position);
        let page = self.origin.state.ring_and_page(index, position).map_or(usize::MAX, |(_, page)| page);
        (if page < position / PAGE { self.keys[page] } else { self.tip(position) }).of_checkpoint(index)
    }

    pub fn state_keys(&self, position: usize) -> Vec<Key> {
        (0..self.origin.state.pages(position)).map(|index| self.state_key(position, index)).collect()
    }

    /// The keys of a checkpoint's state, and of its last page of KV if that is not full.
    pub fn checkpoint_keys(&self, position: usize) -> Vec<Key> {
        let mut keys = self.state_keys(position);
        if !keys.is_empty() && !position.is_multiple_of(PAGE) {
            keys.push(self.partial_key(position));
        }
        keys
    }

    /// Asks for checkpoints where the next prompt is likely to leave this one: after the last two messages, after a
    /// long first one, near the ends of the last two long ones, and before the last token.
    pub fn plan_checkpoints(&mut self, tokenizer: &Tokenizer) {
        if self.origin.state.is_none() {
            return;
        }
        let ends: Vec<usize> = (1..self.ids.len()).filter(|&end| tokenizer.ends_message(self.ids[end - 1])).collect();
        let bounds = [&[0], &ends[..], &[self.ids.len()]].concat();
        let long_messages = bounds.windows(2).filter(|message| message[1] - message[0] > INTERVAL);
        let wanted = &mut self.checkpoints.wanted;
        wanted.extend(ends.iter().rev().take(2));
        wanted.extend(ends.first().filter(|&&end| end >= LONG_OPENING));
        wanted.extend(long_messages.rev().take(2).map(|message| (message[1] - BEFORE_THE_END).next_multiple_of(PAGE)));
        wanted.insert(self.ids.len() - 1);
    }

    /// The first position at which another checkpoint could be made.
    pub fn earliest_checkpoint(&self) -> usize {
        (self.computed + 1).max(self.checkpoints.last + PAGE)
    }

    /// The position at which its next step should end at the latest, to make a checkpoint.
    pub fn next_checkpoint(&self) -> Option<usize> {
        self.checkpoints.wanted.range(self.earliest_checkpoint()..).next().copied()
    }

    /// The next checkpoint, if a step could capture it.
    fn next_capture(&self) -> Option<usize> {
        self.next_checkpoint().filter(|position| self.origin.state.rings == 0 && position.is_multiple_of(PAGE))
    }

    /// As [`Self::next_checkpoint`], for a step that goes on to [`Self::plan_capture`].
    pub fn next_stop(&self) -> Option<usize> {
        let Some(captured) = self.next_capture() else { return self.next_checkpoint() };
        self.checkpoints.wanted.range(captured + PAGE..).next().copied()
    }

    /// Reserves room to capture the checkpoint that a step of `tokens` would pass. If there is none, the step ends there.
    pub fn plan_capture(&self, tokens: &mut usize, has_room: bool, pool: &mut PagePool) -> Option<PlannedCapture> {
        let position = self.next_capture().filter(|&position| position < self.computed + *tokens)?;
        let mut table = PageTable::default();
        if !has_room || pool.assign(&mut table, Vec::new(), 0, self.origin.state.pages(position)).is_err() {
            *tokens = position - self.computed;
            return None;
        }
        Some(PlannedCapture { position, table })
    }

    /// Makes a checkpoint of what a step has captured. The sequence must have advanced past it.
    pub fn seal_capture(&mut self, PlannedCapture { position, mut table }: PlannedCapture, kv: &mut KvCache) {
        for (index, key) in self.state_keys(position).into_iter().enumerate() {
            kv.pool.seal(&mut table, index, key);
        }
        self.checkpoints.last = position;
        self.checkpoints.passed.insert(position);
        self.keep_checkpoint(position, kv);
        kv.pool.release(&mut table);
    }

    pub fn checkpoint_if_due(&mut self, kv: &mut KvCache) {
        let Checkpoints { last, wanted, .. } = &self.checkpoints;
        let interval = ((self.ids.len() - self.computed) / PARTS_OF_THE_REST).clamp(INTERVAL, LONGEST_INTERVAL);
        if wanted.contains(&self.computed) || self.computed >= last + interval {
            self.checkpoint_unless_near(kv);
        }
    }

    pub(super) fn checkpoint_unless_near(&mut self, kv: &mut KvCache) {
        if self.computed >= self.checkpoints.last + PAGE {
            self.checkpoint(kv);
        }
    }

    /// The sequence must still have the room to grow.
    pub fn checkpoint(&mut self, kv: &mut KvCache) {
        self.seal_checkpoint(&self.checkpoint_keys(self.computed), &mut kv.pool);
        self.pass_checkpoint(kv);
    }

    /// `keys` are the [`Self::checkpoint_keys`] of where it is.
    pub fn seal_checkpoint(&mut self, keys: &[Key], pool: &mut PagePool) {
        let (state, partial) = keys.split_at(self.origin.state.pages(self.computed));
        for (index, &key) in state.iter().enumerate() {
            if self.origin.state.stand_in(index, self.computed) == index {
                pool.seal(&mut self.pages.state, index, key);
            }
        }
        partial.iter().for_each(|&key| pool.seal(&mut self.pages.kv, self.computed / PAGE, key));
    }

    /// Notes that there is a checkpoint where it is.
    pub(super) fn pass_checkpoint(&mut self, kv: &mut KvCache) {
        self.checkpoints.last = self.computed;
        self.checkpoints.passed.insert(self.computed);
        self.keep_checkpoint(self.computed, kv);
    }

    /// Whether the disk cache has room for a checkpoint, with the KV before it.
    pub(super) fn fits_on_disk(&self, position: usize, kv: &KvCache) -> bool {
        position.div_ceil(PAGE) + self.origin.state.pages(position) <= kv.most_kept()
    }

    pub(super) fn keep_checkpoint(&self, position: usize, kv: &mut KvCache) {
        let keys = self.checkpoint_keys(position);
        kv.confirm(&keys);
        if self.fits_on_disk(position, kv) {
            kv.keep(0, &keys);
        }
    }

    /// Gives up a state that may be half written, and goes back to the anchor.
    pub fn rewind(&mut self, pool: &mut PagePool) {
        if !self.origin.state.is_none() {
            let anchor = self.pages.anchor.pages().iter().enumerate();
            anchor.for_each(|(index, &id)| pool.put(&mut self.pages.state, index, id));
            self.computed = self.anchor;
            self.checkpoints.last = self.anchor;
            self.checkpoints.fetching = None;
            self.checkpoints.none_before = 0;
        }
    }
}
